//! Decides whether a failed GPU may be reset unasked, and tells the operator what else would cure it.

use std::collections::BTreeSet;

use super::execute::execute;
use super::health::{HUNG, HealthTracker, KnownFault, MISSING};
use super::tend::Subject;
use super::{GpuReport, Intent, State};
use crate::host;
use crate::model::{
    Cure, GPU_FAILED, GpuFault, Health, HealthState, Kind, NVIDIA_DRIVER, PciAddress, Problem, Step, UseKind,
};
use crate::plan::{Goal, Plan};

/// Whether `nvidia-smi` can reach the GPU, and vgpuctl has a layout to rebuild afterwards.
pub fn can_be_reset(subject: &Subject<'_>) -> bool {
    let is_cut = subject.record.as_ref().is_some_and(|record| !record.applied.passthrough);
    subject.health.needs_reset() && is_cut && subject.gpu.driver.as_deref() == Some(NVIDIA_DRIVER)
}

/// Gives the plan of a reset that nobody has asked for, or else the remedy that takes its place.
fn unasked_reset(subject: &Subject<'_>) -> Result<Plan, String> {
    let address = subject.gpu.address;
    let by_hand = format!("run `nvidia-smi -r -i {address}`, and then `vgpuctl reset {address} --done`");
    if !can_be_reset(subject) {
        return Err(format!("once nothing uses it, reboot the host, or {by_hand}"));
    }
    if subject.health.has_reset_unasked() {
        return Err(format!(
            "vgpuctl resets a GPU unasked only once: run `vgpuctl reset {address}`, or turn the host's power off and on"
        ));
    }
    match subject.gpu.nvlink {
        Some(false) => {}
        Some(true) => {
            return Err(format!(
                "a reset can affect its NVLink peers: once those are idle too, run `vgpuctl reset {address}`"
            ));
        }
        None => {
            return Err(format!(
                "the driver does not say whether it has NVLink peers: once any are idle, run `vgpuctl reset {address}`"
            ));
        }
    }
    let plan = subject.plan(Goal::Recover);
    if !plan.steps.contains(&Step::ResetGpu) {
        let is_only_claimed = plan.problems.iter().all(|own| !own.is_error() || own.code == "device-claimed");
        let waiver = if is_only_claimed { " --ignore-stopped-guests" } else { "" };
        return Err(format!(
            "vgpuctl resets it once no guest or process has any of it: move them away, or stop them and run \
             `vgpuctl reset {address}{waiver}`"
        ));
    }
    let stop_units = &subject.run.session.settings.stop_units;
    match host::reset_holder(subject.run.host, address, stop_units) {
        Some(holder) => Err(format!("vgpuctl resets it once {holder} has let go of it")),
        None => Ok(plan),
    }
}

/// Resets a GPU that needs it and may be reset unasked. A look only gives the steps, for its report.
pub fn recover(subject: &mut Subject<'_>, report: &mut GpuReport) -> Vec<Step> {
    if !subject.health.needs_reset() {
        return Vec::new();
    }
    match (subject.run.request.intent, unasked_reset(subject)) {
        (Intent::Look, Ok(plan)) => plan.steps,
        (Intent::Apply, Ok(_)) => {
            let outcome = execute(subject, Goal::Recover);
            report.problems.extend(outcome.failures);
            outcome.done
        }
        _ => Vec::new(),
    }
}

