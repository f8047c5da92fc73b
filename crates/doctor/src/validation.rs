//! Finds the problems that are the config's fault, for `vgpuctl validate`.

use vgpuctl_agent::reconcile::ReconcileReport;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Problem, ProblemCode, ProblemKind};
use vgpuctl_core::plan::certain_conflicts;
use vgpuctl_host::accounts::unknown_accounts;
use vgpuctl_nova::unknown_type_warnings;

/// Guests and failed GPUs are not the config's fault. An address with no GPU is.
fn as_config_problem(problem: &Problem) -> Option<Problem> {
    match problem.code {
        _ if problem.kind == ProblemKind::Blocked => None,
        ProblemCode::GuestDeviceMissing | ProblemCode::GpuFailed => None,
        ProblemCode::GpuMissing if !problem.places.is_empty() => {
            Some(problem.clone().with_kind(ProblemKind::Invalid))
        }
        _ => Some(problem.clone()),
    }
}

/// Gives the problems in the order of their lines. Without a `plan`, it gives those that need no host.
pub fn config_problems(config: &Config, plan: Option<ReconcileReport>) -> Vec<Problem> {
    let mut problems: Vec<Problem> = match plan {
        None => config
            .all_problems()
            .cloned()
            .chain(certain_conflicts(config))
            .collect(),
        Some(mut plan) => {
            if let Some(nova) = &config.settings.nova {
                plan.problems.extend(unknown_type_warnings(&plan, nova));
            }
            plan.problems.extend(unknown_accounts(config));
            plan.all_problems().filter_map(as_config_problem).collect()
        }
    };
    problems.sort_by_key(|problem| {
        problem
            .places
            .last()
            .map(|place| (place.file.clone(), place.line))
    });
    problems.dedup();
    problems
}
