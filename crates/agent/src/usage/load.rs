//! Reads the load of each device that is accounted for, from an observation. This module is pure.

use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, DeviceUse, DeviceUseState, GpuLoad, LiveVgpu};

use super::intervals::HeldDevice;
use crate::pool::{PoolDevice, PoolState};
use crate::reconcile::ReconcileReport;

pub(super) const HOUR_MS: i64 = 3_600_000;

/// What one run of the daemon has measured of one interval in one hour.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HourlyLoad {
    pub interval: Uuid,
    /// The hours count from 1970.
    pub hour: i64,
    /// The daemon was started at this time, in milliseconds since 1970.
    pub run: i64,
    pub measured_ms: i64,
    /// This is each reading's percentage times its milliseconds.
    pub percent_ms: i64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LoadReading {
    /// Nothing has the device open.
    Unused,
    Percent(u32),
    Missing,
}

fn of_guest_device(
    usage: &DeviceUse,
    live: Option<&LiveVgpu>,
    load: Option<&GpuLoad>,
) -> LoadReading {
    if !usage.is_running() && usage.kind != DeviceUseState::Unknown {
        return LoadReading::Unused;
    }
    let percent = load
        .zip(live)
        .and_then(|(load, live)| load.of_vgpu(live, usage)?.percent);
    percent.map_or(LoadReading::Missing, |percent| {
        LoadReading::Percent(percent.sm)
    })
}

fn of_share(device: &PoolDevice, report: &ReconcileReport, load: Option<&GpuLoad>) -> LoadReading {
    let Some(processes) = load.and_then(|load| load.processes.as_ref()) else {
        return LoadReading::Missing;
    };
    let containers = report.observed.usage.containers.iter();
    let pids: Vec<&u32> = containers
        .filter(|container| container.mount.uuid == device.uuid)
        .flat_map(|container| &container.pids)
        .collect();
    // A program outside a container may be using the share.
    if pids.is_empty() && !processes.is_empty() {
        return LoadReading::Missing;
    }
    let own = processes
        .iter()
        .filter(|process| pids.contains(&&process.pid));
    let percent: Option<u32> = own.map(|process| process.percent).sum();
    percent.map_or(LoadReading::Missing, LoadReading::Percent)
}

pub(super) fn read(held: &HeldDevice, state: &PoolState, report: &ReconcileReport) -> LoadReading {
    let Some(gpu_report) = report
        .gpus
        .iter()
        .find(|gpu_report| gpu_report.pci_address == held.gpu)
    else {
        return LoadReading::Missing;
    };
    let load = gpu_report.observed.load.as_ref();
    let mut pool_devices = state.devices().map(|(_, device)| device);
    let device = match pool_devices.find(|device| DeviceRef::Mdev(device.uuid) == held.device) {
        Some(device) if !device.form.is_for_guests() => return of_share(device, report, load),
        Some(device) => device.device_ref(),
        None => held.device,
    };
    if let Some((live, usage)) = gpu_report
        .vgpus()
        .find(|(live, _)| live.device_ref() == device)
    {
        return of_guest_device(usage, Some(live), load);
    }
    let whole = gpu_report
        .observed
        .gpu
        .as_ref()
        .and_then(|gpu| report.passthrough_use(gpu));
    whole.map_or(LoadReading::Missing, |usage| {
        of_guest_device(&usage, None, load)
    })
}
