//! The harness that runs a scenario about definitions: a simulated host with the daemon's engine on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use vgpuctl::daemon::engine::{DaemonEngine, ScheduledPoolController};
use vgpuctl_agent::history;
use vgpuctl_agent::pool::SharedPoolState;
use vgpuctl_agent::reconcile::{self, ReconcileMode, ReconcileReport, ReconcileRequest};
use vgpuctl_agent::service::{EngineAction, ReconcileMessage, ReconcileMessageSender};
use vgpuctl_api::plan::ApplyRequest;
use vgpuctl_core::model::PciAddress;
use vgpuctl_host::{ConfigSource, KernelAccess};
use vgpuctl_sim::{SimProcess, SimState};

use super::config::{OperatorConfig, SETTLE_SECONDS};
use super::expectations::{GpuExpectations, RunPreconditions, RunTrigger};
use super::scenario::{self, DefinitionEvent, DefinitionSetup};
use crate::SimTestRig;
use crate::external_changes::create_mdev_as_nova;
use crate::soak::damage::StoredFileContents;
use crate::soak::environment::SharedHostEnvironment;
use crate::soak::events::{BootFault, Crash, MANAGED_GPUS};
use crate::soak::runner::{ScenarioHarness, ScenarioTrace};
use crate::soak::violation::{CheckResult, violated};

/// This is the longest that the daemon backs off from a GPU, plus the time for a device to settle after that.
const TIME_TO_RECOVER: Duration = Duration::from_secs(15 * 60 + 3 * SETTLE_SECONDS);
/// Linux writes back by itself what has been dirty for this long.
const WRITE_BACK: Duration = Duration::from_secs(30);

pub struct DefinitionHarness {
    pub setup: DefinitionSetup,
    pub rig: SimTestRig,
    pub gpus: Vec<PciAddress>,
    pub environment: SharedHostEnvironment,
    pub config: OperatorConfig,
    pub is_paused: bool,
    pub expectations: [GpuExpectations; MANAGED_GPUS],
    /// The log has each event, and what the simulator logged of it.
    pub log: Vec<String>,
    /// The counters say how often each notable thing happened.
    pub counters: BTreeMap<&'static str, u64>,
    engine: Option<DaemonEngine>,
    /// These are the stored files as they were at the last damage.
    older_files: StoredFileContents,
}

impl ScenarioHarness for DefinitionHarness {
    type Setup = DefinitionSetup;
    type Event = DefinitionEvent;

    fn generate(seed: u64, length: usize) -> (DefinitionSetup, Vec<DefinitionEvent>) {
        scenario::generate(seed, length)
    }

    fn new(setup: &DefinitionSetup) -> Self {
        let rig = SimTestRig::new(&setup.models, setup.driver.0, setup.driver.1);
        let gpus: Vec<PciAddress> = rig.sim.view(|state| state.gpus.keys().copied().collect());
        rig.edit_sim(|state| {
            create_mdev_as_nova(state, gpus[MANAGED_GPUS], 0, uuid::Uuid::max()).unwrap()
        });
        std::fs::create_dir_all(rig.host.root.path("/etc/vgpuctl")).unwrap();
        let environment = SharedHostEnvironment::new(&rig.host.root, gpus.clone());
        environment.lock().disk.ignores_sync = setup.disk_ignores_sync;
        Self {
            setup: setup.clone(),
            rig,
            gpus,
            environment,
            config: OperatorConfig::default(),
            is_paused: false,
            expectations: Default::default(),
            log: Vec::new(),
            counters: BTreeMap::new(),
            engine: None,
            older_files: StoredFileContents::new(),
        }
    }

    fn run_events(&mut self, events: &[DefinitionEvent]) -> CheckResult {
        self.write_config();
        self.start(RunTrigger::Boot)?;
        for event in events {
            self.log.push(format!("{event:?}"));
            self.count("events");
            self.apply_event(*event)?;
            self.drain_log();
            self.check_always()?;
        }
        Ok(())
    }

    fn finish_trace(&mut self) -> ScenarioTrace {
        self.drain_log();
        let dir = self.rig.host.root.dir().to_str().unwrap();
        ScenarioTrace {
            log: self.log.iter().map(|line| line.replace(dir, "")).collect(),
            counters: self.counters.clone(),
        }
    }
}

impl DefinitionHarness {
    pub fn count(&mut self, counter: &'static str) {
        *self.counters.entry(counter).or_default() += 1;
    }

    /// Moves the simulator's new log lines into the scenario's log, and returns them.
    pub fn drain_log(&mut self) -> Vec<String> {
        let lines = self.rig.edit_sim(|state| std::mem::take(&mut state.log));
        self.log
            .extend(lines.iter().map(|line| format!("    {line}")));
        lines
    }

    fn config_source(&self) -> ConfigSource {
        ConfigSource::Standard(self.rig.host.root.path("/etc/vgpuctl"))
    }

