//! Reads, creates and removes the three kinds of vGPU: an mdev on a VF, an mdev on the GPU itself,
//! and a VF with a vendor VFIO type.

use std::io;

use uuid::Uuid;
use vgpuctl_core::model::{
    LiveVgpu, ObservedGpu, PciAddress, Problem, VfIndex, VfioNodes, VgpuIdentity, VgpuInterface,
    VgpuParams, VgpuTypeId,
};

use crate::nvml::NvmlGpu;
use crate::step::StepExecutionContext;
use crate::{Host, definitions, pci};

/// A GPU or VF on which vGPUs can be made, as sysfs shows it.
pub struct MdevParent {
    /// The interface through which the function offers vGPUs, if it offers any.
    pub interface: Option<VgpuInterface>,
    pub mdevs: Vec<LiveVgpu>,
    pub nodes: VfioNodes,
}

/// Lists every mdev of the host that has a PCI function for its parent.
pub fn mdevs(host: &Host) -> Vec<(Uuid, PciAddress)> {
    const DIR: &str = "/sys/bus/mdev/devices";
    let locate = |name: &String| {
        let target = host.kernel.read_link(&format!("{DIR}/{name}")).ok()?;
        let parent = target.trim_end_matches('/').rsplit('/').nth(1)?;
        Some((name.parse().ok()?, parent.parse().ok()?))
    };
    host.kernel
        .list(DIR)
        .unwrap_or_default()
        .iter()
        .filter_map(locate)
        .collect()
}

/// Reads a GPU or VF with its mdevs from sysfs, without entering the driver.
pub fn read_parent(host: &Host, parent: PciAddress, vf: Option<VfIndex>) -> io::Result<MdevParent> {
    let entries = host.kernel.list(&pci::path(parent, ""))?;
    let has = |name: &str| entries.iter().any(|entry| entry == name);
    let interface = if has("mdev_supported_types") {
        Some(VgpuInterface::Mdev)
    } else if has("nvidia") && host.kernel.exists(&current_type_path(parent)) {
        Some(VgpuInterface::Vfio)
    } else {
        None
    };
    let read_mdev = |uuid: Uuid| {
        // An mdev that is being made or removed has no type yet, or no longer.
        let type_id = mdev_type(host, parent, uuid)?;
        let nodes = pci::vfio_nodes(host, &device_dir(parent, Some(uuid)));
        Some(LiveVgpu {
            vf,
            parent,
            type_id,
            uuid: Some(uuid),
            params: None,
            start: None,
            nodes,
            active: false,
        })
    };
    let mut mdevs: Vec<LiveVgpu> = entries
        .iter()
        .filter_map(|entry| Uuid::try_parse(entry).ok())
        .filter_map(read_mdev)
        .collect();
    mdevs.sort_by_key(|live| live.uuid);
    let dir = pci::path(parent, "");
    let nodes = if has("vfio-dev") {
        pci::vfio_nodes(host, &dir)
    } else {
        VfioNodes {
            group: pci::group_node(host, &dir),
            device: None,
        }
    };
    Ok(MdevParent {
        interface,
        mdevs,
        nodes,
    })
}

/// Adds what only the driver can say: vendor VFIO types, and parameters.
pub fn read_details(host: &Host, gpu: &mut ObservedGpu) -> io::Result<()> {
    for vf in &gpu.vfs {
        if !vf.ready || gpu.interface != VgpuInterface::Vfio {
            continue;
        }
        let number = current_type(host, vf.address)?;
        if number != 0 {
            gpu.vgpus.push(LiveVgpu {
                vf: Some(vf.index),
                parent: vf.address,
                type_id: VgpuTypeId::nvidia(number),
                uuid: None,
                params: None,
                start: None,
                nodes: vf.nodes.clone(),
                active: false,
            });
        }
    }
    if gpu.id.is_nvidia() {
        for live in &mut gpu.vgpus {
            live.params = params(host, live.parent, live.uuid);
        }
    }
    Ok(())
}

/// Reads a vGPU's `gpu_instance_id` or `placement_id`, on drivers that have these files.
pub fn read_driver_number(host: &Host, live: &LiveVgpu, file: &str) -> Option<u32> {
    let dir = device_dir(live.parent, live.uuid);
    pci::number(host, &format!("{dir}nvidia/{file}")).ok()
}

/// Gives the id of the GPU instance that a vGPU is on. Where sysfs does not say, NVML does for a
/// started vGPU, whose id is `started`.
pub fn gpu_instance_id(
    host: &Host,
    nvml: &dyn NvmlGpu,
    live: &LiveVgpu,
    started: Option<&u32>,
) -> Option<u32> {
    read_driver_number(host, live, "gpu_instance_id")
        .or_else(|| nvml.vgpu_gpu_instance(*started?).ok())
}

