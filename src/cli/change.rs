//! The `validate`, `plan`, `apply`, `reset` and `unmanage` verbs.

use serde_json::json;
use vgpuctl_agent::history::{self, ChangeCause};
use vgpuctl_agent::reconcile::{
    self, GpuReconcileReport, ProgressCallback, ReconcileMode, ReconcileReport, ReconcileRequest,
};
use vgpuctl_api::client;
use vgpuctl_api::plan::{ApplyRequest, HostPlan};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    GpuState, PciAddress, Problem, ProblemKind, ProgressEvent, Step, StepEffect, plural,
};
use vgpuctl_doctor::config_problems;
use vgpuctl_host::accounts::unknown_accounts;
use vgpuctl_nova::file_sync;

use super::VerbContext;
use super::args::GpuSelectionOptions;
use super::output::{
    BOLD, DIM, GREEN, RED, VerbOutput, YELLOW, exit_status, format_problem, gpu_heading, paint,
    print_note,
};
use crate::daemon::journal;

pub fn show_progress(event: ProgressEvent) {
    print_note(&event.to_string());
}

/// Says so if the host has no GPU, or no config.
pub fn missing_gpu_or_config_notes(
    context: &VerbContext,
    config: &Config,
    report: &ReconcileReport,
) -> String {
    let mut text = String::new();
    if report.gpus.is_empty() && exit_status(&report.problems) == 0 {
        text += "There is no GPU on this host.\n";
    }
    if config.is_absent() {
        text += &format!("There is no config in {}.\n", context.source);
    }
    text
}

pub fn validate(context: &VerbContext, offline: bool) -> VerbOutput {
    let (config, plan) = if offline {
        (context.source.load(), None)
    } else {
        let (config, report) = context.plan_with_nova_files(&ReconcileRequest::default());
        (config, Some(report))
    };
    let problems = config_problems(&config, plan);
    let valid = exit_status(&problems) == 0;
    let text = match (valid, config.is_absent()) {
        (_, true) => format!("There is no config in {}.\n", context.source),
        (true, false) => {
            let extent = if offline {
                "as far as can be told without a host"
            } else {
                "for this host"
            };
            let pools = match config.pools.len() {
                0 => String::new(),
                count => format!(" and {}", plural(count, "pool")),
            };
            format!(
                "The config is valid {extent}: {} in {}.\n",
                plural(config.definitions.len(), "definition") + &pools,
                plural(config.files.len(), "file")
            )
        }
        (false, false) => String::new(),
    };
    VerbOutput::new(
        json!({"valid": valid, "files": config.files}),
        text,
        problems,
    )
}

/// Gives the mark that stands before a step, and its colour.
pub fn sign_of(step: &Step) -> (char, anstyle::Style) {
    match step.effect() {
        StepEffect::Creates => ('+', GREEN),
        StepEffect::Configures => ('~', YELLOW),
        StepEffect::Destroys => ('-', RED),
    }
}

pub fn step_lines(steps: &[Step], waiting: bool) -> String {
    let line = |step: &Step| {
        let (sign, style) = sign_of(step);
        format!(
            "  {}\n",
            paint(if waiting { DIM } else { style }, &format!("{sign} {step}"))
        )
    };
    steps.iter().map(line).collect()
}

fn plan_text(gpu: &GpuReconcileReport) -> String {
    let mut text = gpu_heading(gpu.pci_address, gpu.model.as_deref(), Some(gpu.state)) + "\n";
    if let Some(definition) = &gpu.definition {
        let shadows = if gpu.shadows.is_empty() {
            String::new()
        } else {
            format!(", which shadows {}", gpu.shadows.join(" and "))
        };
        text += &format!(
            "  {}\n",
            paint(DIM, &format!("defined at {definition}{shadows}"))
        );
    }
    text += &step_lines(&gpu.blocked_steps, true);
    text.extend(
        gpu.problems
            .iter()
            .filter(|problem| problem.kind == ProblemKind::Blocked)
            .map(|problem| format_problem(problem, "  ")),
    );
    if !gpu.steps.is_empty() && gpu.state != GpuState::Pending {
        text += "  to restore the last applied layout:\n";
    }
    text + &step_lines(&gpu.steps, false)
}

