//! Tests of requests and holds, each with fixed steps.

use std::time::Duration;

use vgpuctl_agent::pool::requests::{self, RequestSpec};
use vgpuctl_core::model::{DeviceRef, EndReason, ObjectName, RequestState};
use vgpuctl_sim::{DriverBranch, FaultEffect, SimDriverInterface, SimDriverOperation, SimWorkload};

use super::{PoolHarness, user};
use crate::soak::events::Crash;
use crate::{SimTestRig, first_gpu};

pub fn request_spec(type_name: &str, priority: u32, seconds: u64) -> RequestSpec {
    let type_name = Some(type_name.into());
    let duration = Some(Duration::from_secs(seconds));
    RequestSpec {
        type_name,
        priority: Some(priority),
        duration,
        ..RequestSpec::default()
    }
}

fn t4_pool(pool_keys: &str) -> PoolHarness {
    PoolHarness::started(
        SimTestRig::with_gpu("t4"),
        &format!("grace = 30\n{pool_keys}"),
    )
}

impl PoolHarness {
    pub(super) fn submit_and_wait(&mut self, by: u32, spec: RequestSpec) -> u64 {
        let id = self.submit(by, &spec).unwrap();
        self.advance(0);
        id
    }

    pub(super) fn request_state(&self, id: u64) -> (RequestState, Option<EndReason>) {
        let request = self.request(id);
        (request.phase, request.ending.map(|ending| ending.reason))
    }

    pub(super) fn device(&self, id: u64) -> DeviceRef {
        self.partition(&ObjectName::of_request(id)).devices[0].device_ref()
    }

    pub(super) fn give_to_guest(&self, name: &str, device: DeviceRef) {
        self.rig.start_guest(name, device);
        self.environment.lock().guests.insert(name.into(), 0);
    }

    /// Returns the program of each hook that has run.
    pub(super) fn hook_commands(&self) -> Vec<&str> {
        self.trace
            .log
            .iter()
            .filter(|line| line.contains(" run "))
            .map(|line| line.rsplit(' ').next().unwrap())
            .collect()
    }
}

#[test]
fn a_hold_expires_by_notice_grace_and_stop_and_the_next_starts_when_it_was_told() {
    let mut harness = t4_pool("");
    let holder = harness.submit_and_wait(0, request_spec("T4-16Q", 101, 600));
    let next = harness.submit_and_wait(1, request_spec("T4-16Q", 101, 600));
    let device = harness.device(holder);
    let estimate = harness
        .snapshot()
        .estimates
        .get(next)
        .unwrap()
        .start
        .unwrap();
    harness.give_to_guest("render", device);
    harness.advance(599);
    assert_eq!(
        (harness.request_state(holder), harness.hook_commands()),
        ((RequestState::Holding, None), vec![])
    );
    harness.advance(30);
    assert_eq!(
        (harness.request_state(holder), harness.hook_commands()),
        (
            (RequestState::Ending, Some(EndReason::Expired)),
            vec!["/notify"]
        )
    );
    harness.advance(1);
    assert_eq!(
        (harness.request_state(holder).0, harness.hook_commands()),
        (RequestState::Ended, vec!["/notify", "/stop"])
    );
    assert!(harness.request(next).started.unwrap().since(estimate) < Duration::from_secs(5));
    assert_ne!(
        harness.device(next),
        device,
        "the last guest's XML would start on it"
    );
}

