//! The events of a scenario about definitions, and the generator that draws them from a seed.

use fastrand::Rng;
use vgpuctl_sim::{CARD_MODELS, DriverBranch, SimDriverInterface};

use crate::random_layouts::DRIVER_VARIANTS;
use crate::soak::damage::FileDamage;
use crate::soak::events::{
    BootFault, Crash, ExternalAction, HostFault, Interruption, InterruptionPoint, MANAGED_GPUS,
    random_boot_fault, random_crash, random_guest_action, random_host_fault, random_interruption,
    random_interruption_point, random_volume, random_xid,
};

/// The cards, the driver and the daemon's settings for one scenario about definitions.
#[derive(Clone, Debug)]
pub struct DefinitionSetup {
    pub models: [&'static str; MANAGED_GPUS + 1],
    pub driver: (SimDriverInterface, DriverBranch),
    pub nova: bool,
    pub finish_blocked: bool,
    pub disk_ignores_sync: bool,
}

/// One step of a scenario about definitions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DefinitionEvent {
    /// The config file changes, and the daemon does not read it yet.
    EditConfig(ConfigEdit),
    Reload,
    ApplyGpu(usize),
    Reset(usize),
    Pause,
    Resume,
    /// One stored file is damaged, and the daemon finds it as it runs or after a restart.
    DamageFile {
        pick: usize,
        damage: FileDamage,
        restarts: bool,
    },
    External(ExternalAction),
    /// udev has told the daemon of what happened.
    NotifyDaemon,
    StartCuda {
        gpu: usize,
        pick: usize,
    },
    Wait {
        seconds: u64,
    },
    Reboot(Option<BootFault>),
    Crash(Crash),
    Fault(HostFault),
    Xid {
        gpu: usize,
        code: u32,
    },
    /// An interruption is scheduled for the middle of a later run.
    ScheduleInterruption(InterruptionPoint, Interruption),
    /// Every fault ends, and the host must converge.
    ClearFaults,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConfigEdit {
    Layout {
        gpu: usize,
        seed: u64,
    },
    /// The GPU gets another layout, with UUIDs of the operator's if it names VFs.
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

pub fn generate(seed: u64, length: usize) -> (DefinitionSetup, Vec<DefinitionEvent>) {
    let rng = &mut Rng::with_seed(seed);
    let mut model = || rng.choice(CARD_MODELS).unwrap();
    let setup = DefinitionSetup {
        models: [model(), model(), "t4"],
        driver: rng.choice(DRIVER_VARIANTS).unwrap(),
        nova: rng.u32(0..3) == 0,
        finish_blocked: rng.u32(0..3) > 0,
        disk_ignores_sync: false,
    };
    let mut events: Vec<DefinitionEvent> = (0..MANAGED_GPUS)
        .map(|gpu| {
            DefinitionEvent::EditConfig(ConfigEdit::Layout {
                gpu,
                seed: rng.u64(..1000),
            })
        })
        .collect();
    events.push(DefinitionEvent::Reload);
    while events.len() < length {
        events.extend(random_event_group(rng));
    }
    events.truncate(length - 1);
    events.push(DefinitionEvent::ClearFaults);
    (setup, events)
}

/// Generates a few events that belong together, so that most faults and interruptions meet a run with work to do.
fn random_event_group(rng: &mut Rng) -> Vec<DefinitionEvent> {
    let gpu = rng.usize(..MANAGED_GPUS);
    let pick = rng.usize(..1000);
    let with_notification = |action, rng: &mut Rng| {
        let mut events = vec![DefinitionEvent::External(action)];
        if rng.u32(0..5) > 0 {
            events.push(DefinitionEvent::NotifyDaemon);
        }
        events
    };
    let work: Vec<DefinitionEvent> = match rng.u32(0..100) {
        0..28 => {
            let request = rng
                .choice([
                    DefinitionEvent::Reload,
                    DefinitionEvent::Reload,
                    DefinitionEvent::Reload,
                    DefinitionEvent::ApplyGpu(gpu),
                ])
                .unwrap();
            let mut events = vec![DefinitionEvent::EditConfig(random_edit(rng, gpu))];
            if rng.u32(0..8) > 0 {
                events.push(request);
            }
            events
        }
        28..33 => vec![DefinitionEvent::Reboot(
            (rng.u32(0..3) == 0).then(|| random_boot_fault(rng)),
        )],
        33..37 => vec![DefinitionEvent::Crash(random_crash(rng))],
        37..43 => with_notification(ExternalAction::RemoveVgpu { gpu, pick }, rng),
        43..46 => with_notification(ExternalAction::ReloadDriver, rng),
        46..48 => vec![DefinitionEvent::Reset(gpu)],
        48..53 => {
            let mut events = vec![DefinitionEvent::External(ExternalAction::NovaCreates {
                gpu,
                pick,
            })];
            if rng.bool() {
                // The newest device of a GPU has the number 0.
                events.push(DefinitionEvent::External(ExternalAction::NewGuest {
                    gpu,
                    pick: 0,
                }));
            }
            events.push(DefinitionEvent::NotifyDaemon);
            return events;
        }
        53..55 => vec![
            DefinitionEvent::Xid {
                gpu,
                code: random_xid(rng),
            },
            DefinitionEvent::NotifyDaemon,
        ],
        55..57 => vec![
            DefinitionEvent::EditConfig(random_edit(rng, gpu)),
            DefinitionEvent::Reboot(Some(BootFault::LateMount)),
        ],
        57..77 => return vec![DefinitionEvent::External(random_guest_action(rng))],
        77..78 => return vec![DefinitionEvent::StartCuda { gpu, pick }],
        78..79 => return vec![DefinitionEvent::Pause],
        79..81 => return vec![DefinitionEvent::Resume],
        90..93 => {
            return vec![DefinitionEvent::DamageFile {
                pick,
                damage: FileDamage::random(rng),
                restarts: rng.bool(),
            }];
        }
        81..90 => {
            return vec![DefinitionEvent::Wait {
                seconds: rng.choice([1, 10, 100, 130, 700]).unwrap(),
            }];
        }
        _ => return vec![DefinitionEvent::ClearFaults],
    };
    let mut faults = Vec::new();
    if rng.u32(0..4) == 0 {
        faults.push(DefinitionEvent::Fault(random_host_fault(rng, gpu)));
    }
    if rng.u32(0..20) == 0 {
        faults.push(DefinitionEvent::External(ExternalAction::FillDisk(
            random_volume(rng),
        )));
    }
    while rng.u32(0..3) == 0 {
        faults.push(DefinitionEvent::ScheduleInterruption(
            random_interruption_point(rng),
            random_interruption(rng, gpu),
        ));
    }
    [faults, work].concat()
}

fn random_edit(rng: &mut Rng, gpu: usize) -> ConfigEdit {
    let seed = rng.u64(..1000);
    match rng.u32(0..16) {
        0 => ConfigEdit::Typo,
        1 => ConfigEdit::Drop { gpu },
        2 => ConfigEdit::UnknownType { gpu },
        3..6 => ConfigEdit::LayoutWithUuids { gpu, seed },
        _ => ConfigEdit::Layout { gpu, seed },
    }
}
