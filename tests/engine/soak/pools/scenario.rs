//! The events of a scenario about pools, their generator, and how the harness applies them. As in the other
//! scenarios, a `pick` is taken modulo the number of things to pick from.

use std::time::Duration;

use fastrand::Rng;
use vgpuctl_agent::pool::partitions::{self, RequestedDevices};
use vgpuctl_agent::pool::{DeviceRequirements, PoolInventory, requests};
use vgpuctl_agent::service::EngineAction;
use vgpuctl_core::model::{DeviceRef, ObjectName};
use vgpuctl_sim::{
    CARD_MODELS, DriverBranch, PLAIN_VF_MODEL, SimDriverInterface, SimState, SimWorkload,
};

use super::{PoolHarness, user};
use crate::SimTestRig;
use crate::random_layouts::DRIVER_VARIANTS;
use crate::soak::damage::FileDamage;
use crate::soak::events::{
    self, BootFault, Crash, ExternalAction, HostFault, Interruption, InterruptionPoint,
    MANAGED_GPUS,
};
use crate::soak::runner::{ScenarioHarness, ScenarioTrace};
use crate::soak::violation::CheckResult;

/// This is the longest that the daemon backs off from a GPU, plus the time for a device to settle after that.
pub const SECONDS_TO_RECOVER: u64 = 15 * 60 + 360;

