//! What a user may do with requests.

use std::cmp::Reverse;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_core::capacity;
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{
    EndReason, GuestName, KubernetesName, ObjectName, Problem, ProblemCode, RequestState,
    VgpuTypeRef, WallTime, format_duration,
};

use super::access::not_found;
use super::bookings;
use super::hold_start::HoldProgress;
use super::partitions::wrong_state;
use super::templates::RequestTemplate;
use super::{
    AuthenticatedUser, DeviceRequirements, HoldEndProgress, PoolHostContext, PoolInventory,
    PoolRequest, PoolState, RequestSchedulingOptions, templates,
};
use crate::pool::admission::{
    OpenRequestCounts, bad_value, check_priority, check_priority_quota, check_quota,
    check_request_limits, check_running, check_scheduling, check_size, check_text,
};

const DEFAULT_PRIORITY: u32 = 101;
const MAX_DEVICES_OF_REQUEST: u32 = 1024;

/// What a user asks for in a new request. Each field that is given overrides the template.
#[derive(Clone, Debug, Default)]
pub struct RequestSpec {
    pub template: Option<ObjectName>,
    pub pool: Option<ObjectName>,
    pub nodes: Option<u32>,
    pub size: Option<u32>,
    pub type_name: Option<String>,
    pub model: Option<String>,
    pub memory_gb: Option<u32>,
    pub priority: Option<u32>,
    pub duration: Option<Duration>,
    /// A timeout of zero turns the template's timeout off.
    pub idle_timeout: Option<Duration>,
    pub may_evict: Option<bool>,
    pub requeue_on_failure: Option<bool>,
    pub namespace: Option<KubernetesName>,
    pub guest: Option<GuestName>,
    pub start_at: Option<WallTime>,
}

/// A request that has all its values, from its spec, its template or the defaults.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CompleteRequest {
    pub template: Option<ObjectName>,
    pub pool: Option<ObjectName>,
    pub nodes: u32,
    pub requirements: DeviceRequirements,
    pub scheduling: RequestSchedulingOptions,
}

impl CompleteRequest {
    pub fn queued(
        &self,
        id: u64,
        pool: &ObjectName,
        user: &AuthenticatedUser,
        now: WallTime,
    ) -> PoolRequest {
        PoolRequest {
            id,
            pool: pool.clone(),
            owner: user.owner.clone(),
            owner_rights: user.rights(),
            template: self.template.clone(),
            requirements: self.requirements.clone(),
            scheduling: self.scheduling.clone(),
            phase: RequestState::Queued,
            submitted: now,
            not_before: WallTime::default(),
            started: None,
            ending: None,
            ended: None,
            requeues: 0,
            errors: Vec::new(),
            part: None,
            booked: Vec::new(),
            progress: HoldProgress::default(),
        }
    }
}

impl RequestSpec {
    /// `template` is the one that the spec names.
    pub fn complete(
        &self,
        template: Option<&RequestTemplate>,
        context: &PoolHostContext,
    ) -> Result<CompleteRequest, Problem> {
        let nodes = self
            .nodes
            .or(template.map(|saved| saved.nodes))
            .unwrap_or(1);
        // A type says it all, so the template's shape and memory give way to it.
        let shape = if self.type_name.is_none() {
            template
        } else {
            None
        };
        let catalogues = context
            .report
            .observed_gpus()
            .filter_map(|gpu| gpu.catalogue.as_ref());
        let is_type = |text: &&String| {
            catalogues
                .flat_map(|catalogue| &catalogue.types)
                .any(|vgpu_type| VgpuTypeRef::new(text).matches(&vgpu_type.id, &vgpu_type.name))
        };
        let saved_shape = shape.map(|template| &template.shape);
        let mut type_name = self.type_name.as_ref();
        let mut model = self.model.as_ref();
        match saved_shape.filter(is_type) {
            Some(saved_type) if self.memory_gb.is_none() && model.is_none() => {
                type_name = Some(saved_type)
            }
            Some(_) => {}
            None => model = model.or(saved_shape),
        }
        let device_spec = DeviceRequirements {
            size: self.size.or(template.map(|saved| saved.size)).unwrap_or(1),
            type_name: type_name.cloned(),
            model: model.filter(|model| !model.trim().is_empty()).cloned(),
            memory_gb: self
                .memory_gb
                .or(shape.map(|saved| saved.memory_gb))
                .filter(|gigabytes| *gigabytes > 0),
        };
        let saved = template.map(|saved| &saved.scheduling);
        let no_duration = || {
            Problem::invalid(
                ProblemCode::MissingKey,
                "the request has no `duration`",
                "say for how long, such as 2h, or name a template",
            )
        };
        let scheduling = RequestSchedulingOptions {
            priority: self
                .priority
                .or(saved.map(|saved| saved.priority))
                .unwrap_or(DEFAULT_PRIORITY),
            duration: self
                .duration
                .or(saved.map(|saved| saved.duration))
                .ok_or_else(no_duration)?,
            idle_timeout: self
                .idle_timeout
                .or(template.and_then(|template| template.idle_timeout()))
                .filter(|time| !time.is_zero()),
            may_evict: self
                .may_evict
                .or(saved.map(|saved| saved.may_evict))
                .unwrap_or(false),
            requeue_on_failure: self
                .requeue_on_failure
                .or(saved.map(|saved| saved.requeue_on_failure))
                .unwrap_or(false),
            namespace: self.namespace.clone(),
            guest: self.guest.clone(),
            start_at: self.start_at,
        };
        if self.guest.is_some() && (nodes > 1 || self.namespace.is_some()) {
            return Err(bad_value(
                "a guest is on one host, and is no pod",
                "leave out the guest, or else the nodes and the namespace",
            ));
        }
        check_size(device_spec.size)?;
        check_text("type", device_spec.type_name.as_deref().unwrap_or_default())?;
        check_text("model", device_spec.model.as_deref().unwrap_or_default())?;
        check_scheduling(&scheduling)?;
        if nodes == 0 || nodes.saturating_mul(device_spec.size) > MAX_DEVICES_OF_REQUEST {
            let message = format!(
                "{nodes} nodes with {} devices each make no request",
                device_spec.size
            );
            return Err(bad_value(
                message,
                format!("ask for 1 to {MAX_DEVICES_OF_REQUEST} devices in all"),
            ));
        }
        let cluster_pool = context
            .pools
            .iter()
            .map(|pool| &pool.name)
            .find(|name| template.is_some_and(|saved| saved.cluster == name.as_str()));
        Ok(CompleteRequest {
            template: self.template.clone(),
            pool: self.pool.as_ref().or(cluster_pool).cloned(),
            nodes,
            requirements: device_spec,
            scheduling,
        })
    }
}

