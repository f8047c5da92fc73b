//! The invariants of bookings and extensions, and tests of them with fixed steps.

use std::collections::BTreeMap;
use std::time::Duration;

use vgpuctl_agent::pool::requests::{self, RequestSpec};
use vgpuctl_agent::pool::{DeviceRequirements, PoolRequest, extension, partitions};
use vgpuctl_agent::view::request_resource;
use vgpuctl_core::model::{EndReason, Problem, ProblemCode, RequestState, WallTime};
use vgpuctl_host::KernelAccess;
use vgpuctl_sim::{DriverBranch, SimDriverInterface};

use super::holds::request_spec;
use super::{PoolHarness, user};
use crate::SimTestRig;
use crate::soak::events::Crash;
use crate::soak::violation::{CheckResult, require};

const HOUR: u64 = 3600;
/// A booking's devices take some time to make.
const START_TIME: Duration = Duration::from_secs(60);

impl PoolHarness {
    pub(super) fn after(&self, seconds: u64) -> WallTime {
        self.shared_state.now() + Duration::from_secs(seconds)
    }

    pub(super) fn extend(&mut self, by: u32, id: u64, seconds: u64) -> Result<(), Vec<Problem>> {
        self.edit_state(|state, context, now, _| {
            extension::extend(
                state,
                context,
                now,
                &user(by),
                id,
                Duration::from_secs(seconds),
            )
        })
    }

    fn promised_starts(&self) -> BTreeMap<u64, WallTime> {
        let snapshot = self.snapshot();
        let promise = |request: &PoolRequest| {
            let estimate = snapshot
                .estimates
                .get(request.id)
                .filter(|estimate| estimate.is_promised)?;
            Some((request.id, estimate.start?))
        };
        snapshot
            .state
            .requests
            .queued()
            .filter_map(promise)
            .collect()
    }

    /// Makes a booking or an extension, and in a calm scenario checks that every promised start stays.
    pub(super) fn keeping_promises(
        &mut self,
        counter: &'static str,
        change: impl FnOnce(&mut Self) -> bool,
    ) -> CheckResult {
        if self.is_calm {
            self.notify_daemon()?;
        }
        let before = self.promised_starts();
        if !change(self) {
            return Ok(());
        }
        self.count(counter);
        if !self.is_calm {
            return Ok(());
        }
        self.wait(0)?;
        let after = self.promised_starts();
        let is_kept = |(id, time): (&u64, &WallTime)| {
            self.request(*id).phase != RequestState::Queued
                || after
                    .get(id)
                    .is_some_and(|later| *later <= (*time).max(self.shared_state.now()))
        };
        require(
            before.iter().all(is_kept),
            "no promised start is delayed",
            || format!("{before:?}\n{after:?}"),
        )
    }

    /// No booking starts early. With no fault, none starts late or gets less than its time.
    pub(super) fn check_booking(
        &mut self,
        earlier: &PoolRequest,
        request: &PoolRequest,
        now: WallTime,
    ) -> CheckResult {
        let Some(start) = earlier.scheduling.start_at.filter(|_| earlier.is_booking()) else {
            return Ok(());
        };
        let detail = || format!("at {now}: {request:?}");
        if request.has_devices() {
            self.count("bookings that started");
            require(now >= start, "no booking starts early", detail)?;
        }
        // A request that could evict the booking's hold may take its room before it starts.
        let outranks = |other: &PoolRequest| {
            other.scheduling.may_evict
                && other.scheduling.priority > request.scheduling.priority
                && other.owner != request.owner
                && other.ended.is_none_or(|ended| ended >= request.submitted)
        };
        if self.snapshot().state.requests.values().any(outranks) {
            self.outranked_bookings.insert(request.id);
        }
        if self.outranked_bookings.contains(&request.id) {
            return Ok(());
        }
        if self.is_calm && request.has_devices() {
            self.count("bookings that were checked to be in time");
        }
        let is_in_time =
            now <= start + START_TIME && request.scheduling.duration == earlier.scheduling.duration;
        require(
            !self.is_calm || is_in_time,
            "a booking starts at its time",
            detail,
        )
    }

