//! A share: what was asked beside what is in force, and each container's use.

use vgpuctl_api::share::{
    ContainerResource, EnforcedLimit, EnforcedLimits, Enforcement, RequestedLimits, ShareResource,
    ShareState,
};
use vgpuctl_core::model::{
    Container, Problem, ProblemCode, ProcessLoad, ShareMechanism, listed, plural,
};

use crate::pool::shares::{self, Share};
use crate::pool::{DeviceForm, Partition, PartitionState, PoolContext, PoolDevice, PoolSnapshot};

/// A share that has its device.
struct PlacedShare<'a> {
    share: &'a Share,
    device: &'a PoolDevice,
    sight: &'a PoolContext,
}

impl PlacedShare<'_> {
    fn means(&self) -> Option<ShareMechanism> {
        self.sight
            .deliveries
            .get(&self.device.uuid)?
            .as_ref()
            .ok()
            .copied()
    }

    /// For a container that has started with this percentage, and goes through MPS.
    fn enforced(&self, percent: Option<u32>) -> EnforcedLimits {
        if let Some(live) = self.sight.instance(self.device) {
            let catalogue = self
                .sight
                .gpu(self.device.gpu)
                .and_then(|gpu| gpu.catalogue.as_ref());
            let percent = catalogue.map(|own| own.percent_of(&live.instance.profile).into());
            let [percent, memory_mib] = [percent, Some(self.device.memory_mib)]
                .map(|own| EnforcedLimit::of(own, Enforcement::Hardware));
            return EnforcedLimits {
                percent,
                memory_mib,
                priority: Enforcement::None,
            };
        }
        let by = Enforcement::Cooperative;
        let [percent, memory_mib] = [percent.map(u64::from), Some(self.share.memory_mib)]
            .map(|own| EnforcedLimit::of(own, by));
        self.means()
            .map_or_else(EnforcedLimits::default, |_| EnforcedLimits {
                percent,
                memory_mib,
                priority: by,
            })
    }

    /// `None` unless the last look had both the container and a reading.
    fn processes(&self, container: &Container) -> Option<Vec<ProcessLoad>> {
        let is_it =
            |seen: &&Container| (seen.ticket, &seen.id) == (container.ticket, &container.id);
        let seen = self
            .sight
            .report
            .observed
            .usage
            .containers
            .iter()
            .find(is_it)?;
        let all = self
            .sight
            .found(self.device.gpu)?
            .observed
            .load
            .as_ref()?
            .processes
            .as_ref()?;
        Some(
            all.iter()
                .filter(|process| seen.pids.contains(&process.pid))
                .copied()
                .collect(),
        )
    }

    fn strays(&self, container: &Container) -> bool {
        // With several shares it has several homes.
        let all = &self.sight.report.observed.usage.containers;
        let has_one_share = all.iter().filter(|seen| seen.id == container.id).count() == 1;
        let (gpu, start) = (self.device.gpu, self.device.start);
        let other_gpus = self
            .sight
            .gpus_by_index()
            .filter(|own| own.address != gpu)
            .flat_map(|own| &own.processes);
        let instances = self
            .sight
            .gpu(gpu)
            .into_iter()
            .flat_map(|own| &own.mig_instances);
        let others = instances
            .filter(|live| Some(live.instance.span.start) != start)
            .flat_map(|live| &live.processes);
        has_one_share
            && other_gpus
                .chain(others)
                .any(|process| container.pids.contains(&process.pid))
    }

    fn container(&self, container: &Container) -> ContainerResource {
        let (processes, is_mps) = (
            self.processes(container),
            self.device.form == DeviceForm::Mps,
        );
        let bypasses_mps = is_mps
            && processes
                .iter()
                .flatten()
                .any(|process| !process.is_mps_client);
        let strays = self.strays(container);
        let mut enforced = if bypasses_mps || strays {
            EnforcedLimits::default()
        } else {
            self.enforced(container.ticket.percent)
        };
        let cap = container
            .memory_cap_bytes
            .map(|bytes| bytes >> 20)
            .filter(|mib| is_mps && !strays && *mib <= self.share.memory_mib);
        enforced.memory_mib = cap.map_or(enforced.memory_mib, |_| {
            EnforcedLimit::of(cap, Enforcement::Driver)
        });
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
    let running = &snapshot.sight.report.observed.usage.containers;
    snapshot
        .book
        .partitions
        .values()
        .filter_map(|partition| share_resource(partition, snapshot, running))
        .collect()
}

/// The `running` containers may have been looked for since the snapshot. `None` for a partition that is no share.
pub fn share_resource(
    partition: &Partition,
    PoolSnapshot { book, sight, .. }: &PoolSnapshot,
    running: &[Container],
) -> Option<ShareResource> {
    let (share, name) = (partition.share.as_ref()?, &partition.name);
    let mut own = ShareResource {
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
        problems: partition.problems(sight),
    };
    let Some(device) = partition.devices.first() else {
        return Some(own);
    };
    let (subject, delivery) = (
        PlacedShare {
            share,
            device,
            sight,
        },
        sight.deliveries.get(&device.uuid),
    );
    own.state = match (partition.state(sight), delivery) {
        (PartitionState::Removed, _) => ShareState::Removing,
        (PartitionState::Error, _) | (_, Some(Err(_))) => ShareState::Error,
        (PartitionState::Active, Some(Ok(_))) => ShareState::Active,
        _ => ShareState::Pending,
    };
    own.problems
        .extend(delivery.map_or(sight.halt.clone(), |own| own.clone().err()));
    (own.gpu, own.means) = (Some(device.gpu), subject.means());
    own.mig_instance = sight.instance(device).map(|live| live.instance.clone());
    let running = running
        .iter()
        .filter(|container| container.ticket.uuid == device.uuid);
    own.containers = running
        .map(|container| subject.container(container))
        .collect();
    let weakest = own
        .containers
        .iter()
        .map(|container| container.enforced)
        .reduce(|a, b| EnforcedLimits {
            percent: a.percent.weakest(b.percent),
            memory_mib: a.memory_mib.weakest(b.memory_mib),
            priority: a.priority.min(b.priority),
        });
    let (percent, is_mps) = (
        shares::percent_limit(book, share, device),
        device.form == DeviceForm::Mps,
    );
    own.enforced = weakest.unwrap_or_else(|| subject.enforced(percent));
    own.environment = shares::environment(name, share, is_mps, percent);
    add_warnings(&mut own, is_mps);
    if own.state == ShareState::Active {
        own.problems
            .extend(shares::fallback_warning(name, share, device));
    }
    Some(own)
}

fn add_warnings(share: &mut ShareResource, is_mps: bool) {
    let name = &share.name;
    let strays = listed(
        share
            .containers
            .iter()
            .filter(|own| own.strays)
            .map(|own| &own.id),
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
    let bypassers = listed(
        share
            .containers
            .iter()
            .filter(|own| own.bypasses_mps)
            .map(|own| &own.id),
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
        share.enforced.memory_mib.by = share.enforced.memory_mib.by.min(Enforcement::Cooperative);
    }
}
