//! Checks Fabric Manager, on a host whose GPUs are joined by NVSwitches.

use vgpuctl_core::model::comma_separated;
use vgpuctl_host::fabric::{self, CONFIG_PATH, VGPU_MODE};

use crate::{DoctorCheckContext, DoctorCheckResult, DoctorCheckStatus};

pub fn manager(context: &DoctorCheckContext<'_>) -> DoctorCheckResult {
    let host = context.host;
    let is_running = fabric::is_running(host);
    if context.nvidia_gpus().next().is_none() || !is_running && !fabric::has_switches(host) {
        return DoctorCheckResult::skipped("no NVSwitch is to be seen");
    }
    let mode = fabric::mode(host);
    if context.sriov_gpus().next().is_some() && mode != VGPU_MODE {
        let evidence = format!("Fabric Manager has FABRIC_MODE={mode}, and vGPUs need {VGPU_MODE}");
        let next_step = format!(
            "set that in {CONFIG_PATH} and reboot, so that the VFs are enabled before it starts"
        );
        return DoctorCheckResult::new(DoctorCheckStatus::Failed, vec![evidence], &next_step);
    }
    if !is_running {
        let evidence =
            "Fabric Manager is not running, so CUDA fails with error 802 outside MIG".to_owned();
        let next_step =
            "run `systemctl enable --now nvidia-fabricmanager`; its journal says why it stops";
        return DoctorCheckResult::new(DoctorCheckStatus::Failed, vec![evidence], next_step);
    }
    // A GPU in MIG mode has no NVLink, and its guests need no partition.
    let time_sliced = comma_separated(
        context
            .sriov_gpus()
            .filter(|gpu| !gpu.mig_mode)
            .map(|gpu| gpu.address),
    );
    if time_sliced.is_empty() {
        return DoctorCheckResult::ok(format!(
            "Fabric Manager is running, with FABRIC_MODE={mode}"
        ));
    }
    let evidence = format!(
        "a guest on {time_sliced} runs CUDA only in an active fabric partition, and vgpuctl activates none"
    );
    let next_step = "have whatever starts the guest call fmActivateFabricPartitionWithVFs with its VFs, or use MIG-backed vGPUs";
    DoctorCheckResult::new(DoctorCheckStatus::Warning, vec![evidence], next_step)
}
