//! Tests that a GPU stays at its last applied layout, or returns to it, beside foreign devices.
//!
//! A foreign vGPU or MIG instance is one that something other than vgpuctl has made.

use std::time::Duration;

use vgpuctl_sim::{DriverBranch, SimDriverInterface};

use crate::{
    GpuState, REFERENCE, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config, gpu_states,
};

/// Takes every vGPU and MIG instance away, as another tool might, and leaves the VFs.
fn remove_all_devices(rig: &SimTestRig) {
    rig.edit_sim(|state| {
        let gpu = state.gpus.get_mut(&first_gpu()).unwrap();
        gpu.vgpus.clear();
        gpu.instances.clear();
    });
}

#[test]
fn a_driver_that_is_broken_is_reported_once_and_leaves_the_record_as_it_was() {
    type BreakHost = fn(&mut vgpuctl_sim::SimState);
    let cases: [(&str, BreakHost); 3] = [
        ("driver-not-loaded", |state| {
            state.delay_driver(Duration::MAX)
        }),
        ("driver-not-ready", |state| state.types_in = Duration::MAX),
        ("nvml-unavailable", |state| state.nvml_broken = true),
    ];
    let config = gpu_config("vgpus = { A100D-2-20C = 2, A100D-1-10C = 1 }");
    for (code, break_host) in cases {
        let rig = SimTestRig::with_gpu("a100-80gb");
        rig.converge(&config);
        let before = rig.first_gpu_record();
        rig.edit_sim(break_host);
        for config in [&config, ""] {
            rig.assert_refused(config, &[code]);
            assert_eq!(rig.first_gpu_record(), before, "{code}");
            assert_eq!(
                rig.plan(config).gpus[0].observed.layout.as_ref(),
                Some(&before.applied),
                "{code}"
            );
        }
    }
}

#[test]
fn a_layout_outlasts_a_boot_with_a_driver_that_makes_no_vgpus() {
    for (body, expected) in [
        ("equal_vgpus = 1", &["not-restored"][..]),
        ("virtual_functions = []", &[]),
    ] {
        let rig = SimTestRig::with_gpu("a40");
        rig.converge(&gpu_config(body));
        let before = rig.first_gpu_record().applied;
        rig.reboot();
        rig.edit_sim(|state| state.flavour = SimDriverInterface::Compute);
        rig.assert_refused("", expected);
        assert_eq!(rig.first_gpu_record().applied, before);
    }
}

#[test]
fn without_nvml_a_change_of_mig_instances_is_not_begun() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config("vgpus = { A100D-2-20C = 2 }"));
    rig.edit_sim(|state| state.nvml_broken = true);
    rig.assert_refused(
        &gpu_config("vgpus = { A100D-2-20C = 1 }"),
        &["nvml-unavailable"],
    );
    rig.assert_refused(
        &gpu_config("vgpus = { A100D-2-20C = 4 }"),
        &["does-not-fit", "nvml-unavailable"],
    );
}

#[test]
fn without_nvml_a_layout_with_modes_is_restored_and_cannot_be_verified() {
    for body in [
        "vgpus = { A40-24Q = 1, A40-12Q = 2 }",
        "equal_vgpus = 2\nscheduler.policy = 'equal-share'",
    ] {
        let rig = SimTestRig::with_gpu("a40");
        rig.converge(&gpu_config(body));
        let before = rig.vgpu_identities();
        rig.remove_by_hand(rig.devices(first_gpu())[1]);
        rig.edit_sim(|state| state.nvml_broken = true);
        assert_eq!(
            (
                error_codes(&rig.apply(&gpu_config(body))),
                rig.vgpu_identities()
            ),
            (vec!["nvml-unavailable"], before)
        );
    }
}

