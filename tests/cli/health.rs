//! Tests of failed GPUs, hung programs and missing mounts, as an operator sees them.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Host, MIG_GPU, REFERENCE, SLICED_GPU, codes, definition, each, items, retyped,
};
use crate::http::eventually;
use crate::pools::{lab, serve};

const COMPUTE_T4: &str = "--interface compute --gpu t4@0000:17:00.0";

fn find_check<'a>(report: &'a Value, name: &str) -> &'a Value {
    items(&report["checks"])
        .iter()
        .find(|check| check["name"] == name)
        .unwrap()
}

fn failed_checks(report: &Value) -> Vec<&str> {
    let failed = items(&report["checks"])
        .iter()
        .filter(|check| check["result"] == "failed");
    failed
        .map(|check| check["name"].as_str().unwrap())
        .collect()
}

#[test]
fn a_gpu_that_is_off_the_bus_shows_everywhere_until_the_reboot() {
    let host = Host::reference();
    host.ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    assert_eq!(
        host.json("status --check", 0)["gpus"][1]["health"],
        json!({"state": "ok", "faults": []})
    );
    let (daemon, api) = serve(&host);
    host.ok(&format!("sim fault xid 79 --gpu {SLICED_GPU}"));
    daemon.logs("Xid 79");

    let health = host.json("status --check", 1)["gpus"][1]["health"].take();
    assert_eq!(
        (&health["state"], each(&health["faults"], "code")),
        (&json!("failed"), vec!["xid-79", "off-the-bus"])
    );
    humantime::parse_rfc3339(health["faults"][0]["time"].as_str().unwrap()).unwrap();
    assert!(
        health["faults"][0]["remedy"]
            .as_str()
            .unwrap()
            .contains("reboot")
    );
    host.ok("status")
        .prints("Xid 79: it has fallen off the bus");
    assert_eq!(failed_checks(&host.json("doctor", 1)), ["gpu-health"]);
    let metrics = api.get("/metrics").text;
    for sample in [
        r#"gpu_health{gpu="0000:65:00.0",state="failed"} 1"#,
        r#"gpu_fault_info{gpu="0000:65:00.0",code="xid-79"} 1"#,
    ] {
        assert!(metrics.contains(sample), "{metrics}");
    }
    let inventory = host
        .ok("inventory")
        .prints("0000_17_00_4")
        .prints("0000_65_00_4");
    assert!(!inventory.stdout.contains("0000_65_00_5"), "{inventory}");
    host.assert_no_harm();

    drop(daemon);
    host.ok("sim reboot");
    host.ok("apply");
    host.ok("status --check");
}

#[test]
fn the_daemon_resets_a_failed_gpu_once_its_guest_has_gone() {
    let host = Host::reference();
    host.ok("sim start-guest render-1 --vgpu 0000:17:00.4");
    let vgpu_uuids = || each(&host.json("status", 0)["gpus"][0]["vgpus"], "uuid").join(" ");
    let before = vgpu_uuids();
    host.configure(&format!("{REFERENCE}\n[daemon]\nsettle = 1"));
    let (daemon, _) = serve(&host);
    host.ok(&format!("sim fault xid 95 --gpu {MIG_GPU} --slice 6"));
    daemon.logs("Xid 95");
    host.ok("validate");
    host.ok("sim delete-guest render-1");
    daemon.logs("reset the GPU");
    eventually(|| {
        let output = host.run("status --check");
        if output.status.success() {
            Ok(())
        } else {
            Err("it has not recovered")
        }
    });
    assert_eq!(vgpu_uuids(), before);
    host.ok("history").prints("reset the GPU");
    host.assert_no_harm();
}

#[test]
fn a_gpu_that_is_not_managed_fails_the_check_and_not_apply() {
    let host = Host::converged("", &definition(MIG_GPU, "equal_vgpus = 2"));
    host.ok(&format!("sim fault xid 48 --gpu {SLICED_GPU}"));
    host.ok("apply").says("Xid 48");
    host.run("status --check").exits(1);
    host.run("doctor").exits(1).prints("Xid 48");
    host.ok(&format!("reset {SLICED_GPU} --done"));
    host.ok("status --check");
}

#[test]
fn doctor_names_a_gpu_that_is_gone() {
    let host = Host::reference();
    host.ok(&format!("sim refit {SLICED_GPU}"));
    host.run("apply").exits(1);
    let report = host.json("doctor", 1);
    assert_eq!(failed_checks(&report), ["gpu-health"]);
    assert_eq!(
        find_check(&report, "gpu-health")["evidence"],
        json!(["the GPU at 0000:65:00.0 is gone"])
    );
}

#[test]
fn an_idle_share_under_mps_does_not_keep_its_gpu_from_being_reset() {
    let (host, daemon, _) = lab(COMPUTE_T4, "");
    host.ok("share create a --percent 30 --memory 1024");
    host.ok(&format!("sim fault xid 120 --gpu {MIG_GPU}"));
    daemon.logs("reset the GPU");
    eventually(|| {
        let output =
            host.run("sim start-container one --device vgpuctl.io/share=a --memory-mib 10");
        if output.status.success() {
            Ok(())
        } else {
            Err("the share is not back")
        }
    });
    host.assert_no_harm();
}

