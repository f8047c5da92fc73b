//! Scenarios that once violated an invariant, shrunk to the events that they need.

use vgpuctl_sim::{DriverBranch, FaultEffect, SimDriverInterface};

use super::DefinitionHarness;
use super::scenario::{ConfigEdit, DefinitionEvent, DefinitionSetup};
use crate::soak::disk::DiskVolume;
use crate::soak::events::{BootFault, ExternalAction, HostFault, Interruption, InterruptionPoint};
use crate::soak::runner::run_scenario;

fn edit_layout(seed: u64) -> DefinitionEvent {
    DefinitionEvent::EditConfig(ConfigEdit::Layout { gpu: 0, seed })
}

/// Runs the events, requires that every invariant holds, and returns the log.
#[track_caller]
fn run_without_violation(
    model: &'static str,
    interface: SimDriverInterface,
    events: &[DefinitionEvent],
) -> String {
    let driver = (interface, DriverBranch::R580);
    let setup = DefinitionSetup {
        models: [model, model, "t4"],
        driver,
        nova: false,
        finish_blocked: true,
        disk_ignores_sync: false,
    };
    run_on(&setup, events)
}

#[track_caller]
fn run_on(setup: &DefinitionSetup, events: &[DefinitionEvent]) -> String {
    let (trace, violation) = run_scenario::<DefinitionHarness>(setup, events);
    let log = trace.log.join("\n");
    assert_eq!(
        violation.map(|violation| (violation.invariant, violation.detail)),
        None,
        "{log}"
    );
    log
}

#[test]
fn a_gpu_that_backs_off_after_a_failure_stays_failed_though_run_is_full() {
    let fill_run = DefinitionEvent::External(ExternalAction::FillDisk(DiskVolume::Run));
    let events = [
        fill_run,
        edit_layout(422),
        DefinitionEvent::Reboot(Some(BootFault::NoIommu)),
        DefinitionEvent::NotifyDaemon,
    ];
    let log = run_without_violation("l40s", SimDriverInterface::Mdev, &events);
    assert!(
        log.lines().last().unwrap().contains("said vfs-not-ready"),
        "{log}"
    );
}

/// Runs `then` on a T4 that has six of its eight vGPUs, and an mdev of Nova's beside them.
fn run_beside_nova_mdev(then: &[DefinitionEvent]) -> String {
    let nova = DefinitionEvent::External(ExternalAction::NovaCreates { gpu: 0, pick: 0 });
    run_without_violation(
        "t4",
        SimDriverInterface::Mdev,
        &[&[edit_layout(447), DefinitionEvent::Reload, nova], then].concat(),
    )
}

#[test]
fn a_foreign_mdev_that_is_only_tolerated_gets_no_definition_and_settles_in_one_run() {
    let log = run_beside_nova_mdev(&[
        DefinitionEvent::NotifyDaemon,
        DefinitionEvent::EditConfig(ConfigEdit::Typo),
        DefinitionEvent::Reboot(None),
    ]);
    assert!(log.contains("said device-settling"), "{log}");
    let log = run_beside_nova_mdev(&[
        DefinitionEvent::NotifyDaemon,
        DefinitionEvent::Wait { seconds: 130 },
    ]);
    assert!(log.contains(": remove "), "{log}");
}

#[test]
fn a_guest_s_mdev_that_cannot_be_recorded_gets_no_definition() {
    let actions = [
        ExternalAction::NewGuest { gpu: 0, pick: 0 },
        ExternalAction::FillDisk(DiskVolume::Var),
    ]
    .map(DefinitionEvent::External);
    let later = [
        DefinitionEvent::Reload,
        DefinitionEvent::External(ExternalAction::EvacuateGpu { gpu: 0 }),
        DefinitionEvent::EditConfig(ConfigEdit::Typo),
    ];
    let log = run_beside_nova_mdev(
        &[
            &actions[..],
            &later,
            &[DefinitionEvent::Reboot(None), DefinitionEvent::ClearFaults],
        ]
        .concat(),
    );
    assert!(log.contains("said write-failed"), "{log}");
}

