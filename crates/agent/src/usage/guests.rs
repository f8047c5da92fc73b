//! Accounts for the devices that guests have outside the pools, as Nova's do. This module is pure.

use std::collections::BTreeMap;

use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, DeviceUse, GuestPlatform, WallTime};

use super::intervals::HeldDevice;
use crate::pool::{PoolState, ResourceOwner};
use crate::reconcile::ReconcileReport;

pub(super) const PROJECT_ID_PREFIX: &str = "project:";
pub(super) const PROJECT_NAME_PREFIX: &str = "project ";

/// A device counts for the guest that runs on it, or else for the first that claims it. Nova's count for their project.
fn owner_of(usage: &DeviceUse) -> Option<ResourceOwner> {
    let running = usage.guests.iter().find(|guest| guest.running);
    let guest = running.or(usage.guests.first())?;
    Some(match &guest.platform {
        Some(GuestPlatform::Nova {
            project,
            project_id,
            ..
        }) => ResourceOwner {
            id: format!("{PROJECT_ID_PREFIX}{project_id}"),
            name: format!("{PROJECT_NAME_PREFIX}{project}"),
        },
        _ => ResourceOwner {
            id: format!("guest:{}", guest.name),
            name: format!("guest {}", guest.name),
        },
    })
}

/// Gives each device that exists outside the pools, with who has it.
fn live_devices(report: &ReconcileReport) -> BTreeMap<DeviceRef, Option<HeldDevice>> {
    let mut devices = BTreeMap::new();
    for gpu_report in report
        .gpus
        .iter()
        .filter(|gpu_report| gpu_report.pool.is_none() && !gpu_report.observed.is_pooled)
    {
        let Some(gpu) = &gpu_report.observed.gpu else {
            continue;
        };
        let mut add =
            |device: DeviceRef, usage: &DeviceUse, type_name: String, mib: Option<u64>| {
                let held = owner_of(usage).map(|owner| HeldDevice {
                    device,
                    gpu: gpu.address,
                    pool: None,
                    owner,
                    type_name,
                    memory_mib: mib.unwrap_or(0),
                });
                devices.insert(device, held);
            };
        let catalogue = gpu.catalogue.as_ref();
        for (live, usage) in gpu_report.vgpus() {
            let mib =
                catalogue.and_then(|catalogue| catalogue.vgpu_type(&live.type_id)?.framebuffer_mib);
            add(live.device_ref(), usage, gpu.type_name(&live.type_id), mib);
        }
        if let Some(usage) = report.passthrough_use(gpu) {
            let mib = catalogue.and_then(|catalogue| catalogue.framebuffer_mib());
            add(
                DeviceRef::Pci(gpu.address),
                &usage,
                "whole GPU".to_owned(),
                mib,
            );
        }
    }
    devices
}

/// How the guests' intervals differ from an observation.
#[derive(Default, PartialEq)]
pub(super) struct GuestChanges {
    ended: Vec<Uuid>,
    opened: Vec<HeldDevice>,
}

impl GuestChanges {
    /// An interval goes on while the guests cannot be read, and while its guest names a device that is absent.
    pub fn find(state: &PoolState, report: &ReconcileReport) -> Self {
        let users = &report.observed.usage;
        let mut devices = live_devices(report);
        let mut ended = Vec::new();
        for interval in state
            .open_intervals()
            .filter(|interval| interval.held.pool.is_none())
        {
            let held = &interval.held;
            let is_pooled = report
                .gpus
                .iter()
                .any(|other| other.pci_address == held.gpu && other.pool.is_some());
            let goes_on = match devices.get(&held.device) {
                _ if !users.claims.unknown.is_empty() => true,
                // A driver that is not ready does not describe the type.
                Some(Some(live)) => {
                    live.owner == held.owner && (live == held || live.memory_mib == 0)
                }
                Some(None) => false,
                None => !is_pooled && users.is_named(held.device),
            };
            if goes_on {
                devices.remove(&held.device);
            } else {
                ended.push(interval.id);
            }
        }
        Self {
            ended,
            opened: devices.into_values().flatten().collect(),
        }
    }

    /// `end` is the last time at which the guests that have gone are known to have been there.
    pub fn apply(self, state: &mut PoolState, end: WallTime, now: WallTime) {
        for id in self.ended {
            state.end_interval(id, end.min(now));
        }
        for held in self.opened {
            state.open_interval(held, now);
        }
    }
}
