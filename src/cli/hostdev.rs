//! The `hostdev` verb.

use serde_json::json;
use vgpuctl_core::model::{
    DeviceRef, DeviceUse, ObservedGpu, Problem, ProblemCode, comma_separated,
};
use vgpuctl_host::hostdev_xml;

use super::VerbContext;
use super::output::VerbOutput;
use vgpuctl_agent::view::user_names;

pub fn hostdev(context: &VerbContext, wanted: DeviceRef) -> Result<VerbOutput, Problem> {
    let (_, report) = context.observe();
    let mut candidates: Vec<(DeviceRef, DeviceUse)> = Vec::new();
    for gpu_report in &report.gpus {
        let Some(gpu) = &gpu_report.observed.gpu else {
            continue;
        };
        let is_whole = wanted == DeviceRef::Pci(gpu.address);
        for (live, usage) in gpu.vgpus.iter().zip(&gpu_report.observed.uses) {
            if is_whole || [live.device_ref(), DeviceRef::Pci(live.parent)].contains(&wanted) {
                candidates.push((live.device_ref(), usage.clone()));
            }
        }
        if is_whole && gpu.is_passed_through() {
            candidates.push((wanted, report.observed.usage.of_passthrough_gpu(gpu)));
        }
    }
    let (device, usage) = match &candidates[..] {
        [one] => one,
        [] => {
            let message = format!("{wanted} is neither a vGPU nor a GPU that is passed through");
            return Err(Problem::invalid(
                ProblemCode::NoSuchVgpu,
                message,
                "`vgpuctl status` lists those that exist",
            ));
        }
        several => {
            let remedy = format!(
                "name one of {}",
                comma_separated(several.iter().map(|(device, _)| device))
            );
            return Err(Problem::invalid(
                ProblemCode::Usage,
                format!("{wanted} has several vGPUs"),
                remedy,
            ));
        }
    };
    let names = user_names(usage);
    let mut problems = Vec::new();
    if !names.is_empty() {
        problems.push(Problem::warning(
            ProblemCode::DeviceClaimed,
            format!("{device} is already used by {names}"),
            "only one guest at a time can run on it",
        ));
    }
    let has_it = |gpu: &ObservedGpu| {
        gpu.vfs
            .iter()
            .any(|vf| DeviceRef::Pci(vf.address) == *device)
    };
    let is_plain_vf = report
        .observed_gpus()
        .any(|gpu| gpu.has_plain_vfs() && has_it(gpu));
    let xml = hostdev_xml(*device, is_plain_vf);
    Ok(VerbOutput::new(json!({"xml": xml}), xml, problems))
}
