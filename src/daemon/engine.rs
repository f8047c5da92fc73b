//! The one thread that changes or observes GPUs. Signals, udev and HTTP only queue actions for it.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use vgpuctl_agent::database::Database;
use vgpuctl_agent::history::{self, ChangeCause, DAEMON};
use vgpuctl_agent::reconcile::{
    self, DriftController, GpuReconcileReport, ProgressCallback, ReconcileMode, ReconcileReport,
    ReconcileRequest, watch,
};
use vgpuctl_agent::service::{
    EngineAction, HostSnapshot, ReconcileMessage, ReconcileMessageSender,
};
use vgpuctl_api::plan::ApplyRequest;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    GpuFaultCode, GpuState, PciAddress, Problem, ProblemCode, ProgressEvent,
};
use vgpuctl_host::accounts::report_unknown_accounts;
use vgpuctl_host::{ConfigSource, Host};
use vgpuctl_nova::file_sync;

use super::documents::ApiDocumentCache;
use super::http::TcpListeners;
use super::journal::{self, ReconcileLogger};
use super::on_change::OnChangeRunner;
use super::spawn_thread;
use super::systemd::SystemdNotifier;

mod jobs;
mod pools;

use jobs::JobStall;
pub use pools::ScheduledPoolController;
use vgpuctl_agent::usage::UsageRecorder;

/// The engine waits this long before it retries after a failure of the database.
const DATABASE_RETRY: Duration = Duration::from_secs(30);

/// Why a run is made, which GPUs it covers, and who is told of its progress.
struct ReconcileTrigger<'a> {
    cause: &'a ChangeCause,
    /// An empty list stands for every GPU.
    gpus: &'a [PciAddress],
    /// The run is not routine, so all of it is logged.
    logs_in_full: bool,
    client: Option<&'a ReconcileMessageSender>,
}

/// The faults of one GPU, and what follows from them. A change in any field calls for a run.
#[derive(PartialEq)]
struct GpuFaultSummary {
    address: PciAddress,
    codes: Vec<GpuFaultCode>,
    withdrawn: BTreeSet<PciAddress>,
    is_due_for_reset: bool,
}

impl GpuFaultSummary {
    fn all_in(report: &ReconcileReport) -> Vec<Self> {
        let mut faulty = Vec::new();
        for gpu_report in &report.gpus {
            let faults = &gpu_report.observed.health.faults;
            if !faults.is_empty() {
                faulty.push(Self {
                    address: gpu_report.pci_address,
                    codes: faults.iter().map(|fault| fault.code).collect(),
                    withdrawn: gpu_report.observed.withdrawn.clone(),
                    is_due_for_reset: gpu_report.is_due_for_reset(),
                });
            }
        }
        faulty
    }
}

/// The daemon's main loop, which takes turns at runs, jobs, the pools and observations.
pub struct DaemonEngine {
    host: Host,
    source: ConfigSource,
    systemd: Arc<SystemdNotifier>,
    documents: Arc<ApiDocumentCache>,
    listeners: Option<TcpListeners>,
    drift: DriftController,
    logger: ReconcileLogger,
    on_change: OnChangeRunner,
    /// The next run is due at this time on the host's clock, if nothing happens earlier.
    run_due: Duration,
    jobs_due: Option<Instant>,
    /// This is set while a failure of the database keeps every job waiting.
    job_stall: Option<JobStall>,
    observation_due: Option<Instant>,
    last_observation: Instant,
    pools: ScheduledPoolController,
    /// Snapshots are published while other fields are borrowed.
    usage: RefCell<UsageRecorder>,
    /// These are the faulty GPUs as the last observation showed them.
    faulty_gpus: Vec<GpuFaultSummary>,
}

