//! Makes the raw NVML calls against a library that is compiled from NVIDIA's header.

use std::collections::BTreeSet;

use serde_json::json;

use crate::host::{
    DRIVER_PARAMETERS, MIG_GPU, NO_POLLING, REFERENCE, SLICED_GPU, gpu, parents_and_types, problem,
};
use crate::machine::TestVm;

/// The source of all the code that uses NVML's C types and functions.
pub const FFI: &str = concat!(
    include_str!("../../crates/host/src/nvml/ffi.rs"),
    include_str!("../../crates/host/src/nvml/buffers.rs")
);

fn config(mig_gpu: &str, sliced_gpu: &str) -> String {
    let definition =
        |address, keys| format!("[[vgpu_definitions]]\npci_address = \"{address}\"\n{keys}\n");
    definition(MIG_GPU, mig_gpu) + &definition(SLICED_GPU, sliced_gpu) + NO_POLLING
}

const PARTIAL_MIG: &str = r#"mig_devices = { "3g.40gb" = 1, "1c.2g.20gb" = 2, "1g.10gb+me" = 1 }"#;
const WHOLE_MIG: &str = r#"vgpus = { "A100D-7-80C" = 1 }"#;
const MIXED_SIZES: &str = r#"vgpus = { "A100D-40C" = 1, "A100D-16C" = 1, "A100D-8C" = 1 }
scheduler = { policy = "equal-share", time_slice_ms = 3 }
params = { frame_rate_limiter = 0, enable_uvm = 1 }"#;

#[test]
fn every_raw_call_is_made_and_none_is_made_wrongly() {
    let machine = TestVm::boot();
    partition_under_the_compute_driver(&machine);
    mix_sizes(&machine);
    wait_for_other_clients(&machine);
    change_modes(&machine);
    use_an_older_driver(&machine);
    read_loads(&machine);

    let log = machine.sh("journalctl --dmesg --output cat --grep 'nvml: answered'");
    let answered: BTreeSet<&str> = log.split_whitespace().collect();
    let called = FFI
        .split("call!(")
        .skip(1)
        .filter_map(|rest| rest.split([',', '(']).nth(1))
        .map(str::trim);
    let called: BTreeSet<&str> = called.collect();
    assert!(called.contains("nvmlDeviceGetName"), "{called:?}");
    assert!(answered.contains("nvmlInitWithFlags"), "{answered:?}");
    assert_eq!(
        called.difference(&answered).collect::<Vec<_>>(),
        Vec::<&&str>::new()
    );
}

/// Loads a new driver, which finds the GPUs empty, and applies this config at once.
fn replace_driver(machine: &TestVm, options: &str, config: &str) {
    machine.sh("systemctl stop vgpuctl");
    machine.unload_driver();
    machine.configure(config);
    machine.sh(&format!(
        "modprobe nvidia {options}; systemctl start vgpuctl; vgpuctl status --check"
    ));
}

fn partition_under_the_compute_driver(machine: &TestVm) {
    machine.sh("rmmod nvidia; modprobe nvidia compute=1");
    machine.configure(&config(PARTIAL_MIG, "unmanaged = true"));
    machine.install();
    machine.sh("vgpuctl status --check");
    machine.sh(&format!(
        "echo 1 >{DRIVER_PARAMETERS}/cuda_pid; vgpuctl top --json; echo 0 >{DRIVER_PARAMETERS}/cuda_pid"
    ));
    let types = machine.run("vgpuctl types").exits(0).prints("3g.40gb");
    assert!(!types.stdout.contains("A100D"), "{types}");
}

fn mix_sizes(machine: &TestVm) {
    replace_driver(machine, "", &config(PARTIAL_MIG, MIXED_SIZES));
    let status = machine.status();
    assert_eq!(gpu(&status, MIG_GPU)["model"], "NVIDIA A100 80GB PCIe");
    let instances = gpu(&status, MIG_GPU)["mig_instances"].as_array().unwrap();
    let profiles: BTreeSet<_> = instances
        .iter()
        .filter_map(|instance| instance["profile"].as_str())
        .collect();
    assert_eq!(profiles, ["1g.10gb+me", "2g.20gb", "3g.40gb"].into());
    assert_eq!(machine.mdevs().len(), 3);
    let params = machine.sh("sort -u /sys/bus/mdev/devices/*/nvidia/vgpu_params");
    assert_eq!(params, "enable_uvm=1, frame_rate_limiter=0");
}

