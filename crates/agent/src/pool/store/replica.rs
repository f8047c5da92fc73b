//! One copy of the pools' state in a database. A seal, with a digest of all other rows, tells
//! whether it is whole.

use std::time::{Duration, SystemTime};

use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_core::model::{WallTime, derived_uuid};

use super::rows::{CLOCK, COUNTERS, PoolStateRow};
use crate::database::{Database, DatabaseError, salvage, to_json};
use crate::pool::PoolState;

const SEAL: &str = "seal";
/// A file whose inode has changed so long after its seal was written has been put there by somebody
/// else.
const WRITE_TIME: Duration = Duration::from_secs(10);

/// The commit count and the checksum that are stored with a copy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaChecksum {
    pub commits: u64,
    /// This is the exclusive or of the rows' digests, so that a change costs no more than its own
    /// rows.
    pub digest: Uuid,
    /// This time is by the real clock, as the file's own times are.
    written: WallTime,
}

/// What has been read of a copy.
#[derive(Default)]
pub struct ReplicaContents {
    pub state: PoolState,
    /// The seal is `None` in a copy that the first release wrote, and in one that has lost it.
    pub seal: Option<ReplicaChecksum>,
    /// The damage says why rows may be missing.
    pub damage: Option<String>,
    /// The file has been copied into place, or otherwise touched, since it was written.
    pub is_replaced: bool,
}

fn digest(kind: &str, key: &str, entry: &str) -> u128 {
    derived_uuid(&format!("{kind} {key} {entry}")).as_u128()
}

/// Visits each row of text that can be read, and says why some may be missing.
fn visit_rows(
    database: &Database,
    mut visit: impl FnMut(&str, &str, &str),
) -> Result<Option<String>, DatabaseError> {
    let mut damage = match database.check() {
        Err(failure) if failure.is_damage() => Some(failure.to_string()),
        checked => checked.map(|()| None)?,
    };
    let read = database.read(|connection| {
        if damage.is_some() {
            for row in salvage::readable_rows(connection, "pools") {
                if let [Value::Text(kind), Value::Text(key), Value::Text(entry)] = &row[..] {
                    visit(kind, key, entry);
                }
            }
            return Ok(());
        }
        let mut query = connection.prepare("SELECT kind, key, entry FROM pools")?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            match [0, 1, 2].map(|column| row.get_ref(column).ok()?.as_str().ok()) {
                [Some(kind), Some(key), Some(entry)] => visit(kind, key, entry),
                _ => damage = Some("a row is not text".to_owned()),
            }
        }
        Ok(())
    });
    match read {
        Err(failure) if failure.is_damage() => Ok(Some(failure.to_string())),
        read => read.map(|()| damage),
    }
}

/// Says whether the copy is whole and has this seal, without parsing its entries.
pub fn is_sealed_with(
    database: &Database,
    expected: &ReplicaChecksum,
) -> Result<bool, DatabaseError> {
    let mut seal = None;
    let mut sum = 0;
    let damage = visit_rows(database, |kind, key, entry| match kind {
        SEAL => seal = serde_json::from_str::<ReplicaChecksum>(entry).ok(),
        _ => sum ^= digest(kind, key, entry),
    })?;
    Ok(damage.is_none() && seal.as_ref() == Some(expected) && sum == expected.digest.as_u128())
}

/// Reads a copy. The result is `None` if there is no file, or no state has ever been written to it.
pub fn read(database: &Database) -> Result<Option<ReplicaContents>, DatabaseError> {
    let mut contents = ReplicaContents::default();
    let mut sum = 0;
    let mut kinds = std::collections::BTreeSet::new();
    let mut unreadable = 0;
    let visited = visit_rows(database, |kind, key, entry| {
        kinds.insert(kind.to_owned());
        if kind == SEAL {
            contents.seal = serde_json::from_str(entry).ok();
            return;
        }
        sum ^= digest(kind, key, entry);
        if contents.state.load_row(kind, key, entry).is_none() {
            unreadable += 1;
        }
    });
    contents.damage = match visited {
        Err(failure) if failure.is_absence() => return Ok(None),
        Ok(None) if kinds.is_empty() => return Ok(None),
        visited => visited?,
    };
    let is_whole = match contents.seal {
        Some(seal) => seal.digest.as_u128() == sum,
        None => kinds.contains(COUNTERS) && !kinds.contains(CLOCK) && !kinds.contains(SEAL),
    };
    if !is_whole || unreadable > 0 {
        contents
            .damage
            .get_or_insert_with(|| "some of its rows are changed or missing".to_owned());
    }
    let changed = database
        .stamp()
        .map(|(_, _, seconds, _)| WallTime::default().shifted(seconds.saturating_mul(1000)));
    contents.is_replaced = contents
        .seal
        .zip(changed)
        .is_some_and(|(seal, changed)| changed.since(seal.written) > WRITE_TIME);
    contents.state.forget_changes();
    Ok(Some(contents))
}

fn stored_seal(connection: &Connection) -> rusqlite::Result<Option<ReplicaChecksum>> {
    let query = "SELECT entry FROM pools WHERE kind = ?";
    let entry: Option<Value> = connection
        .query_row(query, [SEAL], |row| row.get(0))
        .optional()?;
    let Some(Value::Text(entry)) = entry else {
        return Ok(None);
    };
    Ok(serde_json::from_str(&entry).ok())
}

/// Writes the `changes` to a copy that has the seal `base`, and the whole state to any other. Gives
/// the new seal.
pub fn write(
    connection: &Connection,
    base: Option<ReplicaChecksum>,
    changes: &[PoolStateRow],
    state: &PoolState,
) -> rusqlite::Result<ReplicaChecksum> {
    let all;
    let (rows, mut sum) = match base {
        Some(base) if stored_seal(connection)? == Some(base) => (changes, base.digest.as_u128()),
        _ => {
            connection.execute("DELETE FROM pools", [])?;
            all = state.rows(None);
            (&all[..], 0)
        }
    };
    let mut delete =
        connection.prepare("DELETE FROM pools WHERE kind = ? AND key = ? RETURNING entry")?;
    let mut insert = connection.prepare("INSERT OR REPLACE INTO pools VALUES (?, ?, ?)")?;
    for PoolStateRow { kind, key, entry } in rows {
        let old = delete.query_row(params![kind, key], |row| {
            Ok(row.get::<_, String>(0).unwrap_or_default())
        });
        if let Some(old) = old.optional()? {
            sum ^= digest(kind, key, &old);
        }
        if let Some(entry) = entry {
            insert.execute(params![kind, key, entry])?;
            sum ^= digest(kind, key, entry);
        }
    }
    let written = WallTime::from_system_time(SystemTime::now());
    let seal = ReplicaChecksum {
        commits: state.counters.commits,
        digest: Uuid::from_u128(sum),
        written,
    };
    insert.execute(params![SEAL, "", to_json(&seal)?])?;
    Ok(seal)
}
