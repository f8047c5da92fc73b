//! A disk that can fill up, and that keeps through a power cut only what POSIX promises.
//!
//! The files are real. This notes what each name has stood for since its directory was last synced, and
//! puts one of those back when the power goes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use fastrand::Rng;
use nix::errno::Errno;
use vgpuctl_host::disk::DiskCall;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Volume {
    Etc,
    Var,
    Run,
}

struct Inode {
    bytes: Vec<u8>,
    is_synced: bool,
}

#[derive(Default)]
pub struct Disk {
    root: PathBuf,
    pub full: Vec<Volume>,
    /// Says that a file is synced, and does not sync it.
    pub lies: bool,
    inodes: Vec<Inode>,
    /// The inodes that each name has had, the one on the platter first. `None` is no file.
    names: BTreeMap<PathBuf, Vec<Option<usize>>>,
    new_dirs: BTreeSet<PathBuf>,
}

impl Disk {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            ..Self::default()
        }
    }

    fn volume(&self, path: &Path) -> Volume {
        match () {
            () if path.starts_with(self.root.join("run")) => Volume::Run,
            () if path.starts_with(self.root.join("var")) => Volume::Var,
            () => Volume::Etc,
        }
    }

    fn add(&mut self, bytes: Vec<u8>, is_synced: bool) -> usize {
        self.inodes.push(Inode { bytes, is_synced });
        self.inodes.len() - 1
    }

    fn current(&mut self, path: &Path) -> Option<usize> {
        if !self.names.contains_key(path) {
            let old = fs::read(path).ok().map(|bytes| self.add(bytes, true));
            self.names.insert(path.to_owned(), vec![old]);
        }
        *self.names[path].last().unwrap()
    }

    fn link(&mut self, path: &Path, inode: Option<usize>) {
        self.current(path);
        self.names.get_mut(path).unwrap().push(inode);
    }

    pub fn call(&mut self, call: DiskCall<'_>) -> io::Result<()> {
        match call {
            DiskCall::MakeDir(path) | DiskCall::Write(path, _)
                if self.full.contains(&self.volume(path)) =>
            {
                return Err(Errno::ENOSPC.into());
            }
            DiskCall::MakeDir(path)
            | DiskCall::Write(path, _)
            | DiskCall::Rename(path, _)
            | DiskCall::Remove(path)
                if self.volume(path) == Volume::Run => {}
            DiskCall::MakeDir(path) => drop(self.new_dirs.insert(path.to_owned())),
            DiskCall::Write(path, bytes) => match self.current(path) {
                Some(old) => {
                    self.inodes[old] = Inode {
                        bytes: bytes.to_vec(),
                        is_synced: false,
                    }
                }
                None => {
                    let new = self.add(bytes.to_vec(), false);
                    self.link(path, Some(new));
                }
            },
            DiskCall::Rename(from, to) => {
                let moved = self.current(from);
                self.link(to, moved);
                self.link(from, None);
            }
            DiskCall::Remove(path) if path.exists() => self.link(path, None),
            DiskCall::Remove(_) => {}
            DiskCall::Sync(dir) if dir.is_dir() => {
                self.new_dirs.retain(|new| new.parent() != Some(dir));
                for (_, inodes) in self
                    .names
                    .iter_mut()
                    .filter(|(name, _)| name.parent() == Some(dir))
                {
                    inodes.drain(..inodes.len() - 1);
                }
            }
            DiskCall::Sync(file) if self.lies || self.volume(file) == Volume::Run => {}
            DiskCall::Sync(file) => self
                .current(file)
                .into_iter()
                .for_each(|at| self.inodes[at].is_synced = true),
        }
        Ok(())
    }

    /// The kernel has got round to all of it by itself.
    pub fn write_back(&mut self) {
        (self.inodes, self.names, self.new_dirs) = Default::default();
    }

    /// Gives the files that are left with less than was written to them.
    pub fn lose_power(&mut self, rng: &mut Rng) -> Vec<PathBuf> {
        let mut torn = Vec::new();
        for (path, inodes) in &self.names {
            let Some(Inode { bytes, is_synced }) =
                rng.choice(inodes).unwrap().map(|at| &self.inodes[at])
            else {
                _ = fs::remove_file(path);
                continue;
            };
            let kept = if *is_synced {
                bytes.len()
            } else {
                rng.usize(0..=bytes.len())
            };
            fs::write(path, &bytes[..kept]).unwrap();
            torn.extend((kept < bytes.len()).then(|| path.clone()));
        }
        self.new_dirs
            .iter()
            .filter(|_| rng.bool())
            .for_each(|dir| drop(fs::remove_dir_all(dir)));
        self.write_back();
        torn
    }
}
