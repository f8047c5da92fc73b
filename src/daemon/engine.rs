//! The one thread that has GPUs changed, or looks at them. Signals, udev and HTTP only queue actions for it.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use vgpuctl_agent::database::Database;
use vgpuctl_agent::history::{self, ChangeCause, DAEMON};
use vgpuctl_agent::jobs::{self, Job};
use vgpuctl_agent::reconcile::{
    self, DriftController, GpuReport, ProgressCallback, RunMode, RunReport, RunRequest, watch,
};
use vgpuctl_agent::service::{EngineAction, HostSnapshot, RunListener, RunMessage};
use vgpuctl_api::plan::ApplyRequest;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{FaultCode, GpuState, PciAddress, Problem, ProblemCode, ProgressEvent};
use vgpuctl_host::accounts::report_unknown_accounts;
use vgpuctl_host::{ConfigSource, Host};
use vgpuctl_nova::follow;

use super::http::Listeners;
use super::journal::{self, Journal};
use super::on_change::OnChange;
use super::systemd::Systemd;
use crate::daemon::documents::DocumentCache;

mod pools;

pub use pools::PoolEngine;

/// After the database has failed.
const DATABASE_RETRY: Duration = Duration::from_secs(30);

/// What a run is for.
struct RunOccasion<'a> {
    cause: &'a ChangeCause,
    /// Empty for every GPU.
    gpus: &'a [PciAddress],
    /// It is no matter of routine, so all of it is logged.
    in_full: bool,
    client: Option<&'a RunListener>,
}

/// A GPU that has faults. A change in any of these fields calls for a run.
#[derive(PartialEq)]
struct UnwellGpu {
    address: PciAddress,
    codes: Vec<FaultCode>,
    withdrawn: BTreeSet<PciAddress>,
    is_due_for_reset: bool,
}

impl UnwellGpu {
    fn all_in(report: &RunReport) -> Vec<Self> {
        let of = |found: &GpuReport| Self {
            address: found.pci_address,
            codes: found
                .observed
                .health
                .faults
                .iter()
                .map(|fault| fault.code)
                .collect(),
            withdrawn: found.observed.withdrawn.clone(),
            is_due_for_reset: found.is_due_for_reset(),
        };
        report
            .gpus
            .iter()
            .filter(|found| !found.observed.health.faults.is_empty())
            .map(of)
            .collect()
    }
}

pub struct Engine {
    host: Host,
    source: ConfigSource,
    systemd: Arc<Systemd>,
    documents: Arc<DocumentCache>,
    listeners: Option<Listeners>,
    vigil: DriftController,
    journal: Journal,
    on_change: OnChange,
    /// When to run again if nothing happens, on the host's clock.
    due: Duration,
    jobs_due: Option<Instant>,
    /// Why no job can go on, and the one that was in hand, which may be further than the database knows.
    stall: Option<(Problem, Option<Job>)>,
    look_due: Option<Instant>,
    pools: PoolEngine,
    /// These are as the last look showed them.
    unwell_gpus: Vec<UnwellGpu>,
}

impl Engine {
    pub fn new(
        host: Host,
        source: ConfigSource,
        config: Config,
        systemd: Arc<Systemd>,
        documents: Arc<DocumentCache>,
        pools: PoolEngine,
    ) -> io::Result<Self> {
        Ok(Self {
            vigil: DriftController::new(host.clone(), config),
            on_change: OnChange::start(host.clone())?,
            host,
            source,
            systemd,
            documents,
            listeners: None,
            journal: Journal::default(),
            due: Duration::ZERO,
            jobs_due: Some(Instant::now()),
            stall: None,
            look_due: None,
            unwell_gpus: Vec::new(),
            pools,
        })
    }

    /// `is_open` is dropped once the API knows whom to let in.
    pub fn start(
        mut self,
        mut listeners: Listeners,
        actions: mpsc::Receiver<EngineAction>,
        is_open: impl Send + 'static,
    ) -> io::Result<()> {
        let serve = move || {
            listeners
                .configure(self.vigil.config())
                .iter()
                .for_each(|problem| journal::log(None, problem));
            self.listeners = Some(listeners);
            drop(is_open);
            log_unknown_accounts(self.vigil.config());
            self.repair(Some("start"), None);
            // Only now, so that no boot waits for it unless there may be shares.
            let history = Database::of_history(&self.host.root);
            history
                .mend()
                .unwrap_or_else(|failure| journal::log(None, &history.problem(&failure)));
            if !self.systemd.is_ready() {
                self.tend_pools();
                self.systemd.ready();
            }
            self.serve(&actions);
        };
        std::thread::Builder::new()
            .name("engine".into())
            .spawn(serve)
            .map(drop)
    }

