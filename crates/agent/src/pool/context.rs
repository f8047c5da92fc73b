//! What the pools know of the host: one observation of it, and their part of the config.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use vgpuctl_core::config::{Config, PoolConfig, UserQuota};
use vgpuctl_core::model::{
    DeviceRef, DeviceUse, DeviceUseState, GpuState, HostDeviceUsers, HostProcess, LiveMigInstance,
    LiveVgpu, ObjectName, ObservedGpu, PciAddress, Problem, ProblemCode, ProblemKind,
    ShareContainer, VfioNodes, VgpuTypeId, comma_separated,
};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::Host;
use vgpuctl_host::cuda::{self, CudaDriverFiles};

use super::fixed_mig_modes::FixedMigModes;
use super::shares::ShareCdiResults;
use super::{DeviceLifecycleStage, PoolDevice, PoolDeviceKind};
use crate::reconcile::{GpuReconcileReport, ReconcileReport, pause_refusal};

#[derive(Clone, Debug, Default)]
pub struct PoolHostContext {
    pub root: HostRoot,
    pub report: ReconcileReport,
    pub pools: Vec<PoolConfig>,
    pub numa_nodes: BTreeMap<PciAddress, u32>,
    /// This problem says why the pools make no changes, if they are halted.
    pub halt_reason: Option<Problem>,
    /// A device has lately failed to be created on each of these GPUs and VFs.
    pub suspect_addresses: BTreeSet<PciAddress>,
    /// The driver's files are looked for only if a GPU of a pool can run CUDA.
    pub cuda_driver_files: Option<Result<CudaDriverFiles, Problem>>,
    /// The key is the UUID of a share's device. A share that is not here has no CDI file.
    pub published_shares: ShareCdiResults,
    /// The cluster's leader has given these quotas.
    pub cluster_quotas: BTreeMap<ObjectName, UserQuota>,
    pub fixed_mig_modes: FixedMigModes,
}

/// Whether a pool can work on a GPU now.
pub enum PoolGpuAvailability {
    /// The GPU is in a pool, and what the observation shows of it can be trusted.
    Served,
    /// The GPU's driver is not there, or not yet. That is no fault of any device.
    DriverNotReady(Problem),
    /// The GPU is gone, or hangs.
    Lost(Problem),
    /// No pool may write to the GPU.
    NotInPool,
}

impl PoolHostContext {
    /// Keeps the `earlier` pools if the config has a mistake, since it may then lack the lines that
    /// let someone in or shut them out.
    pub fn new(
        host: &Host,
        config: &Config,
        report: ReconcileReport,
        earlier: &[PoolConfig],
    ) -> Self {
        let mistake = config.problems.first().map(|first| {
            let message = format!(
                "the pools stand still while the config has a mistake: {}",
                first.message_with_location()
            );
            Problem::invalid(
                ProblemCode::ConfigInvalid,
                message,
                "the operator has to fix it, and reload",
            )
        });
        let observation_failure = report
            .problems
            .iter()
            .find(|problem| problem.kind == ProblemKind::Failed && report.gpus.is_empty())
            .cloned();
        let pooled = report
            .gpus
            .iter()
            .filter(|gpu_report| gpu_report.pool.is_some())
            .map(|gpu_report| gpu_report.pci_address);
        let runs_cuda = |gpu_report: &GpuReconcileReport| {
            let gpu = gpu_report.observed.gpu.as_ref();
            gpu_report.observed.is_pooled && gpu.is_some_and(|gpu| gpu.cuda.is_some())
        };
        let has_cuda = report.gpus.iter().any(runs_cuda);
        let pause = report.observed.paused.then(pause_refusal);
        let pools = if mistake.is_some() {
            earlier
        } else {
            &config.pools
        };
        Self {
            root: host.root.clone(),
            cuda_driver_files: has_cuda.then(|| cuda::find_driver_files(host)),
            published_shares: ShareCdiResults::new(),
            pools: pools.to_vec(),
            numa_nodes: pooled
                .filter_map(|gpu| Some((gpu, host.numa_node(gpu)?)))
                .collect(),
            halt_reason: pause.or(mistake).or(observation_failure),
            suspect_addresses: BTreeSet::new(),
            cluster_quotas: BTreeMap::new(),
            fixed_mig_modes: FixedMigModes::new(),
            report,
        }
    }

