//! The `cordon` and `uncordon` verbs.

use serde_json::json;
use vgpuctl_agent::reconcile::{ReconcileReport, change_cordon};
use vgpuctl_api::client::{self, Method, require_daemon};
use vgpuctl_api::gpu::CordonResult;
use vgpuctl_core::model::{PciAddress, Problem};
use vgpuctl_nova::steps_after_cordon;

use super::VerbContext;
use super::change::{show_progress, update_nova_files};
use super::output::{VerbOutput, escape_controls};

/// Makes the change here, which needs no daemon, or has the host that `--host` names make it.
pub fn set_cordon(
    context: &VerbContext,
    address: PciAddress,
    is_cordoning: bool,
) -> Result<CordonResult, Vec<Problem>> {
    let host = &context.host;
    let verb = if is_cordoning { "cordon" } else { "uncordon" };
    if context.is_for_named_host {
        let route = format!("/v1/gpus/{address}/{verb}");
        return require_daemon(client::send(&host.root, Method::POST, &route, &()));
    }
    let (config, observation) = context.observe();
    let mut result = change_cordon(
        host,
        &observation,
        address,
        is_cordoning,
        None,
        &show_progress,
    )?;
    if !config.pools.is_empty() || config.settings.nova.is_none() {
        // The daemon's pools and its API must follow the change from now on.
        client::recheck(&host.root, &|_| {});
    }
    let mut report = ReconcileReport::default();
    report.observed.paused = observation.observed.paused;
    let report = update_nova_files(context, &config, verb, report);
    result.files = report.files;
    result.problems.splice(..0, report.problems);
    result.to_do = steps_after_cordon(
        host,
        &config,
        &observation,
        address,
        is_cordoning,
        &result.problems,
    );
    Ok(result)
}

/// Lists what the operator has to do before Nova follows.
pub fn to_do_text(to_do: &[String], is_cordoning: bool) -> String {
    let heading = match (to_do.is_empty(), is_cordoning) {
        (true, _) => "",
        (false, true) => "Nova keeps scheduling onto it until you:\n",
        (false, false) => "Nova offers it again once you:\n",
    };
    let steps = to_do
        .iter()
        .map(|step| format!("  - {}\n", escape_controls(step)));
    heading.to_owned() + &String::from_iter(steps)
}

pub fn cordon(context: &VerbContext, address: PciAddress, is_cordoning: bool) -> VerbOutput {
    let result = match set_cordon(context, address, is_cordoning) {
        Ok(result) => result,
        Err(problems) => return VerbOutput::of_problems(problems),
    };
    let outcome = match (is_cordoning, result.changed) {
        (true, _) => format!("{address} is cordoned. Its vGPUs and their guests stay.\n"),
        (false, true) => format!("{address} is no longer cordoned.\n"),
        (false, false) => format!("{address} was not cordoned.\n"),
    };
    VerbOutput::new(
        json!({"changed": result.changed, "files": result.files, "to_do": result.to_do}),
        outcome + &to_do_text(&result.to_do, is_cordoning),
        result.problems,
    )
}
