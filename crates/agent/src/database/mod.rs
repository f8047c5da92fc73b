//! The SQLite files: one with the jobs, the history and a copy of the pools' state, two with that state alone,
//! and two with the usage. Every GPU converges without them.
//!
//! A file is opened for each transaction, so the daemon and the command line can both write to it, and it can be
//! moved away at any time.

pub mod salvage;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rusqlite::types::Type;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vgpuctl_core::model::{Problem, ProblemCode, WallTime, escape_line};
use vgpuctl_core::paths::{self, HostRoot};
use vgpuctl_host::{files, stored_file};

/// A transaction waits this long for another process's lock on the file.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Each migration leads from one `user_version` to the next. A released one is never changed.
const HISTORY_MIGRATIONS: [&str; 3] = [
    "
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
    );",
    "-- The table `pools` is one of three copies now, so a release that knows only this one must leave it alone.",
    "ALTER TABLE history ADD COLUMN cause TEXT;",
];
const POOLS_MIGRATIONS: [&str; 1] = [
    "CREATE TABLE pools (kind TEXT NOT NULL, key TEXT NOT NULL, entry TEXT NOT NULL, PRIMARY KEY (kind, key));",
];

pub const USAGE_TABLES: [&str; 3] = ["usage_intervals", "usage_loads", "usage_saved"];
/// A backup has these tables too.
pub const USAGE_MIGRATIONS: [&str; 1] = ["
    CREATE TABLE usage_intervals (
        id TEXT NOT NULL PRIMARY KEY,
        device TEXT NOT NULL,
        gpu TEXT NOT NULL,
        pool TEXT,
        owner_id TEXT NOT NULL,
        owner TEXT NOT NULL,
        type TEXT NOT NULL,
        memory_mib INTEGER NOT NULL,
        start_ms INTEGER NOT NULL,
        end_ms INTEGER NOT NULL
    );
    CREATE INDEX usage_intervals_by_end ON usage_intervals (end_ms);
    CREATE TABLE usage_loads (
        hour INTEGER NOT NULL,
        interval TEXT NOT NULL,
        run INTEGER NOT NULL,
        measured_ms INTEGER NOT NULL,
        percent_ms INTEGER NOT NULL,
        PRIMARY KEY (hour, interval, run)
    );
    CREATE TABLE usage_saved (id INTEGER PRIMARY KEY, time_ms INTEGER NOT NULL);"];

#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    File(#[from] io::Error),
    #[error("it has schema version {found}, and this vgpuctl reads up to {known}")]
    Newer { found: i64, known: usize },
    #[error("{0}")]
    Damaged(String),
}

impl DatabaseError {
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Sqlite(error) => {
                matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
                    // SQLite has no code for a header with a schema format that does not exist.
                    || error.to_string().starts_with("unsupported file format")
            }
            Self::Damaged(_) => true,
            Self::File(_) | Self::Newer { .. } => false,
        }
    }

    pub fn is_absence(&self) -> bool {
        matches!(self, Self::File(error) if error.kind() == io::ErrorKind::NotFound)
    }
}

/// A file's inode, length and time of last change, which differ after any write.
pub type DatabaseFileStamp = (u64, u64, i64, i64);

#[derive(Clone)]
pub struct Database {
    root: HostRoot,
    path: PathBuf,
    migrations: &'static [&'static str],
    /// A transaction is synced, and outlasts a reboot.
    pub is_persistent: bool,
    lock_timeout: Duration,
}

impl Database {
    /// Returns a file with the tables of jobs, history and pools.
    pub fn with_history(root: &HostRoot, path: PathBuf) -> Self {
        let root = root.clone();
        Self {
            root,
            path,
            migrations: &HISTORY_MIGRATIONS,
            is_persistent: true,
            lock_timeout: LOCK_TIMEOUT,
        }
    }

    pub fn of_history(root: &HostRoot) -> Self {
        Self::with_history(root, root.state_path(paths::HISTORY_DATABASE))
    }

    pub fn of_pools(root: &HostRoot) -> Self {
        Self {
            migrations: &POOLS_MIGRATIONS,
            ..Self::with_history(root, root.state_path(paths::POOLS_DATABASE))
        }
    }

