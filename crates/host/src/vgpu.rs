//! The three kinds of vGPU: an mdev on a VF, an mdev on the GPU itself, and a VF with a vendor VFIO type.

use std::io;

use uuid::Uuid;
use vgpuctl_core::model::{
    Gpu, LiveVgpu, PciAddress, Problem, TypeId, VfIndex, VfioNodes, VgpuIdentity, VgpuInterface,
    VgpuParams,
};

use crate::step::StepContext;
use crate::{Host, definitions, pci};

pub struct MdevParent {
    /// What it offers, if anything.
    pub interface: Option<VgpuInterface>,
    pub mdevs: Vec<LiveVgpu>,
    pub nodes: VfioNodes,
}

/// Every mdev of the host that has a PCI function for its parent.
pub fn mdevs(host: &Host) -> Vec<(Uuid, PciAddress)> {
    const DIR: &str = "/sys/bus/mdev/devices";
    let locate = |name: &String| {
        let target = host.kernel.read_link(&format!("{DIR}/{name}")).ok()?;
        Some((
            name.parse().ok()?,
            target
                .trim_end_matches('/')
                .rsplit('/')
                .nth(1)?
                .parse()
                .ok()?,
        ))
    };
    host.kernel
        .list(DIR)
        .unwrap_or_default()
        .iter()
        .filter_map(locate)
        .collect()
}

/// This does not enter the driver.
pub fn survey_parent(
    host: &Host,
    parent: PciAddress,
    vf: Option<VfIndex>,
) -> io::Result<MdevParent> {
    let entries = host.kernel.list(&pci::path(parent, ""))?;
    let has = |name: &str| entries.iter().any(|entry| entry == name);
    let interface = if has("mdev_supported_types") {
        Some(VgpuInterface::Mdev)
    } else {
        (has("nvidia")
            && host
                .kernel
                .exists(&pci::path(parent, "nvidia/current_vgpu_type")))
        .then_some(VgpuInterface::Vfio)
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
    let nodes = match has("vfio-dev") {
        true => pci::vfio_nodes(host, &dir),
        false => VfioNodes {
            group: pci::group_node(host, &dir),
            device: None,
        },
    };
    Ok(MdevParent {
        interface,
        mdevs,
        nodes,
    })
}

/// Adds what only the driver can say: vendor VFIO types, and parameters.
pub fn read_details(host: &Host, gpu: &mut Gpu) -> io::Result<()> {
    for vf in gpu
        .vfs
        .iter()
        .filter(|vf| vf.ready && gpu.interface == VgpuInterface::Vfio)
    {
        let number = current_type(host, vf.address)?;
        if number != 0 {
            let (parent, type_id, nodes) = (vf.address, TypeId::nvidia(number), vf.nodes.clone());
            gpu.vgpus.push(LiveVgpu {
                vf: Some(vf.index),
                parent,
                type_id,
                uuid: None,
                params: None,
                start: None,
                nodes,
                active: false,
            });
        }
    }
    for live in gpu.vgpus.iter_mut().filter(|_| gpu.id.is_nvidia()) {
        live.params = params(host, live.parent, live.uuid);
    }
    Ok(())
}

/// `gpu_instance_id` or `placement_id`, on drivers that have them.
pub fn binding(host: &Host, live: &LiveVgpu, file: &str) -> Option<u32> {
    pci::number(
        host,
        &format!("{}nvidia/{file}", device_dir(live.parent, live.uuid)),
    )
    .ok()
}

fn device_dir(parent: PciAddress, uuid: Option<Uuid>) -> String {
    pci::path(
        parent,
        &uuid.map(|uuid| format!("{uuid}/")).unwrap_or_default(),
    )
}

fn mdev_type(host: &Host, parent: PciAddress, uuid: Uuid) -> Option<TypeId> {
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

pub fn create(job: &StepContext<'_>, vgpu: &VgpuIdentity) -> Result<(), Problem> {
    let VgpuIdentity {
        parent, type_id, ..
    } = vgpu;
    if let Some(uuid) = vgpu.uuid {
        job.write(
            &pci::path(*parent, &format!("mdev_supported_types/{type_id}/create")),
            &uuid.to_string(),
        )?;
        return job.confirm(|| mdev_type(job.host, *parent, uuid).as_ref() == Some(type_id));
    }
    let number = type_id
        .nvidia_number()
        .ok_or_else(|| job.refused("it is not one of NVIDIA's types"))?;
    job.write(&current_type_path(*parent), &number.to_string())?;
    job.confirm(|| current_type(job.host, *parent).is_ok_and(|found| found == number))
}

/// The caller holds the device's VFIO group open. Without that, this could block for ever.
pub fn remove(job: &StepContext<'_>, vgpu: &VgpuIdentity) -> Result<(), Problem> {
    let parent = vgpu.parent;
    if let Some(uuid) = vgpu.uuid {
        let is_gone = || !job.host.kernel.exists(&device_dir(parent, Some(uuid)));
        // Some drivers remove an mdev themselves once its guest has stopped.
        job.write(&pci::path(parent, &format!("{uuid}/remove")), "1")
            .or_else(|error| is_gone().then_some(()).ok_or(error))?;
        return job.confirm(is_gone);
    }
    // Just after a guest has stopped the write may not take, so it is repeated.
    let mut written = Ok(());
    let confirmed = job.confirm(|| {
        written = job.write(&current_type_path(parent), "0");
        current_type(job.host, parent).is_ok_and(|found| found == 0)
    });
    confirmed.or_else(|no_effect| written.and(Err(no_effect)))
}

/// Writes an mdev's definition, from which mdevctl starts it with the pin that it has now.
pub fn define(job: &StepContext<'_>, vgpu: &VgpuIdentity) -> Result<(), Problem> {
    let Some(uuid) = vgpu.uuid else { return Ok(()) };
    let live = params(job.host, vgpu.parent, vgpu.uuid);
    definitions::write(
        &job.host.root,
        vgpu.parent,
        uuid,
        &vgpu.type_id,
        live.as_ref(),
    )
}

pub fn set_params(
    job: &StepContext<'_>,
    vgpu: &VgpuIdentity,
    wanted: &VgpuParams,
) -> Result<(), Problem> {
    // The driver drops the last character, and takes a lone space for "none".
    let text = if wanted.is_empty() {
        " \n".to_owned()
    } else {
        format!("{wanted}\n")
    };
    job.write(&params_path(vgpu.parent, vgpu.uuid), &text)?;
    job.confirm(|| params(job.host, vgpu.parent, vgpu.uuid).as_ref() == Some(wanted))
}
