//! The store's objects as the leader last heard of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;
use vgpuctl_agent::pool::cluster_orders::AttemptId;
use vgpuctl_agent::pool::cluster_report::{GonePart, PartReport, PoolReport};
use vgpuctl_agent::pool::demand::PoolOffer;
use vgpuctl_core::capacity::{GpuCapacity, PlaceableTypes};
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{HostName, ObjectName, RequestState, WallTime};

use super::LeaderObject;
use crate::job::ClusterJob;
use crate::objects::{
    ClusterRequest, HostAssignment, HostReport, Ledger, ObjectVersion, StartDecision, Versioned,
};

pub struct KnownHost {
    version: ObjectVersion,
    pub report: Box<HostReport>,
    /// The leader got the report at this time on its own clock.
    pub heard: WallTime,
    /// A report that a new leader finds in the store may be old already.
    pub age_when_heard: Duration,
    /// These are the GPUs of each of the report's pools, in the same order.
    pub capacities: Vec<Vec<GpuCapacity>>,
}

impl KnownHost {
    /// Turns a time on the host's clock into one on the leader's.
    pub fn leader_time(&self, time: WallTime) -> WallTime {
        let time_when_heard = self.report.time + self.age_when_heard;
        time.shifted(self.heard.millis() - time_when_heard.millis())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostPresence {
    Reporting,
    /// None of its room is used.
    Silent,
    /// It has been silent for `lost_after`, or its object has been deleted. Its requests fail.
    Lost,
}

/// One host's share of a pool.
pub struct PoolMember<'a> {
    pub name: &'a HostName,
    pub host: &'a KnownHost,
    pub report: &'a PoolReport,
    pub capacities: &'a [GpuCapacity],
}

pub struct ClusterPool<'a> {
    /// This has the strictest of the members' limits, and the longest grace period.
    pub config: PoolConfig,
    pub members: Vec<PoolMember<'a>>,
}

impl ClusterPool<'_> {
    pub fn offer(&self) -> PoolOffer<'_> {
        let mut cards: Vec<&PlaceableTypes> = Vec::new();
        for gpu in self.members.iter().flat_map(|member| member.capacities) {
            if !cards
                .iter()
                .any(|card| std::ptr::eq(*card, &*gpu.placeable))
            {
                cards.push(&gpu.placeable);
            }
        }
        PoolOffer {
            cards,
            quota: self.config.quota,
        }
    }

    /// Gives the pool as the host on which a request was made has it. That host says who may use it, and who may evict.
    pub fn config_of(&self, origin: &HostName) -> Option<PoolConfig> {
        let index = self
            .members
            .binary_search_by_key(&origin, |member| member.name)
            .ok()?;
        Some(
            self.members[index]
                .report
                .rules
                .to_config(&self.config.name),
        )
    }
}

pub struct ClusterView {
    lost_after: Duration,
    pub ledger: Versioned<Ledger>,
    pub hosts: BTreeMap<HostName, KnownHost>,
    /// Each of these hosts' latest report came at this time, and cannot be read. `hosts` may have an earlier one.
    pub unreadable: BTreeMap<HostName, WallTime>,
    pub assignments: BTreeMap<HostName, Versioned<HostAssignment>>,
    pub requests: BTreeMap<u64, Versioned<ClusterRequest>>,
    pub ids_by_record: BTreeMap<Uuid, u64>,
    pub job: Option<Versioned<ClusterJob>>,
    pub highest_id: u64,
    /// Silence counts up to the last report of any host, so that a leader that hears nobody fails nobody.
    last_heard: WallTime,
    cards: Vec<Arc<PlaceableTypes>>,
}

fn replace_if_newer<Key: Ord, T>(
    map: &mut BTreeMap<Key, Versioned<T>>,
    key: Key,
    version: ObjectVersion,
    value: Option<T>,
) -> bool {
    if map.get(&key).is_some_and(|known| known.version >= version) {
        return false;
    }
    match value {
        Some(value) => _ = map.insert(key, Versioned { version, value }),
        None => _ = map.remove(&key),
    }
    true
}

impl ClusterView {
    pub fn new(lost_after: Duration) -> Self {
        Self {
            lost_after,
            ledger: Versioned {
                version: ObjectVersion::default(),
                value: Ledger::default(),
            },
            hosts: BTreeMap::new(),
            unreadable: BTreeMap::new(),
            assignments: BTreeMap::new(),
            requests: BTreeMap::new(),
            ids_by_record: BTreeMap::new(),
            job: None,
            highest_id: 0,
            last_heard: WallTime::default(),
            cards: Vec::new(),
        }
    }

