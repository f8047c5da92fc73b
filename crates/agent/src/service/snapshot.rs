//! The host as the engine last saw it. Every read is answered from here, and so waits for no GPU.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;
use vgpuctl_api::cluster::ClusterReadings;
use vgpuctl_api::pool::PoolSummary;
use vgpuctl_api::share::ShareResource;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::Problem;
use vgpuctl_host::Host;

use crate::reconcile::ReconcileReport;
use crate::usage::LiveUsage;

/// The engine goes on observing for this long after a read. Prometheus forgets a series after as
/// long.
const WATCH_PERIOD: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct HostSnapshot {
    pub report: ReconcileReport,
    pub config: Config,
    pub hostname: String,
    /// The time is `None` until the first observation.
    pub observed_at: Option<SystemTime>,
    pub driver_version: Option<String>,
    /// These are the problems of the listeners, the jobs and the pools, which no run knows of.
    pub daemon_problems: Vec<Problem>,
    /// This problem kept the last pass over the pools from finishing.
    pub pool_stall: Option<Problem>,
    pub pools: Vec<PoolSummary>,
    pub shares: Vec<ShareResource>,
    pub cluster: Option<ClusterReadings>,
    pub usage: LiveUsage,
}

impl HostSnapshot {
    pub fn new(host: &Host, config: &Config, report: ReconcileReport, earlier: &Self) -> Self {
        Self {
            observed_at: if report.observed.paused {
                earlier.observed_at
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
pub struct HostSnapshotCache {
    snapshot: watch::Sender<Arc<HostSnapshot>>,
    last_read: Mutex<Option<Instant>>,
    /// The next snapshot takes these readings, which only a host with `[cluster]` has.
    pub cluster: watch::Sender<Option<ClusterReadings>>,
    /// The next snapshot takes these problems of the Kubernetes driver.
    pub kubernetes_problems: watch::Sender<Vec<Problem>>,
}

impl HostSnapshotCache {
    pub fn publish(&self, snapshot: Arc<HostSnapshot>) {
        self.snapshot.send_replace(snapshot);
    }

    pub fn snapshot(&self) -> Arc<HostSnapshot> {
        self.snapshot.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<HostSnapshot>> {
        self.snapshot.subscribe()
    }

    /// Waits for the first observation or a pause, for at most `timeout`.
    pub async fn first_snapshot(&self, timeout: Duration) -> Arc<HostSnapshot> {
        let mut snapshots = self.snapshot.subscribe();
        let is_ready = |snapshot: &Arc<HostSnapshot>| {
            snapshot.observed_at.is_some() || snapshot.report.observed.paused
        };
        _ = tokio::time::timeout(timeout, snapshots.wait_for(is_ready)).await;
        self.snapshot()
    }

    /// Records a read, and returns whether it is the first for longer than `WATCH_PERIOD`.
    pub fn note_read(&self) -> bool {
        let earlier = self
            .last_read
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .replace(Instant::now());
        earlier.is_none_or(|read_at| read_at.elapsed() >= WATCH_PERIOD)
    }

    pub fn is_watched(&self) -> bool {
        self.last_read
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .is_some_and(|read_at| read_at.elapsed() < WATCH_PERIOD)
    }
}
