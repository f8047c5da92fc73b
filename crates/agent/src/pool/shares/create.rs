//! Admits a new share, and adds it to the pools' state. This module is pure.

use std::time::Duration;

use vgpuctl_core::config::LONGEST_HOLD;
use vgpuctl_core::model::{
    ObjectName, PciAddress, Problem, ProblemCode, ShareIsolation, SharePolicy, SharePriority,
    WallTime, comma_separated, format_duration,
};

use super::placement::SharePlacer;
use super::{Share, ShareLease, needs_mark, reserve_names, shares_on_gpu};
use crate::pool::admission::{
    bad_value, check_running, longest_time, over_quota, pools_for_new, sort_refusals,
};
use crate::pool::allocator::DeviceAllocator;
use crate::pool::{AuthenticatedUser, Partition, PoolHostContext, PoolInventory, PoolState};

#[derive(Clone, Copy, Debug)]
pub enum GpuAddressOrIndex {
    Address(PciAddress),
    /// The index is the one that nvidia-smi shows.
    Index(u32),
}

#[derive(Clone, Debug)]
pub struct ShareSpec {
    pub name: ObjectName,
    pub pool: Option<ObjectName>,
    pub gpu: Option<GpuAddressOrIndex>,
    pub percent: Option<u32>,
    pub memory_mib: u64,
    pub priority: SharePriority,
    pub policy: Option<SharePolicy>,
    pub lease: Option<Duration>,
    pub isolation: ShareIsolation,
}

impl ShareSpec {
    fn check(&self) -> Result<(), Problem> {
        if let Some(percent @ (0 | 101..)) = self.percent {
            return Err(bad_value(
                format!("{percent} is no percentage of a GPU"),
                "ask for 1 to 100",
            ));
        }
        if self.memory_mib == 0 {
            return Err(bad_value("a share needs memory", "ask for 1 MiB or more"));
        }
        if let Some(lease) = self.lease
            && (lease < Duration::from_secs(1) || lease > LONGEST_HOLD)
        {
            return Err(bad_value(
                "the lease is too short or too long",
                "ask for 1 s to 366 days",
            ));
        }
        match self.policy.and_then(SharePolicy::unsupported_problem) {
            Some(refusal) => Err(refusal),
            None => Ok(()),
        }
    }

    fn address(&self, context: &PoolHostContext) -> Result<Option<PciAddress>, Problem> {
        let index = match self.gpu {
            None => return Ok(None),
            Some(GpuAddressOrIndex::Address(address)) => return Ok(Some(address)),
            Some(GpuAddressOrIndex::Index(index)) => index,
        };
        if let Some(gpu) = context.gpus_by_index().nth(index as usize) {
            return Ok(Some(gpu.address));
        }
        let numbered = context.gpus_by_index().enumerate();
        let all =
            comma_separated(numbered.map(|(index, gpu)| format!("{index} ({})", gpu.address)));
        Err(bad_value(
            format!("there is no GPU {index}"),
            format!("this host has [{all}]"),
        ))
    }
}

pub fn create(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    user: &AuthenticatedUser,
    spec: &ShareSpec,
) -> Result<(), Vec<Problem>> {
    spec.check()?;
    check_running(context)?;
    let pools = pools_for_new(state, context, now, user, spec.pool.as_ref(), &spec.name)?;
    let address = spec.address(context)?;
    let mut refusals = Vec::new();
    for pool in &pools {
        let longest = longest_time(pool, user);
        if let Some(longest) = longest
            && spec.lease.is_some_and(|lease| lease > longest)
        {
            refusals.push(over_quota(
                pool,
                format!("a share for up to {}", format_duration(longest)),
            ));
            continue;
        }
        let inventory = PoolInventory::for_shares(pool, state, context);
        let mut allocator = DeviceAllocator::new(&inventory, now);
        let placer = SharePlacer {
            state,
            context,
            inventory: &inventory,
            spec,
        };
        let Some((device, policy, max_inst)) = placer.place(&mut allocator, address, &mut refusals)
        else {
            continue;
        };
        if let Err(problem) = placer.check_quota(&user.owner, &device) {
            refusals.push(problem);
            continue;
        }
        let is_free = |number: &u32| state.shares().all(|(_, other, _)| other.number != *number);
        let lease = spec.lease.map(|duration| ShareLease {
            duration,
            renewed: now,
        });
        let mig_refusal =
            shares_on_gpu(state, device.gpu).find_map(|(other, _)| other.mig_refusal.clone());
        let share = Share {
            number: (1..).find(is_free).unwrap_or(0),
            percent: spec.percent,
            memory_mib: spec.memory_mib,
            priority: spec.priority,
            policy,
            max_inst,
            lease,
            mig_refusal,
            isolation: spec.isolation,
            deadline: longest.map(|longest| now + longest),
            has_marked_device: needs_mark(state, &user.owner, &spec.name),
        };
        state.counters = allocator.counters;
        let change = format!("create in {} with {device}", pool.name);
        let mut partition = Partition::new(
            spec.name.clone(),
            &pool.name,
            &user.owner,
            vec![device],
            now,
            state.counters.devices,
        );
        partition.share = Some(share);
        state
            .history
            .push(partition.history_entry(Some(&user.owner), change));
        state.partitions.insert(spec.name.clone(), partition);
        reserve_names(state);
        return Ok(());
    }
    if refusals.is_empty() {
        let which = address.map_or("a GPU".to_owned(), |address| format!("the GPU {address}"));
        let message = format!(
            "{which} is not in the pool {}",
            comma_separated(pools.iter().map(|pool| &pool.name))
        );
        refusals.push(Problem::invalid(
            ProblemCode::NeverFits,
            message,
            "`vgpuctl pool devices` lists the GPUs",
        ));
    }
    Err(sort_refusals(refusals))
}
