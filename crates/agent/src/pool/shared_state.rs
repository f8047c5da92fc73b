//! The place where users and the controller read and change the pools' state. No caller waits for a
//! GPU here.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;
use vgpuctl_core::config::UserQuota;
use vgpuctl_core::model::{ObjectName, Problem, ProblemCode, WallTime, escape_line};
use vgpuctl_host::Host;

use super::clock::ClockReading;
use super::cluster_orders::FIRST_CLUSTER_REQUEST_ID;
use super::estimates::{QueueForecasts, StartEstimates};
use super::shares::WatchdogAct;
use super::store::{self, PoolStore, WriteDurability};
use super::{AuthenticatedUser, PoolHostContext, PoolState};
use crate::pool::store::SqlitePoolStore;

/// One of several changes that are stored together.
pub type PoolStateEdit<'a, T> = Box<
    dyn FnOnce(&mut PoolState, &PoolHostContext, WallTime) -> Result<T, Vec<Problem>> + Send + 'a,
>;

/// The pools' state, the host and the queue's estimates at one moment.
#[derive(Clone, Default)]
pub struct PoolSnapshot {
    pub state: Arc<PoolState>,
    pub context: Arc<PoolHostContext>,
    pub estimates: Arc<StartEstimates>,
    /// These problems say which copies of the state cannot be written.
    pub store_problems: Vec<Problem>,
    /// The state had this many commits when the controller last finished a pass over it.
    reconciled_commits: u64,
}

impl PoolSnapshot {
    /// Refuses a user who has no business with any pool. A user who has lost the use of a pool may
    /// still give back what they have.
    pub fn check_access(&self, user: &AuthenticatedUser) -> Result<(), Problem> {
        let requests = self.state.requests.values();
        let open = requests
            .filter(|request| request.ended.is_none())
            .map(|request| &request.owner);
        let partitions = self.state.partitions.values();
        let mut owners = partitions.map(|partition| &partition.owner).chain(open);
        if self.context.pools.iter().any(|pool| user.may_use(pool))
            || owners.any(|owner| user.may_see(owner))
        {
            Ok(())
        } else {
            Err(user.owner.refusal("any pool"))
        }
    }

    /// Says whether the controller has seen the state as it was in `earlier`.
    pub fn has_reconciled(&self, earlier: &Self) -> bool {
        self.reconciled_commits >= earlier.state.counters.commits
    }
}

/// The store, and the other things that only the holder of the commit lock may touch.
struct PoolStateWriter {
    store: Box<dyn PoolStore>,
    forecasts: Option<QueueForecasts>,
    /// This is the last commit that did more than add requests to the queue.
    last_rearrangement: u64,
}

pub struct SharedPoolState {
    pub host: Host,
    /// The value is an error until the state has been read.
    current: watch::Sender<Result<PoolSnapshot, Problem>>,
    /// This lock is held through a commit, which readers do not wait for.
    writer: Mutex<PoolStateWriter>,
}

fn only_adds_requests(old: &PoolState, state: &PoolState) -> bool {
    state.partitions == old.partitions
        && state.quarantine == old.quarantine
        && state.share_settings == old.share_settings
        && state.clock == old.clock
        && state
            .requests
            .table
            .changes()
            .all(|(id, _)| (old.counters.requests + 1..FIRST_CLUSTER_REQUEST_ID).contains(id))
}

impl SharedPoolState {
    /// Keeps the state on the local host.
    pub fn new(host: Host) -> Self {
        let store = Box::new(SqlitePoolStore::new(&host.root));
        Self::with_store(host, store)
    }

    fn with_store(host: Host, store: Box<dyn PoolStore>) -> Self {
        let starting = Problem::failed(
            ProblemCode::Starting,
            "the daemon's first run is not over",
            "try again",
        );
        let writer = PoolStateWriter {
            store,
            forecasts: None,
            last_rearrangement: 0,
        };
        Self {
            host,
            current: watch::Sender::new(Err(starting)),
            writer: Mutex::new(writer),
        }
    }

    pub fn now(&self) -> WallTime {
        WallTime::from_system_time(self.host.kernel.date())
    }

