//! The leader, as a pure function from the store's objects to the next writes. `term` runs it against the store.
//!
//! Three rules make it safe whatever is lost, late or repeated:
//!
//! 1. Each write names the version that it replaces, and a step goes only by what the store has confirmed. So a write
//!    that lands late is still a right one.
//! 2. Whatever gives or takes devices goes into the ledger first. A new leader raises the ledger's epoch before it reads
//!    anything else, and a leader that sees another epoch stops.
//! 3. A part counts as gone only if its host says so, or is lost. Its absence from a report proves nothing.

mod admission;
mod answers;
mod assignments;
mod holds;
mod pages;
mod pool_input;
mod queue;
pub mod term;
mod view;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use vgpuctl_agent::pool::cluster_orders::{AttemptId, FIRST_CLUSTER_REQUEST_ID};
use vgpuctl_api::cluster::{HostReadings, LeaderReadings};
use vgpuctl_core::model::{HostName, ObjectName, Problem, WallTime};

pub use answers::{LeaderAnswer, LeaderCall, LeaderQuestion, RequestPage};
use holds::HoldReview;
use queue::QueueOutlook;
use view::{ClusterView, HostPresence, PartIndex};

use crate::job::{ClusterJob, HostJobNews, JOB_NAME};
use crate::objects::{
    ClusterRequest, Epoch, HostAssignment, HostReport, LEDGER_NAME, Ledger, ObjectKind,
    ObjectVersion, Versioned,
};

/// A leader gives requests only the ids that it has reserved in the ledger, so many at a time. An earlier leader may
/// still be using its own.
const RESERVED_IDS: u64 = 256;

/// An object that the leader follows, or with `None` its deletion.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum LeaderObject {
    Host(Option<Box<HostReport>>),
    Assignment(Option<HostAssignment>),
    Ledger(Option<Ledger>),
    Request(Option<Box<ClusterRequest>>),
    Job(Option<ClusterJob>),
}

impl LeaderObject {
    pub fn kind(&self) -> ObjectKind {
        match self {
            Self::Host(_) => ObjectKind::GpuHost,
            Self::Assignment(_) => ObjectKind::GpuAssignment,
            Self::Ledger(_) => ObjectKind::GpuLedger,
            Self::Request(_) => ObjectKind::GpuRequest,
            Self::Job(_) => ObjectKind::GpuJob,
        }
    }

    pub fn is_deletion(&self) -> bool {
        matches!(
            self,
            Self::Host(None)
                | Self::Assignment(None)
                | Self::Ledger(None)
                | Self::Request(None)
                | Self::Job(None)
        )
    }
}

#[derive(Clone, Debug)]
pub struct ObjectWrite {
    pub name: String,
    /// The write replaces this version, or with none creates the object.
    pub base: Option<ObjectVersion>,
    pub object: LeaderObject,
}

impl ObjectWrite {
    fn of_request(base: Option<ObjectVersion>, request: ClusterRequest) -> Self {
        Self {
            name: request.record.to_string(),
            base,
            object: LeaderObject::Request(Some(Box::new(request))),
        }
    }

    fn of_ledger(base: Option<ObjectVersion>, ledger: Ledger) -> Self {
        Self {
            name: LEDGER_NAME.to_owned(),
            base,
            object: LeaderObject::Ledger(Some(ledger)),
        }
    }
}

pub struct Leader {
    epoch: Epoch,
    is_deposed: bool,
    /// Something has changed since the last step, other than the time.
    has_news: bool,
    view: ClusterView,
    next_id: u64,
    /// This leader has known of each attempt that is starting since this time.
    starting_since: BTreeMap<AttemptId, WallTime>,
    /// A proposal, by its host and its serial number, is refused for this cause.
    refusals: BTreeMap<(HostName, u64), Problem>,
    outlooks: BTreeMap<ObjectName, QueueOutlook>,
}

impl Leader {
    /// Gives a new leader, and the write that must have succeeded before it is told of any object.
    ///
    /// The numbers are at least the time of day, so that none is used again after the store was restored.
    pub fn taking_over(
        ledger: Option<Versioned<Ledger>>,
        lost_after: Duration,
        now: WallTime,
    ) -> (Self, ObjectWrite) {
        let base = ledger.as_ref().map(|ledger| ledger.version);
        let mut ledger = ledger.map(|ledger| ledger.value).unwrap_or_default();
        let millis = now.millis().unsigned_abs();
        ledger.epoch = Epoch(ledger.epoch.0.saturating_add(1).max(millis));
        ledger.last_attempt = ledger.last_attempt.max(AttemptId(millis));
        let next_id = ledger
            .next_unreserved_id
            .max(millis / 1000)
            .max(FIRST_CLUSTER_REQUEST_ID);
        ledger.next_unreserved_id = next_id.saturating_add(RESERVED_IDS);
        let leader = Self {
            epoch: ledger.epoch,
            is_deposed: false,
            has_news: true,
            view: ClusterView::new(lost_after),
            next_id,
            starting_since: BTreeMap::new(),
            refusals: BTreeMap::new(),
            outlooks: BTreeMap::new(),
        };
        (leader, ObjectWrite::of_ledger(base, ledger))
    }

    pub fn is_deposed(&self) -> bool {
        self.is_deposed
    }

    pub fn has_news(&self) -> bool {
        self.has_news
    }