#[test]
fn a_card_that_lost_its_driver_returns_to_its_last_applied_layout() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    let before = rig.vgpu_identities();
    rig.reboot();
    rig.edit_sim(|state| state.gpus.get_mut(&first_gpu()).unwrap().driver = None);
    let report = rig.plan("");
    expect_problem(&report, "plan-incomplete");
    assert_eq!(report.gpus[0].planned, Some(rig.first_gpu_record().applied));
    rig.converge("");
    assert_eq!(rig.vgpu_identities(), before);
}

#[test]
fn a_gpu_that_was_passed_through_from_the_start_is_held_and_reset_without_its_driver() {
    let rig = SimTestRig::with_gpu("a40");
    rig.edit_sim(|state| state.swap_driver("nvidia", "vfio-pci"));
    rig.converge(&gpu_config("passthrough = true"));
    rig.assert_unchanged("");
    let (report, changes) = rig.changes_during(|| rig.reset(""));
    assert_eq!((error_codes(&report), changes), (Vec::new(), Vec::new()));
}

#[test]
fn reset_makes_every_vgpu_anew_and_leaves_mig_mode_on() {
    for (model, body) in [
        ("t4", "equal_vgpus = 2"),
        ("a30", "vgpus = { A30-2-12C = 2 }"),
    ] {
        let rig = SimTestRig::with_gpu(model);
        rig.converge(&gpu_config(body));
        let (_, changes) = rig.changes_during(|| rig.reset(""));
        let count = |word| changes.iter().filter(|line| line.contains(word)).count();
        assert_eq!(
            [": remove ", ": create ", "SetMigMode"].map(count),
            [2, 2, 0],
            "{changes:?}"
        );
    }
}

#[test]
fn a_reset_that_is_blocked_says_so_even_though_it_restored_a_vgpu() {
    let rig = SimTestRig::at_reference_layout();
    let before = rig.vgpu_identities();
    rig.start_guest("render-1", rig.devices(first_gpu())[0]);
    rig.remove_by_hand(rig.devices(first_gpu())[1]);
    let report = rig.reset(REFERENCE);
    assert_eq!(
        (gpu_states(&report), rig.vgpu_identities()),
        (vec![GpuState::Blocked], before)
    );
    assert!(
        expect_problem(&report, "device-held")
            .message
            .contains("the GPU has to be torn down")
    );
}

#[test]
fn an_idle_foreign_instance_is_tolerated_and_never_joins_the_layout() {
    for profile in [14, 19] {
        for body in [
            "vgpus = { A100D-2-20C = 1 }",
            "mig_devices = { '2g.20gb' = 1 }",
        ] {
            let rig = SimTestRig::with_gpu("a100-80gb");
            rig.converge(&gpu_config(body));
            let managed = rig.mig_instances(first_gpu());
            rig.create_instance_by_hand(profile, 0);
            rig.assert_unchanged("");
            rig.reboot();
            rig.converge("");
            assert_eq!(rig.mig_instances(first_gpu()), managed, "{body}");
        }
    }
}

#[test]
fn a_busy_foreign_instance_costs_only_the_instances_that_have_no_room() {
    let rig = SimTestRig::with_gpu("a30");
    rig.converge(&gpu_config("mig_devices = { '2g.12gb' = 2 }"));
    let before = rig.first_gpu_record().applied;
    remove_all_devices(&rig);
    rig.create_instance_by_hand(14, 0);
    rig.create_instance_by_hand(14, 1);
    rig.start_cuda_process(Some(0));
    let report = rig.apply("");
    assert_eq!(
        (gpu_states(&report), error_codes(&report)),
        (vec![GpuState::Blocked], vec!["not-restored"])
    );
    assert_eq!(
        rig.mig_instances(first_gpu()),
        [(5, 2), (14, 0), (14, 1)].into()
    );
    assert_eq!(rig.first_gpu_record().applied, before);
}