    pub fn of_pools_in_this_boot(root: &HostRoot) -> Self {
        Self {
            path: root.run_path(paths::POOLS_DATABASE),
            is_persistent: false,
            ..Self::of_pools(root)
        }
    }

    pub fn of_usage(root: &HostRoot) -> [Self; 2] {
        paths::USAGE_DATABASES.map(|name| Self {
            migrations: &USAGE_MIGRATIONS,
            ..Self::with_history(root, root.state_path(name))
        })
    }

    /// Returns the same file for a caller that does not wait for another's lock.
    pub fn without_waiting(&self) -> Self {
        Self {
            lock_timeout: Duration::ZERO,
            ..self.clone()
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn stamp(&self) -> Option<DatabaseFileStamp> {
        let metadata = self.path.metadata().ok()?;
        Some((
            metadata.ino(),
            metadata.len(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        ))
    }

    pub fn problem(&self, failure: &DatabaseError) -> Problem {
        let (code, remedy) = match failure {
            DatabaseError::File(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                (ProblemCode::NeedsRoot, "run this as root")
            }
            DatabaseError::Newer { .. } => (
                ProblemCode::DatabaseFailed,
                "install the later vgpuctl again, or move the file away",
            ),
            _ if failure.is_damage() => (
                ProblemCode::StateDamaged,
                "the daemon repairs it, and keeps all that can be read",
            ),
            _ => (
                ProblemCode::DatabaseFailed,
                "check that the file system has room, and that no backup has the file locked",
            ),
        };
        Problem::failed(
            code,
            format!("cannot use {}: {failure}", self.path.display()),
            remedy,
        )
    }

    fn version(&self, connection: &Connection) -> Result<usize, DatabaseError> {
        let found: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let known = self.migrations.len();
        match usize::try_from(found) {
            // A new file has its tables before it has its name.
            Ok(0) => Err(DatabaseError::Damaged("it is empty".to_owned())),
            Ok(version) if version <= known => Ok(version),
            _ => Err(DatabaseError::Newer { found, known }),
        }
    }

    fn open(&self, path: &Path) -> Result<Connection, DatabaseError> {
        // The file is not opened for this check, as closing any descriptor of it would drop this
        // process's locks on it.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file").into());
        }
        nix::unistd::eaccess(path, nix::unistd::AccessFlags::R_OK).map_err(io::Error::from)?;
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.busy_timeout(self.lock_timeout)?;
        Ok(connection)
    }

    pub fn read<T>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, DatabaseError> {
        let mut connection = self.open(&self.path)?;
        let transaction = connection.transaction()?;
        self.version(&transaction)?;
        Ok(query(&transaction)?)
    }

    /// Makes one transaction. A damaged file is first set aside, and what can be read of it goes into a new one.
    pub fn write<T>(
        &self,
        change: impl Fn(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, DatabaseError> {
        let write = || {
            if !self.path.try_exists()? {
                let _lock = stored_file::lock_state(&self.root);
                self.create(None)?;
            }
            let mut connection = self.open(&self.path)?;
            connection.pragma_update(
                None,
                "synchronous",
                if self.is_persistent { "EXTRA" } else { "OFF" },
            )?;
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            self.migrate(&transaction, self.version(&transaction)?)?;
            let result = change(&transaction)?;
            transaction.commit()?;
            Ok::<T, DatabaseError>(result)
        };
        match write() {
            Err(failure) if failure.is_damage() => self.repair().and_then(|()| write()),
            Err(failure) if self.has_read_only_header(&failure) => {
                let lock = stored_file::lock_state(&self.root);
                self.create(Some(&failure))?;
                drop(lock);
                write()
            }
            other => other,
        }
    }

    /// SQLite opens a file that it could write as read-only if its header has a write version that does not exist.
    fn has_read_only_header(&self, failure: &DatabaseError) -> bool {
        let DatabaseError::Sqlite(rusqlite::Error::SqliteFailure(error, _)) = failure else {
            return false;
        };
        error.extended_code.get() == rusqlite::ffi::SQLITE_READONLY
            && nix::unistd::eaccess(&self.path, nix::unistd::AccessFlags::W_OK).is_ok()
    }

    fn migrate(&self, connection: &Connection, from: usize) -> rusqlite::Result<()> {
        for (migration, next) in self.migrations.iter().zip(1u32..).skip(from) {
            connection.execute_batch(migration)?;
            connection.pragma_update(None, "user_version", next)?;
        }
        Ok(())
    }

    /// Puts a new file in place, with the readable rows of a `damaged` one, which is kept under another name. The
    /// caller holds the state's lock.
    fn create(&self, damaged: Option<&DatabaseError>) -> Result<(), DatabaseError> {
        if damaged.is_none() && self.path.try_exists()? {
            return Ok(());
        }
        let dir = self.path.parent().unwrap_or(&self.path);
        let temporary = self.path.with_extension("db.new");
        files::make_dir(dir)?;
        _ = fs::remove_file(&temporary);
        // Whoever can read the file can lock it, and so hold up every change.
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temporary)?;
        let mut connection = self.open(&temporary)?;
        connection.pragma_update(None, "journal_mode", "MEMORY")?;
        connection.pragma_update(
            None,
            "synchronous",
            if self.is_persistent { "FULL" } else { "OFF" },
        )?;
        let transaction = connection.transaction()?;
        self.migrate(&transaction, 0)?;
        if damaged.is_some() {
            salvage::copy_all(self.open(&self.path).ok().as_ref(), &transaction)?;
        }
        transaction.commit()?;
        drop(connection);

        // SQLite would roll the old file's journal into the new one.
        _ = fs::remove_file(format!("{}-journal", self.path.display()));
        if let Some(cause) = damaged {
            self.keep_damaged_copy(cause)?;
        }
        fs::rename(&temporary, &self.path)?;
        Ok(files::sync_dir(dir)?)
    }

    fn keep_damaged_copy(&self, cause: &DatabaseError) -> io::Result<()> {
        let name = |number: u32| self.path.with_extension(format!("db.corrupt-{number}"));
        let aside = (1..)
            .map(name)
            .find(|aside| !aside.exists())
            .unwrap_or_default();
        fs::hard_link(&self.path, &aside)?;
        tracing::warn!(
            code = ProblemCode::StateRepaired.name(),
            "{} is damaged ({}). What can be read of it is kept, and the file itself as {}",
            self.path.display(),
            escape_line(&cause.to_string()),
            aside.display()
        );
        Ok(())
    }

    /// Checks the whole file for damage. A file that does not exist passes.
    pub fn check(&self) -> Result<(), DatabaseError> {
        let check = |connection: &Connection| {
            connection.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))
        };
        match self.read(check) {
            Ok(verdict) if verdict == "ok" => Ok(()),
            Ok(verdict) => Err(DatabaseError::Damaged(
                verdict.lines().last().unwrap_or_default().to_owned(),
            )),
            Err(failure) if failure.is_absence() => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    /// Replaces the file if it is damaged.
    pub fn repair(&self) -> Result<(), DatabaseError> {
        let _lock = stored_file::lock_state(&self.root);
        match self.check() {
            Err(failure) if failure.is_damage() => self.create(Some(&failure)),
            other => other,
        }
    }
}

/// Reads the jobs or the history. The answer is the default if there is no file yet.
pub fn read<T: Default>(
    root: &HostRoot,
    query: impl FnOnce(&Connection) -> rusqlite::Result<T>,
) -> Result<T, Problem> {
    let database = Database::of_history(root);
    match database.read(query) {
        Err(failure) if failure.is_absence() => Ok(T::default()),
        other => other.map_err(|failure| database.problem(&failure)),
    }
}

/// Changes the jobs or the history in one transaction, which is on disk when this returns.
pub fn write<T>(
    root: &HostRoot,
    change: impl Fn(&Connection) -> rusqlite::Result<T>,
) -> Result<T, Problem> {
    let database = Database::of_history(root);
    database
        .write(change)
        .map_err(|failure| database.problem(&failure))
}

/// Returns the time as RFC 3339 in UTC, which sorts as text.
pub fn now() -> String {
    format!("{:.3}", WallTime::from_system_time(SystemTime::now()))
}

pub fn to_json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

pub fn from_json<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    let text: String = row.get(column)?;
    serde_json::from_str(&text)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}
