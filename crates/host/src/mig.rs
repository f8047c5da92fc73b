//! MIG's GPU instances and compute instances.

use std::cmp::Reverse;

use vgpuctl_core::model::{
    LiveMigInstance, MigInstance, MigProfile, Problem, ProfileName, SliceRange, packings,
};

use crate::nvml::{ComputeProfile, InstanceProfile, NvmlError, NvmlGpu, OrUnsupported};
use crate::step::StepContext;
use crate::vgpu;

/// The name's suffix for each profile index. NVML's own name needs MIG mode on, and a newer driver.
const SUFFIXES: [&str; 18] = [
    "", "", "", "", "", "", "", "+me", "+me", "", "+gfx", "+gfx", "+gfx", "-me", "-me", "+me.all",
    "+me.all", "+gfx",
];
const COMPUTE_PROFILE_INDEXES: u32 = 9;

/// Empty where the driver lists none while MIG mode is off.
pub fn profiles(nvml: &dyn NvmlGpu) -> Result<Vec<MigProfile>, NvmlError> {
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
        // The share of the memory in eighths, rounded up, of the total in GiB, rounded up.
        let eighths = (info.memory_mib * 8).div_ceil(total_mib).min(8);
        let gigabytes =
            u32::try_from((eighths * total_mib.div_ceil(1024) + 4) / 8).unwrap_or(u32::MAX);
        let name = ProfileName {
            slices: info.slices,
            gigabytes,
            suffix,
        };
        let InstanceProfile {
            id,
            max_instances,
            memory_mib,
            ..
        } = info;
        profiles.push(MigProfile {
            name,
            id,
            max_instances,
            memory_mib,
            placements,
        });
    }
    profiles.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(profiles)
}