#[test]
fn a_program_that_hangs_fails_a_share_and_not_the_daemon() {
    for (program, code) in [
        ("systemctl", "mps-down"),
        ("nvidia-modprobe", "no-device-node"),
    ] {
        let (host, _daemon, api) = lab(COMPUTE_T4, "");
        host.ok(&format!("sim fault hung-program {program}"));
        host.run("share create a --percent 30 --memory 1024");
        let share = api.get("/v1/shares/a").is(200);
        assert_eq!(each(&share["problems"], "code"), [code]);
        assert!(
            share["problems"][0]["message"]
                .as_str()
                .unwrap()
                .contains("hangs"),
            "{share}"
        );
        host.ok("apply");
    }
}

#[test]
fn a_container_that_the_scan_cannot_see_keeps_its_share() {
    for (card, blocker) in [
        ("t4", "nvidia-cuda-mps"),
        ("a100-80gb", "a container may have it"),
    ] {
        let (host, daemon, _) = lab(&format!("--interface compute --gpu {card}@{MIG_GPU}"), "");
        host.ok("share create a --percent 10 --memory 1024");
        host.ok("sim start-container one --device vgpuctl.io/share=a");
        host.ok("sim fault unreadable-mounts");
        host.run("share remove a")
            .exits(3)
            .says("a container may have it");
        drop(daemon);
        host.configure(&definition(MIG_GPU, "passthrough = true"));
        host.run("apply").exits(3).says(blocker);
        host.assert_no_harm();
    }
}

#[test]
fn a_guest_that_comes_just_before_a_reboot_does_not_meet_a_pending_mig_mode() {
    let host = Host::converged("", &definition(MIG_GPU, "vgpus = { A100D-40C = 2 }"));
    let uuid = host.json("status", 0)["gpus"][0]["vgpus"][0]["uuid"].take();
    host.ok("sim set no-gpu-reset");
    host.configure(&(definition(MIG_GPU, "vgpus = { A100D-7-80C = 1 }") + "[daemon]\npoll = '1h'"));
    let (daemon, _) = serve(&host);
    host.run("apply").exits(1).says("reboot");
    // The simulator is not told, so the daemon gets no event.
    let hostdev = host.ok("hostdev 0000:17:00.4").stdout;
    host.write(
        "etc/libvirt/qemu/late.xml",
        format!("<domain><name>late</name><devices>{hostdev}</devices></domain>"),
    );
    daemon.stop(Signal::SIGTERM).exits(0);
    host.ok("sim reboot");
    host.run("apply").exits(3);
    assert_eq!(host.json("status", 0)["gpus"][0]["vgpus"][0]["uuid"], uuid);
}

#[test]
fn a_source_of_claims_is_listed_missed_and_forgotten() {
    let host = Host::reference();
    host.ok("sim start-guest drafting --vgpu 0000:65:00.4 --named-in proxmox");
    host.ok("sim stop-guest drafting");
    host.ok("apply");
    host.ok("claims list")
        .prints("/etc/pve/qemu-server  (1 claim)")
        .prints("drafting");

    std::fs::remove_dir_all(host.path("etc/pve")).unwrap();
    let sources = host.json("claims list", 0);
    assert_eq!(
        (each(&sources["sources"], "state"), codes(&sources)),
        (vec!["missing", "read"], vec!["claim-source-missing"])
    );
    host.configure(&retyped("nvidia-694"));
    host.run("apply")
        .exits(3)
        .says("vgpuctl claims forget /etc/pve/qemu-server");
    host.run("claims forget /etc/pve")
        .exits(2)
        .says("/etc/pve/qemu-server");
    host.ok("claims forget /etc/pve/qemu-server")
        .prints("with its 1 claim");
    host.ok("apply");
    host.ok("history")
        .prints("forget the claims in /etc/pve/qemu-server");
}

#[test]
fn version_1_of_the_sources_and_of_a_gpu_s_faults_is_read() {
    let host = Host::reference();
    host.lose_copies();
    host.write(
        "var/lib/vgpuctl/claims.json",
        r#"{"version": 1, "sources": {"/var/lib/libvirt/qemu/save": {
            "identity": {"inode": 2, "created": null, "depth_in_file_system": 3},
            "claims": [{"guest": {"name": "sleeper", "uuid": null, "running": false}, "origin": "save_image",
                        "devices": ["0000:65:00.4"]}]}}}"#,
    );
    host.write(
        "run/vgpuctl/health.v1/0000:17:00.0.json",
        r#"{"faults": [{"time": {"secs_since_epoch": 86400, "nanos_since_epoch": 0}, "code": "xid-79",
                        "message": "lost", "cure": "reboot"}],
            "next_sequence": 8, "is_reset": false, "has_reset_unasked": false, "withdrawn": ["0000:17:00.0"]}"#,
    );
    host.configure(REFERENCE);
    let status = host.json("status", 0);
    assert_eq!(
        status["gpus"][0]["health"]["faults"][0]["time"],
        "1970-01-02T00:00:00Z"
    );
    assert_eq!(
        status["gpus"][1]["vgpus"][0]["guests"][0]["name"],
        "sleeper"
    );
}