    fn write_config(&self) {
        self.rig.write_file(
            "/etc/vgpuctl/config.toml",
            &self.config.text(&self.setup, &self.gpus),
        );
    }

    fn apply_event(&mut self, event: DefinitionEvent) -> CheckResult {
        match event {
            DefinitionEvent::EditConfig(edit) => {
                self.config.edit(edit, &self.rig, &self.gpus);
                self.write_config();
                let text = self.config.text(&self.setup, &self.gpus);
                self.log.push(format!("    {}", text.replace('\n', " ")));
            }
            DefinitionEvent::Reload => return self.apply(None),
            DefinitionEvent::ApplyGpu(gpu) => return self.apply(Some(gpu)),
            DefinitionEvent::Reset(gpu) => {
                let request = ReconcileRequest {
                    mode: ReconcileMode::Reset,
                    gpus: vec![self.gpus[gpu]],
                    ..ReconcileRequest::default()
                };
                let host = self.rig.host.clone();
                let config = self.config_source().load();
                self.run(RunTrigger::Reset(gpu), |_, _| {
                    drop(reconcile::run(&host, &config, &request, &|_| {}))
                })?;
                return self.apply_event(DefinitionEvent::NotifyDaemon);
            }
            DefinitionEvent::Pause | DefinitionEvent::Resume => {
                self.is_paused = event == DefinitionEvent::Pause;
                reconcile::set_paused(&self.rig.host, self.is_paused, &|_| {}).unwrap();
                return self.run(RunTrigger::Automatic, |engine, listener| {
                    engine.handle_action(EngineAction::Recheck(listener.clone()))
                });
            }
            DefinitionEvent::External(action) => {
                self.rig
                    .edit_sim(|state| self.environment.lock().perform(action, state));
            }
            DefinitionEvent::NotifyDaemon => {
                self.run(RunTrigger::Automatic, |engine, _| {
                    engine.handle_action(EngineAction::Repair)
                })?;
                return self.wait(Duration::ZERO);
            }
            DefinitionEvent::DamageFile { .. }
                if self.setup.disk_ignores_sync
                    || !self.environment.lock().has_no_pending_fault() => {}
            DefinitionEvent::DamageFile {
                pick,
                damage,
                restarts,
            } => {
                self.apply_event(DefinitionEvent::NotifyDaemon)?;
                self.environment.lock().disk.write_back();
                let path =
                    damage.apply_to_picked_file(&self.rig.host.root, pick, &mut self.older_files);
                self.log.push(format!("    {path:?}"));
                self.count("damaged files");
                return if restarts {
                    self.start(RunTrigger::Restart)
                } else {
                    self.apply_event(DefinitionEvent::NotifyDaemon)
                };
            }
            DefinitionEvent::StartCuda { gpu, pick } => self.start_cuda(gpu, pick),
            DefinitionEvent::Wait { seconds } => return self.wait(Duration::from_secs(seconds)),
            DefinitionEvent::Reboot(fault) => {
                self.environment.lock().disk.write_back();
                return self.boot(fault);
            }
            DefinitionEvent::Crash(crash) => return self.recover_from(crash),
            DefinitionEvent::Fault(fault) => self
                .rig
                .edit_sim(|state| self.environment.lock().inject(fault, state)),
            DefinitionEvent::Xid { gpu, code } if self.setup.models[gpu] != "gvt-g" => {
                self.count("Xids");
                self.rig
                    .edit_sim(|state| state.report_xid(self.gpus[gpu], None, code));
                self.expectations[gpu].is_failed |= self
                    .rig
                    .sim
                    .view(|state| state.gpus[&self.gpus[gpu]].breakage.is_some());
            }
            DefinitionEvent::Xid { .. } => {}
            DefinitionEvent::ScheduleInterruption(point, interruption) => self
                .environment
                .lock()
                .scheduled_interruptions
                .push((point, interruption)),
            DefinitionEvent::ClearFaults => return self.clear_faults(),
        }
        Ok(())
    }

    /// Has the daemon do something, checks it, and has systemd start it again if it dies.
    fn run(
        &mut self,
        trigger: RunTrigger,
        work: impl FnOnce(&mut DaemonEngine, &ReconcileMessageSender),
    ) -> CheckResult {
        self.drain_log();
        let before = RunPreconditions::of(self, trigger);
        let (listener, mut messages) = tokio::sync::mpsc::unbounded_channel();
        self.environment.run_interruptibly(&self.rig.sim, || {
            work(self.engine.as_mut().unwrap(), &listener)
        });
        let report: Option<ReconcileReport> = std::iter::from_fn(|| messages.try_recv().ok())
            .find_map(|message| match message {
                ReconcileMessage::Report(report) => Some(report),
                _ => None,
            });
        self.check_run(&before, report.as_ref())?;
        let crash = self.environment.lock().crash();
        if let Some(crash) = crash {
            self.recover_from(crash)?;
        }
        Ok(())
    }

