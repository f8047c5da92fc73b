//! What a user may do with partitions. Each call only changes the book; the keeper sees to the GPUs.

use vgpuctl_core::capacity::{self, DeviceDemand};
use vgpuctl_core::model::{
    DeviceRef, HostUsers, Name, PciAddress, Problem, ProblemCode, Time, TypeId, TypeRef, in_days,
    listed,
};
use vgpuctl_core::schedule::{self, PlacementRefusal};

use super::access::not_found;
use super::context::blocker;
use super::{
    DeviceSpec, GpuAvailability, Partition, PartitionOperation, PoolContext, PoolDevice,
    PoolInventory, PoolState, User,
};
use crate::pool::admission::{
    bad_value, check_running, check_size, check_weight, in_order, longest_time, over_quota,
    pools_for_new,
};

pub enum PartitionDevices {
    Like(DeviceSpec),
    /// Each a GPU or a VF, with its type.
    Named(Vec<(PciAddress, String)>),
}

pub struct PartitionSpec {
    pub name: Name,
    pub pool: Option<Name>,
    pub devices: PartitionDevices,
    pub groups: u32,
    pub auto_reset: bool,
    pub relocatable: bool,
}

pub fn find<'a>(book: &'a PoolState, user: &User, name: &Name) -> Result<&'a Partition, Problem> {
    book.partitions
        .get(name)
        .filter(|partition| user.may_see(&partition.owner))
        .ok_or_else(|| not_found("partition", name))
}

pub fn create(
    book: &mut PoolState,
    sight: &PoolContext,
    now: Time,
    user: &User,
    order: &PartitionSpec,
) -> Result<(), Vec<Problem>> {
    let check = || {
        check_running(sight)?;
        let size = match &order.devices {
            PartitionDevices::Like(ask) => ask.size,
            PartitionDevices::Named(all) => u32::try_from(all.len()).unwrap_or(u32::MAX),
        };
        check_size(size)?;
        if size.checked_rem(order.groups) != Some(0) {
            return Err(bad_value(
                format!("{size} devices make no {} equal groups", order.groups),
                "use a number of groups that divides them",
            ));
        }
        pools_for_new(book, sight, now, user, order.pool.as_ref(), &order.name)
    };
    let mut refusals = Vec::new();
    for pool in check().map_err(|problem| vec![problem])? {
        let stock = PoolInventory::of(pool, book, sight);
        let mut maker = stock.maker(now);
        match cut(&stock, &mut maker, book, sight, now, user, &order.devices) {
            Err(problem) => refusals.push(problem),
            Ok(devices) => {
                book.counters = maker.counters;
                let new = Partition::new(
                    order.name.clone(),
                    &pool.name,
                    &user.owner,
                    devices,
                    now,
                    book.counters.devices,
                );
                let new = Partition {
                    groups: order.groups,
                    auto_reset: order.auto_reset,
                    relocatable: order.relocatable,
                    ..new
                };
                book.notes.push(new.note(
                    Some(&user.owner),
                    format!("create in {} with {}", pool.name, listed(&new.devices)),
                ));
                book.partitions.insert(order.name.clone(), new);
                return Ok(());
            }
        }
    }
    Err(in_order(refusals))
}

fn cut(
    stock: &PoolInventory<'_>,
    maker: &mut super::inventory::DeviceAllocator<'_>,
    book: &PoolState,
    sight: &PoolContext,
    now: Time,
    user: &User,
    devices: &PartitionDevices,
) -> Result<Vec<PoolDevice>, Problem> {
    let pool = stock.pool;
    if let Some(most) = longest_time(pool, user) {
        let refusal = over_quota(
            pool,
            format!(
                "holds of up to {}, and a partition has no end",
                in_days(most)
            ),
        );
        return Err(Problem {
            remedy: "use `vgpuctl request create`".into(),
            ..refusal
        });
    }
    let (want, vfs) = match devices {
        PartitionDevices::Like(ask) => {
            let (want, weight) = stock.misfit(ask).map_or_else(|| Ok(stock.want(ask)), Err)?;
            check_weight(pool, weight, []).map(|()| (want, Vec::new()))?
        }
        PartitionDevices::Named(all) => exactly(stock, sight, all)?,
    };
    let spots =
        schedule::place_beside_queue(stock.situation(now), &user.owner.id, &want).map_err(|refusal| {
            let cause = if refusal == PlacementRefusal::Promised {
                "what it has is promised to a request in the queue"
            } else {
                "it is taken, or out of order"
            };
            let remedy =
                "`vgpuctl pool devices` shows what is free, and `vgpuctl request create` waits for room";
            Problem::failed(
                ProblemCode::NoRoom,
                format!("the pool {} has no room for that now: {cause}", pool.name),
                remedy,
            )
        })?;
    maker.used.extend(vfs.iter().flatten());
    let device = |(at, spot)| {
        let named: Option<PciAddress> = vfs.get(at).copied().flatten();
        let which = named.map_or("another VF".to_owned(), |vf| format!("the VF {vf}"));
        maker.device(spot, named).ok_or_else(|| {
            Problem::failed(
                ProblemCode::NoRoom,
                format!("{which} is not free"),
                "name its GPU, to have one chosen",
            )
        })
    };
    let devices = spots
        .iter()
        .enumerate()
        .map(device)
        .collect::<Result<Vec<_>, _>>()?;
    let weight = (
        devices.len() as u32,
        devices.iter().map(|device| device.memory_mib).sum(),
    );
    check_weight(pool, weight, book.held_by(&user.owner, &pool.name))?;
    Ok(devices)
}

