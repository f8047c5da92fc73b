//! The `doctor` verb.

use serde_json::json;
use vgpuctl_agent::reconcile::RunRequest;
use vgpuctl_doctor::{Finding, Verdict, examine};

use super::VerbContext;
use super::output::{DIM, GREEN, RED, VerbOutput, YELLOW, exit_status, padded, paint, plain};
use super::pool::{Overview, database_damage};

pub fn doctor(context: &VerbContext) -> VerbOutput {
    let (config, mut report) = context.look(&RunRequest::default());
    if report.gpus.is_empty() && exit_status(&report.problems) == 1 {
        return VerbOutput::new(json!({"checks": []}), String::new(), report.problems);
    }
    report
        .problems
        .extend(database_damage(&context.host.root, &config));
    let pool_problems = Overview::fetch(&context.host.root, &config).problems;
    let findings = examine(&context.host, &config, &report, &pool_problems);
    let lines = |finding: &Finding| {
        let (word, style) = match finding.result {
            Verdict::Ok => ("ok", GREEN),
            Verdict::Warning => ("warning", YELLOW),
            Verdict::Failed => ("FAILED", RED),
            Verdict::Skipped => ("skipped", DIM),
        };
        let next = finding.next_step.iter().map(|step| format!("next: {step}"));
        let details: Vec<String> = finding
            .evidence
            .iter()
            .cloned()
            .chain(next)
            .map(|line| plain(&line))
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
        .any(|finding| finding.result == Verdict::Failed);
    VerbOutput::success(
        json!({"checks": findings}),
        findings.iter().map(lines).collect(),
    )
    .exiting(has_failed.into())
}
