//! Carries a job out. What a step will write is stored first, so that after a kill it can be run again.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{GpuState, PciAddress, Problem, ProblemCode, ProgressEvent};
use vgpuctl_core::paths::Root;
use vgpuctl_host::Host;

use super::{DeploymentMode, GpuMode, Job, JobGoal, JobStep, JobTargets, StepStatus, store};
use crate::database;
use crate::history::ChangeCause;
use crate::reconcile::{
    GpuReport, ProgressCallback, RunReport, is_paused, job_definitions, pause_refusal,
};

/// Each save is a few syncs.
const BETWEEN_SAVES: Duration = Duration::from_millis(500);

/// What a job needs of the daemon.
pub trait JobRunner {
    fn config(&self) -> &Config;
    fn plan(&self, config: &Config, gpus: &[PciAddress]) -> RunReport;
    fn apply(
        &mut self,
        gpus: Vec<PciAddress>,
        cause: &ChangeCause,
        progress: ProgressCallback<'_>,
    ) -> RunReport;
}

/// After an error, or in a pause, it is to be called again with the job as it has left it.
pub fn run(host: &Host, runner: &mut impl JobRunner, job: &mut Job) -> Result<(), Problem> {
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
    fn gpus_in_progress(&self) -> Vec<PciAddress> {
        self.steps
            .iter()
            .filter(|step| step.status == StepStatus::InProgress)
            .map(|step| step.gpu)
            .collect()
    }
}

impl JobStep {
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

    /// `unmanage` may have deleted it.
    fn is_in_place(&self, root: &Root) -> bool {
        job_definitions::read(root, self.gpu).is_ok_and(|text| text == self.definition)
    }

    /// Its part of a report, with the reason if there is none.
    fn part_of<'a>(&self, report: &'a RunReport) -> Result<&'a GpuReport, Problem> {
        let gone = || {
            Problem::failed(
                ProblemCode::GpuMissing,
                format!("there is no GPU at {}", self.gpu),
                "look in `dmesg`",
            )
        };
        let found = report
            .gpus
            .iter()
            .find(|found| found.pci_address == self.gpu);
        found.ok_or_else(|| {
            report
                .problems
                .iter()
                .find(|problem| problem.is_error())
                .map_or_else(gone, Clone::clone)
        })
    }
}

