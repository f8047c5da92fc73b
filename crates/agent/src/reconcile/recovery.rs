//! Decides whether a failed GPU may be reset unasked, and tells the operator what else would cure it.

use vgpuctl_core::model::{
    Cure, FaultCode, GpuFault, GpuHealth, GpuState, HealthState, Layout, PciAddress, Problem,
    ProblemCode, ProblemKind, Process, Step, Time, listed,
};
use vgpuctl_core::plan::{Plan, PlanGoal};

use super::execute::execute;
use super::gpu_run::GpuRun;
use super::health::{HealthTracker, RecordedFault};
use super::{GpuReport, RunMode, withdrawal};

/// Whether `nvidia-smi` can reach the GPU, and vgpuctl has a layout to rebuild afterwards.
pub fn can_be_reset(subject: &GpuRun<'_>) -> bool {
    let is_cut = subject
        .record
        .as_ref()
        .is_some_and(|record| !record.applied.passthrough);
    subject.health.needs_reset() && is_cut && subject.gpu.is_on_required_driver()
}

/// Gives the plan of a reset that nobody has asked for, or else the remedy that takes its place.
fn unasked_reset(subject: &GpuRun<'_>) -> Result<Plan, String> {
    let address = subject.gpu.address;
    let by_hand =
        format!("run `nvidia-smi -r -i {address}`, and then `vgpuctl reset {address} --done`");
    if !can_be_reset(subject) {
        return Err(format!(
            "once nothing uses it, reboot the host, or {by_hand}"
        ));
    }
    if subject.health.has_reset_unasked() {
        return Err(format!(
            "vgpuctl tries a reset unasked only once: run `vgpuctl reset {address}`, or turn the host's power off and on"
        ));
    }
    if subject.health.has_had_nvlink() {
        return Err(format!(
            "a reset can affect its NVLink peers: once those are idle too, run `vgpuctl reset {address}`"
        ));
    }
    if subject.gpu.nvlink.is_none() {
        return Err(format!(
            "the driver does not say whether it has NVLink peers: once any are idle, run `vgpuctl reset {address}`"
        ));
    }
    let plan = subject.plan(PlanGoal::Recover);
    if !plan.steps.contains(&Step::ResetGpu) {
        if plan
            .problems
            .iter()
            .filter(|own| own.is_error())
            .all(|own| own.code == ProblemCode::DeviceSettling)
        {
            return Err(format!(
                "the daemon resets it once it has been idle for `[daemon] settle`; or run `vgpuctl reset {address} \
                 --ignore-stopped-guests`"
            ));
        }
        let is_only_claimed = plan
            .problems
            .iter()
            .all(|own| !own.is_error() || own.code == ProblemCode::DeviceClaimed);
        let waiver = if is_only_claimed {
            " --ignore-stopped-guests"
        } else {
            ""
        };
        return Err(format!(
            "vgpuctl resets it once no guest or process has any of it: move them away, or stop them and run \
             `vgpuctl reset {address}{waiver}`"
        ));
    }
    let stop_units = &subject.run.session.settings.stop_units;
    // A client of any GPU may keep the driver from disabling the VFs of this one.
    let only_of = if plan.steps.contains(&Step::DisableVfs) {
        None
    } else {
        Some(address)
    };
    match vgpuctl_host::reset_holder(subject.run.host, only_of, stop_units) {
        Some(holder) => Err(format!("vgpuctl resets it once {holder} has let go of it")),
        None => Ok(plan),
    }
}

/// Resets a GPU that needs it and may be reset unasked. A look only gives the steps, for its report.
pub fn recover(subject: &mut GpuRun<'_>, report: &mut GpuReport) -> Vec<Step> {
    if !subject.health.needs_reset() {
        return Vec::new();
    }
    match (subject.run.request.intent, unasked_reset(subject)) {
        (RunMode::Look, Ok(plan)) => plan.steps,
        (RunMode::Apply, Ok(_)) => {
            let outcome = execute(subject, PlanGoal::Recover);
            report.problems.extend(outcome.failures);
            outcome.done
        }
        _ => Vec::new(),
    }
}

/// Gives the processes that have been on the GPU since it failed.
fn users_since_fault(subject: &mut GpuRun<'_>) -> Vec<Process> {
    let uses = subject.usage.concerning(&subject.gpu, &Layout::default());
    let mut users: Vec<Process> = uses.into_iter().flat_map(|own| own.holders).collect();
    users.extend(subject.gpu.processes.iter().cloned());
    users.sort_by_key(|user| user.pid);
    users.dedup_by_key(|user| user.pid);
    subject.health.note_users(users)
}

