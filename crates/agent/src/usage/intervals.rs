//! The intervals in which one owner has had one device. This module is pure.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, ObjectName, PciAddress, WallTime, derived_uuid};

use crate::pool::{DeviceLifecycleStage, PoolState, ResourceOwner};

/// A device and who has it. If any of this changes, one interval ends and another opens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldDevice {
    /// A pool's device goes by its UUID, whatever its interface.
    pub device: DeviceRef,
    pub gpu: PciAddress,
    /// The pool is `None` for a guest's device outside the pools.
    pub pool: Option<ObjectName>,
    pub owner: ResourceOwner,
    pub type_name: String,
    pub memory_mib: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsageInterval {
    pub id: Uuid,
    pub held: HeldDevice,
    pub start: WallTime,
    pub end: Option<WallTime>,
}

impl PoolState {
    pub(crate) fn open_intervals(&self) -> impl Iterator<Item = &UsageInterval> {
        self.usage
            .values()
            .filter(|interval| interval.end.is_none())
    }

    pub(super) fn open_interval(&mut self, held: HeldDevice, now: WallTime) {
        let id = derived_uuid(&format!(
            "{} {} {} {now:.3}",
            held.device,
            held.owner.id,
            self.commit_count()
        ));
        self.usage.insert(
            id,
            UsageInterval {
                id,
                held,
                start: now,
                end: None,
            },
        );
    }

    pub(super) fn end_interval(&mut self, id: Uuid, end: WallTime) {
        if let Some(mut interval) = self.usage.get(&id).cloned() {
            interval.end = Some(end.max(interval.start));
            self.usage.insert(id, interval);
        }
    }

    /// Ends each open interval at the time that `end_of` gives for its start, and opens its successor `now`.
    pub(crate) fn split_open_intervals(
        &mut self,
        now: WallTime,
        end_of: impl Fn(WallTime) -> WallTime,
    ) {
        for interval in Vec::from_iter(self.open_intervals().cloned()) {
            self.end_interval(interval.id, end_of(interval.start));
            self.open_interval(interval.held, now);
        }
    }

    /// Brings the intervals of the pools' devices up to the partitions. A device counts from when it has been made, and
    /// its hold has begun, until it has left its partition.
    pub(crate) fn account_for_partitions(&mut self, now: WallTime) {
        let mut devices = BTreeMap::new();
        for partition in self.partitions.values() {
            let request = partition.request.and_then(|id| self.requests.get(&id));
            if request.is_some_and(|request| request.started.is_none()) {
                continue;
            }
            for device in &partition.devices {
                let held = HeldDevice {
                    device: DeviceRef::Mdev(device.uuid),
                    gpu: device.gpu,
                    pool: Some(partition.pool.clone()),
                    owner: partition.owner.clone(),
                    type_name: device.type_name.clone(),
                    memory_mib: device.memory_mib,
                };
                devices.insert(
                    held.device,
                    (held, device.stage == DeviceLifecycleStage::Made),
                );
            }
        }
        let mut ended = Vec::new();
        for interval in self
            .open_intervals()
            .filter(|interval| interval.held.pool.is_some())
        {
            match devices.get_mut(&interval.held.device) {
                Some((held, _)) if *held == interval.held => {
                    _ = devices.remove(&interval.held.device)
                }
                Some((_, counts)) => {
                    *counts = true;
                    ended.push(interval.id);
                }
                None => ended.push(interval.id),
            }
        }
        for id in ended {
            self.end_interval(id, now);
        }
        for (held, counts) in devices.into_values() {
            if counts {
                self.open_interval(held, now);
            }
        }
    }

    /// Adds the intervals that an older copy has and this one lacks, unless their device is counted already.
    pub(crate) fn fill_in_usage_from(&mut self, older: &Self) {
        for interval in older.usage.values() {
            let is_counted = interval.end.is_none()
                && self
                    .open_intervals()
                    .any(|open| open.held.device == interval.held.device);
            if !is_counted && !self.usage.contains_key(&interval.id) {
                self.usage.insert(interval.id, interval.clone());
            }
        }
    }
}
