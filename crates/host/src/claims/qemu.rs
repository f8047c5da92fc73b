//! Finds the devices that raw QEMU arguments name, in each form that QEMU takes.

use std::io;
use std::path::Path;

use vgpuctl_core::model::{DeviceRef, PciAddress};

use super::{ClaimFileReader, truncate_name};
use crate::pci;

const MAX_CONFIG_BYTES: u64 = 1 << 20;

type QemuProperties = Vec<(String, String)>;

pub fn devices(arguments: &[String], files: &mut ClaimFileReader) -> io::Result<Vec<DeviceRef>> {
    let mut properties = QemuProperties::new();
    for (option, value) in arguments.iter().zip(arguments.iter().skip(1)) {
        // QEMU takes each option with one dash or two.
        let name = option
            .strip_prefix("--")
            .or_else(|| option.strip_prefix('-'));
        match name {
            Some("device") => properties.extend(parse_device_option(value)?),
            Some("set") => properties.extend(parse_set_option(value)),
            Some("global") => properties.extend(parse_global_option(value)),
            Some("readconfig") => properties.extend(read_config_file(value, files)?),
            _ => {}
        }
    }
    let named = properties
        .iter()
        .filter_map(|(name, value)| device(name, value, files).transpose());
    named.collect()
}

/// Gives the device that a property of `vfio-pci` names, if it is one of the two that name any.
pub fn device(
    property: &str,
    value: &str,
    files: &ClaimFileReader,
) -> io::Result<Option<DeviceRef>> {
    let device = match property {
        "host" => host_address(value).map(DeviceRef::Pci),
        "sysfsdev" => sysfs_device(Path::new(value), files),
        _ => return Ok(None),
    };
    let unknown = || {
        io::Error::other(format!(
            "QEMU's `{property}={}` names no device",
            truncate_name(value)
        ))
    };
    device.map(Some).ok_or_else(unknown)
}

/// Says whether a driver is `vfio-pci` or a variant, such as `vfio-pci-nohotplug`, which has the
/// same properties.
fn is_vfio_pci(driver: &str) -> bool {
    driver.starts_with("vfio-pci")
}

fn value_of<'a>(properties: &'a QemuProperties, name: &str) -> &'a str {
    properties
        .iter()
        .rfind(|(key, _)| key == name)
        .map_or("", |(_, value)| value)
}

/// Splits `a,b=c,d=e`, where a doubled comma is a comma, and a first word with no `=` is the
/// driver.
fn split_properties(text: &str) -> QemuProperties {
    let text = text.replace(",,", "\0");
    let property = |(position, part): (usize, &str)| {
        let unnamed = if position == 0 {
            ("driver", part)
        } else {
            (part, "on")
        };
        let (name, value) = part.split_once('=').unwrap_or(unnamed);
        (name.to_owned(), value.replace('\0', ","))
    };
    text.split(',').enumerate().map(property).collect()
}

/// Reads `-device vfio-pci,host=…`, or the same as a JSON object.
fn parse_device_option(text: &str) -> io::Result<QemuProperties> {
    let properties = if text.starts_with('{') {
        // QEMU's JSON also takes strings in single quotes.
        let object: serde_json::Map<String, serde_json::Value> = serde_json::from_str(text)
            .or_else(|error| serde_json::from_str(&text.replace('\'', "\"")).map_err(|_| error))
            .map_err(|error| {
                io::Error::other(format!("the JSON of a QEMU `-device` is bad: {error}"))
            })?;
        object
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.as_str()?.to_owned())))
            .collect()
    } else {
        split_properties(text)
    };
    Ok(if is_vfio_pci(value_of(&properties, "driver")) {
        properties
    } else {
        QemuProperties::new()
    })
}

/// Reads `-set device.ID.PROPERTY=VALUE`, which does not say which driver the device has.
fn parse_set_option(text: &str) -> Option<(String, String)> {
    let (path, value) = text.strip_prefix("device.")?.split_once('=')?;
    let (_, property) = path.rsplit_once('.')?;
    may_be_of_vfio_pci(property, value).then(|| (property.to_owned(), value.to_owned()))
}