impl DaemonEngine {
    pub fn new(
        host: Host,
        source: ConfigSource,
        config: Config,
        systemd: Arc<SystemdNotifier>,
        documents: Arc<ApiDocumentCache>,
        pools: ScheduledPoolController,
    ) -> io::Result<Self> {
        Ok(Self {
            drift: DriftController::new(host.clone(), config),
            on_change: OnChangeRunner::start(host.clone())?,
            host,
            source,
            systemd,
            documents,
            listeners: None,
            logger: ReconcileLogger::default(),
            run_due: Duration::ZERO,
            jobs_due: Some(Instant::now()),
            job_stall: None,
            observation_due: None,
            faulty_gpus: Vec::new(),
            usage: RefCell::new(UsageRecorder::new(pools.shared_state.clone())),
            last_observation: Instant::now(),
            pools,
        })
    }

    /// Starts the engine's thread. `api_gate` is dropped once the API knows whom to let in.
    pub fn start(
        mut self,
        mut listeners: TcpListeners,
        actions: mpsc::Receiver<EngineAction>,
        api_gate: impl Send + 'static,
    ) -> io::Result<()> {
        let serve = move || {
            journal::log_all(&listeners.configure(self.drift.config()));
            self.listeners = Some(listeners);
            drop(api_gate);
            log_unknown_accounts(self.drift.config());
            self.repair(Some("start"), None);
            // The history is repaired after the first run, so that no boot waits for it unless
            // there may be shares.
            let history = Database::of_history(&self.host.root);
            if let Err(error) = history.repair() {
                journal::log(None, &history.problem(&error));
            }
            if !self.systemd.is_ready() {
                self.reconcile_pools();
                self.systemd.ready();
            }
            self.serve(&actions);
        };
        spawn_thread("engine", serve)
    }

    fn serve(mut self, actions: &mpsc::Receiver<EngineAction>) {
        let mut queue = VecDeque::new();
        loop {
            queue.extend(actions.try_iter());
            // A stop goes before whatever else is waiting.
            let stop = queue
                .iter()
                .position(|action| matches!(action, EngineAction::Stop(_)));
            let until_job = time_until(self.jobs_due);
            let until_observation =
                time_until(self.observation_due).min(self.time_to_load_reading());
            let until_pools = self.time_to_next_pool_pass();
            match (queue.remove(stop.unwrap_or(0)), self.time_to_next_run()) {
                (Some(EngineAction::Stop(stopped)), _) => {
                    self.usage.get_mut().save();
                    self.pools.repair_store();
                    self.recheck_pending_mig_modes();
                    drop(stopped);
                    return;
                }
                (Some(action), _) => self.handle_action(action),
                (None, None) => self.repair(None, None),
                _ if until_job.is_zero() => self.run_next_job(),
                _ if until_pools.is_zero() => self.reconcile_pools(),
                _ if until_observation.is_zero() => self.observe(),
                (None, Some(left)) => {
                    let timeout = left.min(until_job).min(until_pools).min(until_observation);
                    match actions.recv_timeout(timeout) {
                        Ok(action) => queue.push_back(action),
                        Err(RecvTimeoutError::Timeout) => {}
                        Err(RecvTimeoutError::Disconnected) => return,
                    }
                }
            }
        }
    }

    pub fn handle_action(&mut self, action: EngineAction) {
        match action {
            EngineAction::Apply(request, cause, client) => {
                self.reload(&request, &cause, client.as_ref())
            }
            EngineAction::Recheck(client) => {
                self.repair(Some("repair"), Some(&client));
                self.jobs_due = Some(Instant::now());
            }
            EngineAction::Repair => self.run_due = Duration::ZERO,
            EngineAction::Jobs => self.jobs_due = Some(Instant::now()),
            EngineAction::Pools => self.pools.wake(),
            EngineAction::Observe => {
                self.observation_due = Some(Instant::now());
                self.pools.wake();
            }
            EngineAction::Stop(_) => {}
        }
    }

