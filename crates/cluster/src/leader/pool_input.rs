//! One pool of a cluster as the scheduler sees it: the hosts' reports, with the ledger's decisions on top.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use vgpuctl_agent::pool::DeviceRequirements;
use vgpuctl_agent::pool::cluster_orders::{AttemptId, CONFIRMATION_TIMEOUT};
use vgpuctl_agent::pool::cluster_report::HoldReport;
use vgpuctl_agent::pool::demand::{DemandWithQuotaAmount, PoolOffer};
use vgpuctl_core::capacity::{DeviceDemand, GpuCapacity};
use vgpuctl_core::config::UserQuota;
use vgpuctl_core::model::{HostName, RequestState, WallTime};
use vgpuctl_core::schedule::{AllocatedPartition, QueuedRequest, SchedulerInput};

use super::view::{ClusterPool, ClusterView, HostPresence, PartIndex, PartStanding, PoolMember};
use crate::objects::{ClusterRequest, Ledger};

/// Another leader's clock has set a request's pause. None is longer than this.
const LONGEST_PAUSE: Duration = Duration::from_secs(2 * 3600);

/// A partition or a share that has its room, and waits for the leader's word.
pub struct OpenProposal<'a> {
    pub host: &'a HostName,
    pub serial: u64,
    pub hold_index: usize,
    pub quota_amount: (u32, u64),
}

pub struct PoolInput<'a> {
    /// A GPU's `host_index` is one into the pool's members.
    pub scheduler: SchedulerInput,
    pub proposals: Vec<OpenProposal<'a>>,
    /// All the parts of an attempt are one hold.
    holds_by_attempt: BTreeMap<AttemptId, usize>,
}

pub fn demand_on_hosts(
    offer: &PoolOffer<'_>,
    requirements: &DeviceRequirements,
    hosts: u32,
) -> DemandWithQuotaAmount {
    // A larger type is no choice if all the parts together would pass the quota.
    let quota = UserQuota {
        memory_gb: offer
            .quota
            .memory_gb
            .map(|gigabytes| gigabytes / hosts.max(1)),
        ..offer.quota
    };
    let (demand, (devices, mib)) = PoolOffer {
        cards: offer.cards.clone(),
        quota,
    }
    .demand(requirements);
    let demand = match demand {
        DeviceDemand::Any { size, types } => DeviceDemand::OnHosts { hosts, size, types },
        other => other,
    };
    (
        demand,
        (
            devices.saturating_mul(hosts),
            mib.saturating_mul(hosts.into()),
        ),
    )
}

impl<'a> PoolInput<'a> {
    /// `ledger` is the one that this step is about to write.
    pub fn of(
        view: &ClusterView,
        parts: &PartIndex<'_>,
        pool: &'a ClusterPool<'_>,
        ledger: &Ledger,
        now: WallTime,
    ) -> Self {
        let mut input = Self {
            scheduler: SchedulerInput {
                now,
                grace: pool.config.grace,
                handover: pool.config.handover,
                quota: pool.config.quota,
                gpus: Vec::new(),
                holds: Vec::new(),
                queue: queue_of(view, parts, pool, now),
            },
            proposals: Vec::new(),
            holds_by_attempt: BTreeMap::new(),
        };
        let mut first_gpus = BTreeMap::new();
        for (host_index, member) in pool.members.iter().enumerate() {
            let presence = view.presence(member.name);
            let hold_indexes: Vec<usize> = member
                .report
                .holds
                .iter()
                .map(|hold| input.add_reported_hold(member, presence, hold, ledger))
                .collect();
            first_gpus.insert(
                member.name,
                input.scheduler.gpus.len()..input.scheduler.gpus.len() + member.capacities.len(),
            );
            input
                .scheduler
                .gpus
                .extend(member.capacities.iter().map(|gpu| {
                    let mut gpu: GpuCapacity = gpu.clone();
                    gpu.host_index = host_index;
                    gpu.is_closed |= presence != HostPresence::Reporting;
                    gpu.renumber_holds(|index| hold_indexes.get(index).copied());
                    gpu
                }));
        }
        for start in &ledger.starts {
            let Some(stored) = view
                .request(start.id)
                .filter(|stored| stored.request.pool == pool.config.name)
            else {
                continue;
            };
            let unreported = start.parts.iter().filter(|(host, _)| {
                matches!(
                    parts.standing(start.attempt, host),
                    PartStanding::NotReported
                )
            });
            for (host, devices) in unreported {
                let duration = start.duration.unwrap_or(stored.request.scheduling.duration);
                let frees_at = now + duration + pool.config.grace;
                let hold_index = input.add_to_hold(
                    Some(start.attempt),
                    &stored.request.owner.id,
                    start.part_amount,
                    Some(frees_at),
                );
                let gpus =
                    &mut input.scheduler.gpus[first_gpus.get(host).cloned().unwrap_or_default()];
                for device in devices {
                    if let Some(gpu) = gpus.iter_mut().find(|gpu| gpu.address == device.gpu)
                        && let Some(type_index) = gpu.placeable.index_of(&device.type_id)
                    {
                        gpu.add_device(Some(hold_index), type_index, device.start);
                    }
                }
            }
        }
        input.note_endings_and_priorities(view, ledger);
        input
    }

