//! Whether a demand fits on a GPU at all, and how much more would.

use super::Situation;
use super::demand::{Demand, Shape};
use super::slots;
use crate::model::{Catalogue, Gpu, MigProfile, Policy, Problem, Span, VgpuType, packings};

/// Every arrangement of the shapes, which must be sorted. Each lists one span for each shape.
pub(super) fn arrangements(shapes: &[Shape], catalogue: &Catalogue) -> Vec<Vec<Span>> {
    let mut items = Vec::new();
    for shape in shapes {
        let count = shapes.iter().filter(|other| other.profile == shape.profile).count();
        match catalogue.profile(&shape.profile) {
            Some(profile) if count <= profile.max_instances as usize => {
                items.push((shape, profile.placements.as_slice()))
            }
            _ => return Vec::new(),
        }
    }
    // The driver does not say whether two profiles want the same media engines. There is one set.
    let with_media =
        shapes.iter().filter(|shape| shape.profile.suffix.starts_with("+me")).map(|shape| &shape.profile);
    let media: Vec<_> = with_media.collect();
    if media.windows(2).any(|pair| pair[0] != pair[1]) { Vec::new() } else { packings(&items) }
}

fn types<'a>(demand: &Demand, catalogue: &'a Catalogue) -> Option<Vec<&'a VgpuType>> {
    demand.vgpus.iter().map(|wanted| catalogue.vgpu_type(&wanted.type_id)).collect()
}

/// Whether the vGPUs fit with mixed-size mode off. A limit that the driver does not give is its to enforce.
pub(super) fn fits_equal(demand: &Demand, gpu: &Gpu, catalogue: &Catalogue) -> bool {
    let Some(types) = types(demand, catalogue) else { return false };
    let alike = |a: &VgpuType, b: &VgpuType| {
        a.id == b.id || catalogue.mixes_series && a.framebuffer_mib == b.framebuffer_mib
    };
    let within = |kind: &VgpuType, count: usize| kind.max_instances.is_none_or(|max| count <= max as usize);
    if demand.mig_mode || !gpu.id.is_nvidia() {
        return types
            .iter()
            .all(|kind| within(kind, types.iter().filter(|other| other.id == kind.id).count()));
    }
    types.iter().all(|kind| alike(kind, types[0]) && within(kind, types.len()))
}

pub(super) fn fits_mixed(demand: &Demand, catalogue: &Catalogue) -> bool {
    let fixed_share = demand.scheduler.is_some_and(|scheduler| scheduler.policy == Policy::FixedShare);
    let possible = catalogue.mixes_sizes && !demand.mig_mode && !fixed_share;
    possible && types(demand, catalogue).is_some_and(|types| slots::pack(&types, &[], catalogue).is_some())
}

/// Whether the demand fits on the GPU once that has been emptied.
pub(super) fn fits(demand: &Demand, gpu: &Gpu, catalogue: &Catalogue) -> bool {
    let Some(types) = types(demand, catalogue) else { return false };
    let mut shapes = demand.shapes.clone();
    shapes.sort();
    let mut vfs: Vec<_> = demand.vgpus.iter().filter_map(|wanted| wanted.vf).collect();
    vfs.sort();
    let parents_suffice = match catalogue.sriov {
        true => types.len() <= gpu.total_vfs.into() && vfs.last().is_none_or(|vf| vf.0 < gpu.total_vfs),
        false => vfs.is_empty() && !demand.vfs,
    };
    parents_suffice
        && vfs.windows(2).all(|pair| pair[0] != pair[1])
        && (catalogue.mig_capable || !demand.mig_mode)
        && types.iter().all(|kind| kind.backing.is_some() == demand.mig_mode)
        && demand
            .instances_needed(catalogue)
            .iter()
            .all(|(profile, count)| demand.count_of(profile) >= *count)
        && (catalogue.profiles.is_empty() || !arrangements(&shapes, catalogue).is_empty())
        && (fits_equal(demand, gpu, catalogue) || fits_mixed(demand, catalogue))
}