/// By GPU instance, so that one with no compute instance is found too.
pub fn instances(
    nvml: &dyn NvmlGpu,
    profiles: &[MigProfile],
) -> Result<Vec<LiveMigInstance>, NvmlError> {
    let mut found = Vec::new();
    for profile in profiles {
        for (id, span) in nvml.gpu_instances(profile.id, profile.max_instances)? {
            let (compute_ids, compute) = compute_instances(nvml, id)?.into_iter().unzip();
            found.push(LiveMigInstance {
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
    found.sort_by_key(|live| live.instance.span);
    Ok(found)
}

fn compute_profiles(nvml: &dyn NvmlGpu, instance: u32) -> Result<Vec<ComputeProfile>, NvmlError> {
    (0..COMPUTE_PROFILE_INDEXES)
        .filter_map(|index| {
            nvml.compute_profile(instance, index)
                .or_unsupported()
                .transpose()
        })
        .collect()
}

/// The id and slice count of each, largest first.
fn compute_instances(nvml: &dyn NvmlGpu, instance: u32) -> Result<Vec<(u32, u32)>, NvmlError> {
    let mut found = Vec::new();
    for profile in compute_profiles(nvml, instance)? {
        found.extend(
            nvml.compute_instances(instance, profile.id, profile.max_instances)?
                .into_iter()
                .map(|id| (id, profile.slices)),
        );
    }
    found.sort_by_key(|(id, slices)| (Reverse(*slices), *id));
    found.dedup();
    Ok(found)
}

fn find(nvml: &dyn NvmlGpu, wanted: &MigInstance) -> Result<Option<LiveMigInstance>, NvmlError> {
    let mut own = profiles(nvml)?;
    own.retain(|profile| profile.name == wanted.profile);
    Ok(instances(nvml, &own)?
        .into_iter()
        .find(|live| live.instance.same_place(wanted)))
}

pub fn create(job: &StepContext<'_>, wanted: &MigInstance) -> Result<(), Problem> {
    let nvml = job.nvml()?;
    let profiles = profiles(&*nvml).map_err(|error| job.refused(error))?;
    let profile = profiles
        .iter()
        .find(|profile| profile.name == wanted.profile);
    let profile = profile.ok_or_else(|| job.refused("the driver no longer lists the profile"))?;
    nvml.create_gpu_instance(profile.id, wanted.span)
        .map_err(|error| job.refused(error))?;
    job.confirm(|| find(&*nvml, wanted).is_ok_and(|found| found.is_some()))?;
    cut(job, &*nvml, wanted)
}

pub fn recut(job: &StepContext<'_>, wanted: &MigInstance) -> Result<(), Problem> {
    cut(job, &*job.nvml()?, wanted)
}

/// Replaces the compute instances of a GPU instance.
fn cut(job: &StepContext<'_>, nvml: &dyn NvmlGpu, wanted: &MigInstance) -> Result<(), Problem> {
    let refused = |error: NvmlError| job.refused(error);
    let id = find(nvml, wanted)
        .map_err(refused)?
        .ok_or_else(|| job.refused("it is gone"))?
        .id;
    let offered = compute_profiles(nvml, id).map_err(refused)?;
    let mut parts: Vec<(u32, Vec<SliceRange>)> = Vec::new();
    for slices in &wanted.compute {
        // Two profiles may have one slice count; the one with more SMs uses the whole instance.
        let best = offered
            .iter()
            .filter(|profile| profile.slices == *slices)
            .min_by_key(|profile| Reverse(profile.multiprocessors));
        let profile = best
            .ok_or_else(|| job.refused(format!("it has no compute profile of {slices} slices")))?;
        parts.push((
            profile.id,
            nvml.compute_placements(id, profile.id)
                .or_unsupported()
                .map_err(refused)?
                .unwrap_or_default(),
        ));
    }
    // Drivers that list no placements choose them themselves, and do best with the largest first.
    let spans = match parts.iter().all(|(_, allowed)| !allowed.is_empty()) {
        true => {
            let items: Vec<(u32, &[SliceRange])> = parts
                .iter()
                .map(|(profile, allowed)| (*profile, allowed.as_slice()))
                .collect();
            packings(&items)
                .into_iter()
                .next()
                .ok_or_else(|| job.refused("those compute instances do not fit together"))?
        }
        false => Vec::new(),
    };
    clear(nvml, id).map_err(refused)?;
    for (position, (profile, _)) in parts.iter().enumerate() {
        nvml.create_compute_instance(id, *profile, spans.get(position).copied())
            .map_err(refused)?;
    }
    job.confirm(|| {
        find(nvml, wanted).is_ok_and(|found| found.is_some_and(|live| live.instance == *wanted))
    })
}

fn clear(nvml: &dyn NvmlGpu, instance: u32) -> Result<(), NvmlError> {
    compute_instances(nvml, instance)?
        .into_iter()
        .try_for_each(|(id, _)| nvml.destroy_compute_instance(instance, id))
}

pub fn destroy(job: &StepContext<'_>, doomed: &MigInstance) -> Result<(), Problem> {
    let nvml = job.nvml()?;
    let refused = |error: NvmlError| job.refused(error);
    let Some(live) = find(&*nvml, doomed).map_err(refused)? else {
        return Ok(());
    };
    // The driver does not refuse on behalf of an idle vGPU, and the plan has removed all that it knew of.
    let profile = profiles(&*nvml)
        .map_err(refused)?
        .into_iter()
        .find(|profile| profile.name == doomed.profile)
        .map(|profile| profile.id);
    let active = nvml.active_vgpus().unwrap_or_default();
    for other in job.look()?.vgpus {
        let started = active.iter().find(|id| {
            nvml.vgpu_mdev_uuid(**id)
                .ok()
                .and_then(|text| text.parse().ok())
                == other.uuid
                && other.uuid.is_some()
        });
        let seat = vgpu::binding(job.host, &other, "gpu_instance_id")
            .or_else(|| nvml.vgpu_gpu_instance(*started?).ok());
        let same_profile = || {
            other
                .type_id
                .nvidia_number()
                .and_then(|number| nvml.type_gpu_instance_profile(number).ok())
                == profile
        };
        if seat.map_or_else(same_profile, |seat| seat == live.id) {
            return Err(job.overtaken(other.parent));
        }
    }
    clear(&*nvml, live.id)
        .and_then(|()| nvml.destroy_gpu_instance(live.id))
        .map_err(refused)?;
    job.confirm(|| find(&*nvml, doomed).is_ok_and(|found| found.is_none()))
}