/// What a new request would wait for in one pool. The lesser value is the better pool.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NewRequestWaitReasons {
    lacks_room_or_quota: bool,
    has_queue: bool,
}

/// Checks a request against its pool, reserves a booking's room, and says what it would have to wait for there.
fn admit(
    inventory: &PoolInventory<'_>,
    state: &PoolState,
    request: &mut PoolRequest,
    now: WallTime,
) -> Result<NewRequestWaitReasons, Problem> {
    let pool = inventory.pool;
    let device_spec = &request.requirements;
    let scheduling = &request.scheduling;
    request.check_guest_is_assigned(pool)?;
    request.check_guest_is_free(pool, state.requests.values())?;
    if scheduling.namespace.is_some() && !pool.holds_for_pods {
        return Err(bad_value(
            format!(
                "the pool {} holds nothing for pods, as this host has no `[kubernetes]`",
                pool.name
            ),
            "leave the namespace out, or have the operator add that table",
        ));
    }
    let (demand, amount) = inventory.demand(device_spec);
    if let Some(problem) = inventory.why_never_fits(device_spec) {
        return Err(problem);
    }
    let open = OpenRequestCounts {
        of_user: state.requests.count_open_of(&pool.name, &request.owner.id),
        in_all: state.requests.count_open(),
    };
    check_request_limits(pool, amount, scheduling, open)?;
    if let Some(start) = scheduling.start_at {
        let queued = request.to_queued(pool, (demand.clone(), amount), &state.overdue_owners(now));
        request.booked =
            bookings::reserve(pool, inventory.scheduler_input(now), &queued, start, |_| {
                None
            })?;
    }
    let is_within_quota =
        check_quota(pool, amount, state.held_by(&request.owner, &pool.name)).is_ok();
    Ok(NewRequestWaitReasons {
        lacks_room_or_quota: !(is_within_quota && capacity::fits(&inventory.capacities, &demand)),
        has_queue: state.requests.count_in(&pool.name, RequestState::Queued) > 0,
    })
}

/// Queues a request, and gives its id. If no pool is named, it joins the first that has room now,
/// or else the first that could ever have.
pub fn submit(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    user: &AuthenticatedUser,
    spec: &RequestSpec,
) -> Result<u64, Vec<Problem>> {
    check_running(context)?;
    let template = spec
        .template
        .as_ref()
        .map(|name| templates::find(state, name))
        .transpose()?;
    let complete = spec.complete(template, context)?;
    submit_complete(state, context, now, user, &complete)
}

