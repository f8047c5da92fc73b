//! The verbs that change a definition or a device. Where a command has several faults, the order of
//! the checks decides which is reported, and so is mdevctl's.

use std::fs::File;
use std::path::Path;

use uuid::Uuid;

use crate::args::{DefineArgs, ModifyArgs, StartArgs};
use crate::callouts::CalloutSession;
use crate::device::Mdev;
use crate::messages::{MdevctlError, MdevctlResult, fail, warn};
use crate::scripts::CalloutAction;
use crate::store::{self, MdevctlDefinitionPath};
use crate::{MdevctlContext, guard, listing, managed, sysfs};

impl MdevctlContext<'_> {
    /// Makes a change between the calls to the callouts, and warns if it will not last. Every
    /// change goes through here.
    fn change(
        &self,
        action: CalloutAction,
        device: &Mdev,
        force: bool,
        act: impl FnOnce(&mut CalloutSession<'_>) -> MdevctlResult,
    ) -> MdevctlResult {
        CalloutSession::new(&self.scripts, device).run_with_callouts(action, force, act)?;
        managed::warn_if_undone(self.host, action, device);
        Ok(())
    }
}

/// The UUID is printed only for a caller that does not know it.
fn new_uuid_line(given_uuid: Option<Uuid>, device: &Mdev) -> String {
    if given_uuid.is_some() {
        String::new()
    } else {
        format!("{}\n", device.uuid)
    }
}

fn require<T>(value: Option<T>, message: impl std::fmt::Display) -> MdevctlResult<T> {
    value.ok_or_else(|| MdevctlError::new(message))
}

fn open(path: &Path) -> MdevctlResult<File> {
    File::open(path)
        .map_err(|error| MdevctlError::caused(format!("Unable to read file {path:?}"), error))
}

fn from_file(uuid: Uuid, parent: String, path: &Path, file: File) -> MdevctlResult<Mdev> {
    Mdev::from_json(uuid, parent, &store::read_jsonfile(path, Ok(file))?)
}

fn full_name(uuid: Uuid, parent: Option<&str>) -> String {
    parent.map_or_else(|| uuid.to_string(), |parent| format!("{parent}/{uuid}"))
}

