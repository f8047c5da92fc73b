//! Finds the devices that have failed, and decides on a reset, a quarantine or a move. Pure.

use std::collections::BTreeSet;
use std::time::Duration;

use uuid::Uuid;
use vgpuctl_core::capacity::{self, DeviceDemand};
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{
    Cure, Name, Problem, ProblemCode, ProblemKind, Time, VgpuInterface, listed,
};
use vgpuctl_host::xid::Xid;

use super::state::UNSEEN_HOLDER;
use super::{
    DeviceStage, GpuAvailability, Partition, PartitionOperation, PoolContext, PoolDevice,
    PoolInventory, PoolState,
};
use crate::reconcile::GpuReport;

/// A partition that has been well for so long has all its resets again.
const FORGIVEN: Duration = Duration::from_secs(3600);

/// Brings the book into line with what the look shows. `seen` has the devices that have existed since their driver
/// came: any other that is absent is simply still to be made, as after a reboot. There are no `xids` yet in a new
/// boot, which has reset every GPU.
pub fn examine(
    book: &mut PoolState,
    sight: &PoolContext,
    seen: &mut BTreeSet<Uuid>,
    xids: Option<&[Xid]>,
) {
    follow_driver(book, sight);
    release_cured_gpus(book, sight);
    let mut still_seen = BTreeSet::new();
    for partition in book.partitions.values_mut() {
        let (pool, mut news) = (sight.pool(&partition.pool), Vec::new());
        for device in &mut partition.devices {
            let was_well = device.fault.is_none();
            let is_over = device.fault.as_ref().is_some_and(|fault| {
                matches!(
                    fault.problem.code,
                    ProblemCode::GpuHung | ProblemCode::GpuMissing
                ) || xids.is_none()
            });
            match (
                sight.standing(device.gpu),
                device.stage,
                sight.exists(device),
            ) {
                (GpuAvailability::Lost(problem), DeviceStage::Made, _) => {
                    device.fail(problem, true)
                }
                (GpuAvailability::Served, DeviceStage::Made, false)
                    if !seen.contains(&device.uuid) =>
                {
                    device.stage = DeviceStage::ToMake
                }
                (GpuAvailability::Served, DeviceStage::Made, false) => {
                    device.stage = DeviceStage::Out;
                    device.fail(
                        Problem::failed(
                            ProblemCode::DeviceVanished,
                            format!("{device} has vanished"),
                            "reset the partition",
                        ),
                        false,
                    );
                }
                (GpuAvailability::Served, DeviceStage::Made, true)
                    if is_over && !book.quarantine.contains_key(&device.uuid) =>
                {
                    device.fault = None
                }
                // It has been put back for the guest that names it.
                (GpuAvailability::Served, DeviceStage::Out, true) => {
                    (device.stage, device.fault) = (DeviceStage::Made, None)
                }
                _ => {}
            }
            if matches!(sight.standing(device.gpu), GpuAvailability::Served) && sight.exists(device)
            {
                still_seen.insert(device.uuid);
            }
            if device.stage == DeviceStage::Made
                && let Some(problem) = sight.failure(device.gpu)
            {
                device.fail(problem, true);
            } else if let Some(xid) = xids
                .into_iter()
                .flatten()
                .find(|xid| device.stage == DeviceStage::Made && strikes(xid, device, &pool, sight))
            {
                let message = format!("the driver has reported Xid {} for {device}", xid.code);
                device.fail(
                    Problem::failed(
                        ProblemCode::FatalXid,
                        message,
                        "once nothing has it, it is reset, or else run `vgpuctl partition reset`",
                    ),
                    xid.instance.is_none(),
                );
            }
            news.extend(
                device
                    .fault
                    .as_ref()
                    .filter(|_| was_well)
                    .map(|fault| fault.problem.message.clone()),
            );
        }
        book.notes
            .extend(news.iter().map(|message| partition.note(None, message)));
    }
    *seen = still_seen;
}

