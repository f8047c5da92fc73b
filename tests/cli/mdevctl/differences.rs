//! Where ours is meant to differ from mdevctl, on a host of plain files.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::symlink;

use serde_json::json;

use super::tree::{PARENTS, Tree, UUIDS};
use crate::harness::{BINARY, run};

const PARENT: &str = PARENTS[0];
const GOOD: &str = UUIDS[0];
const BAD: &str = UUIDS[1];

/// It has no script directories.
fn with_definition() -> Tree {
    let tree = Tree::ours();
    tree.run(&format!(
        "mdevctl define -u {GOOD} -p {PARENT} -t nvidia-700 --auto"
    ))
    .exits(0);
    tree
}

#[test]
fn a_corrupt_definition_is_named_hides_no_other_and_can_be_undefined() {
    let (tree, path) = (with_definition(), format!("etc/mdevctl.d/{PARENT}/{BAD}"));
    let (deep, huge) = ("[".repeat(100_000), " ".repeat(2 << 20));
    for content in [
        &b""[..],
        b"\xff",
        b"7",
        br#"{"mdev_type":7,"start":"auto"}"#,
        deep.as_bytes(),
        huge.as_bytes(),
    ] {
        tree.host.write(&path, content);
        let listed = tree.run("mdevctl list --defined").exits(0).says(&path);
        assert_eq!(listed.stdout, format!("{GOOD} {PARENT} nvidia-700 auto\n"));
        tree.run(&format!("mdevctl start-parent-mdevs {PARENT}"))
            .exits(0)
            .says(&path);
        assert_eq!(tree.react(false).into_values().collect::<Vec<_>>(), [GOOD]);

        for verb in ["start", "modify --manual"] {
            tree.run(&format!("mdevctl {verb} -u {BAD}"))
                .exits(1)
                .says(&path);
        }
        tree.run(&format!(
            "mdevctl define -u {BAD} -p {PARENT} -t nvidia-700"
        ))
        .exits(1);
        tree.run(&format!("mdevctl undefine -u {BAD}")).exits(0);
        assert!(!tree.host.path(&path).exists());
    }
}

#[test]
fn a_parent_or_a_type_is_never_a_path() {
    let tree = with_definition();
    let (before, outside) = (tree.host.files(), tree.host.path("outside"));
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
                BAD,
                "-p",
                parent,
                "--jsonfile=/dev/stdin",
            ];
            tree.call(&words, r#"{"mdev_type":"nvidia-700","start":"auto"}"#)
                .exits(1)
                .says("parent");
        }
    }
    let kind = "../../matrix/mdev_supported_types/nvidia-700";
    tree.run(&format!("mdevctl start -p {PARENT} -t {kind}"))
        .exits(1)
        .says("does not support mdev type");
    assert_eq!(tree.host.files(), before);
}

#[test]
fn an_attribute_cannot_leave_its_device_s_directory() {
    let tree = Tree::ours();
    symlink(
        "..",
        tree.host
            .path(&format!("sys/bus/mdev/devices/{GOOD}/subsystem")),
    )
    .unwrap();
    let victim = tree
        .host
        .path(&format!("sys/bus/mdev/devices/{BAD}/remove"));
    for name in [
        "./remove",
        &format!("subsystem/{BAD}/remove"),
        &format!("../{BAD}/remove"),
        victim.to_str().unwrap(),
    ] {
        let json = json!({"mdev_type": "nvidia-700", "start": "auto", "attrs": [{name: "1"}]});
        let words = [
            "mdevctl",
            "start",
            "-u",
            GOOD,
            "-p",
            PARENT,
            "--jsonfile=/dev/stdin",
        ];
        tree.call(&words, &json.to_string())
            .exits(1)
            .says("Invalid attribute");
        assert_eq!(fs::read_to_string(&victim).unwrap(), "");
    }
}

