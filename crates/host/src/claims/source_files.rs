//! Reads the files of claim sources, and can tell cheaply afterwards whether any of them has
//! changed.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Host, files};

/// A file that was changed this lately can change again without its times showing it.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(2);

/// The facts that tell a directory from the one that a mount covers, across a boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryIdentity {
    pub inode: u64,
    /// The time of the directory's creation in nanoseconds, where the file system keeps one.
    pub created: Option<u64>,
    /// The number of the path's last components that are on the directory's own file system.
    pub depth_in_file_system: usize,
}

/// The metadata that changes when a file is edited or replaced.
#[derive(PartialEq)]
struct FileStamp {
    device: u64,
    inode: u64,
    size: u64,
    changed: SystemTime,
}

impl FileStamp {
    fn of(path: &Path) -> Result<Self, io::ErrorKind> {
        let metadata = fs::metadata(path).map_err(|error| error.kind())?;
        let since_epoch = Duration::new(metadata.ctime().unsigned_abs(), 0)
            .saturating_add(Duration::from_nanos(metadata.ctime_nsec().unsigned_abs()));
        let changed = SystemTime::UNIX_EPOCH
            .checked_add(since_epoch)
            .ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            changed,
        })
    }
}

/// The files and directories that one reading of the sources has used.
pub struct ClaimFileReader {
    pub host: Host,
    stamps: Vec<(PathBuf, Result<FileStamp, io::ErrorKind>)>,
    listings: Vec<(PathBuf, Option<Vec<PathBuf>>)>,
    identities: Vec<(String, Option<DirectoryIdentity>)>,
    began: SystemTime,
}

impl ClaimFileReader {
    pub fn new(host: &Host) -> Self {
        Self {
            host: host.clone(),
            stamps: Vec::new(),
            listings: Vec::new(),
            identities: Vec::new(),
            began: SystemTime::now(),
        }
    }

    /// Gives the entries of a directory in name order. One that does not exist has none.
    pub(super) fn list(&mut self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        let listed = files::list(directory);
        self.listings
            .push((directory.to_owned(), listed.as_ref().ok().cloned()));
        listed
    }

    pub(super) fn read_text(&mut self, path: &Path, limit: u64) -> io::Result<String> {
        self.stamps.push((path.to_owned(), FileStamp::of(path)));
        let bytes = files::read(path, limit)?;
        Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
    }

    /// Opens a file of which only the start is needed.
    pub(super) fn open(&mut self, path: &Path) -> io::Result<File> {
        self.stamps.push((path.to_owned(), FileStamp::of(path)));
        let file = files::open(path)?;
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("it is not a regular file"))
        }
    }

    /// Gives a directory's identity, or `None` if it does not exist or cannot be reached.
    pub fn identify(&mut self, directory: &str) -> Option<DirectoryIdentity> {
        let identity = self.current_identity(directory);
        self.identities
            .push((directory.to_owned(), identity.clone()));
        identity
    }

    fn current_identity(&self, directory: &str) -> Option<DirectoryIdentity> {
        let root = &self.host.root;
        let metadata = fs::metadata(root.path(directory))
            .ok()
            .filter(Metadata::is_dir)?;
        let is_on_same_file_system = |ancestor: &&Path| {
            fs::metadata(root.path(&ancestor.to_string_lossy()))
                .is_ok_and(|other| other.dev() == metadata.dev())
        };
        let created = metadata
            .created()
            .ok()
            .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Some(DirectoryIdentity {
            inode: metadata.ino(),
            created: created.and_then(|time| u64::try_from(time.as_nanos()).ok()),
            depth_in_file_system: Path::new(directory)
                .ancestors()
                .take_while(is_on_same_file_system)
                .count(),
        })
    }

    /// Says whether reading the sources again is sure to give the same result. It opens no file.
    pub fn is_unchanged(&self) -> bool {
        let was_settled = |stamp: &FileStamp| {
            self.began
                .duration_since(stamp.changed)
                .is_ok_and(|age| age > TIMESTAMP_RESOLUTION)
        };
        self.identities
            .iter()
            .all(|(directory, identity)| self.current_identity(directory) == *identity)
            && self
                .listings
                .iter()
                .all(|(directory, entries)| files::list(directory).ok() == *entries)
            && self
                .stamps
                .iter()
                .all(|(path, stamp)| stamp.iter().all(was_settled) && FileStamp::of(path) == *stamp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_of_old_files_stands_until_one_is_added_or_edited() {
        for changed in ["/guests/old.xml", "/guests/new.xml"] {
            let scratch = tempfile::tempdir().unwrap();
            let host = Host::linux(scratch.path());
            fs::create_dir(host.root.path("/guests")).unwrap();
            fs::write(host.root.path("/guests/old.xml"), "one").unwrap();
            let mut files = ClaimFileReader::new(&host);
            for path in files.list(&host.root.path("/guests")).unwrap() {
                files.read_text(&path, 100).unwrap();
            }
            files.began = fs::metadata(host.root.path("/guests/old.xml"))
                .unwrap()
                .modified()
                .unwrap();
            assert!(!files.is_unchanged());

            files.began += TIMESTAMP_RESOLUTION * 2;
            assert!(files.is_unchanged());
            fs::write(host.root.path(changed), "another").unwrap();
            assert!(!files.is_unchanged(), "{changed}");
        }
    }
}
