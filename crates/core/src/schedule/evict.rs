//! Whom the head of the queue evicts: as few as make room, and of those the lowest priorities. Pure.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::{QueuedRequest, SchedulerInput};
use crate::capacity::{self, DeviceDemand, GpuCapacity};
use crate::model::Time;

/// Enough to try every set among 14 holds, or every pair among 180. Beyond it, no victim is one that could be spared.
const MAX_TRIALS: u32 = 1 << 14;

struct Search<'a> {
    /// Without the holds that end anyway.
    spaces: Vec<GpuCapacity>,
    want: &'a DeviceDemand,
    /// The first to go first: the lowest priority, and then the newest.
    candidates: Vec<usize>,
    trials: u32,
}

/// Places among the holds. `None` if no eviction would make room by `soonest`.
pub fn victims(
    situation: &SchedulerInput,
    head: &QueuedRequest,
    soonest: Time,
) -> Option<Vec<usize>> {
    let holds = &situation.holds;
    // A hold's room is free a grace period after its end, so these are the holds that end within a victim's grace.
    let ends_anyway = |holder: usize| {
        holds[holder]
            .frees_at
            .is_some_and(|at| at <= soonest + situation.grace)
    };
    let mut spaces = situation.spaces.clone();
    spaces
        .iter_mut()
        .for_each(|space| space.release(ends_anyway));
    let is_lower = |holder: &usize| {
        holds[*holder]
            .evictable
            .is_some_and(|(_, priority)| priority < head.priority)
    };
    let on_gpus: BTreeSet<usize> = spaces.iter().flat_map(GpuCapacity::holders).collect();
    let mut candidates: Vec<usize> = on_gpus.into_iter().filter(is_lower).collect();
    candidates.sort_by_key(|holder| {
        holds[*holder]
            .evictable
            .map(|(id, priority)| (priority, Reverse(id)))
    });

    let mut search = Search {
        spaces,
        want: &head.want,
        candidates,
        trials: 0,
    };
    search.makes_room(&search.candidates).then_some(())?;
    let enough = (0..search.spaces.len())
        .map(|favoured| search.spare_all_but(favoured))
        .min_by_key(Vec::len)?;
    let all = search.candidates.len();
    Some(
        (0..=enough.len())
            .find_map(|size| search.first_set(&mut Vec::new(), size, all))
            .unwrap_or(enough),
    )
}

impl Search<'_> {
    fn makes_room(&self, victims: &[usize]) -> bool {
        let mut spaces = self.spaces.clone();
        spaces
            .iter_mut()
            .for_each(|space| space.release(|holder| victims.contains(&holder)));
        capacity::fits(&spaces, self.want)
    }

    /// Begins with all as victims, and spares each that it can, those on one GPU last.
    fn spare_all_but(&self, favoured: usize) -> Vec<usize> {
        let (mut victims, mut order) = (self.candidates.clone(), self.candidates.clone());
        order.reverse();
        order.sort_by_key(|holder| self.spaces[favoured].holders().any(|own| own == *holder));
        for spared in order {
            let rest: Vec<usize> = victims
                .iter()
                .copied()
                .filter(|victim| *victim != spared)
                .collect();
            if self.makes_room(&rest) {
                victims = rest;
            }
        }
        victims
    }

    /// With `size` more from the first `among` candidates. Sets come in the order of their last member.
    fn first_set(
        &mut self,
        chosen: &mut Vec<usize>,
        size: usize,
        among: usize,
    ) -> Option<Vec<usize>> {
        let Some(rest) = size.checked_sub(1) else {
            self.trials += 1;
            return self.makes_room(chosen).then(|| chosen.clone());
        };
        (rest..among).find_map(|last| {
            (self.trials < MAX_TRIALS).then_some(())?;
            chosen.push(self.candidates[last]);
            let found = self.first_set(chosen, rest, last);
            chosen.pop();
            found
        })
    }
}
