//! The health of each GPU, of the stored state and of the pools.

use vgpuctl_core::model::{GpuState, Problem, ProblemCode};

use crate::Verdict::{Failed, Warning};
use crate::{Finding, Patient};

/// A GPU that only hangs is left to the check `hung-gpu`.
pub fn health(patient: &Patient<'_>) -> Finding {
    let absent = patient
        .report
        .gpus
        .iter()
        .filter(|found| found.state == GpuState::Missing);
    let absent = absent
        .flat_map(|found| &found.problems)
        .filter(|problem| problem.code != ProblemCode::GpuFailed);
    let failures: Vec<&Problem> = patient
        .problems(&[ProblemCode::GpuFailed])
        .chain(absent)
        .collect();
    let doubts: Vec<&Problem> = patient
        .problems(&[ProblemCode::GpuDegraded, ProblemCode::XidsUnread])
        .collect();
    worst(&failures, &doubts).unwrap_or_else(|| Finding::ok("no GPU is missing, or has a fault"))
}

fn worst(failures: &[&Problem], doubts: &[&Problem]) -> Option<Finding> {
    let evidence = failures
        .iter()
        .chain(doubts)
        .map(|problem| problem.message.clone())
        .collect();
    match (failures.first(), doubts.first()) {
        (Some(first), _) => Some(Finding::new(Failed, evidence, &first.remedy)),
        (None, first) => first.map(|first| Finding::new(Warning, evidence, &first.remedy)),
    }
}

pub fn stored_state(patient: &Patient<'_>) -> Finding {
    let failures: Vec<&Problem> = patient
        .problems(&[
            ProblemCode::StateDamaged,
            ProblemCode::StateCorrupt,
            ProblemCode::DatabaseFailed,
        ])
        .collect();
    worst(&failures, &[]).unwrap_or_else(|| Finding::ok("no file that could be read is damaged"))
}

pub fn pools(patient: &Patient<'_>) -> Finding {
    if patient.config.pools.is_empty() {
        return Finding::skipped("there is none");
    }
    let (failures, doubts): (Vec<&Problem>, Vec<&Problem>) =
        patient.of_pools.iter().partition(|own| own.is_error());
    worst(&failures, &doubts).unwrap_or_else(|| Finding::ok("no partition or share is in error"))
}