/// Says whether a property may belong to `vfio-pci`. Other devices have a `host` too, whose value
/// is no PCI address.
pub fn may_be_of_vfio_pci(property: &str, value: &str) -> bool {
    property != "host" || host_address(value).is_some()
}

/// Reads `-global DRIVER.PROPERTY=VALUE`, or `-global driver=…,property=…,value=…`.
fn parse_global_option(text: &str) -> Option<(String, String)> {
    let (name, value) = text.split_once('=')?;
    match name.split_once('.') {
        Some((driver, property)) => {
            is_vfio_pci(driver).then(|| (property.to_owned(), value.to_owned()))
        }
        None => global_property(&split_properties(text)),
    }
}

fn global_property(properties: &QemuProperties) -> Option<(String, String)> {
    let part = |name| value_of(properties, name).to_owned();
    is_vfio_pci(&part("driver")).then(|| (part("property"), part("value")))
}

/// Reads the file of `-readconfig`, which has sections such as `[device "id"]` with lines of
/// `name = "value"`.
fn read_config_file(path: &str, files: &mut ClaimFileReader) -> io::Result<QemuProperties> {
    let text = files
        .read_text(&files.host.root.path(path), MAX_CONFIG_BYTES)
        .map_err(|error| {
            io::Error::other(format!(
                "QEMU's `-readconfig {}`: {error}",
                truncate_name(path)
            ))
        })?;
    let mut sections: Vec<(&str, QemuProperties)> = Vec::new();
    for line in text
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'))
    {
        if let Some(header) = line.strip_prefix('[') {
            sections.push((
                header.split([' ', '\t', ']']).next().unwrap_or_default(),
                QemuProperties::new(),
            ));
        } else if let (Some((name, value)), Some((_, properties))) =
            (line.split_once('='), sections.last_mut())
        {
            properties.push((
                name.trim().to_owned(),
                value.split('"').nth(1).unwrap_or_default().to_owned(),
            ));
        }
    }
    let mut vfio_properties = QemuProperties::new();
    for (group, properties) in sections {
        match group {
            "device" if is_vfio_pci(value_of(&properties, "driver")) => {
                vfio_properties.extend(properties)
            }
            "global" => vfio_properties.extend(global_property(&properties)),
            _ => {}
        }
    }
    Ok(vfio_properties)
}

/// Reads `[domain:]bus:slot.function`, whose numbers are hexadecimal and of any width.
fn host_address(text: &str) -> Option<PciAddress> {
    let number = |part: &str| {
        u32::from_str_radix(
            part.trim().to_ascii_lowercase().trim_start_matches("0x"),
            16,
        )
    };
    let (location, function) = text.split_once('.')?;
    let numbers: Vec<u32> = location
        .split(':')
        .chain([function])
        .map(number)
        .collect::<Result<_, _>>()
        .ok()?;
    match numbers[..] {
        [bus, slot, function] => PciAddress::new(0, bus, slot, function),
        [domain, bus, slot, function] => PciAddress::new(domain, bus, slot, function),
        _ => None,
    }
}

/// Every path to a device in sysfs ends in its UUID or address, except a GPU's `virtfnN` link. The
/// device need not exist, so that link is not followed: SR-IOV's offset and stride say where it
/// leads.
fn sysfs_device(path: &Path, files: &ClaimFileReader) -> Option<DeviceRef> {
    let name = path.file_name()?.to_str()?;
    let Some(index) = name.strip_prefix("virtfn") else {
        return name.parse().ok();
    };
    let gpu: PciAddress = path.parent()?.file_name()?.to_str()?.parse().ok()?;
    let number = |file| pci::number(&files.host, &pci::path(gpu, file)).ok();
    let distance = number("sriov_stride")?.checked_mul(index.parse().ok()?)?;
    gpu.offset(distance.checked_add(number("sriov_offset")?)?)
        .map(DeviceRef::Pci)
}