    fn serve(mut self, actions: &mpsc::Receiver<EngineAction>) {
        let mut queue = VecDeque::new();
        loop {
            queue.extend(actions.try_iter());
            // A stop goes before whatever else is waiting.
            let stop = queue
                .iter()
                .position(|action| matches!(action, EngineAction::Stop(_)));
            let [until_job, until_look] = [self.jobs_due, self.look_due].map(|due| {
                due.map_or(Duration::MAX, |due| {
                    due.saturating_duration_since(Instant::now())
                })
            });
            let until_pools = self.time_to_pools();
            match (queue.remove(stop.unwrap_or(0)), self.time_left()) {
                (Some(EngineAction::Stop(stopped)), _) => {
                    self.pools.mend_store();
                    self.check_pending_modes();
                    return drop(stopped);
                }
                (Some(action), _) => self.act(action),
                (None, None) => self.repair(None, None),
                _ if until_job.is_zero() => self.run_next_job(),
                _ if until_pools.is_zero() => self.tend_pools(),
                _ if until_look.is_zero() => self.look(),
                (None, Some(left)) => {
                    match actions.recv_timeout(left.min(until_job).min(until_pools).min(until_look))
                    {
                        Ok(action) => queue.push_back(action),
                        Err(RecvTimeoutError::Timeout) => {}
                        Err(RecvTimeoutError::Disconnected) => return,
                    }
                }
            }
        }
    }

    pub fn act(&mut self, action: EngineAction) {
        match action {
            EngineAction::Apply(request, cause, client) => {
                self.reload(&request, &cause, client.as_ref())
            }
            EngineAction::Recheck(client) => {
                self.repair(Some("repair"), Some(&client));
                self.jobs_due = Some(Instant::now());
            }
            EngineAction::Repair => self.due = Duration::ZERO,
            EngineAction::Jobs => self.jobs_due = Some(Instant::now()),
            EngineAction::Pools => self.pools.wake(),
            EngineAction::Look => {
                self.look_due = Some(Instant::now());
                self.pools.wake();
            }
            EngineAction::Stop(_) => {}
        }
    }

