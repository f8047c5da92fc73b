//! Adds up the intervals and loads of a period.

use std::collections::BTreeMap;
use std::time::Duration;

use rusqlite::Connection;
use uuid::Uuid;
use vgpuctl_api::usage::{OTHER_USERS, UsageGrouping, UsageKey, UsageQuery, UsageReport, UsageRow};
use vgpuctl_core::model::{Problem, ProblemCode, WallTime, plural};
use vgpuctl_core::paths::HostRoot;

use super::guests::{PROJECT_ID_PREFIX, PROJECT_NAME_PREFIX};
use super::intervals::HeldDevice;
use super::load::HOUR_MS;
use super::period::ReportPeriod;
use super::store::{self, UsageSummary};
use super::{HourlyLoad, UsageInterval};
use crate::pool::{AuthenticatedUser, PoolState};

const MAX_ROWS: usize = 100_000;

/// Whose usage a caller is shown.
#[derive(Clone, Copy)]
pub enum UsageVisibility<'a> {
    Everyone,
    /// A reader sees the guests that the status shows, and the pools' other users as one.
    Reader(&'a AuthenticatedUser),
    OnlyOwn(&'a AuthenticatedUser),
}

/// The sums behind one row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UsageAmounts {
    pub device_seconds: f64,
    pub mib_seconds: f64,
    pub measured_seconds: f64,
    pub percent_seconds: f64,
}

impl UsageAmounts {
    pub(super) fn add(&mut self, more: Self) {
        self.device_seconds += more.device_seconds;
        self.mib_seconds += more.mib_seconds;
        self.measured_seconds += more.measured_seconds;
        self.percent_seconds += more.percent_seconds;
    }

    pub(super) fn of_time(held: &HeldDevice, time: Duration) -> Self {
        Self {
            device_seconds: time.as_secs_f64(),
            mib_seconds: time.as_secs_f64() * held.memory_mib as f64,
            ..Self::default()
        }
    }

    /// Gives the sums of a part of some readings.
    pub(super) fn of_load(measured_ms: i64, percent_ms: i64, part: f64) -> Self {
        Self {
            measured_seconds: measured_ms as f64 * part / 1000.0,
            percent_seconds: percent_ms as f64 * part / 1000.0,
            ..Self::default()
        }
    }

    pub fn of_row(row: &UsageRow) -> Self {
        Self {
            device_seconds: row.device_seconds,
            mib_seconds: row.gb_hours * 1024.0 * 3600.0,
            measured_seconds: row.measured_seconds,
            percent_seconds: row.mean_load_percent.unwrap_or(0.0) * row.measured_seconds,
        }
    }
}

/// The sums of every row of a report.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageSums(pub BTreeMap<UsageKey, UsageAmounts>);

impl UsageSums {
    pub fn add(&mut self, key: UsageKey, amounts: UsageAmounts) {
        self.0.entry(key).or_default().add(amounts);
    }

    pub fn into_rows(self) -> Vec<UsageRow> {
        let row = |(key, amounts): (UsageKey, UsageAmounts)| UsageRow {
            key,
            device_seconds: (amounts.device_seconds * 1000.0).round() / 1000.0,
            device_hours: amounts.device_seconds / 3600.0,
            gb_hours: amounts.mib_seconds / 1024.0 / 3600.0,
            mean_load_percent: (amounts.measured_seconds > 0.0)
                .then(|| amounts.percent_seconds / amounts.measured_seconds),
            measured_seconds: amounts.measured_seconds.min(amounts.device_seconds),
        };
        let mut rows: Vec<UsageRow> = self.0.into_iter().map(row).collect();
        rows.sort_by(|one, other| {
            let by_time = other.device_seconds.total_cmp(&one.device_seconds);
            one.key.start.cmp(&other.key.start).then(by_time)
        });
        rows
    }
}

/// Gives the row that a device counts in, or `None` if the caller is not shown it.
pub(super) fn key_of(
    held: &HeldDevice,
    by: &[UsageGrouping],
    host: &str,
    visibility: UsageVisibility<'_>,
) -> Option<UsageKey> {
    let owner = &held.owner;
    let user = match visibility {
        UsageVisibility::OnlyOwn(caller) if !caller.may_see(owner) => return None,
        UsageVisibility::Reader(caller) if held.pool.is_some() && !caller.may_see(owner) => {
            OTHER_USERS
        }
        _ => owner.account_name(),
    };
    let mut key = UsageKey::default();
    for grouping in by {
        match grouping {
            UsageGrouping::User => key.user = Some(user.to_owned()),
            UsageGrouping::Project => {
                key.project_id = owner.id.strip_prefix(PROJECT_ID_PREFIX).map(str::to_owned);
                let name = key
                    .project_id
                    .as_ref()
                    .and(owner.name.strip_prefix(PROJECT_NAME_PREFIX));
                key.project = name.map(str::to_owned);
            }
            UsageGrouping::Pool => key.pool = held.pool.as_ref().map(ToString::to_string),
            UsageGrouping::Host => key.host = Some(host.to_owned()),
            UsageGrouping::Gpu => key.gpu = Some(held.gpu.to_string()),
        }
    }
    Some(key)
}

