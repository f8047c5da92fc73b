//! The life of a cluster's request, from its start to its end: it has all its parts, or loses them all.

use std::collections::BTreeMap;
use std::time::Duration;

use vgpuctl_agent::pool::cluster_orders::{AttemptId, CONFIRMATION_TIMEOUT, PartEnding};
use vgpuctl_agent::pool::{HoldEndProgress, PoolRequest};
use vgpuctl_core::model::{
    EndReason, HostName, ObjectName, Problem, ProblemCode, RequestState, WallTime,
};

use super::view::{ClusterPool, ClusterView, HostPresence, PartIndex, PartStanding};
use super::{LeaderObject, ObjectWrite};
use crate::objects::{ClusterRequest, EndDecision, Ledger, StartDecision};
use vgpuctl_agent::pool::admission::MAX_ENDED_REQUESTS;

const START_TIMEOUT: Duration = Duration::from_secs(CONFIRMATION_TIMEOUT.as_secs() / 2);
/// A request whose room was not free after all waits this long for the host's next report.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The ledger has at most so many endings. Further ones wait for the next step.
pub const MAX_ENDINGS: usize = 256;
const MAX_CAUSE_CHARACTERS: usize = 400;

/// One review of every request that has parts, or is getting them.
pub struct HoldReview<'a> {
    pub view: &'a ClusterView,
    pub parts: &'a PartIndex<'a>,
    pub pools: &'a BTreeMap<&'a ObjectName, ClusterPool<'a>>,
    pub starting_since: &'a BTreeMap<AttemptId, WallTime>,
    pub now: WallTime,
}

pub fn on_host(host: &HostName, problem: &Problem) -> Problem {
    let short = |text: &str| -> String { text.chars().take(MAX_CAUSE_CHARACTERS).collect() };
    Problem::failed(
        problem.code,
        format!("on {host}: {}", short(&problem.message)),
        short(&problem.remedy),
    )
    .with_kind(problem.kind)
}

pub fn silence_of(host: &HostName) -> Problem {
    Problem::failed(
        ProblemCode::HostSilent,
        format!("the host {host} has stopped reporting"),
        "see `vgpuctl cluster status`",
    )
}

pub fn ending_for(reason: EndReason, evicted_by: Option<u64>) -> PartEnding {
    PartEnding {
        reason,
        evicted_by,
        is_immediate: false,
        releases: 0,
    }
}

/// What has come of an attempt to start.
enum StartOutcome {
    Ready,
    /// The request goes back into the queue, and this is no failure of its own.
    Retry,
    Failed(Problem),
}

