//! Reads what can be read of a damaged table.

use std::collections::BTreeMap;

use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};

/// A row of this kind in the table `pools` says that rows may have been lost.
pub const LOSS_MARK: &str = "damaged";

type SalvagedRowsById = BTreeMap<i64, Vec<Value>>;

/// Adds the rows that `clauses` select, up to the first that cannot be read.
fn scan(
    connection: &Connection,
    table: &str,
    clauses: &str,
    rows: &mut SalvagedRowsById,
) -> rusqlite::Result<()> {
    let mut query = connection.prepare(&format!("SELECT rowid, * FROM {table} WHERE {clauses}"))?;
    let columns = query.column_count();
    let mut selected = query.query([])?;
    while let Some(row) = selected.next()? {
        rows.insert(
            row.get(0)?,
            (1..columns)
                .map(|column| row.get(column).unwrap_or(Value::Null))
                .collect(),
        );
    }
    Ok(())
}

/// Returns every row that can be read. A scan stops at a damaged page, so it is resumed in growing
/// steps, and then runs back to the damage.
pub fn readable_rows(connection: &Connection, table: &str) -> Vec<Vec<Value>> {
    let mut rows = SalvagedRowsById::new();
    let mut from = 0_i64;
    let mut step = 1_i64;
    loop {
        let known = rows.len();
        let is_at_end = scan(
            connection,
            table,
            &format!("rowid >= {from} ORDER BY rowid"),
            &mut rows,
        )
        .is_ok();
        let has_found_some = rows.len() > known;
        if from > 0 && (has_found_some || is_at_end) {
            _ = scan(
                connection,
                table,
                &format!("rowid < {from} ORDER BY rowid DESC"),
                &mut rows,
            );
        }
        if has_found_some {
            from = from.max(rows.keys().next_back().copied().unwrap_or(from));
            step = 1;
        }
        match from.checked_add(step) {
            Some(next) if !is_at_end => from = next,
            _ => return rows.into_values().collect(),
        }
        step = step.saturating_mul(2);
    }
}

/// Inserts the rows, except those that the table refuses or has already.
pub fn insert_rows(
    connection: &Connection,
    table: &str,
    rows: &[Vec<Value>],
) -> rusqlite::Result<()> {
    let columns = connection
        .prepare(&format!("SELECT * FROM {table}"))?
        .column_count();
    let placeholders = vec!["?"; columns].join(", ");
    let mut insert = connection.prepare(&format!(
        "INSERT OR IGNORE INTO {table} VALUES ({placeholders})"
    ))?;
    // A row of an earlier version lacks the last columns, and a table that needs them refuses it.
    for row in rows.iter().filter(|row| row.len() <= columns) {
        let padded = row.iter().chain(std::iter::repeat(&Value::Null));
        insert.execute(params_from_iter(padded.take(columns)))?;
    }
    Ok(())
}

/// Fills a new file's tables from a damaged one, if that could be opened.
pub(super) fn copy_all(damaged: Option<&Connection>, new: &Connection) -> rusqlite::Result<()> {
    for table in ["history", "jobs", "pools"]
        .into_iter()
        .chain(super::USAGE_TABLES)
    {
        if let Some(damaged) = damaged
            && new.table_exists(None, table)?
        {
            insert_rows(new, table, &readable_rows(damaged, table))?;
        }
    }
    let count_rows = |damaged: &Connection| {
        damaged
            .query_row("SELECT count(entry) FROM pools NOT INDEXED", [], |row| {
                row.get::<_, i64>(0)
            })
            .ok()
    };
    if !new.table_exists(None, "pools")? || damaged.and_then(count_rows) == Some(0) {
        return Ok(());
    }
    new.execute(
        "INSERT OR REPLACE INTO pools VALUES (?, '', '')",
        [LOSS_MARK],
    )
    .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zeroed_page_costs_only_its_own_rows() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.db");
        let fill = "CREATE TABLE t (text);
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 400)
            INSERT INTO t SELECT printf('%.400c', 'x') FROM n";
        Connection::open(&path)
            .unwrap()
            .execute_batch(fill)
            .unwrap();
        let whole = std::fs::read(&path).unwrap();
        // The first two pages have the schema and the table's root, and each other has 9 rows or fewer.
        for page in 2..whole.len() / 4096 {
            let mut bytes = whole.clone();
            bytes[page * 4096..][..4096].fill(0);
            std::fs::write(&path, bytes).unwrap();
            let count = readable_rows(&Connection::open(&path).unwrap(), "t").len();
            assert!((390..400).contains(&count), "page {page}: {count}");
        }
    }
}
