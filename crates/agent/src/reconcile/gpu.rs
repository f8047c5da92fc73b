//! Reconciles one GPU: chooses its goal, pursues that goal, and makes the GPU's report.

use std::collections::BTreeSet;

use vgpuctl_core::model::{
    GpuRecord, GpuState, LayoutSpec, ObservedGpu, PciDeviceId, Problem, ProblemCode, ProblemKind,
    ProgressEvent, RequiredGpuRecovery, Step,
};
use vgpuctl_core::plan::{self, PlanGoal, WinningDefinition};

use super::drift::GpuFingerprint;
use super::execute::{ExecutionOutcome, execute};
use super::gpu_run::GpuReconcileContext;
use super::health::HealthTracker;
use super::{
    GpuReconcileReport, HostReconcileContext, ReconcileMode, boot_state, interface,
    job_definitions, recovery, selftest,
};

pub fn card_changed(record: &GpuRecord, current_id: PciDeviceId) -> Problem {
    let address = record.pci_address;
    let was = record.model.as_ref().map_or_else(
        || record.device_id.to_string(),
        |model| format!("{model} ({})", record.device_id),
    );
    let message = format!("{address} was {was} and is now {current_id}, so it is left alone");
    Problem::failed(
        ProblemCode::CardChanged,
        message,
        format!("if the new card is to stay, run `vgpuctl unmanage {address}`"),
    )
}

