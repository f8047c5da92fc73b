//! mdevctl 1.4 and ours are given the same commands on like hosts, and must do the same.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::sequences;
use super::tree::{PARENTS, SCRIPT_DIRS, Tree, UUIDS};
use crate::harness::checkout;

static ORIGINAL: LazyLock<String> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mdevctl");
    let installed = Command::new(checkout().join("tests/cli/mdevctl/install-original.sh"))
        .arg(&dir)
        .status();
    assert!(
        installed.unwrap().success(),
        "mdevctl 1.4 could not be installed with cargo"
    );
    dir.join("bin/mdevctl").to_str().unwrap().to_owned()
});
static UUID: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").unwrap());
static LOG_PREFIX: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\[\S+Z WARN  mdevctl[a-z:]*\]").unwrap());

/// All that one command did.
#[derive(Debug, PartialEq)]
struct Effect {
    status: Option<i32>,
    stdout: String,
    stderr: Vec<String>,
    calls: Vec<String>,
    sysfs_writes: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
}

/// Everything in `/etc/mdevctl.d`. A definition with a random UUID is deleted, as the other side lacks it.
fn collect(dir: &Path, plain: &impl Fn(&str) -> String, files: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(dir)
        .unwrap()
        .map(Result::unwrap)
        .filter(|entry| entry.file_name() != "scripts.d")
    {
        let (path, name) = (entry.path(), plain(entry.path().to_str().unwrap()));
        files.insert(name.clone(), fs::read_to_string(&path).unwrap_or_default());
        if path.is_dir() {
            collect(&path, plain, files);
        } else if name.ends_with("RANDOM") {
            fs::remove_file(path).unwrap();
        }
    }
}

fn effect(tree: &Tree, words: &[&str], input: &str) -> Effect {
    let ran = tree.call(words, input);
    let (root, calls) = (tree.host.path(""), tree.take("calls"));
    // A command makes up one UUID at most, so the one that it prints must be the one in its files.
    let first_random = std::cell::OnceCell::new();
    let plain = |text: &str| {
        let text = LOG_PREFIX
            .replace_all(text, "[WARN]")
            .replace(root.to_str().unwrap(), "/");
        let name = |found: &Captures<'_>| match &found[0] {
            uuid if UUIDS.contains(&uuid)
                || first_random.get_or_init(|| uuid.to_owned()) != uuid =>
            {
                uuid.to_owned()
            }
            _ => "RANDOM".to_owned(),
        };
        UUID.replace_all(&text, name).into_owned()
    };
    let lines = |text: &str| {
        plain(text)
            .split_inclusive('\n')
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    let (mut stderr, mut calls) = (lines(&ran.stderr), lines(&calls));
    // With --force, mdevctl also logs "No parent specified" as if sysfs had failed.
    stderr.retain(|line| !line.ends_with("a sysfs update caused the error: No parent specified\n"));
    if ran.status.code() == Some(2) {
        // The rest is the usage line, which each release of the parser draws in its own way.
        stderr.truncate(1);
    }

    // mdevctl takes devices and notifiers in the order of their directory, which is not alike in two.
    let is_autostart = words.contains(&"start-parent-mdevs");
    if is_autostart
        || words[0] == "lsmdev"
        || words.contains(&"list")
        || words.contains(&"undefine")
    {
        stderr.sort();
        calls.sort();
    }
    calls
        .chunk_by_mut(|a, b| a.contains("-e notify") && b.contains("-e notify"))
        .for_each(<[_]>::sort);
    let mut sysfs_writes = tree.react(!is_autostart);
    for (file, text) in &mut sysfs_writes {
        *text = if is_autostart && file.ends_with("create") {
            "the last".to_owned()
        } else {
            plain(text)
        };
    }
    let mut files = BTreeMap::new();
    collect(&tree.host.path("etc/mdevctl.d"), &plain, &mut files);
    Effect {
        status: ran.status.code(),
        stdout: plain(&ran.stdout),
        stderr,
        calls,
        sysfs_writes,
        files,
    }
}

struct Pair([Tree; 2]);

impl Pair {
    fn new() -> Self {
        let trees = [Tree::new(&ORIGINAL), Tree::ours()];
        for (tree, kind) in trees
            .iter()
            .flat_map(|tree| [(tree, "callouts"), (tree, "notifiers")])
        {
            fs::create_dir_all(tree.host.path(SCRIPT_DIRS[0]).join(kind)).unwrap();
            fs::create_dir_all(tree.host.path("etc/mdevctl.d")).unwrap();
        }
        Self(trees)
    }

    #[track_caller]
    fn agree(&self, words: &[&str], input: &str, context: &str) -> Effect {
        let [original, ours] = self.0.each_ref().map(|tree| effect(tree, words, input));
        assert!(
            original == ours,
            "{context}: {words:?} <{input}\noriginal: {original:#?}\nours: {ours:#?}"
        );
        ours
    }
}

