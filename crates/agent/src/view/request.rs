//! Makes the API's document of a request for a timed hold.

use vgpuctl_api::request::RequestResource;
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{ObjectName, Problem, ProblemCode, ProblemKind, RequestState, WallTime};
use vgpuctl_core::schedule::{SchedulerInput, StartEstimate, WaitReason, schedule};

use crate::pool::{PoolRequest, PoolSnapshot};
use crate::view::device_resource;

fn warning_of(reason: WaitReason) -> Option<Problem> {
    match reason {
        WaitReason::Room | WaitReason::BookedTime => None,
        WaitReason::BookedRoomLost => Some(Problem::warning(
            ProblemCode::BookingAtRisk,
            "its room has gone to an overdue hold or a request that evicts, or its GPU is cordoned or out of order, and no other is free for its time",
            "it starts if room returns in time; tell the operator",
        )),
        WaitReason::Quota => Some(Problem::warning(
            ProblemCode::OverQuota,
            "it waits for its owner's quota",
            "give something back first",
        )),
        WaitReason::OverdueHold => Some(Problem::warning(
            ProblemCode::OwnerOverdue,
            "it does not start while its owner keeps a hold or a share beyond its time",
            "detach that guest, or stop that container",
        )),
    }
}

pub fn request_resource(request: &PoolRequest, snapshot: &PoolSnapshot) -> RequestResource {
    let context = &snapshot.context;
    let partition = snapshot
        .state
        .partitions
        .get(&ObjectName::of_request(request.id));
    let devices = partition.map_or(&[][..], |partition| &partition.devices);
    let is_queued = request.phase == RequestState::Queued;
    let estimate = if is_queued {
        snapshot.estimates.get(request.id)
    } else {
        None
    };
    let mut problems = request.errors.clone();
    problems.extend(
        partition
            .iter()
            .flat_map(|partition| partition.faults())
            .filter(|fault| !request.errors.contains(fault))
            .cloned(),
    );
    if let Some(partition) = partition
        && request.phase == RequestState::Overdue
    {
        let blockers = [context.blockers(devices), partition.claim_blockers()].concat();
        problems.extend(if blockers.is_empty() {
            partition.blocking_guests().cloned().collect()
        } else {
            blockers
        });
    }
    if request.scheduling.namespace.is_some()
        && !devices.is_empty()
        && !context.pool(&request.pool).holds_for_pods
    {
        problems.push(Problem::warning(
            ProblemCode::NotOffered,
            "no pod can claim its devices on a host that has no `[kubernetes]`",
            "have the operator add that table on each host of the pool",
        ));
    }
    if let Some(halt) = context.halt_reason.clone()
        && request.phase != RequestState::Ended
    {
        let message = format!(
            "request {} is stored as shown, and goes no further for now: {}",
            request.id, halt.message
        );
        problems.push(Problem {
            message,
            kind: ProblemKind::Warning,
            ..halt
        });
    }
    problems.extend(queue_warnings(
        request,
        estimate,
        &context.pool(&request.pool),
    ));
    if is_queued && context.pools.iter().all(|pool| pool.name != request.pool) {
        problems.push(Problem::warning(
            ProblemCode::NoPool,
            format!("the pool {} has left the config", request.pool),
            "release the request, or wait for the pool's return",
        ));
    }
    RequestResource {
        partition: partition.map(|partition| partition.name.clone()),
        devices: devices
            .iter()
            .map(|device| device_resource(device, context))
            .collect(),
        problems,
        ..bare_request_resource(request, estimate, &context.pool(&request.pool))
    }
}

