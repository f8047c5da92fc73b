//! The `job` verb: the API's jobs, through the daemon's socket.

use clap::{Args, Subcommand, ValueEnum};
use serde_json::{Value, json};
use uuid::Uuid;
use vgpuctl_agent::jobs::{DeploymentMode, GpuMode, store};
use vgpuctl_api::client::{self, Method, require_daemon};
use vgpuctl_core::model::{PciAddress, Problem, VgpuSeries, comma_separated};

use super::VerbContext;
use super::change::step_lines;
use super::output::{BOLD, VerbOutput, escape_controls, paint, print_note, table};
use crate::compat::azure::job::{JobList, JobResource, ProvisioningState};

#[derive(Subcommand)]
pub enum JobVerb {
    /// Cut GPUs into equal vGPUs, and wait for the result
    CreatePartition {
        count: u32,
        /// Q, C, B or A [default: the first of these on offer]
        #[arg(long)]
        series: Option<VgpuSeries>,
        #[command(flatten)]
        options: JobOptions,
    },
    /// Move GPUs between passthrough and partitions, and wait for the result
    SwitchMode {
        #[arg(ignore_case = true)]
        mode: GpuModeOption,
        #[command(flatten)]
        options: JobOptions,
    },
    /// List the jobs, the newest first
    List {
        #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(store::MAX_KEPT_JOBS)))]
        limit: u32,
    },
    /// Show one job
    Show { id: Uuid },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum GpuModeOption {
    /// Passthrough
    #[value(alias = "passthrough")]
    Dda,
    /// Partitions
    #[value(alias = "partitions")]
    Gpup,
}

#[derive(Args)]
pub struct JobOptions {
    /// Only this GPU; may be repeated
    #[arg(long = "gpu", value_name = "ADDRESS")]
    gpus: Vec<PciAddress>,
    /// Only plan
    #[arg(long)]
    validate: bool,
}

pub fn run(context: &VerbContext, verb: JobVerb) -> VerbOutput {
    let root = &context.host.root;
    let answer = match verb {
        JobVerb::CreatePartition {
            count,
            series,
            options,
        } => submit(
            context,
            "GpuCreatePartition",
            json!({"partitionCount": count, "series": series}),
            options,
        ),
        JobVerb::SwitchMode { mode, options } => {
            let mode = if matches!(mode, GpuModeOption::Dda) {
                GpuMode::Passthrough
            } else {
                GpuMode::Partitions
            };
            submit(context, "GpuSwitchMode", json!({"mode": mode}), options)
        }
        JobVerb::List { limit } => {
            require_daemon(client::get(root, &format!("/v1/jobs?limit={limit}"))).map(list)
        }
        JobVerb::Show { id } => require_daemon(client::get(root, &format!("/v1/jobs/{id}")))
            .map(|job| show(&job).with_exit_status(0)),
    };
    answer.unwrap_or_else(VerbOutput::of_problems)
}

fn submit(
    context: &VerbContext,
    job_type: &str,
    mut properties: Value,
    options: JobOptions,
) -> Result<VerbOutput, Vec<Problem>> {
    properties["gpus"] = json!(Some(options.gpus).filter(|gpus| !gpus.is_empty()));
    properties["deploymentMode"] = json!(if options.validate {
        DeploymentMode::Validate
    } else {
        DeploymentMode::Deploy
    });
    let root = &context.host.root;
    let route = format!("/v1/jobs/{job_type}");
    let job: JobResource = require_daemon(client::create(
        root,
        Method::PUT,
        &route,
        &json!({"properties": properties}),
        None,
    ))?;
    print_note(&format!(
        "job {} is stored; it goes on if this command ends",
        job.properties.job_id
    ));
    let route = job.id.clone();
    let is_over = |job: &JobResource| job.properties.status != ProvisioningState::InProgress;
    Ok(show(&client::poll(root, &route, job, is_over)?))
}

fn show(job: &JobResource) -> VerbOutput {
    let properties = &job.properties;
    let title = format!(
        "{:?}  {:?}  {:?}",
        properties.job_type, properties.deployment_mode, properties.status
    );
    let mut text = format!("{}  {title}\n", paint(BOLD, &properties.job_id.to_string()));
    for step in job.steps() {
        text += &format!(
            "{}\n{}",
            escape_controls(&step.description),
            step_lines(&step.vgpuctl.steps, false)
        );
    }
    let warnings = job
        .steps()
        .flat_map(|step| &step.vgpuctl.problems)
        .filter(|problem| !problem.is_error());
    let problems = properties
        .error
        .iter()
        .flat_map(|error| &error.details)
        .chain(warnings)
        .cloned()
        .collect();
    let changed = job.steps().any(|step| !step.vgpuctl.steps.is_empty());
    VerbOutput::new(json!({"changed": changed, "job": job}), text, problems)
}

fn list(jobs: JobList) -> VerbOutput {
    let row = |job: &JobResource| {
        let properties = &job.properties;
        let status = match properties.status {
            ProvisioningState::InProgress => {
                format!("{}%", properties.reported_properties.percent_complete)
            }
            status => format!("{status:?}"),
        };
        let job_type = format!(
            "{:?}{}",
            properties.job_type,
            if properties.deployment_mode == DeploymentMode::Validate {
                " (validate)"
            } else {
                ""
            }
        );
        vec![
            properties.job_id.to_string(),
            properties.start_time_utc.clone(),
            job_type,
            status,
            properties.created_by.clone(),
            comma_separated(&properties.gpus),
        ]
    };
    let text = match &jobs.value[..] {
        [] => "No job is on record.\n".to_owned(),
        all => table(
            "",
            &["JOB", "STARTED", "TYPE", "STATUS", "BY", "GPUS"],
            &all.iter().map(row).collect::<Vec<_>>(),
        ),
    };
    VerbOutput::success(json!({"jobs": jobs.value}), text)
}
