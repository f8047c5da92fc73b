//! The part of a pass that keeps each booking's room, and starts the bookings that are due.
//!
//! A booking stores the placements that it was given, and everything after it goes around them. It gets others only
//! if those are lost, as to a failed GPU, an overdue hold or a request that evicts.

use std::cmp::Reverse;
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

/// A booking that has not started in this pass.
pub(super) struct WaitingBooking {
    request: QueuedRequest,
    period: Period,
    /// It has all of its room.
    is_whole: bool,
    /// It waits for this, besides its time and its room.
    other_reason: Option<WaitReason>,
}

impl WaitingBooking {
    fn estimate(&self) -> StartEstimate {
        let wait_reason = match self.other_reason {
            Some(reason) => reason,
            None if self.is_whole => WaitReason::BookedTime,
            None => WaitReason::BookedRoomLost,
        };
        StartEstimate {
            position: None,
            start: self.is_whole.then_some(self.period.from),
            is_promised: wait_reason == WaitReason::BookedTime,
            wait_reason,
        }
    }
}

/// A booking that is out of the calendar: its index among those that wait, and the placements that it had.
pub(super) type LiftedBooking = (usize, Vec<DevicePlacement>);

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
        let is_whole = moved.is_some();
        let stored = request
            .booking
            .as_ref()
            .map_or(&[][..], |booking| &booking.placements);
        // Lost room may be promised to another booking, so it is given up. Nobody is promised room on a closed GPU.
        let is_kept = |placement: &DevicePlacement| self.input.gpus[placement.gpu_index].is_closed;
        let placements = moved.unwrap_or_else(|| {
            remains
                .into_iter()
                .chain(stored.iter().copied().filter(is_kept))
                .collect()
        });
        if placements == stored {
            self.moved_bookings.remove(&request.id);
        } else {
            self.moved_bookings.insert(request.id, placements);
        }
        is_whole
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
            let other_reason = if request.is_owner_overdue {
                Some(WaitReason::OverdueHold)
            } else if is_due
                && !self
                    .quota_usage
                    .allows(&request.owner, request.quota_amount)
            {
                Some(WaitReason::Quota)
            } else {
                None
            };
            let may_start = is_due && starts.len() < max_starts && other_reason.is_none();
            if may_start && let Some(placements) = self.take_room(request, period) {
                let started = QueuedRequest {
                    duration: booked_duration(booking.start, request.duration, now),
                    ..request.clone()
                };
                self.start(&started, &placements);
                self.moved_bookings.remove(&request.id);
                starts.push((request.id, placements));
                continue;
            }
            self.waiting_bookings.push(WaitingBooking {
                request: request.clone(),
                period,
                is_whole,
                other_reason,
            });
        }
        starts
    }

    pub(super) fn booking_estimates(&self) -> impl Iterator<Item = (u64, StartEstimate)> {
        self.waiting_bookings
            .iter()
            .map(|booking| (booking.request.id, booking.estimate()))
    }

    /// Takes other owners' bookings of a lower priority out of the calendar, and gives the highest and oldest first.
    pub(super) fn lift_bookings_below(&mut self, head: &QueuedRequest) -> Vec<LiftedBooking> {
        let mut lifted = Vec::new();
        for (index, WaitingBooking { request, .. }) in self.waiting_bookings.iter().enumerate() {
            if request.priority < head.priority && request.owner != head.owner {
                lifted.push((index, self.calendar.remove(request.id)));
            }
        }
        lifted.sort_by_key(|(index, _)| Reverse(self.waiting_bookings[*index].request.priority));
        lifted
    }

    /// Puts lifted bookings back in their order for as long as `is_way_clear`, and gives those that stay out. Halving
    /// the list takes few trials, as few bookings stay out.
    pub(super) fn restore_bookings(
        &mut self,
        lifted: &[LiftedBooking],
        is_way_clear: &dyn Fn(&Self) -> bool,
    ) -> Vec<LiftedBooking> {
        let without = self.calendar.clone();
        for (index, placements) in lifted {
            let booking = &self.waiting_bookings[*index];
            self.calendar
                .reserve(&booking.request, placements, booking.period);
        }
        if lifted.is_empty() || is_way_clear(self) {
            return Vec::new();
        }
        self.calendar = without;
        if lifted.len() == 1 {
            return lifted.to_vec();
        }
        let (first, second) = lifted.split_at(lifted.len() / 2);
        let mut displaced = self.restore_bookings(first, is_way_clear);
        displaced.extend(self.restore_bookings(second, is_way_clear));
        displaced
    }

    /// Enters displaced bookings again, each in what is left of its own room or in other, beside the head.
    pub(super) fn rebook_around(&mut self, head: &QueuedRequest, lifted: Vec<LiftedBooking>) {
        let mut timeline = PoolCapacityTimeline::of(&self.input);
        let placements = timeline.wait_for(self, head).unwrap_or_default();
        let head_period = Period {
            from: timeline.now,
            until: self.free_time(head, timeline.now) + self.input.handover,
        };
        self.calendar.reserve(head, &placements, head_period);
        let mut bookings = std::mem::take(&mut self.waiting_bookings);
        for (index, placements) in &lifted {
            let booking = &mut bookings[*index];
            booking.is_whole = self.reserve_what_fits(&booking.request, placements, booking.period);
        }
        for (index, _) in lifted {
            let booking = &mut bookings[index];
            booking.is_whole =
                booking.is_whole || self.move_booking(&booking.request, booking.period);
        }
        self.waiting_bookings = bookings;
        self.calendar.remove(head.id);
        self.unplaced.clear();
    }
}
