//! The simulated host. It stands below the driver layer and answers as sysfs, NVML and
//! `sriov-manage` do, taking the strictest reading wherever NVIDIA's behaviour is not known.
//!
//! The simulator shares no rule with the planner, so that a mistake in one is caught by the other.
//!
//! Start at [`SimState`], which describes a host. `SimHost::create` or `SimHost::in_memory` makes a
//! host of it, and `SimHost::host` gives the `Host` that the rest of vgpuctl works on. Reads are
//! answered in `sysfs`, writes in `sysfs_write`, NVML calls in `nvml` and commands in `programs`.

mod cards;
mod clock;
mod containers;
mod device_nodes;
mod driver;

mod fabric;
mod faults;
mod guest_files;
mod guests;
mod health;
mod lookup;
mod nvml;
mod programs;
mod setup;
mod snapshot;
mod state;
mod storage;
mod sysfs;
mod sysfs_write;
#[cfg(test)]
mod tests;
mod validation;
mod xe;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use faults::SimDriverError;
use storage::SimStateFile;
use vgpuctl_core::model::{PciAddress, Problem};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::{Host, HungPrograms};

pub use cards::{CARD_MODELS, PLAIN_VF_MODEL, SimCardModel, SimMigProfile, SimVgpuType};
pub use faults::{FaultEffect, InjectedFault, SimDriverOperation};
pub use guest_files::GuestDeviceNaming;
pub use health::SimGpuFailure;
pub use setup::NvidiaDrmState;
pub use snapshot::{capture_card_alone, snapshot};
pub use state::{DriverBranch, SimDriverInterface, SimProcess, SimState, SimWorkload};
pub use xe::XeKernel;

/// The clock jumps this far when a call hangs, which is past any deadline.
const HANG_TIME: Duration = Duration::from_secs(2 * 3600);

/// A handle to a simulated host. Its clones refer to the same host.
#[derive(Clone)]
pub struct SimHost(Arc<SharedSimHost>);

/// The root directory and the runtime that all handles to one simulated host share.
struct SharedSimHost {
    root: HostRoot,
    runtime: Mutex<SimHostRuntime>,
}

/// The state of a simulated host, with what only this process knows of it.
struct SimHostRuntime {
    state: SimState,
    /// A host that lives only in memory has no file.
    storage: Option<SimStateFile>,
    /// Simulated time passes only while somebody waits.
    clock: Duration,
    /// This process has this many NVML sessions open.
    nvml_clients: usize,
    call_hook: Option<BeforeSimCallHook>,
    clock_hook: Option<SimClockHook>,
}

/// A hook that runs before every call to the simulated kernel or driver. If the hook returns true,
/// the caller dies there.
pub type BeforeSimCallHook = Box<dyn FnMut(&mut SimState) -> bool + Send>;

/// A hook that gets the steady time whenever the time of day is read.
pub type SimClockHook = Arc<dyn Fn(Duration) + Send + Sync>;

impl SimHost {
    fn new(dir: &Path, state: SimState, storage: Option<SimStateFile>) -> Self {
        let runtime = SimHostRuntime {
            state,
            storage,
            clock: Duration::ZERO,
            nvml_clients: 0,
            call_hook: None,
            clock_hook: None,
        };
        Self(Arc::new(SharedSimHost {
            root: HostRoot::new(dir),
            runtime: Mutex::new(runtime),
        }))
    }

    pub fn create(dir: &Path, state: SimState) -> Result<Self, Problem> {
        let storage = SimStateFile::create(&HostRoot::new(dir), &state)?;
        Ok(Self::new(dir, state, Some(storage)))
    }

    pub fn open(dir: &Path) -> Result<Self, Problem> {
        let (storage, state) = SimStateFile::open(&HostRoot::new(dir))?;
        Ok(Self::new(dir, state, Some(storage)))
    }

