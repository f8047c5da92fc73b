//! Chooses a new share's means again, once the attempt to turn MIG mode on has told more about its GPU. Pure.

use vgpuctl_core::model::{Name, PciAddress, Problem, ProblemCode, ShareIsolation, Time, TypeId};

use super::create::{SharePlacer, ShareSpec};
use super::{on_gpu, rounding};
use crate::pool::{
    DeviceForm, GpuAvailability, PartitionOperation, PoolContext, PoolInventory, PoolState,
};

/// The codes with which the driver declines to change the mode of a GPU that is otherwise well.
const MODE_REFUSALS: [ProblemCode; 2] = [ProblemCode::ResetRequired, ProblemCode::GpuInUse];

/// Is for a partition whose device was not made, for these `errors`. Says whether it has another device to try now,
/// or else why no other fits.
pub fn choose_means_again(
    book: &mut PoolState,
    sight: &PoolContext,
    name: &Name,
    errors: &[Problem],
    now: Time,
) -> Result<bool, Problem> {
    let Some((partition, _, device)) = book.shares().find(|(own, ..)| own.name == *name) else {
        return Ok(false);
    };
    let Some(gpu) = sight.gpu(device.gpu) else {
        return Ok(false);
    };
    let is_served = matches!(sight.standing(gpu.address), GpuAvailability::Served);
    if partition.operation != PartitionOperation::Creating
        || device.form != DeviceForm::MigInstance
        || !is_served
    {
        return Ok(false);
    }
    if gpu.mig_mode {
        return if device.awaits_profile() {
            admit_again(book, sight, name, now)
        } else {
            Ok(false)
        };
    }
    let refusal = errors
        .iter()
        .find(|problem| MODE_REFUSALS.contains(&problem.code));
    Ok(refusal.is_some_and(|refusal| move_under_mps(book, sight, gpu.address, refusal)))
}

/// The profiles are known now.
fn admit_again(
    book: &mut PoolState,
    sight: &PoolContext,
    name: &Name,
    now: Time,
) -> Result<bool, Problem> {
    let mut others = book.clone();
    let Some(mut partition) = others.partitions.remove(name) else {
        return Ok(false);
    };
    let Some(share) = &partition.share else {
        return Ok(false);
    };
    let Some(device) = partition.devices.first() else {
        return Ok(false);
    };
    let order = ShareSpec {
        name: name.clone(),
        pool: None,
        gpu: None,
        percent: share.percent,
        memory_mib: share.memory_mib,
        priority: share.priority,
        policy: Some(share.policy),
        lease: None,
        isolation: share.isolation,
    };
    let pool = sight.pool(&partition.pool);
    let stock = PoolInventory::for_shares(&pool, &others, sight);
    let mut maker = stock.maker(now);
    let mut refusals = Vec::new();
    let placer = SharePlacer {
        book: &others,
        sight,
        stock: &stock,
        order: &order,
    };
    let Some((device, ..)) = placer.place(&mut maker, Some(device.gpu), &mut refusals) else {
        return refusals.pop().map_or(Ok(false), Err);
    };
    placer.check_quota(&partition.owner, &device)?;
    book.counters = maker.counters;
    book.notes
        .push(partition.note(None, format!("gets {device}")));
    partition.devices = vec![device];
    book.partitions.insert(name.clone(), partition);
    Ok(true)
}

/// A GPU has MIG instances or MPS, so all its shares move or none does. One that has been active does not, since
/// its user counts on its isolation. Says whether they have moved.
fn move_under_mps(
    book: &mut PoolState,
    sight: &PoolContext,
    gpu: PciAddress,
    refusal: &Problem,
) -> bool {
    let has_mps = sight
        .userland
        .iter()
        .flatten()
        .any(|userland| userland.has_mps);
    let are_all_new = book
        .shares()
        .filter(|(_, _, device)| device.gpu == gpu)
        .all(|(partition, ..)| partition.operation == PartitionOperation::Creating);
    let is_required =
        on_gpu(book, gpu).any(|(share, _)| share.isolation == ShareIsolation::Required);
    let card = sight.gpu(gpu);
    let total_mib = card
        .and_then(|own| own.catalogue.as_ref()?.memory_mib)
        .unwrap_or(0);
    let asked_mib: u64 = on_gpu(book, gpu).map(|(share, _)| share.memory_mib).sum();
    let do_all_fit =
        asked_mib <= rounding::usable_under_mps(total_mib, card.and_then(|own| own.cuda));
    if !has_mps || !are_all_new || is_required || !do_all_fit {
        return false;
    }
    for partition in book.partitions.values_mut() {
        let Some(share) = &mut partition.share else {
            continue;
        };
        let Some(device) = partition.devices.first_mut() else {
            continue;
        };
        if device.gpu != gpu {
            continue;
        }
        device.form = DeviceForm::Mps;
        device.type_id = TypeId::mps();
        device.type_name = "MPS".to_owned();
        device.memory_mib = share.memory_mib;
        device.start = None;
        share.mig_refusal = Some(refusal.message.clone());
        book.notes
            .push(partition.note(None, format!("falls back to MPS: {refusal}")));
    }
    true
}
