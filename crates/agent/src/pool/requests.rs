//! What a user may do with requests.

use std::time::Duration;

use vgpuctl_core::capacity;
use vgpuctl_core::model::{
    EndReason, Name, Problem, ProblemCode, RequestState, Time, TypeRef, in_days,
};

use super::access::not_found;
use super::partitions::wrong_state;
use super::{
    DeviceSpec, HoldEnding, PoolContext, PoolInventory, PoolRequest, PoolState, RequestTerms, User,
    templates,
};
use crate::pool::admission::{
    check_open_requests, check_priority, check_rank, check_running, check_size, check_terms,
    check_text, check_weight, over_quota,
};

const DEFAULT_PRIORITY: u32 = 101;

/// What is given overrides the template.
#[derive(Clone, Debug, Default)]
pub struct RequestSpec {
    pub template: Option<Name>,
    pub pool: Option<Name>,
    pub nodes: Option<u32>,
    pub size: Option<u32>,
    pub type_name: Option<String>,
    pub model: Option<String>,
    pub memory_gb: Option<u32>,
    pub priority: Option<u32>,
    pub duration: Option<Duration>,
    /// Zero is none.
    pub idle_timeout: Option<Duration>,
    pub may_evict: Option<bool>,
    pub requeue_on_failure: Option<bool>,
}

impl RequestSpec {
    fn complete(
        &self,
        book: &PoolState,
        sight: &PoolContext,
    ) -> Result<(Option<Name>, DeviceSpec, RequestTerms), Problem> {
        let template = self
            .template
            .as_ref()
            .map(|name| templates::find(book, name))
            .transpose()?;
        let nodes = self.nodes.or(template.map(|own| own.nodes)).unwrap_or(1);
        if nodes != 1 {
            let message = format!("the request is for {nodes} nodes, and a pool is on one host");
            return Err(Problem::invalid(
                ProblemCode::NeverFits,
                message,
                "ask each host for its part",
            ));
        }
        // A type says it all, so the template's shape and memory give way to it.
        let shape = template.filter(|_| self.type_name.is_none());
        let catalogues = sight
            .report
            .gpus
            .iter()
            .filter_map(|found| found.observed.gpu.as_ref()?.catalogue.as_ref());
        let is_type = |text: &&String| {
            catalogues
                .flat_map(|own| &own.types)
                .any(|kind| TypeRef::new(text).names(&kind.id, &kind.name))
        };
        let saved_type = shape.map(|own| &own.shape).filter(is_type);
        let ask = DeviceSpec {
            size: self.size.or(template.map(|own| own.size)).unwrap_or(1),
            type_name: self
                .type_name
                .as_ref()
                .or(saved_type.filter(|_| self.memory_gb.is_none() && self.model.is_none()))
                .cloned(),
            model: self
                .model
                .clone()
                .or(shape
                    .filter(|_| saved_type.is_none())
                    .map(|own| own.shape.clone()))
                .filter(|model| !model.trim().is_empty()),
            memory_gb: self
                .memory_gb
                .or(shape.map(|own| own.memory_gb))
                .filter(|gigabytes| *gigabytes > 0),
        };
        let saved = template.map(|own| &own.terms);
        let untimed = || {
            Problem::invalid(
                ProblemCode::MissingKey,
                "the request has no `duration`",
                "say for how long, such as 2h, or name a template",
            )
        };
        let terms = RequestTerms {
            priority: self
                .priority
                .or(saved.map(|own| own.priority))
                .unwrap_or(DEFAULT_PRIORITY),
            duration: self
                .duration
                .or(saved.map(|own| own.duration))
                .ok_or_else(untimed)?,
            idle_timeout: self
                .idle_timeout
                .or(template.and_then(|own| own.idle_timeout()))
                .filter(|time| !time.is_zero()),
            may_evict: self
                .may_evict
                .or(saved.map(|own| own.may_evict))
                .unwrap_or(false),
            requeue_on_failure: self
                .requeue_on_failure
                .or(saved.map(|own| own.requeue_on_failure))
                .unwrap_or(false),
        };
        check_size(ask.size)?;
        [("type", &ask.type_name), ("model", &ask.model)]
            .into_iter()
            .try_for_each(|(key, text)| check_text(key, text.as_deref().unwrap_or_default()))?;
        check_terms(&terms)?;
        let of_cluster = sight
            .pools
            .iter()
            .map(|pool| &pool.name)
            .find(|name| template.is_some_and(|own| own.cluster == name.as_str()));
        Ok((self.pool.as_ref().or(of_cluster).cloned(), ask, terms))
    }
}

/// Says whether it would have to wait for room or for the quota, and whether others are waiting.
fn admit(
    stock: &PoolInventory<'_>,
    book: &PoolState,
    user: &User,
    ask: &DeviceSpec,
    terms: &RequestTerms,
) -> Result<(bool, bool), Problem> {
    let (pool, (want, weight)) = (stock.pool, stock.want(ask));
    stock.misfit(ask).map_or(Ok(()), Err)?;
    check_weight(pool, weight, [])?;
    check_rank(pool, terms.priority)?;
    if let Some(most) = pool.quota.duration.filter(|most| terms.duration > *most) {
        return Err(over_quota(
            pool,
            format!("holds of up to {}", in_days(most)),
        ));
    }
    check_open_requests(book, pool, user)?;
    let is_within = check_weight(pool, weight, book.held_by(&user.owner, &pool.name)).is_ok();
    let has_queue = book.requests.count_in(&pool.name, RequestState::Queued) > 0;
    Ok((
        !(is_within && capacity::fits(&stock.spaces, &want)),
        has_queue,
    ))
}

