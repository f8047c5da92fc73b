//! Tests of failures that operators have reported for the tools that vgpuctl replaces.

use std::time::Duration;

use vgpuctl_core::model::Step;
use vgpuctl_host::{KernelAccess, Nvml};
use vgpuctl_sim::{DriverBranch, FaultEffect, SimDriverInterface, SimDriverOperation, SimProcess};

use crate::{
    GpuState, REFERENCE, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config,
    gpu_states, second_gpu,
};

const EVERY_CARD_IN_HALVES: &str =
    "[[vgpu_definitions]]\nmatch = { model = '*' }\nequal_vgpus = 2\n";

#[test]
fn sriov_manage_that_dies_at_any_stage_is_recovered_from_without_a_reboot() {
    for runs in 1..=4 {
        let rig = SimTestRig::reference_host();
        rig.edit_sim(|state| state.stranding_runs = runs);
        rig.converge(REFERENCE);
        assert_eq!(rig.vgpu_identities().len(), 6);
    }
}

#[test]
fn a_card_that_an_earlier_run_left_half_unbound_is_taken_back() {
    for stage in 1..=4 {
        let rig = SimTestRig::with_gpu("a40");
        rig.edit_sim(|state| state.stranding_runs = stage);
        let script = vgpuctl_host::ProgramRunner::run(
            &rig.sim,
            "/usr/lib/nvidia/sriov-manage",
            &["-e", "0000:17:00.0"],
            std::time::Duration::MAX,
        );
        assert!(!script.unwrap().success);
        rig.edit_sim(|state| state.stranding_runs = 0);
        rig.converge(&gpu_config("equal_vgpus = 2"));
        assert_eq!(rig.devices(first_gpu()).len(), 2);
    }
}

#[test]
fn a_card_whose_vfs_never_come_holds_up_no_other_and_keeps_its_driver() {
    let rig = SimTestRig::reference_host();
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::EnableVfs,
        first_gpu(),
        None,
    );
    let report = rig.apply(REFERENCE);
    assert_eq!(
        (gpu_states(&report), error_codes(&report)),
        (
            vec![GpuState::Failed, GpuState::Converged],
            vec!["sriov-failed"]
        )
    );
    assert_eq!(
        rig.sim
            .view(|state| state.gpus[&first_gpu()].driver.clone())
            .as_deref(),
        Some("nvidia")
    );
}

#[test]
fn vfs_wait_for_a_late_driver_and_its_types() {
    let rig = SimTestRig::reference_host();
    rig.edit_sim(|state| {
        state.delay_driver(Duration::from_secs(20));
        state.types_in = Duration::from_secs(50);
    });
    rig.converge(REFERENCE);
    assert_eq!(
        rig.driver_log()
            .iter()
            .filter(|line| line.contains("sriov-manage"))
            .count(),
        2
    );
}

#[test]
fn ready_cards_cost_no_sleep() {
    let rig = SimTestRig::new(&["a40"; 8], SimDriverInterface::Mdev, DriverBranch::R580);
    // The simulated clock moves only while vgpuctl waits, and these VFs bind at once.
    rig.sim.set_call_hook(Some(Box::new(|state| {
        state.pass_time(Duration::MAX);
        false
    })));
    rig.converge(EVERY_CARD_IN_HALVES);
    assert_eq!(
        (rig.vgpu_identities().len(), rig.sim.now()),
        (16, Duration::ZERO)
    );
}

#[test]
fn adopted_random_uuids_return_after_a_reboot_and_absent_ones_are_listed_by_guest() {
    let rig = SimTestRig::with_gpu("t4");
    let adopted = rig.create_by_hand("0000:17:00.0", "nvidia-233", 7);
    rig.start_guest("desk-1", adopted);
    rig.converge(&gpu_config("vgpus = { T4-8Q = 2 }"));
    let before = rig.vgpu_identities();
    rig.reboot();
    let report = rig.plan(&gpu_config("vgpus = { T4-8Q = 2 }"));
    assert!(
        expect_problem(&report, "guest-device-missing")
            .message
            .contains(&format!("desk-1 names the mdev {adopted}"))
    );
    rig.converge(&gpu_config("vgpus = { T4-8Q = 2 }"));
    assert_eq!(rig.vgpu_identities(), before);
}

