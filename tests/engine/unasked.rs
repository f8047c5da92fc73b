//! What the daemon does by itself, on the simulator's clock.

use std::time::Duration;

use vgpuctl_agent::reconcile::{DriftController, RunMode, RunReport, RunRequest, set_paused};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{PciAddress, ProblemCode};
use vgpuctl_host::Kernel;
use vgpuctl_sim::{
    DriverBranch, DriverInterface, DriverOperation, FaultEffect, InjectedFault, SimProcess,
};

use crate::{GpuState, REFERENCE, Rig, asking, asking_of, codes, first, problem, second, states};

const HALVES: &str = "vgpus = { A100D-40C = 2 }\n";
const QUARTERS: &str = "vgpus = { A100D-20C = 4 }\n";

struct Daemon<'a> {
    rig: &'a Rig,
    vigil: DriftController,
}

impl<'a> Daemon<'a> {
    fn start(rig: &'a Rig, config: &str) -> Self {
        let mut vigil = DriftController::new(rig.host.clone(), Config::from_text(config));
        vigil.repair(true, &|_| {});
        Self { rig, vigil }
    }

    fn apply(&mut self, config: &str, gpus: &[PciAddress]) -> RunReport {
        let request = RunRequest {
            mode: RunMode::Apply,
            gpus: gpus.to_vec(),
            ..RunRequest::default()
        };
        self.vigil
            .apply(Config::from_text(config), &request, &|_| {})
    }

    fn after(&mut self, seconds: u64) -> RunReport {
        self.rig.sim.pause(Duration::from_secs(seconds));
        self.vigil.repair(false, &|_| {})
    }

    /// Requires that it changes nothing when it next looks.
    #[track_caller]
    fn rests(&mut self, seconds: u64) -> RunReport {
        let rig = self.rig;
        let (report, changes) = rig.changes(|| self.after(seconds));
        assert_eq!(changes, [""; 0]);
        report
    }

    fn seconds_to_next_run(&self) -> Option<u64> {
        let now = self.rig.sim.now();
        self.vigil.next_due(now).map(|due| (due - now).as_secs())
    }
}

/// A daemon that has been asked for quarters while a guest runs on one of the halves.
fn blocked<'a>(rig: &'a Rig, settings: &str) -> Daemon<'a> {
    let mut daemon = Daemon::start(rig, &(asking(HALVES) + settings));
    rig.start_guest("render-1", rig.devices(first())[0]);
    assert_eq!(
        states(&daemon.apply(&(asking(QUARTERS) + settings), &[])),
        [GpuState::Blocked]
    );
    daemon.rests(3600);
    daemon
}

#[test]
fn what_is_lost_is_restored_at_once() {
    let rig = Rig::reference_host();
    let mut daemon = Daemon::start(&rig, REFERENCE);
    let before = rig.identities();
    rig.remove_by_hand(rig.devices(first())[2]);
    assert_eq!(
        (states(&daemon.after(0)), rig.identities()),
        (vec![GpuState::Converged; 2], before.clone())
    );
    rig.edit(|state| state.reload_driver()).unwrap();
    assert_eq!(
        (states(&daemon.after(0)), rig.identities()),
        (vec![GpuState::Converged; 2], before)
    );
    assert_eq!(daemon.seconds_to_next_run(), None);
}

#[test]
fn a_stranger_is_removed_only_once_it_has_been_idle_for_settle_and_never_joins_the_layout() {
    for settings in ["", "[nova]"] {
        let rig = Rig::of("a100-80gb");
        let mut daemon = Daemon::start(&rig, &(asking("vgpus = { A100D-20C = 2 }\n") + settings));
        let (ours, stranger) = (
            rig.devices(first()),
            rig.create_by_hand("0000:17:01.0", "nvidia-696", 1),
        );
        let report = daemon.rests(3600);
        assert_eq!(codes(&report), ["device-settling"]);
        assert_eq!(
            report.gpus[0].observed.layout.as_ref().unwrap().vgpus.len(),
            2
        );
        assert_eq!(daemon.seconds_to_next_run(), Some(600));

        rig.remove_by_hand(ours[0]);
        daemon.after(599);
        assert_eq!(rig.devices(first()), [ours[0], ours[1], stranger]);
        daemon.after(1);
        assert_eq!(rig.devices(first()), ours);
    }
}

