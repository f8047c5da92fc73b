//! Makes the API's documents of pools and of the devices in them.

use std::collections::BTreeMap;

use strum::VariantArray;
use vgpuctl_api::pool::{
    DeviceResource, OfferedVgpuType, PoolGpu, PoolGpuList, PoolSummary, QuarantinedDevice,
    QuotaResource,
};
use vgpuctl_core::capacity::GpuCapacity;
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{DeviceRef, DeviceUseState, RequestState};

use crate::pool::{
    AuthenticatedUser, PartitionState, PoolDevice, PoolDeviceKind, PoolHostContext, PoolInventory,
    PoolSnapshot,
};
use crate::reconcile::GpuReconcileReport;

pub fn pool_resources(snapshot: &PoolSnapshot) -> Vec<PoolSummary> {
    snapshot
        .context
        .pools
        .iter()
        .map(|pool| pool_resource(pool, snapshot))
        .collect()
}

fn pool_resource(pool: &PoolConfig, snapshot: &PoolSnapshot) -> PoolSummary {
    let pool_state = &snapshot.state;
    let context = &snapshot.context;
    let partitions = || {
        pool_state
            .partitions
            .values()
            .filter(|partition| partition.pool == pool.name)
    };
    let in_state = |wanted| {
        partitions()
            .filter(|partition| partition.state(context) == wanted)
            .count()
    };
    let in_phase = |phase| pool_state.requests.count_in(&pool.name, phase);
    let catalogues = context
        .gpus_of(&pool.name)
        .filter_map(|gpu_report| gpu_report.observed.gpu.as_ref()?.catalogue.as_ref());
    let quota = pool.quota;
    PoolSummary {
        name: pool.name.clone(),
        gpus: context
            .gpus_of(&pool.name)
            .map(|gpu_report| gpu_report.pci_address)
            .collect(),
        memory_mib: catalogues
            .filter_map(|catalogue| catalogue.framebuffer_mib())
            .sum(),
        allocated_mib: partitions().map(|partition| partition.memory_mib()).sum(),
        devices: partitions().map(|partition| partition.devices.len()).sum(),
        quarantined: pool_state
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
        next_start: snapshot
            .estimates
            .next_start(&pool.name)
            .map(|time| time.to_string()),
        quota: QuotaResource {
            devices: quota.devices,
            memory_gb: quota.memory_gb,
            requests: quota.requests,
            duration_seconds: quota.duration.map(|time| time.as_secs()),
            priority: quota.priority,
            book_ahead_seconds: Some(quota.book_ahead().as_secs()),
            bookings: Some(quota.bookings()),
        },
    }
}

pub fn device_resource(device: &PoolDevice, context: &PoolHostContext) -> DeviceResource {
    let usage = context.use_of(device);
    let is_mdev =
        device.form == PoolDeviceKind::Vgpu && device.device_ref() == DeviceRef::Mdev(device.uuid);
    DeviceResource {
        host: None,
        uuid: is_mdev.then_some(device.uuid),
        gpu: device.gpu,
        parent: device.parent,
        type_id: device.type_id.clone(),
        type_name: device.type_name.clone(),
        memory_mib: device.memory_mib,
        numa_node: context.numa_nodes.get(&device.gpu).copied(),
        exists: context.exists(device),
        kind: if usage.settling {
            DeviceUseState::Idle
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
    user: &AuthenticatedUser,
) -> PoolGpuList {
    let of_pool = |pool: &PoolConfig| {
        let capacities = PoolInventory::of(pool, &snapshot.state, &snapshot.context).capacities;
        let capacity = |gpu_report: &GpuReconcileReport| {
            capacities
                .iter()
                .find(|capacity| capacity.address == gpu_report.pci_address)
        };
        snapshot
            .context
            .gpus_of(&pool.name)
            .map(|gpu_report| pool_gpu(pool, gpu_report, capacity(gpu_report), snapshot, user))
            .collect::<Vec<_>>()
    };
    PoolGpuList {
        entries: pools.flat_map(of_pool).collect(),
    }
}

pub fn offered_types(capacity: &GpuCapacity) -> Vec<OfferedVgpuType> {
    let types = capacity.placeable.types.iter().enumerate();
    let offered = types.filter(|(_, vgpu_type)| vgpu_type.is_offered);
    let offer = offered.map(|(index, vgpu_type)| OfferedVgpuType {
        type_id: vgpu_type.id.clone(),
        type_name: vgpu_type.name.clone(),
        memory_mib: vgpu_type.memory_mib,
        available: capacity.capacity(index),
    });
    offer.collect()
}

fn pool_gpu(
    pool: &PoolConfig,
    gpu_report: &GpuReconcileReport,
    capacity: Option<&GpuCapacity>,
    snapshot: &PoolSnapshot,
    user: &AuthenticatedUser,
) -> PoolGpu {
    let pool_state = &snapshot.state;
    let context = &snapshot.context;
    let address = gpu_report.pci_address;
    let mut devices: BTreeMap<String, Vec<DeviceResource>> = BTreeMap::new();
    for partition in pool_state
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
                .push(device_resource(device, context));
        }
    }
    let quarantined = pool_state
        .quarantine
        .values()
        .filter(|entry| entry.device.gpu == address)
        .map(|entry| {
            let device = &entry.device;
            let fault = device.fault.as_ref();
            QuarantinedDevice {
                uuid: device.uuid,
                parent: device.parent,
                type_name: device.type_name.clone(),
                since: entry.since.to_string(),
                closes_gpu: fault.is_some_and(|fault| fault.is_of_gpu),
                cause: fault.map(|fault| fault.problem.clone()),
            }
        });
    PoolGpu {
        pci_address: address,
        pool: pool.name.clone(),
        model: gpu_report.model.clone(),
        state: gpu_report.state_and_problems().0,
        numa_node: context.numa_nodes.get(&address).copied(),
        memory_mib: gpu_report
            .observed
            .gpu
            .as_ref()
            .and_then(|gpu| gpu.catalogue.as_ref()?.framebuffer_mib()),
        types: capacity.map(offered_types).unwrap_or_default(),
        devices,
        quarantined: quarantined.collect(),
    }
}
