//! Tells the processes that use a GPU from those that are part of NVIDIA's driver.

use vgpuctl_core::model::HostProcess;

use crate::{Host, fabric, holders};

/// The persistence daemon lets go of a GPU when that GPU's persistence mode is turned off.
pub(crate) const PERSISTENCE_DAEMON: &str = "nvidia-persiste";

/// Says whether a process lets go of a GPU for a reset, or is gone in a moment.
pub fn lets_go(process: &HostProcess) -> bool {
    [PERSISTENCE_DAEMON, "nvidia-smi", "vgpuctl"].contains(&process.name.as_str())
}

/// Says whether a process is the control daemon or a server of the Multi-Process Service.
pub fn is_mps(process: &HostProcess) -> bool {
    process.name.starts_with("nvidia-cuda-mps")
}

/// Says whether a process is one of those that the vGPU host driver runs for each started vGPU.
/// Such a process ends with its guest, so the guest is the user to name. On any other host these
/// names mean nothing.
pub fn is_vgpu_plugin(host: &Host, process: &HostProcess) -> bool {
    let has_name = process.name == "vgpu" || process.name.starts_with("nvidia-vgpu");
    has_name && host.programs.is_installed("/usr/bin/nvidia-vgpu-mgr")
}

/// Lists the processes that have `/dev/nvidia<minor>` open, or any of the driver's nodes, and that
/// an operator may stop. Stopping Fabric Manager would take NVLink from every GPU of the host.
pub fn stoppable(host: &Host, minor: Option<&str>) -> Vec<HostProcess> {
    let mut clients = holders::gpu_clients(host, minor).processes;
    clients
        .retain(|process| process.name != fabric::PROCESS_NAME && !is_vgpu_plugin(host, process));
    clients
}
