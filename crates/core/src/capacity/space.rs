//! One GPU with what is on it, and how much more fits.

use std::sync::Arc;

use crate::capacity::card::{ProfileKey, SliceMask};
use crate::capacity::{PlaceableType, PlaceableTypes, share_equal_size_mode};
use crate::model::{MigProfile, PciAddress, SliceRange, TypeId};

#[derive(Clone, Copy, Debug)]
struct OccupiedPlace {
    /// Its place among the scheduler's holds. `None` never ends.
    holder: Option<usize>,
    /// `None` for a MIG instance with no vGPU, which the next vGPU of its profile gets.
    kind: Option<usize>,
    profile: Option<ProfileKey>,
    start: Option<u32>,
    mask: SliceMask,
}

/// One GPU, with what is on it.
#[derive(Clone, Debug)]
pub struct GpuCapacity {
    pub gpu: PciAddress,
    pub card: Arc<PlaceableTypes>,
    pub numa_node: Option<u32>,
    /// Nothing more can go on it.
    pub is_closed: bool,
    /// It has failed lately, and comes last.
    pub is_suspect: bool,
    pub mig_mode: bool,
    /// How many vGPUs it has VFs for.
    pub parents: u32,
    taken: Vec<OccupiedPlace>,
}

impl GpuCapacity {
    pub fn new(gpu: PciAddress, card: Arc<PlaceableTypes>, parents: u32) -> Self {
        Self {
            gpu,
            card,
            numa_node: None,
            is_closed: false,
            is_suspect: false,
            mig_mode: false,
            parents,
            taken: Vec::new(),
        }
    }

    pub fn take(&mut self, holder: Option<usize>, kind: usize, start: Option<u32>) {
        let PlaceableType {
            profile, places, ..
        } = &self.card.kinds[kind];
        let mask = places
            .iter()
            .find(|(own, _)| Some(*own) == start)
            .map(|(_, mask)| *mask)
            .unwrap_or_default();
        self.taken.retain(|spare| {
            spare.kind.is_some() || (spare.profile, spare.start) != (*profile, start)
        });
        self.taken.push(OccupiedPlace {
            holder,
            kind: Some(kind),
            profile: *profile,
            start,
            mask,
        });
    }

    /// A MIG instance that exists. It counts only if no device is on it.
    pub fn stand(&mut self, profile: &MigProfile, span: SliceRange) {
        let (profile, start) = (Some(ProfileKey::of(profile)), Some(span.start));
        if self
            .taken
            .iter()
            .any(|taken| (taken.profile, taken.start) == (profile, start))
        {
            return;
        }
        match self
            .taken
            .iter_mut()
            .find(|taken| taken.profile == profile && taken.start.is_none())
        {
            Some(unseated) => (unseated.start, unseated.mask) = (start, SliceMask::of(span)),
            None => self.taken.push(OccupiedPlace {
                holder: None,
                kind: None,
                profile,
                start,
                mask: SliceMask::of(span),
            }),
        }
    }

    pub fn release(&mut self, is_gone: impl Fn(usize) -> bool) {
        self.taken
            .retain(|taken| !taken.holder.is_some_and(&is_gone));
    }

    pub fn is_empty(&self) -> bool {
        self.taken.is_empty()
    }

    pub fn holders(&self) -> impl Iterator<Item = usize> {
        self.taken.iter().filter_map(|taken| taken.holder)
    }

    pub fn emptied(&self) -> Self {
        Self {
            is_closed: false,
            taken: Vec::new(),
            ..self.clone()
        }
    }

    /// Shows `visit` the places that as many more of a kind would get, if each took the first that is free.
    fn free_places(&self, kind: usize, mut visit: impl FnMut(Option<u32>)) {
        let (own, first) = (&self.card.kinds[kind], self.taken.first());
        let vgpus = self
            .taken
            .iter()
            .filter(|taken| taken.kind.is_some())
            .count() as u32;
        let mut left = if self.is_closed {
            0
        } else {
            self.parents.saturating_sub(vgpus)
        };
        if first.is_some_and(|first| first.profile.is_some() != own.profile.is_some()) {
            return;
        }
        let first_kind = first.and_then(|first| first.kind);
        if own.awaits_profile
            || first_kind.is_some_and(|first| self.card.kinds[first].awaits_profile)
        {
            if self.taken.iter().all(|taken| taken.kind == Some(kind)) {
                (0..left.min(own.most.saturating_sub(vgpus))).for_each(|_| visit(None));
            }
            return;
        }
        if let Some(profile) = own.profile {
            let siblings = || {
                self.taken
                    .iter()
                    .filter(|taken| taken.profile == own.profile)
            };
            for spare in siblings()
                .filter(|taken| taken.kind.is_none())
                .take(left as usize)
            {
                visit(spare.start);
                left -= 1;
            }
            let has_media = |other: ProfileKey| other.has_media && other != profile;
            let lacks_media = profile.has_media
                && self
                    .taken
                    .iter()
                    .filter_map(|taken| taken.profile)
                    .any(has_media);
            left = if lacks_media {
                0
            } else {
                left.min(own.most.saturating_sub(siblings().count() as u32))
            };
        } else if !first.map_or(self.card.mixes_sizes, |first| first.start.is_some()) {
            let is_alike = |other: usize| {
                let other = &self.card.kinds[other];
                share_equal_size_mode(
                    self.card.mixes_series,
                    (&other.id, other.mib),
                    (&own.id, own.mib),
                )
            };
            let joins = self
                .taken
                .iter()
                .filter_map(|taken| taken.kind)
                .all(is_alike);
            return (0..left.min(own.most.saturating_sub(vgpus)))
                .filter(|_| joins)
                .for_each(|_| visit(None));
        }
        let mut used = self
            .taken
            .iter()
            .fold(SliceMask::default(), |used, taken| used.with(taken.mask));
        for (start, mask) in &own.places {
            if left > 0 && !mask.overlaps(used) {
                visit(Some(*start));
                (used, left) = (used.with(*mask), left - 1);
            }
        }
    }

    /// How many more of a kind fit.
    pub fn capacity(&self, kind: usize) -> u32 {
        let mut count = 0;
        self.free_places(kind, |_| count += 1);
        count
    }

    pub(super) fn capacity_for(&self, id: &TypeId) -> u32 {
        self.card
            .kind(id)
            .filter(|kind| self.card.kinds[*kind].is_offered)
            .map_or(0, |kind| self.capacity(kind))
    }

    /// The places that there is a choice between. Only a new MIG instance can be put anywhere: the driver gives a
    /// vGPU the first free slot or instance.
    pub fn choices(&self, kind: usize) -> Vec<Option<u32>> {
        let (own, mut first) = (&self.card.kinds[kind], None);
        self.free_places(kind, |start| _ = first.get_or_insert(start));
        let is_free = |mask: SliceMask| self.taken.iter().all(|taken| !taken.mask.overlaps(mask));
        let free = || {
            own.places
                .iter()
                .filter(|(_, mask)| is_free(*mask))
                .map(|(start, _)| Some(*start))
        };
        match first {
            Some(start) if own.profile.is_some() && free().any(|free| free == start) => {
                free().collect()
            }
            _ => first.into_iter().collect(),
        }
    }

    /// Each device that would still fit counts by the square of its memory, so that large ones count most.
    pub(super) fn room(&self) -> u64 {
        let worth = |kind: usize| self.card.kinds[kind].mib.div_ceil(256).pow(2);
        self.card
            .yardsticks
            .iter()
            .map(|kind| u64::from(self.capacity(*kind)) * worth(*kind))
            .sum()
    }
}
