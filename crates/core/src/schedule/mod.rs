//! The scheduler: a pure function of one pool's queue, its holds, its GPUs and the time.
//!
//! Requests go by priority, and then by arrival. The first that has to wait is the head. It is promised the
//! earliest time at which holds have made room for it, and a later one starts only if that promise still holds.

mod evict;
mod forecast;
mod timeline;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use timeline::{QuotaUsage, Timeline};

use crate::capacity::{self, DeviceDemand, DevicePlacement, GpuCapacity};
use crate::config::Quota;
use crate::model::Time;

pub use forecast::{QueueForecast, StartEstimate};

#[derive(Clone, Debug)]
pub struct QueuedRequest {
    pub id: u64,
    pub owner: Arc<str>,
    pub priority: u32,
    pub want: DeviceDemand,
    /// What it counts for against the quota: devices, and their memory in MiB.
    pub weight: (u32, u64),
    pub duration: Duration,
    pub may_evict: bool,
    pub not_before: Time,
    /// Its owner keeps something beyond its time.
    pub is_owner_overdue: bool,
}

/// A partition. The spaces know it by its place in the list.
#[derive(Clone, Debug)]
pub struct Hold {
    pub owner: Arc<str>,
    pub weight: (u32, u64),
    /// `None` if there is no telling.
    pub frees_at: Option<Time>,
    /// The id and priority of its request, unless it has none or is ending already.
    pub evictable: Option<(u64, u32)>,
}

#[derive(Clone, Debug)]
pub struct SchedulerInput {
    pub now: Time,
    pub grace: Duration,
    pub quota: Quota,
    pub spaces: Vec<GpuCapacity>,
    pub holds: Vec<Hold>,
    pub queue: Vec<QueuedRequest>,
}

#[derive(Debug, Default, PartialEq)]
pub struct SchedulerDecision {
    pub starts: Vec<(u64, Vec<DevicePlacement>)>,
    /// The head, and the requests that it evicts.
    pub eviction: Option<(u64, Vec<u64>)>,
}

/// What a request waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitReason {
    /// It waits for room, for its turn, or for the pause after a failure.
    Room,
    Quota,
    OverdueHold,
}

/// Those that still wait after a pass, in order.
pub struct RemainingQueue {
    pass: SchedulerPass,
    waiting: Vec<(QueuedRequest, WaitReason)>,
}

pub fn schedule(mut situation: SchedulerInput) -> (SchedulerDecision, RemainingQueue) {
    let mut queue = std::mem::take(&mut situation.queue);
    queue.sort_by_key(|waiting| (Reverse(waiting.priority), waiting.id));
    let mut pass = SchedulerPass::new(situation);
    let mut decision = SchedulerDecision::default();
    let mut still_waiting = Vec::new();
    for waiting in queue {
        match pass.turn_of(&waiting) {
            TurnOutcome::Starts(spots) => {
                pass.start(&waiting, &spots);
                decision.starts.push((waiting.id, spots));
            }
            TurnOutcome::Leads => {
                let evicted = pass.make_head(&waiting);
                decision.eviction = if evicted.is_empty() {
                    None
                } else {
                    Some((waiting.id, evicted))
                };
                still_waiting.push((waiting, WaitReason::Room));
            }
            TurnOutcome::Waits(obstacle) => still_waiting.push((waiting, obstacle)),
        }
    }
    (
        decision,
        RemainingQueue {
            pass,
            waiting: still_waiting,
        },
    )
}

#[derive(Debug, PartialEq)]
pub enum PlacementRefusal {
    NoRoom,
    /// There is room, but this would delay the head of the queue.
    Promised,
}

/// For a partition that has no end, and so comes after the whole queue.
pub fn place_beside_queue(
    situation: SchedulerInput,
    owner: &str,
    want: &DeviceDemand,
) -> Result<Vec<DevicePlacement>, PlacementRefusal> {
    let refusal = if capacity::fits(&situation.spaces, want) {
        PlacementRefusal::Promised
    } else {
        PlacementRefusal::NoRoom
    };
    schedule(situation)
        .1
        .pass
        .find(owner, want, None)
        .ok_or(refusal)
}

/// What the head has been promised.
struct HeadReservation {
    priority: u32,
    owner: Arc<str>,
    weight: (u32, u64),
    want: DeviceDemand,
    spots: Vec<DevicePlacement>,
    then: Timeline,
}

enum TurnOutcome {
    Starts(Vec<DevicePlacement>),
    /// It becomes the head.
    Leads,
    Waits(WaitReason),
}

struct SchedulerPass {
    situation: SchedulerInput,
    /// With only what is not known to end.
    lasting: Vec<GpuCapacity>,
    holdings: QuotaUsage,
    promise: Option<HeadReservation>,
    /// These have found no place since the last start, each with whether it would outlast the promise. A long queue
    /// has few different ones.
    unplaced: BTreeSet<(DeviceDemand, bool)>,
    /// These would find no room even if every hold with an end were over.
    hopeless: BTreeSet<DeviceDemand>,
}

impl SchedulerPass {
    fn new(situation: SchedulerInput) -> Self {
        let mut lasting = situation.spaces.clone();
        for space in &mut lasting {
            space.release(|holder| situation.holds[holder].frees_at.is_some());
        }
        let mut holdings = QuotaUsage::new(situation.quota);
        for hold in &situation.holds {
            holdings.add(&hold.owner, hold.frees_at, hold.weight);
        }
        Self {
            situation,
            lasting,
            holdings,
            promise: None,
            unplaced: BTreeSet::new(),
            hopeless: BTreeSet::new(),
        }
    }

