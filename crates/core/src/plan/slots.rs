//! Packs vGPUs of several sizes into the framebuffer slots of mixed-size mode.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::model::{SliceRange, TypeCatalogue, TypeId, VgpuType};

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
    catalogue: &TypeCatalogue,
) -> Option<Vec<(&'a TypeId, Option<u32>)>> {
    if types.iter().any(|kind| kind.slots.is_empty()) {
        let total: u64 = types.iter().filter_map(|kind| kind.framebuffer_mib).sum();
        let fits = catalogue
            .memory_mib
            .is_some_and(|memory| total <= memory.next_multiple_of(1024));
        return fits.then(|| types.iter().map(|kind| (&kind.id, None)).collect());
    }
    let room = Room::new(types)?;
    let mut classes = classes(types, incumbents, &room)?;
    let counts = || classes.iter().map(|class| class.members.len());
    let mut left = Left {
        counts: counts().collect(),
        number: classes
            .iter()
            .zip(counts())
            .map(|(class, count)| class.stride * count)
            .sum(),
        in_room: room.latest.len() - 1,
    };
    let mut search = Search {
        classes: &classes,
        room: &room,
        best: HashMap::new(),
    };
    let (mut at, mut places) = (0, Vec::new());
    while places.len() < types.len() {
        let (_, start, class) = search.best_from(at, &mut left)?;
        places.push((class, start));
        left.take(class, &classes[class]);
        at = start + classes[class].size;
    }
    // The places of incumbents go to their own types first.
    places.sort_by_key(|(class, start)| classes[*class].incumbent_at(*start).is_none());
    let seat = |(class, start): (usize, u32)| {
        let class = &mut classes[class];
        let own = class.incumbent_at(start).map(|incumbent| incumbent.type_id);
        let member = class
            .members
            .iter()
            .position(|kind| Some(&kind.id) == own)
            .unwrap_or(0);
        (&class.members.swap_remove(member).id, Some(start))
    };
    Some(places.into_iter().map(seat).collect())
}

/// Where each part of the demand still fits, were there no incumbents.
struct Room<'a> {
    /// Each list of slots, and what one vGPU that has it adds to the number of a part.
    strides: Vec<(&'a [SliceRange], usize)>,
    /// By the number of a part: the last slot from which all of it can be placed.
    latest: Vec<Option<u32>>,
}

impl<'a> Room<'a> {
    fn new(types: &[&'a VgpuType]) -> Option<Self> {
        let end = types
            .iter()
            .flat_map(|kind| &kind.slots)
            .map(|slot| slot.end())
            .max()
            .unwrap_or(0);
        let needed: u64 = types.iter().map(|kind| u64::from(kind.slots[0].size)).sum();
        if needed > end.into() {
            return None;
        }
        let (mut strides, mut parts) = (Vec::<(&[SliceRange], usize)>::new(), 1);
        // For each list: its stride, its count, and the last start of a slot that ends by each place.
        let mut tables = Vec::new();
        for kind in types {
            if strides.iter().any(|(slots, _)| *slots == kind.slots) {
                continue;
            }
            let count = types
                .iter()
                .filter(|other| other.slots == kind.slots)
                .count();
            let last_start = |by| {
                let starts = kind.slots.iter().map(|slot| slot.start);
                starts
                    .filter(|start| start.saturating_add(kind.slots[0].size) <= by)
                    .max()
            };
            tables.push((parts, count, (0..=end).map(last_start).collect::<Vec<_>>()));
            strides.push((&kind.slots, parts));
            parts = Some(parts * (count + 1)).filter(|parts| *parts <= MAX_STATES)?;
        }
        let mut latest = vec![Some(end)];
        for part in 1..parts {
            let firsts = tables
                .iter()
                .filter(|(stride, count, _)| part / stride % (count + 1) > 0);
            let starts = firsts
                .filter_map(|(stride, _, last_start)| last_start[latest[part - stride]? as usize]);
            latest.push(starts.max());
        }
        Some(Self { strides, latest })
    }
}

/// vGPUs that the search need not tell apart, which keeps it small.
struct Class<'a, 'b> {
    members: Vec<&'a VgpuType>,
    size: u32,
    /// The worthiest first.
    incumbents: Vec<&'b Incumbent<'b>>,
    /// What one member adds to the two numbers of [`Left`].
    stride: usize,
    stride_in_room: usize,
}

impl<'b> Class<'_, 'b> {
    fn incumbent_at(&self, start: u32) -> Option<&'b Incumbent<'b>> {
        self.incumbents
            .iter()
            .copied()
            .find(|incumbent| incumbent.start == start)
    }
}

