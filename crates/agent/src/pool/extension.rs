//! Makes a hold longer, on one host or in a cluster. This module is pure.

use std::time::Duration;

use vgpuctl_core::config::{LONGEST_HOLD, PoolConfig};
use vgpuctl_core::model::{
    EndReason, ObjectName, Problem, RequestState, WallTime, format_duration,
};
use vgpuctl_core::schedule::{SchedulerInput, check_extension};

use super::admission::{bad_value, check_running, over_quota};
use super::bookings::refusal_problem;
use super::partitions::wrong_state;
use super::{AuthenticatedUser, PoolHostContext, PoolInventory, PoolRequest, PoolState, requests};

impl PoolRequest {
    /// Says whether the hold runs, or has expired and is in its grace period.
    pub fn can_be_extended(&self, now: WallTime) -> bool {
        match (self.phase, &self.ending) {
            (RequestState::Holding, _) => true,
            (RequestState::Ending, Some(ending)) => {
                ending.reason == EndReason::Expired
                    && ending.stopped.is_none()
                    && now < ending.stop_at
            }
            _ => false,
        }
    }

    pub fn not_extensible(&self) -> Vec<Problem> {
        wrong_state(
            format!("request {} is {}", self.id, self.phase),
            "only a request that holds its devices can be extended",
        )
    }

    /// Adds to the hold's duration, if that is within the quota and delays nobody who was promised a time.
    /// `hold_index` is that of the hold in `input`.
    pub fn extend(
        &mut self,
        pool: &PoolConfig,
        input: SchedulerInput,
        hold_index: usize,
        more: Duration,
    ) -> Result<(), Problem> {
        self.check_owner_is_admitted(pool)?;
        if !(Duration::from_secs(1)..=LONGEST_HOLD).contains(&more) {
            return Err(bad_value(
                format!("{} is no time to extend a hold by", format_duration(more)),
                "use 1s to 366d",
            ));
        }
        let duration = self.scheduling.duration + more;
        let longest = pool.quota.duration.unwrap_or(LONGEST_HOLD);
        if duration > longest {
            let limit = format!(
                "holds of up to {}, and this would last {}",
                format_duration(longest),
                format_duration(duration)
            );
            return Err(over_quota(pool, limit));
        }
        let expires = self.started.unwrap_or(input.now) + duration;
        if expires <= input.now {
            return Err(bad_value(
                format!("request {} would still have expired at {expires}", self.id),
                "extend it by more",
            ));
        }
        check_extension(input, hold_index, expires + pool.grace).map_err(|refusal| {
            let remedy = "extend it by less, or make a new request".to_owned();
            refusal_problem(pool, &format!("a hold until {expires}"), refusal, remedy)
        })?;
        self.set_duration(duration);
        self.phase = RequestState::Holding;
        self.ending = None;
        Ok(())
    }

    /// Gives the hold another end, of which its owner is to be reminded too.
    pub(super) fn set_duration(&mut self, duration: Duration) {
        self.scheduling.duration = duration;
        self.progress.is_reminded = false;
    }

    pub(super) fn describe_extension(&self) -> String {
        format!("extend until {}", self.expires().unwrap_or_default())
    }
}

/// Extends a hold in one of the host's own pools.
pub fn extend(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    user: &AuthenticatedUser,
    id: u64,
    more: Duration,
) -> Result<(), Vec<Problem>> {
    let mut request = requests::find(state, user, id)?.clone();
    check_running(context)?;
    let pool = context.pool(&request.pool);
    let name = ObjectName::of_request(id);
    let hold_index = state.partitions.keys().position(|other| *other == name);
    let Some(hold_index) = hold_index.filter(|_| request.can_be_extended(now)) else {
        return Err(request.not_extensible());
    };
    if pool.is_of_cluster
        || request.part.is_some()
        || context.pools.iter().all(|other| other.name != pool.name)
    {
        return Err(wrong_state(
            format!(
                "the pool {} has joined or left a cluster, or the config, since request {id} began",
                pool.name
            ),
            "make a new request",
        ));
    }
    state.check_not_overdue(&request.owner, now)?;
    let input = PoolInventory::of(&pool, state, context).scheduler_input(now);
    request.extend(&pool, input, hold_index, more)?;
    request.check_guest_is_free(&pool, state.requests.bookings())?;
    state
        .history
        .push(request.history_entry(Some(&user.owner), request.describe_extension()));
    state.requests.insert(request);
    Ok(())
}
