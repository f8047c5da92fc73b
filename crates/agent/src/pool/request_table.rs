//! The requests, with the counts and lists that spare a change from going through the whole queue.

use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};
use vgpuctl_core::model::{ObjectName, RequestState, WallTime};

use super::PoolRequest;
use super::tracking_map::ChangeTrackingMap;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum RequestCounterKey {
    Open,
    InPhase(ObjectName, RequestState),
    OpenOfOwner(ObjectName, String),
}

#[derive(Clone, Debug, Default)]
pub struct RequestTable {
    pub(super) table: ChangeTrackingMap<u64, PoolRequest>,
    counts: RedBlackTreeMapSync<RequestCounterKey, usize>,
    with_devices: RedBlackTreeSetSync<u64>,
    bookings: RedBlackTreeSetSync<u64>,
    ended: RedBlackTreeSetSync<(Option<WallTime>, u64)>,
}

impl RequestTable {
    pub fn get(&self, id: &u64) -> Option<&PoolRequest> {
        self.table.get(id)
    }

    pub fn values(&self) -> impl Iterator<Item = &PoolRequest> {
        self.table.values()
    }

    pub fn queued(&self) -> impl Iterator<Item = &PoolRequest> {
        self.values()
            .filter(|request| request.phase == RequestState::Queued)
    }

    pub fn with_devices(&self) -> impl Iterator<Item = &PoolRequest> {
        self.with_devices.iter().filter_map(|id| self.get(id))
    }

    /// Gives the bookings that have not started.
    pub fn bookings(&self) -> impl Iterator<Item = &PoolRequest> {
        self.bookings.iter().filter_map(|id| self.get(id))
    }

    pub fn overdue(&self) -> impl Iterator<Item = &PoolRequest> {
        self.with_devices()
            .filter(|request| request.phase == RequestState::Overdue)
    }

    fn count(&self, key: &RequestCounterKey) -> usize {
        self.counts.get(key).copied().unwrap_or(0)
    }

    pub fn count_open(&self) -> usize {
        self.count(&RequestCounterKey::Open)
    }

    pub fn count_open_of(&self, pool: &ObjectName, owner: &str) -> usize {
        self.count(&RequestCounterKey::OpenOfOwner(
            pool.clone(),
            owner.to_owned(),
        ))
    }

    pub fn count_in(&self, pool: &ObjectName, phase: RequestState) -> usize {
        self.count(&RequestCounterKey::InPhase(pool.clone(), phase))
    }

    fn add_to_counts(&mut self, request: &PoolRequest, amount: isize) {
        if request.phase == RequestState::Ended {
            return;
        }
        let pool = &request.pool;
        let of_owner = RequestCounterKey::OpenOfOwner(pool.clone(), request.owner.id.clone());
        for key in [
            RequestCounterKey::Open,
            RequestCounterKey::InPhase(pool.clone(), request.phase),
            of_owner,
        ] {
            match self.count(&key).saturating_add_signed(amount) {
                0 => _ = self.counts.remove_mut(&key),
                count => self.counts.insert_mut(key, count),
            }
        }
    }

    pub fn insert(&mut self, request: PoolRequest) {
        if self.get(&request.id) == Some(&request) {
            return;
        }
        self.remove(request.id);
        self.add_to_counts(&request, 1);
        if request.has_devices() {
            self.with_devices.insert_mut(request.id);
        } else if request.phase == RequestState::Ended {
            self.ended.insert_mut((request.ended, request.id));
        } else if request.is_booking() {
            self.bookings.insert_mut(request.id);
        }
        self.table.insert(request.id, request);
    }

    pub fn remove(&mut self, id: u64) {
        let Some(old) = self.get(&id).cloned() else {
            return;
        };
        self.add_to_counts(&old, -1);
        self.with_devices.remove_mut(&id);
        self.bookings.remove_mut(&id);
        self.ended.remove_mut(&(old.ended, id));
        self.table.remove(&id);
    }

    /// Edits a request, and does nothing if there is no such request.
    pub(super) fn update(&mut self, id: u64, edit: impl FnOnce(&mut PoolRequest)) {
        if let Some(mut request) = self.get(&id).cloned() {
            edit(&mut request);
            self.insert(request);
        }
    }

    /// Drops all but the latest `kept` of the requests that have ended.
    pub(super) fn trim_ended(&mut self, kept: usize) {
        let surplus = self.ended.size().saturating_sub(kept);
        let oldest: Vec<u64> = self.ended.iter().take(surplus).map(|(_, id)| *id).collect();
        for id in oldest {
            self.remove(id);
        }
    }
}
