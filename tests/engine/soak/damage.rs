//! The ways in which the soak damages a file that vgpuctl has stored.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::files;

const PAGE_BYTES: usize = 4096;
const STORED_DIRS: [&str; 4] = [
    "/var/lib/vgpuctl",
    "/run/vgpuctl",
    "/run/cdi",
    "/etc/mdevctl.d",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileDamage {
    Delete,
    Empty,
    CutShort,
    /// The number is taken modulo the file's pages.
    ZeroPage(usize),
    PutOlderBack,
}

pub type StoredFileContents = BTreeMap<PathBuf, Vec<u8>>;

fn read_recursively(path: &Path, contents: &mut StoredFileContents) {
    let name: String = files::name_as(path).unwrap();
    if path.is_dir() {
        for entry in files::list(path).unwrap() {
            read_recursively(&entry, contents);
        }
    } else if path.is_file()
        && !name.ends_with(".lock")
        && !name.starts_with('.')
        && !name.contains("corrupt-")
    {
        contents.insert(path.to_owned(), fs::read(path).unwrap());
    }
}

/// Reads each file that vgpuctl has stored.
pub fn stored_files(root: &HostRoot) -> StoredFileContents {
    let mut contents = StoredFileContents::new();
    for dir in STORED_DIRS {
        read_recursively(&root.path(dir), &mut contents);
    }
    contents
}

impl FileDamage {
    pub fn random(rng: &mut Rng) -> Self {
        let page = Self::ZeroPage(rng.usize(..100));
        rng.choice([
            Self::Delete,
            Self::Empty,
            Self::CutShort,
            page,
            Self::PutOlderBack,
        ])
        .unwrap()
    }

    /// Lists every damage that a file of `length` bytes can take.
    pub fn all_for_length(length: usize) -> impl Iterator<Item = Self> {
        let pages = (0..length.div_ceil(PAGE_BYTES)).map(Self::ZeroPage);
        [
            Self::Delete,
            Self::Empty,
            Self::CutShort,
            Self::PutOlderBack,
        ]
        .into_iter()
        .chain(pages)
    }

    /// Damages the file. Nothing changes if the file is not there, or `older` has no copy to put back.
    pub fn apply(self, path: &Path, older: &StoredFileContents) {
        let Ok(mut bytes) = fs::read(path) else {
            return;
        };
        match self {
            Self::Delete => {
                fs::remove_file(path).unwrap();
                return;
            }
            Self::Empty => bytes.clear(),
            Self::CutShort => bytes.truncate(bytes.len() / 2),
            Self::ZeroPage(page) => {
                let pages = bytes.len().div_ceil(PAGE_BYTES).max(1);
                if let Some(page) = bytes.chunks_mut(PAGE_BYTES).nth(page % pages) {
                    page.fill(0);
                }
            }
            Self::PutOlderBack => bytes = older.get(path).cloned().unwrap_or(bytes),
        }
        // A new inode shows the change even within one tick of the file system's clock.
        let temporary = path.with_extension("damaged");
        fs::write(&temporary, bytes).unwrap();
        fs::rename(temporary, path).unwrap();
    }

    /// Damages one of the stored files, and returns its path. `older` then has the files as they were before.
    pub fn apply_to_picked_file(
        self,
        root: &HostRoot,
        pick: usize,
        older: &mut StoredFileContents,
    ) -> Option<PathBuf> {
        let mut stored = stored_files(root);
        stored.retain(|path, _| !path.starts_with(root.path("/etc")));
        let path = stored.keys().nth(pick.checked_rem(stored.len())?)?.clone();
        self.apply(&path, older);
        *older = stored;
        Some(path)
    }
}
