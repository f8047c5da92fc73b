//! The harness for pools: a pool on a virtual clock, with users who edit its state and the daemon's engine behind it.

mod claims;
mod fairness;
mod guests;
mod holds;
mod invariants;
mod partition_faults;
mod promises;
mod recovery;
pub mod scenario;
pub mod shares;
mod usage;
mod watchdog;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use invariants::RequestExpectations;
use usage::UsageCount;
use vgpuctl::daemon::engine::{DaemonEngine, ScheduledPoolController};
use vgpuctl_agent::pool::{
    AuthenticatedUser, Partition, PoolHostContext, PoolRequest, PoolSnapshot, PoolState,
    ResourceOwner, SharedPoolState, partitions, requests,
};
use vgpuctl_agent::service::EngineAction;
use vgpuctl_core::config::{Config, LocalAccount};
use vgpuctl_core::model::{HostDeviceUsers, ObjectName, PciAddress, Problem, WallTime};
use vgpuctl_host::{ConfigSource, KernelAccess};

use super::damage::StoredFileContents;
use super::environment::SharedHostEnvironment;
use super::events::{BootFault, Crash};
use super::runner::ScenarioTrace;
use super::violation::{CheckResult, violated};
use crate::SimTestRig;

const IDLE_PERCENT: u8 = 5;

/// Returns one of four users. The first three may use the pool, and the last is an administrator.
pub fn user(number: u32) -> AuthenticatedUser {
    let accounts = vec![
        LocalAccount::Group("lab".into()),
        LocalAccount::User(format!("user-{number}")),
    ];
    AuthenticatedUser {
        owner: ResourceOwner::local(number, &format!("user-{number}")),
        is_administrator: number == 3,
        accounts,
    }
}

/// Returns the value of a variable from the line that the simulator logs for a hook's command.
pub fn hook_variable<'a>(line: &'a str, name: &str) -> &'a str {
    let (_, rest) = line.split_once(&format!("{name}=\"")).unwrap();
    rest.split('"').next().unwrap()
}

/// A simulated host with one pool and the daemon's engine, which checks the invariants after every run.
pub struct PoolHarness {
    rig: SimTestRig,
    gpus: Vec<PciAddress>,
    environment: SharedHostEnvironment,
    shared_state: Arc<SharedPoolState>,
    engine: Option<DaemonEngine>,
    /// The pool's stop action deletes the guests that it is given.
    stop_deletes_guests: bool,
    /// Nothing goes wrong on the host, so every promise must be kept.
    is_calm: bool,
    /// A request that may evict has outranked each of these bookings at some time.
    outranked_bookings: std::collections::BTreeSet<u64>,
    has_rebooted: bool,
    usage_count: Arc<Mutex<UsageCount>>,
    expectations: RequestExpectations,
    trace: ScenarioTrace,
    /// These are the stored files as they were at the last damage.
    older_files: StoredFileContents,
}

impl PoolHarness {
    /// Builds the harness without starting the daemon. `pool_keys` are further keys of the pool, which has every GPU.
    fn with_pool(rig: SimTestRig, pool_keys: &str) -> Self {
        let gpus: Vec<PciAddress> = rig.sim.view(|state| state.gpus.keys().copied().collect());
        let pool = "name = 'lab'\nevictors = ['@lab']\nmatch = { model = '*' }\ngroups = ['lab']\nnotify = ['/notify']\nstop = ['/stop']\nfatal_xids = [94]";
        rig.write_file("/etc/vgpuctl/config.toml", &format!("daemon = {{ poll = '10m', settle = 120 }}\n[[pools]]\n{pool}\nidle_percent = {IDLE_PERCENT}\n{pool_keys}"));
        // The clock starts late, so that the time of day can be set back too.
        rig.edit_sim(|state| state.step_clock(Duration::from_secs(1_000_000_000), false));
        let environment = SharedHostEnvironment::new(&rig.host.root, gpus.clone());
        let shared_state = Arc::new(SharedPoolState::new(rig.host.clone()));

        Self {
            usage_count: UsageCount::follow(&rig),
            is_calm: false,
            outranked_bookings: Default::default(),
            has_rebooted: false,
            rig,
            gpus,
            environment,
            shared_state,
            engine: None,
            stop_deletes_guests: true,
            expectations: RequestExpectations::default(),
            trace: ScenarioTrace::default(),
            older_files: StoredFileContents::new(),
        }
    }

