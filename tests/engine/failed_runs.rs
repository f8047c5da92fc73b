//! Tests of what a run that fails or is killed leaves behind, and of what it reports.

use vgpuctl_core::model::{ProblemCode, ProblemKind};
use vgpuctl_sim::{FaultEffect, InjectedFault, SimDriverOperation};

use crate::{GpuState, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config, gpu_states};

fn fail_creation_after(rig: &SimTestRig, after: u32, times: Option<u32>) {
    let fault = InjectedFault {
        effect: FaultEffect::Fail,
        operation: Some(SimDriverOperation::CreateVgpu),
        gpu: None,
        after,
        times,
    };
    rig.edit_sim(|state| state.faults = vec![fault]);
}

#[test]
fn a_failure_that_the_second_try_repairs_is_only_a_warning() {
    let rig = SimTestRig::with_gpu("a40");
    let config = gpu_config("equal_vgpus = 2");
    rig.converge(&config);
    rig.reboot();
    fail_creation_after(&rig, 0, Some(1));
    let report = rig.converge(&config);
    assert_eq!(
        (
            gpu_states(&report),
            expect_problem(&report, "driver-refused").kind
        ),
        (vec![GpuState::Converged], ProblemKind::Warning)
    );
}

#[test]
fn a_rollback_that_a_new_guest_is_in_the_way_of_says_what_it_could_not_restore() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 1"));
    fail_creation_after(&rig, 2, Some(1));
    let root = rig.host.root.clone();
    rig.sim.set_call_hook(Some(Box::new(move |state| {
        if let Some(second_vgpu) = state.gpus[&first_gpu()].vgpus.get(1)
            && state.guests.is_empty()
        {
            let device = state.device_ref(first_gpu(), second_vgpu);
            state.start_guest(&root, "early", &[device]).unwrap();
        }
        false
    })));
    assert_eq!(
        error_codes(&rig.apply(&gpu_config("equal_vgpus = 4"))),
        ["driver-refused", "not-restored"]
    );
}

#[test]
fn a_restore_stops_at_a_mode_change_that_fails() {
    let rig = SimTestRig::with_gpu("h100-80gb");
    rig.converge(&gpu_config("vgpus = { H100-7-80C = 1 }"));
    rig.reboot();
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::SetMigMode,
        first_gpu(),
        None,
    );
    let report = rig.apply("");
    assert_eq!(
        (error_codes(&report).len(), &report.gpus[0].steps),
        (1, &Vec::new())
    );
}

#[test]
fn a_restore_stops_at_a_removal_that_fails() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    rig.remove_by_hand(rig.devices(first_gpu())[0]);
    rig.create_by_hand("0000:17:00.4", "nvidia-565", 1);
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::RemoveVgpu,
        first_gpu(),
        None,
    );
    rig.assert_refused("", &["driver-refused"]);
}

#[test]
fn an_mdev_s_definition_goes_with_it_at_once_unless_it_is_to_come_back() {
    let uuid = "44444444-4444-4444-4444-444444444444";
    let renamed =
        format!("virtual_functions = [{{ mdev_type = 566, index = 0, uuid = {uuid:?} }}]");
    let moved =
        |old| format!("virtual_functions = [{{ mdev_type = 566, index = 1, uuid = '{old}' }}]");
    let old = vgpuctl_core::model::derived_uuid("0000:17:00.4");
    for (body, definitions) in [("equal_vgpus = 2", 1), (&renamed, 0), (&moved(old), 0)] {
        let rig = SimTestRig::with_gpu("a40");
        rig.converge(&gpu_config("equal_vgpus = 1"));
        rig.apply_and_kill_after(&gpu_config(body), 1, ": create ");
        assert_eq!(rig.defined_mdevs().len(), definitions, "{body}");
    }
}

#[test]
fn a_definition_that_was_set_aside_returns_with_its_mdev_though_the_run_fails() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    rig.reboot();
    for made in [0, 1] {
        fail_creation_after(&rig, made, None);
        assert_eq!(gpu_states(&rig.apply("")), [GpuState::Failed]);
        assert_eq!(rig.devices(first_gpu()).len(), made as usize);
        assert_eq!(
            rig.defined_mdevs(),
            rig.devices(first_gpu()).into_iter().collect()
        );
    }
    // The mdev that is still absent was not defined again, only to be set aside again.
    assert!(
        rig.apply("")
            .all_problems()
            .all(|problem| problem.code != ProblemCode::DefinitionSetAside)
    );
}

#[test]
fn an_mdev_is_not_defined_until_it_is_on_record() {
    let rig = SimTestRig::with_gpu("t4");
    rig.create_by_hand("0000:17:00.0", "nvidia-233", 1);
    rig.write_file(
        "/var/lib/vgpuctl/gpus/.0000:17:00.0.json.new/in-the-way",
        "",
    );
    assert_eq!(
        error_codes(&rig.apply(&gpu_config("vgpus = { nvidia-233 = 1 }"))),
        ["write-failed"]
    );
    assert_eq!(rig.defined_mdevs(), [].into());
}

#[test]
fn a_foreign_vgpu_that_is_only_tolerated_is_not_defined() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("vgpus = { A40-12Q = 2 }"));
    let defined = rig.defined_mdevs();
    rig.create_by_hand("0000:17:00.6", &rig.vgpu_types(first_gpu())[0], 1);
    assert_eq!(gpu_states(&rig.apply("")), [GpuState::Orphaned]);
    assert_eq!(
        (rig.devices(first_gpu()).len(), rig.defined_mdevs()),
        (3, defined)
    );
}

#[test]
fn a_vgpu_whose_vf_the_card_no_longer_has_costs_no_other_its_return() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config(
        "virtual_functions = [{ mdev_type = 565, index = 0 }, { mdev_type = 565, index = 3 }]",
    ));
    rig.reboot();
    rig.alter_card(|card| card.total_vfs = 3);
    assert_eq!(error_codes(&rig.apply("")), ["not-restored"]);
    assert_eq!(rig.devices(first_gpu()).len(), 1);
}
