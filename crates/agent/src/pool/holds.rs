//! The life of a request: from the queue to a hold, and through the steps that end one. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{EndReason, Name, Problem, ProblemKind, RequestState, Time, listed};
use vgpuctl_core::schedule::{RemainingQueue, schedule};

use super::context::not_in_pool;
use super::hooks::{HookKind, HookRun};
use super::state::UNSEEN_HOLDER;
use super::{
    HoldEnding, Partition, PartitionOperation, PoolContext, PoolInventory, PoolRequest, PoolState,
};

const KEPT_ENDED: usize = 1000;
const FIRST_REQUEUE: Duration = Duration::from_secs(5);
/// No event says that a domain has let go of a device.
const OVERDUE_LOOK: Duration = Duration::from_secs(10);
const STOP_AGAIN: Duration = Duration::from_secs(300);

/// For each hold that was idle at the last look: since when, and when that look was, by the uptime. It is not stored, since
/// nothing is known of the time in which the daemon was not running.
pub type IdlePeriods = BTreeMap<u64, (Duration, Duration)>;

/// How often a hold with this idle timeout is looked at.
fn between_readings(timeout: Duration) -> Duration {
    (timeout / 4).clamp(Duration::from_millis(500), Duration::from_secs(15))
}

pub struct RequestPass<'a> {
    pub sight: &'a PoolContext,
    pub now: Time,
    pub uptime: Duration,
    pub idleness: &'a mut IdlePeriods,
    /// The requests for which a command is running.
    pub running: &'a BTreeSet<u64>,
    pub chores: Vec<HookRun>,
    pub due: Option<Time>,
}

impl PoolRequest {
    fn begin_to_end(
        &mut self,
        book: &mut PoolState,
        pool: &PoolConfig,
        now: Time,
        reason: EndReason,
        evicted_by: Option<u64>,
    ) {
        let mut stop_at = now + pool.grace;
        if let (EndReason::Expired, Some(started)) = (reason, self.started) {
            stop_at = stop_at.max(book.clock.earliest_end(started));
        }
        (self.phase, self.ending) = (
            RequestState::Ending,
            Some(HoldEnding {
                reason,
                evicted_by,
                is_notified: false,
                stop_at,
                stopped: None,
            }),
        );
        let by = evicted_by
            .map(|id| format!(" by request {id}"))
            .unwrap_or_default();
        book.notes.push(self.note(
            None,
            format!("{}{by}; its grace ends at {stop_at}", reason.to_string()),
        ));
    }

    /// Its partition is gone.
    fn finish(&mut self, book: &mut PoolState, pool: &PoolConfig, now: Time) {
        let failed = HoldEnding {
            reason: EndReason::Failed,
            evicted_by: None,
            is_notified: true,
            stop_at: now,
            stopped: None,
        };
        let reason = self.ending.get_or_insert(failed).reason;
        let is_cut_short = matches!(reason, EndReason::Failed | EndReason::Evicted);
        if is_cut_short && self.terms.requeue_on_failure && self.requeues < pool.max_requeues {
            let pause = if reason == EndReason::Failed {
                FIRST_REQUEUE * (1 << self.requeues.min(10))
            } else {
                Duration::ZERO
            };
            (self.phase, self.started, self.ending, self.not_before) =
                (RequestState::Queued, None, None, now + pause);
            self.requeues += 1;
            book.notes.push(self.note(
                None,
                format!(
                    "queued again, {} of {} times",
                    self.requeues, pool.max_requeues
                ),
            ));
        } else {
            (self.phase, self.ended) = (RequestState::Ended, Some(now));
            book.notes
                .push(self.note(None, format!("ended: {}", reason)));
        }
    }
}