pub(super) fn unfit(situation: &Situation<'_>) -> Problem {
    let message = format!("the layout does not fit on {}", situation.gpu.address);
    Problem::failed("does-not-fit", message, "`vgpuctl types` shows what its driver offers")
}

/// How many of `allowed`, which are all of one size, can be added beside `taken`.
fn free_spans(allowed: &[Span], mut taken: Vec<Span>) -> u32 {
    let mut allowed = allowed.to_vec();
    allowed.sort();
    let mut count = 0;
    for span in allowed {
        if !taken.iter().any(|other| other.overlaps(span)) {
            taken.push(span);
            count += 1;
        }
    }
    count
}

fn count(items: impl Iterator) -> u32 {
    u32::try_from(items.count()).unwrap_or(u32::MAX)
}

/// How many more MIG instances of a profile fit, with nothing removed.
pub fn room_for_profile(gpu: &Gpu, profile: &MigProfile) -> u32 {
    if !gpu.mig_mode && !gpu.vgpus.is_empty() {
        return 0;
    }
    let standing = || gpu.mig_instances.iter().map(|live| &live.instance);
    let has_media = |suffix: &str| suffix.starts_with("+me");
    if has_media(profile.name.suffix)
        && standing().any(|i| has_media(i.profile.suffix) && i.profile != profile.name)
    {
        return 0;
    }
    let left = profile.max_instances.saturating_sub(count(standing().filter(|i| i.profile == profile.name)));
    free_spans(&profile.placements, standing().map(|instance| instance.span).collect()).min(left)
}

/// How many more vGPUs of a type fit, with nothing removed. `available_instances` cannot tell: it
/// is 0 or 1 on each VF, and too low in mixed-size mode.
pub fn room_for_type(gpu: &Gpu, catalogue: &Catalogue, kind: &VgpuType) -> u32 {
    if !gpu.id.is_nvidia() {
        return gpu.available.get(&kind.id).copied().unwrap_or(0);
    }
    let present =
        || gpu.vgpus.iter().filter_map(|live| catalogue.vgpu_type(&live.type_id).map(|kind| (live, kind)));
    let max = kind.max_instances.unwrap_or(0);
    let room = match (kind.backing, catalogue.profile_under(&kind.id)) {
        (Some(backing), Some(profile)) => {
            let standing =
                count(gpu.mig_instances.iter().filter(|live| live.instance.profile == profile.name));
            let seated =
                count(present().filter(|(_, other)| catalogue.profile_under(&other.id) == Some(profile)));
            (standing + room_for_profile(gpu, profile))
                .saturating_mul(backing.per_instance)
                .saturating_sub(seated)
        }
        _ if gpu.vgpus.is_empty() && gpu.mig_instances.is_empty() => max,
        _ if gpu.mig_mode || kind.backing.is_some() => 0,
        _ if gpu.mixed_size => {
            let size = |kind: &VgpuType| kind.slots.first().map_or(0, |slot| slot.size);
            let taken: Option<Vec<Span>> =
                present().map(|(live, kind)| Some(Span { start: live.start?, size: size(kind) })).collect();
            taken.map_or_else(
                || {
                    let mut types: Vec<&VgpuType> = present().map(|(_, kind)| kind).collect();
                    count((0..max).take_while(|_| {
                        types.push(kind);
                        slots::pack(&types, &[], catalogue).is_some()
                    }))
                },
                |taken| free_spans(&kind.slots, taken),
            )
        }
        _ if present().all(|(_, o)| {
            o.id == kind.id || catalogue.mixes_series && o.framebuffer_mib == kind.framebuffer_mib
        }) =>
        {
            max.saturating_sub(count(gpu.vgpus.iter()))
        }
        _ => 0,
    };
    if catalogue.sriov {
        room.min(u32::from(gpu.total_vfs).saturating_sub(count(gpu.vgpus.iter())))
    } else {
        room
    }
}