    /// Says whether the object brings anything new but a host's sign of life.
    pub fn update(
        &mut self,
        name: &str,
        version: ObjectVersion,
        object: LeaderObject,
        age: Duration,
        now: WallTime,
    ) -> bool {
        match object {
            LeaderObject::Host(report) => name
                .parse()
                .is_ok_and(|name| self.update_host(name, version, report, age, now)),
            LeaderObject::Assignment(assignment) => name.parse().is_ok_and(|name| {
                replace_if_newer(&mut self.assignments, name, version, assignment)
            }),
            LeaderObject::Request(request) => name.parse().is_ok_and(|record| {
                self.update_request(record, version, request.map(|request| *request))
            }),
            LeaderObject::Ledger(Some(value)) if version > self.ledger.version => {
                self.ledger = Versioned { version, value };
                true
            }
            LeaderObject::Job(job)
                if self
                    .job
                    .as_ref()
                    .is_none_or(|known| version > known.version) =>
            {
                self.job = job.map(|value| Versioned { version, value });
                true
            }
            LeaderObject::Ledger(_) | LeaderObject::Job(_) => false,
        }
    }

    fn update_request(
        &mut self,
        record: Uuid,
        version: ObjectVersion,
        request: Option<ClusterRequest>,
    ) -> bool {
        let known_id = self.ids_by_record.get(&record).copied();
        let Some(id) = request
            .as_ref()
            .map(|stored| stored.request.id)
            .or(known_id)
        else {
            return false;
        };
        let is_new = replace_if_newer(&mut self.requests, id, version, request);
        if self.requests.contains_key(&id) {
            self.ids_by_record.insert(record, id);
        } else {
            self.ids_by_record.remove(&record);
        }
        self.note_id(id);
        is_new
    }

    fn note_id(&mut self, id: u64) {
        self.highest_id = self.highest_id.max(id.min(u64::MAX / 2));
    }

    fn update_host(
        &mut self,
        name: HostName,
        version: ObjectVersion,
        report: Option<Box<HostReport>>,
        age: Duration,
        now: WallTime,
    ) -> bool {
        if self
            .hosts
            .get(&name)
            .is_some_and(|known| known.version >= version)
        {
            return false;
        }
        let was_reporting = self.presence(&name) == HostPresence::Reporting;
        self.unreadable.remove(&name);
        let earlier = self.hosts.remove(&name);
        let Some(report) = report else {
            return true;
        };
        self.last_heard = now;
        for part in &report.pools.parts {
            self.note_id(part.request.id);
        }
        let unchanged = earlier.filter(|earlier| {
            earlier.report.pools == report.pools && earlier.report.job == report.job
        });
        let is_new = unchanged.is_none() || !was_reporting;
        let capacities = match unchanged {
            Some(earlier) => earlier.capacities,
            None => {
                self.cards.retain(|card| Arc::strong_count(card) > 1);
                report
                    .pools
                    .pools
                    .iter()
                    .map(|pool| pool.capacities.open(&mut self.cards))
                    .collect()
            }
        };
        self.hosts.insert(
            name,
            KnownHost {
                version,
                report,
                heard: now,
                age_when_heard: age,
                capacities,
            },
        );
        is_new
    }

    /// Only the silence that this leader has seen makes a host lost, since the store may have been down before.
    pub fn presence(&self, name: &HostName) -> HostPresence {
        let (heard, readable) = match (self.unreadable.get(name), self.hosts.get(name)) {
            (Some(heard), _) => (*heard, None),
            (None, Some(host)) => (host.heard, Some(host)),
            (None, None) => return HostPresence::Lost,
        };
        let silence = self.last_heard.since(heard);
        if readable.is_some_and(|host| !host.report.is_silent_at(silence + host.age_when_heard)) {
            HostPresence::Reporting
        } else if silence < self.lost_after {
            HostPresence::Silent
        } else {
            HostPresence::Lost
        }
    }

