//! The pools' state as rows of text, one for each entry. This module is pure.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::pool::templates::RequestTemplate;
use crate::pool::tracking_map::ChangeTrackingMap;
use crate::pool::{Partition, PoolRequest, PoolState, QuarantineEntry};

pub const COUNTERS: &str = "counters";
pub const CLOCK: &str = "clock";
const PARTITION: &str = "partition";

/// A row of the `pools` table. A row whose `entry` is `None` is to be deleted.
pub struct PoolStateRow {
    pub kind: &'static str,
    pub key: String,
    pub entry: Option<String>,
}

fn row(kind: &'static str, key: impl Display, entry: Option<&impl Serialize>) -> PoolStateRow {
    PoolStateRow {
        kind,
        key: key.to_string(),
        entry: entry.and_then(|entry| serde_json::to_string(entry).ok()),
    }
}

/// Gives the rows that differ from `old`, or all rows if `old` is `None`.
fn map_rows<K: Ord + Display, V: PartialEq + Serialize>(
    kind: &'static str,
    old: Option<&BTreeMap<K, V>>,
    new: &BTreeMap<K, V>,
) -> Vec<PoolStateRow> {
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

fn tracked_rows<K: Ord + Clone + Display, V: PartialEq + Serialize>(
    kind: &'static str,
    table: &ChangeTrackingMap<K, V>,
    wants_all: bool,
) -> Vec<PoolStateRow> {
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
    /// Gives the rows that differ from `old`, of which this is an edited copy, or all rows if `old`
    /// is `None`.
    pub(in crate::pool) fn rows(&self, old: Option<&Self>) -> Vec<PoolStateRow> {
        let wants_all = old.is_none();
        let mut rows = map_rows(PARTITION, old.map(|old| &old.partitions), &self.partitions);
        rows.extend(map_rows(
            "quarantine",
            old.map(|old| &old.quarantine),
            &self.quarantine,
        ));
        rows.extend(map_rows(
            "share-settings",
            old.map(|old| &old.share_settings),
            &self.share_settings,
        ));
        rows.extend(tracked_rows("request", &self.requests.table, wants_all));
        rows.extend(tracked_rows("template", &self.templates, wants_all));
        rows.extend(tracked_rows(
            "receipt",
            &self.idempotency_records.table,
            wants_all,
        ));
        rows.extend(tracked_rows("share-name", &self.share_names, wants_all));
        rows.extend(tracked_rows("usage", &self.usage, wants_all));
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
        self.idempotency_records.table.forget_changes();
        self.share_names.forget_changes();
        self.usage.forget_changes();
    }

    /// Adds the entry in a row. The result is `None` if the row cannot be read.
    pub(super) fn load_row(&mut self, kind: &str, key: &str, entry: &str) -> Option<()> {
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
                let template: RequestTemplate = parse(entry)?;
                self.templates.insert(template.name.clone(), template);
            }
            "receipt" => self.idempotency_records.insert(parse(entry)?),
            "share-name" => self.share_names.insert(key.parse().ok()?, parse(entry)?),
            "share-settings" => _ = self.share_settings.insert(key.parse().ok()?, parse(entry)?),
            "usage" => self.usage.insert(key.parse().ok()?, parse(entry)?),
            "recovery" => self.recovery = Some(parse(entry)?),
            CLOCK => self.clock = parse(entry)?,
            COUNTERS => self.counters = parse(entry)?,
            _ => return None,
        }
        Some(())
    }
}
