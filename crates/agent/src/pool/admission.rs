//! Admission to the pools: who may create what, in which pool, and within which limits.
//!
//! Partitions, shares and requests differ only in how they find room, which their own modules
//! decide.

use std::time::Duration;

use vgpuctl_core::config::{LONGEST_HOLD, PRIORITIES, PoolConfig};
use vgpuctl_core::model::{
    ObjectName, Problem, ProblemCode, WallTime, comma_separated, format_duration,
};

use crate::pool::{
    AuthenticatedUser, Partition, PoolDevice, PoolHostContext, PoolState, RequestSchedulingOptions,
};

pub const MAX_PARTITION_SIZE: u32 = 256;
/// Partitions that failed to be created, and have no devices, count too.
const MAX_PARTITIONS_PER_USER: usize = 1024;
pub const MAX_OPEN_REQUESTS: usize = 10_000;
pub const MAX_OPEN_IN_CLUSTER: usize = 20_000;
/// A host, and a cluster, keep so many requests that have ended.
pub const MAX_ENDED_REQUESTS: usize = 1000;
/// This limit applies unless the quota has its own. It keeps one user from filling the queue.
const DEFAULT_MAX_OPEN_PER_USER: u32 = 1000;
const MAX_TEXT_BYTES: usize = 256;

/// Refuses every change while vgpuctl is paused, the config has a mistake, or the host cannot be
/// seen.
pub(super) fn check_running(context: &PoolHostContext) -> Result<(), Problem> {
    match &context.halt_reason {
        Some(problem) => Err(problem.clone()),
        None => Ok(()),
    }
}

/// Gives the pools in which the user may create a partition or a share of this name.
pub(super) fn pools_for_new<'a>(
    state: &PoolState,
    context: &'a PoolHostContext,
    now: WallTime,
    user: &AuthenticatedUser,
    pool: Option<&ObjectName>,
    name: &ObjectName,
) -> Result<Vec<&'a PoolConfig>, Problem> {
    let pools = user.pools_to_create_in(&context.pools, pool)?;
    state.check_not_overdue(&user.owner, now)?;
    check_name(state, user, name)?;
    Ok(pools)
}

/// Puts the pools' refusals in order. That something may fit later matters more than that it never
/// fits elsewhere.
pub(super) fn sort_refusals(mut refusals: Vec<Problem>) -> Vec<Problem> {
    refusals.sort_by_key(|problem| problem.kind);
    refusals.dedup();
    refusals
}

/// Gives the longest time for which the user may have a partition or a share.
pub(super) fn longest_time(
    context: &PoolHostContext,
    pool: &PoolConfig,
    user: &AuthenticatedUser,
) -> Option<Duration> {
    if user.is_administrator {
        None
    } else {
        context.quota_of(pool).duration
    }
}

/// Refuses a partition to a user whose holds must end.
pub(super) fn check_may_hold_without_end(
    context: &PoolHostContext,
    pool: &PoolConfig,
    user: &AuthenticatedUser,
) -> Result<(), Problem> {
    if let Some(longest) = longest_time(context, pool, user) {
        let refusal = over_quota(
            pool,
            format!(
                "holds of up to {}, and a partition has no end",
                format_duration(longest)
            ),
        );
        return Err(Problem {
            remedy: "use `vgpuctl request create`".into(),
            ..refusal
        });
    }
    Ok(())
}

/// So many requests have not ended.
#[derive(Clone, Copy)]
pub struct OpenRequestCounts {
    /// These are the user's, in one pool.
    pub of_user: usize,
    pub in_all: usize,
}

/// Checks a request against a pool's limits. Its duration is limited for administrators too, who can make a
/// partition if they need no end.
pub fn check_request_limits(
    pool: &PoolConfig,
    amount: (u32, u64),
    scheduling: &RequestSchedulingOptions,
    open: OpenRequestCounts,
) -> Result<(), Problem> {
    check_quota(pool, amount, [])?;
    check_priority_quota(pool, scheduling.priority)?;
    if let Some(longest) = pool
        .quota
        .duration
        .filter(|longest| scheduling.duration > *longest)
    {
        return Err(over_quota(
            pool,
            format!("holds of up to {}", format_duration(longest)),
        ));
    }
    let limit = pool.quota.requests.unwrap_or(DEFAULT_MAX_OPEN_PER_USER);
    if open.of_user >= limit as usize {
        let message = format!("the pool {} allows a user {limit} open requests", pool.name);
        return Err(Problem::failed(
            ProblemCode::TooMany,
            message,
            "release one, or wait for one to end",
        ));
    }
    let (most, place) = if pool.is_of_cluster {
        (MAX_OPEN_IN_CLUSTER, "in the cluster")
    } else {
        (MAX_OPEN_REQUESTS, "on this host")
    };
    if open.in_all >= most {
        return Err(Problem::failed(
            ProblemCode::TooMany,
            format!("{most} requests are open {place}"),
            "try again later",
        ));
    }
    Ok(())
}

