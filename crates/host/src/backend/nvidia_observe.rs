//! Reads what only NVIDIA's driver knows of a GPU.

use std::collections::{BTreeMap, BTreeSet};

use vgpuctl_core::model::{
    GpuCudaDetails, LiveVgpu, NvmlUnavailableReason, ObservedGpu, TypeCatalogue,
};

use crate::nvml::{NvmlCode, NvmlGpu, NvmlResult, NvmlResultExt, optional};
use crate::{Host, catalogue, clients, holders, mig, modes, nvidia_proc, vgpu};

/// The first branch of the driver that reserves a framebuffer slot for a vGPU when that is made.
const FIRST_BRANCH_WITH_RESERVED_SLOTS: u32 = 570;
/// The driver's id for a slot that has not been chosen.
const NO_SLOT: u32 = 0xffff;

pub fn describe_gpu(host: &Host, mut gpu: ObservedGpu, with_nvml: bool) -> ObservedGpu {
    if !gpu.is_on_required_driver() {
        return gpu;
    }
    let address = gpu.address;
    let lock = host.read_trimmed(&nvidia_proc::unbind_lock(address));
    gpu.unbind_locked = lock.as_deref() == Some("1");
    gpu.model = nvidia_proc::information(host, address, "Model");
    gpu.assigns_slots_late = nvidia_proc::parsed_driver_version(host)
        .is_some_and(|version| version.major < FIRST_BRANCH_WITH_RESERVED_SLOTS);
    if gpu.unbind_locked {
        return gpu;
    }
    let before = gpu.clone();
    let reason = if with_nvml {
        match read_nvml(host, &mut gpu, lock.is_some()) {
            Ok(()) => return gpu,
            Err(error)
                if error.is(NvmlCode::NO_PERMISSION) && !nix::unistd::geteuid().is_root() =>
            {
                NvmlUnavailableReason::NeedsRoot
            }
            Err(error) if error.is(NvmlCode::DRIVER_NOT_LOADED) => NvmlUnavailableReason::Starting,
            Err(error) => {
                gpu.is_off_the_bus |= error.is(NvmlCode::GPU_IS_LOST);
                NvmlUnavailableReason::Failed(error.to_string())
            }
        }
    } else {
        NvmlUnavailableReason::YieldedToSriovManage
    };
    ObservedGpu {
        catalogue: catalogue::from_sysfs(host, &before),
        // A GPU that needs a reset may refuse the other calls, which is when these matter most.
        recovery_action: gpu.recovery_action,
        is_off_the_bus: gpu.is_off_the_bus,
        nvlink: gpu.nvlink,
        persistence_mode: gpu.persistence_mode,
        nvml_unavailable: Some(reason),
        ..before
    }
}

/// Reads the card's name and what it offers. If that fails, the GPU counts as being without NVML
/// until its record stands in for both.
fn read_catalogue(
    nvml: &dyn NvmlGpu,
    gpu: &mut ObservedGpu,
    mig_capable: bool,
    has_unbind_lock: bool,
) -> NvmlResult<Option<TypeCatalogue>> {
    let answer = nvml.name().and_then(|name| {
        gpu.model = Some(name);
        catalogue::from_nvml(
            nvml,
            mig_capable,
            has_unbind_lock,
            &mut gpu.failed_readings.limits,
        )
    });
    let catalogue = match answer {
        Err(error) if error.is(NvmlCode::NO_PERMISSION) => return Err(error),
        answer => optional(answer.map(Some), &mut gpu.failed_readings.description)?,
    };
    gpu.nvml_unavailable = gpu
        .failed_readings
        .description
        .clone()
        .map(NvmlUnavailableReason::Failed);
    Ok(catalogue)
}

/// Says whether the time-sliced vGPUs are of several sizes, which only mixed-size mode allows.
fn has_several_sizes(gpu: &ObservedGpu, catalogue: &TypeCatalogue) -> bool {
    let size_of = |live: &LiveVgpu| catalogue.vgpu_type(&live.type_id)?.framebuffer_mib;
    let sizes: BTreeSet<u64> = gpu.vgpus.iter().filter_map(size_of).collect();
    !gpu.mig_mode && sizes.len() > 1
}

