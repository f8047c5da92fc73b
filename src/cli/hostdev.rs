//! `hostdev`.

use serde_json::json;
use vgpuctl_agent::reconcile::RunRequest;
use vgpuctl_core::model::{DeviceRef, DeviceUse, Problem, ProblemCode, listed};
use vgpuctl_host::hostdev_xml;

use super::VerbContext;
use super::output::VerbOutput;
use super::status::users;

pub fn hostdev(context: &VerbContext, wanted: DeviceRef) -> Result<VerbOutput, Problem> {
    let (_, report) = context.look(&RunRequest::default());
    let mut found: Vec<(DeviceRef, DeviceUse)> = Vec::new();
    for (gpu, uses) in report
        .gpus
        .iter()
        .filter_map(|found| Some((found.observed.gpu.as_ref()?, &found.observed.uses)))
    {
        let is_whole = wanted == DeviceRef::Pci(gpu.address);
        let vgpus = gpu.vgpus.iter().zip(uses).filter(|(live, _)| {
            is_whole || [live.device_ref(), DeviceRef::Pci(live.parent)].contains(&wanted)
        });
        found.extend(vgpus.map(|(live, usage)| (live.device_ref(), usage.clone())));
        found.extend(
            (is_whole && gpu.is_passed_through())
                .then(|| (wanted, report.observed.usage.of_whole(gpu))),
        );
    }
    let (device, usage) = match &found[..] {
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
                listed(several.iter().map(|(device, _)| device))
            );
            return Err(Problem::invalid(
                ProblemCode::Usage,
                format!("{wanted} has several vGPUs"),
                remedy,
            ));
        }
    };
    let taken = Some(users(usage))
        .filter(|names| !names.is_empty())
        .map(|names| {
            Problem::warning(
                ProblemCode::DeviceClaimed,
                format!("{device} is already used by {names}"),
                "only one guest at a time can run on it",
            )
        });
    let xml = hostdev_xml(*device);
    Ok(VerbOutput::new(
        json!({"xml": xml}),
        xml,
        taken.into_iter().collect(),
    ))
}
