//! The host as the engine last saw it. Every read of the API is answered from here, and so waits for no GPU.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use axum::body::Bytes;
use serde::Serialize;
use tokio::sync::watch;

use crate::config::Config;
use crate::host::{self, Host};
use crate::model::Problem;
use crate::nova;
use crate::reconcile::Report;
use crate::view::gpu::{GpuList, GpuResource};
use crate::view::inventory::Inventory;
use crate::view::metrics;
use crate::view::pool::PoolResource;
use crate::view::share::ShareResource;
use crate::view::status::Status;

/// How long after a read the engine goes on looking. Prometheus forgets a series after as long.
const INTEREST: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub enum Document {
    Gpus,
    Status,
    Plan,
    Inventory,
    Metrics,
}

#[derive(Default)]
pub struct Scene {
    pub report: Report,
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
    node: String,
    documents: [OnceLock<Bytes>; 5],
}

impl Scene {
    pub fn new(host: &Host, config: &Config, report: Report, earlier: &Self) -> Self {
        Self {
            observed: if report.paused { earlier.observed } else { Some(SystemTime::now()) },
            report,
            config: config.clone(),
            hostname: host.hostname(),
            driver_version: host::driver_version(host),
            node: nova::node_name(host, &config.settings.nova.clone().unwrap_or_default()),
            own_problems: Vec::new(),
            pool_stall: None,
            pools: Vec::new(),
            shares: Vec::new(),
            documents: Default::default(),
        }
    }

    pub fn document(&self, which: Document) -> Bytes {
        fn json(document: &impl Serialize) -> Bytes {
            serde_json::to_vec(document).unwrap_or_default().into()
        }
        let (report, version) = (&self.report, self.driver_version.as_deref());
        let make = || match which {
            Document::Gpus => json(&GpuList {
                value: report.gpus.iter().map(|found| GpuResource::of(found, report, version)).collect(),
            }),
            Document::Status => json(&Status::of(report, &self.pools).with(&self.own_problems)),
            Document::Plan => json(report),
            Document::Inventory => json(&Inventory::of(report, &self.config, &self.node)),
            Document::Metrics => {
                metrics::text(report, &self.pools, &self.shares, &self.own_problems, self.observed, version)
                    .into()
            }
        };
        self.documents[which as usize].get_or_init(make).clone()
    }
}

#[derive(Default)]
pub struct Board {
    scene: watch::Sender<Arc<Scene>>,
    last_read: Mutex<Option<Instant>>,
}

impl Board {
    pub fn scene(&self) -> Arc<Scene> {
        self.scene.borrow().clone()
    }

    /// Gives up after `patience`.
    pub async fn first_scene(&self, patience: Duration) -> Arc<Scene> {
        let mut scenes = self.scene.subscribe();
        let is_there = |scene: &Arc<Scene>| scene.observed.is_some() || scene.report.paused;
        _ = tokio::time::timeout(patience, scenes.wait_for(is_there)).await;
        self.scene()
    }

    /// The documents that were read of the last scene are made here, so that no reader waits for them.
    pub fn show(&self, scene: Scene) {
        let earlier = self.scene();
        for which in
            [Document::Gpus, Document::Status, Document::Plan, Document::Inventory, Document::Metrics]
        {
            if earlier.documents[which as usize].get().is_some() && self.is_watched() {
                scene.document(which);
            }
        }
        self.scene.send_replace(Arc::new(scene));
    }

    /// Says whether this is the first read for long.
    pub fn note_read(&self) -> bool {
        let earlier = self.last_read.lock().unwrap_or_else(PoisonError::into_inner).replace(Instant::now());
        earlier.is_none_or(|then| then.elapsed() >= INTEREST)
    }

    pub fn is_watched(&self) -> bool {
        self.last_read
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .is_some_and(|then| then.elapsed() < INTEREST)
    }
}
