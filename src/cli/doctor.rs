//! `doctor`.

use serde_json::json;
use vgpuctl_agent::reconcile::Request;
use vgpuctl_doctor::{Finding, Verdict, examine};

use super::Context;
use super::output::{Answer, DIM, GREEN, RED, YELLOW, exit_status, padded, paint, plain};
use super::pool::{Overview, database_damage};

pub fn doctor(context: &Context) -> Answer {
    let (config, mut report) = context.look(&Request::default());
    if report.gpus.is_empty() && exit_status(&report.problems) == 1 {
        return Answer::new(json!({"checks": []}), String::new(), report.problems);
    }
    report.problems.extend(database_damage(&context.host.root, &config));
    let of_pools = Overview::fetch(&context.host.root, &config).problems;
    let findings = examine(&context.host, &config, &report, &of_pools);
    let lines = |finding: &Finding| {
        let (word, style) = match finding.result {
            Verdict::Ok => ("ok", GREEN),
            Verdict::Warning => ("warning", YELLOW),
            Verdict::Failed => ("FAILED", RED),
            Verdict::Skipped => ("skipped", DIM),
        };
        let next = finding.next_step.iter().map(|step| format!("next: {step}"));
        let details: Vec<String> =
            finding.evidence.iter().cloned().chain(next).map(|line| plain(&line)).collect();
        format!(
            "{}{}{}\n",
            paint(style, &padded(word, 9)),
            padded(finding.name, 17),
            details.join(&format!("\n{}", padded("", 26)))
        )
    };
    let has_failed = findings.iter().any(|finding| finding.result == Verdict::Failed);
    Answer::new(json!({"checks": findings}), findings.iter().map(lines).collect(), Vec::new())
        .exiting(has_failed.into())
}
