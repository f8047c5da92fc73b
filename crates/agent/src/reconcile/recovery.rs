//! Decides whether a failed GPU may be reset automatically, and tells the operator what else would cure it.

use vgpuctl_core::model::{
    GpuFault, GpuFaultCode, GpuHealth, GpuState, HealthState, HostProcess, Layout, PciAddress,
    Problem, ProblemCode, ProblemKind, RequiredGpuRecovery, Step, WallTime, comma_separated,
};
use vgpuctl_core::plan::{GpuPlan, PlanGoal};

use super::execute::{changes_only_definitions, execute};
use super::gpu_run::GpuReconcileContext;
use super::health::{HealthTracker, RecordedFault};
use super::{GpuReconcileReport, ReconcileMode, withdrawal};

/// Returns whether the GPU needs a reset, `nvidia-smi` can reach it, and vgpuctl has a layout to
/// rebuild afterwards.
pub fn can_be_reset(gpu_run: &GpuReconcileContext<'_>) -> bool {
    let is_partitioned = gpu_run
        .record
        .as_ref()
        .is_some_and(|record| !record.applied.passthrough);
    gpu_run.health.needs_reset() && is_partitioned && gpu_run.gpu.is_on_nvml_driver()
}

/// Returns the plan of a reset that nobody has asked for, or else the remedy that takes its place.
fn automatic_reset(gpu_run: &GpuReconcileContext<'_>) -> Result<GpuPlan, String> {
    let address = gpu_run.gpu.address;
    let by_hand =
        format!("run `nvidia-smi -r -i {address}`, and then `vgpuctl reset {address} --done`");
    if !can_be_reset(gpu_run) {
        return Err(format!(
            "once nothing uses it, reboot the host, or {by_hand}"
        ));
    }
    if gpu_run.health.has_reset_automatically() {
        return Err(format!(
            "vgpuctl tries an automatic reset only once: run `vgpuctl reset {address}`, or turn the host's power off and on"
        ));
    }
    if gpu_run.health.has_had_nvlink() {
        return Err(format!(
            "a reset can affect its NVLink peers: once those are idle too, run `vgpuctl reset {address}`"
        ));
    }
    if gpu_run.gpu.nvlink.is_none() {
        return Err(format!(
            "the driver does not say whether it has NVLink peers: once any are idle, run `vgpuctl reset {address}`"
        ));
    }
    let plan = gpu_run.plan(PlanGoal::Recover);
    if !plan.steps.contains(&Step::ResetGpu) {
        let has_only_errors_of = |code| {
            plan.problems
                .iter()
                .all(|problem| !problem.is_error() || problem.code == code)
        };
        if has_only_errors_of(ProblemCode::DeviceSettling) {
            return Err(format!(
                "the daemon resets it once it has been idle for `[daemon] settle`; or run `vgpuctl reset {address} \
                 --ignore-stopped-guests`"
            ));
        }
        let waiver = if has_only_errors_of(ProblemCode::DeviceClaimed) {
            " --ignore-stopped-guests"
        } else {
            ""
        };
        return Err(format!(
            "vgpuctl resets it once no guest or process has any of it: move them away, or stop them and run \
             `vgpuctl reset {address}{waiver}`"
        ));
    }
    let stop_units = &gpu_run.run.session.settings.stop_units;
    // A client of any GPU may keep the driver from disabling the VFs of this one.
    let only_of = if plan.steps.contains(&Step::DisableVfs) {
        None
    } else {
        Some(address)
    };
    match vgpuctl_host::find_reset_blocker(gpu_run.run.host, only_of, stop_units) {
        Some(holder) => Err(format!("vgpuctl resets it once {holder} has let go of it")),
        None => Ok(plan),
    }
}

