//! A request for a timed hold.

use vgpuctl_api::request::RequestResource;
use vgpuctl_core::model::{Name, Problem, ProblemCode, ProblemKind, RequestState, Time};
use vgpuctl_core::schedule::WaitReason;

use crate::pool::{PoolRequest, PoolSnapshot};
use crate::view::device_resource;

fn warning_of(obstacle: WaitReason) -> Option<Problem> {
    match obstacle {
        WaitReason::Room => None,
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

pub fn request_resource(
    request: &PoolRequest,
    PoolSnapshot {
        book,
        sight,
        outlook,
        ..
    }: &PoolSnapshot,
) -> RequestResource {
    let partition = book.partitions.get(&Name::of_request(request.id));
    let devices = partition.map_or(&[][..], |partition| &partition.devices);
    let (is_queued, ending) = (
        request.phase == RequestState::Queued,
        request.ending.as_ref(),
    );
    let outlook = outlook.get(request.id).filter(|_| is_queued);
    let text = |time: Option<Time>| time.map(|time| time.to_string());
    let mut problems = request.errors.clone();
    problems.extend(
        partition
            .iter()
            .flat_map(|own| own.faults())
            .filter(|fault| !request.errors.contains(fault))
            .cloned(),
    );
    if let Some(partition) = partition.filter(|_| request.phase == RequestState::Overdue) {
        let blockers = sight.blockers(devices);
        problems.extend(if blockers.is_empty() {
            partition.refusals().cloned().collect()
        } else {
            blockers
        });
    }
    if let Some(halt) = sight
        .halt
        .clone()
        .filter(|_| request.phase != RequestState::Ended)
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
    problems.extend(outlook.and_then(|own| warning_of(own.obstacle)));
    if is_queued && request.terms.may_evict && !request.may_evict_in(&sight.pool(&request.pool)) {
        let message = format!(
            "it evicts nobody, as its owner is not among the `evictors` of the pool {}",
            request.pool
        );
        problems.push(Problem::warning(
            ProblemCode::MayNotEvict,
            message,
            "wait for room, or ask the operator for that right",
        ));
    }
    if is_queued && sight.pools.iter().all(|pool| pool.name != request.pool) {
        problems.push(Problem::warning(
            ProblemCode::NoPool,
            format!("the pool {} has left the config", request.pool),
            "release the request, or wait for the pool's return",
        ));
    }
    RequestResource {
        id: request.id,
        pool: request.pool.clone(),
        owner: request.owner.name.clone(),
        template: request.template.clone(),
        state: request.phase,
        reason: ending.map(|ending| ending.reason),
        evicted_by: ending.and_then(|ending| ending.evicted_by),
        size: request.ask.size,
        type_name: request.ask.type_name.clone(),
        model: request.ask.model.clone(),
        memory_gb: request.ask.memory_gb,
        priority: request.terms.priority,
        duration_seconds: request.terms.duration.as_secs(),
        idle_timeout_seconds: request.terms.idle_timeout.map(|time| time.as_secs()),
        may_evict: request.terms.may_evict,
        requeue_on_failure: request.terms.requeue_on_failure,
        requeues: request.requeues,
        position: outlook.map(|own| own.place),
        estimated_start: text(outlook.and_then(|own| own.start)),
        submitted: request.submitted.to_string(),
        started: text(request.started),
        expires: text(request.expires()),
        stop_at: text(
            ending
                .filter(|_| request.started.is_some())
                .map(|ending| ending.stop_at),
        ),
        ended: text(request.ended),
        partition: partition.map(|partition| partition.name.clone()),
        devices: devices
            .iter()
            .map(|device| device_resource(device, sight))
            .collect(),
        problems,
    }
}