/// Makes the document of a request that has not been stored, from a pass over a queue that has it.
pub fn preview_resource(
    request: &PoolRequest,
    pool: &PoolConfig,
    input: SchedulerInput,
    max_estimates: usize,
) -> RequestResource {
    let now = input.now;
    let (decision, mut queue) = schedule(input);
    let mut waiting = queue.waiting().zip(1..);
    let unestimated =
        waiting
            .find(|((id, _), _)| *id == request.id)
            .map(|((_, wait_reason), position)| StartEstimate {
                position: Some(position),
                is_promised: false,
                start: None,
                wait_reason,
            });
    drop(waiting);
    let position = unestimated
        .and_then(|estimate| estimate.position)
        .unwrap_or(0);
    queue.truncate(position.min(max_estimates));
    let (_, estimates) = queue.forecast();
    let estimated = estimates.into_iter().find(|(id, _)| *id == request.id);
    let estimate = estimated.map(|(_, estimate)| estimate).or(unestimated);
    let mut resource = RequestResource {
        id: 0,
        problems: queue_warnings(request, estimate.as_ref(), pool),
        ..bare_request_resource(request, estimate.as_ref(), pool)
    };
    resource
        .problems
        .extend(not_estimated_warning(estimate.as_ref(), max_estimates));
    if decision.starts.iter().any(|(id, _)| *id == request.id) {
        resource.state = RequestState::Starting;
        resource.estimated_start = Some(now.to_string());
    }
    resource
}

/// Warns of a request that is too far back in its queue for an estimate.
pub fn not_estimated_warning(
    estimate: Option<&StartEstimate>,
    max_estimates: usize,
) -> Option<Problem> {
    (estimate?.position? > max_estimates).then(|| {
        Problem::warning(
            ProblemCode::NotEstimated,
            format!("only the first {max_estimates} requests of this pool have an estimated start"),
            "look again later",
        )
    })
}

/// Says what a queued request waits for, beyond room.
pub fn queue_warnings(
    request: &PoolRequest,
    estimate: Option<&StartEstimate>,
    pool: &PoolConfig,
) -> Vec<Problem> {
    let mut warnings =
        Vec::from_iter(estimate.and_then(|estimate| warning_of(estimate.wait_reason)));
    if request.phase == RequestState::Queued
        && request.scheduling.may_evict
        && !request.may_evict_in(pool)
    {
        let message = format!(
            "it evicts nobody, as its owner is not among the `evictors` of the pool {}",
            request.pool
        );
        warnings.push(Problem::warning(
            ProblemCode::MayNotEvict,
            message,
            "wait for room, or ask the operator for that right",
        ));
    }
    warnings
}

/// Makes the document of a request, without its devices and its problems.
pub fn bare_request_resource(
    request: &PoolRequest,
    estimate: Option<&StartEstimate>,
    pool: &PoolConfig,
) -> RequestResource {
    let ending = request.ending.as_ref();
    let text = |time: Option<WallTime>| time.map(|time| time.to_string());
    RequestResource {
        id: request.id,
        nodes: request
            .part
            .as_ref()
            .map_or(1, |part| part.hosts.len() as u32),
        pool: request.pool.clone(),
        owner: request.owner.name.clone(),
        template: request.template.clone(),
        state: request.phase,
        reason: ending.map(|ending| ending.reason),
        evicted_by: ending.and_then(|ending| ending.evicted_by),
        size: request.requirements.size,
        type_name: request.requirements.type_name.clone(),
        model: request.requirements.model.clone(),
        memory_gb: request.requirements.memory_gb,
        priority: request.scheduling.priority,
        duration_seconds: request.scheduling.duration.as_secs(),
        idle_timeout_seconds: pool
            .idle_timeout_for(request.scheduling.idle_timeout)
            .map(|time| time.as_secs()),
        may_evict: request.scheduling.may_evict,
        requeue_on_failure: request.scheduling.requeue_on_failure,
        requeues: request.requeues,
        namespace: request
            .scheduling
            .namespace
            .as_ref()
            .map(ToString::to_string),
        guest: request.scheduling.guest.as_ref().map(ToString::to_string),
        start_at: text(request.scheduling.start_at),
        promised: estimate.is_some_and(|estimate| estimate.is_promised),
        awaits_start: request.phase == RequestState::Holding && request.progress.awaits_start,
        position: estimate.and_then(|estimate| estimate.position),
        estimated_start: text(estimate.and_then(|estimate| estimate.start)),
        submitted: request.submitted.to_string(),
        started: text(request.started),
        expires: text(request.expires()),
        stop_at: text(request.started.and(ending).map(|ending| ending.stop_at)),
        ended: text(request.ended),
        partition: None,
        devices: Vec::new(),
        problems: Vec::new(),
    }
}