/// Takes the operator's word that the GPU has been reset, unless a process has been on it all along.
pub fn confirm_reset(subject: &mut GpuRun<'_>) -> Result<(), Problem> {
    let address = subject.gpu.address;
    let users = users_since_fault(subject);
    if subject.health.needs_reset() && !users.is_empty() {
        let message = format!(
            "{address} cannot have been reset, as {} has been on it since it failed",
            listed(users)
        );
        let remedy = format!("stop or move that, and run `vgpuctl reset {address}`");
        return Err(Problem::blocked(ProblemCode::DeviceHeld, message, remedy));
    }
    subject.health.note_reset(true);
    // The operator's word does not count against the driver's.
    subject.health.observe(&subject.gpu);
    Ok(())
}

/// Whether the GPU keeps its layout until its cure, whatever the config asks. A pool still takes its devices back from
/// a GPU that only needs a reset, since nothing else would free that GPU for the reset.
pub fn keeps_its_layout(subject: &GpuRun<'_>) -> bool {
    // A GPU that is on another driver has to return to NVIDIA's for its reset.
    let awaits_reset = subject.health.needs_reset() && subject.gpu.is_on_required_driver();
    subject.health.cure() == Some(Cure::Reboot) || awaits_reset && !subject.pooled
}

/// Ends the faults of a GPU that is cured, and puts its health in a report that is otherwise whole.
pub fn conclude(subject: &mut GpuRun<'_>, report: &mut GpuReport) {
    let writes = subject.run.request.intent != RunMode::Look;
    if let Some(problem) = report
        .problems
        .iter()
        .find(|problem| problem.code == ProblemCode::GpuHung)
    {
        subject.health.note_lost(FaultCode::GpuHung, problem);
    } else if writes && subject.health.is_reset() && is_restored(subject) {
        subject.health.end_faults();
    }
    users_since_fault(subject);
    let address = subject.gpu.address;
    let remedy = match subject.health.cure() {
        Some(Cure::Reset) if subject.health.is_reset() => {
            "it has been reset, and is offered again once `vgpuctl apply` has restored its layout".to_owned()
        }
        Some(Cure::Reset) => match unasked_reset(subject) {
            Ok(_) => {
                "run `vgpuctl apply`, or the daemon resets it once it has been idle for `[daemon] settle`"
                    .to_owned()
            }
            Err(remedy) => remedy,
        },
        cure => usual_remedy(cure, address),
    };
    describe(&subject.health, &remedy, report);
    if report.observed.health.is_failed() {
        report.observed.withdrawn = withdrawal::of_failed(subject, report);
    }
    subject
        .health
        .set_withdrawn(report.observed.withdrawn.clone());
    if writes && let Err(problem) = subject.health.save() {
        report
            .problems
            .push(problem.with_kind(ProblemKind::Warning));
    }
}

/// Puts its health in the report of a GPU that is on record and gone.
pub fn conclude_missing(mut health: HealthTracker<'_>, writes: bool, report: &mut GpuReport) {
    let Some(problem) = report
        .problems
        .iter()
        .find(|problem| problem.code == ProblemCode::GpuMissing)
        .cloned()
    else {
        return;
    };
    health.note_lost(FaultCode::GpuMissing, &problem);
    describe(&health, &problem.remedy, report);
    health.set_withdrawn(report.observed.withdrawn.clone());
    if writes && let Err(problem) = health.save() {
        report
            .problems
            .push(problem.with_kind(ProblemKind::Warning));
    }
}

/// Whether the driver answers for the GPU, and it has all of its last applied layout.
fn is_restored(subject: &GpuRun<'_>) -> bool {
    let has_its_layout = || {
        let plan = subject.plan(PlanGoal::Hold);
        let is_definition =
            |step: &Step| matches!(step, Step::DefineVgpu(_) | Step::UndefineVgpu(_));
        plan.steps.iter().all(is_definition) && !plan.problems.iter().any(Problem::is_error)
    };
    subject.gpu.blind.is_none()
        && subject.gpu.unread.description.is_none()
        && (subject.record.is_none() || has_its_layout())
}

fn usual_remedy(cure: Option<Cure>, gpu: PciAddress) -> String {
    if cure == Some(Cure::Inspection) {
        format!(
            "look in `dmesg`, and check the card and its cables; `vgpuctl reset {gpu} --done` ends the fault"
        )
    } else {
        "move the host's guests away, and reboot it; if the fault returns, check the card and its power"
            .to_owned()
    }
}

fn describe(health: &HealthTracker<'_>, remedy: &str, report: &mut GpuReport) {
    let address = report.pci_address;
    let state = match health.cure() {
        None => return,
        Some(Cure::Inspection) => HealthState::Degraded,
        Some(Cure::Reset | Cure::Reboot) => HealthState::Failed,
    };
    let shown = |fault: &RecordedFault| GpuFault {
        time: Time::of(fault.time).to_string(),
        code: fault.code,
        message: fault.message.clone(),
        remedy: remedy.to_owned(),
    };
    report.observed.health = GpuHealth {
        state,
        faults: health.faults().iter().map(shown).collect(),
    };

    // A GPU that hangs or is gone has a problem that says so.
    let causes = health
        .faults()
        .iter()
        .filter(|fault| fault.code != FaultCode::GpuHung && fault.code != FaultCode::GpuMissing);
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