    /// Gives this context with the users as they are now. The last observation may be seconds old, and a function that
    /// a stranger has taken since must go to nobody else.
    pub fn with_users(&self, users: HostDeviceUsers) -> Self {
        let mut context = self.clone();
        context.report.observed.usage = users;
        context
    }

    pub fn pool(&self, name: &ObjectName) -> Cow<'_, PoolConfig> {
        match self.pools.iter().find(|pool| pool.name == *name) {
            Some(pool) => Cow::Borrowed(pool),
            None => Cow::Owned(PoolConfig::with_defaults(name.clone())),
        }
    }

    /// Gives the pool's quota, which in a cluster is the strictest of all hosts'.
    pub fn quota_of(&self, pool: &PoolConfig) -> UserQuota {
        match self.cluster_quotas.get(&pool.name) {
            Some(quota) if pool.is_of_cluster => pool.quota.strictest(*quota),
            _ => pool.quota,
        }
    }

    pub fn gpu_report(&self, gpu: PciAddress) -> Option<&GpuReconcileReport> {
        self.report
            .gpus
            .iter()
            .find(|gpu_report| gpu_report.pci_address == gpu)
    }

    pub fn gpu(&self, address: PciAddress) -> Option<&ObservedGpu> {
        self.gpu_report(address)?.observed.gpu.as_ref()
    }

    /// Gives the GPUs in the order in which nvidia-smi numbers them.
    pub fn gpus_by_index(&self) -> impl Iterator<Item = &ObservedGpu> {
        let all = self.report.observed_gpus();
        all.filter(|gpu| gpu.is_on_nvml_driver())
    }

    pub fn gpus_of<'a>(
        &'a self,
        pool: &'a ObjectName,
    ) -> impl Iterator<Item = &'a GpuReconcileReport> {
        self.report
            .gpus
            .iter()
            .filter(move |gpu_report| gpu_report.pool.as_ref() == Some(pool))
    }

    pub(super) fn observed_gpus_of<'a>(
        &'a self,
        pool: &'a ObjectName,
    ) -> impl Iterator<Item = &'a ObservedGpu> {
        self.gpus_of(pool)
            .filter_map(|gpu_report| gpu_report.observed.gpu.as_ref())
    }

    pub(super) fn host_users(&self) -> &HostDeviceUsers {
        &self.report.observed.usage
    }

    /// Says whether the driver's MPS programs are installed.
    pub(super) fn has_mps(&self) -> bool {
        matches!(&self.cuda_driver_files, Some(Ok(files)) if files.has_mps)
    }

    pub(super) fn is_served(&self, gpu: PciAddress) -> bool {
        matches!(self.availability(gpu), PoolGpuAvailability::Served)
    }

    pub(super) fn is_lost(&self, gpu: PciAddress) -> bool {
        matches!(self.availability(gpu), PoolGpuAvailability::Lost(_))
    }

    pub fn availability(&self, address: PciAddress) -> PoolGpuAvailability {
        let Some(gpu_report) = self
            .gpu_report(address)
            .filter(|gpu_report| gpu_report.observed.is_pooled)
        else {
            return PoolGpuAvailability::NotInPool;
        };
        let cause = || {
            let unknown = || {
                Problem::failed(
                    ProblemCode::DriverNotReady,
                    format!("the driver of {address} is not ready"),
                    "wait for it",
                )
            };
            let first = gpu_report
                .state_and_problems()
                .1
                .min_by_key(|problem| problem.kind);
            first.map_or_else(unknown, |problem| Problem {
                places: Vec::new(),
                kind: ProblemKind::Failed,
                ..problem.clone()
            })
        };
        let is_unread = gpu_report.problems.iter().any(|problem| {
            matches!(
                problem.code,
                ProblemCode::ReadFailed | ProblemCode::WorkerFailed
            )
        });
        let has_driver = |gpu: &ObservedGpu| {
            !gpu.requires_a_driver() || gpu.is_on_required_driver() && !gpu.is_half_unbound()
        };
        match &gpu_report.observed.gpu {
            _ if gpu_report.state == GpuState::Missing || gpu_report.hangs() => {
                PoolGpuAvailability::Lost(cause())
            }
            // NVML may not answer for a GPU that has failed. That is not the same as a driver that
            // is still loading.
            Some(gpu) if gpu.nvml_unavailable.is_some() && gpu_report.failure().is_some() => {
                PoolGpuAvailability::Lost(cause())
            }
            _ if gpu_report.pool.is_none() => PoolGpuAvailability::NotInPool,
            Some(gpu)
                if gpu.is_passed_through()
                    && gpu_report.observed.baseline.passthrough
                    && !is_unread =>
            {
                PoolGpuAvailability::Served
            }
            Some(gpu)
                if has_driver(gpu)
                    && gpu.nvml_unavailable.is_none()
                    && !gpu.lacks_types()
                    && !is_unread =>
            {
                PoolGpuAvailability::Served
            }
            _ => PoolGpuAvailability::DriverNotReady(cause()),
        }
    }

    /// Gives the problem of a GPU that needs a reset or a reboot. Its remedy is the operator's, and
    /// not a tenant's.
    pub fn gpu_failure(&self, gpu: PciAddress) -> Option<Problem> {
        self.gpu_report(gpu)?.failure().cloned()
    }

    /// Says whether the GPU now belongs to a definition, or to nobody. A guest on a VF that was the
    /// pool's may then be a stranger.
    pub fn has_left_pools(&self, gpu: PciAddress) -> bool {
        self.gpu_report(gpu)
            .is_some_and(|gpu_report| !gpu_report.observed.is_pooled && gpu_report.pool.is_none())
    }

    pub fn live_vgpu(&self, device: &PoolDevice) -> Option<&LiveVgpu> {
        self.gpu_report(device.gpu)?
            .vgpus()
            .map(|(live, _)| live)
            .find(|live| is_same_vgpu(live, device))
    }

    /// Gives the MIG instance of a share's device.
    pub fn live_instance(&self, device: &PoolDevice) -> Option<&LiveMigInstance> {
        self.gpu(device.gpu)?
            .mig_instances
            .iter()
            .find(|live| is_same_instance(live, device))
    }

    /// Says whether the device is there for its partition. One that may outlast its removal has left once nobody has it.
    pub fn exists(&self, device: &PoolDevice) -> bool {
        let has_left = device.stage == DeviceLifecycleStage::ToClear
            && (device.is_plain_vf() || device.form == PoolDeviceKind::WholeGpu)
            && self.blockers([device]).is_empty();
        self.is_on_its_gpu(device) && !has_left
    }

    pub(super) fn is_on_its_gpu(&self, device: &PoolDevice) -> bool {
        let is_being_removed = device.stage == DeviceLifecycleStage::ToClear;
        match device.form {
            PoolDeviceKind::Vgpu => self.live_vgpu(device).is_some(),
            PoolDeviceKind::WholeGpu => self
                .gpu(device.gpu)
                .is_some_and(ObservedGpu::is_passed_through),
            PoolDeviceKind::MigInstance => self.live_instance(device).is_some_and(|live| {
                is_being_removed || live.instance.compute == [live.instance.profile.slices]
            }),
            // A share outside MIG has nothing to remove but its users.
            PoolDeviceKind::Mps | PoolDeviceKind::Library if is_being_removed => {
                self.use_of(device).is_running()
            }
            PoolDeviceKind::Mps | PoolDeviceKind::Library => self
                .gpu(device.gpu)
                .is_some_and(|gpu| gpu.cuda.is_some() && !gpu.mig_mode),
        }
    }

    /// Says how the device is used according to `usage`, which may be newer than this context.
    pub fn use_according_to(&self, usage: &HostDeviceUsers, device: &PoolDevice) -> DeviceUse {
        if !device.form.is_for_guests() {
            let containers = usage
                .containers
                .iter()
                .filter(|container| container.mount.uuid == device.uuid);
            let device_use = held_by(containers.map(ShareContainer::as_process).collect());
            return match &usage.container_scan_error {
                Some(cause) if device_use.holders.is_empty() => {
                    let uncertainty = Some(format!("a container may have it, as {cause}"));
                    DeviceUse {
                        kind: DeviceUseState::Held,
                        busy_reason: uncertainty,
                        ..device_use
                    }
                }
                _ => device_use,
            };
        }
        if self.has_left_pools(device.gpu) {
            return held_by(Vec::new());
        }
        if device.form == PoolDeviceKind::WholeGpu {
            let nodes = self.gpu(device.gpu).map(|gpu| gpu.nodes.clone());
            return usage.of_device(&[device.device_ref()], &nodes.unwrap_or_default(), false);
        }
        let refs: Vec<DeviceRef> = [DeviceRef::Mdev(device.uuid)]
            .into_iter()
            .chain(device.vf.map(|_| DeviceRef::Pci(device.parent)))
            .collect();
        usage.of_device(
            &refs,
            self.live_vgpu(device)
                .map_or(&VfioNodes::default(), |live| &live.nodes),
            false,
        )
    }

    pub fn use_of(&self, device: &PoolDevice) -> DeviceUse {
        if let Some(live) = self
            .live_instance(device)
            .filter(|live| !live.processes.is_empty())
        {
            return held_by(live.processes.clone());
        }
        if !self.has_left_pools(device.gpu)
            && let Some(gpu_report) = self.gpu_report(device.gpu)
            && let Some((_, usage)) = gpu_report
                .vgpus()
                .find(|(live, _)| is_same_vgpu(live, device))
        {
            return usage.clone();
        }
        self.use_according_to(self.host_users(), device)
    }

    /// Gives a problem for each of these devices that a user keeps from being removed.
    pub fn blockers<'a>(&self, devices: impl IntoIterator<Item = &'a PoolDevice>) -> Vec<Problem> {
        devices
            .into_iter()
            .filter_map(|device| blocker(device, &self.use_of(device)))
            .collect()
    }

    /// Says whether a reading shows the device to be idle: nothing has it open, or the driver finds
    /// it at rest.
    pub fn is_idle(&self, device: &PoolDevice, percent: u32) -> bool {
        if !device.form.is_for_guests() || !self.exists(device) || !self.is_served(device.gpu) {
            return false;
        }
        let usage = self.use_of(device);
        let users = self.host_users();
        if !usage.is_running() {
            return !users.scan_incomplete
                && users.hidden_holders.is_empty()
                && users.claims.unknown.is_empty();
        }
        let reading = self.gpu_report(device.gpu).and_then(|gpu_report| {
            gpu_report
                .observed
                .load
                .as_ref()?
                .of_vgpu(self.live_vgpu(device)?, &usage)?
                .percent
        });
        reading.is_some_and(|busy| {
            [busy.sm, busy.memory, busy.encoder, busy.decoder]
                .iter()
                .all(|utilization| *utilization <= percent)
        })
    }
}

