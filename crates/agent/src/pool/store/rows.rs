//! The book as rows of text, one for each entry. Pure.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::pool::templates::Template;
use crate::pool::tracking_map::ChangeTrackingMap;
use crate::pool::{Partition, PoolRequest, PoolState, QuarantineEntry};

pub const COUNTERS: &str = "counters";
pub const CLOCK: &str = "clock";
const PARTITION: &str = "partition";

/// A row, or with no `entry` its removal.
pub struct StateRow {
    pub kind: &'static str,
    pub key: String,
    pub entry: Option<String>,
}

fn row(kind: &'static str, key: impl Display, entry: Option<&impl Serialize>) -> StateRow {
    StateRow {
        kind,
        key: key.to_string(),
        entry: entry.and_then(|entry| serde_json::to_string(entry).ok()),
    }
}

/// `old` is `None` for all rows.
fn of_map<K: Ord + Display, V: PartialEq + Serialize>(
    kind: &'static str,
    old: Option<&BTreeMap<K, V>>,
    new: &BTreeMap<K, V>,
) -> Vec<StateRow> {
    let removed = old
        .into_iter()
        .flat_map(BTreeMap::keys)
        .filter(|key| !new.contains_key(key));
    let changed = new
        .iter()
        .filter(|(key, entry)| old.and_then(|old| old.get(key)) != Some(entry));
    removed
        .chain(changed.map(|(key, _)| key))
        .map(|key| row(kind, key, new.get(key)))
        .collect()
}

fn of_table<K: Ord + Clone + Display, V: PartialEq + Serialize>(
    kind: &'static str,
    table: &ChangeTrackingMap<K, V>,
    wants_all: bool,
) -> Vec<StateRow> {
    if wants_all {
        table
            .iter()
            .map(|(key, entry)| row(kind, key, Some(entry)))
            .collect()
    } else {
        table
            .changes()
            .map(|(key, entry)| row(kind, key, entry))
            .collect()
    }
}

impl PoolState {
    /// Gives the rows that differ from `old`, of which this is an edited copy, or with no `old` all rows.
    pub(in crate::pool) fn rows(&self, old: Option<&Self>) -> Vec<StateRow> {
        let wants_all = old.is_none();
        let mut rows = of_map(PARTITION, old.map(|old| &old.partitions), &self.partitions);
        rows.extend(of_map(
            "quarantine",
            old.map(|old| &old.quarantine),
            &self.quarantine,
        ));
        rows.extend(of_table("request", &self.requests.table, wants_all));
        rows.extend(of_table("template", &self.templates, wants_all));
        rows.extend(of_table("receipt", &self.receipts.table, wants_all));
        rows.extend(of_table("share-name", &self.share_names, wants_all));
        if old.is_none_or(|old| old.recovery != self.recovery) {
            rows.push(row("recovery", "", self.recovery.as_ref()));
        }
        if old.is_none_or(|old| old.clock != self.clock) {
            rows.push(row(CLOCK, "", Some(&self.clock)));
        }
        if old.is_none_or(|old| old.counters != self.counters) {
            rows.push(row(COUNTERS, "", Some(&self.counters)));
        }
        rows
    }

    pub(in crate::pool) fn forget_changes(&mut self) {
        self.requests.table.forget_changes();
        self.templates.forget_changes();
        self.receipts.table.forget_changes();
        self.share_names.forget_changes();
    }

    /// Gives `None` if the row cannot be read.
    pub(super) fn take_row(&mut self, kind: &str, key: &str, entry: &str) -> Option<()> {
        fn parse<T: DeserializeOwned>(entry: &str) -> Option<T> {
            serde_json::from_str(entry).ok()
        }
        match kind {
            PARTITION => {
                let partition: Partition = parse(entry)?;
                self.partitions.insert(partition.name.clone(), partition);
            }
            "quarantine" => {
                let quarantined: QuarantineEntry = parse(entry)?;
                self.quarantine.insert(quarantined.device.uuid, quarantined);
            }
            "request" => self.requests.insert(parse::<PoolRequest>(entry)?),
            "template" => {
                let template: Template = parse(entry)?;
                self.templates.insert(template.name.clone(), template);
            }
            "receipt" => self.receipts.insert(parse(entry)?),
            "share-name" => self.share_names.insert(key.parse().ok()?, parse(entry)?),
            "recovery" => self.recovery = Some(parse(entry)?),
            CLOCK => self.clock = parse(entry)?,
            COUNTERS => self.counters = parse(entry)?,
            _ => return None,
        }
        Some(())
    }
}
