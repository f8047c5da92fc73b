//! The faults that a test or `sim fault` can inject into the simulated driver.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::PciAddress;

use crate::state::SimState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum SimDriverOperation {
    CreateVgpu,
    RemoveVgpu,
    SetParams,
    EnableVfs,
    DisableVfs,
    SetMigMode,
    CreateMigInstance,
    DestroyMigInstance,
    CreateComputeInstance,
    DestroyComputeInstance,
    SetMixedSize,
    SetScheduler,
    Bind,
    Unbind,
    ResetGpu,
    /// Opening NVML
    Query,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultEffect {
    Fail,
    /// The call reports success, and does nothing.
    Ignore,
    /// The call never returns, and the GPU hangs with it.
    Hang,
    /// The call takes this much real time.
    Delay(Duration),
    /// The calling process gets SIGKILL.
    Kill,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InjectedFault {
    pub effect: FaultEffect,
    /// The fault applies to this operation, or if `None` to every one that changes something.
    pub operation: Option<SimDriverOperation>,
    pub gpu: Option<PciAddress>,
    /// This many matching operations go through first.
    pub after: u32,
    /// The fault occurs this often, or if `None` until it is cleared.
    pub times: Option<u32>,
}

/// The reason why an operation on the simulated driver had no effect.
pub enum SimDriverError<E> {
    /// The driver refused the operation with this error.
    Refused(E),
    Failed,
    Ignored,
    Hung,
}

impl SimState {
    pub(super) fn take_fault(
        &mut self,
        gpu: PciAddress,
        operation: SimDriverOperation,
    ) -> Option<FaultEffect> {
        let mut effect = None;
        for fault in &mut self.faults {
            let is_for_operation = fault
                .operation
                .map_or(operation != SimDriverOperation::Query, |target| {
                    target == operation
                });
            if !is_for_operation || fault.gpu.is_some_and(|target| target != gpu) {
                continue;
            }
            if fault.after > 0 {
                fault.after -= 1;
            } else if effect.is_none() {
                effect = Some(fault.effect);
                fault.times = fault.times.map(|times| times.saturating_sub(1));
            }
        }
        self.faults.retain(|fault| fault.times != Some(0));
        effect
    }

    pub fn clear_faults(&mut self) {
        self.faults.clear();
        self.hung_programs.clear();
        self.unreadable_mounts = false;
        self.failing_calls.clear();
        self.iommu = true;
        self.nvml_broken = false;
        self.manager_down = false;
        self.stranding_runs = 0;
        self.wrong_driver = false;
        self.sriov_off = false;
        self.mdevctl_absent = false;
        self.mps_broken = false;
        self.swap_driver("nouveau", "nvidia");
        self.pass_time(Duration::MAX);
        for gpu in self.gpus.values_mut() {
            gpu.hung = None;
        }
    }

    pub fn swap_driver(&mut self, old: &str, new: &str) {
        for gpu in self.gpus.values_mut() {
            if gpu.driver.as_deref() == Some(old) {
                gpu.driver = Some(new.to_owned());
            }
        }
    }

    /// Unloads the `nvidia` module, with all that it held. The module comes back after `delay`.
    pub fn delay_driver(&mut self, delay: Duration) {
        self.lose_driver_state();
        self.driver_in = delay;
        for gpu in self.gpus.values_mut() {
            if !delay.is_zero() && gpu.is_on_nvidia() {
                gpu.driver = None;
            }
        }
    }
}
