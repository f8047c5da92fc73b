//! Tests of the daemon on a simulated host.

use nix::sys::signal::Signal;

use crate::harness::{Host, REFERENCE, SLICED_GPU, codes, retyped, states};
use crate::reference::{listed_vgpus, reference_mdevs};
use crate::running::{CONVERGED, Daemon};

const SOCKET: &str = "run/vgpuctl/api.sock";

fn host_with_reference_config() -> Host {
    let host = Host::simulated("");
    host.configure(REFERENCE);
    host
}

#[test]
fn the_daemon_converges_at_start_and_on_sighup() {
    let host = host_with_reference_config();
    let daemon = Daemon::start(&host, "", CONVERGED);
    assert_eq!(listed_vgpus(&host), reference_mdevs());

    host.configure(&retyped("nvidia-694"));
    host.run("plan --check").exits(4);
    daemon.reload();
    daemon.logs(CONVERGED);
    host.ok("plan --check");
}

#[test]
fn a_bad_config_on_sighup_is_logged_and_changes_nothing() {
    let host = host_with_reference_config();
    let daemon = Daemon::start(&host, "", CONVERGED);
    let log = host.driver_log();
    host.configure("[[");
    daemon.reload();
    daemon.logs("config.toml:1");
    host.run("apply").exits(2).says("config.toml:1");
    assert_eq!(host.driver_log(), log);
    daemon.stop(Signal::SIGTERM).exits(0);
}

#[test]
fn apply_has_the_daemon_do_the_work_and_reports_its_result() {
    let host = Host::simulated("");
    // Only the daemon knows of this file.
    host.write("its.toml", REFERENCE);
    let daemon = Daemon::start(&host, "--config host/its.toml", CONVERGED);
    host.write("its.toml", retyped("nvidia-694"));

    assert_eq!(host.json("apply --gpu 0000:17:00.0", 0)["changed"], false);
    host.ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.run("apply").exits(3).says("render-1");
    host.ok("sim stop-guest render-1");

    let step = "create vGPU GRID A100D-10C on 0000:65:00.5";
    let report = host
        .ok(&format!(
            "apply --json --gpu {SLICED_GPU} --ignore-stopped-guests"
        ))
        .says(step)
        .json();
    assert_eq!(
        (states(&report), report["changed"].as_bool()),
        (vec!["converged"], Some(true))
    );
    daemon.logs(step);
}

#[test]
fn apply_refuses_a_config_other_than_the_daemon_s() {
    let host = host_with_reference_config();
    let _daemon = Daemon::start(&host, "", CONVERGED);
    host.write("other.toml", retyped("nvidia-694"));
    for other_config in ["host/other.toml", "-"] {
        assert_eq!(
            codes(&host.json(&format!("apply --config {other_config}"), 2)),
            ["other-config"]
        );
    }
    assert_eq!(listed_vgpus(&host), reference_mdevs());
    for same_config in ["host/etc/vgpuctl", "./host/etc/../etc/vgpuctl/config.toml"] {
        host.ok(&format!("apply --config {same_config}"));
    }
}

#[test]
fn a_second_daemon_is_refused_and_the_first_serves_on() {
    let host = host_with_reference_config();
    let daemon = Daemon::start(&host, "", CONVERGED);
    assert_eq!(codes(&host.json("daemon", 1)), ["daemon-running"]);
    host.ok("apply");
    daemon.logs(CONVERGED);
}

#[test]
fn with_no_config_the_daemon_says_so_and_keeps_serving() {
    let host = Host::simulated("");
    let daemon = Daemon::start(&host, "", "no config in");
    host.ok("apply")
        .prints("The daemon has no definition for any GPU.");
    host.configure(REFERENCE);
    host.ok("apply");
    daemon.logs(CONVERGED);
}

#[test]
fn with_no_gpu_the_daemon_says_so_and_keeps_serving() {
    let host = Host::bare("--root");
    let daemon = Daemon::start(&host, "", "no GPU on this host");
    host.ok("apply").prints("There is no GPU on this host.\n");
    daemon.logs("no GPU on this host");
}

#[test]
fn starting_and_stopping_the_daemon_changes_no_converged_gpu() {
    let host = Host::reference();
    let log = host.driver_log();
    // The socket that SIGKILL leaves behind must mislead neither `apply` nor the next daemon.
    for (stop_signal, status) in [
        (Signal::SIGKILL, None),
        (Signal::SIGTERM, Some(0)),
        (Signal::SIGINT, Some(0)),
    ] {
        let daemon = Daemon::start(&host, "", CONVERGED);
        assert!(host.path(SOCKET).exists());
        assert_eq!(
            daemon.stop(stop_signal).status.code(),
            status,
            "{stop_signal}"
        );
        assert_eq!(
            host.path(SOCKET).exists(),
            status.is_none(),
            "{stop_signal}"
        );
        host.ok("apply");
        assert_eq!(host.driver_log(), log, "{stop_signal}");
    }
}
