//! What can happen to a pool. As in the other stories, a `pick` is taken modulo whatever there is to pick from.

use std::time::Duration;

use fastrand::Rng;
use vgpuctl_agent::pool::partitions::{self, RequestedDevices};
use vgpuctl_agent::pool::{DeviceSpec, PoolInventory, requests};
use vgpuctl_agent::service::EngineAction;
use vgpuctl_core::model::{DeviceRef, ObjectName};
use vgpuctl_sim::{CARD_MODELS, DriverBranch, DriverInterface, SimState, SimWorkload};

use super::{Lab, user};
use crate::Rig;
use crate::soak::damage::Damage;
use crate::soak::promises::Verdict;
use crate::soak::story::{self, Blow, BootTrouble, Deed, MANAGED, Moment, Surprise, Trouble};
use crate::soak::teller::{Chronicle, Stage};
use crate::wishes::DRIVERS;

/// The longest that the daemon backs off from a GPU, and time for a device to settle after that.
pub const SECONDS_TO_RECOVER: u64 = 15 * 60 + 360;

#[derive(Debug)]
pub struct Setting {
    models: [&'static str; MANAGED],
    driver: (DriverInterface, DriverBranch),
    rules: String,
    detaches: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Submit {
        by: u32,
        kind: usize,
        size: u32,
        priority: u32,
        seconds: u64,
        idle: Option<u64>,
        evicts: bool,
        requeues: bool,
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
        kind: usize,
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
    Outsider(Deed),
    Load {
        pick: usize,
        percent: u8,
    },
    Xid {
        gpu: usize,
        pick: usize,
        code: u32,
    },
    Notice,
    Pause(bool),
    Wait {
        seconds: u64,
    },
    Reboot(Option<BootTrouble>),
    Blow(Blow),
    /// The daemon finds it as it runs, or after a restart.
    Damage {
        pick: usize,
        damage: Damage,
        restarts: bool,
    },
    StepClock {
        seconds: u64,
        is_back: bool,
    },
    Fault(Trouble),
    Ambush(Moment, Surprise),
    /// Every fault and quarantine ends.
    Calm,
    /// After that, everybody gives everything back, and nothing may be left.
    Close,
}

/// One stored file is damaged, or the clock jumps.
pub fn mishap(rng: &mut Rng) -> Event {
    if rng.bool() {
        Event::Damage {
            pick: rng.usize(..1000),
            damage: Damage::any(rng),
            restarts: rng.bool(),
        }
    } else {
        Event::StepClock {
            seconds: rng.choice([2, 100, 10_000, 1_000_000]).unwrap(),
            is_back: rng.bool(),
        }
    }
}

fn scene(rng: &mut Rng) -> Vec<Event> {
    let (gpu, pick, by) = (rng.usize(..MANAGED), rng.usize(..1000), rng.u32(0..4));
    // Few kinds, so that requests compete.
    let (kind, size, priority) = (
        rng.usize(..6),
        rng.choice([1, 1, 1, 2, 3]).unwrap(),
        rng.choice([1, 50, 101, 101, 201, 300]).unwrap(),
    );
    let work = match rng.u32(0..108) {
        100.. => return vec![mishap(rng)],
        0..32 => Event::Submit {
            by,
            kind,
            size,
            priority,
            seconds: rng.choice([20, 200, 3000, 30_000]).unwrap(),
            idle: (rng.u32(0..4) == 0).then_some(60),
            evicts: rng.bool(),
            requeues: rng.bool(),
        },
        32..35 => Event::SetPriority { pick, priority },
        35..41 => Event::Release {
            pick,
            by: by.max(rng.u32(0..4)),
        },
        41..46 => Event::Create {
            by,
            kind,
            size,
            relocatable: rng.bool(),
        },
        46..49 => Event::Reset { pick },
        49..55 => Event::Remove {
            pick,
            force: rng.bool(),
        },
        55..59 => Event::Outsider(Deed::RemoveVgpu { gpu, pick }),
        59..60 => Event::Outsider(Deed::ReloadDriver),
        60..62 => Event::Xid {
            gpu,
            pick,
            code: story::xid(rng),
        },
        62..64 => Event::Reboot((rng.u32(0..3) == 0).then(|| story::boot_trouble(rng))),
        64..66 => Event::Blow(story::blow(rng)),
        66..75 => {
            let load = rng.bool().then(|| Event::Load {
                pick,
                percent: rng.choice([0, 5, 6, 80]).unwrap(),
            });
            return [Event::Outsider(Deed::NewGuest { gpu, pick })]
                .into_iter()
                .chain(load)
                .collect();
        }
        75..81 => return vec![Event::Outsider(story::guests(rng))],
        81..84 => return vec![Event::Pause(rng.u32(0..4) == 0)],
        84..96 => {
            return vec![Event::Wait {
                seconds: rng.choice([1, 10, 70, 130, 400]).unwrap(),
            }];
        }
        _ => return vec![Event::Calm],
    };
    let mut events =
        Vec::from_iter((rng.u32(0..10) == 0).then(|| Event::Fault(story::trouble(rng, gpu))));
    while rng.u32(0..5) == 0 {
        events.push(Event::Ambush(story::moment(rng), story::surprise(rng, gpu)));
    }
    events.push(work);
    events.extend((rng.u32(0..5) > 0).then_some(Event::Notice));
    events
}

impl Stage for Lab {
    type Setting = Setting;
    type Event = Event;

    fn invent(seed: u64, length: usize) -> (Setting, Vec<Event>) {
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
        let (grace, resets) = (rng.choice([0, 30, 300]).unwrap(), rng.u32(0..3));
        let rules = format!("quota = {{ {quota} }}\ngrace = {grace}\nmax_auto_resets = {resets}");
        let setting = Setting {
            models,
            driver: rng.choice(DRIVERS).unwrap(),
            rules,
            detaches: rng.u32(0..4) > 0,
        };
        let mut events: Vec<Event> = std::iter::repeat_with(|| scene(rng))
            .flatten()
            .take(length - 1)
            .collect();
        events.push(Event::Close);
        (setting, events)
    }

    fn new(
        Setting {
            models,
            driver,
            rules,
            detaches,
        }: &Setting,
    ) -> Self {
        let mut lab = Self::on(Rig::new(models, driver.0, driver.1), rules);
        lab.detaches = *detaches;
        lab
    }

    fn live_through(&mut self, events: &[Event]) -> Verdict {
        self.start()?;
        events.iter().try_for_each(|event| {
            self.chronicle.log.push(format!("{event:?}"));
            self.count("events");
            self.happen(*event)
        })
    }

    fn chronicle(&mut self) -> Chronicle {
        self.drain_log();
        let dir = self.rig.host.root.dir().to_str().unwrap();
        self.chronicle
            .log
            .iter_mut()
            .for_each(|line| *line = line.replace(dir, ""));
        std::mem::take(&mut self.chronicle)
    }
}

fn choose<T>(all: impl IntoIterator<Item = T>, pick: usize) -> Option<T> {
    let mut all: Vec<T> = all.into_iter().collect();
    Some(all.swap_remove(pick.checked_rem(all.len())?))
}

impl Lab {
    /// One of six types that are spread over all on offer.
    fn type_name(&self, kind: usize) -> Option<String> {
        let snapshot = self.snapshot();
        let stock = PoolInventory::of(
            snapshot.context.pools.first()?,
            &snapshot.state,
            &snapshot.context,
        );
        let names: Vec<String> = stock
            .offered_types()
            .map(|kind| kind.name.clone())
            .collect();
        names.get(kind * names.len() / 6 + 1).cloned()
    }

    pub(super) fn happen(&mut self, event: Event) -> Verdict {
        let book = self.snapshot().state;
        let open = |pick| {
            choose(
                book.requests.values().filter(|own| own.ended.is_none()),
                pick,
            )
            .map_or(0, |own| own.id)
        };
        let made = |pick| {
            choose(book.partitions.keys().cloned(), pick).unwrap_or(ObjectName::of_request(0))
        };
        match event {
            Event::Submit {
                by,
                kind,
                size,
                priority,
                seconds,
                idle,
                evicts,
                requeues,
            } => {
                let order = requests::RequestSpec {
                    size: Some(size),
                    type_name: self.type_name(kind),
                    priority: Some(priority),
                    duration: Some(Duration::from_secs(seconds)),
                    idle_timeout: idle.map(Duration::from_secs),
                    may_evict: Some(evicts),
                    requeue_on_failure: Some(requeues),
                    ..Default::default()
                };
                _ = self.submit(by, &order);
            }
            Event::SetPriority { pick, priority } => {
                _ = self.at_desk(|book, sight, _, _| {
                    requests::set_priority(book, sight, &user(3), open(pick), priority)
                })
            }
            Event::Release { pick, by } => {
                _ = self.at_desk(|book, sight, now, _| {
                    requests::release(book, sight, now, &user(by), open(pick))
                })
            }
            Event::Create {
                by,
                kind,
                size,
                relocatable,
            } => {
                let name = format!("p{}", self.chronicle.tally["events"])
                    .parse()
                    .unwrap();
                let devices = RequestedDevices::Matching(DeviceSpec {
                    size,
                    type_name: self.type_name(kind),
                    ..DeviceSpec::default()
                });
                _ = self.create(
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
            Event::Reset { pick } => {
                _ = self.at_desk(|book, sight, _, usage| {
                    partitions::reset(book, sight, usage, &user(3), &made(pick), false)
                })
            }
            Event::Remove { pick, force } => {
                _ = self.at_desk(|book, sight, _, usage| {
                    partitions::remove(book, sight, usage, &user(3), &made(pick), force)
                })
            }
            Event::Outsider(deed) => drop(
                self.rig
                    .edit(|state| self.outside.lock().perform(deed, state)),
            ),
            Event::Load { pick, percent } => {
                let (guest, work) = (
                    self.outside.lock().guest(pick),
                    SimWorkload {
                        percent,
                        framebuffer_mib: 100,
                        licensed: true,
                    },
                );
                _ = self
                    .rig
                    .edit(|state| state.set_guest_workload(&guest.unwrap_or_default(), work));
            }
            Event::Xid { gpu, pick, code } => self.rig.edit(|state| {
                let instances = state.gpus[&self.gpus[gpu]]
                    .instances
                    .iter()
                    .map(|own| Some(own.id));
                let instance = choose(instances.chain([None]), pick).flatten();
                if state.card_at(self.gpus[gpu]).id.is_nvidia() {
                    state.report_xid(self.gpus[gpu], instance, code);
                }
            }),
            Event::Notice => return self.notice(),
            Event::Pause(is_on) => {
                _ = vgpuctl_agent::reconcile::set_paused(&self.rig.host, is_on, &|_| {});
                self.run(|engine| {
                    engine.handle_action(EngineAction::Recheck(
                        tokio::sync::mpsc::unbounded_channel().0,
                    ))
                })?;
            }
            Event::Wait { seconds } => return self.wait(seconds),
            Event::Reboot(trouble) => {
                self.outside.lock().disk.write_back();
                return self.boot(trouble);
            }
            Event::Blow(blow) => return self.recover_from(blow),
            // A second fault before the first is mended may cost something, and so may a reboot right after a jump.
            Event::Damage { .. } | Event::StepClock { .. } if !self.outside.lock().is_quiet() => {}
            Event::Damage {
                pick,
                damage,
                restarts,
            } => {
                self.notice()?;
                self.outside.lock().disk.write_back();
                let path = damage.inflict_on_any(&self.rig.host.root, pick, &mut self.older_files);
                self.chronicle.log.push(format!("    {path:?}"));
                self.count("damaged files");
                if restarts {
                    self.start()?;
                }
                self.notice()?;
                return self.check_mended();
            }
            Event::StepClock { seconds, is_back } => {
                self.count("jumps of the clock");
                self.notice()?;
                self.rig
                    .edit(|state| state.step_clock(Duration::from_secs(seconds), is_back));
                return self.notice();
            }
            Event::Fault(trouble) => self
                .rig
                .edit(|state| self.outside.lock().inject(trouble, state)),
            Event::Ambush(moment, surprise) => {
                self.outside.lock().ambushes.push((moment, surprise))
            }
            Event::Calm => return self.calm(),
            Event::Close => return self.close(),
        }
        Ok(())
    }

    pub(super) fn calm(&mut self) -> Verdict {
        self.rig.edit(|state| {
            SimState::clear_faults(state);
            state.mount_guests(&self.rig.host.root).unwrap();
            state.stop_processes(|process| process.client_of.is_some() && !process.cuda);
        });
        {
            let mut outside = self.outside.lock();
            (outside.ambushes, outside.disk.full) = Default::default();
        }
        self.happen(Event::Pause(false))?;
        self.wait(0)?;
        // The daemon could not cure a GPU, so the operator does.
        if self
            .snapshot()
            .context
            .report
            .gpus
            .iter()
            .any(|found| found.observed.health.is_failed())
        {
            self.happen(Event::Reboot(None))?;
        }
        for gpu in self.gpus.clone() {
            _ = self.at_desk(|book, _, _, _| {
                partitions::unquarantine(book, &user(3), DeviceRef::Pci(gpu))
                    .map_err(|problem| vec![problem])
            });
        }
        self.wait(0)
    }

    fn close(&mut self) -> Verdict {
        self.calm()?;
        (0..MANAGED).try_for_each(|gpu| self.happen(Event::Outsider(Deed::Evacuate { gpu })))?;
        self.wait(SECONDS_TO_RECOVER)?;
        self.check_at_rest()?;
        let book = self.snapshot().state;
        for id in book.requests.values().map(|request| &request.id) {
            self.at_desk(|book, sight, now, _| requests::release(book, sight, now, &user(3), *id))
                .unwrap();
        }
        for name in book
            .partitions
            .keys()
            .filter(|name| !name.is_of_a_request())
        {
            self.at_desk(|book, sight, _, usage| {
                partitions::remove(book, sight, usage, &user(3), name, false)
            })
            .unwrap();
        }
        self.wait(SECONDS_TO_RECOVER)?;
        self.check_empty()
    }
}
