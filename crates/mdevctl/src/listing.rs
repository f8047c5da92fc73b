//! The verbs `list` and `types`.

use std::fmt::Write;

use serde_json::{Map, Value, json};
use uuid::Uuid;
use vgpuctl_core::model::{escape_json, escape_line};
use vgpuctl_host::Host;

use crate::args::ListArgs;
use crate::callouts::CalloutSession;
use crate::device::Mdev;
use crate::messages::MdevctlResult;
use crate::store::{self, MdevctlDefinitionPath};
use crate::{MdevctlContext, sysfs};

/// Returns the running mdevs, each with its definition's start mode and the attributes that a
/// callout reports, and whether it has a definition.
pub fn running(
    context: &MdevctlContext<'_>,
    uuid: Option<Uuid>,
    parent: Option<&str>,
) -> Vec<(Mdev, bool)> {
    let is_wanted = |device: &Mdev| {
        uuid.is_none_or(|uuid| uuid == device.uuid)
            && parent.is_none_or(|parent| parent == device.parent)
    };
    let describe = |mut device: Mdev| {
        let file = MdevctlDefinitionPath::of(&context.host.root, &device)
            .ok()
            .filter(MdevctlDefinitionPath::exists);
        device.auto = file
            .as_ref()
            .and_then(MdevctlDefinitionPath::read_or_warn)
            .is_some_and(|defined| defined.auto);
        // A callout that fails costs the listing only these attributes.
        let reported = CalloutSession::new(&context.scripts, &device).attributes();
        _ = reported.and_then(|attributes| device.append_attributes(&attributes));
        (device, file.is_some())
    };
    sysfs::all_running(context.host)
        .into_iter()
        .filter(is_wanted)
        .map(describe)
        .collect()
}

pub fn list(context: &MdevctlContext<'_>, arguments: &ListArgs) -> MdevctlResult<String> {
    let host = context.host;
    let uuid = arguments.uuid;
    let parent = arguments.parent.as_deref();
    let with_state = |device: Mdev| {
        let is_running =
            sysfs::running(host, device.uuid).is_some_and(|live| live.is_same_mdev(&device));
        (device, is_running)
    };
    let devices = if arguments.defined {
        let defined = store::read_all(&host.root, uuid, parent)?;
        defined.into_iter().map(with_state).collect()
    } else {
        running(context, uuid, parent)
    };
    let mark = if arguments.defined {
        " (active)"
    } else {
        " (defined)"
    };
    let line = |(device, is_defined_and_running): &(Mdev, bool)| {
        let uuid = device.uuid;
        let parent = escape_line(&device.parent);
        let mdev_type = escape_line(&device.mdev_type);
        let attributes = if arguments.verbose {
            device.attribute_lines()
        } else {
            String::new()
        };
        format!(
            "{uuid} {parent} {mdev_type} {}{}\n{attributes}",
            device.start_mode(),
            if *is_defined_and_running { mark } else { "" }
        )
    };
    if !arguments.dumpjson {
        return Ok(devices.iter().map(line).collect());
    }
    if let [(device, _)] = &devices[..]
        && uuid.is_some()
    {
        return Ok(as_json_text(&device.to_json()));
    }
    let mut parents = Map::new();
    for siblings in devices.chunk_by(|(a, _), (b, _)| a.parent == b.parent) {
        let members = siblings
            .iter()
            .map(|(device, _)| json!({device.uuid.to_string(): device.to_json()}));
        parents.insert(siblings[0].0.parent.clone(), members.collect());
    }
    Ok(by_parent(parents))
}

pub fn types(host: &Host, only: Option<&str>, as_json: bool) -> MdevctlResult<String> {
    let mut parents = Map::new();
    let mut text = String::new();
    for parent in sysfs::parents(host) {
        if only.is_some_and(|only| only != parent) {
            continue;
        }
        let supported_types = sysfs::supported_types(host, &parent)?;
        if as_json {
            let members = supported_types
                .into_iter()
                .map(|(mdev_type, details)| json!({mdev_type: details}));
            parents.insert(parent, members.collect());
            continue;
        }
        _ = writeln!(text, "{parent}");
        for (mdev_type, details) in supported_types {
            _ = writeln!(
                text,
                "  {mdev_type}\n    Available instances: {}",
                details.available_instances
            );
            _ = writeln!(text, "    Device API: {}", details.device_api);
            for (label, value) in [("Name", details.name), ("Description", details.description)] {
                if !value.is_empty() {
                    _ = writeln!(text, "    {label}: {}", escape_line(&value));
                }
            }
        }
    }
    Ok(if as_json { by_parent(parents) } else { text })
}

/// libvirt takes an empty array, or one of exactly one object.
fn by_parent(parents: Map<String, Value>) -> String {
    as_json_text(&if parents.is_empty() {
        json!([])
    } else {
        json!([parents])
    })
}

fn as_json_text(value: &Value) -> String {
    escape_json(&format!("{value:#}")).into_owned()
}
