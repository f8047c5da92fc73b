//! The files in `/etc/mdevctl.d`, under parents of any name. Those that vgpuctl has set aside are
//! elsewhere, and are never looked at.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;
use uuid::Uuid;
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::{definitions, files};

use crate::device::{Mdev, is_file_name};
use crate::messages::{MdevctlError, MdevctlResult, fail, warn};

const MAX_BYTES: u64 = 1 << 20;

/// The file of an mdevctl definition, which may or may not be readable.
pub struct MdevctlDefinitionPath {
    uuid: Uuid,
    pub parent: String,
    path: PathBuf,
}

impl MdevctlDefinitionPath {
    /// Returns the file in which this mdev's definition is, or would be.
    pub fn of(root: &HostRoot, device: &Mdev) -> MdevctlResult<Self> {
        let parent = device.parent.clone();
        if !is_file_name(&parent) {
            return fail(format!("Invalid parent name {parent:?}"));
        }
        let uuid = device.uuid;
        let path = definitions::file_in(&root.path(definitions::DIR).join(&parent), uuid);
        Ok(Self { uuid, parent, path })
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    pub fn read(&self) -> MdevctlResult<Mdev> {
        let read = || {
            let bytes = files::read(&self.path, MAX_BYTES).map_err(MdevctlError::new)?;
            let json = serde_json::from_slice(&bytes).map_err(MdevctlError::new)?;
            Mdev::from_json(self.uuid, self.parent.clone(), &json)
        };
        let named = |why: MdevctlError| {
            format!("Unable to read definition {:?}: {}", self.path, why.message)
        };
        read().map_err(named).map_err(MdevctlError::new)
    }

    pub fn read_or_warn(&self) -> Option<Mdev> {
        self.read().map_err(|failure| warn(failure.message)).ok()
    }

    pub fn write(&self, root: &HostRoot, device: &Mdev) -> MdevctlResult {
        let failed = |error| {
            MdevctlError::caused(
                format!("Failed to write config for device {}", self.uuid),
                error,
            )
        };
        let text = format!("{:#}", device.to_json());
        if text.len() as u64 > MAX_BYTES {
            return Err(failed(too_large()));
        }
        // The temporary file is in the top directory, where no reader takes a file for a
        // definition. With no lock to keep other writers off the name, it has to be this process's
        // own.
        let temporary =
            root.path(definitions::DIR)
                .join(format!(".{}.{}.new", self.uuid, std::process::id()));
        files::replace_through(&temporary, &self.path, text.as_bytes()).map_err(failed)
    }

    pub fn delete(&self) -> MdevctlResult {
        files::remove(&self.path).map_err(|error| {
            MdevctlError::caused(format!("Failed to remove file {:?}", self.path), error)
        })
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!("it is larger than {MAX_BYTES} bytes"))
}

/// Lists the definitions' files, sorted by parent and then by UUID. As in mdevctl, links are passed
/// over.
pub fn find(
    root: &HostRoot,
    uuid: Option<Uuid>,
    parent: Option<&str>,
) -> MdevctlResult<Vec<MdevctlDefinitionPath>> {
    let unlisted = |dir: &Path, error| format!("Unable to read directory {dir:?}: {error}");
    let top = root.path(definitions::DIR);
    let mut found_files = Vec::new();
    for dir in files::list(&top).map_err(|error| MdevctlError::new(unlisted(&top, error)))? {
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
                Some(found) => found_files.push(MdevctlDefinitionPath {
                    uuid: found,
                    parent: name.clone(),
                    path,
                }),
                None => warn_of_bad_name(path.file_name().unwrap_or_default().display()),
            }
        }
    }
    found_files.sort_by(|a, b| (&a.parent, a.uuid).cmp(&(&b.parent, b.uuid)));
    Ok(found_files)
}

pub fn warn_of_bad_name(name: impl std::fmt::Display) {
    warn(format!("Can't determine uuid for file '{name}'"));
}

/// Reads the definitions. A file that cannot be read is named in a warning, and hides no other.
pub fn read_all(
    root: &HostRoot,
    uuid: Option<Uuid>,
    parent: Option<&str>,
) -> MdevctlResult<Vec<Mdev>> {
    Ok(find(root, uuid, parent)?
        .iter()
        .filter_map(MdevctlDefinitionPath::read_or_warn)
        .collect())
}

/// Reads the definitions of one UUID, and fails if none is readable. The UUID must not pass for
/// undefined because its file is corrupt.
pub fn read_named(root: &HostRoot, uuid: Uuid, parent: Option<&str>) -> MdevctlResult<Vec<Mdev>> {
    let read: Vec<_> = find(root, Some(uuid), parent)?
        .iter()
        .map(MdevctlDefinitionPath::read)
        .collect();
    if read.iter().all(Result::is_err) {
        return read.into_iter().collect();
    }
    Ok(read
        .into_iter()
        .filter_map(|one| one.map_err(|failure| warn(failure.message)).ok())
        .collect())
}

/// Reads the content of `--jsonfile`, which is a pipe when libvirt calls.
pub fn read_jsonfile(path: &Path, opened: io::Result<File>) -> MdevctlResult<Value> {
    let read = || {
        let mut text = String::new();
        let length = opened?.take(MAX_BYTES + 1).read_to_string(&mut text)?;
        if length as u64 > MAX_BYTES {
            Err(too_large())
        } else {
            Ok(text)
        }
    };
    let text = read().map_err(|error| {
        MdevctlError::caused(format!("Unable to read jsonfile {path:?}"), error)
    })?;
    serde_json::from_str(&text).map_err(MdevctlError::new)
}
