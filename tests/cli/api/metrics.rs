//! The metrics' values. `tests/api` shows that Prometheus reads them.

use super::{poll_until, start_daemon};
use crate::harness::{
    REFERENCE_CONFIG, SLICED_GPU, TestHost, definition, reference_with_sliced_type,
};
use crate::http::TestApiClient;

/// Gives the values of a metric's samples whose lines contain all these parts.
fn sample_values(text: &str, name: &str, parts: &[&str]) -> Vec<f64> {
    let is_wanted = |line: &&str| {
        line.starts_with(&format!("vgpuctl_{name}{{"))
            && parts.iter().all(|part| line.contains(part))
    };
    text.lines()
        .filter(is_wanted)
        .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
        .collect()
}

/// Scrapes the metrics until they include the named one.
fn scrape_until_present(api: &TestApiClient, name: &str) -> String {
    poll_until(|| api.get("/metrics").text, |text| text.contains(name))
}

#[test]
fn state_drift_and_capacity_are_by_gpu_and_type() {
    let host = TestHost::with_reference_layout();
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.configure(&reference_with_sliced_type("nvidia-694"));
    let (_daemon, api) = start_daemon(&host);
    let text = scrape_until_present(&api, "vgpuctl_gpu_utilization_ratio");
    let gpu_values = |name, part| sample_values(&text, name, &[SLICED_GPU, part]);
    assert_eq!(gpu_values("gpu_state", "\"blocked\""), vec![1.0]);
    assert_eq!(gpu_values("gpu_state", "\"converged\""), vec![0.0]);
    assert_eq!(gpu_values("gpu_drift_steps", ""), vec![4.0]);
    assert_eq!(gpu_values("problems", "device-held"), vec![1.0]);
    // The samples count the claimed, held, idle and unknown vGPUs, in that order.
    assert_eq!(gpu_values("vgpus", "nvidia-697"), vec![0.0, 1.0, 1.0, 0.0]);
    assert_eq!(gpu_values("vgpus", "nvidia-694"), vec![0.0; 4]);
    assert_eq!(gpu_values("vgpus_wanted", "nvidia-697"), vec![0.0]);
    assert_eq!(gpu_values("vgpus_wanted", "nvidia-694"), vec![2.0]);
    assert_eq!(gpu_values("vgpus_creatable", "nvidia-697"), [0.0]);
    assert_eq!(
        sample_values(&text, "gpu_drift_steps", &["0000:17:00.0"]),
        [0.0]
    );
}

#[test]
fn a_vgpu_s_readings_have_its_guest_s_name_and_a_missing_one_is_no_zero() {
    for interface in ["mdev", "vfio"] {
        let host = TestHost::converged(&format!("--interface {interface}"), REFERENCE_CONFIG);
        for verb in [
            "start-guest busy --vgpu 0000:65:00.4",
            "load-guest busy --percent 40 --framebuffer-mib 2048",
            "start-guest booting --vgpu 0000:65:00.5",
            "start-guest on-mig --vgpu 0000:17:00.4",
            "load-guest on-mig --percent 90 --framebuffer-mib 1 --unlicensed",
        ] {
            host.run_ok(&format!("sim {verb}"));
        }
        let (_daemon, api) = start_daemon(&host);
        let text = scrape_until_present(&api, "vgpuctl_vgpu_licensed");
        let guest_values = |guest: &str| {
            let names = [
                "vgpu_framebuffer_used_bytes",
                "vgpu_licensed",
                "vgpu_utilization_ratio",
            ];
            names.map(|name| sample_values(&text, name, &[&format!("guest=\"{guest}\"")]))
        };
        // The utilization samples are for the decoder, encoder, memory and SM, in that order.
        assert_eq!(
            guest_values("busy"),
            [vec![2147483648.0], vec![1.0], vec![0.0, 0.0, 0.2, 0.4]],
            "{interface}"
        );
        assert_eq!(guest_values("booting"), [vec![0.0], vec![], vec![]]);
        assert_eq!(guest_values("on-mig"), [vec![1048576.0], vec![0.0], vec![]]);
        assert_eq!(
            sample_values(&text, "vgpu_license_info", &["on-mig", "\"restricted\""]),
            [1.0]
        );
        assert_eq!(sample_values(&text, "gpu_utilization_ratio", &[]), [0.4]);
    }
}

#[test]
fn under_vendor_vfio_a_guest_s_two_vgpus_on_one_gpu_are_not_told_apart_by_guessing() {
    let host = TestHost::converged(
        "--interface vfio",
        &definition(SLICED_GPU, "equal_vgpus = 2"),
    );
    host.run_ok("sim start-guest both --vgpu 0000:65:00.4 --vgpu 0000:65:00.5");
    host.run_ok("sim load-guest both --percent 10");
    let (_daemon, api) = start_daemon(&host);
    let text = scrape_until_present(&api, "vgpuctl_gpu_utilization_ratio");
    assert_eq!(sample_values(&text, "vgpu_info", &["both"]).len(), 2);
    assert_eq!(sample_values(&text, "vgpu_licensed", &[]), [0.0; 0]);
}