    fn book(&mut self, by: u32, type_name: &str, from: u64, seconds: u64) -> Result<u64, Problem> {
        let spec = RequestSpec {
            start_at: Some(self.after(from)),
            ..request_spec(type_name, 101, seconds)
        };
        let id = self
            .submit(by, &spec)
            .map_err(|mut problems| problems.remove(0))?;
        self.advance(0);
        Ok(id)
    }

    fn extension_refusal(&mut self, by: u32, id: u64, seconds: u64) -> Option<ProblemCode> {
        let refusal = self
            .extend(by, id, seconds)
            .err()
            .map(|problems| problems[0].code);
        self.advance(0);
        refusal
    }
}

/// The handover is 60 s and the command's deadline.
fn t4_pool(pool_keys: &str) -> PoolHarness {
    let mut harness = PoolHarness::started(
        SimTestRig::with_gpu("t4"),
        &format!("grace = 30\ncommand_deadline = 40\n{pool_keys}"),
    );
    harness.is_calm = true;
    harness
}

#[test]
fn only_what_is_gone_in_time_starts_before_a_booking_whatever_its_priority() {
    let mut harness = t4_pool("");
    let start = harness.after(HOUR);
    let booking = harness.book(0, "T4-16Q", HOUR, HOUR).unwrap();
    let too_long = harness.submit_and_wait(3, request_spec("T4-4Q", 300, HOUR - 129));
    let short = harness.submit_and_wait(1, request_spec("T4-4Q", 1, HOUR - 130));
    let endless = partitions::PartitionSpec {
        name: "endless".parse().unwrap(),
        pool: None,
        devices: partitions::RequestedDevices::Matching(DeviceRequirements {
            size: 1,
            memory_gb: Some(1),
            ..Default::default()
        }),
        groups: 1,
        auto_reset: true,
        relocatable: false,
    };
    assert!(harness.create_partition(3, &endless).is_err());

    assert_eq!(
        [booking, too_long, short].map(|id| harness.request_state(id)),
        [
            (RequestState::Queued, None),
            (RequestState::Queued, None),
            (RequestState::Holding, None)
        ]
    );
    let free_again = start + Duration::from_secs(HOUR + 30);
    assert_eq!(
        harness.promised_starts(),
        [(booking, start), (too_long, free_again)].into()
    );

    let restarted = harness.recover_from(Crash::Kill);
    harness.assert_no_violation(restarted);
    harness.advance(2 * HOUR + 40);
    assert_eq!(
        [booking, too_long].map(|id| harness.request(id).started),
        [Some(start), Some(free_again)]
    );
}

#[test]
fn a_request_that_evicts_takes_the_room_of_as_few_lower_bookings_as_it_needs() {
    let mut harness = t4_pool("");
    let [kept, displaced] = [0, 1].map(|by| harness.book(by, "T4-8Q", HOUR, HOUR).unwrap());
    let evicting = |priority| RequestSpec {
        may_evict: Some(true),
        ..request_spec("T4-8Q", priority, 9 * HOUR)
    };
    let release = |harness: &mut PoolHarness, id| {
        harness
            .edit_state(|state, context, now, _| {
                requests::release(state, context, now, &user(3), id)
            })
            .unwrap();
        harness.advance(1);
    };
    let equal = harness.submit_and_wait(3, evicting(101));
    assert_eq!(harness.request_state(equal).0, RequestState::Queued);
    release(&mut harness, equal);

    let higher = harness.submit_and_wait(3, evicting(102));
    assert_eq!(harness.request_state(higher).0, RequestState::Holding);
    assert_eq!(
        Vec::from_iter(harness.promised_starts().into_keys()),
        [kept]
    );
    let at_risk = request_resource(&harness.request(displaced), &harness.snapshot());
    assert_eq!(at_risk.problems[0].code, ProblemCode::BookingAtRisk);
    release(&mut harness, higher);
    assert_eq!(
        Vec::from_iter(harness.promised_starts().into_keys()),
        [kept, displaced]
    );
}