#[test]
fn a_hold_whose_guest_only_shuts_off_is_overdue_and_keeps_its_device() {
    let mut harness = t4_pool("");
    harness.stop_deletes_guests = false;
    let holder = harness.submit_and_wait(0, request_spec("T4-16Q", 101, 60));
    let next = harness.submit_and_wait(1, request_spec("T4-16Q", 300, 60));
    harness.give_to_guest("render", harness.device(holder));
    harness.advance(100);
    harness.rig.stop_guest("render");
    harness.advance(300);
    assert_eq!(
        (
            harness.request_state(holder).0,
            harness.request_state(next).0
        ),
        (RequestState::Overdue, RequestState::Queued)
    );
    assert_eq!(
        (
            harness.rig.devices(first_gpu()),
            harness.snapshot().estimates.get(next).unwrap().start
        ),
        (vec![harness.device(holder)], None)
    );
    assert_eq!(harness.hook_commands(), ["/notify", "/stop", "/stop"]);
    harness.rig.delete_guest("render");
    let waited = harness.wait(10);
    harness.assert_no_violation(waited);
    assert_eq!(
        (
            harness.request_state(holder).0,
            harness.request_state(next).0
        ),
        (RequestState::Ended, RequestState::Holding)
    );
}

#[test]
fn an_evicted_request_goes_back_to_the_queue_up_to_the_cap() {
    let mut harness = t4_pool("max_requeues = 1");
    let low = harness.submit_and_wait(
        0,
        RequestSpec {
            requeue_on_failure: Some(true),
            ..request_spec("T4-16Q", 10, 9000)
        },
    );
    let equal = harness.submit_and_wait(
        1,
        RequestSpec {
            may_evict: Some(true),
            ..request_spec("T4-16Q", 10, 60)
        },
    );
    harness.advance(100);
    assert_eq!(harness.request_state(low), (RequestState::Holding, None));
    harness
        .edit_state(|state, context, _, _| {
            requests::set_priority(state, context, &user(1), equal, 11)
        })
        .unwrap();
    harness.advance(30);
    assert_eq!(
        (harness.request_state(low).0, harness.request_state(equal).0),
        (RequestState::Queued, RequestState::Holding)
    );
    harness.advance(100);
    assert_eq!(harness.request_state(low).0, RequestState::Holding);
    let high = harness.submit_and_wait(
        1,
        RequestSpec {
            may_evict: Some(true),
            ..request_spec("T4-1Q", 300, 60)
        },
    );
    harness.advance(30);
    assert_eq!(
        (harness.request_state(low), harness.request_state(high).0),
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
        let mut harness = PoolHarness::started(SimTestRig::with_gpu(model), "");
        let id = harness.submit_and_wait(
            0,
            RequestSpec {
                idle_timeout: Some(Duration::from_secs(60)),
                ..request_spec(type_name, 1, 9000)
            },
        );
        harness.give_to_guest("render", harness.device(id));
        if let Some(work) = work {
            harness
                .rig
                .edit_sim(|state| state.set_guest_workload("render", work))
                .unwrap();
        }
        harness.rig.edit_sim(|state| state.nvml_broken = !has_nvml);
        harness.advance(120);
        assert_eq!(
            harness.request_state(id).1 == Some(EndReason::Idle),
            is_idle,
            "{model} {work:?} {has_nvml}"
        );
    }
}

#[test]
fn the_idle_time_begins_again_with_the_daemon_and_the_hold_s_own_time_does_not() {
    let mut harness = t4_pool("");
    let idle = harness.submit_and_wait(
        0,
        RequestSpec {
            idle_timeout: Some(Duration::from_secs(60)),
            ..request_spec("T4-4Q", 1, 9000)
        },
    );
    let short = harness.submit_and_wait(0, request_spec("T4-4Q", 1, 90));
    harness.advance(50);
    let restarted = harness.recover_from(Crash::PowerLoss(1));
    harness.assert_no_violation(restarted);
    harness.advance(50);
    assert_eq!(
        (
            harness.request_state(idle).1,
            harness.request_state(short).1
        ),
        (None, Some(EndReason::Expired))
    );
    harness.advance(30);
    assert_eq!(harness.request_state(idle).1, Some(EndReason::Idle));
}

