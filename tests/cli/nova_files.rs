//! The files that `[nova]` keeps, its `on_change`, and the definitions that would stop nova-compute.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use serde_json::{Value, json};

use crate::fake_root::{FIRST, asking_for, host_with, play_driver};
use crate::harness::{Host, REFERENCE, SLICED_GPU, codes, definition, items, retyped};
use crate::running::{CONVERGED, Daemon};
use crate::service::Systemd;

pub const CONF: &str = "etc/nova/nova.conf.d/vgpuctl.conf";
pub const YAML: &str = "etc/nova/provider_config/vgpuctl.yaml";
const DEFINITION: &str = "etc/mdevctl.d/0000:17:00.4/dd6fb582-c587-5602-8c50-5145c69f3074";

fn table(on_change: &str) -> String {
    format!(
        "[nova]\nconfig_file = '/{CONF}'\nprovider_config_file = '/{YAML}'\non_change = {on_change}\n"
    )
}

pub fn with_nova(config: &str) -> String {
    config.to_owned() + &table("['restart', 'nova']")
}

pub fn restarts(host: &Host) -> usize {
    items(&host.driver_log())
        .iter()
        .filter(|line| *line == "run restart nova")
        .count()
}

pub fn read(host: &Host, path: &str) -> String {
    fs::read_to_string(host.path(path)).unwrap()
}

#[test]
fn the_files_follow_the_last_applied_layout_and_only_a_difference_restarts_nova() {
    let host = Host::simulated("");
    host.configure(&with_nova(REFERENCE));
    let both = json!([format!("/{CONF}"), format!("/{YAML}")]);
    assert_eq!(host.json("plan", 0)["files"], both);
    assert_eq!(
        (&host.json("apply", 0)["files"], restarts(&host)),
        (&both, 1)
    );
    assert!(read(&host, CONF).ends_with(&host.ok("nova config").stdout));
    assert!(read(&host, YAML).ends_with(&host.ok("nova provider-config").stdout));
    host.nova_check("").exits(0);
    host.ok("plan --check");

    // Neither a failed boot, a blocked change, a broken config nor a corrupt record reaches Nova.
    let inodes = || [CONF, YAML].map(|path| host.path(path).metadata().unwrap().ino());
    let before = inodes();
    host.ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.ok("sim reboot");
    host.ok("sim fault fail create-vgpu");
    host.run("apply").exits(1);
    host.ok("sim fault clear");
    host.configure(&with_nova(&retyped("nvidia-694")));
    assert_eq!(host.json("plan", 3)["files"], json!([]));
    host.run("apply").exits(3);
    host.configure(&(with_nova(REFERENCE) + "classes.700 = 'VGPU'\nnde = 'a'"));
    host.run("apply").exits(2);
    host.configure(&with_nova(&retyped("nvidia-694")));
    let record = "var/lib/vgpuctl/gpus/0000:17:00.0.json";
    let sound = read(&host, record);
    host.lose_copies();
    host.write(record, "{");
    host.run("apply").exits(1);
    host.write(record, sound);
    assert_eq!((inodes(), restarts(&host)), (before, 1));

    host.ok("sim delete-guest render-1");
    host.ok("apply --gpu 65:00.0 --ignore-stopped-guests")
        .prints("vgpuctl.conf  rewritten");
    assert!(read(&host, CONF).contains("enabled_mdev_types = nvidia-694,nvidia-699,nvidia-700\n"));
    host.ok("unmanage 17:00.0")
        .says("drops out of Nova's config");
    assert_eq!(
        (read(&host, YAML).contains("17_00"), restarts(&host)),
        (false, 3)
    );
}

#[test]
fn a_file_that_was_edited_or_deleted_is_a_difference_and_is_put_back() {
    let host = Host::converged("", &with_nova(REFERENCE));
    let right = read(&host, CONF);
    host.write(CONF, right.replace("00.4", "00.1"));
    host.run("status --check")
        .exits(4)
        .prints("vgpuctl.conf is out of date");
    fs::remove_file(host.path(YAML)).unwrap();
    assert_eq!(
        (
            &host.json("apply", 0)["changed"],
            read(&host, CONF),
            restarts(&host)
        ),
        (&json!(true), right, 2)
    );
}

/// A real shell is at hand, and the config keeps Nova's files for one mdev.
fn host_that_runs(on_change: &str) -> Host {
    let host = host_with(&[FIRST]);
    fs::create_dir(host.path("bin")).unwrap();
    symlink("/bin/sh", host.path("bin/sh")).unwrap();
    host.configure(&asking_for(FIRST, 4));
    let driver = play_driver(&host, FIRST, 4);
    host.ok("apply");
    driver.join().unwrap();
    host.configure(&(asking_for(FIRST, 4) + &table(on_change)));
    host
}

