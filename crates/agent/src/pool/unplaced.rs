//! Gives a MIG-backed vGPU its place if it was admitted before its GPU's MIG profiles were known. Pure.
//!
//! The 535 branch lists profiles only in MIG mode, and a pool turns that on only for a device that needs it.

use vgpuctl_core::model::{Gpu, MigProfile, SliceRange};

use super::{DeviceForm, PoolContext, PoolDevice, PoolState};

/// The profile under a vGPU that has no place yet, if it is known by now.
pub fn profile_to_place<'a>(device: &PoolDevice, gpu: &'a Gpu) -> Option<&'a MigProfile> {
    if device.form != DeviceForm::Vgpu || device.start.is_some() || device.gpu != gpu.address {
        return None;
    }
    gpu.catalogue.as_ref()?.profile_under(&device.type_id)
}

pub fn place(book: &mut PoolState, sight: &PoolContext) {
    let mut devices: Vec<&mut PoolDevice> = book
        .partitions
        .values_mut()
        .flat_map(|partition| &mut partition.devices)
        .collect();
    for at in 0..devices.len() {
        let Some(gpu) = sight.gpu(devices[at].gpu) else {
            continue;
        };
        let Some(profile) = profile_to_place(devices[at], gpu) else {
            continue;
        };
        let taken: Vec<SliceRange> = devices
            .iter()
            .filter_map(|other| span_of(other, gpu))
            .collect();
        let is_free = |span: &SliceRange| !taken.iter().any(|other| other.overlaps(*span));
        let standing = || gpu.mig_instances.iter().map(|live| &live.instance);
        let existing = standing()
            .filter(|own| own.profile == profile.name)
            .map(|own| own.span);
        let vacant = profile
            .placements
            .iter()
            .copied()
            .filter(|span| !standing().any(|own| own.span.overlaps(*span)));
        devices[at].start = existing.chain(vacant).find(is_free).map(|span| span.start);
    }
}

fn span_of(device: &PoolDevice, gpu: &Gpu) -> Option<SliceRange> {
    let profile = gpu.catalogue.as_ref()?.profile_under(&device.type_id)?;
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
