//! The `pause` and `resume` verbs.

use serde_json::json;
use vgpuctl_agent::history::{self, ChangeCause};
use vgpuctl_agent::reconcile::{ReconcileReport, set_paused};
use vgpuctl_api::client;
use vgpuctl_core::model::{Problem, ProblemKind};

use super::VerbContext;
use super::change::{run_output, show_progress};
use super::output::VerbOutput;

fn set_and_record(context: &VerbContext, paused: bool) -> Result<bool, Problem> {
    let changed = set_paused(&context.host, paused, &show_progress)?;
    let why = if paused { "pause" } else { "resume" };
    history::record_changes(
        &context.host.root,
        &ChangeCause::verb(why),
        None,
        Vec::from_iter(changed.then(|| format!("{why} all changes"))),
    );
    Ok(changed)
}

pub fn pause(context: &VerbContext) -> Result<VerbOutput, Problem> {
    let changed = set_and_record(context, true)?;
    // The pause holds without the daemon. This call only brings its status line up to date.
    client::recheck(&context.host.root, &show_progress);
    let text = "Paused: vgpuctl changes no GPU until `vgpuctl resume` or a reboot.\n";
    Ok(VerbOutput::success(
        json!({"changed": changed}),
        text.into(),
    ))
}

pub fn resume(context: &VerbContext) -> Result<VerbOutput, Problem> {
    let changed = set_and_record(context, false)?;
    let status_line = if changed {
        "Resumed."
    } else {
        "vgpuctl was not paused."
    };
    let Some(mut report) =
        client::recheck(&context.host.root, &show_progress).map(ReconcileReport::from)
    else {
        let text = format!(
            "{status_line} No daemon is running, so run `vgpuctl apply` to restore the GPUs.\n"
        );
        return Ok(VerbOutput::success(
            json!({"changed": changed, "gpus": []}),
            text,
        ));
    };
    // `resume` asks for no change, so a change that is blocked or invalid is not its failure.
    let gpu_problems = report.gpus.iter_mut().flat_map(|gpu| &mut gpu.problems);
    for problem in gpu_problems
        .chain(&mut report.problems)
        .filter(|problem| problem.kind != ProblemKind::Failed)
    {
        problem.kind = ProblemKind::Warning;
    }
    report.changed |= changed;
    Ok(run_output(&report, format!("{status_line}\n")))
}
