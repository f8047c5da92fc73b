//! Checks the health of each GPU, of the stored state and of the pools.

use vgpuctl_core::model::{GpuState, Problem, ProblemCode};

use crate::{CheckContext, CheckResult, CheckStatus};

/// A GPU that only hangs is left to the check `hung-gpu`.
pub fn health(context: &CheckContext<'_>) -> CheckResult {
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
        .unwrap_or_else(|| CheckResult::ok("no GPU is missing, or has a fault"))
}

/// Lists all the problems as evidence, with the result and the remedy of the worst.
fn from_problems(failures: &[&Problem], warnings: &[&Problem]) -> Option<CheckResult> {
    let evidence = failures
        .iter()
        .chain(warnings)
        .map(|problem| problem.message.clone())
        .collect();
    match (failures.first(), warnings.first()) {
        (Some(first), _) => Some(CheckResult::new(
            CheckStatus::Failed,
            evidence,
            &first.remedy,
        )),
        (None, first) => {
            first.map(|first| CheckResult::new(CheckStatus::Warning, evidence, &first.remedy))
        }
    }
}

pub fn stored_state(context: &CheckContext<'_>) -> CheckResult {
    let failures: Vec<&Problem> = context
        .problems(&[
            ProblemCode::StateDamaged,
            ProblemCode::StateCorrupt,
            ProblemCode::DatabaseFailed,
        ])
        .collect();
    from_problems(&failures, &[])
        .unwrap_or_else(|| CheckResult::ok("no file that could be read is damaged"))
}

pub fn pools(context: &CheckContext<'_>) -> CheckResult {
    if context.config.pools.is_empty() {
        return CheckResult::skipped("there is none");
    }
    let (failures, warnings): (Vec<&Problem>, Vec<&Problem>) = context
        .pool_problems
        .iter()
        .partition(|problem| problem.is_error());
    from_problems(&failures, &warnings)
        .unwrap_or_else(|| CheckResult::ok("no partition or share is in error"))
}
