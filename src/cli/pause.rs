//! `pause` and `resume`.

use serde_json::json;
use vgpuctl_agent::history::{self, ChangeCause};
use vgpuctl_agent::reconcile::{RunReport, set_paused};
use vgpuctl_api::client;
use vgpuctl_core::model::{Problem, ProblemKind};

use super::VerbContext;
use super::change::{applied, show_progress};
use super::output::VerbOutput;

fn set(context: &VerbContext, paused: bool) -> Result<bool, Problem> {
    let (changed, why) = (
        set_paused(&context.host, paused, &show_progress)?,
        if paused { "pause" } else { "resume" },
    );
    history::note(
        &context.host.root,
        &ChangeCause::verb(why),
        None,
        Vec::from_iter(changed.then(|| format!("{why} all changes"))),
    );
    Ok(changed)
}

pub fn pause(context: &VerbContext) -> Result<VerbOutput, Problem> {
    let changed = set(context, true)?;
    // The pause holds without it, and this only brings its status line up to date.
    client::recheck(&context.host.root, &show_progress);
    let text = "Paused: vgpuctl changes no GPU until `vgpuctl resume` or a reboot.\n";
    Ok(VerbOutput::new(
        json!({"changed": changed}),
        text.into(),
        Vec::new(),
    ))
}

pub fn resume(context: &VerbContext) -> Result<VerbOutput, Problem> {
    let changed = set(context, false)?;
    let said = if changed {
        "Resumed."
    } else {
        "vgpuctl was not paused."
    };
    let Some(mut report) = client::recheck(&context.host.root, &show_progress).map(RunReport::from)
    else {
        let text =
            format!("{said} No daemon is running, so run `vgpuctl apply` to restore the GPUs.\n");
        return Ok(VerbOutput::new(
            json!({"changed": changed, "gpus": []}),
            text,
            Vec::new(),
        ));
    };
    // It asks for no change, so one that is blocked or invalid is not its failure.
    let of_gpus = report.gpus.iter_mut().flat_map(|gpu| &mut gpu.problems);
    for problem in of_gpus
        .chain(&mut report.problems)
        .filter(|problem| problem.kind != ProblemKind::Failed)
    {
        problem.kind = ProblemKind::Warning;
    }
    report.changed |= changed;
    Ok(applied(&report, format!("{said}\n")))
}