/// Ends the faults and quarantines that were a GPU's alone, once that GPU has been cured.
fn release_cured_gpus(book: &mut PoolState, sight: &PoolContext) {
    let is_cured = |device: &PoolDevice| {
        device
            .fault
            .as_ref()
            .is_some_and(|fault| fault.problem.code == ProblemCode::GpuFailed)
            && matches!(sight.standing(device.gpu), GpuAvailability::Served)
            && sight.failure(device.gpu).is_none()
    };
    book.quarantine.retain(|_, entry| !is_cured(&entry.device));
    for partition in book
        .partitions
        .values_mut()
        .filter(|own| own.devices.iter().any(is_cured))
    {
        for device in partition
            .devices
            .iter_mut()
            .filter(|device| is_cured(device))
        {
            device.fault = None;
            if device.stage == DeviceStage::Out {
                device.stage = DeviceStage::ToMake;
            }
        }
        if partition.faults().next().is_some() {
            continue;
        }
        if partition
            .errors
            .first()
            .is_some_and(|problem| problem.code == ProblemCode::Quarantined)
        {
            partition.operation = PartitionOperation::Idle;
            partition.errors.clear();
        }
        book.notes
            .push(partition.note(None, "its GPU is well again"));
    }
}

/// These devices vanished just before a run that was not the pools', and it has put them back.
pub fn count_restored(book: &mut PoolState, restored: &BTreeSet<Uuid>, now: Time) {
    for partition in book.partitions.values_mut() {
        let own = listed(
            partition
                .devices
                .iter()
                .filter(|device| restored.contains(&device.uuid)),
        );
        if !own.is_empty() {
            (partition.auto_resets, partition.last_auto_reset) =
                (partition.auto_resets + 1, Some(now));
            book.notes
                .push(partition.note(None, format!("{own} had vanished, and has been made again")));
        }
    }
}

fn strikes(xid: &Xid, device: &PoolDevice, pool: &PoolConfig, sight: &PoolContext) -> bool {
    let instances = || {
        sight
            .found(device.gpu)
            .and_then(|found| found.observed.gpu.as_ref())
            .into_iter()
            .flat_map(|gpu| &gpu.mig_instances)
    };
    let is_its = |id: u32| {
        instances().any(|live| live.id == id && Some(live.instance.span.start) == device.start)
    };
    // An Xid that fails the whole GPU has been dealt with as that, and the GPU may have been reset since.
    let fails_the_gpu = xid
        .as_fault()
        .is_some_and(|(cure, _)| cure > Cure::Inspection);
    !fails_the_gpu
        && xid.gpu == device.gpu
        && pool.fatal_xids.contains(&xid.code)
        && xid.instance.is_none_or(is_its)
}

/// The driver chooses a vGPU's slot, and its MIG instance among those that are free. An upgrade may change its interface.
pub fn follow_driver(book: &mut PoolState, sight: &PoolContext) {
    let mut devices: Vec<&mut PoolDevice> = book
        .partitions
        .values_mut()
        .flat_map(|partition| &mut partition.devices)
        .collect();
    for at in 0..devices.len() {
        let (GpuAvailability::Served, Some(live)) =
            (sight.standing(devices[at].gpu), sight.live(devices[at]))
        else {
            continue;
        };
        devices[at].interface = if live.uuid.is_some() {
            VgpuInterface::Mdev
        } else {
            VgpuInterface::Vfio
        };
        let (gpu, believed) = (devices[at].gpu, devices[at].start);
        if live.start.is_some() && live.start != believed {
            let size = devices[at].memory_mib;
            let twin = devices.iter_mut().find(|other| {
                (other.gpu, other.start, other.memory_mib) == (gpu, live.start, size)
            });
            twin.into_iter().for_each(|twin| twin.start = believed);
            devices[at].start = live.start;
        }
    }
}

/// When the next reset that nobody asks for may begin.
fn reset_due(partition: &Partition, pool: &PoolConfig) -> Time {
    let backoff = partition
        .auto_resets
        .checked_sub(1)
        .map(|doublings| pool.auto_reset_backoff * (1 << doublings.min(10)));
    let backoff = backoff.max(partition.refusals().next().map(|_| UNSEEN_HOLDER));
    partition
        .last_auto_reset
        .zip(backoff)
        .map_or(Time::default(), |(last, backoff)| last + backoff)
}

/// Gives the next time at which there will be something to do. Nothing moves unless its new UUID `can_be_stored`.
pub fn heal(
    book: &mut PoolState,
    sight: &PoolContext,
    now: Time,
    can_be_stored: bool,
) -> Option<Time> {
    let names: Vec<Name> = book.partitions.keys().cloned().collect();
    let heal = |name: Name| {
        let mut partition = book.partitions.get(&name)?.clone();
        let due = heal_one(book, sight, &mut partition, now, can_be_stored);
        book.partitions.insert(name, partition);
        due
    };
    names.into_iter().filter_map(heal).min()
}

