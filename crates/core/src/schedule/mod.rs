//! The scheduler: a pure function of one pool's queue, its holds, its GPUs and the time.
//!
//! Requests go by priority, and then by arrival. The first that has to wait is the head. It gets a reservation for the
//! earliest time at which holds have made room for it, and a later request starts only if it does not delay that.
//! Bookings come before them all: each has its room from its own start on, and nothing is placed in its way. Only a
//! head that could evict the booking's hold may take that room.
//!
//! The agent's `pool/queue_pass.rs` calls the scheduler for a host's pool, and the cluster's `leader/queue.rs` for a cluster's.

mod bookings;
mod calendar;
mod evict;
mod forecast;
mod promises;
mod quota_usage;
mod timeline;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bookings::WaitingBooking;
use calendar::{BookingCalendar, Period, PoolOccupancy};
use quota_usage::QuotaUsage;
use timeline::PoolCapacityTimeline;

use crate::capacity::{self, DeviceDemand, DevicePlacement, GpuCapacity};
use crate::config::UserQuota;
use crate::model::WallTime;

pub use bookings::{Booking, booked_duration};
pub use forecast::{QueueForecast, StartEstimate, estimated_count};
pub use promises::{BookingPlanner, PromiseRefusal, check_extension};

#[derive(Clone, Debug)]
pub struct QueuedRequest {
    pub id: u64,
    pub owner: Arc<str>,
    pub priority: u32,
    pub demand: DeviceDemand,
    /// The request counts for this much against the quota: devices, and their memory in MiB.
    pub quota_amount: (u32, u64),
    pub duration: Duration,
    pub may_evict: bool,
    pub not_before: WallTime,
    /// The request's owner keeps a device beyond its time.
    pub is_owner_overdue: bool,
    pub booking: Option<Booking>,
}

/// A partition that has devices. A [`GpuCapacity`] refers to it by its index in [`SchedulerInput::holds`].
#[derive(Clone, Debug)]
pub struct AllocatedPartition {
    pub owner: Arc<str>,
    pub quota_amount: (u32, u64),
    /// The time is `None` if the hold has no known end.
    pub frees_at: Option<WallTime>,
    /// These are the id and priority of the hold's request, unless it has none or is ending already.
    pub evictable_request: Option<(u64, u32)>,
}

#[derive(Clone, Debug)]
pub struct SchedulerInput {
    pub now: WallTime,
    pub grace: Duration,
    /// Room is to be free this long before a booking starts, which leaves time to stop a guest and make the devices.
    pub handover: Duration,
    pub quota: UserQuota,
    pub gpus: Vec<GpuCapacity>,
    pub holds: Vec<AllocatedPartition>,
    pub queue: Vec<QueuedRequest>,
}

#[derive(Debug, Default, PartialEq)]
pub struct SchedulerDecision {
    pub starts: Vec<(u64, Vec<DevicePlacement>)>,
    /// These are the ids of the head and of the requests that it evicts.
    pub eviction: Option<(u64, Vec<u64>)>,
    /// These bookings have lost room. The caller stores the other room that each has found, or else what it has left.
    pub moved_bookings: BTreeMap<u64, Vec<DevicePlacement>>,
}

/// What a request waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitReason {
    /// The request waits for room, for its turn, or for the pause after a failure.
    Room,
    Quota,
    OverdueHold,
    BookedTime,
    /// The booking has lost its room, and there is no other for its time.
    BookedRoomLost,
}

/// The requests that still wait after a pass, in order.
pub struct RemainingQueue {
    pass: SchedulerPass,
    requests: Vec<(QueuedRequest, WaitReason)>,
}

/// Makes one pass over the queue, and decides which requests start and which are evicted.
pub fn schedule(input: SchedulerInput) -> (SchedulerDecision, RemainingQueue) {
    schedule_at_most(input, usize::MAX)
}

