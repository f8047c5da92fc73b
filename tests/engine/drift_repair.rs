//! Tests of the repairs and changes that the daemon makes by itself, on the simulator's clock.
//!
//! A foreign vGPU is one that something other than vgpuctl has made.

use std::time::Duration;

use vgpuctl_agent::reconcile::{
    DriftController, ReconcileMode, ReconcileReport, ReconcileRequest, set_paused,
};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{PciAddress, ProblemCode};
use vgpuctl_host::KernelAccess;
use vgpuctl_sim::{
    DriverBranch, FaultEffect, InjectedFault, SimDriverInterface, SimDriverOperation, SimProcess,
};

use crate::{
    GpuState, REFERENCE, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config,
    gpu_config_for, gpu_states, second_gpu,
};

const HALVES: &str = "vgpus = { A100D-40C = 2 }\n";
const QUARTERS: &str = "vgpus = { A100D-20C = 4 }\n";

/// A drift controller that a test drives as the daemon would.
struct TestDriftDaemon<'a> {
    rig: &'a SimTestRig,
    drift: DriftController,
}

impl<'a> TestDriftDaemon<'a> {
    fn start(rig: &'a SimTestRig, config: &str) -> Self {
        let mut drift = DriftController::new(rig.host.clone(), Config::from_text(config));
        drift.repair(true, &|_| {});
        Self { rig, drift }
    }

    fn apply(&mut self, config: &str, gpus: &[PciAddress]) -> ReconcileReport {
        let request = ReconcileRequest {
            mode: ReconcileMode::Apply,
            gpus: gpus.to_vec(),
            ..ReconcileRequest::default()
        };
        self.drift
            .apply(Config::from_text(config), &request, &|_| {})
    }

    fn repair_after(&mut self, seconds: u64) -> ReconcileReport {
        self.rig.sim.pause(Duration::from_secs(seconds));
        self.drift.repair(false, &|_| {})
    }

    /// Lets `seconds` pass, and asserts that the next repair run changes nothing.
    #[track_caller]
    fn assert_no_change_after(&mut self, seconds: u64) -> ReconcileReport {
        let rig = self.rig;
        let (report, changes) = rig.changes_during(|| self.repair_after(seconds));
        assert_eq!(changes, [""; 0]);
        report
    }

    fn seconds_to_next_run(&self) -> Option<u64> {
        let now = self.rig.sim.now();
        self.drift.next_due(now).map(|due| (due - now).as_secs())
    }
}

/// Returns a daemon that has been asked for quarters while a guest runs on one of the halves.
fn daemon_with_blocked_change<'a>(rig: &'a SimTestRig, settings: &str) -> TestDriftDaemon<'a> {
    let mut daemon = TestDriftDaemon::start(rig, &(gpu_config(HALVES) + settings));
    rig.start_guest("render-1", rig.devices(first_gpu())[0]);
    assert_eq!(
        gpu_states(&daemon.apply(&(gpu_config(QUARTERS) + settings), &[])),
        [GpuState::Blocked]
    );
    daemon.assert_no_change_after(3600);
    daemon
}

#[test]
fn what_is_lost_is_restored_at_once() {
    let rig = SimTestRig::reference_host();
    let mut daemon = TestDriftDaemon::start(&rig, REFERENCE);
    let before = rig.vgpu_identities();
    rig.remove_by_hand(rig.devices(first_gpu())[2]);
    assert_eq!(
        (gpu_states(&daemon.repair_after(0)), rig.vgpu_identities()),
        (vec![GpuState::Converged; 2], before.clone())
    );
    rig.edit_sim(|state| state.reload_driver()).unwrap();
    assert_eq!(
        (gpu_states(&daemon.repair_after(0)), rig.vgpu_identities()),
        (vec![GpuState::Converged; 2], before)
    );
    assert_eq!(daemon.seconds_to_next_run(), None);
}