fn check_name(
    state: &PoolState,
    user: &AuthenticatedUser,
    name: &ObjectName,
) -> Result<(), Problem> {
    if name.is_of_a_request() {
        return Err(bad_value(
            format!("{name} is a name for a request's partition"),
            "choose another",
        ));
    }
    let is_own = |partition: &Partition| partition.owner.id == user.owner.id;
    let is_replaceable = |partition: &Partition| {
        is_own(partition) && partition.devices.is_empty() && !partition.is_waiting_share()
    };
    if let Some(other) = state
        .partitions
        .get(name)
        .filter(|other| !is_replaceable(other))
    {
        return Err(Problem::invalid(
            ProblemCode::NameTaken,
            format!("there is already a {} {name}", other.noun()),
            "choose another name",
        ));
    }
    let owned = state
        .partitions
        .values()
        .filter(|partition| is_own(partition));
    if owned.count() >= MAX_PARTITIONS_PER_USER {
        return Err(Problem::failed(
            ProblemCode::TooMany,
            format!("you have {MAX_PARTITIONS_PER_USER} partitions"),
            "remove some",
        ));
    }
    Ok(())
}

/// Checks that the quota allows so many devices and MiB, beside those that the user has.
pub(super) fn check_quota<'a>(
    pool: &PoolConfig,
    asked: (u32, u64),
    held: impl IntoIterator<Item = &'a PoolDevice>,
) -> Result<(), Problem> {
    let held = held.into_iter().fold((0, 0), |(count, mib), device| {
        (count + 1, mib + device.memory_mib)
    });
    check_quota_amount(pool, asked, held)
}

pub fn check_quota_amount(
    pool: &PoolConfig,
    asked: (u32, u64),
    held: (u32, u64),
) -> Result<(), Problem> {
    let devices = asked.0.saturating_add(held.0);
    let mib = asked.1.saturating_add(held.1);
    if pool.quota.allows(devices, mib) {
        return Ok(());
    }
    let remedy = if pool.quota.allows(asked.0, asked.1) {
        "give something back first"
    } else {
        "ask for less, or ask the operator for more"
    };
    let limits = [
        pool.quota.devices.map(|limit| format!("{limit} devices")),
        pool.quota.memory_gb.map(|limit| format!("{limit} GB")),
    ];
    let limits = comma_separated(limits.iter().flatten());
    let gigabytes = mib.div_ceil(1024);
    let message = format!(
        "that would make {devices} devices with {gigabytes} GB, and the pool {} allows a user {limits}",
        pool.name
    );
    Err(Problem::invalid(ProblemCode::OverQuota, message, remedy))
}

pub(super) fn over_quota(pool: &PoolConfig, what: String) -> Problem {
    Problem::invalid(
        ProblemCode::OverQuota,
        format!("the pool {} allows {what}", pool.name),
        "ask for less, or ask the operator for more",
    )
}

pub fn check_priority_quota(pool: &PoolConfig, priority: u32) -> Result<(), Problem> {
    match pool.quota.priority {
        Some(limit) if priority > limit => {
            Err(over_quota(pool, format!("priorities up to {limit}")))
        }
        _ => Ok(()),
    }
}

pub fn bad_value(message: impl Into<String>, remedy: impl Into<String>) -> Problem {
    Problem::invalid(ProblemCode::BadValue, message, remedy)
}

pub(super) fn check_size(size: u32) -> Result<(), Problem> {
    if (1..=MAX_PARTITION_SIZE).contains(&size) {
        return Ok(());
    }
    Err(bad_value(
        format!("{size} is no number of devices"),
        format!("ask for 1 to {MAX_PARTITION_SIZE}"),
    ))
}

pub fn check_text(key: &str, text: &str) -> Result<(), Problem> {
    if text.len() <= MAX_TEXT_BYTES && !text.contains(vgpuctl_core::model::is_control_character) {
        return Ok(());
    }
    Err(bad_value(
        format!("`{key}` is too long, or not plain text"),
        format!("write one line of at most {MAX_TEXT_BYTES} bytes"),
    ))
}

pub fn check_priority(priority: u32) -> Result<(), Problem> {
    if PRIORITIES.contains(&priority) {
        return Ok(());
    }
    Err(bad_value(
        format!("{priority} is not a priority"),
        "use 1 to 300: up to 100 is low, and from 201 high",
    ))
}

pub(super) fn check_scheduling(scheduling: &RequestSchedulingOptions) -> Result<(), Problem> {
    check_priority(scheduling.priority)?;
    if let Some(namespace) = &scheduling.namespace
        && (namespace.as_str().len() > 63 || namespace.as_str().contains('.'))
    {
        return Err(bad_value(
            format!("{namespace} is no namespace"),
            "write one of at most 63 letters, digits and dashes",
        ));
    }
    let allowed = Duration::from_secs(1)..=LONGEST_HOLD;
    for time in [Some(scheduling.duration), scheduling.idle_timeout]
        .into_iter()
        .flatten()
    {
        if !allowed.contains(&time) {
            return Err(bad_value(
                format!("{} is no time to hold a device for", format_duration(time)),
                "use 1s to 366d",
            ));
        }
    }
    Ok(())
}

/// Refuses an owner whose guest or container keeps a device beyond its time.
pub fn owner_overdue() -> Problem {
    Problem::failed(
        ProblemCode::OwnerOverdue,
        "you keep a share or a hold beyond its time, and get nothing more until it is free",
        "stop its container, or detach its guest",
    )
}
