//! `__pass-through`, which `vgpuctl-passthrough.service` runs before Fabric Manager opens every GPU.

use vgpuctl_agent::history::{self, ChangeCause, DAEMON};
use vgpuctl_agent::reconcile::{self, GpuReport, RunMode, RunRequest};
use vgpuctl_core::model::{Definition, PciAddress, Step, VgpuSpec, is_vfio_driver};

use super::VerbContext;
use super::change::{applied, show_progress};
use super::output::VerbOutput;

/// Applies the config to the GPUs that are to be bound to a VFIO driver, and leaves the rest, with Nova's files, to
/// the daemon.
pub fn pass_through(context: &VerbContext) -> VerbOutput {
    let host = &context.host;
    let config = context.source.load();
    let records = reconcile::records(host).unwrap_or_default();
    let is_on_record = records
        .iter()
        .flatten()
        .any(|record| record.applied.passthrough);
    // A look at cold GPUs takes seconds for each, which a host without passthrough is spared.
    if !is_on_record && !config.definitions.iter().any(asks_for_passthrough) {
        return VerbOutput::done();
    }
    let look = reconcile::run(host, &config, &RunRequest::default(), &|_| {});
    let gpus: Vec<PciAddress> = look
        .gpus
        .iter()
        .filter(|found| is_due(found))
        .map(|found| found.pci_address)
        .collect();
    if gpus.is_empty() {
        return VerbOutput::done();
    }
    let request = RunRequest {
        intent: RunMode::Apply,
        gpus,
        ..RunRequest::default()
    };
    let report = history::of_run(
        &host.root,
        &ChangeCause::of(DAEMON, "start"),
        &show_progress,
        |progress| reconcile::run(host, &config, &request, progress),
    );
    applied(&report, String::new())
}

fn asks_for_passthrough(definition: &Definition) -> bool {
    matches!(&definition.wish, Ok(Some(wish)) if wish.vgpus.value == VgpuSpec::Passthrough)
}

fn is_due(found: &GpuReport) -> bool {
    found
        .steps
        .iter()
        .any(|step| matches!(step, Step::BindDriver { driver } if is_vfio_driver(driver)))
}