fn wait_for_other_clients(machine: &TestVm) {
    // A CUDA process pins its instance, whose id is its place among the halves.
    let status = machine.status();
    let instances = gpu(&status, MIG_GPU)["mig_instances"].as_array().unwrap();
    let half = instances
        .iter()
        .find(|instance| instance["profile"] == "3g.40gb")
        .unwrap();
    let id = 1 + half["start"].as_u64().unwrap() / 4;
    let cuda_pid = machine.sh("sleep infinity & echo $!");
    machine.sh(&format!(
        "echo {id} >{DRIVER_PARAMETERS}/cuda_instance; echo {cuda_pid} >{DRIVER_PARAMETERS}/cuda_pid"
    ));
    machine.configure(&format!("{REFERENCE}{NO_POLLING}"));
    machine
        .run(&format!("vgpuctl apply --json --gpu {MIG_GPU}"))
        .exits(3)
        .prints(&format!("(pid {cuda_pid})"));
    machine.sh(&format!("echo 0 >{DRIVER_PARAMETERS}/cuda_pid"));

    // Another NVML client keeps `sriov-manage` out. It is named, and stopped only once it is
    // listed.
    let monitor_pid = "systemctl show --value --property MainPID monitor";
    let monitor = machine.sh(&format!("systemctl start monitor; {monitor_pid}"));
    let whole = config(WHOLE_MIG, MIXED_SIZES);
    machine.configure(&whole);
    let report = machine.run("vgpuctl apply --json").exits(1).json();
    assert!(
        problem(&report, "gpu-in-use")
            .to_string()
            .contains(&format!("(pid {monitor})")),
        "{report:#}"
    );
    assert_eq!(machine.sh(monitor_pid), monitor);
    machine.reload(&format!(
        "{whole}[host]\nstop_units = [\"monitor.service\"]"
    ));
    machine.wait_for(&format!("{monitor_pid} | grep -vx -e 0 -e {monitor}"));
    machine.sh("systemctl stop monitor");
}

/// MIG mode goes off on one GPU and on on the other, with the scheduler left to adapt.
fn change_modes(machine: &TestVm) {
    machine.reload(&config(
        "equal_vgpus = 2\nscheduler = { policy = \"fixed-share\" }",
        WHOLE_MIG,
    ));
    let types: Vec<String> = machine
        .mdevs()
        .into_values()
        .map(|mdev| mdev.vgpu_type)
        .collect();
    assert_eq!(types, ["nvidia-697", "nvidia-697", "nvidia-703"]);
    assert_eq!(gpu(&machine.status(), MIG_GPU)["mig_instances"], json!([]));
}

/// The older driver has the first version of the placement list, places compute instances itself,
/// and says which MIG instance a vGPU is on only once a guest has started.
fn use_an_older_driver(machine: &TestVm) {
    replace_driver(
        machine,
        "branch=550",
        &config("vgpus = { \"A100D-3-40C\" = 2 }", MIXED_SIZES),
    );
    let before = machine.mdevs();
    let pins = machine.sh(
        "grep -ho 'vgpu-placement-id=[0-9]*' /sys/bus/mdev/devices/*/nvidia/vgpu_params | sort",
    );
    assert_eq!(
        pins,
        "vgpu-placement-id=0\nvgpu-placement-id=40\nvgpu-placement-id=60"
    );
    machine.hold_mdev(&before["0000:17:00.1"], "keep-group", "render-1");
    machine.reload(&config(
        "vgpus = { \"A100D-3-40C\" = 1, \"A100D-1-20C\" = 1 }",
        MIXED_SIZES,
    ));
    let after = machine.mdevs();
    assert_eq!(after["0000:17:00.1"], before["0000:17:00.1"]);
    assert_eq!(parents_and_types(&after)[1].1, "nvidia-1054");
}

/// Reads the load of both GPUs. The MIG instance's guest from the last step is still running.
fn read_loads(machine: &TestVm) {
    machine.hold_mdev(&machine.mdevs()["0000:65:00.1"], "keep-group", "render-2");
    let top = machine.run("vgpuctl top --json").exits(0).json();
    let readings = |address| {
        let gpu = gpu(&top, address);
        let keys = ["utilization_percent", "framebuffer_used_bytes", "license"];
        json!([
            gpu["utilization_percent"],
            keys.map(|key| &gpu["vgpus"][0][key])
        ])
    };
    let engines = json!({"sm": 41, "memory": 42, "encoder": 43, "decoder": 44});
    assert_eq!(
        readings(SLICED_GPU),
        json!([51, [engines, 5u64 << 30, "restricted"]])
    );
    assert_eq!(
        readings(MIG_GPU),
        json!([null, [null, 5u64 << 30, "restricted"]])
    );
}
