//! Damaged state, as an operator meets it: the checks, the backup and the restore.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{lab, serve};
use crate::api::poll_until;
use crate::harness::{Host, codes, each, items};
use crate::http::eventually;

const VFIO: &str = "--interface vfio --gpu l40s@0000:17:00.0";

fn doctor_result(host: &Host, name: &str) -> Value {
    let checks = host.run("--json doctor").json()["checks"].take();
    let named = items(&checks).iter().find(|entry| entry["name"] == name);
    named.unwrap()["result"].clone()
}

fn partition_names(host: &Host) -> Vec<String> {
    let partitions = host.json("partition list", 0)["partitions"].take();
    each(&partitions, "partition_id")
        .into_iter()
        .map(str::to_owned)
        .collect()
}

/// Lists the partitions until their names meet the condition.
#[track_caller]
fn wait_for_partitions(host: &Host, condition: impl Fn(&[String]) -> bool) -> Vec<String> {
    eventually(|| {
        let names = partition_names(host);
        if condition(&names) {
            Ok(names)
        } else {
            Err(format!("{names:?}"))
        }
    })
}

#[test]
fn each_damaged_file_fails_the_checks_until_the_daemon_has_repaired_it() {
    let (host, mut daemon, _) = lab(VFIO, "");
    host.ok("partition create render --type L40S-12Q");
    for name in [
        "pools.db",
        "vgpuctl.db",
        "gpus/0000:17:00.0.json",
        "pools/0000:17:00.0.json",
    ] {
        daemon.stop(Signal::SIGTERM);
        host.write(&format!("var/lib/vgpuctl/{name}"), "");
        assert!(
            codes(&host.json("status --check", 1)).contains(&"state-damaged"),
            "{name}"
        );
        assert_eq!(doctor_result(&host, "stored-state"), "failed");
        daemon = serve(&host).0;
        poll_until(
            || host.run("status --check"),
            |output| output.status.success(),
        );
        assert_eq!(partition_names(&host), ["render"]);
    }
}

#[test]
fn a_partition_in_error_fails_status_doctor_and_the_metrics() {
    let (host, _daemon, api) = lab(VFIO, "");
    host.ok("sim fault fail create-vgpu");
    host.run("partition create render --type L40S-12Q").exits(1);
    host.ok("sim fault clear");
    host.ok("apply");
    assert_eq!(codes(&host.json("status --check", 1)), ["partition-failed"]);
    assert_eq!(doctor_result(&host, "pools"), "failed");
    let sample = r#"vgpuctl_problems{kind="failed",code="partition-failed"} 1"#;
    poll_until(|| api.get("/metrics").text, |text| text.contains(sample));
    host.ok("partition remove render");
    host.ok("status --check");
}

#[test]
fn one_bad_row_in_every_copy_costs_only_that_row() {
    let (host, daemon, _) = lab(VFIO, "");
    host.ok("request create --type L40S-12Q --duration 1h --wait");
    host.ok("template create small --duration 1h");
    daemon.stop(Signal::SIGTERM);
    for path in [
        "var/lib/vgpuctl/vgpuctl.db",
        "var/lib/vgpuctl/pools.db",
        "run/vgpuctl/pools.db",
    ] {
        let truncate_template =
            "UPDATE pools SET entry = substr(entry, 1, 30) WHERE kind = 'template'";
        assert_eq!(
            rusqlite::Connection::open(host.path(path))
                .unwrap()
                .execute(truncate_template, []),
            Ok(1)
        );
    }
    let _daemon = serve(&host);
    host.ok("request show 1").prints("holding");
    host.ok("request create --type L40S-12Q --duration 1h --wait");
    host.ok("status --check");
    host.ok("history").prints("no copy of it is whole");
}

