//! Shares: partitions for containers. Each is a MIG instance or a place under MPS, and reaches its container as a
//! CDI device.

mod cdi;
mod create;
mod fallback;
mod policy;
mod publisher;
mod rounding;

use std::time::Duration;

use policy::ShareWeight;
use serde::{Deserialize, Serialize};
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{
    Name, PciAddress, Problem, ProblemCode, ShareIsolation, SharePolicy, SharePriority, Time,
    listed,
};

use super::access::not_found;
use super::{Owner, Partition, PartitionOperation, PoolContext, PoolDevice, PoolState, User};

pub use cdi::{HOOK_VERB, LOADER_HOOK_VERB, device_name, environment};
pub use create::{GpuChoice, ShareSpec, create};
pub use publisher::PublishedShares;

pub(super) use fallback::choose_means_again;
pub(super) use publisher::CdiPublisher;

/// One user has so many plain CDI names reserved at most.
const MAX_RESERVED_NAMES: usize = 1024;
const REFUSAL_KEPT: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// The K of `xgpuK`.
    pub number: u32,
    /// These three are as asked for.
    pub percent: Option<u32>,
    pub memory_mib: u64,
    pub priority: SharePriority,
    /// These two are alike for all the shares of a GPU.
    pub policy: SharePolicy,
    pub max_inst: u32,
    pub lease: Option<Lease>,
    /// Why it is under MPS, if it was to be a MIG instance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mig_refusal: Option<String>,
    #[serde(default)]
    pub isolation: ShareIsolation,
    /// The pool's `quota.duration` ends it then, however its lease is renewed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Time>,
    /// Its CDI device has its owner's mark after the name, which is not that owner's alone.
    #[serde(default)]
    pub has_marked_device: bool,
}

impl Share {
    /// Gives the time from which it is removed as soon as no container has it.
    pub fn end(&self) -> Option<Time> {
        self.lease
            .map(|lease| lease.end())
            .into_iter()
            .chain(self.deadline)
            .min()
    }

    pub fn is_past_its_deadline(&self, now: Time) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }
}

/// Once it has run out, the share is removed as soon as no container has it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub duration: Duration,
    pub renewed: Time,
}

impl Lease {
    pub fn end(&self) -> Time {
        self.renewed + self.duration
    }
}

fn on_gpu(book: &PoolState, gpu: PciAddress) -> impl Iterator<Item = (&Share, &PoolDevice)> {
    book.shares()
        .map(|(_, share, device)| (share, device))
        .filter(move |(_, device)| device.gpu == gpu)
}

/// No policy that can be delivered goes by who is at work.
fn member(percent: Option<u32>) -> ShareWeight {
    ShareWeight {
        percent,
        is_open: true,
        is_busy: true,
    }
}

/// What its policy gives it of its GPU's compute, beside the other shares there.
pub fn percent_limit(book: &PoolState, share: &Share, device: &PoolDevice) -> Option<u32> {
    let others = on_gpu(book, device.gpu)
        .filter(|(_, other)| other.uuid != device.uuid)
        .map(|(other, _)| other);
    let members: Vec<ShareWeight> = [share]
        .into_iter()
        .chain(others)
        .map(|own| member(own.percent))
        .collect();
    policy::limits(share.policy, share.max_inst, &members)[0]
}

/// Tells the user of a share that is under MPS only because MIG mode could not be turned on.
pub fn fallback_warning(name: &Name, share: &Share, device: &PoolDevice) -> Option<Problem> {
    let cause = share.mig_refusal.as_ref()?;
    let message = format!(
        "share {name} is under MPS, whose isolation is weaker than a MIG instance's. It met this: {cause}"
    );
    let remedy = format!(
        "for MIG, remove the GPU's shares, run `nvidia-smi -i {} -mig 1`, and reboot the host",
        device.gpu
    );
    Some(Problem::warning(
        ProblemCode::MigUnavailable,
        message,
        remedy,
    ))
}