/// The largest first. Types with the same slots are one class, except those that cannot keep all their incumbents.
fn classes<'a, 'b>(
    types: &[&'a VgpuType],
    incumbents: &'b [Incumbent<'b>],
    room: &Room<'_>,
) -> Option<Vec<Class<'a, 'b>>> {
    let shrinks = |kind: &VgpuType| {
        incumbents
            .iter()
            .filter(|incumbent| *incumbent.type_id == kind.id)
            .count()
            > types.iter().filter(|other| other.id == kind.id).count()
    };
    let mut groups: Vec<Vec<&VgpuType>> = Vec::new();
    for &kind in types {
        let joins = |first: &VgpuType| {
            first.id == kind.id || first.slots == kind.slots && !shrinks(first) && !shrinks(kind)
        };
        match groups.iter_mut().find(|group| joins(group[0])) {
            Some(group) => group.push(kind),
            None => groups.push(vec![kind]),
        }
    }
    groups.sort_by_key(|group| Reverse(group[0].slots[0].size));
    let mut next_stride = 1usize;
    let class = |members: Vec<&'a VgpuType>| {
        let is_its =
            |incumbent: &&Incumbent<'_>| members.iter().any(|kind| kind.id == *incumbent.type_id);
        let mut incumbents: Vec<_> = incumbents.iter().filter(is_its).collect();
        incumbents.sort_by_key(|incumbent| Reverse(incumbent.worth));
        let (slots, stride) = (&members[0].slots, next_stride);
        next_stride = stride.checked_mul(members.len() + 1)?;
        let stride_in_room = room.strides.iter().find(|(own, _)| own == slots)?.1;
        Some(Class {
            size: slots[0].size,
            members,
            incumbents,
            stride,
            stride_in_room,
        })
    };
    groups.into_iter().map(class).collect()
}

/// What is still to be placed.
struct Left {
    /// Of each class.
    counts: Vec<usize>,
    /// The counts as the digits of one number.
    number: usize,
    in_room: usize,
}

impl Left {
    fn take(&mut self, at: usize, class: &Class<'_, '_>) {
        self.counts[at] -= 1;
        self.number -= class.stride;
        self.in_room -= class.stride_in_room;
    }

    fn put_back(&mut self, at: usize, class: &Class<'_, '_>) {
        self.counts[at] += 1;
        self.number += class.stride;
        self.in_room += class.stride_in_room;
    }
}

/// The worth that can be kept, and where the next vGPU goes for that, and of which class it is.
type Verdict = Option<(u64, u32, usize)>;

struct Search<'a> {
    classes: &'a [Class<'a, 'a>],
    room: &'a Room<'a>,
    best: HashMap<(u32, usize), Verdict>,
}

