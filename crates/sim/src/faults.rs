//! Failures that can be asked for.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::PciAddress;

use crate::state::SimState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum DriverOperation {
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
    /// Reports success, and does nothing.
    Ignore,
    /// Never returns, and takes the GPU with it.
    Hang,
    /// Takes this much real time.
    Delay(Duration),
    /// The calling process gets SIGKILL.
    Kill,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InjectedFault {
    pub effect: FaultEffect,
    /// `None` is every operation that changes something.
    pub operation: Option<DriverOperation>,
    pub gpu: Option<PciAddress>,
    /// How many matching operations go through first.
    pub after: u32,
    /// How often it strikes. `None` is until it is cleared.
    pub times: Option<u32>,
}

/// Why an operation had no effect.
pub(super) enum Stop<E> {
    /// The driver's own answer.
    Refused(E),
    Failed,
    Ignored,
    Hung,
}

impl SimState {
    pub(super) fn take_fault(
        &mut self,
        gpu: PciAddress,
        operation: DriverOperation,
    ) -> Option<FaultEffect> {
        let mut effect = None;
        for fault in &mut self.faults {
            let matches = fault
                .operation
                .map_or(operation != DriverOperation::Query, |own| own == operation);
            if !matches || fault.gpu.is_some_and(|own| own != gpu) {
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
        (
            self.iommu,
            self.nvml_broken,
            self.manager_down,
            self.stranding_runs,
        ) = (true, false, false, 0);
        (
            self.wrong_driver,
            self.sriov_off,
            self.mdevctl_absent,
            self.mps_broken,
        ) = Default::default();
        self.swap_driver("nouveau", "nvidia");
        self.pass_time(Duration::MAX);
        self.gpus.values_mut().for_each(|gpu| gpu.hung = None);
    }

    pub fn swap_driver(&mut self, old: &str, new: &str) {
        let bound = self
            .gpus
            .values_mut()
            .filter(|gpu| gpu.driver.as_deref() == Some(old));
        bound.for_each(|gpu| gpu.driver = Some(new.to_owned()));
    }

    /// The module is gone, with all it held, and comes back after `delay`.
    pub fn delay_driver(&mut self, delay: Duration) {
        self.lose_driver_state();
        self.driver_in = delay;
        for gpu in self
            .gpus
            .values_mut()
            .filter(|gpu| !delay.is_zero() && gpu.driver.as_deref() == Some("nvidia"))
        {
            gpu.driver = None;
        }
    }
}
