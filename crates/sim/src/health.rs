//! Xids, what they do to a simulated GPU, and the simulated `nvidia-smi` that resets it.

use std::io;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::PciAddress;
use vgpuctl_host::ProgramOutput;

use crate::faults::SimDriverError;
use crate::programs::output;
use crate::setup::NvidiaDrmState;
use crate::state::{DriverBranch, MAX_LOG_LINES, SimState};
use crate::{SimDriverOperation, SimHost};

/// NVIDIA's catalogue asks for a reset after each of these.
const RESET_XIDS: [u32; 16] = [
    46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158,
];
const OFF_THE_BUS_XID: u32 = 79;
const RECOVERY_ACTIONS: [&str; 5] = [
    "None",
    "GPU Reset Required",
    "Node Reboot Required",
    "Drain P2P",
    "Drain and Reset",
];

/// A way in which a GPU is broken. No guest starts on a broken GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SimGpuFailure {
    UntilReset,
    UntilReboot,
    /// The GPU also answers neither NVML nor a write, until a reboot.
    OffTheBus,
}

impl SimState {
    /// Logs an Xid, for the MIG instance with this id or for the whole GPU. Real drivers follow
    /// only some Xids with a recovery action, so the simulated one follows none.
    pub fn report_xid(&mut self, gpu: PciAddress, instance: Option<u32>, code: u32) {
        self.log_xid(gpu, instance, &format!("{code}, simulated"));
        if code == OFF_THE_BUS_XID {
            self.break_gpu(gpu, SimGpuFailure::OffTheBus);
        } else if RESET_XIDS.contains(&code) {
            self.break_gpu(gpu, SimGpuFailure::UntilReset);
        }
    }

    /// Drivers before the 565 branch have no recovery action, so they neither log it nor tell NVML.
    pub fn set_recovery_action(&mut self, address: PciAddress, action: u32) {
        let Some(gpu) = self.gpus.get_mut(&address) else {
            return;
        };
        let old = std::mem::replace(&mut gpu.recovery_action, action);
        let name = |action: u32| RECOVERY_ACTIONS.get(action as usize).unwrap_or(&"Unknown");
        let text = format!(
            "GPU recovery action changed from {old:#x} ({}) to {action:#x} ({})",
            name(old),
            name(action)
        );
        if self.branch >= DriverBranch::R570 {
            self.log_xid(address, None, &format!("154, {text}"));
        }
        match action {
            1 | 4 => self.break_gpu(address, SimGpuFailure::UntilReset),
            2 => self.break_gpu(address, SimGpuFailure::UntilReboot),
            _ => {}
        }
    }

    pub fn break_gpu(&mut self, address: PciAddress, breakage: SimGpuFailure) {
        if let Some(gpu) = self.gpus.get_mut(&address) {
            gpu.breakage = gpu.breakage.max(Some(breakage));
        }
    }

    fn log_xid(&mut self, gpu: PciAddress, instance: Option<u32>, text: &str) {
        let (domain, bus, slot, _) = gpu.parts();
        let part = instance
            .map(|id| format!(" GPU-I:{id:02}"))
            .unwrap_or_default();
        let next = self
            .kernel_log
            .last()
            .map_or(0, |(sequence, _)| sequence.saturating_add(1));
        self.kernel_log
            .drain(..self.kernel_log.len().saturating_sub(MAX_LOG_LINES));
        self.kernel_log.push((
            next,
            format!("NVRM: Xid (PCI:{domain:04x}:{bus:02x}:{slot:02x}{part}): {text}"),
        ));
    }

    /// Resets a GPU. Whether a real `nvidia-smi -r` works beside VFs or idle vGPUs is not known, so
    /// the simulated one does not.
    fn reset_gpu(
        &mut self,
        address: PciAddress,
        own_clients: usize,
    ) -> Result<(), SimDriverError<&'static str>> {
        let Some(gpu) = self.gpus.get(&address).filter(|gpu| gpu.is_on_nvidia()) else {
            return Err(SimDriverError::Refused("No devices were found"));
        };
        if own_clients > 0
            || self.is_open(address)
            || gpu.persistence_mode
            || self.setup.nvidia_drm != NvidiaDrmState::Absent
        {
            return Err(SimDriverError::Refused("In use by another client"));
        }
        if gpu.vfs.is_some() || !gpu.vgpus.is_empty() || self.setup.no_gpu_reset {
            return Err(SimDriverError::Refused("Not Supported"));
        }
        if gpu.breakage > Some(SimGpuFailure::UntilReset) {
            return Err(SimDriverError::Failed);
        }
        self.record_container_harm(address, None, "reset");
        let keeps_mig_mode = self.card(&self.gpus[&address]).keeps_mig_mode;
        if let Some(gpu) = self.gpus.get_mut(&address) {
            gpu.mig_mode = gpu.mig_pending && keeps_mig_mode;
            gpu.mig_pending = gpu.mig_mode;
            gpu.instances.clear();
            gpu.reset_vgpu_modes();
            gpu.breakage = None;
            gpu.recovery_action = 0;
        }
        self.log_change(format!("{address}: nvidia-smi -r"));
        Ok(())
    }
}

impl SimHost {
    pub(super) fn nvidia_smi(&self, arguments: &[&str]) -> io::Result<ProgramOutput> {
        let refusal = |text: &str| output(false, format!("{text}\n"));
        let [options @ .., "-i", address] = arguments else {
            return refusal("Invalid combination of arguments");
        };
        let address: PciAddress = address.parse().map_err(io::Error::other)?;
        let clients = self.lock().nvml_clients;
        let outcome = match options {
            ["-r"] => self.run_operation(address, SimDriverOperation::ResetGpu, |state| {
                state.reset_gpu(address, clients)
            }),
            ["-pm", mode] => {
                let set = |state: &mut SimState| {
                    state.gpus.get_mut(&address)?.persistence_mode = *mode == "1";
                    Some(())
                };
                self.change(set)
                    .ok()
                    .flatten()
                    .ok_or(SimDriverError::Failed)
            }
            _ => Err(SimDriverError::Refused("Invalid combination of arguments")),
        };
        match outcome {
            Ok(()) => output(true, "All done.\n"),
            Err(SimDriverError::Refused(cause)) => refusal(cause),
            // A reset that does nothing cannot be told from one that worked, so none claims success.
            Err(SimDriverError::Failed | SimDriverError::Ignored | SimDriverError::Hung) => {
                refusal("Unknown Error")
            }
        }
    }
}
