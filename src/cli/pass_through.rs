//! `__pass-through`, which `vgpuctl-passthrough.service` runs before Fabric Manager opens every GPU.

use vgpuctl_agent::history::{self, Cause, DAEMON};
use vgpuctl_agent::reconcile::{self, GpuReport, Intent, Request};
use vgpuctl_core::model::{Definition, PciAddress, Step, VgpuWish, is_vfio_driver};

use super::Context;
use super::change::{applied, show_progress};
use super::output::Answer;

/// Applies the config to the GPUs that are to be bound to a VFIO driver, and leaves the rest, with Nova's files, to
/// the daemon.
pub fn pass_through(context: &Context) -> Answer {
    let host = &context.host;
    let config = context.source.load();
    let records = reconcile::records(host).unwrap_or_default();
    let is_on_record = records.iter().flatten().any(|record| record.applied.passthrough);
    // A look at cold GPUs takes seconds for each, which a host without passthrough is spared.
    if !is_on_record && !config.definitions.iter().any(asks_for_passthrough) {
        return Answer::done();
    }
    let look = reconcile::run(host, &config, &Request::default(), &|_| {});
    let gpus: Vec<PciAddress> =
        look.gpus.iter().filter(|found| is_due(found)).map(|found| found.pci_address).collect();
    if gpus.is_empty() {
        return Answer::done();
    }
    let request = Request { intent: Intent::Apply, gpus, ..Request::default() };
    let report = history::of_run(&host.root, &Cause::of(DAEMON, "start"), &show_progress, |progress| {
        reconcile::run(host, &config, &request, progress)
    });
    applied(&report, String::new())
}

fn asks_for_passthrough(definition: &Definition) -> bool {
    matches!(&definition.wish, Ok(Some(wish)) if wish.vgpus.value == VgpuWish::Passthrough)
}

fn is_due(found: &GpuReport) -> bool {
    found.steps.iter().any(|step| matches!(step, Step::BindDriver { driver } if is_vfio_driver(driver)))
}