#[test]
fn a_stranger_in_the_way_holds_up_only_the_vgpu_that_it_displaced() {
    let rig = Rig::of("a100-80gb");
    let mut daemon = Daemon::start(&rig, &asking(HALVES));
    let ours = rig.devices(first());
    ours.iter().for_each(|device| rig.remove_by_hand(*device));
    let stranger = rig.create_by_hand("0000:17:00.4", "nvidia-697", 1);
    daemon.after(0);
    assert_eq!(rig.devices(first()), [stranger, ours[1]]);
    // It is what the definition asks for, and a live UUID goes before a recorded one.
    assert_eq!(
        (states(&daemon.after(600)), rig.devices(first())),
        (vec![GpuState::Converged], vec![stranger, ours[1]])
    );
}

#[test]
fn a_blocked_change_is_finished_a_whole_settle_after_the_guest_has_left() {
    let rig = Rig::of("a100-80gb");
    let mut daemon = blocked(&rig, "");
    let device = rig.devices(first())[0];
    // A hard reboot: the domain is undefined, the driver drops the mdev, and the guest comes back.
    rig.delete_guest("render-1");
    rig.remove_by_hand(device);
    daemon.after(3600);
    daemon.rests(599);
    rig.start_guest("render-1", device);
    daemon.rests(1);
    rig.delete_guest("render-1");
    daemon.rests(3600);
    daemon.rests(599);
    assert_eq!(
        (states(&daemon.after(1)), rig.devices(first()).len()),
        (vec![GpuState::Converged], 4)
    );
}

#[test]
fn without_finish_blocked_the_change_waits_for_an_apply_across_restarts() {
    for settings in [
        "[nova]\n[daemon]\nsettle = 0",
        "[daemon]\nfinish_blocked = false",
    ] {
        let rig = Rig::of("a100-80gb");
        let mut daemon = blocked(&rig, settings);
        rig.delete_guest("render-1");
        for _start in 0..2 {
            daemon.rests(3600);
            let report = daemon.rests(3600);
            assert_eq!(
                (states(&report), &*problem(&report, "awaits-apply").remedy),
                (vec![GpuState::Pending], "run `vgpuctl apply`")
            );
            daemon = Daemon::start(&rig, &(asking(QUARTERS) + settings));
        }
        rig.remove_by_hand(rig.devices(first())[0]);
        daemon.after(0);
        assert_eq!(rig.types(first()), ["nvidia-697"; 2]);
        daemon.apply(&(asking(QUARTERS) + settings), &[]);
        assert_eq!(rig.types(first()), ["nvidia-696"; 4]);
    }
}

#[test]
fn a_mig_instance_settles_after_its_cuda_process() {
    let rig = Rig::new(&["a30"], DriverInterface::Compute, DriverBranch::R580);
    let mut daemon = Daemon::start(&rig, &asking("mig_devices = { '4g.24gb' = 1 }"));
    let job = SimProcess {
        name: "job".into(),
        client_of: Some(first()),
        cuda: true,
        instance: Some(0),
        ..SimProcess::default()
    };
    rig.edit(|state| state.start_process(job)).unwrap();
    daemon.apply(&asking("mig_devices = { '2g.12gb' = 2 }"), &[]);
    rig.edit(|state| state.stop_processes(|_| true));
    assert_eq!(codes(&daemon.rests(3600)), ["device-settling"]);
    daemon.after(600);
    assert_eq!(rig.instances(first()).len(), 2);
}

