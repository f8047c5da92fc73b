//! Packs vGPUs of several sizes into the framebuffer slots of mixed-size mode.

use std::collections::HashMap;

use crate::model::{Catalogue, TypeId, VgpuType};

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
    // Types with the same slots and no incumbent are interchangeable, which keeps the search small.
    let mut classes: Vec<Vec<&VgpuType>> = Vec::new();
    let is_plain = |kind: &VgpuType| !incumbents.iter().any(|incumbent| *incumbent.type_id == kind.id);
    for &kind in types {
        let joins = |first: &VgpuType| {
            first.id == kind.id || first.slots == kind.slots && is_plain(first) && is_plain(kind)
        };
        match classes.iter_mut().find(|class| joins(class[0])) {
            Some(class) => class.push(kind),
            None => classes.push(vec![kind]),
        }
    }
    classes.sort_by_key(|class| std::cmp::Reverse(class[0].slots[0].size));
    let mut left: Vec<usize> = classes.iter().map(Vec::len).collect();
    let kinds: Vec<&VgpuType> = classes.iter().map(|class| class[0]).collect();
    let end = kinds.iter().flat_map(|kind| &kind.slots).map(|slot| slot.end()).max().unwrap_or(0);
    let mut search = Search { kinds, incumbents, end, best: HashMap::new() };
    let (mut at, mut slots) = (0, Vec::new());
    while slots.len() < types.len() {
        match search.best_from(at, &mut left)?.1 {
            Some(class) => {
                let kind = classes[class].pop()?;
                slots.push((&kind.id, Some(at)));
                left[class] -= 1;
                at += kind.slots[0].size;
            }
            None => at += 1,
        }
    }
    Some(slots)
}

/// The worth that can be kept, and the class to put at this slot for it, if any.
type Verdict = Option<(u64, Option<usize>)>;

struct Search<'a> {
    kinds: Vec<&'a VgpuType>,
    incumbents: &'a [Incumbent<'a>],
    end: u32,
    best: HashMap<(u32, Vec<usize>), Verdict>,
}

impl Search<'_> {
    fn best_from(&mut self, at: u32, left: &mut Vec<usize>) -> Verdict {
        let needed: u64 =
            self.kinds.iter().zip(&*left).map(|(kind, n)| u64::from(kind.slots[0].size) * *n as u64).sum();
        if needed == 0 {
            return Some((0, None));
        }
        if u64::from(at) + needed > self.end.into() {
            return None;
        }
        if let Some(known) = self.best.get(&(at, left.clone())) {
            return *known;
        }
        let ceiling: u64 = self.incumbents.iter().filter(|i| i.start >= at).map(|i| i.worth).sum();
        let worth_here = |kind: &VgpuType| {
            self.incumbents
                .iter()
                .filter(|i| i.start == at && *i.type_id == kind.id)
                .map(|i| i.worth)
                .max()
                .unwrap_or(0)
        };
        let startable = (0..self.kinds.len())
            .filter(|c| left[*c] > 0 && self.kinds[*c].slots.iter().any(|s| s.start == at));
        let mut moves: Vec<(u64, Option<usize>)> =
            startable.map(|c| (worth_here(self.kinds[c]), Some(c))).collect();
        moves.sort_by_key(|(worth, _)| std::cmp::Reverse(*worth));
        let mut best: Verdict = None;
        for (worth, class) in moves.into_iter().chain([(0, None)]) {
            let rest = match class {
                Some(class) => {
                    left[class] -= 1;
                    let rest = self.best_from(at + self.kinds[class].slots[0].size, left);
                    left[class] += 1;
                    rest
                }
                None => self.best_from(at + 1, left),
            };
            if let Some((rest, _)) =
                rest.filter(|(rest, _)| best.is_none_or(|(known, _)| worth + rest > known))
            {
                best = Some((worth + rest, class));
            }
            if best.is_some_and(|(known, _)| known == ceiling) {
                break;
            }
        }
        self.best.insert((at, left.clone()), best);
        best
    }
}