#[test]
fn an_absent_device_is_a_difference_and_needs_no_udev_rule() {
    let rig = SimTestRig::at_reference_layout();
    let before = rig.vgpu_identities();
    rig.remove_by_hand(rig.devices(first_gpu())[1]);
    assert_eq!(
        gpu_states(&rig.plan(REFERENCE)),
        [GpuState::Pending, GpuState::Converged]
    );
    assert_eq!(rig.changes_during(|| rig.converge(REFERENCE)).1.len(), 1);
    assert_eq!(rig.vgpu_identities(), before);
}

#[test]
fn a_corrupt_mdevctl_definition_is_named_and_hides_no_other() {
    let rig = SimTestRig::at_reference_layout();
    let path = rig.write_file(
        "/etc/mdevctl.d/0000:99:00.0/11111111-1111-1111-1111-111111111111",
        "mdev_type=nvidia-1",
    );
    let report = rig.converge(REFERENCE);
    assert!(
        expect_problem(&report, "mdevctl-unreadable")
            .message
            .contains(path.to_str().unwrap())
    );
    assert_eq!((rig.defined_mdevs().len(), report.changed), (6, false));
}

#[test]
fn an_instance_is_added_beside_a_busy_one() {
    let rig = SimTestRig::with_gpu("a100-40gb");
    rig.converge(&gpu_config("vgpus = { A100-3-20C = 1 }"));
    rig.start_guest("train", rig.devices(first_gpu())[0]);
    let (_, changes) = rig
        .changes_during(|| rig.converge(&gpu_config("vgpus = { A100-3-20C = 1, A100-2-10C = 1 }")));
    assert_eq!(changes.len(), 3, "{changes:?}");
}

#[test]
fn a_call_that_never_returns_fails_its_own_card_and_status_still_answers() {
    for operation in [
        SimDriverOperation::Query,
        SimDriverOperation::SetMigMode,
        SimDriverOperation::CreateMigInstance,
        SimDriverOperation::CreateVgpu,
    ] {
        let rig = SimTestRig::reference_host();
        rig.inject_fault(FaultEffect::Hang, operation, first_gpu(), Some(1));
        let report = rig.apply(REFERENCE);
        // A mode change counts as a rebind, and so may hold the lock that VFs need.
        let other = if operation == SimDriverOperation::SetMigMode {
            GpuState::Failed
        } else {
            GpuState::Converged
        };
        assert_eq!(
            (gpu_states(&report), error_codes(&report)[0]),
            (vec![GpuState::Failed, other], "gpu-hung"),
            "{operation:?}"
        );
        assert_eq!(rig.plan(REFERENCE).gpus[0].state, GpuState::Failed);
        rig.reboot();
        rig.converge(REFERENCE);
    }
}

#[test]
fn a_write_that_is_accepted_and_does_nothing_is_a_failure() {
    use SimDriverOperation::*;
    let time_sliced = gpu_config(
        "vgpus = { A100D-40C = 1, A100D-20C = 1 }\nparams.a = 1\nscheduler.policy = 'equal-share'",
    );
    let mig = gpu_config("vgpus = { A100D-2-20C = 1 }");
    let cases = [
        (
            &time_sliced,
            &[EnableVfs, SetMixedSize, SetScheduler, CreateVgpu, SetParams][..],
        ),
        (
            &mig,
            &[SetMigMode, CreateMigInstance, CreateComputeInstance][..],
        ),
    ];
    for (config, operations) in cases {
        for operation in operations {
            let rig = SimTestRig::with_gpu("a100-80gb");
            rig.inject_fault(FaultEffect::Ignore, *operation, first_gpu(), None);
            assert_eq!(
                gpu_states(&rig.apply(config)),
                [GpuState::Failed],
                "{operation:?}"
            );
            assert_eq!(
                (
                    rig.vgpu_identities().len(),
                    rig.mig_instances(first_gpu()).len()
                ),
                (0, 0),
                "{operation:?}"
            );
        }
    }
}

