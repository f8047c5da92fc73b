//! What the pools know of the host: one look at it, and their part of the config.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use vgpuctl_core::config::{Config, PoolConfig};
use vgpuctl_core::model::{
    Container, DeviceRef, DeviceUse, Gpu, GpuState, HostUsers, LiveMigInstance, LiveVgpu, Name,
    PciAddress, Problem, ProblemCode, ProblemKind, Process, TypeId, UseKind, VfioNodes, listed,
};
use vgpuctl_host::Host;
use vgpuctl_host::cuda::{self, CudaDriverFiles};

use super::shares::PublishedShares;
use super::{DeviceForm, DeviceStage, PoolDevice};
use crate::reconcile::{GpuReport, RunReport, pause_refusal};

#[derive(Clone, Debug, Default)]
pub struct PoolContext {
    pub report: RunReport,
    pub pools: Vec<PoolConfig>,
    pub numa_nodes: BTreeMap<PciAddress, u32>,
    /// Why the pools stand still, if they do.
    pub halt: Option<Problem>,
    /// The GPUs and VFs on which a device has lately failed to be made.
    pub suspects: BTreeSet<PciAddress>,
    /// `None` unless a GPU of a pool can run CUDA.
    pub userland: Option<Result<CudaDriverFiles, Problem>>,
    /// By the share's device. One that is not here has no CDI file.
    pub deliveries: PublishedShares,
}

pub enum GpuAvailability {
    /// It is in a pool, and what the look shows of it can be trusted.
    Served,
    /// Its driver is not there, or not yet. That is no fault of any device.
    Unseen(Problem),
    /// It is gone, or hangs.
    Lost(Problem),
    /// No pool may write to it.
    Elsewhere,
}

impl PoolContext {
    /// A config with a mistake may lack the lines that let someone in, or that shut them out. The `earlier` pools stay then.
    pub fn new(host: &Host, config: &Config, report: RunReport, earlier: &[PoolConfig]) -> Self {
        let mistake = config.problems.first().map(|first| {
            let message = format!(
                "the pools stand still while the config has a mistake: {}",
                first.placed_message()
            );
            Problem::invalid(
                ProblemCode::ConfigInvalid,
                message,
                "the operator has to mend it, and reload",
            )
        });
        let blind = report
            .problems
            .iter()
            .find(|problem| problem.kind == ProblemKind::Failed && report.gpus.is_empty())
            .cloned();
        let pooled = report
            .gpus
            .iter()
            .filter(|found| found.pool.is_some())
            .map(|found| found.pci_address);
        let runs_cuda = |found: &GpuReport| {
            found.observed.is_pooled
                && found
                    .observed
                    .gpu
                    .as_ref()
                    .is_some_and(|gpu| gpu.cuda.is_some())
        };
        Self {
            userland: report
                .gpus
                .iter()
                .any(runs_cuda)
                .then(|| cuda::userland(host)),
            deliveries: PublishedShares::new(),
            pools: if mistake.is_some() {
                earlier
            } else {
                &config.pools
            }
            .to_vec(),
            numa_nodes: pooled
                .filter_map(|gpu| Some((gpu, host.numa_node(gpu)?)))
                .collect(),
            halt: report
                .observed
                .paused
                .then(pause_refusal)
                .or(mistake)
                .or(blind),
            suspects: BTreeSet::new(),
            report,
        }
    }