#[test]
fn seeded_sequences_give_the_same_output_files_and_exit_status() {
    let asked = std::env::var("VGPUCTL_TEST_SEEDS").unwrap_or_else(|_| "0..24".into());
    let (from, to) = asked
        .split_once("..")
        .expect("VGPUCTL_TEST_SEEDS is a range such as 5..6");
    let mut seen = String::new();
    for seed in from.parse::<u64>().unwrap()..to.parse().unwrap() {
        let (pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        for (path, manners) in sequences::scripts(&mut random) {
            pair.0
                .iter()
                .for_each(|tree| tree.add_script(&path, &manners));
        }
        for step in 0..70 {
            let (words, input) = sequences::command(&mut random);
            let effect = pair.agree(&words, &input, &format!("seed {seed}, step {step}"));
            seen.extend(
                [effect.stdout]
                    .into_iter()
                    .chain(effect.stderr)
                    .chain(effect.calls),
            );
        }
    }
    // Agreement is worth little if every command fails alike.
    let missed: Vec<_> = sequences::LANDMARKS
        .lines()
        .filter(|text| !seen.contains(text))
        .collect();
    assert!(
        missed.is_empty() || from != "0",
        "no sequence came to {missed:#?}"
    );
}

#[test]
fn the_same_options_go_together() {
    let (uuid, parent) = (
        format!("--uuid={}", UUIDS[0]),
        format!("--parent={}", PARENTS[0]),
    );
    let common = [
        parent.as_str(),
        "--type=nvidia-700",
        "--jsonfile=/dev/stdin",
        "--auto",
        "--force",
    ];
    let edits = [
        "--manual",
        "--addattr=a",
        "--value=1",
        "--delattr",
        "--index=0",
        "--live",
        "--defined",
    ];
    let pair = Pair::new();
    pair.0
        .iter()
        .for_each(|tree| tree.start(UUIDS[0], PARENTS[0], "nvidia-700"));
    for (start, options) in [
        (vec!["define"], [&common[..], &[&uuid]].concat()),
        (vec!["start"], [&common[..], &[&uuid]].concat()),
        (vec!["modify", &uuid], [&common[..4], &edits].concat()),
        (
            vec!["list"],
            vec![&uuid, &parent, "--defined", "--verbose", "--dumpjson"],
        ),
        (vec!["types"], vec![&uuid, &parent, "--dumpjson"]),
        (vec!["stop"], vec![&uuid, &parent, "--force"]),
        (vec!["undefine"], vec![&uuid, &parent, "--force"]),
    ] {
        for subset in (0..1u32 << options.len()).filter(|subset| subset.count_ones() <= 4) {
            let chosen = options
                .iter()
                .enumerate()
                .filter(|(bit, _)| subset >> bit & 1 == 1)
                .map(|(_, word)| word);
            let words: Vec<&str> = ["mdevctl"]
                .iter()
                .chain(&start)
                .chain(chosen)
                .copied()
                .collect();
            pair.agree(
                &words,
                r#"{"mdev_type":"nvidia-700","start":"manual"}"#,
                "options",
            );
        }
    }
}

#[test]
fn odd_commands_and_hosts_give_the_same() {
    let pair = Pair::new();
    let agree = |line: &str| pair.agree(&line.split(' ').collect::<Vec<_>>(), "", "odd");
    for tree in &pair.0 {
        tree.host
            .write(&format!("etc/mdevctl.d/{}/notes.txt", PARENTS[0]), "");
        tree.host.write("etc/mdevctl.d/README", "");
        tree.host.write("sys/class/mdev_bus/unregistered/name", "");
    }
    for line in [
        "mdevctl --version",
        "lsmdev -V",
        "/usr/sbin/my-lsmdev --dumpjson",
        "mdevctl version",
        "mdevctl stop -u",
        "mdevctl list -d",
        "mdevctl types",
        "mdevctl start -p unregistered -t nvidia-700",
        "mdevctl start -p 0000:AF:00.0 -t nvidia-700",
        "mdevctl start -p matrix --jsonfile absent",
        "mdevctl define -p matrix --jsonfile absent",
        "mdevctl define -p matrix --jsonfile .",
        &format!(
            "mdevctl define -p matrix -t any -u {}",
            UUIDS[1].replace('-', "").to_uppercase()
        ),
    ] {
        agree(line);
    }
    // libvirt asks this before an update, and goes by the exit status.
    for tree in &pair.0 {
        tree.run("mdevctl modify --defined --live --jsonfile b --help")
            .exits(0)
            .prints("--live");
        tree.run("mdevctl help start").exits(0).prints("--jsonfile");
        tree.run("mdevctl").exits(2);
    }
}
