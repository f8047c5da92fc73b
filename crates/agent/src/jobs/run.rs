//! Carries a job out. What a step will write is stored first, so that after a kill it can be run again.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{GpuState, PciAddress, Problem, ProblemCode, ProgressEvent};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::Host;

use super::{
    DeploymentMode, GpuMode, Job, JobGoal, JobGpuProgress, JobTargetGpuFinder, StepStatus, store,
};
use crate::database;
use crate::history::ChangeCause;
use crate::reconcile::{
    GpuReconcileReport, ProgressCallback, ReconcileReport, is_paused, job_definitions,
    pause_refusal,
};

/// Progress is saved at most this often, as each save takes a few syncs.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);

/// The operations that a job needs from the daemon.
pub trait DaemonAccessForJobs {
    fn config(&self) -> &Config;
    fn plan(&self, config: &Config, gpus: &[PciAddress]) -> ReconcileReport;
    fn apply(
        &mut self,
        gpus: Vec<PciAddress>,
        cause: &ChangeCause,
        progress: ProgressCallback<'_>,
    ) -> ReconcileReport;
}

/// Carries the job out. After an error or a pause, the caller calls again with the job as this call
/// has left it.
pub fn run(
    host: &Host,
    runner: &mut impl DaemonAccessForJobs,
    job: &mut Job,
) -> Result<(), Problem> {
    if is_paused(host) {
        return Err(pause_refusal());
    }
    if job
        .steps
        .iter()
        .any(|step| step.status == StepStatus::NotStarted)
    {
        prepare(host, runner, job)?;
    }
    if !job.gpus_in_progress().is_empty() {
        store::save(&host.root, job)?;
        deploy(&host.root, runner, job)?;
    }
    job.ended.get_or_insert_with(database::now);
    store::save(&host.root, job)
}

impl Job {
    fn steps_in_progress(&mut self) -> impl Iterator<Item = &mut JobGpuProgress> {
        self.steps
            .iter_mut()
            .filter(|step| step.status == StepStatus::InProgress)
    }
    fn gpus_in_progress(&self) -> Vec<PciAddress> {
        self.steps
            .iter()
            .filter(|step| step.status == StepStatus::InProgress)
            .map(|step| step.gpu)
            .collect()
    }
}

impl JobGpuProgress {
    fn end(&mut self, problems: impl IntoIterator<Item = Problem>) {
        self.problems.extend(problems);
        let has_failed = self.problems.iter().any(Problem::is_error);
        self.status = if has_failed {
            StepStatus::Failed
        } else {
            StepStatus::Success
        };
        self.ended.get_or_insert_with(database::now);
    }

    /// Returns whether the step's definition is still on disk, as `unmanage` may have deleted it.
    fn has_definition_on_disk(&self, root: &HostRoot) -> bool {
        job_definitions::read(root, self.gpu).is_ok_and(|text| text == self.definition)
    }

    /// Finds the report of the step's GPU, or else the reason why there is none.
    fn report_in<'a>(
        &self,
        report: &'a ReconcileReport,
    ) -> Result<&'a GpuReconcileReport, Problem> {
        let gone = || {
            Problem::failed(
                ProblemCode::GpuMissing,
                format!("there is no GPU at {}", self.gpu),
                "look in `dmesg`",
            )
        };
        let gpu_report = report
            .gpus
            .iter()
            .find(|gpu_report| gpu_report.pci_address == self.gpu);
        gpu_report.ok_or_else(|| {
            report
                .problems
                .iter()
                .find(|problem| problem.is_error())
                .map_or_else(gone, Clone::clone)
        })
    }
}

/// Plans each GPU as if its definition were written. A GPU that is blocked is thus neither touched
/// nor taken on.
fn prepare(host: &Host, runner: &impl DaemonAccessForJobs, job: &mut Job) -> Result<(), Problem> {
    let root = &host.root;
    let gpus: Vec<_> = job.steps.iter().map(|step| step.gpu).collect();
    let config = runner.config();
    let current = runner.plan(config, &gpus);
    if current.observed.paused {
        return Err(pause_refusal());
    }
    let targets = JobTargetGpuFinder {
        report: &current,
        configs: &[config],
        hostname: &host.hostname(),
    };
    let mut proposed = config.clone();
    for step in &mut job.steps {
        step.started = Some(database::now());
        step.status = StepStatus::InProgress;
        let body = targets
            .check_host()
            .and_then(|()| definition_body(root, &targets, job.task, step.report_in(&current)?));
        match body {
            Ok(Some(body)) => {
                let text = format!(
                    "# Written by job {}. `vgpuctl unmanage {gpu}` deletes it.\n\
                     [[vgpu_definitions]]\npci_address = \"{gpu}\"\n{body}\n",
                    job.id,
                    gpu = step.gpu
                );
                proposed = proposed.with_file(
                    &job_definitions::path(root, step.gpu).display().to_string(),
                    &text,
                );
                step.definition = Some(text);
                step.earlier = job_definitions::read(root, step.gpu).ok().flatten();
            }
            Ok(None) => step.end([]),
            Err(problem) => step.end([problem]),
        }
    }
    let gpus = job.gpus_in_progress();
    if gpus.is_empty() {
        return Ok(());
    }
    let plan = runner.plan(&proposed, &gpus);
    let is_validation = job.mode == DeploymentMode::Validate;
    for step in job.steps_in_progress() {
        let (problems, changes) = match step.report_in(&plan) {
            Ok(gpu_report) => (gpu_report.problems.clone(), gpu_report.steps.clone()),
            Err(problem) => (vec![problem], Vec::new()),
        };
        let is_refused = problems.iter().any(Problem::is_error);
        step.changes = if is_refused { Vec::new() } else { changes };
        if is_refused || is_validation {
            step.end(problems.into_iter().map(without_locations));
        }
    }
    if is_validation {
        job.problems = plan.problems;
    }
    Ok(())
}