/// The cards, the driver and the pool's settings for one scenario about pools.
#[derive(Debug)]
pub struct PoolSetup {
    models: [&'static str; MANAGED_GPUS],
    driver: (SimDriverInterface, DriverBranch),
    pool_keys: String,
    stop_deletes_guests: bool,
    is_calm: bool,
}

/// One step of a scenario about pools.
#[derive(Clone, Copy, Debug)]
pub enum PoolEvent {
    Submit {
        by: u32,
        type_index: usize,
        size: u32,
        priority: u32,
        seconds: u64,
        idle_seconds: Option<u64>,
        evicts: bool,
        requeues: bool,
    },
    Book {
        by: u32,
        type_index: usize,
        size: u32,
        priority: u32,
        from_seconds: u64,
        seconds: u64,
    },
    Extend {
        pick: usize,
        seconds: u64,
    },
    SetPriority {
        pick: usize,
        priority: u32,
    },
    Release {
        pick: usize,
        by: u32,
    },
    Create {
        by: u32,
        type_index: usize,
        size: u32,
        relocatable: bool,
    },
    Reset {
        pick: usize,
    },
    Remove {
        pick: usize,
        force: bool,
    },
    External(ExternalAction),
    Load {
        pick: usize,
        percent: u8,
    },
    Xid {
        gpu: usize,
        pick: usize,
        code: u32,
    },
    NotifyDaemon,
    Pause(bool),
    Wait {
        seconds: u64,
    },
    Reboot(Option<BootFault>),
    Crash(Crash),
    /// One stored file is damaged, and the daemon finds it as it runs or after a restart.
    DamageFile {
        pick: usize,
        damage: FileDamage,
        restarts: bool,
    },
    StepClock {
        seconds: u64,
        is_back: bool,
    },
    Fault(HostFault),
    ScheduleInterruption(InterruptionPoint, Interruption),
    /// Every fault and quarantine ends.
    ClearFaults,
    /// Every fault ends and everybody gives everything back. Nothing may be left afterwards.
    ReleaseAll,
}

/// Generates an event in which one stored file is damaged, or the clock jumps.
pub fn random_damage_or_clock_jump(rng: &mut Rng) -> PoolEvent {
    if rng.bool() {
        PoolEvent::DamageFile {
            pick: rng.usize(..1000),
            damage: FileDamage::random(rng),
            restarts: rng.bool(),
        }
    } else {
        PoolEvent::StepClock {
            seconds: rng.choice([2, 100, 10_000, 1_000_000]).unwrap(),
            is_back: rng.bool(),
        }
    }
}

fn random_event_group(rng: &mut Rng) -> Vec<PoolEvent> {
    let gpu = rng.usize(..MANAGED_GPUS);
    let pick = rng.usize(..1000);
    let by = rng.u32(0..4);
    // There are few vGPU types, so that requests compete.
    let type_index = rng.usize(..6);
    let size = rng.choice([1, 1, 1, 2, 3]).unwrap();
    let priority = rng.choice([1, 50, 101, 101, 201, 300]).unwrap();
    let work = match rng.u32(0..108) {
        100.. => return vec![random_damage_or_clock_jump(rng)],
        0..32 => PoolEvent::Submit {
            by,
            type_index,
            size,
            priority,
            seconds: rng.choice([20, 200, 3000, 30_000]).unwrap(),
            idle_seconds: (rng.u32(0..4) == 0).then_some(60),
            evicts: rng.bool(),
            requeues: rng.bool(),
        },
        32..35 => PoolEvent::SetPriority { pick, priority },
        35..41 => PoolEvent::Release {
            pick,
            by: by.max(rng.u32(0..4)),
        },
        41..46 => PoolEvent::Create {
            by,
            type_index,
            size,
            relocatable: rng.bool(),
        },
        46..49 => PoolEvent::Reset { pick },
        49..55 => PoolEvent::Remove {
            pick,
            force: rng.bool(),
        },
        55..59 => PoolEvent::External(ExternalAction::RemoveVgpu { gpu, pick }),
        59..60 => PoolEvent::External(ExternalAction::ReloadDriver),
        60..62 => PoolEvent::Xid {
            gpu,
            pick,
            code: events::random_xid(rng),
        },
        62..64 => PoolEvent::Reboot((rng.u32(0..3) == 0).then(|| events::random_boot_fault(rng))),
        64..66 => PoolEvent::Crash(events::random_crash(rng)),
        66..75 => {
            let mut events = vec![PoolEvent::External(ExternalAction::NewGuest { gpu, pick })];
            if rng.bool() {
                events.push(PoolEvent::Load {
                    pick,
                    percent: rng.choice([0, 5, 6, 80]).unwrap(),
                });
            }
            return events;
        }
        75..81 => return vec![PoolEvent::External(events::random_guest_action(rng))],
        81..84 => return vec![PoolEvent::Pause(rng.u32(0..4) == 0)],
        84..96 => {
            return vec![PoolEvent::Wait {
                seconds: rng.choice([1, 10, 70, 130, 400]).unwrap(),
            }];
        }
        _ => return vec![PoolEvent::ClearFaults],
    };
    let mut events = Vec::new();
    if rng.u32(0..10) == 0 {
        events.push(PoolEvent::Fault(events::random_host_fault(rng, gpu)));
    }
    while rng.u32(0..5) == 0 {
        events.push(PoolEvent::ScheduleInterruption(
            events::random_interruption_point(rng),
            events::random_interruption(rng, gpu),
        ));
    }
    events.push(work);
    if rng.u32(0..5) > 0 {
        events.push(PoolEvent::NotifyDaemon);
    }
    events
}

fn random_booking_or_extension(rng: &mut Rng) -> PoolEvent {
    if rng.u32(0..3) == 0 {
        return PoolEvent::Extend {
            pick: rng.usize(..1000),
            seconds: rng.choice([10, 200, 3000]).unwrap(),
        };
    }
    PoolEvent::Book {
        by: rng.u32(0..4),
        type_index: rng.usize(..6),
        size: rng.choice([1, 1, 1, 2, 3]).unwrap(),
        priority: rng.choice([1, 101, 300]).unwrap(),
        from_seconds: rng.choice([0, 100, 500, 1000, 2500, 5000]).unwrap(),
        seconds: rng.choice([20, 200, 3000]).unwrap(),
    }
}

/// Generates what users do, and the passing of time.
fn random_calm_events(rng: &mut Rng) -> Vec<PoolEvent> {
    if rng.u32(0..5) == 0 {
        return vec![PoolEvent::Wait {
            seconds: rng.choice([10, 130, 400, 1500]).unwrap(),
        }];
    }
    let mut events = random_event_group(rng);
    events.retain_mut(|event| match event {
        PoolEvent::Submit { seconds, .. } => {
            *seconds = (*seconds).min(3000);
            true
        }
        PoolEvent::SetPriority { .. }
        | PoolEvent::Release { .. }
        | PoolEvent::Create { .. }
        | PoolEvent::Remove { .. }
        | PoolEvent::Crash(Crash::Kill) => true,
        _ => false,
    });
    events
}

impl ScenarioHarness for PoolHarness {
    type Setup = PoolSetup;
    type Event = PoolEvent;

