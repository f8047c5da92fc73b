//! The time of day, which a hold goes by so that it runs on through a reboot.

use std::ops::Add;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// In milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(u64);

/// The end of the year 9999, beyond which a time has no text.
const LAST: u64 = 253_402_300_799_000;

impl Time {
    pub fn of(date: SystemTime) -> Self {
        Self(0) + date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    }

    pub(super) fn millis(self) -> i64 {
        i64::try_from(self.0.min(LAST)).unwrap_or(0)
    }

    pub(super) fn shifted(self, millis: i64) -> Self {
        Self(self.0.saturating_add_signed(millis).min(LAST))
    }

    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(time.as_millis()).unwrap_or(LAST)).min(LAST))
    }
}

/// RFC 3339, in UTC.
impl std::fmt::Display for Time {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(self.0.min(LAST)))
            .fmt(f)
    }
}