pub fn define(context: &MdevctlContext<'_>, arguments: DefineArgs) -> MdevctlResult<String> {
    let DefineArgs {
        uuid: given_uuid,
        auto,
        parent,
        kind: mdev_type,
        jsonfile,
        force,
    } = arguments;
    let root = &context.host.root;
    let uuid = given_uuid.unwrap_or_else(Uuid::new_v4);
    let live = sysfs::running(context.host, uuid);
    let copies_attributes = live.is_some() && jsonfile.is_none();
    let device = if let Some(path) = jsonfile {
        let file = open(&path)?;
        let parent = require(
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
        // A running mdev supplies its parent only together with its type.
        let (parent, mdev_type) = match live {
            Some(live) if mdev_type.is_none() => {
                (parent.or(Some(live.parent)), Some(live.mdev_type))
            }
            _ => (parent, mdev_type),
        };
        let parent = require(parent, "No parent specified")?;
        let mdev_type = require(mdev_type, "No type specified")?;
        Mdev {
            auto,
            ..Mdev::new(uuid, parent, mdev_type)
        }
    };
    let file = MdevctlDefinitionPath::of(root, &device)?;
    if file.exists() {
        return fail(format!(
            "Device {uuid} on {} already defined",
            device.parent
        ));
    }
    context.change(CalloutAction::Define, &device, force.force, |exchange| {
        let mut device = device.clone();
        if copies_attributes {
            device.append_attributes(&exchange.attributes()?)?;
        }
        file.write(root, &device)
    })?;
    Ok(new_uuid_line(given_uuid, &device))
}

pub fn undefine(
    context: &MdevctlContext<'_>,
    uuid: Uuid,
    parent: Option<&str>,
    force: bool,
) -> MdevctlResult {
    let files = store::find(&context.host.root, Some(uuid), parent)?;
    if files.is_empty() {
        return fail("No devices match the specified uuid");
    }
    let mut outcome = Ok(());
    for file in files {
        let deleted = match file.read_or_warn() {
            Some(device) => {
                context.change(CalloutAction::Undefine, &device, force, |_| file.delete())
            }
            // An unreadable definition has no type to ask a callout about, and `undefine` is the
            // way to be rid of it.
            None => file.delete().inspect(|()| {
                let device = Mdev::new(uuid, file.parent.clone(), String::new());
                managed::warn_if_undone(context.host, CalloutAction::Undefine, &device);
            }),
        };
        if let Err(failure) = deleted {
            for line in failure.lines() {
                warn(format!(
                    "Undefine of {uuid} on parent {} failed with error: {line}",
                    file.parent
                ));
            }
            outcome = fail("Undefine failed");
        }
    }
    outcome
}

fn find_definition(
    context: &MdevctlContext<'_>,
    uuid: Uuid,
    parent: Option<&str>,
) -> MdevctlResult<Mdev> {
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

pub fn modify(context: &MdevctlContext<'_>, arguments: ModifyArgs) -> MdevctlResult {
    let ModifyArgs {
        uuid,
        parent,
        kind: mdev_type,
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
            let parent = require(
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
            find_running(context, uuid, parent.as_deref())?;
            return fail("'live' option must be used with 'jsonfile' option");
        }
        None => {
            let old = find_definition(context, uuid, parent.as_deref())?;
            let auto = arguments.auto || old.auto && !arguments.manual;
            Mdev {
                mdev_type: mdev_type.unwrap_or(old.mdev_type),
                auto,
                ..old
            }
        }
    };
    let index = index.map(|index| index as usize);
    if let Some(name) = addattr {
        device.insert_attribute(index, name, require(value, "No attribute value provided")?)?;
    } else if arguments.delattr {
        device.drop_attribute(index)?;
    }
    let root = &context.host.root;
    let file = MdevctlDefinitionPath::of(root, &device)?;
    context.change(
        CalloutAction::Modify,
        &device,
        arguments.force.force,
        |_| file.write(root, &device),
    )
}

fn find_running(
    context: &MdevctlContext<'_>,
    uuid: Uuid,
    parent: Option<&str>,
) -> MdevctlResult<Mdev> {
    let found = listing::running(context, Some(uuid), parent).pop();
    require(
        found.map(|(device, _)| device),
        format!("Mediated device {} is not active", full_name(uuid, parent)),
    )
}

/// Has a callout apply the file to the running mdev, and returns the mdev's new description.
fn modify_live(
    context: &MdevctlContext<'_>,
    uuid: Uuid,
    parent: Option<&str>,
    path: &Path,
    with_definition: bool,
) -> MdevctlResult<Mdev> {
    let live = find_running(context, uuid, parent)?;
    let device = from_file(uuid, live.parent, path, open(path)?)?;
    if device.mdev_type != live.mdev_type {
        return fail("'type' cannot be changed on active mdev");
    }
    if with_definition
        && find_definition(context, uuid, Some(&device.parent))?.mdev_type != device.mdev_type
    {
        return fail("'type' of active and defined mdev does not match");
    }
    CalloutSession::new(&context.scripts, &device).modify_live()?;
    Ok(device)
}

pub fn start(context: &MdevctlContext<'_>, arguments: StartArgs) -> MdevctlResult<String> {
    let StartArgs {
        uuid: given_uuid,
        parent,
        kind: mdev_type,
        jsonfile,
        force,
    } = arguments;
    let uuid = given_uuid.unwrap_or_else(Uuid::new_v4);
    let device = if let Some(path) = jsonfile {
        let json = store::read_jsonfile(&path, File::open(&path))?;
        Mdev::from_json(
            uuid,
            require(
                parent,
                "Parent device required to start device via json file",
            )?,
            &json,
        )?
    } else {
        let defined = match given_uuid {
            Some(uuid) => store::read_named(&context.host.root, uuid, parent.as_deref())?,
            None => Vec::new(),
        };
        match (&defined[..], parent, mdev_type) {
            ([], Some(parent), Some(mdev_type)) => Mdev::new(uuid, parent, mdev_type),
            ([], None, Some(_)) => return fail("can't provide type without parent"),
            ([], _, None) => return fail("Device is insufficiently specified"),
            (
                [
                    Mdev {
                        parent, mdev_type, ..
                    },
                ],
                _,
                Some(asked),
            ) if asked != *mdev_type => {
                return fail(format!(
                    "Device {uuid} already exists on parent {parent} with type {mdev_type}"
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
    context.change(CalloutAction::Start, &device, force.force, |_| {
        sysfs::start(context.host, &device)
    })?;
    Ok(new_uuid_line(given_uuid, &device))
}

/// Starts the mdevs that are defined as `auto` on a parent. An mdev that fails keeps no other from
/// starting, and does not fail the verb.
pub fn start_automatic(context: &MdevctlContext<'_>, parent: &str) -> MdevctlResult {
    let devices = store::read_all(&context.host.root, None, Some(parent))?;
    for device in devices.iter().filter(|device| device.auto) {
        let started = context.change(CalloutAction::Start, device, false, |_| {
            sysfs::start(context.host, device)
        });
        if let Err(failure) = started {
            for line in failure.lines() {
                warn(line);
            }
        }
    }
    Ok(())
}

pub fn stop(context: &MdevctlContext<'_>, uuid: Uuid, force: bool) -> MdevctlResult {
    let device = require(
        sysfs::running(context.host, uuid),
        format!("Device {uuid} is not an active mdev"),
    )?;
    context.change(CalloutAction::Stop, &device, force, |_| {
        sysfs::stop(context.host, uuid)
    })?;
    guard::warn_of_claims(context.host, uuid);
    Ok(())
}
