//! These tests give each input beyond its limit, and at its worst within it, under a cap on
//! memory. `docs/reference/limits.md` has the limits.

mod domains;
mod host;
mod imports;
mod mdevctl;
mod nova;
mod stored_files;

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::Value;

use crate::harness::{BINARY, CommandOutput, MIG_GPU, TestHost, definition, problem_codes, run};

const MIB: usize = 1 << 20;
const CONFIG_FILE: &str = "etc/vgpuctl/config.toml";

/// Builds a command that runs with 384 MiB of memory. The limit on CPU time only turns what would
/// take hours into a failure.
fn capped_command(host: &TestHost, flag: &str, arguments: &str) -> Command {
    let mut command = host.program("/usr/bin/prlimit");
    command
        .env_clear()
        .arg(format!("--data={}", 384 * MIB))
        .args(["--cpu=30", "--core=0"]);
    command
        .args([BINARY, flag, "host"])
        .args(arguments.split_whitespace());
    command
}

fn run_capped(host: &TestHost, arguments: &str) -> CommandOutput {
    run(&mut capped_command(host, "--sim", arguments))
}

/// Joins the pieces for the numbers from 0 to `count - 1`.
fn join_numbered(count: usize, piece: impl Fn(usize) -> String) -> String {
    (0..count).map(piece).collect()
}

/// Repeats the piece as often as it fits between `head` and `tail` in 1 MiB.
fn fill_one_mib(head: &str, piece: &str, tail: &str) -> String {
    [
        head,
        &piece.repeat((MIB - head.len() - tail.len()) / piece.len()),
        tail,
    ]
    .concat()
}

/// Puts a FIFO, `/dev/zero` and a file of a terabyte at the path in turn.
/// `check` gets the cause to expect.
fn with_each_endless_file(host: &TestHost, relative: &str, check: impl Fn(&str)) {
    let path = host.path(relative);
    host.write(relative, "");
    File::create(&path).unwrap().set_len(1 << 40).unwrap();
    check("larger than");
    fs::remove_file(&path).unwrap();
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    check("not a regular file");
    fs::remove_file(&path).unwrap();
    symlink("/dev/zero", &path).unwrap();
    check("not a regular file");
    fs::remove_file(&path).unwrap();
}

/// Writes one file, and links it so that it has `count` names.
fn write_linked_files(
    host: &TestHost,
    count: usize,
    name: impl Fn(usize) -> String,
    content: &str,
) {
    host.write(&name(0), content);
    for n in 1..count {
        fs::hard_link(host.path(&name(0)), host.path(&name(n))).unwrap();
    }
}

/// Builds a host with `count` files in `config.d`. A `{n}` in the content becomes the file's
/// number.
fn host_with_drop_ins(count: usize, content: &str) -> TestHost {
    let host = TestHost::simulated("");
    let name = |n| format!("etc/vgpuctl/config.d/{n:04}.toml");
    write_linked_files(&host, count, name, content);
    if content.contains("{n}") {
        for n in 0..count {
            fs::remove_file(host.path(&name(n))).unwrap();
            host.write(&name(n), content.replace("{n}", &n.to_string()));
        }
    }
    host
}

/// Changes a stored JSON file, and deletes the copies from which it could be repaired.
fn edit_json(host: &TestHost, relative: &str, change: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(host.path(relative)).unwrap()).unwrap();
    change(&mut value);
    host.delete_copies();
    host.write(relative, value.to_string());
}

#[test]
fn the_cap_is_in_force() {
    let host = TestHost::empty("--sim");
    let command = capped_command(&host, "--sim", "");
    let limits = command
        .get_args()
        .take_while(|argument| *argument != BINARY);
    run(host
        .program("/usr/bin/prlimit")
        .args(limits)
        .args(["sh", "-c", "ulimit -d"]))
    .exits(0)
    .stdout_has("393216\n");
}

#[test]
fn an_endless_config_is_refused() {
    let host = TestHost::simulated("");
    with_each_endless_file(&host, CONFIG_FILE, |cause| {
        run_capped(&host, "plan")
            .exits(2)
            .stderr_has(CONFIG_FILE)
            .stderr_has(cause);
    });
    for arguments in ["plan --config -", "import ansible -", "import mig-parted -"] {
        let mut command = capped_command(&host, "--sim", arguments);
        run(command.stdin(File::open("/dev/zero").unwrap()))
            .exits(2)
            .stderr_has("<stdin> is larger than 1 MiB");
    }
}

