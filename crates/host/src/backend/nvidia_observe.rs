//! Reads what only NVIDIA's driver knows of a GPU.

use std::collections::{BTreeMap, BTreeSet};

use vgpuctl_core::model::{CudaInfo, Gpu, LiveVgpu, NvmlUnavailable, TypeCatalogue};

use crate::nvml::{NvmlCode, NvmlError, NvmlGpu, NvmlProcess, OrUnsupported};
use crate::{
    Host, Version, binding, catalogue, clients, driver_version, holders, mig, modes, vgpu,
};

/// The first branch of the driver that reserves a framebuffer slot for a vGPU when that is made.
const RESERVES_SLOTS: u32 = 570;
/// The driver's id for a slot that has not been chosen.
const NO_SLOT: u32 = 0xffff;

pub fn describe_gpu(host: &Host, mut gpu: Gpu, with_nvml: bool) -> Gpu {
    if !gpu.is_on_required_driver() {
        return gpu;
    }
    let address = gpu.address;
    let lock = host.kernel.read(&binding::unbind_lock(address)).ok();
    gpu.unbind_locked = lock.as_deref().map(str::trim) == Some("1");
    gpu.model = binding::information(host, address, "Model");
    let version: Option<Version> = driver_version(host).and_then(|text| text.parse().ok());
    gpu.assigns_slots_late = version.is_some_and(|version| version.major < RESERVES_SLOTS);
    if gpu.unbind_locked {
        return gpu;
    }
    let before = gpu.clone();
    let blind = match with_nvml.then(|| ask_nvml(host, &mut gpu, lock.is_some())) {
        Some(Ok(())) => return gpu,
        Some(Err(error))
            if error.is(NvmlCode::NO_PERMISSION) && !nix::unistd::geteuid().is_root() =>
        {
            NvmlUnavailable::NeedsRoot
        }
        Some(Err(error)) if error.is(NvmlCode::DRIVER_NOT_LOADED) => NvmlUnavailable::Starting,
        Some(Err(error)) => {
            gpu.is_off_the_bus |= error.is(NvmlCode::GPU_IS_LOST);
            NvmlUnavailable::Failed(error.to_string())
        }
        None => NvmlUnavailable::GaveWay,
    };
    Gpu {
        catalogue: catalogue::from_sysfs(host, &before),
        // A GPU that needs a reset may refuse the other calls, which is when these matter most.
        recovery_action: gpu.recovery_action,
        is_off_the_bus: gpu.is_off_the_bus,
        nvlink: gpu.nvlink,
        persistence_mode: gpu.persistence_mode,
        blind: Some(blind),
        ..before
    }
}

/// Takes an answer that the GPU can be served without. A failure leaves only this reading unknown, unless it says
/// that the whole GPU has failed.
pub fn optional<T>(
    answer: Result<Option<T>, NvmlError>,
    unread: &mut Option<String>,
) -> Result<Option<T>, NvmlError> {
    let of_whole_gpu = [
        NvmlCode::GPU_IS_LOST,
        NvmlCode::RESET_REQUIRED,
        NvmlCode::TIMEOUT,
        NvmlCode::DRIVER_NOT_LOADED,
    ];
    match answer {
        Err(error) if !of_whole_gpu.iter().any(|code| error.is(*code)) => {
            unread.get_or_insert_with(|| error.to_string());
            Ok(None)
        }
        answer => answer,
    }
}

/// Reads the card's name and what it offers. If that fails the GPU is blind, until its record stands in for both.
fn describe(
    nvml: &dyn NvmlGpu,
    gpu: &mut Gpu,
    mig_capable: bool,
    has_unbind_lock: bool,
) -> Result<Option<TypeCatalogue>, NvmlError> {
    let answer = nvml.name().and_then(|name| {
        gpu.model = Some(name);
        catalogue::from_nvml(nvml, mig_capable, has_unbind_lock, &mut gpu.unread.limits)
    });
    let catalogue = match answer {
        Err(error) if error.is(NvmlCode::NO_PERMISSION) => return Err(error),
        answer => optional(answer.map(Some), &mut gpu.unread.description)?,
    };
    gpu.blind = gpu.unread.description.clone().map(NvmlUnavailable::Failed);
    Ok(catalogue)
}

/// Outside MIG, only mixed-size mode allows that.
fn has_several_sizes(gpu: &Gpu, catalogue: &TypeCatalogue) -> bool {
    let size_of = |live: &LiveVgpu| catalogue.vgpu_type(&live.type_id)?.framebuffer_mib;
    let sizes: BTreeSet<u64> = gpu.vgpus.iter().filter_map(size_of).collect();
    !gpu.mig_mode && sizes.len() > 1
}

