//! Pools, and the devices in them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::partition::ReadyState;
use crate::config::Pool;
use crate::model::{DeviceRef, Guest, Kind, Name, PciAddress, Problem, TypeId, UseKind, plural};
use crate::pool::room::Space;
use crate::pool::{Device, Form, Partition, Phase, Sight, Snapshot, Stock, User};
use crate::reconcile::{GpuReport, State};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PoolList {
    pub pools: Vec<PoolResource>,
    /// What an operator has to see to: stored state, and whatever is in error or overdue. They name no user.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    Recovered,
    FailedPartition,
    FailedShare,
    OverdueHold,
    OverdueShare,
}

impl Trouble {
    fn of(partition: &Partition, sight: &Sight) -> Option<Self> {
        let mut deliveries = partition.devices.iter().filter_map(|device| sight.deliveries.get(&device.uuid));
        match deliveries.find_map(|delivery| delivery.as_ref().err()) {
            _ if partition.is_recovered() => Some(Self::Recovered),
            Some(problem) if !problem.is_error() => Some(Self::OverdueShare),
            None if partition.is_refused() || ReadyState::of(partition, sight) != ReadyState::Error => None,
            _ if partition.share.is_some() => Some(Self::FailedShare),
            _ => Some(Self::FailedPartition),
        }
    }

    fn problem(self, pool: &Name, count: usize) -> Problem {
        let (kind, code, noun, state) = match self {
            Self::Recovered => {
                (Kind::Failed, "state-recovered", "partition", "whose owner or end is not known")
            }
            Self::FailedPartition => (Kind::Failed, "partition-failed", "partition", "in error"),
            Self::FailedShare => (Kind::Failed, "share-failed", "share", "in error"),
            Self::OverdueHold => (Kind::Warning, "hold-overdue", "request", "overdue"),
            Self::OverdueShare => (Kind::Warning, "share-overdue", "share", "overdue"),
        };
        let message = format!("the pool {pool} has {} {state}", plural(count, noun));
        let remedy = format!("`vgpuctl {noun} list`, as an administrator, shows which");
        Problem::failed(code, message, remedy).with_kind(kind)
    }
}

/// Gives a problem for each pool that has partitions or shares in error, or something overdue.
pub fn troubles(Snapshot { book, sight, .. }: &Snapshot) -> Vec<Problem> {
    let of_partitions =
        book.partitions.values().filter_map(|own| Some((&own.pool, Trouble::of(own, sight)?)));
    let overdue = book.requests.with_devices().filter(|request| request.phase == Phase::Overdue);
    let mut counts: BTreeMap<(&Name, Trouble), usize> = BTreeMap::new();
    for trouble in of_partitions.chain(overdue.map(|request| (&request.pool, Trouble::OverdueHold))) {
        *counts.entry(trouble).or_default() += 1;
    }
    counts.into_iter().map(|((pool, trouble), count)| trouble.problem(pool, count)).collect()
}

/// Counts alone, of all users together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Pool)]
pub struct PoolResource {
    pub name: Name,
    pub gpus: Vec<PciAddress>,
    pub memory_mib: u64,
    pub allocated_mib: u64,
    /// That partitions have.
    pub devices: usize,
    pub quarantined: usize,
    /// By ready state.
    pub partitions: BTreeMap<String, usize>,
    /// Those that have not ended, by state.
    pub requests: BTreeMap<String, usize>,
    /// When the first in the queue is expected to start.
    #[schema(format = DateTime)]
    pub next_start: Option<String>,
    pub quota: QuotaResource,
}

/// For each user. Null is no limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Quota)]
pub struct QuotaResource {
    devices: Option<u32>,
    memory_gb: Option<u32>,
    requests: Option<u32>,
    duration_seconds: Option<u64>,
    priority: Option<u32>,
}

impl PoolResource {
    pub fn all(snapshot: &Snapshot) -> Vec<Self> {
        snapshot.sight.pools.iter().map(|pool| Self::of(pool, snapshot)).collect()
    }