#[test]
fn a_foreign_vgpu_is_removed_only_once_it_has_been_idle_for_settle_and_never_joins_the_layout() {
    for settings in ["", "[nova]"] {
        let rig = SimTestRig::with_gpu("a100-80gb");
        let mut daemon = TestDriftDaemon::start(
            &rig,
            &(gpu_config("vgpus = { A100D-20C = 2 }\n") + settings),
        );
        let managed = rig.devices(first_gpu());
        let foreign_vgpu = rig.create_by_hand("0000:17:01.0", "nvidia-696", 1);
        let report = daemon.assert_no_change_after(3600);
        assert_eq!(error_codes(&report), ["device-settling"]);
        assert_eq!(
            report.gpus[0].observed.layout.as_ref().unwrap().vgpus.len(),
            2
        );
        assert_eq!(daemon.seconds_to_next_run(), Some(600));

        rig.remove_by_hand(managed[0]);
        daemon.repair_after(599);
        assert_eq!(
            rig.devices(first_gpu()),
            [managed[0], managed[1], foreign_vgpu]
        );
        daemon.repair_after(1);
        assert_eq!(rig.devices(first_gpu()), managed);
    }
}

#[test]
fn a_foreign_vgpu_in_the_way_holds_up_only_the_vgpu_that_it_displaced() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    let mut daemon = TestDriftDaemon::start(&rig, &gpu_config(HALVES));
    let managed = rig.devices(first_gpu());
    for device in &managed {
        rig.remove_by_hand(*device);
    }
    let foreign_vgpu = rig.create_by_hand("0000:17:00.4", "nvidia-697", 1);
    daemon.repair_after(0);
    assert_eq!(rig.devices(first_gpu()), [foreign_vgpu, managed[1]]);
    // The foreign vGPU is what the definition asks for, and a live UUID goes before a recorded one.
    assert_eq!(
        (
            gpu_states(&daemon.repair_after(600)),
            rig.devices(first_gpu())
        ),
        (vec![GpuState::Converged], vec![foreign_vgpu, managed[1]])
    );
}

#[test]
fn a_blocked_change_is_finished_a_whole_settle_after_the_guest_has_left() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    let mut daemon = daemon_with_blocked_change(&rig, "");
    let device = rig.devices(first_gpu())[0];
    // In a hard reboot the domain is undefined, the driver drops the mdev, and the guest comes
    // back.
    rig.delete_guest("render-1");
    rig.remove_by_hand(device);
    daemon.repair_after(3600);
    daemon.assert_no_change_after(599);
    rig.start_guest("render-1", device);
    daemon.assert_no_change_after(1);
    rig.delete_guest("render-1");
    daemon.assert_no_change_after(3600);
    daemon.assert_no_change_after(599);
    assert_eq!(
        (
            gpu_states(&daemon.repair_after(1)),
            rig.devices(first_gpu()).len()
        ),
        (vec![GpuState::Converged], 4)
    );
}

#[test]
fn without_finish_blocked_the_change_waits_for_an_apply_across_restarts() {
    for settings in [
        "[nova]\n[daemon]\nsettle = 0",
        "[daemon]\nfinish_blocked = false",
    ] {
        let rig = SimTestRig::with_gpu("a100-80gb");
        let mut daemon = daemon_with_blocked_change(&rig, settings);
        rig.delete_guest("render-1");
        for _start in 0..2 {
            daemon.assert_no_change_after(3600);
            let report = daemon.assert_no_change_after(3600);
            assert_eq!(
                (
                    gpu_states(&report),
                    &*expect_problem(&report, "awaits-apply").remedy
                ),
                (vec![GpuState::Pending], "run `vgpuctl apply`")
            );
            daemon = TestDriftDaemon::start(&rig, &(gpu_config(QUARTERS) + settings));
        }
        rig.remove_by_hand(rig.devices(first_gpu())[0]);
        daemon.repair_after(0);
        assert_eq!(rig.vgpu_types(first_gpu()), ["nvidia-697"; 2]);
        daemon.apply(&(gpu_config(QUARTERS) + settings), &[]);
        assert_eq!(rig.vgpu_types(first_gpu()), ["nvidia-696"; 4]);
    }
}

#[test]
fn a_mig_instance_settles_after_its_cuda_process() {
    let rig = SimTestRig::new(&["a30"], SimDriverInterface::Compute, DriverBranch::R580);
    let mut daemon = TestDriftDaemon::start(&rig, &gpu_config("mig_devices = { '4g.24gb' = 1 }"));
    let process = SimProcess {
        name: "job".into(),
        client_of: Some(first_gpu()),
        cuda: true,
        instance: Some(0),
        ..SimProcess::default()
    };
    rig.edit_sim(|state| state.start_process(process)).unwrap();
    daemon.apply(&gpu_config("mig_devices = { '2g.12gb' = 2 }"), &[]);
    rig.edit_sim(|state| state.stop_processes(|_| true));
    assert_eq!(
        error_codes(&daemon.assert_no_change_after(3600)),
        ["device-settling"]
    );
    daemon.repair_after(600);
    assert_eq!(rig.mig_instances(first_gpu()).len(), 2);
}