    pub fn snapshot(&self) -> Result<PoolSnapshot, Problem> {
        self.current.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Result<PoolSnapshot, Problem>> {
        self.current.subscribe()
    }

    fn writer(&self) -> MutexGuard<'_, PoolStateWriter> {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes one change. It is on disk when this returns, or else has not been made.
    pub fn change<T>(
        &self,
        edit: impl FnOnce(&mut PoolState, &PoolHostContext, WallTime) -> Result<T, Vec<Problem>>,
    ) -> Result<T, Vec<Problem>> {
        let edit = |state: &mut PoolState, context: &PoolHostContext, now: WallTime| {
            all_or_nothing(state, |state| edit(state, context, now))
        };
        self.commit(WriteDurability::Lasting, edit)?
    }

    /// Enters what the watchdog has done to a share. That has happened, so it is kept even if no disk takes it.
    pub fn record_watchdog_act(
        &self,
        device: uuid::Uuid,
        act: WatchdogAct,
        change: &str,
    ) -> Result<(), Problem> {
        self.commit(WriteDurability::IfPossible, |state, _, _| {
            super::shares::record_watchdog_act(state, device, act, change)
        })
    }

    /// Commits a change to the usage alone, which the controller need not see.
    pub(crate) fn change_usage(
        &self,
        edit: impl FnOnce(&mut PoolState, WallTime),
    ) -> Result<(), Problem> {
        let edit = |state: &mut PoolState, _: &PoolHostContext, now: WallTime| {
            edit(state, now);
            state.counters.commits
        };
        let (before, after) = self.commit_counted(WriteDurability::IfPossible, edit)?;
        self.publish(|snapshot| {
            if snapshot.reconciled_commits == before {
                snapshot.reconciled_commits = after;
            }
        });
        Ok(())
    }

    /// Makes the changes in order. They are on disk when this returns, or else have not been made.
    /// One that is refused costs the others nothing.
    pub fn change_all<T>(
        &self,
        edits: Vec<PoolStateEdit<'_, T>>,
    ) -> Result<Vec<Result<T, Vec<Problem>>>, Problem> {
        self.commit(WriteDurability::Lasting, |state, context, now| {
            edits
                .into_iter()
                .map(|edit| all_or_nothing(state, |state| edit(state, context, now)))
                .collect()
        })
    }

    pub(super) fn commit<T>(
        &self,
        durability: WriteDurability,
        edit: impl FnOnce(&mut PoolState, &PoolHostContext, WallTime) -> T,
    ) -> Result<T, Problem> {
        self.commit_counted(durability, edit)
            .map(|(result, _)| result)
    }

    /// Commits an edit, and also gives how many commits the state has afterwards.
    pub(super) fn commit_counted<T>(
        &self,
        durability: WriteDurability,
        edit: impl FnOnce(&mut PoolState, &PoolHostContext, WallTime) -> T,
    ) -> Result<(T, u64), Problem> {
        let mut writer = self.writer();
        let PoolSnapshot {
            state: old,
            context,
            estimates,
            ..
        } = self.snapshot()?;
        let clock = ClockReading::take(&*self.host.kernel);
        let mut state = PoolState::clone(&old);
        state.follow_clock(&clock);
        let result = edit(&mut state, &context, clock.now);
        state.account_for_partitions(clock.now);
        // A state that has never had an entry is not stored for its clock alone.
        let rows_of_clock = usize::from(old.counters.commits == 0);
        if state.history.is_empty() && state.rows(Some(&old)).len() <= rows_of_clock {
            return Ok((result, old.counters.commits));
        }
        if old.counters.commits == 0 {
            state.counters.began = clock.now;
        }
        state.counters.commits += 1;
        state.counters.time = clock.now;
        let saved = writer.store.save(&old, &state, durability);
        if let Err(problem) = saved {
            self.publish(|snapshot| snapshot.store_problems = writer.store.problems());
            return Err(problem);
        }
        for history_entry in std::mem::take(&mut state.history) {
            tracing::info!("{}", escape_line(&history_entry.change));
        }
        if !only_adds_requests(&old, &state) {
            writer.last_rearrangement = state.counters.commits;
            writer.forecasts = None;
        }
        state.forget_changes();
        let estimates = writer.estimate_new_requests(
            StartEstimates::clone(&estimates),
            &state,
            &context,
            clock.now,
        );
        self.publish(|snapshot| {
            snapshot.state = Arc::new(state);
            snapshot.estimates = Arc::new(estimates);
            snapshot.store_problems = writer.store.problems();
        });
        Ok((result, old.counters.commits + 1))
    }

    fn publish(&self, edit: impl FnOnce(&mut PoolSnapshot)) {
        self.current.send_modify(|current| {
            if let Ok(snapshot) = current {
                edit(snapshot);
            }
        });
    }

    /// Reads the state, if that is still to be done.
    pub(super) fn open(
        &self,
        context: impl FnOnce() -> PoolHostContext,
    ) -> Result<PoolSnapshot, Problem> {
        if self.snapshot().is_err() {
            let opened = self.load().map(|state| PoolSnapshot {
                state: Arc::new(state),
                context: Arc::new(context()),
                ..PoolSnapshot::default()
            });
            _ = self.current.send_replace(opened);
        }
        self.snapshot()
    }

    fn load(&self) -> Result<PoolState, Problem> {
        let store::LoadedPoolState {
            mut state,
            damage,
            uncertainty,
        } = self.writer().store.load()?;
        let Some(uncertainty) = uncertainty else {
            for damage in &damage {
                tracing::warn!(
                    "{}. Another copy of the pools' state is whole",
                    escape_line(damage)
                );
            }
            return Ok(state);
        };
        let causes = [vec![uncertainty.to_owned()], damage].concat().join("; ");
        let causes = escape_line(&causes);
        tracing::error!(
            code = ProblemCode::StateRecovered.name(),
            "the pools' state is checked against the host: {causes}"
        );
        let old = state.clone();
        state.begin_recovery(uncertainty, self.now());
        state.counters.commits += 1;
        self.writer()
            .store
            .save(&old, &state, WriteDurability::IfPossible)?;
        state.history.clear();
        state.forget_changes();
        Ok(state)
    }

    /// Writes each copy of the state anew that is damaged or behind. Says whether a change can be
    /// stored.
    pub fn repair_store(&self) -> bool {
        let mut writer = self.writer();
        let Ok(snapshot) = self.snapshot() else {
            return false;
        };
        writer
            .store
            .repair(&snapshot.state, self.host.kernel.uptime());
        if writer.store.problems() != snapshot.store_problems {
            self.publish(|snapshot| snapshot.store_problems = writer.store.problems());
        }
        snapshot.state.counters.commits == 0 || writer.store.refusal().is_none()
    }

    /// Says whether the controller has work. It has none if all that is new is at the end of a
    /// queue.
    pub fn needs_pass(&self) -> bool {
        self.writer().forecasts.is_none()
            || self.snapshot().is_ok_and(|snapshot| {
                snapshot.estimates.needs_pass || !snapshot.store_problems.is_empty()
            })
    }

    pub(super) fn publish_context(&self, context: PoolHostContext) {
        if context.halt_reason.is_some() {
            self.writer().forecasts = None;
        }
        self.publish(|snapshot| {
            let cluster_quotas = snapshot.context.cluster_quotas.clone();
            snapshot.context = Arc::new(PoolHostContext {
                cluster_quotas,
                ..context
            });
        });
    }

    pub fn note_cluster_quotas(&self, quotas: &BTreeMap<ObjectName, UserQuota>) {
        if self
            .snapshot()
            .is_ok_and(|snapshot| snapshot.context.cluster_quotas != *quotas)
        {
            self.publish(|snapshot| {
                Arc::make_mut(&mut snapshot.context).cluster_quotas = quotas.clone()
            });
        }
    }

    /// Publishes a pass over the state as it was at `commits`. Says whether a new request needs
    /// another pass.
    pub(super) fn publish_pass(
        &self,
        result: Option<(QueueForecasts, StartEstimates)>,
        commits: u64,
    ) -> bool {
        let mut writer = self.writer();
        let Ok(PoolSnapshot {
            state,
            context,
            mut estimates,
            ..
        }) = self.snapshot()
        else {
            return false;
        };
        let mut needs_pass = false;
        if let Some((forecasts, new)) = result {
            writer.forecasts = if writer.last_rearrangement <= commits {
                Some(forecasts)
            } else {
                None
            };
            estimates = Arc::new(writer.estimate_new_requests(new, &state, &context, self.now()));
            needs_pass = estimates.needs_pass || writer.forecasts.is_none();
        }
        self.publish(|snapshot| {
            snapshot.estimates = estimates;
            snapshot.reconciled_commits = commits;
        });
        needs_pass
    }
}

impl PoolStateWriter {
    fn estimate_new_requests(
        &mut self,
        mut estimates: StartEstimates,
        state: &PoolState,
        context: &PoolHostContext,
        now: WallTime,
    ) -> StartEstimates {
        if let Some(forecasts) = &mut self.forecasts
            && forecasts
                .add_new_requests(&mut estimates, state, context, now)
                .is_none()
        {
            self.forecasts = None;
        }
        estimates
    }
}

fn all_or_nothing<T, E>(
    state: &mut PoolState,
    edit: impl FnOnce(&mut PoolState) -> Result<T, E>,
) -> Result<T, E> {
    let mut trial = state.clone();
    let result = edit(&mut trial)?;
    *state = trial;
    Ok(result)
}