/// Queues a request in one of the host's own pools.
pub fn submit_complete(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    user: &AuthenticatedUser,
    complete: &CompleteRequest,
) -> Result<u64, Vec<Problem>> {
    check_running(context)?;
    let mut pools = user.pools_to_create_in(&context.pools, complete.pool.as_ref())?;
    pools.retain(|pool| !pool.is_of_cluster);
    if complete.nodes != 1 {
        let message = format!(
            "the request is for {} nodes, and its pool is on one host",
            complete.nodes
        );
        return Err(Problem::invalid(
            ProblemCode::NeverFits,
            message,
            "ask a pool that has `allocator = \"cluster\"`",
        )
        .into());
    }
    if pools.is_empty() {
        return Err(Problem::failed(
            ProblemCode::ClusterUnavailable,
            "the pool is a cluster's, and this host is not in the cluster yet",
            "see `vgpuctl status`, and try again",
        )
        .into());
    }
    let mut admitting = Vec::new();
    let mut refusals = Vec::new();
    for pool in pools {
        let inventory = PoolInventory::of(pool, state, context);
        let mut request = complete.queued(state.counters.requests + 1, &pool.name, user, now);
        match admit(&inventory, state, &mut request, now) {
            Ok(wait) => admitting.push((wait, request)),
            Err(problem) => refusals.push(problem),
        }
    }
    let Some((_, request)) = admitting.into_iter().min_by_key(|(wait, _)| *wait) else {
        refusals.sort_by_key(|problem| problem.code == ProblemCode::NeverFits);
        return Err(refusals);
    };
    state.counters.requests = request.id;
    let pool = &request.pool;
    let verb = match request.scheduling.start_at {
        Some(start) => format!("book from {start}"),
        None => "queue".to_owned(),
    };
    let duration = format_duration(request.scheduling.duration);
    let priority = request.scheduling.priority;
    state.history.push(request.history_entry(
        Some(&user.owner),
        format!(
            "{verb} in {pool} for {}, for {duration} at priority {priority}",
            request.requirements
        ),
    ));
    state.requests.insert(request);
    Ok(state.counters.requests)
}

pub fn find<'a>(
    state: &'a PoolState,
    user: &AuthenticatedUser,
    id: u64,
) -> Result<&'a PoolRequest, Problem> {
    state
        .requests
        .get(&id)
        .filter(|request| user.may_see(&request.owner))
        .ok_or_else(|| not_found("request", id))
}

impl PoolRequest {
    /// Changes a queued request's priority. An administrator may go above the quota, so as to move a
    /// request to the front.
    pub fn set_priority(
        &mut self,
        pools: &[PoolConfig],
        user: &AuthenticatedUser,
        priority: u32,
    ) -> Result<(), Vec<Problem>> {
        check_priority(priority)?;
        if !user.is_administrator && priority > self.scheduling.priority {
            for pool in user.pools_for(pools, Some(&self.pool))? {
                check_priority_quota(pool, priority)?;
            }
        }
        if self.phase != RequestState::Queued {
            return Err(wrong_state(
                format!("request {} is {}", self.id, self.phase),
                "a priority can change only in the queue",
            ));
        }
        self.scheduling.priority = priority;
        Ok(())
    }

    /// Holds are listed first, then the queue, and then what has ended, the latest first.
    pub fn list_order(&self) -> impl Ord + use<> {
        (
            self.ended.map(Reverse),
            !self.has_devices(),
            Reverse(self.scheduling.priority),
            self.id,
        )
    }

    /// Takes the request out of the queue.
    pub fn cancel(&mut self, now: WallTime) {
        self.phase = RequestState::Ended;
        self.booked.clear();
        self.ended = Some(now);
        self.ending = Some(HoldEndProgress::immediate(EndReason::Cancelled, now));
    }

    pub fn release_hold(&mut self, pool: &PoolConfig, now: WallTime, is_by_owner: bool) {
        let stop_at = if is_by_owner { now } else { now + pool.grace };
        let mut ending = HoldEndProgress {
            is_notified: is_by_owner,
            ..HoldEndProgress::immediate(EndReason::Released, stop_at)
        };
        match &self.ending {
            // The stop action is tried again, and the request is not queued again afterwards.
            Some(earlier) => {
                ending.is_notified |= earlier.is_notified;
                ending.stop_at = stop_at.min(earlier.stop_at);
            }
            None => self.phase = RequestState::Ending,
        }
        self.ending = Some(ending);
    }
}

pub fn set_priority(
    state: &mut PoolState,
    context: &PoolHostContext,
    user: &AuthenticatedUser,
    id: u64,
    priority: u32,
) -> Result<(), Vec<Problem>> {
    let mut request = find(state, user, id)?.clone();
    request.set_priority(&context.pools, user, priority)?;
    state
        .history
        .push(request.history_entry(Some(&user.owner), format!("set the priority to {priority}")));
    state.requests.insert(request);
    Ok(())
}

/// Takes a request out of the queue, or ends its hold. Only a hold that somebody else ends has its
/// notice and its grace period.
pub fn release(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    user: &AuthenticatedUser,
    id: u64,
) -> Result<(), Vec<Problem>> {
    let mut request = find(state, user, id)?.clone();
    match request.phase {
        RequestState::Ended => return Ok(()),
        RequestState::Queued => request.cancel(now),
        _ => request.release_hold(
            &context.pool(&request.pool),
            now,
            request.owner.id == user.owner.id,
        ),
    }
    state.history.push(request.history_entry(
        Some(&user.owner),
        if request.phase == RequestState::Ended {
            "cancel"
        } else {
            "release"
        },
    ));
    state.requests.insert(request);
    Ok(())
}
