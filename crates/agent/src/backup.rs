//! Backs up all that vgpuctl stores into one SQLite file, and restores from one.
//!
//! A restore puts back what is missing or damaged. It replaces nothing that is whole, since that is what the host has.

use std::path::Path;

use rusqlite::types::Value;
use rusqlite::{Connection, params};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{PoolLayout, Problem, ProblemCode, plural};
use vgpuctl_core::paths;
use vgpuctl_host::stored_file::StoredFile;
use vgpuctl_host::{Host, files};

use crate::database::{self, Database, salvage};
use crate::pool::backup::PoolBackup;
use crate::reconcile::{self, GpuReconcileReport, ReconcileRequest, pool_layouts};
use crate::usage;
use vgpuctl_core::model::HostDeviceUsers;

/// The backup has the version of its tables in `user_version`, and this table besides.
const FILES_TABLE: &str = "CREATE TABLE files (name TEXT PRIMARY KEY, text TEXT NOT NULL)";
const MAX_BYTES: u64 = 1 << 30;
const TABLES: [&str; 2] = ["history", "jobs"];
/// The column `finished` of the table `jobs` comes after the number, the id and the type.
const FINISHED_COLUMN: usize = 3;

fn history_and_jobs(connection: &Connection) -> rusqlite::Result<[Vec<Vec<Value>>; 2]> {
    Ok(TABLES.map(|table| salvage::readable_rows(connection, table)))
}

/// Writes a backup to `path`. The caller holds the writer's lock. A file that cannot be read is
/// left out, and its problem is returned.
pub fn back_up(host: &Host, path: &Path) -> Result<Vec<Problem>, Problem> {
    let root = &host.root;
    if path.symlink_metadata().is_ok() {
        let message = format!("{} exists already", path.display());
        return Err(Problem::invalid(
            ProblemCode::FileExists,
            message,
            "name a new file, or delete that one first",
        ));
    }
    let mut problems = Vec::new();
    let mut texts = Vec::new();
    for name in StoredFile::all_persistent_names(root) {
        let file = StoredFile::persistent(root, &name);
        match file.read() {
            Ok(text) => texts.extend(text.map(|text| (name, text))),
            Err(error) => {
                let message = format!("the backup lacks {}: {error}", file.path().display());
                problems.push(Problem::failed(
                    ProblemCode::StateCorrupt,
                    message,
                    "keep your last backup too",
                ));
            }
        }
    }
    let (pools, pool_problem) = PoolBackup::take(host)?;
    problems.extend(pool_problem);
    let rows = database::read(root, history_and_jobs)
        .map_err(|problem| problems.push(problem))
        .unwrap_or_default();

    let usage = usage::store::read(root, |connection, _| usage::store::all_rows(connection))
        .map_err(|problem| problems.push(problem))
        .unwrap_or_default()
        .unwrap_or_default();

    let temporary = path.with_extension(format!("{}.part", uuid::Uuid::new_v4()));
    let cannot_write = |error| files::cannot_write(path, &error);
    let backup = Database::with_history(root, temporary.clone());
    let written = backup.write(|connection| {
        connection.execute(FILES_TABLE, [])?;
        for (name, text) in &texts {
            connection.execute("INSERT INTO files VALUES (?, ?)", params![name, text])?;
        }
        for (table, rows) in TABLES.iter().zip(&rows) {
            salvage::insert_rows(connection, table, rows)?;
        }
        connection.execute_batch(&database::USAGE_MIGRATIONS.concat())?;
        usage::store::add_rows(connection, &usage)?;
        pools.write(connection)
    });
    if let Err(failure) = written {
        _ = files::remove(&temporary);
        return Err(backup.problem(&failure));
    }
    std::fs::rename(&temporary, path).map_err(cannot_write)?;
    files::sync_dir(path.parent().unwrap_or(path)).map_err(cannot_write)?;
    Ok(problems)
}

fn read_files(connection: &Connection) -> rusqlite::Result<Vec<(String, String)>> {
    let mut query = connection.prepare("SELECT name, text FROM files")?;
    query
        .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
        .collect()
}