#[test]
fn a_command_that_fails_or_hangs_is_reported_and_run_again_until_it_succeeds() {
    let host = host_that_runs("'echo no such unit >&2; exit 5'");
    let then = |on_change: &str| host.configure(&(asking_for(FIRST, 4) + &table(on_change)));
    host.run("apply")
        .exits(1)
        .says("`on_change` failed, and said: no such unit");
    assert_eq!(codes(&host.json("status", 0)), ["on-change-due"]);
    then("'sleep 600'\non_change_deadline = 1");
    host.run("apply")
        .exits(1)
        .says("`on_change` was killed after 1s");
    then("['systemctl', 'restart']");
    host.run("apply")
        .exits(1)
        .says("there is no systemctl in /usr/local/sbin");

    then("['sh', '-c', 'echo \"$1\" >>host/ran', 'sh', 'a; $b']");
    host.ok("apply");
    assert_eq!(
        (codes(&host.json("apply", 0)), read(&host, "ran")),
        (vec![], "a; $b\n".into())
    );
}

#[test]
fn the_command_holds_up_neither_readiness_nor_a_reload() {
    // It waits as a unit that is ordered after ours would, until the test has seen the daemon answer.
    let host = host_that_runs("'read line <host/go'");
    nix::unistd::mkfifo(&host.path("go"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let (systemd, daemon) = Systemd::start(&host);
    systemd.until("READY=1");
    assert!(host.path(CONF).exists());
    std::thread::spawn(move || systemd.drain());
    let let_go = || {
        fs::File::options()
            .write(true)
            .open(host.path("go"))
            .unwrap()
    };

    // A change that comes while it runs has it run once more.
    let mut first = let_go();
    fs::remove_file(host.path(CONF)).unwrap();
    assert_eq!(host.json("apply", 0)["files"], json!([format!("/{CONF}")]));
    let second = host.path("go.next");
    nix::unistd::mkfifo(&second, nix::sys::stat::Mode::S_IRWXU).unwrap();
    fs::rename(second, host.path("go")).unwrap();
    std::io::Write::write_all(&mut first, b"\n").unwrap();
    std::io::Write::write_all(&mut let_go(), b"\n").unwrap();
    daemon.logs("`on_change` has succeeded");
    assert_eq!(codes(&host.json("status", 0)), [""; 0]);
}

#[test]
fn the_definition_of_an_mdev_that_cannot_be_made_is_set_aside_until_it_is_back() {
    let host = Host::converged("", &with_nova(REFERENCE));
    let mut content: Value = read(&host, DEFINITION).parse().unwrap();
    content["attrs"] = json!([{"note": "kept"}]);
    host.write(DEFINITION, content.to_string());
    let defined = || {
        host.files()
            .keys()
            .filter(|path| path.starts_with(host.path("etc/mdevctl.d")) && path.is_file())
            .count()
    };

    for (fault, left) in [
        ("fail create-vgpu --gpu 17:00.0 --times 2", 5),
        ("hang query --gpu 17:00.0", 2),
        ("late-driver 1h", 0),
    ] {
        host.ok("sim reboot");
        host.ok(&format!("sim fault {fault}"));
        host.run("apply").exits(1).says("is set aside");
        assert_eq!(defined(), left, "{fault}");
        host.ok("sim fault clear");
        assert_eq!(codes(&host.json("apply", 0)), [""; 0]);
        assert_eq!(
            (defined(), read(&host, DEFINITION).parse::<Value>().unwrap()),
            (6, content.clone()),
            "{fault}"
        );
    }
}

#[test]
fn definitions_are_set_aside_before_a_readiness_that_comes_by_the_deadline() {
    let host = Host::converged("", &(with_nova(REFERENCE) + "[daemon]\nboot_deadline = 1"));
    host.ok("sim reboot");
    host.ok("sim fault delay 1h create-vgpu");
    let (systemd, _daemon) = Systemd::start(&host);
    assert!(
        !systemd
            .until("READY=1")
            .contains(&format!("STATUS={CONVERGED}"))
    );
    assert!(!host.path(DEFINITION).exists());
}

#[test]
fn a_file_that_is_renamed_does_not_stay_behind() {
    let host = Host::converged("", &with_nova(REFERENCE));
    host.configure(&with_nova(REFERENCE).replace("vgpuctl.", "gpus."));
    assert_eq!(items(&host.json("apply", 0)["files"]).len(), 4);
    assert!(!host.path(CONF).exists() && !host.path(YAML).exists());
    assert_eq!(
        (&host.json("apply", 0)["files"], restarts(&host)),
        (&json!([]), 2)
    );
}

#[test]
fn beside_a_daemon_the_files_follow_its_config_and_not_an_edit() {
    let host = Host::converged("", &with_nova(REFERENCE));
    let _daemon = Daemon::start(&host, "", CONVERGED);
    host.configure(&(with_nova(REFERENCE) + "node = 'edited'"));
    host.ok("unmanage 17:00.0");
    assert!(!read(&host, YAML).contains("17_00") && !read(&host, YAML).contains("edited"));
}

#[test]
fn vendor_vfio_devices_that_come_after_nova_compute_restart_it() {
    let config = definition(SLICED_GPU, "equal_vgpus = 2");
    let host = Host::converged("--interface vfio", &with_nova(&config));
    host.ok("sim reboot");
    host.ok("apply");
    assert_eq!(restarts(&host), 1);
    host.ok("sim start-process nova-compute");
    host.ok("reset 65:00.0");
    assert_eq!(restarts(&host), 2);
    host.configure(&(config + "[nova]"));
    assert_eq!(
        codes(&host.json("reset 65:00.0", 0)),
        ["nova-restart-needed"]
    );
}
