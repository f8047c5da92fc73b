//! A simulated host with the daemon's engine on it, living through a story.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use vgpuctl::daemon::engine::{DaemonEngine, PoolEngine};
use vgpuctl_agent::history;
use vgpuctl_agent::pool::SharedPoolState;
use vgpuctl_agent::reconcile::{self, RunMode, RunReport, RunRequest};
use vgpuctl_agent::service::{EngineAction, RunListener, RunMessage};
use vgpuctl_api::plan::ApplyRequest;
use vgpuctl_core::model::PciAddress;
use vgpuctl_host::{ConfigSource, Kernel};
use vgpuctl_sim::{SimProcess, SimState};

use super::damage::Contents;
use super::files::{Files, SETTLE_SECONDS};
use super::outside::Shared;
use super::promises::{Before, Cause, Ledger, Verdict, broken};
use super::story::{self, Blow, BootTrouble, Event, MANAGED, Setting};
use super::teller::{Chronicle, Stage};
use crate::Rig;

/// The longest that the daemon backs off from a GPU, and time for a device to settle after that.
const TIME_TO_RECOVER: Duration = Duration::from_secs(15 * 60 + 3 * SETTLE_SECONDS);
/// Linux writes back by itself what has been dirty for so long.
const WRITE_BACK: Duration = Duration::from_secs(30);

pub struct World {
    pub setting: Setting,
    pub rig: Rig,
    pub gpus: Vec<PciAddress>,
    pub outside: Shared,
    pub files: Files,
    pub is_paused: bool,
    pub ledgers: [Ledger; MANAGED],
    /// Each event, and what the simulator logged of it.
    pub log: Vec<String>,
    /// How often each thing of note came about.
    pub tally: BTreeMap<&'static str, u64>,
    engine: Option<DaemonEngine>,
    /// These are the stored files as they were at the last damage.
    older_files: Contents,
}

impl Stage for World {
    type Setting = Setting;
    type Event = Event;

    fn invent(seed: u64, length: usize) -> (Setting, Vec<Event>) {
        story::invent(seed, length)
    }

    fn new(setting: &Setting) -> Self {
        let rig = Rig::new(&setting.models, setting.driver.0, setting.driver.1);
        let gpus: Vec<PciAddress> = rig.sim.view(|state| state.gpus.keys().copied().collect());
        rig.edit(|state| {
            state
                .create_mdev_as_nova(gpus[MANAGED], 0, uuid::Uuid::max())
                .unwrap()
        });
        std::fs::create_dir_all(rig.host.root.path("/etc/vgpuctl")).unwrap();
        let outside = Shared::new(&rig.host.root, gpus.clone());
        outside.lock().disk.lies = setting.lying_disk;
        let (files, ledgers, log, tally) = Default::default();
        let setting = setting.clone();
        Self {
            setting,
            rig,
            gpus,
            outside,
            files,
            is_paused: false,
            ledgers,
            log,
            tally,
            engine: None,
            older_files: Contents::new(),
        }
    }

    fn live_through(&mut self, events: &[Event]) -> Verdict {
        self.write_config();
        self.start(Cause::Boot)?;
        events.iter().try_for_each(|event| {
            self.log.push(format!("{event:?}"));
            self.count("events");
            self.happen(*event)?;
            self.drain_log();
            self.check_always()
        })
    }

    fn chronicle(&mut self) -> Chronicle {
        self.drain_log();
        let dir = self.rig.host.root.dir().to_str().unwrap();
        Chronicle {
            log: self.log.iter().map(|line| line.replace(dir, "")).collect(),
            tally: self.tally.clone(),
        }
    }
}

impl World {
    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn drain_log(&mut self) -> Vec<String> {
        let lines = self.rig.edit(|state| std::mem::take(&mut state.log));
        self.log
            .extend(lines.iter().map(|line| format!("    {line}")));
        lines
    }

    fn source(&self) -> ConfigSource {
        ConfigSource::Standard(self.rig.host.root.path("/etc/vgpuctl"))
    }

    fn write_config(&self) {
        self.rig.put(
            "/etc/vgpuctl/config.toml",
            &self.files.text(&self.setting, &self.gpus),
        );
    }