#[test]
fn what_an_automatic_change_made_need_not_settle_before_its_rollback() {
    for (from, to, operation) in [
        (HALVES, QUARTERS, SimDriverOperation::CreateVgpu),
        (
            "vgpus = { A100D-7-80C = 1 }",
            "vgpus = { A100D-1-10C = 4 }",
            SimDriverOperation::CreateMigInstance,
        ),
    ] {
        let rig = SimTestRig::with_gpu("a100-80gb");
        let mut daemon = TestDriftDaemon::start(&rig, &gpu_config(from));
        let before = rig.vgpu_identities();
        rig.start_guest("render-1", rig.devices(first_gpu())[0]);
        daemon.apply(&gpu_config(to), &[]);
        rig.delete_guest("render-1");
        daemon.assert_no_change_after(0);
        let fault = InjectedFault {
            effect: FaultEffect::Fail,
            operation: Some(operation),
            gpu: None,
            after: 3,
            times: Some(1),
        };
        rig.edit_sim(|state| state.faults.push(fault));
        assert_eq!(
            (gpu_states(&daemon.repair_after(600)), rig.vgpu_identities()),
            (vec![GpuState::Failed], before),
            "{to}"
        );
    }
}

#[test]
fn a_restart_applies_only_if_the_config_has_changed_or_its_apply_was_cut_short() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    let one = gpu_config("vgpus = { A100D-40C = 1 }");
    TestDriftDaemon::start(&rig, &one);
    rig.create_by_hand("0000:17:01.0", "nvidia-697", 1);
    let mut daemon = TestDriftDaemon::start(&rig, &one);
    assert_eq!(rig.devices(first_gpu()).len(), 2);

    rig.sim.set_call_hook(Some(Box::new(|_| true)));
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| daemon.apply(&one, &[]))).unwrap_err();
    rig.sim.set_call_hook(None);
    TestDriftDaemon::start(&rig, &one);
    assert_eq!(rig.devices(first_gpu()).len(), 1);
    TestDriftDaemon::start(&rig, &gpu_config(QUARTERS));
    assert_eq!(rig.devices(first_gpu()).len(), 4);
}

#[test]
fn an_apply_for_one_gpu_does_not_hand_the_new_config_to_the_others() {
    let rig = SimTestRig::reference_host();
    let mut daemon = TestDriftDaemon::start(&rig, REFERENCE);
    let both = gpu_config(QUARTERS) + &gpu_config_for(second_gpu(), QUARTERS);
    daemon.apply(&both, &[first_gpu()]);
    daemon.assert_no_change_after(3600);
    assert_eq!(
        gpu_states(&daemon.assert_no_change_after(3600)),
        [GpuState::Converged, GpuState::Pending]
    );
    assert_eq!(
        gpu_states(&daemon.apply(&both, &[])),
        [GpuState::Converged; 2]
    );
}

#[test]
fn a_gpu_that_unmanage_let_go_is_not_taken_back_automatically() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    let mut daemon = TestDriftDaemon::start(&rig, &gpu_config(HALVES));
    rig.unmanage("", true);
    daemon.assert_no_change_after(0);
    assert_eq!(
        gpu_states(&daemon.assert_no_change_after(3600)),
        [GpuState::Unmanaged]
    );
    assert_eq!(
        gpu_states(&TestDriftDaemon::start(&rig, &gpu_config(HALVES)).assert_no_change_after(0)),
        [GpuState::Unmanaged]
    );
    assert_eq!(
        gpu_states(&daemon.apply(&gpu_config(HALVES), &[])),
        [GpuState::Converged]
    );
}

#[test]
fn a_gpu_that_keeps_failing_is_tried_less_and_less_and_holds_up_no_other() {
    let rig = SimTestRig::reference_host();
    let mut daemon = TestDriftDaemon::start(&rig, REFERENCE);
    rig.remove_by_hand(rig.devices(first_gpu())[0]);
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::CreateVgpu,
        first_gpu(),
        None,
    );
    daemon.repair_after(0);
    let mut delays = Vec::new();
    for _ in 0..11 {
        let delay = daemon.seconds_to_next_run().unwrap();
        rig.remove_by_hand(rig.devices(second_gpu())[0]);
        let report = daemon.repair_after(delay - 1);
        assert_eq!(
            (gpu_states(&report), report.gpus[0].is_backing_off),
            (vec![GpuState::Failed, GpuState::Converged], true)
        );
        assert!(!daemon.repair_after(1).gpus[0].is_backing_off);
        delays.push(delay);
    }
    assert_eq!(delays, [2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900]);
    rig.edit_sim(|state| state.clear_faults());
    assert_eq!(
        (
            gpu_states(&daemon.repair_after(900)),
            daemon.seconds_to_next_run()
        ),
        (vec![GpuState::Converged; 2], None)
    );
}

