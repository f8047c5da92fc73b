//! Decides whether a new booking, or a longer hold, would break a promise that the scheduler has made.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::calendar::{BookingCalendar, Period};
use super::timeline::PoolCapacityTimeline;
use super::{
    Booking, QueuedRequest, SchedulerInput, SchedulerPass, WaitReason, estimated_count, schedule,
};
use crate::capacity::DevicePlacement;
use crate::model::WallTime;

/// A booking is checked against the estimates of at most so many requests at the front of the queue.
const MAX_PROTECTED_REQUESTS: usize = 256;
/// The search for a later time to suggest makes so many trials, divided by the number of the pool's GPUs.
const TRIALS_TIMES_GPUS: usize = 256;

/// Why a booking or an extension is refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PromiseRefusal {
    /// The room is not free for all of that time.
    NoRoom,
    Quota,
    /// It would delay a request that is to start at this time.
    Delays(WallTime),
    /// The hold is on a GPU that is cordoned or has failed.
    GpuClosed,
}

/// A request's start, as a pass and a forecast give it.
#[derive(Clone, Copy)]
struct ExpectedStart {
    time: WallTime,
    is_promised: bool,
}

/// What a pass over some input comes to.
struct QueueExpectations {
    pass: SchedulerPass,
    starts: BTreeMap<u64, ExpectedStart>,
    evicted: Vec<u64>,
}

impl QueueExpectations {
    /// Estimates the starts of the first `count` requests, besides those that are promised.
    fn of(input: SchedulerInput, count: usize) -> Self {
        let now = input.now;
        let (decision, mut queue) = schedule(input);
        let head = queue.promised_start();
        let head_position = queue
            .waiting()
            .position(|(id, _)| head.is_some_and(|(head, _)| head == id));
        queue.truncate(count.max(head_position.map_or(0, |position| position + 1)));
        let (forecast, estimates) = queue.forecast();
        let mut starts = BTreeMap::new();
        for (id, estimate) in estimates {
            if let Some(time) = estimate.start {
                // A booking keeps its room while its owner is overdue.
                let is_promised =
                    estimate.position.is_none() || head.is_some_and(|(head, _)| head == id);
                starts.insert(id, ExpectedStart { time, is_promised });
            }
        }
        let started = decision.starts.iter().map(|(id, _)| (*id, now));
        for (id, time) in started.chain(head) {
            starts.entry(id).or_insert(ExpectedStart {
                time,
                is_promised: true,
            });
        }
        Self {
            pass: forecast.pass,
            starts,
            evicted: decision.eviction.unwrap_or_default().1,
        }
    }

    /// Refuses a change after which a promised or a `protected` request starts later, or another hold is evicted.
    fn check_kept_in(
        &self,
        after: &Self,
        is_protected: impl Fn(u64) -> bool,
    ) -> Result<(), PromiseRefusal> {
        let is_delayed = |id: &u64, before: &ExpectedStart| {
            after.starts.get(id).is_none_or(|later| {
                later.time > before.time || before.is_promised && !later.is_promised
            })
        };
        let delayed = self
            .starts
            .iter()
            .filter(|(id, before)| {
                (before.is_promised || is_protected(**id)) && is_delayed(id, before)
            })
            .map(|(_, before)| before.time)
            .min();
        match (delayed, &self.pass.reservation) {
            (Some(time), _) => Err(PromiseRefusal::Delays(time)),
            (None, Some(head)) if after.evicted.iter().any(|id| !self.evicted.contains(id)) => {
                Err(PromiseRefusal::Delays(head.at_start.now))
            }
            (None, _) => Ok(()),
        }
    }
}

/// A pool as it stands before a new booking.
pub struct BookingPlanner {
    input: SchedulerInput,
    before: QueueExpectations,
    protected_count: usize,
}

impl BookingPlanner {
    pub fn new(mut input: SchedulerInput) -> Self {
        let protected_count = MAX_PROTECTED_REQUESTS.min(estimated_count(input.gpus.len()));
        let before = QueueExpectations::of(input.clone(), protected_count);
        // Each trial makes a pass, so the requests that have no estimate are left out of it.
        input
            .queue
            .retain(|request| request.booking.is_some() || before.starts.contains_key(&request.id));
        Self {
            input,
            before,
            protected_count,
        }
    }

