//! Asks the driver which vGPU types a GPU offers.

use std::collections::BTreeMap;

use vgpuctl_core::model::{
    MigBacking, ObservedGpu, PciAddress, TypeCatalogue, VgpuInterface, VgpuType, VgpuTypeId,
};

use crate::nvml::{NvmlError, NvmlGpu, NvmlResult, NvmlResultExt, VgpuCapability, optional};
use crate::{Host, modes, pci};

const VIRTUALIZATION_HOST_VGPU: u32 = 3;
const HOST_MODE_SRIOV: u32 = 1;
/// NVML's profile id for a type that is not MIG-backed. The id 0 is that of a real profile.
const NO_PROFILE: u32 = u32::MAX;

/// Reads the whole catalogue but for the MIG profiles. Only a vGPU host driver has an `unbindLock`,
/// and it has one even before it has types.
pub fn from_nvml(
    nvml: &dyn NvmlGpu,
    mig_capable: bool,
    has_unbind_lock: bool,
    unread: &mut Option<String>,
) -> NvmlResult<TypeCatalogue> {
    let vgpu_host = has_unbind_lock
        || nvml.virtualization_mode().or_unsupported()? == Some(VIRTUALIZATION_HOST_VGPU);
    let memory_mib = nvml
        .memory_bytes()
        .or_unsupported_or_denied()?
        .map(|bytes| bytes >> 20);
    let without_vgpus = TypeCatalogue {
        memory_mib,
        mig_capable,
        ..TypeCatalogue::default()
    };
    if !vgpu_host {
        return Ok(without_vgpus);
    }
    let mut has_capability = |capability| {
        let answer = optional(nvml.vgpu_capability(capability).or_unsupported(), unread)?;
        Ok::<_, NvmlError>(answer.unwrap_or(false))
    };
    let mixes_series = has_capability(VgpuCapability::MixedSeries)?;
    let mixes_sizes = has_capability(VgpuCapability::MixedSizes)?;
    let shares_instances = has_capability(VgpuCapability::MigTimeSlicing)?;
    let mut types = Vec::new();
    for id in nvml.supported_vgpus().or_unsupported()?.unwrap_or_default() {
        let profile_id = nvml.type_gpu_instance_profile(id).or_unsupported()?;
        let backing = match profile_id.filter(|profile| *profile != NO_PROFILE) {
            Some(profile_id) => {
                let per_instance = if shares_instances {
                    optional(nvml.type_max_per_gpu_instance(id).or_unsupported(), unread)?
                } else {
                    None
                };
                Some(MigBacking {
                    profile_id: Some(profile_id),
                    per_instance: per_instance.unwrap_or(1).max(1),
                })
            }
            None => None,
        };
        let slots = if mixes_sizes && backing.is_none() {
            optional(nvml.type_placements(id).or_unsupported_or_denied(), unread)?
        } else {
            None
        };
        types.push(VgpuType {
            id: VgpuTypeId::nvidia(id),
            name: nvml.type_name(id)?,
            framebuffer_mib: Some(nvml.type_framebuffer_bytes(id)? >> 20),
            max_instances: optional(nvml.type_max_instances(id).or_unsupported(), unread)?,
            backing,
            slots: slots
                .unwrap_or_default()
                .into_iter()
                .filter(|slot| slot.size > 0 && slot.end() <= 1024)
                .collect(),
        });
    }
    types.sort_by_key(|vgpu_type| vgpu_type.id.nvidia_number());
    Ok(TypeCatalogue {
        vgpu_host,
        sriov: nvml.host_vgpu_mode().or_unsupported()? == Some(HOST_MODE_SRIOV),
        mixes_series,
        mixes_sizes,
        scheduler: optional(modes::scheduler_limits(nvml), unread)?,
        types,
        ..without_vgpus
    })
}

fn read_type_file(host: &Host, parent: PciAddress, id: &VgpuTypeId, file: &str) -> Option<String> {
    host.read_trimmed(&pci::path(
        parent,
        &format!("mdev_supported_types/{id}/{file}"),
    ))
}

fn type_ids(host: &Host, parent: PciAddress) -> Vec<VgpuTypeId> {
    let names = host
        .kernel
        .list(&pci::path(parent, "mdev_supported_types"))
        .unwrap_or_default();
    let mut ids: Vec<VgpuTypeId> = names.iter().filter_map(|name| name.parse().ok()).collect();
    ids.sort();
    ids
}

/// Reads `available_instances` for each type that a parent offers.
pub fn available(host: &Host, parent: PciAddress) -> BTreeMap<VgpuTypeId, u32> {
    let count = |id: VgpuTypeId| {
        let text = read_type_file(host, parent, &id, "available_instances")?;
        Some((id, text.parse().ok()?))
    };
    type_ids(host, parent)
        .into_iter()
        .filter_map(count)
        .collect()
}

/// Reads the catalogue from the mdev interface alone. That is the only source for another vendor,
/// and a fallback for NVIDIA.
pub fn from_sysfs(host: &Host, gpu: &ObservedGpu) -> Option<TypeCatalogue> {
    let vf = gpu
        .vfs
        .iter()
        .find(|vf| vf.ready && gpu.id.is_nvidia() && gpu.interface == VgpuInterface::Mdev);
    let parent = vf.map_or(gpu.address, |vf| vf.address);
    let describe = |id: VgpuTypeId| {
        let name = read_type_file(host, parent, &id, "name")
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| id.to_string());
        let description = read_type_file(host, parent, &id, "description").unwrap_or_default();
        let field = |key: &str| {
            let value = description
                .split([',', '\n'])
                .find_map(|pair| pair.trim().strip_prefix(key)?.strip_prefix('='))?;
            value.trim_end_matches('M').parse::<u32>().ok()
        };
        // What is free now is the whole capacity only if no other type takes from it.
        let is_only_type = gpu.vgpus.iter().all(|live| live.type_id == id);
        let capacity = if is_only_type {
            gpu.available
                .get(&id)
                .map(|free| free.saturating_add(gpu.vgpus.len() as u32))
        } else {
            None
        };
        // NVIDIA's MIG-backed names have a slice count before the size: A100D-2-20C.
        let has_slices = name
            .rsplit('-')
            .nth(1)
            .is_some_and(|part| part.len() == 1 && part.parse::<u8>().is_ok());
        VgpuType {
            framebuffer_mib: field("framebuffer").map(u64::from),
            max_instances: field("max_instance").or(capacity),
            backing: (gpu.id.is_nvidia() && has_slices).then_some(MigBacking {
                profile_id: None,
                per_instance: 1,
            }),
            slots: Vec::new(),
            id,
            name,
        }
    };
    let types: Vec<VgpuType> = type_ids(host, parent).into_iter().map(describe).collect();
    let mig_capable = types.iter().any(|vgpu_type| vgpu_type.backing.is_some());
    (!types.is_empty()).then(|| TypeCatalogue {
        vgpu_host: true,
        sriov: vf.is_some(),
        mig_capable,
        types,
        ..TypeCatalogue::default()
    })
}
