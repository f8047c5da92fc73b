//! Tests of each form of definition on each model of card.

use vgpuctl_core::model::DeviceRef;
use vgpuctl_sim::{DriverBranch, FaultEffect, SimDriverInterface, SimDriverOperation, SimProcess};

use crate::{
    GpuState, REFERENCE, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config,
    gpu_config_for, gpu_states, second_gpu,
};

#[test]
fn the_short_form_and_the_ansible_role_s_form_are_one_layout() {
    let rig = SimTestRig::at_reference_layout();
    let by_model = "[[vgpu_definitions]]\nmatch = { model = '*a100*80gb*' }\nvgpus = { A100D-2-20C = 3, A100D-1-10C = 1 }\n";
    let (report, changes) = rig.changes_during(|| {
        rig.converge(&(by_model.to_owned() + &gpu_config_for(second_gpu(), "equal_vgpus = 2")))
    });
    assert_eq!(changes, [""; 0]);
    assert_eq!(report.gpus[1].definition.as_deref(), Some("config.toml:4"));
    assert_eq!(report.gpus[1].shadows, ["config.toml:1"]);
}

#[test]
fn the_most_specific_definition_wins_and_a_tie_shows_both_places() {
    let matching =
        |extra: &str| format!("[[vgpu_definitions]]\nmatch.device_id = '10de:1eb8'\n{extra}\n");
    let two = "equal_vgpus = 2";
    let four = "equal_vgpus = 4";
    for (config, expected) in [
        (
            matching(two) + &matching(&format!("hostname = 'GPU*'\n{four}")),
            4,
        ),
        (
            matching(two) + &matching(&format!("hostname = 'cpu*'\n{four}")),
            2,
        ),
        (
            gpu_config(two) + &matching(&format!("hostname = 'gpu01'\n{four}")),
            2,
        ),
        (matching(two) + &gpu_config("unmanaged = true"), 0),
    ] {
        let rig = SimTestRig::with_gpu("t4");
        rig.converge(&config);
        assert_eq!(rig.devices(first_gpu()).len(), expected, "{config}");
    }
    let pool = "[[pools]]\nname = 'lab'\ngpus = ['0000:17:00.0']\n";
    for (config, code) in [
        (matching(two) + &matching(four), "ambiguous-definition"),
        (gpu_config(two) + pool, "pool-conflict"),
    ] {
        let report = SimTestRig::with_gpu("t4").apply(&config);
        let lines: Vec<usize> = expect_problem(&report, code)
            .places
            .iter()
            .map(|place| place.line)
            .collect();
        assert_eq!((lines, report.changed), (vec![1, 4], false));
    }
}

#[test]
fn equal_vgpus_choose_the_series() {
    for (model, body, expected) in [
        ("t4", "equal_vgpus = 4", "nvidia-232"),
        ("t4", "equal_vgpus = 4\nseries = 'C'", "nvidia-319"),
        ("t4", "equal_vgpus = 8\nseries = 'B'", "nvidia-223"),
        ("a100-80gb", "equal_vgpus = 20", "nvidia-692"),
        ("l40s", "equal_vgpus = 32", "nvidia-1147"),
        ("gvt-g", "equal_vgpus = 4", "i915-GVTg_V5_4"),
    ] {
        let rig = SimTestRig::with_gpu(model);
        rig.converge(&gpu_config(body));
        assert!(
            rig.vgpu_types(first_gpu())
                .iter()
                .all(|vgpu_type| vgpu_type == expected),
            "{body}: {:?}",
            rig.vgpu_types(first_gpu())
        );
    }
}

