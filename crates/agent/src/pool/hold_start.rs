//! The commands that run while a hold lasts: `start`, and the notices of its start and of its coming end. This module
//! is pure.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{Problem, ProblemCode};

use super::holds::RequestLifecyclePass;
use super::hooks::{PoolHookInvocation, PoolHookKind};
use super::{Partition, PoolRequest, PoolState};

/// A `start` that waits for its devices to return is looked at this often.
const DEVICE_POLL_INTERVAL: Duration = Duration::from_secs(10);

/// Which of a hold's commands are still to run. Each runs again if the daemon dies before it has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HoldProgress {
    pub awaits_start: bool,
    /// The request's guest has not started, so the hold ends.
    pub has_start_failed: bool,
    pub awaits_start_notice: bool,
    pub is_reminded: bool,
}

impl HoldProgress {
    pub(super) fn at_start(request: &PoolRequest, pool: &PoolConfig) -> Self {
        Self {
            awaits_start: !pool.start.is_empty() || request.scheduling.guest.is_some(),
            awaits_start_notice: pool.notify_at_start,
            ..Self::default()
        }
    }
}

impl RequestLifecyclePass<'_> {
    /// Checks, just before `start` runs, that the guest is still the owner's and the devices nobody else's.
    fn check_guest(
        &self,
        state: &PoolState,
        request: &PoolRequest,
        partition: &Partition,
        pool: &PoolConfig,
    ) -> Result<(), Problem> {
        let Some(guest) = &request.scheduling.guest else {
            return Ok(());
        };
        request.check_guest_is_assigned(pool)?;
        // The `stop` of an earlier hold that is overdue would shut the guest down again.
        let has_guest = |other: &PoolRequest| {
            other.id != request.id
                && other.scheduling.guest.as_ref() == Some(guest)
                && other.started < request.started
                && other.started.is_some()
        };
        if state.requests.with_devices().any(has_guest) {
            return Err(Problem::failed(
                ProblemCode::GuestBusy,
                format!("an earlier request still has the guest {guest}"),
                "make a new request once that one has ended",
            ));
        }
        let mut users = partition
            .devices
            .iter()
            .flat_map(|device| self.context.use_of(device).guests);
        if users.any(|other| other.name != guest.as_str()) {
            return Err(Problem::failed(
                ProblemCode::StartFailed,
                format!("another guest than {guest} has its devices"),
                "make a new request",
            ));
        }
        Ok(())
    }

    /// Runs the next command that a hold is due for.
    pub(super) fn advance_holding(
        &mut self,
        state: &mut PoolState,
        request: &mut PoolRequest,
        partition: &Partition,
        pool: &PoolConfig,
    ) {
        if self.running.contains(&request.id) {
            return;
        }
        let reminder = pool
            .notify_before
            .filter(|before| !request.progress.is_reminded && *before < request.scheduling.duration)
            .and_then(|before| Some(request.expires()? - before));
        let kind = if request.progress.awaits_start {
            let are_ready = partition.is_at_rest()
                && state.recovery.is_none()
                && partition
                    .devices
                    .iter()
                    .all(|device| self.context.exists(device));
            if !are_ready {
                return self.wake_at(self.now + DEVICE_POLL_INTERVAL);
            }
            if let Err(refusal) = self.check_guest(state, request, partition, pool) {
                request.progress.awaits_start = false;
                request.progress.has_start_failed = true;
                state.history.push(request.history_entry(None, &refusal));
                request.errors = vec![refusal];
                return self.wake_at(self.now);
            }
            // No command is told of a guest that the host does not show to be this hold's.
            let has_stranger =
                request.scheduling.guest.is_none() && partition.has_unknown_guest(self.context);
            if pool.start.is_empty() || has_stranger {
                request.progress.awaits_start = false;
                return self.wake_at(self.now);
            }
            PoolHookKind::Start
        } else if partition.has_unknown_guest(self.context) {
            return;
        } else if request.progress.awaits_start_notice && pool.notify_at_start {
            PoolHookKind::NotifyStarted
        } else {
            match reminder {
                Some(time) if time <= self.now => PoolHookKind::NotifyExpiring,
                Some(time) => return self.wake_at(time),
                None => return,
            }
        };
        self.hooks_to_run.push(PoolHookInvocation::new(
            kind,
            pool,
            request,
            partition,
            self.context,
        ));
    }
}
