//! Packs vGPUs of several sizes into the framebuffer slots of mixed-size mode.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::model::{Catalogue, TypeId, VgpuType};

/// Beyond it a demand does not fit. Only a made-up card, with dozens of ways to lay out slots, gets there.
const MAX_STATES: usize = 200_000;

/// A vGPU that already has a slot, and how much it is worth to leave it there.
pub struct Incumbent<'a> {
    pub type_id: &'a TypeId,
    pub start: u32,
    pub worth: u64,
}

/// A slot for each of `types`, in no particular order, that keeps incumbents of the greatest worth.
/// `None` for a slot means that the driver lists none, and that only the total could be checked.
pub fn pack<'a>(
    types: &[&'a VgpuType],
    incumbents: &[Incumbent<'_>],
    catalogue: &Catalogue,
) -> Option<Vec<(&'a TypeId, Option<u32>)>> {
    if types.iter().any(|kind| kind.slots.is_empty()) {
        let total: u64 = types.iter().filter_map(|kind| kind.framebuffer_mib).sum();
        let fits = catalogue.memory_mib.is_some_and(|memory| total <= memory.next_multiple_of(1024));
        return fits.then(|| types.iter().map(|kind| (&kind.id, None)).collect());
    }
    let mut classes = classes(types, incumbents);
    let left = classes.iter().map(|class| class.members.len() as u32);
    let mut state: Vec<u32> = left.chain([0]).collect();
    let end = types.iter().flat_map(|kind| &kind.slots).map(|slot| slot.end()).max().unwrap_or(0);
    let mut search = Search { classes: &classes, end, best: HashMap::new() };
    let (mut at, mut places) = (0, Vec::new());
    while places.len() < types.len() {
        let (_, start, class) = search.best_from(at, &mut state)?;
        places.push((class, start));
        state[class] -= 1;
        at = start + classes[class].size;
    }
    // The places of incumbents go to their own types first.
    places.sort_by_key(|(class, start)| classes[*class].incumbent_at(*start).is_none());
    let seat = |(class, start): (usize, u32)| {
        let class = &mut classes[class];
        let own = class.incumbent_at(start).map(|incumbent| incumbent.type_id);
        let member = class.members.iter().position(|kind| Some(&kind.id) == own).unwrap_or(0);
        (&class.members.swap_remove(member).id, Some(start))
    };
    Some(places.into_iter().map(seat).collect())
}

/// vGPUs that the search need not tell apart, which keeps it small.
struct Class<'a, 'b> {
    members: Vec<&'a VgpuType>,
    size: u32,
    /// The worthiest first.
    incumbents: Vec<&'b Incumbent<'b>>,
}

impl<'b> Class<'_, 'b> {
    fn incumbent_at(&self, start: u32) -> Option<&'b Incumbent<'b>> {
        self.incumbents.iter().copied().find(|incumbent| incumbent.start == start)
    }
}

/// The largest first. Types with the same slots are one class, except those that cannot keep all their incumbents.
fn classes<'a, 'b>(types: &[&'a VgpuType], incumbents: &'b [Incumbent<'b>]) -> Vec<Class<'a, 'b>> {
    let shrinks = |kind: &VgpuType| {
        incumbents.iter().filter(|incumbent| *incumbent.type_id == kind.id).count()
            > types.iter().filter(|other| other.id == kind.id).count()
    };
    let mut classes: Vec<Class<'a, 'b>> = Vec::new();
    for &kind in types {
        let joins = |first: &VgpuType| {
            first.id == kind.id || first.slots == kind.slots && !shrinks(first) && !shrinks(kind)
        };
        match classes.iter_mut().find(|class| joins(class.members[0])) {
            Some(class) => class.members.push(kind),
            None => {
                classes.push(Class { members: vec![kind], size: kind.slots[0].size, incumbents: Vec::new() })
            }
        }
    }
    for class in &mut classes {
        let is_its =
            |incumbent: &&Incumbent<'_>| class.members.iter().any(|kind| kind.id == *incumbent.type_id);
        class.incumbents = incumbents.iter().filter(is_its).collect();
        class.incumbents.sort_by_key(|incumbent| Reverse(incumbent.worth));
    }
    classes.sort_by_key(|class| Reverse(class.size));
    classes
}

/// The worth that can be kept, and where the next vGPU goes for that, and of which class it is.
type Verdict = Option<(u64, u32, usize)>;

struct Search<'a> {
    classes: &'a [Class<'a, 'a>],
    end: u32,
    best: HashMap<Vec<u32>, Verdict>,
}

impl Search<'_> {
    /// No way of going on from `at` keeps more.
    fn ceiling(&self, at: u32, left: &[u32]) -> u64 {
        let of_class = |(class, left): (&Class<'_, '_>, &u32)| {
            let ahead = class.incumbents.iter().filter(|incumbent| incumbent.start >= at);
            ahead.take(*left as usize).map(|incumbent| incumbent.worth).sum::<u64>()
        };
        self.classes.iter().zip(left).map(of_class).sum()
    }

    /// `state` has how many of each class are left, and room for `at` after them.
    fn best_from(&mut self, at: u32, state: &mut [u32]) -> Verdict {
        let classes = self.classes;
        let needed: u64 =
            classes.iter().zip(&*state).map(|(class, left)| u64::from(class.size) * u64::from(*left)).sum();
        if needed == 0 {
            return Some((0, at, 0));
        }
        if u64::from(at) + needed > self.end.into() {
            return None;
        }
        state[classes.len()] = at;
        if let Some(known) = self.best.get(&*state) {
            return *known;
        }
        if self.best.len() >= MAX_STATES {
            return None;
        }
        let starts_here =
            |class: &usize| classes[*class].members[0].slots.iter().any(|slot| slot.start == at);
        let startable = (0..classes.len()).filter(|class| state[*class] > 0).filter(starts_here);
        let worth = |class: usize| classes[class].incumbent_at(at).map_or(0, |incumbent| incumbent.worth);
        let mut moves: Vec<(u64, Option<usize>)> =
            startable.map(|class| (worth(class), Some(class))).collect();
        moves.sort_by_key(|(worth, _)| Reverse(*worth));
        let mut best: Verdict = None;
        for (worth, class) in moves.into_iter().chain([(0, None)]) {
            let next = at + class.map_or(1, |class| classes[class].size);
            class.into_iter().for_each(|class| state[class] -= 1);
            let beats = |rest: u64| best.is_none_or(|(known, ..)| worth + rest > known);
            if (best.is_none() || beats(self.ceiling(next, state)))
                && let Some((rest, start, later)) =
                    self.best_from(next, state).filter(|(rest, ..)| beats(*rest))
            {
                best = Some(class.map_or((rest, start, later), |class| (worth + rest, at, class)));
            }
            class.into_iter().for_each(|class| state[class] += 1);
        }
        state[classes.len()] = at;
        self.best.insert(state.to_vec(), best);
        best
    }
}