#[test]
fn an_impossible_definition_is_refused_with_a_possible_one_as_remedy() {
    for (model, body, code, remedy) in [
        (
            "a100-80gb",
            "vgpus = { A100D-40C = 3 }",
            "does-not-fit",
            "at most 2 × A100D-40C would fit",
        ),
        (
            "a100-80gb",
            "equal_vgpus = 3",
            "does-not-fit",
            "use one of 1, 2, 4, 5, 8, 10, 20",
        ),
        (
            "a100-80gb",
            "mig_devices = { '3g.40gb' = 2, '1g.10gb' = 1 }",
            "does-not-fit",
            "1 × 3g.40gb",
        ),
        (
            "a100-80gb",
            "vgpus = { A100D-2-20 = 1 }",
            "unknown-type",
            "did you mean `A100D-2-20C`",
        ),
        (
            "a100-80gb",
            "mig_devices = { '2g.10gb' = 1 }",
            "unknown-profile",
            "did you mean",
        ),
        (
            "a100-80gb",
            "vgpus = { A100D-40C = 1, A100D-1-10C = 1 }",
            "mig-mismatch",
            "either MIG-backed",
        ),
        (
            "a100-80gb",
            "vgpus = { 700 = 2 }\nmig_devices = { '2g.20gb' = 1 }",
            "mig-mismatch",
            "\"2g.20gb\" = 2",
        ),
        (
            "a30",
            "virtual_functions = [{ mdev_type = 688, index = 8 }]",
            "no-such-vf",
            "from 0 to 7",
        ),
        ("t4", "virtual_functions = []", "no-sriov", "`vgpus`"),
        ("t4", "mig_devices = {}", "no-mig", "remove"),
        (
            "a40",
            "vgpus = { 565 = 1, 563 = 1 }\nscheduler.policy = 'fixed-share'",
            "conflict",
            "one size",
        ),
    ] {
        let rig = SimTestRig::with_gpu(model);
        let (report, changes) = rig.changes_during(|| rig.apply(&gpu_config(body)));
        let refusal = expect_problem(&report, code);
        assert!(
            refusal.remedy.contains(remedy) && refusal.places[0].line >= 3,
            "{body}: {refusal:?}"
        );
        assert_eq!(
            (gpu_states(&report), changes),
            (vec![GpuState::Invalid], Vec::new()),
            "{body}"
        );
    }
}

#[test]
fn an_older_driver_takes_one_size_at_a_time() {
    let report = SimTestRig::new(&["a40"], SimDriverInterface::Mdev, DriverBranch::R535)
        .plan(&gpu_config("vgpus = { 565 = 1, 563 = 1 }"));
    assert!(
        expect_problem(&report, "does-not-fit")
            .message
            .ends_with("its driver allows one size at a time")
    );
}

#[test]
fn modes_and_vfs_follow_the_form() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    for (body, mig_mode, vfs) in [
        ("virtual_functions = []", false, true),
        ("mig_devices = {}", true, false),
        ("virtual_functions = []", true, true),
        ("equal_vgpus = 1", false, true),
        ("mig_devices = { '1g.10gb+me' = 1 }", true, false),
        ("vgpus = {}", false, false),
    ] {
        rig.converge(&gpu_config(body));
        let modes = rig.sim.view(|state| {
            (
                state.gpus[&first_gpu()].mig_mode,
                state.gpus[&first_gpu()].vfs.is_some(),
            )
        });
        assert_eq!(modes, (mig_mode, vfs), "{body}");
    }
}

#[test]
fn compute_instances_are_recreated_without_their_gpu_instance() {
    let rig = SimTestRig::new(
        &["a100-80gb"],
        SimDriverInterface::Compute,
        DriverBranch::R580,
    );
    let slices = || -> Vec<u32> {
        rig.sim.view(|state| {
            state.gpus[&first_gpu()].instances[0]
                .compute
                .iter()
                .map(|compute| compute.slices)
                .collect()
        })
    };
    rig.converge(&gpu_config(
        "mig_devices = { '1c.3g.40gb' = 1, '2c.3g.40gb' = 1 }",
    ));
    assert_eq!(slices(), [2, 1]);
    let (_, changes) =
        rig.changes_during(|| rig.converge(&gpu_config("mig_devices = { '3g.40gb' = 1 }")));
    assert!(
        slices() == [3] && changes.iter().all(|line| line.contains("ComputeInstance")),
        "{changes:?}"
    );
}