    fn generate(seed: u64, length: usize) -> (PoolSetup, Vec<PoolEvent>) {
        let rng = &mut Rng::with_seed(seed);
        let model = rng.choice(CARD_MODELS).unwrap();
        let models = [
            model,
            if rng.bool() {
                model
            } else {
                rng.choice(CARD_MODELS).unwrap()
            },
        ];
        let quota = rng
            .choice(["", "", "devices = 3", "memory_gb = 60, requests = 4"])
            .unwrap();
        let grace = rng.choice([0, 30, 300]).unwrap();
        let resets = rng.u32(0..3);
        let pool_keys =
            format!("quota = {{ {quota} }}\ngrace = {grace}\nmax_auto_resets = {resets}");
        let mut setup = PoolSetup {
            models,
            driver: rng.choice(DRIVER_VARIANTS).unwrap(),
            pool_keys,
            stop_deletes_guests: rng.u32(0..4) > 0,
            is_calm: seed % 3 == 1,
        };
        match seed % 8 {
            5 => setup.models[0] = PLAIN_VF_MODEL,
            6 => setup.pool_keys = format!("passthrough = true\ngrace = {grace}"),
            7 => {
                setup.models = ["rtx-pro-6000"; MANAGED_GPUS];
                setup.driver.1 = DriverBranch::R580;
                setup.pool_keys += "\ntypes = ['DC-1-6Q', 'DC-1-8Q', 'DC-1-12Q', 'DC-1-24Q', 'DC-2-16Q', 'DC-2-24Q', 'DC-4-48Q']";
            }
            _ => {}
        }
        // The scheduler has a shorter path for a pool with no booking, so a third of the scenarios have none.
        let next_events = || match seed % 3 {
            0 | 1 if rng.u32(0..4) == 0 => vec![random_booking_or_extension(rng)],
            1 => random_calm_events(rng),
            _ => random_event_group(rng),
        };
        let mut events: Vec<PoolEvent> = std::iter::repeat_with(next_events)
            .flatten()
            .take(length - 1)
            .collect();
        events.push(PoolEvent::ReleaseAll);
        (setup, events)
    }

    fn new(setup: &PoolSetup) -> Self {
        let (interface, branch) = setup.driver;
        let rig = SimTestRig::new(&setup.models, interface, branch);
        let mut harness = Self::with_pool(rig, &setup.pool_keys);
        harness.stop_deletes_guests = setup.stop_deletes_guests;
        harness.is_calm = setup.is_calm;
        harness
    }

    fn run_events(&mut self, events: &[PoolEvent]) -> CheckResult {
        self.start()?;
        for event in events {
            self.trace.log.push(format!("{event:?}"));
            self.count("events");
            self.apply_event(*event)?;
            self.check_usage()?;
        }
        Ok(())
    }

    fn finish_trace(&mut self) -> ScenarioTrace {
        self.drain_log();
        let dir = self.rig.host.root.dir().to_str().unwrap();
        for line in &mut self.trace.log {
            *line = line.replace(dir, "");
        }
        std::mem::take(&mut self.trace)
    }
}

pub fn choose<T>(items: impl IntoIterator<Item = T>, pick: usize) -> Option<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    Some(items.swap_remove(pick.checked_rem(items.len())?))
}

impl PoolHarness {
    /// Returns one of six vGPU types that are spread over all that the pool offers.
    fn type_name(&self, type_index: usize) -> Option<String> {
        let snapshot = self.snapshot();
        let inventory = PoolInventory::of(
            snapshot.context.pools.first()?,
            &snapshot.state,
            &snapshot.context,
        );
        let names: Vec<String> = inventory
            .offered_types()
            .map(|vgpu_type| vgpu_type.name.clone())
            .collect();
        names.get(type_index * names.len() / 6 + 1).cloned()
    }

