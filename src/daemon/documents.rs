//! The documents that describe the host. Each is rendered once for each snapshot, however many read it.

use std::sync::{Arc, OnceLock};

use axum::body::Bytes;
use serde::Serialize;
use strum::VariantArray;
use tokio::sync::watch;
use vgpuctl_agent::service::{HostSnapshot, SnapshotCache};
use vgpuctl_agent::view::host_status;
use vgpuctl_api::plan::HostPlan;
use vgpuctl_host::Host;
use vgpuctl_nova::NovaInventory;

use crate::compat::azure::gpu::{GpuList, GpuResource};
use crate::daemon::metrics;

#[derive(Clone, Copy, strum::VariantArray)]
pub enum DocumentKind {
    Gpus,
    Status,
    Plan,
    Inventory,
    Metrics,
}

/// One snapshot of the host, with the documents that have been rendered from it so far.
#[derive(Default)]
pub struct SnapshotDocuments {
    pub snapshot: Arc<HostSnapshot>,
    /// This is the name of the host in Nova.
    nova_node: String,
    rendered: [OnceLock<Bytes>; DocumentKind::VARIANTS.len()],
}

impl SnapshotDocuments {
    pub fn get(&self, kind: DocumentKind) -> Bytes {
        fn json(document: &impl Serialize) -> Bytes {
            serde_json::to_vec(document).unwrap_or_default().into()
        }
        let HostSnapshot {
            report,
            config,
            pools,
            shares,
            daemon_problems: own_problems,
            observed_at: observed,
            driver_version,
            ..
        } = &*self.snapshot;
        let version = driver_version.as_deref();
        let render = || match kind {
            DocumentKind::Gpus => json(&GpuList {
                value: report
                    .gpus
                    .iter()
                    .map(|gpu_report| GpuResource::of(gpu_report, report, version))
                    .collect(),
            }),
            DocumentKind::Status => json(&host_status(report, pools, own_problems)),
            DocumentKind::Plan => json(&HostPlan::from(report)),
            DocumentKind::Inventory => {
                json(&NovaInventory::from_report(report, config, &self.nova_node))
            }
            DocumentKind::Metrics => {
                metrics::render(report, pools, shares, own_problems, *observed, version).into()
            }
        };
        self.rendered[kind as usize].get_or_init(render).clone()
    }
}

/// The documents of the latest snapshot, shared between the engine and the HTTP handlers.
#[derive(Default)]
pub struct DocumentCache {
    pub snapshots: Arc<SnapshotCache>,
    latest: watch::Sender<Arc<SnapshotDocuments>>,
}

impl DocumentCache {
    pub fn latest(&self) -> Arc<SnapshotDocuments> {
        self.latest.borrow().clone()
    }

    /// Makes a snapshot the latest. The documents that were read from the previous one are rendered
    /// here, so that no reader waits for them.
    pub fn publish(&self, host: &Host, snapshot: HostSnapshot) {
        let nova_node = vgpuctl_nova::node_name(
            host,
            &snapshot.config.settings.nova.clone().unwrap_or_default(),
        );
        let documents = Arc::new(SnapshotDocuments {
            snapshot: Arc::new(snapshot),
            nova_node,
            rendered: Default::default(),
        });
        let previous = self.latest();
        for &kind in DocumentKind::VARIANTS {
            if previous.rendered[kind as usize].get().is_some() && self.snapshots.is_watched() {
                documents.get(kind);
            }
        }
        self.latest.send_replace(documents.clone());
        self.snapshots.publish(documents.snapshot.clone());
    }
}
