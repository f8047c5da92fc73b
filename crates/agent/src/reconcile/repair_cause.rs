//! Says what has caused a repair, for the history. This module is pure.

use vgpuctl_core::model::{Problem, Step};

use super::GpuReconcileReport;

/// What the daemon knew of a GPU before a repair.
#[derive(Default)]
pub(super) struct EarlierAttempt<'a> {
    /// The last attempt has failed for this cause.
    pub failure: Option<&'a Problem>,
    /// A change was waiting for guests to leave, or for devices to settle.
    pub was_waiting: bool,
}

/// Says what a step shows to have been wrong.
fn finding(step: &Step) -> &'static str {
    match step {
        Step::BindDriver { .. } => "it was on another driver",
        Step::ResetGpu => "it needed a reset",
        Step::EnableVfs { .. } => "its VFs were gone, as after a reload of the driver",
        Step::DisableVfs => "its VFs differed from its layout",
        Step::SetMigMode { .. } => "its MIG mode differed from its layout",
        Step::CancelMigModeChange => "a change of its MIG mode was pending",
        Step::SetMixedSize { .. } => "its mixed-size mode differed from its layout",
        Step::SetScheduler(_) => "its scheduler differed from its layout",
        Step::DestroyMigInstance(_) => "it had a MIG instance that its layout lacks",
        Step::CreateMigInstance(_) => "a MIG instance was missing",
        Step::SetComputeInstances(_) => "a MIG instance had other compute instances",
        Step::RemoveVgpu(_) => "it had a vGPU that its layout lacks",
        Step::CreateVgpu(_) => "a vGPU was missing",
        Step::SetParams { .. } => "a vGPU had other parameters",
        Step::DefineVgpu(_) => "an mdevctl definition was missing or changed",
        Step::UndefineVgpu(_) => "it had an mdevctl definition that its layout lacks",
    }
}

/// Ranks the steps by how much else they bring with them. The first of the lowest rank is the cause of the rest.
fn rank(step: &Step, steps: &[Step]) -> u8 {
    match step {
        Step::ResetGpu | Step::BindDriver { .. } => 0,
        Step::EnableVfs { .. } if !steps.contains(&Step::DisableVfs) => 1,
        Step::SetMigMode { .. } | Step::SetMixedSize { .. } | Step::SetScheduler(_) => 2,
        Step::EnableVfs { .. } | Step::DisableVfs | Step::CancelMigModeChange => 3,
        Step::DestroyMigInstance(_) | Step::SetComputeInstances(_) => 4,
        Step::CreateMigInstance(_) => 5,
        Step::RemoveVgpu(_) | Step::CreateVgpu(_) => 6,
        Step::SetParams { .. } | Step::DefineVgpu(_) | Step::UndefineVgpu(_) => 7,
    }
}

/// The result is `None` if the run has taken no step on the GPU.
pub(super) fn of(report: &GpuReconcileReport, earlier: &EarlierAttempt<'_>) -> Option<String> {
    let steps = &report.steps;
    let found = finding(steps.iter().min_by_key(|step| rank(step, steps))?);
    Some(match earlier.failure {
        _ if !report.reset_for.is_empty() => format!("{found}: {}", report.reset_for.join("; ")),
        Some(failure) => format!("{found}, and the last attempt had failed: {failure}"),
        None if earlier.was_waiting => {
            format!("{found}, and the change had waited until its devices were idle")
        }
        None => found.to_owned(),
    })
}
