//! Xids, what they do to a simulated GPU, and the simulated `nvidia-smi` that resets it.

use std::io;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::PciAddress;
use vgpuctl_host::ProgramOutput;

use crate::faults::Stop;
use crate::setup::NvidiaDrm;
use crate::state::{DriverBranch, MAX_LOG_LINES, SimState};
use crate::{DriverOperation, Sim};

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

/// No guest starts on a GPU that is broken in any of these ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Breakage {
    UntilReset,
    UntilReboot,
    /// The GPU also answers neither NVML nor a write, until a reboot.
    OffTheBus,
}

impl SimState {
    /// The driver logs an Xid, for the MIG instance with this id or for the whole GPU. Real drivers follow only some
    /// Xids with a recovery action, so this one follows none.
    pub fn report_xid(&mut self, gpu: PciAddress, instance: Option<u32>, code: u32) {
        self.log_xid(gpu, instance, &format!("{code}, simulated"));
        if code == OFF_THE_BUS_XID {
            self.break_gpu(gpu, Breakage::OffTheBus);
        } else if RESET_XIDS.contains(&code) {
            self.break_gpu(gpu, Breakage::UntilReset);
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
            1 | 4 => self.break_gpu(address, Breakage::UntilReset),
            2 => self.break_gpu(address, Breakage::UntilReboot),
            _ => {}
        }
    }

    pub fn break_gpu(&mut self, address: PciAddress, breakage: Breakage) {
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

    /// Whether a real `nvidia-smi -r` works beside VFs or idle vGPUs is not known, so this one does not.
    fn reset_gpu(
        &mut self,
        address: PciAddress,
        own_clients: usize,
    ) -> Result<(), Stop<&'static str>> {
        let Some(gpu) = self
            .gpus
            .get(&address)
            .filter(|gpu| gpu.driver.as_deref() == Some("nvidia"))
        else {
            return Err(Stop::Refused("No devices were found"));
        };
        if own_clients > 0
            || self.is_open(address)
            || gpu.persistence_mode
            || self.setup.nvidia_drm != NvidiaDrm::Absent
        {
            return Err(Stop::Refused("In use by another client"));
        }
        if gpu.vfs.is_some() || !gpu.vgpus.is_empty() || self.setup.no_gpu_reset {
            return Err(Stop::Refused("Not Supported"));
        }
        if gpu.breakage > Some(Breakage::UntilReset) {
            return Err(Stop::Failed);
        }
        self.judge_containers(address, None, "reset");
        let keeps_mig_mode = self.card(&self.gpus[&address]).keeps_mig_mode;
        if let Some(gpu) = self.gpus.get_mut(&address) {
            gpu.mig_mode = gpu.mig_pending && keeps_mig_mode;
            gpu.mig_pending = gpu.mig_mode;
            gpu.instances.clear();
            gpu.mixed_size = false;
            gpu.scheduler = (1, None);
            gpu.breakage = None;
            gpu.recovery_action = 0;
        }
        self.note(format!("{address}: nvidia-smi -r"));
        Ok(())
    }
}

impl Sim {
    pub(super) fn nvidia_smi(&self, arguments: &[&str]) -> io::Result<ProgramOutput> {
        let refusal = |text: &str| {
            Ok(ProgramOutput {
                success: false,
                text: format!("{text}\n"),
            })
        };
        let [options @ .., "-i", address] = arguments else {
            return refusal("Invalid combination of arguments");
        };
        let address: PciAddress = address.parse().map_err(io::Error::other)?;
        let clients = self.lock().nvml_clients;
        let outcome = match options {
            ["-r"] => self.act(address, DriverOperation::ResetGpu, |state| {
                state.reset_gpu(address, clients)
            }),
            ["-pm", mode] => {
                let set = |state: &mut SimState| {
                    state
                        .gpus
                        .get_mut(&address)
                        .map(|gpu| gpu.persistence_mode = *mode == "1")
                };
                self.change(set).ok().flatten().ok_or(Stop::Failed)
            }
            _ => Err(Stop::Refused("Invalid combination of arguments")),
        };
        match outcome {
            Ok(()) => Ok(ProgramOutput {
                success: true,
                text: "All done.\n".to_owned(),
            }),
            Err(Stop::Refused(cause)) => refusal(cause),
            // A reset that does nothing cannot be told from one that worked, so none claims success.
            Err(Stop::Failed | Stop::Ignored | Stop::Hung) => refusal("Unknown Error"),
        }
    }
}
