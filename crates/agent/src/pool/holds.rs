//! The life of a request: from the queue to a hold, and through the steps that end one. This module
//! is pure.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{
    EndReason, ObjectName, ProblemKind, RequestState, WallTime, comma_separated,
};

use super::admission::MAX_ENDED_REQUESTS;
use super::cluster_orders::CONFIRMATION_TIMEOUT;
use super::context::not_in_pool;
use super::hold_start::HoldProgress;
use super::hooks::{PoolHookInvocation, PoolHookKind, PoolHookResult};
use super::state::UNSEEN_HOLDER_TIMEOUT;
use super::{
    HoldEndProgress, Partition, PartitionOperation, PoolHostContext, PoolRequest, PoolState,
};

const FIRST_REQUEUE_DELAY: Duration = Duration::from_secs(5);
/// An overdue hold is observed this often, since no event says that a domain has let go of a
/// device.
const OVERDUE_POLL_INTERVAL: Duration = Duration::from_secs(10);
/// A hold whose pods are being deleted is overdue only after this time.
const POD_STOP_TIME: Duration = Duration::from_secs(120);
const STOP_RETRY_INTERVAL: Duration = Duration::from_secs(300);

/// The idle period of each hold that was idle at the last observation, by request id. It is not
/// stored, since nothing is known of the time in which the daemon was not running.
pub type IdlePeriodsByRequest = BTreeMap<u64, HoldIdlePeriod>;

/// The uptimes of the first and the last reading in an unbroken run that showed a hold idle.
pub struct HoldIdlePeriod {
    since: Duration,
    last_reading: Duration,
}

/// Says how often a hold with this idle timeout is observed.
fn reading_interval(timeout: Duration) -> Duration {
    (timeout / 4).clamp(Duration::from_millis(500), Duration::from_secs(15))
}

/// One pass of the controller over the requests. It collects the hooks to run, and the time of the
/// next pass.
pub struct RequestLifecyclePass<'a> {
    pub context: &'a PoolHostContext,
    pub now: WallTime,
    pub uptime: Duration,
    pub idle_periods: &'a mut IdlePeriodsByRequest,
    /// A hook is running for each of these requests.
    pub running: &'a BTreeSet<u64>,
    pub hooks_to_run: Vec<PoolHookInvocation>,
    pub due: Option<WallTime>,
}

impl PoolRequest {
    pub(super) fn begin_to_end(
        &mut self,
        state: &mut PoolState,
        pool: &PoolConfig,
        now: WallTime,
        reason: EndReason,
        evicted_by: Option<u64>,
    ) {
        // A guest that has not started has no work to save.
        let mut stop_at = if self.progress.has_start_failed {
            now
        } else {
            now + pool.grace
        };
        if let (EndReason::Expired, Some(started)) = (reason, self.started) {
            stop_at = stop_at.max(state.clock.earliest_end(started));
        }
        self.phase = RequestState::Ending;
        self.ending = Some(HoldEndProgress {
            reason,
            evicted_by,
            is_notified: false,
            stop_at,
            stopped: None,
        });
        let evictor = evicted_by
            .map(|id| format!(" by request {id}"))
            .unwrap_or_default();
        state.history.push(self.history_entry(
            None,
            format!("{reason}{evictor}; its grace ends at {stop_at}"),
        ));
    }

    /// Ends a request whose devices are gone, or queues it again. Only the cluster queues its own requests again.
    pub fn end_or_requeue(&mut self, max_requeues: u32, now: WallTime) -> String {
        self.booked.clear();
        let failed = HoldEndProgress::immediate(EndReason::Failed, now);
        let reason = self.ending.get_or_insert(failed).reason;
        let is_cut_short = matches!(reason, EndReason::Failed | EndReason::Evicted);
        if is_cut_short
            && self.scheduling.requeue_on_failure
            && self.requeues < max_requeues
            && self.part.is_none()
        {
            let pause = if reason == EndReason::Failed {
                FIRST_REQUEUE_DELAY * (1 << self.requeues.min(10))
            } else {
                Duration::ZERO
            };
            self.phase = RequestState::Queued;
            self.started = None;
            self.ending = None;
            self.scheduling.start_at = None;
            self.progress = HoldProgress::default();
            self.not_before = now + pause;
            self.requeues += 1;
            format!("queued again, {} of {max_requeues} times", self.requeues)
        } else {
            self.phase = RequestState::Ended;
            self.ended = Some(now);
            format!("ended: {reason}")
        }
    }
}

