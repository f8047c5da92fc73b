//! The room that bookings have reserved, and the placements that leave it alone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{AllocatedPartition, QueuedRequest, SchedulerInput};
use crate::capacity::{self, DeviceDemand, DevicePlacement, GpuCapacity};
use crate::config::UserQuota;
use crate::model::{VgpuTypeId, WallTime};

/// The time for which something has its room, up to but not including `until`.
#[derive(Clone, Copy, Debug)]
pub struct Period {
    pub from: WallTime,
    pub until: WallTime,
}

impl Period {
    fn overlaps(self, other: Self) -> bool {
        self.from < other.until && other.from < self.until
    }

    fn contains(self, time: WallTime) -> bool {
        (self.from..self.until).contains(&time)
    }
}

/// One device's room on its GPU, for a period.
#[derive(Clone, Copy)]
struct ReservedDevice {
    request: u64,
    placement: DevicePlacement,
    period: Period,
}

/// What one booking will count for against its owner's quota.
#[derive(Clone)]
struct ReservedQuota {
    request: u64,
    owner: Arc<str>,
    amount: (u32, u64),
    period: Period,
}

/// A pool's GPUs, and the time at which each hold on them is freed.
#[derive(Clone, Copy)]
pub struct PoolOccupancy<'a> {
    pub gpus: &'a [GpuCapacity],
    pub frees_at: &'a dyn Fn(usize) -> Option<WallTime>,
}

/// The bookings of one pool.
#[derive(Clone)]
pub struct BookingCalendar {
    /// The key is a GPU's index.
    devices: BTreeMap<usize, Vec<ReservedDevice>>,
    quotas: Vec<ReservedQuota>,
    quota: UserQuota,
    pub handover: Duration,
}

