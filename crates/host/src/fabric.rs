//! Detects NVSwitches, and Fabric Manager, which joins the GPUs through them.

use crate::{Host, files, holders};

/// The kernel keeps only 15 bytes of `nv-fabricmanager`.
pub const PROCESS_NAME: &str = "nv-fabricmanage";
pub const CONFIG_PATH: &str = "/usr/share/nvidia/nvswitch/fabricmanager.cfg";
/// The `FABRIC_MODE` for vGPUs.
pub const VGPU_MODE: u8 = 2;
const MAX_CONFIG_BYTES: u64 = 1 << 20;

pub fn is_running(host: &Host) -> bool {
    holders::is_running(host, PROCESS_NAME)
}

/// Says whether the driver lists any NVSwitch. From the B200 on the switches are no PCI devices,
/// and only a running Fabric Manager shows that there are any.
pub fn has_switches(host: &Host) -> bool {
    host.kernel
        .list("/proc/driver/nvidia-nvswitch/devices")
        .is_ok_and(|devices| !devices.is_empty())
}

/// Reads Fabric Manager's `FABRIC_MODE`, which is 0 if it is not set.
pub fn mode(host: &Host) -> u8 {
    let bytes = files::read(&host.root.path(CONFIG_PATH), MAX_CONFIG_BYTES).unwrap_or_default();
    let value = |line: &str| {
        let (key, value) = line.split_once('=')?;
        if key.trim() == "FABRIC_MODE" {
            value.split('#').next()?.trim().parse().ok()
        } else {
            None
        }
    };
    String::from_utf8_lossy(&bytes)
        .lines()
        .rev()
        .find_map(value)
        .unwrap_or(0)
}