/// Removes a problem's locations, which are in a file that was not written or has been put back.
fn without_locations(problem: Problem) -> Problem {
    Problem {
        places: Vec::new(),
        ..problem
    }
}

/// Returns the keys of the GPU's definition, or `None` if the GPU is to be left as it is.
fn definition_body(
    root: &HostRoot,
    targets: &JobTargetGpuFinder<'_>,
    goal: JobGoal,
    gpu_report: &GpuReconcileReport,
) -> Result<Option<String>, Problem> {
    let gpu = gpu_report.observed.gpu.as_ref();
    if let Some(conflict) = gpu.and_then(|gpu| targets.conflict(gpu)) {
        return Err(conflict);
    }
    let is_whole = gpu.is_none_or(|gpu| gpu.is_passed_through() || gpu.is_half_unbound())
        || gpu_report
            .observed
            .layout
            .as_ref()
            .is_some_and(|layout| layout.passthrough);
    let goal = match goal {
        JobGoal::Switch(GpuMode::Partitions) if !is_whole => return Ok(None),
        JobGoal::Switch(GpuMode::Partitions) => {
            store::last_partitioning(root, gpu_report.pci_address)?.unwrap_or(goal)
        }
        _ => goal,
    };
    Ok(Some(match goal {
        JobGoal::Cut {
            count,
            series: None,
        } => format!("equal_vgpus = {count}"),
        JobGoal::Cut {
            count,
            series: Some(series),
        } => format!("equal_vgpus = {count}\nseries = \"{series}\""),
        JobGoal::Switch(GpuMode::Passthrough) => "passthrough = true".to_owned(),
        JobGoal::Switch(GpuMode::Partitions) => "vgpus = {}".to_owned(),
    }))
}

/// Writes the definitions and applies them in one run, so that a slow GPU holds up no other and
/// Nova is told once.
fn deploy(
    root: &HostRoot,
    runner: &mut impl DaemonAccessForJobs,
    job: &mut Job,
) -> Result<(), Problem> {
    for step in job.steps_in_progress() {
        let written = if !step.is_written {
            job_definitions::write(root, step.gpu, step.definition.as_deref())
        } else if step.has_definition_on_disk(root) {
            Ok(())
        } else {
            Err(changed_meanwhile(step.gpu))
        };
        match written {
            Ok(()) => step.is_written = true,
            Err(problem) => step.end([problem]),
        }
    }
    let gpus = job.gpus_in_progress();
    let cause = ChangeCause {
        job: Some(job.id),
        ..ChangeCause::of(&job.who, "job")
    };
    if gpus.is_empty() {
        return Ok(());
    }
    let shared = Mutex::new((job, None::<Instant>));
    let report = runner.apply(gpus.clone(), &cause, &|event| {
        let (job, saved) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
        let has_ended = note_progress(job, &event);
        if has_ended || saved.is_none_or(|saved| saved.elapsed() > SAVE_INTERVAL) {
            // The last save is the one that counts, and reports a failure.
            _ = store::save(root, job);
            *saved = Some(Instant::now());
        }
    });
    let (job, _) = shared.into_inner().unwrap_or_else(PoisonError::into_inner);
    if report.observed.paused {
        return Err(pause_refusal());
    }
    for step in job.steps.iter_mut().filter(|step| gpus.contains(&step.gpu)) {
        finish_step(root, step, &report);
    }
    job.problems = report.problems;
    Ok(())
}

/// Records an event in its GPU's step, and returns whether that step has ended.
fn note_progress(job: &mut Job, event: &ProgressEvent) -> bool {
    let (ProgressEvent::Starting { gpu, .. }
    | ProgressEvent::Finished {
        gpu,
        state: GpuState::Converged,
    }) = event
    else {
        return false;
    };
    let Some(step) = job.steps.iter_mut().find(|step| step.gpu == *gpu) else {
        return false;
    };
    match event {
        ProgressEvent::Starting { .. } => step.begun += 1,
        _ => step.end([]),
    }
    step.ended.is_some()
}

fn changed_meanwhile(gpu: PciAddress) -> Problem {
    let message = format!("since the job began, {gpu} has been let go or put in the config");
    Problem::failed(
        ProblemCode::ChangedMeanwhile,
        message,
        "`vgpuctl plan` shows what it follows",
    )
}

fn finish_step(root: &HostRoot, step: &mut JobGpuProgress, report: &ReconcileReport) {
    let job_file = job_definitions::path(root, step.gpu).display().to_string();
    let mut problems = Vec::new();
    match step.report_in(report) {
        Ok(gpu_report) => {
            problems.extend(gpu_report.problems.iter().cloned().map(without_locations));
            let is_applied = gpu_report.state == GpuState::Converged
                && gpu_report
                    .definition
                    .as_ref()
                    .is_some_and(|location| location.starts_with(&job_file));
            // After a kill the daemon's first run has done the rest, and the plan still says what that was.
            if !gpu_report.steps.is_empty() || !is_applied {
                step.changes.clone_from(&gpu_report.steps);
            }
            if !is_applied && !problems.iter().any(Problem::is_error) {
                problems.push(changed_meanwhile(step.gpu));
            }
        }
        Err(problem) => problems.push(problem),
    }
    // A failed job's definition is taken back, or the daemon would make the change later.
    if problems.iter().any(Problem::is_error) && step.has_definition_on_disk(root) {
        problems.extend(job_definitions::write(root, step.gpu, step.earlier.as_deref()).err());
    }
    step.end(problems);
}
