//! The time of day, which a hold goes by so that it runs on through a reboot.

use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime};

use jiff::tz::{TimeZone, TimeZoneDatabase};
use jiff::{Span, Timestamp};
use serde::{Deserialize, Serialize};

/// A time of day in whole milliseconds. It stays between 1970 and the end of the year 9999.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WallTime(
    #[serde(with = "jiff::fmt::serde::timestamp::millisecond::required")] Timestamp,
);

impl WallTime {
    pub fn from_system_time(date: SystemTime) -> Self {
        Self::default()
            + date
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default()
    }

    pub fn millis(self) -> i64 {
        self.0.as_millisecond()
    }

    pub fn shifted(self, millis: i64) -> Self {
        let shifted = self
            .millis()
            .saturating_add(millis)
            .clamp(0, Timestamp::MAX.as_second() * 1000);
        Self(Timestamp::from_millisecond(shifted).unwrap_or_default())
    }

    pub fn from_millis(millis: i64) -> Self {
        Self::default().shifted(millis)
    }

    /// Rounds up to a whole minute.
    pub fn next_whole_minute(self) -> Self {
        self.shifted((-self.millis()).rem_euclid(60_000))
    }

    /// Gives the same time on the zone's clocks so many days later, or `None` past the year 9999. A day's
    /// beginning gives a day's beginning, also where the clocks skip midnight.
    pub fn days_later(self, days: i64, zone: &NamedTimeZone) -> Option<Self> {
        let days = Span::new().try_days(days).ok()?;
        let zoned = self.0.to_zoned_datetime(zone.0.clone());
        let mut later = zoned.checked_add(days).ok()?;
        if zoned == zoned.start_of_day().ok()? {
            later = later.start_of_day().ok()?;
        }
        Some(Self::from_millis(later.timestamp().as_millisecond()))
    }

    /// Gives zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        self.0
            .duration_since(earlier.0)
            .try_into()
            .unwrap_or_default()
    }
}

impl Add<Duration> for WallTime {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        self.shifted(time.as_millis().try_into().unwrap_or(i64::MAX))
    }
}

impl Sub<Duration> for WallTime {
    type Output = Self;

    fn sub(self, time: Duration) -> Self {
        self.shifted(-time.as_millis().try_into().unwrap_or(i64::MAX))
    }
}

/// A time is read from RFC 3339, with its offset from UTC.
impl std::str::FromStr for WallTime {
    type Err = jiff::Error;

    fn from_str(text: &str) -> Result<Self, jiff::Error> {
        Ok(Self::from_millis(
            text.trim().parse::<Timestamp>()?.as_millisecond(),
        ))
    }
}

/// A time is shown in RFC 3339 and UTC, in whole seconds unless the format gives a precision.
impl std::fmt::Display for WallTime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.*}", f.precision().unwrap_or(0), self.0)
    }
}

/// A zone of the IANA database. The program carries its own copy, since many hosts lack the old names that browsers
/// still give, such as `Asia/Calcutta`.
#[derive(Clone, Debug)]
pub struct NamedTimeZone(TimeZone);

impl NamedTimeZone {
    pub fn name(&self) -> &str {
        self.0.iana_name().unwrap_or("UTC")
    }
}

impl std::str::FromStr for NamedTimeZone {
    type Err = jiff::Error;

    fn from_str(name: &str) -> Result<Self, jiff::Error> {
        TimeZoneDatabase::bundled().get(name.trim()).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_stored_as_milliseconds_and_shown_without_rounding_up() {
        let time: WallTime = serde_json::from_str("1798704000999").unwrap();
        assert_eq!(serde_json::to_string(&time).unwrap(), "1798704000999");
        assert_eq!(
            format!("{time} {time:.3}"),
            "2026-12-31T08:00:00Z 2026-12-31T08:00:00.999Z"
        );
        assert_eq!(time.shifted(i64::MIN), WallTime::default());
        assert!((time + Duration::MAX).to_string().starts_with("9999-"));
        assert_eq!(WallTime::default().since(time), Duration::ZERO);
    }
}
