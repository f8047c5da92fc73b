//! What the daemon remembers between runs, and so what it may do without being asked.
//!
//! It restores at once, removes only what has long been idle, and backs off from a GPU that keeps
//! failing. All times are on the host's clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    Gpu, GpuPart, GpuState, PciAddress, Problem, ProblemCode, ProblemKind, Step, UseKind,
};
use vgpuctl_host::Host;

use super::boot_notes::{self, AppliedConfig};
use super::{GpuReport, ProgressCallback, RunMode, RunReport, RunRequest, run};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(15 * 60);

/// For each GPU, the parts that a pool has taken back.
pub type ReleasedParts = BTreeMap<PciAddress, BTreeSet<GpuPart>>;

/// The limits on a run that nobody asked for.
#[derive(Clone, Debug, Default)]
pub struct RepairPolicy {
    /// Wait for a driver that is still loading.
    pub patient: bool,
    gpus: BTreeMap<PciAddress, GpuRepairPolicy>,
    others: GpuRepairPolicy,
}

impl RepairPolicy {
    pub(super) fn leeway(&self, gpu: PciAddress) -> &GpuRepairPolicy {
        self.gpus.get(&gpu).unwrap_or(&self.others)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct GpuRepairPolicy {
    /// Idle for `[daemon] settle`. Nothing else that is live may be removed.
    pub settled: BTreeSet<GpuPart>,
    /// Seen within `[daemon] settle`, and so still to be kept if it has vanished.
    pub recent: BTreeSet<GpuPart>,
    /// A pool has taken these back, so they need not settle.
    pub spent: BTreeSet<GpuPart>,
    /// The wanted layout waits for an `apply`.
    pub holds: bool,
    /// If it has no record now, `unmanage` took that away.
    pub was_managed: bool,
    /// It is not to be tried again yet.
    pub resting: Option<FailedAttempt>,
}

#[derive(Clone, Debug)]
pub(super) struct FailedAttempt {
    /// A GPU that no longer looks like this deserves another try at once.
    pub outline: GpuFingerprint,
    /// Kept here too, since a full `/run` takes no note of them.
    pub causes: Vec<Problem>,
}

/// Enough of a GPU to tell that something has happened to it, such as its driver arriving.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct GpuFingerprint {
    driver: Option<String>,
    is_driver_loaded: bool,
    unbind_locked: bool,
    is_blind: bool,
    mig_mode: bool,
    types: usize,
    ready_vfs: usize,
    mig_instances: usize,
    vgpus: usize,
}

impl GpuFingerprint {
    pub fn of(gpu: &Gpu) -> Self {
        Self {
            driver: gpu.driver.clone(),
            is_driver_loaded: gpu.is_driver_loaded,
            unbind_locked: gpu.unbind_locked,
            is_blind: gpu.blind.is_some(),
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
    /// When each part was first seen idle. `None` while it is busy.
    idle_since: BTreeMap<GpuPart, Option<Duration>>,
    /// A change of it was blocked, or was undone after it had removed something.
    unfinished: bool,
    was_managed: bool,
    /// A change of it waits for nothing but time.
    settling: bool,

    failures: u32,
    retry: Option<(Duration, FailedAttempt)>,
}

pub struct DriftController {
    host: Host,
    config: Config,
    /// Starting counts as asking, and that run has yet to be made.
    owes_start: bool,
    /// The GPUs that have been asked to follow this config, if not all have.
    only: Option<BTreeSet<PciAddress>>,
    gpus: BTreeMap<PciAddress, GpuDriftState>,
}

impl DriftController {
    /// A restart with the config that was already applied, as after a crash or an upgrade, asks for nothing.
    pub fn new(host: Host, config: Config) -> Self {
        let earlier = boot_notes::asked(&host.root, config.digest);
        let mut gpus: BTreeMap<PciAddress, GpuDriftState> = BTreeMap::new();
        if let Some(AppliedConfig {
            unfinished,
            managed,
            ..
        }) = &earlier
        {
            unfinished
                .iter()
                .for_each(|gpu| gpus.entry(*gpu).or_default().unfinished = true);
            managed
                .iter()
                .for_each(|gpu| gpus.entry(*gpu).or_default().was_managed = true);
        }
        Self {
            host,
            config,
            owes_start: earlier.is_none(),
            only: None,
            gpus,
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// An `apply` or a reload.
    pub fn apply(
        &mut self,
        config: Config,
        request: &RunRequest,
        progress: ProgressCallback<'_>,
    ) -> RunReport {
        boot_notes::note_asked(&self.host.root, None);
        let report = run(&self.host, &config, request, progress);
        if !report.observed.paused {
            if request.gpus.is_empty() {
                self.only = None;
            } else if self.owes_start || config.digest != self.config.digest {
                self.only = Some(BTreeSet::new());
            }
            self.only
                .iter_mut()
                .for_each(|only| only.extend(&request.gpus));
            (self.config, self.owes_start) = (config, false);
        }
        self.learn(&report, true);
        report
    }

    /// It asks for its own GPUs alone, even if it is killed and the daemon starts again.
    pub fn apply_for_job(
        &mut self,
        request: &RunRequest,
        progress: ProgressCallback<'_>,
    ) -> RunReport {
        let report = run(&self.host, &self.config, request, progress);
        self.only
            .iter_mut()
            .filter(|_| !report.observed.paused)
            .for_each(|only| only.extend(&request.gpus));
        self.learn(&report, true);
        report
    }

    /// A run that nobody asked for. With `afresh` it waits for the driver, and forgets past failures.
    pub fn repair(&mut self, afresh: bool, progress: ProgressCallback<'_>) -> RunReport {
        let request = RunRequest {
            intent: RunMode::Apply,
            ..RunRequest::default()
        };
        if self.owes_start {
            return self.apply(self.config.clone(), &request, progress);
        }
        let report = run(
            &self.host,
            &self.config,
            &RunRequest {
                unasked: Some(self.limits(afresh)),
                ..request
            },
            progress,
        );
        self.learn(&report, false);
        report
    }

    /// A run over these GPUs for their pools. It removes at once what is spent, and is unasked for all else.
    pub fn apply_for_pools(
        &mut self,
        spent: ReleasedParts,
        progress: ProgressCallback<'_>,
    ) -> RunReport {
        let (mut limits, gpus) = (self.limits(false), spent.keys().copied().collect());
        for (gpu, spent) in spent {
            let leeway = limits.gpus.entry(gpu).or_default();
            (leeway.spent, leeway.holds, leeway.resting) = (spent, false, None);
        }
        let request = RunRequest {
            intent: RunMode::Apply,
            gpus,
            ignore_stopped: false,
            unasked: Some(limits),
        };
        let report = run(&self.host, &self.config, &request, progress);
        self.learn(&report, false);
        report
    }

    fn limits(&self, afresh: bool) -> RepairPolicy {
        let is_unasked =
            |gpu: &PciAddress| self.only.as_ref().is_some_and(|only| !only.contains(gpu));
        let (now, settings) = (self.host.kernel.now(), &self.config.settings);
        let leeway = |(gpu, watched): (&PciAddress, &GpuDriftState)| {
            let has_settled = |part: &GpuPart| {
                watched.idle_since[part].is_some_and(|at| at + settings.settle() <= now)
            };
            let (settled, recent) = watched.idle_since.keys().copied().partition(has_settled);
            let resting = watched.retry.clone().filter(|(at, _)| now < *at && !afresh);
            let holds = is_unasked(gpu) || watched.unfinished && !settings.finish_blocked();
            let was_managed = watched.was_managed;
            let resting = resting.map(|(_, seen)| seen);
            (
                *gpu,
                GpuRepairPolicy {
                    settled,
                    recent,
                    spent: BTreeSet::new(),
                    holds,
                    was_managed,
                    resting,
                },
            )
        };
        RepairPolicy {
            patient: afresh,
            gpus: self.gpus.iter().map(leeway).collect(),
            others: GpuRepairPolicy {
                holds: self.only.is_some(),
                ..GpuRepairPolicy::default()
            },
        }
    }

    /// The time after `since` at which a retry is due, or a device will have settled.
    pub fn next_due(&self, since: Duration) -> Option<Duration> {
        let retries = self
            .gpus
            .values()
            .filter_map(|watched| Some(watched.retry.as_ref()?.0));
        let waiting = self.gpus.values().filter(|watched| watched.settling);
        let idle = waiting.flat_map(|watched| watched.idle_since.values().flatten());
        retries
            .chain(idle.map(|at| *at + self.config.settings.settle()))
            .filter(|at| *at > since)
            .min()
    }

    fn learn(&mut self, report: &RunReport, was_asked: bool) {
        let (now, settle) = (self.host.kernel.now(), self.config.settings.settle());
        if report.observed.paused {
            // Nobody is watching, so nothing is known to stay idle.
            for watched in self.gpus.values_mut() {
                watched
                    .idle_since
                    .values_mut()
                    .for_each(|since| *since = None);
                watched.retry = None;
            }
        }

        for gpu in &report.gpus {
            let watched = self.gpus.entry(gpu.pci_address).or_default();
            watched.note_idle(gpu, report, now, settle);
            watched.note_outcome(gpu, was_asked, now);
        }
        if !self.owes_start && self.only.is_none() {
            let those = |is_so: fn(&GpuDriftState) -> bool| {
                self.gpus
                    .iter()
                    .filter(|(_, watched)| is_so(watched))
                    .map(|(gpu, _)| *gpu)
                    .collect()
            };
            let asked = AppliedConfig {
                config: self.config.digest,
                unfinished: those(|w| w.unfinished),
                managed: those(|w| w.was_managed),
            };
            boot_notes::note_asked(&self.host.root, Some(&asked));
        }
    }
}

impl GpuDriftState {
    fn note_idle(
        &mut self,
        found: &GpuReport,
        report: &RunReport,
        now: Duration,
        settle: Duration,
    ) {
        let Some(gpu) = &found.observed.gpu else {
            return self.idle_since.clear();
        };
        let whole = report.whole_use(gpu);
        let devices = found.observed.uses.iter().chain(&whole);
        let busy = devices
            .map(|usage| matches!(usage.kind, UseKind::Held | UseKind::Claimed) && !usage.settling);
        let busy = busy.chain(
            gpu.mig_instances
                .iter()
                .map(|live| !live.processes.is_empty()),
        );
        let seen: BTreeMap<GpuPart, bool> = gpu.parts().zip(busy).collect();
        self.idle_since.retain(|part, since| {
            seen.contains_key(part) || *since.get_or_insert(now) + settle > now
        });
        for (part, is_busy) in seen {
            let since = self.idle_since.entry(part).or_default();
            *since = since.or(Some(now)).filter(|_| !is_busy);
        }
    }

    fn note_outcome(&mut self, found: &GpuReport, was_asked: bool, now: Duration) {
        let has = |code: ProblemCode| found.problems.iter().any(|problem| problem.code == code);
        let is_blocked = match was_asked {
            true => found
                .problems
                .iter()
                .any(|problem| problem.kind == ProblemKind::Blocked),
            false => has(ProblemCode::DeviceHeld) || has(ProblemCode::DeviceClaimed),
        };
        // A GPU's fault is no failure of the run's, and must not keep the next run from resetting it.
        let is_of_run = |problem: &&Problem| {
            problem.kind == ProblemKind::Failed && problem.code != ProblemCode::GpuFailed
        };
        let causes: Vec<Problem> = found.problems.iter().filter(is_of_run).cloned().collect();
        let has_failed = found.state == GpuState::Failed && !causes.is_empty();
        let was_undone = has_failed && found.steps.iter().any(Step::removes);
        self.unfinished &= !was_asked && found.state != GpuState::Converged;
        self.unfinished |= is_blocked || was_undone;
        self.was_managed = self.was_managed && !was_asked || found.observed.layout.is_some();
        self.settling = has(ProblemCode::DeviceSettling);
        if found.rested {
            return;
        }
        let outline = found
            .observed
            .gpu
            .as_ref()
            .map(GpuFingerprint::of)
            .filter(|_| has_failed);
        let is_same = self
            .retry
            .as_ref()
            .is_none_or(|(_, earlier)| Some(&earlier.outline) == outline.as_ref());
        if was_asked || found.state == GpuState::Converged || has_failed && !is_same {
            self.failures = 0;
        }
        let pause = FIRST_RETRY
            .saturating_mul(1 << self.failures.min(16))
            .min(LONGEST_RETRY);
        self.failures += u32::from(has_failed);
        self.retry = outline.map(|outline| (now + pause, FailedAttempt { outline, causes }));
    }
}
