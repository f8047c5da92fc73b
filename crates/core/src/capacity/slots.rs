//! Packs vGPUs of several sizes into the framebuffer slots of mixed-size mode.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::model::{SliceRange, TypeCatalogue, VgpuType, VgpuTypeId};

/// A demand that takes more states than this counts as not fitting. Only a made-up card, with
/// dozens of ways to lay out slots, gets there.
const MAX_STATES: usize = 200_000;

/// A slot that a vGPU already has or is asked to have, and how much it is worth to keep it there.
pub struct PreferredSlot<'a> {
    pub type_id: &'a VgpuTypeId,
    pub start: u32,
    pub weight: u64,
}

/// Says whether each of `types` can have a slot. If the driver lists none, only the total counts.
pub fn fits(types: &[&VgpuType], catalogue: &TypeCatalogue) -> bool {
    if types.iter().any(|vgpu_type| vgpu_type.slots.is_empty()) {
        let total: u64 = types
            .iter()
            .filter_map(|vgpu_type| vgpu_type.framebuffer_mib)
            .sum();
        return catalogue
            .memory_mib
            .is_some_and(|memory| total <= memory.next_multiple_of(1024));
    }
    SlotFitTable::new(types).is_some_and(|table| matches!(table.latest[..], [.., Some(_)]))
}