fn ask_nvml(host: &Host, gpu: &mut Gpu, has_unbind_lock: bool) -> Result<(), NvmlError> {
    let nvml = host.nvml.open(gpu.address)?;
    let nvml: &dyn NvmlGpu = &*nvml;
    gpu.recovery_action = nvml.recovery_action().ok();
    gpu.nvlink = nvml.has_active_nvlink().ok();
    gpu.persistence_mode = nvml.persistence_mode().ok();
    gpu.serial = nvml.uuid().ok();
    let mode = nvml.mig_mode().or_unsupported()?;
    gpu.mig_mode = mode.is_some_and(|mode| mode.current);
    gpu.mig_change_pending = mode.is_some_and(|mode| mode.pending != mode.current);
    let described = describe(nvml, gpu, mode.is_some(), has_unbind_lock)?;
    let is_described = described.is_some();
    let mut catalogue = described.unwrap_or_else(|| TypeCatalogue {
        vgpu_host: has_unbind_lock,
        ..TypeCatalogue::default()
    });
    let mixed_size = optional(
        nvml.heterogeneous_mode().or_unsupported(),
        &mut gpu.unread.mixed_size,
    )?;
    let is_evidently_mixed = gpu.unread.mixed_size.is_some() && has_several_sizes(gpu, &catalogue);
    gpu.mixed_size = mixed_size.unwrap_or(is_evidently_mixed);
    gpu.scheduler = optional(modes::scheduler(nvml), &mut gpu.unread.scheduler)?;
    if !catalogue.vgpu_host {
        let minor = binding::information(host, gpu.address, "Device Minor")
            .and_then(|text| text.parse().ok());
        let reserved_mib = nvml
            .reserved_bytes()
            .ok()
            .map(|bytes| bytes.div_ceil(1 << 20));
        let known = minor.zip(nvml.compute_capability().ok());
        gpu.cuda = known.map(|(minor, generation)| CudaInfo {
            minor,
            generation,
            reserved_mib,
        });
    }

    let mut read_mig = || {
        catalogue.profiles = if mode.is_some() {
            mig::profiles(nvml)?
        } else {
            Vec::new()
        };
        if gpu.mig_mode {
            mig::instances(nvml, &catalogue.profiles)
        } else {
            Ok(Vec::new())
        }
    };
    match read_mig() {
        Err(error) if error.is(NvmlCode::NO_PERMISSION) => {
            gpu.blind = Some(NvmlUnavailable::NeedsRoot)
        }
        instances => gpu.mig_instances = instances?,
    }
    // Without root these two are refused, and only hide users that `apply` will see. Nothing else shows a CUDA
    // process, so that reading is not optional.
    for NvmlProcess { pid, instance, .. } in
        nvml.compute_processes().or_unseen()?.unwrap_or_default()
    {
        let process = holders::describe(host, pid);
        if clients::is_vgpu_plugin(host, &process) {
            continue;
        }
        let inside = gpu
            .mig_instances
            .iter_mut()
            .find(|live| Some(live.id) == instance);
        inside
            .into_iter()
            .for_each(|live| live.processes.push(process.clone()));
        gpu.processes.push(process);
    }
    let active = optional(
        nvml.active_vgpus().or_unseen(),
        &mut gpu.unread.active_vgpus,
    )?
    .unwrap_or_default();
    let active: BTreeMap<uuid::Uuid, u32> = active
        .into_iter()
        .filter_map(|id| Some((nvml.vgpu_mdev_uuid(id).ok()?.parse().ok()?, id)))
        .collect();
    let starts: Vec<(bool, Option<u32>)> = (gpu.vgpus.iter())
        .map(|live| {
            let started = live.uuid.and_then(|uuid| active.get(&uuid));
            let start = if gpu.mig_mode {
                let id = vgpu::binding(host, live, "gpu_instance_id")
                    .or_else(|| nvml.vgpu_gpu_instance(*started?).ok());
                gpu.mig_instances
                    .iter()
                    .find(|instance| Some(instance.id) == id)
                    .map(|live| live.instance.span.start)
            } else if gpu.mixed_size || gpu.unread.mixed_size.is_some() {
                let mut candidates = vec![vgpu::binding(host, live, "placement_id")];
                if gpu.assigns_slots_late {
                    candidates.push(started.and_then(|id| nvml.vgpu_placement(*id).ok()));
                    candidates.push(live.pinned_slot());
                }
                let slots = catalogue
                    .vgpu_type(&live.type_id)
                    .map_or(&[][..], |kind| &kind.slots);
                let are_slots_unread =
                    slots.is_empty() && (gpu.unread.limits.is_some() || !is_described);
                // Before a slot is reserved the driver gives an invalid id.
                candidates.into_iter().flatten().find(|start| {
                    slots.iter().any(|slot| slot.start == *start)
                        || are_slots_unread && *start < NO_SLOT
                })
            } else {
                None
            };
            (started.is_some(), start)
        })
        .collect();
    for (live, (active, start)) in gpu.vgpus.iter_mut().zip(starts) {
        (live.active, live.start) = (active, start);
    }
    gpu.catalogue = if is_described {
        Some(catalogue)
    } else {
        catalogue::from_sysfs(host, gpu)
    };
    Ok(())
}
