//! Tests of the files that vgpuctl writes for `[nova]`, of `on_change`, and of the mdevctl
//! definitions that would stop nova-compute.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use serde_json::{Value, json};

use crate::fake_root::{FIRST_GPU, host_with_mdev_parents, mdev_definition, spawn_fake_driver};
use crate::harness::{
    REFERENCE_CONFIG, SLICED_GPU, TestHost, array_items, definition, problem_codes,
    reference_with_sliced_type,
};
use crate::running::{CONVERGED, DaemonProcess};
use crate::service::NotifySocket;

pub const NOVA_CONF_FILE: &str = "etc/nova/nova.conf.d/vgpuctl.conf";
pub const PROVIDER_CONFIG_FILE: &str = "etc/nova/provider_config/vgpuctl.yaml";
const MDEVCTL_DEFINITION: &str = "etc/mdevctl.d/0000:17:00.4/dd6fb582-c587-5602-8c50-5145c69f3074";

fn nova_table(on_change: &str) -> String {
    format!(
        "[nova]\nconfig_file = '/{NOVA_CONF_FILE}'\nprovider_config_file = '/{PROVIDER_CONFIG_FILE}'\non_change = {on_change}\n"
    )
}

/// Appends a `[nova]` table, last, so that a test can append more keys to it.
pub fn with_nova_table(config: &str) -> String {
    config.to_owned() + &nova_table("['restart', 'nova']")
}

/// Returns how often the `on_change` of `with_nova_table` has run.
pub fn nova_restart_count(host: &TestHost) -> usize {
    array_items(&host.driver_log())
        .iter()
        .filter(|line| *line == "run restart nova")
        .count()
}

pub fn read_host_file(host: &TestHost, path: &str) -> String {
    fs::read_to_string(host.path(path)).unwrap()
}

#[test]
fn the_files_follow_the_last_applied_layout_and_only_a_difference_restarts_nova() {
    let host = TestHost::simulated("");
    host.configure(&with_nova_table(REFERENCE_CONFIG));
    let both_files = json!([
        format!("/{NOVA_CONF_FILE}"),
        format!("/{PROVIDER_CONFIG_FILE}")
    ]);
    assert_eq!(host.run_json("plan", 0)["files"], both_files);
    assert_eq!(
        (
            &host.run_json("apply", 0)["files"],
            nova_restart_count(&host)
        ),
        (&both_files, 1)
    );
    assert!(read_host_file(&host, NOVA_CONF_FILE).ends_with(&host.run_ok("nova config").stdout));
    assert!(
        read_host_file(&host, PROVIDER_CONFIG_FILE)
            .ends_with(&host.run_ok("nova provider-config").stdout)
    );
    host.nova_check("").exits(0);
    host.run_ok("plan --check");

    // Neither a failed boot, a blocked change, a broken config nor a corrupt record reaches Nova.
    let inodes = || {
        [NOVA_CONF_FILE, PROVIDER_CONFIG_FILE].map(|path| host.path(path).metadata().unwrap().ino())
    };
    let before = inodes();
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.run_ok("sim reboot");
    host.run_ok("sim fault fail create-vgpu");
    host.run("apply").exits(1);
    host.run_ok("sim fault clear");
    host.configure(&with_nova_table(&reference_with_sliced_type("nvidia-694")));
    assert_eq!(host.run_json("plan", 3)["files"], json!([]));
    host.run("apply").exits(3);
    host.configure(&(with_nova_table(REFERENCE_CONFIG) + "classes.700 = 'VGPU'\nnde = 'a'"));
    host.run("apply").exits(2);
    host.configure(&with_nova_table(&reference_with_sliced_type("nvidia-694")));
    let record = "var/lib/vgpuctl/gpus/0000:17:00.0.json";
    let intact_record = read_host_file(&host, record);
    host.delete_copies();
    host.write(record, "{");
    host.run("apply").exits(1);
    host.write(record, intact_record);
    assert_eq!((inodes(), nova_restart_count(&host)), (before, 1));

    host.run_ok("sim delete-guest render-1");
    host.run_ok("apply --gpu 65:00.0 --ignore-stopped-guests")
        .stdout_has("vgpuctl.conf  rewritten");
    assert!(
        read_host_file(&host, NOVA_CONF_FILE)
            .contains("enabled_mdev_types = nvidia-694,nvidia-699,nvidia-700\n")
    );
    host.run_ok("unmanage 17:00.0")
        .stderr_has("drops out of Nova's config");
    assert_eq!(
        (
            read_host_file(&host, PROVIDER_CONFIG_FILE).contains("17_00"),
            nova_restart_count(&host)
        ),
        (false, 3)
    );
}

