//! Reads PCI devices in sysfs. Nothing here enters a GPU's driver or takes a device lock, so
//! nothing here waits for one.

use std::io;

use vgpuctl_core::model::{PciAddress, PciDeviceId, VfIndex, VfioNodes};

use crate::{Host, files};

pub const DEVICES: &str = "/sys/bus/pci/devices";

pub fn path(address: PciAddress, file: &str) -> String {
    format!("{DEVICES}/{address}/{file}")
}

pub fn driver_path(driver: &str, file: &str) -> String {
    format!("/sys/bus/pci/drivers/{driver}/{file}")
}

/// Gives the last part of a link's target.
pub fn link_name(host: &Host, path: &str) -> Option<String> {
    host.kernel
        .read_link(path)
        .ok()?
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .map(str::to_owned)
}

pub fn number(host: &Host, path: &str) -> io::Result<u32> {
    let text = host.kernel.read(path)?;
    let text = text.trim();
    let parsed = text
        .strip_prefix("0x")
        .map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
    parsed.map_err(|_| {
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("{text:?} is not a number"),
        )
    })
}

pub fn device_id(host: &Host, address: PciAddress) -> io::Result<PciDeviceId> {
    read_id(host, address, "")
}

pub fn subsystem_id(host: &Host, address: PciAddress) -> io::Result<PciDeviceId> {
    read_id(host, address, "subsystem_")
}

fn read_id(host: &Host, address: PciAddress, prefix: &str) -> io::Result<PciDeviceId> {
    let half = |name: &str| {
        let value = number(host, &path(address, &format!("{prefix}{name}")))?;
        u16::try_from(value).map_err(io::Error::other)
    };
    Ok(PciDeviceId {
        vendor: half("vendor")?,
        device: half("device")?,
    })
}

pub fn driver(host: &Host, address: PciAddress) -> Option<String> {
    link_name(host, &path(address, "driver"))
}

/// Every read of a device that has left the bus gives all ones, which the kernel shows as a link of
/// 63 lanes. A device that is suspended may have no power, and then reads the same.
pub fn is_off_the_bus(host: &Host, address: PciAddress) -> bool {
    let reads = |file, value| host.file_says(&path(address, file), value);
    !reads("power/runtime_status", "suspended") && reads("current_link_width", "63")
}

pub fn is_loaded(host: &Host, driver: &str) -> bool {
    host.kernel.exists(&driver_path(driver, ""))
}

/// Lists the VFs by the `virtfnN` links, because reading `sriov_numvfs` waits for any bind or
/// unbind in progress.
pub fn vfs(host: &Host, gpu: PciAddress) -> io::Result<Vec<(VfIndex, PciAddress)>> {
    let follow = |name: &String| {
        let index = name.strip_prefix("virtfn")?.parse().ok()?;
        let address = link_name(host, &path(gpu, name))?.parse().ok()?;
        Some((VfIndex(index), address))
    };
    let mut vfs: Vec<_> = host
        .kernel
        .list(&path(gpu, ""))?
        .iter()
        .filter_map(follow)
        .collect();
    vfs.sort();
    Ok(vfs)
}

/// Gives the nodes of the PCI function or mdev whose directory is `dir`, which ends in a slash.
pub fn vfio_nodes(host: &Host, dir: &str) -> VfioNodes {
    let device = host
        .kernel
        .list(&format!("{dir}vfio-dev"))
        .ok()
        .and_then(|names| names.into_iter().next());
    VfioNodes {
        group: group_node(host, dir),
        device: device.map(|name| format!("/dev/vfio/devices/{name}")),
    }
}

pub fn group_node(host: &Host, dir: &str) -> Option<String> {
    link_name(host, &format!("{dir}iommu_group")).map(|group| format!("/dev/vfio/{group}"))
}

/// Gives the name that udev found in its hardware database, for a GPU whose driver cannot be asked.
pub fn listed_model(host: &Host, address: PciAddress) -> Option<String> {
    let path = host.root.path(&format!("/run/udev/data/+pci:{address}"));
    let data = files::read(&path, 1 << 16).ok()?;
    String::from_utf8_lossy(&data)
        .lines()
        .find_map(|line| line.strip_prefix("E:ID_MODEL_FROM_DATABASE="))
        .map(str::to_owned)
}
