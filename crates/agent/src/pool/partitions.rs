//! What a user may do with partitions. Each call only changes the pools' state; the controller
//! changes the GPUs.

use vgpuctl_core::capacity::{self, DeviceDemand};
use vgpuctl_core::model::{
    DeviceRef, HostDeviceUsers, ObjectName, PciAddress, Problem, ProblemCode, VgpuTypeRef,
    WallTime, comma_separated,
};
use vgpuctl_core::schedule::{self, PlacementRefusal};

use super::access::not_found;
use super::allocator::DeviceAllocator;
use super::context::blocker;
use super::{
    AuthenticatedUser, DeviceRequirements, Partition, PartitionOperation, PoolDevice,
    PoolGpuAvailability, PoolHostContext, PoolInventory, PoolState,
};
use crate::pool::admission::{
    bad_value, check_may_hold_without_end, check_quota, check_running, check_size, pools_for_new,
    sort_refusals,
};

/// The devices that a user asks for in a new partition.
pub enum RequestedDevices {
    Matching(DeviceRequirements),
    /// Each entry is a GPU or a VF, with the name of its type.
    Named(Vec<(PciAddress, String)>),
}

pub struct PartitionSpec {
    pub name: ObjectName,
    pub pool: Option<ObjectName>,
    pub devices: RequestedDevices,
    pub groups: u32,
    pub auto_reset: bool,
    pub relocatable: bool,
}

pub fn find<'a>(
    state: &'a PoolState,
    user: &AuthenticatedUser,
    name: &ObjectName,
) -> Result<&'a Partition, Problem> {
    state
        .partitions
        .get(name)
        .filter(|partition| user.may_see(&partition.owner))
        .ok_or_else(|| not_found("partition", name))
}

pub fn create(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    user: &AuthenticatedUser,
    spec: &PartitionSpec,
) -> Result<(), Vec<Problem>> {
    check_running(context)?;
    let size = match &spec.devices {
        RequestedDevices::Matching(device_spec) => device_spec.size,
        RequestedDevices::Named(all) => u32::try_from(all.len()).unwrap_or(u32::MAX),
    };
    check_size(size)?;
    if size.checked_rem(spec.groups) != Some(0) {
        return Err(bad_value(
            format!("{size} devices make no {} equal groups", spec.groups),
            "use a number of groups that divides them",
        )
        .into());
    }
    let pools = pools_for_new(state, context, now, user, spec.pool.as_ref(), &spec.name)?;
    let mut refusals = Vec::new();
    for pool in pools {
        let inventory = PoolInventory::for_partitions(pool, state, context);
        let mut allocator = DeviceAllocator::new(&inventory, now);
        let devices = match allocate_devices(&inventory, &mut allocator, now, user, &spec.devices) {
            Ok(devices) => devices,
            Err(problem) => {
                refusals.push(problem);
                continue;
            }
        };
        state.counters = allocator.counters;
        let change = format!("create in {} with {}", pool.name, comma_separated(&devices));
        let partition = Partition {
            groups: spec.groups,
            auto_reset: spec.auto_reset,
            relocatable: spec.relocatable,
            is_proposal: pool.is_of_cluster,
            ..Partition::new(
                spec.name.clone(),
                &pool.name,
                &user.owner,
                devices,
                now,
                state.counters.devices,
            )
        };
        state
            .history
            .push(partition.history_entry(Some(&user.owner), change));
        state.partitions.insert(spec.name.clone(), partition);
        return Ok(());
    }
    Err(sort_refusals(refusals))
}