    fn count(&mut self, counter: &'static str) {
        *self.trace.counters.entry(counter).or_default() += 1;
    }

    fn snapshot(&self) -> PoolSnapshot {
        self.shared_state.snapshot().unwrap_or_default()
    }

    fn engine(&mut self) -> &mut DaemonEngine {
        self.engine.as_mut().unwrap()
    }

    /// Has the daemon do something, checks it, and has systemd start it again if it dies.
    fn run(&mut self, work: impl FnOnce(&mut DaemonEngine)) -> CheckResult {
        self.drain_log();
        let before = self.observe();
        self.environment
            .run_interruptibly(&self.rig.sim, || work(self.engine.as_mut().unwrap()));
        let lines = self.drain_log();
        self.check_run(&before, &lines)?;
        for line in &lines {
            if self.stop_deletes_guests && line.ends_with("/stop") {
                self.run_stop_action(line);
            }
        }
        let crash = self.environment.lock().crash();
        if let Some(crash) = crash {
            self.recover_from(crash)?;
        }
        Ok(())
    }

    /// Acts as the pool's stop action, which knows no more than its variables say.
    fn run_stop_action(&self, command: &str) {
        for guest in hook_variable(command, "VGPUCTL_GUESTS").split("\\n") {
            let exists = self.environment.lock().guests.contains_key(guest);
            if exists {
                self.rig
                    .edit_sim(|state| self.environment.lock().delete_guest(state, guest));
            }
        }
    }

    fn drain_log(&mut self) -> Vec<String> {
        let lines = self.rig.edit_sim(|state| std::mem::take(&mut state.log));
        self.trace
            .log
            .extend(lines.iter().map(|line| format!("    {line}")));
        lines
    }

    fn start(&mut self) -> CheckResult {
        let host = self.rig.host.clone();
        let source = ConfigSource::Standard(self.rig.host.root.path("/etc/vgpuctl"));
        let config = source.load();
        let known = self.shared_state.snapshot().map(|snapshot| snapshot.state);
        assert_eq!(config.problems, []);
        // This reading of the clock counts the last change of the daemon that has gone.
        self.shared_state.now();
        self.shared_state = Arc::new(SharedPoolState::new(host.clone()));
        self.usage_count.lock().unwrap().shared_state = Arc::downgrade(&self.shared_state);
        let pools = ScheduledPoolController::new(self.shared_state.clone(), Arc::new(|| {}));
        self.engine = Some(
            DaemonEngine::new(host, source, config, Arc::default(), Arc::default(), pools).unwrap(),
        );
        if let Ok(known) = known {
            self.check_stored(&known)?;
        }
        self.expectations.forget_idle_periods();
        self.run(|engine| engine.repair(Some("start"), None))?;
        self.wait(0)
    }

    fn recover_from(&mut self, crash: Crash) -> CheckResult {
        self.count("kills and power cuts");
        let Crash::PowerLoss(seed) = crash else {
            return self.start();
        };
        self.environment
            .lock()
            .disk
            .lose_power(&mut Rng::with_seed(seed));
        self.boot(None)
    }

    fn boot(&mut self, fault: Option<BootFault>) -> CheckResult {
        self.has_rebooted = true;
        self.rig.sim.reboot().unwrap();
        self.rig.edit_sim(|state| {
            if let Some(fault) = fault {
                fault.inject(state, &self.rig.host.root);
            }
        });
        self.start()
    }

