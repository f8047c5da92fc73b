//! The types that one GPU can be cut into, in the form in which they are placed.

use std::cmp::Reverse;

use crate::capacity::takes_media_engines;
use crate::model::{MigProfile, Series, SliceRange, TypeCatalogue, TypeId, VgpuType};

/// A bit for each memory slice, or for each framebuffer slot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct SliceMask([u128; 2]);

impl SliceMask {
    pub(super) const BITS: u32 = 256;

    pub(super) fn of(span: SliceRange) -> Self {
        let mut mask = Self::default();
        (span.start..span.end().min(Self::BITS))
            .for_each(|bit| mask.0[bit as usize / 128] |= 1 << (bit % 128));
        mask
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        (self.0[0] & other.0[0]) | (self.0[1] & other.0[1]) != 0
    }

    pub(super) fn with(self, other: Self) -> Self {
        Self([self.0[0] | other.0[0], self.0[1] | other.0[1]])
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ProfileKey {
    id: u32,
    /// It takes the media engines, of which there is one set.
    pub(super) has_media: bool,
}

impl ProfileKey {
    pub(super) fn of(profile: &MigProfile) -> Self {
        Self {
            id: profile.id,
            has_media: takes_media_engines(&profile.name),
        }
    }
}

/// A type, as it is placed.
#[derive(Debug)]
pub struct PlaceableType {
    pub id: TypeId,
    pub name: String,
    pub mib: u64,
    /// The pool hands it out.
    pub is_offered: bool,
    pub(super) profile: Option<ProfileKey>,
    /// It is backed by a MIG profile that the driver will list only once MIG mode is on. Until then it goes only
    /// beside its like, and gets no place.
    pub(super) awaits_profile: bool,
    /// On one GPU, in MIG mode or in equal-size mode.
    pub(super) most: u32,
    /// Each with its start, in that order.
    pub(super) places: Vec<(u32, SliceMask)>,
    /// Among types with as much memory, the lowest is what a user who names none gets.
    pub rank: (bool, bool, Reverse<u32>, usize),
}

fn places(spans: &[SliceRange]) -> Vec<(u32, SliceMask)> {
    let mut places: Vec<_> = spans
        .iter()
        .map(|span| (span.start, SliceMask::of(*span)))
        .collect();
    places.sort_by_key(|(start, _)| *start);
    places
}

impl PlaceableType {
    pub(super) fn of_profile(profile: &MigProfile, is_offered: bool) -> Self {
        Self {
            id: profile.type_id(),
            name: format!("MIG {}", profile.name),
            mib: profile.memory_mib,
            is_offered: is_offered && profile.name.suffix.is_empty(),
            profile: Some(ProfileKey::of(profile)),
            awaits_profile: false,
            most: profile.max_instances,
            places: places(&profile.placements),
            rank: Default::default(),
        }
    }

    pub(super) fn of(
        kind: &VgpuType,
        catalogue: &TypeCatalogue,
        is_offered: bool,
        most: u32,
    ) -> Self {
        let profile = catalogue.profile_under(&kind.id);
        let spans = profile.map_or(&kind.slots, |profile| &profile.placements);
        let awaits_profile = catalogue.profiles.is_empty()
            && kind
                .backing
                .is_some_and(|backing| backing.profile_id.is_some());
        // Where several share a MIG instance, the driver chooses which, and a pool could not free one.
        let can_be_placed = kind.backing.is_none_or(|backing| {
            (profile.is_some() || awaits_profile) && backing.per_instance == 1
        });

        let series = Series::ALL
            .iter()
            .position(|series| Some(series.letter()) == kind.series());
        Self {
            id: kind.id.clone(),
            name: kind.name.clone(),
            mib: kind.framebuffer_mib.unwrap_or(0),
            is_offered: can_be_placed && is_offered,
            profile: profile.map(ProfileKey::of),
            awaits_profile,
            most: profile
                .map(|profile| profile.max_instances)
                .or(kind.max_instances)
                .unwrap_or(most),
            places: places(spans),
            rank: (
                kind.backing.is_some(),
                profile.is_some_and(|profile| !profile.name.suffix.is_empty()),
                Reverse(profile.map_or(0, |profile| profile.name.slices)),
                series.unwrap_or(Series::ALL.len()),
            ),
        }
    }
}

/// What a pool can cut one GPU into.
#[derive(Debug, Default)]
pub struct PlaceableTypes {
    pub model: String,
    pub kinds: Vec<PlaceableType>,
    /// The first time-sliced vGPU puts it in mixed-size mode.
    pub(super) mixes_sizes: bool,
    pub(super) mixes_series: bool,
    /// One offered kind of each shape, by which room is measured.
    pub(super) yardsticks: Vec<usize>,
}

impl PlaceableTypes {
    /// `most` says how many of a type fit, for a driver that gives no maximum.
    pub fn new(
        model: &str,
        catalogue: &TypeCatalogue,
        offers: impl Fn(&VgpuType) -> bool,
        may_mix: bool,
        most: impl Fn(&TypeId) -> u32,
    ) -> Self {
        let kinds: Vec<PlaceableType> = catalogue
            .types
            .iter()
            .map(|kind| PlaceableType::of(kind, catalogue, offers(kind), most(&kind.id)))
            .collect();
        let offered = || (0..kinds.len()).filter(|at| kinds[*at].is_offered);
        let shape = |at: usize| (kinds[at].mib, kinds[at].profile);
        let yardsticks = offered()
            .filter(|at| offered().find(|first| shape(*first) == shape(*at)) == Some(*at))
            .collect();
        let has_slots = |kind: &VgpuType| {
            !kind.slots.is_empty() && kind.slots.iter().all(|slot| slot.end() <= SliceMask::BITS)
        };
        let mut sliced = offered()
            .map(|at| &catalogue.types[at])
            .filter(|kind| kind.backing.is_none());
        let first = sliced.clone().next().map(|kind| kind.framebuffer_mib);
        let has_sizes = sliced
            .clone()
            .any(|kind| Some(kind.framebuffer_mib) != first);
        let mixes_sizes = may_mix && catalogue.mixes_sizes && has_sizes && sliced.all(has_slots);
        Self {
            model: model.to_owned(),
            kinds,
            mixes_sizes,
            mixes_series: catalogue.mixes_series,
            yardsticks,
        }
    }

    /// Bare MIG instances, which only shares can have.
    pub fn of_profiles(model: &str, catalogue: &TypeCatalogue, are_offered: bool) -> Self {
        let kinds: Vec<PlaceableType> = catalogue
            .profiles
            .iter()
            .map(|own| PlaceableType::of_profile(own, are_offered))
            .collect();
        let yardsticks = (0..kinds.len())
            .filter(|at| kinds[*at].is_offered)
            .collect();
        Self {
            model: model.to_owned(),
            kinds,
            yardsticks,
            ..Self::default()
        }
    }

    pub fn kind(&self, id: &TypeId) -> Option<usize> {
        self.kinds.iter().position(|kind| kind.id == *id)
    }
}