/// A command has ended. One that failed is noted, and holds nothing up: only the devices say whether a hold is over.
pub fn note_done(
    book: &mut PoolState,
    id: u64,
    errand: HookKind,
    failure: Option<&Problem>,
    now: Time,
) {
    let Some(mut request) = book.requests.get(&id).cloned() else {
        return;
    };
    match (&mut request.ending, errand) {
        (Some(ending), HookKind::Notify) => ending.is_notified = true,
        (Some(ending), HookKind::Stop) => ending.stopped = Some(now),
        (None, _) => {}
    }
    if let Some(failure) = failure.filter(|failure| !request.errors.contains(failure)) {
        request
            .errors
            .retain(|earlier| earlier.code != failure.code);
        request.errors.push(failure.clone());
        book.notes.push(request.note(None, failure));
    }
    book.requests.insert(request);
}

/// Ends the queued requests of those whom the pool no longer lets in.
fn turn_away(book: &mut PoolState, pool: &PoolConfig, now: Time) {
    let queued = book.requests.queued().filter(|own| own.pool == pool.name);
    let unwelcome: Vec<PoolRequest> = queued
        .filter(|own| !own.access.opens(pool, &own.owner))
        .cloned()
        .collect();
    for mut request in unwelcome {
        let (reason, evicted_by, stopped) = (EndReason::Cancelled, None, None);
        request.ending = Some(HoldEnding {
            reason,
            evicted_by,
            is_notified: true,
            stop_at: now,
            stopped,
        });
        (request.phase, request.ended) = (RequestState::Ended, Some(now));
        request.errors = vec![
            request
                .owner
                .refusal(&format!("the pool {} any more", pool.name)),
        ];
        book.notes
            .push(request.note(None, format!("ended: {}", request.errors[0])));
        book.requests.insert(request);
    }
}

/// What was cut from a pool that has left the config goes to the pool that has its GPU now, as after a renaming.
pub fn follow_pools(book: &mut PoolState, sight: &PoolContext) {
    let heir = |pool: &Name, device: &super::PoolDevice| {
        sight
            .found(device.gpu)?
            .pool
            .clone()
            .filter(|_| sight.pools.iter().all(|own| own.name != *pool))
    };
    for partition in book.partitions.values_mut() {
        let Some(pool) = partition
            .devices
            .first()
            .and_then(|device| heir(&partition.pool, device))
        else {
            continue;
        };
        book.notes
            .push(partition.note(None, format!("is in the pool {pool} now")));
        if let Some(id) = partition.request {
            book.requests
                .update(id, |request| request.pool = pool.clone());
        }
        partition.pool = pool;
    }
    for entry in book.quarantine.values_mut() {
        entry.pool = heir(&entry.pool, &entry.device).unwrap_or_else(|| entry.pool.clone());
    }
}