    fn happen(&mut self, event: Event) -> Verdict {
        match event {
            Event::Edit(edit) => {
                self.files.edit(edit, &self.rig, &self.gpus);
                self.write_config();
                self.log.push(format!(
                    "    {}",
                    self.files
                        .text(&self.setting, &self.gpus)
                        .replace('\n', " ")
                ));
            }
            Event::Reload => return self.apply(None),
            Event::ApplyGpu(gpu) => return self.apply(Some(gpu)),
            Event::Reset(gpu) => {
                let request = RunRequest {
                    mode: RunMode::Reset,
                    gpus: vec![self.gpus[gpu]],
                    ..RunRequest::default()
                };
                let (host, config) = (self.rig.host.clone(), self.source().load());
                self.run(Cause::Reset(gpu), |_, _| {
                    drop(reconcile::run(&host, &config, &request, &|_| {}))
                })?;
                return self.happen(Event::Notice);
            }
            Event::Pause | Event::Resume => {
                self.is_paused = event == Event::Pause;
                reconcile::set_paused(&self.rig.host, self.is_paused, &|_| {}).unwrap();
                return self.run(Cause::Unasked, |engine, client| {
                    engine.handle_action(EngineAction::Recheck(client.clone()))
                });
            }
            Event::Outsider(deed) => drop(
                self.rig
                    .edit(|state| self.outside.lock().perform(deed, state)),
            ),
            Event::Notice => {
                self.run(Cause::Unasked, |engine, _| {
                    engine.handle_action(EngineAction::Repair)
                })?;
                return self.wait(Duration::ZERO);
            }
            Event::Damage { .. } if self.setting.lying_disk || !self.outside.lock().is_quiet() => {}
            Event::Damage {
                pick,
                damage,
                restarts,
            } => {
                self.happen(Event::Notice)?;
                self.outside.lock().disk.write_back();
                let path = damage.inflict_on_any(&self.rig.host.root, pick, &mut self.older_files);
                self.log.push(format!("    {path:?}"));
                self.count("damaged files");
                return if restarts {
                    self.start(Cause::Restart)
                } else {
                    self.happen(Event::Notice)
                };
            }
            Event::StartCuda { gpu, pick } => self.start_cuda(gpu, pick),
            Event::Wait { seconds } => return self.wait(Duration::from_secs(seconds)),
            Event::Reboot(trouble) => {
                self.outside.lock().disk.write_back();
                return self.boot(trouble);
            }
            Event::Blow(blow) => return self.recover_from(blow),
            Event::Fault(trouble) => self
                .rig
                .edit(|state| self.outside.lock().inject(trouble, state)),
            Event::Xid { gpu, code } if self.setting.models[gpu] != "gvt-g" => {
                self.count("Xids");
                self.rig
                    .edit(|state| state.report_xid(self.gpus[gpu], None, code));
                self.ledgers[gpu].is_failed |= self
                    .rig
                    .sim
                    .view(|state| state.gpus[&self.gpus[gpu]].breakage.is_some());
            }
            Event::Xid { .. } => {}
            Event::Ambush(moment, surprise) => {
                self.outside.lock().ambushes.push((moment, surprise))
            }
            Event::Calm => return self.calm(),
        }
        Ok(())
    }

    /// Has the daemon do something, checks it, and has systemd start it again if it dies.
    fn run(&mut self, cause: Cause, work: impl FnOnce(&mut DaemonEngine, &RunListener)) -> Verdict {
        self.drain_log();
        let before = Before::of(self, cause);
        let (client, mut messages) = tokio::sync::mpsc::unbounded_channel();
        self.outside.ambush(&self.rig.sim, || {
            work(self.engine.as_mut().unwrap(), &client)
        });
        let report: Option<RunReport> =
            std::iter::from_fn(|| messages.try_recv().ok()).find_map(|message| {
                if let RunMessage::Report(report) = message {
                    Some(report)
                } else {
                    None
                }
            });
        self.check_run(&before, report.as_ref())?;
        let blow = self.outside.lock().blow();
        blow.map_or(Ok(()), |blow| self.recover_from(blow))
    }

