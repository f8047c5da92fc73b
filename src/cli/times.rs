//! Reads the times that users type. One without an offset from UTC is in the machine's time zone.

use std::time::{Duration, SystemTime};

use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use vgpuctl_core::model::WallTime;

const MAX_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Past,
    Future,
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim())
        .map_err(|_| "write a time such as 90s, 30m or 2d".to_owned())
}

fn in_zone(time: DateTime, zone: &TimeZone) -> Result<WallTime, String> {
    if !(1970..9999).contains(&time.year()) {
        return Err(format!(
            "{time} is too far off; write a year from 1970 to 9998"
        ));
    }
    let instant = zone.to_ambiguous_timestamp(time).unambiguous().map_err(|_| {
        format!("the clocks change around {time}, so it comes twice or never; add its offset, as in {time}+01:00")
    })?;
    Ok(WallTime::from_millis(instant.as_millisecond()))
}

fn parse(
    text: &str,
    direction: Direction,
    now: WallTime,
    zone: &TimeZone,
) -> Result<WallTime, String> {
    let unreadable = || {
        match direction {
        Direction::Past => "write a time such as 7d (ago), 2027-01-31, \"2027-01-31 09:00\" or 2027-01-31T09:00:00Z".to_owned(),
        Direction::Future => "write a time such as +2h, 09:00, \"2027-01-31 09:00\" or 2027-01-31T09:00:00Z".to_owned(),
    }
    };
    if text.len() > MAX_BYTES {
        return Err(unreadable());
    }
    let text = text.trim();
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    if let Ok(time) = text.parse() {
        return in_zone(time, zone);
    }
    if let Ok(time) = Time::strptime("%H:%M", text).or_else(|_| Time::strptime("%H:%M:%S", text)) {
        let current =
            zone.to_datetime(Timestamp::from_millisecond(now.millis()).unwrap_or_default());
        let days = match direction {
            Direction::Future if time <= current.time() => 1,
            Direction::Past if time > current.time() => -1,
            Direction::Future | Direction::Past => 0,
        };
        return in_zone(
            current.date().saturating_add(days.days()).to_datetime(time),
            zone,
        );
    }
    match direction {
        _ if text.eq_ignore_ascii_case("now") => Ok(now),
        Direction::Future => parse_duration(text.trim_start_matches('+').trim_start_matches("in "))
            .map(|time| now + time),
        Direction::Past => parse_duration(text.trim_start_matches('-').trim_end_matches(" ago"))
            .map(|time| now - time),
    }
    .map_err(|_| unreadable())
}

fn parse_here(text: &str, direction: Direction) -> Result<WallTime, String> {
    parse(
        text,
        direction,
        WallTime::from_system_time(SystemTime::now()),
        &TimeZone::system(),
    )
}

/// A duration counts back from now, and a time of day is the last such.
pub fn parse_past(text: &str) -> Result<WallTime, String> {
    parse_here(text, Direction::Past)
}

/// A duration counts from now, and a time of day is the next such.
pub fn parse_future(text: &str) -> Result<WallTime, String> {
    parse_here(text, Direction::Future)
}

#[cfg(test)]
mod tests {
    use super::Direction::{Future, Past};
    use super::*;

    fn read(text: &str, direction: Direction) -> Result<String, String> {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2027-01-15T11:00:00Z".parse().unwrap();
        parse(text, direction, now, &berlin).map(|time| time.to_string())
    }

    #[test]
    fn a_time_is_read_as_people_write_it() {
        for (text, direction, expected) in [
            ("2027-02-01T09:00:00Z", Future, "2027-02-01T09:00:00Z"),
            ("2027-02-01 09:00+05:30", Future, "2027-02-01T03:30:00Z"),
            (" 2027-07-01 09:00 ", Future, "2027-07-01T07:00:00Z"),
            ("2027-01-01", Past, "2026-12-31T23:00:00Z"),
            ("9:00", Future, "2027-01-16T08:00:00Z"),
            ("13:00", Future, "2027-01-15T12:00:00Z"),
            ("13:00", Past, "2027-01-14T12:00:00Z"),
            ("+2h", Future, "2027-01-15T13:00:00Z"),
            ("in 1 day", Future, "2027-01-16T11:00:00Z"),
            ("7d", Past, "2027-01-08T11:00:00Z"),
            ("2 hours ago", Past, "2027-01-15T09:00:00Z"),
        ] {
            assert_eq!(read(text, direction).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn a_time_that_could_mean_two_things_is_refused() {
        for text in ["2027-10-31 02:30", "2027-03-28 02:30"] {
            assert!(
                read(text, Future).unwrap_err().contains("twice or never"),
                "{text}"
            );
        }
        assert!(
            read("9999-12-31 23:59", Future)
                .unwrap_err()
                .contains("too far off")
        );
        for text in ["01/02/2027", "9", "-2h", "2027-02-30", ""] {
            assert!(
                read(text, Future).unwrap_err().starts_with("write a time"),
                "{text}"
            );
        }
    }
}