/// Plans each GPU as if its definition were written. One that is blocked is thus not touched, nor taken on.
fn prepare(host: &Host, runner: &impl JobRunner, job: &mut Job) -> Result<(), Problem> {
    let (root, gpus) = (
        &host.root,
        job.steps.iter().map(|step| step.gpu).collect::<Vec<_>>(),
    );
    let (now, config) = (runner.plan(runner.config(), &gpus), runner.config());
    if now.observed.paused {
        return Err(pause_refusal());
    }
    let targets = JobTargets {
        report: &now,
        configs: &[config],
        hostname: &host.hostname(),
    };
    let mut proposed = config.clone();
    for step in &mut job.steps {
        (step.started, step.status) = (Some(database::now()), StepStatus::InProgress);
        let body = targets
            .check_host()
            .and_then(|()| wish(root, &targets, job.task, step.part_of(&now)?));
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
                (step.definition, step.earlier) = (
                    Some(text),
                    job_definitions::read(root, step.gpu).ok().flatten(),
                );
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
    for step in job
        .steps
        .iter_mut()
        .filter(|step| step.status == StepStatus::InProgress)
    {
        let problems = step
            .part_of(&plan)
            .map_or_else(|problem| vec![problem], |found| found.problems.clone());
        let is_refused = problems.iter().any(Problem::is_error);
        step.changes = step
            .part_of(&plan)
            .ok()
            .filter(|_| !is_refused)
            .map(|found| found.steps.clone())
            .unwrap_or_default();
        if is_refused || job.mode == DeploymentMode::Validate {
            step.end(problems.into_iter().map(unplaced));
        }
    }
    if job.mode == DeploymentMode::Validate {
        job.problems = plan.problems;
    }
    Ok(())
}

/// The line that it points at is in a file that was not written, or has been put back.
fn unplaced(problem: Problem) -> Problem {
    Problem {
        places: Vec::new(),
        ..problem
    }
}

/// The keys of the GPU's definition. `None` if it is to be left as it is.
fn wish(
    root: &Root,
    targets: &JobTargets<'_>,
    task: JobGoal,
    found: &GpuReport,
) -> Result<Option<String>, Problem> {
    found
        .observed
        .gpu
        .as_ref()
        .and_then(|gpu| targets.conflict(gpu))
        .map_or(Ok(()), Err)?;
    let is_whole = found
        .observed
        .gpu
        .as_ref()
        .is_none_or(|gpu| gpu.is_passed_through() || gpu.is_stranded())
        || found
            .observed
            .layout
            .as_ref()
            .is_some_and(|layout| layout.passthrough);
    let task = match task {
        JobGoal::Switch(GpuMode::Partitions) if !is_whole => return Ok(None),
        JobGoal::Switch(GpuMode::Partitions) => {
            store::last_cut(root, found.pci_address)?.unwrap_or(task)
        }
        _ => task,
    };
    Ok(Some(match task {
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

/// All GPUs in one run, so that a slow one holds up no other and Nova is told once.
fn deploy(root: &Root, runner: &mut impl JobRunner, job: &mut Job) -> Result<(), Problem> {
    for step in job
        .steps
        .iter_mut()
        .filter(|step| step.status == StepStatus::InProgress)
    {
        let written = match step.is_written {
            false => job_definitions::write(root, step.gpu, step.definition.as_deref()),
            true => step
                .is_in_place(root)
                .then_some(())
                .ok_or_else(|| overtaken(step.gpu)),
        };
        match written {
            Ok(()) => step.is_written = true,
            Err(problem) => step.end([problem]),
        }
    }
    let (gpus, cause) = (
        job.gpus_in_progress(),
        ChangeCause {
            job: Some(job.id),
            ..ChangeCause::of(&job.who, "job")
        },
    );
    if gpus.is_empty() {
        return Ok(());
    }
    let shared = Mutex::new((job, None::<Instant>));
    let report = runner.apply(gpus.clone(), &cause, &|event| {
        let (job, saved) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
        let has_ended = note_progress(job, &event);
        if has_ended || saved.is_none_or(|saved| saved.elapsed() > BETWEEN_SAVES) {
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
        conclude(root, step, &report);
    }
    job.problems = report.problems;
    Ok(())
}

/// Says whether a step has ended.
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

fn overtaken(gpu: PciAddress) -> Problem {
    let message = format!("since the job began, {gpu} has been let go or put in the config");
    Problem::failed(
        ProblemCode::ChangedMeanwhile,
        message,
        "`vgpuctl plan` shows what it follows",
    )
}

fn conclude(root: &Root, step: &mut JobStep, report: &RunReport) {
    let own = job_definitions::path(root, step.gpu).display().to_string();
    let mut problems = Vec::new();
    match step.part_of(report) {
        Ok(found) => {
            problems.extend(found.problems.iter().cloned().map(unplaced));
            let is_applied = found.state == GpuState::Converged
                && found
                    .definition
                    .as_ref()
                    .is_some_and(|at| at.starts_with(&own));
            // After a kill the daemon's first run has done the rest, and the plan still says what that was.
            if !found.steps.is_empty() || !is_applied {
                step.changes.clone_from(&found.steps);
            }
            if !is_applied && !problems.iter().any(Problem::is_error) {
                problems.push(overtaken(step.gpu));
            }
        }
        Err(problem) => problems.push(problem),
    }
    // Otherwise the daemon would make the change later, of a job that is said to have failed.
    if problems.iter().any(Problem::is_error) && step.is_in_place(root) {
        problems.extend(job_definitions::write(root, step.gpu, step.earlier.as_deref()).err());
    }
    step.end(problems);
}