/// Observes one GPU, chooses its goal, pursues that goal and reports on the GPU.
pub fn reconcile_gpu(
    run: &HostReconcileContext<'_>,
    sysfs_gpu: &ObservedGpu,
) -> GpuReconcileReport {
    let address = sysfs_gpu.address;
    let mode = run.request.mode;
    let stored = run.records.get(&address);
    let stored_record = stored.and_then(|stored| stored.as_ref().ok());
    let mut record_problem = stored.and_then(|stored| stored.as_ref().err()).cloned();
    let (record, swapped) = match stored_record {
        Some(record) if record.device_id != sysfs_gpu.id => {
            (None, Some(card_changed(record, sysfs_gpu.id)))
        }
        record => (record.cloned(), None),
    };
    let mut gpu_run = GpuReconcileContext {
        run,
        connection: run.session.connect(sysfs_gpu),
        gpu: plan::fill_in(sysfs_gpu.clone(), record.as_ref()),
        pooled: record.as_ref().is_some_and(|record| record.pooled),
        record,
        record_is_corrupt: record_problem.is_some(),
        defined: Vec::new(),
        usage: run.usage.clone(),
        health: HealthTracker::new(run.host, address, &run.xids),
        repair_policy: run
            .request
            .repair_policy
            .as_ref()
            .map(|policy| policy.for_gpu(address)),
        created_parts: BTreeSet::new(),
        is_trial: false,
    };
    let mut observed = gpu_run.observe_when_ready();
    if mode == ReconcileMode::ConfirmReset && observed.is_ok() {
        observed = recovery::confirm_reset(&mut gpu_run);
    }
    if observed.is_err() {
        // Sysfs still shows who is on a GPU that hangs.
        let seen = vgpuctl_host::read_from_sysfs(run.host, address)
            .map(|gpu| plan::fill_in(gpu, gpu_run.record.as_ref()));
        if gpu_run.gpu.vgpus.is_empty()
            && let Some(seen) = seen
        {
            gpu_run.gpu = seen;
        }
    }
    gpu_run.defined = run.defined_on(&gpu_run.gpu);
    // The daemon takes on a GPU that `unmanage` has released only when it is asked to.
    let was_unmanaged = stored.is_none()
        && gpu_run
            .repair_policy
            .is_some_and(|repair_policy| repair_policy.was_managed);
    let choice = if was_unmanaged {
        WinningDefinition::default()
    } else {
        gpu_run.choose_definition()
    };

    if gpu_run.record_is_corrupt
        && observed.is_ok()
        && mode == ReconcileMode::Apply
        && choice.spec.is_some_and(LayoutSpec::is_pooled)
        && let Ok(warning) = gpu_run.recreate_pool_record()
    {
        record_problem = Some(warning);
    }
    let config_is_bad = !run.config.problems.is_empty();
    let has_bad_definition = choice.problems.iter().any(Problem::is_error);
    let goal = if swapped.is_some() {
        None
    } else {
        choose_goal(&gpu_run, choice.spec)
    };
    let is_managed = stored.is_some()
        || choice.spec.is_some()
        || has_bad_definition
        || config_is_bad && choice.winner.is_some();

    let mut report = GpuReconcileReport::new(address, GpuState::Unmanaged);
    report.definition = choice.winner.map(ToString::to_string);
    if choice.spec.is_some_and(LayoutSpec::is_pooled) {
        report.pool = choice.pool.map(|pool| pool.name.clone());
    }
    report.shadows = choice.shadowed.iter().map(ToString::to_string).collect();
    report
        .problems
        .extend(swapped.into_iter().chain(record_problem));
    if matches!(mode, ReconcileMode::Observe | ReconcileMode::Apply) {
        report.problems.extend(choice.problems.iter().cloned());
    }
    let might_be_managed = gpu_run.gpu.requires_a_driver() && gpu_run.match_awaits_driver();
    match (observed, goal) {
        (Err(problem), _) => report.problems.push(
            if is_managed || might_be_managed || problem.kind == ProblemKind::Blocked {
                problem
            } else {
                problem.with_kind(ProblemKind::Warning)
            },
        ),
        (Ok(()), _) if mode == ReconcileMode::SelfTest => {
            let outcome = selftest::run(&mut gpu_run, &mut report);
            report.problems.extend(outcome.err().into_iter().flatten());
        }
        (Ok(()), _) if mode == ReconcileMode::UndoSelfTest => {
            let outcome = selftest::undo(&mut gpu_run, &mut report);
            report.problems.extend(outcome.err());
        }
        // The GPU's first layout is made from those definitions, and one may be a stopped guest's.
        (Ok(()), Some(_))
            if stored.is_none()
                && run
                    .overfull
                    .iter()
                    .any(|parent| gpu_run.gpu.has_function(*parent)) =>
        {
            let message = format!(
                "{address} is not taken on, as its mdevctl definitions are too many to read"
            );
            report.problems.push(Problem::failed(
                ProblemCode::MdevctlUnreadable,
                message,
                "delete those of mdevs that are gone",
            ));
        }
        (Ok(()), Some(goal)) => {
            let reset = recovery::recover(&mut gpu_run, &mut report);
            if matches!(goal, PlanGoal::Spec(_)) && recovery::keeps_its_layout(&gpu_run) {
                hold_failed_gpu(&mut gpu_run, goal, &mut report);
            } else {
                pursue_goal(&mut gpu_run, goal, &mut report);
            }
            if mode == ReconcileMode::Observe && !reset.is_empty() {
                report.steps = reset;
            } else {
                report.steps.splice(..0, reset);
            }
        }
        (Ok(()), None) if mode == ReconcileMode::Reset && stored.is_none() => {
            report.problems.push(Problem::invalid(
                ProblemCode::NotManaged,
                format!("{address} has no layout to rebuild"),
                "give it a definition, and `apply`",
            ));
        }
        (Ok(()), None) if might_be_managed && !is_managed => {
            let message = format!(
                "the model of {address} is not known without its driver, so a `match` that asks for more than its ids cannot find it"
            );
            let problem = Problem::failed(
                ProblemCode::ModelUnknown,
                message,
                "load NVIDIA's driver, or match by `device_id`",
            );
            // Somebody may have put the GPU on another driver on purpose.
            report.problems.push(if gpu_run.gpu.driver.is_some() {
                problem.with_kind(ProblemKind::Warning)
            } else {
                problem
            });
        }
        (Ok(()), None) => report.problems.extend(
            plan::observation_problem(&gpu_run.gpu)
                .map(|problem| problem.with_kind(ProblemKind::Warning)),
        ),
    }

    report.state = match report.problems.iter().map(|problem| problem.kind).min() {
        Some(ProblemKind::Failed) => GpuState::Failed,
        _ if !is_managed => GpuState::Unmanaged,
        _ if config_is_bad => GpuState::Invalid,
        Some(ProblemKind::Invalid) => GpuState::Invalid,
        Some(ProblemKind::Blocked) => GpuState::Blocked,
        _ if choice.spec.is_none() && !has_bad_definition => GpuState::Orphaned,
        _ if mode == ReconcileMode::Observe && !report.steps.is_empty() => GpuState::Pending,
        _ if !report.blocked_steps.is_empty() => GpuState::Pending,
        _ => GpuState::Converged,
    };
    if mode == ReconcileMode::Observe && selftest::unfinished_gpu(run.host) == Some(address) {
        report.problems.push(selftest::unfinished_warning(address));
    } else if report.state == GpuState::Orphaned && mode != ReconcileMode::Empty {
        let message = format!(
            "the config asks nothing of {address} any longer, so it stays at its last applied layout"
        );
        let remedy =
            format!("give it a layout, or run `vgpuctl unmanage {address}` to have it forgotten");
        report
            .problems
            .push(Problem::warning(ProblemCode::Orphaned, message, remedy));
    }
    // A superseded job definition is deleted, or an emptied config would hand the GPU back to it.
    let is_superseded = run
        .job_definitions
        .get(&address)
        .is_some_and(|definition| choice.winner != Some(&definition.location));
    if is_superseded && mode == ReconcileMode::Apply && report.state == GpuState::Converged {
        report
            .problems
            .extend(job_definitions::write(&run.host.root, address, None).err());
    }
    report
        .problems
        .extend(interface::change_warnings(&gpu_run, stored_record));
    // A device that the daemon has not watched for long is still reported as idle.
    gpu_run
        .usage
        .recently_busy
        .clone_from(&run.usage.recently_busy);
    let (uses, baseline) = plan::uses_and_baseline(&gpu_run.planner_input());
    report.observed.uses = uses;
    report.observed.baseline = baseline;
    recovery::conclude(&mut gpu_run, &mut report);
    report.model = gpu_run.gpu.shown_model().map(str::to_owned);
    report.observed.is_pooled = gpu_run.record.as_ref().is_some_and(|record| record.pooled);
    report.observed.layout = gpu_run
        .record
        .map(|record| record.applied)
        .or(report.observed.layout);
    report.observed.refused_groups = gpu_run.usage.refused_groups;
    report.observed.gpu = Some(gpu_run.gpu);
    if mode != ReconcileMode::Observe && !report.steps.is_empty() {
        (run.progress)(ProgressEvent::Finished {
            gpu: address,
            state: report.state,
        });
    }
    report
}