#[test]
fn a_late_driver_ends_the_backing_off() {
    let rig = SimTestRig::reference_host();
    rig.edit_sim(|state| state.delay_driver(Duration::MAX));
    let mut daemon = TestDriftDaemon::start(&rig, REFERENCE);
    for _ in 0..12 {
        assert_eq!(
            error_codes(&daemon.assert_no_change_after(900)),
            ["driver-not-loaded"; 2]
        );
    }
    rig.edit_sim(|state| state.clear_faults());
    assert_eq!(
        gpu_states(&daemon.repair_after(0)),
        [GpuState::Converged; 2]
    );
}

#[test]
fn a_pause_stops_every_write_outlasts_a_restart_and_ends_at_a_reboot() {
    let rig = SimTestRig::reference_host();
    let mut daemon = TestDriftDaemon::start(&rig, REFERENCE);
    let before = rig.vgpu_identities();
    set_paused(&rig.host, true, &|_| {}).unwrap();
    rig.edit_sim(|state| state.reload_driver()).unwrap();
    // Not even NVML is opened, which would keep the module from being unloaded.
    rig.sim.set_call_hook(Some(Box::new(|_| true)));
    for report in [
        daemon.repair_after(60),
        daemon.apply("", &[]),
        rig.reset(""),
        TestDriftDaemon::start(&rig, "").repair_after(0),
    ] {
        assert_eq!(error_codes(&report), ["paused"]);
    }
    rig.sim.set_call_hook(None);
    assert!(rig.plan(REFERENCE).observed.paused);
    rig.reboot();
    assert_eq!(
        (gpu_states(&daemon.repair_after(0)), rig.vgpu_identities()),
        (vec![GpuState::Converged; 2], before)
    );
}

#[test]
fn time_under_a_pause_does_not_count_as_idle() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    let mut daemon = daemon_with_blocked_change(&rig, "");
    rig.delete_guest("render-1");
    daemon.assert_no_change_after(0);
    set_paused(&rig.host, true, &|_| {}).unwrap();
    daemon.assert_no_change_after(3600);
    set_paused(&rig.host, false, &|_| {}).unwrap();
    daemon.assert_no_change_after(0);
    assert!(daemon.repair_after(600).changed);
}

#[test]
fn a_move_between_interfaces_is_reported_for_the_boot_and_for_each_guest() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config(HALVES));
    let uuid = rig.devices(first_gpu())[0];
    rig.start_guest("render-1", uuid);
    let messages = |report: ReconcileReport| -> Vec<String> {
        report
            .all_problems()
            .filter(|problem| problem.code != ProblemCode::DefinitionSetAside)
            .map(|problem| problem.message.clone())
            .collect()
    };
    let cannot_start = format!(
        "guest render-1 cannot start on its vGPU: it names {uuid}, and the vGPU is now 0000:17:00.4"
    );
    let moved = "the driver has moved 0000:17:00.0 from mdevs to vendor VFIO: its vGPUs are now VFs, with no UUID";

    rig.reboot();
    rig.edit_sim(|state| state.flavour = SimDriverInterface::Vfio);
    assert_eq!(
        messages(rig.apply(&gpu_config(HALVES))),
        [moved, &cannot_start]
    );
    assert_eq!(
        messages(rig.plan(&gpu_config(HALVES))),
        [moved, &cannot_start]
    );
    rig.reboot();
    assert_eq!(messages(rig.apply(&gpu_config(HALVES))), [cannot_start]);

    rig.start_guest("render-1", rig.devices(first_gpu())[0]);
    rig.reboot();
    rig.edit_sim(|state| state.flavour = SimDriverInterface::Mdev);
    let back = messages(rig.apply(&gpu_config(HALVES)));
    assert!(
        back[0].contains("from vendor VFIO to mdevs")
            && back[1].ends_with(&format!("is now {uuid}")),
        "{back:?}"
    );
}
