//! What a cluster's leader asks of this host's pools, and how the host follows it. This module is pure.
//!
//! The host's *part* of a cluster's request is an ordinary request here, with the cluster's id. So it outlasts a
//! reboot, and ends by its own deadline, whether or not the cluster can be reached. A partition or a share that is
//! created here in a cluster's pool is a *proposal* until the leader has approved it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_core::capacity::{self, DevicePlacement};
use vgpuctl_core::config::UserQuota;
use vgpuctl_core::model::{
    EndReason, HostName, ObjectName, PciAddress, Problem, ProblemCode, RequestState, VgpuTypeId,
    WallTime,
};

use super::admission::check_running;
use super::allocator::DeviceAllocator;
use super::{
    HoldEndProgress, Partition, PartitionOperation, PoolHostContext, PoolInventory, PoolRequest,
    PoolState,
};

/// A cluster's requests have ids from this one on, and a host's own have lower ones.
pub const FIRST_CLUSTER_REQUEST_ID: u64 = 1_000_000_000;
/// A part that the leader has not confirmed by then is given up. The leader gives up sooner.
pub const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(600);
/// This time lets a new leader take over.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// The number of one attempt to start a request. No two attempts in a cluster have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AttemptId(pub u64);

/// What a host knows of the cluster's request of which it has a part. That is enough to store the request anew.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterPart {
    pub attempt: AttemptId,
    /// The request is stored in the cluster under this name.
    pub record: Uuid,
    /// The request was made on this host.
    pub origin: HostName,
    pub hosts: Vec<HostName>,
    /// Every host has its part, so the hold may begin.
    pub is_confirmed: bool,
    /// The part has been idle for the request's idle timeout.
    pub is_idle: bool,
    /// The host has followed this order to end.
    pub followed_ending: Option<PartEnding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartEnding {
    pub reason: EndReason,
    pub evicted_by: Option<u64>,
    /// The owner has released the hold, which then has no notice and no grace period.
    pub is_immediate: bool,
    /// The request has been released so many times. Each release runs `stop` again.
    pub releases: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OrderedDevice {
    pub gpu: PciAddress,
    #[serde(rename = "type")]
    pub type_id: VgpuTypeId,
    pub start: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartAction {
    Start {
        request: Box<PoolRequest>,
        devices: Vec<OrderedDevice>,
    },
    Hold,
    /// The part is given up, unless it has been confirmed.
    Abandon,
    End(PartEnding),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartOrder {
    pub id: u64,
    pub attempt: AttemptId,
    pub action: PartAction,
    /// The hold has been extended to this duration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duration: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProposalVerdict {
    /// This is the serial number of the partition or the share.
    pub serial: u64,
    pub refusal: Option<Problem>,
}

/// The orders say what should be, and can be followed any number of times. The absence of an order ends nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolOrders {
    pub parts: Vec<PartOrder>,
    pub verdicts: Vec<ProposalVerdict>,
    /// Another host has a stricter quota for each of these pools, so the cluster has this one.
    pub quotas: BTreeMap<ObjectName, UserQuota>,
}

impl PoolOrders {
    /// Says whether following the orders would hand out devices.
    pub fn starts_a_part(&self, state: &PoolState) -> bool {
        self.parts.iter().any(|order| {
            let known = state.requests.get(&order.id).and_then(PoolRequest::attempt);
            matches!(order.action, PartAction::Start { .. }) && known != Some(order.attempt)
        })
    }
}

impl PoolRequest {
    pub fn attempt(&self) -> Option<AttemptId> {
        self.part.as_ref().map(|part| part.attempt)
    }

    pub(super) fn awaits_confirmation(&self) -> bool {
        self.part.as_ref().is_some_and(|part| !part.is_confirmed)
    }

    pub(super) fn abandon(&mut self, state: &mut PoolState, cause: &str, now: WallTime) {
        self.phase = RequestState::Ending;
        self.ending = Some(HoldEndProgress::immediate(EndReason::Failed, now));
        state
            .history
            .push(self.history_entry(None, format!("is given up: {cause}")));
    }
}

/// Makes the partition for a part, if the room that the leader has chosen is free here.
fn place_part(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    request: &PoolRequest,
    devices: &[OrderedDevice],
) -> Result<Partition, Problem> {
    let no_room = || {
        Problem::failed(
            ProblemCode::NoRoom,
            "the room that was chosen for it is not free any more",
            "it waits for other room",
        )
    };
    let pool = context.pool(&request.pool);
    if check_running(context).is_err() || !pool.is_of_cluster || devices.is_empty() {
        return Err(no_room());
    }
    let inventory = PoolInventory::of(&pool, state, context);
    let mut gpus = inventory.capacities.clone();
    let place = |device: &OrderedDevice| {
        let gpu_index = gpus.iter().position(|gpu| gpu.address == device.gpu)?;
        let type_index = gpus[gpu_index].offered_index(&device.type_id)?;
        if !gpus[gpu_index]
            .possible_starts(type_index)
            .contains(&device.start)
        {
            return None;
        }
        let placement = DevicePlacement {
            gpu_index,
            type_index,
            start: device.start,
        };
        capacity::occupy(&mut gpus, None, &[placement]);
        Some(placement)
    };
    let placements: Option<Vec<DevicePlacement>> = devices.iter().map(place).collect();
    let mut allocator = DeviceAllocator::new(&inventory, now);
    let partition = placements
        .and_then(|placements| allocator.partition_of(request, &placements))
        .ok_or_else(no_room)?;
    state.counters = allocator.counters;
    Ok(partition)
}

fn start_part(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    mut request: PoolRequest,
    devices: &[OrderedDevice],
) {
    let earlier = state.requests.get(&request.id);
    if request.id < FIRST_CLUSTER_REQUEST_ID
        || earlier
            .is_some_and(|earlier| earlier.has_devices() || earlier.attempt() == request.attempt())
    {
        return;
    }
    request.submitted = now;
    request.not_before = WallTime::default();
    request.errors.clear();
    match place_part(state, context, now, &request, devices) {
        Ok(partition) => {
            request.phase = RequestState::Starting;
            state
                .history
                .push(request.history_entry(None, "starts its part on this host"));
            state.partitions.insert(partition.name.clone(), partition);
        }
        Err(refusal) => {
            request.phase = RequestState::Ended;
            request.ending = Some(HoldEndProgress::immediate(EndReason::Failed, now));
            request.ended = Some(now);
            request.errors.push(refusal);
        }
    }
    state.requests.insert(request);
}

fn end_part(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    request: &mut PoolRequest,
    order: PartEnding,
) {
    if request
        .part
        .as_mut()
        .is_none_or(|part| part.followed_ending.replace(order) == Some(order))
    {
        return;
    }
    let pool = context.pool(&request.pool);
    if order.reason == EndReason::Released {
        request.release_hold(&pool, now, order.is_immediate);
        state.history.push(request.history_entry(None, "release"));
    } else if request.ending.is_none() {
        request.begin_to_end(state, &pool, now, order.reason, order.evicted_by);
    }
}

fn follow_part_order(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    order: &PartOrder,
) {
    if let PartAction::Start { request, devices } = &order.action {
        return start_part(state, context, now, PoolRequest::clone(request), devices);
    }
    let known = state.requests.get(&order.id);
    let live =
        known.filter(|request| request.attempt() == Some(order.attempt) && request.has_devices());
    let Some(mut request) = live.cloned() else {
        return;
    };
    if let Some(duration) = order
        .duration
        .filter(|duration| *duration > request.scheduling.duration)
    {
        request.set_duration(duration);
        if request.can_be_extended(now) {
            request.phase = RequestState::Holding;
            request.ending = None;
            state
                .history
                .push(request.history_entry(None, request.describe_extension()));
        }
    }
    match (&order.action, &mut request.part) {
        (PartAction::Hold, Some(part)) => part.is_confirmed = true,
        (PartAction::Abandon | PartAction::End(_), Some(part)) if !part.is_confirmed => {
            if request.ending.is_none() {
                request.abandon(state, "the request has not got all its parts", now);
            }
        }
        (PartAction::End(ending), _) => end_part(state, context, now, &mut request, *ending),
        (PartAction::Start { .. } | PartAction::Hold | PartAction::Abandon, _) => {}
    }
    state.requests.insert(request);
}

fn settle_proposal(state: &mut PoolState, verdict: &ProposalVerdict) {
    let mut partitions = state.partitions.values_mut();
    let Some(partition) =
        partitions.find(|partition| partition.is_proposal && partition.serial == verdict.serial)
    else {
        return;
    };
    partition.is_proposal = false;
    // Nothing has been made on a GPU for a proposal.
    if let Some(refusal) = &verdict.refusal
        && partition.operation == PartitionOperation::Creating
    {
        partition.devices.clear();
        partition.operation = PartitionOperation::Failed;
        partition.errors = vec![refusal.clone()];
        state
            .history
            .push(partition.history_entry(None, format!("is refused: {refusal}")));
    }
}

pub fn follow_orders(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    orders: &PoolOrders,
) {
    for order in &orders.parts {
        follow_part_order(state, context, now, order);
    }
    for verdict in &orders.verdicts {
        settle_proposal(state, verdict);
    }
}

/// Refuses the proposals that no leader has answered, and gives the time at which the next is due.
pub(super) fn refuse_unanswered_proposals(
    state: &mut PoolState,
    now: WallTime,
) -> Option<WallTime> {
    let proposals = state
        .partitions
        .values()
        .filter(|partition| partition.is_proposal);
    let deadlines: Vec<(WallTime, u64)> = proposals
        .map(|partition| (partition.created + APPROVAL_TIMEOUT, partition.serial))
        .collect();
    for (_, serial) in deadlines.iter().filter(|(deadline, _)| *deadline <= now) {
        let refusal = Problem::failed(
            ProblemCode::ClusterUnavailable,
            "the cluster's leader has not answered, and nothing starts in its pools without it",
            "see `vgpuctl cluster status`, and try again",
        );
        settle_proposal(
            state,
            &ProposalVerdict {
                serial: *serial,
                refusal: Some(refusal),
            },
        );
    }
    deadlines
        .iter()
        .map(|(deadline, _)| *deadline)
        .filter(|deadline| *deadline > now)
        .min()
}

/// Ends a request of this host's own queue, once the cluster has it under `new_id`.
pub fn note_moved_request(
    state: &mut PoolState,
    now: WallTime,
    id: u64,
    moved: Result<u64, Problem>,
) {
    let queued = state
        .requests
        .get(&id)
        .filter(|request| request.phase == RequestState::Queued);
    let Some(mut request) = queued.cloned() else {
        return;
    };
    let note = moved.map_or_else(
        |refusal| refusal,
        |new_id| {
            let message = format!("its pool has joined a cluster, where it is request {new_id}");
            Problem::warning(
                ProblemCode::RequestMoved,
                message,
                format!("run `vgpuctl request show {new_id}`"),
            )
        },
    );
    state
        .history
        .push(request.history_entry(None, format!("ended: {note}")));
    request.cancel(now);
    request.errors = vec![note];
    state.requests.insert(request);
}
