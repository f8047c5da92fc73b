//! What this host tells its cluster of the pools that they share. This module is pure.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_api::pool::DeviceResource;
use vgpuctl_core::capacity::ReportedCapacities;
use vgpuctl_core::config::{LocalAccount, PoolConfig, UserQuota};
use vgpuctl_core::model::{EndReason, ObjectName, Problem, WallTime};

use super::cluster_orders::{AttemptId, PartAction, PartOrder, PoolOrders};
use super::{Partition, PartitionOperation, PoolInventory, PoolRequest, PoolSnapshot};
use crate::view::request_resource;

/// All its times are on this host's clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolsReport {
    pub pools: Vec<PoolReport>,
    pub parts: Vec<PartReport>,
    /// The orders name these parts, and the host does not have them any more.
    pub gone_parts: Vec<GonePart>,
    /// These owners keep a device beyond its time.
    pub overdue_owners: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolReport {
    pub name: ObjectName,
    pub rules: PoolRules,
    /// A hold's index in these is one into `holds`.
    pub capacities: ReportedCapacities,
    pub holds: Vec<HoldReport>,
}

/// The keys of a pool that the leader goes by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolRules {
    pub quota: UserQuota,
    pub grace: Duration,
    pub max_requeues: u32,
    #[serde(default)]
    pub handover: Duration,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    idle_timeout: Option<Duration>,
    accounts: Vec<LocalAccount>,
    clients: Vec<String>,
    evictors: Vec<LocalAccount>,
    evicting_clients: Vec<String>,
}

/// A partition, a share or a request's hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HoldReport {
    pub owner: String,
    /// The hold counts for so many devices and MiB against the quota.
    pub quota_amount: (u32, u64),
    pub frees_at: Option<WallTime>,
    /// The hold is a part of the cluster's request with this id.
    pub part: Option<(u64, AttemptId)>,
    /// The hold is a proposal, with this serial number.
    pub proposal: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartReport {
    pub request: PoolRequest,
    /// Its devices have been created.
    pub is_ready: bool,
    pub devices: Vec<DeviceResource>,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GonePart {
    pub attempt: AttemptId,
    pub reason: EndReason,
    pub errors: Vec<Problem>,
}

impl PoolRules {
    pub fn of(pool: &PoolConfig) -> Self {
        Self {
            quota: pool.quota,
            grace: pool.grace,
            max_requeues: pool.max_requeues,
            handover: pool.handover,
            idle_timeout: pool.idle_timeout,
            accounts: pool.accounts.clone(),
            clients: pool.clients.clone(),
            evictors: pool.evictors.clone(),
            evicting_clients: pool.evicting_clients.clone(),
        }
    }

    pub fn to_config(&self, name: &ObjectName) -> PoolConfig {
        PoolConfig {
            quota: self.quota,
            grace: self.grace,
            max_requeues: self.max_requeues,
            handover: self.handover,
            idle_timeout: self.idle_timeout,
            accounts: self.accounts.clone(),
            clients: self.clients.clone(),
            evictors: self.evictors.clone(),
            evicting_clients: self.evicting_clients.clone(),
            ..PoolConfig::with_defaults(name.clone())
        }
    }
}

fn pool_report(pool: &PoolConfig, snapshot: &PoolSnapshot) -> PoolReport {
    let state = &snapshot.state;
    let inventory = PoolInventory::of(pool, state, &snapshot.context);
    let hold = |partition: &Partition| {
        // A time that does not move keeps the report the same while nothing happens.
        let hold = inventory.hold(partition, partition.created);
        let request = partition.request.and_then(|id| state.requests.get(&id));
        HoldReport {
            owner: partition.owner.cluster_id(),
            quota_amount: hold.quota_amount,
            frees_at: hold.frees_at,
            part: request.and_then(|request| Some((request.id, request.attempt()?))),
            proposal: partition.is_proposal.then_some(partition.serial),
        }
    };
    let holds = state.partitions.values().map(hold).collect();
    let mut capacities = inventory.capacities.clone();
    for gpu in &mut capacities {
        gpu.is_closed |= snapshot.context.halt_reason.is_some();
    }
    PoolReport {
        name: pool.name.clone(),
        rules: PoolRules::of(pool),
        capacities: ReportedCapacities::of(capacities),
        holds,
    }
}

fn part_report(request: &PoolRequest, snapshot: &PoolSnapshot) -> PartReport {
    let resource = request_resource(request, snapshot);
    let partition = snapshot
        .state
        .partitions
        .get(&ObjectName::of_request(request.id));
    PartReport {
        request: request.clone(),
        is_ready: partition
            .is_some_and(|partition| partition.operation == PartitionOperation::Idle),
        devices: resource.devices,
        problems: resource.problems,
    }
}

/// A part that is ordered to start is gone only once the host has tried it. Any other order is for a part that was here.
fn gone_part(order: &PartOrder, snapshot: &PoolSnapshot) -> Option<GonePart> {
    let known = snapshot.state.requests.get(&order.id);
    match known.filter(|request| request.attempt() == Some(order.attempt)) {
        Some(request) if request.has_devices() => None,
        None if matches!(order.action, PartAction::Start { .. }) => None,
        ended => Some(GonePart {
            attempt: order.attempt,
            reason: ended
                .and_then(|request| request.ending.as_ref())
                .map_or(EndReason::Failed, |ending| ending.reason),
            errors: ended
                .map(|request| request.errors.clone())
                .unwrap_or_default(),
        }),
    }
}

impl PoolsReport {
    pub fn of(snapshot: &PoolSnapshot, orders: &PoolOrders, now: WallTime) -> Self {
        let state = &snapshot.state;
        let pools = snapshot
            .context
            .pools
            .iter()
            .filter(|pool| pool.is_of_cluster);
        let parts = state
            .requests
            .with_devices()
            .filter(|request| request.part.is_some());
        let overdue_ids = state.overdue_owners(now);
        let owners = state.partitions.values().map(|partition| &partition.owner);
        let overdue = owners.filter(|owner| overdue_ids.contains(owner.id.as_str()));
        Self {
            pools: pools.map(|pool| pool_report(pool, snapshot)).collect(),
            parts: parts
                .map(|request| part_report(request, snapshot))
                .collect(),
            gone_parts: orders
                .parts
                .iter()
                .filter_map(|order| gone_part(order, snapshot))
                .collect(),
            overdue_owners: overdue.map(|owner| owner.cluster_id()).collect(),
        }
    }
}
