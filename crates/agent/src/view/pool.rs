//! Pools, and the devices in them.

use std::collections::BTreeMap;

use strum::VariantArray;
use vgpuctl_api::pool::{
    DeviceAttributes, DeviceResource, PoolGpu, PoolResource, QuarantinedDevice, QuotaResource,
    TypeOnOffer,
};
use vgpuctl_core::capacity::GpuCapacity;
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{DeviceRef, RequestState, UseKind};

use crate::pool::{
    DeviceForm, PartitionState, PoolContext, PoolDevice, PoolInventory, PoolSnapshot, User,
};
use crate::reconcile::GpuReport;

pub fn pool_resources(snapshot: &PoolSnapshot) -> Vec<PoolResource> {
    snapshot
        .sight
        .pools
        .iter()
        .map(|pool| pool_resource(pool, snapshot))
        .collect()
}

fn pool_resource(
    pool: &PoolConfig,
    PoolSnapshot {
        book,
        sight,
        outlook,
        ..
    }: &PoolSnapshot,
) -> PoolResource {
    let own = || {
        book.partitions
            .values()
            .filter(|partition| partition.pool == pool.name)
    };
    let in_state = |state| {
        own()
            .filter(|partition| partition.state(sight) == state)
            .count()
    };
    let in_phase = |phase| book.requests.count_in(&pool.name, phase);
    let catalogues = sight
        .gpus_of(&pool.name)
        .filter_map(|found| found.observed.gpu.as_ref()?.catalogue.as_ref());
    let quota = pool.quota;
    PoolResource {
        name: pool.name.clone(),
        gpus: sight
            .gpus_of(&pool.name)
            .map(|found| found.pci_address)
            .collect(),
        memory_mib: catalogues
            .filter_map(|catalogue| catalogue.framebuffer_mib())
            .sum(),
        allocated_mib: own().map(|partition| partition.memory_mib()).sum(),
        devices: own().map(|partition| partition.devices.len()).sum(),
        quarantined: book
            .quarantine
            .values()
            .filter(|entry| entry.pool == pool.name)
            .count(),
        partitions: PartitionState::VARIANTS
            .iter()
            .map(|state| (state.to_string(), in_state(*state)))
            .collect(),
        requests: RequestState::VARIANTS
            .iter()
            .filter(|phase| **phase != RequestState::Ended)
            .map(|phase| (phase.to_string(), in_phase(*phase)))
            .collect(),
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

pub fn device_resource(device: &PoolDevice, sight: &PoolContext) -> DeviceResource {
    let usage = sight.use_of(device);
    DeviceResource {
        uuid: Some(device.uuid).filter(|uuid| {
            device.form == DeviceForm::Vgpu && device.device_ref() == DeviceRef::Mdev(*uuid)
        }),
        gpu: device.gpu,
        parent: device.parent,
        type_id: device.type_id.clone(),
        type_name: device.type_name.clone(),
        memory_mib: device.memory_mib,
        numa_node: sight.numa_nodes.get(&device.gpu).copied(),
        exists: sight.exists(device),
        kind: if usage.settling {
            UseKind::Idle
        } else {
            usage.kind
        },
        guests: usage.guests,
        fault: device.fault.as_ref().map(|fault| fault.problem.clone()),
    }
}

pub fn device_attributes<'a>(
    pools: impl Iterator<Item = &'a PoolConfig>,
    snapshot: &PoolSnapshot,
    user: &User,
) -> DeviceAttributes {
    let of_pool = |pool: &PoolConfig| {
        let spaces = PoolInventory::of(pool, &snapshot.book, &snapshot.sight).spaces;
        let space = |found: &GpuReport| spaces.iter().find(|space| space.gpu == found.pci_address);
        snapshot
            .sight
            .gpus_of(&pool.name)
            .map(|found| pool_gpu(pool, found, space(found), snapshot, user))
            .collect::<Vec<_>>()
    };
    DeviceAttributes {
        entries: pools.flat_map(of_pool).collect(),
    }
}

fn pool_gpu(
    pool: &PoolConfig,
    found: &GpuReport,
    space: Option<&GpuCapacity>,
    PoolSnapshot { book, sight, .. }: &PoolSnapshot,
    user: &User,
) -> PoolGpu {
    let address = found.pci_address;
    let offered = |space: &GpuCapacity| {
        let kinds = space
            .card
            .kinds
            .iter()
            .enumerate()
            .filter(|(_, kind)| kind.is_offered);
        let offer = kinds.map(|(at, kind)| TypeOnOffer {
            type_id: kind.id.clone(),
            type_name: kind.name.clone(),
            memory_mib: kind.mib,
            available: space.capacity(at),
        });
        offer.collect()
    };
    let mut devices: BTreeMap<String, Vec<DeviceResource>> = BTreeMap::new();
    for partition in book
        .partitions
        .values()
        .filter(|partition| user.may_see(&partition.owner))
    {
        for device in partition
            .devices
            .iter()
            .filter(|device| device.gpu == address)
        {
            devices
                .entry(partition.name.to_string())
                .or_default()
                .push(device_resource(device, sight));
        }
    }
    let quarantined = book
        .quarantine
        .values()
        .filter(|entry| entry.device.gpu == address)
        .map(|entry| QuarantinedDevice {
            uuid: entry.device.uuid,
            parent: entry.device.parent,
            type_name: entry.device.type_name.clone(),
            since: entry.since.to_string(),
            closes_gpu: entry
                .device
                .fault
                .as_ref()
                .is_some_and(|fault| fault.is_of_gpu),
            cause: entry
                .device
                .fault
                .as_ref()
                .map(|fault| fault.problem.clone()),
        });
    PoolGpu {
        pci_address: address,
        pool: pool.name.clone(),
        model: found.model.clone(),
        state: found.standing().0,
        numa_node: sight.numa_nodes.get(&address).copied(),
        memory_mib: found
            .observed
            .gpu
            .as_ref()
            .and_then(|gpu| gpu.catalogue.as_ref()?.framebuffer_mib()),
        types: space.map(offered).unwrap_or_default(),
        devices,
        quarantined: quarantined.collect(),
    }
}