#[test]
fn a_definition_is_replaced_whole_from_outside_its_directory() {
    let tree = with_definition();
    let dir = tree.host.path(&format!("etc/mdevctl.d/{PARENT}"));
    let mut reader = File::open(dir.join(GOOD)).unwrap();
    tree.run(&format!("mdevctl modify -u {GOOD} --manual"))
        .exits(0);
    let mut old = String::new();
    reader.read_to_string(&mut old).unwrap();
    assert!(
        old.contains("auto")
            && fs::read_to_string(dir.join(GOOD))
                .unwrap()
                .contains("manual")
    );

    // With no room for a single byte, the kernel ends it at its first write.
    let mut command = tree.host.program("sh");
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
        run(command.args(["modify", "-u", GOOD, "--auto"]))
            .status
            .code(),
        None
    );
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    let listed = tree.run("mdevctl list --defined").exits(0).prints("manual");
    assert_eq!(listed.stderr, "");
}

#[test]
fn what_makes_mdevctl_panic_or_fill_its_memory_is_an_error() {
    let tree = Tree::ours();
    let words = ["mdevctl", "define", "-p", PARENT, "--jsonfile=/dev/stdin"];
    tree.call(&words, r#"{"mdev_type":7,"start":"auto"}"#)
        .exits(1)
        .says("invalid json");
    tree.run(&format!("mdevctl define -p {PARENT} --jsonfile /dev/zero"))
        .exits(1)
        .says("larger than");

    tree.add_script(
        "etc/mdevctl.d/scripts.d/callouts/binary",
        r"capabilities=$(printf '\377')",
    );
    let mut command = tree
        .host
        .command(&format!("mdevctl define -p {PARENT} -t nvidia-700"));
    command
        .env("MDEVCTL_ENV_ROOT", tree.host.path(""))
        .stdout(File::create("/dev/full").unwrap());
    run(&mut command).exits(1).says("Failed to write data");
    assert!(tree.take("calls").contains("-e post -a define -s success"));
}

#[test]
fn the_environment_names_the_root_unless_an_option_does_and_sets_the_log_level() {
    let tree = with_definition();
    tree.host
        .write(&format!("etc/mdevctl.d/{PARENT}/{BAD}"), "");
    let list = |options: &[&str], root: &str, level: &str| {
        let mut command = tree.host.program(BINARY);
        command.args(["mdevctl", "list", "-d"]).args(options);
        run(command
            .env("MDEVCTL_ENV_ROOT", root)
            .env("MDEVCTL_LOG", level))
        .exits(0)
        .prints(GOOD)
    };
    list(&[], "host", "warn").says(BAD);
    assert_eq!(list(&["--root", "host"], "elsewhere", "error").stderr, "");
}

/// As in a container with a `/dev` of its own.
#[test]
fn without_the_group_s_node_only_a_clean_scan_allows_a_stop() {
    let tree = Tree::ours();
    tree.start(GOOD, PARENT, "nvidia-700");
    symlink(
        "../7",
        tree.host
            .path(&format!("sys/bus/mdev/devices/{GOOD}/iommu_group")),
    )
    .unwrap();
    let stop = || tree.run(&format!("mdevctl stop -u {GOOD}"));
    stop().exits(1).says("does not rule a holder out");
    fs::create_dir_all(tree.host.path("proc/1/fd")).unwrap();
    symlink("anon_inode:[vfio-device]", tree.host.path("proc/1/fd/3")).unwrap();
    stop().exits(1).says("does not rule a holder out");
    fs::remove_file(tree.host.path("proc/1/fd/3")).unwrap();
    let hostdev =
        format!("<hostdev type='mdev'><source><address uuid='{GOOD}'/></source></hostdev>");
    let path = "run/libvirt/qemu/a.xml";
    tree.host.write(
        path,
        format!(
            "<domstatus><domain><name>a</name><devices>{hostdev}</devices></domain></domstatus>"
        ),
    );
    stop().exits(1).says("is running on it");
    assert!(tree.react(false).is_empty());
    fs::remove_file(tree.host.path(path)).unwrap();
    stop().exits(0);
}