/// Enters the result of a hook. A guest that does not start ends its hold. Any other failure is only noted, since
/// the devices say whether a hold is over.
pub fn record_hook_result(state: &mut PoolState, result: &PoolHookResult, now: WallTime) {
    let Some(mut request) = state.requests.get(&result.request).cloned() else {
        return;
    };
    match (&mut request.ending, result.kind) {
        (_, PoolHookKind::Start) => {
            request.progress.awaits_start = false;
            request.progress.has_start_failed =
                result.failure.is_some() && request.scheduling.guest.is_some();
            if let (Some(guest), None) = (&request.scheduling.guest, &result.failure) {
                state
                    .history
                    .push(request.history_entry(None, format!("has started the guest {guest}")));
            }
        }
        (_, PoolHookKind::NotifyStarted) => request.progress.awaits_start_notice = false,
        (_, PoolHookKind::NotifyExpiring) => request.progress.is_reminded = true,
        (Some(ending), PoolHookKind::NotifyEnding) => ending.is_notified = true,
        (Some(ending), PoolHookKind::Stop) => ending.stopped = Some(now),
        (None, PoolHookKind::NotifyEnding | PoolHookKind::Stop) => {}
    }
    if let Some(failure) = &result.failure
        && !request.errors.contains(failure)
    {
        request
            .errors
            .retain(|earlier| earlier.code != failure.code);
        request.errors.push(failure.clone());
        state.history.push(request.history_entry(None, failure));
    }
    state.requests.insert(request);
}

/// Moves the devices of a pool that has left the config to the pool that has their GPU now, as
/// after a renaming.
pub fn follow_renamed_pools(state: &mut PoolState, context: &PoolHostContext) {
    let successor = |pool: &ObjectName, device: &super::PoolDevice| {
        if context
            .pools
            .iter()
            .any(|configured| configured.name == *pool)
        {
            return None;
        }
        context.gpu_report(device.gpu)?.pool.clone()
    };
    for partition in state.partitions.values_mut() {
        let Some(pool) = partition
            .devices
            .first()
            .and_then(|device| successor(&partition.pool, device))
        else {
            continue;
        };
        state
            .history
            .push(partition.history_entry(None, format!("is in the pool {pool} now")));
        if let Some(id) = partition.request {
            state
                .requests
                .update(id, |request| request.pool = pool.clone());
        }
        partition.pool = pool;
    }
    for entry in state.quarantine.values_mut() {
        if let Some(pool) = successor(&entry.pool, &entry.device) {
            entry.pool = pool;
        }
    }
}

