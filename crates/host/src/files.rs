//! Reads ordinary files, and replaces them so that a crash leaves the old content or the new.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use vgpuctl_core::model::{Problem, ProblemCode};

use crate::disk;

const MAX_ENTRIES: usize = 16_384;

/// Lists a directory in name order. A directory that does not exist has no entries.
pub fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = match fs::read_dir(dir) {
        Ok(entries) => entries
            .take(MAX_ENTRIES + 1)
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) => return Err(error),
    };
    if paths.len() > MAX_ENTRIES {
        return Err(io::Error::other(format!(
            "it has more than {MAX_ENTRIES} entries"
        )));
    }
    paths.sort();
    Ok(paths)
}

/// Lists a directory, and takes one that cannot be read for empty.
pub fn list_or_empty(dir: &Path) -> Vec<PathBuf> {
    list(dir).unwrap_or_default()
}

fn parent_dir(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Parses the last part of a path.
pub fn name_as<T: std::str::FromStr>(path: &Path) -> Option<T> {
    path.file_name()?.to_str()?.parse().ok()
}

/// Opens a file for reading, and does not wait for a writer if it is a FIFO.
pub fn open(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)
}

/// Reads a regular file of at most `limit` bytes. Anything else could block or fill the memory.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > limit {
        return Err(io::Error::other(format!("it is larger than {limit} bytes")));
    }
    let mut bytes = Vec::with_capacity(usize::try_from(metadata.len() + 1).unwrap_or(0));
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Makes a directory that anyone can read, whatever the umask, and that outlasts a power cut.
pub fn make_dir(dir: &Path) -> io::Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    let Some(parent) = dir.parent() else {
        return Ok(());
    };
    make_dir(parent)?;
    match disk::make_dir(dir) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => sync_dir(parent),
    }
}

pub fn sync_dir(dir: &Path) -> io::Result<()> {
    disk::sync(&File::open(dir)?, dir)
}

pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_from(parent_dir(path), path, bytes)
}

/// The new content is first written in `staging`, which must be on the same file system. The name
/// it has there is always the same, so what a killed run leaves is cleared by the next.
pub fn replace_from(staging: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_through(&temporary_for(staging, path), path, bytes)
}

/// Replaces a file that only its owner may read.
pub fn replace_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_with_mode(&temporary_for(parent_dir(path), path), path, bytes, 0o600)
}

fn temporary_for(staging: &Path, path: &Path) -> PathBuf {
    staging.join(format!(
        ".{}.new",
        path.file_name().unwrap_or_default().display()
    ))
}

/// Replaces a file by way of `temporary`, to which nothing else may be writing.
pub fn replace_through(temporary: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_with_mode(temporary, path, bytes, 0o644)
}

fn replace_with_mode(temporary: &Path, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let dir = parent_dir(path);
    make_dir(dir)?;
    let write = || {
        let file = disk::write(temporary, bytes, mode)?;
        disk::sync(&file, temporary)?;
        disk::rename(temporary, path)
    };
    write().inspect_err(|_| drop(disk::remove(temporary)))?;
    sync_dir(dir)
}

/// Renames a file to end in `<ending>-1`, or the next number that is free, and gives the new name.
pub fn move_aside(path: &Path, ending: &str) -> Result<PathBuf, Problem> {
    let mut names = (1..).map(|number: u32| path.with_extension(format!("{ending}-{number}")));
    let aside = names.find(|aside| !aside.exists()).unwrap_or_default();
    disk::rename(path, &aside)
        .and_then(|()| sync_dir(parent_dir(path)))
        .map_err(write_problem(path))?;
    Ok(aside)
}

/// Removes a file, and succeeds if it is already gone.
pub fn remove(path: &Path) -> io::Result<()> {
    match disk::remove(path) {
        Ok(()) => sync_dir(parent_dir(path)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// Opens a file to take a lock on. Whoever can open it can lock it, so `mode` says who may hold us
/// up.
pub fn open_lock(path: &Path, mode: u32) -> io::Result<File> {
    make_dir(parent_dir(path))?;
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(mode)
        .open(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    Ok(file)
}

/// Gives [`cannot_write`] in the form that `map_err` takes.
pub fn write_problem(path: &Path) -> impl Fn(io::Error) -> Problem {
    |error| cannot_write(path, &error)
}

pub fn cannot_write(path: &Path, error: &io::Error) -> Problem {
    let message = format!("cannot write {}: {error}", path.display());
    match error.kind() {
        io::ErrorKind::PermissionDenied => Problem::failed(
            ProblemCode::NeedsRoot,
            message,
            "run this as root, or as the owner of that path",
        ),
        _ => Problem::failed(
            ProblemCode::WriteFailed,
            message,
            "check that the file system is writable and has room",
        ),
    }
}