#[test]
fn a_gpu_instance_with_no_compute_instance_is_completed_or_removed() {
    for (body, expected) in [
        ("mig_devices = { '2g.12gb' = 1 }", vec![1]),
        ("mig_devices = {}", vec![]),
    ] {
        let rig = SimTestRig::with_gpu("a30");
        let nvml = rig.sim.open(first_gpu()).unwrap();
        nvml.set_mig_mode(true).unwrap().unwrap();
        nvml.create_gpu_instance(5, vgpuctl_core::model::SliceRange { start: 2, size: 2 })
            .unwrap();
        drop(nvml);
        rig.converge(&gpu_config(body));
        let compute: Vec<usize> = rig.sim.view(|state| {
            state.gpus[&first_gpu()]
                .instances
                .iter()
                .map(|instance| instance.compute.len())
                .collect()
        });
        assert_eq!(compute, expected);
    }
}

#[test]
fn one_config_survives_a_kernel_update_to_vendor_vfio_and_back() {
    let rig = SimTestRig::at_reference_layout();
    let mdevs = rig.vgpu_identities();
    let types = rig.vgpu_types(first_gpu());
    for interface in [SimDriverInterface::Vfio, SimDriverInterface::Mdev] {
        rig.reboot();
        rig.edit_sim(|state| state.flavour = interface);
        rig.converge(REFERENCE);
        assert_eq!(rig.vgpu_types(first_gpu()), types);
        assert_eq!(
            rig.vgpu_identities() == mdevs,
            interface == SimDriverInterface::Mdev
        );
    }
}

#[test]
fn hopper_is_rebuilt_in_order_when_the_driver_returns() {
    let rig = SimTestRig::with_gpu("h100-80gb");
    let config = gpu_config("vgpus = { H100-7-80C = 1 }");
    rig.converge(&config);
    rig.edit_sim(|state| state.reload_driver()).unwrap();
    let steps = rig.converge(&config).gpus.remove(0).steps;
    use Step::*;
    assert!(
        matches!(
            steps[..],
            [
                SetMigMode { enabled: true },
                EnableVfs { .. },
                CreateMigInstance(_),
                CreateVgpu(_)
            ]
        ),
        "{steps:?}"
    );
}

#[test]
fn each_cause_of_missing_types_has_its_own_remedy() {
    let code_and_remedy = |interface, break_host: fn(&mut vgpuctl_sim::SimState)| {
        let rig = SimTestRig::new(&["a40"], interface, DriverBranch::R580);
        rig.edit_sim(break_host);
        let problem = rig
            .apply(&gpu_config("equal_vgpus = 2"))
            .gpus
            .remove(0)
            .problems
            .remove(0);
        format!("{}: {}", problem.code.name(), problem.remedy)
    };
    assert!(
        code_and_remedy(SimDriverInterface::Mdev, |state| state.iommu = false)
            .starts_with("vfs-not-ready: turn the IOMMU on")
    );
    assert!(
        code_and_remedy(SimDriverInterface::Compute, |_| {})
            .starts_with("no-vgpu-support: install the vGPU host driver")
    );
    assert!(
        code_and_remedy(SimDriverInterface::Mdev, |state| state.types_in =
            Duration::MAX)
        .contains("nvidia-vgpud")
    );
    assert!(
        code_and_remedy(SimDriverInterface::Mdev, |state| state
            .delay_driver(Duration::MAX))
        .starts_with("driver-not-loaded")
    );
    assert!(
        code_and_remedy(SimDriverInterface::Mdev, |state| state.nvml_broken = true)
            .starts_with("nvml-unavailable")
    );
    let nouveau = |state: &mut vgpuctl_sim::SimState| {
        state.gpus.get_mut(&first_gpu()).unwrap().driver = Some("nouveau".into())
    };
    assert!(code_and_remedy(SimDriverInterface::Mdev, nouveau).starts_with("wrong-driver"));
}

#[test]
fn a_card_that_was_renumbered_is_traced() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    rig.sim
        .replace_card(first_gpu(), None, Some(second_gpu()))
        .unwrap();
    rig.sim.replace_card(first_gpu(), Some("t4"), None).unwrap();
    let (report, changes) = rig.changes_during(|| rig.apply(&gpu_config("equal_vgpus = 2")));
    assert!(
        expect_problem(&report, "card-changed")
            .message
            .ends_with("is now at 0000:65:00.0")
    );
    assert_eq!(changes, [""; 0]);
}

