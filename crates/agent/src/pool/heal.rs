//! Decides what becomes of a failed device: a reset, a quarantine or a move. This module is pure.

use std::time::Duration;

use vgpuctl_core::capacity::{self, DeviceDemand};
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{
    ObjectName, Problem, ProblemCode, ProblemKind, WallTime, comma_separated,
};

use super::allocator::DeviceAllocator;
use super::state::UNSEEN_HOLDER_TIMEOUT;
use super::{
    DeviceLifecycleStage, Partition, PartitionOperation, PoolDevice, PoolGpuAvailability,
    PoolHostContext, PoolInventory, PoolState,
};
use crate::reconcile::GpuReconcileReport;

/// A partition that has been well for so long has all its resets again.
const RESET_COUNT_EXPIRY: Duration = Duration::from_secs(3600);

/// Gives the time at which the next automatic reset may begin.
fn reset_due(partition: &Partition, pool: &PoolConfig) -> WallTime {
    let backoff = partition
        .auto_resets
        .checked_sub(1)
        .map(|doublings| pool.auto_reset_backoff * (1 << doublings.min(10)));
    let backoff = backoff.max(
        partition
            .blocking_guests()
            .next()
            .map(|_| UNSEEN_HOLDER_TIMEOUT),
    );
    partition
        .last_auto_reset
        .zip(backoff)
        .map_or(WallTime::default(), |(last, backoff)| last + backoff)
}

/// Heals each partition, and gives the next time at which there will be something to do. No device
/// moves unless its new UUID `can_be_stored`.
pub fn heal(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    can_be_stored: bool,
) -> Option<WallTime> {
    let names: Vec<ObjectName> = state.partitions.keys().cloned().collect();
    let heal = |name: ObjectName| {
        let mut partition = state.partitions.get(&name)?.clone();
        let due = heal_partition(state, context, &mut partition, now, can_be_stored);
        state.partitions.insert(name, partition);
        due
    };
    names.into_iter().filter_map(heal).min()
}

fn heal_partition(
    state: &mut PoolState,
    context: &PoolHostContext,
    partition: &mut Partition,
    now: WallTime,
    may_move: bool,
) -> Option<WallTime> {
    let pool = context.pool(&partition.pool);
    let faulty: Vec<PoolDevice> = partition
        .devices
        .iter()
        .filter(|device| device.fault.is_some())
        .cloned()
        .collect();
    if faulty.is_empty() {
        if partition
            .last_auto_reset
            .is_some_and(|last| now.since(last) >= RESET_COUNT_EXPIRY)
        {
            partition.auto_resets = 0;
        }
        return None;
    }
    let is_served_or_lost = |device: &PoolDevice| {
        matches!(
            context.availability(device.gpu),
            PoolGpuAvailability::Served | PoolGpuAvailability::Lost(_)
        )
    };
    if partition.operation == PartitionOperation::Failed
        && partition.relocatable
        && may_move
        && context.blockers(&faulty).is_empty()
    {
        relocate(state, context, &pool, partition, now);
    }
    if partition.operation != PartitionOperation::Idle
        || !partition.auto_reset
        || !faulty.iter().all(is_served_or_lost)
    {
        return None;
    }
    // Making a device anew does not cure its GPU. The GPU's own reset may, and otherwise the device
    // is given up.
    let is_gpu_failed = faulty
        .iter()
        .any(|device| context.gpu_failure(device.gpu).is_some());
    if faulty.iter().any(|device| {
        context
            .gpu_report(device.gpu)
            .is_some_and(GpuReconcileReport::is_due_for_reset)
    }) {
        return None;
    }
    let existing = faulty
        .iter()
        .filter(|device| device.stage == DeviceLifecycleStage::Made);
    let is_in_use = !context.blockers(existing).is_empty();
    if partition.auto_resets >= pool.max_auto_resets || is_gpu_failed && !is_in_use {
        for device in &faulty {
            state.quarantine(&partition.pool, device, now);
        }
        let (message, remedy) = if is_gpu_failed {
            let message = format!(
                "{} is in quarantine until its GPU is cured",
                comma_separated(&faulty)
            );
            (
                message,
                "wait for that, or reset the partition with --relocatable to have it moved",
            )
        } else {
            let message = format!(
                "after {} automatic resets, {} is in quarantine",
                partition.auto_resets,
                comma_separated(&faulty)
            );
            (
                message,
                "reset the partition to try again, or with --relocatable to have it moved",
            )
        };
        state.history.push(partition.history_entry(None, &message));
        partition.operation = PartitionOperation::Failed;
        partition
            .errors
            .retain(|problem| problem.kind == ProblemKind::Blocked);
        partition.errors.insert(
            0,
            Problem::failed(ProblemCode::Quarantined, message, remedy),
        );
        return Some(now);
    }
    // A guest keeps even a device that has failed, and the wait for it costs no reset.
    if is_in_use {
        return None;
    }
    let due = reset_due(partition, &pool);
    if now < due {
        return Some(due);
    }
    partition.operation = PartitionOperation::Healing;
    partition.auto_resets += 1;
    partition.last_auto_reset = Some(now);
    partition.errors.clear();
    for device in partition
        .devices
        .iter_mut()
        .filter(|device| device.fault.is_some())
    {
        device.stage = if device.stage == DeviceLifecycleStage::Made {
            DeviceLifecycleStage::ToClear
        } else {
            DeviceLifecycleStage::ToMake
        };
    }
    state.history.push(partition.history_entry(
        None,
        format!(
            "automatic reset {} of {}",
            partition.auto_resets, pool.max_auto_resets
        ),
    ));
    None
}

/// Replaces the devices that are in quarantine, all or none, and on other GPUs if those have room.
/// The move comes before the queue.
fn relocate(
    state: &mut PoolState,
    context: &PoolHostContext,
    pool: &PoolConfig,
    partition: &mut Partition,
    now: WallTime,
) -> Option<()> {
    let inventory = PoolInventory::of(pool, state, context);
    let mut moved = partition.devices.clone();
    let mut allocator = DeviceAllocator::new(&inventory, now);
    let mut capacities = inventory.capacities.clone();
    for capacity in &mut capacities {
        capacity.is_closed |= inventory.is_booked(capacity.address);
    }
    for device in moved
        .iter_mut()
        .filter(|device| device.fault.is_some() && state.quarantine.contains_key(&device.uuid))
    {
        let demand = DeviceDemand::Any {
            size: 1,
            types: [device.type_id.clone()].into(),
        };
        let is_elsewhere = |placement: &capacity::DevicePlacement| {
            capacities[placement.gpu_index].address != device.gpu
        };
        let placements = capacity::place(&capacities, &demand, &is_elsewhere)
            .or_else(|| capacity::place(&capacities, &demand, &|_| true))?;
        capacity::occupy(&mut capacities, None, &placements);
        *device = allocator.devices(&placements)?.pop()?;
    }
    if moved == partition.devices {
        return None;
    }
    state.counters = allocator.counters;
    let new = comma_separated(
        moved
            .iter()
            .filter(|device| !partition.devices.contains(device)),
    );
    state
        .history
        .push(partition.history_entry(None, format!("move to {new}")));
    partition.devices = moved;
    partition.operation = PartitionOperation::Healing;
    partition.auto_resets = 0;
    partition.errors.clear();
    Some(())
}
