//! One GPU with what is on it, and how much more fits.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::DevicePlacement;
use crate::capacity::placeable_types::{MigProfileKey, SliceMask};
use crate::capacity::{PlaceableTypes, share_equal_size_mode};
use crate::model::{MigProfile, PciAddress, SliceRange, VgpuTypeId};

/// A device or an empty MIG instance, and the slices that it covers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct OccupiedSlices {
    /// This is the index of the scheduler's hold that has the place. A place without one is never freed.
    hold_index: Option<usize>,
    /// The type is `None` for a MIG instance with no vGPU, which the next vGPU of its profile gets.
    type_index: Option<usize>,
    profile: Option<MigProfileKey>,
    start: Option<u32>,
    mask: SliceMask,
}

/// One GPU, with what is on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuCapacity {
    pub address: PciAddress,
    /// In a cluster, each host has a number of its own.
    #[serde(skip)]
    pub host_index: usize,
    #[serde(skip)]
    pub placeable: Arc<PlaceableTypes>,
    pub numa_node: Option<u32>,
    /// Nothing more can go on the GPU.
    pub is_closed: bool,
    /// The GPU has failed lately, so it is chosen last.
    pub is_suspect: bool,
    pub mig_mode: bool,
    /// The GPU has VFs for this many vGPUs.
    pub max_vgpus: u32,
    occupied: Vec<OccupiedSlices>,
}

impl GpuCapacity {
    pub fn new(address: PciAddress, placeable: Arc<PlaceableTypes>, max_vgpus: u32) -> Self {
        Self {
            address,
            host_index: 0,
            placeable,
            numa_node: None,
            is_closed: false,
            is_suspect: false,
            mig_mode: false,
            max_vgpus,
            occupied: Vec::new(),
        }
    }

    /// Adds a device, which takes over the empty MIG instance at `start` if there is one.
    pub fn add_device(&mut self, hold_index: Option<usize>, type_index: usize, start: Option<u32>) {
        let placeable = &self.placeable.types[type_index];
        let profile = placeable.profile;
        self.occupied.retain(|place| {
            place.type_index.is_some() || (place.profile, place.start) != (profile, start)
        });
        self.occupied.push(OccupiedSlices {
            hold_index,
            type_index: Some(type_index),
            profile,
            start,
            mask: placeable.mask_at(start).unwrap_or_default(),
        });
    }

    /// Notes a MIG instance that exists. It takes room of its own only if no device is on it.
    pub fn add_mig_instance(&mut self, profile: &MigProfile, span: SliceRange) {
        let profile = Some(MigProfileKey::of(profile));
        let start = Some(span.start);
        let mask = SliceMask::of(span);
        if self
            .occupied
            .iter()
            .any(|place| (place.profile, place.start) == (profile, start))
        {
            return;
        }
        match self
            .occupied
            .iter_mut()
            .find(|place| place.profile == profile && place.start.is_none())
        {
            Some(unplaced) => {
                unplaced.start = start;
                unplaced.mask = mask;
            }
            None => self.occupied.push(OccupiedSlices {
                hold_index: None,
                type_index: None,
                profile,
                start,
                mask,
            }),
        }
    }

    /// Frees the devices of the holds for whose index `is_gone` is true.
    pub fn release(&mut self, is_gone: impl Fn(usize) -> bool) {
        self.occupied
            .retain(|place| !place.hold_index.is_some_and(&is_gone));
    }

    /// Gives each hold another index. One that gets none is never freed.
    pub fn renumber_holds(&mut self, new_index: impl Fn(usize) -> Option<usize>) {
        for place in &mut self.occupied {
            place.hold_index = place.hold_index.and_then(&new_index);
        }
    }

