//! The kernel's mdev bus: what runs, what each parent offers, and the writes that start and stop.

use std::collections::BTreeMap;

use serde::Serialize;
use uuid::Uuid;
use vgpuctl_host::{Host, pci};

use crate::device::{Mdev, is_file_name};
use crate::messages::{MdevctlError, MdevctlResult, debug, fail};
use crate::{guard, store};

const DEVICES: &str = "/sys/bus/mdev/devices";
const PARENTS: &str = "/sys/class/mdev_bus";

/// One type of one parent. It serialises as `types --dumpjson` shows it.
#[derive(Serialize)]
pub struct SupportedMdevType {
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

fn read(host: &Host, path: &str) -> MdevctlResult<String> {
    Ok(host
        .kernel
        .read(path)
        .map_err(MdevctlError::new)?
        .trim()
        .to_owned())
}

fn write(host: &Host, path: &str, text: &str) -> std::io::Result<()> {
    debug(format_args!("writing {text:?} to {path}"));
    host.kernel.write(path, text)
}

fn available(host: &Host, type_dir: &str) -> MdevctlResult<i32> {
    read(host, &format!("{type_dir}/available_instances"))?
        .parse()
        .map_err(MdevctlError::new)
}

/// Returns the running mdev with this UUID. An mdev that is being made or removed has no type yet,
/// or no longer, and does not count.
pub fn running(host: &Host, uuid: Uuid) -> Option<Mdev> {
    let target = host.kernel.read_link(&format!("{DEVICES}/{uuid}")).ok()?;
    let parent = target.trim_end_matches('/').rsplit('/').nth(1)?;
    let type_link = format!("{DEVICES}/{uuid}/mdev_type");
    let mdev_type = pci::link_name(host, &type_link)?;
    if !host.kernel.exists(&type_link) {
        return None;
    }
    Some(Mdev::new(uuid, parent.to_owned(), mdev_type))
}

/// Returns the running mdevs, sorted by parent and then by UUID.
pub fn all_running(host: &Host) -> Vec<Mdev> {
    let names = host.kernel.list(DEVICES).unwrap_or_default();
    let uuids = names
        .iter()
        .filter_map(|name| name.parse().map_err(|_| store::warn_of_bad_name(name)).ok());
    let mut devices: Vec<Mdev> = uuids.filter_map(|uuid| running(host, uuid)).collect();
    devices.sort_by(|a, b| (&a.parent, a.uuid).cmp(&(&b.parent, b.uuid)));
    devices
}

/// Returns the parents in name order. A host without the mdev module has none.
pub fn parents(host: &Host) -> Vec<String> {
    let mut names = host.kernel.list(PARENTS).unwrap_or_default();
    names.sort();
    names
}

/// Returns the types that a parent supports, by their ids.
pub fn supported_types(
    host: &Host,
    parent: &str,
) -> MdevctlResult<BTreeMap<String, SupportedMdevType>> {
    let types = format!("{PARENTS}/{parent}/mdev_supported_types");
    let mut supported_types = BTreeMap::new();
    for mdev_type in host.kernel.list(&types).map_err(MdevctlError::new)? {
        let dir = format!("{types}/{mdev_type}");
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
        let details = SupportedMdevType {
            available_instances: available(host, &dir)?,
            device_api: read(host, &format!("{dir}/device_api"))?,
            name: optional("name")?,
            description: optional("description")?.replace('\n', ", "),
        };
        supported_types.insert(mdev_type, details);
    }
    Ok(supported_types)
}

fn type_dir(
    host: &Host,
    Mdev {
        parent, mdev_type, ..
    }: &Mdev,
) -> MdevctlResult<String> {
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
    let dir = format!("{types}/{mdev_type}");
    if !is_file_name(mdev_type) || !is_dir(host, &dir) {
        return fail(format!(
            "Parent {parent} does not support mdev type {mdev_type}"
        ));
    }
    Ok(dir)
}

/// Creates the mdev and writes its attributes. If one fails, the mdev is removed again.
pub fn start(host: &Host, device: &Mdev) -> MdevctlResult {
    let Mdev {
        uuid,
        parent,
        mdev_type,
        ..
    } = device;
    match running(host, *uuid) {
        Some(live) if live.parent != *parent => {
            return fail("Device exists under different parent");
        }
        Some(live) if live.mdev_type != *mdev_type => {
            return fail("Device exists with different type");
        }
        Some(_) => return fail("Device already exists"),
        None => {}
    }
    let dir = type_dir(host, device)?;
    if available(host, &dir)? == 0 {
        return fail(format!("No available instances of {mdev_type} on {parent}"));
    }
    write(host, &format!("{dir}/create"), &uuid.to_string()).map_err(|error| {
        MdevctlError::caused(
            format!("Failed to create mdev {uuid}, type {mdev_type} on {parent}"),
            error,
        )
    })?;
    let written = device
        .attributes
        .iter()
        .try_for_each(|(name, value)| set_attribute(host, *uuid, name, value));
    written.or_else(|failure| stop(host, *uuid).and(Err(failure)))
}

fn set_attribute(host: &Host, uuid: Uuid, name: &str, value: &str) -> MdevctlResult {
    let Some(path) = attribute_path(host, uuid, name) else {
        return fail(format!("Invalid attribute '{name}'"));
    };
    write(host, &path, value).map_err(|error| {
        MdevctlError::caused(
            format!("Failed to write {value} to attribute {name}"),
            error,
        )
    })
}

/// Returns the path of an attribute, which must be a file below the mdev's own directory. A link
/// leads out of it as surely as `..` does: `driver/unbind` or `subsystem/devices/<uuid>/remove`
/// would reach another guest's device.
fn attribute_path(host: &Host, uuid: Uuid, name: &str) -> Option<String> {
    let descend = |dir: String, part: &str| {
        let path = format!("{dir}/{part}");
        (is_file_name(part) && host.kernel.read_link(&path).is_err()).then_some(path)
    };
    let path = name
        .split('/')
        .filter(|part| *part != ".")
        .try_fold(format!("{DEVICES}/{uuid}"), descend)?;
    // The mdev's `remove` file is only for `stop`, which makes sure that no guest has the mdev.
    (host.kernel.exists(&path) && path != format!("{DEVICES}/{uuid}/remove")).then_some(path)
}

pub fn stop(host: &Host, uuid: Uuid) -> MdevctlResult {
    let dir = format!("{DEVICES}/{uuid}/");
    let _until_it_is_gone = guard::lock_out_guests(host, uuid, &pci::vfio_nodes(host, &dir))?;
    write(host, &format!("{dir}remove"), "1")
        .map_err(|error| MdevctlError::caused(format!("Error removing device {uuid}"), error))
}
