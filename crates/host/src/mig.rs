//! Reads, creates and destroys MIG's GPU instances and compute instances.

use std::cmp::Reverse;

use vgpuctl_core::model::{
    LiveMigInstance, MigInstance, MigProfile, MigProfileName, Problem, SliceRange, packings,
};

use crate::nvml::{ComputeInstanceProfile, NvmlGpu, NvmlResult, NvmlResultExt};
use crate::step::StepExecutionContext;
use crate::vgpu;

/// The name's suffix for each profile index. NVML's own name needs MIG mode on, and a newer driver.
const SUFFIXES: [&str; 18] = [
    "", "", "", "", "", "", "", "+me", "+me", "", "+gfx", "+gfx", "+gfx", "-me", "-me", "+me.all",
    "+me.all", "+gfx",
];
const COMPUTE_PROFILE_INDEXES: u32 = 9;

/// Lists the GPU instance profiles. Some drivers list none while MIG mode is off.
pub fn profiles(nvml: &dyn NvmlGpu) -> NvmlResult<Vec<MigProfile>> {
    let mut profiles = Vec::new();
    let total_mib = (nvml.memory_bytes()? >> 20).max(1);
    for (index, suffix) in (0..).zip(SUFFIXES) {
        let Some(info) = nvml.gpu_instance_profile(index).or_unsupported()? else {
            continue;
        };
        let Some(mut placements) = nvml.gpu_instance_placements(info.id).or_unsupported()? else {
            continue;
        };
        placements.sort();
        placements.dedup();
        // The name's size is the profile's share of the memory in eighths, rounded up, of the total
        // in GiB, rounded up.
        let eighths = (info.memory_mib * 8).div_ceil(total_mib).min(8);
        let gigabytes =
            u32::try_from((eighths * total_mib.div_ceil(1024) + 4) / 8).unwrap_or(u32::MAX);
        let name = MigProfileName {
            slices: info.slices,
            gigabytes,
            suffix,
        };
        profiles.push(MigProfile {
            name,
            id: info.id,
            max_instances: info.max_instances,
            memory_mib: info.memory_mib,
            placements,
        });
    }
    profiles.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(profiles)
}

/// Lists the MIG instances by GPU instance, so that one with no compute instance is found too.
pub fn instances(nvml: &dyn NvmlGpu, profiles: &[MigProfile]) -> NvmlResult<Vec<LiveMigInstance>> {
    let mut instances = Vec::new();
    for profile in profiles {
        for (id, span) in nvml.gpu_instances(profile.id, profile.max_instances)? {
            let (compute_ids, compute) = compute_instances(nvml, id)?.into_iter().unzip();
            instances.push(LiveMigInstance {
                instance: MigInstance {
                    span,
                    profile: profile.name.clone(),
                    compute,
                },
                id,
                compute_ids,
                processes: Vec::new(),
            });
        }
    }
    instances.sort_by_key(|live| live.instance.span);
    Ok(instances)
}

fn compute_profiles(nvml: &dyn NvmlGpu, instance: u32) -> NvmlResult<Vec<ComputeInstanceProfile>> {
    (0..COMPUTE_PROFILE_INDEXES)
        .filter_map(|index| {
            nvml.compute_profile(instance, index)
                .or_unsupported()
                .transpose()
        })
        .collect()
}

/// Gives the id and slice count of each compute instance, largest first.
fn compute_instances(nvml: &dyn NvmlGpu, instance: u32) -> NvmlResult<Vec<(u32, u32)>> {
    let mut instances = Vec::new();
    for profile in compute_profiles(nvml, instance)? {
        for id in nvml.compute_instances(instance, profile.id, profile.max_instances)? {
            instances.push((id, profile.slices));
        }
    }
    instances.sort_by_key(|(id, slices)| (Reverse(*slices), *id));
    instances.dedup();
    Ok(instances)
}

fn find(nvml: &dyn NvmlGpu, wanted: &MigInstance) -> NvmlResult<Option<LiveMigInstance>> {
    let mut candidates = profiles(nvml)?;
    candidates.retain(|profile| profile.name == wanted.profile);
    Ok(instances(nvml, &candidates)?
        .into_iter()
        .find(|live| live.instance.is_same_gpu_instance(wanted)))
}

