//! Requests, each story written out.

use std::time::Duration;

use vgpuctl_agent::pool::requests::{self, RequestSpec};
use vgpuctl_core::model::{DeviceRef, EndReason, ObjectName, RequestState};
use vgpuctl_sim::{DriverBranch, DriverInterface, DriverOperation, FaultEffect, SimWorkload};

use super::{Lab, user};
use crate::soak::story::Blow;
use crate::{Rig, first};

pub fn order(type_name: &str, priority: u32, seconds: u64) -> RequestSpec {
    let (type_name, duration) = (Some(type_name.into()), Some(Duration::from_secs(seconds)));
    RequestSpec {
        type_name,
        priority: Some(priority),
        duration,
        ..RequestSpec::default()
    }
}

fn t4(rules: &str) -> Lab {
    Lab::ready(Rig::of("t4"), &format!("grace = 30\n{rules}"))
}

impl Lab {
    pub(super) fn ask(&mut self, by: u32, order: RequestSpec) -> u64 {
        let id = self.submit(by, &order).unwrap();
        self.pass(0);
        id
    }

    pub(super) fn state(&self, id: u64) -> (RequestState, Option<EndReason>) {
        let request = self.request(id);
        (request.phase, request.ending.map(|ending| ending.reason))
    }

    pub(super) fn device(&self, id: u64) -> DeviceRef {
        self.partition(&ObjectName::of_request(id)).devices[0].device_ref()
    }

    pub(super) fn give_to_guest(&self, name: &str, device: DeviceRef) {
        self.rig.start_guest(name, device);
        self.outside.lock().guests.insert(name.into(), 0);
    }

    pub(super) fn commands(&self) -> Vec<&str> {
        self.chronicle
            .log
            .iter()
            .filter(|line| line.contains(" run "))
            .map(|line| line.rsplit(' ').next().unwrap())
            .collect()
    }
}

#[test]
fn a_hold_expires_by_notice_grace_and_stop_and_the_next_starts_when_it_was_told() {
    let mut lab = t4("");
    let (holder, next) = (
        lab.ask(0, order("T4-16Q", 101, 600)),
        lab.ask(1, order("T4-16Q", 101, 600)),
    );
    let (device, estimate) = (
        lab.device(holder),
        lab.snapshot().estimates.get(next).unwrap().start.unwrap(),
    );
    lab.give_to_guest("render", device);
    lab.pass(599);
    assert_eq!(
        (lab.state(holder), lab.commands()),
        ((RequestState::Holding, None), vec![])
    );
    lab.pass(30);
    assert_eq!(
        (lab.state(holder), lab.commands()),
        (
            (RequestState::Ending, Some(EndReason::Expired)),
            vec!["/notify"]
        )
    );
    lab.pass(1);
    assert_eq!(
        (lab.state(holder).0, lab.commands()),
        (RequestState::Ended, vec!["/notify", "/stop"])
    );
    assert!(lab.request(next).started.unwrap().since(estimate) < Duration::from_secs(5));
    assert_ne!(
        lab.device(next),
        device,
        "the last guest's XML would start on it"
    );
}

#[test]
fn a_hold_whose_guest_only_shuts_off_is_overdue_and_keeps_its_device() {
    let mut lab = t4("");
    lab.detaches = false;
    let (holder, next) = (
        lab.ask(0, order("T4-16Q", 101, 60)),
        lab.ask(1, order("T4-16Q", 300, 60)),
    );
    lab.give_to_guest("render", lab.device(holder));
    lab.pass(100);
    lab.rig.stop_guest("render");
    lab.pass(300);
    assert_eq!(
        (lab.state(holder).0, lab.state(next).0),
        (RequestState::Overdue, RequestState::Queued)
    );
    assert_eq!(
        (
            lab.rig.devices(first()),
            lab.snapshot().estimates.get(next).unwrap().start
        ),
        (vec![lab.device(holder)], None)
    );
    assert_eq!(lab.commands(), ["/notify", "/stop", "/stop"]);
    lab.rig.delete_guest("render");
    let waited = lab.wait(10);
    lab.expect(waited);
    assert_eq!(
        (lab.state(holder).0, lab.state(next).0),
        (RequestState::Ended, RequestState::Holding)
    );
}

#[test]
fn an_evicted_request_goes_back_to_the_queue_up_to_the_cap() {
    let mut lab = t4("max_requeues = 1");
    let low = lab.ask(
        0,
        RequestSpec {
            requeue_on_failure: Some(true),
            ..order("T4-16Q", 10, 9000)
        },
    );
    let equal = lab.ask(
        1,
        RequestSpec {
            may_evict: Some(true),
            ..order("T4-16Q", 10, 60)
        },
    );
    lab.pass(100);
    assert_eq!(lab.state(low), (RequestState::Holding, None));
    lab.at_desk(|book, sight, _, _| requests::set_priority(book, sight, &user(1), equal, 11))
        .unwrap();
    lab.pass(30);
    assert_eq!(
        (lab.state(low).0, lab.state(equal).0),
        (RequestState::Queued, RequestState::Holding)
    );
    lab.pass(100);
    assert_eq!(lab.state(low).0, RequestState::Holding);
    let high = lab.ask(
        1,
        RequestSpec {
            may_evict: Some(true),
            ..order("T4-1Q", 300, 60)
        },
    );
    lab.pass(30);
    assert_eq!(
        (lab.state(low), lab.state(high).0),
        (
            (RequestState::Ended, Some(EndReason::Evicted)),
            RequestState::Holding
        )
    );
}

