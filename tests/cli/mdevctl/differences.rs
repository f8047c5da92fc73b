//! The intended differences between our stand-in and mdevctl, on a host of plain files.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::symlink;

use serde_json::json;

use super::test_host::{MdevctlTestHost, PARENTS, UUIDS};
use crate::harness::{BINARY, run};

const PARENT: &str = PARENTS[0];
const GOOD_UUID: &str = UUIDS[0];
const BAD_UUID: &str = UUIDS[1];

/// Builds a host with one definition and no script directories.
fn host_with_definition() -> MdevctlTestHost {
    let test_host = MdevctlTestHost::with_stand_in();
    test_host
        .run(&format!(
            "mdevctl define -u {GOOD_UUID} -p {PARENT} -t nvidia-700 --auto"
        ))
        .exits(0);
    test_host
}

#[test]
fn a_corrupt_definition_is_named_hides_no_other_and_can_be_undefined() {
    let test_host = host_with_definition();
    let path = format!("etc/mdevctl.d/{PARENT}/{BAD_UUID}");
    let deep = "[".repeat(100_000);
    let huge = " ".repeat(2 << 20);
    for content in [
        &b""[..],
        b"\xff",
        b"7",
        br#"{"mdev_type":7,"start":"auto"}"#,
        deep.as_bytes(),
        huge.as_bytes(),
    ] {
        test_host.host.write(&path, content);
        let listed = test_host
            .run("mdevctl list --defined")
            .exits(0)
            .stderr_has(&path);
        assert_eq!(
            listed.stdout,
            format!("{GOOD_UUID} {PARENT} nvidia-700 auto\n")
        );
        test_host
            .run(&format!("mdevctl start-parent-mdevs {PARENT}"))
            .exits(0)
            .stderr_has(&path);
        let written: Vec<_> = test_host.apply_sysfs_writes(false).into_values().collect();
        assert_eq!(written, [GOOD_UUID]);

        for verb in ["start", "modify --manual"] {
            test_host
                .run(&format!("mdevctl {verb} -u {BAD_UUID}"))
                .exits(1)
                .stderr_has(&path);
        }
        test_host
            .run(&format!(
                "mdevctl define -u {BAD_UUID} -p {PARENT} -t nvidia-700"
            ))
            .exits(1);
        test_host
            .run(&format!("mdevctl undefine -u {BAD_UUID}"))
            .exits(0);
        assert!(!test_host.host.path(&path).exists());
    }
}

