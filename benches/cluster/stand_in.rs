//! A light stand-in for a host's daemon. It reports what a real one with the same GPUs would, and has each part
//! ready as soon as it is ordered.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use vgpuctl_agent::pool::PoolRequest;
use vgpuctl_agent::pool::cluster_orders::{AttemptId, OrderedDevice, PartAction, PoolOrders};
use vgpuctl_agent::pool::cluster_report::{GonePart, HoldReport, PartReport};
use vgpuctl_cluster::objects::{HostAssignment, HostReport, ObjectKind};
use vgpuctl_cluster::store::{ClusterStore, ObjectFilter, StoredObject};
use vgpuctl_core::capacity::ReportedCapacities;
use vgpuctl_core::model::{EndReason, RequestState, WallTime};

pub fn now() -> WallTime {
    WallTime::from_system_time(SystemTime::now())
}

#[derive(Default)]
struct HeldParts(BTreeMap<AttemptId, (PoolRequest, Vec<OrderedDevice>)>);

impl HeldParts {
    fn follow(&mut self, orders: &PoolOrders) {
        for order in &orders.parts {
            match &order.action {
                PartAction::Start { request, devices } => {
                    let request = PoolRequest {
                        phase: RequestState::Starting,
                        started: Some(now()),
                        ..*request.clone()
                    };
                    self.0
                        .entry(order.attempt)
                        .or_insert((request, devices.clone()));
                }
                PartAction::Hold => {
                    if let Some((request, _)) = self.0.get_mut(&order.attempt) {
                        request.phase = RequestState::Holding;
                        request.part.as_mut().unwrap().is_confirmed = true;
                    }
                }
                PartAction::Abandon | PartAction::End(_) => _ = self.0.remove(&order.attempt),
            }
        }
    }

    fn report(&self, empty: &HostReport, orders: &PoolOrders) -> HostReport {
        let mut report = empty.clone();
        let pool = &mut report.pools.pools[0];
        let mut gpus = pool.capacities.open(&mut Vec::new());
        for (attempt, (request, devices)) in &self.0 {
            let mut mib = 0;
            for device in devices {
                let gpu = gpus
                    .iter_mut()
                    .find(|gpu| gpu.address == device.gpu)
                    .unwrap();
                let type_index = gpu.placeable.index_of(&device.type_id).unwrap();
                mib += gpu.placeable.types[type_index].memory_mib;
                gpu.add_device(Some(pool.holds.len()), type_index, device.start);
            }
            pool.holds.push(HoldReport {
                owner: request.owner.id.clone(),
                quota_amount: (devices.len() as u32, mib),
                frees_at: request
                    .started
                    .map(|time| time + request.scheduling.duration),
                part: Some((request.id, *attempt)),
                proposal: None,
            });
            report.pools.parts.push(PartReport {
                request: request.clone(),
                is_ready: true,
                devices: Vec::new(),
                problems: Vec::new(),
            });
        }
        pool.capacities = ReportedCapacities::of(gpus);
        let gone = orders
            .parts
            .iter()
            .filter(|order| !self.0.contains_key(&order.attempt));
        report.pools.gone_parts = gone
            .map(|order| GonePart {
                attempt: order.attempt,
                reason: EndReason::Released,
                errors: Vec::new(),
            })
            .collect();
        report
    }
}

/// Runs for ever. `empty` is the report of a real host that holds nothing.
pub async fn run(store: ClusterStore, name: String, empty: HostReport, delay: Duration) {
    sleep(delay).await;
    let (sender, mut latest) = watch::channel(PoolOrders::default());
    let follow = async {
        loop {
            let receive = |object: StoredObject<HostAssignment>| {
                _ = sender.send_replace(object.value.unwrap_or_default().pools)
            };
            store
                .follow(
                    ObjectKind::GpuAssignment,
                    ObjectFilter::Named(&name),
                    receive,
                )
                .await;
            sleep(Duration::from_secs(1)).await;
        }
    };
    let report = async {
        let mut parts = HeldParts::default();
        let mut version = None;
        let mut last = None;
        let mut next_heartbeat = Instant::now();
        loop {
            let orders = latest.borrow_and_update().clone();
            parts.follow(&orders);
            let report = parts.report(&empty, &orders);
            if last.as_ref() != Some(&report) || Instant::now() >= next_heartbeat {
                let current = HostReport {
                    time: now(),
                    ..report.clone()
                };
                let Ok(written) = store.put_report(&name, version, &current).await else {
                    let stored = store.get::<HostReport>(ObjectKind::GpuHost, &name).await;
                    version = stored.ok().flatten().map(|stored| stored.version);
                    continue;
                };
                version = Some(written);
                last = Some(report);
                next_heartbeat = Instant::now() + empty.heartbeat;
            }
            _ = timeout_at(next_heartbeat, latest.changed()).await;
        }
    };
    tokio::join!(follow, report);
}