/// Makes a pass that starts at most so many requests. Those after the last wait for the next pass.
pub fn schedule_at_most(
    mut input: SchedulerInput,
    max_starts: usize,
) -> (SchedulerDecision, RemainingQueue) {
    let mut queue = std::mem::take(&mut input.queue);
    let mut bookings: Vec<QueuedRequest> = queue
        .extract_if(.., |request| request.booking.is_some())
        .collect();
    bookings.sort_by_key(|request| request.id);
    queue.sort_by_key(|request| (Reverse(request.priority), request.id));
    let mut pass = SchedulerPass::new(input);
    let mut decision = SchedulerDecision {
        starts: pass.keep_bookings(&bookings, max_starts),
        ..SchedulerDecision::default()
    };
    let mut still_waiting = Vec::new();
    for request in queue {
        if decision.starts.len() == max_starts {
            still_waiting.push((request, WaitReason::Room));
            continue;
        }
        let mut outcome = pass.decide_turn(&request);
        if request.may_evict && matches!(outcome, RequestSchedulingOutcome::BecomesHead) {
            let evicted = pass.evict_for(&request);
            if !evicted.is_empty() {
                decision.eviction = Some((request.id, evicted));
            }
            // A booking may have been all that was in its way.
            outcome = pass.decide_turn(&request);
        }
        match outcome {
            RequestSchedulingOutcome::Starts(placements) => {
                pass.start(&request, &placements);
                decision.starts.push((request.id, placements));
            }
            RequestSchedulingOutcome::BecomesHead => {
                pass.make_head(&request);
                still_waiting.push((request, WaitReason::Room));
            }
            RequestSchedulingOutcome::Waits(reason) => still_waiting.push((request, reason)),
        }
    }
    decision.moved_bookings = std::mem::take(&mut pass.moved_bookings);
    (
        decision,
        RemainingQueue {
            pass,
            requests: still_waiting,
        },
    )
}

impl RemainingQueue {
    /// Gives the id of the head of the queue, and the time that it is promised.
    pub fn promised_start(&self) -> Option<(u64, WallTime)> {
        let reservation = self.pass.reservation.as_ref()?;
        Some((reservation.request.id, reservation.at_start.now))
    }

    /// Gives the id and the estimate of each booking that has not started.
    pub fn booking_estimates(&self) -> impl Iterator<Item = (u64, StartEstimate)> {
        self.pass.booking_estimates()
    }

    /// Gives the ids of the requests that wait, in order, and what each waits for.
    pub fn waiting(&self) -> impl Iterator<Item = (u64, WaitReason)> {
        self.requests
            .iter()
            .map(|(request, reason)| (request.id, *reason))
    }

    /// Forgets all but the first requests, so that a forecast costs no more than theirs.
    pub fn truncate(&mut self, count: usize) {
        self.requests.truncate(count);
    }
}

#[derive(Debug, PartialEq)]
pub enum PlacementRefusal {
    NoRoom,
    /// There is room, but taking it would delay the head of the queue or a booking.
    ReservedForHead,
}

/// Places a partition that has no end, and so comes after the whole queue.
pub fn place_beside_queue(
    input: SchedulerInput,
    owner: &str,
    demand: &DeviceDemand,
) -> Result<Vec<DevicePlacement>, PlacementRefusal> {
    let refusal = if capacity::fits(&input.gpus, demand) {
        PlacementRefusal::ReservedForHead
    } else {
        PlacementRefusal::NoRoom
    };
    let (_, queue) = schedule(input);
    let pass = queue.pass;
    let leaves_quota = |placements: &Vec<DevicePlacement>| {
        let amount = pass.quota_amount(placements);
        pass.calendar
            .leaves_quota(&pass.input.holds, owner, amount, pass.period_until(None))
    };
    pass.find_placements(owner, demand, None)
        .filter(leaves_quota)
        .ok_or(refusal)
}

/// The room that is reserved for the head of the queue.
struct QueueHeadReservation {
    request: QueuedRequest,
    placements: Vec<DevicePlacement>,
    /// This is the pool at the time when the head is to start.
    at_start: PoolCapacityTimeline,
}

/// What becomes of one request when a pass comes to it.
enum RequestSchedulingOutcome {
    Starts(Vec<DevicePlacement>),
    BecomesHead,
    Waits(WaitReason),
}

/// The state of one pass over the queue.
struct SchedulerPass {
    input: SchedulerInput,
    /// These are the GPUs with only the holds that have no known end.
    lasting_gpus: Vec<GpuCapacity>,
    quota_usage: QuotaUsage,
    reservation: Option<QueueHeadReservation>,
    calendar: BookingCalendar,
    waiting_bookings: Vec<WaitingBooking>,
    moved_bookings: BTreeMap<u64, Vec<DevicePlacement>>,
    /// These demands have found no place since the last start, each with whether it would last beyond the head's
    /// reserved start, and with its duration if there are bookings. A long queue has few different ones.
    unplaced: BTreeSet<(DeviceDemand, bool, Option<Duration>)>,
    /// These demands would find no room even if every hold with an end were over.
    unsatisfiable: BTreeSet<DeviceDemand>,
}