/// Returns the goal for the run's mode and the GPU's spec, or `None` if the GPU is left alone.
fn choose_goal<'a>(
    gpu_run: &GpuReconcileContext<'_>,
    spec: Option<&'a LayoutSpec>,
) -> Option<PlanGoal<'a>> {
    match (gpu_run.run.request.mode, spec) {
        (ReconcileMode::Observe | ReconcileMode::Apply, _) if gpu_run.record_is_corrupt => {
            spec.map(PlanGoal::Salvage)
        }
        (ReconcileMode::Observe | ReconcileMode::Apply, Some(spec)) => Some(PlanGoal::Spec(spec)),
        // A bad definition may have been meant to leave the GPU out, so no new GPU is taken on.
        (
            ReconcileMode::Observe
            | ReconcileMode::Apply
            | ReconcileMode::Restore
            | ReconcileMode::ConfirmReset,
            _,
        ) => gpu_run.record.is_some().then_some(PlanGoal::LastApplied),
        (ReconcileMode::Reset, _) if recovery::can_be_reset(gpu_run) => Some(PlanGoal::Recover),
        // A teardown can hang on a GPU that only a reboot cures.
        (ReconcileMode::Reset, _)
            if gpu_run.health.required_recovery() == Some(RequiredGpuRecovery::Reboot) =>
        {
            None
        }
        (ReconcileMode::Reset, _) => gpu_run.record.is_some().then_some(PlanGoal::Reset),
        (ReconcileMode::Empty, _) => Some(PlanGoal::Empty),
        (ReconcileMode::SelfTest | ReconcileMode::UndoSelfTest, _) => None,
    }
}

