//! Checks the health of each GPU, of the stored state and of the pools.

use vgpuctl_core::model::{GpuState, Problem, ProblemCode};

use crate::{DoctorCheckContext, DoctorCheckResult, DoctorCheckStatus};

/// A GPU that only hangs is left to the check `hung-gpu`.
pub fn health(context: &DoctorCheckContext<'_>) -> DoctorCheckResult {
    let absent = context
        .report
        .gpus
        .iter()
        .filter(|gpu_report| gpu_report.state == GpuState::Missing);
    let absent = absent
        .flat_map(|gpu_report| &gpu_report.problems)
        .filter(|problem| problem.code != ProblemCode::GpuFailed);
    let failures: Vec<&Problem> = context
        .problems(&[ProblemCode::GpuFailed])
        .chain(absent)
        .collect();
    let warnings: Vec<&Problem> = context
        .problems(&[ProblemCode::GpuDegraded, ProblemCode::XidsUnread])
        .collect();
    from_problems(&failures, &warnings)
        .unwrap_or_else(|| DoctorCheckResult::ok("no GPU is missing, or has a fault"))
}

/// Lists all the problems as evidence, with the result and the remedy of the worst.
fn from_problems(failures: &[&Problem], warnings: &[&Problem]) -> Option<DoctorCheckResult> {
    let evidence = failures
        .iter()
        .chain(warnings)
        .map(|problem| problem.message.clone())
        .collect();
    match (failures.first(), warnings.first()) {
        (Some(first), _) => Some(DoctorCheckResult::new(
            DoctorCheckStatus::Failed,
            evidence,
            &first.remedy,
        )),
        (None, first) => first.map(|first| {
            DoctorCheckResult::new(DoctorCheckStatus::Warning, evidence, &first.remedy)
        }),
    }
}

pub fn stored_state(context: &DoctorCheckContext<'_>) -> DoctorCheckResult {
    let failures: Vec<&Problem> = context
        .problems(&[
            ProblemCode::StateDamaged,
            ProblemCode::StateCorrupt,
            ProblemCode::DatabaseFailed,
        ])
        .collect();
    from_problems(&failures, &[])
        .unwrap_or_else(|| DoctorCheckResult::ok("no file that could be read is damaged"))
}

pub fn pools(context: &DoctorCheckContext<'_>) -> DoctorCheckResult {
    if context.config.pools.is_empty() {
        return DoctorCheckResult::skipped("there is none");
    }
    let (failures, warnings): (Vec<&Problem>, Vec<&Problem>) = context
        .pool_problems
        .iter()
        .partition(|problem| problem.is_error());
    from_problems(&failures, &warnings)
        .unwrap_or_else(|| DoctorCheckResult::ok("no partition or share is in error"))
}
