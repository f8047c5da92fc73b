//! The faults and outside actions that all kinds of scenario share, and their generators.
//!
//! An event names a guest or a device by a `pick`, a number that is taken modulo their count. A scenario therefore
//! stays valid whichever events are left out of it.

use clap::ValueEnum;
use fastrand::Rng;
use vgpuctl_sim::{FaultEffect, SimDriverOperation};

use super::disk::DiskVolume;

/// The config selects the first two GPUs, and never the third.
pub const MANAGED_GPUS: usize = 2;

/// Something that a guest, a container, Nova or the operator does to the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExternalAction {
    NewGuest {
        gpu: usize,
        pick: usize,
    },
    /// A process opens a device, and `/proc` cannot tie it to that device.
    HiddenHolder {
        gpu: usize,
        pick: usize,
    },
    StartGuest(usize),
    StopGuest(usize),
    SnapshotGuest(usize),
    DeleteGuest(usize),
    /// The GPU's guests are deleted, and its processes end.
    EvacuateGpu {
        gpu: usize,
    },
    NovaCreates {
        gpu: usize,
        pick: usize,
    },
    RemoveVgpu {
        gpu: usize,
        pick: usize,
    },
    /// A container starts on any share that has a CDI file. If it `works`, it runs CUDA. If it `bypasses`, it
    /// avoids MPS.
    NewContainer {
        pick: usize,
        works: bool,
        bypasses: bool,
    },
    EndContainer(usize),
    DestroyInstance {
        gpu: usize,
        pick: usize,
    },
    BreakMps,
    ReloadDriver,
    FillDisk(DiskVolume),
}

/// A way in which the daemon dies without warning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Crash {
    Kill,
    /// The number is the seed that decides what had reached the disk.
    PowerLoss(u64),
}

/// Something that happens in the middle of one of the daemon's runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interruption {
    External(ExternalAction),
    Crash(Crash),
}

/// An interruption fires after `changes` changes to GPUs, and then `calls` calls to the disk, or else to
/// the kernel and NVML.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InterruptionPoint {
    pub changes: usize,
    pub calls: u32,
    pub on_disk: bool,
}

/// A fault of the driver or its tools that is injected into a running host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostFault {
    Driver {
        effect: FaultEffect,
        operation: Option<SimDriverOperation>,
        gpu: usize,
        after: u32,
        times: Option<u32>,
    },
    /// This number of runs of `sriov-manage` die halfway.
    InterruptSriovManage(u32),
    WedgeVf {
        gpu: usize,
        vf: u16,
    },
    NvmlClient {
        gpu: usize,
    },
    NoNvml,
    NoManager,
    NoSriov,
}

/// A fault with which the host comes up from a boot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BootFault {
    LateDriver {
        seconds: u64,
    },
    LateTypes {
        seconds: u64,
    },
    WrongDriver,
    Nouveau,
    NoIommu,
    /// The file systems with the guests are mounted only when a guest next needs them.
    LateMount,
}

pub fn random_guest_action(rng: &mut Rng) -> ExternalAction {
    let gpu = rng.usize(..MANAGED_GPUS);
    let pick = rng.usize(..1000);
    match rng.u32(0..20) {
        0..6 => ExternalAction::NewGuest { gpu, pick },
        6 => ExternalAction::HiddenHolder { gpu, pick },
        7..9 => ExternalAction::StartGuest(pick),
        9..12 => ExternalAction::StopGuest(pick),
        12..15 => ExternalAction::DeleteGuest(pick),
        15 => ExternalAction::SnapshotGuest(pick),
        _ => ExternalAction::EvacuateGpu { gpu },
    }
}

/// Picks an Xid. 31 and 94 are an application's fault, 79 needs a reboot, and the others need a reset.
pub fn random_xid(rng: &mut Rng) -> u32 {
    rng.choice([31, 48, 79, 94, 94, 95, 119]).unwrap()
}

pub fn random_crash(rng: &mut Rng) -> Crash {
    if rng.bool() {
        Crash::Kill
    } else {
        Crash::PowerLoss(rng.u64(..1000))
    }
}

pub fn random_volume(rng: &mut Rng) -> DiskVolume {
    rng.choice([DiskVolume::Etc, DiskVolume::Var, DiskVolume::Run])
        .unwrap()
}

pub fn random_interruption_point(rng: &mut Rng) -> InterruptionPoint {
    let on_disk = rng.bool();
    let call_limit = if on_disk {
        12
    } else {
        rng.choice([4, 60, 1500]).unwrap()
    };
    InterruptionPoint {
        changes: rng.usize(0..10).saturating_sub(2),
        calls: rng.u32(0..call_limit),
        on_disk,
    }
}

pub fn random_interruption(rng: &mut Rng, gpu: usize) -> Interruption {
    let pick = rng.usize(..1000);
    let action = match rng.u32(0..20) {
        0..7 => return Interruption::Crash(random_crash(rng)),
        7..12 => ExternalAction::NewGuest { gpu, pick },
        12 => ExternalAction::HiddenHolder { gpu, pick },
        13..16 => random_guest_action(rng),
        16 => ExternalAction::NovaCreates { gpu, pick },
        17 => ExternalAction::RemoveVgpu { gpu, pick },
        18 => ExternalAction::ReloadDriver,
        _ => ExternalAction::FillDisk(random_volume(rng)),
    };
    Interruption::External(action)
}

pub fn random_host_fault(rng: &mut Rng, gpu: usize) -> HostFault {
    match rng.u32(0..24) {
        0 | 1 => HostFault::InterruptSriovManage(rng.u32(1..8)),
        2 => HostFault::WedgeVf {
            gpu,
            vf: rng.u16(0..4),
        },
        3 => HostFault::NvmlClient { gpu },
        4 => HostFault::NoNvml,
        5 => HostFault::NoManager,
        6 | 7 => HostFault::NoSriov,
        _ => {
            // The operation is drawn even if it is not used, so that each seed keeps its scenario.
            let drawn = rng.choice(SimDriverOperation::value_variants()).copied();
            let operation = if rng.u32(0..3) == 0 { drawn } else { None };
            let effects = [
                FaultEffect::Fail,
                FaultEffect::Fail,
                FaultEffect::Ignore,
                FaultEffect::Ignore,
                FaultEffect::Hang,
            ];
            HostFault::Driver {
                effect: rng.choice(effects).unwrap(),
                operation,
                gpu,
                after: rng.u32(0..if operation.is_some() { 2 } else { 10 }),
                times: rng
                    .choice([Some(1), Some(1), Some(1), Some(3), None])
                    .unwrap(),
            }
        }
    }
}

pub fn random_boot_fault(rng: &mut Rng) -> BootFault {
    let seconds = rng.choice([5, 60, 400]).unwrap();
    let driver = BootFault::LateDriver { seconds };
    let types = BootFault::LateTypes { seconds };
    rng.choice([
        driver,
        types,
        types,
        BootFault::NoIommu,
        BootFault::WrongDriver,
        BootFault::Nouveau,
        BootFault::LateMount,
    ])
    .unwrap()
}
