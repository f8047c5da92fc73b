//! Damaged state, as an operator meets it: the checks, the backup and the restore.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{start_daemon, start_lab_pool};
use crate::api::poll_until;
use crate::harness::{TestHost, array_items, field_of_each, problem_codes};
use crate::http::eventually;

const VFIO: &str = "--interface vfio --gpu l40s@0000:17:00.0";

fn doctor_result(host: &TestHost, name: &str) -> Value {
    let checks = host.run("--json doctor").json()["checks"].take();
    let named = array_items(&checks)
        .iter()
        .find(|entry| entry["name"] == name);
    named.unwrap()["result"].clone()
}

fn partition_names(host: &TestHost) -> Vec<String> {
    let partitions = host.run_json("partition list", 0)["partitions"].take();
    field_of_each(&partitions, "partition_id")
        .into_iter()
        .map(str::to_owned)
        .collect()
}

/// Lists the partitions until their names meet the condition.
#[track_caller]
fn wait_for_partitions(host: &TestHost, condition: impl Fn(&[String]) -> bool) -> Vec<String> {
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
    let (host, mut daemon, _) = start_lab_pool(VFIO, "");
    host.run_ok("partition create render --type L40S-12Q");
    for name in [
        "pools.db",
        "vgpuctl.db",
        "gpus/0000:17:00.0.json",
        "pools/0000:17:00.0.json",
    ] {
        daemon.stop(Signal::SIGTERM);
        host.write(&format!("var/lib/vgpuctl/{name}"), "");
        assert!(
            problem_codes(&host.run_json("status --check", 1)).contains(&"state-damaged"),
            "{name}"
        );
        assert_eq!(doctor_result(&host, "stored-state"), "failed");
        daemon = start_daemon(&host).0;
        poll_until(
            || host.run("status --check"),
            |output| output.status.success(),
        );
        assert_eq!(partition_names(&host), ["render"]);
    }
}

#[test]
fn a_partition_in_error_fails_status_doctor_and_the_metrics() {
    let (host, _daemon, api) = start_lab_pool(VFIO, "");
    host.run_ok("sim fault fail create-vgpu");
    host.run("partition create render --type L40S-12Q").exits(1);
    host.run_ok("sim fault clear");
    host.run_ok("apply");
    assert_eq!(
        problem_codes(&host.run_json("status --check", 1)),
        ["partition-failed"]
    );
    assert_eq!(doctor_result(&host, "pools"), "failed");
    let sample = r#"vgpuctl_problems{kind="failed",code="partition-failed"} 1"#;
    poll_until(|| api.get("/metrics").text, |text| text.contains(sample));
    host.run_ok("partition remove render");
    host.run_ok("status --check");
}

#[test]
fn one_bad_row_in_every_copy_costs_only_that_row() {
    let (host, daemon, _) = start_lab_pool(VFIO, "");
    host.run_ok("request create --type L40S-12Q --duration 1h --wait");
    host.run_ok("template create small --duration 1h");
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
    let _daemon = start_daemon(&host);
    host.run_ok("request show 1").stdout_has("holding");
    host.run_ok("request create --type L40S-12Q --duration 1h --wait");
    host.run_ok("status --check");
    host.run_ok("history").stdout_has("no copy of it is whole");
}

#[test]
fn with_every_copy_lost_the_devices_are_kept_until_a_backup_says_whose_they_are() {
    let (host, daemon, _) = start_lab_pool(VFIO, "[daemon]\nsettle = 0");
    host.run_ok("request create --type L40S-12Q --duration 1h --wait");
    host.run_ok("state backup saved");
    host.run("state backup saved")
        .exits(2)
        .stderr_has("exists already");
    host.run("state restore saved")
        .exits(1)
        .stderr_has("systemctl stop vgpuctl");
    host.run_ok("partition create later --type L40S-12Q");
    daemon.stop(Signal::SIGTERM);
    host.delete_databases();
    let log_before = host.driver_log();

    let (daemon, _) = start_daemon(&host);
    let is_recovered = |name: &String| name.starts_with("recovered-");
    wait_for_partitions(&host, |names| {
        names.len() == 2 && names.iter().all(is_recovered)
    });
    assert_eq!(
        problem_codes(&host.run_json("status --check", 1)),
        ["state-recovered"]
    );
    daemon.stop(Signal::SIGTERM);

    host.run_ok("state restore saved")
        .stdout_has("the pools' state is back");
    let _daemon = start_daemon(&host);
    let names = wait_for_partitions(&host, |names| names.len() == 2);
    assert!(
        is_recovered(&names[0]) && names[1] == "request-1",
        "{names:?}"
    );
    host.run_ok("request show 1").stdout_has("holding");
    assert_eq!(host.driver_log(), log_before);
    let request = host.run_json("request create --type L40S-12Q --duration 1h", 0);
    assert!(request["id"].as_u64().unwrap() > 100_000);
    host.run_ok(&format!("partition remove {}", names[0]));
    host.run_ok("status --check");
}