    pub(super) fn apply_event(&mut self, event: PoolEvent) -> CheckResult {
        let state = self.snapshot().state;
        let open_request = |pick| {
            choose(
                state
                    .requests
                    .values()
                    .filter(|request| request.ended.is_none()),
                pick,
            )
            .map_or(0, |request| request.id)
        };
        let partition_name = |pick| {
            choose(state.partitions.keys().cloned(), pick).unwrap_or(ObjectName::of_request(0))
        };
        match event {
            PoolEvent::Submit {
                by,
                type_index,
                size,
                priority,
                seconds,
                idle_seconds,
                evicts,
                requeues,
            } => {
                let spec = requests::RequestSpec {
                    size: Some(size),
                    type_name: self.type_name(type_index),
                    priority: Some(priority),
                    duration: Some(Duration::from_secs(seconds)),
                    idle_timeout: idle_seconds.map(Duration::from_secs),
                    may_evict: Some(evicts),
                    requeue_on_failure: Some(requeues),
                    ..Default::default()
                };
                _ = self.submit(by, &spec);
            }
            PoolEvent::Book {
                by,
                type_index,
                size,
                priority,
                from_seconds,
                seconds,
            } => {
                return self.keeping_promises("bookings", |harness| {
                    let spec = requests::RequestSpec {
                        size: Some(size),
                        type_name: harness.type_name(type_index),
                        priority: Some(priority),
                        duration: Some(Duration::from_secs(seconds)),
                        start_at: Some(harness.after(from_seconds)),
                        ..Default::default()
                    };
                    harness.submit(by, &spec).is_ok()
                });
            }
            PoolEvent::Extend { pick, seconds } => {
                let id =
                    choose(state.requests.with_devices(), pick).map_or(0, |request| request.id);
                return self.keeping_promises("extensions", |harness| {
                    harness.extend(3, id, seconds).is_ok()
                });
            }
            PoolEvent::SetPriority { pick, priority } => {
                _ = self.edit_state(|state, context, _, _| {
                    requests::set_priority(state, context, &user(3), open_request(pick), priority)
                })
            }
            PoolEvent::Release { pick, by } => {
                _ = self.edit_state(|state, context, now, _| {
                    requests::release(state, context, now, &user(by), open_request(pick))
                })
            }
            PoolEvent::Create {
                by,
                type_index,
                size,
                relocatable,
            } => {
                let name = format!("p{}", self.trace.counters["events"])
                    .parse()
                    .unwrap();
                let devices = RequestedDevices::Matching(DeviceRequirements {
                    size,
                    type_name: self.type_name(type_index),
                    ..DeviceRequirements::default()
                });
                _ = self.create_partition(
                    by,
                    &partitions::PartitionSpec {
                        name,
                        pool: None,
                        devices,
                        groups: 1,
                        auto_reset: true,
                        relocatable,
                    },
                );
            }
            PoolEvent::Reset { pick } => {
                _ = self.edit_state(|state, context, _, users| {
                    partitions::reset(
                        state,
                        context,
                        users,
                        &user(3),
                        &partition_name(pick),
                        false,
                    )
                })
            }
            PoolEvent::Remove { pick, force } => {
                _ = self.edit_state(|state, context, _, users| {
                    partitions::remove(
                        state,
                        context,
                        users,
                        &user(3),
                        &partition_name(pick),
                        force,
                    )
                })
            }
            PoolEvent::External(action) => {
                self.rig
                    .edit_sim(|state| self.environment.lock().perform(action, state));
            }
            PoolEvent::Load { pick, percent } => {
                let guest = self.environment.lock().pick_guest(pick);
                let work = SimWorkload {
                    percent,
                    framebuffer_mib: 100,
                    licensed: true,
                };
                _ = self
                    .rig
                    .edit_sim(|state| state.set_guest_workload(&guest.unwrap_or_default(), work));
            }
            PoolEvent::Xid { gpu, pick, code } => self.rig.edit_sim(|state| {
                let instances = state.gpus[&self.gpus[gpu]]
                    .instances
                    .iter()
                    .map(|instance| Some(instance.id));
                let instance = choose(instances.chain([None]), pick).flatten();
                if state.card_at(self.gpus[gpu]).id.is_nvidia() {
                    state.report_xid(self.gpus[gpu], instance, code);
                }
            }),
            PoolEvent::NotifyDaemon => return self.notify_daemon(),
            PoolEvent::Pause(is_on) => {
                _ = vgpuctl_agent::reconcile::set_paused(&self.rig.host, is_on, &|_| {});
                self.run(|engine| {
                    engine.handle_action(EngineAction::Recheck(
                        tokio::sync::mpsc::unbounded_channel().0,
                    ))
                })?;
            }
            PoolEvent::Wait { seconds } => return self.wait(seconds),
            PoolEvent::Reboot(fault) => {
                self.environment.lock().disk.write_back();
                return self.boot(fault);
            }
            PoolEvent::Crash(crash) => return self.recover_from(crash),
            // A second fault before the first is repaired may cost something, and so may a reboot right after a jump.
            PoolEvent::DamageFile { .. } | PoolEvent::StepClock { .. }
                if !self.environment.lock().has_no_pending_fault() => {}
            PoolEvent::DamageFile {
                pick,
                damage,
                restarts,
            } => {
                self.notify_daemon()?;
                self.environment.lock().disk.write_back();
                let path =
                    damage.apply_to_picked_file(&self.rig.host.root, pick, &mut self.older_files);
                self.trace.log.push(format!("    {path:?}"));
                self.count("damaged files");
                if restarts {
                    self.start()?;
                }
                self.notify_daemon()?;
                return self.check_files_repaired();
            }
            PoolEvent::StepClock { seconds, is_back } => {
                self.count("jumps of the clock");
                self.notify_daemon()?;
                self.rig
                    .edit_sim(|state| state.step_clock(Duration::from_secs(seconds), is_back));
                self.notify_daemon()?;
                if is_back && self.has_rebooted {
                    return self.accept_refund(Duration::from_secs(seconds));
                }
            }
            PoolEvent::Fault(fault) => self
                .rig
                .edit_sim(|state| self.environment.lock().inject(fault, state)),
            PoolEvent::ScheduleInterruption(point, interruption) => self
                .environment
                .lock()
                .scheduled_interruptions
                .push((point, interruption)),
            PoolEvent::ClearFaults => return self.clear_faults(),
            PoolEvent::ReleaseAll => return self.release_all(),
        }
        Ok(())
    }

