//! The usage database, of which there are two copies. Rows are only ever added, so each copy is mended from the other.

use rusqlite::types::{Type, Value};
use rusqlite::{Connection, Row, params};
use vgpuctl_core::model::{Problem, WallTime};
use vgpuctl_core::paths::HostRoot;

use super::intervals::HeldDevice;
use super::load::HOUR_MS;
use super::{HourlyLoad, UsageInterval};
use crate::database::{Database, USAGE_TABLES, salvage};
use crate::pool::ResourceOwner;

/// The rows of each of [`USAGE_TABLES`].
pub type UsageRows = [Vec<Vec<Value>>; USAGE_TABLES.len()];

/// Enough of a copy to tell that it lacks something that the other has.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct UsageSummary {
    pub intervals: i64,
    loads: i64,
    sum_of_ends: f64,
}

fn summary(connection: &Connection) -> rusqlite::Result<UsageSummary> {
    let query = "SELECT count(*), (SELECT count(*) FROM usage_loads), total(end_ms % 1000000007) FROM usage_intervals";
    connection.query_row(query, [], |row| {
        Ok(UsageSummary {
            intervals: row.get(0)?,
            loads: row.get(1)?,
            sum_of_ends: row.get(2)?,
        })
    })
}

/// Reads the copy that has the most, or else the other. The answer is `None` if there is no copy.
pub fn read<T>(
    root: &HostRoot,
    mut query: impl FnMut(&Connection, UsageSummary) -> rusqlite::Result<T>,
) -> Result<Option<T>, Problem> {
    let mut copies =
        Database::of_usage(root).map(|copy| (copy.read(summary).unwrap_or_default(), copy));
    if copies[0].0 < copies[1].0 {
        copies.reverse();
    }
    let mut problem = None;
    for (summary, copy) in copies {
        match copy.read(|connection| query(connection, summary)) {
            Ok(answer) => return Ok(Some(answer)),
            Err(failure) if failure.is_absence() => {}
            Err(failure) => problem = problem.or(Some(copy.problem(&failure))),
        }
    }
    problem.map_or(Ok(None), Err)
}

pub fn all_rows(connection: &Connection) -> rusqlite::Result<UsageRows> {
    let mut rows = UsageRows::default();
    for (table, rows) in USAGE_TABLES.iter().zip(&mut rows) {
        // A backup of the first release has no such tables.
        if connection.table_exists(None, *table)? {
            *rows = salvage::readable_rows(connection, table);
        }
    }
    Ok(rows)
}

/// Adds the rows that are missing, and gives their number.
pub fn add_rows(connection: &Connection, rows: &UsageRows) -> rusqlite::Result<u64> {
    let before = connection.total_changes();
    for (table, rows) in USAGE_TABLES.iter().zip(rows) {
        salvage::insert_rows(connection, table, rows)?;
    }
    Ok(connection.total_changes() - before)
}

/// Replaces a damaged copy, and gives each the rows that only the other has. Gives what could not be done.
pub fn repair(root: &HostRoot) -> Vec<Problem> {
    let copies = Database::of_usage(root);
    let mut problems = Vec::new();
    for copy in &copies {
        problems.extend(copy.repair().err().map(|failure| copy.problem(&failure)));
    }
    let [one, other] = &copies;
    if one.read(summary).ok() == other.read(summary).ok() {
        return problems;
    }
    for (from, to) in [(one, other), (other, one)] {
        if let Ok(rows) = from.read(all_rows)
            && let Err(failure) = to.write(|connection| add_rows(connection, &rows))
        {
            problems.push(to.problem(&failure));
        }
    }
    problems.dedup();
    problems
}