pub fn find<'a>(
    book: &'a PoolState,
    user: &User,
    name: &Name,
) -> Result<(&'a Partition, &'a Share), Problem> {
    let own = book
        .partitions
        .get(name)
        .filter(|partition| user.may_see(&partition.owner));
    own.and_then(|partition| Some((partition, partition.share.as_ref()?)))
        .ok_or_else(|| not_found("share", name))
}

pub fn renew(book: &mut PoolState, user: &User, name: &Name, now: Time) -> Result<(), Problem> {
    find(book, user, name)?;
    let lease = book
        .partitions
        .get_mut(name)
        .and_then(|partition| partition.share.as_mut()?.lease.as_mut());
    let endless = || {
        Problem::failed(
            ProblemCode::WrongState,
            format!("share {name} has no lease"),
            "it lasts until it is removed",
        )
    };
    lease.map(|lease| lease.renewed = now).ok_or_else(endless)
}

pub(super) fn end_leases(book: &mut PoolState, sight: &PoolContext, now: Time) {
    for partition in book
        .partitions
        .values_mut()
        .filter(|partition| partition.is_at_rest())
    {
        let Some(end) = partition.share.as_ref().and_then(Share::end) else {
            continue;
        };
        let is_over = end.max(book.clock.earliest_end(partition.created)) <= now;
        if is_over && sight.blockers(&partition.devices).is_empty() {
            partition.begin(PartitionOperation::Forcing);
            book.notes
                .push(partition.note(None, "its lease has run out"));
        }
    }
}

/// A refusal that came after the answer stays for a client that polls to read.
pub(super) fn forget_refused(book: &mut PoolState, now: Time) {
    book.partitions
        .retain(|_, own| !own.is_refused() || now.since(own.created) < REFUSAL_KEPT);
}

/// Keeps each plain CDI name for the first who has had it. A stopped container names its device, and would otherwise
/// start on whichever share has that name next.
pub(super) fn reserve_names(book: &mut PoolState) {
    let plain = book
        .partitions
        .values()
        .filter(|own| own.share.as_ref().is_some_and(|own| !own.has_marked_device));
    for partition in plain {
        if !book.share_names.contains_key(&partition.name) {
            book.share_names
                .insert(partition.name.clone(), partition.owner.id.clone());
        }
    }
}

/// Says whether a new share's CDI device needs its owner's mark.
fn needs_mark(book: &PoolState, owner: &Owner, name: &Name) -> bool {
    match book.share_names.get(name) {
        Some(first) => *first != owner.id,
        None => {
            name.is_of_a_run()
                || book
                    .share_names
                    .values()
                    .filter(|own| **own == owner.id)
                    .count()
                    >= MAX_RESERVED_NAMES
        }
    }
}

/// Tells of a share that a container keeps beyond the quota.
pub fn overdue_warning(name: &Name) -> Problem {
    let message = format!(
        "share {name} is past the pool's `quota.duration`, so no container can start with it"
    );
    Problem::warning(
        ProblemCode::ShareOverdue,
        message,
        "stop its container; until then its owner gets nothing more",
    )
}

/// For each pool whose `max_inst` is not yet in force on all its GPUs.
pub fn held_settings(book: &PoolState, pools: &[PoolConfig]) -> Vec<Problem> {
    let objection = |pool: &PoolConfig| {
        let held = book
            .shares()
            .filter(|(own, share, _)| own.pool == pool.name && share.max_inst != pool.max_inst);
        let held: std::collections::BTreeSet<_> = held
            .map(|(_, share, device)| (device.gpu, share.max_inst))
            .collect();
        let kept = listed(held.iter().map(|(gpu, most)| format!("{gpu} keeps {most}")));
        let message = format!(
            "`max_inst` of the pool {} cannot change where there are shares: {kept}",
            pool.name
        );
        let remedy = "it changes on each GPU when the last share there is removed";
        (!held.is_empty())
            .then(|| Problem::warning(ProblemCode::MaxInstHeld, message, remedy).at(&pool.place))
    };
    pools.iter().filter_map(objection).collect()
}