#[test]
fn a_backup_brings_back_a_whole_lost_disk_and_undoes_nothing_newer() {
    let (host, daemon, _) = start_lab_pool("", "");
    let uuid =
        host.run_json("request create --memory 20 --duration 1h --wait", 0)["devices"][0]["uuid"]
            .take();
    host.run_ok("template create small --duration 1h");
    host.run_ok("cordon 65:00.0");
    host.run_ok("state backup saved");
    host.run_ok("template delete small");
    host.run_ok("partition create later --memory 20");
    daemon.stop(Signal::SIGTERM);
    host.run_ok("state restore saved")
        .stdout_has("are newer, and stay");
    let (daemon, _) = start_daemon(&host);
    assert_eq!(partition_names(&host), ["later", "request-1"]);
    host.run_ok("template show small");
    host.run_ok("partition remove later");
    daemon.stop(Signal::SIGTERM);

    host.run_ok("sim reboot");
    fs::remove_dir_all(host.path("var/lib/vgpuctl")).unwrap();
    host.run_ok("state restore saved")
        .stdout_has("cordons.json is back");
    let _daemon = start_daemon(&host);
    let device = poll_until(
        || host.run_json("request show 1", 0)["devices"][0].take(),
        |device| device["exists"] == true,
    );
    assert_eq!(device["uuid"], uuid);
    host.run_ok("history").stdout_has("request 1: holds");
    assert_eq!(
        host.run_json("status", 0)["gpus"][1]["cordoned"],
        json!(true)
    );
}

#[test]
fn a_file_that_is_no_whole_backup_is_refused_and_changes_nothing() {
    let host = TestHost::with_reference_layout();
    host.run_ok("state backup host/saved");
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
            .stderr_has("cannot be restored from");
        before
            .entry(host.path("run/vgpuctl/daemon.lock"))
            .or_default();
        assert_eq!(host.files(), before);
    }
}

#[test]
fn a_restore_onto_a_live_host_removes_no_newer_device_and_stops_no_later_tenant() {
    for init_arguments in [VFIO, "--gpu l40s@0000:17:00.0"] {
        let (host, daemon, _) = start_lab_pool(init_arguments, "stop = ['/stop']");
        host.run_ok("request create --type L40S-12Q --duration 1h --wait");
        host.run_ok("state backup saved");
        host.run_ok("request release 1");
        let later_device = host.run_json("request create --type L40S-12Q --duration 1h --wait", 0)
            ["devices"][0]
            .take();
        host.run_ok("partition create idle --type L40S-12Q");
        daemon.stop(Signal::SIGTERM);
        for dir in ["var/lib/vgpuctl", "run/vgpuctl"] {
            fs::remove_dir_all(host.path(dir)).unwrap();
        }
        let log_before = host.driver_log();

        host.run_ok("state restore saved");
        let _daemon = start_daemon(&host);
        let is_checked = |names: &[String]| names.len() == 2 && names[0].starts_with("recovered-");
        wait_for_partitions(&host, is_checked);
        assert_eq!(host.driver_log(), log_before, "{init_arguments}");
        host.run_ok(&format!(
            "sim start-guest bob --vgpu {}",
            later_device["parent"].as_str().unwrap()
        ));
        host.run_ok("request release 1").stdout_has("ended");
        assert!(
            !host
                .run_ok("sim log")
                .stdout
                .contains("VGPUCTL_GUESTS=\"bob"),
            "{init_arguments}"
        );
        host.assert_no_harm();
    }
}

#[test]
fn a_restore_brings_back_nothing_that_the_host_shows_to_have_been_given_back() {
    let (host, daemon, _) = start_lab_pool(VFIO, "");
    host.run_ok("request create --type L40S-12Q --duration 1h --wait --requeue-on-failure");
    host.run_ok("state backup saved");
    host.run_ok("request release 1");
    daemon.stop(Signal::SIGTERM);
    host.delete_databases();
    let log_before = host.driver_log();
    host.run_ok("state restore saved");
    let _daemon = start_daemon(&host);
    poll_until(
        || host.run_json("request show 1", 0),
        |request| request["state"] == "ended",
    );
    assert_eq!(partition_names(&host), [""; 0]);
    assert_eq!(host.driver_log(), log_before);
}

#[test]
fn lost_databases_fail_the_check_and_the_backup_with_no_daemon() {
    let (host, daemon, _) = start_lab_pool(VFIO, "");
    host.run_ok("partition create render --type L40S-12Q");
    daemon.stop(Signal::SIGTERM);
    host.delete_databases();
    host.run("status --check")
        .exits(1)
        .stderr_has("the GPUs have devices that it lacks");
    host.run("state backup saved")
        .exits(1)
        .stderr_has("keep your last backup");
}

#[test]
fn a_wrong_byte_in_one_database_s_header_stops_no_pool() {
    // The offsets are those of the write version, the schema format and the user version.
    for (offset, status) in [(18, 0), (47, 0), (63, 1)] {
        let (host, daemon, _) = start_lab_pool(VFIO, "");
        host.run_ok("partition create first --type L40S-12Q");
        daemon.stop(Signal::SIGTERM);
        host.run_ok("sim reboot");
        let mut bytes = fs::read(host.path("var/lib/vgpuctl/pools.db")).unwrap();
        bytes[offset] = 0x41;
        host.write("var/lib/vgpuctl/pools.db", bytes);
        let _daemon = start_daemon(&host);
        host.run_ok("partition create second --type L40S-12Q");
        assert_eq!(partition_names(&host), ["first", "second"]);
        host.run("status --check").exits(status);
    }
}

#[test]
fn a_daemon_with_no_pool_repairs_the_history() {
    let host = TestHost::with_reference_layout();
    host.configure(&format!(
        "{}[daemon]\npoll = 1",
        crate::harness::REFERENCE_CONFIG
    ));
    let (daemon, _) = start_daemon(&host);
    let mut bytes = fs::read(host.path("var/lib/vgpuctl/vgpuctl.db")).unwrap();
    bytes[3 * 4096..][..4096].fill(0);
    host.write("var/lib/vgpuctl/vgpuctl.db", bytes);
    daemon.wait_for_log("What can be read of it is kept");
    poll_until(
        || host.run("status --check"),
        |output| output.status.success(),
    );
    host.run_ok("history").stdout_has("apply");
}
