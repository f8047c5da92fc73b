//! Chooses again between MIG and MPS for a new share, once the attempt to turn MIG mode on has told
//! more about its GPU. This module is pure.

use vgpuctl_core::model::{
    ObjectName, PciAddress, Problem, ProblemCode, ShareIsolation, VgpuTypeId, WallTime,
};

use super::create::ShareSpec;
use super::placement::SharePlacer;
use super::{rounding, shares_on_gpu};
use crate::pool::allocator::DeviceAllocator;
use crate::pool::{PartitionOperation, PoolDeviceKind, PoolHostContext, PoolInventory, PoolState};

/// The driver gives these codes when it declines to change the mode of a GPU that is otherwise
/// healthy.
const MODE_REFUSALS: [ProblemCode; 2] = [ProblemCode::ResetRequired, ProblemCode::GpuInUse];

/// Looks for another device for a share whose device was not created, because of `errors`. Says
/// whether the share has one to try now, or else why no other fits.
pub fn choose_mechanism_again(
    state: &mut PoolState,
    context: &PoolHostContext,
    name: &ObjectName,
    errors: &[Problem],
    now: WallTime,
) -> Result<bool, Problem> {
    let Some((partition, _, device)) = state
        .shares()
        .find(|(partition, ..)| partition.name == *name)
    else {
        return Ok(false);
    };
    let Some(gpu) = context.gpu(device.gpu) else {
        return Ok(false);
    };
    let is_served = context.is_served(gpu.address);
    if partition.operation != PartitionOperation::Creating
        || device.form != PoolDeviceKind::MigInstance
        || !is_served
    {
        return Ok(false);
    }
    if gpu.mig_mode {
        return if device.awaits_profile() {
            admit_again(state, context, name, now)
        } else {
            Ok(false)
        };
    }
    let refusal = errors
        .iter()
        .find(|problem| MODE_REFUSALS.contains(&problem.code));
    Ok(refusal.is_some_and(|refusal| move_under_mps(state, context, gpu.address, refusal)))
}

/// Places a share again now that its GPU's MIG profiles are known.
fn admit_again(
    state: &mut PoolState,
    context: &PoolHostContext,
    name: &ObjectName,
    now: WallTime,
) -> Result<bool, Problem> {
    let mut others = state.clone();
    let Some(mut partition) = others.partitions.remove(name) else {
        return Ok(false);
    };
    let Some(share) = &partition.share else {
        return Ok(false);
    };
    let Some(device) = partition.devices.first() else {
        return Ok(false);
    };
    let spec = ShareSpec {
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
    let pool = context.pool(&partition.pool);
    let inventory = PoolInventory::for_shares(&pool, &others, context);
    let mut allocator = DeviceAllocator::new(&inventory, now);
    let mut refusals = Vec::new();
    let placer = SharePlacer {
        state: &others,
        context,
        inventory: &inventory,
        spec: &spec,
    };
    let Some((device, ..)) = placer.place(&mut allocator, Some(device.gpu), &mut refusals) else {
        return match refusals.pop() {
            Some(refusal) => Err(refusal),
            None => Ok(false),
        };
    };
    placer.check_quota(&partition.owner, &device)?;
    state.counters = allocator.counters;
    state
        .history
        .push(partition.history_entry(None, format!("gets {device}")));
    partition.devices = vec![device];
    state.partitions.insert(name.clone(), partition);
    Ok(true)
}

/// Moves a GPU's shares under MPS, and says whether it has. A GPU has MIG instances or MPS, so all
/// its shares move or none does. A share that has been active does not move, since its user counts
/// on its isolation.
fn move_under_mps(
    state: &mut PoolState,
    context: &PoolHostContext,
    gpu: PciAddress,
    refusal: &Problem,
) -> bool {
    let are_all_new = state
        .shares()
        .filter(|(_, _, device)| device.gpu == gpu)
        .all(|(partition, ..)| partition.operation == PartitionOperation::Creating);
    let is_required =
        shares_on_gpu(state, gpu).any(|(share, _)| share.isolation == ShareIsolation::Required);
    let card = context.gpu(gpu);
    let total_mib = card.map_or(0, rounding::total_mib);
    let asked_mib: u64 = shares_on_gpu(state, gpu)
        .map(|(share, _)| share.memory_mib)
        .sum();
    let do_all_fit =
        asked_mib <= rounding::usable_under_mps(total_mib, card.and_then(|card| card.cuda));
    if !context.has_mps() || !are_all_new || is_required || !do_all_fit {
        return false;
    }
    for partition in state.partitions.values_mut() {
        let Some(share) = &mut partition.share else {
            continue;
        };
        let Some(device) = partition.devices.first_mut() else {
            continue;
        };
        if device.gpu != gpu {
            continue;
        }
        device.form = PoolDeviceKind::Mps;
        device.type_id = VgpuTypeId::mps();
        device.type_name = "MPS".to_owned();
        device.memory_mib = share.memory_mib;
        device.start = None;
        share.mig_refusal = Some(refusal.message.clone());
        state
            .history
            .push(partition.history_entry(None, format!("falls back to MPS: {refusal}")));
    }
    true
}