/// Makes the live devices of a pool's GPU its layout. The backup's layout would have the first run
/// remove the newer devices.
fn keep_live_devices(
    host: &Host,
    gpu_report: &GpuReconcileReport,
    users: &HostDeviceUsers,
    texts: &mut Vec<(String, String)>,
) -> Result<(), Problem> {
    let address = gpu_report.pci_address;
    let mut layout = gpu_report.observed.baseline.clone();
    layout.passthrough &= !gpu_report.is_spare(address, users);
    let is_empty =
        !layout.passthrough && layout.vgpus.is_empty() && layout.mig_instances.is_empty();
    if is_empty || pool_layouts::on_record(&host.root, address).is_some() {
        return Ok(());
    }
    let layout_name = paths::POOL_LAYOUTS.name(address);
    let record_name = paths::RECORDS.name(address);
    let text = texts
        .iter()
        .find(|(name, _)| *name == layout_name)
        .map(|(_, text)| text);
    let saved: PoolLayout = text
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default();
    layout.vgpus.retain(|vgpu| {
        let mut saved_vgpus = saved.layout.vgpus.iter();
        !gpu_report.is_spare(vgpu.parent, users) || saved_vgpus.any(|other| other.shares_vf(vgpu))
    });
    // Under vendor VFIO only a record gives a vGPU its UUID.
    let has_record = StoredFile::persistent(&host.root, &record_name).exists();
    if !has_record
        && gpu_report
            .observed
            .gpu
            .as_ref()
            .is_some_and(|gpu| gpu.interface.names_vfs())
    {
        for vgpu in &mut layout.vgpus {
            let same =
                saved.layout.vgpus.iter().find(|saved_vgpu| {
                    saved_vgpu.vf == vgpu.vf && saved_vgpu.type_id == vgpu.type_id
                });
            vgpu.uuid = same.map_or(vgpu.uuid, |saved_vgpu| saved_vgpu.uuid);
        }
    }
    texts.retain(|(name, _)| *name != layout_name && *name != record_name);
    pool_layouts::write(
        &host.root,
        address,
        &PoolLayout {
            layout,
            has_shares_outside_mig: false,
        },
    )
}

/// Restores from the backup at `path`, and returns a line for each thing done. The caller holds the
/// writer's lock, and no daemon is running.
pub fn restore(host: &Host, config: &Config, path: &Path) -> Result<Vec<String>, Problem> {
    let root = &host.root;
    let refusal = |cause: &dyn std::fmt::Display| {
        let message = format!("{} cannot be restored from: {cause}", path.display());
        Problem::invalid(
            ProblemCode::BadBackup,
            message,
            "name a whole file that `vgpuctl state backup` has made",
        )
    };
    if path.metadata().map_err(|error| refusal(&error))?.len() > MAX_BYTES {
        return Err(refusal(&format_args!(
            "it is larger than {MAX_BYTES} bytes"
        )));
    }
    let backup = Database::with_history(root, path.to_owned());
    backup.check().map_err(|failure| refusal(&failure))?;
    let mut texts = backup
        .read(read_files)
        .map_err(|failure| refusal(&failure))?;
    if let Some((name, _)) = texts
        .iter()
        .find(|(name, _)| !StoredFile::is_persistent_name(name))
    {
        return Err(refusal(&format_args!("{name:?} is no file of vgpuctl's")));
    }
    let [history, mut jobs] = backup
        .read(history_and_jobs)
        .map_err(|failure| refusal(&failure))?;
    let pools = PoolBackup::read(&backup).map_err(|problem| refusal(&problem.message))?;

    let usage = backup
        .read(usage::store::all_rows)
        .map_err(|failure| refusal(&failure))?;

    // The pools' state is judged by the layouts that the host has, so it comes before the files.
    let mut lines = vec![pools.restore(host)?];
    let report = reconcile::run(host, config, &ReconcileRequest::default(), &|_| {});
    for gpu_report in report
        .gpus
        .iter()
        .filter(|gpu_report| gpu_report.pool.is_some())
    {
        keep_live_devices(host, gpu_report, &report.observed.usage, &mut texts)?;
    }
    for (name, text) in texts {
        let file = StoredFile::persistent(root, &name);
        if !file.is_known() {
            file.write(&text)?;
            lines.push(format!("{} is back", file.path().display()));
        }
    }
    // A job that was under way must not run again on a host that has moved on.
    jobs.retain(|job| job.get(FINISHED_COLUMN) == Some(&Value::Integer(1)));
    let added = database::write(root, |connection| {
        let before = connection.total_changes();
        salvage::insert_rows(connection, "history", &history)?;
        salvage::insert_rows(connection, "jobs", &jobs)?;
        Ok(connection.total_changes() - before)
    })?;
    if added > 0 {
        lines.push(format!(
            "the history and the jobs have {} more",
            plural(added as usize, "row")
        ));
    }
    let mut added = 0;
    if usage.iter().any(|rows| !rows.is_empty()) {
        for copy in Database::of_usage(root) {
            let written = copy.write(|connection| usage::store::add_rows(connection, &usage));
            added = added.max(written.map_err(|failure| copy.problem(&failure))?);
        }
    }
    if added > 0 {
        lines.push(format!(
            "the usage has {} more",
            plural(added as usize, "row")
        ));
    }
    Ok(lines)
}
