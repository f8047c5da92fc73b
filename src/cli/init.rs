//! The `init` verb.

use serde_json::json;
use vgpuctl_agent::reconcile::{self, ReconcileRequest};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Problem, ProblemKind};

use super::VerbContext;
use super::output::VerbOutput;

/// The config on disk is not read, since a shell has emptied it if the output goes there.
pub fn init(context: &VerbContext) -> Result<VerbOutput, Problem> {
    let report = reconcile::run(
        &context.host,
        &Config::default(),
        &ReconcileRequest::default(),
        &|_| {},
    );
    // A host that cannot be observed must not pass for one without GPUs.
    let failure = report
        .problems
        .iter()
        .find(|problem| problem.kind == ProblemKind::Failed);
    if report.gpus.is_empty()
        && let Some(failure) = failure
    {
        return Err(failure.clone());
    }
    let config = vgpuctl_import::starter_config(&context.host, &report.gpus);
    Ok(VerbOutput::success(json!({"config": config}), config))
}
