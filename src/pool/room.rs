//! The room on a pool's GPUs, and where a device takes the least of it. Pure.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::config::Pool;
use crate::model::{Catalogue, MigProfile, PciAddress, Series, Span, TypeId, VgpuType};

/// A bit for each memory slice, or for each framebuffer slot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Mask([u128; 2]);

impl Mask {
    const BITS: u32 = 256;

    fn of(span: Span) -> Self {
        let mut mask = Self::default();
        (span.start..span.end().min(Self::BITS))
            .for_each(|bit| mask.0[bit as usize / 128] |= 1 << (bit % 128));
        mask
    }

    fn overlaps(self, other: Self) -> bool {
        (self.0[0] & other.0[0]) | (self.0[1] & other.0[1]) != 0
    }

    fn with(self, other: Self) -> Self {
        Self([self.0[0] | other.0[0], self.0[1] | other.0[1]])
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Profile {
    id: u32,
    /// It takes the media engines, of which there is one set.
    has_media: bool,
}

impl Profile {
    fn of(profile: &MigProfile) -> Self {
        Self { id: profile.id, has_media: profile.name.suffix.starts_with("+me") }
    }
}

/// A type, as it is placed.
#[derive(Debug)]
pub struct Kind {
    pub id: TypeId,
    pub name: String,
    pub mib: u64,
    /// The pool hands it out.
    pub is_offered: bool,
    profile: Option<Profile>,
    /// It is backed by a MIG profile that the driver will list only once MIG mode is on. Until then it goes only
    /// beside its like, and gets no place.
    awaits_profile: bool,
    /// On one GPU, in MIG mode or in equal-size mode.
    most: u32,
    /// Each with its start, in that order.
    places: Vec<(u32, Mask)>,
    /// Among types with as much memory, the lowest is what a user who names none gets.
    pub(super) rank: (bool, bool, Reverse<u32>, usize),
}

fn places(spans: &[Span]) -> Vec<(u32, Mask)> {
    let mut places: Vec<_> = spans.iter().map(|span| (span.start, Mask::of(*span))).collect();
    places.sort_by_key(|(start, _)| *start);
    places
}

impl Kind {
    fn of_profile(profile: &MigProfile, is_offered: bool) -> Self {
        Self {
            id: profile.type_id(),
            name: format!("MIG {}", profile.name),
            mib: profile.memory_mib,
            is_offered: is_offered && profile.name.suffix.is_empty(),
            profile: Some(Profile::of(profile)),
            awaits_profile: false,
            most: profile.max_instances,
            places: places(&profile.placements),
            rank: Default::default(),
        }
    }

    fn of(kind: &VgpuType, catalogue: &Catalogue, pool: &Pool, most: u32) -> Self {
        let profile = catalogue.profile_under(&kind.id);
        let spans = profile.map_or(&kind.slots, |profile| &profile.placements);
        let awaits_profile =
            catalogue.profiles.is_empty() && kind.backing.is_some_and(|backing| backing.profile_id.is_some());
        // Where several share a MIG instance, the driver chooses which, and a pool could not free one.
        let can_be_placed = kind
            .backing
            .is_none_or(|backing| (profile.is_some() || awaits_profile) && backing.per_instance == 1);

        let series = Series::ALL.iter().position(|series| Some(series.letter()) == kind.series());
        Self {
            id: kind.id.clone(),
            name: kind.name.clone(),
            mib: kind.framebuffer_mib.unwrap_or(0),
            is_offered: can_be_placed && pool.offers(kind),
            profile: profile.map(Profile::of),
            awaits_profile,
            most: profile.map(|profile| profile.max_instances).or(kind.max_instances).unwrap_or(most),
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
pub struct Card {
    pub model: String,
    pub kinds: Vec<Kind>,
    /// The first time-sliced vGPU puts it in mixed-size mode.
    mixes_sizes: bool,
    mixes_series: bool,
    /// One offered kind of each shape, by which room is measured.
    yardsticks: Vec<usize>,
}

impl Card {
    /// `most` says how many of a type fit, for a driver that gives no maximum.
    pub fn new(
        model: &str,
        catalogue: &Catalogue,
        pool: &Pool,
        may_mix: bool,
        most: impl Fn(&TypeId) -> u32,
    ) -> Self {
        let kinds: Vec<Kind> =
            catalogue.types.iter().map(|kind| Kind::of(kind, catalogue, pool, most(&kind.id))).collect();
        let offered = || (0..kinds.len()).filter(|at| kinds[*at].is_offered);
        let shape = |at: usize| (kinds[at].mib, kinds[at].profile);
        let yardsticks =
            offered().filter(|at| offered().find(|first| shape(*first) == shape(*at)) == Some(*at)).collect();
        let has_slots = |kind: &VgpuType| {
            !kind.slots.is_empty() && kind.slots.iter().all(|slot| slot.end() <= Mask::BITS)
        };
        let mut sliced = offered().map(|at| &catalogue.types[at]).filter(|kind| kind.backing.is_none());
        let first = sliced.clone().next().map(|kind| kind.framebuffer_mib);
        let has_sizes = sliced.clone().any(|kind| Some(kind.framebuffer_mib) != first);
        let mixes_sizes =
            may_mix && pool.mixed_sizes && catalogue.mixes_sizes && has_sizes && sliced.all(has_slots);
        Self { model: model.to_owned(), kinds, mixes_sizes, mixes_series: catalogue.mixes_series, yardsticks }
    }

    /// Bare MIG instances, which only shares can have.
    pub fn of_profiles(model: &str, catalogue: &Catalogue, are_offered: bool) -> Self {
        let kinds: Vec<Kind> =
            catalogue.profiles.iter().map(|own| Kind::of_profile(own, are_offered)).collect();
        let yardsticks = (0..kinds.len()).filter(|at| kinds[*at].is_offered).collect();
        Self { model: model.to_owned(), kinds, yardsticks, ..Self::default() }
    }

    pub fn kind(&self, id: &TypeId) -> Option<usize> {
        self.kinds.iter().position(|kind| kind.id == *id)
    }
}

#[derive(Clone, Copy, Debug)]
struct Taken {
    /// Its place among the scheduler's holds. `None` never ends.
    holder: Option<usize>,
    /// `None` for a MIG instance with no vGPU, which the next vGPU of its profile gets.
    kind: Option<usize>,
    profile: Option<Profile>,
    start: Option<u32>,
    mask: Mask,
}

/// One GPU, with what is on it.
#[derive(Clone, Debug)]
pub struct Space {
    pub gpu: PciAddress,
    pub card: Arc<Card>,
    pub numa_node: Option<u32>,
    /// Nothing more can go on it.
    pub is_closed: bool,
    /// It has failed lately, and comes last.
    pub is_suspect: bool,
    pub mig_mode: bool,
    /// How many vGPUs it has VFs for.
    pub parents: u32,
    taken: Vec<Taken>,
}

/// Where one device goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spot {
    pub space: usize,
    pub kind: usize,
    pub start: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Want {
    /// So many of the first of these types that fits.
    Any { size: u32, types: Arc<[TypeId]> },
    /// One on each of these GPUs.
    Exact(Vec<(PciAddress, TypeId)>),
}

impl Space {
    pub fn new(gpu: PciAddress, card: Arc<Card>, parents: u32) -> Self {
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
        let Kind { profile, places, .. } = &self.card.kinds[kind];
        let mask =
            places.iter().find(|(own, _)| Some(*own) == start).map(|(_, mask)| *mask).unwrap_or_default();
        self.taken.retain(|spare| spare.kind.is_some() || (spare.profile, spare.start) != (*profile, start));
        self.taken.push(Taken { holder, kind: Some(kind), profile: *profile, start, mask });
    }

    /// A MIG instance that exists. It counts only if no device is on it.
    pub fn stand(&mut self, profile: &MigProfile, span: Span) {
        let (profile, start) = (Some(Profile::of(profile)), Some(span.start));
        if self.taken.iter().any(|taken| (taken.profile, taken.start) == (profile, start)) {
            return;
        }
        match self.taken.iter_mut().find(|taken| taken.profile == profile && taken.start.is_none()) {
            Some(unseated) => (unseated.start, unseated.mask) = (start, Mask::of(span)),
            None => self.taken.push(Taken { holder: None, kind: None, profile, start, mask: Mask::of(span) }),
        }
    }

    pub fn release(&mut self, is_gone: impl Fn(usize) -> bool) {
        self.taken.retain(|taken| !taken.holder.is_some_and(&is_gone));
    }

    pub fn holders(&self) -> impl Iterator<Item = usize> {
        self.taken.iter().filter_map(|taken| taken.holder)
    }

    pub fn emptied(&self) -> Self {
        Self { is_closed: false, taken: Vec::new(), ..self.clone() }
    }

    /// Shows `visit` the places that as many more of a kind would get, if each took the first that is free.
    fn free_places(&self, kind: usize, mut visit: impl FnMut(Option<u32>)) {
        let (own, first) = (&self.card.kinds[kind], self.taken.first());
        let vgpus = self.taken.iter().filter(|taken| taken.kind.is_some()).count() as u32;
        let mut left = if self.is_closed { 0 } else { self.parents.saturating_sub(vgpus) };
        if first.is_some_and(|first| first.profile.is_some() != own.profile.is_some()) {
            return;
        }
        let first_kind = first.and_then(|first| first.kind);
        if own.awaits_profile || first_kind.is_some_and(|first| self.card.kinds[first].awaits_profile) {
            if self.taken.iter().all(|taken| taken.kind == Some(kind)) {
                (0..left.min(own.most.saturating_sub(vgpus))).for_each(|_| visit(None));
            }
            return;
        }
        if let Some(profile) = own.profile {
            let siblings = || self.taken.iter().filter(|taken| taken.profile == own.profile);
            for spare in siblings().filter(|taken| taken.kind.is_none()).take(left as usize) {
                visit(spare.start);
                left -= 1;
            }
            let has_media = |other: Profile| other.has_media && other != profile;
            let lacks_media =
                profile.has_media && self.taken.iter().filter_map(|taken| taken.profile).any(has_media);
            left = if lacks_media { 0 } else { left.min(own.most.saturating_sub(siblings().count() as u32)) };
        } else if !first.map_or(self.card.mixes_sizes, |first| first.start.is_some()) {
            let is_alike = |other: usize| {
                other == kind || self.card.mixes_series && self.card.kinds[other].mib == own.mib
            };
            let joins = self.taken.iter().filter_map(|taken| taken.kind).all(is_alike);
            return (0..left.min(own.most.saturating_sub(vgpus))).filter(|_| joins).for_each(|_| visit(None));
        }
        let mut used = self.taken.iter().fold(Mask::default(), |used, taken| used.with(taken.mask));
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

    fn capacity_for(&self, id: &TypeId) -> u32 {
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
        let is_free = |mask: Mask| self.taken.iter().all(|taken| !taken.mask.overlaps(mask));
        let free = || own.places.iter().filter(|(_, mask)| is_free(*mask)).map(|(start, _)| Some(*start));
        match first {
            Some(start) if own.profile.is_some() && free().any(|free| free == start) => free().collect(),
            _ => first.into_iter().collect(),
        }
    }

    /// Each device that would still fit counts by the square of its memory, so that large ones count most.
    fn room(&self) -> u64 {
        let worth = |kind: usize| self.card.kinds[kind].mib.div_ceil(256).pow(2);
        self.card.yardsticks.iter().map(|kind| u64::from(self.capacity(*kind)) * worth(*kind)).sum()
    }
}

/// Whether one more spot is allowed.
pub type Filter<'a> = &'a dyn Fn(&Spot) -> bool;

/// Adds one device where it costs the least room, and gives that cost.
fn place_one(spaces: &mut [Space], id: &TypeId, is_allowed: Filter<'_>) -> Option<((bool, u64), Spot)> {
    let mut best: Option<((bool, u64), Spot)> = None;
    for (at, space) in spaces.iter().enumerate() {
        let Some(kind) = space.card.kind(id).filter(|kind| space.card.kinds[*kind].is_offered) else {
            continue;
        };
        let spots = space.choices(kind).into_iter().map(|start| Spot { space: at, kind, start });
        let mut before = None;
        for spot in spots.filter(is_allowed) {
            let mut trial = space.clone();
            trial.take(None, kind, spot.start);
            let lost = before.get_or_insert_with(|| space.room()).saturating_sub(trial.room());
            // It only breaks a tie. Any client of the GPU can make a change of mode fail.
            let changes_mode =
                space.taken.is_empty() && space.mig_mode != space.card.kinds[kind].profile.is_some();
            let cost = (space.is_suspect, 2 * lost + u64::from(changes_mode));
            best = best.filter(|(least, _)| *least <= cost).or(Some((cost, spot)));
        }
    }
    best.inspect(|(_, spot)| spaces[spot.space].take(None, spot.kind, spot.start))
}

fn place_all(
    spaces: &[Space],
    id: &TypeId,
    size: u32,
    is_allowed: Filter<'_>,
) -> Option<((bool, u64), Vec<Spot>)> {
    let (mut trial, mut total, mut spots) = (spaces.to_vec(), (false, 0), Vec::new());
    for _ in 0..size {
        let ((is_suspect, cost), spot) = place_one(&mut trial, id, is_allowed)?;
        total = (total.0 || is_suspect, total.1 + cost);
        spots.push(spot);
    }
    Some((total, spots))
}

pub fn fits(spaces: &[Space], want: &Want) -> bool {
    match want {
        Want::Any { size, types } => {
            types.iter().any(|id| spaces.iter().map(|space| space.capacity_for(id)).sum::<u32>() >= *size)
        }
        Want::Exact(_) => place(spaces, want, &|_| true).is_some(),
    }
}

/// All of it or nothing, and on one NUMA node if there is one with room.
pub fn place(spaces: &[Space], want: &Want, is_allowed: Filter<'_>) -> Option<Vec<Spot>> {
    let (size, types) = match want {
        Want::Any { size, types } => (*size, types),
        Want::Exact(devices) => return place_exactly(spaces, devices, is_allowed),
    };
    types.iter().find_map(|id| {
        let capacities: Vec<u32> = spaces.iter().map(|space| space.capacity_for(id)).collect();
        Some(()).filter(|()| capacities.iter().sum::<u32>() >= size)?;
        let mut nodes: Vec<u32> =
            spaces.iter().filter_map(|space| space.numa_node).filter(|_| size > 1).collect();
        nodes.sort_unstable();
        nodes.dedup();
        let on_node = |node| {
            place_all(spaces, id, size, &|spot| {
                spaces[spot.space].numa_node == Some(node) && is_allowed(spot)
            })
        };
        let near = nodes.into_iter().filter_map(on_node).min_by_key(|(cost, _)| *cost);
        let (_, mut spots) = near.or_else(|| place_all(spaces, id, size, is_allowed))?;
        spots.sort_by_key(|spot| (spaces[spot.space].numa_node, spot.space));
        Some(spots)
    })
}

/// The largest are placed first, and the spots are in the order asked for.
fn place_exactly(
    spaces: &[Space],
    devices: &[(PciAddress, TypeId)],
    is_allowed: Filter<'_>,
) -> Option<Vec<Spot>> {
    let mib = |id: &TypeId| spaces.iter().find_map(|space| Some(space.card.kinds[space.card.kind(id)?].mib));
    let (mut trial, mut order, mut spots) =
        (spaces.to_vec(), Vec::from_iter(0..devices.len()), vec![None; devices.len()]);
    order.sort_by_key(|at| Reverse(mib(&devices[*at].1)));
    for at in order {
        let (gpu, id) = &devices[at];
        spots[at] =
            Some(place_one(&mut trial, id, &|spot| spaces[spot.space].gpu == *gpu && is_allowed(spot))?.1);
    }
    spots.into_iter().collect()
}

pub fn occupy(spaces: &mut [Space], holder: Option<usize>, spots: &[Spot]) {
    spots.iter().for_each(|spot| spaces[spot.space].take(holder, spot.kind, spot.start));
}

/// Whether the two could not both be had.
pub fn clash(spaces: &[Space], a: &Spot, b: &Spot) -> bool {
    let mask = |spot: &Spot| {
        let kind = &spaces[spot.space].card.kinds[spot.kind];
        kind.profile
            .and(kind.places.iter().find(|(start, _)| Some(*start) == spot.start))
            .map(|(_, mask)| *mask)
    };
    a.space == b.space && mask(a).zip(mask(b)).is_none_or(|(a, b)| a.overlaps(b))
}