#[test]
fn the_compute_profile_with_the_most_multiprocessors_is_chosen() {
    let rig = SimTestRig::with_gpu("h100-80gb");
    rig.converge(&gpu_config("mig_devices = { '1g.20gb' = 1 }"));
    assert_eq!(
        rig.sim
            .view(|state| state.gpus[&first_gpu()].instances[0].compute[0].profile),
        107
    );
}

#[test]
fn a_cuda_process_blocks_a_mode_change() {
    let rig = SimTestRig::new(&["a30"], SimDriverInterface::Compute, DriverBranch::R580);
    let process = SimProcess {
        name: "train".into(),
        client_of: Some(first_gpu()),
        cuda: true,
        ..SimProcess::default()
    };
    rig.edit_sim(|state| state.start_process(process)).unwrap();
    assert!(
        expect_problem(&rig.apply(&gpu_config("mig_devices = {}")), "device-held")
            .message
            .contains("train")
    );
}

#[test]
fn settings_that_are_left_out_are_left_alone() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config(
        "equal_vgpus = 2\nparams.a = 1\nscheduler = { policy = 'equal-share', time_slice_ms = 5 }",
    ));
    assert_eq!(
        rig.sim.view(|state| state.gpus[&first_gpu()].scheduler),
        (2, Some(5_000_000))
    );
    assert_eq!(
        rig.changes_during(|| rig.converge(&gpu_config("equal_vgpus = 2")))
            .1,
        [""; 0]
    );
}

#[test]
fn a_running_guest_blocks_new_parameters_and_a_new_scheduler() {
    for setting in ["params.a = 1", "scheduler.policy = 'fixed-share'"] {
        let rig = SimTestRig::with_gpu("a40");
        rig.converge(&gpu_config("equal_vgpus = 2"));
        rig.start_guest("desk-1", rig.devices(first_gpu())[1]);
        let (report, changes) =
            rig.changes_during(|| rig.apply(&gpu_config(&format!("equal_vgpus = 2\n{setting}"))));
        assert_eq!(
            (error_codes(&report), changes),
            (vec!["device-held"], Vec::new()),
            "{setting}"
        );
    }
}

#[test]
fn a_gpu_that_is_passed_through_stays_with_its_guest_across_a_reboot() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("passthrough = true"));
    rig.start_guest("whole", DeviceRef::Pci(first_gpu()));
    assert_eq!(
        error_codes(&rig.apply(&gpu_config("equal_vgpus = 2"))),
        ["device-held"]
    );
    rig.reboot();
    assert_eq!(
        error_codes(&rig.apply(&gpu_config("equal_vgpus = 2"))),
        ["device-claimed"]
    );
    assert!(
        rig.sim
            .view(|state| state.describe_device(DeviceRef::Pci(first_gpu())).is_some())
    );
    rig.delete_guest("whole");
    rig.converge(&gpu_config("equal_vgpus = 2"));
}

#[test]
fn a_vendor_vfio_type_is_cleared_once_the_driver_has_let_go_of_its_guest() {
    let rig = SimTestRig::new(&["l40s"], SimDriverInterface::Vfio, DriverBranch::R580);
    rig.converge(&gpu_config("equal_vgpus = 1"));
    rig.start_guest("desk-1", rig.devices(first_gpu())[0]);
    rig.delete_guest("desk-1");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    assert_eq!(
        (rig.vgpu_types(first_gpu()), rig.defined_mdevs().len()),
        (vec!["nvidia-1155".to_owned(); 2], 0)
    );
}

