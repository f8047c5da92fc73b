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
pub enum Document {
    Gpus,
    Status,
    Plan,
    Inventory,
    Metrics,
}

/// One snapshot, with the documents that have been asked of it.
#[derive(Default)]
pub struct Documents {
    pub scene: Arc<HostSnapshot>,
    /// This is the name of the host in Nova.
    node: String,
    rendered: [OnceLock<Bytes>; Document::VARIANTS.len()],
}

impl Documents {
    pub fn get(&self, which: Document) -> Bytes {
        fn json(document: &impl Serialize) -> Bytes {
            serde_json::to_vec(document).unwrap_or_default().into()
        }
        let HostSnapshot {
            report,
            config,
            pools,
            shares,
            own_problems,
            observed,
            driver_version,
            ..
        } = &*self.scene;
        let version = driver_version.as_deref();
        let render = || match which {
            Document::Gpus => json(&GpuList {
                value: report
                    .gpus
                    .iter()
                    .map(|found| GpuResource::of(found, report, version))
                    .collect(),
            }),
            Document::Status => json(&host_status(report, pools, own_problems)),
            Document::Plan => json(&HostPlan::from(report)),
            Document::Inventory => json(&NovaInventory::of(report, config, &self.node)),
            Document::Metrics => {
                metrics::text(report, pools, shares, own_problems, *observed, version).into()
            }
        };
        self.rendered[which as usize].get_or_init(render).clone()
    }
}

#[derive(Default)]
pub struct DocumentCache {
    pub board: Arc<SnapshotCache>,
    latest: watch::Sender<Arc<Documents>>,
}

impl DocumentCache {
    pub fn latest(&self) -> Arc<Documents> {
        self.latest.borrow().clone()
    }

    /// The documents that were read of the last snapshot are rendered here, so that no reader waits for them.
    pub fn publish(&self, host: &Host, scene: HostSnapshot) {
        let node = vgpuctl_nova::node_name(
            host,
            &scene.config.settings.nova.clone().unwrap_or_default(),
        );
        let documents = Arc::new(Documents {
            scene: Arc::new(scene),
            node,
            rendered: Default::default(),
        });
        let earlier = self.latest();
        for which in Document::VARIANTS {
            if earlier.rendered[*which as usize].get().is_some() && self.board.is_watched() {
                documents.get(*which);
            }
        }
        self.latest.send_replace(documents.clone());
        self.board.publish(documents.scene.clone());
    }
}
