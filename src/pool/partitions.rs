//! What a user may do with partitions. Each call only changes the book; the keeper sees to the GPUs.

use super::access::not_found;
use super::requests::over_quota;
use super::room::{self, Want};
use super::schedule::{self, Refusal};
use super::sight::blocker;
use super::{Ask, Book, Device, Operation, Partition, Sight, Standing, Stock, Time, User};
use crate::config::Pool;
use crate::model::{DeviceRef, Name, PciAddress, Problem, TypeId, TypeRef, Usage, in_days, listed};

pub const MAX_SIZE: u32 = 256;
/// Those that failed to be made, and have no devices, count too.
const MAX_OF_A_USER: usize = 1024;

pub enum Devices {
    Like(Ask),
    /// Each a GPU or a VF, with its type.
    Named(Vec<(PciAddress, String)>),
}

pub struct Order {
    pub name: Name,
    pub pool: Option<Name>,
    pub devices: Devices,
    pub groups: u32,
    pub auto_reset: bool,
    pub relocatable: bool,
}

pub(super) fn bad_value(message: impl Into<String>, remedy: impl Into<String>) -> Problem {
    Problem::invalid("bad-value", message, remedy)
}

pub(super) fn check_size(size: u32) -> Result<(), Problem> {
    let remedy = format!("ask for 1 to {MAX_SIZE}");
    (1..=MAX_SIZE)
        .contains(&size)
        .then_some(())
        .ok_or_else(|| bad_value(format!("{size} is no number of devices"), remedy))
}

/// Whether the quota allows so many devices and MiB, beside those that the user has.
pub(super) fn check_weight<'a>(
    pool: &Pool,
    asked: (u32, u64),
    held: impl IntoIterator<Item = &'a Device>,
) -> Result<(), Problem> {
    let (devices, mib) =
        held.into_iter().fold(asked, |(count, mib), device| (count + 1, mib + device.memory_mib));
    let remedy = if pool.quota.allows(asked.0, asked.1) {
        "give something back first"
    } else {
        "ask for less, or ask the operator for more"
    };
    let limits = [
        pool.quota.devices.map(|most| format!("{most} devices")),
        pool.quota.memory_gb.map(|most| format!("{most} GB")),
    ];
    let (limits, gigabytes) = (listed(limits.iter().flatten()), mib.div_ceil(1024));
    let message = format!(
        "that would make {devices} devices with {gigabytes} GB, and the pool {} allows a user {limits}",
        pool.name
    );
    pool.quota
        .allows(devices, mib)
        .then_some(())
        .ok_or_else(|| Problem::invalid("over-quota", message, remedy))
}

pub fn find<'a>(book: &'a Book, user: &User, name: &Name) -> Result<&'a Partition, Problem> {
    book.partitions
        .get(name)
        .filter(|partition| user.may_see(&partition.owner))
        .ok_or_else(|| not_found("partition", name))
}

pub(super) fn check_name(book: &Book, user: &User, name: &Name) -> Result<(), Problem> {
    if name.is_of_a_request() {
        return Err(bad_value(format!("{name} is a name for a request's partition"), "choose another"));
    }
    let is_own = |partition: &Partition| partition.owner.id == user.owner.id;
    let is_void = |partition: &Partition| is_own(partition) && partition.devices.is_empty();
    if let Some(other) = book.partitions.get(name).filter(|other| !is_void(other)) {
        return Err(Problem::invalid(
            "name-taken",
            format!("there is already a {} {name}", other.noun()),
            "choose another name",
        ));
    }
    let is_full = book.partitions.values().filter(|partition| is_own(partition)).count() >= MAX_OF_A_USER;
    if is_full {
        Err(Problem::failed("too-many", format!("you have {MAX_OF_A_USER} partitions"), "remove some"))
    } else {
        Ok(())
    }
}