pub fn create(context: &StepExecutionContext<'_>, wanted: &MigInstance) -> Result<(), Problem> {
    let nvml = context.nvml()?;
    let profiles = profiles(&*nvml).map_err(|error| context.refused(error))?;
    let profile = profiles
        .iter()
        .find(|profile| profile.name == wanted.profile);
    let profile =
        profile.ok_or_else(|| context.refused("the driver no longer lists the profile"))?;
    nvml.create_gpu_instance(profile.id, wanted.span)
        .map_err(|error| context.refused(error))?;
    context.confirm(|| find(&*nvml, wanted).is_ok_and(|live| live.is_some()))?;
    replace_compute_instances(context, &*nvml, wanted)
}

pub fn set_compute_instances(
    context: &StepExecutionContext<'_>,
    wanted: &MigInstance,
) -> Result<(), Problem> {
    replace_compute_instances(context, &*context.nvml()?, wanted)
}

/// Replaces the compute instances of a GPU instance.
fn replace_compute_instances(
    context: &StepExecutionContext<'_>,
    nvml: &dyn NvmlGpu,
    wanted: &MigInstance,
) -> Result<(), Problem> {
    let refused = |error| context.refused(error);
    let id = find(nvml, wanted)
        .map_err(refused)?
        .ok_or_else(|| context.refused("it is gone"))?
        .id;
    let offered = compute_profiles(nvml, id).map_err(refused)?;
    let mut parts: Vec<(u32, Vec<SliceRange>)> = Vec::new();
    for slices in &wanted.compute {
        // Two profiles may have one slice count; the one with more SMs uses the whole instance.
        let best = offered
            .iter()
            .filter(|profile| profile.slices == *slices)
            .min_by_key(|profile| Reverse(profile.multiprocessors));
        let profile = best.ok_or_else(|| {
            context.refused(format!("it has no compute profile of {slices} slices"))
        })?;
        let placements = nvml
            .compute_placements(id, profile.id)
            .or_unsupported()
            .map_err(refused)?;
        parts.push((profile.id, placements.unwrap_or_default()));
    }
    // Drivers that list no placements choose them themselves, and do best with the largest first.
    let spans = if parts.iter().all(|(_, allowed)| !allowed.is_empty()) {
        let items: Vec<(u32, &[SliceRange])> = parts
            .iter()
            .map(|(profile, allowed)| (*profile, allowed.as_slice()))
            .collect();
        packings(&items)
            .into_iter()
            .next()
            .ok_or_else(|| context.refused("those compute instances do not fit together"))?
    } else {
        Vec::new()
    };
    destroy_compute_instances(nvml, id).map_err(refused)?;
    for (position, (profile, _)) in parts.iter().enumerate() {
        nvml.create_compute_instance(id, *profile, spans.get(position).copied())
            .map_err(refused)?;
    }
    context.confirm(|| {
        find(nvml, wanted).is_ok_and(|live| live.is_some_and(|live| live.instance == *wanted))
    })
}

fn destroy_compute_instances(nvml: &dyn NvmlGpu, instance: u32) -> NvmlResult<()> {
    for (id, _) in compute_instances(nvml, instance)? {
        nvml.destroy_compute_instance(instance, id)?;
    }
    Ok(())
}

pub fn destroy(context: &StepExecutionContext<'_>, target: &MigInstance) -> Result<(), Problem> {
    let nvml = context.nvml()?;
    let refused = |error| context.refused(error);
    let Some(live) = find(&*nvml, target).map_err(refused)? else {
        return Ok(());
    };
    // The driver does not refuse on behalf of an idle vGPU, and the plan has removed all that it
    // knew of.
    let profile = profiles(&*nvml)
        .map_err(refused)?
        .into_iter()
        .find(|profile| profile.name == target.profile)
        .map(|profile| profile.id);
    let active = nvml.active_vgpus().unwrap_or_default();
    for other in context.read_gpu()?.vgpus {
        let started = active
            .iter()
            .find(|id| vgpu::mdev_uuid(&*nvml, **id) == other.uuid && other.uuid.is_some());
        let may_be_on_it =
            if let Some(id) = vgpu::gpu_instance_id(context.host, &*nvml, &other, started) {
                id == live.id
            } else {
                let number = other.type_id.nvidia_number();
                number.and_then(|number| nvml.type_gpu_instance_profile(number).ok()) == profile
            };
        if may_be_on_it {
            return Err(context.changed_meanwhile(other.parent));
        }
    }
    destroy_compute_instances(&*nvml, live.id)
        .and_then(|()| nvml.destroy_gpu_instance(live.id))
        .map_err(refused)?;
    context.confirm(|| find(&*nvml, target).is_ok_and(|live| live.is_none()))
}