    fn end_of(&self, waiting: &QueuedRequest, start: Time) -> Time {
        start + waiting.duration + self.situation.grace
    }

    /// One that no amount of room would start is promised none.
    fn turn_of(&mut self, waiting: &QueuedRequest) -> TurnOutcome {
        let now = self.situation.now;
        if waiting.is_owner_overdue {
            return TurnOutcome::Waits(WaitReason::OverdueHold);
        }
        if !self.holdings.allow(&waiting.owner, waiting.weight) {
            return TurnOutcome::Waits(WaitReason::Quota);
        }
        if waiting.not_before > now || self.hopeless.contains(&waiting.want) {
            return TurnOutcome::Waits(WaitReason::Room);
        }
        let end = self.end_of(waiting, now);
        let attempt = (
            waiting.want.clone(),
            self.promise.as_ref().is_some_and(|own| end > own.then.now),
        );
        if !self.unplaced.contains(&attempt) {
            if let Some(spots) = self.find(&waiting.owner, &waiting.want, Some(end)) {
                return TurnOutcome::Starts(spots);
            }
            // The head's owner may have been refused for the quota's sake, which says nothing of the others.
            let is_of_head = self
                .promise
                .as_ref()
                .is_some_and(|promise| promise.owner == waiting.owner);
            if !is_of_head
                || !self.holdings.is_limited()
                || !capacity::fits(&self.situation.spaces, &waiting.want)
            {
                self.unplaced.insert(attempt);
            }
        }
        if self.promise.is_none() {
            if capacity::fits(&self.lasting, &waiting.want) {
                return TurnOutcome::Leads;
            }
            self.hopeless.insert(waiting.want.clone());
        }
        TurnOutcome::Waits(WaitReason::Room)
    }

    fn start(&mut self, waiting: &QueuedRequest, spots: &[DevicePlacement]) {
        let end = self.end_of(waiting, self.situation.now);
        let holder = Some(self.situation.holds.len());
        capacity::occupy(&mut self.situation.spaces, holder, spots);
        if let Some(promise) = self
            .promise
            .as_mut()
            .filter(|promise| end > promise.then.now)
        {
            capacity::occupy(&mut promise.then.spaces, holder, spots);
        }
        self.situation.holds.push(Hold {
            owner: waiting.owner.clone(),
            weight: waiting.weight,
            frees_at: Some(end),
            evictable: None,
        });
        self.holdings.add(&waiting.owner, Some(end), waiting.weight);
        self.unplaced.clear();
    }

    /// Spots that are free now, and that can be had until `end` without delaying the head.
    fn find(
        &self,
        owner: &str,
        want: &DeviceDemand,
        end: Option<Time>,
    ) -> Option<Vec<DevicePlacement>> {
        let spaces = &self.situation.spaces;
        let best = capacity::place(spaces, want, &|_| true)
            .filter(|spots| self.spares_quota(owner, spots))?;
        let Some(promise) = self
            .promise
            .as_ref()
            .filter(|promise| end.is_none_or(|end| end > promise.then.now))
        else {
            return Some(best);
        };
        let spares_head = |spots: &Vec<DevicePlacement>| {
            let mut then = promise.then.spaces.clone();
            capacity::occupy(&mut then, None, spots);
            capacity::fits(&then, &promise.want)
        };
        let is_aside = |spot: &DevicePlacement| {
            promise
                .spots
                .iter()
                .all(|its| !capacity::clash(spaces, spot, its))
        };
        Some(best)
            .filter(spares_head)
            .or_else(|| capacity::place(spaces, want, &is_aside).filter(spares_head))
    }

    /// A head that its owner's own backfill brought to the quota would lose its promise.
    fn spares_quota(&self, owner: &str, spots: &[DevicePlacement]) -> bool {
        let Some(promise) = self
            .promise
            .as_ref()
            .filter(|promise| *promise.owner == *owner)
        else {
            return true;
        };
        let mib: u64 = spots
            .iter()
            .map(|spot| self.situation.spaces[spot.space].card.kinds[spot.kind].mib)
            .sum();
        let both = (
            promise.weight.0 + spots.len() as u32,
            promise.weight.1 + mib,
        );
        self.holdings.allow(owner, both)
    }

    /// Gives the requests that it evicts.
    fn make_head(&mut self, head: &QueuedRequest) -> Vec<u64> {
        let soonest = self.situation.now + self.situation.grace;
        let victims = head
            .may_evict
            .then(|| evict::victims(&self.situation, head, soonest))
            .flatten()
            .unwrap_or_default();
        let mut evicted = Vec::new();
        for victim in victims {
            let hold = &mut self.situation.holds[victim];
            evicted.extend(hold.evictable.take().map(|(id, _)| id));
            hold.frees_at = Some(soonest);
        }
        let mut then = Timeline::of(&self.situation);
        self.promise = then.wait_for(&head.want).map(|spots| HeadReservation {
            priority: head.priority,
            owner: head.owner.clone(),
            weight: head.weight,
            want: head.want.clone(),
            spots,
            then,
        });
        evicted
    }
}
