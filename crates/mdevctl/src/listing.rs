//! `list` and `types`.

use std::fmt::Write;

use serde_json::{Map, Value, json};
use uuid::Uuid;
use vgpuctl_core::model::{escape_json, escape_line};
use vgpuctl_host::Host;

use crate::args::List;
use crate::callouts::Exchange;
use crate::device::Device;
use crate::messages::Outcome;
use crate::store::{self, Entry};
use crate::{Context, sysfs};

/// The running mdevs, each with its definition's start mode and the attributes that a callout reports,
/// and whether it has a definition.
pub fn running(
    context: &Context<'_>,
    uuid: Option<Uuid>,
    parent: Option<&str>,
) -> Vec<(Device, bool)> {
    let is_wanted = |device: &Device| {
        uuid.is_none_or(|uuid| uuid == device.uuid)
            && parent.is_none_or(|parent| parent == device.parent)
    };
    let describe = |mut device: Device| {
        let entry = Entry::of(&context.host.root, &device)
            .ok()
            .filter(Entry::exists);
        device.auto = entry
            .as_ref()
            .and_then(Entry::read_or_warn)
            .is_some_and(|defined| defined.auto);
        // A callout that fails costs the listing only these attributes.
        let reported = Exchange::new(&context.scripts, &device).attributes();
        _ = reported.and_then(|attributes| device.append_attributes(&attributes));
        (device, entry.is_some())
    };
    sysfs::all_running(context.host)
        .into_iter()
        .filter(is_wanted)
        .map(describe)
        .collect()
}

pub fn list(context: &Context<'_>, arguments: &List) -> Outcome<String> {
    let (host, uuid, parent) = (context.host, arguments.uuid, arguments.parent.as_deref());
    let (devices, mark) = if arguments.defined {
        let with_state = |device: Device| {
            let is_running =
                sysfs::running(host, device.uuid).is_some_and(|live| live.is_same_mdev(&device));
            (device, is_running)
        };
        (
            store::read_all(&host.root, uuid, parent)?
                .into_iter()
                .map(with_state)
                .collect(),
            " (active)",
        )
    } else {
        (running(context, uuid, parent), " (defined)")
    };
    let line = |(device, is_both): &(Device, bool)| {
        let uuid = device.uuid;
        let parent = escape_line(&device.parent);
        let kind = escape_line(&device.kind);
        let attributes = if arguments.verbose {
            device.attribute_lines()
        } else {
            String::new()
        };
        format!(
            "{uuid} {parent} {kind} {}{}\n{attributes}",
            device.start_mode(),
            if *is_both { mark } else { "" }
        )
    };
    Ok(match &devices[..] {
        _ if !arguments.dumpjson => devices.iter().map(line).collect(),
        [(device, _)] if uuid.is_some() => as_json_text(&device.to_json()),
        _ => by_parent(
            devices
                .chunk_by(|(a, _), (b, _)| a.parent == b.parent)
                .map(|family| {
                    let members = family
                        .iter()
                        .map(|(device, _)| json!({device.uuid.to_string(): device.to_json()}));
                    (family[0].0.parent.clone(), members.collect())
                }),
        ),
    })
}

pub fn types(host: &Host, only: Option<&str>, as_json: bool) -> Outcome<String> {
    let mut parents = Vec::new();
    for parent in sysfs::parents(host)
        .into_iter()
        .filter(|parent| only.is_none_or(|only| only == parent))
    {
        let offers = sysfs::offers(host, &parent)?;
        parents.push((parent, offers));
    }
    if as_json {
        return Ok(by_parent(parents.into_iter().map(|(parent, offers)| {
            (
                parent,
                offers
                    .into_iter()
                    .map(|(kind, offer)| json!({kind: offer}))
                    .collect(),
            )
        })));
    }
    let mut text = String::new();
    for (parent, offers) in parents {
        _ = writeln!(text, "{parent}");
        for (kind, offer) in offers {
            _ = writeln!(
                text,
                "  {kind}\n    Available instances: {}",
                offer.available_instances
            );
            _ = writeln!(text, "    Device API: {}", offer.device_api);
            for (label, value) in [("Name", offer.name), ("Description", offer.description)] {
                if !value.is_empty() {
                    _ = writeln!(text, "    {label}: {}", escape_line(&value));
                }
            }
        }
    }
    Ok(text)
}

/// libvirt takes an empty array, or one of exactly one object.
fn by_parent(parents: impl Iterator<Item = (String, Value)>) -> String {
    let parents: Map<String, Value> = parents.collect();
    as_json_text(&if parents.is_empty() {
        json!([])
    } else {
        json!([parents])
    })
}

fn as_json_text(value: &Value) -> String {
    escape_json(&format!("{value:#}")).into_owned()
}
