//! The scheduler: a pure function of one pool's queue, its holds, its GPUs and the time.
//!
//! Requests go by priority, and then by arrival. The first that has to wait is the head. It is promised the
//! earliest time at which holds have made room for it, and a later one starts only if that promise still holds.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::time::Duration;

use super::room::{self, Space, Spot, Want};
use super::{Time, evict};
use crate::config::Quota;

#[derive(Clone, Debug)]
pub struct Waiting<'a> {
    pub id: u64,
    pub owner: &'a str,
    pub priority: u32,
    pub want: Want,
    /// What it counts for against the quota: devices, and their memory in MiB.
    pub weight: (u32, u64),
    pub duration: Duration,
    pub may_evict: bool,
    pub not_before: Time,
}

/// A partition. The spaces know it by its place in the list.
#[derive(Clone, Debug)]
pub struct Hold<'a> {
    pub owner: &'a str,
    pub weight: (u32, u64),
    /// `None` if there is no telling.
    pub frees_at: Option<Time>,
    /// The id and priority of its request, unless it has none or is ending already.
    pub evictable: Option<(u64, u32)>,
}

#[derive(Clone, Debug)]
pub struct Situation<'a> {
    pub now: Time,
    pub grace: Duration,
    pub quota: Quota,
    pub spaces: Vec<Space>,
    pub holds: Vec<Hold<'a>>,
    pub queue: Vec<Waiting<'a>>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    pub starts: Vec<(u64, Vec<Spot>)>,
    /// The head, and the requests that it evicts.
    pub eviction: Option<(u64, Vec<u64>)>,
    /// Those that still wait, in order, each with its estimated start. It has none while it needs room that
    /// no hold is known to free.
    pub waiting: Vec<(u64, Option<Time>)>,
    /// Those of them whose owners hold as much as the quota allows.
    pub at_quota: BTreeSet<u64>,
}

pub fn schedule(situation: Situation<'_>) -> Decision {
    let (mut pass, waiting) = Pass::over(situation);
    pass.decision.waiting = pass.estimate(&waiting);
    pass.decision
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    NoRoom,
    /// There is room, but this would delay the head of the queue.
    Promised,
}

/// For a partition that has no end, and so comes after the whole queue.
pub fn place_beside_queue(situation: Situation<'_>, owner: &str, want: &Want) -> Result<Vec<Spot>, Refusal> {
    let refusal = if room::fits(&situation.spaces, want) { Refusal::Promised } else { Refusal::NoRoom };
    Pass::over(situation).0.find(owner, want, None).ok_or(refusal)
}

/// The spaces as holds end, one after the other.
#[derive(Clone)]
struct Timeline {
    now: Time,
    spaces: Vec<Space>,
    ends: BinaryHeap<Reverse<(Time, usize)>>,
}

impl Timeline {
    fn of(situation: &Situation<'_>) -> Self {
        let ends =
            situation.holds.iter().enumerate().filter_map(|(at, hold)| Some(Reverse((hold.frees_at?, at))));
        Self { now: situation.now, spaces: situation.spaces.clone(), ends: ends.collect() }
    }

    fn wait_for(&mut self, want: &Want) -> Option<Vec<Spot>> {
        loop {
            while let Some(&Reverse((_, gone))) = self.ends.peek().filter(|Reverse((at, _))| *at <= self.now)
            {
                self.spaces.iter_mut().for_each(|space| space.release(|holder| holder == gone));
                self.ends.pop();
            }
            if let Some(spots) = room::place(&self.spaces, want, &|_| true) {
                return Some(spots);
            }
            self.now = self.ends.peek()?.0.0;
        }
    }
}

/// What the head has been promised.
struct Promise<'a> {
    owner: &'a str,
    weight: (u32, u64),
    want: Want,
    spots: Vec<Spot>,
    then: Timeline,
}

/// What one user holds, each with its end.
#[derive(Clone, Default)]
struct Holdings {
    /// A user's requests are taken to start in order.
    since: Time,
    all: Vec<(Option<Time>, (u32, u64))>,
}

impl Holdings {
    fn allow(&self, quota: &Quota, (devices, mib): (u32, u64)) -> bool {
        let weights = || self.all.iter().map(|(_, weight)| weight);
        quota.allows(
            devices + weights().map(|own| own.0).sum::<u32>(),
            mib + weights().map(|own| own.1).sum::<u64>(),
        )
    }

    /// The first time from `from` at which the quota has room for it.
    fn wait_for(&mut self, quota: &Quota, weight: (u32, u64), from: Time) -> Option<Time> {
        let lasting =
            Self { all: self.all.iter().copied().filter(|(end, _)| end.is_none()).collect(), ..*self };
        lasting.allow(quota, weight).then_some(())?;
        self.since = self.since.max(from);
        loop {
            self.all.retain(|(end, _)| end.is_none_or(|end| end > self.since));
            if self.allow(quota, weight) {
                return Some(self.since);
            }
            self.since = self.all.iter().filter_map(|(end, _)| *end).min()?;
        }
    }
}

struct Pass<'a> {
    situation: Situation<'a>,
    /// With only what is not known to end.
    lasting: Vec<Space>,
    /// Empty if the quota does not limit them.
    holdings: BTreeMap<&'a str, Holdings>,
    promise: Option<Promise<'a>>,
    decision: Decision,
}

