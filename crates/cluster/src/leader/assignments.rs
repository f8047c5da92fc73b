//! Works out each host's orders from what the store has confirmed.

use std::collections::BTreeMap;

use vgpuctl_agent::pool::PoolRequest;
use vgpuctl_agent::pool::cluster_orders::{
    AttemptId, ClusterPart, PartAction, PartOrder, ProposalVerdict,
};
use vgpuctl_core::model::{EndReason, HostName, ObjectName, Problem};

use super::holds::ending_for;
use super::view::{ClusterPool, ClusterView, PartIndex};
use super::{LeaderObject, ObjectWrite};
use crate::objects::{Epoch, HostAssignment};

fn part_orders<'a>(
    view: &'a ClusterView,
    parts: &PartIndex<'a>,
) -> BTreeMap<(&'a HostName, AttemptId), (u64, PartAction)> {
    let mut orders = BTreeMap::new();
    for (start, stored) in view.open_starts() {
        let part = ClusterPart {
            attempt: start.attempt,
            record: stored.record,
            origin: stored.origin.clone(),
            hosts: start.parts.iter().map(|(host, _)| host.clone()).collect(),
            is_confirmed: false,
            is_idle: false,
            followed_ending: None,
        };
        let mut request = Box::new(PoolRequest {
            part: Some(Box::new(part)),
            booked: Vec::new(),
            ..stored.request.clone()
        });
        request.scheduling.duration = start.duration.unwrap_or(request.scheduling.duration);
        for (host, devices) in &start.parts {
            let action = PartAction::Start {
                request: request.clone(),
                devices: devices.clone(),
            };
            orders.insert((host, start.attempt), (start.id, action));
        }
    }
    for stored in view
        .requests
        .values()
        .map(|stored| &stored.value)
        .filter(|stored| stored.request.has_devices())
    {
        for host in &stored.hosts {
            let action = stored.ending.map_or(PartAction::Hold, PartAction::End);
            orders.insert((host, stored.attempt), (stored.request.id, action));
        }
    }
    for (attempt, reports) in &parts.live {
        for (host, report) in reports {
            let id = report.request.id;
            let action = match view.request(id) {
                Some(stored) if stored.confirmed_attempts.contains(attempt) => {
                    let own_ending = if stored.attempt == *attempt {
                        stored.ending
                    } else {
                        None
                    };
                    PartAction::End(own_ending.unwrap_or(ending_for(EndReason::Failed, None)))
                }
                // A restore has lost this attempt. It may have a guest, and so is left to its deadline or its release.
                stored if parts.confirmed(*attempt).is_some() => {
                    let record = report.request.part.as_ref().map(|part| part.record);
                    match stored
                        .filter(|stored| Some(stored.record) == record)
                        .and_then(|stored| stored.ending)
                    {
                        Some(ending) if ending.reason == EndReason::Released => {
                            PartAction::End(ending)
                        }
                        _ => continue,
                    }
                }
                _ => PartAction::Abandon,
            };
            orders.entry((*host, *attempt)).or_insert((id, action));
        }
    }
    orders
}

/// Gives a write for each host whose assignment is not as it should be.
pub fn changed(
    view: &ClusterView,
    parts: &PartIndex<'_>,
    pools: &BTreeMap<&ObjectName, ClusterPool<'_>>,
    refusals: &BTreeMap<(HostName, u64), Problem>,
    epoch: Epoch,
) -> Vec<ObjectWrite> {
    let mut wanted: BTreeMap<&HostName, HostAssignment> = BTreeMap::new();
    for ((host, attempt), (id, action)) in part_orders(view, parts) {
        let extended = view
            .request(id)
            .filter(|stored| action == PartAction::Hold && !stored.extensions.is_empty());
        let duration = extended.map(|stored| stored.request.scheduling.duration);
        wanted.entry(host).or_default().pools.parts.push(PartOrder {
            id,
            attempt,
            action,
            duration,
        });
    }
    let approvals = view
        .ledger
        .value
        .approvals
        .iter()
        .map(|approval| (&approval.host, approval.serial, None));
    let refusals = refusals
        .iter()
        .map(|((host, serial), refusal)| (host, *serial, Some(refusal.clone())));
    for (host, serial, refusal) in approvals.chain(refusals) {
        wanted
            .entry(host)
            .or_default()
            .pools
            .verdicts
            .push(ProposalVerdict { serial, refusal });
    }
    for pool in pools.values() {
        for member in &pool.members {
            if member.report.rules.quota != pool.config.quota {
                let orders = &mut wanted.entry(member.name).or_default().pools;
                orders
                    .quotas
                    .insert(pool.config.name.clone(), pool.config.quota);
            }
        }
    }
    for (host, order) in view.job.iter().flat_map(|job| job.value.orders()) {
        wanted.entry(host).or_default().job = Some(order);
    }
    for host in view.assignments.keys() {
        wanted.entry(host).or_default();
    }
    let write = |(host, assignment): (&HostName, HostAssignment)| {
        let stored = view.assignments.get(host);
        let is_same = stored.is_some_and(|stored| {
            stored.value.pools == assignment.pools && stored.value.job == assignment.job
        });
        let is_needed = view.hosts.contains_key(host) || assignment != HostAssignment::default();
        (!is_same || !is_needed).then(|| ObjectWrite {
            name: host.to_string(),
            base: stored.map(|stored| stored.version),
            object: LeaderObject::Assignment(is_needed.then_some(HostAssignment {
                epoch,
                ..assignment
            })),
        })
    };
    wanted.into_iter().filter_map(write).collect()
}
