//! A share: what was asked beside what is in force, and each container's use.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::partition::{PartitionStatus, ReadyState};
use crate::model::{Container, MigInstance, Name, PciAddress, Problem, ProcessLoad, listed, plural};
use crate::pool::shares::{self, Isolation, Means, Priority, Share};
use crate::pool::{Device, Form, Partition, Sight, Snapshot};

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Enforcement {
    #[default]
    None,
    /// For each process that goes through MPS and leaves its variables alone.
    Cooperative,
    /// For the whole container, by its cgroup.
    Driver,
    Hardware,
}

impl Enforcement {
    pub fn name(self) -> &'static str {
        ["none", "cooperative", "driver", "hardware"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Limit {
    /// Null if none is in force.
    pub limit: Option<u64>,
    pub by: Enforcement,
}

impl Limit {
    fn of(limit: Option<u64>, by: Enforcement) -> Self {
        limit.map_or_else(Self::default, |_| Self { limit, by })
    }

    fn weakest(self, other: Self) -> Self {
        Self::of(self.limit.zip(other.limit).map(|(a, b)| a.max(b)), self.by.min(other.by))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Enforced {
    pub percent: Limit,
    pub memory_mib: Limit,
    pub priority: Enforcement,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = ShareAsked)]
pub struct Asked {
    pub percent: Option<u32>,
    pub memory_mib: u64,
    pub priority: Priority,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Container)]
pub struct ContainerResource {
    /// The first 12 digits of the runtime's id, or else `pid`.
    pub id: String,
    pub pid: u32,
    pub enforced: Enforced,
    /// These two are null where the driver gives no reading.
    pub used_percent: Option<u64>,
    pub used_mib: Option<u64>,
    /// One of its processes runs CUDA and is no client of MPS.
    pub bypasses_mps: bool,
    /// One of them runs CUDA on another GPU or MIG instance.
    pub strays: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ShareState {
    Pending,
    /// A container can start with it.
    Active,
    Removing,
    Removed,
    Error,
}

impl ShareState {
    pub fn name(self) -> &'static str {
        ["pending", "active", "removing", "removed", "error"][self as usize]
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ShareList {
    pub shares: Vec<ShareResource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Share)]
pub struct ShareResource {
    pub name: Name,
    pub pool: Name,
    pub owner: String,
    pub state: ShareState,
    /// For a runtime's `--device`.
    pub cdi_device: String,
    /// What the CDI device sets. Give it to the runtime too, so that the processes of `exec` get it.
    pub environment: Vec<String>,
    /// Null if it could not be made.
    pub gpu: Option<PciAddress>,
    /// Null unless it is active.
    pub means: Option<Means>,
    pub mig_instance: Option<MigInstance>,
    /// xGPU's number for it.
    pub policy: u32,
    /// As it was asked for.
    pub isolation: Isolation,
    pub asked: Asked,
    /// The weakest of what its containers have. With none, what the next is sure to get.
    pub enforced: Enforced,
    pub containers: Vec<ContainerResource>,
    #[schema(format = DateTime)]
    pub lease_end: Option<String>,
    pub problems: Vec<Problem>,
}

/// A share that has its device.
struct Subject<'a> {
    share: &'a Share,
    device: &'a Device,
    sight: &'a Sight,
}

impl Subject<'_> {
    fn means(&self) -> Option<Means> {
        self.sight.deliveries.get(&self.device.uuid)?.as_ref().ok().copied()
    }

    /// For a container that has started with this percentage, and goes through MPS.
    fn enforced(&self, percent: Option<u32>) -> Enforced {
        if let Some(live) = self.sight.instance(self.device) {
            let catalogue = self.sight.gpu(self.device.gpu).and_then(|gpu| gpu.catalogue.as_ref());
            let percent = catalogue.map(|own| own.percent_of(&live.instance.profile).into());
            let [percent, memory_mib] =
                [percent, Some(self.device.memory_mib)].map(|own| Limit::of(own, Enforcement::Hardware));
            return Enforced { percent, memory_mib, priority: Enforcement::None };
        }
        let by = Enforcement::Cooperative;
        let [percent, memory_mib] =
            [percent.map(u64::from), Some(self.share.memory_mib)].map(|own| Limit::of(own, by));
        self.means().map_or_else(Enforced::default, |_| Enforced { percent, memory_mib, priority: by })
    }

    /// `None` unless the last look had both the container and a reading.
    fn processes(&self, container: &Container) -> Option<Vec<ProcessLoad>> {
        let is_it = |seen: &&Container| (seen.ticket, &seen.id) == (container.ticket, &container.id);
        let seen = self.sight.report.usage.containers.iter().find(is_it)?;
        let all = self.sight.found(self.device.gpu)?.load.as_ref()?.processes.as_ref()?;
        Some(all.iter().filter(|process| seen.pids.contains(&process.pid)).copied().collect())
    }

    fn strays(&self, container: &Container) -> bool {
        // With several shares it has several homes.
        let all = &self.sight.report.usage.containers;
        let has_one_share = all.iter().filter(|seen| seen.id == container.id).count() == 1;
        let (gpu, start) = (self.device.gpu, self.device.start);
        let other_gpus =
            self.sight.nvidia_gpus().filter(|own| own.address != gpu).flat_map(|own| &own.processes);
        let instances = self.sight.gpu(gpu).into_iter().flat_map(|own| &own.mig_instances);
        let others =
            instances.filter(|live| Some(live.instance.span.start) != start).flat_map(|live| &live.processes);
        has_one_share && other_gpus.chain(others).any(|process| container.pids.contains(&process.pid))
    }

    fn container(&self, container: &Container) -> ContainerResource {
        let (processes, is_mps) = (self.processes(container), self.device.form == Form::Mps);
        let bypasses_mps = is_mps && processes.iter().flatten().any(|process| !process.is_mps_client);
        let strays = self.strays(container);
        let mut enforced = if bypasses_mps || strays {
            Enforced::default()
        } else {
            self.enforced(container.ticket.percent)
        };
        let cap = container
            .memory_cap_bytes
            .map(|bytes| bytes >> 20)
            .filter(|mib| is_mps && !strays && *mib <= self.share.memory_mib);
        enforced.memory_mib = cap.map_or(enforced.memory_mib, |_| Limit::of(cap, Enforcement::Driver));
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

impl ShareResource {
    pub fn all(snapshot: &Snapshot) -> Vec<Self> {
        let running = &snapshot.sight.report.usage.containers;
        snapshot
            .book
            .partitions
            .values()
            .filter_map(|partition| Self::of(partition, snapshot, running))
            .collect()
    }

    /// The `running` containers may have been looked for since the snapshot. `None` for a partition that is no share.
    pub fn of(
        partition: &Partition,
        Snapshot { book, sight, .. }: &Snapshot,
        running: &[Container],
    ) -> Option<Self> {
        let (share, name) = (partition.share.as_ref()?, &partition.name);
        let mut own = Self {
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
            asked: Asked { percent: share.percent, memory_mib: share.memory_mib, priority: share.priority },
            enforced: Enforced::default(),
            containers: Vec::new(),
            lease_end: share.end().map(|end| end.to_string()),
            problems: PartitionStatus::of(partition, sight).problems,
        };
        let Some(device) = partition.devices.first() else { return Some(own) };
        let (subject, delivery) = (Subject { share, device, sight }, sight.deliveries.get(&device.uuid));
        own.state = match (ReadyState::of(partition, sight), delivery) {
            (ReadyState::Removed, _) => ShareState::Removing,
            (ReadyState::Error, _) | (_, Some(Err(_))) => ShareState::Error,
            (ReadyState::Active, Some(Ok(_))) => ShareState::Active,
            _ => ShareState::Pending,
        };
        own.problems.extend(delivery.map_or(sight.halt.clone(), |own| own.clone().err()));
        (own.gpu, own.means) = (Some(device.gpu), subject.means());
        own.mig_instance = sight.instance(device).map(|live| live.instance.clone());
        let running = running.iter().filter(|container| container.ticket.uuid == device.uuid);
        own.containers = running.map(|container| subject.container(container)).collect();
        let weakest = own.containers.iter().map(|container| container.enforced).reduce(|a, b| Enforced {
            percent: a.percent.weakest(b.percent),
            memory_mib: a.memory_mib.weakest(b.memory_mib),
            priority: a.priority.min(b.priority),
        });
        let (percent, is_mps) = (shares::percent_limit(book, share, device), device.form == Form::Mps);
        own.enforced = weakest.unwrap_or_else(|| subject.enforced(percent));
        own.environment = shares::environment(name, share, is_mps, percent);
        own.remark(is_mps);
        if own.state == ShareState::Active {
            own.problems.extend(shares::fallback_warning(name, share, device));
        }
        Some(own)
    }

    fn remark(&mut self, is_mps: bool) {
        let name = &self.name;
        let strays = listed(self.containers.iter().filter(|own| own.strays).map(|own| &own.id));
        if !strays.is_empty() {
            let message = format!(
                "container {strays} runs CUDA on a GPU or MIG instance that is not its share {name}'s"
            );
            let remedy = "start it without --privileged, and with no other GPU";
            self.problems.push(Problem::warning("share-strayed", message, remedy));
        }
        let bypassers = listed(self.containers.iter().filter(|own| own.bypasses_mps).map(|own| &own.id));
        if !bypassers.is_empty() {
            let message =
                format!("container {bypassers} of share {name} runs CUDA past MPS, and so past its limits");
            let remedy = "give every process in it the share's `environment`; `exec`, ssh and sudo drop it";
            self.problems.push(Problem::warning("mps-bypassed", message, remedy));
        }
        if is_mps && self.containers.len() > 1 {
            let message = format!(
                "share {name} has {}, and each has the whole of its limits",
                plural(self.containers.len(), "container")
            );
            self.problems.push(Problem::warning("share-reused", message, "give each a share of its own"));
            self.enforced.memory_mib.by = self.enforced.memory_mib.by.min(Enforcement::Cooperative);
        }
    }

    /// What is left to say of one that is gone.
    pub fn removed(self) -> Self {
        let (means, mig_instance, enforced, containers, problems) = Default::default();
        Self { state: ShareState::Removed, means, mig_instance, enforced, containers, problems, ..self }
    }
}
