//! Estimates each start by running the queue forward in order, as if each hold lasted its whole time and nothing else
//! arrived.

use std::collections::BTreeMap;

use super::quota_usage::QuotaUsage;
use super::timeline::PoolCapacityTimeline;
use super::{QueuedRequest, RemainingQueue, RequestSchedulingOutcome, SchedulerPass, WaitReason};
use crate::capacity;
use crate::model::WallTime;

/// A cluster estimates the starts of this many requests, divided by the number of the pool's GPUs.
const ESTIMATES_TIMES_GPUS: usize = 200_000;

/// Says how many starts can be estimated quickly in a pool of so many GPUs.
pub fn estimated_count(gpu_count: usize) -> usize {
    ESTIMATES_TIMES_GPUS / gpu_count.max(1)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StartEstimate {
    /// The position in the pool's queue counts from 1. A booking has none.
    pub position: Option<usize>,
    /// The request is the head of the queue, or a booking that has its room.
    pub is_promised: bool,
    /// A request has no start while it waits for something that has no known end.
    pub start: Option<WallTime>,
    pub wait_reason: WaitReason,
}

/// The pool as it will be once all requests up to some position in the queue have started.
#[derive(Clone)]
struct ForecastPoolState {
    timeline: PoolCapacityTimeline,
    quota_usage: QuotaUsage,
}

/// The queued requests of one priority.
struct SamePriorityRequests {
    count: usize,
    pool_after: ForecastPoolState,
}

/// A forecast of one pool's queue, to which a new request can be added without another pass.
pub struct QueueForecast {
    pub(super) pass: SchedulerPass,
    groups: BTreeMap<u32, SamePriorityRequests>,
}

impl ForecastPoolState {
    /// Starts a request as early as it can be started, and gives that time.
    fn start_earliest(
        &mut self,
        pass: &SchedulerPass,
        request: &QueuedRequest,
    ) -> Option<WallTime> {
        if request.is_owner_overdue || !capacity::fits(&pass.lasting_gpus, &request.demand) {
            return None;
        }
        let timeline = &mut self.timeline;
        timeline.now = timeline.now.max(pass.input.now);
        let from = timeline.now.max(request.not_before);
        let mut start = self
            .quota_usage
            .wait_for(&request.owner, request.quota_amount, from)?;
        // A request that waits for something other than room holds up nobody.
        if start == timeline.now {
            let placements = timeline.wait_for(pass, request)?;
            start = timeline.now;
            timeline.add_hold(&placements, Some(pass.free_time(request, start)));
        } else {
            let mut later = timeline.clone();
            later.advance_to(start);
            later.wait_for(pass, request)?;
            start = later.now;
        }
        self.quota_usage.add(
            &request.owner,
            Some(pass.free_time(request, start)),
            request.quota_amount,
        );
        Some(start)
    }
}

impl RemainingQueue {
    /// Forecasts the queue, and also gives each request's id and estimate, in order. The bookings come last.
    pub fn forecast(self) -> (QueueForecast, Vec<(u64, StartEstimate)>) {
        let head = self.promised_start();
        let Self { pass, requests } = self;
        let mut projected = ForecastPoolState {
            timeline: PoolCapacityTimeline::of(&pass.input),
            quota_usage: pass.quota_usage.clone(),
        };
        let mut groups = BTreeMap::new();
        let mut estimates = Vec::new();
        for group in requests.chunk_by(|one, next| one.0.priority == next.0.priority) {
            for (request, reason) in group {
                let start = projected.start_earliest(&pass, request);
                estimates.push((
                    request.id,
                    StartEstimate {
                        position: Some(estimates.len() + 1),
                        // A request ahead of the head may get its quota first, and then its room.
                        is_promised: head
                            .is_some_and(|(id, time)| id == request.id && start == Some(time)),
                        start,
                        wait_reason: *reason,
                    },
                ));
            }
            groups.insert(
                group[0].0.priority,
                SamePriorityRequests {
                    count: group.len(),
                    pool_after: projected.clone(),
                },
            );
        }
        estimates.extend(pass.booking_estimates());
        (QueueForecast { pass, groups }, estimates)
    }
}

impl QueueForecast {
    pub fn would_be_last(&self, priority: u32) -> bool {
        self.groups.range(..priority).next().is_none()
    }

    /// Gives a new request's estimate, or `None` if it is a booking, or would start, become the head or be first in the queue. Only a pass may
    /// decide those.
    pub fn add(&mut self, request: &QueuedRequest, now: WallTime) -> Option<StartEstimate> {
        let outranks_head = self
            .pass
            .reservation
            .as_ref()
            .is_some_and(|head| head.request.priority < request.priority);
        if outranks_head || request.booking.is_some() {
            return None;
        }
        self.pass.input.now = now;
        let RequestSchedulingOutcome::Waits(reason) = self.pass.decide_turn(request) else {
            return None;
        };
        let place = 1 + self
            .groups
            .range(request.priority..)
            .map(|(_, group)| group.count)
            .sum::<usize>();
        let (nearest, group) = self.groups.range(request.priority..).next()?;
        if *nearest != request.priority {
            self.groups.insert(
                request.priority,
                SamePriorityRequests {
                    count: 0,
                    pool_after: group.pool_after.clone(),
                },
            );
        }
        let group = self.groups.get_mut(&request.priority)?;
        group.count += 1;
        Some(StartEstimate {
            position: Some(place),
            is_promised: false,
            start: group.pool_after.start_earliest(&self.pass, request),
            wait_reason: reason,
        })
    }
}