fn allocate_devices(
    inventory: &PoolInventory<'_>,
    allocator: &mut DeviceAllocator<'_>,
    now: WallTime,
    user: &AuthenticatedUser,
    devices: &RequestedDevices,
) -> Result<Vec<PoolDevice>, Problem> {
    let pool = inventory.pool;
    check_may_hold_without_end(inventory.context, pool, user)?;
    let (demand, vfs) = match devices {
        RequestedDevices::Matching(device_spec) => {
            if let Some(problem) = inventory.why_never_fits(device_spec) {
                return Err(problem);
            }
            let (demand, amount) = inventory.demand(device_spec);
            check_quota(pool, amount, [])?;
            (demand, Vec::new())
        }
        RequestedDevices::Named(all) => exact_demand(inventory, all)?,
    };
    let no_room = |refusal| {
        let cause = if refusal == PlacementRefusal::ReservedForHead {
            "what it has is promised to a request in the queue, or to a booking"
        } else {
            "it is taken, or out of order"
        };
        let remedy = "`vgpuctl pool devices` shows what is free, and `vgpuctl request create` waits for room";
        Problem::failed(
            ProblemCode::NoRoom,
            format!("the pool {} has no room for that now: {cause}", pool.name),
            remedy,
        )
    };
    let placements =
        schedule::place_beside_queue(inventory.scheduler_input(now), &user.owner.id, &demand)
            .map_err(no_room)?;
    allocator.used.extend(vfs.iter().flatten());
    let device = |(index, placement)| {
        let named: Option<PciAddress> = vfs.get(index).copied().flatten();
        let which = named.map_or("another VF".to_owned(), |vf| format!("the VF {vf}"));
        allocator.device(placement, named).ok_or_else(|| {
            Problem::failed(
                ProblemCode::NoRoom,
                format!("{which} is not free"),
                "name its GPU, to have one chosen",
            )
        })
    };
    let devices = placements
        .iter()
        .enumerate()
        .map(device)
        .collect::<Result<Vec<_>, _>>()?;
    let amount = (
        devices.len() as u32,
        devices.iter().map(|device| device.memory_mib).sum(),
    );
    check_quota(
        pool,
        amount,
        inventory.state.held_by(&user.owner, &pool.name),
    )?;
    Ok(devices)
}

/// Gives the demand for devices that are named by address, and for each device the VF that it
/// names, if any.
fn exact_demand(
    inventory: &PoolInventory<'_>,
    named: &[(PciAddress, String)],
) -> Result<(DeviceDemand, Vec<Option<PciAddress>>), Problem> {
    let never_fits = |cause: String| {
        Problem::invalid(
            ProblemCode::NeverFits,
            format!("in the pool {}, {cause}", inventory.pool.name),
            "`vgpuctl pool devices` lists its GPUs and their types",
        )
    };
    let mut devices = Vec::new();
    let mut vfs = Vec::new();
    for (address, type_name) in named {
        let has_address = |gpu| {
            inventory
                .context
                .gpu(gpu)
                .is_some_and(|gpu| gpu.has_function(*address))
        };
        let Some(capacity) = inventory
            .capacities
            .iter()
            .find(|capacity| has_address(capacity.address))
        else {
            return Err(never_fits(format!("there is no GPU or VF {address}")));
        };
        let mut offered = capacity
            .placeable
            .types
            .iter()
            .filter(|vgpu_type| vgpu_type.is_offered);
        let Some(vgpu_type) = offered
            .find(|vgpu_type| VgpuTypeRef::new(type_name).matches(&vgpu_type.id, &vgpu_type.name))
        else {
            return Err(never_fits(format!(
                "{} offers no type {type_name:?}",
                capacity.address
            )));
        };
        devices.push((capacity.address, vgpu_type.id.clone()));
        let vf = (*address != capacity.address).then_some(*address);
        if vf.is_some() && vfs.contains(&vf) {
            return Err(bad_value(
                format!("the VF {address} is named twice"),
                "a VF holds one vGPU; name another",
            ));
        }
        vfs.push(vf);
    }
    let demand = DeviceDemand::Exact(devices);
    if capacity::fits(&inventory.empty_capacities(), &demand) {
        Ok((demand, vfs))
    } else {
        Err(never_fits("those devices do not fit together".into()))
    }
}

/// Gives a partition of the user's, unless `usage` shows that a guest has it.
fn find_unused(
    state: &PoolState,
    context: &PoolHostContext,
    usage: &HostDeviceUsers,
    user: &AuthenticatedUser,
    name: &ObjectName,
) -> Result<Partition, Vec<Problem>> {
    let partition = find(state, user, name)?;
    check_running(context)?;
    let blockers: Vec<Problem> = partition
        .devices
        .iter()
        .filter_map(|device| blocker(device, &context.use_according_to(usage, device)))
        .collect();
    if blockers.is_empty() {
        Ok(partition.clone())
    } else {
        Err(blockers)
    }
}

pub(super) fn wrong_state(message: String, remedy: impl Into<String>) -> Vec<Problem> {
    vec![Problem::failed(ProblemCode::WrongState, message, remedy)]
}

