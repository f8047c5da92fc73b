//! The engine's part in the pools: when the controller makes a pass, and the observations and runs
//! that it asks for.

use std::sync::Arc;
use std::time::Duration;

use vgpuctl_agent::history::{ChangeCause, DAEMON};
use vgpuctl_agent::pool::{
    DaemonAccessForPools, PoolController, SharedPoolState, pool_problems, shares,
};
use vgpuctl_agent::reconcile::{self, ReconcileReport, ReleasedPartsByGpu};
use vgpuctl_agent::view::{pool_resources, share_resources};
use vgpuctl_api::pool::PoolSummary;
use vgpuctl_api::share::ShareResource;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Problem, ProblemCode};

use super::{DATABASE_RETRY, DaemonEngine};
use crate::compat::xgpu;
use crate::daemon::journal;
use crate::daemon::xgpu_mount::XgpuMountController;

/// The pools' controller as the engine holds it, with when its next pass is due and what the last
/// one found.
pub struct ScheduledPoolController {
    pub(super) shared_state: Arc<SharedPoolState>,
    /// The controller is taken out during its own pass, which borrows the whole engine.
    controller: Option<PoolController>,
    /// The next pass is due at this time on the host's clock.
    due: Option<Duration>,
    pub(super) problems: Vec<Problem>,
    /// This is why the last pass failed, if it did.
    pub(super) stall: Option<Problem>,
    xgpu_tree: Option<XgpuMountController>,
}

impl ScheduledPoolController {
    /// `wake` must send `EngineAction::Pools` to the engine.
    pub fn new(shared_state: Arc<SharedPoolState>, wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self {
            controller: Some(PoolController::new(shared_state.clone(), wake)),
            shared_state,
            due: Some(Duration::ZERO),
            problems: Vec::new(),
            stall: None,
            xgpu_tree: None,
        }
    }

    pub fn with_xgpu_tree(self, mount: XgpuMountController) -> Self {
        Self {
            xgpu_tree: Some(mount),
            ..self
        }
    }

    pub(super) fn wake(&mut self) {
        self.due = Some(Duration::ZERO);
    }

    /// Damage since the last pass would otherwise be found only when the daemon's memory has gone.
    pub(super) fn repair_store(&self) {
        self.shared_state.repair_store();
    }

    pub(super) fn notice(&mut self, config: &Config, report: &ReconcileReport) {
        if let Some(controller) = &mut self.controller {
            controller.refresh_context(config, report);
        }
        self.wake();
    }

    pub(super) fn note_run(&mut self, report: &ReconcileReport) {
        if let Some(controller) = &mut self.controller {
            controller.record_run(report);
        }
    }

    /// Reports the settings in a config that existing shares keep from taking effect.
    pub(super) fn blocked_settings(&self, config: &Config) -> Vec<Problem> {
        self.shared_state
            .snapshot()
            .map(|snapshot| shares::max_inst_warnings(&snapshot.state, &config.pools))
            .unwrap_or_default()
    }

    pub(super) fn shares(&self) -> Vec<ShareResource> {
        self.shared_state
            .snapshot()
            .map(|snapshot| share_resources(&snapshot))
            .unwrap_or_default()
    }

    pub(super) fn pool_resources(&self) -> Vec<PoolSummary> {
        self.shared_state
            .snapshot()
            .map(|snapshot| pool_resources(&snapshot))
            .unwrap_or_default()
    }
}

impl DaemonEngine {
    pub fn time_to_next_pool_pass(&self) -> Duration {
        self.pools.due.map_or(Duration::MAX, |due| {
            due.saturating_sub(self.host.kernel.now())
        })
    }

    pub fn reconcile_pools(&mut self) {
        let Some(mut controller) = self.pools.controller.take() else {
            return;
        };
        self.expect_progress();
        let was_open = self.pools.shared_state.snapshot().is_ok();
        let pass = controller.reconcile(self);
        if !was_open {
            // The usage is kept in the pools' state, which this pass has read.
            self.record_usage(&self.documents.snapshots.snapshot().report);
        }
        let next_pass_in = *pass.as_ref().unwrap_or(&Some(DATABASE_RETRY));
        self.pools.stall = pass.err();
        let shares = self.pools.shares();
        let snapshot = self.pools.shared_state.snapshot().unwrap_or_default();

        let mut problems = Vec::new();
        if !self.drift.config().pools.is_empty() {
            problems.extend(self.pools.stall.clone());
            problems.extend(controller.problems().cloned());
        }
        problems.extend(snapshot.store_problems.iter().cloned());
        problems.extend(pool_problems(&snapshot));
        if let Some(mount) = &mut self.pools.xgpu_tree {
            problems.extend(mount.show(&self.host, &xgpu::tree::build(&snapshot, &shares)));
        }
        problems.extend(self.pools.blocked_settings(self.drift.config()));
        for problem in shares.iter().flat_map(|share| &share.problems) {
            if matches!(
                problem.code,
                ProblemCode::MpsDown
                    | ProblemCode::MpsBypassed
                    | ProblemCode::LibraryBypassed
                    | ProblemCode::ShareOverLimit
                    | ProblemCode::ShareStrayed
            ) {
                problems.push(problem.clone());
            }
        }
        problems.dedup();
        for problem in &problems {
            if !self.pools.problems.contains(problem) {
                journal::log(None, problem);
            }
        }

        let earlier = self.documents.snapshots.snapshot();
        let have_problems_changed = problems != self.pools.problems;
        self.pools.controller = Some(controller);
        self.pools.problems = problems;
        self.pools.due = next_pass_in.map(|left| self.host.kernel.now() + left);
        if have_problems_changed
            || earlier.pools != self.pools.pool_resources()
            || earlier.shares != shares
        {
            self.publish_snapshot(earlier.report.clone(), &earlier);
        }
        self.systemd.expect_nothing();
    }
}

impl DaemonAccessForPools for DaemonEngine {
    fn config(&self) -> &Config {
        self.drift.config()
    }

    fn observe(&mut self) -> Result<ReconcileReport, Problem> {
        // In the middle of a `reset`, every device would seem to have vanished.
        let _lock =
            reconcile::take_writer_lock(&self.host, &|event| self.systemd.progress(&event))?;
        Self::observe(self);
        self.expect_progress();
        Ok(self.documents.snapshots.snapshot().report.clone())
    }

    fn apply(&mut self, released: ReleasedPartsByGpu) -> ReconcileReport {
        let gpus: Vec<_> = released.keys().copied().collect();
        let report = self.run_and_report(
            &ChangeCause::of(DAEMON, "pool"),
            &gpus,
            false,
            |drift, progress| drift.apply_for_pools(released, progress),
        );
        self.expect_progress();
        report
    }
}
