//! The `types` verb.

use serde_json::{Value, json};
use vgpuctl_agent::reconcile::{self, ReconcileRequest};
use vgpuctl_core::capacity::{room_for_profile, room_for_type};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    NvmlUnavailableReason, ObservedGpu, PciAddress, ProblemCode, ProblemKind, VgpuType,
};

use super::VerbContext;
use super::output::{VerbOutput, escape_controls, gpu_heading, table};
use vgpuctl_core::model::format_memory;

pub fn types(context: &VerbContext, address: Option<PciAddress>) -> VerbOutput {
    // What a GPU offers does not depend on the config, so a bad one must not get in the way.
    let request = ReconcileRequest {
        gpus: address.into_iter().collect(),
        ..ReconcileRequest::default()
    };
    let report = reconcile::run(&context.host, &Config::default(), &request, &|_| {});
    let gpus: Vec<&ObservedGpu> = report.observed_gpus().collect();
    let mut problems: Vec<_> = report
        .problems
        .iter()
        .filter(|problem| problem.is_error())
        .cloned()
        .collect();
    for gpu_report in report
        .gpus
        .iter()
        .filter(|gpu_report| address.is_some() || gpu_report.observed.gpu.is_some())
    {
        let has_no_catalogue = gpu_report
            .observed
            .gpu
            .as_ref()
            .is_none_or(|gpu| gpu.catalogue.is_none());
        let obstacles = gpu_report.problems.iter().filter(|problem| {
            matches!(
                problem.code,
                ProblemCode::GpuHung
                    | ProblemCode::GpuMissing
                    | ProblemCode::NvmlUnavailable
                    | ProblemCode::NeedsRoot
            )
        });
        problems.extend(obstacles.map(|problem| {
            problem.clone().with_kind(if has_no_catalogue {
                ProblemKind::Failed
            } else {
                ProblemKind::Warning
            })
        }));
    }
    let mut text = gpus
        .iter()
        .map(|gpu| as_text(gpu))
        .collect::<Vec<_>>()
        .join("\n");
    if gpus.is_empty() && problems.is_empty() {
        text = "There is no GPU on this host.\n".into();
    }
    VerbOutput::new(
        json!({"gpus": gpus.iter().map(|gpu| as_json(gpu)).collect::<Vec<_>>()}),
        text,
        problems,
    )
}

fn as_json(gpu: &ObservedGpu) -> Value {
    let catalogue = gpu.catalogue.clone().unwrap_or_default();
    let type_json = |vgpu_type: &VgpuType| {
        json!({
            "type": vgpu_type.id,
            "type_name": vgpu_type.name,
            "framebuffer_mib": vgpu_type.framebuffer_mib,
            "mig_backed": vgpu_type.backing.is_some(),
            "mig_profile": catalogue.backing_profile(&vgpu_type.id).map(|profile| &profile.name),
            "max_instances": vgpu_type.max_instances,
            "available": room_for_type(gpu, &catalogue, vgpu_type),
        })
    };
    let profiles = catalogue.profiles.iter().map(|profile| {
        json!({"profile": profile.name, "max_instances": profile.max_instances, "available": room_for_profile(gpu, &catalogue, profile), "placements": profile.placements})
    });
    let types: Vec<Value> = catalogue.types.iter().map(type_json).collect();
    json!({"pci_address": gpu.address, "model": gpu.shown_model(), "types": types, "mig_profiles": profiles.collect::<Vec<_>>()})
}

fn as_text(gpu: &ObservedGpu) -> String {
    let title = gpu_heading(gpu.address, gpu.shown_model(), None);
    let Some(catalogue) = &gpu.catalogue else {
        return format!(
            "{title}\n  Its driver is {}, so what it offers is not known.\n",
            escape_controls(gpu.driver.as_deref().unwrap_or("not loaded or not bound"))
        );
    };
    let type_row = |vgpu_type: &VgpuType| {
        let backing = match (vgpu_type.backing, catalogue.backing_profile(&vgpu_type.id)) {
            (_, Some(profile)) => format!("MIG {}", profile.name),
            (Some(_), None) => "MIG".to_owned(),
            (None, None) => "time-sliced".to_owned(),
        };
        let size = vgpu_type
            .framebuffer_mib
            .map(format_memory)
            .unwrap_or_default();
        let max = vgpu_type
            .max_instances
            .map_or("?".into(), |max| max.to_string());
        vec![
            vgpu_type.id.to_string(),
            vgpu_type.name.clone(),
            size,
            backing,
            max,
            room_for_type(gpu, catalogue, vgpu_type).to_string(),
        ]
    };
    let profiles = catalogue.profiles.iter().map(|profile| {
        vec![
            profile.name.to_string(),
            profile.max_instances.to_string(),
            room_for_profile(gpu, catalogue, profile).to_string(),
        ]
    });
    let parts = [
        table(
            "  ",
            &["TYPE", "NAME", "MEMORY", "KIND", "MAX", "STILL FIT"],
            &catalogue.types.iter().map(type_row).collect::<Vec<_>>(),
        ),
        if catalogue.types.is_empty() {
            "  Its driver offers no vGPU types.\n".to_owned()
        } else {
            String::new()
        },
        table(
            "  ",
            &["MIG PROFILE", "MAX", "STILL FIT"],
            &profiles.collect::<Vec<_>>(),
        ),
        if catalogue.mig_capable && catalogue.profiles.is_empty() {
            match gpu.nvml_unavailable {
                None | Some(NvmlUnavailableReason::NeedsRoot) => {
                    "  Its driver lists MIG profiles only to root, or with MIG mode on.\n"
                }
                Some(_) => "  Its MIG profiles cannot be listed without NVML.\n",
            }
            .to_owned()
        } else {
            String::new()
        },
    ];
    format!(
        "{title}\n{}",
        parts
            .into_iter()
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join("\n")
    )
}
