//! The `doctor` verb.

use serde_json::json;
use vgpuctl_doctor::{DoctorCheckResult, DoctorCheckStatus, run_checks};

use super::VerbContext;
use super::output::{
    DIM, GREEN, RED, VerbOutput, YELLOW, escape_controls, exit_status, padded, paint,
};
use super::pool::{PoolOverview, database_damage};

pub fn doctor(context: &VerbContext) -> VerbOutput {
    let (config, mut report) = context.observe();
    if report.gpus.is_empty() && exit_status(&report.problems) == 1 {
        return VerbOutput::new(json!({"checks": []}), String::new(), report.problems);
    }
    report
        .problems
        .extend(database_damage(&context.host.root, &config));
    let pool_problems = PoolOverview::fetch(&context.host.root, &config).problems;
    let findings = run_checks(&context.host, &config, &report, &pool_problems);
    let lines = |finding: &DoctorCheckResult| {
        let (word, style) = match finding.result {
            DoctorCheckStatus::Ok => ("ok", GREEN),
            DoctorCheckStatus::Warning => ("warning", YELLOW),
            DoctorCheckStatus::Failed => ("FAILED", RED),
            DoctorCheckStatus::Skipped => ("skipped", DIM),
        };
        let next = finding.next_step.iter().map(|step| format!("next: {step}"));
        let details: Vec<String> = finding
            .evidence
            .iter()
            .cloned()
            .chain(next)
            .map(|line| escape_controls(&line))
            .collect();
        format!(
            "{}{}{}\n",
            paint(style, &padded(word, 9)),
            padded(finding.name, 17),
            details.join(&format!("\n{}", padded("", 26)))
        )
    };
    let has_failed = findings
        .iter()
        .any(|finding| finding.result == DoctorCheckStatus::Failed);
    VerbOutput::success(
        json!({"checks": findings}),
        findings.iter().map(lines).collect(),
    )
    .with_exit_status(has_failed.into())
}
