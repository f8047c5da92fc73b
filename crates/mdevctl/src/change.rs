//! The verbs that change a definition or a device. Where a command has several faults, the order of
//! the checks decides which is reported, and so is mdevctl's.

use std::fs::File;
use std::path::Path;

use uuid::Uuid;

use crate::args::{Define, Modify, Start};
use crate::callouts::Exchange;
use crate::device::Device;
use crate::messages::{Failure, Outcome, fail, warn};
use crate::scripts::Action;
use crate::store::{self, Entry};
use crate::{Context, guard, listing, managed, sysfs};

impl Context<'_> {
    /// Every change goes through here: between the callouts, and with a warning if it will not last.
    fn change(
        &self,
        action: Action,
        device: &Device,
        force: bool,
        act: impl FnOnce(&mut Exchange<'_>) -> Outcome,
    ) -> Outcome {
        Exchange::new(&self.scripts, device).around(action, force, act)?;
        managed::warn_if_undone(self.host, action, device);
        Ok(())
    }
}

/// The UUID is printed only for a caller that does not know it.
fn announce(given: Option<Uuid>, device: &Device) -> String {
    if given.is_some() {
        String::new()
    } else {
        format!("{}\n", device.uuid)
    }
}

fn need<T>(value: Option<T>, complaint: impl std::fmt::Display) -> Outcome<T> {
    value.ok_or_else(|| Failure::new(complaint))
}

fn open(path: &Path) -> Outcome<File> {
    File::open(path)
        .map_err(|error| Failure::caused(format!("Unable to read file {path:?}"), error))
}

fn from_file(uuid: Uuid, parent: String, path: &Path, file: File) -> Outcome<Device> {
    Device::from_json(uuid, parent, &store::read_jsonfile(path, Ok(file))?)
}

fn full_name(uuid: Uuid, parent: Option<&str>) -> String {
    parent.map_or_else(|| uuid.to_string(), |parent| format!("{parent}/{uuid}"))
}

pub fn define(context: &Context<'_>, arguments: Define) -> Outcome<String> {
    let Define {
        uuid: given,
        auto,
        parent,
        kind,
        jsonfile,
        force,
    } = arguments;
    let (root, uuid) = (&context.host.root, given.unwrap_or_else(Uuid::new_v4));
    let live = sysfs::running(context.host, uuid).filter(|_| jsonfile.is_none());
    let device = if let Some(path) = jsonfile {
        let file = open(&path)?;
        let parent = need(
            parent,
            format!("Parent device required to define device via {path:?}"),
        )?;
        if !store::find(root, Some(uuid), Some(&parent))?.is_empty() {
            return fail(format!(
                "Cowardly refusing to overwrite existing config for {parent}/{uuid}"
            ));
        }
        from_file(uuid, parent, &path, file)?
    } else {
        let live_parent = live
            .as_ref()
            .filter(|_| kind.is_none())
            .map(|live| live.parent.clone());
        let parent = need(parent.or(live_parent), "No parent specified")?;
        let kind = need(
            kind.or(live.as_ref().map(|live| live.kind.clone())),
            "No type specified",
        )?;
        Device {
            auto,
            ..Device::new(uuid, parent, kind)
        }
    };
    let entry = Entry::of(root, &device)?;
    if entry.exists() {
        return fail(format!(
            "Device {uuid} on {} already defined",
            device.parent
        ));
    }
    context.change(Action::Define, &device, force.force, |exchange| {
        let mut device = device.clone();
        if live.is_some() {
            device.append_attributes(&exchange.attributes()?)?;
        }
        entry.write(root, &device)
    })?;
    Ok(announce(given, &device))
}

pub fn undefine(context: &Context<'_>, uuid: Uuid, parent: Option<&str>, force: bool) -> Outcome {
    let entries = store::find(&context.host.root, Some(uuid), parent)?;
    if entries.is_empty() {
        return fail("No devices match the specified uuid");
    }
    let mut outcome = Ok(());
    for entry in entries {
        let deleted = match entry.read_or_warn() {
            Some(device) => context.change(Action::Undefine, &device, force, |_| entry.delete()),
            // It has no type to ask a callout about, and this is the way to be rid of it.
            None => entry.delete().inspect(|()| {
                let device = Device::new(uuid, entry.parent.clone(), String::new());
                managed::warn_if_undone(context.host, Action::Undefine, &device);
            }),
        };
        if let Err(failure) = deleted {
            for line in failure.lines() {
                warn(format!(
                    "Undefine of {uuid} on parent {} failed with error: {line}",
                    entry.parent
                ));
            }
            outcome = fail("Undefine failed");
        }
    }
    outcome
}

fn the_definition(context: &Context<'_>, uuid: Uuid, parent: Option<&str>) -> Outcome<Device> {
    let name = full_name(uuid, parent);
    match &store::read_named(&context.host.root, uuid, parent)?[..] {
        [] => fail(format!("Mediated device {name} is not defined")),
        [device] => Ok(device.clone()),
        _ if parent.is_some() => fail(format!("Multiple definitions found for {name}")),
        _ => fail(format!(
            "Multiple definitions found for {name}, specify a parent"
        )),
    }
}

