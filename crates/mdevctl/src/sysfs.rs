//! The kernel's mdev bus: what runs, what each parent offers, and the writes that start and stop.

use std::collections::BTreeMap;

use serde::Serialize;
use uuid::Uuid;
use vgpuctl_host::{Host, pci};

use crate::device::{Device, is_file_name};
use crate::messages::{Failure, Outcome, debug, fail};
use crate::{guard, store};

const DEVICES: &str = "/sys/bus/mdev/devices";
const PARENTS: &str = "/sys/class/mdev_bus";

/// One type of one parent. It serialises as `types --dumpjson` shows it.
#[derive(Serialize)]
pub struct Offer {
    pub available_instances: i32,
    pub device_api: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub description: String,
}

fn is_dir(host: &Host, path: &str) -> bool {
    host.kernel.list(path).is_ok()
}

fn read(host: &Host, path: &str) -> Outcome<String> {
    Ok(host
        .kernel
        .read(path)
        .map_err(Failure::new)?
        .trim()
        .to_owned())
}

fn write(host: &Host, path: &str, text: &str) -> std::io::Result<()> {
    debug(format_args!("writing {text:?} to {path}"));
    host.kernel.write(path, text)
}

fn available(host: &Host, type_dir: &str) -> Outcome<i32> {
    read(host, &format!("{type_dir}/available_instances"))?
        .parse()
        .map_err(Failure::new)
}

/// An mdev that is being made or removed has no type yet, or no longer, and does not count.
pub fn running(host: &Host, uuid: Uuid) -> Option<Device> {
    let target = host.kernel.read_link(&format!("{DEVICES}/{uuid}")).ok()?;
    let parent = target.trim_end_matches('/').rsplit('/').nth(1)?;
    let type_link = format!("{DEVICES}/{uuid}/mdev_type");
    let kind = pci::link_name(host, &type_link).filter(|_| host.kernel.exists(&type_link))?;
    Some(Device::new(uuid, parent.to_owned(), kind))
}

/// By parent, and then by UUID.
pub fn all_running(host: &Host) -> Vec<Device> {
    let names = host.kernel.list(DEVICES).unwrap_or_default();
    let uuids = names
        .iter()
        .filter_map(|name| name.parse().map_err(|_| store::warn_of_stray(name)).ok());
    let mut devices: Vec<Device> = uuids.filter_map(|uuid| running(host, uuid)).collect();
    devices.sort_by(|a, b| (&a.parent, a.uuid).cmp(&(&b.parent, b.uuid)));
    devices
}

/// In name order. A host without the mdev module has none.
pub fn parents(host: &Host) -> Vec<String> {
    let mut names = host.kernel.list(PARENTS).unwrap_or_default();
    names.sort();
    names
}

/// By type.
pub fn offers(host: &Host, parent: &str) -> Outcome<BTreeMap<String, Offer>> {
    let types = format!("{PARENTS}/{parent}/mdev_supported_types");
    let mut offers = BTreeMap::new();
    for kind in host.kernel.list(&types).map_err(Failure::new)? {
        let dir = format!("{types}/{kind}");
        if !is_dir(host, &dir) {
            continue;
        }
        let optional = |name| {
            let path = format!("{dir}/{name}");
            if host.kernel.exists(&path) {
                read(host, &path)
            } else {
                Ok(String::new())
            }
        };
        let offer = Offer {
            available_instances: available(host, &dir)?,
            device_api: read(host, &format!("{dir}/device_api"))?,
            name: optional("name")?,
            description: optional("description")?.replace('\n', ", "),
        };
        offers.insert(kind, offer);
    }
    Ok(offers)
}

fn type_dir(host: &Host, Device { parent, kind, .. }: &Device) -> Outcome<String> {
    if !is_file_name(parent) || !is_dir(host, &format!("{PARENTS}/{parent}")) {
        let alike = parents(host)
            .into_iter()
            .find(|name| name.eq_ignore_ascii_case(parent));
        let hint = alike
            .map(|name| format!(". Did you mean '{name}'?"))
            .unwrap_or_default();
        return fail(format!("Unable to find parent device '{parent}'{hint}"));
    }
    let types = format!("{PARENTS}/{parent}/mdev_supported_types");
    if !is_dir(host, &types) {
        return fail(format!(
            "Parent {parent} is not currently registered for mdev support"
        ));
    }
    let dir = format!("{types}/{kind}");
    if !is_file_name(kind) || !is_dir(host, &dir) {
        return fail(format!("Parent {parent} does not support mdev type {kind}"));
    }
    Ok(dir)
}

/// Creates the mdev and writes its attributes. If one fails, the mdev is removed again.
pub fn start(host: &Host, device: &Device) -> Outcome {
    let Device {
        uuid, parent, kind, ..
    } = device;
    match running(host, *uuid) {
        Some(live) if live.parent != *parent => {
            return fail("Device exists under different parent");
        }
        Some(live) if live.kind != *kind => return fail("Device exists with different type"),
        Some(_) => return fail("Device already exists"),
        None => {}
    }
    let dir = type_dir(host, device)?;
    if available(host, &dir)? == 0 {
        return fail(format!("No available instances of {kind} on {parent}"));
    }
    write(host, &format!("{dir}/create"), &uuid.to_string()).map_err(|error| {
        Failure::caused(
            format!("Failed to create mdev {uuid}, type {kind} on {parent}"),
            error,
        )
    })?;
    let written = device
        .attributes
        .iter()
        .try_for_each(|(name, value)| set(host, *uuid, name, value));
    written.or_else(|failure| stop(host, *uuid).and(Err(failure)))
}

fn set(host: &Host, uuid: Uuid, name: &str, value: &str) -> Outcome {
    let Some(path) = attribute_path(host, uuid, name) else {
        return fail(format!("Invalid attribute '{name}'"));
    };
    write(host, &path, value).map_err(|error| {
        Failure::caused(
            format!("Failed to write {value} to attribute {name}"),
            error,
        )
    })
}

/// A file below the mdev's own directory. A link leads out of it as surely as `..` does: `driver/unbind`
/// or `subsystem/devices/<uuid>/remove` would reach another guest's device.
fn attribute_path(host: &Host, uuid: Uuid, name: &str) -> Option<String> {
    let descend = |dir: String, part: &str| {
        let path = format!("{dir}/{part}");
        (is_file_name(part) && host.kernel.read_link(&path).is_err()).then_some(path)
    };
    let path = name
        .split('/')
        .filter(|part| *part != ".")
        .try_fold(format!("{DEVICES}/{uuid}"), descend)?;
    // Its own `remove` is for `stop`, which makes sure that no guest has it.
    (host.kernel.exists(&path) && path != format!("{DEVICES}/{uuid}/remove")).then_some(path)
}

pub fn stop(host: &Host, uuid: Uuid) -> Outcome {
    let dir = format!("{DEVICES}/{uuid}/");
    let _until_it_is_gone = guard::shut_out_guests(host, uuid, &pci::vfio_nodes(host, &dir))?;
    write(host, &format!("{dir}remove"), "1")
        .map_err(|error| Failure::caused(format!("Error removing device {uuid}"), error))
}
