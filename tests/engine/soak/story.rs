//! What can happen to a host. An event says which guest or device it means by a number that is taken
//! modulo their count, so a story stays a story whichever events are left out of it.

use clap::ValueEnum;
use fastrand::Rng;
use vgpuctl_sim::{CARD_MODELS, DriverBranch, DriverInterface, DriverOperation, FaultEffect};

use super::disk::Volume;
use crate::wishes::DRIVERS;

/// The config selects the first two GPUs, and never the third.
pub const MANAGED: usize = 2;

#[derive(Clone, Debug)]
pub struct Setting {
    pub models: [&'static str; MANAGED + 1],
    pub driver: (DriverInterface, DriverBranch),
    pub nova: bool,
    pub finish_blocked: bool,
    pub lying_disk: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// The file changes, and is not read yet.
    Edit(Edit),
    Reload,
    ApplyGpu(usize),
    Reset(usize),
    Pause,
    Resume,
    /// One stored file is damaged, and the daemon finds it as it runs or after a restart.
    Damage {
        pick: usize,
        damage: super::damage::Damage,
        restarts: bool,
    },
    Outsider(Deed),
    /// udev has told the daemon of what happened.
    Notice,
    StartCuda {
        gpu: usize,
        pick: usize,
    },
    Wait {
        seconds: u64,
    },
    Reboot(Option<BootTrouble>),
    Blow(Blow),
    Fault(Trouble),
    Xid {
        gpu: usize,
        code: u32,
    },
    /// It comes in the middle of a run.
    Ambush(Moment, Surprise),
    /// Every fault ends, and the host must converge.
    Calm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    Layout {
        gpu: usize,
        seed: u64,
    },
    /// Another layout, with UUIDs of the operator's if it names VFs.
    LayoutWithUuids {
        gpu: usize,
        seed: u64,
    },
    UnknownType {
        gpu: usize,
    },
    Drop {
        gpu: usize,
    },
    Typo,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deed {
    NewGuest {
        gpu: usize,
        pick: usize,
    },
    /// A process that `/proc` cannot tie to its device.
    HiddenHolder {
        gpu: usize,
        pick: usize,
    },
    StartGuest(usize),
    StopGuest(usize),
    SnapshotGuest(usize),
    DeleteGuest(usize),
    /// Its guests are deleted, and its processes end.
    Evacuate {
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
    /// On whichever share has a CDI file. If it `works`, it runs CUDA.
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
    FillDisk(Volume),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    Kill,
    /// The number decides what had reached the disk.
    PowerLoss(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Surprise {
    Outsider(Deed),
    Blow(Blow),
}

/// After so many changes to GPUs, and then so many calls: to the disk, or else to the kernel and NVML.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moment {
    pub changes: usize,
    pub calls: u32,
    pub on_disk: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Driver {
        effect: FaultEffect,
        operation: Option<DriverOperation>,
        gpu: usize,
        after: u32,
        times: Option<u32>,
    },
    /// So many runs of `sriov-manage` die halfway.
    Strand(u32),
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BootTrouble {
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

pub fn invent(seed: u64, length: usize) -> (Setting, Vec<Event>) {
    let rng = &mut Rng::with_seed(seed);
    let mut model = || rng.choice(CARD_MODELS).unwrap();
    let setting = Setting {
        models: [model(), model(), "t4"],
        driver: rng.choice(DRIVERS).unwrap(),
        nova: rng.u32(0..3) == 0,
        finish_blocked: rng.u32(0..3) > 0,
        lying_disk: false,
    };
    let mut events: Vec<Event> = (0..MANAGED)
        .map(|gpu| {
            Event::Edit(Edit::Layout {
                gpu,
                seed: rng.u64(..1000),
            })
        })
        .collect();
    events.push(Event::Reload);
    while events.len() < length {
        events.extend(scene(rng));
    }
    events.truncate(length - 1);
    events.push(Event::Calm);
    (setting, events)
}

/// A few events that belong together, so that most faults and ambushes meet a run with work to do.
fn scene(rng: &mut Rng) -> Vec<Event> {
    let (gpu, pick) = (rng.usize(..MANAGED), rng.usize(..1000));
    let noticed = |deed, rng: &mut Rng| {
        [Event::Outsider(deed)]
            .into_iter()
            .chain((rng.u32(0..5) > 0).then_some(Event::Notice))
            .collect()
    };
    let work: Vec<Event> = match rng.u32(0..100) {
        0..28 => {
            let ask = rng
                .choice([
                    Event::Reload,
                    Event::Reload,
                    Event::Reload,
                    Event::ApplyGpu(gpu),
                ])
                .unwrap();
            [Event::Edit(edit(rng, gpu))]
                .into_iter()
                .chain((rng.u32(0..8) > 0).then_some(ask))
                .collect()
        }
        28..33 => vec![Event::Reboot(
            (rng.u32(0..3) == 0).then(|| boot_trouble(rng)),
        )],
        33..37 => vec![Event::Blow(blow(rng))],
        37..43 => noticed(Deed::RemoveVgpu { gpu, pick }, rng),
        43..46 => noticed(Deed::ReloadDriver, rng),
        46..48 => vec![Event::Reset(gpu)],
        48..53 => {
            // The newest device of a GPU has the number 0.
            let guest = rng
                .bool()
                .then_some(Event::Outsider(Deed::NewGuest { gpu, pick: 0 }));
            return [Event::Outsider(Deed::NovaCreates { gpu, pick })]
                .into_iter()
                .chain(guest)
                .chain([Event::Notice])
                .collect();
        }
        53..55 => vec![
            Event::Xid {
                gpu,
                code: xid(rng),
            },
            Event::Notice,
        ],
        55..57 => vec![
            Event::Edit(edit(rng, gpu)),
            Event::Reboot(Some(BootTrouble::LateMount)),
        ],
        57..77 => return vec![Event::Outsider(guests(rng))],
        77..78 => return vec![Event::StartCuda { gpu, pick }],
        78..79 => return vec![Event::Pause],
        79..81 => return vec![Event::Resume],
        90..93 => {
            return vec![Event::Damage {
                pick,
                damage: super::damage::Damage::any(rng),
                restarts: rng.bool(),
            }];
        }
        81..90 => {
            return vec![Event::Wait {
                seconds: rng.choice([1, 10, 100, 130, 700]).unwrap(),
            }];
        }
        _ => return vec![Event::Calm],
    };
    let mut before = Vec::new();
    before.extend((rng.u32(0..4) == 0).then(|| Event::Fault(trouble(rng, gpu))));
    before.extend((rng.u32(0..20) == 0).then(|| Event::Outsider(Deed::FillDisk(volume(rng)))));
    while rng.u32(0..3) == 0 {
        before.push(Event::Ambush(moment(rng), surprise(rng, gpu)));
    }
    [before, work].concat()
}

fn edit(rng: &mut Rng, gpu: usize) -> Edit {
    let seed = rng.u64(..1000);
    match rng.u32(0..16) {
        0 => Edit::Typo,
        1 => Edit::Drop { gpu },
        2 => Edit::UnknownType { gpu },
        3..6 => Edit::LayoutWithUuids { gpu, seed },
        _ => Edit::Layout { gpu, seed },
    }
}

pub fn guests(rng: &mut Rng) -> Deed {
    let (gpu, pick) = (rng.usize(..MANAGED), rng.usize(..1000));
    match rng.u32(0..20) {
        0..6 => Deed::NewGuest { gpu, pick },
        6 => Deed::HiddenHolder { gpu, pick },
        7..9 => Deed::StartGuest(pick),
        9..12 => Deed::StopGuest(pick),
        12..15 => Deed::DeleteGuest(pick),
        15 => Deed::SnapshotGuest(pick),
        _ => Deed::Evacuate { gpu },
    }
}

/// 31 and 94 are an application's fault, 79 needs a reboot, and the others need a reset.
pub fn xid(rng: &mut Rng) -> u32 {
    rng.choice([31, 48, 79, 94, 94, 95, 119]).unwrap()
}

pub fn blow(rng: &mut Rng) -> Blow {
    if rng.bool() {
        Blow::Kill
    } else {
        Blow::PowerLoss(rng.u64(..1000))
    }
}

fn volume(rng: &mut Rng) -> Volume {
    rng.choice([Volume::Etc, Volume::Var, Volume::Run]).unwrap()
}

pub fn moment(rng: &mut Rng) -> Moment {
    let on_disk = rng.bool();
    let most = if on_disk {
        12
    } else {
        rng.choice([4, 60, 1500]).unwrap()
    };
    Moment {
        changes: rng.usize(0..10).saturating_sub(2),
        calls: rng.u32(0..most),
        on_disk,
    }
}

pub fn surprise(rng: &mut Rng, gpu: usize) -> Surprise {
    let pick = rng.usize(..1000);
    Surprise::Outsider(match rng.u32(0..20) {
        0..7 => return Surprise::Blow(blow(rng)),
        7..12 => Deed::NewGuest { gpu, pick },
        12 => Deed::HiddenHolder { gpu, pick },
        13..16 => guests(rng),
        16 => Deed::NovaCreates { gpu, pick },
        17 => Deed::RemoveVgpu { gpu, pick },
        18 => Deed::ReloadDriver,
        _ => Deed::FillDisk(volume(rng)),
    })
}

pub fn trouble(rng: &mut Rng, gpu: usize) -> Trouble {
    match rng.u32(0..24) {
        0 | 1 => Trouble::Strand(rng.u32(1..8)),
        2 => Trouble::WedgeVf {
            gpu,
            vf: rng.u16(0..4),
        },
        3 => Trouble::NvmlClient { gpu },
        4 => Trouble::NoNvml,
        5 => Trouble::NoManager,
        6 | 7 => Trouble::NoSriov,
        _ => {
            let operation = rng
                .choice(DriverOperation::value_variants())
                .copied()
                .filter(|_| rng.u32(0..3) == 0);
            let effects = [
                FaultEffect::Fail,
                FaultEffect::Fail,
                FaultEffect::Ignore,
                FaultEffect::Ignore,
                FaultEffect::Hang,
            ];
            Trouble::Driver {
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

pub fn boot_trouble(rng: &mut Rng) -> BootTrouble {
    let seconds = rng.choice([5, 60, 400]).unwrap();
    let (driver, types) = (
        BootTrouble::LateDriver { seconds },
        BootTrouble::LateTypes { seconds },
    );
    rng.choice([
        driver,
        types,
        types,
        BootTrouble::NoIommu,
        BootTrouble::WrongDriver,
        BootTrouble::Nouveau,
        BootTrouble::LateMount,
    ])
    .unwrap()
}
