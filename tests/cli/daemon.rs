//! Tests of the daemon on a simulated host.

use nix::sys::signal::Signal;

use crate::harness::{
    REFERENCE_CONFIG, SLICED_GPU, TestHost, gpu_states, problem_codes, reference_with_sliced_type,
};
use crate::reference::{listed_vgpus, reference_mdevs};
use crate::running::{CONVERGED, DaemonProcess};

const SOCKET: &str = "run/vgpuctl/api.sock";

fn host_with_reference_config() -> TestHost {
    let host = TestHost::simulated("");
    host.configure(REFERENCE_CONFIG);
    host
}

#[test]
fn the_daemon_converges_at_start_and_on_sighup() {
    let host = host_with_reference_config();
    let daemon = DaemonProcess::start(&host, "", CONVERGED);
    assert_eq!(listed_vgpus(&host), reference_mdevs());

    host.configure(&reference_with_sliced_type("nvidia-694"));
    host.run("plan --check").exits(4);
    daemon.reload();
    daemon.wait_for_log(CONVERGED);
    host.run_ok("plan --check");
}

#[test]
fn a_bad_config_on_sighup_is_logged_and_changes_nothing() {
    let host = host_with_reference_config();
    let daemon = DaemonProcess::start(&host, "", CONVERGED);
    let log = host.driver_log();
    host.configure("[[");
    daemon.reload();
    daemon.wait_for_log("config.toml:1");
    host.run("apply").exits(2).stderr_has("config.toml:1");
    assert_eq!(host.driver_log(), log);
    daemon.stop(Signal::SIGTERM).exits(0);
}

#[test]
fn apply_has_the_daemon_do_the_work_and_reports_its_result() {
    let host = TestHost::simulated("");
    // Only the daemon knows of this file.
    host.write("its.toml", REFERENCE_CONFIG);
    let daemon = DaemonProcess::start(&host, "--config host/its.toml", CONVERGED);
    host.write("its.toml", reference_with_sliced_type("nvidia-694"));

    assert_eq!(
        host.run_json("apply --gpu 0000:17:00.0", 0)["changed"],
        false
    );
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.run("apply").exits(3).stderr_has("render-1");
    host.run_ok("sim stop-guest render-1");

    let step = "create vGPU GRID A100D-10C on 0000:65:00.5";
    let report = host
        .run_ok(&format!(
            "apply --json --gpu {SLICED_GPU} --ignore-stopped-guests"
        ))
        .stderr_has(step)
        .json();
    assert_eq!(
        (gpu_states(&report), report["changed"].as_bool()),
        (vec!["converged"], Some(true))
    );
    daemon.wait_for_log(step);
}

#[test]
fn apply_refuses_a_config_other_than_the_daemon_s() {
    let host = host_with_reference_config();
    let _daemon = DaemonProcess::start(&host, "", CONVERGED);
    host.write("other.toml", reference_with_sliced_type("nvidia-694"));
    for other_config in ["host/other.toml", "-"] {
        assert_eq!(
            problem_codes(&host.run_json(&format!("apply --config {other_config}"), 2)),
            ["other-config"]
        );
    }
    assert_eq!(listed_vgpus(&host), reference_mdevs());
    for same_config in ["host/etc/vgpuctl", "./host/etc/../etc/vgpuctl/config.toml"] {
        host.run_ok(&format!("apply --config {same_config}"));
    }
}

#[test]
fn a_second_daemon_is_refused_and_the_first_serves_on() {
    let host = host_with_reference_config();
    let daemon = DaemonProcess::start(&host, "", CONVERGED);
    assert_eq!(
        problem_codes(&host.run_json("daemon", 1)),
        ["daemon-running"]
    );
    host.run_ok("apply");
    daemon.wait_for_log(CONVERGED);
}

#[test]
fn with_no_config_the_daemon_says_so_and_keeps_serving() {
    let host = TestHost::simulated("");
    let daemon = DaemonProcess::start(&host, "", "no config in");
    host.run_ok("apply")
        .stdout_has("The daemon has no definition for any GPU.");
    host.configure(REFERENCE_CONFIG);
    host.run_ok("apply");
    daemon.wait_for_log(CONVERGED);
}

#[test]
fn with_no_gpu_the_daemon_says_so_and_keeps_serving() {
    let host = TestHost::empty("--root");
    let daemon = DaemonProcess::start(&host, "", "no GPU on this host");
    host.run_ok("apply")
        .stdout_has("There is no GPU on this host.\n");
    daemon.wait_for_log("no GPU on this host");
}

#[test]
fn starting_and_stopping_the_daemon_changes_no_converged_gpu() {
    let host = TestHost::with_reference_layout();
    let log = host.driver_log();
    // The socket that SIGKILL leaves behind must mislead neither `apply` nor the next daemon.
    for (stop_signal, status) in [
        (Signal::SIGKILL, None),
        (Signal::SIGTERM, Some(0)),
        (Signal::SIGINT, Some(0)),
    ] {
        let daemon = DaemonProcess::start(&host, "", CONVERGED);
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
        host.run_ok("apply");
        assert_eq!(host.driver_log(), log, "{stop_signal}");
    }
}
