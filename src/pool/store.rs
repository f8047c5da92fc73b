//! The book in the database, one row for each entry.

use std::collections::BTreeMap;
use std::fmt::Display;

use rusqlite::{Connection, OptionalExtension, params};
use serde::Serialize;

use super::Book;
use super::book::Counters;
use crate::database::{self, from_json, to_json};
use crate::history;
use crate::host::Root;
use crate::model::Problem;

/// An entry that cannot be read fails it all, since its devices would otherwise be taken for nobody's.
pub fn load(root: &Root) -> Result<Book, Problem> {
    database::read(root, |database| {
        let (mut book, mut query) = (Book::default(), database.prepare("SELECT kind, entry FROM pools")?);
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            match &*row.get::<_, String>("kind")? {
                "partition" => book
                    .partitions
                    .extend([from_json(row, "entry").map(|own: super::Partition| (own.name.clone(), own))?]),
                "request" => {
                    book.requests.extend([from_json(row, "entry").map(|own: super::Request| (own.id, own))?])
                }
                "template" => {
                    book.templates.extend([from_json(row, "entry")
                        .map(|own: super::templates::Template| (own.name.clone(), own))?])
                }
                "quarantine" => book
                    .quarantine
                    .extend([from_json(row, "entry").map(|own: super::Quarantined| (own.device.uuid, own))?]),
                _ => book.counters = from_json(row, "entry")?,
            }
        }
        Ok(book)
    })
}

fn put(database: &Connection, kind: &str, key: impl Display, entry: &impl Serialize) -> rusqlite::Result<()> {
    let mut statement = database.prepare("INSERT OR REPLACE INTO pools VALUES (?, ?, ?)")?;
    statement.execute(params![kind, key.to_string(), to_json(entry)?]).map(drop)
}

fn update<K: Ord + Display, T: PartialEq + Serialize>(
    database: &Connection,
    kind: &str,
    old: &BTreeMap<K, T>,
    new: &BTreeMap<K, T>,
) -> rusqlite::Result<()> {
    for key in old.keys().filter(|key| !new.contains_key(key)) {
        database.execute("DELETE FROM pools WHERE kind = ? AND key = ?", params![kind, key.to_string()])?;
    }
    new.iter()
        .filter(|(key, entry)| old.get(key) != Some(entry))
        .try_for_each(|(key, entry)| put(database, kind, key, entry))
}

/// Writes what differs. A file that is not at `old`, as after damage, is given the whole book.
pub fn save(root: &Root, old: &Book, new: &Book) -> Result<(), Problem> {
    database::write(root, |database| {
        let counters = database.query_row("SELECT entry FROM pools WHERE kind = 'counters'", [], |row| {
            from_json::<Counters>(row, "entry")
        });
        let nothing = Book::default();
        let is_current = counters.optional()? == Some(old.counters);
        let old =
            if is_current { old } else { database.execute("DELETE FROM pools", []).map(|_| &nothing)? };
        update(database, "partition", &old.partitions, &new.partitions)?;
        update(database, "request", &old.requests, &new.requests)?;
        update(database, "template", &old.templates, &new.templates)?;
        update(database, "quarantine", &old.quarantine, &new.quarantine)?;
        put(database, "counters", "", &new.counters)?;
        history::add_notes(database, &new.notes)
    })
}