#[test]
fn a_monitor_that_keeps_the_gpu_open_is_named_and_stopped_only_if_listed() {
    for body in ["equal_vgpus = 2", "mig_devices = {}", "passthrough = true"] {
        let rig = SimTestRig::with_gpu("a100-80gb");

        let monitor = SimProcess {
            name: "nv-hostengine".into(),
            client_of: Some(first_gpu()),
            unit: Some("nvidia-dcgm.service".into()),
            ..SimProcess::default()
        };
        rig.edit_sim(|state| state.start_process(monitor)).unwrap();
        assert!(
            expect_problem(&rig.apply(&gpu_config(body)), "gpu-in-use")
                .message
                .contains("nv-hostengine"),
            "{body}"
        );
        assert!(rig.sim.view(|state| !state.gpus[&first_gpu()].mig_pending));

        let listed =
            gpu_config(body) + "[host]\nstop_units = ['nvidia-dcgm.service', 'idle.service']";
        let (_, mut changes) = rig.changes_during(|| rig.converge(&listed));
        changes.retain(|line| line.starts_with("systemctl"));
        assert_eq!(
            changes,
            [
                "systemctl stop nvidia-dcgm.service",
                "systemctl start nvidia-dcgm.service"
            ]
        );
    }
}

#[test]
fn mixed_size_mode_is_set_after_the_vfs_and_a_failed_change_restores_the_old_layout() {
    let rig = SimTestRig::new(&["l40s"], SimDriverInterface::Vfio, DriverBranch::R580);
    let steps = rig
        .converge(&gpu_config("vgpus = { L40S-24Q = 1, L40S-2Q = 8 }"))
        .gpus
        .remove(0)
        .steps;
    assert!(matches!(
        steps[..2],
        [Step::EnableVfs { .. }, Step::SetMixedSize { enabled: true }]
    ));
    let before = rig.vgpu_identities();
    let (report, changes) =
        rig.changes_during(|| rig.apply(&gpu_config("vgpus = { L40S-24Q = 1, L40S-2Q = 9 }")));
    assert_eq!(
        (error_codes(&report), changes),
        (vec!["does-not-fit"], Vec::new())
    );
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::CreateVgpu,
        first_gpu(),
        Some(1),
    );
    assert_eq!(
        error_codes(&rig.apply(&gpu_config("equal_vgpus = 24"))),
        ["driver-refused"]
    );
    assert_eq!(rig.vgpu_identities(), before);
}

#[test]
fn an_unbound_vf_is_cycled_only_once_no_guest_uses_the_card() {
    let rig = SimTestRig::with_gpu("l40s");
    let config = gpu_config(
        "virtual_functions = [{ mdev_type = 1155, index = 0 }, { mdev_type = 1155, index = 1 }]",
    );
    rig.converge(&config);
    let before = rig.vgpu_identities();
    rig.start_guest("desk-1", rig.devices(first_gpu())[0]);
    rig.sim
        .write("/sys/bus/pci/drivers/nvidia/unbind", "0000:17:00.5")
        .unwrap();
    for (report, changes) in [
        rig.changes_during(|| rig.apply(&config)),
        rig.changes_during(|| rig.reset(&config)),
    ] {
        assert_eq!(
            (gpu_states(&report), changes),
            (vec![GpuState::Blocked], Vec::new())
        );
    }
    rig.delete_guest("desk-1");
    assert_eq!(gpu_states(&rig.reset(&config)), [GpuState::Converged]);
    assert_eq!(rig.vgpu_identities(), before);
}

#[test]
fn parameters_arrive_whole_and_return_with_each_recreation() {
    for interface in [SimDriverInterface::Mdev, SimDriverInterface::Vfio] {
        let rig = SimTestRig::new(&["a40"], interface, DriverBranch::R580);
        let config =
            gpu_config("equal_vgpus = 1\nparams = { frame_rate_limiter = 0, enable_uvm = 1 }");
        for _boot in 0..2 {
            rig.converge(&config);
            let params = rig
                .sim
                .view(|state| state.gpus[&first_gpu()].vgpus[0].params.clone());
            assert_eq!(params, "enable_uvm=1,frame_rate_limiter=0");
            rig.reboot();
        }
    }
}
