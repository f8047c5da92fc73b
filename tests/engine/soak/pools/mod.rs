//! A pool on a virtual clock: users at its desk, and the daemon's engine behind it.

mod fairness;
mod healing;
mod holds;
mod promises;
mod recovery;
pub mod shares;
mod story;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use promises::Ledger;
use vgpuctl::daemon::engine::{DaemonEngine, PoolEngine};
use vgpuctl_agent::pool::{
    Owner, Partition, PoolContext, PoolRequest, PoolSnapshot, PoolState, SharedPoolState, User,
    partitions, requests,
};
use vgpuctl_agent::service::EngineAction;
use vgpuctl_core::config::{Config, LocalAccount};
use vgpuctl_core::model::{HostUsers, ObjectName, PciAddress, Problem, WallTime};
use vgpuctl_host::{ConfigSource, Kernel};

use super::damage::Contents;
use super::outside::Shared;
use super::promises::{Verdict, broken};
use super::story::{Blow, BootTrouble};
use super::teller::Chronicle;
use crate::Rig;

const IDLE_PERCENT: u8 = 5;

/// The first three may use the pool, and the last is an administrator.
pub fn user(number: u32) -> User {
    let accounts = vec![LocalAccount::Group("lab".into())];
    User {
        owner: Owner::local(number, &format!("user-{number}")),
        is_administrator: number == 3,
        accounts,
    }
}

pub struct Lab {
    rig: Rig,
    gpus: Vec<PciAddress>,
    outside: Shared,
    desk: Arc<SharedPoolState>,
    engine: Option<DaemonEngine>,
    /// Whether the pool's stop action does what it is for.
    detaches: bool,
    ledger: Ledger,
    chronicle: Chronicle,
    /// These are the stored files as they were at the last damage.
    older_files: Contents,
}

