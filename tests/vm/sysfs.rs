//! Compares the simulator with the kernel: each row of a table must get the same answer from both.
//!
//! Rows in the vendor's own files compare the simulator with the test module, which only shows that
//! the two stand-ins agree. The PCI, SR-IOV, mdev and VFIO rows are answered by Linux itself.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::host::SLICED_GPU;
use crate::machine::TestVm;

const TABLE: &str = include_str!("sysfs-table.txt");
const UUID: &str = "0a1b2c3d-4e5f-4a6b-8c7d-9e0f1a2b3c4d";
const SECOND_UUID: &str = "ffffffff-4e5f-4a6b-8c7d-9e0f1a2b3c4d";
/// The only thing allowed to differ is where the VFs start.
const KERNEL_VF_OFFSET: u32 = 1;
const SIMULATED_VF_OFFSET: u32 = 4;

fn vf_address(offset: u32, index: u32) -> String {
    format!(
        "0000:65:{:02x}.{}",
        (offset + index) / 8,
        (offset + index) % 8
    )
}

fn expand(text: &str, offset: u32) -> String {
    let text = text
        .replace('@', "/sys/bus/pci/devices/")
        .replace("{gpu}", SLICED_GPU);
    let text = text
        .replace("{uuid}", UUID)
        .replace("{UUID}", &UUID.to_uppercase());
    let text = text
        .replace("{second}", SECOND_UUID)
        .replace("{types}", "mdev_supported_types");
    (0..20).fold(text, |text, index| {
        text.replace(&format!("{{vf{index}}}"), &vf_address(offset, index))
    })
}

/// Replaces each VF's address with its index, and sorts the lines of a listing.
fn normalise(verb: &str, answer: &str, offset: u32) -> String {
    let name_vf =
        |text: String, index| text.replace(&vf_address(offset, index), &format!("{{vf{index}}}"));
    let answer = (0..20).fold(answer.to_owned(), name_vf);
    let mut lines: Vec<&str> = answer.split_inclusive('\n').collect();
    if verb == "list" {
        lines.sort_unstable();
    }
    lines.concat()
}

/// Runs a row on the kernel, and gives the bytes read or the errno.
fn on_kernel(machine: &TestVm, verb: &str, path: &str, value: &str) -> String {
    // The dot keeps the last newline, which is part of the answer.
    let output = machine.run(&format!("raw-file {verb} '{path}' '{value}'; echo ."));
    output.exits(0).stdout.strip_suffix('.').unwrap().to_owned()
}

fn vgpuctl(simulator: &TempDir, arguments: &[&str]) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vgpuctl"));
    let output = command
        .args(["--json", "--sim"])
        .arg(simulator.path())
        .args(arguments)
        .output()
        .unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

fn on_simulator(simulator: &TempDir, verb: &str, path: &str, value: &str) -> String {
    let answer = match verb {
        "write" => vgpuctl(simulator, &["sim", "write", "--", path, value]),
        _ => vgpuctl(simulator, &["sim", "read", path]),
    };
    match answer["problems"][0]["message"].as_str() {
        Some(message) => {
            let errno = message
                .rsplit_once("(os error ")
                .unwrap_or_else(|| panic!("{answer}"))
                .1;
            format!("errno {}", errno.trim_end_matches(')'))
        }
        None => answer["text"].as_str().unwrap_or_default().to_owned(),
    }
}

#[test]
fn the_simulator_gives_the_kernel_s_bytes_and_errnos() {
    let machine = TestVm::boot();
    let config =
        format!("[[vgpu_definitions]]\npci_address = \"{SLICED_GPU}\"\nvirtual_functions = []\n");
    let mut simulator = TempDir::new().unwrap();
    let mut compared = 0;
    let mut differences = Vec::new();

    for row in TABLE
        .lines()
        .filter(|row| !row.is_empty() && !row.starts_with('#'))
    {
        let mut words = row.split_whitespace();
        let verb = words.next().unwrap_or_default();
        let path = words.next().unwrap_or_default();
        let value = words.next().unwrap_or_default();
        match verb {
            "driver" => {
                machine.sh(&format!(
                    "rmmod nvidia; modprobe nvidia vendor_vfio={}",
                    u8::from(path == "vfio")
                ));
                simulator = TempDir::new().unwrap();
                vgpuctl(&simulator, &["sim", "init", "--interface", path]);
            }
            "enable-vfs" => {
                machine.sh(&format!("/usr/lib/nvidia/sriov-manage -e {SLICED_GPU}"));
                let file = simulator.path().join("vfs.toml");
                std::fs::write(&file, &config).unwrap();
                let report = vgpuctl(&simulator, &["apply", "--config", file.to_str().unwrap()]);
                assert_eq!(report["changed"], true, "{report:#}");
            }
            _ => {
                let answer = |offset, ask: &dyn Fn(&str, &str) -> String| {
                    normalise(
                        verb,
                        &ask(&expand(path, offset), &expand(value, offset)),
                        offset,
                    )
                };
                let real = answer(KERNEL_VF_OFFSET, &|path, value| {
                    on_kernel(&machine, verb, path, value)
                });
                let simulated = answer(SIMULATED_VF_OFFSET, &|path, value| {
                    on_simulator(&simulator, verb, path, value)
                });
                compared += 1;
                if real != simulated {
                    differences.push(format!(
                        "{row}\n   kernel: {real:?}\nsimulator: {simulated:?}"
                    ));
                }
            }
        }
    }
    assert!(
        compared > 0 && differences.is_empty(),
        "\n{}",
        differences.join("\n\n")
    );
}
