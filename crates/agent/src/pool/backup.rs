//! The pools' part of a backup.

use rusqlite::Connection;
use vgpuctl_core::model::{Problem, ProblemCode, Time};
use vgpuctl_host::Host;

use super::store::{self, Durability, PoolStore};
use super::{Partition, PoolState};
use crate::database::Database;
use crate::pool::store::SqliteStore;

/// The pools' state as it was at one moment.
pub struct PoolBackup(PoolState);

impl PoolBackup {
    /// Takes the newest copy, or what is left of all, with a problem if that may be incomplete. A running daemon need
    /// not stop for it.
    pub fn take(host: &Host) -> Result<(Self, Option<Problem>), Problem> {
        let store::LoadedPoolState { book, doubt, .. } = store::load(&host.root)?;
        let problem = doubt.map(|doubt| {
            let message = format!("the backup may lack some of the pools' state: {doubt}");
            Problem::failed(
                ProblemCode::StateDamaged,
                message,
                "keep your last backup too",
            )
        });
        Ok((Self(book), problem))
    }

    pub fn write(&self, connection: &Connection) -> rusqlite::Result<()> {
        store::export(connection, &self.0)
    }

    pub fn read(backup: &Database) -> Result<Self, Problem> {
        store::import(backup)
            .map(Self)
            .map_err(|failure| backup.problem(&failure))
    }

    /// Says what it has done. No daemon may be running.
    pub fn restore(&self, host: &Host) -> Result<String, Problem> {
        let saved = &self.0;
        let store::LoadedPoolState {
            book: old, doubt, ..
        } = store::load(&host.root)?;
        let mut book = old.clone();
        let has_grown_from_it = book.counters.began == saved.counters.began
            && book.counters.commits >= saved.counters.commits;
        let outcome = if saved.counters.commits == 0 {
            return Ok("the backup has no pool state".to_owned());
        } else if has_grown_from_it
            && doubt.is_none()
            && !book.partitions.values().any(Partition::is_recovered)
        {
            book.fill_in_names_from(saved);
            "the host's partitions and requests are newer, and stay; missing templates are back"
        } else {
            // The daemon finds these again, unless the backup knows whose they are.
            book.partitions
                .retain(|_, partition| !partition.is_recovered());
            book.fill_in_from(saved);
            book.begin_recovery(
                "it has been restored from a backup",
                Time::of(host.kernel.date()),
            );
            "the pools' state is back, and the daemon will check it against the host"
        };
        book.counters.commits += 1;
        SqliteStore::new(&host.root).save(&old, &book, Durability::Lasting)?;
        Ok(outcome.to_owned())
    }
}
