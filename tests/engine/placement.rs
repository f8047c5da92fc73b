//! Tests of where MIG instances and vGPUs go, and of which ones stay, when there is a choice.

use vgpuctl_core::model::DeviceRef;
use vgpuctl_sim::{DriverBranch, SimDriverInterface, SimVgpuType};

use crate::{SimTestRig, error_codes, first_gpu, gpu_config};

/// Returns the first slice of the MIG instance under a vGPU.
fn first_slice_of(rig: &SimTestRig, device: DeviceRef) -> u32 {
    rig.sim.view(|state| {
        let id = state.find_vgpu(device).unwrap().1.instance;
        state.gpus[&first_gpu()]
            .instances
            .iter()
            .find(|instance| Some(instance.id) == id)
            .unwrap()
            .start
    })
}

fn vgpu_on_slice(rig: &SimTestRig, slice: u32) -> DeviceRef {
    rig.devices(first_gpu())
        .into_iter()
        .find(|device| first_slice_of(rig, *device) == slice)
        .unwrap()
}

#[test]
fn an_instance_leaves_room_for_the_largest_that_could_join_it() {
    for small in [
        "A100D-1-10C = 1",
        "A100D-1-10C = 3",
        "A100D-2-20C = 1",
        "A100D-3-40C = 1",
    ] {
        let rig = SimTestRig::with_gpu("a100-80gb");
        rig.converge(&gpu_config(&format!("vgpus = {{ {small} }}")));
        assert_eq!(
            rig.count_removals(&gpu_config(&format!(
                "vgpus = {{ {small}, A100D-4-40C = 1 }}"
            ))),
            0,
            "{small}"
        );
    }
}

#[test]
fn an_instance_returns_to_its_place_though_another_would_leave_more_room() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    let config = gpu_config("mig_devices = { '3g.40gb' = 1 }");
    rig.create_instance_by_hand(9, 0);
    rig.converge(&config);
    rig.reboot();
    rig.converge(&config);
    assert_eq!(rig.mig_instances(first_gpu()), [(9, 0)].into());
}

#[test]
fn of_equal_instances_the_one_with_a_vgpu_stays_across_a_reboot_too() {
    for (slice, reboots) in [(0, false), (2, false), (0, true), (2, true)] {
        let rig = SimTestRig::with_gpu("a100-80gb");
        rig.converge(&gpu_config("vgpus = { A100D-2-20C = 3 }"));
        let kept = vgpu_on_slice(&rig, slice);
        let others = rig
            .devices(first_gpu())
            .into_iter()
            .filter(|device| *device != kept);
        for device in others {
            rig.remove_by_hand(device);
        }
        rig.converge(&gpu_config(
            "vgpus = { A100D-2-20C = 1 }\nmig_devices = { '2g.20gb' = 3 }",
        ));
        if reboots {
            rig.reboot();
        }
        assert_eq!(
            rig.count_removals(&gpu_config("vgpus = { A100D-2-20C = 1 }")),
            0
        );
        assert_eq!(
            (rig.devices(first_gpu()), first_slice_of(&rig, kept)),
            (vec![kept], slice)
        );
    }
}

#[test]
fn after_a_reboot_a_claim_blocks_what_it_blocked_before() {
    for (from, to) in [
        (
            "vgpus = { A100D-3-40C = 2 }",
            "vgpus = { A100D-3-40C = 1, A100D-4-40C = 1 }",
        ),
        (
            "vgpus = { A100D-20C = 2 }",
            "vgpus = { A100D-20C = 2, A100D-40C = 1 }",
        ),
        (
            "vgpus = { A100D-20C = 2 }",
            "vgpus = { A100D-20C = 2 }\nscheduler.policy = 'equal-share'",
        ),
    ] {
        let rig = SimTestRig::with_gpu("a100-80gb");
        rig.converge(&gpu_config(from));
        let device = if rig.mig_instances(first_gpu()).is_empty() {
            rig.devices(first_gpu())[0]
        } else {
            vgpu_on_slice(&rig, 0)
        };
        rig.define_guest("render-1", device);
        rig.assert_refused(&gpu_config(to), &["device-claimed"]);
        rig.reboot();
        assert_eq!(
            error_codes(&rig.plan(&gpu_config(to))),
            ["device-claimed"],
            "{to}"
        );
    }
}

#[test]
fn a_vgpu_whose_claim_is_waived_is_still_the_last_to_go() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config("vgpus = { A100D-20C = 4 }"));
    let device = rig.devices(first_gpu())[2];
    rig.define_guest("render-1", device);
    rig.apply_waiving_claims(&gpu_config("vgpus = { A100D-20C = 1 }"));
    assert_eq!(rig.devices(first_gpu()), [device]);
}