    fn of(pool: &Pool, Snapshot { book, sight, outlook, .. }: &Snapshot) -> Self {
        let own = || book.partitions.values().filter(|partition| partition.pool == pool.name);
        let in_state = |state| own().filter(|partition| ReadyState::of(partition, sight) == state).count();
        let in_phase = |phase| book.requests.count_in(&pool.name, phase);
        let catalogues = sight.gpus_of(&pool.name).filter_map(|found| found.gpu.as_ref()?.catalogue.as_ref());
        let quota = pool.quota;
        Self {
            name: pool.name.clone(),
            gpus: sight.gpus_of(&pool.name).map(|found| found.pci_address).collect(),
            memory_mib: catalogues.filter_map(|catalogue| catalogue.framebuffer_mib()).sum(),
            allocated_mib: own().map(|partition| partition.memory_mib()).sum(),
            devices: own().map(|partition| partition.devices.len()).sum(),
            quarantined: book.quarantine.values().filter(|entry| entry.pool == pool.name).count(),
            partitions: ReadyState::ALL
                .into_iter()
                .map(|state| (state.name().to_owned(), in_state(state)))
                .collect(),
            requests: Phase::OPEN.into_iter().map(|phase| (phase.name(), in_phase(phase))).collect(),
            next_start: outlook.next_start(&pool.name).map(|time| time.to_string()),
            quota: QuotaResource {
                devices: quota.devices,
                memory_gb: quota.memory_gb,
                requests: quota.requests,
                duration_seconds: quota.duration.map(|time| time.as_secs()),
                priority: quota.priority,
            },
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Device)]
pub struct DeviceResource {
    /// Null under vendor VFIO, where the device is its `parent`, and for a share.
    pub uuid: Option<Uuid>,
    pub gpu: PciAddress,
    pub parent: PciAddress,
    #[serde(rename = "type")]
    pub type_id: TypeId,
    pub type_name: String,
    pub memory_mib: u64,
    pub numa_node: Option<u32>,
    pub exists: bool,
    #[serde(rename = "use")]
    pub kind: UseKind,
    pub guests: Vec<Guest>,
    pub fault: Option<Problem>,
}

impl DeviceResource {
    pub fn of(device: &Device, sight: &Sight) -> Self {
        let usage = sight.use_of(device);
        Self {
            uuid: Some(device.uuid)
                .filter(|uuid| device.form == Form::Vgpu && device.device_ref() == DeviceRef::Mdev(*uuid)),
            gpu: device.gpu,
            parent: device.parent,
            type_id: device.type_id.clone(),
            type_name: device.type_name.clone(),
            memory_mib: device.memory_mib,
            numa_node: sight.numa_nodes.get(&device.gpu).copied(),
            exists: sight.exists(device),
            kind: if usage.settling { UseKind::Idle } else { usage.kind },
            guests: usage.guests,
            fault: device.fault.as_ref().map(|fault| fault.problem.clone()),
        }
    }

    pub fn id(&self) -> String {
        self.uuid.map_or_else(|| self.parent.to_string(), String::from)
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DeviceAttributes {
    pub entries: Vec<PoolGpu>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PoolGpu {
    pub pci_address: PciAddress,
    pub pool: Name,
    pub model: Option<String>,
    pub state: State,
    pub numa_node: Option<u32>,
    pub memory_mib: Option<u64>,
    pub types: Vec<TypeOnOffer>,
    /// The caller's, by partition.
    pub devices: BTreeMap<String, Vec<DeviceResource>>,
    pub quarantined: Vec<QuarantinedDevice>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TypeOnOffer {
    #[serde(rename = "type")]
    pub type_id: TypeId,
    pub type_name: String,
    pub memory_mib: u64,
    /// How many more would fit now, if no other type were added.
    pub available: u32,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct QuarantinedDevice {
    pub uuid: Uuid,
    pub parent: PciAddress,
    pub type_name: String,
    #[schema(format = DateTime)]
    pub since: String,
    /// Nothing more is cut from its GPU.
    pub closes_gpu: bool,
    pub cause: Option<Problem>,
}

impl DeviceAttributes {
    pub fn of<'a>(pools: impl Iterator<Item = &'a Pool>, snapshot: &Snapshot, user: &User) -> Self {
        let of_pool = |pool: &Pool| {
            let spaces = Stock::of(pool, &snapshot.book, &snapshot.sight).spaces;
            let space = |found: &GpuReport| spaces.iter().find(|space| space.gpu == found.pci_address);
            snapshot
                .sight
                .gpus_of(&pool.name)
                .map(|found| PoolGpu::of(pool, found, space(found), snapshot, user))
                .collect::<Vec<_>>()
        };
        Self { entries: pools.flat_map(of_pool).collect() }
    }
}

impl PoolGpu {
    fn of(
        pool: &Pool,
        found: &GpuReport,
        space: Option<&Space>,
        Snapshot { book, sight, .. }: &Snapshot,
        user: &User,
    ) -> Self {
        let address = found.pci_address;
        let offered = |space: &Space| {
            let kinds = space.card.kinds.iter().enumerate().filter(|(_, kind)| kind.is_offered);
            let offer = kinds.map(|(at, kind)| TypeOnOffer {
                type_id: kind.id.clone(),
                type_name: kind.name.clone(),
                memory_mib: kind.mib,
                available: space.capacity(at),
            });
            offer.collect()
        };
        let mut devices: BTreeMap<String, Vec<DeviceResource>> = BTreeMap::new();
        for partition in book.partitions.values().filter(|partition| user.may_see(&partition.owner)) {
            for device in partition.devices.iter().filter(|device| device.gpu == address) {
                devices
                    .entry(partition.name.to_string())
                    .or_default()
                    .push(DeviceResource::of(device, sight));
            }
        }
        let quarantined = book.quarantine.values().filter(|entry| entry.device.gpu == address).map(|entry| {
            QuarantinedDevice {
                uuid: entry.device.uuid,
                parent: entry.device.parent,
                type_name: entry.device.type_name.clone(),
                since: entry.since.to_string(),
                closes_gpu: entry.device.fault.as_ref().is_some_and(|fault| fault.is_of_gpu),
                cause: entry.device.fault.as_ref().map(|fault| fault.problem.clone()),
            }
        });
        Self {
            pci_address: address,
            pool: pool.name.clone(),
            model: found.model.clone(),
            state: found.standing().0,
            numa_node: sight.numa_nodes.get(&address).copied(),
            memory_mib: found.gpu.as_ref().and_then(|gpu| gpu.catalogue.as_ref()?.framebuffer_mib()),
            types: space.map(offered).unwrap_or_default(),
            devices,
            quarantined: quarantined.collect(),
        }
    }
}
