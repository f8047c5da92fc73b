//! Tracks each GPU between the daemon's runs, and decides what the daemon may repair by itself.
//!
//! The daemon restores devices at once, removes only what has long been idle, and backs off from a
//! GPU that keeps failing. All times are on the host's clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    DeviceUseState, GpuDeviceOrInstance, GpuState, ObservedGpu, PciAddress, Problem, ProblemCode,
    ProblemKind, Step,
};
use vgpuctl_host::Host;

use super::boot_state::{self, AppliedConfigRecord};
use super::repair_cause::{self, EarlierAttempt};
use super::{
    GpuReconcileReport, ProgressCallback, ReconcileMode, ReconcileReport, ReconcileRequest, run,
};

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(15 * 60);

/// The parts of each GPU that a pool has taken back.
pub type ReleasedPartsByGpu = BTreeMap<PciAddress, BTreeSet<GpuDeviceOrInstance>>;

/// The limits on a run that nobody asked for.
#[derive(Clone, Debug, Default)]
pub struct RepairPolicy {
    /// The run waits for a driver that is still loading.
    pub waits_for_driver: bool,
    gpus: BTreeMap<PciAddress, GpuRepairPolicy>,
    for_other_gpus: GpuRepairPolicy,
}

impl RepairPolicy {
    pub(super) fn for_gpu(&self, gpu: PciAddress) -> &GpuRepairPolicy {
        self.gpus.get(&gpu).unwrap_or(&self.for_other_gpus)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct GpuRepairPolicy {
    /// These parts have been idle for `[daemon] settle`. Nothing else that is live may be removed.
    pub settled: BTreeSet<GpuDeviceOrInstance>,
    /// These parts were seen within `[daemon] settle`, and so are still kept if they have vanished.
    pub recent: BTreeSet<GpuDeviceOrInstance>,
    /// A pool has taken these back, so they need not settle.
    pub released: BTreeSet<GpuDeviceOrInstance>,
    /// The wanted layout waits for an `apply`.
    pub awaits_apply: bool,
    /// The GPU had a record. If it has none now, `unmanage` took that away.
    pub was_managed: bool,
    /// The GPU is not to be tried again yet, because of this failure.
    pub backoff: Option<GpuRetryBackoff>,
}

#[derive(Clone, Debug)]
pub(super) struct GpuRetryBackoff {
    /// A GPU whose fingerprint has changed is tried again at once.
    pub fingerprint: GpuFingerprint,
    /// The causes are also kept in memory, since a full `/run` cannot store them.
    pub causes: Vec<Problem>,
    retry_at: Duration,
}

/// Enough of a GPU to tell that something has happened to it, such as its driver arriving.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct GpuFingerprint {
    driver: Option<String>,
    is_driver_loaded: bool,
    unbind_locked: bool,
    lacks_nvml: bool,
    mig_mode: bool,
    types: usize,
    ready_vfs: usize,
    mig_instances: usize,
    vgpus: usize,
}

impl GpuFingerprint {
    pub fn of(gpu: &ObservedGpu) -> Self {
        Self {
            driver: gpu.driver.clone(),
            is_driver_loaded: gpu.is_driver_loaded,
            unbind_locked: gpu.unbind_locked,
            lacks_nvml: gpu.nvml_unavailable.is_some(),
            mig_mode: gpu.mig_mode,
            types: gpu
                .catalogue
                .as_ref()
                .map_or(0, |catalogue| catalogue.types.len()),
            ready_vfs: gpu.vfs.iter().filter(|vf| vf.ready).count(),
            mig_instances: gpu.mig_instances.len(),
            vgpus: gpu.vgpus.len(),
        }
    }
}

#[derive(Default)]
struct GpuDriftState {
    /// The map has the time at which each part was first seen idle, or `None` while it is busy.
    idle_since: BTreeMap<GpuDeviceOrInstance, Option<Duration>>,
    /// A change of the GPU was blocked, or was undone after it had removed something.
    unfinished: bool,
    was_managed: bool,
    /// A change of the GPU waits only for devices to settle.
    settling: bool,