#[test]
fn a_booking_does_not_take_back_lost_room_that_another_has_been_promised() {
    let mut harness = t4_pool("");
    let displaced = harness.book(0, "T4-16Q", 600, 5 * HOUR).unwrap();
    harness.submit_and_wait(3, whole_t4(250, None, 1));
    let later = harness.book(1, "T4-16Q", 2 * HOUR, HOUR).unwrap();
    harness.advance(2 * HOUR + 10);
    assert_eq!(
        [displaced, later].map(|id| harness.request_state(id).0),
        [RequestState::Queued, RequestState::Holding]
    );
}

#[test]
fn a_booking_keeps_its_room_while_sysfs_offers_none_of_its_type() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("gvt-g"), "grace = 30");
    let booking = harness.book(0, "GVTg_V5_4", 2 * HOUR, HOUR).unwrap();
    let filling = RequestSpec {
        size: Some(7),
        ..request_spec("GVTg_V5_8", 101, HOUR)
    };
    let hold = harness.submit_and_wait(1, filling);
    assert_eq!(harness.request_state(hold).0, RequestState::Holding);
    assert!(harness.promised_starts().contains_key(&booking));
}

fn two_t4_pool() -> PoolHarness {
    PoolHarness::started(
        SimTestRig::new(&["t4"; 2], SimDriverInterface::Mdev, DriverBranch::R580),
        "grace = 30",
    )
}

fn whole_t4(priority: u32, start_at: Option<WallTime>, hours: u64) -> RequestSpec {
    RequestSpec {
        start_at,
        may_evict: Some(priority == 250),
        ..request_spec("T4-16Q", priority, hours * HOUR)
    }
}

#[test]
fn a_request_that_evicts_spares_the_higher_booking_and_of_equals_the_older() {
    for priorities in [[200, 1], [1, 200], [101, 101]] {
        let mut harness = two_t4_pool();
        let start = Some(harness.after(HOUR));
        let ids =
            priorities.map(|priority| harness.submit_and_wait(0, whole_t4(priority, start, 1)));
        let evictor = harness.submit_and_wait(3, whole_t4(250, None, 5));
        assert_eq!(harness.request_state(evictor).0, RequestState::Holding);
        let spared = ids[usize::from(priorities[1] > priorities[0])];
        assert_eq!(
            Vec::from_iter(harness.promised_starts().into_keys()),
            [spared],
            "{priorities:?}"
        );
    }
}

#[test]
fn a_request_evicts_another_hold_if_a_higher_booking_follows_the_lowest() {
    let mut harness = two_t4_pool();
    let lowest = harness.submit_and_wait(0, whole_t4(50, None, 1));
    let other = harness.submit_and_wait(1, whole_t4(100, None, 10));
    let start = Some(harness.after(2 * HOUR));
    let booking = harness.submit_and_wait(2, whole_t4(280, start, 5));
    let evictor = harness.submit_and_wait(3, whole_t4(250, None, 5));
    harness.advance(60);
    assert_eq!(
        [lowest, other, evictor].map(|id| harness.request_state(id).0),
        [
            RequestState::Holding,
            RequestState::Ended,
            RequestState::Holding
        ]
    );
    assert!(harness.promised_starts().contains_key(&booking));
}

#[test]
fn by_default_a_user_books_eight_times_and_a_month_ahead() {
    let mut harness = t4_pool("");
    assert_eq!(
        harness.book(0, "T4-4Q", 721 * HOUR, 60).unwrap_err().code,
        ProblemCode::OverQuota
    );
    for day in 1..=8 {
        harness.book(0, "T4-4Q", day * 24 * HOUR, 60).unwrap();
    }
    assert_eq!(
        harness.book(0, "T4-4Q", HOUR, 60).unwrap_err().code,
        ProblemCode::TooMany
    );
    harness.book(1, "T4-4Q", 719 * HOUR, 60).unwrap();
}