    /// Lets `seconds` pass, and runs the daemon whenever its own timers say.
    fn wait(&mut self, seconds: u64) -> CheckResult {
        let mut left = Duration::from_secs(seconds);
        let mut runs = 0;
        let mut hung_runs = 0;
        loop {
            let to_repair = self.engine().time_to_next_run();
            let to_pools = self.engine().time_to_next_pool_pass();
            let until_next_run = to_repair.unwrap_or_default().min(to_pools);
            self.rig.sim.pause(until_next_run.min(left));
            let Some(after) = left.checked_sub(until_next_run) else {
                return Ok(());
            };
            left = after;
            runs = if until_next_run.is_zero() {
                runs + 1
            } else {
                0
            };
            if runs > 200 {
                return violated("the daemon rests", format!("{:?}", self.snapshot().state));
            }
            let began = self.rig.sim.now();
            self.run(|engine| {
                if engine.time_to_next_run().is_none() {
                    engine.repair(None, None)
                } else {
                    engine.reconcile_pools()
                }
            })?;
            // A simulated hang takes longer than any of the daemon's pauses, so the next try is due as soon as it ends.
            hung_runs += u32::from(self.rig.sim.now() - began > Duration::from_secs(3600));
            if hung_runs > 20 && runs > 20 {
                return Ok(());
            }
        }
    }

    /// Tells the daemon that the host has changed, as udev or the kernel's log does.
    fn notify_daemon(&mut self) -> CheckResult {
        self.run(|engine| engine.handle_action(EngineAction::Repair))?;
        self.wait(0)
    }

    /// Edits the pools' state as the API does. The controller acts on the edit at the next `wait`.
    fn edit_state<T>(
        &mut self,
        edit: impl FnOnce(
            &mut PoolState,
            &PoolHostContext,
            WallTime,
            &HostDeviceUsers,
        ) -> Result<T, Vec<Problem>>,
    ) -> Result<T, Vec<Problem>> {
        let mut users = vgpuctl_agent::reconcile::claims(&self.rig.host, &Config::default());
        vgpuctl_host::scan_holders(&self.rig.host, &mut users);
        let result = self
            .shared_state
            .change(|state, context, now| edit(state, context, now, &users));
        self.engine().handle_action(EngineAction::Pools);
        if let Err(problems) = &result {
            self.trace.log.push(format!("    refused: {}", problems[0]));
        }
        result
    }

    fn submit(&mut self, by: u32, spec: &requests::RequestSpec) -> Result<u64, Vec<Problem>> {
        let id = self.edit_state(|state, context, now, _| {
            requests::submit(state, context, now, &user(by), spec)
        })?;
        self.expectations.acknowledged.push(id);
        Ok(id)
    }

    fn create_partition(
        &mut self,
        by: u32,
        spec: &partitions::PartitionSpec,
    ) -> Result<(), Vec<Problem>> {
        self.edit_state(|state, context, now, _| {
            partitions::create(state, context, now, &user(by), spec)
        })
    }

    fn request(&self, id: u64) -> PoolRequest {
        self.snapshot().state.requests.get(&id).unwrap().clone()
    }

    fn partition(&self, name: &ObjectName) -> Partition {
        self.snapshot().state.partitions[name].clone()
    }

    /// Builds the harness and starts the daemon, for a test with fixed steps. The invariants are checked there too.
    fn started(rig: SimTestRig, pool_keys: &str) -> Self {
        let mut harness = Self::with_pool(rig, pool_keys);
        let started = harness.start();
        harness.assert_no_violation(started);
        harness
    }

    #[track_caller]
    fn assert_no_violation(&self, result: CheckResult) {
        if let Err(violation) = result {
            panic!(
                "{}\n{}: {}",
                self.trace.log.join("\n"),
                violation.invariant,
                violation.detail
            );
        }
    }

    /// Notifies the daemon and lets `seconds` pass. Panics if an invariant is violated.
    #[track_caller]
    fn advance(&mut self, seconds: u64) {
        let waited = self.notify_daemon().and_then(|()| self.wait(seconds));
        self.assert_no_violation(waited);
    }
}

impl Drop for PoolHarness {
    /// Discards the simulator's record of harm, since a violation has been reported already.
    fn drop(&mut self) {
        self.rig.take_harm();
    }
}
