//! Admits a new request to one of the cluster's pools, and says when it would start there.

use uuid::Uuid;
use vgpuctl_agent::pool::admission::{OpenRequestCounts, check_request_limits};
use vgpuctl_agent::pool::bookings;
use vgpuctl_agent::pool::cluster_orders::AttemptId;
use vgpuctl_agent::pool::requests::CompleteRequest;
use vgpuctl_agent::service::ServiceError;
use vgpuctl_agent::view::preview_resource;
use vgpuctl_api::request::RequestResource;
use vgpuctl_core::capacity::{self, GpuCapacity};
use vgpuctl_core::model::{ObjectName, Problem, ProblemCode, WallTime, plural};
use vgpuctl_core::schedule::{QueuedRequest, SchedulerInput, estimated_count};

use super::pool_input::{PoolInput, beside_guest, demand_on_hosts, to_queued};
use super::view::{ClusterPool, HostPresence, PartIndex};
use super::{Leader, LeaderCall, LeaderObject, ObjectWrite};
use crate::objects::ClusterRequest;

const MAX_NODES: u32 = 256;
/// A request has this id until it is stored, which puts it last among those of its priority.
const UNSTORED_ID: u64 = u64::MAX;

fn written_request(write: &ObjectWrite) -> Option<&ClusterRequest> {
    match &write.object {
        LeaderObject::Request(Some(stored)) => Some(stored),
        _ => None,
    }
}

/// Has a caller try again if a booking or an extension is about to be written, which a new promise would not see.
pub fn wait_for_promises(unwritten: &[ObjectWrite]) -> Result<(), ServiceError> {
    let mut requests = unwritten.iter().filter_map(written_request);
    if requests.any(|stored| stored.request.is_booking() || !stored.extensions.is_empty()) {
        return Err(ServiceError::busy(
            "its cluster is storing another booking or extension",
        ));
    }
    Ok(())
}

fn why_never_fits(pool: &ClusterPool<'_>, stored: &ClusterRequest) -> Option<Problem> {
    let mut empty = Vec::new();
    for (host_index, member) in pool.members.iter().enumerate() {
        empty.extend(member.capacities.iter().map(|gpu| {
            let mut gpu: GpuCapacity = gpu.emptied();
            gpu.host_index = host_index;
            gpu
        }));
    }
    let offer = pool.offer();
    let requirements = &stored.request.requirements;
    let fits_on = |hosts: u32| {
        let (demand, _) = demand_on_hosts(&offer, requirements, hosts);
        capacity::fits(&empty, &beside_guest(pool, stored, demand))
    };
    if stored.nodes <= MAX_NODES && fits_on(stored.nodes) {
        return None;
    }
    let counts: Vec<u32> = (1..=MAX_NODES).collect();
    let message = match &stored.request.scheduling.guest {
        Some(guest) => format!(
            "{requirements} can never fit on {}, which has the guest {guest}",
            stored.origin
        ),
        None => format!(
            "{requirements} on each of {} can never fit in the pool {}: at most {} of its {} could give that",
            plural(stored.nodes as usize, "host"),
            pool.config.name,
            counts.partition_point(|hosts| fits_on(*hosts)),
            plural(pool.members.len(), "host"),
        ),
    };
    Some(Problem::invalid(
        ProblemCode::NeverFits,
        message,
        "`vgpuctl cluster status` lists the hosts, and `vgpuctl pool devices` a host's types",
    ))
}

impl Leader {
    /// Gives a pool as the scheduler sees it, and a request that is not in its queue yet.
    fn input_for(
        &self,
        pool: &ClusterPool<'_>,
        stored: &ClusterRequest,
        now: WallTime,
    ) -> (SchedulerInput, QueuedRequest) {
        let view = &self.view;
        let input = PoolInput::of(view, &PartIndex::of(view), pool, &view.ledger.value, now);
        let demand = demand_on_hosts(&pool.offer(), &stored.request.requirements, stored.nodes);
        (
            input.scheduler,
            to_queued(pool, stored, demand, &view.overdue_owners()),
        )
    }

