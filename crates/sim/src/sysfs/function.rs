//! The directory of one PCI function, with its vGPU types and mdevs.

use nix::errno::Errno;
use vgpuctl_core::model::PciAddress;

use super::{Node, dir, file};
use crate::Breakage;
use crate::cards::SimVgpuType;
use crate::state::{DriverBranch, DriverInterface, SimGpu, SimState, SimVgpu};

/// A PCI function that exists.
#[derive(Clone, Copy)]
pub(super) struct Function<'a> {
    pub state: &'a SimState,
    pub address: PciAddress,
    pub gpu: &'a SimGpu,
    pub vf: Option<u16>,
}

impl Function<'_> {
    fn vgpus(&self) -> impl Iterator<Item = &SimVgpu> {
        self.gpu.vgpus.iter().filter(|vgpu| vgpu.vf == self.vf)
    }

    fn entries(&self) -> Vec<String> {
        let always = [
            "class",
            "current_link_width",
            "device",
            "driver_override",
            "numa_node",
            "resource",
            "vendor",
        ];
        let perhaps = "driver drm iommu_group modalias nvidia physfn sriov_numvfs sriov_offset sriov_stride sriov_totalvfs \
             subsystem_device subsystem_vendor";
        let has_types = self.state.offers(self.gpu, self.vf) == Some(DriverInterface::Mdev);
        let count = if self.vf.is_none() && self.gpu.vfs.is_some() {
            self.state.card(self.gpu).total_vfs
        } else {
            0
        };
        let present = perhaps
            .split(' ')
            .filter(|name| self.node(&[name]).is_some());
        let present = present
            .chain(always)
            .chain(has_types.then_some("mdev_supported_types"))
            .map(str::to_owned);
        // Like readdir, in no useful order.
        present
            .chain((0..count).rev().map(|vf| format!("virtfn{vf}")))
            .chain(self.vgpus().filter_map(|v| v.uuid).map(|u| u.to_string()))
            .collect()
    }

    pub fn node(&self, path: &[&str]) -> Option<Node> {
        let Self {
            state,
            gpu,
            address,
            ..
        } = *self;
        let card = state.card(gpu);
        let has_sriov = self.vf.is_none() && card.total_vfs > 0 && !state.setup.display_mode;
        let offers = state.offers(gpu, self.vf);
        match *path {
            [] => Some(Node::Dir(self.entries())),
            ["vendor"] => file(format!("{:#06x}", card.id.vendor)),
            ["device"] => file(format!("{:#06x}", card.id.device)),
            ["subsystem_vendor"] => file(format!("{:#06x}", card.subsystem_id?.vendor)),
            // A VF of a real A2 has no subsystem device of its own.
            ["subsystem_device"] if self.vf.is_some() => card.subsystem_id.and(file("0x0000")),
            ["subsystem_device"] => file(format!("{:#06x}", card.subsystem_id?.device)),
            ["current_link_width"] => file(if gpu.breakage == Some(Breakage::OffTheBus) {
                63
            } else {
                16
            }),
            ["class"] => file(if card.id.is_nvidia() {
                "0x030200"
            } else {
                "0x030000"
            }),
            ["modalias"] => file(state.modalias(gpu)),
            ["drm"] if self.vf.is_none() && !state.drm_nodes(address).is_empty() => {
                dir(state.drm_nodes(address))
            }
            // As on most boards with two sockets.
            ["numa_node"] => file(u8::from(address.parts().1 >= 0x80)),
            ["driver"] => gpu
                .driver_of(self.vf)
                .map(|driver| Node::Link(format!("../../../../bus/pci/drivers/{driver}"))),
            ["driver_override"] => file(
                gpu.driver_override
                    .as_deref()
                    .filter(|_| self.vf.is_none())
                    .unwrap_or("(null)"),
            ),
            ["iommu_group"] if state.iommu => Some(group_link(
                gpu.group + self.vf.map_or(0, |vf| u32::from(vf) + 1),
            )),
            ["physfn"] if self.vf.is_some() => Some(Node::Link(format!("../{address}"))),
            // Six BARs, the ROM and six BARs for VFs. Only whether each has an address is modelled.
            ["resource"] => {
                let start =
                    |bar| u64::from(bar == 0 || bar == 7 && has_sriov && !state.sriov_off) << 32;
                Some(Node::File(
                    (0..13)
                        .map(|bar| format!("{0:#018x} {0:#018x} {1:#018x}\n", start(bar), 0))
                        .collect(),
                ))
            }
            ["sriov_totalvfs"] if has_sriov => file(card.total_vfs),
            ["sriov_offset"] if has_sriov => file(card.vf_offset),
            ["sriov_stride"] if has_sriov => file(card.vf_stride),
            ["sriov_numvfs"] if has_sriov => Some(Node::DriverFile(
                address,
                Ok(format!(
                    "{}\n",
                    gpu.vfs.as_ref().map_or(0, |_| card.total_vfs)
                )),
            )),
            [name] if name.starts_with("virtfn") && has_sriov && gpu.vfs.is_some() => {
                let is_named = |vf: &u16| *vf < card.total_vfs && format!("virtfn{vf}") == name;
                let vf = name["virtfn".len()..].parse().ok().filter(is_named)?;
                Some(Node::Link(format!("../{}", state.vf_address(address, vf)?)))
            }
            ["mdev_supported_types"] if offers == Some(DriverInterface::Mdev) => {
                dir(card.types.iter().map(|kind| &kind.dir))
            }
            ["mdev_supported_types", kind, ref rest @ ..]
                if offers == Some(DriverInterface::Mdev) =>
            {
                self.type_node(card.type_by_dir(kind)?, rest)
            }
            ["nvidia", ref rest @ ..] if offers == Some(DriverInterface::Vfio) => {
                self.vendor_node(rest)
            }
            [name, ref rest @ ..] => self.mdev_node(
                self.vgpus().find(|v| {
                    v.uuid
                        .is_some_and(|uuid| name.len() == 36 && uuid.to_string() == name)
                })?,
                rest,
            ),
        }
    }

    fn type_node(&self, kind: &SimVgpuType, path: &[&str]) -> Option<Node> {
        let from_driver = |text: String| Some(Node::DriverFile(self.address, Ok(text + "\n")));
        let mut devices = self
            .vgpus()
            .filter(|vgpu| vgpu.kind == kind.dir)
            .filter_map(|vgpu| vgpu.uuid);
        match *path {
            [] => dir([
                "available_instances",
                "create",
                "description",
                "device_api",
                "devices",
                "name",
            ]),
            ["create"] => Some(Node::WriteOnly),
            ["name"] => file(&kind.name),
            ["device_api"] => file("vfio-pci"),
            ["devices"] => dir(devices),
            ["devices", name] if devices.any(|uuid| uuid.to_string() == name) => {
                Some(Node::Link(format!("../../../{name}")))
            }
            ["available_instances"] => {
                from_driver(self.state.available(self.gpu, self.vf, kind).to_string())
            }
            ["description"] if !self.state.card(self.gpu).id.is_nvidia() => file(format!(
                "low_gm_size: {}MB\nhigh_gm_size: {}MB\nfence: 4\nresolution: 1920x1200",
                kind.framebuffer_mib / 2,
                kind.framebuffer_mib * 2
            )),
            ["description"] => {
                let (heads, limit, resolution) =
                    match kind.name.trim_end_matches(['4', 'M', 'E']).chars().last() {
                        Some('Q') if kind.framebuffer_mib > 1024 => (4, 60, "7680x4320"),
                        Some('Q') => (4, 60, "5120x2880"),
                        Some('B') => (4, 45, "5120x2880"),
                        Some('A') => (1, 60, "1280x1024"),
                        _ => (1, 60, "4096x2160"),
                    };
                let (size, max) = (kind.framebuffer_mib, kind.max);
                from_driver(format!(
                    "num_heads={heads}, frl_config={limit}, framebuffer={size}M, max_resolution={resolution}, max_instance={max}"
                ))
            }
            _ => None,
        }
    }

    fn vendor_node(&self, path: &[&str]) -> Option<Node> {
        let card = self.state.card(self.gpu);
        let vgpu = self.vgpus().next();
        let text = match *path {
            [] => {
                return dir([
                    "creatable_vgpu_types",
                    "current_vgpu_type",
                    "gpu_instance_id",
                    "placement_id",
                    "vgpu_params",
                ]);
            }
            ["current_vgpu_type"] => format!(
                "{}\n",
                vgpu.and_then(|vgpu| card.type_by_dir(&vgpu.kind))
                    .map_or(0, |kind| kind.number)
            ),
            ["creatable_vgpu_types"] => {
                let creatable = card
                    .types
                    .iter()
                    .filter(|kind| self.state.available(self.gpu, self.vf, kind) > 0);
                creatable.fold("ID    : vGPU Name\n".to_owned(), |text, kind| {
                    text + &format!("{:<6}: {}\n", kind.number, kind.name)
                })
            }
            [name] => return self.vgpu_file(vgpu, name),
            _ => return None,
        };
        Some(Node::DriverFile(self.address, Ok(text)))
    }

    fn mdev_node(&self, vgpu: &SimVgpu, path: &[&str]) -> Option<Node> {
        let is_nvidia = self.state.card(self.gpu).id.is_nvidia();
        match *path {
            [] => dir(["iommu_group", "mdev_type", "remove"]
                .into_iter()
                .chain(is_nvidia.then_some("nvidia"))),
            ["remove"] => Some(Node::WriteOnly),
            ["mdev_type"] => Some(Node::Link(format!("../mdev_supported_types/{}", vgpu.kind))),
            ["iommu_group"] => Some(group_link(vgpu.group)),
            ["nvidia"] if is_nvidia => dir(["gpu_instance_id", "placement_id", "vgpu_params"]
                .into_iter()
                .filter(|name| self.vgpu_file(Some(vgpu), name).is_some())),
            ["nvidia", name] if is_nvidia => self.vgpu_file(Some(vgpu), name),
            _ => None,
        }
    }

    fn vgpu_file(&self, vgpu: Option<&SimVgpu>, name: &str) -> Option<Node> {
        // Vendor VFIO has these two from its first release on.
        let tells_binding = self.state.branch >= DriverBranch::R570
            || self.state.offers(self.gpu, self.vf) == Some(DriverInterface::Vfio);
        let text = match name {
            "vgpu_params" => Some(
                vgpu.map(|vgpu| vgpu.params.replace(',', ", "))
                    .unwrap_or_default(),
            ),
            "gpu_instance_id" if tells_binding => {
                vgpu.map(|vgpu| vgpu.instance.unwrap_or(u32::MAX).to_string())
            }
            "placement_id" if tells_binding => {
                vgpu.map(|vgpu| vgpu.slot.unwrap_or(0xffff).to_string())
            }
            _ => return None,
        };
        Some(Node::DriverFile(
            self.address,
            text.map(|text| text + "\n").ok_or(Errno::ENXIO),
        ))
    }
}

fn group_link(group: u32) -> Node {
    Node::Link(format!("../../../../kernel/iommu_groups/{group}"))
}