    failures: u32,
    retry: Option<GpuRetryBackoff>,
}

pub struct DriftController {
    host: Host,
    config: Config,
    /// The daemon's start counts as a request to apply the config, and that run has yet to be made.
    needs_first_apply: bool,
    /// Only these GPUs have been asked to follow this config. `None` means that all have.
    requested_gpus: Option<BTreeSet<PciAddress>>,
    gpus: BTreeMap<PciAddress, GpuDriftState>,
}

impl DriftController {
    /// Creates the controller. A restart with the config that was already applied, as after a crash
    /// or an upgrade, does not count as a request to apply it.
    pub fn new(host: Host, config: Config) -> Self {
        let earlier = boot_state::applied_config(&host.root, config.digest);
        let mut gpus: BTreeMap<PciAddress, GpuDriftState> = BTreeMap::new();
        if let Some(applied) = &earlier {
            for gpu in &applied.unfinished {
                gpus.entry(*gpu).or_default().unfinished = true;
            }
            for gpu in &applied.managed {
                gpus.entry(*gpu).or_default().was_managed = true;
            }
        }
        Self {
            host,
            config,
            needs_first_apply: earlier.is_none(),
            requested_gpus: None,
            gpus,
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Applies a config, for an `apply` or a reload.
    pub fn apply(
        &mut self,
        config: Config,
        request: &ReconcileRequest,
        progress: ProgressCallback<'_>,
    ) -> ReconcileReport {
        boot_state::note_applied_config(&self.host.root, None);
        let report = run(&self.host, &config, request, progress);
        if !report.observed.paused {
            if request.gpus.is_empty() {
                self.requested_gpus = None;
            } else if self.needs_first_apply || config.digest != self.config.digest {
                self.requested_gpus = Some(BTreeSet::new());
            }
            if let Some(requested_gpus) = &mut self.requested_gpus {
                requested_gpus.extend(&request.gpus);
            }
            self.config = config;
            self.needs_first_apply = false;
        }
        self.record_run(&report, true);
        report
    }

    /// Makes a job's run. The run counts as a request for the job's GPUs alone, even if it is
    /// killed and the daemon starts again.
    pub fn apply_for_job(
        &mut self,
        request: &ReconcileRequest,
        progress: ProgressCallback<'_>,
    ) -> ReconcileReport {
        let report = run(&self.host, &self.config, request, progress);
        if !report.observed.paused
            && let Some(requested_gpus) = &mut self.requested_gpus
        {
            requested_gpus.extend(&request.gpus);
        }
        self.record_run(&report, true);
        report
    }

    /// Makes a run that nobody asked for. If `afresh` is set, the run waits for the driver and
    /// ignores past failures.
    pub fn repair(&mut self, afresh: bool, progress: ProgressCallback<'_>) -> ReconcileReport {
        let request = ReconcileRequest {
            mode: ReconcileMode::Apply,
            ..ReconcileRequest::default()
        };
        if self.needs_first_apply {
            return self.apply(self.config.clone(), &request, progress);
        }
        let mut report = run(
            &self.host,
            &self.config,
            &ReconcileRequest {
                repair_policy: Some(self.repair_policy(afresh)),
                ..request
            },
            progress,
        );
        for gpu_report in &mut report.gpus {
            let earlier = self
                .gpus
                .get(&gpu_report.pci_address)
                .map(|drift| EarlierAttempt {
                    failure: drift.retry.as_ref().and_then(|retry| retry.causes.first()),
                    was_waiting: drift.unfinished || drift.settling,
                });
            gpu_report.repair_cause = repair_cause::of(gpu_report, &earlier.unwrap_or_default());
        }
        self.record_run(&report, false);
        report
    }

    /// Makes a run over these GPUs for their pools. The run removes the released parts at once, and
    /// is a repair in all else.
    pub fn apply_for_pools(
        &mut self,
        released: ReleasedPartsByGpu,
        progress: ProgressCallback<'_>,
    ) -> ReconcileReport {
        let mut policy = self.repair_policy(false);
        let gpus = released.keys().copied().collect();
        for (gpu, parts) in released {
            let gpu_policy = policy.gpus.entry(gpu).or_default();
            gpu_policy.released = parts;
            gpu_policy.awaits_apply = false;
            gpu_policy.backoff = None;
        }
        let request = ReconcileRequest {
            mode: ReconcileMode::Apply,
            gpus,
            ignore_stopped: false,
            repair_policy: Some(policy),
        };
        let report = run(&self.host, &self.config, &request, progress);
        self.record_run(&report, false);
        report
    }

    fn repair_policy(&self, afresh: bool) -> RepairPolicy {
        let now = self.host.kernel.now();
        let settings = &self.config.settings;
        let mut gpus = BTreeMap::new();
        for (gpu, drift) in &self.gpus {
            let has_settled = |part: &GpuDeviceOrInstance| {
                drift.idle_since[part].is_some_and(|since| since + settings.settle() <= now)
            };
            let (settled, recent) = drift.idle_since.keys().copied().partition(has_settled);
            let is_unapplied = self
                .requested_gpus
                .as_ref()
                .is_some_and(|requested_gpus| !requested_gpus.contains(gpu));
            let policy = GpuRepairPolicy {
                settled,
                recent,
                released: BTreeSet::new(),
                awaits_apply: is_unapplied || drift.unfinished && !settings.finish_blocked(),
                was_managed: drift.was_managed,
                backoff: drift
                    .retry
                    .clone()
                    .filter(|attempt| now < attempt.retry_at && !afresh),
            };
            gpus.insert(*gpu, policy);
        }
        RepairPolicy {
            waits_for_driver: afresh,
            gpus,
            for_other_gpus: GpuRepairPolicy {
                awaits_apply: self.requested_gpus.is_some(),
                ..GpuRepairPolicy::default()
            },
        }
    }

    /// Returns the first time after `since` at which a retry is due, or a device will have settled.
    pub fn next_due(&self, since: Duration) -> Option<Duration> {
        let retries = self
            .gpus
            .values()
            .filter_map(|drift| Some(drift.retry.as_ref()?.retry_at));
        let waiting = self.gpus.values().filter(|drift| drift.settling);
        let idle = waiting.flat_map(|drift| drift.idle_since.values().flatten());
        retries
            .chain(idle.map(|idle_since| *idle_since + self.config.settings.settle()))
            .filter(|due| *due > since)
            .min()
    }

    fn record_run(&mut self, report: &ReconcileReport, was_asked: bool) {
        let now = self.host.kernel.now();
        let settle = self.config.settings.settle();
        if report.observed.paused {
            // Nobody is watching, so nothing is known to stay idle.
            for drift in self.gpus.values_mut() {
                for since in drift.idle_since.values_mut() {
                    *since = None;
                }
                drift.retry = None;
            }
        }

        for gpu in &report.gpus {
            let drift = self.gpus.entry(gpu.pci_address).or_default();
            drift.note_idle(gpu, report, now, settle);
            drift.note_outcome(gpu, was_asked, now);
        }
        if !self.needs_first_apply && self.requested_gpus.is_none() {
            let gpus_where = |predicate: fn(&GpuDriftState) -> bool| {
                self.gpus
                    .iter()
                    .filter(|(_, drift)| predicate(drift))
                    .map(|(gpu, _)| *gpu)
                    .collect()
            };
            let applied = AppliedConfigRecord {
                config: self.config.digest,
                unfinished: gpus_where(|drift| drift.unfinished),
                managed: gpus_where(|drift| drift.was_managed),
            };
            boot_state::note_applied_config(&self.host.root, Some(&applied));
        }
    }
}

impl GpuDriftState {
    fn note_idle(
        &mut self,
        gpu_report: &GpuReconcileReport,
        report: &ReconcileReport,
        now: Duration,
        settle: Duration,
    ) {
        let Some(gpu) = &gpu_report.observed.gpu else {
            self.idle_since.clear();
            return;
        };
        let whole = report.passthrough_use(gpu);
        let devices = gpu_report.observed.uses.iter().chain(&whole);
        let busy = devices.map(|usage| {
            matches!(usage.kind, DeviceUseState::Held | DeviceUseState::Claimed) && !usage.settling
        });
        let busy = busy.chain(
            gpu.mig_instances
                .iter()
                .map(|live| !live.processes.is_empty()),
        );
        let seen: BTreeMap<GpuDeviceOrInstance, bool> = gpu.parts().zip(busy).collect();
        self.idle_since.retain(|part, since| {
            seen.contains_key(part) || *since.get_or_insert(now) + settle > now
        });
        for (part, is_busy) in seen {
            let since = self.idle_since.entry(part).or_default();
            *since = if is_busy { None } else { since.or(Some(now)) };
        }
    }

    fn note_outcome(&mut self, gpu_report: &GpuReconcileReport, was_asked: bool, now: Duration) {
        let has_problem = |code| gpu_report.problem(code).is_some();
        let is_blocked = if was_asked {
            gpu_report
                .problems
                .iter()
                .any(|problem| problem.kind == ProblemKind::Blocked)
        } else {
            has_problem(ProblemCode::DeviceHeld) || has_problem(ProblemCode::DeviceClaimed)
        };
        // A GPU's fault is no failure of the run's, and must not keep the next run from resetting it.
        let is_of_run = |problem: &&Problem| {
            problem.kind == ProblemKind::Failed && problem.code != ProblemCode::GpuFailed
        };
        let causes: Vec<Problem> = gpu_report
            .problems
            .iter()
            .filter(is_of_run)
            .cloned()
            .collect();
        let has_failed = gpu_report.state == GpuState::Failed && !causes.is_empty();
        let was_undone = has_failed && gpu_report.steps.iter().any(Step::removes);
        self.unfinished &= !was_asked && gpu_report.state != GpuState::Converged;
        self.unfinished |= is_blocked || was_undone;
        self.was_managed = self.was_managed && !was_asked || gpu_report.observed.layout.is_some();
        // A failed GPU's reset waits for its devices to settle too.
        self.settling =
            has_problem(ProblemCode::DeviceSettling) || has_problem(ProblemCode::GpuFailed);
        if gpu_report.is_backing_off {
            return;
        }
        let fingerprint = match &gpu_report.observed.gpu {
            Some(gpu) if has_failed => Some(GpuFingerprint::of(gpu)),
            _ => None,
        };
        let is_same = self
            .retry
            .as_ref()
            .is_none_or(|earlier| Some(&earlier.fingerprint) == fingerprint.as_ref());
        if was_asked || gpu_report.state == GpuState::Converged || has_failed && !is_same {
            self.failures = 0;
        }
        let delay = FIRST_RETRY_DELAY
            .saturating_mul(1 << self.failures.min(16))
            .min(MAX_RETRY_DELAY);
        self.failures += u32::from(has_failed);
        self.retry = fingerprint.map(|fingerprint| GpuRetryBackoff {
            fingerprint,
            causes,
            retry_at: now + delay,
        });
    }
}