pub fn modify(context: &Context<'_>, arguments: Modify) -> Outcome {
    let Modify {
        uuid,
        parent,
        kind,
        addattr,
        value,
        index,
        jsonfile,
        ..
    } = arguments;
    let mut device = match jsonfile {
        Some(path) if arguments.live => {
            let device = modify_live(context, uuid, parent.as_deref(), &path, arguments.defined)?;
            if !arguments.defined {
                return Ok(());
            }
            device
        }
        Some(path) => {
            let parent = need(
                parent,
                "Parent device required to modify device via json file",
            )?;
            from_file(uuid, parent, &path, open(&path)?)?
        }
        // The parser lets `--live` go without its file where another option excludes that.
        None if arguments.live && arguments.auto => {
            return fail("'auto' cannot be changed on active mdev");
        }
        None if arguments.live && arguments.manual => {
            return fail("'manual' cannot be changed on active mdev");
        }
        None if arguments.live => {
            the_running(context, uuid, parent.as_deref())?;
            return fail("'live' option must be used with 'jsonfile' option");
        }
        None => {
            let old = the_definition(context, uuid, parent.as_deref())?;
            let auto = arguments.auto || old.auto && !arguments.manual;
            Device {
                kind: kind.unwrap_or(old.kind),
                auto,
                ..old
            }
        }
    };
    let index = index.map(|index| index as usize);
    if let Some(name) = addattr {
        device.insert_attribute(index, name, need(value, "No attribute value provided")?)?;
    } else if arguments.delattr {
        device.drop_attribute(index)?;
    }
    let (root, force) = (&context.host.root, arguments.force.force);
    let entry = Entry::of(root, &device)?;
    context.change(Action::Modify, &device, force, |_| {
        entry.write(root, &device)
    })
}

fn the_running(context: &Context<'_>, uuid: Uuid, parent: Option<&str>) -> Outcome<Device> {
    let found = listing::running(context, Some(uuid), parent)
        .pop()
        .map(|(device, _)| device);
    need(
        found,
        format!("Mediated device {} is not active", full_name(uuid, parent)),
    )
}

/// Gives what the running device now is.
fn modify_live(
    context: &Context<'_>,
    uuid: Uuid,
    parent: Option<&str>,
    path: &Path,
    with_definition: bool,
) -> Outcome<Device> {
    let live = the_running(context, uuid, parent)?;
    let device = from_file(uuid, live.parent, path, open(path)?)?;
    if device.kind != live.kind {
        return fail("'type' cannot be changed on active mdev");
    }
    if with_definition && the_definition(context, uuid, Some(&device.parent))?.kind != device.kind {
        return fail("'type' of active and defined mdev does not match");
    }
    Exchange::new(&context.scripts, &device).modify_live()?;
    Ok(device)
}

pub fn start(context: &Context<'_>, arguments: Start) -> Outcome<String> {
    let Start {
        uuid: given,
        parent,
        kind,
        jsonfile,
        force,
    } = arguments;
    let uuid = given.unwrap_or_else(Uuid::new_v4);
    let device = if let Some(path) = jsonfile {
        let json = store::read_jsonfile(&path, File::open(&path))?;
        Device::from_json(
            uuid,
            need(
                parent,
                "Parent device required to start device via json file",
            )?,
            &json,
        )?
    } else {
        let defined =
            given.map(|uuid| store::read_named(&context.host.root, uuid, parent.as_deref()));
        match (&defined.transpose()?.unwrap_or_default()[..], parent, kind) {
            ([], Some(parent), Some(kind)) => Device::new(uuid, parent, kind),
            ([], None, Some(_)) => return fail("can't provide type without parent"),
            ([], _, None) => return fail("Device is insufficiently specified"),
            ([Device { parent, kind, .. }], _, Some(asked)) if asked != *kind => {
                return fail(format!(
                    "Device {uuid} already exists on parent {parent} with type {kind}"
                ));
            }
            ([device], ..) => device.clone(),
            _ => {
                return fail(format!(
                    "Multiple definitions found for device {uuid}. Please specify a parent."
                ));
            }
        }
    };
    context.change(Action::Start, &device, force.force, |_| {
        sysfs::start(context.host, &device)
    })?;
    Ok(announce(given, &device))
}

/// One that fails keeps no other from starting, and is no failure of the whole.
pub fn start_automatic(context: &Context<'_>, parent: &str) -> Outcome {
    for device in store::read_all(&context.host.root, None, Some(parent))?
        .iter()
        .filter(|device| device.auto)
    {
        if let Err(failure) = context.change(Action::Start, device, false, |_| {
            sysfs::start(context.host, device)
        }) {
            failure.lines().for_each(warn);
        }
    }
    Ok(())
}

pub fn stop(context: &Context<'_>, uuid: Uuid, force: bool) -> Outcome {
    let device = need(
        sysfs::running(context.host, uuid),
        format!("Device {uuid} is not an active mdev"),
    )?;
    context.change(Action::Stop, &device, force, |_| {
        sysfs::stop(context.host, uuid)
    })?;
    guard::warn_of_claims(context.host, uuid);
    Ok(())
}
