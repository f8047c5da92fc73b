//! The view of every host. It is read from the store, and so needs no leader.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::pool::cluster_orders::PoolOrders;
use vgpuctl_agent::pool::cluster_report::PoolReport;
use vgpuctl_agent::service::ServiceError;
use vgpuctl_agent::view::offered_types;
use vgpuctl_api::cluster::{ClusterHostStatus, ClusterStatus};
use vgpuctl_api::pool::OfferedVgpuType;
use vgpuctl_core::model::{HostName, ObjectName, Problem, ProblemCode};

use super::ClusterService;
use crate::election::current_leader;
use crate::member::report_of;
use crate::objects::{HostReport, ObjectKind};
use crate::store::ObjectFilter;
use crate::summary::PoolLimits;

fn free_room(pool: &PoolReport) -> Vec<OfferedVgpuType> {
    let mut free: Vec<OfferedVgpuType> = Vec::new();
    for offered in pool
        .capacities
        .open(&mut Vec::new())
        .iter()
        .flat_map(offered_types)
    {
        match free
            .iter_mut()
            .find(|other| other.type_id == offered.type_id)
        {
            Some(other) => other.available += offered.available,
            None => free.push(offered),
        }
    }
    free
}

fn host_status(name: HostName, age: Duration, report: HostReport) -> ClusterHostStatus {
    ClusterHostStatus {
        name,
        age_seconds: age.as_secs(),
        silent: report.is_silent_at(age),
        paused: report.is_paused,
        free: report
            .pools
            .pools
            .iter()
            .map(|pool| (pool.name.to_string(), free_room(pool)))
            .collect(),
        gpus: report.gpus,
        problems: report.problems,
    }
}

/// Leaves out all that could name a guest, a container or a device.
fn keep_summary(report: &mut HostReport) {
    report.problems.clear();
    for gpu in &mut report.gpus {
        for list in [
            "/vgpus",
            "/mig_instances",
            "/problems",
            "/health/faults",
            "/passthrough/guests",
        ] {
            if let Some(list) = gpu.pointer_mut(list) {
                *list = Value::Array(Vec::new());
            }
        }
    }
}

pub(super) fn differing_pools<'a, L: Borrow<PoolLimits>>(
    pools: impl Iterator<Item = (&'a HostName, L)>,
) -> Vec<Problem> {
    let mut first: BTreeMap<ObjectName, (&HostName, L)> = BTreeMap::new();
    let mut problems = BTreeMap::new();
    for (host, limits) in pools {
        let name = limits.borrow().name.clone();
        match first.get(&name) {
            None => _ = first.insert(name, (host, limits)),
            Some((_, earlier)) if earlier.borrow() == limits.borrow() => {}
            Some((other, _)) => {
                let message = format!(
                    "the pool {name} has other limits on {host} than on {other}, and the strictest hold"
                );
                let remedy = "give it the same `quota`, `grace` and `max_requeues` on every host";
                problems.entry(name).or_insert(Problem::warning(
                    ProblemCode::PoolsDiffer,
                    message,
                    remedy,
                ));
            }
        }
    }
    problems.into_values().collect()
}

pub(super) fn unreadable_report(name: &str) -> Problem {
    Problem::warning(
        ProblemCode::HostSilent,
        format!("the report of {name:?} cannot be read, so that host is not used"),
        "run the same version of vgpuctl on every host",
    )
}

impl ClusterService {
    /// Gives the report of a host that is in no cluster.
    pub(super) async fn own_report(&self) -> Result<HostReport, ServiceError> {
        self.service.host_snapshot().await?;
        self.service.pool_snapshot().await?;
        Ok(report_of(
            &self.service,
            Duration::MAX,
            &PoolOrders::default(),
        )?)
    }

    /// Only an administrator gets more than a summary of another host that has `readers`.
    pub async fn status(&self, user: &AuthenticatedUser) -> Result<ClusterStatus, ServiceError> {
        let mut status = ClusterStatus {
            name: String::new(),
            leader: None,
            hosts: Vec::new(),
            problems: Vec::new(),
        };
        let Some(member) = self.member().await? else {
            let report = self.own_report().await?;
            status.name = self.cluster_name()?;
            status
                .hosts
                .push(host_status(self.own_name()?, Duration::ZERO, report));
            return Ok(status);
        };
        let listing = member
            .store
            .list::<HostReport>(ObjectKind::GpuHost, ObjectFilter::All)
            .await?;
        let mut reports = Vec::new();
        for object in listing.objects {
            let age = object.age_at(listing.now);
            match (object.name.parse(), object.value) {
                (Ok(name), Some(mut report)) => {
                    if report.has_readers && !user.is_administrator && name != member.name {
                        keep_summary(&mut report);
                    }
                    reports.push((name, age, report));
                }
                _ => status.problems.push(unreadable_report(&object.name)),
            }
        }
        status.name = member.settings.name.to_string();
        status.leader = current_leader(&member.store).await?;
        let pools = reports.iter().flat_map(|(name, _, report)| {
            report
                .pools
                .pools
                .iter()
                .map(move |pool| (name, PoolLimits::of(pool)))
        });
        status.problems.extend(differing_pools(pools));
        status.hosts = reports
            .into_iter()
            .map(|(name, age, report)| host_status(name, age, report))
            .collect();
        Ok(status)
    }
}