    /// Takes in an object from a listing, a watch or a write of its own. An older version than the known one is ignored.
    pub fn observe(
        &mut self,
        name: &str,
        version: ObjectVersion,
        object: LeaderObject,
        now: WallTime,
    ) {
        self.observe_aged(name, version, object, Duration::ZERO, now);
    }

    /// Takes in a report that may be of another version of vgpuctl. Its host is alive, so its holds go on.
    pub fn observe_unreadable_report(&mut self, name: &str, now: WallTime) {
        if let Ok(name) = name.parse() {
            self.has_news |= self.view.unreadable.insert(name, now).is_none();
        }
    }

    /// Takes in an object that was written `age` ago.
    pub fn observe_aged(
        &mut self,
        name: &str,
        version: ObjectVersion,
        object: LeaderObject,
        age: Duration,
        now: WallTime,
    ) {
        self.is_deposed |= match &object {
            LeaderObject::Ledger(ledger) => {
                version > self.view.ledger.version
                    && ledger
                        .as_ref()
                        .is_none_or(|ledger| ledger.epoch != self.epoch)
            }
            LeaderObject::Assignment(Some(assignment)) => assignment.epoch > self.epoch,
            _ => false,
        };
        self.has_news |= self.view.update(name, version, object, age, now);
        // After a restore, the hosts may have parts of requests that the ledger knows nothing of.
        self.next_id = self.next_id.max(self.view.highest_id + 1);
    }

    fn take_id(&mut self) -> Option<u64> {
        let id = self.next_id;
        if id >= self.view.ledger.value.next_unreserved_id {
            return None;
        }
        self.next_id += 1;
        Some(id)
    }

    /// Gives the writes that are due. They may be made in any order, and any of them may be lost.
    pub fn step(&mut self, now: WallTime) -> Vec<ObjectWrite> {
        if self.is_deposed {
            return Vec::new();
        }
        self.has_news = false;
        let view = &self.view;
        let parts = PartIndex::of(view);
        let pools = view.pools();
        let starting = view.ledger.value.starts.iter().map(|start| start.attempt);
        self.starting_since = starting
            .map(|attempt| {
                (
                    attempt,
                    self.starting_since.get(&attempt).copied().unwrap_or(now),
                )
            })
            .collect();

        let review = HoldReview {
            view,
            parts: &parts,
            pools: &pools,
            starting_since: &self.starting_since,
            now,
        };
        let (mut ledger, mut writes) = review.run();
        // After a restore, a leader whose clock is behind the last one's would use its attempts again.
        ledger.last_attempt = ledger.last_attempt.max(parts.last_attempt());
        self.refusals
            .retain(|(host, serial), _| view.is_proposed(host, *serial));
        self.outlooks.clear();
        for pool in pools.values() {
            let outlook = queue::schedule_pool(
                view,
                &parts,
                pool,
                &mut ledger,
                &mut self.refusals,
                &mut writes,
                now,
            );
            self.outlooks.insert(pool.config.name.clone(), outlook);
        }
        if ledger.next_unreserved_id.saturating_sub(self.next_id) < RESERVED_IDS / 2 {
            ledger.next_unreserved_id = self.next_id.saturating_add(RESERVED_IDS);
        }
        if ledger != view.ledger.value {
            writes.push(ObjectWrite::of_ledger(Some(view.ledger.version), ledger));
        }
        writes.extend(assignments::changed(
            view,
            &parts,
            &pools,
            &self.refusals,
            self.epoch,
        ));
        writes.extend(self.advance_job(now));
        writes
    }

    fn advance_job(&self, now: WallTime) -> Option<ObjectWrite> {
        let view = &self.view;
        let stored = view.job.as_ref().filter(|job| job.value.ended.is_none())?;
        let news_of = |name: &HostName| match (view.presence(name), view.hosts.get(name)) {
            (HostPresence::Reporting, Some(host)) => {
                HostJobNews::Reporting(host.report.job.as_ref())
            }
            (HostPresence::Silent, _) => HostJobNews::Silent,
            _ => HostJobNews::Lost,
        };
        let mut job = stored.value.clone();
        job.advance(&Vec::from_iter(view.hosts.keys()), news_of, now);
        (job != stored.value).then(|| ObjectWrite {
            name: JOB_NAME.to_owned(),
            base: Some(stored.version),
            object: LeaderObject::Job(Some(job)),
        })
    }

    pub fn readings(&self, now: WallTime) -> LeaderReadings {
        let view = &self.view;
        let hosts = view.hosts.iter().map(|(name, host)| HostReadings {
            name: name.clone(),
            age: now.since(host.heard) + host.age_when_heard,
            is_silent: view.presence(name) != HostPresence::Reporting,
            gpus: host.report.gpus.len(),
            failed_gpus: host
                .report
                .gpus
                .iter()
                .filter(|gpu| gpu["health"]["state"] == "failed")
                .count(),
        });
        let mut requests = BTreeMap::new();
        for stored in view
            .requests
            .values()
            .filter(|stored| stored.value.request.ended.is_none())
        {
            let request = &stored.value.request;
            *requests
                .entry((request.pool.clone(), request.phase))
                .or_default() += 1;
        }
        LeaderReadings {
            hosts: hosts.collect(),
            requests,
        }
    }
}