    pub fn hold_index(&self, attempt: AttemptId) -> Option<usize> {
        self.holds_by_attempt.get(&attempt).copied()
    }

    fn add_to_hold(
        &mut self,
        attempt: Option<AttemptId>,
        owner: &str,
        amount: (u32, u64),
        frees_at: Option<WallTime>,
    ) -> usize {
        let holds = &mut self.scheduler.holds;
        let index = attempt.map_or(holds.len(), |attempt| {
            *self.holds_by_attempt.entry(attempt).or_insert(holds.len())
        });
        // No report can overflow a user's sums.
        let amount = (amount.0.min(1 << 12), amount.1.min(1 << 32));
        match holds.get_mut(index) {
            Some(hold) => {
                hold.quota_amount = (
                    hold.quota_amount.0 + amount.0,
                    hold.quota_amount.1 + amount.1,
                );
                hold.frees_at = hold
                    .frees_at
                    .zip(frees_at)
                    .map(|(one, other)| one.max(other));
            }
            None => holds.push(AllocatedPartition {
                owner: owner.into(),
                quota_amount: amount,
                frees_at,
                evictable_request: None,
            }),
        }
        index
    }

    fn add_reported_hold(
        &mut self,
        member: &'a PoolMember<'_>,
        presence: HostPresence,
        hold: &HoldReport,
        ledger: &Ledger,
    ) -> usize {
        let now = self.scheduler.now;
        let frees_at = hold.frees_at.map(|time| member.host.leader_time(time));
        let is_approved = |serial: &u64| {
            ledger
                .approvals
                .iter()
                .any(|approval| approval.host == *member.name && approval.serial == *serial)
        };
        let open_proposal = hold.proposal.filter(|serial| !is_approved(serial));
        // A host that is out of reach still ends its holds by their deadlines. One that it last reported as
        // starting may have begun later.
        let is_over = presence == HostPresence::Lost
            && frees_at.is_some_and(|time| time + CONFIRMATION_TIMEOUT < now);
        let amount = if is_over || open_proposal.is_some() {
            (0, 0)
        } else {
            hold.quota_amount
        };
        let hold_index = self.add_to_hold(
            hold.part.map(|(_, attempt)| attempt),
            &hold.owner,
            amount,
            frees_at.map(|time| time.max(now)),
        );
        if let (Some(serial), HostPresence::Reporting) = (open_proposal, presence) {
            self.proposals.push(OpenProposal {
                host: member.name,
                serial,
                hold_index,
                quota_amount: hold.quota_amount,
            });
        }
        hold_index
    }

