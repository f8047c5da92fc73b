//! When each request in the queue is expected to start. Pure.
//!
//! A pass of the scheduler works that out for the whole queue. A newcomer that only has to wait is added from where the
//! pass left off, at a cost that does not grow with the queue.

use std::collections::BTreeMap;

use rpds::RedBlackTreeMapSync;
use vgpuctl_core::model::{Name, RequestState, Time};
use vgpuctl_core::schedule::{QueueForecast, RemainingQueue, StartEstimate};

use super::inventory::DemandCache;
use super::{PoolContext, PoolInventory, PoolState};

/// A pass over so few requests is quick enough to wait for, and it moves those behind the newcomer as well.
const SHORT_QUEUE: usize = 256;

#[derive(Clone, Default)]
pub struct StartEstimates {
    prospects: RedBlackTreeMapSync<u64, StartEstimate>,
    next_starts: BTreeMap<Name, Time>,
    /// A newcomer has gone ahead of others, whose prospects only a pass can bring up to date.
    pub needs_pass: bool,
}

impl StartEstimates {
    pub fn get(&self, id: u64) -> Option<&StartEstimate> {
        self.prospects.get(&id)
    }

    pub fn next_start(&self, pool: &Name) -> Option<Time> {
        self.next_starts.get(pool).copied()
    }

    fn insert(&mut self, pool: &Name, id: u64, prospect: StartEstimate) {
        if let Some(start) = prospect.start {
            let next = self.next_starts.entry(pool.clone()).or_insert(start);
            *next = start.min(*next);
        }
        self.prospects.insert_mut(id, prospect);
    }
}

/// Where the last pass left off. It holds only while nothing but new requests has changed the book.
pub struct QueueForecasts {
    pools: BTreeMap<Name, (QueueForecast, DemandCache)>,
    last_id: u64,
}

impl QueueForecasts {
    /// `last_id` is that of the newest request that the pass has seen.
    pub fn of(queues: Vec<(Name, RemainingQueue)>, last_id: u64) -> (Self, StartEstimates) {
        let mut outlook = StartEstimates::default();
        let mut pools = BTreeMap::new();
        for (pool, queue) in queues {
            let (forecast, prospects) = queue.forecast();
            for (id, prospect) in prospects {
                outlook.insert(&pool, id, prospect);
            }
            pools.insert(pool, (forecast, DemandCache::default()));
        }
        (Self { pools, last_id }, outlook)
    }

    /// Adds the requests that have come since. It gives `None` at one that a pass has to decide.
    pub fn add_newcomers(
        &mut self,
        outlook: &mut StartEstimates,
        book: &PoolState,
        sight: &PoolContext,
        now: Time,
    ) -> Option<()> {
        let overdue_owners = book.overdue_owners(now);
        for request in book
            .requests
            .table
            .values_from(self.last_id.saturating_add(1))
        {
            let pool = sight.pools.iter().find(|pool| pool.name == request.pool)?;
            let (forecast, wants) = self.pools.get_mut(&pool.name)?;
            let is_last = forecast.would_be_last(request.terms.priority);
            if !is_last && book.requests.count_in(&pool.name, RequestState::Queued) <= SHORT_QUEUE {
                return None;
            }
            let want = wants.get(&request.ask, || {
                PoolInventory::of(pool, book, sight).want(&request.ask)
            });
            let prospect = forecast.add(&request.as_waiting(pool, want, &overdue_owners), now)?;
            outlook.insert(&pool.name, request.id, prospect);
            outlook.needs_pass |= !is_last;
            self.last_id = request.id;
        }
        Some(())
    }
}
