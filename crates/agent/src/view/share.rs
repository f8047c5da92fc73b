//! Makes the API's document of a share: the limits asked for, those in force, and each container's
//! use.

use vgpuctl_api::share::{
    ContainerResource, EnforcedLimit, EnforcedLimits, LimitEnforcement, RequestedLimits,
    ShareResource, ShareState,
};
use vgpuctl_core::model::{
    Problem, ProblemCode, ProcessLoad, ShareContainer, ShareMechanism, comma_separated, plural,
};

use crate::pool::shares::{self, Share};
use crate::pool::{
    Partition, PartitionState, PoolDevice, PoolDeviceKind, PoolHostContext, PoolSnapshot,
};

/// A share that has its device.
struct ShareWithDevice<'a> {
    share: &'a Share,
    device: &'a PoolDevice,
    context: &'a PoolHostContext,
}

impl ShareWithDevice<'_> {
    fn mechanism(&self) -> Option<ShareMechanism> {
        self.context
            .published_shares
            .get(&self.device.uuid)?
            .as_ref()
            .ok()
            .copied()
    }

    /// Returns the limits on a container that has started with this percentage, and goes through
    /// MPS.
    fn enforced(&self, percent: Option<u32>) -> EnforcedLimits {
        if let Some(live) = self.context.live_instance(self.device) {
            let catalogue = self
                .context
                .gpu(self.device.gpu)
                .and_then(|gpu| gpu.catalogue.as_ref());
            let percent =
                catalogue.map(|catalogue| catalogue.percent_of(&live.instance.profile).into());
            return EnforcedLimits {
                percent: EnforcedLimit::of(percent, LimitEnforcement::Hardware),
                memory_mib: EnforcedLimit::of(
                    Some(self.device.memory_mib),
                    LimitEnforcement::Hardware,
                ),
                priority: LimitEnforcement::None,
            };
        }
        if self.mechanism().is_none() {
            return EnforcedLimits::default();
        }
        EnforcedLimits {
            percent: EnforcedLimit::of(percent.map(u64::from), LimitEnforcement::Cooperative),
            memory_mib: EnforcedLimit::of(
                Some(self.share.memory_mib),
                LimitEnforcement::Cooperative,
            ),
            priority: LimitEnforcement::Cooperative,
        }
    }

    /// Returns the load of the container's processes, if the last observation had both the
    /// container and a reading.
    fn processes(&self, container: &ShareContainer) -> Option<Vec<ProcessLoad>> {
        let observed = &self.context.report.observed.usage.containers;
        let seen = observed
            .iter()
            .find(|seen| seen.mount == container.mount && seen.id == container.id)?;
        let gpu_report = self.context.gpu_report(self.device.gpu)?;
        let all = gpu_report.observed.load.as_ref()?.processes.as_ref()?;
        Some(
            all.iter()
                .filter(|process| seen.pids.contains(&process.pid))
                .copied()
                .collect(),
        )
    }

    fn strays(&self, container: &ShareContainer) -> bool {
        // A container with several shares may rightly be on several GPUs.
        let all = &self.context.report.observed.usage.containers;
        let has_one_share = all.iter().filter(|seen| seen.id == container.id).count() == 1;
        let other_gpus = self
            .context
            .gpus_by_index()
            .filter(|gpu| gpu.address != self.device.gpu)
            .flat_map(|gpu| &gpu.processes);
        let instances = self
            .context
            .gpu(self.device.gpu)
            .into_iter()
            .flat_map(|gpu| &gpu.mig_instances);
        let others = instances
            .filter(|live| Some(live.instance.span.start) != self.device.start)
            .flat_map(|live| &live.processes);
        has_one_share
            && other_gpus
                .chain(others)
                .any(|process| container.pids.contains(&process.pid))
    }

    fn container(&self, container: &ShareContainer) -> ContainerResource {
        let processes = self.processes(container);
        let is_mps = self.device.form == PoolDeviceKind::Mps;
        let bypasses_mps = is_mps
            && processes
                .iter()
                .flatten()
                .any(|process| !process.is_mps_client);
        let strays = self.strays(container);
        let mut enforced = if bypasses_mps || strays {
            EnforcedLimits::default()
        } else {
            self.enforced(container.mount.percent)
        };
        let cap = container
            .memory_cap_bytes
            .map(|bytes| bytes >> 20)
            .filter(|mib| is_mps && !strays && *mib <= self.share.memory_mib);
        if cap.is_some() {
            enforced.memory_mib = EnforcedLimit::of(cap, LimitEnforcement::Driver);
        }
        let sum = |reading: fn(&ProcessLoad) -> Option<u64>| {
            processes.as_ref()?.iter().map(reading).sum::<Option<u64>>()
        };
        ContainerResource {
            id: container.id.clone(),
            pid: container.as_process().pid,
            enforced,
            used_percent: sum(|process| process.percent.map(u64::from)),
            used_mib: sum(|process| process.memory_bytes).map(|bytes| bytes >> 20),
            bypasses_mps,
            strays,
        }
    }
}

