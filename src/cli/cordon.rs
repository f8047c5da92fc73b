//! `cordon` and `uncordon`.

use serde_json::json;
use vgpuctl_agent::history::{self, ChangeCause};
use vgpuctl_agent::reconcile::{RunReport, RunRequest, set_cordoned};
use vgpuctl_core::config::NovaSettings;
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode, VgpuInterface};
use vgpuctl_nova::{LayoutSource, NovaConfSources, OfferedVgpus};

use super::VerbContext;
use super::change::{show_progress, tell_nova};
use super::output::{VerbOutput, plain};

pub fn cordon(
    context: &VerbContext,
    address: PciAddress,
    wanted: bool,
) -> Result<VerbOutput, Problem> {
    let (config, mut seen) = context.look(&RunRequest::default());
    let mut gpus = seen
        .gpus
        .iter()
        .filter(|found| found.observed.layout.is_some())
        .filter_map(|found| found.observed.gpu.as_ref());
    let gpu = gpus
        .find(|gpu| gpu.has_function(address))
        .map(|gpu| gpu.address);
    if gpu.is_none() && !seen.observed.cordoned.contains(&address) {
        let message = format!("{address} is neither a managed GPU nor a VF of one");
        return Err(Problem::invalid(
            ProblemCode::NotManaged,
            message,
            "`vgpuctl status` lists them",
        ));
    }
    let changed = set_cordoned(&context.host, address, wanted, &show_progress)?;
    let why = if wanted { "cordon" } else { "uncordon" };
    history::note(
        &context.host.root,
        &ChangeCause::verb(why),
        gpu,
        Vec::from_iter(changed.then(|| format!("{why} {address}"))),
    );
    if !config.pools.is_empty() {
        // So that the daemon's pools go by it from now on.
        vgpuctl_api::client::recheck(&context.host.root, &|_| {});
    }
    let mut report = RunReport::default();
    report.observed.paused = seen.observed.paused;
    let mut report = tell_nova(context, &config, why, report);
    if let Some(gpu) =
        gpu.filter(|gpu| !wanted && *gpu != address && seen.observed.cordoned.contains(gpu))
    {
        let message = format!("{address} stays withdrawn, since all of {gpu} is cordoned");
        report.problems.push(Problem::warning(
            ProblemCode::StillCordoned,
            message,
            format!("run `vgpuctl uncordon {gpu}`"),
        ));
    }

    let settings = config.settings.nova.clone().unwrap_or_default();
    let overruled = settings
        .config_file
        .as_ref()
        .filter(|_| wanted)
        .and_then(|_| still_listed(context, &settings));
    seen.observed.cordoned.clear();
    seen.gpus
        .iter_mut()
        .for_each(|found| found.observed.withdrawn.clear());
    let mut offers = vgpuctl_nova::offers(&seen, LayoutSource::Applied, &settings).0;
    offers.retain(|offer| {
        offer.gpu == address || offer.vgpus.iter().any(|vgpu| vgpu.parent == address)
    });
    let is_told = !seen.observed.paused
        && config.problems.is_empty()
        && !report.problems.iter().any(Problem::is_error);
    let mut to_do = Vec::from_iter(overruled.filter(|_| is_told));
    to_do.extend(
        reaching_nova(&settings, is_told)
            .into_iter()
            .filter(|_| !offers.is_empty()),
    );
    // Under vendor VFIO Nova lowers the total, or deletes the provider, by itself.
    let node = vgpuctl_nova::node_name(&context.host, &settings);
    to_do.extend(
        offers
            .iter()
            .filter(|offer| wanted && offer.interface == VgpuInterface::Mdev)
            .map(|offer| deletion(offer, &node)),
    );

    let mut text = match (wanted, changed) {
        (true, _) => format!("{address} is cordoned. Its vGPUs and their guests stay.\n"),
        (false, true) => format!("{address} is no longer cordoned.\n"),
        (false, false) => format!("{address} was not cordoned.\n"),
    };
    if !to_do.is_empty() {
        text += if wanted {
            "Nova keeps scheduling onto it until you:\n"
        } else {
            "Nova offers it again once you:\n"
        };
        text.extend(to_do.iter().map(|step| format!("  - {}\n", plain(step))));
    }
    Ok(VerbOutput::new(
        json!({"changed": changed, "files": report.files, "to_do": to_do}),
        text,
        report.problems,
    ))
}

/// The operator's own files may list it too, and count again once ours has nothing to say.
fn still_listed(context: &VerbContext, settings: &NovaSettings) -> Option<String> {
    let (host, (_, report)) = (&context.host, context.look(&RunRequest::default()));
    let offers = vgpuctl_nova::offers(&report, LayoutSource::Applied, settings).0;
    let found = vgpuctl_nova::compare_conf(
        host,
        &report,
        &offers,
        &NovaConfSources::of_host(host),
        settings,
    )
    .1;
    let extra = found
        .into_iter()
        .find(|problem| problem.code == ProblemCode::NovaConfExtra && problem.is_error())?;
    Some(format!(
        "take it out of Nova's other files, and restart nova-compute ({})",
        extra.message
    ))
}

fn reaching_nova(settings: &NovaSettings, is_told: bool) -> Vec<String> {
    let deploy = match settings.config_file {
        None => Some("put what `vgpuctl nova config` prints in nova.conf"),
        Some(_) => (!is_told).then_some("have `vgpuctl apply` rewrite Nova's files"),
    };
    let restart = (settings.on_change.is_empty() || settings.config_file.is_none())
        .then_some("restart nova-compute");
    deploy
        .into_iter()
        .chain(restart)
        .map(str::to_owned)
        .collect()
}

fn deletion(offer: &OfferedVgpus, node: &str) -> String {
    let name = offer.provider_name(node);
    let name = shlex::try_quote(&name).unwrap_or_default();
    format!(
        "once it has no allocation, run: openstack resource provider delete \
         $(openstack resource provider list --name {name} -f value -c uuid)"
    )
}