    /// A hold that has been told to end is free after its grace period, though its hosts may not say so yet.
    fn note_endings_and_priorities(&mut self, view: &ClusterView, ledger: &Ledger) {
        let soonest = self.scheduler.now + self.scheduler.grace;
        let ending: BTreeSet<AttemptId> = ledger
            .endings
            .iter()
            .map(|decision| decision.attempt)
            .collect();
        for stored in view
            .requests
            .values()
            .map(|stored| &stored.value)
            .filter(|stored| stored.request.has_devices())
        {
            let Some(hold_index) = self.holds_by_attempt.get(&stored.attempt) else {
                continue;
            };
            let hold = &mut self.scheduler.holds[*hold_index];
            if stored.ending.is_some() || ending.contains(&stored.attempt) {
                hold.frees_at = hold.frees_at.map(|time| time.min(soonest));
            } else {
                // The hosts may not have heard of an extension yet.
                if let Some(expires) = stored
                    .request
                    .expires()
                    .filter(|_| !stored.extensions.is_empty())
                {
                    hold.frees_at = hold
                        .frees_at
                        .map(|time| time.max(expires + self.scheduler.grace));
                }
                hold.evictable_request =
                    Some((stored.request.id, stored.request.scheduling.priority));
            }
        }
    }
}

/// Keeps a demand to the host on which the request was made, if it has a guest there.
pub fn beside_guest(
    pool: &ClusterPool<'_>,
    stored: &ClusterRequest,
    demand: DeviceDemand,
) -> DeviceDemand {
    match demand {
        DeviceDemand::OnHosts { size, types, .. } if stored.request.scheduling.guest.is_some() => {
            let position = pool
                .members
                .iter()
                .position(|member| *member.name == stored.origin);
            DeviceDemand::OnHost {
                host_index: position.unwrap_or(usize::MAX),
                size,
                types,
            }
        }
        other => other,
    }
}

pub fn to_queued(
    pool: &ClusterPool<'_>,
    stored: &ClusterRequest,
    (demand, amount): DemandWithQuotaAmount,
    overdue_owners: &BTreeSet<&str>,
) -> QueuedRequest {
    let request = &stored.request;
    let mut queued = request.to_queued(
        &pool.config,
        (beside_guest(pool, stored, demand), amount),
        overdue_owners,
    );
    queued.may_evict = request.scheduling.may_evict
        && pool
            .config_of(&stored.origin)
            .is_some_and(|config| request.may_evict_in(&config));
    if let Some(booking) = &mut queued.booking {
        let mut first = 0;
        for member in &pool.members {
            let on_host = request
                .booked
                .iter()
                .filter(|device| device.host.as_ref() == Some(member.name));
            booking
                .placements
                .extend(on_host.filter_map(|device| device.placement(member.capacities, first)));
            first += member.capacities.len();
        }
    }
    queued
}

fn queue_of(
    view: &ClusterView,
    parts: &PartIndex<'_>,
    pool: &ClusterPool<'_>,
    now: WallTime,
) -> Vec<QueuedRequest> {
    let mut busy_ids: BTreeSet<u64> = view.open_starts().map(|(start, _)| start.id).collect();
    let mut have_evicted = BTreeSet::new();
    for (host, report) in parts.live.values().flatten() {
        // A host has one part of a request at a time, so the last attempt's must go first.
        if view.presence(host) == HostPresence::Reporting {
            busy_ids.insert(report.request.id);
        }
        // A request whose victims do not let go evicts no more, or it would work its way through every lower hold.
        if report.request.phase == RequestState::Overdue {
            have_evicted.extend(
                report
                    .request
                    .ending
                    .as_ref()
                    .and_then(|ending| ending.evicted_by),
            );
        }
    }
    let overdue_owners = view.overdue_owners();
    let offer = pool.offer();
    let mut demands: BTreeMap<(&DeviceRequirements, u32), DemandWithQuotaAmount> = BTreeMap::new();
    let is_waiting = |stored: &&ClusterRequest| {
        stored.request.phase == RequestState::Queued
            && stored.request.pool == pool.config.name
            && !busy_ids.contains(&stored.request.id)
    };
    let mut queue = Vec::new();
    for stored in view
        .requests
        .values()
        .map(|stored| &stored.value)
        .filter(is_waiting)
    {
        let request = &stored.request;
        let demand = demands
            .entry((&request.requirements, stored.nodes))
            .or_insert_with(|| demand_on_hosts(&offer, &request.requirements, stored.nodes));
        let mut queued = to_queued(pool, stored, demand.clone(), &overdue_owners);
        queued.may_evict &= !have_evicted.contains(&request.id);
        if queued.not_before > now + LONGEST_PAUSE {
            queued.not_before = now;
        }
        queue.push(queued);
    }
    queue
}
