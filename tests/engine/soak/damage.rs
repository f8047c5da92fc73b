//! What can happen to a stored file.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::files;

const PAGE: usize = 4096;
const DIRS: [&str; 4] = [
    "/var/lib/vgpuctl",
    "/run/vgpuctl",
    "/run/cdi",
    "/etc/mdevctl.d",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    Delete,
    Empty,
    CutShort,
    /// The number is taken modulo the file's pages.
    ZeroPage(usize),
    PutOlderBack,
}

pub type Contents = BTreeMap<PathBuf, Vec<u8>>;

fn collect(path: &Path, found: &mut Contents) {
    let name: String = files::name_as(path).unwrap();
    if path.is_dir() {
        files::list(path)
            .unwrap()
            .iter()
            .for_each(|entry| collect(entry, found));
    } else if path.is_file()
        && !name.ends_with(".lock")
        && !name.starts_with('.')
        && !name.contains("corrupt-")
    {
        found.insert(path.to_owned(), fs::read(path).unwrap());
    }
}

/// Gives each file that vgpuctl has stored.
pub fn stored_files(root: &HostRoot) -> Contents {
    let mut found = Contents::new();
    DIRS.iter()
        .for_each(|dir| collect(&root.path(dir), &mut found));
    found
}

impl Damage {
    pub fn any(rng: &mut Rng) -> Self {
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

    pub fn all_for(length: usize) -> impl Iterator<Item = Self> {
        let pages = (0..length.div_ceil(PAGE)).map(Self::ZeroPage);
        [
            Self::Delete,
            Self::Empty,
            Self::CutShort,
            Self::PutOlderBack,
        ]
        .into_iter()
        .chain(pages)
    }

    /// Does nothing if the file is not there, or `older` has no copy to put back.
    pub fn inflict(self, path: &Path, older: &Contents) {
        let Ok(mut bytes) = fs::read(path) else {
            return;
        };
        match self {
            Self::Delete => return fs::remove_file(path).unwrap(),
            Self::Empty => bytes.clear(),
            Self::CutShort => bytes.truncate(bytes.len() / 2),
            Self::ZeroPage(page) => {
                let pages = bytes.len().div_ceil(PAGE).max(1);
                bytes
                    .chunks_mut(PAGE)
                    .nth(page % pages)
                    .into_iter()
                    .for_each(|page| page.fill(0));
            }
            Self::PutOlderBack => bytes = older.get(path).cloned().unwrap_or(bytes),
        }
        // A new inode shows the change even within one tick of the file system's clock.
        let temporary = path.with_extension("damaged");
        fs::write(&temporary, bytes).unwrap();
        fs::rename(temporary, path).unwrap();
    }

    /// Damages one of the stored files, and gives its path. `older` then has them as they were.
    pub fn inflict_on_any(
        self,
        root: &HostRoot,
        pick: usize,
        older: &mut Contents,
    ) -> Option<PathBuf> {
        let mut stored = stored_files(root);
        stored.retain(|path, _| !path.starts_with(root.path("/etc")));
        let path = stored.keys().nth(pick.checked_rem(stored.len())?)?.clone();
        self.inflict(&path, older);
        *older = stored;
        Some(path)
    }
}