fn release_holds(gpus: &mut [GpuCapacity], is_gone: impl Fn(usize) -> bool) {
    for gpu in gpus {
        gpu.release(&is_gone);
    }
}

impl SchedulerPass {
    fn new(input: SchedulerInput) -> Self {
        let mut lasting_gpus = input.gpus.clone();
        release_holds(&mut lasting_gpus, |hold_index| {
            input.holds[hold_index].frees_at.is_some()
        });
        let mut quota_usage = QuotaUsage::new(input.quota);
        for hold in &input.holds {
            quota_usage.add(&hold.owner, hold.frees_at, hold.quota_amount);
        }
        Self {
            calendar: BookingCalendar::new(&input),
            waiting_bookings: Vec::new(),
            moved_bookings: BTreeMap::new(),
            input,
            lasting_gpus,
            quota_usage,
            reservation: None,
            unplaced: BTreeSet::new(),
            unsatisfiable: BTreeSet::new(),
        }
    }

    /// Gives the time at which a request's devices are free again, which is after its grace period.
    fn free_time(&self, request: &QueuedRequest, start: WallTime) -> WallTime {
        start + request.duration + self.input.grace
    }

    /// Gives the time from now until `end`, or for ever.
    fn period_until(&self, end: Option<WallTime>) -> Period {
        let now = self.input.now;
        Period {
            from: now,
            until: end.unwrap_or(now + Duration::MAX),
        }
    }

    /// Finds placements that are free now, and that leave the bookings their room.
    fn place_now(
        &self,
        demand: &DeviceDemand,
        end: Option<WallTime>,
        is_allowed: &dyn Fn(&DevicePlacement) -> bool,
    ) -> Option<Vec<DevicePlacement>> {
        let pool = PoolOccupancy {
            gpus: &self.input.gpus,
            frees_at: &|hold_index| self.input.holds[hold_index].frees_at,
        };
        self.calendar
            .place(pool, demand, self.period_until(end), is_allowed)
    }

    /// Decides whether a request starts or waits. A request that no amount of room would start gets no reservation.
    fn decide_turn(&mut self, request: &QueuedRequest) -> RequestSchedulingOutcome {
        let now = self.input.now;
        if request.is_owner_overdue {
            return RequestSchedulingOutcome::Waits(WaitReason::OverdueHold);
        }
        let end = self.free_time(request, now);
        if !self
            .quota_usage
            .allows(&request.owner, request.quota_amount)
            || !self.calendar.leaves_quota(
                &self.input.holds,
                &request.owner,
                request.quota_amount,
                self.period_until(Some(end)),
            )
        {
            return RequestSchedulingOutcome::Waits(WaitReason::Quota);
        }
        if request.not_before > now || self.unsatisfiable.contains(&request.demand) {
            return RequestSchedulingOutcome::Waits(WaitReason::Room);
        }
        let overlaps_head = self
            .reservation
            .as_ref()
            .is_some_and(|reservation| end > reservation.at_start.now);
        let duration = (!self.calendar.is_empty()).then_some(request.duration);
        let attempt = (request.demand.clone(), overlaps_head, duration);
        if !self.unplaced.contains(&attempt) {
            if let Some(placements) =
                self.find_placements(&request.owner, &request.demand, Some(end))
            {
                return RequestSchedulingOutcome::Starts(placements);
            }
            // The head's owner may have been refused for the quota's sake, which says nothing of the others.
            let is_of_head = self
                .reservation
                .as_ref()
                .is_some_and(|reservation| reservation.request.owner == request.owner);
            if !is_of_head
                || !self.quota_usage.is_limited()
                || !capacity::fits(&self.input.gpus, &request.demand)
            {
                self.unplaced.insert(attempt);
            }
        }
        if self.reservation.is_none() {
            if capacity::fits(&self.lasting_gpus, &request.demand) {
                return if self.would_wait_for_own_booking(request) {
                    RequestSchedulingOutcome::Waits(WaitReason::Quota)
                } else {
                    RequestSchedulingOutcome::BecomesHead
                };
            }
            self.unsatisfiable.insert(request.demand.clone());
        }
        RequestSchedulingOutcome::Waits(WaitReason::Room)
    }

