//! mdevctl 1.4 and our stand-in get the same commands on identical hosts, and must do the same.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::sequences;
use super::test_host::{MdevctlTestHost, PARENTS, SCRIPT_DIRS, UUIDS};
use crate::harness::repository_root;

/// The path of mdevctl 1.4, which is installed at first use.
static ORIGINAL_MDEVCTL: LazyLock<String> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mdevctl");
    let installed = Command::new(repository_root().join("tests/cli/mdevctl/install-original.sh"))
        .arg(&dir)
        .status();
    assert!(
        installed.unwrap().success(),
        "mdevctl 1.4 could not be installed with cargo"
    );
    dir.join("bin/mdevctl").to_str().unwrap().to_owned()
});
static UUID_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").unwrap());
static LOG_PREFIX: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\[\S+Z WARN  mdevctl[a-z:]*\]").unwrap());

/// The output, script calls, sysfs writes and resulting files of one mdevctl command.
#[derive(Debug, PartialEq)]
struct MdevctlCommandEffects {
    status: Option<i32>,
    stdout: String,
    stderr: Vec<String>,
    calls: Vec<String>,
    sysfs_writes: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
}

/// Reads everything under `dir` but the scripts into `files`. A definition with a random UUID is
/// then deleted, because the other host lacks it.
fn collect_files(
    dir: &Path,
    normalise: &impl Fn(&str) -> String,
    files: &mut BTreeMap<String, String>,
) {
    for entry in fs::read_dir(dir).unwrap() {
        let entry = entry.unwrap();
        if entry.file_name() == "scripts.d" {
            continue;
        }
        let path = entry.path();
        let name = normalise(entry.path().to_str().unwrap());
        files.insert(name.clone(), fs::read_to_string(&path).unwrap_or_default());
        if path.is_dir() {
            collect_files(&path, normalise, files);
        } else if name.ends_with("RANDOM") {
            fs::remove_file(path).unwrap();
        }
    }
}

/// Runs a command and gives its effects, less what may rightly differ between the two hosts.
fn run_and_record(
    test_host: &MdevctlTestHost,
    words: &[&str],
    input: &str,
) -> MdevctlCommandEffects {
    let output = test_host.run_with_input(words, input);
    let root = test_host.host.path("");
    let calls = test_host.take_text("calls");
    // A command makes up one UUID at most, so the one that it prints must be the one in its files.
    let first_random = std::cell::OnceCell::new();
    let normalise = |text: &str| {
        let text = LOG_PREFIX
            .replace_all(text, "[WARN]")
            .replace(root.to_str().unwrap(), "/");
        let mask_random_uuid = |captures: &Captures<'_>| {
            let uuid = &captures[0];
            let is_random =
                !UUIDS.contains(&uuid) && first_random.get_or_init(|| uuid.to_owned()) == uuid;
            if is_random {
                "RANDOM".to_owned()
            } else {
                uuid.to_owned()
            }
        };
        UUID_PATTERN
            .replace_all(&text, mask_random_uuid)
            .into_owned()
    };
    let lines = |text: &str| {
        normalise(text)
            .split_inclusive('\n')
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    let mut stderr = lines(&output.stderr);
    let mut calls = lines(&calls);
    // With --force, mdevctl also logs "No parent specified" as if sysfs had failed.
    stderr.retain(|line| !line.ends_with("a sysfs update caused the error: No parent specified\n"));
    if output.status.code() == Some(2) {
        // The rest is the usage line, which each release of the parser draws in its own way.
        stderr.truncate(1);
    }

    // mdevctl takes devices and notifiers in the order of their directory, which differs between
    // hosts.
    let is_autostart = words.contains(&"start-parent-mdevs");
    if is_autostart
        || words[0] == "lsmdev"
        || words.contains(&"list")
        || words.contains(&"undefine")
    {
        stderr.sort();
        calls.sort();
    }
    let is_notification = |call: &String| call.contains("-e notify");
    for notifications in calls.chunk_by_mut(|a, b| is_notification(a) && is_notification(b)) {
        notifications.sort();
    }
    let mut sysfs_writes = test_host.apply_sysfs_writes(!is_autostart);
    for (file, text) in &mut sysfs_writes {
        *text = if is_autostart && file.ends_with("create") {
            "the last".to_owned()
        } else {
            normalise(text)
        };
    }
    let mut files = BTreeMap::new();
    collect_files(
        &test_host.host.path("etc/mdevctl.d"),
        &normalise,
        &mut files,
    );
    MdevctlCommandEffects {
        status: output.status.code(),
        stdout: normalise(&output.stdout),
        stderr,
        calls,
        sysfs_writes,
        files,
    }
}

