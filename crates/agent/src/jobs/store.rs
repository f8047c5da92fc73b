//! The table of jobs.

use rusqlite::{Connection, OptionalExtension, Params, params};
use uuid::Uuid;
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode};
use vgpuctl_core::paths::HostRoot;

use super::{DeploymentMode, Job, JobGoal, JobType, StepStatus};
use crate::database::{self, from_json, to_json};

pub const MAX_KEPT_JOBS: u32 = 1000;
const MAX_UNFINISHED: u32 = 64;

fn type_name(job_type: JobType) -> String {
    format!("{job_type:?}")
}

/// Returns the job, or the one that is stored under its id already.
pub fn add(root: &HostRoot, job: &Job) -> Result<Job, Problem> {
    let insert = |database: &Connection| {
        let earlier = database.query_row(
            "SELECT job FROM jobs WHERE id = ?",
            [job.id.to_string()],
            |row| from_json(row, "job"),
        );
        if let Some(earlier) = earlier.optional()? {
            return Ok(Some(earlier));
        }
        let waiting: u32 =
            database.query_row("SELECT count(*) FROM jobs WHERE NOT finished", [], |row| {
                row.get(0)
            })?;
        if waiting >= MAX_UNFINISHED {
            return Ok(None);
        }
        let values = params![
            job.id.to_string(),
            type_name(job.task.job_type()),
            to_json(job)?
        ];
        database.execute("INSERT INTO jobs VALUES (NULL, ?, ?, FALSE, ?)", values)?;
        database.execute(
            "DELETE FROM jobs WHERE finished AND number <= last_insert_rowid() - ?",
            [MAX_KEPT_JOBS],
        )?;
        Ok(Some(job.clone()))
    };
    let full = || {
        Problem::blocked(
            ProblemCode::TooManyJobs,
            format!("{MAX_UNFINISHED} jobs are unfinished"),
            "wait for them",
        )
    };
    database::write(root, insert)?.ok_or_else(full)
}

pub(super) fn save(root: &HostRoot, job: &Job) -> Result<(), Problem> {
    database::write(root, |database| {
        let values = params![job.ended.is_some(), to_json(job)?, job.id.to_string()];
        database
            .execute("UPDATE jobs SET finished = ?, job = ? WHERE id = ?", values)
            .map(drop)
    })
}

/// Selects jobs. A job that cannot be read is skipped, or it would hold up all that come after it.
fn select(
    root: &HostRoot,
    clauses: &'static str,
    values: impl Params,
) -> Result<Vec<Job>, Problem> {
    database::read(root, |database| {
        let mut query = database.prepare(&format!("SELECT job FROM jobs {clauses}"))?;
        let jobs = query.query_map(values, |row| Ok(from_json(row, "job").ok()))?;
        jobs.filter_map(Result::transpose).collect()
    })
}

/// Lists the jobs, the newest first.
pub fn list(root: &HostRoot, limit: u32) -> Result<Vec<Job>, Problem> {
    select(root, "ORDER BY number DESC LIMIT ?", [limit])
}

pub fn find(root: &HostRoot, id: Uuid) -> Result<Option<Job>, Problem> {
    Ok(select(root, "WHERE id = ?", [id.to_string()])?.pop())
}

pub fn latest(root: &HostRoot, job_type: JobType) -> Result<Option<Job>, Problem> {
    Ok(select(
        root,
        "WHERE type = ? ORDER BY number DESC LIMIT 1",
        [type_name(job_type)],
    )?
    .pop())
}

pub fn oldest_unfinished(root: &HostRoot) -> Result<Option<Job>, Problem> {
    Ok(select(root, "WHERE NOT finished ORDER BY number DESC", [])?.pop())
}

/// Returns the goal of the last job that partitioned the GPU.
pub(super) fn last_partitioning(
    root: &HostRoot,
    gpu: PciAddress,
) -> Result<Option<JobGoal>, Problem> {
    let jobs = select(
        root,
        "WHERE type = ? ORDER BY number DESC",
        [type_name(JobType::GpuCreatePartition)],
    )?;
    let has_partitioned_gpu = |job: &Job| {
        job.mode == DeploymentMode::Deploy
            && job
                .steps
                .iter()
                .any(|step| step.gpu == gpu && step.status == StepStatus::Success)
    };
    Ok(jobs
        .into_iter()
        .find(has_partitioned_gpu)
        .map(|job| job.task))
}
