//! The files in `/etc/mdevctl.d`, under parents of any name. Those that vgpuctl has set aside are
//! elsewhere, and are never looked at.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;
use uuid::Uuid;
use vgpuctl_core::paths::Root;
use vgpuctl_host::{definitions, files};

use crate::device::{Device, is_file_name};
use crate::messages::{Failure, Outcome, fail, warn};

const MAX_BYTES: u64 = 1 << 20;

/// A definition, which may or may not be readable.
pub struct Entry {
    uuid: Uuid,
    pub parent: String,
    path: PathBuf,
}

impl Entry {
    /// Where this definition is, or would be.
    pub fn at(root: &Root, parent: &str, uuid: Uuid) -> Outcome<Self> {
        if !is_file_name(parent) {
            return fail(format!("Invalid parent name {parent:?}"));
        }
        let path = definitions::file_in(&root.path(definitions::DIR).join(parent), uuid);
        Ok(Self {
            uuid,
            parent: parent.to_owned(),
            path,
        })
    }

    pub fn of(root: &Root, device: &Device) -> Outcome<Self> {
        Self::at(root, &device.parent, device.uuid)
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    pub fn read(&self) -> Outcome<Device> {
        let read = || {
            let bytes = files::read(&self.path, MAX_BYTES).map_err(Failure::new)?;
            let json = serde_json::from_slice(&bytes).map_err(Failure::new)?;
            Device::from_json(self.uuid, self.parent.clone(), &json)
        };
        let named =
            |why: Failure| format!("Unable to read definition {:?}: {}", self.path, why.message);
        read().map_err(named).map_err(Failure::new)
    }

    pub fn read_or_warn(&self) -> Option<Device> {
        self.read().map_err(|failure| warn(failure.message)).ok()
    }

    pub fn write(&self, root: &Root, device: &Device) -> Outcome {
        let failed = |error| {
            Failure::caused(
                format!("Failed to write config for device {}", self.uuid),
                error,
            )
        };
        let text = format!("{:#}", device.to_json());
        if text.len() as u64 > MAX_BYTES {
            return Err(failed(too_large()));
        }
        // At the top, where no reader takes a file for a definition. With no lock to keep other writers
        // off the name, it has to be this process's own.
        let temporary =
            root.path(definitions::DIR)
                .join(format!(".{}.{}.new", self.uuid, std::process::id()));
        files::replace_through(&temporary, &self.path, text.as_bytes()).map_err(failed)
    }

    pub fn delete(&self) -> Outcome {
        files::remove(&self.path).map_err(|error| {
            Failure::caused(format!("Failed to remove file {:?}", self.path), error)
        })
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!("it is larger than {MAX_BYTES} bytes"))
}

/// By parent, and then by UUID. As in mdevctl, links are passed over.
pub fn find(root: &Root, uuid: Option<Uuid>, parent: Option<&str>) -> Outcome<Vec<Entry>> {
    let unlisted = |dir: &Path, error| format!("Unable to read directory {dir:?}: {error}");
    let top = root.path(definitions::DIR);
    let mut entries = Vec::new();
    for dir in files::list(&top).map_err(|error| Failure::new(unlisted(&top, error)))? {
        let Some(name) = files::name_as::<String>(&dir) else {
            continue;
        };
        if parent.is_some_and(|parent| parent != name) || dir.is_symlink() || !dir.is_dir() {
            continue;
        }
        let paths = files::list(&dir)
            .map_err(|error| warn(unlisted(&dir, error)))
            .unwrap_or_default();
        for path in paths
            .into_iter()
            .filter(|path| !path.is_symlink() && path.is_file())
        {
            match files::name_as(&path) {
                Some(found) if uuid.is_some_and(|uuid| uuid != found) => {}
                Some(found) => entries.push(Entry {
                    uuid: found,
                    parent: name.clone(),
                    path,
                }),
                None => warn_of_stray(path.file_name().unwrap_or_default().display()),
            }
        }
    }
    entries.sort_by(|a, b| (&a.parent, a.uuid).cmp(&(&b.parent, b.uuid)));
    Ok(entries)
}

pub fn warn_of_stray(name: impl std::fmt::Display) {
    warn(format!("Can't determine uuid for file '{name}'"));
}

/// One that cannot be read is named, and hides no other.
pub fn read_all(root: &Root, uuid: Option<Uuid>, parent: Option<&str>) -> Outcome<Vec<Device>> {
    Ok(find(root, uuid, parent)?
        .iter()
        .filter_map(Entry::read_or_warn)
        .collect())
}

/// For a verb that acts on one UUID, which must not pass for undefined because its file is corrupt.
pub fn read_named(root: &Root, uuid: Uuid, parent: Option<&str>) -> Outcome<Vec<Device>> {
    let read: Vec<_> = find(root, Some(uuid), parent)?
        .iter()
        .map(Entry::read)
        .collect();
    if read.iter().all(Result::is_err) {
        return read.into_iter().collect();
    }
    Ok(read
        .into_iter()
        .filter_map(|one| one.map_err(|failure| warn(failure.message)).ok())
        .collect())
}

/// The content of `--jsonfile`, which is a pipe when libvirt calls.
pub fn read_jsonfile(path: &Path, opened: io::Result<File>) -> Outcome<Value> {
    let read = || {
        let mut text = String::new();
        let length = opened?.take(MAX_BYTES + 1).read_to_string(&mut text)?;
        if length as u64 > MAX_BYTES {
            Err(too_large())
        } else {
            Ok(text)
        }
    };
    let text = read()
        .map_err(|error| Failure::caused(format!("Unable to read jsonfile {path:?}"), error))?;
    serde_json::from_str(&text).map_err(Failure::new)
}