/// Two identical hosts, of which one runs mdevctl 1.4 and the other our stand-in.
struct MdevctlHostPair {
    original: MdevctlTestHost,
    stand_in: MdevctlTestHost,
}

impl MdevctlHostPair {
    fn new() -> Self {
        let pair = Self {
            original: MdevctlTestHost::new(&ORIGINAL_MDEVCTL),
            stand_in: MdevctlTestHost::with_stand_in(),
        };
        for test_host in pair.both() {
            for folder in ["callouts", "notifiers"] {
                fs::create_dir_all(test_host.host.path(SCRIPT_DIRS[0]).join(folder)).unwrap();
            }
            fs::create_dir_all(test_host.host.path("etc/mdevctl.d")).unwrap();
        }
        pair
    }

    fn both(&self) -> [&MdevctlTestHost; 2] {
        [&self.original, &self.stand_in]
    }

    #[track_caller]
    fn assert_same_effects(
        &self,
        words: &[&str],
        input: &str,
        context: &str,
    ) -> MdevctlCommandEffects {
        let original = run_and_record(&self.original, words, input);
        let ours = run_and_record(&self.stand_in, words, input);
        assert!(
            original == ours,
            "{context}: {words:?} <{input}\noriginal: {original:#?}\nours: {ours:#?}"
        );
        ours
    }
}

#[test]
fn seeded_sequences_give_the_same_output_files_and_exit_status() {
    let seed_range = std::env::var("VGPUCTL_TEST_SEEDS").unwrap_or_else(|_| "0..24".into());
    let (from, to) = seed_range
        .split_once("..")
        .expect("VGPUCTL_TEST_SEEDS is a range such as 5..6");
    let mut seen = String::new();
    for seed in from.parse::<u64>().unwrap()..to.parse().unwrap() {
        let pair = MdevctlHostPair::new();
        let mut random = fastrand::Rng::with_seed(seed);
        for (path, settings) in sequences::scripts(&mut random) {
            for test_host in pair.both() {
                test_host.add_script(&path, &settings);
            }
        }
        for step in 0..70 {
            let (words, input) = sequences::command(&mut random);
            let effects =
                pair.assert_same_effects(&words, &input, &format!("seed {seed}, step {step}"));
            seen.push_str(&effects.stdout);
            seen.extend(effects.stderr);
            seen.extend(effects.calls);
        }
    }
    // Agreement is worth little if every command fails alike.
    let missed: Vec<_> = sequences::REQUIRED_OUTPUTS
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
    let uuid = format!("--uuid={}", UUIDS[0]);
    let parent = format!("--parent={}", PARENTS[0]);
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
    let pair = MdevctlHostPair::new();
    for test_host in pair.both() {
        test_host.add_mdev(UUIDS[0], PARENTS[0], "nvidia-700");
    }
    for (first_words, options) in [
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
            let mut words = vec!["mdevctl"];
            words.extend(&first_words);
            for (bit, option) in options.iter().enumerate() {
                if subset >> bit & 1 == 1 {
                    words.push(option);
                }
            }
            pair.assert_same_effects(
                &words,
                r#"{"mdev_type":"nvidia-700","start":"manual"}"#,
                "options",
            );
        }
    }
}

#[test]
fn odd_commands_and_hosts_give_the_same() {
    let pair = MdevctlHostPair::new();

    for test_host in pair.both() {
        test_host
            .host
            .write(&format!("etc/mdevctl.d/{}/notes.txt", PARENTS[0]), "");
        test_host.host.write("etc/mdevctl.d/README", "");
        test_host
            .host
            .write("sys/class/mdev_bus/unregistered/name", "");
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
        let words: Vec<_> = line.split(' ').collect();
        pair.assert_same_effects(&words, "", "odd");
    }
    // libvirt asks for this help text before an update, and goes by the exit status.
    for test_host in pair.both() {
        test_host
            .run("mdevctl modify --defined --live --jsonfile b --help")
            .exits(0)
            .stdout_has("--live");
        test_host
            .run("mdevctl help start")
            .exits(0)
            .stdout_has("--jsonfile");
        test_host.run("mdevctl").exits(2);
    }
}
