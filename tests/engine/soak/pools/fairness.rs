//! The clock, overdue holds and the right to evict, each story written out.

use std::time::Duration;

use vgpuctl_agent::pool::User;
use vgpuctl_agent::pool::requests::{self, RequestSpec};
use vgpuctl_agent::view::request_resource;
use vgpuctl_core::config::LocalAccount;
use vgpuctl_core::model::{EndReason, RequestState};
use vgpuctl_sim::{DriverBranch, DriverInterface};

use super::holds::order;
use super::{Lab, user};
use crate::Rig;

const HOUR: u64 = 3600;

impl Lab {
    fn step_clock(&self, seconds: u64, is_back: bool) {
        self.rig
            .edit(|state| state.step_clock(Duration::from_secs(seconds), is_back));
    }

    fn warnings(&self, id: u64) -> Vec<String> {
        let shown = request_resource(&self.request(id), &self.snapshot());
        shown
            .problems
            .into_iter()
            .map(|problem| problem.code.name().to_owned())
            .collect()
    }

    fn troubles(&self) -> Vec<String> {
        vgpuctl_agent::pool::pool_problems(&self.snapshot())
            .into_iter()
            .map(|problem| problem.code.name().to_owned())
            .collect()
    }
}

#[test]
fn a_hold_lasts_its_time_whichever_way_the_clock_jumps_and_whether_or_not_the_daemon_runs() {
    for (is_back, restarts) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut lab = Lab::ready(Rig::of("t4"), "grace = 30");
        let hold = lab.ask(0, order("T4-16Q", 101, 2 * HOUR));
        lab.pass(HOUR);
        lab.step_clock(3 * HOUR, is_back);
        if restarts {
            let started = lab.start();
            lab.expect(started);
        }
        lab.pass(HOUR - 10);
        assert_eq!(lab.state(hold).0, RequestState::Holding);
        assert!(
            lab.request(hold).expires().unwrap().since(lab.desk.now()) <= Duration::from_secs(10)
        );
        lab.pass(15);
        lab.step_clock(3 * HOUR, is_back);
        lab.pass(15);
        assert_eq!(lab.commands(), ["/notify"]);
        lab.pass(15);
        assert_eq!(
            lab.state(hold),
            (RequestState::Ended, Some(EndReason::Expired))
        );
    }
}

#[test]
fn a_jump_makes_no_hold_idle() {
    let mut lab = Lab::ready(Rig::of("t4"), "");
    let hold = lab.ask(
        0,
        RequestSpec {
            idle_timeout: Some(Duration::from_secs(60)),
            ..order("T4-16Q", 101, HOUR)
        },
    );
    for _ in 0..5 {
        lab.step_clock(20, false);
        lab.pass(10);
    }
    assert_eq!(lab.state(hold).0, RequestState::Holding);
    lab.pass(30);
    assert_eq!(lab.state(hold).1, Some(EndReason::Idle));
}

#[test]
fn a_hardware_clock_that_is_wrong_at_boot_and_then_corrected_ends_no_hold() {
    for is_behind in [false, true] {
        let mut lab = Lab::ready(Rig::of("t4"), "grace = 0");
        let hold = lab.ask(0, order("T4-16Q", 101, 2 * HOUR));
        lab.forget_beginnings();
        lab.step_clock(3 * HOUR, is_behind);
        lab.boot_afresh();
        lab.pass(200);
        lab.step_clock(3 * HOUR, !is_behind);
        lab.pass(2 * HOUR - 300);
        assert!(lab.state(hold).0 == RequestState::Holding && !lab.commands().contains(&"/stop"));
        lab.pass(200);
        assert_eq!(lab.state(hold).0, RequestState::Ended);
    }
}

