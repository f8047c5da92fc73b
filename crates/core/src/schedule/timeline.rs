//! The room and the quotas, as holds end one after the other.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use super::SchedulerInput;
use crate::capacity::{self, DeviceDemand, DevicePlacement, GpuCapacity};
use crate::config::Quota;
use crate::model::Time;

/// The spaces as holds end, one after the other.
#[derive(Clone)]
pub struct Timeline {
    pub now: Time,
    pub spaces: Vec<GpuCapacity>,
    pub ends: BinaryHeap<Reverse<(Time, usize)>>,
}

impl Timeline {
    pub fn of(situation: &SchedulerInput) -> Self {
        let ends = situation
            .holds
            .iter()
            .enumerate()
            .filter_map(|(at, hold)| Some(Reverse((hold.frees_at?, at))));
        Self {
            now: situation.now,
            spaces: situation.spaces.clone(),
            ends: ends.collect(),
        }
    }

    pub fn wait_for(&mut self, want: &DeviceDemand) -> Option<Vec<DevicePlacement>> {
        loop {
            while let Some(&Reverse((_, gone))) =
                self.ends.peek().filter(|Reverse((at, _))| *at <= self.now)
            {
                self.spaces
                    .iter_mut()
                    .for_each(|space| space.release(|holder| holder == gone));
                self.ends.pop();
            }
            if let Some(spots) = capacity::place(&self.spaces, want, &|_| true) {
                return Some(spots);
            }
            self.now = self.ends.peek()?.0.0;
        }
    }
}

/// What one user holds, each with its end.
#[derive(Clone, Default)]
struct OfUser {
    /// A user's requests are taken to start in order.
    since: Time,
    all: Vec<(Option<Time>, (u32, u64))>,
}

/// What each user holds. Nothing is noted if the quota does not limit it.
#[derive(Clone)]
pub struct QuotaUsage {
    quota: Quota,
    users: BTreeMap<Arc<str>, OfUser>,
}

fn is_within(quota: &Quota, weights: impl Iterator<Item = (u32, u64)>) -> bool {
    let (devices, mib) = weights.fold((0, 0), |sum, weight| (sum.0 + weight.0, sum.1 + weight.1));
    quota.allows(devices, mib)
}

impl QuotaUsage {
    pub fn new(quota: Quota) -> Self {
        Self {
            quota,
            users: BTreeMap::new(),
        }
    }

    pub fn is_limited(&self) -> bool {
        !self.quota.allows(u32::MAX, u64::MAX)
    }

    pub fn add(&mut self, owner: &Arc<str>, end: Option<Time>, weight: (u32, u64)) {
        if self.is_limited() {
            self.users
                .entry(owner.clone())
                .or_default()
                .all
                .push((end, weight));
        }
    }

    pub fn allow(&self, owner: &str, more: (u32, u64)) -> bool {
        let held = self.users.get(owner).into_iter().flat_map(|user| &user.all);
        is_within(&self.quota, held.map(|(_, weight)| *weight).chain([more]))
    }

    /// Gives the first time from `from` at which the quota has room for `more`.
    pub fn wait_for(&mut self, owner: &str, more: (u32, u64), from: Time) -> Option<Time> {
        let mut nothing = OfUser::default();
        let user = self.users.get_mut(owner).unwrap_or(&mut nothing);
        let endless = user.all.iter().filter(|(end, _)| end.is_none());
        if !is_within(
            &self.quota,
            endless.map(|(_, weight)| *weight).chain([more]),
        ) {
            return None;
        }
        user.since = user.since.max(from);
        loop {
            user.all
                .retain(|(end, _)| end.is_none_or(|end| end > user.since));
            if is_within(
                &self.quota,
                user.all.iter().map(|(_, weight)| *weight).chain([more]),
            ) {
                return Some(user.since);
            }
            user.since = user.all.iter().filter_map(|(end, _)| *end).min()?;
        }
    }
}
