//! The calls that submit and read jobs.

use uuid::Uuid;
use vgpuctl_core::model::ProblemCode;

use crate::jobs::{DeploymentMode, Job, JobGoal, JobTargetGpuFinder, JobType, is_conflict, store};
use crate::pool::{AuthenticatedUser, IdempotencyKey, key_reused};
use crate::service::queue::off_thread;
use crate::service::{EngineAction, Service, ServiceError, ServiceErrorKind};

pub struct JobSpec {
    pub goal: JobGoal,
    pub mode: DeploymentMode,
    /// Each name is a PCI address or NVML's UUID of a card. `None` means every GPU that the job
    /// suits.
    pub gpus: Option<Vec<String>>,
}

impl Service {
    pub async fn submit_job(
        &self,
        user: &AuthenticatedUser,
        key: Option<IdempotencyKey>,
        spec: JobSpec,
    ) -> Result<Job, ServiceError> {
        let snapshot = self.host_snapshot().await?;
        let root = self.root.clone();
        let source = self.source.clone();
        let actions = self.actions.clone();
        let who = user.owner.name.clone();
        let job = off_thread(move || {
            if let Some(key) = key
                && let Some(earlier) = store::find(&root, key.id)?
            {
                return Ok(earlier);
            }
            let targets = JobTargetGpuFinder {
                report: &snapshot.report,
                configs: &[&snapshot.config, &source.load()],
                hostname: &snapshot.hostname,
            };
            let gpus = targets
                .gpus_for(spec.goal, spec.gpus.as_deref())
                .map_err(|problems| {
                    let kind = if problems.iter().any(is_conflict) {
                        ServiceErrorKind::Conflict
                    } else {
                        ServiceErrorKind::Invalid
                    };
                    ServiceError { kind, problems }
                })?;
            let mut job = Job::new(who, spec.goal, spec.mode, gpus);
            if let Some(key) = key {
                job.id = key.id;
                job.call = Some(key.call);
            }
            let stored = store::add(&root, &job).map_err(|problem| match problem.code {
                ProblemCode::TooManyJobs => ServiceError::new(ServiceErrorKind::TooMany, problem),
                _ => problem.into(),
            })?;
            _ = actions.send(EngineAction::Jobs);
            Ok(stored)
        })
        .await?;
        if key.is_some_and(|key| job.call != Some(key.call)) {
            return Err(ServiceError::refusal(key_reused()));
        }
        Ok(job)
    }

    /// Returns the newest jobs first.
    pub async fn jobs(&self, limit: u32) -> Result<Vec<Job>, ServiceError> {
        let root = self.root.clone();
        off_thread(move || Ok(store::list(&root, limit)?)).await
    }

    pub async fn job(&self, id: Uuid) -> Result<Option<Job>, ServiceError> {
        let root = self.root.clone();
        off_thread(move || Ok(store::find(&root, id)?)).await
    }

    pub async fn latest_job(&self, job_type: JobType) -> Result<Option<Job>, ServiceError> {
        let root = self.root.clone();
        off_thread(move || Ok(store::latest(&root, job_type)?)).await
    }
}
