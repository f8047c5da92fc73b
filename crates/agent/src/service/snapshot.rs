//! The host as the engine last saw it. Every read is answered from here, and so waits for no GPU.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;
use vgpuctl_api::pool::PoolResource;
use vgpuctl_api::share::ShareResource;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::Problem;
use vgpuctl_host::Host;

use crate::reconcile::RunReport;
use crate::service::Arc;

/// How long after a read the engine goes on looking. Prometheus forgets a series after as long.
const INTEREST: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct HostSnapshot {
    pub report: RunReport,
    pub config: Config,
    pub hostname: String,
    /// `None` until the first look.
    pub observed: Option<SystemTime>,
    pub driver_version: Option<String>,
    /// Of the listeners, the jobs and the pools, which no run knows of.
    pub own_problems: Vec<Problem>,
    /// This is why the last pass over the pools could not be finished.
    pub pool_stall: Option<Problem>,
    pub pools: Vec<PoolResource>,
    pub shares: Vec<ShareResource>,
}

impl HostSnapshot {
    pub fn new(host: &Host, config: &Config, report: RunReport, earlier: &Self) -> Self {
        Self {
            observed: if report.observed.paused {
                earlier.observed
            } else {
                Some(SystemTime::now())
            },
            report,
            config: config.clone(),
            hostname: host.hostname(),
            driver_version: vgpuctl_host::driver_version(host),
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct SnapshotCache {
    scene: watch::Sender<Arc<HostSnapshot>>,
    last_read: Mutex<Option<Instant>>,
}

impl SnapshotCache {
    pub fn publish(&self, scene: Arc<HostSnapshot>) {
        self.scene.send_replace(scene);
    }

    pub fn scene(&self) -> Arc<HostSnapshot> {
        self.scene.borrow().clone()
    }

    /// Gives up after `patience`.
    pub async fn first_scene(&self, patience: Duration) -> Arc<HostSnapshot> {
        let mut scenes = self.scene.subscribe();
        let is_there =
            |scene: &Arc<HostSnapshot>| scene.observed.is_some() || scene.report.observed.paused;
        _ = tokio::time::timeout(patience, scenes.wait_for(is_there)).await;
        self.scene()
    }

    /// Says whether this is the first read for long.
    pub fn note_read(&self) -> bool {
        let earlier = self
            .last_read
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .replace(Instant::now());
        earlier.is_none_or(|then| then.elapsed() >= INTEREST)
    }

    pub fn is_watched(&self) -> bool {
        self.last_read
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .is_some_and(|then| then.elapsed() < INTEREST)
    }
}