pub fn create(
    book: &mut Book,
    sight: &Sight,
    now: Time,
    user: &User,
    order: &Order,
) -> Result<(), Vec<Problem>> {
    let check = || {
        sight.halt.clone().map_or(Ok(()), Err)?;
        let size = match &order.devices {
            Devices::Like(ask) => ask.size,
            Devices::Named(all) => u32::try_from(all.len()).unwrap_or(u32::MAX),
        };
        check_size(size)?;
        if size.checked_rem(order.groups) != Some(0) {
            return Err(bad_value(
                format!("{size} devices make no {} equal groups", order.groups),
                "use a number of groups that divides them",
            ));
        }
        let pools = user.pools_for(&sight.pools, order.pool.as_ref())?;
        book.check_not_overdue(&user.owner, now)?;
        check_name(book, user, &order.name).map(|()| pools)
    };
    let mut refusals = Vec::new();
    for pool in check().map_err(|problem| vec![problem])? {
        let stock = Stock::of(pool, book, sight);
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
    // That it may fit later matters more than that it never fits elsewhere.
    refusals.sort_by_key(|problem| problem.kind);
    Err(refusals)
}

fn cut(
    stock: &Stock<'_>,
    maker: &mut super::stock::Maker<'_>,
    book: &Book,
    sight: &Sight,
    now: Time,
    user: &User,
    devices: &Devices,
) -> Result<Vec<Device>, Problem> {
    let pool = stock.pool;
    if let Some(most) = pool.quota.duration.filter(|_| !user.is_administrator) {
        let refusal =
            over_quota(pool, format!("holds of up to {}, and a partition has no end", in_days(most)));
        return Err(Problem { remedy: "use `vgpuctl request create`".into(), ..refusal });
    }
    let (want, vfs) = match devices {
        Devices::Like(ask) => {
            let (want, weight) = stock.misfit(ask).map_or_else(|| Ok(stock.want(ask)), Err)?;
            check_weight(pool, weight, []).map(|()| (want, Vec::new()))?
        }
        Devices::Named(all) => exactly(stock, sight, all)?,
    };
    let spots =
        schedule::place_beside_queue(stock.situation(now), &user.owner.id, &want).map_err(|refusal| {
            let cause = if refusal == Refusal::Promised {
                "what it has is promised to a request in the queue"
            } else {
                "it is taken, or out of order"
            };
            let remedy =
                "`vgpuctl pool devices` shows what is free, and `vgpuctl request create` waits for room";
            Problem::failed(
                "no-room",
                format!("the pool {} has no room for that now: {cause}", pool.name),
                remedy,
            )
        })?;
    maker.used.extend(vfs.iter().flatten());
    let device = |(at, spot)| {
        let named: Option<PciAddress> = vfs.get(at).copied().flatten();
        let which = named.map_or("another VF".to_owned(), |vf| format!("the VF {vf}"));
        maker.device(spot, named).ok_or_else(|| {
            Problem::failed("no-room", format!("{which} is not free"), "name its GPU, to have one chosen")
        })
    };
    let devices = spots.iter().enumerate().map(device).collect::<Result<Vec<_>, _>>()?;
    let weight = (devices.len() as u32, devices.iter().map(|device| device.memory_mib).sum());
    check_weight(pool, weight, book.held_by(&user.owner, &pool.name))?;
    Ok(devices)
}

/// With the VF that each names, if it does.
fn exactly(
    stock: &Stock<'_>,
    sight: &Sight,
    all: &[(PciAddress, String)],
) -> Result<(Want, Vec<Option<PciAddress>>), Problem> {
    let never = |cause: String| {
        Problem::invalid(
            "never-fits",
            format!("in the pool {}, {cause}", stock.pool.name),
            "`vgpuctl pool devices` lists its GPUs and their types",
        )
    };
    let (mut devices, mut vfs): (Vec<(PciAddress, TypeId)>, Vec<_>) = Default::default();
    for (address, type_name) in all {
        let has_it = |gpu| {
            sight
                .found(gpu)
                .and_then(|found| found.gpu.as_ref())
                .is_some_and(|gpu| gpu.has_function(*address))
        };
        let space = stock
            .spaces
            .iter()
            .find(|space| has_it(space.gpu))
            .ok_or_else(|| never(format!("there is no GPU or VF {address}")))?;
        let kind = space
            .card
            .kinds
            .iter()
            .find(|kind| kind.is_offered && TypeRef::new(type_name).names(&kind.id, &kind.name));
        devices.push((
            space.gpu,
            kind.ok_or_else(|| never(format!("{} offers no type {type_name:?}", space.gpu)))?.id.clone(),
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
    let (want, empty) =
        (Want::Exact(devices), stock.spaces.iter().map(|space| stock.as_new(space)).collect::<Vec<_>>());
    if room::fits(&empty, &want) {
        Ok((want, vfs))
    } else {
        Err(never("those devices do not fit together".into()))
    }
}

/// A partition of the user's that no guest has, by the users in `usage`.
fn unattached(
    book: &Book,
    sight: &Sight,
    usage: &Usage,
    user: &User,
    name: &Name,
) -> Result<Partition, Vec<Problem>> {
    let partition = find(book, user, name).map_err(|problem| vec![problem])?;
    sight.halt.clone().map_or(Ok(()), |problem| Err(vec![problem]))?;
    let blockers: Vec<Problem> =
        partition.devices.iter().filter_map(|device| blocker(device, &sight.use_by(usage, device))).collect();
    if blockers.is_empty() { Ok(partition.clone()) } else { Err(blockers) }
}

pub(super) fn wrong_state(message: String, remedy: impl Into<String>) -> Vec<Problem> {
    vec![Problem::failed("wrong-state", message, remedy)]
}

/// `force` gets past the driver's errors, and never past a guest.
pub fn remove(
    book: &mut Book,
    sight: &Sight,
    usage: &Usage,
    user: &User,
    name: &Name,
    force: bool,
) -> Result<(), Vec<Problem>> {
    if let Some(id) = find(book, user, name).ok().and_then(|partition| partition.request) {
        return Err(wrong_state(
            format!("partition {name} is held by a request"),
            format!("run `vgpuctl request release {id}`"),
        ));
    }
    let mut partition = unattached(book, sight, usage, user, name)?;
    partition.begin(if force || partition.operation == Operation::Forcing {
        Operation::Forcing
    } else {
        Operation::Removing
    });
    book.notes.push(partition.note(Some(&user.owner), if force { "remove by force" } else { "remove" }));
    book.partitions.insert(name.clone(), partition);
    Ok(())
}

/// `relocatable` can only be turned on.
pub fn reset(
    book: &mut Book,
    sight: &Sight,
    usage: &Usage,
    user: &User,
    name: &Name,
    relocatable: bool,
) -> Result<(), Vec<Problem>> {
    let mut partition = unattached(book, sight, usage, user, name)?;
    user.pools_for(&sight.pools, Some(&partition.pool)).map_err(|problem| vec![problem])?;
    if let Some(device) =
        partition.devices.iter().find(|device| matches!(sight.standing(device.gpu), Standing::Elsewhere))
    {
        return Err(wrong_state(
            format!("{} is no longer in a pool", device.gpu),
            "remove the partition, and create it anew",
        ));
    }
    let may_begin =
        partition.is_at_rest() || matches!(partition.operation, Operation::Healing | Operation::Resetting);
    if !may_begin || partition.devices.is_empty() {
        return Err(wrong_state(
            format!("partition {name} is not made yet, or is being removed"),
            "see `vgpuctl partition status`",
        ));
    }
    partition.begin(Operation::Resetting);
    (partition.auto_resets, partition.relocatable) =
        (0, (partition.relocatable || relocatable) && partition.share.is_none());
    book.notes.push(partition.note(Some(&user.owner), "reset"));
    book.partitions.insert(name.clone(), partition);
    Ok(())
}

/// `which` is a device, its VF, or its GPU for all on that. Gives how many there were.
pub fn unquarantine(book: &mut Book, user: &User, which: DeviceRef) -> Result<usize, Problem> {
    if !user.is_administrator {
        return Err(Problem::failed("forbidden", "only an administrator may end a quarantine", "ask one"));
    }
    let is_it = |device: &Device| {
        [DeviceRef::Mdev(device.uuid), DeviceRef::Pci(device.parent), DeviceRef::Pci(device.gpu)]
            .contains(&which)
    };
    let before = book.quarantine.len();
    book.quarantine.retain(|_, entry| !is_it(&entry.device));
    for partition in book.partitions.values_mut() {
        if partition.devices.iter().all(|device| !book.quarantine.contains_key(&device.uuid)) {
            partition.errors.retain(|problem| problem.code != "quarantined");
        }
    }
    book.notes.push(super::book::note(
        &user.owner,
        Some(&user.owner),
        "pool",
        format!("end the quarantine of {which}"),
    ));
    let absent = || {
        Problem::invalid(
            "not-found",
            format!("{which} is not in quarantine"),
            "`vgpuctl pool devices` shows what is",
        )
    };
    Some(before - book.quarantine.len()).filter(|count| *count > 0).ok_or_else(absent)
}