#[test]
fn only_a_reading_makes_a_running_guest_idle() {
    let work = |percent| {
        Some(SimWorkload {
            percent,
            framebuffer_mib: 100,
            licensed: true,
        })
    };
    for (model, type_name, work, has_nvml, is_idle) in [
        ("t4", "T4-4Q", work(0), true, true),
        ("t4", "T4-4Q", work(5), true, true),
        ("t4", "T4-4Q", work(6), true, false),
        ("t4", "T4-4Q", None, true, false),
        ("t4", "T4-4Q", work(0), false, false),
        ("a30", "A30-1-6C", work(0), true, false),
    ] {
        let mut lab = Lab::ready(Rig::of(model), "");
        let id = lab.ask(
            0,
            RequestSpec {
                idle_timeout: Some(Duration::from_secs(60)),
                ..order(type_name, 1, 9000)
            },
        );
        lab.give_to_guest("render", lab.device(id));
        work.into_iter().for_each(|work| {
            lab.rig
                .edit(|state| state.set_guest_workload("render", work))
                .unwrap()
        });
        lab.rig.edit(|state| state.nvml_broken = !has_nvml);
        lab.pass(120);
        assert_eq!(
            lab.state(id).1 == Some(EndReason::Idle),
            is_idle,
            "{model} {work:?} {has_nvml}"
        );
    }
}

#[test]
fn the_idle_time_begins_again_with_the_daemon_and_the_hold_s_own_time_does_not() {
    let mut lab = t4("");
    let idle = lab.ask(
        0,
        RequestSpec {
            idle_timeout: Some(Duration::from_secs(60)),
            ..order("T4-4Q", 1, 9000)
        },
    );
    let short = lab.ask(0, order("T4-4Q", 1, 90));
    lab.pass(50);
    let restarted = lab.recover_from(Blow::PowerLoss(1));
    lab.expect(restarted);
    lab.pass(50);
    assert_eq!(
        (lab.state(idle).1, lab.state(short).1),
        (None, Some(EndReason::Expired))
    );
    lab.pass(30);
    assert_eq!(lab.state(idle).1, Some(EndReason::Idle));
}

#[test]
fn a_request_whose_device_cannot_be_made_fails_or_is_tried_again() {
    let mut lab = t4("max_requeues = 2");
    lab.rig.fault(
        FaultEffect::Fail,
        DriverOperation::CreateVgpu,
        first(),
        None,
    );
    let again = || RequestSpec {
        requeue_on_failure: Some(true),
        ..order("T4-4Q", 1, 9000)
    };
    let (once, thrice) = (lab.ask(0, order("T4-4Q", 1, 9000)), lab.ask(0, again()));
    lab.pass(60);
    for (id, requeues) in [(once, 0), (thrice, 2)] {
        assert_eq!(
            (lab.state(id), lab.request(id).requeues),
            ((RequestState::Ended, Some(EndReason::Failed)), requeues)
        );
        assert!(!lab.request(id).errors.is_empty());
    }
    let lucky = lab.ask(0, again());
    lab.rig.edit(|state| state.faults.clear());
    lab.pass(10);
    assert_eq!(
        (lab.state(lucky).0, lab.request(lucky).errors),
        (RequestState::Holding, vec![])
    );
}

#[test]
fn a_user_at_the_quota_waits_and_holds_up_nobody() {
    let mut lab = t4("quota = { devices = 1, requests = 2, priority = 200, duration = '1h' }");
    let (own, second) = (
        lab.ask(0, order("T4-4Q", 200, 60)),
        lab.ask(0, order("T4-4Q", 200, 60)),
    );
    let other = lab.ask(1, order("T4-4Q", 1, 3600));
    assert_eq!(
        [own, second, other].map(|id| lab.state(id).0),
        [
            RequestState::Holding,
            RequestState::Queued,
            RequestState::Holding
        ]
    );
    for (by, order, code) in [
        (0, order("T4-4Q", 1, 60), "too-many"),
        (2, order("T4-4Q", 201, 60), "over-quota"),
        (2, order("T4-4Q", 1, 3601), "over-quota"),
        (
            2,
            RequestSpec {
                size: Some(2),
                ..order("T4-4Q", 1, 60)
            },
            "over-quota",
        ),
    ] {
        assert_eq!(lab.submit(by, &order).unwrap_err()[0].code.name(), code);
    }
    lab.pass(90);
    assert_eq!(lab.state(second).0, RequestState::Holding);
}

