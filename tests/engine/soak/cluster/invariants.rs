//! What a cluster promises, judged by what the hosts really have.

use std::collections::{BTreeMap, BTreeSet};

use vgpuctl_agent::pool::PoolRequest;
use vgpuctl_core::model::RequestState;

use super::ClusterHarness;
use crate::soak::violation::{CheckResult, require};

pub const QUOTA_INVARIANT: &str = "no user passes the quota";

pub fn is_confirmed(request: &PoolRequest) -> bool {
    request.part.as_ref().is_some_and(|part| part.is_confirmed)
}

impl ClusterHarness {
    pub(super) fn check_invariants(&self) -> CheckResult {
        for host in &self.hosts {
            let harm = host.rig.take_harm();
            require(harm.is_empty(), "no guest is disturbed", || {
                format!("{}: {harm:?}", host.name)
            })?;
            let state = host.snapshot().state;
            let mut given = BTreeSet::new();
            for device in state
                .partitions
                .values()
                .flat_map(|partition| &partition.devices)
            {
                require(
                    given.insert(device.device_ref()),
                    "no device is given twice",
                    || format!("{}: {device:?}", host.name),
                )?;
            }
            for request in state
                .requests
                .with_devices()
                .filter(|request| is_confirmed(request))
            {
                let part = request.part.as_ref().unwrap();
                let lacking = part
                    .hosts
                    .iter()
                    .find(|name| !self.ready_parts.contains(&((*name).clone(), part.attempt)));
                require(
                    lacking.is_none(),
                    "a hold begins with all its parts",
                    || format!("{lacking:?} lacks its part of {request:?}"),
                )?;
            }
        }
        let unknown = self.shown_parts.difference(&self.confirmed_parts).next();
        require(
            unknown.is_none(),
            "a hold is shown only once its hosts keep it",
            || format!("{unknown:?}"),
        )?;
        if !self.has_been_restored {
            self.check_quota()?;
        }
        Ok(())
    }

    /// Adds up what each user has been granted and may still use.
    fn check_quota(&self) -> CheckResult {
        let mut sums: BTreeMap<String, (u32, u64, Vec<String>)> = BTreeMap::new();
        for host in &self.hosts {
            let report = host.report().pools;
            for hold in report.pools.iter().flat_map(|pool| &pool.holds) {
                let is_granted = match hold.part {
                    Some((id, _)) => report
                        .parts
                        .iter()
                        .any(|part| part.request.id == id && is_confirmed(&part.request)),
                    None => hold.proposal.is_none(),
                };
                if is_granted && hold.frees_at.is_none_or(|time| time > host.now()) {
                    let sum = sums.entry(hold.owner.clone()).or_default();
                    sum.0 += hold.quota_amount.0;
                    sum.1 += hold.quota_amount.1;
                    sum.2.push(format!("{}: {hold:?}", host.name));
                }
            }
        }
        for (devices, mib, holds) in sums.values() {
            let is_within = self.quota.devices.is_none_or(|most| *devices <= most)
                && self
                    .quota
                    .memory_gb
                    .is_none_or(|most| *mib <= u64::from(most) * 1024);
            require(is_within, QUOTA_INVARIANT, || holds.join("\n"))?;
        }
        Ok(())
    }

    /// Checks a cluster that has come to rest with no fault left.
    pub(super) fn check_settled(&self) -> CheckResult {
        const ALL_OR_NONE: &str = "a request has all its parts or none";
        let mut holding: BTreeMap<u64, Vec<_>> = BTreeMap::new();
        for host in &self.hosts {
            let state = host.snapshot().state;
            for request in state.requests.with_devices() {
                require(request.phase != RequestState::Starting, ALL_OR_NONE, || {
                    format!("{} is still starting {request:?}", host.name)
                })?;
                let mut stored = self
                    .store
                    .requests()
                    .filter(|stored| Some(stored.attempt) == request.attempt());
                let is_extended = stored.all(|stored| {
                    stored.request.phase != RequestState::Holding
                        || stored.request.scheduling.duration <= request.scheduling.duration
                });
                require(is_extended, "every host follows an extension", || {
                    format!("{}: {request:?}", host.name)
                })?;
                if request.phase == RequestState::Holding {
                    holding
                        .entry(request.id)
                        .or_default()
                        .push(host.name.clone());
                }
            }
        }
        for stored in self.store.requests() {
            let request = &stored.request;
            let hosts = holding.remove(&request.id).unwrap_or_default();
            let is_holding = request.phase == RequestState::Holding;
            let expected = if is_holding { &stored.hosts[..] } else { &[] };
            // A part whose attempt a restore has lost keeps its guest until its deadline.
            let is_right = expected.iter().all(|host| hosts.contains(host))
                && (hosts.len() == expected.len() || self.has_been_restored)
                && (!is_holding || expected.len() == stored.nodes as usize);
            require(is_right, ALL_OR_NONE, || {
                format!("{hosts:?} hold {stored:?}")
            })?;
        }
        require(holding.is_empty(), "the store knows every hold", || {
            format!("{holding:?}")
        })
    }

    pub(super) fn check_empty(&self) -> CheckResult {
        for host in &self.hosts {
            let state = host.snapshot().state;
            require(
                state.partitions.is_empty(),
                "all that is given back is freed",
                || format!("{}: {:?}", host.name, state.partitions),
            )?;
        }
        let ledger = self.store.ledger().unwrap().value;
        let entries = ledger.starts.len() + ledger.endings.len() + ledger.approvals.len();
        let open = self
            .store
            .requests()
            .find(|stored| stored.request.ended.is_none());
        require(
            entries == 0 && open.is_none(),
            "all that is given back is freed",
            || format!("{ledger:?} {open:?}"),
        )
    }
}