#[test]
fn without_nvml_a_removed_vgpu_is_still_put_back() {
    let rig = SimTestRig::at_reference_layout();
    let before = rig.vgpu_identities();
    rig.remove_by_hand(rig.devices(first_gpu())[0]);
    rig.remove_by_hand(rig.devices(second_gpu())[0]);
    rig.edit_sim(|state| state.nvml_broken = true);
    assert_eq!(
        gpu_states(&rig.apply(REFERENCE)),
        [GpuState::Failed, GpuState::Converged]
    );
    assert_eq!(rig.vgpu_identities(), before);
}

#[test]
fn at_boot_one_vgpu_that_cannot_be_made_costs_the_others_nothing() {
    let rig = SimTestRig::at_reference_layout();
    rig.reboot();
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::CreateVgpu,
        first_gpu(),
        Some(2),
    );
    assert_eq!(
        gpu_states(&rig.apply(REFERENCE)),
        [GpuState::Failed, GpuState::Converged]
    );
    assert_eq!(rig.vgpu_identities().len(), 5);
}

#[test]
fn reset_rebuilds_the_same_layout_from_the_vfs_up() {
    let rig = SimTestRig::at_reference_layout();
    let before = (rig.vgpu_identities(), rig.mig_instances(first_gpu()));
    let (report, changes) = rig.changes_during(|| rig.reset(""));
    assert_eq!(error_codes(&report), [""; 0]);
    assert_eq!(
        changes
            .iter()
            .filter(|line| line.contains("sriov-manage"))
            .count(),
        2
    );
    assert_eq!(
        (rig.vgpu_identities(), rig.mig_instances(first_gpu())),
        before
    );
}

#[test]
fn unmanage_forgets_and_removes_devices_only_if_asked_and_idle() {
    let rig = SimTestRig::at_reference_layout();
    assert_eq!(rig.changes_during(|| rig.unmanage("", false)).1, [""; 0]);
    assert_eq!(
        gpu_states(&rig.plan("")),
        [GpuState::Unmanaged, GpuState::Orphaned]
    );

    rig.converge(REFERENCE);
    rig.start_guest("render-1", rig.devices(first_gpu())[0]);
    assert_eq!(error_codes(&rig.unmanage("", true)), ["device-held"]);
    assert_eq!(gpu_states(&rig.plan("")), [GpuState::Orphaned; 2]);
    rig.delete_guest("render-1");
    assert_eq!(error_codes(&rig.unmanage("", true)), [""; 0]);
    assert!(
        rig.defined_mdevs()
            .into_iter()
            .all(|device| rig.devices(second_gpu()).contains(&device))
    );
    assert!(
        rig.sim
            .view(|state| state.gpus[&first_gpu()].vfs.is_none()
                && !state.gpus[&first_gpu()].mig_mode)
    );
}

#[test]
fn a_gpu_that_is_passed_through_after_a_reboot_loses_its_mdevctl_definitions() {
    let rig = SimTestRig::new(&["t4"], SimDriverInterface::Vfio, DriverBranch::R580);
    rig.converge(&gpu_config("equal_vgpus = 2"));
    rig.reboot();
    rig.converge(&gpu_config("passthrough = true"));
    assert!(rig.defined_mdevs().is_empty());
}

#[test]
fn no_vgpu_is_restored_in_the_wrong_size_mode() {
    let rig = SimTestRig::with_gpu("l40s");
    rig.converge(&gpu_config("vgpus = { L40S-24Q = 1, L40S-12Q = 2 }"));
    rig.reboot();
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::SetMixedSize,
        first_gpu(),
        None,
    );
    assert_eq!(
        (gpu_states(&rig.apply("")), rig.devices(first_gpu())),
        (vec![GpuState::Failed], Vec::new())
    );
}

#[test]
fn a_gpu_that_leaves_passthrough_for_nothing_returns_to_its_driver() {
    let rig = SimTestRig::with_gpu("a40");
    for body in ["vgpus = {}", "passthrough = true", "vgpus = {}"] {
        rig.converge(&gpu_config(body));
    }
    assert_eq!(
        rig.sim
            .view(|state| state.gpus[&first_gpu()].driver.clone())
            .as_deref(),
        Some("nvidia")
    );
}
