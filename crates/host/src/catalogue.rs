//! Asks the driver which vGPU types a GPU offers.

use std::collections::BTreeMap;

use vgpuctl_core::model::{
    Gpu, MigBacking, PciAddress, TypeCatalogue, TypeId, VgpuInterface, VgpuType,
};

use crate::backend::nvidia_observe::optional;
use crate::nvml::{NvmlError, NvmlGpu, OrUnsupported, VgpuCapability};
use crate::{Host, modes, pci};

const VIRTUALIZATION_HOST_VGPU: u32 = 3;
const HOST_MODE_SRIOV: u32 = 1;
/// 0 is a real profile id.
const NO_PROFILE: u32 = u32::MAX;

/// Everything but the MIG profiles. Only a vGPU host driver has an `unbindLock`, even before it has types.
pub fn from_nvml(
    nvml: &dyn NvmlGpu,
    mig_capable: bool,
    has_unbind_lock: bool,
    unread: &mut Option<String>,
) -> Result<TypeCatalogue, NvmlError> {
    let vgpu_host = has_unbind_lock
        || nvml.virtualization_mode().or_unsupported()? == Some(VIRTUALIZATION_HOST_VGPU);
    let memory_mib = nvml.memory_bytes().or_unseen()?.map(|bytes| bytes >> 20);
    let plain = TypeCatalogue {
        memory_mib,
        mig_capable,
        ..TypeCatalogue::default()
    };
    if !vgpu_host {
        return Ok(plain);
    }
    let mut can = |capability| {
        let answer = optional(nvml.vgpu_capability(capability).or_unsupported(), unread)?;
        Ok::<_, NvmlError>(answer.unwrap_or(false))
    };
    let mixes_series = can(VgpuCapability::MixedSeries)?;
    let mixes_sizes = can(VgpuCapability::MixedSizes)?;
    let shares_instances = can(VgpuCapability::MigTimeSlicing)?;
    let mut types = Vec::new();
    for id in nvml.supported_vgpus().or_unsupported()?.unwrap_or_default() {
        let backing = match nvml
            .type_gpu_instance_profile(id)
            .or_unsupported()?
            .filter(|profile| *profile != NO_PROFILE)
        {
            Some(profile_id) => {
                let shared = if shares_instances {
                    optional(nvml.type_max_per_gpu_instance(id).or_unsupported(), unread)?
                } else {
                    None
                };
                Some(MigBacking {
                    profile_id: Some(profile_id),
                    per_instance: shared.unwrap_or(1).max(1),
                })
            }
            None => None,
        };
        let slots = if mixes_sizes && backing.is_none() {
            optional(nvml.type_placements(id).or_unseen(), unread)?
        } else {
            None
        };
        types.push(VgpuType {
            id: TypeId::nvidia(id),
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
    types.sort_by_key(|kind| kind.id.nvidia_number());
    Ok(TypeCatalogue {
        vgpu_host,
        sriov: nvml.host_vgpu_mode().or_unsupported()? == Some(HOST_MODE_SRIOV),
        mixes_series,
        mixes_sizes,
        scheduler: optional(modes::scheduler_limits(nvml), unread)?,
        types,
        ..plain
    })
}

fn type_file(host: &Host, parent: PciAddress, id: &TypeId, file: &str) -> Option<String> {
    let text = host
        .kernel
        .read(&pci::path(
            parent,
            &format!("mdev_supported_types/{id}/{file}"),
        ))
        .ok()?;
    Some(text.trim().to_owned())
}

fn type_ids(host: &Host, parent: PciAddress) -> Vec<TypeId> {
    let names = host
        .kernel
        .list(&pci::path(parent, "mdev_supported_types"))
        .unwrap_or_default();
    let mut ids: Vec<TypeId> = names.iter().filter_map(|name| name.parse().ok()).collect();
    ids.sort();
    ids
}

pub fn available(host: &Host, parent: PciAddress) -> BTreeMap<TypeId, u32> {
    let count = |id: TypeId| {
        Some((
            id.clone(),
            type_file(host, parent, &id, "available_instances")?
                .parse()
                .ok()?,
        ))
    };
    type_ids(host, parent)
        .into_iter()
        .filter_map(count)
        .collect()
}

/// What the mdev interface alone tells: all there is for another vendor, and a fallback for NVIDIA.
pub fn from_sysfs(host: &Host, gpu: &Gpu) -> Option<TypeCatalogue> {
    let vf = gpu
        .vfs
        .iter()
        .find(|vf| vf.ready && gpu.id.is_nvidia() && gpu.interface == VgpuInterface::Mdev);
    let parent = vf.map_or(gpu.address, |vf| vf.address);
    let describe = |id: TypeId| {
        let name = type_file(host, parent, &id, "name")
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| id.to_string());
        let description = type_file(host, parent, &id, "description").unwrap_or_default();
        let field = |key: &str| {
            let value = description
                .split([',', '\n'])
                .find_map(|pair| pair.trim().strip_prefix(key)?.strip_prefix('='))?;
            value.trim_end_matches('M').parse::<u32>().ok()
        };
        // What is free now is the whole capacity only if no other type takes from it.
        let alone = gpu.vgpus.iter().all(|live| live.type_id == id);
        let counted = gpu
            .available
            .get(&id)
            .filter(|_| alone)
            .map(|free| free.saturating_add(gpu.vgpus.len() as u32));
        // NVIDIA's MIG-backed names have a slice count before the size: A100D-2-20C.
        let has_slices = name
            .rsplit('-')
            .nth(1)
            .is_some_and(|part| part.len() == 1 && part.parse::<u8>().is_ok());
        VgpuType {
            framebuffer_mib: field("framebuffer").map(u64::from),
            max_instances: field("max_instance").or(counted),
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
    let mig_capable = types.iter().any(|kind| kind.backing.is_some());
    (!types.is_empty()).then(|| TypeCatalogue {
        vgpu_host: true,
        sriov: vf.is_some(),
        mig_capable,
        types,
        ..TypeCatalogue::default()
    })
}