impl<'a> Pass<'a> {
    /// Also gives those that still wait.
    fn over(mut situation: Situation<'a>) -> (Self, Vec<Waiting<'a>>) {
        let mut queue = std::mem::take(&mut situation.queue);
        queue.sort_by_key(|waiting| (Reverse(waiting.priority), waiting.id));
        let mut lasting = situation.spaces.clone();
        lasting
            .iter_mut()
            .for_each(|space| space.release(|holder| situation.holds[holder].frees_at.is_some()));
        let mut pass = Self {
            situation,
            lasting,
            holdings: BTreeMap::new(),
            promise: None,
            decision: Decision::default(),
        };
        pass.situation
            .holds
            .clone()
            .iter()
            .for_each(|hold| pass.count(hold.owner, hold.frees_at, hold.weight));
        queue.retain(|waiting| !pass.try_to_start(waiting));
        (pass, queue)
    }

    fn count(&mut self, owner: &'a str, end: Option<Time>, weight: (u32, u64)) {
        if !self.situation.quota.allows(u32::MAX, u64::MAX) {
            self.holdings.entry(owner).or_default().all.push((end, weight));
        }
    }

    fn end_of(&self, waiting: &Waiting<'_>, start: Time) -> Time {
        start + waiting.duration + self.situation.grace
    }

    fn try_to_start(&mut self, waiting: &Waiting<'a>) -> bool {
        let (now, quota) = (self.situation.now, &self.situation.quota);
        let is_within =
            self.holdings.get(waiting.owner).unwrap_or(&Holdings::default()).allow(quota, waiting.weight);
        self.decision.at_quota.extend((!is_within).then_some(waiting.id));
        // One that no amount of room would start is promised none.
        if waiting.not_before > now || !is_within {
            return false;
        }
        let end = self.end_of(waiting, now);
        let Some(spots) = self.find(waiting.owner, &waiting.want, Some(end)) else {
            if self.promise.is_none() && room::fits(&self.lasting, &waiting.want) {
                self.make_head(waiting);
            }
            return false;
        };
        let holder = Some(self.situation.holds.len());
        room::occupy(&mut self.situation.spaces, holder, &spots);
        if let Some(promise) = self.promise.as_mut().filter(|promise| end > promise.then.now) {
            room::occupy(&mut promise.then.spaces, holder, &spots);
        }
        self.situation.holds.push(Hold {
            owner: waiting.owner,
            weight: waiting.weight,
            frees_at: Some(end),
            evictable: None,
        });
        self.count(waiting.owner, Some(end), waiting.weight);
        self.decision.starts.push((waiting.id, spots));
        true
    }

    /// Spots that are free now, and that can be had until `end` without delaying the head.
    fn find(&self, owner: &str, want: &Want, end: Option<Time>) -> Option<Vec<Spot>> {
        let spaces = &self.situation.spaces;
        let best = room::place(spaces, want, &|_| true).filter(|spots| self.spares_quota(owner, spots))?;
        let Some(promise) =
            self.promise.as_ref().filter(|promise| end.is_none_or(|end| end > promise.then.now))
        else {
            return Some(best);
        };
        let spares_head = |spots: &Vec<Spot>| {
            let mut then = promise.then.spaces.clone();
            room::occupy(&mut then, None, spots);
            room::fits(&then, &promise.want)
        };
        let is_aside = |spot: &Spot| promise.spots.iter().all(|its| !room::clash(spaces, spot, its));
        Some(best).filter(spares_head).or_else(|| room::place(spaces, want, &is_aside).filter(spares_head))
    }

    /// A head that its owner's own backfill brought to the quota would lose its promise.
    fn spares_quota(&self, owner: &str, spots: &[Spot]) -> bool {
        let Some(promise) = self.promise.as_ref().filter(|promise| promise.owner == owner) else {
            return true;
        };
        let mib: u64 =
            spots.iter().map(|spot| self.situation.spaces[spot.space].card.kinds[spot.kind].mib).sum();
        let both = (promise.weight.0 + spots.len() as u32, promise.weight.1 + mib);
        self.holdings.get(owner).unwrap_or(&Holdings::default()).allow(&self.situation.quota, both)
    }

    fn make_head(&mut self, head: &Waiting<'a>) {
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
        self.decision.eviction = (!evicted.is_empty()).then_some((head.id, evicted));
        let mut then = Timeline::of(&self.situation);
        self.promise = then.wait_for(&head.want).map(|spots| Promise {
            owner: head.owner,
            weight: head.weight,
            want: head.want.clone(),
            spots,
            then,
        });
    }

    /// Runs the queue forward in order, as if each hold lasted its whole time and nothing else arrived.
    fn estimate(&mut self, queue: &[Waiting<'a>]) -> Vec<(u64, Option<Time>)> {
        let (mut timeline, mut next_holder) = (Timeline::of(&self.situation), self.situation.holds.len());
        let mut start_of = |waiting: &Waiting<'a>| {
            room::fits(&self.lasting, &waiting.want).then_some(())?;
            let (from, quota) = (timeline.now.max(waiting.not_before), &self.situation.quota);
            let own = self.holdings.get_mut(waiting.owner);
            let mut start = own
                .map_or(quota.allows(waiting.weight.0, waiting.weight.1).then_some(from), |own| {
                    own.wait_for(quota, waiting.weight, from)
                })?;
            // One that waits for something other than room holds up nobody.
            if start == timeline.now {
                let spots = timeline.wait_for(&waiting.want)?;
                room::occupy(&mut timeline.spaces, Some(next_holder), &spots);
                start = timeline.now;
                timeline.ends.push(Reverse((self.end_of(waiting, start), next_holder)));
                next_holder += 1;
            } else {
                let mut later = Timeline { now: start, ..timeline.clone() };
                start = later.wait_for(&waiting.want).map(|_| later.now)?;
            }
            self.count(waiting.owner, Some(self.end_of(waiting, start)), waiting.weight);
            Some(start)
        };
        queue.iter().map(|waiting| (waiting.id, start_of(waiting))).collect()
    }
}
