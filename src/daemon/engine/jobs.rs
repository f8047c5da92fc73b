//! The engine's part in jobs: it runs the oldest unfinished one, and retries if the database fails.

use std::time::Instant;

use vgpuctl_agent::history::ChangeCause;
use vgpuctl_agent::jobs::{self, Job};
use vgpuctl_agent::reconcile::{
    self, ProgressCallback, ReconcileMode, ReconcileReport, ReconcileRequest,
};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{PciAddress, Problem, escape_line};
use vgpuctl_nova::file_sync;

use super::{DATABASE_RETRY, DaemonEngine};

/// A failure that keeps every job waiting.
pub struct JobStall {
    pub problem: Problem,
    /// This job was running, and may have got further than the database knows.
    job: Option<Job>,
}

impl DaemonEngine {
    pub(super) fn run_next_job(&mut self) {
        let host = self.host.clone();
        let mut stall = self.job_stall.take();
        let mut job = stall.as_mut().and_then(|stall| stall.job.take());
        let mut run_job = || {
            if job.is_none() {
                job = jobs::store::oldest_unfinished(&host.root)?;
            }
            job.as_mut()
                .map(|job| jobs::run(&host, self, job))
                .transpose()
        };
        self.jobs_due = match run_job() {
            Ok(ran) => ran.map(|()| Instant::now()),
            Err(problem) => {
                if stall.is_none_or(|stall| stall.problem != problem) {
                    tracing::warn!(
                        code = problem.code.name(),
                        "jobs have to wait: {} ({})",
                        escape_line(&problem.message),
                        problem.remedy
                    );
                }
                self.job_stall = Some(JobStall { problem, job });
                Some(Instant::now() + DATABASE_RETRY)
            }
        };
        self.systemd.expect_nothing();
    }
}

/// A job goes by the config in force, so it applies no edit that the operator has not reloaded.
impl jobs::DaemonAccessForJobs for DaemonEngine {
    fn config(&self) -> &Config {
        self.drift.config()
    }

    fn plan(&self, config: &Config, gpus: &[PciAddress]) -> ReconcileReport {
        self.systemd
            .expect_progress(config.settings.host.deadline());
        let request = ReconcileRequest {
            gpus: gpus.to_vec(),
            ..ReconcileRequest::default()
        };
        let mut report = reconcile::run(&self.host, config, &request, &|_| {});
        file_sync::plan_files(&self.host, config, &mut report);
        report
    }

    fn apply(
        &mut self,
        gpus: Vec<PciAddress>,
        cause: &ChangeCause,
        job_progress: ProgressCallback<'_>,
    ) -> ReconcileReport {
        let request = ReconcileRequest {
            mode: ReconcileMode::Apply,
            gpus,
            ..ReconcileRequest::default()
        };
        self.run_and_report(cause, &request.gpus, true, |drift, progress| {
            drift.apply_for_job(&request, &|event| {
                job_progress(event.clone());
                progress(event);
            })
        })
    }
}
