//! The README and the docs: their transcripts are run, and their configs, command lines and links are checked.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

use crate::harness::{BINARY, Host, checkout, run};
use crate::running::Daemon;

const START_DAEMON: &str = " 2>daemon.log & sleep 1";

fn pages() -> Vec<(PathBuf, String)> {
    let docs = ["docs", "docs/guides", "docs/reference"]
        .into_iter()
        .flat_map(|dir| fs::read_dir(checkout().join(dir)).unwrap())
        .map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension() == Some("md".as_ref()))
        .chain(["README.md", "CHANGELOG.md"].map(|name| checkout().join(name)));
    pages
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .collect()
}

/// Each command, with what it prints. One goes on for as long as a quote is open.
fn steps(page: &str) -> Vec<(String, String)> {
    let mut steps: Vec<(String, String)> = Vec::new();
    for line in blocks(page, "console")
        .iter()
        .flat_map(|block| block.lines())
    {
        match (line.strip_prefix("$ "), steps.last_mut()) {
            (Some(command), _) => steps.push((command.to_owned(), String::new())),
            (None, Some((command, _))) if command.matches('\'').count() % 2 == 1 => {
                *command += line
            }
            (None, last) => last.unwrap().1 += &format!("{line}\n"),
        }
    }
    steps
}

/// Without what differs from run to run under a daemon: times, the user, and a partition's UUIDs.
fn lasting(text: &str) -> String {
    let varying = Regex::new(r"\d{4}-\d\d-\d\dT[\d:]+Z|, of [\w-]+\)|[0-9a-f-]{36}").unwrap();
    varying.replace_all(text, "*").into_owned()
}

fn follow(steps: &[(String, String)]) {
    let (host, mut daemon) = (Host::bare("--sim"), None);
    std::os::unix::fs::symlink(checkout().join("config"), host.path("../config")).unwrap();
    let path = format!(
        "{}:{}",
        Path::new(BINARY).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    for (command, expected) in steps {
        let mut shell = host.program("sh");
        shell.env("PATH", &path).arg("-c");
        if let Some(name) = command.strip_prefix("cat ") {
            host.write(&format!("../{name}"), expected);
        } else if let Some(command) = command.strip_suffix(START_DAEMON) {
            daemon = Some(Daemon::spawn(
                shell.arg(format!("exec {command}")),
                "converged",
            ));
        } else {
            let ran = run(shell.arg(command));
            // A transcript has stderr only where that is all there is.
            let said = ran
                .stderr
                .split_once("no real GPU is touched\n")
                .map_or(&*ran.stderr, |(_, rest)| rest);
            let shown = if ran.stdout.is_empty() && !ran.status.success() {
                said
            } else {
                &ran.stdout
            };
            let [shown, expected] = [shown, expected].map(|text| {
                if daemon.is_some() {
                    lasting(text)
                } else {
                    text.to_owned()
                }
            });
            assert_eq!(shown.trim_end(), expected.trim_end(), "{ran}");
        }
    }
}

#[test]
fn each_transcript_shows_what_its_commands_print() {
    let readme = steps(&fs::read_to_string(checkout().join("README.md")).unwrap());
    let transcripts: Vec<_> = pages()
        .iter()
        .map(|(_, page)| steps(page))
        .filter(|steps| !steps.is_empty())
        .collect();
    assert!(transcripts.len() > 5);
    for own in transcripts {
        // A page that makes no host of its own goes on from the README's.
        follow(&if own[0].0.contains("sim init") {
            own
        } else {
            [readme.clone(), own].concat()
        });
    }
}

#[test]
fn each_config_is_valid_and_each_command_line_has_only_options_that_exist() {
    let (host, call) = (
        Host::simulated(""),
        Regex::new(r"(?m)^(?:sudo )?vgpuctl ([^#|>\n]*)").unwrap(),
    );
    let mut counts = [0; 2];
    for (_, page) in pages() {
        for config in blocks(&page, "toml") {
            host.configure(config);
            host.ok("validate --offline");
            counts[0] += 1;
        }
        for found in blocks(&page, "sh")
            .into_iter()
            .flat_map(|block| call.captures_iter(block))
        {
            let own = found[1].split(" -- ").next().unwrap();
            let sim = if own.contains("--sim") {
                ""
            } else {
                "--sim host"
            };
            run(host
                .program(BINARY)
                .args(format!("{sim} {own} --help").split_whitespace()))
            .exits(0)
            .prints("Usage");
            counts[1] += 1;
        }
    }
    assert!(counts.iter().all(|count| *count > 3), "{counts:?}");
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
        for found in link.captures_iter(&page) {
            let target = if found[1].is_empty() {
                path.clone()
            } else {
                path.with_file_name(&found[1])
            };
            let has = |wanted: &str| {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            assert!(
                target.exists() && found.get(2).is_none_or(|own| has(own.as_str())),
                "{path:?}: {}",
                &found[0]
            );
        }
    }
}