/// Ends the faults of a GPU that is cured, and puts its health in a report that is otherwise whole.
pub fn conclude(subject: &mut Subject<'_>, report: &mut GpuReport) {
    let writes = subject.run.request.intent != Intent::Look;
    if let Some(problem) = report.problems.iter().find(|problem| problem.code == HUNG) {
        subject.health.note_lost(HUNG, problem);
    } else if writes && subject.health.is_reset() && is_restored(subject) {
        subject.health.end_faults();
    }
    let address = subject.gpu.address;
    let remedy = match subject.health.cure() {
        Some(Cure::Reset) if subject.health.is_reset() => {
            "it has been reset, and is offered again once `vgpuctl apply` has restored its layout".to_owned()
        }
        Some(Cure::Reset) => match unasked_reset(subject) {
            Ok(_) => "the daemon resets it now; without one, run `vgpuctl apply`".to_owned(),
            Err(remedy) => remedy,
        },
        cure => usual_remedy(cure, address),
    };
    describe(&subject.health, &remedy, report);
    if report.health.is_failed() {
        report.withdrawn = free_functions(subject, report);
    }
    subject.health.set_withdrawn(report.withdrawn.clone());
    if writes && let Err(problem) = subject.health.save() {
        report.problems.push(problem.with_kind(Kind::Warning));
    }
}

/// Puts its health in the report of a GPU that is on record and gone.
pub fn conclude_missing(mut health: HealthTracker<'_>, writes: bool, report: &mut GpuReport) {
    let Some(problem) = report.problems.iter().find(|problem| problem.code == MISSING).cloned() else {
        return;
    };
    health.note_lost(MISSING, &problem);
    describe(&health, &problem.remedy, report);
    if writes && let Err(problem) = health.save() {
        report.problems.push(problem.with_kind(Kind::Warning));
    }
}

/// Whether the driver answers for the GPU, and it has all of its last applied layout.
fn is_restored(subject: &Subject<'_>) -> bool {
    let has_its_layout = || {
        let plan = subject.plan(Goal::Hold);
        let is_definition = |step: &Step| matches!(step, Step::DefineVgpu(_) | Step::UndefineVgpu(_));
        plan.steps.iter().all(is_definition) && !plan.problems.iter().any(Problem::is_error)
    };
    subject.gpu.blind.is_none() && (subject.record.is_none() || has_its_layout())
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
    let shown = |fault: &KnownFault| GpuFault {
        time: humantime::format_rfc3339_seconds(fault.time).to_string(),
        code: fault.code.clone(),
        message: fault.message.clone(),
        remedy: remedy.to_owned(),
    };
    report.health = Health { state, faults: health.faults().iter().map(shown).collect() };

    // A GPU that hangs or is gone has a problem that says so.
    let causes = health.faults().iter().filter(|fault| fault.code != HUNG && fault.code != MISSING);
    let causes = causes.map(|fault| fault.message.as_str()).collect::<Vec<_>>().join("; ");
    if causes.is_empty() {
        return;
    }
    let problem = if state == HealthState::Degraded {
        Problem::warning("gpu-degraded", format!("{address} is degraded: {causes}"), remedy)
    } else if report.state == State::Unmanaged {
        Problem::warning(GPU_FAILED, format!("{address} has failed: {causes}"), remedy)
    } else {
        Problem::failed(
            GPU_FAILED,
            format!("{address} has failed, and is offered to nobody: {causes}"),
            remedy,
        )
    };
    if problem.is_error() && report.state != State::Missing {
        report.state = State::Failed;
    }
    report.problems.insert(0, problem);
}

/// Gives the VFs that no guest has. It gives the GPU itself if that is all of them, or if the GPU is the parent of
/// its mdevs, since Nova then counts them together.
fn free_functions(subject: &Subject<'_>, report: &GpuReport) -> BTreeSet<PciAddress> {
    let gpu = &subject.gpu;
    let live = gpu.vgpus.iter().zip(&report.uses);
    let held = live.filter(|(_, usage)| usage.kind == UseKind::Held).map(|(live, _)| live.parent);
    let is_named = |refs: Vec<_>| refs.into_iter().any(|device| subject.usage.is_named(device));
    let claimed = report.baseline.vgpus.iter().filter(|vgpu| is_named(vgpu.refs())).map(|vgpu| vgpu.parent);
    let taken: BTreeSet<PciAddress> = held.chain(claimed).collect();
    if taken.is_empty() || taken.contains(&gpu.address) {
        return [gpu.address].into();
    }
    gpu.functions()
        .into_iter()
        .filter(|function| *function != gpu.address && !taken.contains(function))
        .collect()
}
