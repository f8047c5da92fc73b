//! Completes an observation of a GPU where the driver could not be asked.

use crate::model::{
    GpuRecord, LiveMigInstance, LiveVgpu, NvmlUnavailableReason, ObservedGpu, VgpuInterface,
};

/// Infers what follows from the devices themselves.
fn infer_from_devices(gpu: &mut ObservedGpu) {
    gpu.is_driver_loaded |= gpu.is_on_required_driver();
    // Only NVML says whether series may be mixed, but vGPUs of two types and one size show it.
    let differs_in_series = |pair: &[LiveVgpu]| {
        pair[0].type_id != pair[1].type_id
            && gpu.framebuffer_mib(&pair[0].type_id) == gpu.framebuffer_mib(&pair[1].type_id)
    };
    if gpu.capabilities.has_size_rules
        && gpu.nvml_unavailable.is_some()
        && gpu.vgpus.windows(2).any(differs_in_series)
        && let Some(catalogue) = &mut gpu.catalogue
    {
        catalogue.mixes_series = true;
    }
}

/// Fills in from the devices and the record what the driver could not be asked.
pub fn fill_in(mut gpu: ObservedGpu, record: Option<&GpuRecord>) -> ObservedGpu {
    infer_from_devices(&mut gpu);
    let record = record.filter(|record| record.device_id == gpu.id);
    if let Some(record) = record {
        gpu.fill_in_failed_readings(record);
    }
    if gpu.failed_readings.mixed_size.is_some() && !gpu.mixed_size && !gpu.mig_mode {
        // The slots were read in case the mode was on.
        for live in &mut gpu.vgpus {
            live.start = None;
        }
    }
    let Some(record) = record else { return gpu };
    if gpu.serial.is_none() {
        gpu.model = record.model.clone().or(gpu.model);
    }
    // The mdev bus may be there for another card, so it does not rule out vendor VFIO.
    let is_uncertain = gpu.nvml_unavailable.is_some() || gpu.interface == VgpuInterface::Mdev;
    if gpu.vfs.is_empty() && is_uncertain && record.applied.vfs {
        gpu.interface = record.interface;
    }
    match (&mut gpu.catalogue, &record.catalogue) {
        (Some(observed), Some(recorded))
            if gpu.nvml_unavailable.is_none()
                || gpu.nvml_unavailable == Some(NvmlUnavailableReason::NeedsRoot) =>
        {
            if observed.profiles.is_empty() {
                observed.profiles.clone_from(&recorded.profiles);
            }
        }
        (observed, Some(recorded)) => *observed = Some(recorded.clone()),
        (_, None) => {}
    }
    let Some(reason) = &gpu.nvml_unavailable else {
        return gpu;
    };
    let applied = &record.applied;
    if *reason != NvmlUnavailableReason::NeedsRoot {
        gpu.mig_mode = applied.mig_mode;
        gpu.mixed_size = applied.mixed_size;
        gpu.scheduler = applied.scheduler;
    }
    if gpu.mig_mode {
        let assumed = applied.mig_instances.iter().cloned();
        gpu.mig_instances = assumed
            .map(|instance| LiveMigInstance {
                instance,
                id: 0,
                compute_ids: Vec::new(),
                processes: Vec::new(),
            })
            .collect();
        for live in &mut gpu.vgpus {
            live.start = applied
                .vgpus
                .iter()
                .find(|vgpu| vgpu.parent == live.parent)
                .and_then(|vgpu| vgpu.start);
        }
    }
    gpu
}