    /// Finds room from `start` on, if that delays no promised start, and no request of at least the same priority.
    pub fn book(
        &self,
        request: &QueuedRequest,
        start: WallTime,
    ) -> Result<Vec<DevicePlacement>, PromiseRefusal> {
        let pass = &self.before.pass;
        let period = Period {
            from: (start - pass.input.handover).max(pass.input.now),
            until: pass.free_time(request, start),
        };
        let holds = &pass.input.holds;
        let calendar = &pass.calendar;
        if !calendar.allows_at(holds, &request.owner, request.quota_amount, period.from)
            || !calendar.leaves_quota(holds, &request.owner, request.quota_amount, period)
        {
            return Err(PromiseRefusal::Quota);
        }
        let mut timeline = PoolCapacityTimeline::of(&pass.input);
        timeline.advance_to(period.from);
        let place =
            |calendar: &BookingCalendar| timeline.place(calendar, &request.demand, period.until);
        let placements = place(&self.calendar_with_head())
            .or_else(|| place(calendar))
            .ok_or(PromiseRefusal::NoRoom)?;

        let mut input = self.input.clone();
        input.queue.push(QueuedRequest {
            booking: Some(Booking {
                start,
                placements: placements.clone(),
            }),
            ..request.clone()
        });
        let after = QueueExpectations::of(input, self.protected_count);
        let is_protected = |id: u64| {
            let mut queue = self.input.queue.iter();
            queue.any(|other| other.id == id && other.priority >= request.priority)
        };
        self.before.check_kept_in(&after, is_protected)?;
        // A request that evicts would take the room at once.
        if !after.starts.contains_key(&request.id) {
            return Err(PromiseRefusal::NoRoom);
        }
        Ok(placements)
    }

    /// Gives the calendar as if the head of the queue had booked its room too.
    fn calendar_with_head(&self) -> BookingCalendar {
        let pass = &self.before.pass;
        let mut calendar = pass.calendar.clone();
        if let Some(head) = &pass.reservation {
            let from = head.at_start.now;
            let period = Period {
                from,
                until: pass.free_time(&head.request, from),
            };
            calendar.reserve(&head.request, &head.placements, period);
        }
        calendar
    }

    /// Looks for a time after `wanted` at which the request could be booked. It may not be the earliest.
    pub fn later_start(&self, request: &QueuedRequest, wanted: WallTime) -> Option<WallTime> {
        let pass = &self.before.pass;
        let of_holds = pass.input.holds.iter().filter_map(|hold| hold.frees_at);
        let of_queue = self.input.queue.iter().filter_map(|other| {
            Some(pass.free_time(other, self.before.starts.get(&other.id)?.time))
        });
        let mut times: Vec<WallTime> = of_holds
            .chain(of_queue)
            .map(|end| (end + pass.input.handover).next_whole_minute())
            .filter(|time| *time > wanted)
            .collect();
        times.sort_by_key(|time| Reverse(*time));
        times.dedup();
        let last = times.first().copied();
        let trials = TRIALS_TIMES_GPUS / pass.input.gpus.len().max(16);
        let earliest = times.into_iter().rev().take(trials);
        earliest
            .chain(last)
            .find(|time| self.book(request, *time).is_ok())
    }
}

/// Checks that a hold may keep its room until `frees_at`.
pub fn check_extension(
    input: SchedulerInput,
    hold_index: usize,
    frees_at: WallTime,
) -> Result<(), PromiseRefusal> {
    let mut closed_gpus = input.gpus.iter().filter(|gpu| gpu.is_closed);
    if closed_gpus.any(|gpu| gpu.hold_indexes().any(|index| index == hold_index)) {
        return Err(PromiseRefusal::GpuClosed);
    }
    let mut extended = input.clone();
    let hold = extended
        .holds
        .get_mut(hold_index)
        .ok_or(PromiseRefusal::NoRoom)?;
    let period = Period {
        from: input.now,
        until: frees_at,
    };
    let owner = hold.owner.clone();
    hold.frees_at = Some(frees_at);
    let before = QueueExpectations::of(input, 0);
    if !before
        .pass
        .calendar
        .leaves_quota(&extended.holds, &owner, (0, 0), period)
    {
        return Err(PromiseRefusal::Quota);
    }
    before.check_kept_in(&QueueExpectations::of(extended.clone(), 0), |_| false)?;

    // The bookings must also keep their time for the handover, which the head of the queue is not promised.
    extended.holds[hold_index].frees_at = Some(frees_at + extended.handover);
    extended.queue.retain(|request| request.booking.is_some());
    let (_, after) = schedule(extended);
    let lost = after
        .booking_estimates()
        .filter(|(_, estimate)| estimate.wait_reason == WaitReason::BookedRoomLost);
    match lost
        .filter_map(|(id, _)| before.starts.get(&id))
        .map(|start| start.time)
        .min()
    {
        Some(time) => Err(PromiseRefusal::Delays(time)),
        None => Ok(()),
    }
}
