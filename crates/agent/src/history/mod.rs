//! The history of who changed what, when and why. A change that cannot be recorded is still made.

mod user_names;

use std::sync::OnceLock;

use rusqlite::{Connection, Row, params};
use uuid::Uuid;
use vgpuctl_api::history::HistoryEntry;
use vgpuctl_core::model::{GpuState, PciAddress, Problem, ProgressEvent, WallTime};
use vgpuctl_core::paths::HostRoot;

use crate::database::{self, from_json, to_json};
use crate::reconcile::{ProgressCallback, ReconcileReport};

pub use user_names::{login_of, name_of, user_name};

/// The history names this user for a change that nobody asked for.
pub const DAEMON: &str = "daemon";
pub const MAX_KEPT_ENTRIES: u32 = 10_000;

#[derive(Clone, Debug)]
pub struct ChangeCause {
    /// `None` means the user who runs this process.
    pub who: Option<String>,
    pub why: &'static str,
    pub job: Option<Uuid>,
}

impl ChangeCause {
    pub fn verb(why: &'static str) -> Self {
        Self {
            who: None,
            why,
            job: None,
        }
    }

    pub fn of(who: &str, why: &'static str) -> Self {
        Self {
            who: Some(who.to_owned()),
            why,
            job: None,
        }
    }
}

#[derive(Default)]
struct GpuHistoryChange<'a> {
    gpu: Option<PciAddress>,
    definition: Option<&'a str>,
    cause: Option<&'a str>,
    outcome: &'static str,
    changes: Vec<String>,
    problems: Vec<&'a Problem>,
}

/// Adds the entries, and returns the id of the last. The unfinished entry `in_place_of` is deleted
/// in the same transaction.
fn add(
    root: &HostRoot,
    cause: &ChangeCause,
    changes: &[GpuHistoryChange<'_>],
    in_place_of: Option<i64>,
) -> Option<i64> {
    let process_user = || {
        name_of(
            nix::unistd::getuid(),
            login_of(nix::unistd::getpid().as_raw()),
        )
    };
    let time = database::now();
    let who = cause.who.clone().unwrap_or_else(process_user);
    let job = cause.job.map(String::from);
    let insert = |database: &Connection| {
        database.execute(
            "DELETE FROM history WHERE id = ? AND outcome = 'unfinished'",
            [in_place_of],
        )?;
        for change in changes {
            let gpu = change.gpu.map(|gpu| gpu.to_string());
            database.execute(
                "INSERT INTO history VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, ?)",
                params![
                    time,
                    who,
                    cause.why,
                    job,
                    gpu,
                    change.definition,
                    change.outcome,
                    to_json(&change.changes)?,
                    to_json(&change.problems)?,
                    change.cause
                ],
            )?;
        }
        delete_oldest(database)?;
        Ok(database.last_insert_rowid())
    };
    database::write(root, insert)
        .map_err(|problem| {
            tracing::warn!(
                "the history lacks this change: {}",
                vgpuctl_core::model::escape_line(&problem.message)
            )
        })
        .ok()
}

fn delete_oldest(database: &Connection) -> rusqlite::Result<()> {
    database
        .execute(
            "DELETE FROM history WHERE id <= (SELECT id FROM history ORDER BY id DESC LIMIT 1 OFFSET ?)",
            [MAX_KEPT_ENTRIES],
        )
        .map(drop)
}

/// A change to something of one user's, which no other user is shown.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnerHistoryEntry {
    pub owner: String,
    /// `None` means the daemon.
    pub who: Option<String>,
    pub why: &'static str,
    pub gpu: Option<PciAddress>,
    pub change: String,
}

/// Adds the entries within the caller's transaction.
pub fn add_owner_entries(
    database: &Connection,
    notes: &[OwnerHistoryEntry],
) -> rusqlite::Result<()> {
    for OwnerHistoryEntry {
        owner,
        who,
        why,
        gpu,
        change,
    } in notes
    {
        database.execute(
            "INSERT INTO history VALUES (NULL, ?, ?, ?, NULL, ?, NULL, 'done', ?, '[]', ?, NULL)",
            params![
                database::now(),
                who.as_deref().unwrap_or(DAEMON),
                why,
                gpu.map(|gpu| gpu.to_string()),
                to_json(&[change])?,
                owner
            ],
        )?;
    }
    delete_oldest(database)
}

/// Records changes that were made outside a run.
pub fn record_changes(
    root: &HostRoot,
    cause: &ChangeCause,
    gpu: Option<PciAddress>,
    changes: Vec<String>,
) {
    if !changes.is_empty() {
        let change = GpuHistoryChange {
            gpu,
            outcome: "done",
            changes,
            ..GpuHistoryChange::default()
        };
        add(root, cause, &[change], None);
    }
}