pub(super) fn is_same_vgpu(live: &LiveVgpu, device: &PoolDevice) -> bool {
    live.parent == device.parent
        && live.type_id == device.type_id
        && live.uuid.is_none_or(|uuid| uuid == device.uuid)
}

pub(super) fn is_same_instance(live: &LiveMigInstance, device: &PoolDevice) -> bool {
    Some(live.instance.span.start) == device.start
        && VgpuTypeId::of_profile(&live.instance.profile) == device.type_id
}

pub fn not_in_pool(gpu: PciAddress) -> Problem {
    let remedy = "give back what is on it, or have the operator put it in the pool again";
    Problem::failed(
        ProblemCode::NotInPool,
        format!("{gpu} is no longer in a pool"),
        remedy,
    )
}

fn held_by(holders: Vec<HostProcess>) -> DeviceUse {
    DeviceUse {
        kind: if holders.is_empty() {
            DeviceUseState::Idle
        } else {
            DeviceUseState::Held
        },
        holders,
        ..DeviceUse::default()
    }
}

/// Says who keeps a device from being removed. A device need not have been idle for long, since its
/// user, or its time, says that it is done with.
pub(super) fn blocker(device: &PoolDevice, usage: &DeviceUse) -> Option<Problem> {
    if !usage.is_busy(false) || usage.settling {
        return None;
    }
    let guests = comma_separated(&usage.guests);
    let (code, who) = match &usage.busy_reason {
        _ if !guests.is_empty() && usage.is_running() => (
            ProblemCode::DeviceHeld,
            format!("guest {guests} is running on it"),
        ),
        _ if !guests.is_empty() => (ProblemCode::DeviceClaimed, usage.stopped_claim().0),
        Some(uncertainty) if usage.is_running() => (ProblemCode::DeviceHeld, uncertainty.clone()),
        Some(uncertainty) => (ProblemCode::DeviceClaimed, uncertainty.clone()),
        None if usage.holders.is_empty() => (
            ProblemCode::DeviceHeld,
            "the driver says that a guest is running on it".to_owned(),
        ),
        None => (
            ProblemCode::DeviceHeld,
            format!("it is held by {}", comma_separated(&usage.holders)),
        ),
    };
    let remedy = match &usage.unknown_claims {
        Some(unknown) => unknown.remedy(),
        None if usage.is_only_in_save_images => usage.stopped_claim().1,
        None if device.form.is_for_guests() => {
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
