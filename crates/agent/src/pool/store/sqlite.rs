//! Stores the pools' state three times: beside the history, in a file of its own, and in `/run`.
//!
//! A change counts once one of the two lasting copies has it. A copy that falls behind, or that
//! something else has changed, is written anew from the daemon's memory.

use std::time::Duration;

use vgpuctl_core::model::{Problem, escape_line};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::stored_file::repaired_warning;

use super::replica::ReplicaChecksum;
use super::rows::PoolStateRow;
use crate::database::salvage::LOSS_MARK;
use crate::database::{Database, DatabaseError, DatabaseFileStamp};
use crate::history::{self, OwnerHistoryEntry};
use crate::pool::PoolState;
use crate::pool::store::{LoadedPoolState, PoolStore, WriteDurability, load, replica};

/// A disk can spoil a file without changing its times, so each copy is read again this often.
const REREAD_INTERVAL: Duration = Duration::from_secs(600);

/// One of the databases that hold a copy of the pools' state.
struct PoolStateReplica {
    database: Database,
    has_history: bool,
    /// This is what the file was last known to hold.
    seal: Option<ReplicaChecksum>,
    /// The stamp is the file's at that time, unless something else has touched the file since.
    stamp: Option<DatabaseFileStamp>,
    failure: Option<Problem>,
}

pub struct SqlitePoolStore {
    root: HostRoot,
    replicas: [PoolStateReplica; 3],
    /// The history does not have these entries yet.
    pending_history: Vec<OwnerHistoryEntry>,
    /// This is the uptime at which every copy was last read.
    last_read: Duration,
    /// The history's file has been seen whole, with no state in it.
    has_seen_no_state: bool,
}

impl PoolStateReplica {
    fn write(
        &mut self,
        base_commits: u64,
        changes: &[PoolStateRow],
        state: &PoolState,
        history: &[OwnerHistoryEntry],
    ) -> Result<(), DatabaseError> {
        // Once a lock has cost one change its time, the next ones do not wait for it.
        let database = if self.failure.is_some() {
            self.database.without_waiting()
        } else {
            self.database.clone()
        };
        let is_untouched = self.seal.is_none() || self.stamp == database.stamp();
        let base = self.seal.filter(|seal| seal.commits == base_commits);
        let written = database.write(|connection| {
            if self.has_history {
                history::add_owner_entries(connection, history)?;
            }
            replica::write(connection, base, changes, state)
        });
        self.failure = written
            .as_ref()
            .err()
            .map(|failure| database.problem(failure));
        self.seal = written.as_ref().ok().copied();
        self.stamp = if is_untouched { database.stamp() } else { None };
        written.map(drop)
    }

    /// Says whether the copy has to be written anew.
    fn is_outdated(&mut self, commits: u64, must_read: bool) -> bool {
        let Some(seal) = self.seal.filter(|seal| seal.commits == commits) else {
            return true;
        };
        let stamp = self.database.stamp();
        if stamp.is_some() && stamp == self.stamp && !must_read {
            return false;
        }
        match replica::is_sealed_with(&self.database.without_waiting(), &seal) {
            Ok(true) => {
                self.stamp = stamp;
                return false;
            }
            // Another writer has the database just now.
            Err(DatabaseError::Sqlite(_)) => return false,
            // A simulated reboot empties `/run` under a daemon that lives on.
            Err(failure) if failure.is_absence() && !self.database.is_persistent => {}
            Ok(false) | Err(_) => {
                log_repair(&format!(
                    "{} is damaged, missing or out of date",
                    self.database.path().display()
                ));
            }
        }
        true
    }
}

fn log_repair(damage: &str) {
    let problem = repaired_warning(damage);
    tracing::warn!(
        code = problem.code.name(),
        "{} ({})",
        escape_line(&problem.message),
        problem.remedy
    );
}

impl SqlitePoolStore {
    /// The first change, or [`PoolStore::repair`], writes each copy anew.
    pub fn new(root: &HostRoot) -> Self {
        let replica = |database: Database| PoolStateReplica {
            has_history: database.path() == Database::of_history(root).path(),
            database,
            seal: None,
            stamp: None,
            failure: None,
        };
        Self {
            root: root.clone(),
            replicas: load::databases(root).map(replica),
            pending_history: Vec::new(),
            last_read: Duration::ZERO,
            has_seen_no_state: false,
        }
    }

