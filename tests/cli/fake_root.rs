//! Tests of `--root` on a tree of ordinary files. Unlike the simulator, such a tree is reached
//! through real system calls and the real worker process.

use std::fs;
use std::os::unix::fs::symlink;
use std::thread::JoinHandle;

use nix::sys::stat::Mode;
use serde_json::json;

use crate::harness::{TestHost, definition, field_of_each, gpu_states, problem_codes};
use crate::reference::listed_vgpus;

pub const FIRST_GPU: &str = "0000:01:00.0";
const SECOND_GPU: &str = "0000:02:00.0";
const MDEV_TYPE: &str = "i915-GVTg_V5_4";
const MDEVS_PER_GPU: usize = 4;

/// Creates a fake root with another vendor's GPUs, each a plain mdev parent. There is no NVML.
/// `create` is a FIFO, so a write to it blocks until `spawn_fake_driver` reads it.
pub fn host_with_mdev_parents(gpus: &[&str]) -> TestHost {
    let host = TestHost::empty("--root");
    for dir in ["proc/1/fd", "sys/bus/mdev", "sys/bus/pci/drivers/i915"] {
        fs::create_dir_all(host.path(dir)).unwrap();
    }
    host.write("proc/sys/kernel/hostname", "fake\n");
    for gpu in gpus {
        let device = format!("sys/bus/pci/devices/{gpu}");
        let type_dir = format!("{device}/mdev_supported_types/{MDEV_TYPE}");
        for (file, text) in [
            ("class", "0x030000\n"),
            ("vendor", "0x8086\n"),
            ("device", "0x3e92\n"),
        ] {
            host.write(&format!("{device}/{file}"), text);
        }
        symlink("../../drivers/i915", host.path(&format!("{device}/driver"))).unwrap();
        host.write(&format!("{type_dir}/name"), "GVTg_V5_4\n");
        host.write(
            &format!("{type_dir}/available_instances"),
            format!("{MDEVS_PER_GPU}\n"),
        );
        nix::unistd::mkfifo(&host.path(&format!("{type_dir}/create")), Mode::S_IRWXU).unwrap();
    }
    host
}

/// Starts a thread that acts as the driver. It creates an mdev for each of the next `writes` writes
/// to `create`.
pub fn spawn_fake_driver(host: &TestHost, gpu: &str, writes: usize) -> JoinHandle<()> {
    let device = host.path(&format!("sys/bus/pci/devices/{gpu}"));
    std::thread::spawn(move || {
        let type_dir = device.join("mdev_supported_types").join(MDEV_TYPE);
        for created in 1..=writes {
            let mdev = device.join(fs::read_to_string(type_dir.join("create")).unwrap().trim());
            fs::write(
                type_dir.join("available_instances"),
                format!("{}\n", MDEVS_PER_GPU - created),
            )
            .unwrap();
            fs::create_dir(&mdev).unwrap();
            // The link is created last, because the writer waits for it.
            symlink(
                format!("../mdev_supported_types/{MDEV_TYPE}"),
                mdev.join("mdev_type"),
            )
            .unwrap();
        }
    })
}

pub fn mdev_definition(gpu: &str, count: usize) -> String {
    definition(gpu, &format!("vgpus = {{ {MDEV_TYPE} = {count} }}"))
}

#[test]
fn a_plain_mdev_parent_is_read_with_no_nvml() {
    let host = host_with_mdev_parents(&[FIRST_GPU]);
    host.configure(&mdev_definition(FIRST_GPU, 2));
    let before = host.files();

    let status = host.run_json("status", 0);
    assert_eq!(
        (gpu_states(&status), problem_codes(&status)),
        (vec!["pending"], vec![])
    );
    let types = host.run_json("types", 0)["gpus"][0]["types"].take();
    assert_eq!(
        (field_of_each(&types, "type"), &types[0]["available"]),
        (vec![MDEV_TYPE], &json!(MDEVS_PER_GPU))
    );
    assert_eq!(
        field_of_each(&host.run_json("plan", 0)["gpus"][0]["steps"], "action"),
        ["create_vgpu"; 2]
    );
    assert!(host.files() == before, "looking wrote something");

    host.configure(&mdev_definition(FIRST_GPU, MDEVS_PER_GPU + 1));
    host.run("validate").exits(2);
}

#[test]
fn apply_converges_through_the_worker() {
    let host = host_with_mdev_parents(&[FIRST_GPU]);
    host.configure(&mdev_definition(FIRST_GPU, 2));
    let driver = spawn_fake_driver(&host, FIRST_GPU, 2);
    assert_eq!(gpu_states(&host.run_json("apply", 0)), ["converged"]);

    // The UUIDs are the UUIDv5 of 0000:01:00.0/0 and 0000:01:00.0/1.
    let uuids = [
        "3a2a24fc-0dc4-5029-8067-3f43cbff5f59",
        "cca6490b-0efa-592f-bec3-5ad4623a01dd",
    ];
    assert_eq!(
        listed_vgpus(&host),
        uuids.map(|uuid| json!([FIRST_GPU, MDEV_TYPE, uuid]))
    );
    driver.join().unwrap();
    assert!(uuids.iter().all(|uuid| {
        host.path(&format!("etc/mdevctl.d/{FIRST_GPU}/{uuid}"))
            .is_file()
    }));
    assert_eq!(host.run_json("apply", 0)["changed"], false);
    host.run_ok("inventory")
        .stdout_has("fake_pci_0000_01_00_0  CUSTOM_I915_GVTG_V5_4  4\n");
}