    fn start(&mut self, cause: Cause) -> Verdict {
        let (host, source) = (self.rig.host.clone(), self.source());
        let config = source.load();
        let pools = PoolEngine::new(
            Arc::new(SharedPoolState::new(host.clone())),
            Arc::new(|| {}),
        );
        self.engine = Some(
            DaemonEngine::new(host, source, config, Arc::default(), Arc::default(), pools).unwrap(),
        );
        self.run(cause, |engine, client| {
            engine.repair(Some("start"), Some(client))
        })
    }

    fn apply(&mut self, gpu: Option<usize>) -> Verdict {
        let request = ApplyRequest {
            gpus: gpu.iter().map(|gpu| self.gpus[*gpu]).collect(),
            ..Default::default()
        };
        self.run(Cause::Apply(gpu), |engine, client| {
            engine.handle_action(EngineAction::Apply(
                request,
                history::ChangeCause::of("root", "apply"),
                Some(client.clone()),
            ))
        })?;
        self.wait(Duration::ZERO)
    }

    /// The daemon runs whenever its own timer says.
    fn wait(&mut self, time: Duration) -> Verdict {
        let (mut left, mut runs) = (time, 0);
        loop {
            let rest = self
                .engine
                .as_ref()
                .unwrap()
                .time_to_next_run()
                .unwrap_or_default();
            self.rig.sim.pause(rest.min(left));
            if rest.min(left) >= WRITE_BACK {
                self.outside.lock().disk.write_back();
            }
            let Some(after) = left.checked_sub(rest) else {
                return Ok(());
            };
            (left, runs) = (after, runs + 1);
            if runs > 200 {
                return broken(
                    "the daemon rests",
                    format!("it ran {runs} times in {:?}", time - left),
                );
            }
            self.run(Cause::Unasked, |engine, client| {
                engine.repair(None, Some(client))
            })?;
        }
    }

    fn recover_from(&mut self, blow: Blow) -> Verdict {
        let Blow::PowerLoss(seed) = blow else {
            return self.start(Cause::Restart);
        };
        let torn = self
            .outside
            .lock()
            .disk
            .lose_power(&mut Rng::with_seed(seed));
        self.check_torn(&torn)?;
        self.boot(None)
    }

    fn boot(&mut self, trouble: Option<BootTrouble>) -> Verdict {
        self.rig.sim.reboot().unwrap();
        self.is_paused = false;
        self.ledgers.iter_mut().for_each(Ledger::note_boot);
        if trouble == Some(BootTrouble::LateMount) {
            self.count("late mounts");
        }
        self.rig.edit(|state| {
            trouble
                .into_iter()
                .for_each(|trouble| trouble.inject(state, &self.rig.host.root))
        });
        self.start(Cause::Boot)
    }

    fn start_cuda(&mut self, gpu: usize, pick: usize) {
        let (address, name) = (self.gpus[gpu], format!("cuda-{}", self.log.len()));
        self.rig.edit(|state| {
            let mut usable = state.gpus[&address].instances.clone();
            usable.retain(|instance| !instance.compute.is_empty());
            let Some(at) = pick.checked_rem(usable.len()) else {
                return;
            };
            let (client_of, instance) = (Some(address), Some(usable[at].id));
            state
                .start_process(SimProcess {
                    name,
                    client_of,
                    cuda: true,
                    instance,
                    ..SimProcess::default()
                })
                .unwrap();
        });
    }

    /// First the daemon is left to itself, and then it is asked.
    fn calm(&mut self) -> Verdict {
        self.rig.edit(|state| {
            SimState::clear_faults(state);
            state.mount_guests(&self.rig.host.root).unwrap();
            state.stop_processes(|process| process.client_of.is_some());
        });
        {
            let mut outside = self.outside.lock();
            (outside.ambushes, outside.disk.full) = Default::default();
        }
        if self.is_paused {
            self.happen(Event::Resume)?;
        }
        self.wait(TIME_TO_RECOVER)?;
        // The daemon could not cure a GPU, so the operator does.
        if self.ledgers.iter().any(|ledger| ledger.is_failed) {
            self.happen(Event::Reboot(None))?;
            self.wait(TIME_TO_RECOVER)?;
        }
        self.check_recovered()?;
        self.apply(None)
    }
}

impl Drop for World {
    /// A broken promise has been reported already.
    fn drop(&mut self) {
        self.rig.take_harm();
    }
}