    fn start(&mut self, trigger: RunTrigger) -> CheckResult {
        let host = self.rig.host.clone();
        let config_source = self.config_source();
        let config = config_source.load();
        let pools = ScheduledPoolController::new(
            Arc::new(SharedPoolState::new(host.clone())),
            Arc::new(|| {}),
        );
        self.engine = Some(
            DaemonEngine::new(
                host,
                config_source,
                config,
                Arc::default(),
                Arc::default(),
                pools,
            )
            .unwrap(),
        );
        self.run(trigger, |engine, listener| {
            engine.repair(Some("start"), Some(listener))
        })
    }

    fn apply(&mut self, gpu: Option<usize>) -> CheckResult {
        let request = ApplyRequest {
            gpus: gpu.iter().map(|gpu| self.gpus[*gpu]).collect(),
            ..Default::default()
        };
        self.run(RunTrigger::Apply(gpu), |engine, listener| {
            engine.handle_action(EngineAction::Apply(
                request,
                history::ChangeCause::of("root", "apply"),
                Some(listener.clone()),
            ))
        })?;
        self.wait(Duration::ZERO)
    }

    /// Lets `time` pass, and runs the daemon whenever its own timer says.
    fn wait(&mut self, time: Duration) -> CheckResult {
        let mut left = time;
        let mut runs = 0;
        let began = self.rig.sim.now();
        loop {
            let engine = self.engine.as_ref().unwrap();
            let until_next_run = engine.time_to_next_run().unwrap_or_default();
            self.rig.sim.pause(until_next_run.min(left));
            if until_next_run.min(left) >= WRITE_BACK {
                self.environment.lock().disk.write_back();
            }
            let Some(after) = left.checked_sub(until_next_run) else {
                return Ok(());
            };
            left = after;
            runs += 1;
            if runs > 200 {
                // A simulated hang lasts for hours, with no worker to abandon it, so two hung GPUs are always due in turn.
                if self.rig.sim.now() - began > time + Duration::from_secs(3600) * runs {
                    return Ok(());
                }
                return violated(
                    "the daemon rests",
                    format!("it ran {runs} times in {:?}", time - left),
                );
            }
            self.run(RunTrigger::Automatic, |engine, listener| {
                engine.repair(None, Some(listener))
            })?;
        }
    }

    fn recover_from(&mut self, crash: Crash) -> CheckResult {
        let Crash::PowerLoss(seed) = crash else {
            return self.start(RunTrigger::Restart);
        };
        let torn = self
            .environment
            .lock()
            .disk
            .lose_power(&mut Rng::with_seed(seed));
        self.check_torn(&torn)?;
        self.boot(None)
    }

    fn boot(&mut self, fault: Option<BootFault>) -> CheckResult {
        self.rig.sim.reboot().unwrap();
        self.is_paused = false;
        for expected in &mut self.expectations {
            expected.record_boot();
        }
        if fault == Some(BootFault::LateMount) {
            self.count("late mounts");
        }
        self.rig.edit_sim(|state| {
            if let Some(fault) = fault {
                fault.inject(state, &self.rig.host.root);
            }
        });
        self.start(RunTrigger::Boot)
    }

    fn start_cuda(&mut self, gpu: usize, pick: usize) {
        let address = self.gpus[gpu];
        let name = format!("cuda-{}", self.log.len());
        self.rig.edit_sim(|state| {
            let mut usable = state.gpus[&address].instances.clone();
            usable.retain(|instance| !instance.compute.is_empty());
            let Some(index) = pick.checked_rem(usable.len()) else {
                return;
            };
            let client_of = Some(address);
            let instance = Some(usable[index].id);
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

    /// Ends every fault, and checks that the daemon recovers by itself. It then asks the daemon to apply.
    fn clear_faults(&mut self) -> CheckResult {
        self.rig.edit_sim(|state| {
            SimState::clear_faults(state);
            state.mount_guests(&self.rig.host.root).unwrap();
            state.stop_processes(|process| process.client_of.is_some());
        });
        self.environment.lock().clear_faults();
        if self.is_paused {
            self.apply_event(DefinitionEvent::Resume)?;
        }
        self.wait(TIME_TO_RECOVER)?;
        // The daemon could not cure a GPU, so the operator does.
        if self.expectations.iter().any(|expected| expected.is_failed) {
            self.apply_event(DefinitionEvent::Reboot(None))?;
            self.wait(TIME_TO_RECOVER)?;
        }
        self.check_recovered()?;
        self.apply(None)
    }
}

impl Drop for DefinitionHarness {
    /// Discards the simulator's record of harm, since a violation has been reported already.
    fn drop(&mut self) {
        self.rig.take_harm();
    }
}
