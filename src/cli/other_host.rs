//! `--host`, which has another host of the cluster answer a verb.

use serde_json::json;
use vgpuctl_api::client::{self, require_daemon};
use vgpuctl_api::status::{GpuStatus, HostStatus, VgpuStatus};
use vgpuctl_core::model::{
    GpuState, HealthState, PciAddress, Problem, ProblemCode, comma_separated,
};
use vgpuctl_core::paths::HostRoot;

use super::args::Verb;
use super::output::{VerbOutput, YELLOW, exit_status, format_problem, gpu_heading, paint, table};
use super::pool::{PoolOverview, ShareVerb};

/// Refuses a verb that does its work itself, and not through the daemon.
pub fn check_verb(verb: &Verb) -> Result<(), Problem> {
    let is_of_daemon = match verb {
        Verb::Share { verb } => !matches!(verb, ShareVerb::Run { .. }),
        other => matches!(
            other,
            Verb::Status { .. }
                | Verb::History { .. }
                | Verb::Usage(_)
                | Verb::Cordon { .. }
                | Verb::Uncordon { .. }
                | Verb::Drain { .. }
                | Verb::Job { .. }
                | Verb::Pool { .. }
                | Verb::Partition { .. }
                | Verb::Request { .. }
                | Verb::Template { .. }
                | Verb::XgpuSmi
                | Verb::Cluster { .. }
        ),
    };
    if is_of_daemon {
        return Ok(());
    }
    Err(Problem::invalid(
        ProblemCode::Usage,
        "this verb works only on the host that it runs on",
        "run it there. --host goes with status, history, usage, cordon, uncordon, drain, job, pool, partition, request, template, share and xgpu-smi",
    ))
}

fn gpu_text(gpu: &GpuStatus) -> String {
    let row = |vgpu: &VgpuStatus| {
        vec![
            vgpu.parent.to_string(),
            vgpu.type_name.clone(),
            vgpu.uuid.map(String::from).unwrap_or_default(),
            vgpu.kind.name().to_owned(),
            comma_separated(&vgpu.guests),
        ]
    };
    let mut text = gpu_heading(gpu.pci_address, gpu.model.as_deref(), Some(gpu.state)) + "\n";
    text += &table(
        "  ",
        &["PARENT", "TYPE", "UUID", "USE", "GUEST"],
        &gpu.vgpus.iter().map(row).collect::<Vec<_>>(),
    );
    text.extend(
        gpu.problems
            .iter()
            .map(|problem| format_problem(problem, "  ")),
    );
    text
}

/// Shows what the host's daemon has last observed.
pub fn status(
    root: &HostRoot,
    check: bool,
    gpus: &[PciAddress],
) -> Result<VerbOutput, Vec<Problem>> {
    let mut status: HostStatus = require_daemon(client::get(root, "/v1/status"))?;
    if let Some(missing) = gpus
        .iter()
        .find(|address| status.gpus.iter().all(|gpu| gpu.pci_address != **address))
    {
        let message = format!("that host has no GPU at {missing}");
        return Err(vec![Problem::invalid(
            ProblemCode::GpuMissing,
            message,
            "leave out --gpu to see them all",
        )]);
    }
    status
        .gpus
        .retain(|gpu| gpus.is_empty() || gpus.contains(&gpu.pci_address));
    let mut text = String::new();
    if status.paused {
        text += &paint(YELLOW, "Paused: vgpuctl changes no GPU there.\n\n");
    }
    text += &status
        .gpus
        .iter()
        .map(gpu_text)
        .collect::<Vec<_>>()
        .join("\n");
    if !status.pools.is_empty() {
        text += &PoolOverview::from_daemon(root).text;
    }
    let of_gpus = status.gpus.iter().flat_map(|gpu| &gpu.problems);
    let exit = match exit_status(status.problems.iter().chain(of_gpus)) {
        _ if !check => 0,
        _ if status
            .gpus
            .iter()
            .any(|gpu| gpu.health.state == HealthState::Failed) =>
        {
            1
        }
        0 if status.gpus.iter().any(|gpu| gpu.state == GpuState::Pending) => 4,
        other => other,
    };
    Ok(VerbOutput::new(json!(status), text, status.problems).with_exit_status(exit))
}