pub fn plan(context: &VerbContext, scope: GpuSelectionOptions, check: bool) -> VerbOutput {
    let (config, mut report) = context.plan_with_nova_files(&ReconcileRequest {
        mode: ReconcileMode::Observe,
        gpus: scope.gpus,
        ignore_stopped: scope.ignore_stopped_guests,
        repair_policy: None,
    });
    report.problems.extend(unknown_accounts(&config));
    let count = |effect: StepEffect| {
        report
            .gpus
            .iter()
            .flat_map(|gpu| &gpu.steps)
            .filter(|step| step.effect() == effect)
            .count()
    };
    let mut text: String = report
        .gpus
        .iter()
        .map(|gpu| plan_text(gpu) + "\n")
        .collect();
    text.extend(
        report
            .files
            .iter()
            .map(|path| paint(YELLOW, &format!("~ rewrite {path}")) + "\n"),
    );
    text.extend(
        report
            .problems
            .iter()
            .filter(|problem| problem.kind == ProblemKind::Blocked)
            .map(|problem| format_problem(problem, "")),
    );
    text += &missing_gpu_or_config_notes(context, &config, &report);
    let status = exit_status(report.all_problems());
    text += &match (report.changed, status) {
        (true, _) => {
            format!(
                "Plan: {} to add, {} to change, {} to remove.\n",
                count(StepEffect::Creates),
                count(StepEffect::Configures) + report.files.len(),
                count(StepEffect::Destroys)
            )
        }
        (false, 0) => "Nothing to do.\n".to_owned(),
        (false, _) => "`apply` would change nothing.\n".to_owned(),
    };
    let others = report
        .all_problems()
        .filter(|problem| problem.kind != ProblemKind::Blocked)
        .cloned()
        .collect();
    let has_differences = status == 0 && check && report.changed;
    VerbOutput::new(json!(HostPlan::from(&report)), text, others)
        .with_exit_status(if has_differences { 4 } else { status })
}

pub fn run_output(report: &ReconcileReport, note: String) -> VerbOutput {
    let line = |gpu: &GpuReconcileReport| {
        let done = if gpu.steps.is_empty() {
            "no change".to_owned()
        } else {
            plural(gpu.steps.len(), "step")
        };
        format!(
            "{}  ({done})\n",
            gpu_heading(gpu.pci_address, gpu.model.as_deref(), Some(gpu.state))
        )
    };
    let files = report
        .files
        .iter()
        .map(|path| format!("{}  rewritten\n", paint(BOLD, path)));
    VerbOutput::new(
        json!(HostPlan::from(report)),
        report
            .gpus
            .iter()
            .map(line)
            .chain(files)
            .collect::<String>()
            + &note,
        report.all_problems().cloned().collect(),
    )
}

/// Has the daemon reload and apply. The result is `None` if no daemon is running.
pub fn apply_through_daemon(
    context: &VerbContext,
    scope: &GpuSelectionOptions,
) -> Option<ReconcileReport> {
    let config_files = context.source_is_named.then(|| context.source.identity());
    let request = ApplyRequest {
        gpus: scope.gpus.clone(),
        ignore_stopped_guests: scope.ignore_stopped_guests,
        config_files,
    };
    // Under `systemctl reload` the journal has each step from the daemon already.
    let relay: ProgressCallback<'_> = if journal::is_stderr() {
        &|_| {}
    } else {
        &show_progress
    };
    client::apply(&context.host.root, &request, relay).map(ReconcileReport::from)
}

pub fn apply_here(
    context: &VerbContext,
    config: &Config,
    scope: GpuSelectionOptions,
) -> ReconcileReport {
    let request = ReconcileRequest {
        mode: ReconcileMode::Apply,
        gpus: scope.gpus,
        ignore_stopped: scope.ignore_stopped_guests,
        repair_policy: None,
    };
    run_here(context, config, "apply", |progress| {
        reconcile::run(&context.host, config, &request, progress)
    })
}

