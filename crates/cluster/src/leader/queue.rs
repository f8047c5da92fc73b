//! Has the scheduler make a pass over one of the cluster's pools, and enters its decisions in the ledger.

use std::collections::BTreeMap;
use std::time::Duration;

use vgpuctl_agent::pool::admission::{check_quota_amount, owner_overdue};
use vgpuctl_agent::pool::bookings::BookedDevice;
use vgpuctl_agent::pool::cluster_orders::{AttemptId, OrderedDevice};
use vgpuctl_core::capacity::{DevicePlacement, GpuCapacity};
use vgpuctl_core::model::{EndReason, HostName, Problem, ProblemCode, WallTime};
use vgpuctl_core::schedule::{
    RemainingQueue, SchedulerInput, StartEstimate, estimated_count, schedule_at_most,
};

use super::ObjectWrite;
use super::holds::{MAX_ENDINGS, ending_for};
use super::pool_input::{OpenProposal, PoolInput};
use super::view::{ClusterPool, ClusterView, PartIndex};
use crate::objects::{EndDecision, Ledger, ProposalApproval, StartDecision};

/// These limits keep the ledger small. What they hold back is decided as soon as the hosts have caught up.
const MAX_STARTS: usize = 256;
const MAX_STARTING_DEVICES: usize = 4096;
const MAX_APPROVALS: usize = 256;
/// This limit keeps one pass short.
const MAX_STARTS_IN_A_PASS: usize = 64;

/// The requests that waited after the last pass. Their starts are estimated only once somebody asks.
pub struct QueueOutlook {
    remaining: Option<RemainingQueue>,
    gpu_count: usize,
    estimates: BTreeMap<u64, StartEstimate>,
}

impl QueueOutlook {
    pub fn estimate(&mut self, id: u64) -> Option<StartEstimate> {
        if let Some(mut remaining) = self.remaining.take() {
            let positions = remaining.waiting().zip(1..);
            self.estimates = positions
                .map(|((id, wait_reason), position)| {
                    (
                        id,
                        StartEstimate {
                            position: Some(position),
                            is_promised: false,
                            start: None,
                            wait_reason,
                        },
                    )
                })
                .collect();
            remaining.truncate(self.estimated_count());
            self.estimates.extend(remaining.forecast().1);
        }
        self.estimates.get(&id).copied()
    }

    pub fn estimated_count(&self) -> usize {
        estimated_count(self.gpu_count)
    }
}

/// Says whether the queue would do the same if a proposal's room were free.
fn leaves_queue_alone(input: &SchedulerInput, hold_index: usize) -> bool {
    let outcome = |input: SchedulerInput| {
        let (decision, remaining) = schedule_at_most(input, MAX_STARTS_IN_A_PASS);
        (
            Vec::from_iter(decision.starts.iter().map(|(id, _)| *id)),
            remaining.promised_start(),
            Vec::from_iter(remaining.booking_estimates()),
        )
    };
    let takes_room = input
        .gpus
        .iter()
        .flat_map(GpuCapacity::hold_indexes)
        .any(|index| index == hold_index);
    if input.queue.is_empty() || !takes_room {
        return true;
    }
    let mut without = input.clone();
    for gpu in &mut without.gpus {
        gpu.release(|index| index == hold_index);
    }
    outcome(input.clone()) == outcome(without)
}

fn judge_proposal(
    view: &ClusterView,
    pool: &ClusterPool<'_>,
    input: &SchedulerInput,
    proposal: &OpenProposal<'_>,
) -> Result<(), Problem> {
    let owner = &input.holds[proposal.hold_index].owner;
    if view.overdue_owners().contains(&**owner) {
        return Err(owner_overdue());
    }
    let owned = input.holds.iter().filter(|hold| hold.owner == *owner);
    let held = owned.fold((0, 0), |(devices, mib), hold| {
        (devices + hold.quota_amount.0, mib + hold.quota_amount.1)
    });
    // A proposal has no end, so it counts beside the largest of its owner's bookings.
    let booked = input
        .queue
        .iter()
        .filter(|request| request.booking.is_some() && request.owner == *owner);
    let booked = booked.fold((0, 0), |most, request| {
        (
            most.0.max(request.quota_amount.0),
            most.1.max(request.quota_amount.1),
        )
    });
    check_quota_amount(
        &pool.config,
        proposal.quota_amount,
        (held.0 + booked.0, held.1 + booked.1),
    )?;
    if !leaves_queue_alone(input, proposal.hold_index) {
        let message = format!(
            "the room in the pool {} is promised to a request in the queue, or to a booking",
            pool.config.name
        );
        return Err(Problem::failed(
            ProblemCode::ReservedForQueue,
            message,
            "`vgpuctl request create` waits for room",
        ));
    }
    Ok(())
}

