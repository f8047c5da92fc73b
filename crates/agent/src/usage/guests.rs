//! Accounts for the devices that guests have outside the pools, as Nova's do. This module is pure.

use std::collections::BTreeMap;

use uuid::Uuid;
use vgpuctl_core::model::{
    DeviceRef, DeviceUse, GuestPlatform, HostDeviceUsers, PciAddress, WallTime,
};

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

/// A device that exists outside the pools.
struct GuestDevice {
    gpu: PciAddress,
    type_name: String,
    memory_mib: u64,
    owner: Option<ResourceOwner>,
    /// A guest's definition names the device. Otherwise its owner is known only as a process.
    is_named: bool,
}

impl GuestDevice {
    fn held(&self, device: DeviceRef) -> Option<HeldDevice> {
        Some(HeldDevice {
            device,
            gpu: self.gpu,
            pool: None,
            owner: self.owner.clone()?,
            type_name: self.type_name.clone(),
            memory_mib: self.memory_mib,
        })
    }
}

/// The devices outside the pools as they were last seen, with who has them.
#[derive(Default)]
pub(super) struct GuestDevices {
    devices: BTreeMap<DeviceRef, GuestDevice>,
    pooled_gpus: Vec<PciAddress>,
}

impl GuestDevices {
    pub fn of(report: &ReconcileReport) -> Self {
        let mut all = Self::default();
        for gpu_report in &report.gpus {
            if gpu_report.pool.is_some() {
                all.pooled_gpus.push(gpu_report.pci_address);
                continue;
            }
            let Some(gpu) = &gpu_report.observed.gpu else {
                continue;
            };
            if gpu_report.observed.is_pooled {
                continue;
            }
            let mut add =
                |device: DeviceRef, usage: &DeviceUse, type_name: String, mib: Option<u64>| {
                    let found = GuestDevice {
                        gpu: gpu.address,
                        type_name,
                        memory_mib: mib.unwrap_or(0),
                        owner: owner_of(usage),
                        is_named: report.observed.usage.is_named(device),
                    };
                    all.devices.insert(device, found);
                };
            let catalogue = gpu.catalogue.as_ref();
            for (live, usage) in gpu_report.vgpus() {
                let mib = catalogue
                    .and_then(|catalogue| catalogue.vgpu_type(&live.type_id)?.framebuffer_mib);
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
        all
    }

    /// Takes the owners from the guests' definitions alone, as no GPU is observed during a pause.
    pub fn follow_claims(&mut self, users: &HostDeviceUsers) {
        for (device, known) in &mut self.devices {
            let is_named = users.is_named(*device);
            if is_named || known.is_named {
                known.owner = owner_of(&users.of_function(&[*device], &Default::default()));
                known.is_named = is_named;
            }
        }
    }
}

/// How the guests' intervals differ from an observation.
#[derive(Default, PartialEq)]
pub(super) struct GuestChanges {
    ended: Vec<Uuid>,
    opened: Vec<HeldDevice>,
}

impl GuestChanges {
    /// An interval goes on while its guest may be among those that cannot be read, and while its guest names a device
    /// that is absent.
    pub fn find(state: &PoolState, live: &GuestDevices, users: &HostDeviceUsers) -> Self {
        let are_all_known = users.claims.unknown.is_empty();
        let mut unaccounted: BTreeMap<DeviceRef, HeldDevice> = live
            .devices
            .iter()
            .filter_map(|(device, known)| Some((*device, known.held(*device)?)))
            .collect();
        let mut ended = Vec::new();
        for interval in state
            .open_intervals()
            .filter(|interval| interval.held.pool.is_none())
        {
            let held = &interval.held;
            let is_named = users.is_named(held.device);
            let goes_on = match unaccounted.get(&held.device) {
                _ if live.pooled_gpus.contains(&held.gpu) => false,
                _ if !are_all_known && !is_named => true,
                // A driver that is not ready does not describe the type.
                Some(now) => now.owner == held.owner && (now == held || now.memory_mib == 0),
                None => is_named && !live.devices.contains_key(&held.device),
            };
            if goes_on {
                unaccounted.remove(&held.device);
            } else {
                ended.push(interval.id);
            }
        }
        Self {
            ended,
            opened: unaccounted.into_values().collect(),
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
