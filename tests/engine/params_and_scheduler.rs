//! Tests of vGPU parameters and the vGPU scheduler through repairs, rollbacks and killed runs.

use vgpuctl_core::model::DeviceRef;
use vgpuctl_host::KernelAccess;
use vgpuctl_sim::{FaultEffect, SimDriverOperation};

use crate::{GpuState, SimTestRig, first_gpu, gpu_config, gpu_states};

fn live_params(rig: &SimTestRig) -> Vec<String> {
    let params_of = |device| {
        rig.sim
            .view(|state| state.find_vgpu(device).unwrap().1.params.clone())
    };
    rig.devices(first_gpu())
        .into_iter()
        .map(params_of)
        .collect()
}

fn set_params_by_hand(rig: &SimTestRig, device: DeviceRef, params: &str) {
    rig.sim
        .write(
            &format!("/sys/bus/mdev/devices/{device}/nvidia/vgpu_params"),
            &format!("{params}\n"),
        )
        .unwrap();
}

fn scheduler_policy(rig: &SimTestRig) -> u32 {
    rig.sim.view(|state| state.gpus[&first_gpu()].scheduler.0)
}

#[test]
fn recorded_parameters_are_put_back_but_not_under_a_running_guest() {
    let rig = SimTestRig::with_gpu("t4");
    rig.converge(&gpu_config("equal_vgpus = 1\nparams.a = 1"));
    let device = rig.devices(first_gpu())[0];
    set_params_by_hand(&rig, device, "b=2");
    rig.start_guest("desk-1", device);
    rig.assert_unchanged("");
    rig.stop_guest("desk-1");
    rig.converge("");
    assert_eq!(live_params(&rig), ["a=1"]);
}

#[test]
fn parameters_that_someone_else_set_return_after_a_reboot_each_to_its_own_vgpu() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    set_params_by_hand(&rig, rig.devices(first_gpu())[0], "b=2");
    rig.assert_unchanged("");
    rig.reboot();
    rig.converge("");
    assert_eq!(live_params(&rig), ["b=2", ""]);
}

#[test]
fn parameters_of_a_change_that_was_killed_are_taken_back() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    rig.apply_and_kill_after(&gpu_config("equal_vgpus = 2\nparams.a = 1"), 1, "");
    assert_eq!(live_params(&rig), ["a=1", ""]);
    rig.converge("");
    assert_eq!(
        (live_params(&rig), rig.first_gpu_record().pending),
        (vec![String::new(); 2], None)
    );
}

#[test]
fn a_vgpu_whose_run_died_before_its_parameters_gets_them_unless_a_guest_has_started() {
    for (has_guest, expected) in [(false, "a=1"), (true, "")] {
        let rig = SimTestRig::with_gpu("a40");
        rig.apply_and_kill_after(&gpu_config("equal_vgpus = 1\nparams.a = 1"), 1, ": create ");
        if has_guest {
            rig.start_guest("desk-1", rig.devices(first_gpu())[0]);
        }
        rig.converge(&gpu_config("equal_vgpus = 1"));
        assert_eq!(live_params(&rig), [expected]);
    }
}

#[test]
fn a_scheduler_that_a_guest_keeps_from_being_set_holds_up_no_vgpu_and_is_set_later() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config(
        "equal_vgpus = 2\nscheduler.policy = 'equal-share'",
    ));
    let devices = rig.devices(first_gpu());
    rig.edit_sim(|state| state.gpus.get_mut(&first_gpu()).unwrap().scheduler = (1, None));
    rig.start_guest("desk-1", devices[0]);
    rig.remove_by_hand(devices[1]);
    rig.converge("");
    assert_eq!(
        (rig.devices(first_gpu()), scheduler_policy(&rig)),
        (devices, 1)
    );
    rig.reboot();
    rig.converge("");
    assert_eq!(scheduler_policy(&rig), 2);
}

#[test]
fn a_rollback_restores_a_scheduler_that_no_config_had_set() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::CreateVgpu,
        first_gpu(),
        Some(1),
    );
    let report = rig.apply(&gpu_config(
        "equal_vgpus = 4\nscheduler.policy = 'equal-share'",
    ));
    assert_eq!(
        (gpu_states(&report), scheduler_policy(&rig)),
        (vec![GpuState::Failed], 1)
    );
}

#[test]
fn a_scheduler_can_be_asked_of_a_gpu_that_is_still_in_mig_mode() {
    let rig = SimTestRig::with_gpu("a30");
    rig.converge(&gpu_config("mig_devices = {}"));
    rig.converge(&gpu_config(
        "equal_vgpus = 2\nscheduler.policy = 'fixed-share'",
    ));
    assert_eq!(scheduler_policy(&rig), 3);
}
