//! Gives a MIG-backed vGPU its place if it was admitted before its GPU's MIG profiles were known.
//! This module is pure.
//!
//! The 535 branch lists profiles only in MIG mode, and a pool turns that on only for a device that
//! needs it.

use vgpuctl_core::model::{MigProfile, ObservedGpu, SliceRange};

use super::{PoolDevice, PoolDeviceKind, PoolHostContext, PoolState};

/// Gives the profile under a vGPU that has no place yet, if that profile is known by now.
pub fn profile_to_place<'a>(device: &PoolDevice, gpu: &'a ObservedGpu) -> Option<&'a MigProfile> {
    if device.form != PoolDeviceKind::Vgpu || device.start.is_some() || device.gpu != gpu.address {
        return None;
    }
    gpu.catalogue.as_ref()?.backing_profile(&device.type_id)
}

pub fn place(state: &mut PoolState, context: &PoolHostContext) {
    let mut devices: Vec<&mut PoolDevice> = state
        .partitions
        .values_mut()
        .flat_map(|partition| &mut partition.devices)
        .collect();
    for index in 0..devices.len() {
        let Some(gpu) = context.gpu(devices[index].gpu) else {
            continue;
        };
        let Some(profile) = profile_to_place(devices[index], gpu) else {
            continue;
        };
        let taken: Vec<SliceRange> = devices
            .iter()
            .filter_map(|other| span_of(other, gpu))
            .collect();
        let is_free = |span: &SliceRange| !taken.iter().any(|other| other.overlaps(*span));
        let instances = || gpu.mig_instances.iter().map(|live| &live.instance);
        let existing = instances()
            .filter(|instance| instance.profile == profile.name)
            .map(|instance| instance.span);
        let vacant = profile
            .placements
            .iter()
            .copied()
            .filter(|span| !instances().any(|instance| instance.span.overlaps(*span)));
        devices[index].start = existing.chain(vacant).find(is_free).map(|span| span.start);
    }
}

fn span_of(device: &PoolDevice, gpu: &ObservedGpu) -> Option<SliceRange> {
    let profile = gpu.catalogue.as_ref()?.backing_profile(&device.type_id)?;
    let span = profile
        .placements
        .iter()
        .find(|span| Some(span.start) == device.start)?;
    if device.gpu == gpu.address {
        Some(*span)
    } else {
        None
    }
}
