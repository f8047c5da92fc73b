//! A request for a timed hold.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::pool::DeviceResource;
use crate::model::{Kind, Name, Problem};
use crate::pool::{Obstacle, Phase, Reason, Request, Snapshot, Time};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RequestList {
    /// The holds, then the queue in order, and then those that have ended, the last first.
    pub requests: Vec<RequestResource>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Request)]
pub struct RequestResource {
    pub id: u64,
    pub pool: Name,
    pub owner: String,
    pub template: Option<Name>,
    pub state: Phase,
    /// Why it ends, or has.
    pub reason: Option<Reason>,
    pub evicted_by: Option<u64>,
    pub size: u32,
    #[serde(rename = "type")]
    pub type_name: Option<String>,
    pub model: Option<String>,
    pub memory_gb: Option<u32>,
    pub priority: u32,
    pub duration_seconds: u64,
    pub idle_timeout_seconds: Option<u64>,
    pub may_evict: bool,
    pub requeue_on_failure: bool,
    pub requeues: u32,
    /// In its pool's queue, from 1.
    pub position: Option<usize>,
    /// Null in the queue while it needs room that no hold is known to free.
    #[schema(format = DateTime)]
    pub estimated_start: Option<String>,
    #[schema(format = DateTime)]
    pub submitted: String,
    #[schema(format = DateTime)]
    pub started: Option<String>,
    #[schema(format = DateTime)]
    pub expires: Option<String>,
    /// The end of its grace period.
    #[schema(format = DateTime)]
    pub stop_at: Option<String>,
    #[schema(format = DateTime)]
    pub ended: Option<String>,
    pub partition: Option<Name>,
    pub devices: Vec<DeviceResource>,
    pub problems: Vec<Problem>,
}

fn warning_of(obstacle: Obstacle) -> Option<Problem> {
    match obstacle {
        Obstacle::Room => None,
        Obstacle::Quota => Some(Problem::warning(
            "over-quota",
            "it waits for its owner's quota",
            "give something back first",
        )),
        Obstacle::OverdueHold => Some(Problem::warning(
            "owner-overdue",
            "it does not start while its owner keeps a hold or a share beyond its time",
            "detach that guest, or stop that container",
        )),
    }
}

impl RequestResource {
    pub fn of(request: &Request, Snapshot { book, sight, outlook, .. }: &Snapshot) -> Self {
        let partition = book.partitions.get(&Name::of_request(request.id));
        let devices = partition.map_or(&[][..], |partition| &partition.devices);
        let (is_queued, ending) = (request.phase == Phase::Queued, request.ending.as_ref());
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
        if let Some(partition) = partition.filter(|_| request.phase == Phase::Overdue) {
            let blockers = sight.blockers(devices);
            problems.extend(if blockers.is_empty() {
                partition.refusals().cloned().collect()
            } else {
                blockers
            });
        }
        if let Some(halt) = sight.halt.clone().filter(|_| request.phase != Phase::Ended) {
            let message = format!(
                "request {} is stored as shown, and goes no further for now: {}",
                request.id, halt.message
            );
            problems.push(Problem { message, kind: Kind::Warning, ..halt });
        }
        problems.extend(outlook.and_then(|own| warning_of(own.obstacle)));
        if is_queued && request.terms.may_evict && !request.may_evict_in(&sight.pool(&request.pool)) {
            let message = format!(
                "it evicts nobody, as its owner is not among the `evictors` of the pool {}",
                request.pool
            );
            problems.push(Problem::warning(
                "may-not-evict",
                message,
                "wait for room, or ask the operator for that right",
            ));
        }
        if is_queued && sight.pools.iter().all(|pool| pool.name != request.pool) {
            problems.push(Problem::warning(
                "no-pool",
                format!("the pool {} has left the config", request.pool),
                "release the request, or wait for the pool's return",
            ));
        }
        Self {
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
            stop_at: text(ending.filter(|_| request.started.is_some()).map(|ending| ending.stop_at)),
            ended: text(request.ended),
            partition: partition.map(|partition| partition.name.clone()),
            devices: devices.iter().map(|device| DeviceResource::of(device, sight)).collect(),
            problems,
        }
    }
}