#[test]
fn under_vendor_vfio_a_rollback_removes_what_was_made_under_configured_uuids() {
    let fault = HostFault::Driver {
        effect: FaultEffect::Fail,
        operation: None,
        gpu: 0,
        after: 3,
        times: Some(1),
    };
    let change = DefinitionEvent::EditConfig(ConfigEdit::LayoutWithUuids { gpu: 0, seed: 419 });
    let events = [
        edit_layout(284),
        DefinitionEvent::Reload,
        DefinitionEvent::Fault(fault),
        change,
        DefinitionEvent::Reload,
    ];
    let log = run_without_violation("a40", SimDriverInterface::Vfio, &events);
    assert!(log.contains("said driver-refused"), "{log}");
}

#[test]
fn an_mdev_whose_vf_a_guest_of_nova_s_has_taken_is_no_longer_defined() {
    let gpu = 0;
    let pick = 0;
    // With the last of its vGPUs removed, the first place that Nova finds is that VF.
    let actions = [
        ExternalAction::RemoveVgpu { gpu, pick },
        ExternalAction::NovaCreates { gpu, pick },
        ExternalAction::NewGuest { gpu, pick },
    ];
    let start = [
        edit_layout(567),
        DefinitionEvent::Reload,
        DefinitionEvent::EditConfig(ConfigEdit::Typo),
        DefinitionEvent::Reload,
    ];
    let events = [
        &start[..],
        &actions.map(DefinitionEvent::External),
        &[DefinitionEvent::NotifyDaemon],
    ]
    .concat();
    let log = run_without_violation("l40s", SimDriverInterface::Mdev, &events);
    assert!(log.contains("starts on 00000000-"), "{log}");
}

#[test]
fn a_gpu_that_went_from_mig_mode_to_passthrough_can_come_back_with_a_scheduler() {
    let edit = |seed| DefinitionEvent::EditConfig(ConfigEdit::Layout { gpu: 1, seed });
    let setup = DefinitionSetup {
        models: ["gvt-g", "rtx-pro-6000", "t4"],
        driver: (SimDriverInterface::Vfio, DriverBranch::R550),
        nova: false,
        finish_blocked: true,
        disk_ignores_sync: false,
    };
    let events = [
        edit(72),
        DefinitionEvent::Reload,
        edit(636),
        DefinitionEvent::Reboot(Some(BootFault::LateTypes { seconds: 60 })),
        edit(790),
        DefinitionEvent::ClearFaults,
    ];
    let log = run_on(&setup, &events);
    assert!(log.contains("0000:65:00.0: create nvidia-1542"), "{log}");
}

#[test]
fn a_rollback_to_a_layout_that_a_guest_keeps_from_changing_is_no_success() {
    let setup = DefinitionSetup {
        models: ["rtx-pro-6000", "h100-80gb", "t4"],
        driver: (SimDriverInterface::Mdev, DriverBranch::R550),
        nova: true,
        finish_blocked: false,
        disk_ignores_sync: false,
    };
    let point = InterruptionPoint {
        changes: 0,
        calls: 48,
        on_disk: false,
    };
    let new_guest = Interruption::External(ExternalAction::NewGuest { gpu: 0, pick: 421 });
    let events = [
        edit_layout(592),
        DefinitionEvent::Reload,
        DefinitionEvent::EditConfig(ConfigEdit::LayoutWithUuids { gpu: 0, seed: 912 }),
        DefinitionEvent::ScheduleInterruption(point, new_guest),
        DefinitionEvent::ApplyGpu(1),
        DefinitionEvent::External(ExternalAction::FillDisk(DiskVolume::Var)),
        DefinitionEvent::Reboot(None),
    ];
    let log = run_on(&setup, &events);
    assert!(log.contains("said write-failed"), "{log}");
}
