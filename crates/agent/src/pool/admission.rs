//! The one admission to the pools: who may create what, in which pool, and within which limits.
//!
//! Partitions, shares and requests differ only in how they find room, which their own modules decide.

use std::time::Duration;

use vgpuctl_core::config::{LONGEST_HOLD, PRIORITIES, PoolConfig};
use vgpuctl_core::model::{Name, Problem, ProblemCode, Time, in_days, listed};

use crate::pool::{Partition, PoolContext, PoolDevice, PoolState, RequestTerms, User};

pub const MAX_SIZE: u32 = 256;
/// Those that failed to be made, and have no devices, count too.
const MAX_OF_A_USER: usize = 1024;
pub const MAX_OPEN: usize = 10_000;
/// Unless the quota says otherwise. It keeps one user from filling the queue.
const OPEN_OF_A_USER: u32 = 1000;
const MAX_TEXT_BYTES: usize = 256;

/// Refuses every change while vgpuctl is paused, the config has a mistake, or the host cannot be seen.
pub(super) fn check_running(sight: &PoolContext) -> Result<(), Problem> {
    sight.halt.clone().map_or(Ok(()), Err)
}

/// Gives the pools in which the user may create a partition or a share of this name.
pub(super) fn pools_for_new<'a>(
    book: &PoolState,
    sight: &'a PoolContext,
    now: Time,
    user: &User,
    pool: Option<&Name>,
    name: &Name,
) -> Result<Vec<&'a PoolConfig>, Problem> {
    let pools = user.pools_for(&sight.pools, pool)?;
    book.check_not_overdue(&user.owner, now)?;
    check_name(book, user, name)?;
    Ok(pools)
}

/// Puts the pools' refusals in order. That something may fit later matters more than that it never fits elsewhere.
pub(super) fn in_order(mut refusals: Vec<Problem>) -> Vec<Problem> {
    refusals.sort_by_key(|problem| problem.kind);
    refusals.dedup();
    refusals
}

/// Gives the longest time for which the user may have a partition or a share.
pub(super) fn longest_time(pool: &PoolConfig, user: &User) -> Option<Duration> {
    if user.is_administrator {
        None
    } else {
        pool.quota.duration
    }
}

pub(super) fn check_open_requests(
    book: &PoolState,
    pool: &PoolConfig,
    user: &User,
) -> Result<(), Problem> {
    let most = pool.quota.requests.unwrap_or(OPEN_OF_A_USER);
    if book.requests.count_open_of(&pool.name, &user.owner.id) >= most as usize {
        let message = format!("the pool {} allows a user {most} open requests", pool.name);
        return Err(Problem::failed(
            ProblemCode::TooMany,
            message,
            "release one, or wait for one to end",
        ));
    }
    if book.requests.count_open() >= MAX_OPEN {
        return Err(Problem::failed(
            ProblemCode::TooMany,
            format!("{MAX_OPEN} requests are open on this host"),
            "try again later",
        ));
    }
    Ok(())
}

fn check_name(book: &PoolState, user: &User, name: &Name) -> Result<(), Problem> {
    if name.is_of_a_request() {
        return Err(bad_value(
            format!("{name} is a name for a request's partition"),
            "choose another",
        ));
    }
    let is_own = |partition: &Partition| partition.owner.id == user.owner.id;
    let is_void = |partition: &Partition| is_own(partition) && partition.devices.is_empty();
    if let Some(other) = book.partitions.get(name).filter(|other| !is_void(other)) {
        return Err(Problem::invalid(
            ProblemCode::NameTaken,
            format!("there is already a {} {name}", other.noun()),
            "choose another name",
        ));
    }
    let is_full = book
        .partitions
        .values()
        .filter(|partition| is_own(partition))
        .count()
        >= MAX_OF_A_USER;
    if is_full {
        Err(Problem::failed(
            ProblemCode::TooMany,
            format!("you have {MAX_OF_A_USER} partitions"),
            "remove some",
        ))
    } else {
        Ok(())
    }
}

/// Whether the quota allows so many devices and MiB, beside those that the user has.
pub(super) fn check_weight<'a>(
    pool: &PoolConfig,
    asked: (u32, u64),
    held: impl IntoIterator<Item = &'a PoolDevice>,
) -> Result<(), Problem> {
    let (devices, mib) = held.into_iter().fold(asked, |(count, mib), device| {
        (count + 1, mib + device.memory_mib)
    });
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
        .ok_or_else(|| Problem::invalid(ProblemCode::OverQuota, message, remedy))
}

pub(super) fn over_quota(pool: &PoolConfig, what: String) -> Problem {
    Problem::invalid(
        ProblemCode::OverQuota,
        format!("the pool {} allows {what}", pool.name),
        "ask for less, or ask the operator for more",
    )
}

pub(super) fn check_rank(pool: &PoolConfig, priority: u32) -> Result<(), Problem> {
    pool.quota
        .priority
        .filter(|most| priority > *most)
        .map_or(Ok(()), |most| {
            Err(over_quota(pool, format!("priorities up to {most}")))
        })
}

pub(super) fn bad_value(message: impl Into<String>, remedy: impl Into<String>) -> Problem {
    Problem::invalid(ProblemCode::BadValue, message, remedy)
}

pub(super) fn check_size(size: u32) -> Result<(), Problem> {
    let remedy = format!("ask for 1 to {MAX_SIZE}");
    (1..=MAX_SIZE)
        .contains(&size)
        .then_some(())
        .ok_or_else(|| bad_value(format!("{size} is no number of devices"), remedy))
}

pub fn check_text(key: &str, text: &str) -> Result<(), Problem> {
    let is_plain =
        text.len() <= MAX_TEXT_BYTES && !text.contains(vgpuctl_core::model::is_control_character);
    let remedy = format!("write one line of at most {MAX_TEXT_BYTES} bytes");
    is_plain
        .then_some(())
        .ok_or_else(|| bad_value(format!("`{key}` is too long, or not plain text"), remedy))
}

pub(super) fn check_priority(priority: u32) -> Result<(), Problem> {
    let remedy = "use 1 to 300: up to 100 is low, and from 201 high";
    PRIORITIES
        .contains(&priority)
        .then_some(())
        .ok_or_else(|| bad_value(format!("{priority} is not a priority"), remedy))
}

pub(super) fn check_terms(terms: &RequestTerms) -> Result<(), Problem> {
    check_priority(terms.priority)?;
    let allowed = Duration::from_secs(1)..=LONGEST_HOLD;
    let wrong = [Some(terms.duration), terms.idle_timeout]
        .into_iter()
        .flatten()
        .find(|time| !allowed.contains(time));
    wrong.map_or(Ok(()), |time| {
        Err(bad_value(
            format!("{} is no time to hold a device for", in_days(time)),
            "use 1s to 366d",
        ))
    })
}
