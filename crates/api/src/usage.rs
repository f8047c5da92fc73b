//! Who has held what, and for how long.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_core::model::{NamedTimeZone, Problem, WallTime, escape_line};

/// A row stands under this user for all those whom the caller may not see.
pub const OTHER_USERS: &str = "(others)";

/// What the rows of a usage report are told apart by.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum UsageGrouping {
    User,
    Project,
    Pool,
    Host,
    Gpu,
}

/// The period and the rows that a caller asks for.
#[derive(Clone, Debug, Default)]
pub struct UsageQuery {
    pub since: Option<WallTime>,
    pub until: Option<WallTime>,
    pub by: Vec<UsageGrouping>,
    /// The period is cut into steps of this length, from `since` on.
    pub step: Option<Duration>,
    /// A step of whole days follows this zone's calendar, in which a day may have 23 or 25 hours.
    pub time_zone: Option<NamedTimeZone>,
}

impl UsageQuery {
    /// Gives the route that answers this query for one host. Only a zone's name can need escaping, as `Etc/GMT+1` does.
    pub fn route(&self) -> String {
        let by: Vec<String> = self.by.iter().map(ToString::to_string).collect();
        let mut parameters = vec![format!("by={}", by.join(","))];
        parameters.extend(self.since.map(|time| format!("since={time:.3}")));
        parameters.extend(self.until.map(|time| format!("until={time:.3}")));
        parameters.extend(self.step.map(|step| format!("step={}s", step.as_secs())));
        if let Some(zone) = &self.time_zone {
            parameters.push(format!("time_zone={}", zone.name().replace('+', "%2B")));
        }
        format!("/v1/usage?{}", parameters.join("&"))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Usage)]
pub struct UsageReport {
    /// Null for all time.
    #[schema(format = DateTime)]
    pub since: Option<String>,
    #[schema(format = DateTime)]
    pub until: String,
    pub by: Vec<UsageGrouping>,
    /// By `start`, and then the most device-hours first.
    pub rows: Vec<UsageRow>,
    /// One that is no warning says that something is missing from the rows.
    pub problems: Vec<Problem>,
}

/// A field is null if the rows are not told apart by it, or if the devices have none.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
pub struct UsageKey {
    /// The beginning of its step.
    #[schema(format = DateTime)]
    pub start: Option<String>,
    /// A local user; `client`, `namespace`, `project` or `guest` and a name; or `(others)`.
    pub user: Option<String>,
    /// In Nova.
    pub project: Option<String>,
    pub project_id: Option<String>,
    pub pool: Option<String>,
    pub host: Option<String>,
    pub gpu: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UsageRow {
    #[serde(flatten)]
    pub key: UsageKey,
    pub device_seconds: f64,
    pub device_hours: f64,
    /// The devices' memory in GiB, times the hours for which they were held.
    pub gb_hours: f64,
    /// Over the `measured_seconds`, and null if there are none.
    pub mean_load_percent: Option<f64>,
    /// So many of the device-seconds have a reading of their load.
    pub measured_seconds: f64,
}

/// Keeps a spreadsheet from taking a name for a formula. Some split a line at a semicolon, even in a quoted cell.
fn spreadsheet_text(text: &str) -> String {
    let as_text = |part: &str| {
        if part
            .trim_start_matches([' ', '"'])
            .starts_with(['=', '+', '-', '@'])
        {
            format!("'{part}")
        } else {
            part.to_owned()
        }
    };
    Vec::from_iter(escape_line(text).split(';').map(as_text)).join(";")
}

impl UsageKey {
    /// Gives the name and the value of each field that the rows are told apart by.
    pub fn fields(&self, by: &[UsageGrouping], has_steps: bool) -> Vec<(&'static str, &str)> {
        let mut fields = Vec::from_iter(has_steps.then_some(("start", &self.start)));
        for grouping in by {
            match grouping {
                UsageGrouping::User => fields.push(("user", &self.user)),
                UsageGrouping::Project => {
                    fields.extend([("project", &self.project), ("project_id", &self.project_id)])
                }
                UsageGrouping::Pool => fields.push(("pool", &self.pool)),
                UsageGrouping::Host => fields.push(("host", &self.host)),
                UsageGrouping::Gpu => fields.push(("gpu", &self.gpu)),
            }
        }
        fields
            .into_iter()
            .map(|(name, value)| (name, value.as_deref().unwrap_or_default()))
            .collect()
    }
}

impl UsageReport {
    pub fn has_steps(&self) -> bool {
        self.rows.iter().any(|row| row.key.start.is_some())
    }

    pub fn to_csv(&self) -> Result<Vec<u8>, csv::Error> {
        const FIGURES: [&str; 5] = [
            "device_seconds",
            "device_hours",
            "gb_hours",
            "mean_load_percent",
            "measured_seconds",
        ];
        let has_steps = self.has_steps();
        let mut bytes = Vec::new();
        let mut writer = csv::Writer::from_writer(&mut bytes);
        let no_key = UsageKey::default();
        let names = no_key
            .fields(&self.by, has_steps)
            .into_iter()
            .map(|(name, _)| name);
        writer.write_record(names.chain(FIGURES))?;
        for row in &self.rows {
            let texts = row
                .key
                .fields(&self.by, has_steps)
                .into_iter()
                .map(|(_, value)| spreadsheet_text(value));
            writer.write_record(
                texts.chain([
                    format!("{:.3}", row.device_seconds),
                    format!("{:.6}", row.device_hours),
                    format!("{:.6}", row.gb_hours),
                    row.mean_load_percent
                        .map(|percent| format!("{percent:.1}"))
                        .unwrap_or_default(),
                    format!("{:.0}", row.measured_seconds),
                ]),
            )?;
        }
        writer.flush()?;
        drop(writer);
        Ok(bytes)
    }
}