    /// Says whether a GPU that another host has described could be a real one.
    pub(super) fn is_consistent(&self) -> bool {
        let types = &self.placeable.types;
        let of_places = self.occupied.iter().filter_map(|place| place.type_index);
        let mut indexes = of_places.chain(self.placeable.representatives.iter().copied());
        indexes.all(|index| index < types.len())
            && types.iter().all(|placeable| {
                placeable.max_instances.max(placeable.per_instance) <= 1024
                    && placeable.memory_mib < 1 << 24
            })
    }

    pub fn is_empty(&self) -> bool {
        self.occupied.is_empty()
    }

    /// Says whether something on the GPU belongs to none of the pool's partitions.
    pub fn has_foreign_devices(&self) -> bool {
        self.occupied.iter().any(|place| place.hold_index.is_none())
    }

    pub fn hold_indexes(&self) -> impl Iterator<Item = usize> {
        self.occupied.iter().filter_map(|place| place.hold_index)
    }

    pub fn emptied(&self) -> Self {
        Self {
            is_closed: false,
            occupied: Vec::new(),
            ..self.clone()
        }
    }

    /// Calls `visit` with the start of each further device of a type that fits, if each took the first free place.
    fn visit_free_places(&self, type_index: usize, mut visit: impl FnMut(Option<u32>)) {
        let wanted = &self.placeable.types[type_index];
        let first = self.occupied.first();
        let mixes_mig_and_time_slicing =
            first.is_some_and(|first| first.profile.is_some() != wanted.profile.is_some());
        if self.is_closed || mixes_mig_and_time_slicing {
            return;
        }
        let vgpu_types = || self.occupied.iter().filter_map(|place| place.type_index);
        let vgpu_count = vgpu_types().count() as u32;
        let mut remaining = self.max_vgpus.saturating_sub(vgpu_count);
        let remaining_without_places =
            remaining.min(wanted.max_instances.saturating_sub(vgpu_count));

        let first_type = first.and_then(|first| first.type_index);
        if wanted.awaits_profile
            || first_type.is_some_and(|first| self.placeable.types[first].awaits_profile)
        {
            if self
                .occupied
                .iter()
                .all(|place| place.type_index == Some(type_index))
            {
                for _ in 0..remaining_without_places {
                    visit(None);
                }
            }
            return;
        }
        let is_mixed_size = first.map_or(self.placeable.mixes_sizes, |first| first.start.is_some());
        if let Some(profile) = wanted.profile {
            let mut instance_count = 0;
            for (start, room) in self.instances_with_room(type_index) {
                instance_count += 1;
                for _ in 0..room.min(remaining) {
                    visit(start);
                    remaining -= 1;
                }
            }
            let mut profiles = self.occupied.iter().filter_map(|place| place.profile);
            if profile.has_media && profiles.any(|other| other.has_media && other != profile) {
                return;
            }
            let new_instances = wanted.max_instances.saturating_sub(instance_count);
            remaining = remaining.min(new_instances.saturating_mul(wanted.per_instance));
        } else if !is_mixed_size {
            let is_compatible = |other: usize| {
                let other = &self.placeable.types[other];
                share_equal_size_mode(
                    self.placeable.mixes_series,
                    (&other.id, other.memory_mib),
                    (&wanted.id, wanted.memory_mib),
                )
            };
            if vgpu_types().all(is_compatible) {
                for _ in 0..remaining_without_places {
                    visit(None);
                }
            }
            return;
        }
        let mut used = self.used_slices();
        for (start, mask) in &wanted.places {
            if remaining > 0 && !mask.overlaps(used) {
                for _ in 0..wanted.per_instance.min(remaining) {
                    visit(Some(*start));
                    remaining -= 1;
                }
                used = used.with(*mask);
            }
        }
    }

