//! Says what the operator has to do before Nova follows a cordon, or its end.

use vgpuctl_agent::reconcile::{GpuReconcileReport, ReconcileReport};
use vgpuctl_api::gpu::DrainStatus;
use vgpuctl_core::config::{Config, NovaSettings};
use vgpuctl_core::model::{GuestPlatform, PciAddress, Problem, ProblemCode, VgpuInterface};
use vgpuctl_host::Host;

use crate::file_sync::why_nova_is_behind;
use crate::nova_conf::is_kolla;
use crate::{NovaConfSources, NovaLayoutChoice, NovaProviderVgpus};

/// Adds the operator's steps to a drain, and keeps the GPU from counting as drained while Nova's files still offer it.
pub fn check_nova_follows(
    host: &Host,
    config: &Config,
    report: &ReconcileReport,
    status: &mut DrainStatus,
) {
    let address = status.pci_address;
    let is_pooled = report
        .gpus
        .iter()
        .any(|gpu| gpu.pci_address == address && gpu.pool.is_some());
    if !status.cordoned || is_pooled {
        return;
    }
    let lag = Vec::from_iter(why_nova_is_behind(host, config, report).map(|cause| {
        Problem::blocked(
            ProblemCode::NotDrained,
            format!("Nova may still put guests on {address}: {cause}"),
            "mend that, and run `vgpuctl apply`",
        )
    }));
    status.to_do = steps_after_cordon(host, config, report, address, true, &lag);
    status.drained &= lag.is_empty();
    status.problems.extend(lag);
}

fn has_nova(host: &Host, config: &Config, report: &ReconcileReport) -> bool {
    let has_instance = |gpu_report: &GpuReconcileReport| {
        let mut guests = gpu_report.vgpus().flat_map(|(_, usage)| &usage.guests);
        guests.any(|guest| matches!(guest.platform, Some(GuestPlatform::Nova { .. })))
    };
    config.settings.nova.is_some()
        || host.root.path("/etc/nova").exists()
        || is_kolla(host)
        || report.gpus.iter().any(has_instance)
        || vgpuctl_host::find_process(host, "nova-compute").is_some()
}

/// `observation` may be from before the change, and `problems` are those of rewriting Nova's files.
pub fn steps_after_cordon(
    host: &Host,
    config: &Config,
    observation: &ReconcileReport,
    address: PciAddress,
    is_cordoning: bool,
    problems: &[Problem],
) -> Vec<String> {
    if !has_nova(host, config, observation) {
        return Vec::new();
    }
    let settings = config.settings.nova.clone().unwrap_or_default();
    let are_files_written = !observation.observed.paused
        && config.problems.is_empty()
        && !problems.iter().any(Problem::is_error);
    let mut report = observation.clone();
    let mut to_do = Vec::new();
    if is_cordoning && are_files_written && settings.config_file.is_some() {
        report.observed.cordoned.insert(address);
        to_do.extend(other_files_step(host, &report, &settings));
    }
    report.observed.cordoned.clear();
    for gpu_report in &mut report.gpus {
        gpu_report.observed.withdrawn.clear();
    }
    let mut offers = crate::offers(&report, NovaLayoutChoice::Applied, &settings).0;
    offers.retain(|offer| {
        offer.gpu == address || offer.vgpus.iter().any(|vgpu| vgpu.parent == address)
    });
    if !offers.is_empty() {
        to_do.extend(deployment_steps(&settings, are_files_written));
    }
    // Under vendor VFIO Nova lowers the total, or deletes the provider, by itself.
    let node = crate::node_name(host, &settings);
    let of_mdevs = offers
        .iter()
        .filter(|offer| is_cordoning && offer.interface == VgpuInterface::Mdev);
    to_do.extend(of_mdevs.map(|offer| provider_deletion_step(offer, &node)));
    to_do
}

/// Says what to do if the operator's own files list the device too. They count again once ours has
/// nothing to say.
fn other_files_step(
    host: &Host,
    report: &ReconcileReport,
    settings: &NovaSettings,
) -> Option<String> {
    let offers = crate::offers(report, NovaLayoutChoice::Applied, settings).0;
    let sources = NovaConfSources::of_host(host);
    let (_, problems) = crate::compare_conf(host, report, &offers, &sources, settings);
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
