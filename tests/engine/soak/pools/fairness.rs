//! Tests of clock jumps, overdue holds and the right to evict, each with fixed steps.

use std::time::Duration;

use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::pool::requests::{self, RequestSpec};
use vgpuctl_agent::view::request_resource;
use vgpuctl_core::config::LocalAccount;
use vgpuctl_core::model::{EndReason, RequestState};
use vgpuctl_sim::{DriverBranch, SimDriverInterface};

use super::holds::request_spec;
use super::{PoolHarness, user};
use crate::SimTestRig;

const HOUR: u64 = 3600;

impl PoolHarness {
    fn step_clock(&self, seconds: u64, is_back: bool) {
        self.rig
            .edit_sim(|state| state.step_clock(Duration::from_secs(seconds), is_back));
    }

    fn request_problem_codes(&self, id: u64) -> Vec<String> {
        let resource = request_resource(&self.request(id), &self.snapshot());
        resource
            .problems
            .into_iter()
            .map(|problem| problem.code.name().to_owned())
            .collect()
    }

    fn pool_problem_codes(&self) -> Vec<String> {
        vgpuctl_agent::pool::pool_problems(&self.snapshot())
            .into_iter()
            .map(|problem| problem.code.name().to_owned())
            .collect()
    }
}

#[test]
fn a_hold_lasts_its_time_whichever_way_the_clock_jumps_and_whether_or_not_the_daemon_runs() {
    for (is_back, restarts) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "grace = 30");
        let hold = harness.submit_and_wait(0, request_spec("T4-16Q", 101, 2 * HOUR));
        harness.advance(HOUR);
        harness.step_clock(3 * HOUR, is_back);
        if restarts {
            let started = harness.start();
            harness.assert_no_violation(started);
        }
        harness.advance(HOUR - 10);
        assert_eq!(harness.request_state(hold).0, RequestState::Holding);
        assert!(
            harness
                .request(hold)
                .expires()
                .unwrap()
                .since(harness.shared_state.now())
                <= Duration::from_secs(10)
        );
        harness.advance(15);
        harness.step_clock(3 * HOUR, is_back);
        harness.advance(15);
        assert_eq!(harness.hook_commands(), ["/notify"]);
        harness.advance(15);
        assert_eq!(
            harness.request_state(hold),
            (RequestState::Ended, Some(EndReason::Expired))
        );
    }
}

#[test]
fn a_jump_makes_no_hold_idle() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "");
    let hold = harness.submit_and_wait(
        0,
        RequestSpec {
            idle_timeout: Some(Duration::from_secs(60)),
            ..request_spec("T4-16Q", 101, HOUR)
        },
    );
    for _ in 0..5 {
        harness.step_clock(20, false);
        harness.advance(10);
    }
    assert_eq!(harness.request_state(hold).0, RequestState::Holding);
    harness.advance(30);
    assert_eq!(harness.request_state(hold).1, Some(EndReason::Idle));
}

#[test]
fn a_hardware_clock_that_is_wrong_at_boot_and_then_corrected_ends_no_hold() {
    for is_behind in [false, true] {
        let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "grace = 0");
        let hold = harness.submit_and_wait(0, request_spec("T4-16Q", 101, 2 * HOUR));
        harness.forget_hold_starts();
        harness.step_clock(3 * HOUR, is_behind);
        harness.boot_without_known_state();
        harness.advance(200);
        harness.step_clock(3 * HOUR, !is_behind);
        harness.advance(2 * HOUR - 300);
        assert!(
            harness.request_state(hold).0 == RequestState::Holding
                && !harness.hook_commands().contains(&"/stop")
        );
        harness.advance(200);
        assert_eq!(harness.request_state(hold).0, RequestState::Ended);
    }
}