#[test]
fn a_write_that_never_returns_fails_its_gpu_alone() {
    let host = host_with_mdev_parents(&[FIRST_GPU, SECOND_GPU]);
    // The healthy GPU has the same deadline, and must meet it on a loaded machine too.
    host.configure(&format!(
        "[host]\ndeadline = \"3s\"\n{}{}",
        mdev_definition(FIRST_GPU, 1),
        mdev_definition(SECOND_GPU, 1)
    ));
    let driver = spawn_fake_driver(&host, SECOND_GPU, 1);
    let report = host.run_json("apply", 1);
    assert_eq!(
        (gpu_states(&report), problem_codes(&report)),
        (vec!["failed", "converged"], vec!["gpu-hung"])
    );
    driver.join().unwrap();
    assert_eq!(
        gpu_states(&host.run_json("status", 0)),
        ["failed", "converged"]
    );

    let driver = spawn_fake_driver(&host, FIRST_GPU, 1);
    assert_eq!(gpu_states(&host.run_json("apply", 0)), ["converged"; 2]);
    driver.join().unwrap();
}

#[test]
fn a_qemu_whose_command_line_cannot_be_read_in_time_blocks_nothing() {
    let host = host_with_mdev_parents(&[FIRST_GPU]);
    host.write("proc/7/comm", "qemu-kvm\n");
    fs::create_dir(host.path("proc/7/fd")).unwrap();
    symlink("/dev/vfio/12", host.path("proc/7/fd/3")).unwrap();
    nix::unistd::mkfifo(&host.path("proc/7/cmdline"), Mode::S_IRWXU).unwrap();
    host.configure(&mdev_definition(FIRST_GPU, 1));
    let driver = spawn_fake_driver(&host, FIRST_GPU, 1);
    assert_eq!(gpu_states(&host.run_json("apply", 0)), ["converged"]);
    driver.join().unwrap();
}

/// Creates a fake root with an A2 that has three series of one size, as sysfs shows it where there
/// is no NVML and no `/sys/module`.
fn host_with_mixed_series_a2() -> TestHost {
    const TYPES: [(&str, &str); 3] = [
        ("nvidia-754", "4C"),
        ("nvidia-751", "4A"),
        ("nvidia-746", "4Q"),
    ];
    let host = TestHost::empty("--root");
    fs::create_dir_all(host.path("proc/1/fd")).unwrap();
    fs::create_dir_all(host.path("sys/bus/mdev")).unwrap();
    let path =
        |function: usize, name: &str| format!("sys/bus/pci/devices/0000:08:00.{function}/{name}");
    for function in [0, 4, 5, 6, 7] {
        for (file, text) in [
            ("class", "0x030200"),
            ("vendor", "0x10de"),
            ("device", "0x25b6"),
        ] {
            host.write(&path(function, file), text);
        }
        symlink("../../drivers/nvidia", host.path(&path(function, "driver"))).unwrap();
    }
    for (file, text) in [
        ("totalvfs", "4"),
        ("numvfs", "4"),
        ("offset", "4"),
        ("stride", "1"),
    ] {
        host.write(&path(0, &format!("sriov_{file}")), text);
    }
    for vf in 0..4 {
        symlink(
            format!("../0000:08:00.{}", vf + 4),
            host.path(&path(0, &format!("virtfn{vf}"))),
        )
        .unwrap();
        symlink("../0000:08:00.0", host.path(&path(vf + 4, "physfn"))).unwrap();
        for (id, size) in TYPES {
            let file = |name: &str| path(vf + 4, &format!("mdev_supported_types/{id}/{name}"));
            host.write(&file("name"), format!("NVIDIA A2-{size}"));
            host.write(&file("description"), "framebuffer=4096M, max_instance=4");
        }
    }
    for (vf, (id, _)) in TYPES.iter().enumerate() {
        let mdev = host.path(&path(
            vf + 4,
            &format!("11111111-1111-4111-8111-11111111111{vf}"),
        ));
        fs::create_dir(&mdev).unwrap();
        symlink(
            format!("../mdev_supported_types/{id}"),
            mdev.join("mdev_type"),
        )
        .unwrap();
    }
    host
}

#[test]
fn series_that_are_seen_side_by_side_may_be_mixed_without_nvml_saying_so() {
    let host = host_with_mixed_series_a2();
    host.configure(&definition(
        "08:00.0",
        "vgpus = { A2-4C = 1, A2-4A = 1, A2-4Q = 2 }",
    ));
    let plan = host.run_json("plan", 0);
    let mut actions = field_of_each(&plan["gpus"][0]["steps"], "action");
    actions.retain(|action| *action != "define_vgpu");
    assert_eq!(actions, ["create_vgpu"]);
}