pub fn share_resources(snapshot: &PoolSnapshot) -> Vec<ShareResource> {
    let running = &snapshot.context.report.observed.usage.containers;
    snapshot
        .state
        .partitions
        .values()
        .filter_map(|partition| share_resource(partition, snapshot, running))
        .collect()
}

/// Returns the share's document, or `None` for a partition that is no share. The `running`
/// containers may be from a later scan than the snapshot.
pub fn share_resource(
    partition: &Partition,
    snapshot: &PoolSnapshot,
    running: &[ShareContainer],
) -> Option<ShareResource> {
    let share = partition.share.as_ref()?;
    let name = &partition.name;
    let context = &snapshot.context;
    let mut resource = ShareResource {
        name: name.clone(),
        pool: partition.pool.clone(),
        owner: partition.owner.name.clone(),
        state: ShareState::Error,
        cdi_device: shares::device_name(partition),
        environment: Vec::new(),
        gpu: None,
        means: None,
        mig_instance: None,
        policy: share.policy.into(),
        isolation: share.isolation,
        asked: RequestedLimits {
            percent: share.percent,
            memory_mib: share.memory_mib,
            priority: share.priority,
        },
        enforced: EnforcedLimits::default(),
        containers: Vec::new(),
        lease_end: share.end().map(|end| end.to_string()),
        problems: partition.problems(context),
    };
    let Some(device) = partition.devices.first() else {
        return Some(resource);
    };
    let placed = ShareWithDevice {
        share,
        device,
        context,
    };
    let published = context.published_shares.get(&device.uuid);
    resource.state = match (partition.state(context), published) {
        (PartitionState::Removed, _) => ShareState::Removing,
        (PartitionState::Error, _) | (_, Some(Err(_))) => ShareState::Error,
        (PartitionState::Active, Some(Ok(_))) => ShareState::Active,
        _ => ShareState::Pending,
    };
    resource
        .problems
        .extend(published.map_or(context.halt_reason.clone(), |result| result.clone().err()));
    resource.gpu = Some(device.gpu);
    resource.means = placed.mechanism();
    resource.mig_instance = context
        .live_instance(device)
        .map(|live| live.instance.clone());
    let running = running
        .iter()
        .filter(|container| container.mount.uuid == device.uuid);
    resource.containers = running
        .map(|container| placed.container(container))
        .collect();
    let weakest = resource
        .containers
        .iter()
        .map(|container| container.enforced)
        .reduce(|a, b| EnforcedLimits {
            percent: a.percent.weakest(b.percent),
            memory_mib: a.memory_mib.weakest(b.memory_mib),
            priority: a.priority.min(b.priority),
        });
    let percent = shares::percent_limit(&snapshot.state, share, device);
    let is_mps = device.form == PoolDeviceKind::Mps;
    resource.enforced = weakest.unwrap_or_else(|| placed.enforced(percent));
    resource.environment = shares::environment(name, share, is_mps, percent);
    add_warnings(&mut resource, is_mps);
    if resource.state == ShareState::Active {
        resource
            .problems
            .extend(shares::fallback_warning(name, share, device));
    }
    Some(resource)
}

fn add_warnings(share: &mut ShareResource, is_mps: bool) {
    let name = &share.name;
    let strays = comma_separated(
        share
            .containers
            .iter()
            .filter(|container| container.strays)
            .map(|container| &container.id),
    );
    if !strays.is_empty() {
        let message = format!(
            "container {strays} runs CUDA on a GPU or MIG instance that is not its share {name}'s"
        );
        let remedy = "start it without --privileged, and with no other GPU";
        share
            .problems
            .push(Problem::warning(ProblemCode::ShareStrayed, message, remedy));
    }
    let bypassers = comma_separated(
        share
            .containers
            .iter()
            .filter(|container| container.bypasses_mps)
            .map(|container| &container.id),
    );
    if !bypassers.is_empty() {
        let message = format!(
            "container {bypassers} of share {name} runs CUDA past MPS, and so past its limits"
        );
        let remedy =
            "give every process in it the share's `environment`; `exec`, ssh and sudo drop it";
        share
            .problems
            .push(Problem::warning(ProblemCode::MpsBypassed, message, remedy));
    }
    if is_mps && share.containers.len() > 1 {
        let message = format!(
            "share {name} has {}, and each has the whole of its limits",
            plural(share.containers.len(), "container")
        );
        share.problems.push(Problem::warning(
            ProblemCode::ShareReused,
            message,
            "give each a share of its own",
        ));
        share.enforced.memory_mib.by = share
            .enforced
            .memory_mib
            .by
            .min(LimitEnforcement::Cooperative);
    }
}
