//! The SQLite file that has the jobs, the history and the pools' book. Every GPU converges without it.
//!
//! It is opened for each transaction, so the daemon and the command line can both write to it, and it can be
//! moved away at any time.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rusqlite::types::Type;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::{Root, files};
use crate::model::Problem;

const PATH: &str = "/var/lib/vgpuctl/vgpuctl.db";
/// How long another process may have it locked.
const PATIENCE: Duration = Duration::from_secs(2);

/// Each leads from one `user_version` to the next. One that was released is never changed.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE history (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        time TEXT NOT NULL,
        who TEXT NOT NULL,
        why TEXT NOT NULL,
        job TEXT,
        gpu TEXT,
        definition TEXT,
        outcome TEXT NOT NULL,
        changes TEXT NOT NULL,
        problems TEXT NOT NULL,
        owner TEXT
    );
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        type TEXT NOT NULL,
        finished INTEGER NOT NULL,
        job TEXT NOT NULL
    );
    CREATE TABLE pools (
        kind TEXT NOT NULL,
        key TEXT NOT NULL,
        entry TEXT NOT NULL,
        PRIMARY KEY (kind, key)
    );"];

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    File(#[from] io::Error),
    #[error("it has schema version {0}, and this vgpuctl reads up to {known}", known = MIGRATIONS.len())]
    Newer(i64),
}

impl Failure {
    fn is_damage(&self) -> bool {
        let Self::Sqlite(error) = self else { return false };
        matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
    }

    fn problem(&self, path: &Path) -> Problem {
        let (code, remedy) = match self {
            Self::File(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                ("needs-root", "run this as root")
            }
            Self::Newer(_) => ("database-failed", "install the later vgpuctl again, or move the file away"),
            _ => (
                "database-failed",
                "check that the file system has room; if the file is damaged, move it away",
            ),
        };
        Problem::failed(code, format!("cannot use {}: {self}", path.display()), remedy)
    }
}

fn version(database: &Connection) -> Result<usize, Failure> {
    let found: i64 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    usize::try_from(found).ok().filter(|found| *found <= MIGRATIONS.len()).ok_or(Failure::Newer(found))
}

fn open(path: &Path) -> Result<Connection, Failure> {
    // Not by opening it: closing any descriptor of the file would drop this process's locks on it.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file").into());
    }
    nix::unistd::eaccess(path, nix::unistd::AccessFlags::R_OK).map_err(io::Error::from)?;
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    database.busy_timeout(PATIENCE)?;
    Ok(database)
}

/// With no file yet, the answer is the default.
pub fn read<T: Default>(
    root: &Root,
    query: impl FnOnce(&Connection) -> rusqlite::Result<T>,
) -> Result<T, Problem> {
    let path = root.path(PATH);
    let read = || {
        let database = open(&path)?;
        Ok(if version(&database)? == 0 { T::default() } else { query(&database)? })
    };
    match read() {
        Err(Failure::File(error)) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other.map_err(|failure| failure.problem(&path)),
    }
}

/// One transaction, on disk when this returns. A damaged file is set aside, and a new one begun.
pub fn write<T>(root: &Root, change: impl Fn(&Connection) -> rusqlite::Result<T>) -> Result<T, Problem> {
    let path = root.path(PATH);
    let write = || {
        create(&path)?;
        let mut database = open(&path)?;
        database.pragma_update(None, "synchronous", "EXTRA")?;
        let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for (migration, next) in MIGRATIONS.iter().zip(1u32..).skip(version(&transaction)?) {
            transaction.execute_batch(migration)?;
            transaction.pragma_update(None, "user_version", next)?;
        }
        let result = change(&transaction)?;
        transaction.commit()?;
        Ok::<T, Failure>(result)
    };
    match write() {
        Err(failure) if failure.is_damage() => set_aside(&path, &failure.to_string()).map(|()| write())?,
        other => other,
    }
    .map_err(|failure| failure.problem(&path))
}

/// Whoever can read the file can lock it, and so hold up every job.
fn create(path: &Path) -> io::Result<()> {
    files::make_dir(path.parent().unwrap_or(path))?;
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Reads the whole file, and sets it aside if it is damaged.
pub fn check(root: &Root) -> Result<(), Problem> {
    let path = root.path(PATH);
    let check = || Ok(open(&path)?.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))?);
    match check() {
        Ok(verdict) if verdict == "ok" => Ok(()),
        Ok(verdict) => set_aside(&path, &verdict),
        Err(Failure::File(error)) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(failure) if failure.is_damage() => set_aside(&path, &failure.to_string()),
        Err(failure) => Err(failure.problem(&path)),
    }
}

fn set_aside(path: &Path, cause: &str) -> Result<(), Problem> {
    let aside = files::move_aside(path, "db.corrupt")?;
    let journal = |of: &Path| PathBuf::from(format!("{}-journal", of.display()));
    _ = std::fs::rename(journal(path), journal(&aside));
    let cause = crate::model::escape_line(cause);
    tracing::warn!("the database begins anew; it is damaged ({cause}), and kept as {}", aside.display());
    Ok(())
}

/// RFC 3339 in UTC, which sorts as text.
pub fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string()
}

pub fn to_json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

pub fn from_json<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    let text: String = row.get(column)?;
    serde_json::from_str(&text)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}
