//! Whether a demand fits on a GPU in any arrangement, by the rules in `capacity`.

use super::demand::{Demand, Shape};
use super::{PlannerInput, slots};
use crate::capacity::{share_equal_size_mode, takes_media_engines};
use crate::model::{
    Gpu, Problem, ProblemCode, SchedulerPolicy, SliceRange, TypeCatalogue, VgpuType, packings,
};

/// Every arrangement of the shapes, which must be sorted. Each lists one span for each shape.
pub(super) fn arrangements(shapes: &[Shape], catalogue: &TypeCatalogue) -> Vec<Vec<SliceRange>> {
    let mut items = Vec::new();
    for shape in shapes {
        let count = shapes
            .iter()
            .filter(|other| other.profile == shape.profile)
            .count();
        match catalogue.profile(&shape.profile) {
            Some(profile) if count <= profile.max_instances as usize => {
                items.push((shape, profile.placements.as_slice()))
            }
            _ => return Vec::new(),
        }
    }
    let with_media = shapes
        .iter()
        .filter(|shape| takes_media_engines(&shape.profile))
        .map(|shape| &shape.profile);
    let media: Vec<_> = with_media.collect();
    if media.windows(2).any(|pair| pair[0] != pair[1]) {
        Vec::new()
    } else {
        packings(&items)
    }
}

fn types<'a>(demand: &Demand, catalogue: &'a TypeCatalogue) -> Option<Vec<&'a VgpuType>> {
    demand
        .vgpus
        .iter()
        .map(|wanted| catalogue.vgpu_type(&wanted.type_id))
        .collect()
}

/// Whether the vGPUs fit with mixed-size mode off. A limit that the driver does not give is its to enforce.
pub(super) fn fits_equal(demand: &Demand, gpu: &Gpu, catalogue: &TypeCatalogue) -> bool {
    let Some(types) = types(demand, catalogue) else {
        return false;
    };
    let alike = |a: &VgpuType, b: &VgpuType| {
        share_equal_size_mode(
            catalogue.mixes_series,
            (&a.id, a.framebuffer_mib),
            (&b.id, b.framebuffer_mib),
        )
    };
    let within =
        |kind: &VgpuType, count: usize| kind.max_instances.is_none_or(|max| count <= max as usize);
    if demand.mig_mode || !gpu.capabilities.has_size_rules {
        return types.iter().all(|kind| {
            within(
                kind,
                types.iter().filter(|other| other.id == kind.id).count(),
            )
        });
    }
    types
        .iter()
        .all(|kind| alike(kind, types[0]) && within(kind, types.len()))
}

pub(super) fn fits_mixed(demand: &Demand, catalogue: &TypeCatalogue) -> bool {
    let fixed_share = demand
        .scheduler
        .is_some_and(|scheduler| scheduler.policy == SchedulerPolicy::FixedShare);
    let possible = catalogue.mixes_sizes && !demand.mig_mode && !fixed_share;
    possible
        && types(demand, catalogue)
            .is_some_and(|types| slots::pack(&types, &[], catalogue).is_some())
}

/// Whether the demand fits on the GPU once that has been emptied.
pub(super) fn fits(demand: &Demand, gpu: &Gpu, catalogue: &TypeCatalogue) -> bool {
    let Some(types) = types(demand, catalogue) else {
        return false;
    };
    let mut shapes = demand.shapes.clone();
    shapes.sort();
    let mut vfs: Vec<_> = demand.vgpus.iter().filter_map(|wanted| wanted.vf).collect();
    vfs.sort();
    let parents_suffice = match catalogue.sriov {
        true => {
            types.len() <= gpu.total_vfs.into() && vfs.last().is_none_or(|vf| vf.0 < gpu.total_vfs)
        }
        false => vfs.is_empty() && !demand.vfs,
    };
    parents_suffice
        && vfs.windows(2).all(|pair| pair[0] != pair[1])
        && (catalogue.mig_capable || !demand.mig_mode)
        && types
            .iter()
            .all(|kind| kind.backing.is_some() == demand.mig_mode)
        && demand
            .instances_needed(catalogue)
            .iter()
            .all(|(profile, count)| demand.count_of(profile) >= *count)
        && (catalogue.profiles.is_empty() || !arrangements(&shapes, catalogue).is_empty())
        && (fits_equal(demand, gpu, catalogue) || fits_mixed(demand, catalogue))
}

pub(super) fn unfit(situation: &PlannerInput<'_>) -> Problem {
    let message = format!("the layout does not fit on {}", situation.gpu.address);
    Problem::failed(
        ProblemCode::DoesNotFit,
        message,
        "`vgpuctl types` shows what its driver offers",
    )
}