/// With no pool named, it joins the first that has room now, or else the first that could ever have. Gives its id.
pub fn submit(
    book: &mut PoolState,
    sight: &PoolContext,
    now: Time,
    user: &User,
    order: &RequestSpec,
) -> Result<u64, Vec<Problem>> {
    let prepare = || {
        check_running(sight)?;
        let (pool, ask, terms) = order.complete(book, sight)?;
        Ok((user.pools_for(&sight.pools, pool.as_ref())?, ask, terms))
    };
    let (pools, ask, terms) = prepare().map_err(|problem| vec![problem])?;
    let verdicts: Vec<_> = pools
        .iter()
        .map(|pool| {
            Ok((
                admit(
                    &PoolInventory::of(pool, book, sight),
                    book,
                    user,
                    &ask,
                    &terms,
                )?,
                &pool.name,
            ))
        })
        .collect();
    let Some(&(_, pool)) = verdicts
        .iter()
        .flatten()
        .min_by_key(|(must_wait, _)| *must_wait)
    else {
        let mut refusals: Vec<Problem> = verdicts.into_iter().filter_map(Result::err).collect();
        refusals.sort_by_key(|problem| problem.code == ProblemCode::NeverFits);
        return Err(refusals);
    };
    book.counters.requests += 1;
    let request = PoolRequest {
        id: book.counters.requests,
        pool: pool.clone(),
        owner: user.owner.clone(),
        access: user.access(),
        template: order.template.clone(),
        ask,
        terms,
        phase: RequestState::Queued,
        submitted: now,
        not_before: Time::default(),
        started: None,
        ending: None,
        ended: None,
        requeues: 0,
        errors: Vec::new(),
    };
    let (duration, priority) = (in_days(request.terms.duration), request.terms.priority);
    book.notes.push(request.note(
        Some(&user.owner),
        format!(
            "queue in {pool} for {}, for {duration} at priority {priority}",
            request.ask
        ),
    ));
    book.requests.insert(request);
    Ok(book.counters.requests)
}

pub fn find<'a>(book: &'a PoolState, user: &User, id: u64) -> Result<&'a PoolRequest, Problem> {
    book.requests
        .get(&id)
        .filter(|request| user.may_see(&request.owner))
        .ok_or_else(|| not_found("request", id))
}

/// An administrator may go above the quota, so as to move one to the front.
pub fn set_priority(
    book: &mut PoolState,
    sight: &PoolContext,
    user: &User,
    id: u64,
    priority: u32,
) -> Result<(), Vec<Problem>> {
    let check = || {
        let request = find(book, user, id)?;
        check_priority(priority)?;
        if !user.is_administrator && priority > request.terms.priority {
            user.pools_for(&sight.pools, Some(&request.pool))?
                .into_iter()
                .try_for_each(|pool| check_rank(pool, priority))?;
        }
        Ok(request.clone())
    };
    let mut request = check().map_err(|problem| vec![problem])?;
    if request.phase != RequestState::Queued {
        return Err(wrong_state(
            format!("request {id} is {}", request.phase),
            "a priority can change only in the queue",
        ));
    }
    request.terms.priority = priority;
    book.notes
        .push(request.note(Some(&user.owner), format!("set the priority to {priority}")));
    book.requests.insert(request);
    Ok(())
}

/// Takes it out of the queue, or ends its hold. Only a hold that somebody else ends has its notice and its grace.
pub fn release(
    book: &mut PoolState,
    sight: &PoolContext,
    now: Time,
    user: &User,
    id: u64,
) -> Result<(), Vec<Problem>> {
    let mut request = find(book, user, id)
        .map_err(|problem| vec![problem])?
        .clone();
    let is_own = request.owner.id == user.owner.id;
    let stop_at = if is_own {
        now
    } else {
        now + sight.pool(&request.pool).grace
    };
    let mut ending = HoldEnding {
        reason: EndReason::Released,
        evicted_by: None,
        is_notified: is_own,
        stop_at,
        stopped: None,
    };
    match (request.phase, &request.ending) {
        (RequestState::Ended, _) => return Ok(()),
        (RequestState::Queued, _) => {
            (request.phase, request.ended, ending.reason) =
                (RequestState::Ended, Some(now), EndReason::Cancelled)
        }
        // The stop action is tried again, and it is not queued again afterwards.
        (_, Some(earlier)) => {
            (ending.is_notified, ending.stop_at) =
                (is_own || earlier.is_notified, stop_at.min(earlier.stop_at))
        }
        (_, None) => request.phase = RequestState::Ending,
    }
    book.notes.push(request.note(
        Some(&user.owner),
        if request.phase == RequestState::Ended {
            "cancel"
        } else {
            "release"
        },
    ));
    request.ending = Some(ending);
    book.requests.insert(request);
    Ok(())
}