/// Records the rewriting of each of Nova's files that the report names.
pub fn record_rewritten_files(root: &HostRoot, cause: &ChangeCause, report: &ReconcileReport) {
    let changes = report.files.iter().map(|path| format!("rewrite {path}"));
    record_changes(root, cause, None, changes.collect());
}

/// Makes an entry for each GPU on which the run takes a step. Before the first step it makes one that only
/// a kill leaves standing.
pub fn record_run(
    root: &HostRoot,
    cause: &ChangeCause,
    progress: ProgressCallback<'_>,
    run: impl FnOnce(ProgressCallback<'_>) -> ReconcileReport,
) -> ReconcileReport {
    let begun = OnceLock::new();
    let report = run(&|event| {
        if let ProgressEvent::Starting { .. } = &event {
            let first = || GpuHistoryChange {
                outcome: "unfinished",
                changes: vec![event.to_string()],
                ..GpuHistoryChange::default()
            };
            begun.get_or_init(|| add(root, cause, &[first()], None));
        }
        progress(event);
    });
    let Some(begun) = begun.into_inner() else {
        return report;
    };
    let changed = report
        .gpus
        .iter()
        .filter(|gpu_report| !gpu_report.steps.is_empty());
    let changes = changed.map(|gpu_report| {
        let problems: Vec<&Problem> = gpu_report
            .problems
            .iter()
            .filter(|problem| problem.is_error())
            .collect();
        GpuHistoryChange {
            gpu: Some(gpu_report.pci_address),
            definition: gpu_report.definition.as_deref(),
            cause: gpu_report.repair_cause.as_deref(),
            outcome: if gpu_report.state == GpuState::Failed {
                "failed"
            } else {
                "done"
            },
            changes: gpu_report.steps.iter().map(ToString::to_string).collect(),
            problems,
        }
    });
    add(root, cause, &changes.collect::<Vec<_>>(), begun);
    report
}

/// Which entries a listing has.
#[derive(Clone, Copy)]
pub struct HistoryFilter {
    pub gpu: Option<PciAddress>,
    /// The entries have a lower id than this.
    pub before: Option<i64>,
    pub since: Option<WallTime>,
    pub limit: u32,
}

/// Lists the entries, the newest first. An unfinished run may have changed any GPU, and is listed
/// for each. A `reader` is not shown the entries of other owners.
pub fn list(
    root: &HostRoot,
    filter: HistoryFilter,
    reader: Option<&str>,
) -> Result<Vec<HistoryEntry>, Problem> {
    let entry = |row: &Row<'_>| {
        Ok(HistoryEntry {
            id: row.get("id")?,
            time: row.get("time")?,
            who: row.get("who")?,
            why: row.get("why")?,
            // A file has this column only once this release has written to it.
            cause: row.get("cause").unwrap_or_default(),
            job: row.get("job")?,
            gpu: row.get("gpu")?,
            definition: row.get("definition")?,
            outcome: row.get("outcome")?,
            changes: from_json(row, "changes")?,
            problems: from_json(row, "problems")?,
        })
    };
    database::read(root, |database| {
        let mut query = database.prepare(
            "SELECT * FROM history WHERE (?1 IS NULL OR gpu = ?1 OR outcome = 'unfinished') AND id < ?2
             AND (?4 IS NULL OR owner IS NULL OR owner = ?4) AND time >= ?5
             ORDER BY id DESC LIMIT ?3",
        )?;
        query
            .query_map(
                params![
                    filter.gpu.map(|gpu| gpu.to_string()),
                    filter.before.unwrap_or(i64::MAX),
                    filter.limit,
                    reader,
                    format!("{:.3}", filter.since.unwrap_or_default())
                ],
                entry,
            )?
            .collect()
    })
}

#[cfg(test)]
mod tests {
    use vgpuctl_core::paths::HostRoot;

    use super::*;

    #[test]
    fn only_the_newest_entries_are_kept() {
        let dir = tempfile::tempdir().unwrap();
        let root = HostRoot::new(dir.path());
        let cause = ChangeCause::of("alice", "apply");
        let change = |number: u32| GpuHistoryChange {
            changes: vec![number.to_string()],
            ..GpuHistoryChange::default()
        };
        add(
            &root,
            &cause,
            &(0..MAX_KEPT_ENTRIES).map(change).collect::<Vec<_>>(),
            None,
        );
        add(&root, &cause, &[change(MAX_KEPT_ENTRIES)], None);
        let kept = list(
            &root,
            HistoryFilter {
                gpu: None,
                before: None,
                since: None,
                limit: u32::MAX,
            },
            None,
        )
        .unwrap();
        assert_eq!(kept.len(), 10_000);
        assert_eq!(
            (&*kept[0].changes[0], &*kept[9_999].changes[0]),
            ("10000", "1")
        );
    }
}
