//! The help text: the verbs grouped by task, each with an example.

use clap::{Command, CommandFactory};

use super::args::Cli;

/// Each task has its verbs, and each verb the arguments of an example.
const TASKS: &[(&str, &[(&str, &str)])] = &[
    (
        "Set up a host",
        &[
            ("doctor", "doctor"),
            ("types", "types 0000:17:00.0"),
            ("selftest", "selftest 0000:17:00.0"),
            ("init", "init > /etc/vgpuctl/config.toml"),
            ("validate", "validate --config new.toml"),
            ("plan", "plan --check"),
            ("apply", "apply --gpu 0000:17:00.0"),
            ("daemon", "daemon"),
        ],
    ),
    (
        "See what is there",
        &[
            ("status", "status --gpu 0000:17:00.0"),
            ("top", "top --interval 5s"),
            ("cluster", "cluster status"),
            ("claims", "claims list"),
            ("history", "history --since 2h"),
            ("usage", "usage --since 30d --by user"),
            ("console", "console"),
        ],
    ),
    (
        "Give vGPUs to guests",
        &[
            ("hostdev", "hostdev 0000:17:00.4"),
            ("inventory", "inventory --planned"),
            ("nova", "nova config"),
            ("proxmox", "proxmox mappings"),
            ("slurm", "slurm gres"),
            ("job", "job create-partition 4"),
        ],
    ),
    (
        "Use a pool",
        &[
            ("pool", "pool devices"),
            ("request", "request create --memory 20GB --duration 2h"),
            (
                "template",
                "template create small --memory 10GB --duration 2h",
            ),
            ("partition", "partition create render --size 2"),
            ("share", "share create train --percent 25 --memory 10GB"),
            ("xgpu-smi", "xgpu-smi"),
        ],
    ),
    (
        "Maintain a host",
        &[
            ("drain", "drain 0000:17:00.0 --wait"),
            ("cordon", "cordon 0000:17:00.0"),
            ("uncordon", "uncordon 0000:17:00.0"),
            ("pause", "pause"),
            ("resume", "resume"),
            ("reset", "reset 0000:17:00.0"),
            ("unmanage", "unmanage 0000:17:00.0 --remove-devices"),
            ("state", "state backup vgpuctl.backup"),
        ],
    ),
    (
        "Move from other tools",
        &[
            ("import", "import ansible group_vars/gpu.yml"),
            ("adopt", "adopt --yes"),
            ("mdevctl", "mdevctl list"),
        ],
    ),
    (
        "Rehearse without a GPU",
        &[("sim", "--sim lab sim init"), ("snapshot", "snapshot lab")],
    ),
];

/// Gives the command line with its help text, which parsing does not need.
pub fn documented_command() -> Command {
    let mut command = Cli::command();
    let styles = command.get_styles().clone();
    let heading = styles.get_header();
    let literal = styles.get_literal();
    let mut listing = String::new();
    for (task, verbs) in TASKS {
        listing += &format!("{heading}{task}:{heading:#}\n");
        for (verb, example) in *verbs {
            command = command.mut_subcommand(verb, |subcommand| {
                let about = subcommand.get_about().cloned().unwrap_or_default();
                listing += &format!(
                    "  {literal}{verb:10}{literal:#} {about}\n{:15}$ vgpuctl {example}\n",
                    ""
                );
                let notes = subcommand
                    .get_after_help()
                    .map(|notes| format!("{notes}\n\n"))
                    .unwrap_or_default();
                subcommand.after_help(format!("{notes}Example: vgpuctl {example}"))
            });
        }
        listing += "\n";
    }
    command.help_template(format!("{{about}}\n\n{{usage-heading}} {{usage}}\n\n{listing}{heading}Options:{heading:#}\n{{options}}{{after-help}}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_verb_is_under_one_task_with_an_example_that_parses() {
        let mut listed = Vec::new();
        for (verb, example) in TASKS.iter().flat_map(|(_, verbs)| *verbs) {
            let arguments = example.split(" > ").next().unwrap().split(' ');
            let parsed =
                Cli::command().try_get_matches_from(["vgpuctl"].into_iter().chain(arguments));
            assert_eq!(parsed.unwrap().subcommand_name(), Some(*verb));
            listed.push(*verb);
        }
        let command = Cli::command();
        let visible = command.get_subcommands().filter(|verb| !verb.is_hide_set());
        let mut verbs: Vec<&str> = visible.map(Command::get_name).collect();
        listed.sort_unstable();
        verbs.sort_unstable();
        assert_eq!(listed, verbs);
    }

    /// Adds a section for each of a command's verbs. The global options stand only once, at the top of the page.
    fn describe_verbs(command: &Command, path: &str, page: &mut String) {
        let level = "#".repeat(path.split(' ').count() + 1);
        for verb in command.get_subcommands().filter(|verb| !verb.is_hide_set()) {
            let path = format!("{path} {}", verb.get_name());
            let help = verb
                .clone()
                .bin_name(&path)
                .disable_help_flag(true)
                .disable_help_subcommand(true)
                .render_help();
            *page += &format!(
                "\n{level} {path}\n\n```text\n{}\n```\n",
                help.to_string().trim_end()
            );
            describe_verbs(verb, &path, page);
        }
    }

    #[test]
    fn the_page_in_the_docs_is_current() {
        let mut page = format!(
            "# Command line\n\n<!-- Generated from the program's help. -->\n\n\
             This page has what `--help` prints. [Commands](commands.md) explains the states and exit statuses.\n\n\
             ```text\n{}```\n",
            documented_command().render_help()
        );
        describe_verbs(&documented_command(), "vgpuctl", &mut page);
        let page: String = page
            .lines()
            .map(|line| format!("{}\n", line.trim_end()))
            .collect();
        let path = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/docs/reference/command-line.md"
        );
        if std::env::var_os("VGPUCTL_TEST_REWRITE").is_some() {
            std::fs::write(path, &page).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == page,
            "run this test with VGPUCTL_TEST_REWRITE=1"
        );
    }
}