/// Returns a slot for each of `types`, in no particular order, so that the preferred slots of the
/// greatest weight are kept. A slot is `None` if the driver lists none, and only the total could be
/// checked.
pub fn pack<'a>(
    types: &[&'a VgpuType],
    preferred_slots: &[PreferredSlot<'_>],
    catalogue: &TypeCatalogue,
) -> Option<Vec<(&'a VgpuTypeId, Option<u32>)>> {
    if types.iter().any(|vgpu_type| vgpu_type.slots.is_empty()) {
        let unplaced = types.iter().map(|vgpu_type| (&vgpu_type.id, None));
        return fits(types, catalogue).then(|| unplaced.collect());
    }
    let fit_table = SlotFitTable::new(types)?;
    let mut classes = classes(types, preferred_slots, &fit_table)?;
    let counts = || classes.iter().map(|class| class.members.len());
    let mut unplaced = UnplacedVgpus {
        counts: counts().collect(),
        number: classes
            .iter()
            .zip(counts())
            .map(|(class, count)| class.stride * count)
            .sum(),
        fit_index: fit_table.latest.len() - 1,
    };
    let end = fit_table.latest[0]?;
    let positions: Vec<_> = (0..=end)
        .map(|position| SlotPosition::new(position, &classes))
        .collect();
    let mut search = SlotSearch {
        classes: &classes,
        fit_table: &fit_table,
        positions: &positions,
        best: HashMap::new(),
    };
    let mut position = 0;
    let mut places = Vec::new();
    while places.len() < types.len() {
        let SlotChoice { start, class, .. } = search.best_from(position, &mut unplaced)?;
        places.push((class, start));
        unplaced.take(class, &classes[class]);
        position = start + classes[class].size;
    }
    // Preferred slots go first, each to the type that prefers it.
    places.sort_by_key(|(class, start)| classes[*class].preferred_at(*start).is_none());
    let assign_type = |(class, start): (usize, u32)| {
        let class = &mut classes[class];
        let preferred = class.preferred_at(start).map(|preferred| preferred.type_id);
        let member = class
            .members
            .iter()
            .position(|vgpu_type| Some(&vgpu_type.id) == preferred)
            .unwrap_or(0);
        (&class.members.swap_remove(member).id, Some(start))
    };
    Some(places.into_iter().map(assign_type).collect())
}

/// A table of where each part of the demand still fits, if no slot is preferred.
///
/// A part has a count of vGPUs for each list of slots. Its number has those counts as digits.
struct SlotFitTable<'a> {
    /// Each list of slots comes with what one vGPU that has it adds to the number of a part.
    strides: Vec<(&'a [SliceRange], usize)>,
    /// The entry at a part's number is the last slot from which all of that part can be placed.
    latest: Vec<Option<u32>>,
}

impl<'a> SlotFitTable<'a> {
    fn new(types: &[&'a VgpuType]) -> Option<Self> {
        let end = types
            .iter()
            .flat_map(|vgpu_type| &vgpu_type.slots)
            .map(|slot| slot.end())
            .max()
            .unwrap_or(0);
        let needed: u64 = types
            .iter()
            .map(|vgpu_type| u64::from(vgpu_type.slots[0].size))
            .sum();
        if needed > end.into() {
            return None;
        }
        let mut strides: Vec<(&[SliceRange], usize)> = Vec::new();
        let mut parts = 1;
        // Each list's table has its stride, its count, and the last start of a slot that ends by
        // each place.
        let mut tables = Vec::new();
        for vgpu_type in types {
            if strides.iter().any(|(slots, _)| *slots == vgpu_type.slots) {
                continue;
            }
            let count = types
                .iter()
                .filter(|other| other.slots == vgpu_type.slots)
                .count();
            let last_start = |by| {
                let starts = vgpu_type.slots.iter().map(|slot| slot.start);
                starts
                    .filter(|start| start.saturating_add(vgpu_type.slots[0].size) <= by)
                    .max()
            };
            tables.push((parts, count, (0..=end).map(last_start).collect::<Vec<_>>()));
            strides.push((&vgpu_type.slots, parts));
            parts *= count + 1;
            if parts > MAX_STATES {
                return None;
            }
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
struct InterchangeableVgpus<'a, 'b> {
    members: Vec<&'a VgpuType>,
    size: u32,
    /// The slot of the greatest weight comes first.
    preferred_slots: Vec<&'b PreferredSlot<'b>>,
    /// One member adds these strides to the two numbers of [`UnplacedVgpus`].
    stride: usize,
    fit_stride: usize,
}

impl<'b> InterchangeableVgpus<'_, 'b> {
    fn preferred_at(&self, start: u32) -> Option<&'b PreferredSlot<'b>> {
        self.preferred_slots
            .iter()
            .copied()
            .find(|preferred| preferred.start == start)
    }
}

/// Groups the vGPUs into classes, with the largest size first. Types with the same slots are one
/// class, except those that have more preferred slots than vGPUs.
fn classes<'a, 'b>(
    types: &[&'a VgpuType],
    preferred_slots: &'b [PreferredSlot<'b>],
    fit_table: &SlotFitTable<'_>,
) -> Option<Vec<InterchangeableVgpus<'a, 'b>>> {
    let shrinks = |vgpu_type: &VgpuType| {
        preferred_slots
            .iter()
            .filter(|preferred| *preferred.type_id == vgpu_type.id)
            .count()
            > types
                .iter()
                .filter(|other| other.id == vgpu_type.id)
                .count()
    };
    let mut groups: Vec<Vec<&VgpuType>> = Vec::new();
    for &vgpu_type in types {
        let joins = |first: &VgpuType| {
            first.id == vgpu_type.id
                || first.slots == vgpu_type.slots && !shrinks(first) && !shrinks(vgpu_type)
        };
        match groups.iter_mut().find(|group| joins(group[0])) {
            Some(group) => group.push(vgpu_type),
            None => groups.push(vec![vgpu_type]),
        }
    }
    groups.sort_by_key(|group| Reverse(group[0].slots[0].size));
    let mut next_stride = 1usize;
    let class = |members: Vec<&'a VgpuType>| {
        let is_of_member = |preferred: &&PreferredSlot<'_>| {
            members
                .iter()
                .any(|vgpu_type| vgpu_type.id == *preferred.type_id)
        };
        let mut preferred_slots: Vec<_> = preferred_slots.iter().filter(is_of_member).collect();
        preferred_slots.sort_by_key(|preferred| Reverse(preferred.weight));
        let slots = &members[0].slots;
        let stride = next_stride;
        next_stride = stride.checked_mul(members.len() + 1)?;
        let fit_stride = fit_table.strides.iter().find(|(list, _)| list == slots)?.1;
        Some(InterchangeableVgpus {
            size: slots[0].size,
            members,
            preferred_slots,
            stride,
            fit_stride,
        })
    };
    groups.into_iter().map(class).collect()
}

/// The vGPUs that the search has still to place.
struct UnplacedVgpus {
    /// Each class has a count.
    counts: Vec<usize>,
    /// This number has the counts as its digits, and is the key of the search's cache.
    number: usize,
    /// This number is the index into the [`SlotFitTable`].
    fit_index: usize,
}

impl UnplacedVgpus {
    fn take(&mut self, index: usize, class: &InterchangeableVgpus<'_, '_>) {
        self.counts[index] -= 1;
        self.number -= class.stride;
        self.fit_index -= class.fit_stride;
    }

    fn put_back(&mut self, index: usize, class: &InterchangeableVgpus<'_, '_>) {
        self.counts[index] += 1;
        self.number += class.stride;
        self.fit_index += class.fit_stride;
    }
}

/// The best slot for the next vGPU, that vGPU's class, and the weight that can be kept in all.
#[derive(Clone, Copy, Default)]
struct SlotChoice {
    weight: u64,
    start: u32,
    class: usize,
}

/// What the search needs to know of one position in the framebuffer.
struct SlotPosition {
    /// Each class that can start here comes with the weight that it would keep, the greatest first.
    /// The last move has no class, and leaves the slot empty.
    moves: Vec<(u64, Option<usize>)>,
    /// For each class and count, that many vGPUs can keep at most this weight from here on.
    most_weight: Vec<Vec<u64>>,
}

impl SlotPosition {
    fn new(position: u32, classes: &[InterchangeableVgpus<'_, '_>]) -> Self {
        let mut moves = Vec::new();
        let mut most_weight = Vec::new();
        for (index, class) in classes.iter().enumerate() {
            let slots = &class.members[0].slots;
            if slots.iter().any(|slot| slot.start == position) {
                let preferred = class.preferred_at(position);
                moves.push((preferred.map_or(0, |slot| slot.weight), Some(index)));
            }
            let mut ahead = class
                .preferred_slots
                .iter()
                .filter(|slot| slot.start >= position);
            let mut sums = vec![0; class.members.len() + 1];
            for count in 1..sums.len() {
                sums[count] = sums[count - 1] + ahead.next().map_or(0, |slot| slot.weight);
            }
            most_weight.push(sums);
        }
        moves.sort_by_key(|(weight, _)| Reverse(*weight));
        moves.push((0, None));
        Self { moves, most_weight }
    }
}

/// A branch-and-bound search over the framebuffer, from its first slot to its last.
struct SlotSearch<'a> {
    classes: &'a [InterchangeableVgpus<'a, 'a>],
    fit_table: &'a SlotFitTable<'a>,
    positions: &'a [SlotPosition],
    best: HashMap<(u32, usize), Option<SlotChoice>>,
}

impl SlotSearch<'_> {
    fn fits(&self, position: u32, unplaced: &UnplacedVgpus) -> bool {
        self.fit_table.latest[unplaced.fit_index].is_some_and(|latest| position <= latest)
    }

    /// Returns an upper bound on the weight that can be kept from `position` on.
    fn upper_bound(&self, position: u32, unplaced: &UnplacedVgpus) -> u64 {
        let most_weight = &self.positions[position as usize].most_weight;
        let classes = most_weight.iter().zip(&unplaced.counts);
        classes.map(|(sums, count)| sums[*count]).sum()
    }

    fn best_from(&mut self, position: u32, unplaced: &mut UnplacedVgpus) -> Option<SlotChoice> {
        if unplaced.number == 0 {
            return Some(SlotChoice::default());
        }
        if let Some(cached) = self.best.get(&(position, unplaced.number)) {
            return *cached;
        }
        if !self.fits(position, unplaced) || self.best.len() >= MAX_STATES {
            return None;
        }
        let classes = self.classes;
        let upper_bound = self.upper_bound(position, unplaced);
        let mut best: Option<SlotChoice> = None;
        for &(weight, class) in &self.positions[position as usize].moves {
            if class.is_some_and(|class| unplaced.counts[class] == 0) {
                continue;
            }
            let mut next = position + 1;
            if let Some(class) = class {
                next = position + classes[class].size;
                unplaced.take(class, &classes[class]);
            }
            let beats = |rest: u64| best.is_none_or(|best| weight + rest > best.weight);
            if self.fits(next, unplaced)
                && beats(self.upper_bound(next, unplaced))
                && let Some(rest) = self.best_from(next, unplaced)
                && beats(rest.weight)
            {
                best = Some(match class {
                    Some(class) => SlotChoice {
                        weight: weight + rest.weight,
                        start: position,
                        class,
                    },
                    None => rest,
                });
            }
            if let Some(class) = class {
                unplaced.put_back(class, &classes[class]);
            }
            if best.is_some_and(|best| best.weight == upper_bound) {
                break;
            }
        }
        self.best.insert((position, unplaced.number), best);
        best
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    /// Returns the weight of the best placement, by trying each one.
    fn best_of_all(
        types: &[&VgpuType],
        preferred_slots: &[PreferredSlot<'_>],
        taken: &mut Vec<SliceRange>,
    ) -> Option<u64> {
        let Some((vgpu_type, rest)) = types.split_first() else {
            return Some(0);
        };
        let mut best = None;
        for slot in &vgpu_type.slots {
            if !taken.iter().any(|other| other.overlaps(*slot)) {
                taken.push(*slot);
                let weight = weight_of(preferred_slots, &vgpu_type.id, slot.start);
                best =
                    best.max(best_of_all(rest, preferred_slots, taken).map(|rest| weight + rest));
                taken.pop();
            }
        }
        best
    }

    fn weight_of(preferred_slots: &[PreferredSlot<'_>], id: &VgpuTypeId, start: u32) -> u64 {
        preferred_slots
            .iter()
            .find(|preferred| preferred.type_id == id && preferred.start == start)
            .map_or(0, |preferred| preferred.weight)
    }

    fn slotted_type(number: u32, size: u32, starts: &[u32]) -> VgpuType {
        VgpuType {
            id: VgpuTypeId::nvidia(number),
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
    fn a_shrinking_type_keeps_its_heaviest_slot_though_another_type_has_the_same_slots() {
        let [shrinking, growing] = [1, 2].map(|number| slotted_type(number, 1, &[0, 1, 2]));
        let preferred_slots = [(0, 1), (1, 8)].map(|(start, weight)| PreferredSlot {
            type_id: &shrinking.id,
            start,
            weight,
        });
        let packed = pack(
            &[&shrinking, &growing, &growing],
            &preferred_slots,
            &TypeCatalogue::default(),
        );
        assert!(packed.unwrap().contains(&(&shrinking.id, Some(1))));
    }

    #[test]
    fn the_search_keeps_as_much_as_trying_every_placement_does() {
        // There are two types for each size, with the uneven slots of a 24 GB card.
        let sizes = [
            (1, &[0, 5, 6, 11, 12, 17, 18, 23][..]),
            (3, &[0, 3, 6, 9, 12, 15, 18, 21]),
            (4, &[0, 8, 12, 20]),
            (8, &[0, 16]),
        ];
        let vgpu_types: Vec<VgpuType> = (1..)
            .zip(sizes.iter().chain(&sizes))
            .map(|(number, (size, starts))| slotted_type(number, *size, starts))
            .collect();
        for seed in 0..400 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut preferred_slots = Vec::new();
            let mut spans: Vec<SliceRange> = Vec::new();
            for _ in 0..12 {
                let vgpu_type = rng.choice(&vgpu_types).unwrap();
                let slot = *rng.choice(&vgpu_type.slots).unwrap();
                let weight = 1 << rng.u32(0..8);
                if !spans.iter().any(|other| other.overlaps(slot)) {
                    spans.push(slot);
                    preferred_slots.push(PreferredSlot {
                        type_id: &vgpu_type.id,
                        start: slot.start,
                        weight,
                    });
                }
            }
            let types: Vec<&VgpuType> = (0..rng.usize(1..7))
                .map(|_| rng.choice(&vgpu_types).unwrap())
                .collect();
            let packed = pack(&types, &preferred_slots, &TypeCatalogue::default());
            assert_eq!(fits(&types, &TypeCatalogue::default()), packed.is_some());
            let kept = |(id, start): &(&VgpuTypeId, Option<u32>)| {
                weight_of(&preferred_slots, id, start.unwrap())
            };
            let weight = packed.as_ref().map(|places| places.iter().map(kept).sum());
            assert_eq!(
                weight,
                best_of_all(&types, &preferred_slots, &mut Vec::new())
            );

            let mut unplaced = types.clone();
            let mut taken: Vec<SliceRange> = Vec::new();
            for (id, start) in packed.into_iter().flatten() {
                let vgpu_type = unplaced.remove(
                    unplaced
                        .iter()
                        .position(|vgpu_type| vgpu_type.id == *id)
                        .unwrap(),
                );
                let slot = *vgpu_type
                    .slots
                    .iter()
                    .find(|slot| Some(slot.start) == start)
                    .unwrap();
                assert!(!taken.iter().any(|other| other.overlaps(slot)));
                taken.push(slot);
            }
            assert_eq!(unplaced.is_empty(), weight.is_some());
        }
    }
}