    pub(super) fn clear_faults(&mut self) -> CheckResult {
        self.rig.edit_sim(|state| {
            SimState::clear_faults(state);
            state.mount_guests(&self.rig.host.root).unwrap();
            state.stop_processes(|process| process.client_of.is_some() && !process.cuda);
        });
        self.environment.lock().clear_faults();
        self.apply_event(PoolEvent::Pause(false))?;
        self.wait(0)?;
        // The daemon could not cure a GPU, so the operator does.
        let has_failed_gpu = self
            .snapshot()
            .context
            .report
            .gpus
            .iter()
            .any(|gpu_report| gpu_report.observed.health.is_failed());
        if has_failed_gpu {
            self.apply_event(PoolEvent::Reboot(None))?;
        }
        for gpu in self.gpus.clone() {
            _ = self.edit_state(|state, _, _, _| {
                partitions::unquarantine(state, &user(3), DeviceRef::Pci(gpu))
                    .map_err(|problem| vec![problem])
            });
        }
        self.wait(0)
    }

    fn release_all(&mut self) -> CheckResult {
        self.clear_faults()?;
        for gpu in 0..MANAGED_GPUS {
            self.apply_event(PoolEvent::External(ExternalAction::EvacuateGpu { gpu }))?;
        }
        self.wait(SECONDS_TO_RECOVER)?;
        self.check_at_rest()?;
        let state = self.snapshot().state;
        for id in state.requests.values().map(|request| &request.id) {
            self.edit_state(|state, context, now, _| {
                requests::release(state, context, now, &user(3), *id)
            })
            .unwrap();
        }
        for name in state
            .partitions
            .keys()
            .filter(|name| !name.is_of_a_request())
        {
            self.edit_state(|state, context, _, users| {
                partitions::remove(state, context, users, &user(3), name, false)
            })
            .unwrap();
        }
        self.wait(SECONDS_TO_RECOVER)?;
        self.check_empty()
    }
}

#[test]
fn a_history_that_is_emptied_before_the_first_request_leaves_no_doubt() {
    let (setup, _) = PoolHarness::generate(429, 1);
    let damage = PoolEvent::DamageFile {
        pick: 13,
        damage: FileDamage::Empty,
        restarts: false,
    };
    let (trace, violation) = crate::soak::runner::run_scenario::<PoolHarness>(&setup, &[damage]);
    assert!(trace.log.iter().any(|line| line.contains("vgpuctl.db")));
    assert_eq!(violation.map(|violation| violation.invariant), None);
}