    pub fn pools(&self) -> BTreeMap<&ObjectName, ClusterPool<'_>> {
        let mut pools: BTreeMap<&ObjectName, ClusterPool<'_>> = BTreeMap::new();
        for (name, host) in &self.hosts {
            for (report, capacities) in host.report.pools.pools.iter().zip(&host.capacities) {
                let pool = pools.entry(&report.name).or_insert_with(|| ClusterPool {
                    config: PoolConfig {
                        is_of_cluster: true,
                        ..report.rules.to_config(&report.name)
                    },
                    members: Vec::new(),
                });
                pool.config.quota = pool.config.quota.strictest(report.rules.quota);
                pool.config.grace = pool.config.grace.max(report.rules.grace);
                pool.config.handover = pool.config.handover.max(report.rules.handover);
                pool.config.max_requeues = pool.config.max_requeues.min(report.rules.max_requeues);
                pool.members.push(PoolMember {
                    name,
                    host,
                    report,
                    capacities,
                });
            }
        }
        pools
    }

    pub fn request(&self, id: u64) -> Option<&ClusterRequest> {
        Some(&self.requests.get(&id)?.value)
    }

    /// Gives the decisions whose request is still in the queue, and so is starting.
    pub fn open_starts(&self) -> impl Iterator<Item = (&StartDecision, &ClusterRequest)> {
        let starts = self.ledger.value.starts.iter();
        let with_request = starts.filter_map(|start| Some((start, self.request(start.id)?)));
        with_request.filter(|(start, stored)| {
            stored.request.phase == RequestState::Queued && stored.attempt < start.attempt
        })
    }

    pub fn is_proposed(&self, host: &HostName, serial: u64) -> bool {
        let pools = self
            .hosts
            .get(host)
            .into_iter()
            .flat_map(|host| &host.report.pools.pools);
        pools
            .flat_map(|pool| &pool.holds)
            .any(|hold| hold.proposal == Some(serial))
    }

    pub fn overdue_owners(&self) -> BTreeSet<&str> {
        let present = self
            .hosts
            .iter()
            .filter(|(name, _)| self.presence(name) != HostPresence::Lost);
        present
            .flat_map(|(_, host)| &host.report.pools.overdue_owners)
            .map(String::as_str)
            .collect()
    }
}

/// What the hosts say of each attempt's parts.
#[derive(Default)]
pub struct PartIndex<'a> {
    pub live: BTreeMap<AttemptId, Vec<(&'a HostName, &'a PartReport)>>,
    gone: BTreeMap<(AttemptId, &'a HostName), &'a GonePart>,
}

pub enum PartStanding<'a> {
    Live(&'a PartReport),
    Gone(&'a GonePart),
    NotReported,
}

impl<'a> PartIndex<'a> {
    pub fn of(view: &'a ClusterView) -> Self {
        let mut index = Self::default();
        for (name, host) in &view.hosts {
            for part in &host.report.pools.parts {
                if let Some(attempt) = part.request.attempt() {
                    index.live.entry(attempt).or_default().push((name, part));
                }
            }
            let gone = host.report.pools.gone_parts.iter();
            index
                .gone
                .extend(gone.map(|part| ((part.attempt, name), part)));
        }
        index
    }

    /// Gives the highest attempt that any host knows of. No report can make the attempts overflow.
    pub fn last_attempt(&self) -> AttemptId {
        let gone = self.gone.keys().map(|(attempt, _)| attempt);
        let last = self.live.keys().chain(gone).max().copied();
        last.unwrap_or_default().min(AttemptId(u64::MAX / 2))
    }

    pub fn of_attempt(&self, attempt: AttemptId) -> &[(&'a HostName, &'a PartReport)] {
        self.live.get(&attempt).map_or(&[], Vec::as_slice)
    }

    pub fn standing(&self, attempt: AttemptId, host: &HostName) -> PartStanding<'a> {
        let live = self.of_attempt(attempt);
        match (
            live.binary_search_by_key(&host, |(name, _)| name),
            self.gone.get(&(attempt, host)),
        ) {
            (Ok(index), _) => PartStanding::Live(live[index].1),
            (Err(_), Some(gone)) => PartStanding::Gone(gone),
            (Err(_), None) => PartStanding::NotReported,
        }
    }

    /// Gives a part of the attempt that a host has been told is confirmed.
    pub fn confirmed(&self, attempt: AttemptId) -> Option<&'a PartReport> {
        let mut parts = self.of_attempt(attempt).iter().map(|(_, part)| *part);
        parts.find(|report| {
            report
                .request
                .part
                .as_ref()
                .is_some_and(|part| part.is_confirmed)
        })
    }
}
