//! Jobs, which are changes of layout that are requested through the API. A job only writes a
//! definition for each GPU, and has the usual run apply it.

mod run;
pub mod store;
mod targets;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;
use vgpuctl_core::model::{PciAddress, Problem, Step, VgpuSeries};

use crate::database;

pub use run::{DaemonAccessForJobs, run};
pub use targets::{JobTargetGpuFinder, can_be_partitioned, is_conflict};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum JobType {
    GpuCreatePartition,
    GpuSwitchMode,
}

/// `DDA` is passthrough, and `GPUP` is partitions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum GpuMode {
    #[serde(rename = "DDA")]
    Passthrough,
    #[serde(rename = "GPUP")]
    Partitions,
}

/// `Validate` only plans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum DeploymentMode {
    #[default]
    Deploy,
    Validate,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobGoal {
    Cut {
        count: u32,
        series: Option<VgpuSeries>,
    },
    Switch(GpuMode),
}

impl JobGoal {
    pub fn job_type(self) -> JobType {
        match self {
            Self::Cut { .. } => JobType::GpuCreatePartition,
            Self::Switch(_) => JobType::GpuSwitchMode,
        }
    }
}

/// A job as it is stored, under the database's schema version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub id: Uuid,
    /// This is a digest of the call that made it, if that had an idempotency key. The id is then the key's digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<Uuid>,
    pub who: String,
    pub task: JobGoal,
    pub mode: DeploymentMode,
    pub started: String,
    pub ended: Option<String>,
    pub steps: Vec<JobGpuProgress>,
    /// These problems concern no single GPU.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum StepStatus {
    NotStarted,
    InProgress,
    Success,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobGpuProgress {
    pub gpu: PciAddress,
    pub status: StepStatus,
    pub started: Option<String>,
    pub ended: Option<String>,
    /// These steps are planned, or in the end are those that ran.
    pub changes: Vec<Step>,
    /// This many of the `changes` have been begun.
    pub begun: usize,
    pub problems: Vec<Problem>,
    /// This is the text of the definition that the job writes for the GPU.
    definition: Option<String>,
    /// This definition is put back if the job's cannot be applied.
    earlier: Option<String>,
    is_written: bool,
}

impl Job {
    pub fn new(who: String, task: JobGoal, mode: DeploymentMode, gpus: Vec<PciAddress>) -> Self {
        let step = |gpu| JobGpuProgress {
            gpu,
            status: StepStatus::NotStarted,
            started: None,
            ended: None,
            changes: Vec::new(),
            begun: 0,
            problems: Vec::new(),
            definition: None,
            earlier: None,
            is_written: false,
        };
        let steps = gpus.into_iter().map(step).collect();
        Self {
            id: Uuid::new_v4(),
            call: None,
            who,
            task,
            mode,
            started: database::now(),
            ended: None,
            steps,
            problems: Vec::new(),
        }
    }

    pub fn errors(&self) -> impl Iterator<Item = &Problem> {
        self.steps
            .iter()
            .flat_map(|step| &step.problems)
            .chain(&self.problems)
            .filter(|problem| problem.is_error())
    }

    /// Returns the job's progress. Each GPU counts alike, and the result is 100 only at the end.
    pub fn percent_complete(&self) -> usize {
        let percent = |step: &JobGpuProgress| match step.ended {
            Some(_) => 100,
            None => 100 * step.begun.min(step.changes.len()) / (step.changes.len() + 1),
        };
        let mean = self.steps.iter().map(percent).sum::<usize>() / self.steps.len().max(1);
        if self.ended.is_some() {
            100
        } else {
            mean.min(99)
        }
    }
}