pub fn apply(context: &VerbContext, scope: GpuSelectionOptions) -> VerbOutput {
    if let Some(mut report) = apply_through_daemon(context, &scope) {
        // The daemon's config may be elsewhere, so only its report can tell that there is none.
        let is_quiet = report.all_problems().next().is_none() && scope.gpus.is_empty();
        let note = match &report.gpus[..] {
            [] if is_quiet => "There is no GPU on this host.\n",
            gpus if is_quiet && gpus.iter().all(|gpu| gpu.definition.is_none()) => {
                "The daemon has no definition for any GPU.\n"
            }
            _ => "",
        };
        report
            .problems
            .extend(unknown_accounts(&context.source.load()));
        return run_output(&report, note.to_owned());
    }
    let config = context.source.load();
    let mut report = apply_here(context, &config, scope);
    report.problems.extend(unknown_accounts(&config));
    run_output(
        &report,
        missing_gpu_or_config_notes(context, &config, &report),
    )
}

/// Makes a run in this process, records it in the history, and updates Nova's files.
fn run_here(
    context: &VerbContext,
    config: &Config,
    why: &'static str,
    run: impl FnOnce(ProgressCallback<'_>) -> ReconcileReport,
) -> ReconcileReport {
    let report = history::record_run(
        &context.host.root,
        &ChangeCause::verb(why),
        &show_progress,
        run,
    );
    update_nova_files(context, config, why, report)
}

pub fn update_nova_files(
    context: &VerbContext,
    config: &Config,
    why: &'static str,
    mut report: ReconcileReport,
) -> ReconcileReport {
    // A daemon goes by the config that it has applied, which the files may no longer be.
    if config.settings.nova.is_some()
        && let Some(daemon_plan) = client::recheck(&context.host.root, &show_progress)
    {
        let is_new = |problem: &Problem| {
            !report.observed.paused && !report.all_problems().any(|known| known == problem)
        };
        let new_problems: Vec<Problem> = daemon_plan.problems.into_iter().filter(is_new).collect();
        report.problems.extend(new_problems);
        return ReconcileReport {
            files: daemon_plan.files,
            ..report
        };
    }
    file_sync::update_files(&context.host, config, &mut report, &show_progress);
    history::record_rewritten_files(&context.host.root, &ChangeCause::verb(why), &report);
    if let Some(settings) = file_sync::due_on_change(&context.host, config)
        && !report.observed.paused
    {
        report
            .problems
            .extend(file_sync::run_on_change(&context.host, settings, &show_progress).err());
    }
    report
}

pub fn reset(
    context: &VerbContext,
    address: PciAddress,
    ignore_stopped: bool,
    is_done: bool,
) -> VerbOutput {
    let intent = if is_done {
        ReconcileMode::ConfirmReset
    } else {
        ReconcileMode::Reset
    };
    let request = ReconcileRequest {
        mode: intent,
        gpus: vec![address],
        ignore_stopped,
        repair_policy: None,
    };
    let config = context.source.load();
    let run =
        |progress: ProgressCallback<'_>| reconcile::run(&context.host, &config, &request, progress);
    let report = run_here(context, &config, "reset", run);
    if is_done
        && !report
            .all_problems()
            .any(|problem| problem.kind == ProblemKind::Blocked)
    {
        let note = "take it that the GPU has been reset by hand".to_owned();
        history::record_changes(
            &context.host.root,
            &ChangeCause::verb("reset"),
            Some(address),
            vec![note],
        );
        // No event tells the daemon that a fault has ended.
        client::recheck(&context.host.root, &show_progress);
    }
    run_output(&report, String::new())
}

pub fn unmanage(
    context: &VerbContext,
    address: PciAddress,
    remove_devices: bool,
    ignore_stopped: bool,
) -> VerbOutput {
    let config = context.source.load();
    let host = &context.host;
    let cause = ChangeCause::verb("unmanage");
    let report = history::record_run(&host.root, &cause, &show_progress, |progress| {
        reconcile::unmanage(
            host,
            &config,
            address,
            remove_devices,
            ignore_stopped,
            progress,
        )
    });
    if report.changed
        && report
            .gpus
            .iter()
            .all(|gpu_report| gpu_report.state == GpuState::Unmanaged)
    {
        history::record_changes(
            &host.root,
            &cause,
            Some(address),
            vec!["forget the GPU".to_owned()],
        );
    }
    run_output(
        &update_nova_files(context, &config, cause.why, report),
        String::new(),
    )
}