#[test]
fn an_overdue_hold_keeps_its_owner_s_requests_from_starting_and_nobody_else_s() {
    let mut lab = Lab::ready(Rig::of("t4"), "grace = 0");
    lab.detaches = false;
    let overdue = lab.ask(0, order("T4-4Q", 101, 60));
    lab.give_to_guest("render", lab.device(overdue));
    lab.pass(100);
    let [own, others] = [0, 1].map(|by| lab.ask(by, order("T4-4Q", 101, HOUR)));
    assert_eq!(
        [overdue, own, others].map(|id| lab.state(id).0),
        [
            RequestState::Overdue,
            RequestState::Queued,
            RequestState::Holding
        ]
    );
    assert_eq!(
        (lab.warnings(own), lab.troubles()),
        (vec!["owner-overdue".into()], vec!["hold-overdue".into()])
    );
    lab.rig.delete_guest("render");
    lab.pass(20);
    assert_eq!(
        (lab.state(own).0, lab.troubles()),
        (RequestState::Holding, vec![])
    );
}

#[test]
fn a_share_ends_with_the_quota_s_duration_and_a_container_that_stays_bars_its_owner() {
    let mut lab = Lab::ready(
        Rig::new(&["t4"], DriverInterface::Compute, DriverBranch::R580),
        "quota.duration = 100",
    );
    for (by, name) in [(0, "kept"), (1, "unused"), (3, "administrator-s")] {
        lab.share(by, name, None).unwrap();
    }
    lab.start_container("kept").unwrap();
    lab.pass(120);
    assert_eq!(
        (lab.snapshot().state.partitions.len(), lab.troubles()),
        (2, vec!["share-overdue".into()])
    );
    assert!(lab.start_container("kept").is_err() && lab.share(0, "more", None).is_err());
    lab.rig
        .edit(|state| state.stop_processes(|process| process.container.is_some()));
    lab.pass(20);
    lab.share(0, "more", None).unwrap();
}

#[test]
fn only_administrators_and_the_pool_s_evictors_evict() {
    let urgent = RequestSpec {
        may_evict: Some(true),
        ..order("T4-16Q", 200, HOUR)
    };
    let ordinary = User {
        accounts: vec![LocalAccount::User("bob".into())],
        ..user(1)
    };
    let administrator = User {
        accounts: Vec::new(),
        ..user(3)
    };
    for (asker, evicts) in [(ordinary, false), (administrator, true), (user(2), true)] {
        let mut lab = Lab::ready(Rig::of("t4"), "users = ['bob']");
        let hold = lab.ask(0, order("T4-16Q", 101, HOUR));
        let id = lab
            .at_desk(|book, sight, now, _| requests::submit(book, sight, now, &asker, &urgent))
            .unwrap();
        lab.pass(0);
        assert_eq!(lab.state(hold).1, evicts.then_some(EndReason::Evicted));
        assert_eq!(lab.warnings(id).contains(&"may-not-evict".into()), !evicts);
    }
}

#[test]
fn no_hold_is_evicted_that_ends_within_its_grace() {
    for (seconds, reason) in [(290, None), (310, Some(EndReason::Evicted))] {
        let mut lab = Lab::ready(Rig::of("t4"), "grace = 300");
        let hold = lab.ask(0, order("T4-16Q", 101, seconds));
        lab.ask(
            1,
            RequestSpec {
                may_evict: Some(true),
                ..order("T4-16Q", 200, HOUR)
            },
        );
        assert_eq!(lab.state(hold).1, reason);
    }
}

#[test]
fn a_hold_is_spared_if_its_evictor_s_owner_becomes_overdue() {
    let mut lab = Lab::ready(Rig::of("t4"), "grace = 300");
    lab.detaches = false;
    let overdue = lab.ask(1, order("T4-8Q", 101, 10));
    lab.give_to_guest("render", lab.device(overdue));
    let victim = lab.ask(0, order("T4-8Q", 101, HOUR));
    lab.pass(100);
    lab.ask(
        1,
        RequestSpec {
            size: Some(2),
            may_evict: Some(true),
            ..order("T4-8Q", 200, HOUR)
        },
    );
    assert_eq!(lab.state(victim).1, Some(EndReason::Evicted));
    lab.pass(400);
    assert_eq!(
        (lab.state(overdue).0, lab.state(victim).0),
        (RequestState::Overdue, RequestState::Holding)
    );
}
