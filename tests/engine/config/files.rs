//! Tests of which config files are read, and in which order.

use std::fs;

use tempfile::TempDir;
use vgpuctl_host::ConfigSource;
use vgpuctl_host::config_source::{MAX_FILE_BYTES, MAX_FILES};

use super::{DEFINITION_HEADER, assert_problems, summary, *};

fn dir_with(files: &[(&str, &str)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    fs::create_dir(dir.path().join("config.d")).unwrap();
    for (name, text) in files {
        fs::write(dir.path().join(name), text).unwrap();
    }
    dir
}

fn load(dir: &TempDir) -> Config {
    ConfigSource::Standard(dir.path().into()).load()
}

#[test]
fn the_main_file_comes_first_and_drop_ins_follow_by_name() {
    let dir = dir_with(
        &[
            "config.d/9.toml",
            "config.d/10.toml",
            "config.d/a.TOML",
            "config.d/.hidden.toml",
            "config.d/a.toml.bak",
            "config.d/a.toml~",
            "config.toml",
            "beside.toml",
        ]
        .map(|name| (name, "")),
    );
    let paths = |names: &[&str]| -> Vec<String> {
        let drop_ins = ["config.d/10.toml", "config.d/9.toml", "config.d/a.TOML"];
        names
            .iter()
            .chain(&drop_ins)
            .map(|name| dir.path().join(name).display().to_string())
            .collect()
    };
    assert_eq!(load(&dir).files, paths(&["config.toml"]));
    assert_eq!(
        ConfigSource::Named(dir.path().into()).load().files,
        paths(&["config.toml", "beside.toml"])
    );
    assert_eq!(
        ConfigSource::Named(dir.path().join("config.toml"))
            .load()
            .files
            .len(),
        1
    );
}

#[test]
fn a_later_value_replaces_an_earlier_one_and_lists_add_up() {
    let first = format!(
        "host = {{ deadline = 10, stop_units = ['a'] }}\ndaemon.settle = 5\n{DEFINITION_HEADER}vgpus = {{}}"
    );
    let second = format!(
        "host = {{ deadline = 20, stop_units = ['b'] }}\n[daemon]\n{DEFINITION_HEADER}unmanaged = true"
    );
    let config = load(&dir_with(&[
        ("config.toml", &first),
        ("config.d/site.toml", &second),
    ]));
    assert_eq!(
        summary(&config),
        ["0000:17:00.0 vgpus []", "0000:17:00.0 unmanaged"]
    );
    assert_eq!(
        (
            config.settings.host.deadline().as_secs(),
            config.settings.settle().as_secs()
        ),
        (20, 5)
    );
    assert_eq!(config.settings.host.stop_units, ["a", "b"]);
}

#[test]
fn a_broken_file_is_named_and_hides_no_problem_of_the_next() {
    let config = load(&dir_with(&[
        ("config.toml", "\n[host"),
        ("config.d/b.toml", DEFINITION_HEADER),
    ]));
    assert_problems(
        &config,
        &[
            (2, "syntax", "not valid TOML"),
            (1, "missing-key", "asks for nothing"),
        ],
    );
    let files: Vec<_> = config
        .all_problems()
        .map(|problem| problem.places[0].file.clone())
        .collect();
    assert_eq!(files, config.files);
}

#[test]
fn only_the_standard_place_may_be_absent() {
    let absent = dir_with(&[]).path().join("absent");
    assert!(ConfigSource::Standard(absent.clone()).load().is_absent());
    assert_problems(
        &ConfigSource::Named(absent).load(),
        &[(0, "config-unreadable", "absent")],
    );
}

#[test]
fn a_dangling_link_or_a_pipe_is_not_taken_for_an_empty_file() {
    let dir = dir_with(&[]);
    std::os::unix::fs::symlink("gone", dir.path().join("config.toml")).unwrap();
    nix::unistd::mkfifo(
        &dir.path().join("config.d/pipe.toml"),
        nix::sys::stat::Mode::S_IRWXU,
    )
    .unwrap();
    assert_problems(
        &load(&dir),
        &[
            (0, "config-unreadable", "config.toml"),
            (0, "config-unreadable", "not a regular file"),
        ],
    );
}

#[test]
fn the_size_and_number_of_files_are_limited() {
    let of_size = |bytes: u64| load(&dir_with(&[("config.toml", &"#".repeat(bytes as usize))]));
    assert_problems(&of_size(MAX_FILE_BYTES), &[]);
    assert_problems(
        &of_size(MAX_FILE_BYTES + 1),
        &[(0, "limit", "larger than 1 MiB")],
    );

    let dir = dir_with(&[]);
    for number in 0..MAX_FILES {
        fs::write(dir.path().join(format!("config.d/{number}.toml")), "").unwrap();
    }
    assert_problems(&load(&dir), &[]);
    fs::write(dir.path().join("config.toml"), "").unwrap();
    assert_problems(&load(&dir), &[(0, "limit", "more than 1024 config files")]);
}