/// Stores ended intervals and loads in one copy, and gives the number of intervals that it then has. An interval that
/// it has already stays as it is.
pub fn save(
    connection: &Connection,
    ended: &[&UsageInterval],
    loads: &[HourlyLoad],
    now: WallTime,
) -> rusqlite::Result<u64> {
    let mut insert = connection
        .prepare("INSERT OR IGNORE INTO usage_intervals VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
    for UsageInterval {
        id,
        held,
        start,
        end,
    } in ended
    {
        insert.execute(params![
            id.to_string(),
            held.device.to_string(),
            held.gpu.to_string(),
            held.pool.as_ref().map(ToString::to_string),
            held.owner.id,
            held.owner.name,
            held.type_name,
            i64::try_from(held.memory_mib).unwrap_or(i64::MAX),
            start.millis(),
            end.unwrap_or(now).millis(),
        ])?;
    }
    let mut insert =
        connection.prepare("INSERT OR REPLACE INTO usage_loads VALUES (?, ?, ?, ?, ?)")?;
    for load in loads {
        insert.execute(params![
            load.hour,
            load.interval.to_string(),
            load.run,
            load.measured_ms,
            load.percent_ms
        ])?;
    }
    connection.execute(
        "INSERT OR REPLACE INTO usage_saved VALUES (1, ?)",
        [now.millis()],
    )?;
    Ok(summary(connection)?.intervals.unsigned_abs())
}

/// Gives the time of the last save, until which the daemon is known to have watched the guests.
pub fn last_saved(connection: &Connection) -> rusqlite::Result<WallTime> {
    let query = "SELECT coalesce(max(time_ms), 0) FROM usage_saved";
    connection
        .query_row(query, [], |row| row.get(0))
        .map(WallTime::from_millis)
}

fn parse<T: std::str::FromStr>(text: &str) -> rusqlite::Result<T> {
    let unreadable = |_| {
        rusqlite::Error::FromSqlConversionFailure(
            0,
            Type::Text,
            format!("{text:?} cannot be read").into(),
        )
    };
    text.parse().map_err(unreadable)
}

fn parsed<T: std::str::FromStr>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    parse(row.get_ref(column)?.as_str()?)
}

/// Gives the intervals that have any time in a period, or that ended as they began in it.
pub fn intervals(
    connection: &Connection,
    since: WallTime,
    until: WallTime,
) -> rusqlite::Result<Vec<UsageInterval>> {
    let interval = |row: &Row<'_>| {
        let pool = row.get_ref("pool")?.as_str_or_null()?;
        Ok(UsageInterval {
            id: parsed(row, "id")?,
            held: HeldDevice {
                device: parsed(row, "device")?,
                gpu: parsed(row, "gpu")?,
                pool: pool.map(parse).transpose()?,
                owner: ResourceOwner {
                    id: row.get("owner_id")?,
                    name: row.get("owner")?,
                },
                type_name: row.get("type")?,
                memory_mib: row.get::<_, i64>("memory_mib")?.unsigned_abs(),
            },
            start: WallTime::from_millis(row.get("start_ms")?),
            end: Some(WallTime::from_millis(row.get("end_ms")?)),
        })
    };
    let mut query =
        connection.prepare("SELECT * FROM usage_intervals WHERE end_ms >= ? AND start_ms < ?")?;
    query
        .query_map([since.millis(), until.millis()], interval)?
        .collect()
}

pub fn has_interval(connection: &Connection, id: uuid::Uuid) -> rusqlite::Result<bool> {
    connection
        .prepare("SELECT 1 FROM usage_intervals WHERE id = ?")?
        .exists([id.to_string()])
}

pub fn loads(
    connection: &Connection,
    since: WallTime,
    until: WallTime,
) -> rusqlite::Result<Vec<HourlyLoad>> {
    let load = |row: &Row<'_>| {
        Ok(HourlyLoad {
            interval: parsed(row, "interval")?,
            hour: row.get("hour")?,
            run: row.get("run")?,
            measured_ms: row.get("measured_ms")?,
            percent_ms: row.get("percent_ms")?,
        })
    };
    let mut query = connection.prepare("SELECT * FROM usage_loads WHERE hour BETWEEN ? AND ?")?;
    query
        .query_map([since.millis() / HOUR_MS, until.millis() / HOUR_MS], load)?
        .collect()
}
