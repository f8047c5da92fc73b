//! A disk that can fill up, and that keeps through a power cut only what POSIX promises.
//!
//! The files are real. The disk records which inodes each name has had since its directory was last synced, and
//! puts one of those back at a power cut.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use fastrand::Rng;
use nix::errno::Errno;
use vgpuctl_host::disk::DiskCall;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DiskVolume {
    Etc,
    Var,
    Run,
}

struct SimulatedInode {
    bytes: Vec<u8>,
    is_synced: bool,
}

#[derive(Default)]
pub struct SimulatedDisk {
    root: PathBuf,
    pub full_volumes: Vec<DiskVolume>,
    /// The disk reports that a file is synced, and does not sync it.
    pub ignores_sync: bool,
    inodes: Vec<SimulatedInode>,
    /// Each name has had these inodes, the one that is on the disk first. `None` stands for no file.
    inodes_by_name: BTreeMap<PathBuf, Vec<Option<usize>>>,
    unsynced_dirs: BTreeSet<PathBuf>,
}

impl SimulatedDisk {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            ..Self::default()
        }
    }

    fn volume(&self, path: &Path) -> DiskVolume {
        if path.starts_with(self.root.join("run")) {
            DiskVolume::Run
        } else if path.starts_with(self.root.join("var")) {
            DiskVolume::Var
        } else {
            DiskVolume::Etc
        }
    }

    fn add_inode(&mut self, bytes: Vec<u8>, is_synced: bool) -> usize {
        self.inodes.push(SimulatedInode { bytes, is_synced });
        self.inodes.len() - 1
    }

    fn current_inode(&mut self, path: &Path) -> Option<usize> {
        if !self.inodes_by_name.contains_key(path) {
            let old = fs::read(path).ok().map(|bytes| self.add_inode(bytes, true));
            self.inodes_by_name.insert(path.to_owned(), vec![old]);
        }
        *self.inodes_by_name[path].last().unwrap()
    }

    fn link(&mut self, path: &Path, inode: Option<usize>) {
        self.current_inode(path);
        self.inodes_by_name.get_mut(path).unwrap().push(inode);
    }

    /// Records a call that vgpuctl is about to make, or fails it if its volume is full.
    pub fn intercept(&mut self, call: DiskCall<'_>) -> io::Result<()> {
        match call {
            DiskCall::MakeDir(path) | DiskCall::Write(path, _)
                if self.full_volumes.contains(&self.volume(path)) =>
            {
                return Err(Errno::ENOSPC.into());
            }
            DiskCall::MakeDir(path)
            | DiskCall::Write(path, _)
            | DiskCall::Rename(path, _)
            | DiskCall::Remove(path)
                if self.volume(path) == DiskVolume::Run => {}
            DiskCall::MakeDir(path) => {
                self.unsynced_dirs.insert(path.to_owned());
            }
            DiskCall::Write(path, bytes) => match self.current_inode(path) {
                Some(old) => {
                    self.inodes[old] = SimulatedInode {
                        bytes: bytes.to_vec(),
                        is_synced: false,
                    }
                }
                None => {
                    let new = self.add_inode(bytes.to_vec(), false);
                    self.link(path, Some(new));
                }
            },
            DiskCall::Rename(from, to) => {
                let moved = self.current_inode(from);
                self.link(to, moved);
                self.link(from, None);
            }
            DiskCall::Remove(path) if path.exists() => self.link(path, None),
            DiskCall::Remove(_) => {}
            DiskCall::Sync(dir) if dir.is_dir() => {
                self.unsynced_dirs.retain(|new| new.parent() != Some(dir));
                for (name, inodes) in &mut self.inodes_by_name {
                    if name.parent() == Some(dir) {
                        inodes.drain(..inodes.len() - 1);
                    }
                }
            }
            DiskCall::Sync(file) if self.ignores_sync || self.volume(file) == DiskVolume::Run => {}
            DiskCall::Sync(file) => {
                if let Some(index) = self.current_inode(file) {
                    self.inodes[index].is_synced = true;
                }
            }
        }
        Ok(())
    }

    /// Makes every pending change durable, as the kernel does by itself after a while.
    pub fn write_back(&mut self) {
        self.inodes.clear();
        self.inodes_by_name.clear();
        self.unsynced_dirs.clear();
    }

    /// Cuts the power, and returns the files that are left with less than was written to them.
    pub fn lose_power(&mut self, rng: &mut Rng) -> Vec<PathBuf> {
        let mut torn = Vec::new();
        for (path, inodes) in &self.inodes_by_name {
            let Some(SimulatedInode { bytes, is_synced }) =
                rng.choice(inodes).unwrap().map(|index| &self.inodes[index])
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
            if kept < bytes.len() {
                torn.push(path.clone());
            }
        }
        for dir in &self.unsynced_dirs {
            if rng.bool() {
                _ = fs::remove_dir_all(dir);
            }
        }
        self.write_back();
        torn
    }
}