    /// Says whether one of its owner's bookings fills the quota before a request could be over. As the head, it would
    /// lose its reservation then.
    fn would_wait_for_own_booking(&self, request: &QueuedRequest) -> bool {
        let leaves_quota = |end: Option<WallTime>| {
            self.calendar.leaves_quota(
                &self.input.holds,
                &request.owner,
                request.quota_amount,
                self.period_until(end),
            )
        };
        if leaves_quota(None) {
            return false;
        }
        let mut timeline = PoolCapacityTimeline::of(&self.input);
        timeline.wait_for(self, request).is_none()
            || !leaves_quota(Some(self.free_time(request, timeline.now)))
    }

    fn start(&mut self, request: &QueuedRequest, placements: &[DevicePlacement]) {
        let end = self.free_time(request, self.input.now);
        let hold_index = Some(self.input.holds.len());
        capacity::occupy(&mut self.input.gpus, hold_index, placements);
        if let Some(reservation) = &mut self.reservation {
            let overlapping = if end > reservation.at_start.now {
                placements
            } else {
                &[]
            };
            reservation.at_start.add_hold(overlapping, Some(end));
        }
        self.input.holds.push(AllocatedPartition {
            owner: request.owner.clone(),
            quota_amount: request.quota_amount,
            frees_at: Some(end),
            evictable_request: None,
        });
        self.quota_usage
            .add(&request.owner, Some(end), request.quota_amount);
        self.unplaced.clear();
    }

    /// Finds placements that are free now, and that can be held until `end` without delaying the head.
    fn find_placements(
        &self,
        owner: &str,
        demand: &DeviceDemand,
        end: Option<WallTime>,
    ) -> Option<Vec<DevicePlacement>> {
        let gpus = &self.input.gpus;
        let best = self.place_now(demand, end, &|_| true)?;
        let Some(reservation) = &self.reservation else {
            return Some(best);
        };
        if *reservation.request.owner == *owner && !self.leaves_quota_for_head(reservation, &best) {
            return None;
        }
        if end.is_some_and(|end| end <= reservation.at_start.now) {
            return Some(best);
        }
        let leaves_room_for_head = |placements: &Vec<DevicePlacement>| {
            let head = &reservation.request;
            if self.calendar.is_empty() {
                let mut trial = reservation.at_start.gpus.clone();
                capacity::occupy(&mut trial, None, placements);
                return capacity::fits(&trial, &head.demand);
            }
            let mut trial = reservation.at_start.clone();
            trial.add_hold(placements, end);
            let until = self.free_time(head, trial.now);
            trial.place(&self.calendar, &head.demand, until).is_some()
        };
        if leaves_room_for_head(&best) {
            return Some(best);
        }
        let avoids_reserved = |placement: &DevicePlacement| {
            reservation
                .placements
                .iter()
                .all(|reserved| !capacity::conflict(gpus, placement, reserved))
        };
        self.place_now(demand, end, &avoids_reserved)
            .filter(leaves_room_for_head)
    }

    fn quota_amount(&self, placements: &[DevicePlacement]) -> (u32, u64) {
        let mib = |placement: &DevicePlacement| {
            self.input.gpus[placement.gpu_index].placeable.types[placement.type_index].memory_mib
        };
        (placements.len() as u32, placements.iter().map(mib).sum())
    }

    /// Says whether the head stays within its quota if its owner gets these placements. A head that its owner's own
    /// backfill brought to the quota would lose its reservation.
    fn leaves_quota_for_head(
        &self,
        reservation: &QueueHeadReservation,
        placements: &[DevicePlacement],
    ) -> bool {
        let (devices, mib) = self.quota_amount(placements);
        let both = (
            reservation.request.quota_amount.0 + devices,
            reservation.request.quota_amount.1 + mib,
        );
        self.quota_usage.allows(&reservation.request.owner, both)
    }

    /// Makes the reservation for the head.
    fn make_head(&mut self, head: &QueuedRequest) {
        let mut at_start = PoolCapacityTimeline::of(&self.input);
        self.reservation = at_start
            .wait_for(self, head)
            .map(|placements| QueueHeadReservation {
                request: head.clone(),
                placements,
                at_start,
            });
    }
}