#[test]
fn a_request_whose_device_cannot_be_made_fails_or_is_tried_again() {
    let mut harness = t4_pool("max_requeues = 2");
    harness.rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::CreateVgpu,
        first_gpu(),
        None,
    );
    let again = || RequestSpec {
        requeue_on_failure: Some(true),
        ..request_spec("T4-4Q", 1, 9000)
    };
    let once = harness.submit_and_wait(0, request_spec("T4-4Q", 1, 9000));
    let thrice = harness.submit_and_wait(0, again());
    harness.advance(60);
    for (id, requeues) in [(once, 0), (thrice, 2)] {
        assert_eq!(
            (harness.request_state(id), harness.request(id).requeues),
            ((RequestState::Ended, Some(EndReason::Failed)), requeues)
        );
        assert!(!harness.request(id).errors.is_empty());
    }
    let lucky = harness.submit_and_wait(0, again());
    harness.rig.edit_sim(|state| state.faults.clear());
    harness.advance(10);
    assert_eq!(
        (
            harness.request_state(lucky).0,
            harness.request(lucky).errors
        ),
        (RequestState::Holding, vec![])
    );
}

#[test]
fn a_user_at_the_quota_waits_and_holds_up_nobody() {
    let mut harness =
        t4_pool("quota = { devices = 1, requests = 2, priority = 200, duration = '1h' }");
    let first_own = harness.submit_and_wait(0, request_spec("T4-4Q", 200, 60));
    let second = harness.submit_and_wait(0, request_spec("T4-4Q", 200, 60));
    let other = harness.submit_and_wait(1, request_spec("T4-4Q", 1, 3600));
    assert_eq!(
        [first_own, second, other].map(|id| harness.request_state(id).0),
        [
            RequestState::Holding,
            RequestState::Queued,
            RequestState::Holding
        ]
    );
    for (by, spec, code) in [
        (0, request_spec("T4-4Q", 1, 60), "too-many"),
        (2, request_spec("T4-4Q", 201, 60), "over-quota"),
        (2, request_spec("T4-4Q", 1, 3601), "over-quota"),
        (
            2,
            RequestSpec {
                size: Some(2),
                ..request_spec("T4-4Q", 1, 60)
            },
            "over-quota",
        ),
    ] {
        assert_eq!(harness.submit(by, &spec).unwrap_err()[0].code.name(), code);
    }
    harness.advance(90);
    assert_eq!(harness.request_state(second).0, RequestState::Holding);
}

#[test]
fn a_holder_that_no_observation_finds_makes_a_hold_overdue_too() {
    let mut harness = t4_pool("");
    let id = harness.submit_and_wait(0, request_spec("T4-16Q", 101, 60));
    harness.rig.start_hidden_holder(harness.device(id));
    harness.advance(1000);
    assert_eq!(
        (
            harness.request_state(id).0,
            harness.rig.devices(first_gpu())
        ),
        (RequestState::Overdue, vec![harness.device(id)])
    );
    harness.rig.edit_sim(|state| state.stop_processes(|_| true));
    harness.advance(310);
    assert_eq!(harness.request_state(id).0, RequestState::Ended);
}

fn evicting(type_name: &str) -> RequestSpec {
    RequestSpec {
        may_evict: Some(true),
        ..request_spec(type_name, 300, 600)
    }
}

#[test]
fn a_hold_is_spared_if_its_evictor_has_gone_or_its_guest_is_at_work_again() {
    let mut harness = t4_pool("");
    let low = harness.submit_and_wait(
        0,
        RequestSpec {
            idle_timeout: Some(Duration::from_secs(60)),
            ..request_spec("T4-16Q", 1, 9000)
        },
    );
    let high = harness.submit_and_wait(1, evicting("T4-16Q"));
    assert_eq!(
        harness.request_state(low),
        (RequestState::Ending, Some(EndReason::Evicted))
    );
    harness
        .edit_state(|state, context, now, _| requests::release(state, context, now, &user(1), high))
        .unwrap();
    harness.advance(80);
    assert_eq!(
        harness.request_state(low),
        (RequestState::Ending, Some(EndReason::Idle))
    );
    harness.give_to_guest("render", harness.device(low));
    harness.advance(300);
    assert_eq!(
        (harness.request_state(low), harness.hook_commands()),
        ((RequestState::Holding, None), vec!["/notify"; 2])
    );
}

