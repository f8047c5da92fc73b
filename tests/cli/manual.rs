//! These tests run the transcripts of the README and the docs, and check their configs, command
//! lines and links.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

use crate::harness::{BINARY, TestHost, repository_root, run};
use crate::running::DaemonProcess;

const START_DAEMON: &str = " 2>daemon.log & sleep 1";

/// A command of a transcript, with the output that the page shows for it.
#[derive(Clone)]
struct TranscriptStep {
    command: String,
    output: String,
}

/// Reads every page, and gives its path and its text.
fn pages() -> Vec<(PathBuf, String)> {
    let docs = ["docs", "docs/guides", "docs/reference"]
        .into_iter()
        .flat_map(|dir| fs::read_dir(repository_root().join(dir)).unwrap())
        .map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension() == Some("md".as_ref()))
        .chain(["README.md", "CHANGELOG.md"].map(|name| repository_root().join(name)));
    pages
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn code_blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .collect()
}

/// Parses a page's `console` blocks. A command goes on for as long as a quote is open.
fn parse_transcript(page: &str) -> Vec<TranscriptStep> {
    let mut steps = Vec::new();
    for line in code_blocks(page, "console")
        .iter()
        .flat_map(|block| block.lines())
    {
        if let Some(command) = line.strip_prefix("$ ") {
            steps.push(TranscriptStep {
                command: command.to_owned(),
                output: String::new(),
            });
            continue;
        }
        let step = steps.last_mut().unwrap();
        let has_open_quote = step.command.matches('\'').count() % 2 == 1;
        if has_open_quote {
            step.command += line;
        } else {
            step.output += &format!("{line}\n");
        }
    }
    steps
}

/// Masks what differs from run to run under a daemon: times, the user, and a partition's UUIDs.
fn mask_varying_text(text: &str) -> String {
    let varying = Regex::new(r"\d{4}-\d\d-\d\dT[\d:]+Z|, of [\w-]+\)|[0-9a-f-]{36}").unwrap();
    varying.replace_all(text, "*").into_owned()
}

fn check_transcript(steps: &[TranscriptStep]) {
    let host = TestHost::empty("--sim");
    let mut daemon = None;
    std::os::unix::fs::symlink(repository_root().join("config"), host.path("../config")).unwrap();
    let path = format!(
        "{}:{}",
        Path::new(BINARY).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    for TranscriptStep {
        command,
        output: expected,
    } in steps
    {
        let mut shell = host.program("sh");
        shell.env("PATH", &path).arg("-c");
        if let Some(name) = command.strip_prefix("cat ") {
            host.write(&format!("../{name}"), expected);
        } else if let Some(command) = command.strip_suffix(START_DAEMON) {
            daemon = Some(DaemonProcess::spawn(
                shell.arg(format!("exec {command}")),
                "converged",
            ));
        } else {
            let result = run(shell.arg(command));
            // A transcript has stderr only where that is all there is.
            let stderr = result
                .stderr
                .split_once("no real GPU is touched\n")
                .map_or(&*result.stderr, |(_, rest)| rest);
            let shown = if result.stdout.is_empty() && !result.status.success() {
                stderr
            } else {
                &result.stdout
            };
            let comparable = |text: &str| {
                if daemon.is_some() {
                    mask_varying_text(text)
                } else {
                    text.to_owned()
                }
            };
            assert_eq!(
                comparable(shown).trim_end(),
                comparable(expected).trim_end(),
                "{result}"
            );
        }
    }
}

#[test]
fn each_transcript_shows_what_its_commands_print() {
    let readme =
        parse_transcript(&fs::read_to_string(repository_root().join("README.md")).unwrap());
    let transcripts: Vec<_> = pages()
        .iter()
        .map(|(_, page)| parse_transcript(page))
        .filter(|steps| !steps.is_empty())
        .collect();
    assert!(transcripts.len() > 5);
    for steps in transcripts {
        // A page that makes no host of its own goes on from the README's.
        if steps[0].command.contains("sim init") {
            check_transcript(&steps);
        } else {
            check_transcript(&[readme.clone(), steps].concat());
        }
    }
}

#[test]
fn each_config_is_valid_and_each_command_line_has_only_options_that_exist() {
    let host = TestHost::simulated("");
    let command_pattern = Regex::new(r"(?m)^(?:sudo )?vgpuctl ([^#|>\n]*)").unwrap();
    let mut config_count = 0;
    let mut command_count = 0;
    for (_, page) in pages() {
        for config in code_blocks(&page, "toml") {
            host.configure(config);
            host.run_ok("validate --offline");
            config_count += 1;
        }
        for captures in code_blocks(&page, "sh")
            .into_iter()
            .flat_map(|block| command_pattern.captures_iter(block))
        {
            let arguments = captures[1].split(" -- ").next().unwrap();
            let sim_option = if arguments.contains("--sim") {
                ""
            } else {
                "--sim host"
            };
            run(host
                .program(BINARY)
                .args(format!("{sim_option} {arguments} --help").split_whitespace()))
            .exits(0)
            .stdout_has("Usage");
            command_count += 1;
        }
    }
    assert!(config_count > 3, "{config_count} configs");
    assert!(command_count > 3, "{command_count} command lines");
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let link = Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap();
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches('#')
            .trim()
            .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        kept.to_lowercase().replace(' ', "-")
    };
    for (path, page) in pages() {
        for captures in link.captures_iter(&page) {
            let target = if captures[1].is_empty() {
                path.clone()
            } else {
                path.with_file_name(&captures[1])
            };
            let has_heading = |wanted: &str| {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            assert!(
                target.exists()
                    && captures
                        .get(2)
                        .is_none_or(|fragment| has_heading(fragment.as_str())),
                "{path:?}: {}",
                &captures[0]
            );
        }
    }
}