impl BookingCalendar {
    pub fn new(input: &SchedulerInput) -> Self {
        Self {
            devices: BTreeMap::new(),
            quotas: Vec::new(),
            quota: input.quota,
            handover: input.handover,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.quotas.is_empty()
    }

    /// Gives the time at which each booking's room is free again.
    pub fn ends(&self) -> impl Iterator<Item = WallTime> {
        self.quotas.iter().map(|reserved| reserved.period.until)
    }

    pub fn reserve(
        &mut self,
        request: &QueuedRequest,
        placements: &[DevicePlacement],
        period: Period,
    ) {
        for placement in placements {
            let device = ReservedDevice {
                request: request.id,
                placement: *placement,
                period,
            };
            self.devices
                .entry(placement.gpu_index)
                .or_default()
                .push(device);
        }
        if self.quotas.iter().all(|other| other.request != request.id) {
            self.quotas.push(ReservedQuota {
                request: request.id,
                owner: request.owner.clone(),
                amount: request.quota_amount,
                period,
            });
        }
    }

    /// Takes a booking out, and gives the placements that it had.
    pub fn remove(&mut self, request: u64) -> Vec<DevicePlacement> {
        self.quotas.retain(|reserved| reserved.request != request);
        let mut placements = Vec::new();
        for devices in self.devices.values_mut() {
            let removed = devices.extract_if(.., |device| device.request == request);
            placements.extend(removed.map(|device| device.placement));
        }
        placements
    }

    fn overlapping(
        &self,
        gpu_index: usize,
        period: Period,
    ) -> impl Iterator<Item = ReservedDevice> {
        let on_gpu = self.devices.get(&gpu_index).into_iter().flatten().copied();
        on_gpu.filter(move |device| device.period.overlaps(period))
    }

    /// Gives the indexes of the GPUs that have a booking in a period.
    pub fn booked_gpus(&self, period: Period) -> Vec<usize> {
        let is_booked = |gpu_index: &usize| self.overlapping(*gpu_index, period).next().is_some();
        self.devices.keys().copied().filter(is_booked).collect()
    }

    /// Runs one GPU forward through a period. Says whether the new devices, and each booked one, find their room.
    fn gpu_has_room(
        &self,
        pool: PoolOccupancy<'_>,
        gpu_index: usize,
        new: &[DevicePlacement],
        period: Period,
    ) -> bool {
        let mut devices: Vec<ReservedDevice> = self.overlapping(gpu_index, period).collect();
        let on_gpu = new.iter().filter(|new| new.gpu_index == gpu_index);
        devices.extend(on_gpu.map(|placement| ReservedDevice {
            request: 0,
            placement: *placement,
            period,
        }));
        devices.sort_by_key(|device| device.period.from);
        // These devices are numbered down from the top, where no hold's index is.
        let frees_at = |hold_index: usize| match devices.get(usize::MAX - hold_index) {
            Some(device) => Some(device.period.until),
            None => (pool.frees_at)(hold_index),
        };
        let mut gpu = pool.gpus[gpu_index].clone();
        for (number, device) in devices.iter().enumerate() {
            let time = device.period.from.max(period.from);
            gpu.release(|hold_index| frees_at(hold_index).is_some_and(|end| end <= time));
            let Some(placement) = gpu.confirm(device.placement) else {
                return false;
            };
            gpu.add_device(
                Some(usize::MAX - number),
                placement.type_index,
                placement.start,
            );
        }
        true
    }

    /// Says whether these devices can have their room for a period, beside the holds and the bookings.
    pub fn has_room(
        &self,
        pool: PoolOccupancy<'_>,
        placements: &[DevicePlacement],
        period: Period,
    ) -> bool {
        let mut gpu_indexes: Vec<usize> = placements.iter().map(|new| new.gpu_index).collect();
        gpu_indexes.sort_unstable();
        gpu_indexes.dedup();
        gpu_indexes
            .into_iter()
            .all(|gpu_index| self.gpu_has_room(pool, gpu_index, placements, period))
    }

    /// Counts how many devices of a type, up to `most`, one GPU can give for a period.
    fn room_for(
        &self,
        pool: PoolOccupancy<'_>,
        gpu_index: usize,
        type_index: usize,
        most: u32,
        period: Period,
    ) -> u32 {
        let mut gpu = pool.gpus[gpu_index].clone();
        let mut chosen = Vec::new();
        for count in 0..most {
            let placements = gpu.possible_starts(type_index).into_iter();
            let next = placements
                .map(|start| DevicePlacement {
                    gpu_index,
                    type_index,
                    start,
                })
                .find(|next| self.has_room(pool, &[&chosen[..], &[*next]].concat(), period));
            let Some(next) = next else {
                return count;
            };
            gpu.add_device(None, type_index, next.start);
            chosen.push(next);
        }
        most
    }

    /// Places a demand so that it can stay for a period, and is gone in time for each booking.
    pub fn place(
        &self,
        pool: PoolOccupancy<'_>,
        demand: &DeviceDemand,
        period: Period,
        is_allowed: &dyn Fn(&DevicePlacement) -> bool,
    ) -> Option<Vec<DevicePlacement>> {
        let period = Period {
            until: period.until + self.handover,
            ..period
        };
        let booked_gpus = self.booked_gpus(period);
        if booked_gpus.is_empty() {
            return capacity::place(pool.gpus, demand, is_allowed);
        }
        let leaves_room = |placement: &DevicePlacement| {
            is_allowed(placement)
                && (booked_gpus.binary_search(&placement.gpu_index).is_err()
                    || self.has_room(pool, &[*placement], period))
        };
        let place_on = |gpus: &[GpuCapacity], demand: &DeviceDemand| {
            capacity::place(gpus, demand, &leaves_room)
                .filter(|placements| self.has_room(pool, placements, period))
        };
        let Some((size, types)) = demand.size_and_types() else {
            return place_on(pool.gpus, demand);
        };
        // A filter sees one device at a time, so each GPU is also told how many it can give.
        let place_type = |id: &VgpuTypeId| {
            let demand = demand.of_type(id);
            if !capacity::fits(pool.gpus, &demand) {
                return None;
            }
            let mut gpus = pool.gpus.to_vec();
            for gpu_index in &booked_gpus {
                let gpu = &mut gpus[*gpu_index];
                if let Some(type_index) = gpu.offered_index(id) {
                    gpu.limit_new_devices(
                        self.room_for(pool, *gpu_index, type_index, size, period),
                    );
                }
            }
            place_on(&gpus, &demand)
        };
        types.iter().find_map(place_type)
    }

    /// Says whether an owner who gets `amount` more for a period is within the quota as each of their bookings starts.
    pub fn leaves_quota(
        &self,
        holds: &[AllocatedPartition],
        owner: &str,
        amount: (u32, u64),
        period: Period,
    ) -> bool {
        let booked = self.quotas.iter().filter(|booked| *booked.owner == *owner);
        let mut overlapping = booked.filter(|booked| booked.period.overlaps(period));
        overlapping
            .all(|booked| self.allows_at(holds, owner, amount, booked.period.from.max(period.from)))
    }

    /// Says whether the quota allows `amount` at a time, beside the owner's holds and bookings.
    pub fn allows_at(
        &self,
        holds: &[AllocatedPartition],
        owner: &str,
        amount: (u32, u64),
        time: WallTime,
    ) -> bool {
        let held = holds
            .iter()
            .filter(|hold| *hold.owner == *owner && hold.frees_at.is_none_or(|end| end > time))
            .map(|hold| hold.quota_amount);
        let booked = self
            .quotas
            .iter()
            .filter(|booked| *booked.owner == *owner && booked.period.contains(time))
            .map(|booked| booked.amount);
        let (devices, mib) = held.chain(booked).fold(amount, |sum, more| {
            (sum.0.saturating_add(more.0), sum.1.saturating_add(more.1))
        });
        self.quota.allows(devices, mib)
    }
}
