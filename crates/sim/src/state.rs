//! The state of the simulated host. Its fields are the format of `sim/host.json`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, PciAddress, Problem, ProblemCode, comma_separated};

use crate::cards::{self, CARD_MODELS, PLAIN_VF_MODEL, SimCardModel};
use crate::containers::SimContainer;
use crate::setup::SimPersistentSettings;
use crate::xe::SimXeState;
use crate::{GuestDeviceNaming, InjectedFault, SimDriverOperation, SimGpuFailure};

pub(super) const MAX_LOG_LINES: usize = 500;
/// Each GPU has this many IOMMU group numbers, for itself and its VFs.
const GROUPS_PER_GPU: u32 = 300;
/// The driver starts with the best-effort policy, and no time slice.
const DEFAULT_SCHEDULER: (u32, Option<u32>) = (1, None);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum SimDriverInterface {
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
    pub flavour: SimDriverInterface,
    pub branch: DriverBranch,
    pub(super) cards: BTreeMap<String, SimCardModel>,
    pub gpus: BTreeMap<PciAddress, SimGpu>,
    pub guests: BTreeMap<String, SimGuest>,
    pub processes: Vec<SimProcess>,
    pub faults: Vec<InjectedFault>,
    /// The `nvidia` module takes this much longer to load.
    pub driver_in: Duration,
    /// `nvidia-vgpud` takes this much longer to load the types.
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
    /// `nvidia-modprobe` has made these device nodes in this boot.
    #[serde(default)]
    pub(super) nodes: BTreeSet<String>,
    /// The file systems with the guests' definitions are not mounted.
    #[serde(default)]
    pub is_unmounted: bool,
    #[serde(default)]
    pub(super) clock: super::clock::SimClock,
    /// The driver has been reloaded this often in this boot.
    #[serde(default)]
    pub(super) reloads: u32,
    /// The driver had been reloaded this often when each device node was made.
    #[serde(default)]
    pub(super) node_reloads: BTreeMap<String, u32>,
    /// The `nvidia-uvm` module is not loaded. Only `nvidia-modprobe` loads it.
    #[serde(default)]
    pub(super) uvm_unloaded: bool,
    #[serde(default)]
    pub(super) variant_loaded: bool,
    #[serde(default)]
    pub setup: SimPersistentSettings,
    /// These NVML queries answer UNKNOWN.
    #[serde(default)]
    pub failing_calls: BTreeSet<String>,
    /// The mount tables of containers cannot be read.
    #[serde(default)]
    pub unreadable_mounts: bool,
    /// The programs with these names never end.
    #[serde(default)]
    pub hung_programs: BTreeSet<String>,
    /// The next so many runs of `sriov-manage` die, each at a later stage than the one before.
    pub stranding_runs: u32,
    pub(super) vfio_pci_loaded: bool,
    /// A real process has opened each of these VFIO groups. The value is its pid.
    pub(super) open_groups: BTreeMap<u32, u32>,
    /// These are the latest kernel messages of this boot, each with its sequence number.
    #[serde(default)]
    pub(super) kernel_log: Vec<(u32, String)>,
    /// These are the latest changes to the host, oldest first.
    pub log: Vec<String>,
    /// A line is added here every time that something is taken from a guest.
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
    pub vfs: Option<SimSriovState>,
    pub instances: Vec<SimMigInstance>,
    pub mixed_size: bool,
    /// The pair is the policy's number, and the time slice in nanoseconds if one was set.
    pub scheduler: (u32, Option<u32>),
    pub vgpus: Vec<SimVgpu>,
    /// The GPU is stuck in this operation.
    pub hung: Option<SimDriverOperation>,
    /// The driver asks for this recovery action, by NVML's numbers, of which 0 is none.
    #[serde(default)]
    pub recovery_action: u32,
    #[serde(default)]
    pub breakage: Option<SimGpuFailure>,
    /// The GPU has an NVLink that is up.
    #[serde(default)]
    pub nvlink: bool,
    /// The driver keeps the GPU initialised while it has no client.
    #[serde(default)]
    pub persistence_mode: bool,
    #[serde(default)]
    pub xe: SimXeState,
}

