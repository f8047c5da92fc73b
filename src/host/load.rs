//! Reads how hard a GPU is working. A call that fails leaves out its own reading, and no other.

use super::Host;
use crate::model::{License, Load, PciAddress, VgpuLoad};

const LICENSE_STATES: [(License, u32); 5] = [
    (License::Uninitialized, 1),
    (License::Unrestricted, 2),
    (License::Restricted, 3),
    (License::Unlicensed, 4),
    (License::Licensed, 5),
];

/// This enters the driver, and can hang.
pub(super) fn measure(host: &Host, gpu: PciAddress) -> Load {
    let Ok(nvml) = host.nvml.open(gpu) else { return Load::default() };
    let started = nvml.active_vgpus().unwrap_or_default();
    let samples = if started.is_empty() { Vec::new() } else { nvml.vgpu_utilization().unwrap_or_default() };
    let license = |(is_licensed, state)| match LICENSE_STATES.iter().find(|(_, own)| *own == state) {
        _ if is_licensed => License::Licensed,
        found => found.map_or(License::Unknown, |(license, _)| *license),
    };
    let of_vgpu = |id: u32| VgpuLoad {
        mdev: nvml.vgpu_mdev_uuid(id).ok().and_then(|text| text.parse().ok()),
        guest: nvml.vgpu_vm_id(id).ok().and_then(|text| text.parse().ok()),
        percent: samples.iter().find(|(own, _)| *own == id).map(|(_, engines)| *engines),
        framebuffer_used_bytes: nvml.vgpu_framebuffer_used(id).ok(),
        license: nvml.vgpu_license(id).ok().map(license),
    };
    Load { percent: nvml.utilization().ok(), vgpus: started.into_iter().map(of_vgpu).collect() }
}

/// Of the `nvidia` module that is loaded.
pub fn driver_version(host: &Host) -> Option<String> {
    let text = host.kernel.read("/proc/driver/nvidia/version").ok()?;
    let is_version =
        |word: &&str| word.contains('.') && word.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    text.lines().next()?.split_whitespace().find(is_version).map(str::to_owned)
}