#[test]
fn what_an_unasked_change_made_need_not_settle_before_its_rollback() {
    for (from, to, operation) in [
        (HALVES, QUARTERS, DriverOperation::CreateVgpu),
        (
            "vgpus = { A100D-7-80C = 1 }",
            "vgpus = { A100D-1-10C = 4 }",
            DriverOperation::CreateMigInstance,
        ),
    ] {
        let rig = Rig::of("a100-80gb");
        let mut daemon = Daemon::start(&rig, &asking(from));
        let before = rig.identities();
        rig.start_guest("render-1", rig.devices(first())[0]);
        daemon.apply(&asking(to), &[]);
        rig.delete_guest("render-1");
        daemon.rests(0);
        let fault = InjectedFault {
            effect: FaultEffect::Fail,
            operation: Some(operation),
            gpu: None,
            after: 3,
            times: Some(1),
        };
        rig.edit(|state| state.faults.push(fault));
        assert_eq!(
            (states(&daemon.after(600)), rig.identities()),
            (vec![GpuState::Failed], before),
            "{to}"
        );
    }
}

#[test]
fn a_restart_asks_only_if_the_config_has_changed_or_its_apply_was_cut_short() {
    let rig = Rig::of("a100-80gb");
    let one = asking("vgpus = { A100D-40C = 1 }");
    Daemon::start(&rig, &one);
    rig.create_by_hand("0000:17:01.0", "nvidia-697", 1);
    let mut daemon = Daemon::start(&rig, &one);
    assert_eq!(rig.devices(first()).len(), 2);

    rig.sim.set_call_hook(Some(Box::new(|_| true)));
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| daemon.apply(&one, &[]))).unwrap_err();
    rig.sim.set_call_hook(None);
    Daemon::start(&rig, &one);
    assert_eq!(rig.devices(first()).len(), 1);
    Daemon::start(&rig, &asking(QUARTERS));
    assert_eq!(rig.devices(first()).len(), 4);
}

#[test]
fn an_apply_for_one_gpu_does_not_hand_the_new_config_to_the_others() {
    let rig = Rig::reference_host();
    let mut daemon = Daemon::start(&rig, REFERENCE);
    let both = asking(QUARTERS) + &asking_of(second(), QUARTERS);
    daemon.apply(&both, &[first()]);
    daemon.rests(3600);
    assert_eq!(
        states(&daemon.rests(3600)),
        [GpuState::Converged, GpuState::Pending]
    );
    assert_eq!(states(&daemon.apply(&both, &[])), [GpuState::Converged; 2]);
}

#[test]
fn a_gpu_that_unmanage_let_go_is_not_taken_back_unasked() {
    let rig = Rig::of("a100-80gb");
    let mut daemon = Daemon::start(&rig, &asking(HALVES));
    rig.unmanage("", true);
    daemon.rests(0);
    assert_eq!(states(&daemon.rests(3600)), [GpuState::Unmanaged]);
    assert_eq!(
        states(&Daemon::start(&rig, &asking(HALVES)).rests(0)),
        [GpuState::Unmanaged]
    );
    assert_eq!(
        states(&daemon.apply(&asking(HALVES), &[])),
        [GpuState::Converged]
    );
}

#[test]
fn a_gpu_that_keeps_failing_is_tried_less_and_less_and_holds_up_no_other() {
    let rig = Rig::reference_host();
    let mut daemon = Daemon::start(&rig, REFERENCE);
    rig.remove_by_hand(rig.devices(first())[0]);
    rig.fault(
        FaultEffect::Fail,
        DriverOperation::CreateVgpu,
        first(),
        None,
    );
    daemon.after(0);
    let mut pauses = Vec::new();
    for _ in 0..11 {
        let pause = daemon.seconds_to_next_run().unwrap();
        rig.remove_by_hand(rig.devices(second())[0]);
        let report = daemon.after(pause - 1);
        assert_eq!(
            (states(&report), report.gpus[0].is_backing_off),
            (vec![GpuState::Failed, GpuState::Converged], true)
        );
        assert!(!daemon.after(1).gpus[0].is_backing_off);
        pauses.push(pause);
    }
    assert_eq!(pauses, [2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900]);
    rig.edit(|state| state.clear_faults());
    assert_eq!(
        (states(&daemon.after(900)), daemon.seconds_to_next_run()),
        (vec![GpuState::Converged; 2], None)
    );
}