    pub fn pool(&self, name: &Name) -> Cow<'_, PoolConfig> {
        self.pools
            .iter()
            .find(|pool| pool.name == *name)
            .map_or_else(
                || Cow::Owned(PoolConfig::named(name.clone())),
                Cow::Borrowed,
            )
    }

    pub fn found(&self, gpu: PciAddress) -> Option<&GpuReport> {
        self.report
            .gpus
            .iter()
            .find(|found| found.pci_address == gpu)
    }

    pub fn gpu(&self, address: PciAddress) -> Option<&Gpu> {
        self.found(address)?.observed.gpu.as_ref()
    }

    /// In the order in which nvidia-smi numbers them.
    pub fn gpus_by_index(&self) -> impl Iterator<Item = &Gpu> {
        let all = self
            .report
            .gpus
            .iter()
            .filter_map(|found| found.observed.gpu.as_ref());
        all.filter(|gpu| gpu.is_on_required_driver())
    }

    pub fn gpus_of<'a>(&'a self, pool: &'a Name) -> impl Iterator<Item = &'a GpuReport> {
        self.report
            .gpus
            .iter()
            .filter(move |found| found.pool.as_ref() == Some(pool))
    }

    pub fn standing(&self, address: PciAddress) -> GpuAvailability {
        let Some(found) = self.found(address).filter(|found| found.observed.is_pooled) else {
            return GpuAvailability::Elsewhere;
        };
        let cause = || {
            let unknown = || {
                Problem::failed(
                    ProblemCode::DriverNotReady,
                    format!("the driver of {address} is not ready"),
                    "wait for it",
                )
            };
            let first = found.standing().1.min_by_key(|problem| problem.kind);
            first.map_or_else(unknown, |problem| Problem {
                places: Vec::new(),
                kind: ProblemKind::Failed,
                ..problem.clone()
            })
        };
        let is_unread = found.problems.iter().any(|problem| {
            matches!(
                problem.code,
                ProblemCode::ReadFailed | ProblemCode::WorkerFailed
            )
        });
        let has_driver = |gpu: &Gpu| {
            !gpu.requires_a_driver() || gpu.is_on_required_driver() && !gpu.is_stranded()
        };
        match &found.observed.gpu {
            _ if found.state == GpuState::Missing || found.hangs() => {
                GpuAvailability::Lost(cause())
            }
            // NVML may not answer for a GPU that has failed. That is not the same as a driver that is still loading.
            Some(gpu) if gpu.blind.is_some() && found.failure().is_some() => {
                GpuAvailability::Lost(cause())
            }
            _ if found.pool.is_none() => GpuAvailability::Elsewhere,
            Some(gpu)
                if has_driver(gpu) && gpu.blind.is_none() && !gpu.lacks_types() && !is_unread =>
            {
                GpuAvailability::Served
            }
            _ => GpuAvailability::Unseen(cause()),
        }
    }

    /// Gives the problem of a GPU that needs a reset or a reboot. Its remedy is the operator's, and not a tenant's.
    pub fn failure(&self, gpu: PciAddress) -> Option<Problem> {
        self.found(gpu)?.failure().cloned()
    }

    /// A definition has the GPU now, or nobody. Whoever is on a VF that was the pool's may be a stranger.
    pub fn has_left(&self, gpu: PciAddress) -> bool {
        self.found(gpu)
            .is_some_and(|found| !found.observed.is_pooled && found.pool.is_none())
    }

    pub fn live(&self, device: &PoolDevice) -> Option<&LiveVgpu> {
        self.found(device.gpu)?
            .vgpus()
            .map(|(live, _)| live)
            .find(|live| is(live, device))
    }

    /// That of a share.
    pub fn instance(&self, device: &PoolDevice) -> Option<&LiveMigInstance> {
        self.gpu(device.gpu)?
            .mig_instances
            .iter()
            .find(|live| is_instance(live, device))
    }

    pub fn exists(&self, device: &PoolDevice) -> bool {
        let is_going = device.stage == DeviceStage::ToClear;
        match device.form {
            DeviceForm::Vgpu => self.live(device).is_some(),
            DeviceForm::MigInstance => self.instance(device).is_some_and(|live| {
                is_going || live.instance.compute == [live.instance.profile.slices]
            }),
            // There is nothing to remove but its users.
            DeviceForm::Mps if is_going => self.use_of(device).is_running(),
            DeviceForm::Mps => self
                .gpu(device.gpu)
                .is_some_and(|gpu| gpu.cuda.is_some() && !gpu.mig_mode),
        }
    }

    /// By the users in `usage`, who may have been looked for since.
    pub fn use_by(&self, usage: &HostUsers, device: &PoolDevice) -> DeviceUse {
        if device.form != DeviceForm::Vgpu {
            let own = usage
                .containers
                .iter()
                .filter(|container| container.ticket.uuid == device.uuid);
            let found = held_by(own.map(Container::as_process).collect());
            return match &usage.container_scan_error {
                Some(cause) if found.holders.is_empty() => {
                    let doubt = Some(format!("a container may have it, as {cause}"));
                    DeviceUse {
                        kind: UseKind::Held,
                        doubt,
                        ..found
                    }
                }
                _ => found,
            };
        }
        if self.has_left(device.gpu) {
            return held_by(Vec::new());
        }
        let refs: Vec<DeviceRef> = [DeviceRef::Mdev(device.uuid)]
            .into_iter()
            .chain(device.vf.map(|_| DeviceRef::Pci(device.parent)))
            .collect();
        usage.of_device(
            &refs,
            self.live(device)
                .map_or(&VfioNodes::default(), |live| &live.nodes),
            false,
        )
    }

    pub fn use_of(&self, device: &PoolDevice) -> DeviceUse {
        if let Some(live) = self
            .instance(device)
            .filter(|live| !live.processes.is_empty())
        {
            return held_by(live.processes.clone());
        }
        let seen = self
            .found(device.gpu)
            .filter(|_| !self.has_left(device.gpu))
            .and_then(|found| found.vgpus().find(|(live, _)| is(live, device)));
        seen.map_or_else(
            || self.use_by(&self.report.observed.usage, device),
            |(_, usage)| usage.clone(),
        )
    }

    /// Who keeps any of these from being removed.
    pub fn blockers<'a>(&self, devices: impl IntoIterator<Item = &'a PoolDevice>) -> Vec<Problem> {
        devices
            .into_iter()
            .filter_map(|device| blocker(device, &self.use_of(device)))
            .collect()
    }

    /// Only a reading says so: that nothing has it open, or that the driver finds it at rest.
    pub fn is_idle(&self, device: &PoolDevice, percent: u32) -> bool {
        let (GpuAvailability::Served, Some(live)) = (self.standing(device.gpu), self.live(device))
        else {
            return false;
        };
        let (usage, all) = (self.use_of(device), &self.report.observed.usage);
        if !usage.is_running() {
            return !all.scan_incomplete
                && all.hidden_holders.is_empty()
                && all.claims.unknown.is_empty();
        }
        let reading = self
            .found(device.gpu)
            .and_then(|found| found.observed.load.as_ref()?.of(live, &usage)?.percent);
        reading.is_some_and(|busy| {
            [busy.sm, busy.memory, busy.encoder, busy.decoder]
                .iter()
                .all(|own| *own <= percent)
        })
    }
}