#[test]
fn a_request_whose_victim_is_overdue_evicts_no_other() {
    let mut harness = t4_pool("");
    harness.stop_deletes_guests = false;
    let holds = ["a", "b"].map(|guest| {
        let id = harness.submit_and_wait(0, request_spec("T4-8Q", 1, 9000));
        harness.give_to_guest(guest, harness.device(id));
        id
    });
    harness.submit_and_wait(1, evicting("T4-8Q"));
    harness.advance(600);
    assert_eq!(
        holds.map(|id| harness.request_state(id).0),
        [RequestState::Holding, RequestState::Overdue]
    );
}

#[test]
fn the_head_s_own_backfill_leaves_it_its_quota_and_an_estimate_waits_for_room_too() {
    let mut harness = PoolHarness::started(
        SimTestRig::new(&["t4", "t4"], SimDriverInterface::Mdev, DriverBranch::R580),
        "grace = 0\nquota.memory_gb = 16",
    );
    let short = harness.submit_and_wait(1, request_spec("T4-16Q", 1, 100));
    let long = harness.submit_and_wait(2, request_spec("T4-4Q", 1, 5000));
    let head = harness.submit_and_wait(0, request_spec("T4-16Q", 300, 9000));
    let lasting = harness.submit_and_wait(0, request_spec("T4-4Q", 1, 9000));
    let brief = harness.submit_and_wait(0, request_spec("T4-4Q", 1, 50));
    assert_eq!(
        [lasting, brief].map(|id| harness.request_state(id).0),
        [RequestState::Queued; 2]
    );
    harness.advance(110);
    assert_eq!(
        [short, head].map(|id| harness.request_state(id).0),
        [RequestState::Ended, RequestState::Holding]
    );

    harness.submit_and_wait(1, request_spec("T4-4Q", 1, 60));
    let whole = harness.submit_and_wait(1, request_spec("T4-16Q", 2, 60));
    assert_eq!(
        harness.snapshot().estimates.get(whole).unwrap().start,
        harness.request(long).expires()
    );
}

#[test]
fn an_empty_gpu_that_is_in_the_right_mode_is_taken_and_one_with_a_fatal_xid_is_not() {
    let mut harness = PoolHarness::started(
        SimTestRig::new(
            &["a100-80gb"; 2],
            SimDriverInterface::Mdev,
            DriverBranch::R580,
        ),
        "grace = 0",
    );
    let gpu_of =
        |harness: &PoolHarness, id| harness.partition(&ObjectName::of_request(id)).devices[0].gpu;
    let [_, mig] = ["A100D-20C", "A100D-2-20C"]
        .map(|type_name| harness.submit_and_wait(0, request_spec(type_name, 1, 10)));
    let in_mig_mode = gpu_of(&harness, mig);
    harness.advance(60);
    let again = harness.submit_and_wait(0, request_spec("A100D-2-20C", 1, 9000));
    assert_eq!(
        (gpu_of(&harness, again), in_mig_mode),
        (harness.gpus[1], harness.gpus[1])
    );

    harness.give_to_guest("render", harness.device(again));
    harness
        .rig
        .edit_sim(|state| state.report_xid(in_mig_mode, None, 79));
    harness.advance(0);
    let next = harness.submit_and_wait(1, request_spec("A100D-2-20C", 1, 9000));
    assert_eq!(gpu_of(&harness, next), harness.gpus[0]);
}

#[test]
fn a_reset_that_an_unseen_holder_refuses_in_the_grace_period_is_not_tried_over_and_over() {
    let mut harness = t4_pool("");
    let id = harness.submit_and_wait(0, request_spec("T4-16Q", 101, 60));
    harness.advance(70);
    harness.rig.start_hidden_holder(harness.device(id));
    harness
        .rig
        .edit_sim(|state| state.report_xid(first_gpu(), None, 94));
    harness.advance(100);
    assert_eq!(harness.request_state(id).0, RequestState::Overdue);
}