    /// A stop may be for a reboot, which applies a pending MIG mode. A guest may have come since the last run, and
    /// then the change has to be cancelled first.
    fn check_pending_modes(&mut self) {
        let scene = self.documents.board.scene();
        let managed = scene
            .report
            .gpus
            .iter()
            .filter(|found| found.observed.layout.is_some());
        let pending = managed
            .filter_map(|found| found.observed.gpu.as_ref())
            .filter(|gpu| gpu.mig_change_pending);
        let gpus: Vec<PciAddress> = pending.map(|gpu| gpu.address).collect();
        if !gpus.is_empty() {
            let request = RunRequest {
                intent: RunMode::Restore,
                gpus,
                ..RunRequest::default()
            };
            let log = |event: ProgressEvent| Journal::event(&event);
            let restore = |progress: ProgressCallback<'_>| {
                reconcile::run(&self.host, self.vigil.config(), &request, progress)
            };
            history::of_run(
                &self.host.root,
                &ChangeCause::of(DAEMON, "stop"),
                &log,
                restore,
            );
        }
    }

    /// From now on the watchdog is fed only for as long as the engine shows signs of life.
    fn expect_progress(&self) {
        self.systemd
            .expect_progress(self.vigil.config().settings.host.deadline());
    }

    /// With a reason it starts afresh, and without one it is routine.
    pub fn repair(&mut self, why: Option<&'static str>, client: Option<&RunListener>) {
        let (cause, afresh) = (
            &ChangeCause::of(DAEMON, why.unwrap_or("repair")),
            why.is_some(),
        );
        if !afresh {
            // First, or the run would put back a device that has vanished, and its pool would never know.
            self.tend_pools();
        }
        let occasion = RunOccasion {
            cause,
            gpus: &[],
            in_full: afresh,
            client,
        };
        self.run(&occasion, Vec::new(), |vigil, progress| {
            vigil.repair(afresh, progress)
        });
    }

    /// `None` if a run is due.
    pub fn time_left(&self) -> Option<Duration> {
        self.due
            .checked_sub(self.host.kernel.now())
            .filter(|left| !left.is_zero())
    }

    fn reload(&mut self, asked: &ApplyRequest, cause: &ChangeCause, client: Option<&RunListener>) {
        if asked
            .config_files
            .is_some_and(|theirs| theirs != self.source.identity())
        {
            let message = format!("the daemon is running, and its config is {}", self.source);
            let problem = Problem::invalid(
                ProblemCode::OtherConfig,
                message,
                "leave out --config, or stop the daemon first",
            );
            return tell(client, RunMessage::Report(RunReport::of_problem(problem)));
        }
        let config = self.source.load();
        log_unknown_accounts(&config);
        let mut problems = self
            .listeners
            .as_mut()
            .map(|listeners| listeners.configure(&config))
            .unwrap_or_default();
        problems.extend(self.pools.objections(&config));
        let (gpus, ignore_stopped) = (asked.gpus.clone(), asked.ignore_stopped_guests);
        let request = RunRequest {
            intent: RunMode::Apply,
            gpus,
            ignore_stopped,
            unasked: None,
        };
        self.systemd
            .expect_progress(config.settings.host.deadline());
        let occasion = RunOccasion {
            cause,
            gpus: &request.gpus,
            in_full: true,
            client,
        };
        self.run(&occasion, problems, |vigil, progress| {
            vigil.apply(config, &request, progress)
        });
    }

    fn run_next_job(&mut self) {
        let (host, (known, in_hand)) = (self.host.clone(), self.stall.take().unzip());
        let mut job = in_hand.flatten();
        let mut go_on = || {
            if job.is_none() {
                job = jobs::store::oldest_unfinished(&host.root)?;
            }
            job.as_mut()
                .map(|job| jobs::run(&host, self, job))
                .transpose()
        };
        self.jobs_due = match go_on() {
            Ok(ran) => ran.map(|()| Instant::now()),
            Err(problem) => {
                if known.as_ref() != Some(&problem) {
                    tracing::warn!(
                        code = problem.code.name(),
                        "jobs have to wait: {} ({})",
                        vgpuctl_core::model::escape_line(&problem.message),
                        problem.remedy
                    );
                }
                self.stall = Some((problem, job));
                Some(Instant::now() + DATABASE_RETRY)
            }
        };
        self.systemd.rest();
    }

    fn show(&self, report: RunReport, earlier: &HostSnapshot) {
        let mut scene = HostSnapshot::new(&self.host, self.vigil.config(), report, earlier);
        scene
            .own_problems
            .extend(self.listeners.iter().flat_map(Listeners::problems));
        scene.own_problems.extend(
            self.stall
                .iter()
                .map(|(problem, _)| problem.clone())
                .filter(|_| !scene.report.observed.paused),
        );
        scene.own_problems.extend(self.pools.problems());
        scene.pool_stall = self.pools.stall();
        (scene.pools, scene.shares) = (self.pools.summary(), self.pools.shares());
        self.documents.publish(&self.host, scene);
    }

    fn look(&mut self) {
        let (earlier, config) = (self.documents.board.scene(), self.vigil.config());
        self.systemd
            .expect_progress(config.settings.host.deadline());
        let mut report = watch::look_again(&self.host, config, &earlier.report);
        if !report.observed.paused {
            follow::foresee(&self.host, config, &mut report);
        }
        // Only a run stores a fault, tells Nova of it, or resets the GPU.
        let unwell = UnwellGpu::all_in(&report);
        if unwell != self.unwell_gpus {
            self.unwell_gpus = unwell;
            self.due = Duration::ZERO;
        }
        // Only a run mends a stored file.
        let is_damaged = |report: &RunReport| {
            report
                .problems
                .iter()
                .any(|own| own.code == ProblemCode::StateDamaged)
        };
        if is_damaged(&report) && !is_damaged(&earlier.report) {
            self.due = Duration::ZERO;
        }
        self.show(report, &earlier);
        self.systemd.rest();
        self.look_due = self
            .documents
            .board
            .is_watched()
            .then(|| Instant::now() + config.settings.api.refresh());
    }

    /// A run whose report the daemon needs itself.
    fn run_for(
        &mut self,
        cause: &ChangeCause,
        gpus: &[PciAddress],
        in_full: bool,
        run: impl FnOnce(&mut DriftController, ProgressCallback<'_>) -> RunReport,
    ) -> RunReport {
        let (client, mut messages) = tokio::sync::mpsc::unbounded_channel();
        self.run(
            &RunOccasion {
                cause,
                gpus,
                in_full,
                client: Some(&client),
            },
            Vec::new(),
            run,
        );
        match std::iter::from_fn(|| messages.try_recv().ok()).last() {
            Some(RunMessage::Report(report)) => report,
            _ => RunReport::default(),
        }
    }

    /// `problems` are told with the run's own.
    fn run(
        &mut self,
        occasion: &RunOccasion<'_>,
        problems: Vec<Problem>,
        run: impl FnOnce(&mut DriftController, ProgressCallback<'_>) -> RunReport,
    ) {
        let (systemd, began, root) = (&*self.systemd, self.host.kernel.now(), &self.host.root);
        systemd.expect_progress(self.vigil.config().settings.host.deadline());
        let progress = |event: ProgressEvent| {
            Journal::event(&event);
            systemd.progress(&event);
            tell(occasion.client, RunMessage::Event(event));
        };
        let mut report = history::of_run(root, occasion.cause, &progress, |progress| {
            run(&mut self.vigil, progress)
        });
        let config = self.vigil.config();
        follow::update(&self.host, config, &mut report, &progress);
        history::note_files(root, occasion.cause, &report);
        self.pools.note_run(&report);
        let shown = self.documents.board.scene();
        let has_new_health = |found: &GpuReport| {
            let earlier = shown
                .report
                .gpus
                .iter()
                .find(|own| own.pci_address == found.pci_address);
            earlier
                .is_some_and(|earlier| earlier.observed.health.state != found.observed.health.state)
        };
        if report.gpus.iter().any(has_new_health) {
            self.pools.wake();
        }

        // Of a GPU that is not at its layout, only a look says what `apply` would do.
        let is_short = report.gpus.iter().any(|found| {
            !found.hangs()
                && matches!(
                    found.state,
                    GpuState::Pending | GpuState::Blocked | GpuState::Invalid | GpuState::Failed
                )
        });
        if !is_short
            || occasion.in_full
            || report.changed
            || report.gpus.iter().any(GpuReport::hangs)
        {
            let earlier = self.documents.board.scene();
            self.show(
                watch::after_run(
                    &earlier.report,
                    occasion.gpus,
                    &report,
                    self.documents.board.is_watched(),
                ),
                &earlier,
            );
        }
        if occasion.in_full {
            self.pools
                .notice(config, &self.documents.board.scene().report);
        }
        if is_short {
            self.look_due = Some(Instant::now());
        }

        report.problems.extend(problems);
        let mut status = report.summary();
        if config.is_absent() {
            status += &format!("; no config in {}", self.source);
        }
        self.journal.report(&report, &status, occasion.in_full);
        systemd.idle(&status);
        let poll = self.host.kernel.now() + config.settings.poll();
        self.due = match occasion.gpus {
            [] => self.vigil.next_due(began).map_or(poll, |due| due.min(poll)),
            // The other GPUs have not been looked at, and the status line is about them all.
            _ => Duration::ZERO,
        };
        // One that failed is not run again at every poll.
        let may_run = !report.observed.paused
            && (occasion.in_full
                || !report.files.is_empty()
                || follow::has_unseen_vfs(&self.host, &report));
        let has_shares = |found: &GpuReport| {
            found.observed.is_pooled
                && found
                    .observed
                    .gpu
                    .as_ref()
                    .is_some_and(|gpu| gpu.cuda.is_some())
        };
        // A runtime starts its containers right after us, and they need their CDI files.
        let awaits_shares = report.gpus.iter().any(has_shares);
        tell(occasion.client, RunMessage::Report(report));
        if !awaits_shares {
            systemd.ready();
        }
        // Only now: a unit that it restarts is ordered after ours, and waits for the start or the reload to end.
        if let Some(settings) = follow::due(&self.host, config).filter(|_| may_run) {
            self.on_change.run(settings.clone());
        }
    }
}

/// A job goes by the config in force, so it applies no edit that the operator has not reloaded.
impl jobs::JobRunner for Engine {
    fn config(&self) -> &Config {
        self.vigil.config()
    }

    fn plan(&self, config: &Config, gpus: &[PciAddress]) -> RunReport {
        self.systemd
            .expect_progress(config.settings.host.deadline());
        let mut report = reconcile::run(
            &self.host,
            config,
            &RunRequest {
                gpus: gpus.to_vec(),
                ..RunRequest::default()
            },
            &|_| {},
        );
        follow::foresee(&self.host, config, &mut report);
        report
    }

    fn apply(
        &mut self,
        gpus: Vec<PciAddress>,
        cause: &ChangeCause,
        of_job: ProgressCallback<'_>,
    ) -> RunReport {
        let request = RunRequest {
            intent: RunMode::Apply,
            gpus,
            ..RunRequest::default()
        };
        self.run_for(cause, &request.gpus, true, |vigil, progress| {
            vigil.apply_for_job(&request, &|event| {
                of_job(event.clone());
                progress(event);
            })
        })
    }
}

/// The engine does not wait for the user database, which can hang.
fn log_unknown_accounts(config: &Config) {
    report_unknown_accounts(config, |warnings| {
        warnings
            .iter()
            .for_each(|warning| journal::log(None, warning))
    });
}

/// A client that has gone away does not stop the run.
fn tell(client: Option<&RunListener>, message: RunMessage) {
    if let Some(client) = client {
        _ = client.send(message);
    }
}