impl SimGpu {
    pub(super) fn is_on_nvidia(&self) -> bool {
        self.driver.as_deref() == Some("nvidia")
    }

    /// Turns mixed-size mode off, and restores the default scheduler.
    pub(super) fn reset_vgpu_modes(&mut self) {
        self.mixed_size = false;
        self.scheduler = DEFAULT_SCHEDULER;
    }

    pub(super) fn is_on_vfio(&self) -> bool {
        self.driver
            .as_deref()
            .is_some_and(|name| name.replace('_', "-").ends_with("vfio-pci"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SimSriovState {
    /// The VFs bind to the driver after this much more time, or never if it is `None`.
    pub(super) bound_in: Option<Duration>,
    /// The VFs were enabled before the driver had its types, so they offer none.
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
    /// The vGPU's type has this directory name.
    pub kind: String,
    pub(super) group: u32,
    pub instance: Option<u32>,
    pub slot: Option<u32>,
    pub params: String,
    /// The driver stays busy for this much longer with a guest that has stopped.
    pub(super) cooling: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimGuest {
    pub(super) uuid: Uuid,
    /// Each device comes with the parent and type that it had when the guest was defined.
    pub devices: Vec<(DeviceRef, String)>,
    #[serde(default)]
    pub(super) named_in: GuestDeviceNaming,
    /// The guest is an instance of Nova's, with this name and this project.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) in_nova: Option<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SimProcess {
    pub pid: u32,
    pub name: String,
    pub guest: Option<String>,
    pub holds: Vec<DeviceRef>,
    /// The process keeps only the device's descriptor, which `/proc` cannot put a name to.
    pub closed_group: bool,
    /// The process has this GPU open through NVML or CUDA.
    pub client_of: Option<PciAddress>,
    pub cuda: bool,
    pub instance: Option<u32>,
    /// The process belongs to this systemd unit.
    pub unit: Option<String>,
    /// The process's unit is stopped.
    pub stopped: bool,
    /// A guest that has not loaded NVIDIA's driver has no workload.
    #[serde(default)]
    pub work: Option<SimWorkload>,
    #[serde(default)]
    pub container: Option<SimContainer>,
    /// The process has the render node of this GPU open.
    #[serde(default)]
    pub renders_on: Option<PciAddress>,
    /// A security module keeps the process's descriptors from being read.
    #[serde(default)]
    pub has_unreadable_files: bool,
}

/// The load that a guest puts on each of its vGPUs, or a container on its share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimWorkload {
    pub percent: u8,
    pub framebuffer_mib: u32,
    pub licensed: bool,
}

pub(super) fn invalid(message: impl Into<String>, remedy: impl Into<String>) -> Problem {
    Problem::invalid(ProblemCode::Sim, message, remedy)
}

/// Reports that the host lacks an object, such as a GPU or a guest.
pub(super) fn not_found(noun: &str, name: impl std::fmt::Display) -> Problem {
    invalid(
        format!("there is no {noun} {name}"),
        "`vgpuctl status` lists them",
    )
}

pub(super) fn refused(message: impl Into<String>, remedy: &str) -> Problem {
    Problem::failed(ProblemCode::Sim, message, remedy)
}

impl SimState {
    pub fn new(flavour: SimDriverInterface, branch: DriverBranch) -> Self {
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
            setup: SimPersistentSettings::default(),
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
            invalid(
                format!("there is no model {model:?}"),
                format!(
                    "use one of {}, {PLAIN_VF_MODEL}",
                    comma_separated(CARD_MODELS)
                ),
            )
        })?;
        self.add_card(&model, card, address)
    }

    pub(super) fn add_card(
        &mut self,
        key: &str,
        card: SimCardModel,
        address: PciAddress,
    ) -> Result<(), Problem> {
        let last_function = |address: PciAddress, card: &SimCardModel| match card.total_vfs {
            0 => Some(address),
            total => address.offset(card.vf_offset + u32::from(total - 1) * card.vf_stride),
        };
        let end = last_function(address, &card).ok_or_else(|| {
            invalid(
                format!("{address} leaves no room for VFs"),
                "use a lower address",
            )
        })?;
        let overlaps = |(other, gpu): &(&PciAddress, &SimGpu)| {
            **other <= end
                && last_function(**other, self.card(gpu))
                    .is_some_and(|other_end| address <= other_end)
        };
        if let Some((other, _)) = self.gpus.iter().find(overlaps) {
            return Err(invalid(
                format!("{address} or its VFs would overlap the GPU at {other}"),
                "put each GPU on a bus of its own",
            ));
        }
        let group = (0..)
            .map(|index| 20 + index * GROUPS_PER_GPU)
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
            driver: Some(default_driver(&card).into()),
            driver_override: None,
            unbind_locked: false,
            mig_mode: false,
            mig_pending: false,
            vfs: None,
            instances: Vec::new(),
            mixed_size: false,
            scheduler: DEFAULT_SCHEDULER,
            vgpus: Vec::new(),
            hung: None,
            recovery_action: 0,
            breakage: None,
            nvlink: self.setup.fabric.is_some() && card.id.is_nvidia(),
            persistence_mode: false,
            xe: SimXeState::default(),
        };
        self.cards.insert(key.to_owned(), card);
        self.gpus.insert(address, gpu);
        Ok(())
    }

    /// Says whether every card and type that a stored state names is described in it.
    pub(super) fn has_valid_references(&self) -> bool {
        let types_exist = |gpu: &SimGpu, card: &SimCardModel| {
            gpu.vgpus
                .iter()
                .all(|vgpu| card.is_xe() || card.type_by_dir(&vgpu.kind).is_some())
        };
        self.gpus.values().all(|gpu| {
            self.cards
                .get(&gpu.card)
                .is_some_and(|card| card.vf_stride > 0 && types_exist(gpu, card))
        })
    }

    pub fn log_change(&mut self, line: String) {
        if self.log.len() >= MAX_LOG_LINES {
            self.log.remove(0);
        }
        self.log.push(line);
    }

    pub(super) fn has_pending_timers(&self) -> bool {
        let is_binding = |gpu: &SimGpu| {
            gpu.vfs
                .as_ref()
                .and_then(|vfs| vfs.bound_in)
                .is_some_and(|left| !left.is_zero())
        };
        let is_vgpu_busy = |gpu: &SimGpu| gpu.vgpus.iter().any(|vgpu| !vgpu.cooling.is_zero());
        !self.driver_in.is_zero()
            || !self.types_in.is_zero()
            || self
                .gpus
                .values()
                .any(|gpu| is_binding(gpu) || is_vgpu_busy(gpu))
    }

    pub fn pass_time(&mut self, time: Duration) {
        let was_loading = !self.driver_in.is_zero();
        self.driver_in = self.driver_in.saturating_sub(time);
        self.types_in = self.types_in.saturating_sub(time);
        for gpu in self.gpus.values_mut() {
            if was_loading && self.driver_in.is_zero() && gpu.driver_override.is_none() {
                gpu.driver.get_or_insert_with(|| "nvidia".into());
            }
            if let Some(SimSriovState {
                bound_in: Some(left),
                ..
            }) = &mut gpu.vfs
            {
                *left = left.saturating_sub(time);
            }
            for vgpu in &mut gpu.vgpus {
                vgpu.cooling = vgpu.cooling.saturating_sub(time);
            }
        }
    }
}

pub(super) fn default_driver(card: &SimCardModel) -> &'static str {
    if card.id.is_nvidia() {
        "nvidia"
    } else if card.is_xe() {
        crate::xe::DRIVER
    } else {
        "i915"
    }
}