fn start_decision(
    pool: &ClusterPool<'_>,
    gpus: &[GpuCapacity],
    id: u64,
    attempt: AttemptId,
    placements: &[DevicePlacement],
    duration: Option<Duration>,
) -> StartDecision {
    let mut parts: BTreeMap<&HostName, Vec<OrderedDevice>> = BTreeMap::new();
    let mut mib = 0;
    for placement in placements {
        let gpu = &gpus[placement.gpu_index];
        let placeable = &gpu.placeable.types[placement.type_index];
        mib += placeable.memory_mib;
        let device = OrderedDevice {
            gpu: gpu.address,
            type_id: placeable.id.clone(),
            start: placement.start,
        };
        parts
            .entry(pool.members[gpu.host_index].name)
            .or_default()
            .push(device);
    }
    let count = parts.len().max(1);
    StartDecision {
        id,
        attempt,
        duration,
        part_amount: (
            (placements.len() / count) as u32,
            mib.div_ceil(count as u64),
        ),
        parts: parts
            .into_iter()
            .map(|(host, devices)| (host.clone(), devices))
            .collect(),
    }
}

fn starting_devices(ledger: &Ledger) -> usize {
    let parts = ledger.starts.iter().flat_map(|start| &start.parts);
    parts.map(|(_, devices)| devices.len()).sum()
}

pub fn schedule_pool(
    view: &ClusterView,
    parts: &PartIndex<'_>,
    pool: &ClusterPool<'_>,
    ledger: &mut Ledger,
    refusals: &mut BTreeMap<(HostName, u64), Problem>,
    writes: &mut Vec<ObjectWrite>,
    now: WallTime,
) -> QueueOutlook {
    let PoolInput {
        mut scheduler,
        proposals,
        ..
    } = PoolInput::of(view, parts, pool, ledger, now);
    for proposal in proposals {
        let key = (proposal.host.clone(), proposal.serial);
        if refusals.contains_key(&key) || ledger.approvals.len() >= MAX_APPROVALS {
            continue;
        }
        match judge_proposal(view, pool, &scheduler, &proposal) {
            Ok(()) => {
                scheduler.holds[proposal.hold_index].quota_amount = proposal.quota_amount;
                ledger.approvals.push(ProposalApproval {
                    host: key.0,
                    pool: pool.config.name.clone(),
                    serial: key.1,
                });
            }
            Err(refusal) => _ = refusals.insert(key, refusal),
        }
    }

    let gpus = scheduler.gpus.clone();
    let max_starts = MAX_STARTS
        .saturating_sub(ledger.starts.len())
        .min(MAX_STARTS_IN_A_PASS);
    let (decision, remaining) = schedule_at_most(scheduler, max_starts);
    for (id, placements) in &decision.starts {
        if starting_devices(ledger) >= MAX_STARTING_DEVICES {
            break;
        }
        ledger.last_attempt.0 += 1;
        let booking = view
            .request(*id)
            .filter(|stored| stored.request.is_booking());
        ledger.starts.push(start_decision(
            pool,
            &gpus,
            *id,
            ledger.last_attempt,
            placements,
            booking.map(|stored| stored.request.duration_from(now)),
        ));
    }
    for (id, placements) in &decision.moved_bookings {
        let Some(stored) = view.requests.get(id) else {
            continue;
        };
        let mut moved = stored.value.clone();
        moved.request.booked = BookedDevice::all(placements, &gpus, |index| {
            Some(pool.members.get(index)?.name.clone())
        });
        let is_changed = moved != stored.value;
        let write = ObjectWrite::of_request(Some(stored.version), moved);
        if is_changed && writes.iter().all(|other| other.name != write.name) {
            writes.push(write);
        }
    }
    if let Some((evictor, victims)) = decision.eviction {
        let room = MAX_ENDINGS.saturating_sub(ledger.endings.len());
        let victims = victims
            .into_iter()
            .filter_map(|id| view.request(id))
            .take(room);
        ledger.endings.extend(victims.map(|victim| EndDecision {
            id: victim.request.id,
            attempt: victim.attempt,
            ending: ending_for(EndReason::Evicted, Some(evictor)),
            cause: None,
        }));
    }
    QueueOutlook {
        remaining: Some(remaining),
        gpu_count: gpus.len(),
        estimates: BTreeMap::new(),
    }
}
