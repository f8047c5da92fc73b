//! The `usage` verb.

use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::tz::TimeZone;
use serde_json::json;
use vgpuctl_api::client::{self, require_daemon};
use vgpuctl_api::usage::{UsageGrouping, UsageKey, UsageQuery, UsageReport, UsageRow};
use vgpuctl_core::model::{Problem, ProblemCode, WallTime};

use super::VerbContext;
use super::output::{VerbOutput, table};
use super::times::{parse_duration, parse_past};

#[derive(Args)]
pub struct UsageOptions {
    /// From this time on, such as 30d (ago) or 2027-01-01 [default: the beginning]
    #[arg(long, value_name = "TIME", value_parser = parse_past, allow_hyphen_values = true)]
    since: Option<WallTime>,
    /// Up to this time, which is left out [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_past, allow_hyphen_values = true)]
    until: Option<WallTime>,
    /// One row for each of these; several go with commas
    #[arg(long, default_value = "user", value_delimiter = ',', ignore_case = true, value_parser = grouping_parser())]
    by: Vec<UsageGrouping>,
    /// Cut the period into steps of this length, such as 1d
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "since")]
    step: Option<Duration>,
    /// Add up all hosts of the cluster
    #[arg(long)]
    cluster: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long)]
    csv: bool,
}

fn grouping_parser() -> impl TypedValueParser<Value = UsageGrouping> {
    PossibleValuesParser::new(["user", "project", "pool", "host", "gpu"])
        .try_map(|text| text.parse::<UsageGrouping>())
}

fn as_text(report: &UsageReport) -> String {
    let period = match &report.since {
        Some(since) => format!("from {since} to {}", report.until),
        None => format!("up to {}", report.until),
    };
    if report.rows.is_empty() {
        return format!("No device was held {period}.\n");
    }
    let has_steps = report.has_steps();
    let no_key = UsageKey::default();
    let names = no_key
        .fields(&report.by, has_steps)
        .into_iter()
        .map(|(name, _)| name.to_uppercase().replace('_', " "));
    let names: Vec<String> = names.collect();
    let header: Vec<&str> = names
        .iter()
        .map(String::as_str)
        .chain(["DEVICE-HOURS", "GB-HOURS", "MEAN LOAD"])
        .collect();
    let row = |row: &UsageRow| {
        let values = row.key.fields(&report.by, has_steps).into_iter();
        let values = values.map(|(_, value)| if value.is_empty() { "-" } else { value }.to_owned());
        let load = row
            .mean_load_percent
            .map_or("-".to_owned(), |percent| format!("{percent:.0}%"));
        values
            .chain([
                format!("{:>12.2}", row.device_hours),
                format!("{:>8.1}", row.gb_hours),
                format!("{load:>9}"),
            ])
            .collect()
    };
    format!(
        "Usage {period}\n{}",
        table("", &header, &Vec::from_iter(report.rows.iter().map(row)))
    )
}

pub fn usage(context: &VerbContext, options: UsageOptions) -> Result<VerbOutput, Vec<Problem>> {
    if options.csv && context.json {
        return Err(Problem::invalid(
            ProblemCode::Usage,
            "--csv and --json exclude one another",
            "give one of them",
        )
        .into());
    }
    let query = UsageQuery {
        since: options.since,
        until: options.until,
        by: options.by,
        step: options.step,
        time_zone: TimeZone::system()
            .iana_name()
            .and_then(|name| name.parse().ok()),
    };
    let route = format!("{}&cluster={}", query.route(), options.cluster);
    let report: UsageReport = require_daemon(client::get(&context.host.root, &route))?;
    let text = if options.csv {
        let bytes = report.to_csv().map_err(|error| {
            Problem::failed(
                ProblemCode::DaemonFailed,
                format!("the report makes no CSV: {error}"),
                "use --json",
            )
        })?;
        String::from_utf8_lossy(&bytes).into_owned()
    } else {
        as_text(&report)
    };
    Ok(VerbOutput::new(json!(report), text, report.problems))
}
