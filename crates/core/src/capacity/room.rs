//! How many more devices of one kind fit on an observed GPU, with nothing removed.

use std::sync::Arc;

use super::{GpuCapacity, PlaceableTypes};
use crate::model::{Gpu, MigProfile, TypeCatalogue, VgpuType};
use crate::plan::slots;

fn count(items: impl Iterator) -> u32 {
    u32::try_from(items.count()).unwrap_or(u32::MAX)
}

pub fn room_for_profile(gpu: &Gpu, catalogue: &TypeCatalogue, profile: &MigProfile) -> u32 {
    if !gpu.mig_mode && !gpu.vgpus.is_empty() {
        return 0;
    }
    let mut space = GpuCapacity::new(
        gpu.address,
        Arc::new(PlaceableTypes::of_profiles("", catalogue, false)),
        u32::MAX,
    );
    for live in &gpu.mig_instances {
        match space
            .card
            .kind(&crate::model::TypeId::of_profile(&live.instance.profile))
        {
            Some(kind) => space.take(None, kind, Some(live.instance.span.start)),
            None => space.is_closed = true,
        }
    }
    space
        .card
        .kind(&profile.type_id())
        .map_or(0, |kind| space.capacity(kind))
}

/// The driver's `available_instances` cannot tell this: it is 0 or 1 on each VF, and too low in mixed-size mode.
pub fn room_for_type(gpu: &Gpu, catalogue: &TypeCatalogue, kind: &VgpuType) -> u32 {
    if !gpu.capabilities.has_size_rules {
        return gpu.available.get(&kind.id).copied().unwrap_or(0);
    }
    let room = match (kind.backing, catalogue.profile_under(&kind.id)) {
        (Some(backing), Some(profile)) => {
            let existing = gpu
                .mig_instances
                .iter()
                .filter(|live| live.instance.profile == profile.name);
            let vgpus = gpu
                .vgpus
                .iter()
                .filter(|live| catalogue.profile_under(&live.type_id) == Some(profile));
            let instances = count(existing) + room_for_profile(gpu, catalogue, profile);
            instances
                .saturating_mul(backing.per_instance)
                .saturating_sub(count(vgpus))
        }
        _ if gpu.vgpus.is_empty() && gpu.mig_instances.is_empty() => {
            kind.max_instances.unwrap_or(0)
        }
        _ if gpu.mig_mode || kind.backing.is_some() => 0,
        _ => room_for_time_sliced(gpu, catalogue, kind),
    };
    if catalogue.sriov {
        room.min(u32::from(gpu.total_vfs).saturating_sub(count(gpu.vgpus.iter())))
    } else {
        room
    }
}

fn room_for_time_sliced(gpu: &Gpu, catalogue: &TypeCatalogue, kind: &VgpuType) -> u32 {
    // A vGPU whose slot is not known may be in any, so the best packing counts.
    if gpu.mixed_size && gpu.vgpus.iter().any(|live| live.start.is_none()) {
        let mut types: Vec<&VgpuType> = gpu
            .vgpus
            .iter()
            .filter_map(|live| catalogue.vgpu_type(&live.type_id))
            .collect();
        return count((0..kind.max_instances.unwrap_or(0)).take_while(|_| {
            types.push(kind);
            slots::pack(&types, &[], catalogue).is_some()
        }));
    }
    let mut space = GpuCapacity::new(
        gpu.address,
        Arc::new(PlaceableTypes::new("", catalogue, |_| false, false, |_| 0)),
        u32::MAX,
    );
    for live in &gpu.vgpus {
        match space.card.kind(&live.type_id) {
            Some(kind) => space.take(None, kind, live.start),
            None => space.is_closed = true,
        }
    }
    space
        .card
        .kind(&kind.id)
        .map_or(0, |kind| space.capacity(kind))
}