/// Resets a GPU that needs it and may be reset automatically. A run that only observes returns the steps
/// without taking them.
pub fn recover(
    gpu_run: &mut GpuReconcileContext<'_>,
    report: &mut GpuReconcileReport,
) -> Vec<Step> {
    if !gpu_run.health.needs_reset() {
        return Vec::new();
    }
    match (gpu_run.run.request.mode, automatic_reset(gpu_run)) {
        (ReconcileMode::Observe, Ok(plan)) => plan.steps,
        (ReconcileMode::Apply, Ok(_)) => {
            report.reset_for = gpu_run
                .health
                .faults()
                .iter()
                .map(|recorded| recorded.message.clone())
                .collect();
            let outcome = execute(gpu_run, PlanGoal::Recover);
            report.problems.extend(outcome.failures);
            outcome.done
        }
        _ => Vec::new(),
    }
}

/// Returns the processes that have been on the GPU since it failed.
fn users_since_fault(gpu_run: &mut GpuReconcileContext<'_>) -> Vec<HostProcess> {
    let uses = gpu_run.usage.uses_of_gpu(&gpu_run.gpu, &Layout::default());
    let mut users: Vec<HostProcess> = uses.into_iter().flat_map(|usage| usage.holders).collect();
    users.extend(gpu_run.gpu.processes.iter().cloned());
    users.sort_by_key(|user| user.pid);
    users.dedup_by_key(|user| user.pid);
    gpu_run.health.note_users(users)
}

/// Takes the operator's word that the GPU has been reset, unless a process has been on it all along.
pub fn confirm_reset(gpu_run: &mut GpuReconcileContext<'_>) -> Result<(), Problem> {
    let address = gpu_run.gpu.address;
    let users = users_since_fault(gpu_run);
    if gpu_run.health.needs_reset() && !users.is_empty() {
        let message = format!(
            "{address} cannot have been reset, as {} has been on it since it failed",
            comma_separated(users)
        );
        let remedy = format!("stop or move that, and run `vgpuctl reset {address}`");
        return Err(Problem::blocked(ProblemCode::DeviceHeld, message, remedy));
    }
    gpu_run.health.note_reset(true);
    // The operator's word does not count against the driver's.
    gpu_run.health.observe(&gpu_run.gpu);
    Ok(())
}

/// Returns whether the GPU keeps its layout until its cure, whatever the config asks. A pool still
/// takes its devices back from a GPU that only needs a reset, since nothing else would free that
/// GPU for the reset.
pub fn keeps_its_layout(gpu_run: &GpuReconcileContext<'_>) -> bool {
    // A GPU that is on another driver has to return to NVIDIA's for its reset.
    let awaits_reset = gpu_run.health.needs_reset() && gpu_run.gpu.is_on_nvml_driver();
    gpu_run.health.required_recovery() == Some(RequiredGpuRecovery::Reboot)
        || awaits_reset && !gpu_run.pooled
}

/// Ends the faults of a GPU that is cured, and puts its health in a report that is otherwise whole.
pub fn conclude(gpu_run: &mut GpuReconcileContext<'_>, report: &mut GpuReconcileReport) {
    let writes = gpu_run.run.request.mode != ReconcileMode::Observe;
    if let Some(problem) = report.problem(ProblemCode::GpuHung) {
        gpu_run.health.note_lost(GpuFaultCode::GpuHung, problem);
    } else if writes && gpu_run.health.is_reset() && is_restored(gpu_run) {
        gpu_run.health.end_faults();
    }
    users_since_fault(gpu_run);
    let address = gpu_run.gpu.address;
    let remedy = match gpu_run.health.required_recovery() {
        Some(RequiredGpuRecovery::Reset) if gpu_run.health.is_reset() => {
            "it has been reset, and is offered again once `vgpuctl apply` has restored its layout".to_owned()
        }
        Some(RequiredGpuRecovery::Reset) => match automatic_reset(gpu_run) {
            Ok(_) => {
                "run `vgpuctl apply`, or the daemon resets it once it has been idle for `[daemon] settle`"
                    .to_owned()
            }
            Err(remedy) => remedy,
        },
        cure => usual_remedy(cure, address),
    };
    describe_health(&gpu_run.health, &remedy, report);
    if report.observed.health.is_failed() {
        report.observed.withdrawn = withdrawal::of_failed(gpu_run, report);
    }
    store_health(&mut gpu_run.health, writes, report);
}

