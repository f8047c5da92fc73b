//! Estimates each start by running the queue forward in order, as if each hold lasted its whole time and nothing else
//! arrived.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::timeline::{QuotaUsage, Timeline};
use super::{QueuedRequest, RemainingQueue, SchedulerPass, TurnOutcome, WaitReason};
use crate::capacity;
use crate::model::Time;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StartEstimate {
    /// In its pool's queue, from 1.
    pub place: usize,
    /// There is none while it waits for something that has no known end.
    pub start: Option<Time>,
    pub obstacle: WaitReason,
}

/// The pool as it will be once all up to some place in the queue have started.
#[derive(Clone)]
struct Future {
    timeline: Timeline,
    holdings: QuotaUsage,
    next_holder: usize,
}

/// The requests of one priority.
struct Band {
    count: usize,
    after: Future,
}

pub struct QueueForecast {
    pass: SchedulerPass,
    bands: BTreeMap<u32, Band>,
}

impl Future {
    fn start_of(&mut self, pass: &SchedulerPass, waiting: &QueuedRequest) -> Option<Time> {
        if waiting.is_owner_overdue || !capacity::fits(&pass.lasting, &waiting.want) {
            return None;
        }
        let timeline = &mut self.timeline;
        timeline.now = timeline.now.max(pass.situation.now);
        let from = timeline.now.max(waiting.not_before);
        let mut start = self
            .holdings
            .wait_for(&waiting.owner, waiting.weight, from)?;
        // One that waits for something other than room holds up nobody.
        if start == timeline.now {
            let spots = timeline.wait_for(&waiting.want)?;
            capacity::occupy(&mut timeline.spaces, Some(self.next_holder), &spots);
            start = timeline.now;
            timeline
                .ends
                .push(Reverse((pass.end_of(waiting, start), self.next_holder)));
            self.next_holder += 1;
        } else {
            let mut later = Timeline {
                now: start,
                ..timeline.clone()
            };
            later.wait_for(&waiting.want)?;
            start = later.now;
        }
        self.holdings.add(
            &waiting.owner,
            Some(pass.end_of(waiting, start)),
            waiting.weight,
        );
        Some(start)
    }
}

impl RemainingQueue {
    /// Also gives each request's id and prospect, in order.
    pub fn forecast(self) -> (QueueForecast, Vec<(u64, StartEstimate)>) {
        let Self { pass, waiting } = self;
        let mut future = Future {
            timeline: Timeline::of(&pass.situation),
            holdings: pass.holdings.clone(),
            next_holder: pass.situation.holds.len(),
        };
        let mut bands = BTreeMap::new();
        let mut prospects = Vec::new();
        for band in waiting.chunk_by(|one, next| one.0.priority == next.0.priority) {
            for (waiting, obstacle) in band {
                let start = future.start_of(&pass, waiting);
                prospects.push((
                    waiting.id,
                    StartEstimate {
                        place: prospects.len() + 1,
                        start,
                        obstacle: *obstacle,
                    },
                ));
            }
            bands.insert(
                band[0].0.priority,
                Band {
                    count: band.len(),
                    after: future.clone(),
                },
            );
        }
        (QueueForecast { pass, bands }, prospects)
    }
}

impl QueueForecast {
    pub fn would_be_last(&self, priority: u32) -> bool {
        self.bands.range(..priority).next().is_none()
    }

    /// Gives a newcomer's prospect, or `None` if it would start, lead the queue or be first in it. Only a pass may
    /// decide those.
    pub fn add(&mut self, waiting: &QueuedRequest, now: Time) -> Option<StartEstimate> {
        if self
            .pass
            .promise
            .as_ref()
            .is_some_and(|promise| promise.priority < waiting.priority)
        {
            return None;
        }
        self.pass.situation.now = now;
        let TurnOutcome::Waits(obstacle) = self.pass.turn_of(waiting) else {
            return None;
        };
        let place = 1 + self
            .bands
            .range(waiting.priority..)
            .map(|(_, band)| band.count)
            .sum::<usize>();
        let (nearest, band) = self.bands.range(waiting.priority..).next()?;
        if *nearest != waiting.priority {
            self.bands.insert(
                waiting.priority,
                Band {
                    count: 0,
                    after: band.after.clone(),
                },
            );
        }
        let band = self.bands.get_mut(&waiting.priority)?;
        band.count += 1;
        Some(StartEstimate {
            place,
            start: band.after.start_of(&self.pass, waiting),
            obstacle,
        })
    }
}
