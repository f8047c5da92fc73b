//! Has the scheduler make a pass over the host's own pools, and enters its decisions in the state. This module is pure.

use std::time::Duration;

use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{EndReason, ObjectName, Problem, RequestState, WallTime};
use vgpuctl_core::schedule::{RemainingQueue, schedule};

use super::allocator::DeviceAllocator;
use super::bookings::BookedDevice;
use super::holds::RequestLifecyclePass;
use super::{PoolInventory, PoolRequest, PoolState};

/// A booking that is due and cannot start is tried this often.
const BOOKING_RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// Ends the queued requests whose owner the pool no longer admits, or no longer assigns their guest to.
fn cancel_forbidden_requests(state: &mut PoolState, pool: &PoolConfig, now: WallTime) {
    let queued = state
        .requests
        .queued()
        .filter(|request| request.pool == pool.name);
    let forbidden: Vec<(Problem, PoolRequest)> = queued
        .filter_map(|request| {
            let allowed = request
                .check_owner_is_admitted(pool)
                .and_then(|()| request.check_guest_is_assigned(pool));
            Some((allowed.err()?, request.clone()))
        })
        .collect();
    for (refusal, mut request) in forbidden {
        request.cancel(now);
        state
            .history
            .push(request.history_entry(None, format!("ended: {refusal}")));
        request.errors = vec![refusal];
        state.requests.insert(request);
    }
}

impl RequestLifecyclePass<'_> {
    /// Ends the bookings whose time has passed, and has a pass made when each other one is due.
    fn review_bookings(&mut self, state: &mut PoolState) {
        let now = self.now;
        for mut request in Vec::from_iter(state.requests.bookings().cloned()) {
            let start = request.scheduling.start_at.unwrap_or(now);
            if now < start {
                self.wake_at(start);
            } else if now >= state.clock.earliest_end(request.submitted)
                && request.end_if_missed(now)
            {
                state
                    .history
                    .push(request.history_entry(None, format!("ended: {}", request.errors[0])));
                state.requests.insert(request);
            } else {
                self.wake_at(now + BOOKING_RETRY_INTERVAL);
            }
        }
    }

    /// Makes one pass of the scheduler over each pool, and gives the requests that still wait.
    pub fn schedule_queues(&mut self, state: &mut PoolState) -> Vec<(ObjectName, RemainingQueue)> {
        let now = self.now;
        self.review_bookings(state);
        let mut queues = Vec::new();
        for pool in &self.context.pools {
            cancel_forbidden_requests(state, pool, now);
            if pool.is_of_cluster {
                continue;
            }
            let inventory = PoolInventory::of(pool, state, self.context);
            let (decision, queue) = schedule(inventory.scheduler_input(now));
            queues.push((pool.name.clone(), queue));
            let moves: Vec<(u64, Vec<BookedDevice>)> = decision
                .moved_bookings
                .iter()
                .map(|(id, placements)| {
                    (
                        *id,
                        BookedDevice::all(placements, &inventory.capacities, |_| None),
                    )
                })
                .collect();
            let mut allocator = DeviceAllocator::new(&inventory, now);
            let mut starts = Vec::new();
            for (id, placements) in &decision.starts {
                if let Some(request) = state.requests.get(id)
                    && let Some(partition) = allocator.partition_of(request, placements)
                {
                    starts.push((*id, partition));
                }
            }
            state.counters = allocator.counters;
            for (id, partition) in starts {
                state.requests.update(id, |request| {
                    request.phase = RequestState::Starting;
                    request.scheduling.duration = request.duration_from(now);
                    request.booked.clear();
                });
                state.partitions.insert(partition.name.clone(), partition);
            }
            for (id, booked) in moves {
                state.requests.update(id, |request| request.booked = booked);
            }
            if let Some((evictor, victims)) = decision.eviction {
                for id in victims {
                    let Some(mut victim) = state.requests.get(&id).cloned() else {
                        continue;
                    };
                    victim.begin_to_end(state, pool, now, EndReason::Evicted, Some(evictor));
                    state.requests.insert(victim);
                    self.wake_at(now);
                }
            }
        }
        let pauses = state.requests.queued().map(|request| request.not_before);
        if let Some(time) = pauses.filter(|time| *time > now).min() {
            self.wake_at(time);
        }
        queues
    }
}
