//! The simulated host. It stands below the driver layer and answers as sysfs, NVML and
//! `sriov-manage` do, taking the unkind reading wherever NVIDIA's behaviour is not known.
//!
//! It shares no rule with the planner, so that a mistake in one is caught by the other.

mod cards;
mod clock;
mod containers;
mod driver;
mod fabric;
mod faults;
mod guests;
mod health;
mod nodes;
mod nvml;
mod outsiders;
mod platforms;
mod programs;
mod setup;
mod snapshot;
mod soundness;
mod state;
mod storage;
mod sysfs;
mod sysfs_write;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use faults::Stop;
use storage::Storage;
use vgpuctl_core::model::{PciAddress, Problem};
use vgpuctl_core::paths::Root;
use vgpuctl_host::{Host, HungPrograms};

pub use cards::{CardModel, MODELS, SimMigProfile, SimVgpuType};
pub use faults::{DriverOperation, FaultEffect, InjectedFault};
pub use health::Breakage;
pub use platforms::NamedIn;
pub use setup::NvidiaDrm;
pub use snapshot::snapshot;
pub use state::{DriverBranch, DriverInterface, SimProcess, SimState, Work};

/// How far the clock jumps when a call hangs: past any deadline.
const FOREVER: Duration = Duration::from_secs(2 * 3600);

#[derive(Clone)]
pub struct Sim(Arc<Shared>);

struct Shared {
    root: Root,
    inner: Mutex<Inner>,
}

struct Inner {
    state: SimState,
    /// `None` for a host that lives only in memory.
    storage: Option<Storage>,
    /// Simulated time, which passes only while somebody waits.
    clock: Duration,
    /// How many NVML sessions this process has open.
    nvml_clients: usize,
    meddler: Option<CallHook>,
}

/// Runs before every call across a seam. If it returns true, the caller dies there.
pub type CallHook = Box<dyn FnMut(&mut SimState) -> bool + Send>;

impl Sim {
    fn new(dir: &Path, state: SimState, storage: Option<Storage>) -> Self {
        let inner = Inner {
            state,
            storage,
            clock: Duration::ZERO,
            nvml_clients: 0,
            meddler: None,
        };
        Self(Arc::new(Shared {
            root: Root::new(dir),
            inner: Mutex::new(inner),
        }))
    }

    pub fn create(dir: &Path, state: SimState) -> Result<Self, Problem> {
        let storage = Storage::create(&Root::new(dir), &state)?;
        Ok(Self::new(dir, state, Some(storage)))
    }

    pub fn open(dir: &Path) -> Result<Self, Problem> {
        let (storage, state) = Storage::open(&Root::new(dir))?;
        Ok(Self::new(dir, state, Some(storage)))
    }

    /// Only ordinary files go to `dir`.
    pub fn in_memory(dir: &Path, state: SimState) -> Self {
        Self::new(dir, state, None)
    }

    pub fn meddle(&self, meddler: Option<CallHook>) {
        self.lock().meddler = meddler;
    }

    pub fn host(&self) -> Host {
        let seam = Arc::new(self.clone());
        Host {
            root: self.0.root.clone(),
            kernel: seam.clone(),
            nvml: seam.clone(),
            programs: seam,
            isolated: false,

            hung_programs: HungPrograms::default(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn view<T>(&self, look: impl FnOnce(&SimState) -> T) -> T {
        let inner = &mut *self.lock();
        inner
            .storage
            .iter_mut()
            .for_each(|storage| storage.refresh(&mut inner.state));
        look(&inner.state)
    }

    /// Other processes on the same simulated host see the change whole or not at all.
    pub fn change<T>(&self, edit: impl FnOnce(&mut SimState) -> T) -> Result<T, Problem> {
        let Inner { state, storage, .. } = &mut *self.lock();
        match storage {
            Some(storage) => storage.transact(state, edit),
            None => Ok(edit(state)),
        }
    }

    /// Grows whenever another process has changed the host.
    pub fn outside_changes(&self) -> u64 {
        self.lock()
            .storage
            .as_ref()
            .map_or(0, Storage::outside_changes)
    }

    fn enter(&self) {
        let mut guard = self.lock();
        let Inner { state, meddler, .. } = &mut *guard;
        if meddler.as_mut().is_some_and(|meddle| meddle(state)) {
            drop(guard);
            std::panic::resume_unwind(Box::new("killed"));
        }
    }

    /// A call that changes a GPU, unless a fault gets in its way.
    fn act<T, E>(
        &self,
        gpu: PciAddress,
        operation: DriverOperation,
        edit: impl FnOnce(&mut SimState) -> Result<T, Stop<E>>,
    ) -> Result<T, Stop<E>> {
        self.enter();
        let faulty = self.view(|state| !state.faults.is_empty());
        let effect = if faulty {
            self.change(|state| state.take_fault(gpu, operation))
                .unwrap_or(Some(FaultEffect::Fail))
        } else {
            None
        };
        match effect {
            Some(FaultEffect::Fail) => return Err(Stop::Failed),
            Some(FaultEffect::Ignore) => return Err(Stop::Ignored),
            Some(FaultEffect::Delay(duration)) => std::thread::sleep(duration),
            Some(FaultEffect::Kill) => {
                _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL)
            }
            Some(FaultEffect::Hang) | None => {}
        }
        let result = self.change(|state| {
            let hangs = effect == Some(FaultEffect::Hang)
                || state.gpus.get(&gpu).is_some_and(|gpu| gpu.hung.is_some());
            let is_off_the_bus = state
                .gpus
                .get(&gpu)
                .is_some_and(|gpu| gpu.breakage == Some(Breakage::OffTheBus));
            let result = if hangs {
                Err(Stop::Hung)
            } else if is_off_the_bus {
                Err(Stop::Failed)
            } else {
                edit(state)
            };
            if let (Err(Stop::Hung), Some(gpu)) = (&result, state.gpus.get_mut(&gpu)) {
                gpu.hung.get_or_insert(operation);
            }
            result
        });
        let result = result.unwrap_or(Err(Stop::Failed));
        if matches!(result, Err(Stop::Hung)) {
            self.hang();
        }
        result
    }

    fn hang(&self) {
        self.lock().clock += FOREVER;
    }
}