#[test]
fn an_idle_foreign_instance_gives_way_to_the_layout_s_own_which_keep_their_compute_instances() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config(
        "vgpus = { A100D-3-40C = 1 }\nmig_devices = { '1c.3g.40gb' = 3, '2g.20gb' = 1, '1g.10gb' = 1 }",
    ));
    let before = (
        rig.vgpu_identities(),
        rig.mig_instances(first_gpu()),
        rig.first_gpu_record().applied,
    );
    remove_all_devices(&rig);
    rig.create_instance_by_hand(0, 0);
    assert_eq!(error_codes(&rig.plan("")), [""; 0]);
    rig.converge("");
    assert_eq!(
        (
            rig.vgpu_identities(),
            rig.mig_instances(first_gpu()),
            rig.first_gpu_record().applied
        ),
        before
    );
}

#[test]
fn a_busy_foreign_vgpu_replaces_the_vgpu_on_its_vf_unless_a_guest_claims_that() {
    for is_claimed in [false, true] {
        let rig = SimTestRig::with_gpu("a40");
        rig.converge(&gpu_config("equal_vgpus = 2"));
        let managed = rig.devices(first_gpu());
        if is_claimed {
            rig.define_guest("desk-1", managed[0]);
        }
        rig.remove_by_hand(managed[0]);
        rig.start_guest(
            "nova-1",
            rig.create_by_hand("0000:17:00.4", "nvidia-565", 1),
        );
        let report = rig.assert_refused("", if is_claimed { &["not-restored"] } else { &[] });
        assert_eq!(
            report.gpus[0].observed.layout.as_ref().unwrap().vgpus.len(),
            2 + usize::from(is_claimed)
        );
        // A mistake in the config does not hide what is missing.
        assert_eq!(
            error_codes(&rig.plan(&gpu_config("equal_vgpus = 5"))).len(),
            1 + usize::from(is_claimed)
        );
    }
}

#[test]
fn a_busy_foreign_vgpu_brings_its_mig_instance_into_the_layout_in_place_of_those_under_it() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config(
        "virtual_functions = []\nmig_devices = { '4g.40gb' = 1, '3g.40gb' = 1 }",
    ));
    rig.edit_sim(|state| {
        state
            .gpus
            .get_mut(&first_gpu())
            .unwrap()
            .instances
            .retain(|instance| instance.start == 4)
    });
    rig.create_instance_by_hand(19, 1);
    rig.start_guest(
        "nova-1",
        rig.create_by_hand("0000:17:00.4", "nvidia-699", 1),
    );
    let before = (rig.vgpu_identities(), rig.mig_instances(first_gpu()));
    rig.assert_unchanged("");
    rig.reboot();
    rig.converge("");
    assert_eq!(
        (rig.vgpu_identities(), rig.mig_instances(first_gpu())),
        before
    );
}

#[test]
fn after_a_reboot_the_record_and_not_another_card_s_mdev_bus_tells_the_interface() {
    let rig = SimTestRig::new(&["a40", "t4"], SimDriverInterface::Vfio, DriverBranch::R580);
    rig.converge(&gpu_config("equal_vgpus = 2"));
    let devices = rig.devices(first_gpu());
    rig.reboot();
    let steps = rig
        .plan(&gpu_config("equal_vgpus = 2"))
        .gpus
        .remove(0)
        .steps;
    assert_eq!(
        steps
            .iter()
            .filter_map(|step| step.vgpu())
            .collect::<Vec<_>>(),
        devices
    );
}

#[test]
fn a_vgpu_keeps_its_uuid_and_its_vf_when_the_vfs_come_up_at_other_addresses() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    let devices = rig.devices(first_gpu());
    rig.reboot();
    rig.alter_card(|card| card.vf_offset = 8);
    rig.converge("");
    assert_eq!(rig.devices(first_gpu()), devices);
}

#[test]
fn vgpus_of_vfs_are_not_restored_on_a_gpu_that_no_longer_uses_its_vfs() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 1"));
    let before = rig.first_gpu_record().applied;
    rig.reboot();
    rig.alter_card(|card| card.sriov = false);
    rig.assert_refused("", &["not-restored"]);
    assert_eq!(rig.first_gpu_record().applied, before);
}
