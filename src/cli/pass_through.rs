//! The `__pass-through` verb, which `vgpuctl-passthrough.service` runs before Fabric Manager opens every GPU.

use vgpuctl_agent::history::{self, ChangeCause, DAEMON};
use vgpuctl_agent::reconcile::{self, ReconcileMode, ReconcileRequest};

use super::VerbContext;
use super::change::{run_output, show_progress};
use super::output::VerbOutput;

/// Applies the config to the GPUs that are to be bound to a VFIO driver, and leaves the rest, with Nova's files, to
/// the daemon.
pub fn pass_through(context: &VerbContext) -> VerbOutput {
    let host = &context.host;
    let config = context.source.load();
    let gpus = reconcile::gpus_to_pass_through(host, &config);
    if gpus.is_empty() {
        return VerbOutput::done();
    }
    let request = ReconcileRequest {
        mode: ReconcileMode::Apply,
        gpus,
        ..ReconcileRequest::default()
    };
    let report = history::record_run(
        &host.root,
        &ChangeCause::of(DAEMON, "start"),
        &show_progress,
        |progress| reconcile::run(host, &config, &request, progress),
    );
    run_output(&report, String::new())
}
