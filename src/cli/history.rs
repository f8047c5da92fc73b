//! The `history` verb.

use serde_json::json;
use vgpuctl_agent::history::{self, HistoryFilter};
use vgpuctl_api::client;
use vgpuctl_api::history::{HistoryEntry, HistoryList};
use vgpuctl_core::model::{PciAddress, ProblemCode, WallTime};

use super::VerbContext;
use super::output::{BOLD, DIM, RED, VerbOutput, escape_controls, format_problem, paint};

const DEFAULT_LIMIT: u32 = 20;

pub fn history(
    context: &VerbContext,
    gpu: Option<PciAddress>,
    since: Option<WallTime>,
    limit: Option<u32>,
) -> VerbOutput {
    let limit = limit.unwrap_or(if since.is_some() {
        history::MAX_KEPT_ENTRIES
    } else {
        DEFAULT_LIMIT
    });
    let root = &context.host.root;
    let route = format!(
        "/v1/history?limit={limit}&since={:.3}{}",
        since.unwrap_or_default(),
        gpu.map(|gpu| format!("&gpu={gpu}")).unwrap_or_default()
    );
    let from_daemon =
        || client::get(root, &route).map(|answer| answer.map(|list: HistoryList| list.value));
    let entries = if context.is_for_named_host {
        client::require_daemon(from_daemon())
    } else {
        history::list(
            root,
            HistoryFilter {
                gpu,
                before: None,
                since,
                limit,
            },
            None,
        )
        .or_else(|problem| {
            // The file is root's alone, and the daemon shows it to its readers.
            if problem.code == ProblemCode::NeedsRoot
                && let Some(answer) = from_daemon()
            {
                return answer;
            }
            Err(vec![problem])
        })
    };
    let entries = match entries {
        Ok(entries) => entries,
        Err(problems) => return VerbOutput::of_problems(problems),
    };
    let text = match &entries[..] {
        [] => "No change is on record.\n".to_owned(),
        entries => entries.iter().map(as_text).collect::<Vec<_>>().join("\n"),
    };
    VerbOutput::success(json!({"entries": entries}), text)
}

fn as_text(entry: &HistoryEntry) -> String {
    let job = entry
        .job
        .as_ref()
        .map(|job| format!(" {job}"))
        .unwrap_or_default();
    let parts = [
        Some(paint(DIM, &entry.time)),
        entry.gpu.as_ref().map(|gpu| paint(BOLD, gpu)),
        Some(escape_controls(&format!(
            "{}{job}, by {}",
            entry.why, entry.who
        ))),
        (entry.outcome != "done").then(|| paint(RED, &entry.outcome)),
    ];
    let mut text = parts.into_iter().flatten().collect::<Vec<_>>().join("  ") + "\n";
    if let Some(cause) = &entry.cause {
        text += &format!("  because {}\n", escape_controls(cause));
    }
    if let Some(place) = &entry.definition {
        text += &format!("  {}\n", paint(DIM, &format!("defined at {place}")));
    }
    for change in &entry.changes {
        text += &format!("  {}\n", escape_controls(change));
    }
    text.extend(
        entry
            .problems
            .iter()
            .map(|problem| format_problem(problem, "  ")),
    );
    text
}
