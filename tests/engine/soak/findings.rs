//! Stories that once broke a promise, shrunk.

use vgpuctl_sim::{DriverBranch, DriverInterface, FaultEffect};

use super::disk::Volume;
use super::story::{BootTrouble, Deed, Edit, Event, Setting, Trouble};

fn layout(seed: u64) -> Event {
    Event::Edit(Edit::Layout { gpu: 0, seed })
}

/// Gives the log.
#[track_caller]
fn keeps_its_promises(model: &'static str, flavour: DriverInterface, events: &[Event]) -> String {
    let driver = (flavour, DriverBranch::R580);
    let setting = Setting {
        models: [model, model, "t4"],
        driver,
        nova: false,
        finish_blocked: true,
        lying_disk: false,
    };
    let (world, broken) = super::tell::<super::World>(&setting, events);
    let log = world.log.join("\n");
    assert_eq!(
        broken.map(|broken| (broken.promise, broken.detail)),
        None,
        "{log}"
    );
    log
}

#[test]
fn a_gpu_that_rests_after_a_failure_stays_failed_though_run_is_full() {
    let full = Event::Outsider(Deed::FillDisk(Volume::Run));
    let events = [
        full,
        layout(422),
        Event::Reboot(Some(BootTrouble::NoIommu)),
        Event::Notice,
    ];
    let log = keeps_its_promises("l40s", DriverInterface::Mdev, &events);
    assert!(
        log.lines().last().unwrap().contains("said vfs-not-ready"),
        "{log}"
    );
}

/// Six vGPUs of a T4's eight, and one of Nova's beside them.
fn with_a_stranger(then: &[Event]) -> String {
    let nova = Event::Outsider(Deed::NovaCreates { gpu: 0, pick: 0 });
    keeps_its_promises(
        "t4",
        DriverInterface::Mdev,
        &[&[layout(447), Event::Reload, nova], then].concat(),
    )
}

#[test]
fn a_stranger_that_is_only_tolerated_gets_no_definition_and_settles_in_one_run() {
    let log = with_a_stranger(&[Event::Notice, Event::Edit(Edit::Typo), Event::Reboot(None)]);
    assert!(log.contains("said device-settling"), "{log}");
    let log = with_a_stranger(&[Event::Notice, Event::Wait { seconds: 130 }]);
    assert!(log.contains(": remove "), "{log}");
}

#[test]
fn a_guest_s_mdev_that_cannot_be_recorded_gets_no_definition() {
    let deeds = [
        Deed::NewGuest { gpu: 0, pick: 0 },
        Deed::FillDisk(Volume::Var),
    ]
    .map(Event::Outsider);
    let later = [
        Event::Reload,
        Event::Outsider(Deed::Evacuate { gpu: 0 }),
        Event::Edit(Edit::Typo),
    ];
    let log = with_a_stranger(&[&deeds[..], &later, &[Event::Reboot(None), Event::Calm]].concat());
    assert!(log.contains("said write-failed"), "{log}");
}

#[test]
fn under_vendor_vfio_a_rollback_removes_what_was_made_under_configured_uuids() {
    let fault = Trouble::Driver {
        effect: FaultEffect::Fail,
        operation: None,
        gpu: 0,
        after: 3,
        times: Some(1),
    };
    let change = Event::Edit(Edit::LayoutWithUuids { gpu: 0, seed: 419 });
    let events = [
        layout(284),
        Event::Reload,
        Event::Fault(fault),
        change,
        Event::Reload,
    ];
    let log = keeps_its_promises("a40", DriverInterface::Vfio, &events);
    assert!(log.contains("said driver-refused"), "{log}");
}

#[test]
fn an_mdev_whose_vf_a_guest_of_nova_s_has_taken_is_no_longer_defined() {
    let (gpu, pick) = (0, 0);
    // With the last of its vGPUs removed, the first place that Nova finds is that VF.
    let deeds = [
        Deed::RemoveVgpu { gpu, pick },
        Deed::NovaCreates { gpu, pick },
        Deed::NewGuest { gpu, pick },
    ];
    let start = [
        layout(567),
        Event::Reload,
        Event::Edit(Edit::Typo),
        Event::Reload,
    ];
    let events = [&start[..], &deeds.map(Event::Outsider), &[Event::Notice]].concat();
    let log = keeps_its_promises("l40s", DriverInterface::Mdev, &events);
    assert!(log.contains("starts on 00000000-"), "{log}");
}
