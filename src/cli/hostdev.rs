//! `hostdev`.

use serde_json::json;
use vgpuctl_agent::reconcile::Request;
use vgpuctl_core::model::{Code, DeviceRef, Problem, Use, listed};
use vgpuctl_host::hostdev_xml;

use super::Context;
use super::output::Answer;
use super::status::users;

pub fn hostdev(context: &Context, wanted: DeviceRef) -> Result<Answer, Problem> {
    let (_, report) = context.look(&Request::default());
    let mut found: Vec<(DeviceRef, Use)> = Vec::new();
    for (gpu, uses) in
        report.gpus.iter().filter_map(|found| Some((found.observed.gpu.as_ref()?, &found.observed.uses)))
    {
        let is_whole = wanted == DeviceRef::Pci(gpu.address);
        let vgpus = gpu.vgpus.iter().zip(uses).filter(|(live, _)| {
            is_whole || [live.device_ref(), DeviceRef::Pci(live.parent)].contains(&wanted)
        });
        found.extend(vgpus.map(|(live, usage)| (live.device_ref(), usage.clone())));
        found.extend(
            (is_whole && gpu.is_passed_through()).then(|| (wanted, report.observed.usage.of_whole(gpu))),
        );
    }
    let (device, usage) = match &found[..] {
        [one] => one,
        [] => {
            let message = format!("{wanted} is neither a vGPU nor a GPU that is passed through");
            return Err(Problem::invalid(
                Code::NoSuchVgpu,
                message,
                "`vgpuctl status` lists those that exist",
            ));
        }
        several => {
            let remedy = format!("name one of {}", listed(several.iter().map(|(device, _)| device)));
            return Err(Problem::invalid(Code::Usage, format!("{wanted} has several vGPUs"), remedy));
        }
    };
    let taken = Some(users(usage)).filter(|names| !names.is_empty()).map(|names| {
        Problem::warning(
            Code::DeviceClaimed,
            format!("{device} is already used by {names}"),
            "only one guest at a time can run on it",
        )
    });
    let xml = hostdev_xml(*device);
    Ok(Answer::new(json!({"xml": xml}), xml, taken.into_iter().collect()))
}