/// Gives the UUID of a started vGPU, which NVML knows by `id`.
pub fn mdev_uuid(nvml: &dyn NvmlGpu, id: u32) -> Option<Uuid> {
    nvml.vgpu_mdev_uuid(id).ok()?.parse().ok()
}

fn device_dir(parent: PciAddress, uuid: Option<Uuid>) -> String {
    pci::path(
        parent,
        &uuid.map(|uuid| format!("{uuid}/")).unwrap_or_default(),
    )
}

fn mdev_type(host: &Host, parent: PciAddress, uuid: Uuid) -> Option<VgpuTypeId> {
    pci::link_name(host, &pci::path(parent, &format!("{uuid}/mdev_type")))?
        .parse()
        .ok()
}

fn current_type_path(vf: PciAddress) -> String {
    pci::path(vf, "nvidia/current_vgpu_type")
}

fn current_type(host: &Host, vf: PciAddress) -> io::Result<u32> {
    pci::number(host, &current_type_path(vf))
}

fn params_path(parent: PciAddress, uuid: Option<Uuid>) -> String {
    format!("{}nvidia/vgpu_params", device_dir(parent, uuid))
}

fn params(host: &Host, parent: PciAddress, uuid: Option<Uuid>) -> Option<VgpuParams> {
    host.kernel
        .read(&params_path(parent, uuid))
        .ok()
        .map(|text| VgpuParams::from_driver(&text))
}

pub fn create(context: &StepExecutionContext<'_>, vgpu: &VgpuIdentity) -> Result<(), Problem> {
    let VgpuIdentity {
        parent, type_id, ..
    } = vgpu;
    if let Some(uuid) = vgpu.uuid {
        context.write(
            &pci::path(*parent, &format!("mdev_supported_types/{type_id}/create")),
            &uuid.to_string(),
        )?;
        return context
            .confirm(|| mdev_type(context.host, *parent, uuid).as_ref() == Some(type_id));
    }
    let number = type_id
        .nvidia_number()
        .ok_or_else(|| context.refused("it is not one of NVIDIA's types"))?;
    context.write(&current_type_path(*parent), &number.to_string())?;
    context.confirm(|| current_type(context.host, *parent).is_ok_and(|current| current == number))
}

/// Removes a vGPU. The caller must hold the device's VFIO group open, or the removal could block
/// for ever.
pub fn remove(context: &StepExecutionContext<'_>, vgpu: &VgpuIdentity) -> Result<(), Problem> {
    let parent = vgpu.parent;
    if let Some(uuid) = vgpu.uuid {
        let is_gone = || !context.host.kernel.exists(&device_dir(parent, Some(uuid)));
        // Some drivers remove an mdev themselves once its guest has stopped.
        if let Err(problem) = context.write(&pci::path(parent, &format!("{uuid}/remove")), "1")
            && !is_gone()
        {
            return Err(problem);
        }
        return context.confirm(is_gone);
    }
    // Just after a guest has stopped the write may not take, so it is repeated.
    let mut written = Ok(());
    let confirmed = context.confirm(|| {
        written = context.write(&current_type_path(parent), "0");
        current_type(context.host, parent).is_ok_and(|current| current == 0)
    });
    if confirmed.is_err() {
        written?;
    }
    confirmed
}

/// Writes an mdev's definition, from which mdevctl starts it with the pin that it has now.
pub fn define(context: &StepExecutionContext<'_>, vgpu: &VgpuIdentity) -> Result<(), Problem> {
    let Some(uuid) = vgpu.uuid else { return Ok(()) };
    let live = params(context.host, vgpu.parent, vgpu.uuid);
    definitions::write(
        &context.host.root,
        vgpu.parent,
        uuid,
        &vgpu.type_id,
        live.as_ref(),
    )
}

pub fn set_params(
    context: &StepExecutionContext<'_>,
    vgpu: &VgpuIdentity,
    wanted: &VgpuParams,
) -> Result<(), Problem> {
    // The driver drops the last character, and takes a lone space for "none".
    let text = if wanted.is_empty() {
        " \n".to_owned()
    } else {
        format!("{wanted}\n")
    };
    context.write(&params_path(vgpu.parent, vgpu.uuid), &text)?;
    context.confirm(|| params(context.host, vgpu.parent, vgpu.uuid).as_ref() == Some(wanted))
}
