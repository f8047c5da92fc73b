//! NVSwitches and Fabric Manager.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::{DeviceRef, PciAddress, Problem};
use vgpuctl_core::paths::HostRoot;

use crate::setup::write_file;
use crate::state::{SimState, invalid, not_found, refused};

pub(super) const PROCESS: &str = "nv-fabricmanager";
pub(super) const UNIT: &str = "nvidia-fabricmanager.service";
const VGPU_MODE: u8 = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SimFabricManager {
    /// Fabric Manager runs with this `FABRIC_MODE`.
    mode: u8,
    /// A boot leaves Fabric Manager stopped, so that a test can choose the order.
    is_running: bool,
    /// These GPUs have a partition. They had VFs, and were not in MIG mode, when Fabric Manager
    /// started.
    partitioned: BTreeSet<PciAddress>,
    /// Each GPU's partition is active for this one VF.
    active: BTreeMap<PciAddress, PciAddress>,
}

impl SimFabricManager {
    pub(super) fn lose_state(&mut self) {
        *self = Self {
            mode: self.mode,
            ..Self::default()
        };
    }
}

fn no_switches() -> Problem {
    invalid(
        "this host has no NVSwitch",
        "give it some with `sim set nvswitch`",
    )
}

impl SimState {
    /// Joins every NVIDIA GPU to NVSwitches, and writes Fabric Manager's config.
    pub fn add_nvswitches(&mut self, root: &HostRoot, mode: u8) -> Result<(), Problem> {
        self.setup.fabric = Some(SimFabricManager {
            mode,
            ..SimFabricManager::default()
        });
        for gpu in self.gpus.values_mut() {
            gpu.nvlink = self.cards[&gpu.card].id.is_nvidia();
        }
        let config = format!(
            "# FABRIC_MODE=1 is for shared NVSwitches.\nFABRIC_MODE={mode}\nFABRIC_MODE_RESTART=0\n"
        );
        write_file(
            root,
            "/usr/share/nvidia/nvswitch/fabricmanager.cfg",
            &config,
        )
    }

    /// A running Fabric Manager has every GPU open, which keeps `sriov-manage` out.
    pub(super) fn is_fabric_manager_running(&self) -> bool {
        self.setup
            .fabric
            .as_ref()
            .is_some_and(|fabric| fabric.is_running)
    }

    pub fn start_fabric_manager(&mut self) -> Result<(), Problem> {
        let fabric = self.setup.fabric.as_mut().ok_or_else(no_switches)?;
        if !fabric.is_running {
            fabric.is_running = true;
            let ready = self
                .gpus
                .iter()
                .filter(|(_, gpu)| gpu.vfs.is_some() && !gpu.mig_mode);
            fabric.partitioned = ready.map(|(address, _)| *address).collect();
            self.log_change("start Fabric Manager".into());
        }
        Ok(())
    }

    /// Does what a platform does with `fmActivateFabricPartitionWithVFs` before it starts a guest.
    pub fn activate_partition(&mut self, vf: PciAddress) -> Result<(), Problem> {
        let Some((gpu, _, Some(_))) = self.locate_function(vf) else {
            return Err(not_found("VF", vf));
        };
        let fabric = self.setup.fabric.as_mut().ok_or_else(no_switches)?;
        if fabric.mode != VGPU_MODE || !fabric.partitioned.contains(&gpu) {
            let remedy = "start Fabric Manager in mode 2, once the GPU has its VFs";
            return Err(refused(
                format!("Fabric Manager has no partition for {gpu}"),
                remedy,
            ));
        }
        fabric.active.insert(gpu, vf);
        self.log_change(format!("{gpu}: activate the partition for {vf}"));
        Ok(())
    }

    /// A vGPU on a MIG instance has no NVLink, and needs no partition.
    pub(super) fn check_partition(&self, device: DeviceRef) -> Result<(), Problem> {
        let Some(fabric) = &self.setup.fabric else {
            return Ok(());
        };
        let Some((gpu, vgpu)) = self.find_vgpu(device) else {
            return Ok(());
        };
        if vgpu.instance.is_some() || fabric.active.get(&gpu) == Some(&self.parent_of(gpu, vgpu)) {
            return Ok(());
        }
        let message = format!("CUDA error 802 on {device}: the system is not yet initialised");
        Err(refused(
            message,
            "activate its partition with `sim activate-partition`",
        ))
    }
}