#[test]
fn a_file_that_was_edited_or_deleted_is_a_difference_and_is_put_back() {
    let host = TestHost::converged("", &with_nova_table(REFERENCE_CONFIG));
    let expected_conf = read_host_file(&host, NOVA_CONF_FILE);
    host.write(NOVA_CONF_FILE, expected_conf.replace("00.4", "00.1"));
    host.run("status --check")
        .exits(4)
        .stdout_has("vgpuctl.conf is out of date");
    fs::remove_file(host.path(PROVIDER_CONFIG_FILE)).unwrap();
    assert_eq!(
        (
            &host.run_json("apply", 0)["changed"],
            read_host_file(&host, NOVA_CONF_FILE),
            nova_restart_count(&host)
        ),
        (&json!(true), expected_conf, 2)
    );
}

/// Creates a fake root that has a real shell and one mdev parent. Its config has vgpuctl write
/// Nova's files and run this `on_change`.
fn host_with_on_change(on_change: &str) -> TestHost {
    let host = host_with_mdev_parents(&[FIRST_GPU]);
    fs::create_dir(host.path("bin")).unwrap();
    symlink("/bin/sh", host.path("bin/sh")).unwrap();
    host.configure(&mdev_definition(FIRST_GPU, 4));
    let driver = spawn_fake_driver(&host, FIRST_GPU, 4);
    host.run_ok("apply");
    driver.join().unwrap();
    host.configure(&(mdev_definition(FIRST_GPU, 4) + &nova_table(on_change)));
    host
}

#[test]
fn a_command_that_fails_or_hangs_is_reported_and_run_again_until_it_succeeds() {
    let host = host_with_on_change("'echo no such unit >&2; exit 5'");
    let set_on_change =
        |on_change: &str| host.configure(&(mdev_definition(FIRST_GPU, 4) + &nova_table(on_change)));
    host.run("apply")
        .exits(1)
        .stderr_has("`on_change` failed, and said: no such unit");
    assert_eq!(
        problem_codes(&host.run_json("status", 0)),
        ["on-change-due"]
    );
    set_on_change("'sleep 600'\non_change_deadline = 1");
    host.run("apply")
        .exits(1)
        .stderr_has("`on_change` was killed after 1s");
    set_on_change("['systemctl', 'restart']");
    host.run("apply")
        .exits(1)
        .stderr_has("there is no systemctl in /usr/local/sbin");

    set_on_change("['sh', '-c', 'echo \"$1\" >>host/ran', 'sh', 'a; $b']");
    host.run_ok("apply");
    assert_eq!(
        (
            problem_codes(&host.run_json("apply", 0)),
            read_host_file(&host, "ran")
        ),
        (vec![], "a; $b\n".into())
    );
}

#[test]
fn on_change_delays_neither_readiness_nor_a_reload() {
    // The command waits, as a unit that is ordered after vgpuctl.service would, until the test has
    // seen the daemon answer.
    let host = host_with_on_change("'read line <host/go'");
    mkfifo(&host.path("go"), Mode::S_IRWXU).unwrap();
    let (notifications, daemon) = NotifySocket::start_daemon(&host);
    notifications.read_until("READY=1");
    assert!(host.path(NOVA_CONF_FILE).exists());
    std::thread::spawn(move || notifications.drain());
    let open_fifo = || {
        fs::File::options()
            .write(true)
            .open(host.path("go"))
            .unwrap()
    };

    // A change that comes while the command runs makes the command run once more.
    let mut first_fifo = open_fifo();
    fs::remove_file(host.path(NOVA_CONF_FILE)).unwrap();
    assert_eq!(
        host.run_json("apply", 0)["files"],
        json!([format!("/{NOVA_CONF_FILE}")])
    );
    let second_fifo = host.path("go.next");
    mkfifo(&second_fifo, Mode::S_IRWXU).unwrap();
    fs::rename(second_fifo, host.path("go")).unwrap();
    first_fifo.write_all(b"\n").unwrap();
    open_fifo().write_all(b"\n").unwrap();
    daemon.wait_for_log("`on_change` has succeeded");
    assert_eq!(problem_codes(&host.run_json("status", 0)), [""; 0]);
}