    /// Checks a request against one pool, and reserves a booking's room there.
    fn admit(
        &self,
        pool: &ClusterPool<'_>,
        stored: &mut ClusterRequest,
        unwritten: &[ObjectWrite],
        now: WallTime,
    ) -> Result<(), Problem> {
        if let Some(problem) = why_never_fits(pool, stored) {
            return Err(problem);
        }
        let request = &stored.request;
        let new = unwritten
            .iter()
            .filter(|write| write.base.is_none())
            .filter_map(written_request);
        let all = self
            .view
            .requests
            .values()
            .map(|other| &other.value)
            .chain(new);
        let mut open = OpenRequestCounts {
            of_user: 0,
            in_all: 0,
        };
        for other in all
            .clone()
            .map(|other| &other.request)
            .filter(|other| other.ended.is_none())
        {
            open.in_all += 1;
            open.of_user +=
                usize::from(other.owner.id == request.owner.id && other.pool == pool.config.name);
        }
        let (_, amount) = demand_on_hosts(&pool.offer(), &request.requirements, stored.nodes);
        check_request_limits(&pool.config, amount, &request.scheduling, open)?;
        let on_host = all.filter(|other| other.origin == stored.origin);
        request.check_guest_is_free(&pool.config, on_host.map(|other| &other.request))?;
        if let Some(start) = request.scheduling.start_at {
            let (input, queued) = self.input_for(pool, stored, now);
            let host_of = |index: usize| Some(pool.members.get(index)?.name.clone());
            stored.request.booked =
                bookings::reserve(&pool.config, input, &queued, start, host_of)?;
        }
        Ok(())
    }

    fn has_room(&self, pool: &ClusterPool<'_>, stored: &ClusterRequest) -> bool {
        let mut gpus = Vec::new();
        for (host_index, member) in pool.members.iter().enumerate() {
            if self.view.presence(member.name) == HostPresence::Reporting {
                gpus.extend(member.capacities.iter().cloned().map(|mut gpu| {
                    gpu.host_index = host_index;
                    gpu
                }));
            }
        }
        let (demand, _) =
            demand_on_hosts(&pool.offer(), &stored.request.requirements, stored.nodes);
        capacity::fits(&gpus, &beside_guest(pool, stored, demand))
    }

    /// Gives the request as it would be stored, but for its id and its record. It joins the first of the pools that
    /// has room for it now, or else the first that admits it.
    pub(super) fn admit_to_best_pool(
        &self,
        call: &LeaderCall,
        request: &CompleteRequest,
        names: &[ObjectName],
        unwritten: &[ObjectWrite],
        now: WallTime,
    ) -> Result<ClusterRequest, ServiceError> {
        if request.scheduling.start_at.is_some() {
            wait_for_promises(unwritten)?;
        }
        let pools = self.view.pools();
        let mut refusals = Vec::new();
        let mut admitting = Vec::new();
        for name in names {
            let Some(pool) = pools.get(name) else {
                return Err(ServiceError::busy(
                    "its cluster has not heard of that pool yet",
                ));
            };
            let mut stored = ClusterRequest {
                record: Uuid::nil(),
                call: None,
                request: request.queued(UNSTORED_ID, name, &call.user, now),
                nodes: request.nodes,
                origin: call.origin.clone(),
                attempt: AttemptId::default(),
                hosts: Vec::new(),
                confirmed_attempts: Vec::new(),
                ending: None,
                extensions: Vec::new(),
            };
            match self.admit(pool, &mut stored, unwritten, now) {
                Ok(()) => admitting.push((stored, pool)),
                Err(refusal) => refusals.push(refusal),
            }
        }
        let is_only_one = admitting.len() == 1;
        let with_room = admitting
            .iter()
            .find(|(stored, pool)| is_only_one || self.has_room(pool, stored));
        if let Some((stored, _)) = with_room.or(admitting.first()) {
            return Ok(stored.clone());
        }
        refusals.sort_by_key(|problem| problem.code == ProblemCode::NeverFits);
        if refusals.is_empty() {
            refusals.push(call.user.owner.refusal("any pool"));
        }
        Err(ServiceError::refusals(refusals))
    }

    /// Describes an admitted request as it would be in the queue.
    pub(super) fn preview(
        &self,
        stored: &ClusterRequest,
        now: WallTime,
    ) -> Option<RequestResource> {
        let pools = self.view.pools();
        let pool = pools.get(&stored.request.pool)?;
        let (mut input, queued) = self.input_for(pool, stored, now);
        input.queue.push(queued);
        let max_estimates = estimated_count(input.gpus.len());
        let config = pool
            .config_of(&stored.origin)
            .unwrap_or_else(|| pool.config.clone());
        Some(RequestResource {
            nodes: stored.nodes,
            ..preview_resource(&stored.request, &config, input, max_estimates)
        })
    }
}