#[test]
fn an_idle_foreign_vgpu_of_a_wanted_type_is_kept() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config("vgpus = { A100D-20C = 1 }"));
    rig.create_by_hand("0000:17:01.0", "nvidia-696", 1);
    rig.assert_unchanged(&gpu_config("vgpus = { A100D-20C = 2 }"));
}

#[test]
fn a_vgpu_of_the_layout_meets_a_count_while_it_settles() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    let config = gpu_config("virtual_functions = [{ mdev_type = 696, index = 5 }]\n[nova]");
    rig.converge(&config);
    rig.start_guest("render-1", rig.devices(first_gpu())[0]);
    rig.converge(&config);
    rig.delete_guest("render-1");
    rig.assert_unchanged(&gpu_config("vgpus = { A100D-20C = 1 }\n[nova]"));
}

#[test]
fn a_uuid_that_someone_gave_another_type_is_not_used_twice() {
    let rig = SimTestRig::with_gpu("t4");
    let device = rig.create_by_hand("0000:17:00.0", "nvidia-233", 1);
    rig.converge(&gpu_config("vgpus = { T4-8Q = 1 }"));
    rig.remove_by_hand(device);
    rig.create_by_hand("0000:17:00.0", "nvidia-228", 1);
    assert_eq!(
        rig.count_removals(&gpu_config("vgpus = { T4-8Q = 1, T4-8A = 1 }")),
        0
    );
    assert_eq!(rig.devices(first_gpu()).len(), 2);
}

#[test]
fn where_the_driver_shows_only_a_running_guest_s_instance_no_idle_vgpu_loses_its_own() {
    let rig = SimTestRig::new(&["a100-80gb"], SimDriverInterface::Mdev, DriverBranch::R535);
    rig.converge(&gpu_config("vgpus = { A100D-2-20C = 3 }"));
    rig.start_guest("render-1", rig.devices(first_gpu())[0]);
    assert_eq!(
        rig.count_removals(&gpu_config("vgpus = { A100D-2-20C = 2, A100D-1-10C = 3 }")),
        2
    );
    assert!(rig.devices(first_gpu()).into_iter().all(|device| {
        rig.sim
            .view(|state| state.describe_device(device))
            .is_some()
    }));
}

/// Returns an A100 on whose 2g.20gb instances two of type 1 or four of type 2 fit together.
fn with_shared_instances() -> SimTestRig {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.alter_card(|card| {
        let whole = card.type_by_number(700).unwrap().clone();
        card.types
            .extend([(1, 2), (2, 4)].map(|(number, per_instance)| SimVgpuType {
                dir: format!("nvidia-{number}"),
                number,
                name: format!("GRID A100D-2-{}C", 20 / per_instance),
                framebuffer_mib: whole.framebuffer_mib / u64::from(per_instance),
                max: whole.max * per_instance,
                per_instance,
                ..whole.clone()
            }));
    });
    rig
}

#[test]
fn only_vgpus_of_one_size_share_an_instance() {
    for (counts, instances) in [
        ("1 = 2", 1),
        ("1 = 3", 2),
        ("1 = 1, 2 = 1", 2),
        ("1 = 4, 2 = 4", 3),
    ] {
        let rig = with_shared_instances();
        rig.converge(&gpu_config(&format!("vgpus = {{ {counts} }}")));
        assert_eq!(rig.mig_instances(first_gpu()).len(), instances, "{counts}");
    }
    with_shared_instances()
        .assert_refused(&gpu_config("vgpus = { 1 = 5, 2 = 1 }"), &["does-not-fit"]);
}

#[test]
fn vgpus_that_share_instances_are_gathered_only_if_another_size_needs_the_room() {
    // The first two VFs are on one instance, and the next two on the other.
    for (removed, instances, expected) in [([1, 3], 2, 2), ([1, 3], 3, 0), ([2, 3], 2, 0)] {
        let rig = with_shared_instances();
        rig.converge(&gpu_config("vgpus = { 1 = 4, A100D-1-10C = 1 }"));
        let is_shared = |(_, vgpu_type): &(DeviceRef, String)| vgpu_type == "nvidia-1";
        let shared: Vec<_> = rig
            .devices(first_gpu())
            .into_iter()
            .zip(rig.vgpu_types(first_gpu()))
            .filter(is_shared)
            .collect();
        for index in removed {
            rig.remove_by_hand(shared[index].0);
        }
        let body = format!(
            "vgpus = {{ 1 = 2, 2 = 1, A100D-1-10C = 1 }}\nmig_devices = {{ '2g.20gb' = {instances}, '1g.10gb' = 1 }}"
        );
        assert_eq!(
            rig.count_removals(&gpu_config(&body)),
            expected,
            "without {removed:?}, on {instances} instances"
        );
    }
}
