//! The system calls that change ordinary files. The soak stands below these, to fill the disk, and to
//! drop what was not synced when the power goes.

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

/// Is told of each call before it is made, and can have it fail.
pub type DiskWatcher = Box<dyn FnMut(DiskCall<'_>) -> io::Result<()>>;

thread_local! {
    pub static WATCHER: std::cell::RefCell<Option<DiskWatcher>> = const { std::cell::RefCell::new(None) };
}

/// What the watcher itself writes is not watched.
fn announce(call: DiskCall<'_>) -> io::Result<()> {
    WATCHER.with(|watcher| match watcher.try_borrow_mut().as_deref_mut() {
        Ok(Some(watch)) => watch(call),
        _ => Ok(()),
    })
}

/// Anyone can read it, whatever the umask.
pub fn make_dir(dir: &Path) -> io::Result<()> {
    announce(DiskCall::MakeDir(dir))?;
    fs::create_dir(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(0o755))
}

/// The file gets this mode, whatever the umask.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<File> {
    announce(DiskCall::Write(path, bytes))?;
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(mode)
        .open(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(bytes).map(|()| file)
}

/// `file` is open on `path`.
pub fn sync(file: &File, path: &Path) -> io::Result<()> {
    announce(DiskCall::Sync(path))?;
    file.sync_all()
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    announce(DiskCall::Rename(from, to))?;
    fs::rename(from, to)
}

pub fn remove(path: &Path) -> io::Result<()> {
    announce(DiskCall::Remove(path))?;
    fs::remove_file(path)
}