/// The intervals and loads of a period, from the database and from the daemon's memory.
#[derive(Default)]
struct UsageRecords {
    intervals: Vec<UsageInterval>,
    loads: Vec<HourlyLoad>,
    stored_count: u64,
}

impl UsageRecords {
    /// The database has the last word on an interval, as a state that was put back may still have it open.
    fn read(
        root: &HostRoot,
        state: &PoolState,
        unsaved: &[HourlyLoad],
        period: &ReportPeriod,
    ) -> Result<Self, Problem> {
        let read = |connection: &Connection, summary: UsageSummary| {
            let mut intervals = store::intervals(connection, period.since, period.until)?;
            for interval in state.usage.values() {
                if !store::has_interval(connection, interval.id)? {
                    intervals.push(interval.clone());
                }
            }
            let loads = store::loads(connection, period.since, period.until)?;
            Ok(Self {
                intervals,
                loads,
                stored_count: summary.intervals.unsigned_abs(),
            })
        };
        let mut records = store::read(root, read)?.unwrap_or_else(|| Self {
            intervals: state.usage.values().cloned().collect(),
            ..Self::default()
        });
        // The later of two rows with one key has all that the earlier has.
        records.loads.extend(unsaved);
        records
            .loads
            .sort_by_key(|load| (load.interval, load.hour, load.run, -load.measured_ms));
        records
            .loads
            .dedup_by_key(|load| (load.interval, load.hour, load.run));
        Ok(records)
    }
}

/// Reports one host's usage. `unsaved` has the loads that the database may lack.
pub fn host_usage(
    root: &HostRoot,
    state: &PoolState,
    unsaved: &[HourlyLoad],
    query: &UsageQuery,
    host: &str,
    visibility: UsageVisibility<'_>,
    now: WallTime,
) -> Result<UsageReport, Problem> {
    let period = ReportPeriod::of(query, now)?;
    let records = UsageRecords::read(root, state, unsaved, &period)?;
    let in_step = |key: &UsageKey, start: Option<WallTime>| UsageKey {
        start: start.map(|start| start.to_string()),
        ..key.clone()
    };
    let mut sums = UsageSums::default();
    let mut shown: BTreeMap<Uuid, (UsageKey, WallTime, WallTime)> = BTreeMap::new();
    for interval in &records.intervals {
        let Some(key) = key_of(&interval.held, &query.by, host, visibility) else {
            continue;
        };
        let end = interval.end.unwrap_or(now);
        for (start, time) in period.parts(interval.start, end) {
            sums.add(
                in_step(&key, start),
                UsageAmounts::of_time(&interval.held, time),
            );
        }
        if sums.0.len() > MAX_ROWS {
            let message = format!("the report would have more than {MAX_ROWS} rows");
            return Err(Problem::invalid(
                ProblemCode::Limit,
                message,
                "ask for a shorter period, or longer steps",
            ));
        }
        shown.insert(interval.id, (key, interval.start, end));
    }
    // An hour's readings are spread evenly over the time for which the device was held in that hour.
    for load in &records.loads {
        let Some((key, start, end)) = shown.get(&load.interval) else {
            continue;
        };
        let hour = WallTime::from_millis(load.hour.saturating_mul(HOUR_MS));
        let from = hour.max(*start);
        let until = hour.shifted(HOUR_MS).min(*end);
        for (start, time) in period.parts(from, until) {
            let part = time.div_duration_f64(until.since(from));
            sums.add(
                in_step(key, start),
                UsageAmounts::of_load(load.measured_ms, load.percent_ms, part),
            );
        }
    }
    let lost = state
        .stored_interval_count()
        .saturating_sub(records.stored_count);
    let loss = (lost > 0).then(|| {
        let message = format!(
            "the usage database has lost {}, so the figures may be too low",
            plural(lost as usize, "interval")
        );
        Problem::warning(
            ProblemCode::StateDamaged,
            message,
            "`vgpuctl state restore` puts back those that a backup has",
        )
    });
    Ok(UsageReport {
        since: query.since.map(|time| time.to_string()),
        until: query.until.unwrap_or(now).to_string(),
        by: query.by.clone(),
        rows: sums.into_rows(),
        problems: Vec::from_iter(loss),
    })
}