#[test]
fn a_late_driver_ends_the_backing_off() {
    let rig = Rig::reference_host();
    rig.edit(|state| state.delay_driver(Duration::MAX));
    let mut daemon = Daemon::start(&rig, REFERENCE);
    for _ in 0..12 {
        assert_eq!(codes(&daemon.rests(900)), ["driver-not-loaded"; 2]);
    }
    rig.edit(|state| state.clear_faults());
    assert_eq!(states(&daemon.after(0)), [GpuState::Converged; 2]);
}

#[test]
fn a_pause_stops_every_write_outlasts_a_restart_and_ends_at_a_reboot() {
    let rig = Rig::reference_host();
    let mut daemon = Daemon::start(&rig, REFERENCE);
    let before = rig.identities();
    set_paused(&rig.host, true, &|_| {}).unwrap();
    rig.edit(|state| state.reload_driver()).unwrap();
    // Not even NVML is opened, which would keep the module from being unloaded.
    rig.sim.set_call_hook(Some(Box::new(|_| true)));
    for report in [
        daemon.after(60),
        daemon.apply("", &[]),
        rig.reset(""),
        Daemon::start(&rig, "").after(0),
    ] {
        assert_eq!(codes(&report), ["paused"]);
    }
    rig.sim.set_call_hook(None);
    assert!(rig.plan(REFERENCE).observed.paused);
    rig.reboot();
    assert_eq!(
        (states(&daemon.after(0)), rig.identities()),
        (vec![GpuState::Converged; 2], before)
    );
}

#[test]
fn time_under_a_pause_does_not_count_as_idle() {
    let rig = Rig::of("a100-80gb");
    let mut daemon = blocked(&rig, "");
    rig.delete_guest("render-1");
    daemon.rests(0);
    set_paused(&rig.host, true, &|_| {}).unwrap();
    daemon.rests(3600);
    set_paused(&rig.host, false, &|_| {}).unwrap();
    daemon.rests(0);
    assert!(daemon.after(600).changed);
}

#[test]
fn a_move_between_interfaces_is_reported_for_the_boot_and_for_each_guest() {
    let rig = Rig::of("a100-80gb");
    rig.converge(&asking(HALVES));
    let uuid = rig.devices(first())[0];
    rig.start_guest("render-1", uuid);
    let said = |report: RunReport| -> Vec<String> {
        report
            .all_problems()
            .filter(|p| p.code != ProblemCode::DefinitionSetAside)
            .map(|p| p.message.clone())
            .collect()
    };
    let stranded = format!(
        "guest render-1 cannot start on its vGPU: it names {uuid}, and the vGPU is now 0000:17:00.4"
    );
    let moved = "the driver has moved 0000:17:00.0 from mdevs to vendor VFIO: its vGPUs are now VFs, with no UUID";

    rig.reboot();
    rig.edit(|state| state.flavour = DriverInterface::Vfio);
    assert_eq!(said(rig.apply(&asking(HALVES))), [moved, &stranded]);
    assert_eq!(said(rig.plan(&asking(HALVES))), [moved, &stranded]);
    rig.reboot();
    assert_eq!(said(rig.apply(&asking(HALVES))), [stranded]);

    rig.start_guest("render-1", rig.devices(first())[0]);
    rig.reboot();
    rig.edit(|state| state.flavour = DriverInterface::Mdev);
    let back = said(rig.apply(&asking(HALVES)));
    assert!(
        back[0].contains("from vendor VFIO to mdevs")
            && back[1].ends_with(&format!("is now {uuid}")),
        "{back:?}"
    );
}