impl RequestLifecyclePass<'_> {
    pub fn wake_at(&mut self, time: WallTime) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    pub fn advance_holds(&mut self, state: &mut PoolState) {
        let holding: Vec<PoolRequest> = state.requests.with_devices().cloned().collect();
        self.idle_periods.retain(|id, _| {
            holding
                .iter()
                .any(|request| request.id == *id && request.phase == RequestState::Holding)
        });
        for mut request in holding {
            self.advance_hold(state, &mut request);
            state.requests.insert(request);
        }
        state.requests.trim_ended(MAX_ENDED_REQUESTS);
    }

    fn advance_hold(&mut self, state: &mut PoolState, request: &mut PoolRequest) {
        let context = self.context;
        let name = ObjectName::of_request(request.id);
        let now = self.now;
        let pool = context.pool(&request.pool);
        let Some(mut partition) = state
            .partitions
            .get(&name)
            .cloned()
            .filter(|partition| !partition.devices.is_empty())
        else {
            if let Some(unmade) = state.partitions.remove(&name) {
                request.errors = unmade.errors;
            }
            // A hook that is still running must not meet the same request's next hold.
            if !self.running.contains(&request.id) {
                let change = request.end_or_requeue(pool.max_requeues, now);
                state.history.push(request.history_entry(None, change));
            }
            return;
        };
        if request.phase == RequestState::Starting && request.awaits_confirmation() {
            let deadline = partition.created + CONFIRMATION_TIMEOUT;
            if now < deadline {
                self.wake_at(deadline);
            } else {
                request.abandon(state, "the cluster's leader has not confirmed it", now);
            }
        } else if request.phase == RequestState::Starting && partition.is_at_rest() {
            request.phase = RequestState::Holding;
            request.started = Some(now);
            request.progress = HoldProgress::at_start(request, &pool);
            request.errors.clear();
            state.history.push(request.history_entry(
                None,
                format!(
                    "holds {} until {}",
                    comma_separated(&partition.devices),
                    now + request.scheduling.duration
                ),
            ));
        }
        let mut reason = None;
        if request.phase == RequestState::Holding {
            reason = self.reason_to_end(state, request, &partition, &pool);
        }
        // A cluster's request is idle only if all its parts are, which the leader decides.
        if let Some(part) = &mut request.part {
            part.is_idle = reason
                .take_if(|reason| *reason == EndReason::Idle)
                .is_some();
        }
        if let Some(reason) = reason {
            if !request.progress.has_start_failed {
                request.errors.clear();
            }
            if reason == EndReason::Failed {
                request.errors.extend(partition.faults().cloned());
            }
            let departed_gpu = partition
                .devices
                .iter()
                .map(|device| device.gpu)
                .find(|gpu| context.has_left_pools(*gpu));
            request.errors.extend(departed_gpu.map(not_in_pool));
            request.begin_to_end(state, &pool, now, reason, None);
        } else if let Some(cause) = self.reason_to_resume(state, request, &partition, &pool) {
            request.phase = RequestState::Holding;
            request.ending = None;
            state
                .history
                .push(request.history_entry(None, format!("holds on: {cause}")));
            self.wake_at(now);
        }
        // Neither hook may be told of a guest that the host does not show to be this hold's.
        if request.ending.is_some()
            && partition.is_at_rest()
            && partition.has_unknown_guest(context)
        {
            let cause = format!(
                "a guest has its device that was never seen on request {}",
                request.id
            );
            state.partitions.remove(&name);
            state.assign_to_root(&partition.pool, partition.devices, &cause, now);
            self.wake_at(now);
            return;
        }
        if request.phase == RequestState::Holding {
            self.advance_holding(state, request, &partition, &pool);
        }
        self.advance_ending(state, request, &mut partition, &pool);
        state.partitions.insert(name, partition);
    }

    fn reason_to_end(
        &mut self,
        state: &PoolState,
        request: &PoolRequest,
        partition: &Partition,
        pool: &PoolConfig,
    ) -> Option<EndReason> {
        let now = self.now;
        let expires = request.expires()?;
        let is_lost = |device: &super::PoolDevice| {
            device.fault.is_some() && state.quarantine.contains_key(&device.uuid)
        };
        if request.progress.has_start_failed {
            return Some(EndReason::Failed);
        }
        if now >= expires {
            return Some(EndReason::Expired);
        }
        if partition.operation == PartitionOperation::Failed
            && partition.devices.iter().any(is_lost)
            || partition
                .devices
                .iter()
                .any(|device| self.context.has_left_pools(device.gpu))
        {
            return Some(EndReason::Failed);
        }
        self.wake_at(expires);
        let timeout = pool.idle_timeout_for(request.scheduling.idle_timeout)?;
        let interval = reading_interval(timeout);
        let earlier = self.idle_periods.remove(&request.id);
        self.wake_at(now + interval);
        if request.progress.awaits_start || !self.is_idle(partition, pool) {
            return None;
        }
        // A gap between two readings is a reading that is missing.
        let uptime = self.uptime;
        let is_unbroken = |last: Duration| {
            last <= uptime && uptime - last <= 2 * interval + Duration::from_secs(1)
        };
        let since = match earlier {
            Some(period) if is_unbroken(period.last_reading) => period.since,
            _ => uptime,
        };
        self.idle_periods.insert(
            request.id,
            HoldIdlePeriod {
                since,
                last_reading: uptime,
            },
        );
        (uptime.saturating_sub(since) >= timeout).then_some(EndReason::Idle)
    }

    fn is_idle(&self, partition: &Partition, pool: &PoolConfig) -> bool {
        partition
            .devices
            .iter()
            .all(|device| self.context.is_idle(device, pool.idle_percent))
    }

    /// Says why an ending hold is spared. That can happen until its stop action, if the reason for
    /// its end has gone.
    fn reason_to_resume(
        &self,
        state: &PoolState,
        request: &PoolRequest,
        partition: &Partition,
        pool: &PoolConfig,
    ) -> Option<&'static str> {
        let is_intact = request.phase == RequestState::Ending
            && partition.is_at_rest()
            && request.part.is_none()
            && !self.running.contains(&request.id);
        let ending = request.ending.as_ref()?;
        if !is_intact || ending.stopped.is_some() || self.now >= request.expires()? {
            return None;
        }
        let outranks = |evictor: &PoolRequest| {
            evictor.phase == RequestState::Queued
                && evictor.scheduling.priority > request.scheduling.priority
                && evictor.may_evict_in(pool)
                && state.check_not_overdue(&evictor.owner, self.now).is_ok()
        };
        let evictor = ending.evicted_by.and_then(|id| state.requests.get(&id));
        match ending.reason {
            EndReason::Expired => Some("the clock has been corrected, and its time is not over"),
            EndReason::Evicted if !evictor.is_some_and(outranks) => {
                Some("the request that evicted it no longer waits ahead of it")
            }
            EndReason::Idle if !self.is_idle(partition, pool) => Some("it is no longer idle"),
            _ => None,
        }
    }

    /// Takes the next step in ending a hold: the notice, the grace period, the stop action, and
    /// then the removal of the devices, if they are free.
    fn advance_ending(
        &mut self,
        state: &mut PoolState,
        request: &mut PoolRequest,
        partition: &mut Partition,
        pool: &PoolConfig,
    ) {
        let is_removal_under_way = matches!(
            partition.operation,
            PartitionOperation::Forcing | PartitionOperation::Abandoning
        );
        if is_removal_under_way || self.running.contains(&request.id) {
            return;
        }
        let Some(mut ending) = request.ending.clone() else {
            return;
        };
        let now = self.now;
        let mut blockers = self.context.blockers(&partition.devices);
        let is_refusal_stale = ending
            .stopped
            .is_none_or(|last| now.since(last) >= UNSEEN_HOLDER_TIMEOUT);
        // In the grace period a refusal is a reset's, which would be tried again at once without
        // it.
        if is_refusal_stale && now >= ending.stop_at && partition.blocking_guests().next().is_some()
        {
            ending.stopped = None;
            partition
                .errors
                .retain(|problem| problem.kind != ProblemKind::Blocked);
        }
        blockers.extend(partition.blocking_guests().cloned());
        blockers.extend(partition.claim_blockers());
        ending.is_notified |= pool.notify.is_empty();
        let must_stop = ending
            .stopped
            .is_none_or(|last| !blockers.is_empty() && now.since(last) >= STOP_RETRY_INTERVAL);
        let hook = |kind| PoolHookInvocation::new(kind, pool, request, partition, self.context);
        if !ending.is_notified {
            self.hooks_to_run.push(hook(PoolHookKind::NotifyEnding));
        } else if now < ending.stop_at {
            self.wake_at(ending.stop_at);
        } else if must_stop && !pool.stop.is_empty() {
            self.hooks_to_run.push(hook(PoolHookKind::Stop));
        } else if blockers.is_empty() {
            partition.begin(PartitionOperation::Forcing);
            request.phase = RequestState::Ending;
            ending.stopped = Some(now);
        } else if !partition.claims.is_empty() && now < ending.stop_at + POD_STOP_TIME {
            self.wake_at(ending.stop_at + POD_STOP_TIME);
        } else {
            if request.phase != RequestState::Overdue {
                state
                    .history
                    .push(request.history_entry(None, format!("overdue: {}", blockers[0])));
            }
            request.phase = RequestState::Overdue;
            self.wake_at(now + OVERDUE_POLL_INTERVAL);
        }
        request.ending = Some(ending);
    }
}