#[test]
fn an_overdue_hold_keeps_its_owner_s_requests_from_starting_and_nobody_else_s() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "grace = 0");
    harness.stop_deletes_guests = false;
    let overdue = harness.submit_and_wait(0, request_spec("T4-4Q", 101, 60));
    harness.give_to_guest("render", harness.device(overdue));
    harness.advance(100);
    let [same_owner, other_owner] =
        [0, 1].map(|by| harness.submit_and_wait(by, request_spec("T4-4Q", 101, HOUR)));
    assert_eq!(
        [overdue, same_owner, other_owner].map(|id| harness.request_state(id).0),
        [
            RequestState::Overdue,
            RequestState::Queued,
            RequestState::Holding
        ]
    );
    assert_eq!(
        (
            harness.request_problem_codes(same_owner),
            harness.pool_problem_codes()
        ),
        (vec!["owner-overdue".into()], vec!["hold-overdue".into()])
    );
    harness.rig.delete_guest("render");
    harness.advance(20);
    assert_eq!(
        (
            harness.request_state(same_owner).0,
            harness.pool_problem_codes()
        ),
        (RequestState::Holding, vec![])
    );
}

#[test]
fn a_share_ends_with_the_quota_s_duration_and_a_container_that_stays_bars_its_owner() {
    let mut harness = PoolHarness::started(
        SimTestRig::new(&["t4"], SimDriverInterface::Compute, DriverBranch::R580),
        "quota.duration = 100",
    );
    for (by, name) in [(0, "kept"), (1, "unused"), (3, "administrator-s")] {
        harness.create_share(by, name, None).unwrap();
    }
    harness.start_container("kept").unwrap();
    harness.advance(120);
    assert_eq!(
        (
            harness.snapshot().state.partitions.len(),
            harness.pool_problem_codes()
        ),
        (2, vec!["share-overdue".into()])
    );
    assert!(
        harness.start_container("kept").is_err() && harness.create_share(0, "more", None).is_err()
    );
    harness
        .rig
        .edit_sim(|state| state.stop_processes(|process| process.container.is_some()));
    harness.advance(20);
    harness.create_share(0, "more", None).unwrap();
}

#[test]
fn only_administrators_and_the_pool_s_evictors_evict() {
    let urgent = RequestSpec {
        may_evict: Some(true),
        ..request_spec("T4-16Q", 200, HOUR)
    };
    let ordinary = AuthenticatedUser {
        accounts: vec![LocalAccount::User("bob".into())],
        ..user(1)
    };
    let administrator = AuthenticatedUser {
        accounts: Vec::new(),
        ..user(3)
    };
    for (submitter, evicts) in [(ordinary, false), (administrator, true), (user(2), true)] {
        let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "users = ['bob']");
        let hold = harness.submit_and_wait(0, request_spec("T4-16Q", 101, HOUR));
        let id = harness
            .edit_state(|state, context, now, _| {
                requests::submit(state, context, now, &submitter, &urgent)
            })
            .unwrap();
        harness.advance(0);
        assert_eq!(
            harness.request_state(hold).1,
            evicts.then_some(EndReason::Evicted)
        );
        assert_eq!(
            harness
                .request_problem_codes(id)
                .contains(&"may-not-evict".into()),
            !evicts
        );
    }
}

#[test]
fn no_hold_is_evicted_that_ends_within_its_grace() {
    for (seconds, reason) in [(290, None), (310, Some(EndReason::Evicted))] {
        let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "grace = 300");
        let hold = harness.submit_and_wait(0, request_spec("T4-16Q", 101, seconds));
        harness.submit_and_wait(
            1,
            RequestSpec {
                may_evict: Some(true),
                ..request_spec("T4-16Q", 200, HOUR)
            },
        );
        assert_eq!(harness.request_state(hold).1, reason);
    }
}

#[test]
fn a_hold_is_spared_if_its_evictor_s_owner_becomes_overdue() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "grace = 300");
    harness.stop_deletes_guests = false;
    let overdue = harness.submit_and_wait(1, request_spec("T4-8Q", 101, 10));
    harness.give_to_guest("render", harness.device(overdue));
    let victim = harness.submit_and_wait(0, request_spec("T4-8Q", 101, HOUR));
    harness.advance(100);
    harness.submit_and_wait(
        1,
        RequestSpec {
            size: Some(2),
            may_evict: Some(true),
            ..request_spec("T4-8Q", 200, HOUR)
        },
    );
    assert_eq!(harness.request_state(victim).1, Some(EndReason::Evicted));
    harness.advance(400);
    assert_eq!(
        (
            harness.request_state(overdue).0,
            harness.request_state(victim).0
        ),
        (RequestState::Overdue, RequestState::Holding)
    );
}