pub(super) fn is(live: &LiveVgpu, device: &PoolDevice) -> bool {
    live.parent == device.parent
        && live.type_id == device.type_id
        && live.uuid.is_none_or(|uuid| uuid == device.uuid)
}

pub(super) fn is_instance(live: &LiveMigInstance, device: &PoolDevice) -> bool {
    Some(live.instance.span.start) == device.start
        && TypeId::of_profile(&live.instance.profile) == device.type_id
}

pub fn not_in_pool(gpu: PciAddress) -> Problem {
    let remedy = "give back what is on it, or have the operator put it in the pool again";
    Problem::failed(
        ProblemCode::NotInPool,
        format!("{gpu} is no longer in a pool"),
        remedy,
    )
}

fn held_by(holders: Vec<Process>) -> DeviceUse {
    DeviceUse {
        kind: if holders.is_empty() {
            UseKind::Idle
        } else {
            UseKind::Held
        },
        holders,
        ..DeviceUse::default()
    }
}

/// That it has not been idle for long does not count: its user, or its time, says that it is done with.
pub(super) fn blocker(device: &PoolDevice, usage: &DeviceUse) -> Option<Problem> {
    (usage.is_busy(false) && !usage.settling).then_some(())?;
    let guests = listed(usage.guests.iter().map(|guest| &guest.name));
    let (code, who) = match &usage.doubt {
        _ if !guests.is_empty() && usage.is_running() => (
            ProblemCode::DeviceHeld,
            format!("guest {guests} is running on it"),
        ),
        _ if !guests.is_empty() => (ProblemCode::DeviceClaimed, usage.stopped_claim().0),
        Some(doubt) => (
            if usage.is_running() {
                ProblemCode::DeviceHeld
            } else {
                ProblemCode::DeviceClaimed
            },
            doubt.clone(),
        ),
        None if usage.holders.is_empty() => (
            ProblemCode::DeviceHeld,
            "the driver says that a guest is running on it".to_owned(),
        ),
        None => (
            ProblemCode::DeviceHeld,
            format!("it is held by {}", listed(&usage.holders)),
        ),
    };
    let remedy = match &usage.unknown_claims {
        Some(unknown) => unknown.remedy(),
        None if usage.is_only_in_save_images => usage.stopped_claim().1,
        None if device.form == DeviceForm::Vgpu => {
            "shut the guest off, and detach the device from it".to_owned()
        }
        None => "stop that first".to_owned(),
    };
    Some(Problem::blocked(
        code,
        format!("{device} is in use: {who}"),
        remedy,
    ))
}