#[test]
fn a_booking_that_finds_no_room_or_would_jump_the_queue_is_told_a_time_that_works() {
    let mut harness = t4_pool("");
    harness.submit_and_wait(0, request_spec("T4-16Q", 101, HOUR));
    assert_eq!(
        harness.book(1, "T4-4Q", HOUR + 129, 60).unwrap_err().code,
        ProblemCode::NoRoom
    );
    for _ in 0..2 {
        harness.submit_and_wait(2, request_spec("T4-16Q", 101, HOUR));
    }
    assert_eq!(
        harness.book(1, "T4-4Q", HOUR + 130, 60).unwrap_err().code,
        ProblemCode::ReservedForQueue
    );
    let refusal = harness.book(1, "T4-4Q", 2 * HOUR + 200, 60).unwrap_err();
    let later: WallTime = refusal
        .remedy
        .strip_prefix("it could start at ")
        .unwrap()
        .parse()
        .unwrap();
    let seconds = later.since(harness.after(0)).as_secs() + 1;
    assert!(
        (3 * HOUR + 190..3 * HOUR + 252).contains(&seconds),
        "{seconds}"
    );
    harness.book(1, "T4-4Q", seconds, 60).unwrap();
}

#[test]
fn bookings_that_follow_one_another_leave_the_rest_of_their_gpu_to_a_long_hold() {
    let mut harness = t4_pool("");
    for hour in 1..=4 {
        harness.book(0, "T4-8Q", hour * HOUR, HOUR / 2).unwrap();
    }
    let [first, second] =
        [1, 2].map(|by| harness.submit_and_wait(by, request_spec("T4-8Q", 101, 9 * HOUR)));
    assert_eq!(
        [first, second].map(|id| harness.request_state(id).0),
        [RequestState::Holding, RequestState::Queued]
    );
    harness.advance(5 * HOUR);
    assert_eq!(harness.trace.counters["bookings that started"], 4);
}

#[test]
fn the_quota_counts_what_is_booked_for_the_same_time() {
    let mut harness = t4_pool("quota = { devices = 1, duration = '3h', book_ahead = '1d' }");
    harness.book(0, "T4-4Q", 2 * HOUR, HOUR).unwrap();
    for from in [HOUR, 2 * HOUR + 60, 25 * HOUR] {
        assert_eq!(
            harness.book(0, "T4-4Q", from, HOUR).unwrap_err().code,
            ProblemCode::OverQuota,
            "{from}"
        );
    }
    let overlapping = harness.submit_and_wait(0, request_spec("T4-4Q", 101, 3 * HOUR));
    let hold = harness.submit_and_wait(0, request_spec("T4-4Q", 101, HOUR));
    assert_eq!(
        [overlapping, hold].map(|id| harness.request_state(id).0),
        [RequestState::Queued, RequestState::Holding]
    );
    assert_eq!(
        harness.extension_refusal(0, hold, HOUR),
        Some(ProblemCode::OverQuota)
    );
    let other = harness.submit_and_wait(1, request_spec("T4-4Q", 101, HOUR));
    assert_eq!(
        harness.extension_refusal(1, other, 2 * HOUR + 1),
        Some(ProblemCode::OverQuota)
    );
    assert_eq!(harness.extension_refusal(1, other, 2 * HOUR), None);
}

