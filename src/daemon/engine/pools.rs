//! The engine's part in the pools: when the keeper makes a pass, and the looks and runs that it asks for.

use std::sync::Arc;
use std::time::Duration;

use vgpuctl_agent::history::{ChangeCause, DAEMON};
use vgpuctl_agent::pool::{PoolController, PoolRunner, SharedPoolState, pool_problems, shares};
use vgpuctl_agent::reconcile::{self, ReleasedParts, RunReport};
use vgpuctl_agent::view::{pool_resources, share_resources};
use vgpuctl_api::pool::PoolResource;
use vgpuctl_api::share::ShareResource;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Problem, ProblemCode};

use super::{DATABASE_RETRY, Engine};
use crate::compat::xgpu;
use crate::daemon::journal;

pub struct PoolEngine {
    desk: Arc<SharedPoolState>,
    /// It is out during its own pass.
    keeper: Option<PoolController>,
    /// On the host's clock.
    due: Option<Duration>,
    problems: Vec<Problem>,
    stall: Option<Problem>,
}

impl PoolEngine {
    /// `wake` has `Action::Pools` sent.
    pub fn new(desk: Arc<SharedPoolState>, wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self {
            keeper: Some(PoolController::new(desk.clone(), wake)),
            desk,
            due: Some(Duration::ZERO),
            problems: Vec::new(),
            stall: None,
        }
    }

    pub(super) fn wake(&mut self) {
        self.due = Some(Duration::ZERO);
    }

    /// Damage since the last pass would otherwise be found only when the daemon's memory has gone.
    pub(super) fn mend_store(&self) {
        self.desk.mend();
    }

    pub(super) fn notice(&mut self, config: &Config, report: &RunReport) {
        self.keeper
            .iter_mut()
            .for_each(|keeper| keeper.notice(config, report));
        self.wake();
    }

    pub(super) fn note_run(&mut self, report: &RunReport) {
        self.keeper
            .iter_mut()
            .for_each(|keeper| keeper.note_run(report));
    }

    /// What of a config the shares keep from taking effect.
    pub(super) fn objections(&self, config: &Config) -> Vec<Problem> {
        self.desk
            .snapshot()
            .map(|snapshot| shares::held_settings(&snapshot.book, &config.pools))
            .unwrap_or_default()
    }

    pub(super) fn shares(&self) -> Vec<ShareResource> {
        self.desk
            .snapshot()
            .map(|snapshot| share_resources(&snapshot))
            .unwrap_or_default()
    }

    pub(super) fn problems(&self) -> Vec<Problem> {
        self.problems.clone()
    }

    pub(super) fn stall(&self) -> Option<Problem> {
        self.stall.clone()
    }

    pub(super) fn summary(&self) -> Vec<PoolResource> {
        self.desk
            .snapshot()
            .map(|snapshot| pool_resources(&snapshot))
            .unwrap_or_default()
    }
}

impl Engine {
    pub fn time_to_pools(&self) -> Duration {
        self.pools.due.map_or(Duration::MAX, |due| {
            due.saturating_sub(self.host.kernel.now())
        })
    }

    pub fn tend_pools(&mut self) {
        let Some(mut keeper) = self.pools.keeper.take() else {
            return;
        };
        self.expect_progress();
        let (left, stall) = keeper.pass(self).map_or_else(
            |problem| (Some(DATABASE_RETRY), Some(problem)),
            |left| (left, None),
        );
        let has_pools = !self.vigil.config().pools.is_empty();
        let (shares, snapshot) = (
            self.pools.shares(),
            self.pools.desk.snapshot().unwrap_or_default(),
        );
        self.pools.stall.clone_from(&stall);
        let mut problems: Vec<Problem> = stall
            .into_iter()
            .chain(keeper.problems().cloned())
            .filter(|_| has_pools)
            .collect();
        problems.extend(snapshot.store_problems.iter().cloned());
        problems.extend(pool_problems(&snapshot));
        problems.extend(
            xgpu::files::write(&self.host.root, &xgpu::tree::tree(&snapshot, &shares)).err(),
        );
        problems.extend(self.pools.objections(self.vigil.config()));
        problems.extend(
            shares
                .iter()
                .flat_map(|share| &share.problems)
                .filter(|own| {
                    matches!(
                        own.code,
                        ProblemCode::MpsDown | ProblemCode::MpsBypassed | ProblemCode::ShareStrayed
                    )
                })
                .cloned(),
        );
        problems.dedup();
        problems
            .iter()
            .filter(|problem| !self.pools.problems.contains(problem))
            .for_each(|problem| journal::log(None, problem));
        let (earlier, is_news) = (
            self.documents.board.scene(),
            problems != self.pools.problems,
        );
        (self.pools.keeper, self.pools.problems) = (Some(keeper), problems);
        self.pools.due = left.map(|left| self.host.kernel.now() + left);
        if is_news || earlier.pools != self.pools.summary() || earlier.shares != shares {
            self.show(earlier.report.clone(), &earlier);
        }
        self.systemd.rest();
    }
}

impl PoolRunner for Engine {
    fn config(&self) -> &Config {
        self.vigil.config()
    }

    fn look(&mut self) -> Result<RunReport, Problem> {
        // In the middle of a `reset`, every device would seem to have vanished.
        let _lock = reconcile::take_lock(&self.host, &|event| self.systemd.progress(&event))?;
        Engine::look(self);
        self.expect_progress();
        Ok(self.documents.board.scene().report.clone())
    }

    fn apply(&mut self, spent: ReleasedParts) -> RunReport {
        let gpus: Vec<_> = spent.keys().copied().collect();
        let report = self.run_for(
            &ChangeCause::of(DAEMON, "pool"),
            &gpus,
            false,
            |vigil, progress| vigil.apply_for_pools(spent, progress),
        );
        self.expect_progress();
        report
    }
}
