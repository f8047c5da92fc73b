//! Describes a host's MIG instances and whole GPUs as Slurm's generic resources. Start at [`gres_conf`].

use std::collections::BTreeMap;

use serde::Serialize;
use vgpuctl_agent::reconcile::ReconcileReport;
use vgpuctl_core::model::{
    MigDeviceName, ObservedGpu, Problem, ProblemCode, ProblemKind, escape_line,
};
use vgpuctl_core::plan::observation_problem;
use vgpuctl_host::{Host, cuda};

/// A node's `gres.conf`.
pub struct GresConf {
    /// This is the value of the node's `Gres=` in slurm.conf.
    pub gres: String,
    pub resources: Vec<GenericResource>,
    pub text: String,
    pub warnings: Vec<Problem>,
}

/// One GPU or MIG compute instance, as Slurm counts it.
#[derive(Serialize)]
pub struct GenericResource {
    #[serde(rename = "type")]
    type_name: String,
    files: Vec<String>,
}

/// Gives the name that Slurm's `AutoDetect=nvml` gives too.
fn slurm_name(text: &str) -> String {
    let letter = |letter: char| {
        if letter.is_ascii_alphanumeric() || "-.+".contains(letter) {
            letter.to_ascii_lowercase()
        } else {
            '_'
        }
    };
    text.chars().map(letter).collect()
}

fn resources_of(
    host: &Host,
    gpu: &ObservedGpu,
    minor: u32,
) -> Result<Vec<GenericResource>, Problem> {
    let model = slurm_name(gpu.model.as_deref().unwrap_or("gpu"));
    let node = format!("/dev/nvidia{minor}");
    if !gpu.mig_mode {
        return Ok(vec![GenericResource {
            type_name: model,
            files: vec![node],
        }]);
    }
    let mut resources = Vec::new();
    for live in &gpu.mig_instances {
        for (slices, compute_id) in live.instance.compute.iter().zip(&live.compute_ids) {
            let name = MigDeviceName {
                profile: live.instance.profile.clone(),
                compute_slices: *slices,
            };
            let capabilities = cuda::capability_minors(host, minor, (live.id, *compute_id))?;
            let capability_nodes = capabilities
                .iter()
                .map(|(_, number)| format!("/dev/nvidia-caps/nvidia-cap{number}"));
            resources.push(GenericResource {
                type_name: format!("{model}_{name}"),
                files: [node.clone()].into_iter().chain(capability_nodes).collect(),
            });
        }
    }
    Ok(resources)
}

/// Fails unless every GPU could be read, since a node with fewer GPUs than configured is invalid to Slurm.
pub fn gres_conf(host: &Host, report: &ReconcileReport) -> Result<GresConf, Problem> {
    let mut resources = Vec::new();
    let mut warnings = Vec::new();
    for gpu_report in report
        .gpus
        .iter()
        .filter(|gpu_report| gpu_report.pool.is_none())
    {
        if let Some(problem) = gpu_report
            .problems
            .iter()
            .find(|problem| problem.kind == ProblemKind::Failed)
        {
            return Err(problem.clone());
        }
        let Some(gpu) = &gpu_report.observed.gpu else {
            continue;
        };
        if let Some(problem) = observation_problem(gpu) {
            return Err(problem.with_kind(ProblemKind::Failed));
        }
        let Some(details) = gpu.cuda else {
            continue;
        };
        if !gpu_report.steps.is_empty() || !gpu_report.blocked_steps.is_empty() {
            let message = format!(
                "{} is listed as it is now, and its definition asks for a change",
                gpu.address
            );
            warnings.push(Problem::warning(
                ProblemCode::AwaitsApply,
                message,
                "drain the node, run `vgpuctl apply`, and print this again",
            ));
        }
        resources.extend(resources_of(host, gpu, details.minor)?);
    }
    if resources.is_empty() {
        return Err(Problem::invalid(
            ProblemCode::GpuMissing,
            "this host has no MIG instance or whole GPU that runs CUDA, outside its pools",
            "install NVIDIA's compute driver, and `apply` a definition with `mig_devices`",
        ));
    }
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for resource in &resources {
        *counts.entry(&resource.type_name).or_default() += 1;
    }
    let counts: Vec<String> = counts
        .iter()
        .map(|(name, count)| format!("gpu:{name}:{count}"))
        .collect();
    let gres = counts.join(",");
    let hostname = host.hostname();
    let node = escape_line(hostname.split('.').next().unwrap_or_default());
    let mut text = format!("# slurm.conf needs GresTypes=gpu, and for this node Gres={gres}\n");
    for resource in &resources {
        let key = if resource.files.len() > 1 {
            "MultipleFiles"
        } else {
            "File"
        };
        text += &format!(
            "NodeName={node} AutoDetect=off Name=gpu Type={} {key}={}\n",
            resource.type_name,
            resource.files.join(",")
        );
    }
    Ok(GresConf {
        gres,
        resources,
        text,
        warnings,
    })
}
