//! Books room ahead for a request, on one host or in a cluster. This module is pure.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_core::capacity::{DevicePlacement, GpuCapacity};
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{
    EndReason, HostName, PciAddress, Problem, ProblemCode, RequestState, VgpuTypeId, WallTime,
    format_duration, plural,
};
use vgpuctl_core::schedule::{
    BookingPlanner, PromiseRefusal, QueuedRequest, SchedulerInput, booked_duration,
};

use super::admission::{bad_value, over_quota};
use super::{HoldEndProgress, PoolRequest};

const MAX_BOOKINGS_IN_POOL: usize = 1024;
/// A start may have passed by this much when its call arrives.
const CALL_TIME: Duration = Duration::from_secs(60);

/// The room that is reserved for one of a booking's devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BookedDevice {
    /// Only a cluster's booking names hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostName>,
    pub gpu: PciAddress,
    #[serde(rename = "type")]
    pub type_id: VgpuTypeId,
    pub start: Option<u32>,
}

impl BookedDevice {
    /// `host_of` names the host with an index.
    pub fn all(
        placements: &[DevicePlacement],
        gpus: &[GpuCapacity],
        host_of: impl Fn(usize) -> Option<HostName>,
    ) -> Vec<Self> {
        let booked = |placement: &DevicePlacement| {
            let gpu = &gpus[placement.gpu_index];
            Self {
                host: host_of(gpu.host_index),
                gpu: gpu.address,
                type_id: gpu.placeable.types[placement.type_index].id.clone(),
                start: placement.start,
            }
        };
        placements.iter().map(booked).collect()
    }

    /// Finds the device's room among one host's GPUs, the first of which has the index `first` in its pool.
    pub fn placement(&self, gpus: &[GpuCapacity], first: usize) -> Option<DevicePlacement> {
        let index = gpus.iter().position(|gpu| gpu.address == self.gpu)?;
        Some(DevicePlacement {
            gpu_index: first + index,
            type_index: gpus[index].offered_index(&self.type_id)?,
            start: self.start,
        })
    }
}

impl PoolRequest {
    /// Says whether this is a booking that has not started.
    pub fn is_booking(&self) -> bool {
        self.phase == RequestState::Queued && self.scheduling.start_at.is_some()
    }

    /// Gives the time for which the request is held if it starts now. A late booking still ends as it was booked.
    pub fn duration_from(&self, now: WallTime) -> Duration {
        let duration = self.scheduling.duration;
        self.scheduling
            .start_at
            .map_or(duration, |start| booked_duration(start, duration, now))
    }

    /// Ends a booking whose time has passed, and says whether it has.
    pub fn end_if_missed(&mut self, now: WallTime) -> bool {
        if !self.is_booking() || !self.duration_from(now).is_zero() {
            return false;
        }
        self.phase = RequestState::Ended;
        self.ended = Some(now);
        self.ending = Some(HoldEndProgress::immediate(EndReason::Failed, now));
        self.booked.clear();
        self.errors = vec![Problem::failed(
            ProblemCode::BookingMissed,
            "its booked time has passed, and it could not start in any of it",
            "book it again",
        )];
        true
    }
}

fn check_limits(
    pool: &PoolConfig,
    input: &SchedulerInput,
    request: &QueuedRequest,
    start: WallTime,
) -> Result<(), Problem> {
    let furthest = pool.quota.book_ahead();
    let most = pool.quota.bookings() as usize;
    if furthest.is_zero() || most == 0 {
        return Err(Problem {
            remedy: "leave the start out, and wait in the queue".into(),
            ..over_quota(pool, "no bookings".into())
        });
    }
    if start + CALL_TIME < input.now
        || booked_duration(start, request.duration, input.now).is_zero()
    {
        return Err(bad_value(
            format!("{start} has passed, as it is {} now", input.now),
            "name a later start, or leave it out",
        ));
    }
    if start > input.now + furthest {
        return Err(over_quota(
            pool,
            format!("bookings up to {} ahead", format_duration(furthest)),
        ));
    }
    let bookings = input.queue.iter().filter(|other| other.booking.is_some());
    let of_user = bookings
        .clone()
        .filter(|other| other.owner == request.owner);
    if of_user.count() >= most || bookings.count() >= MAX_BOOKINGS_IN_POOL {
        let message = format!(
            "the pool {} takes {} of a user, and {MAX_BOOKINGS_IN_POOL} in all",
            pool.name,
            plural(most, "booking")
        );
        return Err(Problem::failed(
            ProblemCode::TooMany,
            message,
            "release one, or wait for one to start",
        ));
    }
    Ok(())
}

/// Says why the scheduler has refused `what`, which is a booking or an extension.
pub(super) fn refusal_problem(
    pool: &PoolConfig,
    what: &str,
    refusal: PromiseRefusal,
    remedy: String,
) -> Problem {
    let name = &pool.name;
    match refusal {
        PromiseRefusal::NoRoom => Problem::failed(
            ProblemCode::NoRoom,
            format!("the pool {name} has no room for all of {what}"),
            remedy,
        ),
        PromiseRefusal::Quota => Problem::invalid(
            ProblemCode::OverQuota,
            format!(
                "with what its owner holds and has booked, {what} would pass the quota of the pool {name}"
            ),
            remedy,
        ),
        PromiseRefusal::Delays(time) => Problem::failed(
            ProblemCode::ReservedForQueue,
            format!("{what} would delay a request that is to start at {time}"),
            remedy,
        ),
        PromiseRefusal::GpuClosed => Problem::failed(
            ProblemCode::WrongState,
            format!("{what} is on a GPU that is cordoned or has failed"),
            "make a new request, which gets another GPU",
        ),
    }
}

/// Reserves room for a new request from `start` on.
pub fn reserve(
    pool: &PoolConfig,
    input: SchedulerInput,
    request: &QueuedRequest,
    start: WallTime,
    host_of: impl Fn(usize) -> Option<HostName>,
) -> Result<Vec<BookedDevice>, Problem> {
    check_limits(pool, &input, request, start)?;
    let gpus = input.gpus.clone();
    let furthest = input.now + pool.quota.book_ahead();
    let planner = BookingPlanner::new(input);
    let placements = planner.book(request, start).map_err(|refusal| {
        let remedy = match planner
            .later_start(request, start)
            .filter(|later| *later <= furthest)
        {
            Some(later) => format!("it could start at {later}"),
            None => "choose another time, or leave the start out and wait in the queue".to_owned(),
        };
        refusal_problem(pool, &format!("a booking from {start}"), refusal, remedy)
    })?;
    Ok(BookedDevice::all(&placements, &gpus, host_of))
}