#[test]
fn with_every_copy_lost_the_devices_are_kept_until_a_backup_says_whose_they_are() {
    let (host, daemon, _) = lab(VFIO, "[daemon]\nsettle = 0");
    host.ok("request create --type L40S-12Q --duration 1h --wait");
    host.ok("state backup saved");
    host.run("state backup saved")
        .exits(2)
        .says("exists already");
    host.run("state restore saved")
        .exits(1)
        .says("systemctl stop vgpuctl");
    host.ok("partition create later --type L40S-12Q");
    daemon.stop(Signal::SIGTERM);
    host.lose_databases();
    let log_before = host.driver_log();

    let (daemon, _) = serve(&host);
    let is_recovered = |name: &String| name.starts_with("recovered-");
    wait_for_partitions(&host, |names| {
        names.len() == 2 && names.iter().all(is_recovered)
    });
    assert_eq!(codes(&host.json("status --check", 1)), ["state-recovered"]);
    daemon.stop(Signal::SIGTERM);

    host.ok("state restore saved")
        .prints("the pools' state is back");
    let _daemon = serve(&host);
    let names = wait_for_partitions(&host, |names| names.len() == 2);
    assert!(
        is_recovered(&names[0]) && names[1] == "request-1",
        "{names:?}"
    );
    host.ok("request show 1").prints("holding");
    assert_eq!(host.driver_log(), log_before);
    let request = host.json("request create --type L40S-12Q --duration 1h", 0);
    assert!(request["id"].as_u64().unwrap() > 100_000);
    host.ok(&format!("partition remove {}", names[0]));
    host.ok("status --check");
}

#[test]
fn a_backup_brings_back_a_whole_lost_disk_and_undoes_nothing_newer() {
    let (host, daemon, _) = lab("", "");
    let uuid =
        host.json("request create --memory 20 --duration 1h --wait", 0)["devices"][0]["uuid"]
            .take();
    host.ok("template create small --duration 1h");
    host.ok("cordon 65:00.0");
    host.ok("state backup saved");
    host.ok("template delete small");
    host.ok("partition create later --memory 20");
    daemon.stop(Signal::SIGTERM);
    host.ok("state restore saved").prints("are newer, and stay");
    let (daemon, _) = serve(&host);
    assert_eq!(partition_names(&host), ["later", "request-1"]);
    host.ok("template show small");
    host.ok("partition remove later");
    daemon.stop(Signal::SIGTERM);

    host.ok("sim reboot");
    fs::remove_dir_all(host.path("var/lib/vgpuctl")).unwrap();
    host.ok("state restore saved")
        .prints("cordons.json is back");
    let _daemon = serve(&host);
    let device = poll_until(
        || host.json("request show 1", 0)["devices"][0].take(),
        |device| device["exists"] == true,
    );
    assert_eq!(device["uuid"], uuid);
    host.ok("history").prints("request 1: holds");
    assert_eq!(host.json("status", 0)["gpus"][1]["cordoned"], json!(true));
}

#[test]
fn a_file_that_is_no_whole_backup_is_refused_and_changes_nothing() {
    let host = Host::reference();
    host.ok("state backup host/saved");
    let backup = fs::read(host.path("saved")).unwrap();
    host.write("hostile", &backup);
    let escape = "UPDATE files SET name = '../../../etc/a.json' WHERE rowid = 1";
    assert_eq!(
        rusqlite::Connection::open(host.path("hostile"))
            .unwrap()
            .execute(escape, []),
        Ok(1)
    );
    let hostile = fs::read(host.path("hostile")).unwrap();
    let history = fs::read(host.path("var/lib/vgpuctl/vgpuctl.db")).unwrap();
    for bytes in [
        &[][..],
        b"text",
        &backup[..backup.len() / 2],
        &history,
        &hostile,
    ] {
        host.write("saved", bytes);
        let mut before = host.files();
        host.run("state restore host/saved")
            .exits(2)
            .says("cannot be restored from");
        before
            .entry(host.path("run/vgpuctl/daemon.lock"))
            .or_default();
        assert_eq!(host.files(), before);
    }
}