    /// Only the history needs repair while no state has been stored. Its repair leaves a mark that a state may have been
    /// lost, which this store knows to be untrue if it has seen none there.
    fn repair_history_alone(&mut self) {
        let replica = &mut self.replicas[0];
        let database = replica.database.without_waiting();
        if replica.stamp == database.stamp() || database.repair().is_err() {
            return;
        }
        match replica::read(&database) {
            Ok(None) => self.has_seen_no_state = true,
            Ok(Some(_)) if self.has_seen_no_state => {
                let unmark = |connection: &rusqlite::Connection| {
                    connection.execute("DELETE FROM pools WHERE kind = ?", [LOSS_MARK])
                };
                if database.write(unmark).is_err() {
                    return;
                }
            }
            Ok(Some(_)) | Err(_) => {}
        }
        replica.stamp = database.stamp();
    }

    fn write(
        &mut self,
        index: usize,
        base_commits: u64,
        changes: &[PoolStateRow],
        state: &PoolState,
    ) {
        let replica = &mut self.replicas[index];
        if replica
            .write(base_commits, changes, state, &self.pending_history)
            .is_ok()
            && replica.has_history
        {
            self.pending_history.clear();
        }
    }
}

impl PoolStore for SqlitePoolStore {
    fn load(&self) -> Result<LoadedPoolState, Problem> {
        load(&self.root)
    }

    fn save(
        &mut self,
        old: &PoolState,
        state: &PoolState,
        durability: WriteDurability,
    ) -> Result<(), Problem> {
        let changes = state.rows(Some(old));
        let earlier_entries = self.pending_history.len();
        self.pending_history.extend(state.history.iter().cloned());
        for index in 0..self.replicas.len() {
            let replica = &self.replicas[index];
            if !replica.database.is_persistent
                && durability == WriteDurability::Lasting
                && let Some(failure) = self.refusal()
            {
                self.pending_history.truncate(earlier_entries);
                return Err(failure);
            }
            self.write(index, old.counters.commits, &changes, state);
        }
        let surplus = self
            .pending_history
            .len()
            .saturating_sub(history::MAX_KEPT_ENTRIES as usize);
        self.pending_history.drain(..surplus);
        Ok(())
    }

    fn refusal(&self) -> Option<Problem> {
        let lasting = self
            .replicas
            .iter()
            .filter(|replica| replica.database.is_persistent);
        lasting
            .map(|replica| replica.failure.clone())
            .collect::<Option<Vec<_>>>()?
            .pop()
    }

    fn repair(&mut self, state: &PoolState, uptime: Duration) {
        if state.counters.commits == 0 {
            return self.repair_history_alone();
        }
        let must_read = uptime.abs_diff(self.last_read) >= REREAD_INTERVAL;
        if must_read {
            self.last_read = uptime;
        }
        for index in 0..self.replicas.len() {
            let replica = &mut self.replicas[index];
            if replica.is_outdated(state.counters.commits, must_read) {
                replica.seal = None;
                // If that fails, so does the write, which is reported.
                _ = replica.database.without_waiting().repair();
                self.write(index, state.counters.commits, &[], state);
            }
        }
    }

    fn problems(&self) -> Vec<Problem> {
        self.replicas
            .iter()
            .filter_map(|replica| replica.failure.clone())
            .collect()
    }
}

/// Writes the state into a backup.
pub fn export(connection: &rusqlite::Connection, state: &PoolState) -> rusqlite::Result<()> {
    replica::write(connection, None, &[], state).map(drop)
}

/// Reads the state in a backup.
pub fn import(backup: &Database) -> Result<PoolState, DatabaseError> {
    let contents = replica::read(backup)?.unwrap_or_default();
    match contents.damage {
        Some(cause) => Err(DatabaseError::Damaged(cause)),
        None => Ok(contents.state),
    }
}