impl Search<'_> {
    fn fits(&self, at: u32, left: &Left) -> bool {
        self.room.latest[left.in_room].is_some_and(|latest| at <= latest)
    }

    /// No way of going on from `at` keeps more.
    fn ceiling(&self, at: u32, left: &Left) -> u64 {
        let of_class = |(class, count): (&Class<'_, '_>, &usize)| {
            let ahead = class
                .incumbents
                .iter()
                .filter(|incumbent| incumbent.start >= at);
            ahead
                .take(*count)
                .map(|incumbent| incumbent.worth)
                .sum::<u64>()
        };
        self.classes.iter().zip(&left.counts).map(of_class).sum()
    }

    fn best_from(&mut self, at: u32, left: &mut Left) -> Verdict {
        if left.number == 0 {
            return Some((0, at, 0));
        }
        if let Some(known) = self.best.get(&(at, left.number)) {
            return *known;
        }
        if !self.fits(at, left) || self.best.len() >= MAX_STATES {
            return None;
        }
        let (classes, ceiling) = (self.classes, self.ceiling(at, left));
        let starts_here = |class: &usize| {
            classes[*class].members[0]
                .slots
                .iter()
                .any(|slot| slot.start == at)
        };
        let startable = (0..classes.len())
            .filter(|class| left.counts[*class] > 0)
            .filter(starts_here);
        let worth = |class: usize| {
            classes[class]
                .incumbent_at(at)
                .map_or(0, |incumbent| incumbent.worth)
        };
        let mut moves: Vec<(u64, Option<usize>)> =
            startable.map(|class| (worth(class), Some(class))).collect();
        moves.sort_by_key(|(worth, _)| Reverse(*worth));
        let mut best: Verdict = None;
        for (worth, class) in moves.into_iter().chain([(0, None)]) {
            let next = at + class.map_or(1, |class| classes[class].size);
            class
                .into_iter()
                .for_each(|class| left.take(class, &classes[class]));
            let beats = |rest: u64| best.is_none_or(|(known, ..)| worth + rest > known);
            if self.fits(next, left)
                && beats(self.ceiling(next, left))
                && let Some((rest, start, later)) =
                    self.best_from(next, left).filter(|(rest, ..)| beats(*rest))
            {
                best = Some(class.map_or((rest, start, later), |class| (worth + rest, at, class)));
            }
            class
                .into_iter()
                .for_each(|class| left.put_back(class, &classes[class]));
            if best.is_some_and(|(known, ..)| known == ceiling) {
                break;
            }
        }
        self.best.insert((at, left.number), best);
        best
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    /// The worth of the best placement, by trying each.
    fn best_of_all(
        types: &[&VgpuType],
        incumbents: &[Incumbent<'_>],
        taken: &mut Vec<SliceRange>,
    ) -> Option<u64> {
        let Some((kind, rest)) = types.split_first() else {
            return Some(0);
        };
        let mut best = None;
        for slot in &kind.slots {
            if !taken.iter().any(|other| other.overlaps(*slot)) {
                taken.push(*slot);
                let worth = worth_of(incumbents, &kind.id, slot.start);
                best = best.max(best_of_all(rest, incumbents, taken).map(|rest| worth + rest));
                taken.pop();
            }
        }
        best
    }

    fn worth_of(incumbents: &[Incumbent<'_>], id: &TypeId, start: u32) -> u64 {
        incumbents
            .iter()
            .find(|own| own.type_id == id && own.start == start)
            .map_or(0, |own| own.worth)
    }

    fn kind(number: u32, size: u32, starts: &[u32]) -> VgpuType {
        VgpuType {
            id: TypeId::nvidia(number),
            name: String::new(),
            framebuffer_mib: None,
            max_instances: None,
            backing: None,
            slots: starts
                .iter()
                .map(|start| SliceRange {
                    start: *start,
                    size,
                })
                .collect(),
        }
    }

    #[test]
    fn of_a_type_that_shrinks_the_worthiest_stays_though_another_type_has_the_same_slots() {
        let [shrinking, growing] = [1, 2].map(|number| kind(number, 1, &[0, 1, 2]));
        let incumbents = [(0, 1), (1, 8)].map(|(start, worth)| Incumbent {
            type_id: &shrinking.id,
            start,
            worth,
        });
        let packed = pack(
            &[&shrinking, &growing, &growing],
            &incumbents,
            &TypeCatalogue::default(),
        );
        assert!(packed.unwrap().contains(&(&shrinking.id, Some(1))));
    }

    #[test]
    fn the_search_keeps_as_much_as_trying_every_placement_does() {
        // Two types for each size, with the uneven slots of a 24 GB card.
        let sizes = [
            (1, &[0, 5, 6, 11, 12, 17, 18, 23][..]),
            (3, &[0, 3, 6, 9, 12, 15, 18, 21]),
            (4, &[0, 8, 12, 20]),
            (8, &[0, 16]),
        ];
        let kinds: Vec<VgpuType> = (1..)
            .zip(sizes.iter().chain(&sizes))
            .map(|(number, (size, starts))| kind(number, *size, starts))
            .collect();
        (0..400).for_each(|seed| {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (mut incumbents, mut spans) = (Vec::new(), Vec::<SliceRange>::new());
            for _ in 0..12 {
                let kind = rng.choice(&kinds).unwrap();
                let (slot, worth) = (*rng.choice(&kind.slots).unwrap(), 1 << rng.u32(0..8));
                if !spans.iter().any(|other| other.overlaps(slot)) {
                    spans.push(slot);
                    incumbents.push(Incumbent {
                        type_id: &kind.id,
                        start: slot.start,
                        worth,
                    });
                }
            }
            let types: Vec<&VgpuType> = (0..rng.usize(1..7))
                .map(|_| rng.choice(&kinds).unwrap())
                .collect();
            let packed = pack(&types, &incumbents, &TypeCatalogue::default());
            let kept =
                |(id, start): &(&TypeId, Option<u32>)| worth_of(&incumbents, id, start.unwrap());
            let worth = packed.as_ref().map(|places| places.iter().map(kept).sum());
            assert_eq!(worth, best_of_all(&types, &incumbents, &mut Vec::new()));

            let (mut left, mut taken) = (types.clone(), Vec::<SliceRange>::new());
            for (id, start) in packed.into_iter().flatten() {
                let kind = left.remove(left.iter().position(|kind| kind.id == *id).unwrap());
                let slot = *kind
                    .slots
                    .iter()
                    .find(|slot| Some(slot.start) == start)
                    .unwrap();
                assert!(!taken.iter().any(|other| other.overlaps(slot)));
                taken.push(slot);
            }
            assert_eq!(left.is_empty(), worth.is_some());
        });
    }
}