#[test]
fn the_files_of_a_config_are_limited_together() {
    let comment = fill_one_mib("", "#", "");
    run_capped(&host_with_drop_ins(4, &comment), "plan").exits(0);
    run_capped(&host_with_drop_ins(1024, &comment), "plan")
        .exits(2)
        .stderr_has("0004.toml the config is larger than 4 MiB");
    run_capped(&host_with_drop_ins(1025, ""), "plan")
        .exits(2)
        .stderr_has("more than 1024 config files");
    for (key, entry) in [
        ("pools", "[[pools]]\nname = 'p{n}'\ngpus = []"),
        ("domain_dirs", "host.domain_dirs = '/a'"),
        ("stop_units", "host.stop_units = 'a'"),
        ("classes", "nova.classes.700 = 'VGPU'"),
        ("flavors", "[[nova.flavors]]\ntype = 700"),
    ] {
        run_capped(&host_with_drop_ins(256, entry), "validate --offline").exits(0);
        let cause = format!("0256.toml, `{key}` has more than 256 entries");
        run_capped(&host_with_drop_ins(257, entry), "validate --offline")
            .exits(2)
            .stderr_has(&cause);
    }
    let host = host_with_drop_ins(1, "nova.flavor_defaults.extra_specs.a = 1");
    host.configure(&join_numbered(256, |n| {
        format!("nova.flavor_defaults.extra_specs.a{n} = 1\n")
    }));
    run_capped(&host, "validate --offline")
        .exits(2)
        .stderr_has("`extra_specs` has more than 256 entries");
}

#[test]
fn a_path_is_no_longer_than_linux_takes() {
    let host = TestHost::simulated("");
    host.configure(&format!("host.domain_dirs = '{}'", "/".repeat(4095)));
    run_capped(&host, "validate --offline").exits(0);
    host.configure(&format!("host.domain_dirs = '{}'", "/".repeat(4096)));
    run_capped(&host, "validate --offline")
        .exits(2)
        .stderr_has("a path of more than 4095 bytes");
}

#[test]
fn the_densest_toml_within_the_limit_is_read() {
    let host = TestHost::simulated("");
    let dotted = format!("{{{}a=1}},", "a.".repeat(60));
    for (config, cause) in [
        (fill_one_mib("a=[", "1,", "]"), "unknown key `a`"),
        (fill_one_mib("a=[", &dotted, "]"), "unknown key `a`"),
        (
            format!(
                "a={}1{}",
                format!("{{{}a=", "a.".repeat(78)).repeat(79),
                "}".repeat(79)
            ),
            "unknown key `a`",
        ),
        (fill_one_mib("", "=\n", ""), "not valid TOML"),
        (fill_one_mib("", "[a]\n", ""), "duplicate"),
        (
            fill_one_mib("vgpu_definitions=[", "{},", "]"),
            "more than 1024 definitions",
        ),
        (
            fill_one_mib("pools=[", "{name=1,gpus=[]},", "]"),
            "`pools` has more than 256 entries",
        ),
    ] {
        host.configure(&config);
        run_capped(&host, "--json plan").exits(2).stdout_has(cause);
    }
}

#[test]
fn many_files_of_mistakes_give_a_bounded_report() {
    let host = host_with_drop_ins(
        1024,
        &definition(MIG_GPU, &join_numbered(100, |n| format!("key{n} = 1\n"))),
    );
    let report = run_capped(&host, "--json validate --offline")
        .exits(2)
        .json();
    let unknown_keys = problem_codes(&report)
        .into_iter()
        .filter(|code| *code == "unknown-key");
    assert_eq!(unknown_keys.count(), 100 + 1023);
}

#[test]
fn one_uuid_given_very_often_is_refused() {
    let entry = |n| format!("{{mdev_type=1,index={n},uuid='{}'}},", "1".repeat(32));
    let body = format!("virtual_functions=[{}]", join_numbered(256, entry));
    run_capped(
        &host_with_drop_ins(240, &definition(MIG_GPU, &body)),
        "validate --offline",
    )
    .exits(2)
    .stderr_has("is given twice");
}

#[test]
fn a_glob_of_many_stars_is_matched() {
    let host = TestHost::simulated(&format!("--hostname {}", "a".repeat(60)));
    host.configure(&definition(
        MIG_GPU,
        &format!("hostname = '{}b'\nequal_vgpus = 2", "*a".repeat(30)),
    ));
    run_capped(&host, "plan")
        .exits(0)
        .stdout_has("Nothing to do");
}

#[test]
fn a_quoted_line_does_not_steer_the_terminal() {
    let host = TestHost::simulated("");
    host.configure("a = \u{9b}2J");
    let refusal = run_capped(&host, "plan").exits(2).stderr_has("1 | a = ¿2J");
    assert!(!refusal.stderr.contains('\u{9b}'));
}
