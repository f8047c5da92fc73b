//! Reads how hard a GPU is working. A call that fails leaves out its own reading, and no other.

use vgpuctl_core::model::{GpuLoad, LicenseState, PciAddress, ProcessLoad, VgpuLoad};

use crate::Host;
use crate::nvml::{NvmlGpu, NvmlProcess};

const LICENSE_STATES: [(LicenseState, u32); 5] = [
    (LicenseState::Uninitialized, 1),
    (LicenseState::Unrestricted, 2),
    (LicenseState::Restricted, 3),
    (LicenseState::Unlicensed, 4),
    (LicenseState::Licensed, 5),
];

/// This enters the driver, and can hang.
pub(super) fn measure(host: &Host, gpu: PciAddress) -> GpuLoad {
    let Ok(nvml) = host.nvml.open(gpu) else {
        return GpuLoad::default();
    };
    let started = nvml.active_vgpus().unwrap_or_default();
    let samples = if started.is_empty() {
        Vec::new()
    } else {
        nvml.vgpu_utilization().unwrap_or_default()
    };
    let license = |(is_licensed, state)| match LICENSE_STATES.iter().find(|(_, own)| *own == state)
    {
        _ if is_licensed => LicenseState::Licensed,
        found => found.map_or(LicenseState::Unknown, |(license, _)| *license),
    };
    let of_vgpu = |id: u32| VgpuLoad {
        mdev: nvml
            .vgpu_mdev_uuid(id)
            .ok()
            .and_then(|text| text.parse().ok()),
        guest: nvml.vgpu_vm_id(id).ok().and_then(|text| text.parse().ok()),
        percent: samples
            .iter()
            .find(|(own, _)| *own == id)
            .map(|(_, engines)| *engines),
        framebuffer_used_bytes: nvml.vgpu_framebuffer_used(id).ok(),
        license: nvml.vgpu_license(id).ok().map(license),
    };
    GpuLoad {
        percent: nvml.utilization().ok(),
        vgpus: started.into_iter().map(of_vgpu).collect(),
        processes: processes(&*nvml),
    }
}

/// One that the driver does not show to be a client of MPS is taken for none.
fn processes(nvml: &dyn NvmlGpu) -> Option<Vec<ProcessLoad>> {
    let all = nvml.compute_processes().ok()?;
    let of_mps = nvml.mps_processes().unwrap_or_default();
    let is_idle = all.is_empty() && of_mps.is_empty();
    let samples = if is_idle {
        Vec::new()
    } else {
        nvml.process_utilization().unwrap_or_default()
    };
    let is_mps_client = |client: &NvmlProcess| of_mps.iter().any(|own| own.pid == client.pid);
    let load = |client: &NvmlProcess| ProcessLoad {
        pid: client.pid,
        is_mps_client: is_mps_client(client),
        memory_bytes: client.memory_bytes,
        percent: samples
            .iter()
            .find(|(pid, _)| *pid == client.pid)
            .map(|(_, percent)| *percent),
    };
    Some(
        all.iter()
            .filter(|client| !is_mps_client(client))
            .chain(&of_mps)
            .map(load)
            .collect(),
    )
}

/// Of the `nvidia` module that is loaded.
pub fn driver_version(host: &Host) -> Option<String> {
    let text = host.kernel.read("/proc/driver/nvidia/version").ok()?;
    let is_version =
        |word: &&str| word.contains('.') && word.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    text.lines()
        .next()?
        .split_whitespace()
        .find(is_version)
        .map(str::to_owned)
}
