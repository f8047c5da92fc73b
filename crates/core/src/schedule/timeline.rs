//! The room on a pool's GPUs, as holds end one after the other.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::calendar::{BookingCalendar, Period, PoolOccupancy};
use super::{QueuedRequest, SchedulerInput, SchedulerPass, release_holds};
use crate::capacity::{self, DeviceDemand, DevicePlacement, GpuCapacity};
use crate::model::WallTime;

/// A wait goes from one end to the next this often, and then looks for its time by bisection.
const SINGLE_STEPS: usize = 16;

/// A pool's GPUs at a time that can be moved forward, which frees the holds that have ended.
#[derive(Clone)]
pub struct PoolCapacityTimeline {
    pub now: WallTime,
    pub gpus: Vec<GpuCapacity>,
    /// Each entry is the time at which a hold is freed, and the hold's index. The earliest is on top.
    ends: BinaryHeap<Reverse<(WallTime, usize)>>,
    /// These are the same times, by the holds' indexes.
    frees_at: Vec<Option<WallTime>>,
}

impl PoolCapacityTimeline {
    pub fn of(input: &SchedulerInput) -> Self {
        let ends = input
            .holds
            .iter()
            .enumerate()
            .filter_map(|(hold_index, hold)| Some(Reverse((hold.frees_at?, hold_index))));
        Self {
            now: input.now,
            gpus: input.gpus.clone(),
            ends: ends.collect(),
            frees_at: input.holds.iter().map(|hold| hold.frees_at).collect(),
        }
    }

    /// Adds a hold, which gets the next index.
    pub fn add_hold(&mut self, placements: &[DevicePlacement], frees_at: Option<WallTime>) {
        let hold_index = self.frees_at.len();
        capacity::occupy(&mut self.gpus, Some(hold_index), placements);
        self.frees_at.push(frees_at);
        self.ends
            .extend(frees_at.map(|end| Reverse((end, hold_index))));
    }

    /// Moves time forward, and frees the holds that have ended by then.
    pub fn advance_to(&mut self, time: WallTime) {
        self.now = self.now.max(time);
        let mut ended = BTreeSet::new();
        while let Some(&Reverse((end, hold_index))) = self.ends.peek()
            && end <= self.now
        {
            ended.insert(hold_index);
            self.ends.pop();
        }
        if !ended.is_empty() {
            release_holds(&mut self.gpus, |hold_index| ended.contains(&hold_index));
        }
    }

    /// Places a demand from the timeline's time on, beside the bookings.
    pub fn place(
        &self,
        calendar: &BookingCalendar,
        demand: &DeviceDemand,
        until: WallTime,
    ) -> Option<Vec<DevicePlacement>> {
        let pool = PoolOccupancy {
            gpus: &self.gpus,
            frees_at: &|hold_index| self.frees_at[hold_index],
        };
        calendar.place(
            pool,
            demand,
            Period {
                from: self.now,
                until,
            },
            &|_| true,
        )
    }

    /// Moves time forward until the request fits for its whole duration, and gives its placements.
    pub fn wait_for(
        &mut self,
        pass: &SchedulerPass,
        request: &QueuedRequest,
    ) -> Option<Vec<DevicePlacement>> {
        let calendar = &pass.calendar;
        let demand = &request.demand;
        let mut steps = 0;
        loop {
            self.advance_to(self.now);
            let period = Period {
                from: self.now,
                until: pass.free_time(request, self.now),
            };
            if calendar.leaves_quota(
                &pass.input.holds,
                &request.owner,
                request.quota_amount,
                period,
            ) && let Some(placements) = self.place(calendar, demand, period.until)
            {
                return Some(placements);
            }
            steps += 1;
            if steps == SINGLE_STEPS
                && matches!(
                    demand,
                    DeviceDemand::OnHosts { .. } | DeviceDemand::OnHost { .. }
                )
            {
                self.pass_ends_that_make_no_room(demand);
            }
            let of_holds = self.ends.peek().map(|Reverse((end, _))| *end);
            let of_bookings = calendar.ends().filter(|end| *end > self.now);
            self.now = of_bookings.chain(of_holds).min()?;
        }
    }

    /// Frees the holds after whose end the demand still does not fit. A cluster may have thousands of them.
    fn pass_ends_that_make_no_room(&mut self, demand: &DeviceDemand) {
        let mut ends: Vec<(WallTime, usize)> = self.ends.drain().map(|Reverse(end)| end).collect();
        ends.sort_unstable();
        let without_first = |count: usize| {
            let ended: BTreeSet<usize> = ends[..count]
                .iter()
                .map(|(_, hold_index)| *hold_index)
                .collect();
            let mut gpus = self.gpus.clone();
            release_holds(&mut gpus, |hold_index| ended.contains(&hold_index));
            gpus
        };
        let counts: Vec<usize> = (1..=ends.len()).collect();
        let count = counts.partition_point(|count| !capacity::fits(&without_first(*count), demand));
        self.gpus = without_first(count);
        self.now = ends[..count]
            .last()
            .map_or(self.now, |(end, _)| self.now.max(*end));
        self.ends.extend(ends[count..].iter().copied().map(Reverse));
    }
}