#[test]
fn a_booking_moves_off_a_cordoned_gpu_and_one_that_is_late_still_ends_as_booked() {
    let rig = SimTestRig::new(&["t4", "t4"], SimDriverInterface::Mdev, DriverBranch::R580);
    let mut harness = PoolHarness::started(rig, "grace = 30");
    let [moved, late, missed] = [(HOUR, 600), (2 * HOUR, HOUR), (4 * HOUR, 600)]
        .map(|(from, seconds)| harness.book(0, "T4-16Q", from, seconds).unwrap());
    let cordon = |harness: &mut PoolHarness, index: usize, wanted: bool| {
        vgpuctl_agent::reconcile::set_cordoned(
            &harness.rig.host,
            harness.gpus[index],
            wanted,
            &|_| {},
        )
        .unwrap();
    };
    assert_eq!(harness.request(moved).booked[0].gpu, harness.gpus[0]);
    cordon(&mut harness, 0, true);
    harness.advance(HOUR + 1);
    assert_eq!(
        harness
            .partition(&vgpuctl_core::model::ObjectName::of_request(moved))
            .devices[0]
            .gpu,
        harness.gpus[1]
    );

    cordon(&mut harness, 1, true);
    harness.advance(HOUR + 599);
    assert_eq!(
        harness.extension_refusal(0, late, 1),
        Some(ProblemCode::WrongState)
    );
    assert_eq!(
        request_resource(&harness.request(late), &harness.snapshot()).problems[0].code,
        ProblemCode::BookingAtRisk
    );
    cordon(&mut harness, 1, false);
    harness.advance(0);
    assert_eq!(
        harness.request(late).scheduling.duration,
        Duration::from_secs(HOUR - 600)
    );

    cordon(&mut harness, 1, true);
    harness.advance(0);
    assert_eq!(
        harness.extension_refusal(0, late, 1),
        Some(ProblemCode::WrongState)
    );
    harness.rig.sim.pause(Duration::from_secs(3 * HOUR));
    harness.advance(60);
    assert_eq!(
        harness.request(missed).errors[0].code,
        ProblemCode::BookingMissed
    );
}

#[test]
fn a_hold_is_extended_unless_that_delays_the_head_or_a_booking() {
    let mut harness = t4_pool("");
    let [short, long] = [(0, HOUR), (1, 2 * HOUR)]
        .map(|(by, seconds)| harness.submit_and_wait(by, request_spec("T4-8Q", 101, seconds)));
    let head = harness.submit_and_wait(2, request_spec("T4-16Q", 101, HOUR));
    assert_eq!(
        harness.extension_refusal(1, short, 1),
        Some(ProblemCode::NotFound)
    );
    assert_eq!(
        harness.extension_refusal(1, long, 1),
        Some(ProblemCode::ReservedForQueue)
    );
    assert_eq!(
        harness.extension_refusal(0, short, HOUR + 1),
        Some(ProblemCode::ReservedForQueue)
    );
    assert_eq!(harness.extension_refusal(0, short, HOUR), None);

    harness
        .edit_state(|state, context, now, _| requests::release(state, context, now, &user(2), head))
        .unwrap();
    harness.book(2, "T4-16Q", 3 * HOUR, HOUR).unwrap();
    assert_eq!(
        harness.extension_refusal(1, long, HOUR - 129),
        Some(ProblemCode::ReservedForQueue)
    );
    assert_eq!(harness.extension_refusal(1, long, HOUR - 130), None);
    harness.advance(3 * HOUR - 131);
    assert_eq!(
        [short, long].map(|id| harness.request_state(id).0),
        [RequestState::Ended, RequestState::Holding]
    );
}

#[test]
fn a_hold_that_has_expired_is_extended_in_its_grace_period_and_not_after() {
    let mut harness = t4_pool("");
    let hold = harness.submit_and_wait(0, request_spec("T4-16Q", 101, 100));
    harness.advance(110);
    assert_eq!(harness.request_state(hold).1, Some(EndReason::Expired));
    assert_eq!(
        harness.extension_refusal(0, hold, 5),
        Some(ProblemCode::BadValue)
    );
    assert_eq!(harness.extension_refusal(0, hold, 100), None);
    harness.advance(89);
    assert_eq!(
        (harness.request_state(hold), harness.hook_commands()),
        ((RequestState::Holding, None), vec!["/notify"])
    );
    harness.advance(40);
    assert_eq!(
        harness.extension_refusal(0, hold, 100),
        Some(ProblemCode::WrongState)
    );
}
