//! `--root` on a tree of ordinary files. Unlike the simulator, this goes through real system calls
//! and the real worker process.

use std::fs;
use std::os::unix::fs::symlink;
use std::thread::JoinHandle;

use nix::sys::stat::Mode;
use serde_json::json;

use crate::harness::{Host, codes, definition, each, states};
use crate::reference::identities;

pub const FIRST: &str = "0000:01:00.0";
const SECOND: &str = "0000:02:00.0";
const TYPE: &str = "i915-GVTg_V5_4";
const CAPACITY: usize = 4;

/// Another vendor's GPUs, each a plain mdev parent. There is no NVML. `create` is a FIFO, so that a
/// write to it blocks until someone plays the driver.
pub fn host_with(gpus: &[&str]) -> Host {
    let host = Host::bare("--root");
    for dir in ["proc/1/fd", "sys/bus/mdev", "sys/bus/pci/drivers/i915"] {
        fs::create_dir_all(host.path(dir)).unwrap();
    }
    host.write("proc/sys/kernel/hostname", "fake\n");
    for gpu in gpus {
        let device = format!("sys/bus/pci/devices/{gpu}");
        let kind = format!("{device}/mdev_supported_types/{TYPE}");
        for (file, text) in [
            ("class", "0x030000\n"),
            ("vendor", "0x8086\n"),
            ("device", "0x3e92\n"),
        ] {
            host.write(&format!("{device}/{file}"), text);
        }
        symlink("../../drivers/i915", host.path(&format!("{device}/driver"))).unwrap();
        host.write(&format!("{kind}/name"), "GVTg_V5_4\n");
        host.write(
            &format!("{kind}/available_instances"),
            format!("{CAPACITY}\n"),
        );
        nix::unistd::mkfifo(&host.path(&format!("{kind}/create")), Mode::S_IRWXU).unwrap();
    }
    host
}

/// Makes an mdev for each of so many writes to `create`.
pub fn play_driver(host: &Host, gpu: &str, writes: usize) -> JoinHandle<()> {
    let device = host.path(&format!("sys/bus/pci/devices/{gpu}"));
    std::thread::spawn(move || {
        let kind = device.join("mdev_supported_types").join(TYPE);
        for made in 1..=writes {
            let mdev = device.join(fs::read_to_string(kind.join("create")).unwrap().trim());
            fs::write(
                kind.join("available_instances"),
                format!("{}\n", CAPACITY - made),
            )
            .unwrap();
            fs::create_dir(&mdev).unwrap();
            // Last, because this is what the writer waits for.
            symlink(
                format!("../mdev_supported_types/{TYPE}"),
                mdev.join("mdev_type"),
            )
            .unwrap();
        }
    })
}

pub fn asking_for(gpu: &str, count: usize) -> String {
    definition(gpu, &format!("vgpus = {{ {TYPE} = {count} }}"))
}

#[test]
fn a_plain_mdev_parent_is_read_with_no_nvml() {
    let host = host_with(&[FIRST]);
    host.configure(&asking_for(FIRST, 2));
    let before = host.files();

    let status = host.json("status", 0);
    assert_eq!((states(&status), codes(&status)), (vec!["pending"], vec![]));
    let types = host.json("types", 0)["gpus"][0]["types"].take();
    assert_eq!(
        (each(&types, "type"), &types[0]["available"]),
        (vec![TYPE], &json!(CAPACITY))
    );
    assert_eq!(
        each(&host.json("plan", 0)["gpus"][0]["steps"], "action"),
        ["create_vgpu"; 2]
    );
    assert!(host.files() == before, "looking wrote something");

    host.configure(&asking_for(FIRST, CAPACITY + 1));
    host.run("validate").exits(2);
}

#[test]
fn apply_converges_through_the_worker() {
    let host = host_with(&[FIRST]);
    host.configure(&asking_for(FIRST, 2));
    let driver = play_driver(&host, FIRST, 2);
    assert_eq!(states(&host.json("apply", 0)), ["converged"]);

    // UUIDv5 of 0000:01:00.0/0 and 0000:01:00.0/1.
    let uuids = [
        "3a2a24fc-0dc4-5029-8067-3f43cbff5f59",
        "cca6490b-0efa-592f-bec3-5ad4623a01dd",
    ];
    assert_eq!(
        identities(&host),
        uuids.map(|uuid| json!([FIRST, TYPE, uuid]))
    );
    driver.join().unwrap();
    assert!(uuids.iter().all(|uuid| {
        host.path(&format!("etc/mdevctl.d/{FIRST}/{uuid}"))
            .is_file()
    }));
    assert_eq!(host.json("apply", 0)["changed"], false);
    host.ok("inventory")
        .prints("fake_pci_0000_01_00_0  CUSTOM_I915_GVTG_V5_4  4\n");
}

#[test]
fn a_write_that_never_returns_fails_its_gpu_alone() {
    let host = host_with(&[FIRST, SECOND]);
    // The sound GPU has the same deadline, and must meet it on a loaded machine too.
    host.configure(&format!(
        "[host]\ndeadline = \"3s\"\n{}{}",
        asking_for(FIRST, 1),
        asking_for(SECOND, 1)
    ));
    let driver = play_driver(&host, SECOND, 1);
    let report = host.json("apply", 1);
    assert_eq!(
        (states(&report), codes(&report)),
        (vec!["failed", "converged"], vec!["gpu-hung"])
    );
    driver.join().unwrap();
    assert_eq!(states(&host.json("status", 0)), ["failed", "converged"]);

    let driver = play_driver(&host, FIRST, 1);
    assert_eq!(states(&host.json("apply", 0)), ["converged"; 2]);
    driver.join().unwrap();
}

#[test]
fn a_qemu_whose_command_line_never_comes_holds_up_nothing() {
    let host = host_with(&[FIRST]);
    host.write("proc/7/comm", "qemu-kvm\n");
    fs::create_dir(host.path("proc/7/fd")).unwrap();
    symlink("/dev/vfio/12", host.path("proc/7/fd/3")).unwrap();
    nix::unistd::mkfifo(&host.path("proc/7/cmdline"), Mode::S_IRWXU).unwrap();
    host.configure(&asking_for(FIRST, 1));
    let driver = play_driver(&host, FIRST, 1);
    assert_eq!(states(&host.json("apply", 0)), ["converged"]);
    driver.join().unwrap();
}

/// An A2 with three series of one size, as sysfs shows it where there is no NVML and no `/sys/module`.
fn a2_with_mixed_series() -> Host {
    const TYPES: [(&str, &str); 3] = [
        ("nvidia-754", "4C"),
        ("nvidia-751", "4A"),
        ("nvidia-746", "4Q"),
    ];
    let host = Host::bare("--root");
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
    let host = a2_with_mixed_series();
    host.configure(&definition(
        "08:00.0",
        "vgpus = { A2-4C = 1, A2-4A = 1, A2-4Q = 2 }",
    ));
    let plan = host.json("plan", 0);
    let mut actions = each(&plan["gpus"][0]["steps"], "action");
    actions.retain(|action| *action != "define_vgpu");
    assert_eq!(actions, ["create_vgpu"]);
}