fn heal_one(
    book: &mut PoolState,
    sight: &PoolContext,
    partition: &mut Partition,
    now: Time,
    may_move: bool,
) -> Option<Time> {
    let pool = sight.pool(&partition.pool);
    let faulty: Vec<PoolDevice> = partition
        .devices
        .iter()
        .filter(|device| device.fault.is_some())
        .cloned()
        .collect();
    if faulty.is_empty() {
        if partition
            .last_auto_reset
            .is_some_and(|last| now.since(last) >= FORGIVEN)
        {
            partition.auto_resets = 0;
        }
        return None;
    }
    let is_served = |device: &PoolDevice| {
        matches!(
            sight.standing(device.gpu),
            GpuAvailability::Served | GpuAvailability::Lost(_)
        )
    };
    if partition.operation == PartitionOperation::Failed
        && partition.relocatable
        && may_move
        && sight.blockers(&faulty).is_empty()
    {
        relocate(book, sight, &pool, partition, now);
    }
    if partition.operation != PartitionOperation::Idle
        || !partition.auto_reset
        || !faulty.iter().all(is_served)
    {
        return None;
    }
    // Making a device anew does not cure its GPU. The GPU's own reset may, and otherwise the device is given up.
    let is_gpu_failed = faulty
        .iter()
        .any(|device| sight.failure(device.gpu).is_some());
    if faulty.iter().any(|device| {
        sight
            .found(device.gpu)
            .is_some_and(GpuReport::is_due_for_reset)
    }) {
        return None;
    }
    let is_in_use = !sight
        .blockers(
            faulty
                .iter()
                .filter(|device| device.stage == DeviceStage::Made),
        )
        .is_empty();
    if partition.auto_resets >= pool.max_auto_resets || is_gpu_failed && !is_in_use {
        faulty
            .iter()
            .for_each(|device| book.quarantine(&partition.pool, device, now));
        let (message, remedy) = if is_gpu_failed {
            let message = format!(
                "{} is in quarantine until its GPU is cured",
                listed(&faulty)
            );
            (
                message,
                "wait for that, or reset the partition with --relocatable to have it moved",
            )
        } else {
            let message = format!(
                "after {} automatic resets, {} is in quarantine",
                partition.auto_resets,
                listed(&faulty)
            );
            (
                message,
                "reset the partition to try again, or with --relocatable to have it moved",
            )
        };
        book.notes.push(partition.note(None, &message));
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
    if now < reset_due(partition, &pool) {
        return Some(reset_due(partition, &pool));
    }
    (
        partition.operation,
        partition.auto_resets,
        partition.last_auto_reset,
    ) = (
        PartitionOperation::Healing,
        partition.auto_resets + 1,
        Some(now),
    );
    partition.errors.clear();
    for device in partition
        .devices
        .iter_mut()
        .filter(|device| device.fault.is_some())
    {
        device.stage = if device.stage == DeviceStage::Made {
            DeviceStage::ToClear
        } else {
            DeviceStage::ToMake
        };
    }
    book.notes.push(partition.note(
        None,
        format!(
            "automatic reset {} of {}",
            partition.auto_resets, pool.max_auto_resets
        ),
    ));
    None
}

/// Replaces the devices that are in quarantine, all or none, and on other GPUs if those have room. It comes before the queue.
fn relocate(
    book: &mut PoolState,
    sight: &PoolContext,
    pool: &PoolConfig,
    partition: &mut Partition,
    now: Time,
) -> Option<()> {
    let (stock, mut moved) = (
        PoolInventory::of(pool, book, sight),
        partition.devices.clone(),
    );
    let (mut maker, mut spaces) = (stock.maker(now), stock.spaces.clone());
    for device in moved
        .iter_mut()
        .filter(|device| device.fault.is_some() && book.quarantine.contains_key(&device.uuid))
    {
        let want = DeviceDemand::Any {
            size: 1,
            types: [device.type_id.clone()].into(),
        };
        let is_elsewhere = |spot: &capacity::DevicePlacement| spaces[spot.space].gpu != device.gpu;
        let spots = capacity::place(&spaces, &want, &is_elsewhere)
            .or_else(|| capacity::place(&spaces, &want, &|_| true))?;
        capacity::occupy(&mut spaces, None, &spots);
        *device = maker.devices(&spots)?.pop()?;
    }
    (moved != partition.devices).then_some(())?;
    book.counters = maker.counters;
    let new = listed(
        moved
            .iter()
            .filter(|device| !partition.devices.contains(device)),
    );
    book.notes
        .push(partition.note(None, format!("move to {new}")));
    (
        partition.devices,
        partition.operation,
        partition.auto_resets,
        partition.errors,
    ) = (moved, PartitionOperation::Healing, 0, Vec::new());
    Some(())
}