impl Lab {
    /// `rules` are further keys of the pool, which has every GPU.
    fn on(rig: Rig, rules: &str) -> Self {
        let gpus: Vec<PciAddress> = rig.sim.view(|state| state.gpus.keys().copied().collect());
        let pool = "name = 'lab'\nevictors = ['@lab']\nmatch = { model = '*' }\ngroups = ['lab']\nnotify = ['/notify']\nstop = ['/stop']\nfatal_xids = [94]";
        rig.put("/etc/vgpuctl/config.toml", &format!("daemon = {{ poll = '10m', settle = 120 }}\n[[pools]]\n{pool}\nidle_percent = {IDLE_PERCENT}\n{rules}"));
        // The time of day can then be set back too.
        rig.edit(|state| state.step_clock(Duration::from_secs(1_000_000_000), false));
        let (outside, desk) = (
            Shared::new(&rig.host.root, gpus.clone()),
            Arc::new(SharedPoolState::new(rig.host.clone())),
        );
        let (ledger, chronicle) = Default::default();
        Self {
            rig,
            gpus,
            outside,
            desk,
            engine: None,
            detaches: true,
            ledger,
            chronicle,
            older_files: Contents::new(),
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.chronicle.tally.entry(what).or_default() += 1;
    }

    fn snapshot(&self) -> PoolSnapshot {
        self.desk.snapshot().unwrap_or_default()
    }

    fn engine(&mut self) -> &mut DaemonEngine {
        self.engine.as_mut().unwrap()
    }

    /// Has the daemon do something, checks it, and has systemd start it again if it dies.
    fn run(&mut self, work: impl FnOnce(&mut DaemonEngine)) -> Verdict {
        self.drain_log();
        let before = self.witness();
        self.outside
            .ambush(&self.rig.sim, || work(self.engine.as_mut().unwrap()));
        let lines = self.drain_log();
        self.check_run(&before, &lines)?;
        lines
            .iter()
            .filter(|line| self.detaches && line.ends_with("/stop"))
            .for_each(|line| self.detach(line));
        let blow = self.outside.lock().blow();
        blow.map_or(Ok(()), |blow| self.recover_from(blow))
    }

    /// It knows no more than the variables say.
    fn detach(&self, command: &str) {
        let named = command
            .split("VGPUCTL_GUESTS=\"")
            .nth(1)
            .unwrap()
            .split('"')
            .next()
            .unwrap();
        for guest in named
            .split("\\n")
            .filter(|name| self.outside.lock().guests.contains_key(*name))
        {
            self.rig
                .edit(|state| self.outside.lock().delete_guest(state, guest));
        }
    }

    fn drain_log(&mut self) -> Vec<String> {
        let lines = self.rig.edit(|state| std::mem::take(&mut state.log));
        self.chronicle
            .log
            .extend(lines.iter().map(|line| format!("    {line}")));
        lines
    }

    fn start(&mut self) -> Verdict {
        let (host, source) = (
            self.rig.host.clone(),
            ConfigSource::Standard(self.rig.host.root.path("/etc/vgpuctl")),
        );
        let (config, known) = (
            source.load(),
            self.desk.snapshot().map(|snapshot| snapshot.state),
        );
        assert_eq!(config.problems, []);
        self.desk = Arc::new(SharedPoolState::new(host.clone()));
        let pools = PoolEngine::new(self.desk.clone(), Arc::new(|| {}));
        self.engine = Some(
            DaemonEngine::new(host, source, config, Arc::default(), Arc::default(), pools).unwrap(),
        );
        known
            .into_iter()
            .try_for_each(|book| self.check_stored(&book))?;
        self.ledger.forget_readings();
        self.run(|engine| engine.repair(Some("start"), None))?;
        self.wait(0)
    }

    fn recover_from(&mut self, blow: Blow) -> Verdict {
        self.count("kills and power cuts");
        let Blow::PowerLoss(seed) = blow else {
            return self.start();
        };
        self.outside
            .lock()
            .disk
            .lose_power(&mut Rng::with_seed(seed));
        self.boot(None)
    }

    fn boot(&mut self, trouble: Option<BootTrouble>) -> Verdict {
        self.rig.sim.reboot().unwrap();
        self.rig.edit(|state| {
            trouble
                .into_iter()
                .for_each(|trouble| trouble.inject(state, &self.rig.host.root))
        });
        self.start()
    }

    /// The daemon runs whenever its own timers say.
    fn wait(&mut self, seconds: u64) -> Verdict {
        let (mut left, mut runs) = (Duration::from_secs(seconds), 0);
        loop {
            let (to_repair, to_pools) = (
                self.engine().time_to_next_run(),
                self.engine().time_to_next_pool_pass(),
            );
            let rest = to_repair.unwrap_or_default().min(to_pools);
            self.rig.sim.pause(rest.min(left));
            let Some(after) = left.checked_sub(rest) else {
                return Ok(());
            };
            (left, runs) = (after, if rest.is_zero() { runs + 1 } else { 0 });
            if runs > 200 {
                return broken("the daemon rests", format!("{:?}", self.snapshot().state));
            }
            self.run(|engine| {
                if engine.time_to_next_run().is_none() {
                    engine.repair(None, None)
                } else {
                    engine.reconcile_pools()
                }
            })?;
        }
    }

    /// udev, or the kernel's log, has told the daemon.
    fn notice(&mut self) -> Verdict {
        self.run(|engine| engine.handle_action(EngineAction::Repair))?;
        self.wait(0)
    }

    /// As the API does. The keeper sees to it at the next `wait`.
    fn at_desk<T>(
        &mut self,
        edit: impl FnOnce(&mut PoolState, &PoolContext, WallTime, &HostUsers) -> Result<T, Vec<Problem>>,
    ) -> Result<T, Vec<Problem>> {
        let mut usage = vgpuctl_agent::reconcile::claims(&self.rig.host, &Config::default());
        vgpuctl_host::scan_holders(&self.rig.host, &mut usage);
        let result = self
            .desk
            .change(|book, sight, now| edit(book, sight, now, &usage));
        self.engine().handle_action(EngineAction::Pools);
        self.chronicle.log.extend(
            result
                .as_ref()
                .err()
                .map(|problems| format!("    refused: {}", problems[0])),
        );
        result
    }

    fn submit(&mut self, by: u32, order: &requests::RequestSpec) -> Result<u64, Vec<Problem>> {
        let id = self
            .at_desk(|book, sight, now, _| requests::submit(book, sight, now, &user(by), order))?;
        self.ledger.acknowledged.push(id);
        Ok(id)
    }

    fn create(&mut self, by: u32, order: &partitions::PartitionSpec) -> Result<(), Vec<Problem>> {
        self.at_desk(|book, sight, now, _| partitions::create(book, sight, now, &user(by), order))
    }

    fn request(&self, id: u64) -> PoolRequest {
        self.snapshot().state.requests.get(&id).unwrap().clone()
    }

    fn partition(&self, name: &ObjectName) -> Partition {
        self.snapshot().state.partitions[name].clone()
    }

    /// For a test that is written out. It checks all the promises too.
    fn ready(rig: Rig, rules: &str) -> Self {
        let mut lab = Self::on(rig, rules);
        let started = lab.start();
        lab.expect(started);
        lab
    }

    #[track_caller]
    fn expect(&self, verdict: Verdict) {
        verdict.unwrap_or_else(|broken| {
            panic!(
                "{}\n{}: {}",
                self.chronicle.log.join("\n"),
                broken.promise,
                broken.detail
            )
        });
    }

    #[track_caller]
    fn pass(&mut self, seconds: u64) {
        let waited = self.notice().and_then(|()| self.wait(seconds));
        self.expect(waited);
    }
}

impl Drop for Lab {
    /// A broken promise has been reported already.
    fn drop(&mut self) {
        self.rig.take_harm();
    }
}
