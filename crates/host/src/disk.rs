//! The system calls that change ordinary files. The soak test intercepts them, to fill the disk,
//! and to drop what was not synced when the power goes.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

#[derive(Clone, Copy, Debug)]
pub enum DiskCall<'a> {
    MakeDir(&'a Path),
    Write(&'a Path, &'a [u8]),
    Sync(&'a Path),
    Rename(&'a Path, &'a Path),
    Remove(&'a Path),
}

/// A callback that is told of each call before it is made, and can have it fail.
pub type DiskWatcher = Box<dyn FnMut(DiskCall<'_>) -> io::Result<()>>;

thread_local! {
    pub static WATCHER: std::cell::RefCell<Option<DiskWatcher>> = const { std::cell::RefCell::new(None) };
}

/// Tells the watcher of a call, unless the watcher itself makes the call.
fn notify_watcher(call: DiskCall<'_>) -> io::Result<()> {
    WATCHER.with(|watcher| match watcher.try_borrow_mut().as_deref_mut() {
        Ok(Some(watch)) => watch(call),
        _ => Ok(()),
    })
}

/// Makes a directory that anyone can read, whatever the umask.
pub fn make_dir(dir: &Path) -> io::Result<()> {
    notify_watcher(DiskCall::MakeDir(dir))?;
    fs::create_dir(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(0o755))
}

/// Writes a file, which gets this mode whatever the umask.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<File> {
    notify_watcher(DiskCall::Write(path, bytes))?;
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(mode)
        .open(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(bytes)?;
    Ok(file)
}

/// Syncs `file`, which is open on `path`.
pub fn sync(file: &File, path: &Path) -> io::Result<()> {
    notify_watcher(DiskCall::Sync(path))?;
    file.sync_all()
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    notify_watcher(DiskCall::Rename(from, to))?;
    fs::rename(from, to)
}

pub fn remove(path: &Path) -> io::Result<()> {
    notify_watcher(DiskCall::Remove(path))?;
    fs::remove_file(path)
}
