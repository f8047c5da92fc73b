//! The limits on what a host reports: sysfs, the output of programs, and a simulated host's cards.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::{capped_command, edit_json, join_numbered, run_capped, with_each_endless_file};
use crate::fake_root::{FIRST_GPU, host_with_mdev_parents};
use crate::harness::{MIG_GPU, TestHost, definition, run};

#[test]
fn of_all_that_a_program_prints_the_end_is_kept() {
    let host = host_with_mdev_parents(&[FIRST_GPU]);
    host.write(
        "bin/sh",
        "#!/bin/sh\nyes | head -c 1000000; echo the cause; exit 1\n",
    );
    fs::set_permissions(host.path("bin/sh"), fs::Permissions::from_mode(0o755)).unwrap();
    host.configure("[nova]\nconfig_file = '/etc/nova/vgpu.conf'\non_change = 'restart'");
    run(&mut capped_command(&host, "--root", "apply"))
        .exits(1)
        .stderr_has("the cause");
}

#[test]
fn an_endless_file_in_sysfs_or_in_run_holds_up_no_observation() {
    let host = host_with_mdev_parents(&[FIRST_GPU]);
    let device = |file| format!("sys/bus/pci/devices/{FIRST_GPU}/{file}");
    for path in [
        device("sriov_totalvfs"),
        device("mdev_supported_types/i915-GVTg_V5_4/description"),
        "proc/sys/kernel/hostname".into(),
        format!("run/udev/data/+pci:{FIRST_GPU}"),
        format!("run/vgpuctl/working/{FIRST_GPU}"),
        "run/vgpuctl/nvml.lock".into(),
    ] {
        let types = || run(&mut capped_command(&host, "--root", "types"));
        with_each_endless_file(&host, &path, |_| {
            types().exits(0).stdout_has("GVTg_V5_4");
        });
    }
}

#[test]
fn a_simulated_card_has_the_sizes_of_a_real_one() {
    for (pointer, value) in [
        ("total_vfs", json!(257)),
        ("vf_stride", json!(u32::MAX)),
        ("profiles/0/slices", json!(u32::MAX)),
        ("profiles/0/memory_mib", json!(u64::MAX)),
        ("types/0/framebuffer_mib", json!(u64::MAX)),
        ("types/0/slots/0", json!(u32::MAX)),
    ] {
        let host = TestHost::simulated("");
        edit_json(&host, "sim/host.json", |stored| {
            *stored
                .pointer_mut(&format!("/host/cards/a100-80gb/{pointer}"))
                .unwrap() = value
        });
        run_capped(&host, "status")
            .exits(2)
            .stderr_has("host.json: the GPU at 0000:17:00.0 has a size, a count or a name");
    }
}

#[test]
fn a_made_up_card_does_not_keep_the_planner_for_ever() {
    let host = TestHost::simulated("--gpu a100-80gb@0000:17:00.0");
    edit_json(&host, "sim/host.json", |stored| {
        let profile = &mut stored["host"]["cards"]["a100-80gb"]["profiles"][0];
        profile["max"] = json!(32);
        profile["starts"] = (0..32).collect();
    });
    host.configure(&definition(MIG_GPU, "mig_devices = { '1g.10gb' = 16 }"));
    run_capped(&host, "plan")
        .exits(0)
        .stdout_has("1g.10gb at slice 15");

    let host = TestHost::simulated("--gpu l40s@0000:17:00.0");
    edit_json(&host, "sim/host.json", |stored| {
        // Each type has slots of its own, and every slot is even, so that the last vGPU finds none.
        let types = stored["host"]["cards"]["l40s"]["types"]
            .as_array_mut()
            .unwrap();
        for (index, vgpu_type) in types.iter_mut().enumerate() {
            let even_slots = (0..22).map(|slot| 2 * slot);
            let padding = [500; 23].into_iter().take(index + 1);
            vgpu_type["slot_size"] = json!(1);
            vgpu_type["slots"] = even_slots.chain(padding).collect();
        }
    });
    let types = join_numbered(22, |n| format!("{} = 1, ", 1145 + n));
    host.configure(&definition(
        MIG_GPU,
        &format!("vgpus = {{ {types} 2164 = 2 }}"),
    ));
    run_capped(&host, "plan").exits(2).stderr_has("no room");
}

#[test]
fn a_driver_s_name_does_not_steer_the_terminal() {
    let host = TestHost::simulated("");
    edit_json(&host, "sim/host.json", |stored| {
        stored["host"]["gpus"][MIG_GPU]["driver"] = json!("a\u{9b}2J")
    });
    run_capped(&host, "types")
        .exits(0)
        .stdout_has("Its driver is a\\u{9b}2J,");
}