    /// Gives the start of each MIG instance of a type's profile, and how many more of that type it takes. Only devices of
    /// one size share an instance.
    fn instances_with_room(&self, type_index: usize) -> impl Iterator<Item = (Option<u32>, u32)> {
        let types = &self.placeable.types;
        let wanted = &types[type_index];
        let places = self.occupied.iter().enumerate();
        let of_profile = places.filter(move |(_, place)| place.profile == wanted.profile);
        of_profile.filter_map(move |(position, place)| {
            let Some(present) = place.type_index.map(|index| &types[index]) else {
                return Some((place.start, wanted.per_instance));
            };
            if present.per_instance == 1 || place.start.is_none() {
                return Some((place.start, 0));
            }
            let is_beside = |other: &OccupiedSlices| other.start == place.start;
            if self.occupied[..position].iter().any(is_beside) {
                return None;
            }
            let count = self
                .occupied
                .iter()
                .filter(|other| is_beside(other))
                .count() as u32;
            let room = if present.memory_mib == wanted.memory_mib {
                wanted.per_instance.saturating_sub(count)
            } else {
                0
            };
            Some((place.start, room))
        })
    }

    fn used_slices(&self) -> SliceMask {
        self.occupied
            .iter()
            .fold(SliceMask::default(), |used, place| used.with(place.mask))
    }

    /// Counts how many more devices of a type fit.
    pub fn capacity(&self, type_index: usize) -> u32 {
        let mut count = 0;
        self.visit_free_places(type_index, |_| count += 1);
        count
    }

    pub fn offered_index(&self, id: &VgpuTypeId) -> Option<usize> {
        self.placeable
            .index_of(id)
            .filter(|index| self.placeable.types[*index].is_offered)
    }

    /// Counts how many more devices of a type fit, which is none unless the pool offers the type.
    pub(super) fn offered_capacity(&self, id: &VgpuTypeId) -> u32 {
        self.offered_index(id)
            .map_or(0, |index| self.capacity(index))
    }

    /// Gives the starts that there is a choice between. Only a new MIG instance can be put anywhere: the driver gives a
    /// vGPU the first free slot or instance.
    pub fn possible_starts(&self, type_index: usize) -> Vec<Option<u32>> {
        let wanted = &self.placeable.types[type_index];
        let mut first = None;
        self.visit_free_places(type_index, |start| _ = first.get_or_insert(start));
        let Some(first) = first else {
            return Vec::new();
        };
        let used = self.used_slices();
        let free = || {
            wanted
                .places
                .iter()
                .filter(|(_, mask)| !mask.overlaps(used))
                .map(|(start, _)| Some(*start))
        };
        if wanted.profile.is_some() && free().any(|free| free == first) {
            free().collect()
        } else {
            vec![first]
        }
    }

    /// Gives the placement that a device gets now, if there is room for it as it was planned earlier. Only a MIG
    /// instance of its own keeps its start, since the driver chooses every other.
    pub fn confirm(&self, planned: DevicePlacement) -> Option<DevicePlacement> {
        let starts = self.possible_starts(planned.type_index);
        if starts.contains(&planned.start) {
            return Some(planned);
        }
        let device_type = &self.placeable.types[planned.type_index];
        if device_type.profile.is_some() && device_type.per_instance == 1 && planned.start.is_some()
        {
            return None;
        }
        Some(DevicePlacement {
            start: *starts.first()?,
            ..planned
        })
    }

    /// Lets at most `count` more devices onto the GPU.
    pub fn limit_new_devices(&mut self, count: u32) {
        let present = self
            .occupied
            .iter()
            .filter_map(|place| place.type_index)
            .count() as u32;
        self.max_vgpus = self.max_vgpus.min(present + count);
    }

    /// Scores the free room. Each device that would still fit counts by the square of its memory, so large ones count most.
    pub(super) fn free_room_score(&self) -> u64 {
        let worth = |type_index: usize| {
            self.placeable.types[type_index]
                .memory_mib
                .div_ceil(256)
                .pow(2)
        };
        self.placeable
            .representatives
            .iter()
            .map(|type_index| u64::from(self.capacity(*type_index)) * worth(*type_index))
            .sum()
    }
}
