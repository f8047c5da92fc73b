//! The health of each GPU.

use super::Verdict::{Failed, Warning};
use super::{Finding, Patient};
use crate::model::{GPU_FAILED, Problem};
use crate::reconcile::State;

/// A GPU that only hangs is left to the check `hung-gpu`.
pub fn health(patient: &Patient<'_>) -> Finding {
    let absent = patient.report.gpus.iter().filter(|found| found.state == State::Missing);
    let absent = absent.flat_map(|found| &found.problems).filter(|problem| problem.code != GPU_FAILED);
    let failures: Vec<&Problem> = patient.problems(&[GPU_FAILED]).chain(absent).collect();
    let doubts: Vec<&Problem> = patient.problems(&["gpu-degraded", "xids-unread"]).collect();
    let evidence = failures.iter().chain(&doubts).map(|problem| problem.message.clone()).collect();
    match (failures.first(), doubts.first()) {
        (Some(first), _) => Finding::new(Failed, evidence, &first.remedy),
        (None, Some(first)) => Finding::new(Warning, evidence, &first.remedy),
        (None, None) => Finding::ok("no GPU is missing, or has a fault"),
    }
}
