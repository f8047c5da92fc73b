//! How much of the quota each user holds, now and as holds end.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::UserQuota;
use crate::model::WallTime;

/// The holds that count against one user's quota.
#[derive(Clone, Default)]
struct UserHolds {
    /// The user's next request starts no earlier than this, since a user's requests are taken to start in order.
    earliest_start: WallTime,
    /// Each hold has its end, if that is known, and its devices and MiB.
    holds: Vec<(Option<WallTime>, (u32, u64))>,
}

impl UserHolds {
    fn has_room(&self, quota: &UserQuota, more: (u32, u64)) -> bool {
        let (mut devices, mut mib) = more;
        for (_, (held_devices, held_mib)) in &self.holds {
            devices += held_devices;
            mib += held_mib;
        }
        quota.allows(devices, mib)
    }
}

/// What each user holds. Nothing is noted if the quota does not limit it.
#[derive(Clone)]
pub struct QuotaUsage {
    quota: UserQuota,
    users: BTreeMap<Arc<str>, UserHolds>,
}

impl QuotaUsage {
    pub fn new(quota: UserQuota) -> Self {
        Self {
            quota,
            users: BTreeMap::new(),
        }
    }

    pub fn is_limited(&self) -> bool {
        !self.quota.allows(u32::MAX, u64::MAX)
    }

    pub fn add(&mut self, owner: &Arc<str>, end: Option<WallTime>, amount: (u32, u64)) {
        if self.is_limited() {
            let user = self.users.entry(owner.clone()).or_default();
            user.holds.push((end, amount));
        }
    }

    pub fn allows(&self, owner: &str, more: (u32, u64)) -> bool {
        self.users
            .get(owner)
            .unwrap_or(&UserHolds::default())
            .has_room(&self.quota, more)
    }

    /// Gives the first time from `from` at which the quota has room for `more`.
    pub fn wait_for(&mut self, owner: &str, more: (u32, u64), from: WallTime) -> Option<WallTime> {
        let mut no_holds = UserHolds::default();
        let user = self.users.get_mut(owner).unwrap_or(&mut no_holds);
        let mut endless = UserHolds::default();
        endless
            .holds
            .extend(user.holds.iter().filter(|(end, _)| end.is_none()));
        if !endless.has_room(&self.quota, more) {
            return None;
        }
        user.earliest_start = user.earliest_start.max(from);
        loop {
            user.holds
                .retain(|(end, _)| end.is_none_or(|end| end > user.earliest_start));
            if user.has_room(&self.quota, more) {
                return Some(user.earliest_start);
            }
            user.earliest_start = user.holds.iter().filter_map(|(end, _)| *end).min()?;
        }
    }
}