fn read_nvml(host: &Host, gpu: &mut ObservedGpu, has_unbind_lock: bool) -> NvmlResult<()> {
    let nvml = host.nvml.open(gpu.address)?;
    let nvml: &dyn NvmlGpu = &*nvml;
    gpu.recovery_action = nvml.recovery_action().ok();
    gpu.nvlink = nvml.has_active_nvlink().ok();
    gpu.persistence_mode = nvml.persistence_mode().ok();
    gpu.serial = nvml.uuid().ok();
    let mode = nvml.mig_mode().or_unsupported()?;
    gpu.mig_mode = mode.is_some_and(|mode| mode.current);
    gpu.mig_change_pending = mode.is_some_and(|mode| mode.pending != mode.current);
    let described = read_catalogue(nvml, gpu, mode.is_some(), has_unbind_lock)?;
    let is_described = described.is_some();
    let mut catalogue = described.unwrap_or_else(|| TypeCatalogue {
        vgpu_host: has_unbind_lock,
        ..TypeCatalogue::default()
    });
    let mixed_size = optional(
        nvml.heterogeneous_mode().or_unsupported(),
        &mut gpu.failed_readings.mixed_size,
    )?;
    let is_evidently_mixed =
        gpu.failed_readings.mixed_size.is_some() && has_several_sizes(gpu, &catalogue);
    gpu.mixed_size = mixed_size.unwrap_or(is_evidently_mixed);
    gpu.scheduler = optional(modes::scheduler(nvml), &mut gpu.failed_readings.scheduler)?;
    if !catalogue.vgpu_host {
        let minor = nvidia_proc::device_minor(host, gpu.address).and_then(|text| text.parse().ok());
        let reserved_mib = nvml
            .reserved_bytes()
            .ok()
            .map(|bytes| bytes.div_ceil(1 << 20));
        let generation = nvml.compute_capability().ok();
        gpu.cuda = minor
            .zip(generation)
            .map(|(minor, generation)| GpuCudaDetails {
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
            gpu.nvml_unavailable = Some(NvmlUnavailableReason::NeedsRoot)
        }
        instances => gpu.mig_instances = instances?,
    }
    read_cuda_processes(host, nvml, gpu)?;
    read_vgpu_placements(host, nvml, gpu, &catalogue, is_described)?;
    gpu.catalogue = if is_described {
        Some(catalogue)
    } else {
        catalogue::from_sysfs(host, gpu)
    };
    Ok(())
}

/// Nothing else shows a CUDA process, so this reading is not optional. The driver refuses it to
/// anyone but root, which only hides users that `apply` will see.
fn read_cuda_processes(host: &Host, nvml: &dyn NvmlGpu, gpu: &mut ObservedGpu) -> NvmlResult<()> {
    for client in nvml
        .compute_processes()
        .or_unsupported_or_denied()?
        .unwrap_or_default()
    {
        let process = holders::describe(host, client.pid);
        if clients::is_vgpu_plugin(host, &process) {
            continue;
        }
        let mut instances = gpu.mig_instances.iter_mut();
        if let Some(instance) = instances.find(|live| Some(live.id) == client.instance) {
            instance.processes.push(process.clone());
        }
        gpu.processes.push(process);
    }
    Ok(())
}

/// Reads which vGPUs are started, and where the MIG instance or framebuffer slot of each begins.
/// Only root is told which are started, which only hides users that `apply` will see.
fn read_vgpu_placements(
    host: &Host,
    nvml: &dyn NvmlGpu,
    gpu: &mut ObservedGpu,
    catalogue: &TypeCatalogue,
    is_described: bool,
) -> NvmlResult<()> {
    let active = optional(
        nvml.active_vgpus().or_unsupported_or_denied(),
        &mut gpu.failed_readings.active_vgpus,
    )?;
    let active: BTreeMap<_, _> = active
        .into_iter()
        .flatten()
        .filter_map(|id| Some((vgpu::mdev_uuid(nvml, id)?, id)))
        .collect();
    for live in &mut gpu.vgpus {
        let started = live.uuid.and_then(|uuid| active.get(&uuid));
        live.active = started.is_some();
        live.start = if gpu.mig_mode {
            let id = vgpu::gpu_instance_id(host, nvml, live, started);
            let instance = gpu
                .mig_instances
                .iter()
                .find(|instance| Some(instance.id) == id);
            instance.map(|live| live.instance.span.start)
        } else if gpu.mixed_size || gpu.failed_readings.mixed_size.is_some() {
            let mut candidates = vec![vgpu::read_driver_number(host, live, "placement_id")];
            if gpu.assigns_slots_late {
                candidates.push(started.and_then(|id| nvml.vgpu_placement(*id).ok()));
                candidates.push(live.pinned_slot());
            }
            let slots = catalogue
                .vgpu_type(&live.type_id)
                .map_or(&[][..], |vgpu_type| &vgpu_type.slots);
            let are_slots_unread =
                slots.is_empty() && (gpu.failed_readings.limits.is_some() || !is_described);
            // Before a slot is reserved the driver gives an invalid id.
            candidates.into_iter().flatten().find(|start| {
                slots.iter().any(|slot| slot.start == *start)
                    || are_slots_unread && *start < NO_SLOT
            })
        } else {
            None
        };
    }
    Ok(())
}