/// With the VF that each names, if it does.
fn exactly(
    stock: &PoolInventory<'_>,
    sight: &PoolContext,
    all: &[(PciAddress, String)],
) -> Result<(DeviceDemand, Vec<Option<PciAddress>>), Problem> {
    let never = |cause: String| {
        Problem::invalid(
            ProblemCode::NeverFits,
            format!("in the pool {}, {cause}", stock.pool.name),
            "`vgpuctl pool devices` lists its GPUs and their types",
        )
    };
    let (mut devices, mut vfs): (Vec<(PciAddress, TypeId)>, Vec<_>) = Default::default();
    for (address, type_name) in all {
        let has_it = |gpu| {
            sight
                .found(gpu)
                .and_then(|found| found.observed.gpu.as_ref())
                .is_some_and(|gpu| gpu.has_function(*address))
        };
        let space = stock
            .spaces
            .iter()
            .find(|space| has_it(space.gpu))
            .ok_or_else(|| never(format!("there is no GPU or VF {address}")))?;
        let kind =
            space.card.kinds.iter().find(|kind| {
                kind.is_offered && TypeRef::new(type_name).names(&kind.id, &kind.name)
            });
        devices.push((
            space.gpu,
            kind.ok_or_else(|| never(format!("{} offers no type {type_name:?}", space.gpu)))?
                .id
                .clone(),
        ));
        let vf = Some(*address).filter(|address| *address != space.gpu);
        if vf.is_some() && vfs.contains(&vf) {
            return Err(bad_value(
                format!("the VF {address} is named twice"),
                "a VF holds one vGPU; name another",
            ));
        }
        vfs.push(vf);
    }
    let (want, empty) = (
        DeviceDemand::Exact(devices),
        stock
            .spaces
            .iter()
            .map(|space| stock.as_new(space))
            .collect::<Vec<_>>(),
    );
    if capacity::fits(&empty, &want) {
        Ok((want, vfs))
    } else {
        Err(never("those devices do not fit together".into()))
    }
}

/// A partition of the user's that no guest has, by the users in `usage`.
fn unattached(
    book: &PoolState,
    sight: &PoolContext,
    usage: &HostUsers,
    user: &User,
    name: &Name,
) -> Result<Partition, Vec<Problem>> {
    let partition = find(book, user, name).map_err(|problem| vec![problem])?;
    check_running(sight).map_err(|problem| vec![problem])?;
    let blockers: Vec<Problem> = partition
        .devices
        .iter()
        .filter_map(|device| blocker(device, &sight.use_by(usage, device)))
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

/// `force` gets past the driver's errors, and never past a guest.
pub fn remove(
    book: &mut PoolState,
    sight: &PoolContext,
    usage: &HostUsers,
    user: &User,
    name: &Name,
    force: bool,
) -> Result<(), Vec<Problem>> {
    if let Some(id) = find(book, user, name)
        .ok()
        .and_then(|partition| partition.request)
    {
        return Err(wrong_state(
            format!("partition {name} is held by a request"),
            format!("run `vgpuctl request release {id}`"),
        ));
    }
    let mut partition = unattached(book, sight, usage, user, name)?;
    partition.begin(
        if force || partition.operation == PartitionOperation::Forcing {
            PartitionOperation::Forcing
        } else {
            PartitionOperation::Removing
        },
    );
    book.notes.push(partition.note(
        Some(&user.owner),
        if force { "remove by force" } else { "remove" },
    ));
    book.partitions.insert(name.clone(), partition);
    Ok(())
}

/// `relocatable` can only be turned on.
pub fn reset(
    book: &mut PoolState,
    sight: &PoolContext,
    usage: &HostUsers,
    user: &User,
    name: &Name,
    relocatable: bool,
) -> Result<(), Vec<Problem>> {
    let mut partition = unattached(book, sight, usage, user, name)?;
    user.pools_for(&sight.pools, Some(&partition.pool))
        .map_err(|problem| vec![problem])?;
    if let Some(device) = partition
        .devices
        .iter()
        .find(|device| matches!(sight.standing(device.gpu), GpuAvailability::Elsewhere))
    {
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
    (partition.auto_resets, partition.relocatable) = (
        0,
        (partition.relocatable || relocatable) && partition.share.is_none(),
    );
    book.notes.push(partition.note(Some(&user.owner), "reset"));
    book.partitions.insert(name.clone(), partition);
    Ok(())
}

/// `which` is a device, its VF, or its GPU for all on that. Gives how many there were.
pub fn unquarantine(book: &mut PoolState, user: &User, which: DeviceRef) -> Result<usize, Problem> {
    if !user.is_administrator {
        return Err(Problem::failed(
            ProblemCode::Forbidden,
            "only an administrator may end a quarantine",
            "ask one",
        ));
    }
    let is_it = |device: &PoolDevice| {
        [
            DeviceRef::Mdev(device.uuid),
            DeviceRef::Pci(device.parent),
            DeviceRef::Pci(device.gpu),
        ]
        .contains(&which)
    };
    let before = book.quarantine.len();
    book.quarantine.retain(|_, entry| !is_it(&entry.device));
    for partition in book.partitions.values_mut() {
        if partition
            .devices
            .iter()
            .all(|device| !book.quarantine.contains_key(&device.uuid))
        {
            partition
                .errors
                .retain(|problem| problem.code != ProblemCode::Quarantined);
        }
    }
    book.notes.push(super::state::note(
        &user.owner,
        Some(&user.owner),
        "pool",
        format!("end the quarantine of {which}"),
    ));
    let absent = || {
        Problem::invalid(
            ProblemCode::NotFound,
            format!("{which} is not in quarantine"),
            "`vgpuctl pool devices` shows what is",
        )
    };
    Some(before - book.quarantine.len())
        .filter(|count| *count > 0)
        .ok_or_else(absent)
}