impl HoldReview<'_> {
    /// Gives the ledger without what has been carried out and with the holds that must end, and the requests that change.
    pub fn run(&self) -> (Ledger, Vec<ObjectWrite>) {
        let view = self.view;
        let mut ledger = view.ledger.value.clone();
        ledger.starts.retain(|start| self.is_still_needed(start));
        ledger
            .endings
            .retain(|decision| self.holding(decision).is_some());
        ledger
            .approvals
            .retain(|approval| view.is_proposed(&approval.host, approval.serial));

        let mut changed: BTreeMap<u64, ClusterRequest> = BTreeMap::new();
        for (start, stored) in view.open_starts() {
            changed.extend(
                self.start_outcome(start)
                    .map(|outcome| (start.id, self.after_start(start, stored, outcome))),
            );
        }
        for decision in &ledger.endings {
            changed.extend(
                self.holding(decision)
                    .map(|stored| (decision.id, self.ending(stored, decision))),
            );
        }
        let mut ended = Vec::new();
        for (id, stored) in &view.requests {
            let request = &stored.value;
            match request.request.phase {
                RequestState::Holding
                    if !changed.contains_key(id) && ledger.endings.len() < MAX_ENDINGS =>
                {
                    ledger.endings.extend(self.reason_to_end(request));
                }
                RequestState::Ending => {
                    changed.extend(self.after_last_part(request).map(|request| (*id, request)))
                }
                RequestState::Queued
                    if request.request.is_booking()
                        && ledger.starts.iter().all(|start| start.id != *id) =>
                {
                    let mut missed = request.clone();
                    if missed.request.end_if_missed(self.now) {
                        changed.insert(*id, missed);
                    }
                }
                RequestState::Ended => ended.push(stored),
                _ => {}
            }
        }
        changed.extend(self.forbidden_requests());
        changed.extend(
            self.parts
                .live
                .keys()
                .filter_map(|attempt| self.adopted(*attempt))
                .map(|stored| (stored.request.id, stored)),
        );

        let base_of = |id: &u64| view.requests.get(id).map(|stored| stored.version);
        let mut writes: Vec<ObjectWrite> = changed
            .into_iter()
            .map(|(id, request)| ObjectWrite::of_request(base_of(&id), request))
            .collect();
        // A request stays while a host has a part of it, which would otherwise be taken for one that a restore has lost.
        ended.retain(|stored| {
            stored
                .value
                .confirmed_attempts
                .iter()
                .all(|attempt| self.parts.of_attempt(*attempt).is_empty())
        });
        ended.sort_by_key(|stored| std::cmp::Reverse(stored.value.request.ended));
        writes.extend(
            ended
                .iter()
                .skip(MAX_ENDED_REQUESTS)
                .map(|stored| ObjectWrite {
                    name: stored.value.record.to_string(),
                    base: Some(stored.version),
                    object: LeaderObject::Request(None),
                }),
        );
        (ledger, writes)
    }

    /// A decision counts against the quota until each host's report does.
    fn is_still_needed(&self, start: &StartDecision) -> bool {
        let Some(stored) = self.view.request(start.id) else {
            return false;
        };
        let is_unreported = |host: &HostName| {
            matches!(
                self.parts.standing(start.attempt, host),
                PartStanding::NotReported
            )
        };
        match stored.request.phase {
            RequestState::Queued => stored.attempt < start.attempt,
            RequestState::Ended => false,
            _ => stored.attempt == start.attempt && stored.hosts.iter().any(is_unreported),
        }
    }

    fn start_outcome(&self, start: &StartDecision) -> Option<StartOutcome> {
        let mut are_all_ready = true;
        for (host, _) in &start.parts {
            match self.parts.standing(start.attempt, host) {
                PartStanding::Gone(gone) => {
                    let error = gone
                        .errors
                        .first()
                        .filter(|error| error.code != ProblemCode::NoRoom);
                    return Some(error.map_or(StartOutcome::Retry, |error| {
                        StartOutcome::Failed(on_host(host, error))
                    }));
                }
                _ if self.view.presence(host) != HostPresence::Reporting => {
                    return Some(StartOutcome::Retry);
                }
                PartStanding::Live(part) => {
                    are_all_ready &= part.is_ready && part.request.ending.is_none()
                }
                PartStanding::NotReported => are_all_ready = false,
            }
        }
        if are_all_ready {
            return Some(StartOutcome::Ready);
        }
        let since = *self.starting_since.get(&start.attempt)?;
        (self.now.since(since) >= START_TIMEOUT).then(|| {
            let message = format!(
                "its hosts have not made its devices in {} s",
                START_TIMEOUT.as_secs()
            );
            StartOutcome::Failed(Problem::failed(
                ProblemCode::DriverNotReady,
                message,
                "see `vgpuctl cluster status`",
            ))
        })
    }

    fn after_start(
        &self,
        start: &StartDecision,
        stored: &ClusterRequest,
        outcome: StartOutcome,
    ) -> ClusterRequest {
        let mut stored = ClusterRequest {
            attempt: start.attempt,
            hosts: Vec::new(),
            ending: None,
            ..stored.clone()
        };
        match outcome {
            StartOutcome::Ready => {
                stored.hosts = start.parts.iter().map(|(host, _)| host.clone()).collect();
                stored.confirmed_attempts.push(start.attempt);
                stored.request.phase = RequestState::Holding;
                stored.request.started = Some(self.now);
                stored.request.booked.clear();
                let scheduling = &mut stored.request.scheduling;
                scheduling.duration = start.duration.unwrap_or(scheduling.duration);
                stored.request.errors.clear();
            }
            StartOutcome::Retry => stored.request.not_before = self.now + RETRY_DELAY,
            StartOutcome::Failed(cause) => {
                stored.request.errors = vec![cause];
                self.end_or_requeue(&mut stored.request);
            }
        }
        stored
    }

    fn end_or_requeue(&self, request: &mut PoolRequest) {
        let max_requeues = self
            .pools
            .get(&request.pool)
            .map_or(0, |pool| pool.config.max_requeues);
        request.end_or_requeue(max_requeues, self.now);
    }

    fn holding(&self, decision: &EndDecision) -> Option<&ClusterRequest> {
        let stored = self.view.request(decision.id)?;
        (stored.request.phase == RequestState::Holding && stored.attempt == decision.attempt)
            .then_some(stored)
    }

    fn ending(&self, stored: &ClusterRequest, decision: &EndDecision) -> ClusterRequest {
        let mut stored = stored.clone();
        let grace = self
            .pools
            .get(&stored.request.pool)
            .map(|pool| pool.config.grace);
        stored.ending = Some(decision.ending);
        stored.request.phase = RequestState::Ending;
        stored.request.errors = Vec::from_iter(decision.cause.clone());
        stored.request.ending = Some(HoldEndProgress {
            evicted_by: decision.ending.evicted_by,
            ..HoldEndProgress::immediate(
                decision.ending.reason,
                self.now + grace.unwrap_or_default(),
            )
        });
        stored
    }

    /// A hold ends on every host once it does on one. Each host keeps its own deadline, so none is decided here.
    fn reason_to_end(&self, stored: &ClusterRequest) -> Option<EndDecision> {
        let decision = |reason: EndReason, cause: Option<Problem>| EndDecision {
            id: stored.request.id,
            attempt: stored.attempt,
            ending: ending_for(reason, None),
            cause,
        };
        let mut are_all_idle = !stored.hosts.is_empty();
        for host in &stored.hosts {
            let presence = self.view.presence(host);
            let (reason, errors) = match self.parts.standing(stored.attempt, host) {
                PartStanding::Gone(gone) => (Some(gone.reason), gone.errors.as_slice()),
                PartStanding::Live(report) => {
                    are_all_idle &= presence == HostPresence::Reporting
                        && report
                            .request
                            .part
                            .as_ref()
                            .is_some_and(|part| part.is_idle);
                    (
                        report.request.ending.as_ref().map(|ending| ending.reason),
                        report.request.errors.as_slice(),
                    )
                }
                PartStanding::NotReported => {
                    are_all_idle = false;
                    (None, [].as_slice())
                }
            };
            if let Some(reason) = reason {
                return Some(decision(
                    reason,
                    errors.first().map(|error| on_host(host, error)),
                ));
            }
            if presence == HostPresence::Lost {
                return Some(decision(EndReason::Failed, Some(silence_of(host))));
            }
        }
        are_all_idle.then(|| decision(EndReason::Idle, None))
    }

    fn after_last_part(&self, stored: &ClusterRequest) -> Option<ClusterRequest> {
        let is_over = |host: &HostName| {
            matches!(
                self.parts.standing(stored.attempt, host),
                PartStanding::Gone(_)
            ) || self.view.presence(host) == HostPresence::Lost
        };
        stored.hosts.iter().all(is_over).then(|| {
            let mut stored = stored.clone();
            self.end_or_requeue(&mut stored.request);
            stored
        })
    }

    /// Ends the queued requests of the users whom their own host no longer admits to the pool.
    fn forbidden_requests(&self) -> Vec<(u64, ClusterRequest)> {
        let mut configs = BTreeMap::new();
        let mut forbidden = Vec::new();
        for stored in self.view.requests.values().map(|stored| &stored.value) {
            let request = &stored.request;
            if request.phase != RequestState::Queued {
                continue;
            }
            let config = configs
                .entry((&request.pool, &stored.origin))
                .or_insert_with(|| self.pools.get(&request.pool)?.config_of(&stored.origin));
            if let Some(config) = config
                && let Err(refusal) = request.check_owner_is_admitted(config)
            {
                let mut stored = stored.clone();
                stored.request.cancel(self.now);
                stored.request.errors = vec![refusal];
                forbidden.push((request.id, stored));
            }
        }
        forbidden
    }

    /// Stores a hold anew that the hosts have and the store does not, since it has been restored from a backup.
    fn adopted(&self, attempt: AttemptId) -> Option<ClusterRequest> {
        let report = self.parts.confirmed(attempt)?;
        let part = report.request.part.as_ref()?;
        let known = self.view.request(report.request.id);
        if known.is_some_and(|known| {
            known.request.phase != RequestState::Queued
                || known.record != part.record
                || known.confirmed_attempts.contains(&attempt)
        }) {
            return None;
        }
        let (host, _) = self.parts.of_attempt(attempt).first()?;
        let host = self.view.hosts.get(*host)?;
        let mut confirmed_attempts = known
            .map(|known| known.confirmed_attempts.clone())
            .unwrap_or_default();
        confirmed_attempts.push(attempt);
        Some(ClusterRequest {
            record: part.record,
            call: known.and_then(|known| known.call),
            request: PoolRequest {
                phase: RequestState::Holding,
                started: Some(
                    report
                        .request
                        .started
                        .map_or(self.now, |started| host.leader_time(started)),
                ),
                ending: None,
                part: None,
                ..report.request.clone()
            },
            nodes: part.hosts.len() as u32,
            origin: part.origin.clone(),
            attempt,
            hosts: part.hosts.clone(),
            confirmed_attempts,
            ending: None,
            extensions: Vec::new(),
        })
    }
}