#[test]
fn the_definition_of_an_mdev_that_cannot_be_made_is_set_aside_until_it_is_back() {
    let host = TestHost::converged("", &with_nova_table(REFERENCE_CONFIG));
    let mut content: Value = read_host_file(&host, MDEVCTL_DEFINITION).parse().unwrap();
    content["attrs"] = json!([{"note": "kept"}]);
    host.write(MDEVCTL_DEFINITION, content.to_string());
    let definition_count = || {
        host.files()
            .keys()
            .filter(|path| path.starts_with(host.path("etc/mdevctl.d")) && path.is_file())
            .count()
    };

    for (fault, expected_count) in [
        ("fail create-vgpu --gpu 17:00.0 --times 2", 5),
        ("hang query --gpu 17:00.0", 2),
        ("late-driver 1h", 0),
    ] {
        host.run_ok("sim reboot");
        host.run_ok(&format!("sim fault {fault}"));
        host.run("apply").exits(1).stderr_has("is set aside");
        assert_eq!(definition_count(), expected_count, "{fault}");
        host.run_ok("sim fault clear");
        assert_eq!(problem_codes(&host.run_json("apply", 0)), [""; 0]);
        assert_eq!(
            (
                definition_count(),
                read_host_file(&host, MDEVCTL_DEFINITION)
                    .parse::<Value>()
                    .unwrap()
            ),
            (6, content.clone()),
            "{fault}"
        );
    }
}

#[test]
fn definitions_are_set_aside_before_a_readiness_that_comes_by_the_deadline() {
    let host = TestHost::converged(
        "",
        &(with_nova_table(REFERENCE_CONFIG) + "[daemon]\nboot_deadline = 1"),
    );
    host.run_ok("sim reboot");
    host.run_ok("sim fault delay 1h create-vgpu");
    let (notifications, _daemon) = NotifySocket::start_daemon(&host);
    assert!(
        !notifications
            .read_until("READY=1")
            .contains(&format!("STATUS={CONVERGED}"))
    );
    assert!(!host.path(MDEVCTL_DEFINITION).exists());
}

#[test]
fn a_file_that_is_renamed_does_not_stay_behind() {
    let host = TestHost::converged("", &with_nova_table(REFERENCE_CONFIG));
    host.configure(&with_nova_table(REFERENCE_CONFIG).replace("vgpuctl.", "gpus."));
    assert_eq!(array_items(&host.run_json("apply", 0)["files"]).len(), 4);
    assert!(!host.path(NOVA_CONF_FILE).exists() && !host.path(PROVIDER_CONFIG_FILE).exists());
    assert_eq!(
        (
            &host.run_json("apply", 0)["files"],
            nova_restart_count(&host)
        ),
        (&json!([]), 2)
    );
}

#[test]
fn beside_a_daemon_the_files_follow_its_config_and_not_an_edit() {
    let host = TestHost::converged("", &with_nova_table(REFERENCE_CONFIG));
    let _daemon = DaemonProcess::start(&host, "", CONVERGED);
    host.configure(&(with_nova_table(REFERENCE_CONFIG) + "node = 'edited'"));
    host.run_ok("unmanage 17:00.0");
    assert!(
        !read_host_file(&host, PROVIDER_CONFIG_FILE).contains("17_00")
            && !read_host_file(&host, PROVIDER_CONFIG_FILE).contains("edited")
    );
}

#[test]
fn vendor_vfio_devices_that_come_after_nova_compute_restart_it() {
    let config = definition(SLICED_GPU, "equal_vgpus = 2");
    let host = TestHost::converged("--interface vfio", &with_nova_table(&config));
    host.run_ok("sim reboot");
    host.run_ok("apply");
    assert_eq!(nova_restart_count(&host), 1);
    host.run_ok("sim start-process nova-compute");
    host.run_ok("reset 65:00.0");
    assert_eq!(nova_restart_count(&host), 2);
    host.configure(&(config + "[nova]"));
    assert_eq!(
        problem_codes(&host.run_json("reset 65:00.0", 0)),
        ["nova-restart-needed"]
    );
}