impl RequestPass<'_> {
    pub fn wake_at(&mut self, time: Time) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    pub fn holds(&mut self, book: &mut PoolState) {
        let holding: Vec<PoolRequest> = book.requests.with_devices().cloned().collect();
        self.idleness.retain(|id, _| {
            holding
                .iter()
                .any(|request| request.id == *id && request.phase == RequestState::Holding)
        });
        for mut request in holding {
            self.hold(book, &mut request);
            book.requests.insert(request);
        }
        book.requests.trim_ended(KEPT_ENDED);
    }

    fn hold(&mut self, book: &mut PoolState, request: &mut PoolRequest) {
        let (sight, name, now) = (self.sight, Name::of_request(request.id), self.now);
        let pool = sight.pool(&request.pool);
        let Some(mut partition) = book
            .partitions
            .get(&name)
            .cloned()
            .filter(|partition| !partition.devices.is_empty())
        else {
            if let Some(unmade) = book.partitions.remove(&name) {
                request.errors = unmade.errors;
            }
            // A command that is still at work must not meet the same request's next hold.
            if !self.running.contains(&request.id) {
                request.finish(book, &pool, now);
            }
            return;
        };
        if request.phase == RequestState::Starting && partition.is_at_rest() {
            (request.phase, request.started, request.errors) =
                (RequestState::Holding, Some(now), Vec::new());
            book.notes.push(request.note(
                None,
                format!(
                    "holds {} until {}",
                    listed(&partition.devices),
                    now + request.terms.duration
                ),
            ));
        }
        if let Some(reason) = (request.phase == RequestState::Holding)
            .then(|| self.reason_to_end(book, request, &partition, &pool))
            .flatten()
        {
            request.errors = partition
                .faults()
                .filter(|_| reason == EndReason::Failed)
                .cloned()
                .collect();
            let left = partition
                .devices
                .iter()
                .map(|device| device.gpu)
                .find(|gpu| sight.has_left(*gpu));
            request.errors.extend(left.map(not_in_pool));
            request.begin_to_end(book, &pool, now, reason, None);
        } else if let Some(cause) = self.reason_to_go_on(book, request, &partition, &pool) {
            (request.phase, request.ending) = (RequestState::Holding, None);
            book.notes
                .push(request.note(None, format!("holds on: {cause}")));
            self.wake_at(now);
        }
        // Neither command may be told of a guest that the host does not show to be this hold's.
        if request.ending.is_some() && partition.is_at_rest() && partition.has_a_stranger(sight) {
            let cause = format!(
                "a guest has its device that was never seen on request {}",
                request.id
            );
            book.partitions.remove(&name);
            book.keep_for_administrator(&partition.pool, partition.devices, &cause, now);
            return self.wake_at(now);
        }
        self.end(book, request, &mut partition, &pool);
        book.partitions.insert(name, partition);
    }

    fn reason_to_end(
        &mut self,
        book: &PoolState,
        request: &PoolRequest,
        partition: &Partition,
        pool: &PoolConfig,
    ) -> Option<EndReason> {
        let (now, expires) = (self.now, request.expires()?);
        let is_lost = |device: &super::PoolDevice| {
            device.fault.is_some() && book.quarantine.contains_key(&device.uuid)
        };
        if now >= expires {
            return Some(EndReason::Expired);
        }
        if partition.operation == PartitionOperation::Failed
            && partition.devices.iter().any(is_lost)
            || partition
                .devices
                .iter()
                .any(|device| self.sight.has_left(device.gpu))
        {
            return Some(EndReason::Failed);
        }
        self.wake_at(expires);
        let timeout = request.terms.idle_timeout?;
        let (interval, earlier) = (between_readings(timeout), self.idleness.remove(&request.id));
        self.wake_at(now + interval);
        partition
            .devices
            .iter()
            .all(|device| self.sight.is_idle(device, pool.idle_percent))
            .then_some(())?;
        // A gap between two readings is a reading that is missing.
        let uptime = self.uptime;
        let is_unbroken = |last: Duration| {
            last <= uptime && uptime - last <= 2 * interval + Duration::from_secs(1)
        };
        let since = earlier
            .filter(|(_, last)| is_unbroken(*last))
            .map_or(uptime, |(since, _)| since);
        self.idleness.insert(request.id, (since, uptime));
        (uptime.saturating_sub(since) >= timeout).then_some(EndReason::Idle)
    }

    /// Until its stop action, a hold is spared if the reason for its end has gone.
    fn reason_to_go_on(
        &self,
        book: &PoolState,
        request: &PoolRequest,
        partition: &Partition,
        pool: &PoolConfig,
    ) -> Option<&'static str> {
        let is_whole = request.phase == RequestState::Ending
            && partition.is_at_rest()
            && !self.running.contains(&request.id);
        let ending = request
            .ending
            .as_ref()
            .filter(|ending| is_whole && ending.stopped.is_none())?;
        request.expires().filter(|end| self.now < *end)?;
        let outranks = |by: &PoolRequest| {
            by.phase == RequestState::Queued
                && by.terms.priority > request.terms.priority
                && by.may_evict_in(pool)
                && book.check_not_overdue(&by.owner, self.now).is_ok()
        };
        match ending.reason {
            EndReason::Expired => Some("the clock has been corrected, and its time is not over"),
            EndReason::Evicted
                if !ending
                    .evicted_by
                    .and_then(|id| book.requests.get(&id))
                    .is_some_and(outranks) =>
            {
                Some("the request that evicted it no longer waits ahead of it")
            }
            EndReason::Idle
                if !partition
                    .devices
                    .iter()
                    .all(|device| self.sight.is_idle(device, pool.idle_percent)) =>
            {
                Some("it is no longer idle")
            }
            _ => None,
        }
    }

    /// Notice, grace, the stop action, and then the devices, if they are free.
    fn end(
        &mut self,
        book: &mut PoolState,
        request: &mut PoolRequest,
        partition: &mut Partition,
        pool: &PoolConfig,
    ) {
        let is_going = matches!(
            partition.operation,
            PartitionOperation::Forcing | PartitionOperation::Abandoning
        );
        let Some(mut ending) = request
            .ending
            .clone()
            .filter(|_| !is_going && !self.running.contains(&request.id))
        else {
            return;
        };
        let (now, mut blockers) = (self.now, self.sight.blockers(&partition.devices));
        let is_old_news = ending
            .stopped
            .is_none_or(|last| now.since(last) >= UNSEEN_HOLDER);
        // In the grace period a refusal is a reset's, which would be tried again at once without it.
        if is_old_news && now >= ending.stop_at && partition.refusals().next().is_some() {
            ending.stopped = None;
            partition
                .errors
                .retain(|problem| problem.kind != ProblemKind::Blocked);
        }
        blockers.extend(partition.refusals().cloned());
        ending.is_notified |= pool.notify.is_empty();
        let must_stop = ending
            .stopped
            .is_none_or(|last| !blockers.is_empty() && now.since(last) >= STOP_AGAIN);
        if !ending.is_notified {
            self.chores.push(HookRun::new(
                HookKind::Notify,
                pool,
                request,
                &ending,
                partition,
                self.sight,
            ));
        } else if now < ending.stop_at {
            self.wake_at(ending.stop_at);
        } else if must_stop && !pool.stop.is_empty() {
            self.chores.push(HookRun::new(
                HookKind::Stop,
                pool,
                request,
                &ending,
                partition,
                self.sight,
            ));
        } else if blockers.is_empty() {
            partition.begin(PartitionOperation::Forcing);
            (request.phase, ending.stopped) = (RequestState::Ending, Some(now));
        } else {
            if request.phase != RequestState::Overdue {
                book.notes
                    .push(request.note(None, format!("overdue: {}", blockers[0])));
            }
            request.phase = RequestState::Overdue;
            self.wake_at(now + OVERDUE_LOOK);
        }
        request.ending = Some(ending);
    }

    /// Makes one pass of the scheduler over each pool, and gives those that still wait.
    pub fn queues(&mut self, book: &mut PoolState) -> Vec<(Name, RemainingQueue)> {
        let now = self.now;
        let mut queues = Vec::new();
        for pool in &self.sight.pools {
            turn_away(book, pool, now);
            let stock = PoolInventory::of(pool, book, self.sight);
            let (decision, queue) = schedule(stock.situation(now));
            queues.push((pool.name.clone(), queue));
            let mut maker = stock.maker(now);
            let starts: Vec<_> = decision
                .starts
                .iter()
                .filter_map(|(id, spots)| {
                    Some((*id, maker.devices(spots)?, maker.counters.devices))
                })
                .collect();
            book.counters = maker.counters;
            for (id, devices, serial) in starts {
                let Some(request) = book.requests.get(&id) else {
                    continue;
                };
                let partition = Partition::new(
                    Name::of_request(id),
                    &pool.name,
                    &request.owner,
                    devices,
                    now,
                    serial,
                );
                book.requests
                    .update(id, |request| request.phase = RequestState::Starting);
                book.partitions.insert(
                    partition.name.clone(),
                    Partition {
                        request: Some(id),
                        ..partition
                    },
                );
            }
            for (head, id) in decision
                .eviction
                .iter()
                .flat_map(|(head, victims)| victims.iter().map(move |id| (*head, id)))
            {
                let Some(mut victim) = book.requests.get(id).cloned() else {
                    continue;
                };
                victim.begin_to_end(book, pool, now, EndReason::Evicted, Some(head));
                book.requests.insert(victim);
                self.wake_at(now);
            }
        }
        let pauses = book.requests.queued().map(|request| request.not_before);
        if let Some(time) = pauses.filter(|time| *time > now).min() {
            self.wake_at(time);
        }
        queues
    }
}