#[test]
fn a_parent_or_a_type_is_never_a_path() {
    let test_host = host_with_definition();
    let before = test_host.host.files();
    let outside = test_host.host.path("outside");
    for parent in [
        "..",
        ".",
        "",
        "../outside",
        outside.to_str().unwrap(),
        "../mdev_bus/matrix",
    ] {
        for verb in ["define", "modify", "start"] {
            let words = [
                "mdevctl",
                verb,
                "-u",
                BAD_UUID,
                "-p",
                parent,
                "--jsonfile=/dev/stdin",
            ];
            test_host
                .run_with_input(&words, r#"{"mdev_type":"nvidia-700","start":"auto"}"#)
                .exits(1)
                .stderr_has("parent");
        }
    }
    let type_id = "../../matrix/mdev_supported_types/nvidia-700";
    test_host
        .run(&format!("mdevctl start -p {PARENT} -t {type_id}"))
        .exits(1)
        .stderr_has("does not support mdev type");
    assert_eq!(test_host.host.files(), before);
}

#[test]
fn an_attribute_cannot_leave_its_device_s_directory() {
    let test_host = MdevctlTestHost::with_stand_in();
    symlink(
        "..",
        test_host
            .host
            .path(&format!("sys/bus/mdev/devices/{GOOD_UUID}/subsystem")),
    )
    .unwrap();
    let other_remove_file = test_host
        .host
        .path(&format!("sys/bus/mdev/devices/{BAD_UUID}/remove"));
    for name in [
        "./remove",
        &format!("subsystem/{BAD_UUID}/remove"),
        &format!("../{BAD_UUID}/remove"),
        other_remove_file.to_str().unwrap(),
    ] {
        let json = json!({"mdev_type": "nvidia-700", "start": "auto", "attrs": [{name: "1"}]});
        let words = [
            "mdevctl",
            "start",
            "-u",
            GOOD_UUID,
            "-p",
            PARENT,
            "--jsonfile=/dev/stdin",
        ];
        test_host
            .run_with_input(&words, &json.to_string())
            .exits(1)
            .stderr_has("Invalid attribute");
        assert_eq!(fs::read_to_string(&other_remove_file).unwrap(), "");
    }
}

#[test]
fn a_definition_is_replaced_whole_from_outside_its_directory() {
    let test_host = host_with_definition();
    let dir = test_host.host.path(&format!("etc/mdevctl.d/{PARENT}"));
    let mut reader = File::open(dir.join(GOOD_UUID)).unwrap();
    test_host
        .run(&format!("mdevctl modify -u {GOOD_UUID} --manual"))
        .exits(0);
    let mut old = String::new();
    reader.read_to_string(&mut old).unwrap();
    let new = fs::read_to_string(dir.join(GOOD_UUID)).unwrap();
    assert!(old.contains("auto"));
    assert!(new.contains("manual"));

    // The limit on file size is zero, so the kernel ends the command at its first write.
    let mut command = test_host.host.program("sh");
    command.args([
        "-c",
        "ulimit -c 0; ulimit -f 0; exec \"$@\"",
        "sh",
        BINARY,
        "--root",
        "host",
        "mdevctl",
    ]);
    assert_eq!(
        run(command.args(["modify", "-u", GOOD_UUID, "--auto"]))
            .status
            .code(),
        None
    );
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    let listed = test_host
        .run("mdevctl list --defined")
        .exits(0)
        .stdout_has("manual");
    assert_eq!(listed.stderr, "");
}

#[test]
fn what_makes_mdevctl_panic_or_fill_its_memory_is_an_error() {
    let test_host = MdevctlTestHost::with_stand_in();
    let words = ["mdevctl", "define", "-p", PARENT, "--jsonfile=/dev/stdin"];
    test_host
        .run_with_input(&words, r#"{"mdev_type":7,"start":"auto"}"#)
        .exits(1)
        .stderr_has("invalid json");
    test_host
        .run(&format!("mdevctl define -p {PARENT} --jsonfile /dev/zero"))
        .exits(1)
        .stderr_has("larger than");

    test_host.add_script(
        "etc/mdevctl.d/scripts.d/callouts/binary",
        r"capabilities=$(printf '\377')",
    );
    let mut command = test_host
        .host
        .command(&format!("mdevctl define -p {PARENT} -t nvidia-700"));
    command
        .env("MDEVCTL_ENV_ROOT", test_host.host.path(""))
        .stdout(File::create("/dev/full").unwrap());
    run(&mut command)
        .exits(1)
        .stderr_has("Failed to write data");
    assert!(
        test_host
            .take_text("calls")
            .contains("-e post -a define -s success")
    );
}

#[test]
fn the_environment_names_the_root_unless_an_option_does_and_sets_the_log_level() {
    let test_host = host_with_definition();
    test_host
        .host
        .write(&format!("etc/mdevctl.d/{PARENT}/{BAD_UUID}"), "");
    let list = |options: &[&str], root: &str, level: &str| {
        let mut command = test_host.host.program(BINARY);
        command.args(["mdevctl", "list", "-d"]).args(options);
        run(command
            .env("MDEVCTL_ENV_ROOT", root)
            .env("MDEVCTL_LOG", level))
        .exits(0)
        .stdout_has(GOOD_UUID)
    };
    list(&[], "host", "warn").stderr_has(BAD_UUID);
    assert_eq!(list(&["--root", "host"], "elsewhere", "error").stderr, "");
}

/// The group's node is missing in a container that has a `/dev` of its own.
#[test]
fn without_the_group_s_node_only_a_clean_scan_allows_a_stop() {
    let test_host = MdevctlTestHost::with_stand_in();
    test_host.add_mdev(GOOD_UUID, PARENT, "nvidia-700");
    symlink(
        "../7",
        test_host
            .host
            .path(&format!("sys/bus/mdev/devices/{GOOD_UUID}/iommu_group")),
    )
    .unwrap();
    let stop = || test_host.run(&format!("mdevctl stop -u {GOOD_UUID}"));
    stop().exits(1).stderr_has("does not rule a holder out");
    fs::create_dir_all(test_host.host.path("proc/1/fd")).unwrap();
    symlink(
        "anon_inode:[vfio-device]",
        test_host.host.path("proc/1/fd/3"),
    )
    .unwrap();
    stop().exits(1).stderr_has("does not rule a holder out");
    fs::remove_file(test_host.host.path("proc/1/fd/3")).unwrap();
    let hostdev =
        format!("<hostdev type='mdev'><source><address uuid='{GOOD_UUID}'/></source></hostdev>");
    let path = "run/libvirt/qemu/a.xml";
    test_host.host.write(
        path,
        format!(
            "<domstatus><domain><name>a</name><devices>{hostdev}</devices></domain></domstatus>"
        ),
    );
    stop().exits(1).stderr_has("is running on it");
    assert!(test_host.apply_sysfs_writes(false).is_empty());
    fs::remove_file(test_host.host.path(path)).unwrap();
    stop().exits(0);
}