/// Begins to remove a partition. `force` gets past the driver's errors, and never past a guest.
pub fn remove(
    state: &mut PoolState,
    context: &PoolHostContext,
    usage: &HostDeviceUsers,
    user: &AuthenticatedUser,
    name: &ObjectName,
    force: bool,
) -> Result<(), Vec<Problem>> {
    let claim_blockers = find(state, user, name)?.claim_blockers();
    if !claim_blockers.is_empty() {
        if !force || !user.is_administrator {
            return Err(claim_blockers);
        }
        if let Some(partition) = state.partitions.get_mut(name) {
            partition.claims.clear();
            state
                .history
                .push(partition.history_entry(Some(&user.owner), "forget its claims"));
            // A hold goes on to its own end.
            if partition.request.is_some() {
                return Ok(());
            }
        }
    }
    if let Some(id) = find(state, user, name)
        .ok()
        .and_then(|partition| partition.request)
    {
        return Err(wrong_state(
            format!("partition {name} is held by a request"),
            format!("run `vgpuctl request release {id}`"),
        ));
    }
    let mut partition = find_unused(state, context, usage, user, name)?;
    partition.begin(
        if force || partition.operation == PartitionOperation::Forcing {
            PartitionOperation::Forcing
        } else {
            PartitionOperation::Removing
        },
    );
    state.history.push(partition.history_entry(
        Some(&user.owner),
        if force { "remove by force" } else { "remove" },
    ));
    state.partitions.insert(name.clone(), partition);
    Ok(())
}

/// Begins to reset a partition. `relocatable` can only be turned on.
pub fn reset(
    state: &mut PoolState,
    context: &PoolHostContext,
    usage: &HostDeviceUsers,
    user: &AuthenticatedUser,
    name: &ObjectName,
    relocatable: bool,
) -> Result<(), Vec<Problem>> {
    let mut partition = find_unused(state, context, usage, user, name)?;
    user.pools_for(&context.pools, Some(&partition.pool))?;
    if let Some(device) = partition.devices.iter().find(|device| {
        matches!(
            context.availability(device.gpu),
            PoolGpuAvailability::NotInPool
        )
    }) {
        return Err(wrong_state(
            format!("{} is no longer in a pool", device.gpu),
            "remove the partition, and create it anew",
        ));
    }
    let may_begin = partition.is_at_rest()
        || matches!(
            partition.operation,
            PartitionOperation::Healing | PartitionOperation::Resetting
        );
    if !may_begin || partition.devices.is_empty() {
        return Err(wrong_state(
            format!("partition {name} is not made yet, or is being removed"),
            "see `vgpuctl partition status`",
        ));
    }
    partition.begin(PartitionOperation::Resetting);
    partition.auto_resets = 0;
    partition.relocatable = (partition.relocatable || relocatable)
        && partition.share.is_none()
        && partition.claims.is_empty();
    state
        .history
        .push(partition.history_entry(Some(&user.owner), "reset"));
    state.partitions.insert(name.clone(), partition);
    Ok(())
}

/// Ends the quarantine of a device, of the device on a VF, or of every device on a GPU. Gives how
/// many there were.
pub fn unquarantine(
    state: &mut PoolState,
    user: &AuthenticatedUser,
    which: DeviceRef,
) -> Result<usize, Problem> {
    if !user.is_administrator {
        return Err(Problem::failed(
            ProblemCode::Forbidden,
            "only an administrator may end a quarantine",
            "ask one",
        ));
    }
    let is_named = |device: &PoolDevice| {
        [
            DeviceRef::Mdev(device.uuid),
            DeviceRef::Pci(device.parent),
            DeviceRef::Pci(device.gpu),
        ]
        .contains(&which)
    };
    let before = state.quarantine.len();
    state.quarantine.retain(|_, entry| !is_named(&entry.device));
    for partition in state.partitions.values_mut() {
        if partition
            .devices
            .iter()
            .all(|device| !state.quarantine.contains_key(&device.uuid))
        {
            partition
                .errors
                .retain(|problem| problem.code != ProblemCode::Quarantined);
        }
    }
    state.history.push(super::state::history_entry(
        &user.owner,
        Some(&user.owner),
        "pool",
        format!("end the quarantine of {which}"),
    ));
    match before - state.quarantine.len() {
        0 => Err(Problem::invalid(
            ProblemCode::NotFound,
            format!("{which} is not in quarantine"),
            "`vgpuctl pool devices` shows what is",
        )),
        count => Ok(count),
    }
}