/// Adds the health to the report of a GPU that is on record and gone.
pub fn conclude_missing(
    mut health: HealthTracker<'_>,
    writes: bool,
    report: &mut GpuReconcileReport,
) {
    let Some(problem) = report.problem(ProblemCode::GpuMissing).cloned() else {
        return;
    };
    health.note_lost(GpuFaultCode::GpuMissing, &problem);
    describe_health(&health, &problem.remedy, report);
    store_health(&mut health, writes, report);
}

fn store_health(health: &mut HealthTracker<'_>, writes: bool, report: &mut GpuReconcileReport) {
    health.set_withdrawn(report.observed.withdrawn.clone());
    if writes && let Err(problem) = health.save() {
        report
            .problems
            .push(problem.with_kind(ProblemKind::Warning));
    }
}

/// Returns whether the driver answers for the GPU, and the GPU has all of its last applied layout.
fn is_restored(gpu_run: &GpuReconcileContext<'_>) -> bool {
    let has_its_layout = || {
        let plan = gpu_run.plan(PlanGoal::LastApplied);
        changes_only_definitions(&plan) && !plan.problems.iter().any(Problem::is_error)
    };
    gpu_run.gpu.nvml_unavailable.is_none()
        && gpu_run.gpu.failed_readings.description.is_none()
        && (gpu_run.record.is_none() || has_its_layout())
}

fn usual_remedy(cure: Option<RequiredGpuRecovery>, gpu: PciAddress) -> String {
    if cure == Some(RequiredGpuRecovery::Inspection) {
        format!(
            "look in `dmesg`, and check the card and its cables; `vgpuctl reset {gpu} --done` ends the fault"
        )
    } else {
        "move the host's guests away, and reboot it; if the fault returns, check the card and its power"
            .to_owned()
    }
}

fn describe_health(health: &HealthTracker<'_>, remedy: &str, report: &mut GpuReconcileReport) {
    let address = report.pci_address;
    let state = match health.required_recovery() {
        None => return,
        Some(RequiredGpuRecovery::Inspection) => HealthState::Degraded,
        Some(RequiredGpuRecovery::Reset | RequiredGpuRecovery::Reboot) => HealthState::Failed,
    };
    let shown = |fault: &RecordedFault| GpuFault {
        time: WallTime::from_system_time(fault.time).to_string(),
        code: fault.code,
        message: fault.message.clone(),
        remedy: remedy.to_owned(),
    };
    report.observed.health = GpuHealth {
        state,
        faults: health.faults().iter().map(shown).collect(),
    };

    // A GPU that hangs or is gone has a problem that says so.
    let causes = health.faults().iter().filter(|fault| {
        fault.code != GpuFaultCode::GpuHung && fault.code != GpuFaultCode::GpuMissing
    });
    let causes = causes
        .map(|fault| fault.message.as_str())
        .collect::<Vec<_>>()
        .join("; ");
    if causes.is_empty() {
        return;
    }
    let problem = if state == HealthState::Degraded {
        Problem::warning(
            ProblemCode::GpuDegraded,
            format!("{address} is degraded: {causes}"),
            remedy,
        )
    } else if report.state == GpuState::Unmanaged {
        Problem::warning(
            ProblemCode::GpuFailed,
            format!("{address} has failed: {causes}"),
            remedy,
        )
    } else {
        Problem::failed(
            ProblemCode::GpuFailed,
            format!("{address} has failed, and is offered to nobody: {causes}"),
            remedy,
        )
    };
    if problem.is_error() && report.state != GpuState::Missing {
        report.state = GpuState::Failed;
    }
    report.problems.insert(0, problem);
}