/// Keeps a failed GPU at its last applied layout, and says so if the config asks for another.
fn hold_failed_gpu(
    gpu_run: &mut GpuReconcileContext<'_>,
    goal: PlanGoal<'_>,
    report: &mut GpuReconcileReport,
) {
    if gpu_run.record.is_some() {
        pursue_goal(gpu_run, PlanGoal::LastApplied, report);
    }
    let plan = gpu_run.plan(goal);
    report.problems.extend(
        plan.problems
            .into_iter()
            .filter(|problem| problem.kind == ProblemKind::Invalid),
    );
    if plan.blocked_result.unwrap_or(plan.result) != plan.baseline {
        report.blocked_steps = [plan.steps, plan.blocked_steps].concat();
        let message = format!(
            "{} has a change waiting, which is not made on a failed GPU",
            gpu_run.gpu.address
        );
        report.problems.push(Problem::warning(
            ProblemCode::AwaitsCure,
            message,
            "cure the GPU first",
        ));
    }
}

/// Plans or executes the GPU's way to `goal`, as far as the run's mode and repair policy allow.
fn pursue_goal(
    gpu_run: &mut GpuReconcileContext<'_>,
    goal: PlanGoal<'_>,
    report: &mut GpuReconcileReport,
) {
    let root = &gpu_run.run.host.root;
    let address = gpu_run.gpu.address;
    if gpu_run.run.request.mode == ReconcileMode::Observe {
        let plan = gpu_run.plan(goal);
        if !plan.steps.is_empty() {
            report.observed.last_failure = boot_state::last_failure(root, address);
        }
        report.planned = Some(plan.blocked_result.unwrap_or(plan.result));
        report.steps = plan.steps;
        report.blocked_steps = plan.blocked_steps;
        report.observed.layout = Some(plan.baseline);
        report.problems.extend(plan.problems);
        return;
    }
    let repair_policy = gpu_run.repair_policy;

    // A pending MIG mode would cost a new guest its device at the next reboot, so cancelling it does not wait.
    let must_cancel = gpu_run.gpu.mig_change_pending
        && gpu_run
            .plan(goal)
            .steps
            .contains(&Step::CancelMigModeChange);
    if let Some(failure) = repair_policy.and_then(|repair_policy| repair_policy.backoff.as_ref())
        && failure.fingerprint == GpuFingerprint::of(&gpu_run.gpu)
        && !must_cancel
    {
        report.is_backing_off = true;
        for problem in failure
            .causes
            .iter()
            .cloned()
            .chain(gpu_run.plan(goal).problems)
        {
            if !report.problems.contains(&problem) {
                report.problems.push(problem);
            }
        }
        return;
    }
    let awaits_apply = matches!(goal, PlanGoal::Spec(_))
        && repair_policy.is_some_and(|repair_policy| repair_policy.awaits_apply);
    let ExecutionOutcome {
        done,
        mut blocked_steps,
        failures,
        mut problems,
    } = if !awaits_apply {
        execute(gpu_run, goal)
    } else if gpu_run.record.is_some() {
        execute(gpu_run, PlanGoal::LastApplied)
    } else {
        ExecutionOutcome::default()
    };
    if awaits_apply && failures.is_empty() {
        let plan = gpu_run.plan(goal);
        blocked_steps = [plan.steps, plan.blocked_steps].concat();
        problems = plan.problems;
        problems.retain(|problem| problem.code != ProblemCode::DeviceSettling);
        if !blocked_steps.is_empty() && !problems.iter().any(Problem::is_error) {
            let message =
                format!("{address} has a change waiting, which the daemon does not make by itself");
            problems.push(Problem::warning(
                ProblemCode::AwaitsApply,
                message,
                "run `vgpuctl apply`",
            ));
        }
    }
    // A run that did not try the change does not know whether it would still fail.
    if !failures.is_empty() || repair_policy.is_none() || blocked_steps.is_empty() {
        boot_state::note_failure(root, address, &failures);
    }
    report.steps = done;
    report.blocked_steps = blocked_steps;
    report.problems.extend(failures.into_iter().chain(problems));
}
