//! Reads the files of NVIDIA's driver in `/proc/driver/nvidia`.

use vgpuctl_core::model::PciAddress;

use crate::{Host, SoftwareVersion};

/// Gives the path of a GPU's `unbindLock`, which only a vGPU host driver has.
pub fn unbind_lock(gpu: PciAddress) -> String {
    format!("/proc/driver/nvidia/gpus/{gpu}/unbindLock")
}

/// Gives the value of one line of a GPU's `information` file.
pub fn information(host: &Host, gpu: PciAddress, key: &str) -> Option<String> {
    let path = format!("/proc/driver/nvidia/gpus/{gpu}/information");
    let text = host.kernel.read(&path).ok()?;
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?
        .trim();
    (!value.is_empty() && value != "Unknown").then(|| value.to_owned())
}

/// Gives the number in the name of the GPU's `/dev/nvidia<minor>`.
pub fn device_minor(host: &Host, gpu: PciAddress) -> Option<String> {
    information(host, gpu, "Device Minor")
}

/// Gives the version of the `nvidia` module that is loaded.
pub fn driver_version(host: &Host) -> Option<String> {
    let text = host.kernel.read("/proc/driver/nvidia/version").ok()?;
    let is_version = |word: &&str| {
        word.contains('.')
            && word
                .bytes()
                .all(|byte| byte.is_ascii_digit() || byte == b'.')
    };
    text.lines()
        .next()?
        .split_whitespace()
        .find(is_version)
        .map(str::to_owned)
}

pub fn parsed_driver_version(host: &Host) -> Option<SoftwareVersion> {
    driver_version(host)?.parse().ok()
}