    /// Makes a host whose state is not stored. Only ordinary files go to `dir`.
    pub fn in_memory(dir: &Path, state: SimState) -> Self {
        Self::new(dir, state, None)
    }

    pub fn set_call_hook(&self, hook: Option<BeforeSimCallHook>) {
        self.lock().call_hook = hook;
    }

    pub fn set_clock_hook(&self, hook: Option<SimClockHook>) {
        self.lock().clock_hook = hook;
    }

    pub fn host(&self) -> Host {
        let sim = Arc::new(self.clone());
        Host {
            root: self.0.root.clone(),
            kernel: sim.clone(),
            nvml: sim.clone(),
            programs: sim,
            uses_worker_processes: false,
            hung_programs: HungPrograms::default(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, SimHostRuntime> {
        self.0
            .runtime
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn view<T>(&self, read: impl FnOnce(&SimState) -> T) -> T {
        let runtime = &mut *self.lock();
        if let Some(storage) = &mut runtime.storage {
            storage.refresh(&mut runtime.state);
        }
        read(&runtime.state)
    }

    /// Edits the state. Other processes on the same host see the change whole or not at all.
    pub fn change<T>(&self, edit: impl FnOnce(&mut SimState) -> T) -> Result<T, Problem> {
        let SimHostRuntime { state, storage, .. } = &mut *self.lock();
        match storage {
            Some(storage) => storage.transact(state, edit),
            None => Ok(edit(state)),
        }
    }

    /// Returns a count that grows whenever another process has changed the host.
    pub fn external_change_count(&self) -> u64 {
        self.lock()
            .storage
            .as_ref()
            .map_or(0, SimStateFile::outside_changes)
    }

    fn run_call_hook(&self) {
        let mut guard = self.lock();
        let SimHostRuntime {
            state, call_hook, ..
        } = &mut *guard;
        if call_hook.as_mut().is_some_and(|hook| hook(state)) {
            drop(guard);
            std::panic::resume_unwind(Box::new("killed"));
        }
    }

    /// Runs an operation that changes a GPU, unless a fault gets in its way.
    fn run_operation<T, E>(
        &self,
        gpu: PciAddress,
        operation: SimDriverOperation,
        edit: impl FnOnce(&mut SimState) -> Result<T, SimDriverError<E>>,
    ) -> Result<T, SimDriverError<E>> {
        self.run_call_hook();
        let has_faults = self.view(|state| !state.faults.is_empty());
        let effect = if has_faults {
            self.change(|state| state.take_fault(gpu, operation))
                .unwrap_or(Some(FaultEffect::Fail))
        } else {
            None
        };
        match effect {
            Some(FaultEffect::Fail) => return Err(SimDriverError::Failed),
            Some(FaultEffect::Ignore) => return Err(SimDriverError::Ignored),
            Some(FaultEffect::Delay(duration)) => std::thread::sleep(duration),
            Some(FaultEffect::Kill) => {
                _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL)
            }
            Some(FaultEffect::Hang) | None => {}
        }
        let result = self.change(|state| {
            let target = state.gpus.get(&gpu);
            let result = if effect == Some(FaultEffect::Hang)
                || target.is_some_and(|gpu| gpu.hung.is_some())
            {
                Err(SimDriverError::Hung)
            } else if target.is_some_and(|gpu| gpu.breakage == Some(SimGpuFailure::OffTheBus)) {
                Err(SimDriverError::Failed)
            } else {
                edit(state)
            };
            if matches!(result, Err(SimDriverError::Hung))
                && let Some(gpu) = state.gpus.get_mut(&gpu)
            {
                gpu.hung.get_or_insert(operation);
            }
            result
        });
        let result = result.unwrap_or(Err(SimDriverError::Failed));
        if matches!(result, Err(SimDriverError::Hung)) {
            self.hang();
        }
        result
    }

    fn hang(&self) {
        self.lock().clock += HANG_TIME;
    }
}