#[test]
fn a_restore_onto_a_live_host_removes_no_newer_device_and_stops_no_later_tenant() {
    for init_arguments in [VFIO, "--gpu l40s@0000:17:00.0"] {
        let (host, daemon, _) = lab(init_arguments, "stop = ['/stop']");
        host.ok("request create --type L40S-12Q --duration 1h --wait");
        host.ok("state backup saved");
        host.ok("request release 1");
        let later_device =
            host.json("request create --type L40S-12Q --duration 1h --wait", 0)["devices"][0]
                .take();
        host.ok("partition create idle --type L40S-12Q");
        daemon.stop(Signal::SIGTERM);
        for dir in ["var/lib/vgpuctl", "run/vgpuctl"] {
            fs::remove_dir_all(host.path(dir)).unwrap();
        }
        let log_before = host.driver_log();

        host.ok("state restore saved");
        let _daemon = serve(&host);
        let is_checked = |names: &[String]| names.len() == 2 && names[0].starts_with("recovered-");
        wait_for_partitions(&host, is_checked);
        assert_eq!(host.driver_log(), log_before, "{init_arguments}");
        host.ok(&format!(
            "sim start-guest bob --vgpu {}",
            later_device["parent"].as_str().unwrap()
        ));
        host.ok("request release 1").prints("ended");
        assert!(
            !host.ok("sim log").stdout.contains("VGPUCTL_GUESTS=\"bob"),
            "{init_arguments}"
        );
        host.assert_no_harm();
    }
}

#[test]
fn a_restore_brings_back_nothing_that_the_host_shows_to_have_been_given_back() {
    let (host, daemon, _) = lab(VFIO, "");
    host.ok("request create --type L40S-12Q --duration 1h --wait --requeue-on-failure");
    host.ok("state backup saved");
    host.ok("request release 1");
    daemon.stop(Signal::SIGTERM);
    host.lose_databases();
    let log_before = host.driver_log();
    host.ok("state restore saved");
    let _daemon = serve(&host);
    poll_until(
        || host.json("request show 1", 0),
        |request| request["state"] == "ended",
    );
    assert_eq!(partition_names(&host), [""; 0]);
    assert_eq!(host.driver_log(), log_before);
}

#[test]
fn lost_databases_fail_the_check_and_the_backup_with_no_daemon() {
    let (host, daemon, _) = lab(VFIO, "");
    host.ok("partition create render --type L40S-12Q");
    daemon.stop(Signal::SIGTERM);
    host.lose_databases();
    host.run("status --check")
        .exits(1)
        .says("the GPUs have devices that it lacks");
    host.run("state backup saved")
        .exits(1)
        .says("keep your last backup");
}

#[test]
fn a_wrong_byte_in_one_database_s_header_stops_no_pool() {
    // The offsets are those of the write version, the schema format and the user version.
    for (offset, status) in [(18, 0), (47, 0), (63, 1)] {
        let (host, daemon, _) = lab(VFIO, "");
        host.ok("partition create first --type L40S-12Q");
        daemon.stop(Signal::SIGTERM);
        host.ok("sim reboot");
        let mut bytes = fs::read(host.path("var/lib/vgpuctl/pools.db")).unwrap();
        bytes[offset] = 0x41;
        host.write("var/lib/vgpuctl/pools.db", bytes);
        let _daemon = serve(&host);
        host.ok("partition create second --type L40S-12Q");
        assert_eq!(partition_names(&host), ["first", "second"]);
        host.run("status --check").exits(status);
    }
}

#[test]
fn a_daemon_with_no_pool_repairs_the_history() {
    let host = Host::reference();
    host.configure(&format!("{}[daemon]\npoll = 1", crate::harness::REFERENCE));
    let (daemon, _) = serve(&host);
    let mut bytes = fs::read(host.path("var/lib/vgpuctl/vgpuctl.db")).unwrap();
    bytes[3 * 4096..][..4096].fill(0);
    host.write("var/lib/vgpuctl/vgpuctl.db", bytes);
    daemon.logs("What can be read of it is kept");
    poll_until(
        || host.run("status --check"),
        |output| output.status.success(),
    );
    host.ok("history").prints("apply");
}