#[test]
fn a_holder_that_no_look_finds_makes_a_hold_overdue_too() {
    let mut lab = t4("");
    let id = lab.ask(0, order("T4-16Q", 101, 60));
    lab.rig.hold_unseen(lab.device(id));
    lab.pass(1000);
    assert_eq!(
        (lab.state(id).0, lab.rig.devices(first())),
        (RequestState::Overdue, vec![lab.device(id)])
    );
    lab.rig.edit(|state| state.stop_processes(|_| true));
    lab.pass(310);
    assert_eq!(lab.state(id).0, RequestState::Ended);
}

fn evicting(type_name: &str) -> RequestSpec {
    RequestSpec {
        may_evict: Some(true),
        ..order(type_name, 300, 600)
    }
}

#[test]
fn a_hold_is_spared_if_its_evictor_has_gone_or_its_guest_is_at_work_again() {
    let mut lab = t4("");
    let low = lab.ask(
        0,
        RequestSpec {
            idle_timeout: Some(Duration::from_secs(60)),
            ..order("T4-16Q", 1, 9000)
        },
    );
    let high = lab.ask(1, evicting("T4-16Q"));
    assert_eq!(
        lab.state(low),
        (RequestState::Ending, Some(EndReason::Evicted))
    );
    lab.at_desk(|book, sight, now, _| requests::release(book, sight, now, &user(1), high))
        .unwrap();
    lab.pass(80);
    assert_eq!(
        lab.state(low),
        (RequestState::Ending, Some(EndReason::Idle))
    );
    lab.give_to_guest("render", lab.device(low));
    lab.pass(300);
    assert_eq!(
        (lab.state(low), lab.commands()),
        ((RequestState::Holding, None), vec!["/notify"; 2])
    );
}

#[test]
fn a_request_whose_victim_is_overdue_evicts_no_other() {
    let mut lab = t4("");
    lab.detaches = false;
    let holds = ["a", "b"].map(|guest| {
        let id = lab.ask(0, order("T4-8Q", 1, 9000));
        lab.give_to_guest(guest, lab.device(id));
        id
    });
    lab.ask(1, evicting("T4-8Q"));
    lab.pass(600);
    assert_eq!(
        holds.map(|id| lab.state(id).0),
        [RequestState::Holding, RequestState::Overdue]
    );
}

#[test]
fn the_head_s_own_backfill_leaves_it_its_quota_and_an_estimate_waits_for_room_too() {
    let mut lab = Lab::ready(
        Rig::new(&["t4", "t4"], DriverInterface::Mdev, DriverBranch::R580),
        "grace = 0\nquota.memory_gb = 16",
    );
    let (short, long) = (
        lab.ask(1, order("T4-16Q", 1, 100)),
        lab.ask(2, order("T4-4Q", 1, 5000)),
    );
    let head = lab.ask(0, order("T4-16Q", 300, 9000));
    let (lasting, brief) = (
        lab.ask(0, order("T4-4Q", 1, 9000)),
        lab.ask(0, order("T4-4Q", 1, 50)),
    );
    assert_eq!(
        [lasting, brief].map(|id| lab.state(id).0),
        [RequestState::Queued; 2]
    );
    lab.pass(110);
    assert_eq!(
        [short, head].map(|id| lab.state(id).0),
        [RequestState::Ended, RequestState::Holding]
    );

    lab.ask(1, order("T4-4Q", 1, 60));
    let whole = lab.ask(1, order("T4-16Q", 2, 60));
    assert_eq!(
        lab.snapshot().estimates.get(whole).unwrap().start,
        lab.request(long).expires()
    );
}

#[test]
fn an_empty_gpu_that_is_in_the_right_mode_is_taken_and_one_with_a_fatal_xid_is_not() {
    let mut lab = Lab::ready(
        Rig::new(&["a100-80gb"; 2], DriverInterface::Mdev, DriverBranch::R580),
        "grace = 0",
    );
    let gpu_of = |lab: &Lab, id| lab.partition(&ObjectName::of_request(id)).devices[0].gpu;
    let [_, mig] = ["A100D-20C", "A100D-2-20C"].map(|kind| lab.ask(0, order(kind, 1, 10)));
    let in_mig_mode = gpu_of(&lab, mig);
    lab.pass(60);
    let again = lab.ask(0, order("A100D-2-20C", 1, 9000));
    assert_eq!(
        (gpu_of(&lab, again), in_mig_mode),
        (lab.gpus[1], lab.gpus[1])
    );

    lab.give_to_guest("render", lab.device(again));
    lab.rig
        .edit(|state| state.report_xid(in_mig_mode, None, 79));
    lab.pass(0);
    let next = lab.ask(1, order("A100D-2-20C", 1, 9000));
    assert_eq!(gpu_of(&lab, next), lab.gpus[0]);
}

#[test]
fn a_reset_that_an_unseen_holder_refuses_in_the_grace_period_is_not_tried_over_and_over() {
    let mut lab = t4("");
    let id = lab.ask(0, order("T4-16Q", 101, 60));
    lab.pass(70);
    lab.rig.hold_unseen(lab.device(id));
    lab.rig.edit(|state| state.report_xid(first(), None, 94));
    lab.pass(100);
    assert_eq!(lab.state(id).0, RequestState::Overdue);
}
