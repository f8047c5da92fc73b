//! A config for the host as it is.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use vgpuctl_agent::reconcile::{self, GpuReport, RunRequest};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    Gpu, Layout, MigDeviceName, ProblemCode, ProblemKind, SchedulerPolicy, Step, Vgpu,
    VgpuInterface, VgpuParams, listed,
};
use vgpuctl_host::{Host, definitions};

use crate::Draft;

/// A definition for each of these GPUs that has anything on it, or in its mdevctl definitions.
pub fn from_host<'a>(host: &Host, gpus: impl Iterator<Item = &'a GpuReport>) -> Draft {
    let mut draft = Draft::default();
    for found in gpus {
        let (what, layout) = (found.pci_address.to_string(), &found.observed.baseline);
        let unseen = [
            ProblemCode::GpuHung,
            ProblemCode::WorkerFailed,
            ProblemCode::ReadFailed,
            ProblemCode::NvmlUnavailable,
            ProblemCode::DriverBusy,
            ProblemCode::NeedsRoot,
        ];
        match (
            found
                .problems
                .iter()
                .find(|problem| unseen.contains(&problem.code)),
            &found.observed.gpu,
        ) {
            (Some(problem), _) => draft.lose(&what, "it cannot be seen whole", &problem.remedy),
            (None, Some(gpu)) if *layout != Layout::default() => {
                let (fields, remarks) = definition(gpu, layout, &mut draft);
                draft.define(&what, &fields, &remarks);
                name_attributes(host, gpu, layout, &mut draft);
            }
            _ => {}
        }
    }
    // Some layouts can be built by hand, and cannot be asked for.
    let trial = reconcile::run(
        host,
        &Config::from_text(draft.text()),
        &RunRequest::default(),
        &|_| {},
    );
    for found in trial.gpus.iter().filter(|found| found.definition.is_some()) {
        let (what, steps) = (found.pci_address, || {
            found.steps.iter().chain(&found.blocked_steps)
        });
        if let Some(problem) = found
            .problems
            .iter()
            .find(|problem| problem.kind == ProblemKind::Invalid)
        {
            draft.lose(
                &format!("some of {what}"),
                &problem.message,
                &problem.remedy,
            );
        } else if let Some(step) =
            steps().find(|step| step.removes() && !matches!(step, Step::UndefineVgpu(_)))
        {
            draft.lose(
                &format!("some of {what}"),
                format!("this config would {step}"),
                "edit it, and read `vgpuctl plan`",
            );
        } else if steps().any(|step| !matches!(step, Step::DefineVgpu(_))) {
            draft.pass_over(
                format!(
                    "{what} is not as its mdevctl definitions say, and this config would {}",
                    listed(steps())
                ),
                "read `vgpuctl plan`",
            );
        }
    }
    draft
}

/// mdevctl would have written them at each start of the mdev.
fn name_attributes(host: &Host, gpu: &Gpu, layout: &Layout, draft: &mut Draft) {
    for defined in definitions::read_of(&host.root, gpu) {
        // The planner chooses the pins.
        let own = defined.params.without_pin();
        let differs = |params: &VgpuParams| params.clone().without_pin() != own;
        let is_unset = !own.is_empty()
            && layout
                .vgpus
                .iter()
                .any(|vgpu| vgpu.uuid == defined.uuid && differs(&vgpu.params));
        let params = is_unset.then(|| format!("the parameters {own}"));
        if let Some(names) = Some(listed(defined.other_attrs.into_iter().chain(params)))
            .filter(|names| !names.is_empty())
        {
            let message = format!(
                "the mdevctl definition of {} sets {names}, and this config does not",
                defined.uuid
            );
            draft.pass_over(
                message,
                "add `params` for NVIDIA's parameters; vgpuctl writes no other attribute",
            );
        }
    }
}

fn counted(names: impl Iterator<Item = String>) -> BTreeMap<String, u32> {
    let mut counts = BTreeMap::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

/// The fields, and comments to go above them.
fn definition(gpu: &Gpu, layout: &Layout, draft: &mut Draft) -> (Value, Vec<String>) {
    let (mut fields, mut remarks) = (
        json!({"pci_address": gpu.address}),
        Vec::from_iter(gpu.shown_model().map(str::to_owned)),
    );
    if layout.passthrough {
        fields["passthrough"] = json!(true);
        return (fields, remarks);
    }
    let is_live = |vgpu: &Vgpu| gpu.vgpus.iter().any(|live| live.parent == vgpu.parent);
    let compute = layout.mig_instances.iter().flat_map(|instance| {
        instance.compute.iter().map(|slices| {
            MigDeviceName {
                profile: instance.profile.clone(),
                compute_slices: *slices,
            }
            .to_string()
        })
    });
    // Without instances to go by, those that the vGPUs need are derived.
    if layout.mig_mode && (!layout.mig_instances.is_empty() || layout.vgpus.iter().all(is_live)) {
        fields["mig_devices"] = json!(counted(compute));
    }
    if layout.vfs {
        let entry = |vgpu: &Vgpu| {
            let mut entry = json!({"mdev_type": vgpu.type_id, "index": vgpu.vf});
            if gpu.interface == VgpuInterface::Mdev {
                entry["uuid"] = json!(vgpu.uuid);
            }
            if !vgpu.params.is_empty() {
                entry["params"] = json!(vgpu.params);
            }
            entry
        };
        let mut vgpus: Vec<&Vgpu> = layout.vgpus.iter().collect();
        vgpus.sort_by_key(|vgpu| vgpu.vf);
        fields["virtual_functions"] = vgpus.into_iter().map(entry).collect();
    } else if let Some(first) = layout.vgpus.first() {
        fields["vgpus"] = json!(counted(
            layout.vgpus.iter().map(|vgpu| vgpu.type_id.to_string())
        ));
        remarks.push("These UUIDs are kept by the record and the mdevctl definitions:".into());
        remarks.extend(
            layout
                .vgpus
                .iter()
                .map(|vgpu| format!("  {} {}", vgpu.uuid, vgpu.type_id)),
        );
        if layout.vgpus.iter().any(|vgpu| vgpu.params != first.params) {
            draft.pass_over(
                format!("the vGPUs of {} differ in their parameters", gpu.address),
                "the first `apply` puts them on record as they are",
            );
        } else if !first.params.is_empty() {
            fields["params"] = json!(first.params);
        }
    }
    let scheduler = layout.scheduler.or(gpu
        .scheduler
        .filter(|found| found.policy != SchedulerPolicy::BestEffort));
    if let Some(scheduler) = scheduler.filter(|_| !layout.mig_mode) {
        fields["scheduler"] = json!({"policy": scheduler.policy});
        scheduler
            .time_slice_ms
            .into_iter()
            .for_each(|ms| fields["scheduler"]["time_slice_ms"] = json!(ms));
    }
    (fields, remarks)
}
