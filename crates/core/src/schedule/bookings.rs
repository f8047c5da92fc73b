//! The part of a pass that keeps each booking's room, and starts the bookings that are due.
//!
//! A booking stores the placements that it was given, and everything after it goes around them. It gets others only
//! if those are lost, as to a failed GPU or an overdue hold.

use std::time::Duration;

use super::calendar::{Period, PoolOccupancy};
use super::timeline::PoolCapacityTimeline;
use super::{QueuedRequest, SchedulerPass, StartEstimate, WaitReason};
use crate::capacity::{self, DevicePlacement};
use crate::model::WallTime;

/// A booking that starts later than this still ends at its booked time. The handover covers a shorter delay.
const TOLERATED_DELAY: Duration = Duration::from_secs(30);

/// The start that a request has been promised, and the room that was reserved for it.
#[derive(Clone, Debug)]
pub struct Booking {
    pub start: WallTime,
    /// A placement whose GPU or type has gone is left out.
    pub placements: Vec<DevicePlacement>,
}

/// Gives the time that a booking is held for if it starts now.
pub fn booked_duration(start: WallTime, duration: Duration, now: WallTime) -> Duration {
    let delay = now.since(start);
    if delay <= TOLERATED_DELAY {
        duration
    } else {
        Duration::from_secs(duration.saturating_sub(delay).as_secs())
    }
}

impl SchedulerPass {
    fn booked_period(&self, request: &QueuedRequest, booking: &Booking) -> Period {
        Period {
            from: booking.start.max(self.input.now),
            until: self.free_time(request, booking.start),
        }
    }

    /// Reserves those of the placements that still have their room, and says whether the booking is whole.
    fn reserve_what_fits(
        &mut self,
        request: &QueuedRequest,
        placements: &[DevicePlacement],
        period: Period,
    ) -> bool {
        let pool = PoolOccupancy {
            gpus: &self.input.gpus,
            frees_at: &|hold_index| self.input.holds[hold_index].frees_at,
        };
        let mut count = 0;
        self.calendar.reserve(request, &[], period);
        for placement in placements {
            if self.calendar.has_room(pool, &[*placement], period) {
                self.calendar.reserve(request, &[*placement], period);
                count += 1;
            }
        }
        count == request.quota_amount.0
    }

    /// Finds other room for a booking that has lost some of its own, and says whether there is any.
    fn move_booking(&mut self, request: &QueuedRequest, period: Period) -> bool {
        let remains = self.calendar.remove(request.id);
        let mut timeline = PoolCapacityTimeline::of(&self.input);
        timeline.advance_to(period.from);
        let moved = timeline.place(&self.calendar, &request.demand, period.until);
        self.calendar
            .reserve(request, moved.as_ref().unwrap_or(&remains), period);
        moved.is_some()
    }

    /// Gives the placements of a booking that is due, if its own room or any other is free now.
    fn take_room(
        &mut self,
        request: &QueuedRequest,
        period: Period,
    ) -> Option<Vec<DevicePlacement>> {
        let reserved = self.calendar.remove(request.id);
        let mut gpus = self.input.gpus.clone();
        let confirm = |placement: &DevicePlacement| {
            let confirmed = gpus[placement.gpu_index].confirm(*placement)?;
            capacity::occupy(&mut gpus, None, &[confirmed]);
            Some(confirmed)
        };
        let own: Option<Vec<DevicePlacement>> = reserved.iter().map(confirm).collect();
        let placements = own
            .filter(|own| own.len() as u32 == request.quota_amount.0)
            .or_else(|| self.place_now(&request.demand, Some(period.until), &|_| true));
        if placements.is_none() {
            self.calendar.reserve(request, &reserved, period);
        }
        placements
    }

    /// Enters the bookings in the calendar, and gives those that start. The others get their estimates.
    pub(super) fn keep_bookings(
        &mut self,
        requests: &[QueuedRequest],
        max_starts: usize,
    ) -> Vec<(u64, Vec<DevicePlacement>)> {
        let now = self.input.now;
        let mut bookings = Vec::new();
        for request in requests {
            if let Some(booking) = &request.booking
                && !booked_duration(booking.start, request.duration, now).is_zero()
            {
                let period = self.booked_period(request, booking);
                let is_whole = self.reserve_what_fits(request, &booking.placements, period);
                bookings.push((request, booking, period, is_whole));
            }
        }
        // No booking that moves takes the room of one that has kept its own.
        for (request, _, period, is_whole) in &mut bookings {
            *is_whole = *is_whole || self.move_booking(request, *period);
        }
        let mut starts = Vec::new();
        for (request, booking, period, is_whole) in bookings {
            let is_due = booking.start <= now && request.not_before <= now;
            let wait_reason = if request.is_owner_overdue {
                WaitReason::OverdueHold
            } else if is_due
                && !self
                    .quota_usage
                    .allows(&request.owner, request.quota_amount)
            {
                WaitReason::Quota
            } else if is_whole {
                WaitReason::BookedTime
            } else {
                WaitReason::BookedRoomLost
            };
            let may_start = is_due
                && starts.len() < max_starts
                && matches!(
                    wait_reason,
                    WaitReason::BookedTime | WaitReason::BookedRoomLost
                );
            if may_start && let Some(placements) = self.take_room(request, period) {
                let started = QueuedRequest {
                    duration: booked_duration(booking.start, request.duration, now),
                    ..request.clone()
                };
                self.start(&started, &placements);
                starts.push((request.id, placements));
                continue;
            }
            let estimate = StartEstimate {
                position: None,
                start: is_whole.then_some(period.from),
                is_promised: wait_reason == WaitReason::BookedTime,
                wait_reason,
            };
            self.booking_estimates.push((request.id, estimate));
        }
        starts
    }
}
