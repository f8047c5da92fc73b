//! The `cordon` and `uncordon` verbs.

use serde_json::json;
use vgpuctl_agent::history::{self, ChangeCause};
use vgpuctl_agent::reconcile::{ReconcileReport, set_cordoned};
use vgpuctl_core::config::NovaSettings;
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode, VgpuInterface};
use vgpuctl_nova::{NovaConfSources, NovaLayoutChoice, NovaProviderVgpus};

use super::VerbContext;
use super::change::{show_progress, update_nova_files};
use super::output::{VerbOutput, escape_controls};

pub fn cordon(
    context: &VerbContext,
    address: PciAddress,
    is_cordoning: bool,
) -> Result<VerbOutput, Problem> {
    let (config, mut observation) = context.observe();
    let mut gpus = observation
        .gpus
        .iter()
        .filter(|gpu_report| gpu_report.observed.layout.is_some())
        .filter_map(|gpu_report| gpu_report.observed.gpu.as_ref());
    let gpu = gpus
        .find(|gpu| gpu.has_function(address))
        .map(|gpu| gpu.address);
    if gpu.is_none() && !observation.observed.cordoned.contains(&address) {
        let message = format!("{address} is neither a managed GPU nor a VF of one");
        return Err(Problem::invalid(
            ProblemCode::NotManaged,
            message,
            "`vgpuctl status` lists them",
        ));
    }
    let changed = set_cordoned(&context.host, address, is_cordoning, &show_progress)?;
    let why = if is_cordoning { "cordon" } else { "uncordon" };
    history::record_changes(
        &context.host.root,
        &ChangeCause::verb(why),
        gpu,
        Vec::from_iter(changed.then(|| format!("{why} {address}"))),
    );
    if !config.pools.is_empty() {
        // The daemon's pools must respect the change from now on.
        vgpuctl_api::client::recheck(&context.host.root, &|_| {});
    }
    let mut report = ReconcileReport::default();
    report.observed.paused = observation.observed.paused;
    let mut report = update_nova_files(context, &config, why, report);
    if let Some(gpu) = gpu
        && !is_cordoning
        && gpu != address
        && observation.observed.cordoned.contains(&gpu)
    {
        let message = format!("{address} stays withdrawn, since all of {gpu} is cordoned");
        report.problems.push(Problem::warning(
            ProblemCode::StillCordoned,
            message,
            format!("run `vgpuctl uncordon {gpu}`"),
        ));
    }

    let settings = config.settings.nova.clone().unwrap_or_default();
    let overruled = if is_cordoning && settings.config_file.is_some() {
        other_files_step(context, &settings)
    } else {
        None
    };
    observation.observed.cordoned.clear();
    for gpu_report in &mut observation.gpus {
        gpu_report.observed.withdrawn.clear();
    }
    let mut offers = vgpuctl_nova::offers(&observation, NovaLayoutChoice::Applied, &settings).0;
    offers.retain(|offer| {
        offer.gpu == address || offer.vgpus.iter().any(|vgpu| vgpu.parent == address)
    });
    let are_files_written = !observation.observed.paused
        && config.problems.is_empty()
        && !report.problems.iter().any(Problem::is_error);
    let mut to_do = Vec::new();
    if are_files_written {
        to_do.extend(overruled);
    }
    if !offers.is_empty() {
        to_do.extend(deployment_steps(&settings, are_files_written));
    }
    // Under vendor VFIO Nova lowers the total, or deletes the provider, by itself.
    let node = vgpuctl_nova::node_name(&context.host, &settings);
    to_do.extend(
        offers
            .iter()
            .filter(|offer| is_cordoning && offer.interface == VgpuInterface::Mdev)
            .map(|offer| provider_deletion_step(offer, &node)),
    );

    let mut text = match (is_cordoning, changed) {
        (true, _) => format!("{address} is cordoned. Its vGPUs and their guests stay.\n"),
        (false, true) => format!("{address} is no longer cordoned.\n"),
        (false, false) => format!("{address} was not cordoned.\n"),
    };
    if !to_do.is_empty() {
        text += if is_cordoning {
            "Nova keeps scheduling onto it until you:\n"
        } else {
            "Nova offers it again once you:\n"
        };
        text.extend(
            to_do
                .iter()
                .map(|step| format!("  - {}\n", escape_controls(step))),
        );
    }
    Ok(VerbOutput::new(
        json!({"changed": changed, "files": report.files, "to_do": to_do}),
        text,
        report.problems,
    ))
}

/// Says what to do if the operator's own files list the device too. They count again once ours has
/// nothing to say.
fn other_files_step(context: &VerbContext, settings: &NovaSettings) -> Option<String> {
    let host = &context.host;
    let (_, report) = context.observe();
    let offers = vgpuctl_nova::offers(&report, NovaLayoutChoice::Applied, settings).0;
    let sources = NovaConfSources::of_host(host);
    let (_, problems) = vgpuctl_nova::compare_conf(host, &report, &offers, &sources, settings);
    let extra = problems
        .into_iter()
        .find(|problem| problem.code == ProblemCode::NovaConfExtra && problem.is_error())?;
    Some(format!(
        "take it out of Nova's other files, and restart nova-compute ({})",
        extra.message
    ))
}

fn deployment_steps(settings: &NovaSettings, are_files_written: bool) -> Vec<String> {
    let mut steps = Vec::new();
    if settings.config_file.is_none() {
        steps.push("put what `vgpuctl nova config` prints in nova.conf".into());
    } else if !are_files_written {
        steps.push("have `vgpuctl apply` rewrite Nova's files".into());
    }
    if settings.on_change.is_empty() || settings.config_file.is_none() {
        steps.push("restart nova-compute".into());
    }
    steps
}

fn provider_deletion_step(offer: &NovaProviderVgpus, node: &str) -> String {
    let name = offer.provider_name(node);
    let name = shlex::try_quote(&name).unwrap_or_default();
    format!(
        "once it has no allocation, run: openstack resource provider delete \
         $(openstack resource provider list --name {name} -f value -c uuid)"
    )
}
