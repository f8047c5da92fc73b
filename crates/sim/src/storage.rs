//! Keeps a simulated host in a file that several processes use at once.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::Problem;
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::files;

use crate::state::{SimState, invalid};

const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct VersionedSimState<S> {
    version: u32,
    host: S,
}

pub struct SimStateFile {
    path: PathBuf,
    /// The lock file is locked for each change. It holds a count of the changes, so that a reader
    /// can tell cheaply that its copy is current.
    lock: File,
    seen_changes: u64,
    /// This process made this many of the changes.
    own_changes: u64,
}

impl SimStateFile {
    pub fn create(root: &HostRoot, state: &SimState) -> Result<Self, Problem> {
        let dir = root.dir();
        // A config may be put there first. A real root, or an earlier host, must not be written over.
        if let Some(taken) = ["sim", "sys", "proc", "var/lib/vgpuctl"]
            .iter()
            .find(|name| dir.join(name).exists())
        {
            return Err(invalid(
                format!("{} already holds a host: it has {taken}", dir.display()),
                "name a new directory, or delete this one",
            ));
        }
        let cannot_simulate = |cause| {
            invalid(
                format!("this host cannot be simulated: {cause}"),
                "leave that part out of it",
            )
        };
        state.validate().map_err(cannot_simulate)?;
        let path = root.path("/sim/host.json");
        let make = || {
            for dir in [
                "/etc/vgpuctl/config.d",
                "/etc/mdevctl.d/scripts.d/callouts",
                "/etc/mdevctl.d/scripts.d/notifiers",
                "/etc/libvirt/qemu",
            ] {
                fs::create_dir_all(root.path(dir))?;
            }
            let mut storage = Self {
                lock: files::open_lock(&root.path("/sim/lock"), 0o644)?,
                path: path.clone(),
                seen_changes: 0,
                own_changes: 0,
            };
            storage.save(state)?;
            Ok(storage)
        };
        make().map_err(files::write_problem(&path))
    }

    pub fn open(root: &HostRoot) -> Result<(Self, SimState), Problem> {
        let path = root.path("/sim/host.json");
        let lock_path = root.path("/sim/lock");
        if !path.exists() {
            let dir = root.dir().display();
            return Err(invalid(
                format!("{dir} holds no simulated host"),
                format!("make one with `vgpuctl --sim {dir} sim init`"),
            ));
        }
        let open = || {
            let lock = files::open_lock(&lock_path, 0o644).or_else(|_| File::open(&lock_path))?;
            let mut storage = Self {
                path: path.clone(),
                lock,
                seen_changes: 0,
                own_changes: 0,
            };
            let state = storage.load()?;
            Ok((storage, state))
        };
        open().map_err(|error: io::Error| {
            invalid(
                format!("cannot read {}: {error}", path.display()),
                "make a new simulated host",
            )
        })
    }

    fn change_count(&self) -> u64 {
        let mut bytes = [0; 8];
        self.lock
            .read_exact_at(&mut bytes, 0)
            .map_or(0, |()| u64::from_le_bytes(bytes))
    }

    pub fn outside_changes(&self) -> u64 {
        self.change_count().saturating_sub(self.own_changes)
    }

    fn load(&mut self) -> io::Result<SimState> {
        self.seen_changes = self.change_count();
        let bytes = files::read(&self.path, MAX_FILE_BYTES)?;
        let version =
            serde_json::from_slice::<VersionedSimState<serde::de::IgnoredAny>>(&bytes)?.version;
        if version != VERSION {
            return Err(io::Error::other(format!(
                "it has format version {version}, and this vgpuctl reads {VERSION}"
            )));
        }
        let state = serde_json::from_slice::<VersionedSimState<SimState>>(&bytes)?.host;
        state.validate().map_err(io::Error::other)?;
        Ok(state)
    }

    fn save(&mut self, state: &SimState) -> io::Result<()> {
        let temporary = self.path.with_extension("new");
        fs::write(
            &temporary,
            serde_json::to_vec(&VersionedSimState {
                version: VERSION,
                host: state,
            })?,
        )?;
        fs::rename(&temporary, &self.path)?;
        self.seen_changes = self.change_count() + 1;
        self.own_changes += 1;
        self.lock.write_all_at(&self.seen_changes.to_le_bytes(), 0)
    }

    /// Reloads the state if it has changed. If the file has become unreadable the old copy serves,
    /// and the next change reports it.
    pub fn refresh(&mut self, state: &mut SimState) {
        if self.change_count() != self.seen_changes
            && let Ok(current) = self.load()
        {
            *state = current;
        }
    }

    pub fn transact<T>(
        &mut self,
        state: &mut SimState,
        edit: impl FnOnce(&mut SimState) -> T,
    ) -> Result<T, Problem> {
        let locked = || {
            self.lock.lock()?;
            if self.change_count() != self.seen_changes {
                *state = self.load()?;
            }
            let result = edit(state);
            self.save(state).map(|()| result)
        };
        let result: io::Result<T> = locked();
        self.lock
            .unlock()
            .and(result)
            .map_err(files::write_problem(&self.path))
    }
}
