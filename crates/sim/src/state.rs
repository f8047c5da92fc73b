//! Everything that the simulated host is.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, PciAddress, Problem, ProblemCode, listed};

use crate::cards::{self, CardModel, MODELS};
use crate::containers::SimContainer;
use crate::setup::Setup;
use crate::{Breakage, DriverOperation, InjectedFault, NamedIn};

pub(super) const MAX_LOG_LINES: usize = 500;
/// Each GPU has this many IOMMU group numbers, for itself and its VFs.
const GROUPS_PER_GPU: u32 = 300;
const FIRST_MDEV_GROUP: u32 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum DriverInterface {
    /// The vGPU host driver, with mediated devices
    Mdev,
    /// The vGPU host driver, with NVIDIA's vendor VFIO framework
    Vfio,
    /// The ordinary driver: MIG and CUDA, but no vGPUs
    Compute,
}

/// The driver's release branch. They are ordered by age.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
pub enum DriverBranch {
    /// vGPU 16: one type on a GPU, and no word on which MIG instance an idle vGPU has
    #[serde(rename = "535")]
    #[value(name = "535")]
    R535,
    /// vGPU 17: mixed sizes, but a vGPU gets its slot only when its guest starts
    #[serde(rename = "550")]
    #[value(name = "550")]
    R550,
    /// vGPU 18: a vGPU gets its slot when it is made
    #[serde(rename = "570")]
    #[value(name = "570")]
    R570,
    /// vGPU 19
    #[serde(rename = "580")]
    #[value(name = "580")]
    R580,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimState {
    pub hostname: String,
    pub flavour: DriverInterface,
    pub branch: DriverBranch,
    pub(super) cards: BTreeMap<String, CardModel>,
    pub gpus: BTreeMap<PciAddress, SimGpu>,
    pub guests: BTreeMap<String, SimGuest>,
    pub processes: Vec<SimProcess>,
    pub faults: Vec<InjectedFault>,
    /// How much longer the `nvidia` module takes to load, and `nvidia-vgpud` to load the types.
    pub driver_in: Duration,
    pub types_in: Duration,
    pub iommu: bool,
    pub nvml_broken: bool,
    /// `nvidia-vgpu-mgr` is not running.
    #[serde(default)]
    pub manager_down: bool,
    /// `nvidia-vgpud` has run, and found no type for these cards.
    #[serde(default)]
    pub wrong_driver: bool,
    /// The firmware has left no address space for VFs.
    #[serde(default)]
    pub sriov_off: bool,
    #[serde(default)]
    pub mdevctl_absent: bool,
    /// The kernel and the driver have the `dmem` controller.
    #[serde(default)]
    pub dmem: bool,
    #[serde(default)]
    pub(super) mps_broken: bool,
    /// Those that `nvidia-modprobe` has made in this boot.
    #[serde(default)]
    pub(super) nodes: BTreeSet<String>,
    /// The file systems with the guests' definitions are not mounted.
    #[serde(default)]
    pub is_unmounted: bool,
    #[serde(default)]
    pub(super) clock: super::clock::SimClock,
    /// How often the driver has been reloaded in this boot, and how often it had been when each node was made.
    #[serde(default)]
    pub(super) reloads: u32,
    #[serde(default)]
    pub(super) node_reloads: BTreeMap<String, u32>,
    /// The `nvidia-uvm` module is not loaded. Only `nvidia-modprobe` loads it.
    #[serde(default)]
    pub(super) uvm_unloaded: bool,
    #[serde(default)]
    pub(super) variant_loaded: bool,
    #[serde(default)]
    pub setup: Setup,
    /// The NVML queries that answer UNKNOWN.
    #[serde(default)]
    pub failing_calls: BTreeSet<String>,
    /// The mount tables of containers cannot be read.
    #[serde(default)]
    pub unreadable_mounts: bool,
    /// The names of the programs that never end.
    #[serde(default)]
    pub hung_programs: BTreeSet<String>,
    /// The next so many runs of `sriov-manage` die, each at a later stage than the one before.
    pub stranding_runs: u32,
    pub(super) vfio_pci_loaded: bool,
    /// VFIO groups that a real process has opened, with its pid.
    pub(super) open_groups: BTreeMap<u32, u32>,
    /// The latest of this boot's messages, each with its number.
    #[serde(default)]
    pub(super) kernel_log: Vec<(u32, String)>,
    /// The latest changes, oldest first.
    pub log: Vec<String>,
    /// Every time that something was taken from a guest.
    pub harm: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimGpu {
    pub(super) card: String,
    pub(super) serial: String,
    pub(super) group: u32,
    pub driver: Option<String>,
    pub(super) driver_override: Option<String>,
    pub unbind_locked: bool,
    pub mig_mode: bool,
    pub mig_pending: bool,
    pub vfs: Option<SimVfs>,
    pub instances: Vec<SimMigInstance>,
    pub mixed_size: bool,
    /// The policy's number, and the time slice in nanoseconds if one was set.
    pub scheduler: (u32, Option<u32>),
    pub vgpus: Vec<SimVgpu>,
    /// What it got stuck in.
    pub hung: Option<DriverOperation>,
    /// What the driver says it needs, by NVML's numbers, of which 0 is nothing.
    #[serde(default)]
    pub recovery_action: u32,
    #[serde(default)]
    pub breakage: Option<Breakage>,
    /// It has an NVLink that is up.
    #[serde(default)]
    pub nvlink: bool,
    /// The driver keeps it initialised while it has no client.
    #[serde(default)]
    pub persistence_mode: bool,
}

impl SimGpu {
    pub(super) fn is_on_vfio(&self) -> bool {
        self.driver
            .as_deref()
            .is_some_and(|name| name.replace('_', "-").ends_with("vfio-pci"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SimVfs {
    /// They bind to the driver some time after they appear. `None` if they never will.
    pub(super) bound_in: Option<Duration>,
    /// Enabled before the driver had its types, they offer none.
    pub(super) too_early: bool,
    pub wedged: BTreeSet<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimMigInstance {
    pub id: u32,
    pub profile: u32,
    pub start: u32,
    pub size: u32,
    pub compute: Vec<SimComputeInstance>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimComputeInstance {
    pub(super) id: u32,
    pub profile: u32,
    pub(super) start: u32,
    pub slices: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimVgpu {
    pub vf: Option<u16>,
    pub uuid: Option<Uuid>,
    /// The type's directory name.
    pub kind: String,
    pub(super) group: u32,
    pub instance: Option<u32>,
    pub slot: Option<u32>,
    pub params: String,
    /// How much longer the driver is busy with a guest that has stopped.
    pub(super) cooling: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimGuest {
    pub(super) uuid: Uuid,
    /// Each device, with the parent and type that it had when the guest was defined.
    pub devices: Vec<(DeviceRef, String)>,
    #[serde(default)]
    pub(super) named_in: NamedIn,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SimProcess {
    pub pid: u32,
    pub name: String,
    pub guest: Option<String>,
    pub holds: Vec<DeviceRef>,
    /// It keeps only the device's descriptor, which `/proc` cannot put a name to.
    pub closed_group: bool,
    /// It has this GPU open through NVML or CUDA.
    pub client_of: Option<PciAddress>,
    pub cuda: bool,
    pub instance: Option<u32>,
    /// Its systemd unit, and whether that is stopped.
    pub unit: Option<String>,
    pub stopped: bool,
    /// `None` for a guest that has not loaded NVIDIA's driver.
    #[serde(default)]
    pub work: Option<Work>,
    #[serde(default)]
    pub container: Option<SimContainer>,
    /// It has the render node of this GPU open.
    #[serde(default)]
    pub renders_on: Option<PciAddress>,
    /// A security module keeps its descriptors from being read.
    #[serde(default)]
    pub has_unreadable_files: bool,
}

/// What a guest makes of each of its vGPUs, or a container of its share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub percent: u8,
    pub framebuffer_mib: u32,
    pub licensed: bool,
}

pub(super) fn bad(message: impl Into<String>, remedy: impl Into<String>) -> Problem {
    Problem::invalid(ProblemCode::Sim, message, remedy)
}

impl SimState {
    pub fn new(flavour: DriverInterface, branch: DriverBranch) -> Self {
        Self {
            hostname: "gpu01".into(),
            flavour,
            branch,
            cards: BTreeMap::new(),
            gpus: BTreeMap::new(),
            guests: BTreeMap::new(),
            processes: Vec::new(),
            faults: Vec::new(),
            driver_in: Duration::ZERO,
            types_in: Duration::ZERO,
            iommu: true,
            nvml_broken: false,
            manager_down: false,
            wrong_driver: false,
            sriov_off: false,
            mdevctl_absent: false,
            dmem: false,
            mps_broken: false,
            nodes: BTreeSet::new(),
            is_unmounted: false,
            clock: Default::default(),
            unreadable_mounts: false,
            reloads: 0,
            node_reloads: BTreeMap::new(),
            uvm_unloaded: true,
            variant_loaded: false,
            setup: Setup::default(),
            failing_calls: BTreeSet::new(),
            hung_programs: BTreeSet::new(),
            stranding_runs: 0,
            vfio_pci_loaded: false,
            open_groups: BTreeMap::new(),
            kernel_log: Vec::new(),
            log: Vec::new(),
            harm: Vec::new(),
        }
    }

    pub fn add_gpu(&mut self, model: &str, address: PciAddress) -> Result<(), Problem> {
        let model = model.to_ascii_lowercase();
        let card = cards::card(&model, self.branch);
        let card = card.ok_or_else(|| {
            bad(
                format!("there is no model {model:?}"),
                format!("use one of {}", listed(MODELS)),
            )
        })?;
        self.add_card(&model, card, address)
    }

    pub(super) fn add_card(
        &mut self,
        key: &str,
        card: CardModel,
        address: PciAddress,
    ) -> Result<(), Problem> {
        let last = |address: PciAddress, card: &CardModel| match card.total_vfs {
            0 => Some(address),
            total => address.offset(card.vf_offset + u32::from(total - 1) * card.vf_stride),
        };
        let end = last(address, &card).ok_or_else(|| {
            bad(
                format!("{address} leaves no room for VFs"),
                "use a lower address",
            )
        })?;
        let overlaps = |(other, gpu): &(&PciAddress, &SimGpu)| {
            **other <= end && last(**other, self.card(gpu)).is_some_and(|e| address <= e)
        };
        if let Some((other, _)) = self.gpus.iter().find(overlaps) {
            return Err(bad(
                format!("{address} or its VFs would overlap the GPU at {other}"),
                "put each GPU on a bus of its own",
            ));
        }
        let group = (0..)
            .map(|n| 20 + n * GROUPS_PER_GPU)
            .find(|group| self.gpus.values().all(|gpu| gpu.group != *group))
            .unwrap_or(0);
        let seed = format!("{}/{address}/{}", self.hostname, self.log.len());
        let gpu = SimGpu {
            card: key.to_owned(),
            serial: format!(
                "GPU-{}",
                Uuid::new_v5(&Uuid::NAMESPACE_OID, seed.as_bytes())
            ),
            group,
            driver: Some(own_driver(&card).into()),
            driver_override: None,
            unbind_locked: false,
            mig_mode: false,
            mig_pending: false,
            vfs: None,
            instances: Vec::new(),
            mixed_size: false,
            scheduler: (1, None),
            vgpus: Vec::new(),
            hung: None,
            recovery_action: 0,
            breakage: None,
            nvlink: self.setup.fabric.is_some() && card.id.is_nvidia(),
            persistence_mode: false,
        };
        self.cards.insert(key.to_owned(), card);
        self.gpus.insert(address, gpu);
        Ok(())
    }

    /// Whether every reference in a state that was read from disk leads somewhere.
    pub(super) fn is_whole(&self) -> bool {
        let types_exist = |gpu: &SimGpu, card: &CardModel| {
            gpu.vgpus
                .iter()
                .all(|vgpu| card.type_by_dir(&vgpu.kind).is_some())
        };
        self.gpus.values().all(|gpu| {
            self.cards
                .get(&gpu.card)
                .is_some_and(|card| card.vf_stride > 0 && types_exist(gpu, card))
        })
    }

    pub(super) fn card(&self, gpu: &SimGpu) -> &CardModel {
        &self.cards[&gpu.card]
    }

    pub fn card_at(&self, address: PciAddress) -> &CardModel {
        self.card(&self.gpus[&address])
    }

    pub(super) fn vf_address(&self, address: PciAddress, vf: u16) -> Option<PciAddress> {
        let card = self.card(self.gpus.get(&address)?);
        address.offset(card.vf_offset + u32::from(vf) * card.vf_stride)
    }

    /// The GPU that a PCI function belongs to, and which VF it is, if it exists now.
    pub fn locate(&self, function: PciAddress) -> Option<(PciAddress, &SimGpu, Option<u16>)> {
        let (address, gpu) = self.gpus.range(..=function).next_back()?;
        if *address == function {
            return Some((function, gpu, None));
        }
        gpu.vfs.as_ref()?;
        let card = self.card(gpu);
        let is_it = |vf: &u16| {
            address.offset(card.vf_offset + u32::from(*vf) * card.vf_stride) == Some(function)
        };
        Some((*address, gpu, Some((0..card.total_vfs).find(is_it)?)))
    }

    /// The vGPU that a domain's name for it leads to, and its GPU.
    pub fn find_vgpu(&self, device: DeviceRef) -> Option<(PciAddress, &SimVgpu)> {
        match device {
            DeviceRef::Mdev(uuid) => self.gpus.iter().find_map(|(address, gpu)| {
                Some((*address, gpu.vgpus.iter().find(|v| v.uuid == Some(uuid))?))
            }),
            DeviceRef::Pci(function) => {
                let (address, gpu, vf) = self.locate(function)?;
                Some((
                    address,
                    gpu.vgpus
                        .iter()
                        .find(|vgpu| vf.is_some() && vgpu.vf == vf)?,
                ))
            }
        }
    }

    pub fn ref_of(&self, address: PciAddress, vgpu: &SimVgpu) -> DeviceRef {
        vgpu.uuid.map_or_else(
            || DeviceRef::Pci(self.parent_of(address, vgpu)),
            DeviceRef::Mdev,
        )
    }

    pub(super) fn parent_of(&self, address: PciAddress, vgpu: &SimVgpu) -> PciAddress {
        vgpu.vf
            .and_then(|vf| self.vf_address(address, vf))
            .unwrap_or(address)
    }

    /// The number of the file in `/dev/vfio` for a device that has one.
    pub(super) fn group_of(&self, device: DeviceRef) -> Option<u32> {
        match device {
            DeviceRef::Pci(function) if self.locate(function)?.2.is_none() => self
                .gpus
                .get(&function)
                .filter(|gpu| gpu.is_on_vfio())
                .map(|gpu| gpu.group),
            _ => self.find_vgpu(device).map(|(_, vgpu)| vgpu.group),
        }
    }

    pub(super) fn free_mdev_group(&self) -> u32 {
        let groups = || {
            let of_vgpus = self
                .gpus
                .values()
                .flat_map(|gpu| &gpu.vgpus)
                .map(|vgpu| vgpu.group);
            of_vgpus.chain(self.open_groups.keys().copied())
        };
        // Among one number more than there are groups, one is free.
        let mut is_used = vec![false; groups().count() + 1];
        for offset in groups().filter_map(|group| group.checked_sub(FIRST_MDEV_GROUP)) {
            if let Some(flag) = is_used.get_mut(offset as usize) {
                *flag = true;
            }
        }
        (FIRST_MDEV_GROUP..)
            .zip(is_used)
            .find(|(_, is_used)| !is_used)
            .map_or(0, |(group, _)| group)
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &SimProcess> {
        self.processes.iter().filter(|process| !process.stopped)
    }

    pub fn holder(&self, device: DeviceRef) -> Option<&SimProcess> {
        self.running()
            .find(|process| process.holds.contains(&device))
    }

    pub(super) fn is_driver_loaded(&self) -> bool {
        self.driver_in.is_zero() && self.gpus.values().any(|gpu| self.card(gpu).id.is_nvidia())
    }

    pub(super) fn note(&mut self, line: String) {
        if self.log.len() >= MAX_LOG_LINES {
            self.log.remove(0);
        }
        self.log.push(line);
    }

    pub(super) fn is_waiting(&self) -> bool {
        let binding = |gpu: &SimGpu| {
            gpu.vfs
                .as_ref()
                .and_then(|vfs| vfs.bound_in)
                .is_some_and(|left| !left.is_zero())
        };
        let cooling = |gpu: &SimGpu| gpu.vgpus.iter().any(|vgpu| !vgpu.cooling.is_zero());
        !self.driver_in.is_zero()
            || !self.types_in.is_zero()
            || self.gpus.values().any(|gpu| binding(gpu) || cooling(gpu))
    }

    pub fn pass_time(&mut self, time: Duration) {
        let was_loading = !self.driver_in.is_zero();
        self.driver_in = self.driver_in.saturating_sub(time);
        self.types_in = self.types_in.saturating_sub(time);
        for gpu in self.gpus.values_mut() {
            if was_loading && self.driver_in.is_zero() && gpu.driver_override.is_none() {
                gpu.driver.get_or_insert_with(|| "nvidia".into());
            }
            gpu.vfs
                .iter_mut()
                .flat_map(|vfs| &mut vfs.bound_in)
                .for_each(|left| *left = left.saturating_sub(time));
            gpu.vgpus
                .iter_mut()
                .for_each(|vgpu| vgpu.cooling = vgpu.cooling.saturating_sub(time));
        }
    }
}

pub(super) fn own_driver(card: &CardModel) -> &'static str {
    if card.id.is_nvidia() {
        "nvidia"
    } else {
        "i915"
    }
}
