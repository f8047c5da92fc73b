//! The pools' part of a backup.

use rusqlite::Connection;
use vgpuctl_core::model::{Problem, ProblemCode, WallTime};
use vgpuctl_host::Host;

use super::store::{self, PoolStore, WriteDurability};
use super::{Partition, PoolState};
use crate::database::Database;
use crate::pool::store::SqlitePoolStore;

/// The pools' state as it was at one moment.
pub struct PoolBackup(PoolState);

impl PoolBackup {
    /// Takes the newest copy, or what is left of all, with a problem if that may be incomplete. A
    /// running daemon need not stop for it.
    pub fn take(host: &Host) -> Result<(Self, Option<Problem>), Problem> {
        let loaded = store::load(&host.root)?;
        let problem = loaded.uncertainty.map(|uncertainty| {
            let message = format!("the backup may lack some of the pools' state: {uncertainty}");
            Problem::failed(
                ProblemCode::StateDamaged,
                message,
                "keep your last backup too",
            )
        });
        Ok((Self(loaded.state), problem))
    }

    pub fn write(&self, connection: &Connection) -> rusqlite::Result<()> {
        store::export(connection, &self.0)
    }

    pub fn read(backup: &Database) -> Result<Self, Problem> {
        store::import(backup)
            .map(Self)
            .map_err(|failure| backup.problem(&failure))
    }

    /// Restores the backup, and says what it has done. No daemon may be running.
    pub fn restore(&self, host: &Host) -> Result<String, Problem> {
        let saved = &self.0;
        let store::LoadedPoolState {
            state: old,
            uncertainty,
            ..
        } = store::load(&host.root)?;
        let mut state = old.clone();
        let descends_from_backup = state.counters.began == saved.counters.began
            && state.counters.commits >= saved.counters.commits;
        if saved.counters.commits == 0 {
            return Ok("the backup has no pool state".to_owned());
        }
        let outcome = if descends_from_backup
            && uncertainty.is_none()
            && !state.partitions.values().any(Partition::is_recovered)
        {
            state.fill_in_names_from(saved);
            "the host's partitions and requests are newer, and stay; missing templates are back"
        } else {
            // The daemon finds the recovered partitions again, unless the backup knows whose they
            // are.
            state
                .partitions
                .retain(|_, partition| !partition.is_recovered());
            state.fill_in_from(saved);
            state.begin_recovery(
                "it has been restored from a backup",
                WallTime::from_system_time(host.kernel.date()),
            );
            "the pools' state is back, and the daemon will check it against the host"
        };
        state.counters.commits += 1;
        SqlitePoolStore::new(&host.root).save(&old, &state, WriteDurability::Lasting)?;
        Ok(outcome.to_owned())
    }
}
