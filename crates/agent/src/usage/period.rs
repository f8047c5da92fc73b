//! Cuts the period of a usage report into its steps.

use std::time::Duration;

use vgpuctl_api::usage::UsageQuery;
use vgpuctl_core::model::{NamedTimeZone, Problem, WallTime};

use crate::pool::admission::bad_value;

const MAX_STEPS: u32 = 1000;
const MIN_STEP: Duration = Duration::from_secs(60);
const DAY_MS: u128 = 86_400_000;

/// Gives the beginning of a step, or `None` past the year 9999.
fn step_start(
    since: WallTime,
    step: Duration,
    index: u32,
    zone: Option<&NamedTimeZone>,
) -> Option<WallTime> {
    let offset = step.checked_mul(index)?;
    match zone {
        Some(zone) if step.as_millis().is_multiple_of(DAY_MS) => {
            since.days_later((offset.as_millis() / DAY_MS).try_into().ok()?, zone)
        }
        _ => Some(since + offset),
    }
}

/// The period of a query, with its steps.
pub(super) struct ReportPeriod {
    pub since: WallTime,
    pub until: WallTime,
    /// The list is empty if the query has no step.
    step_starts: Vec<WallTime>,
}

impl ReportPeriod {
    /// A period without an end takes in the intervals that lie ahead because the clock was set back.
    pub fn of(query: &UsageQuery, now: WallTime) -> Result<Self, Problem> {
        let since = query.since.unwrap_or_default();
        let end = query.until.unwrap_or(now);
        if since > end {
            return Err(bad_value(
                format!("the period would begin at {since}, after its end at {end}"),
                "name an earlier start",
            ));
        }
        let Some(step) = query.step else {
            return Ok(Self {
                since,
                until: query.until.unwrap_or(now + Duration::MAX),
                step_starts: Vec::new(),
            });
        };
        let step_starts: Vec<WallTime> = (0..=MAX_STEPS)
            .map_while(|index| step_start(since, step, index, query.time_zone.as_ref()))
            .take_while(|start| *start < end)
            .collect();
        if query.since.is_none() || step < MIN_STEP || step_starts.len() > MAX_STEPS as usize {
            return Err(bad_value(
                format!(
                    "a period with steps has a start, and at most {MAX_STEPS} steps of at least a minute"
                ),
                "name a start, or a longer step",
            ));
        }
        Ok(Self {
            since,
            until: end,
            step_starts,
        })
    }

    /// Cuts the time from `start` to `end` to the period, and gives each step's beginning with its part of that time.
    pub fn parts(&self, start: WallTime, end: WallTime) -> Vec<(Option<WallTime>, Duration)> {
        let end = end.min(self.until);
        let mut from = start.max(self.since);
        let mut parts = Vec::new();
        while from < end {
            let begun_count = self.step_starts.partition_point(|start| *start <= from);
            let (begun, later) = self.step_starts.split_at(begun_count);
            let until = later.first().map_or(end, |next| end.min(*next));
            parts.push((begun.last().copied(), until.since(from)));
            from = until;
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hours_of_steps(since: &str, until: &str, step_hours: u64, zone: &str) -> Option<Vec<u64>> {
        let query = UsageQuery {
            since: Some(since.parse().unwrap()),
            until: Some(until.parse().unwrap()),
            step: Some(Duration::from_secs(step_hours * 3600)),
            time_zone: Some(zone.parse().unwrap()),
            ..UsageQuery::default()
        };
        let period = ReportPeriod::of(&query, WallTime::default()).ok()?;
        let parts = period.parts(period.since, period.until).into_iter();
        Some(parts.map(|(_, time)| time.as_secs() / 3600).collect())
    }

    #[test]
    fn a_step_of_whole_days_follows_the_zone_s_calendar() {
        let autumn = ("2026-10-24T00:00+02:00", "2026-10-27T00:00+01:00");
        let spring = ("2027-03-27T00:00+01:00", "2027-03-30T00:00+02:00");
        // Chile's clocks skip midnight itself.
        let chile = ("2026-09-05T00:00-04:00", "2026-09-08T00:00-03:00");
        let chile_from_gap = ("2026-09-06T01:00-03:00", chile.1);
        for ((since, until), step_hours, zone, expected) in [
            (autumn, 24, "Europe/Berlin", &[24, 25, 24][..]),
            (autumn, 48, "Europe/Berlin", &[49, 24]),
            (autumn, 36, "Europe/Berlin", &[36, 36, 1]),
            (autumn, 24, "Asia/Calcutta", &[24, 24, 24, 1]),
            (autumn, 24, "Etc/Unknown", &[24, 24, 24, 1]),
            (autumn, 24_000_000_000, "Europe/Berlin", &[73]),
            (spring, 24, "europe/berlin", &[24, 23, 24]),
            (chile, 24, "America/Santiago", &[24, 23, 24]),
            (chile_from_gap, 24, "America/Santiago", &[23, 24]),
        ] {
            let hours = hours_of_steps(since, until, step_hours, zone).unwrap();
            assert_eq!(hours, expected, "{since}, {step_hours} h, {zone}");
        }
    }

    #[test]
    fn a_period_has_at_most_a_thousand_steps() {
        let steps = |until, hours| hours_of_steps("2027-01-01T00:00Z", until, hours, "UTC");
        assert_eq!(steps("2027-02-11T16:00Z", 1), Some(vec![1; 1000]));
        assert_eq!(steps("2027-02-11T16:01Z", 1), None);
        assert_eq!(steps("2027-01-02T00:00Z", 0), None);
    }
}