    /// A stop may be for a reboot, which applies a pending MIG mode. A guest may have come since the last run, and
    /// then the change has to be cancelled first.
    fn recheck_pending_mig_modes(&mut self) {
        let snapshot = self.documents.snapshots.snapshot();
        let managed = snapshot
            .report
            .gpus
            .iter()
            .filter(|gpu_report| gpu_report.observed.layout.is_some());
        let pending = managed
            .filter_map(|gpu_report| gpu_report.observed.gpu.as_ref())
            .filter(|gpu| gpu.mig_change_pending);
        let gpus: Vec<PciAddress> = pending.map(|gpu| gpu.address).collect();
        if !gpus.is_empty() {
            let request = ReconcileRequest {
                mode: ReconcileMode::Restore,
                gpus,
                ..ReconcileRequest::default()
            };
            let log = |event| journal::log_event(&event);
            let restore = |progress: ProgressCallback<'_>| {
                reconcile::run(&self.host, self.drift.config(), &request, progress)
            };
            history::record_run(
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
            .expect_progress(self.drift.config().settings.host.deadline());
    }

    /// Repairs drift. A repair that has a reason starts afresh, and one that has none is routine.
    pub fn repair(&mut self, why: Option<&'static str>, client: Option<&ReconcileMessageSender>) {
        let cause = &ChangeCause::of(DAEMON, why.unwrap_or("repair"));
        let afresh = why.is_some();
        if !afresh {
            // The pools go first, or the run would put back a device that has vanished, and its
            // pool would never know.
            self.reconcile_pools();
        }
        let occasion = ReconcileTrigger {
            cause,
            gpus: &[],
            logs_in_full: afresh,
            client,
        };
        self.run(&occasion, Vec::new(), |drift, progress| {
            drift.repair(afresh, progress)
        });
    }

    /// Returns the time until the next run, or `None` if a run is due.
    pub fn time_to_next_run(&self) -> Option<Duration> {
        self.run_due
            .checked_sub(self.host.kernel.now())
            .filter(|left| !left.is_zero())
    }

    /// The load of the devices in use is read once in each `[daemon] poll`, for the usage.
    fn time_to_load_reading(&self) -> Duration {
        let due = self.last_observation + self.drift.config().settings.poll();
        time_until(self.usage.borrow().needs_readings().then_some(due))
    }

    fn reload(
        &mut self,
        apply_request: &ApplyRequest,
        cause: &ChangeCause,
        client: Option<&ReconcileMessageSender>,
    ) {
        if apply_request
            .config_files
            .is_some_and(|files| files != self.source.identity())
        {
            let message = format!("the daemon is running, and its config is {}", self.source);
            let problem = Problem::invalid(
                ProblemCode::OtherConfig,
                message,
                "leave out --config, or stop the daemon first",
            );
            send_to_client(
                client,
                ReconcileMessage::Report(ReconcileReport::of_problem(problem)),
            );
            return;
        }
        let config = self.source.load();
        log_unknown_accounts(&config);
        let mut problems = self
            .listeners
            .as_mut()
            .map(|listeners| listeners.configure(&config))
            .unwrap_or_default();
        problems.extend(self.pools.blocked_settings(&config));
        let request = ReconcileRequest {
            mode: ReconcileMode::Apply,
            gpus: apply_request.gpus.clone(),
            ignore_stopped: apply_request.ignore_stopped_guests,
            repair_policy: None,
        };
        self.systemd
            .expect_progress(config.settings.host.deadline());
        let occasion = ReconcileTrigger {
            cause,
            gpus: &request.gpus,
            logs_in_full: true,
            client,
        };
        self.run(&occasion, problems, |drift, progress| {
            drift.apply(config, &request, progress)
        });
    }

    fn record_usage(&self, report: &ReconcileReport) {
        self.usage.borrow_mut().record(report, self.drift.config());
    }

    fn publish_snapshot(&self, report: ReconcileReport, earlier: &HostSnapshot) {
        let mut snapshot = HostSnapshot::new(&self.host, self.drift.config(), report, earlier);
        snapshot.usage = self
            .usage
            .borrow_mut()
            .live_usage(self.documents.snapshots.is_watched());
        snapshot
            .daemon_problems
            .extend(snapshot.usage.problems.clone());
        snapshot
            .daemon_problems
            .extend(self.listeners.iter().flat_map(TcpListeners::problems));
        if let Some(stall) = &self.job_stall
            && !snapshot.report.observed.paused
        {
            snapshot.daemon_problems.push(stall.problem.clone());
        }
        snapshot.daemon_problems.extend(self.pools.problems.clone());
        snapshot.cluster = self.documents.snapshots.cluster.borrow().clone();
        let of_cluster = snapshot
            .cluster
            .as_ref()
            .and_then(|readings| readings.problem.clone());
        snapshot.daemon_problems.extend(of_cluster);
        let of_kubernetes = self
            .documents
            .snapshots
            .kubernetes_problems
            .borrow()
            .clone();
        snapshot.daemon_problems.extend(of_kubernetes);
        snapshot.pool_stall = self.pools.stall.clone();
        snapshot.pools = self.pools.pool_resources();
        snapshot.shares = self.pools.shares();
        self.documents.publish(&self.host, snapshot);
    }

    fn observe(&mut self) {
        let earlier = self.documents.snapshots.snapshot();
        let config = self.drift.config();
        self.expect_progress();
        let mut report = watch::observe_again(&self.host, config, &earlier.report);
        if !report.observed.paused {
            file_sync::plan_files(&self.host, config, &mut report);
        }
        // Only a run stores a fault, tells Nova of it, or resets the GPU.
        let faulty = GpuFaultSummary::all_in(&report);
        if faulty != self.faulty_gpus {
            self.faulty_gpus = faulty;
            self.run_due = Duration::ZERO;
        }
        // Only a run repairs a stored file.
        let is_damaged = |report: &ReconcileReport| {
            report
                .problems
                .iter()
                .any(|problem| problem.code == ProblemCode::StateDamaged)
        };
        if is_damaged(&report) && !is_damaged(&earlier.report) {
            self.run_due = Duration::ZERO;
        }
        self.record_usage(&report);
        self.publish_snapshot(report, &earlier);
        self.last_observation = Instant::now();
        self.systemd.expect_nothing();
        self.observation_due = self
            .documents
            .snapshots
            .is_watched()
            .then(|| Instant::now() + config.settings.api.refresh());
    }

    /// Makes a run whose report the daemon needs itself.
    fn run_and_report(
        &mut self,
        cause: &ChangeCause,
        gpus: &[PciAddress],
        logs_in_full: bool,
        run: impl FnOnce(&mut DriftController, ProgressCallback<'_>) -> ReconcileReport,
    ) -> ReconcileReport {
        let (client, mut messages) = tokio::sync::mpsc::unbounded_channel();
        let occasion = ReconcileTrigger {
            cause,
            gpus,
            logs_in_full,
            client: Some(&client),
        };
        self.run(&occasion, Vec::new(), run);
        match std::iter::from_fn(|| messages.try_recv().ok()).last() {
            Some(ReconcileMessage::Report(report)) => report,
            _ => ReconcileReport::default(),
        }
    }

    /// Makes a run, and publishes and logs its result. `problems` are reported with the run's own.
    fn run(
        &mut self,
        occasion: &ReconcileTrigger<'_>,
        problems: Vec<Problem>,
        run: impl FnOnce(&mut DriftController, ProgressCallback<'_>) -> ReconcileReport,
    ) {
        let systemd = &*self.systemd;
        let began = self.host.kernel.now();
        let root = &self.host.root;
        self.expect_progress();
        let progress = |event: ProgressEvent| {
            journal::log_event(&event);
            systemd.progress(&event);
            send_to_client(occasion.client, ReconcileMessage::Event(event));
        };
        let mut report = history::record_run(root, occasion.cause, &progress, |progress| {
            run(&mut self.drift, progress)
        });
        let config = self.drift.config();
        file_sync::update_files(&self.host, config, &mut report, &progress);
        history::record_rewritten_files(root, occasion.cause, &report);
        self.pools.note_run(&report);
        let published = self.documents.snapshots.snapshot();
        let has_new_health = |gpu_report: &GpuReconcileReport| {
            let earlier = published
                .report
                .gpus
                .iter()
                .find(|earlier| earlier.pci_address == gpu_report.pci_address);
            earlier.is_some_and(|earlier| {
                earlier.observed.health.state != gpu_report.observed.health.state
            })
        };
        if report.gpus.iter().any(has_new_health) {
            self.pools.wake();
        }

        // For a GPU that is not at its layout, only an observation says what `apply` would do.
        let is_unconverged = report.gpus.iter().any(|gpu_report| {
            !gpu_report.hangs()
                && matches!(
                    gpu_report.state,
                    GpuState::Pending | GpuState::Blocked | GpuState::Invalid | GpuState::Failed
                )
        });
        if !is_unconverged
            || occasion.logs_in_full
            || report.changed
            || report.gpus.iter().any(GpuReconcileReport::hangs)
        {
            let earlier = self.documents.snapshots.snapshot();
            let is_watched = self.documents.snapshots.is_watched();
            let merged = watch::after_run(&earlier.report, occasion.gpus, &report, is_watched);
            self.record_usage(&merged);
            self.publish_snapshot(merged, &earlier);
        }
        if occasion.logs_in_full {
            self.pools
                .notice(config, &self.documents.snapshots.snapshot().report);
        }
        if is_unconverged {
            self.observation_due = Some(Instant::now());
        }

        report.problems.extend(problems);
        let mut status = report.summary();
        if config.is_absent() {
            status += &format!("; no config in {}", self.source);
        }
        self.logger
            .log_report(&report, &status, occasion.logs_in_full);
        systemd.idle(&status);
        let poll = self.host.kernel.now() + config.settings.poll();
        self.run_due = match occasion.gpus {
            [] => self.drift.next_due(began).map_or(poll, |due| due.min(poll)),
            // The other GPUs have not been observed, and the status line is about them all.
            _ => Duration::ZERO,
        };
        // An `on_change` command that failed is not run again at every poll.
        let may_run_on_change = !report.observed.paused
            && (occasion.logs_in_full
                || !report.files.is_empty()
                || file_sync::has_unseen_vfs(&self.host, &report));
        let has_shares = |gpu_report: &GpuReconcileReport| {
            gpu_report.observed.is_pooled
                && gpu_report
                    .observed
                    .gpu
                    .as_ref()
                    .is_some_and(|gpu| gpu.cuda.is_some())
        };
        // A runtime starts its containers right after us, and they need their CDI files.
        let awaits_shares = report.gpus.iter().any(has_shares);
        send_to_client(occasion.client, ReconcileMessage::Report(report));
        if !awaits_shares {
            systemd.ready();
        }
        // `on_change` comes last, since a unit that it restarts is ordered after ours, and waits
        // for the start or the reload to end.
        if let Some(settings) = file_sync::due_on_change(&self.host, config)
            && may_run_on_change
        {
            self.on_change.run(settings.clone());
        }
    }
}

/// The engine does not wait for the user database, which can hang.
fn log_unknown_accounts(config: &Config) {
    report_unknown_accounts(config, |warnings| journal::log_all(&warnings));
}

fn time_until(due: Option<Instant>) -> Duration {
    due.map_or(Duration::MAX, |due| {
        due.saturating_duration_since(Instant::now())
    })
}

/// A client that has gone away does not stop the run.
fn send_to_client(client: Option<&ReconcileMessageSender>, message: ReconcileMessage) {
    if let Some(client) = client {
        _ = client.send(message);
    }
}
