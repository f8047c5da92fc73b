//! `inventory` and `nova`.

use serde_json::json;

use super::Context;
use super::output::{Answer, say, table};
use crate::config::NovaRelease;
use crate::model::{Kind, Problem};
use crate::nova::{self, Offer};
use crate::reconcile::Request;

struct Found {
    offers: Vec<Offer>,
    problems: Vec<Problem>,
    node: Option<String>,
    release: Option<NovaRelease>,
}

/// A change that is blocked or invalid does not alter what exists, so only failures are passed on.
fn find(context: &Context) -> Found {
    let (config, report) = context.look(&Request::default());
    let (offers, mut problems) = nova::offers(&report);
    problems.extend(
        report.all_problems().filter(|problem| problem.kind == Kind::Failed).chain(&config.problems).cloned(),
    );
    if offers.is_empty() && problems.is_empty() {
        say(if report.gpus.is_empty() {
            "there is no GPU on this host"
        } else {
            "no managed GPU has a vGPU"
        });
    }
    let settings = config.settings.nova.unwrap_or_default();
    Found { offers, problems, node: settings.node, release: settings.release }
}

pub fn inventory(context: &Context, node: Option<String>, release: Option<NovaRelease>) -> Answer {
    let found = find(context);
    let node = node.or(found.node).unwrap_or_else(|| context.host.hostname());
    let providers = nova::inventory(&found.offers, &node, release.or(found.release));
    let rows = providers.iter().flat_map(|(name, provider)| {
        provider.inventories.iter().map(|(class, inventory)| {
            vec![name.clone(), class.clone(), inventory.total.to_string(), provider.traits.join(",")]
        })
    });
    let text = table("", &["PROVIDER", "RESOURCE CLASS", "TOTAL", "TRAITS"], &rows.collect::<Vec<_>>());
    Answer::new(json!({"providers": providers}), text, found.problems)
}

pub fn config(context: &Context, release: Option<NovaRelease>) -> Answer {
    let found = find(context);
    let (text, problems) = nova::nova_conf(&found.offers, release.or(found.release));
    Answer::new(json!({"nova_conf": text}), text, [found.problems, problems].concat())
}
