//! Reads and writes mdevctl definitions, the files `/etc/mdevctl.d/<parent>/<uuid>` that mdevctl
//! and libvirt read.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_core::model::{
    MdevctlDefinition, ObservedGpu, PciAddress, Problem, ProblemCode, VgpuParams, VgpuTypeId,
};
use vgpuctl_core::paths::{self, HostRoot};

use crate::files;

pub const DIR: &str = "/etc/mdevctl.d";
const PARAMS_ATTR: &str = "nvidia/vgpu_params";
const MAX_FILE_BYTES: u64 = 64 << 10;
/// Each definition may join a layout, whose planning takes more than linear time.
const MAX_PER_PARENT: usize = 256;
const MAX_DEFINITIONS: usize = 4096;

/// The JSON in the file of an mdevctl definition.
#[derive(Deserialize, Serialize)]
#[serde(expecting = "an mdevctl definition")]
struct MdevctlDefinitionJson {
    mdev_type: VgpuTypeId,
    start: String,
    #[serde(default)]
    attrs: Vec<BTreeMap<String, String>>,
}

impl MdevctlDefinitionJson {
    fn into_definition(self, parent: PciAddress, uuid: Uuid, aside: bool) -> MdevctlDefinition {
        let params = self
            .attrs
            .iter()
            .rev()
            .find_map(|attr| attr.get(PARAMS_ATTR));
        let params = params
            .map(|text| VgpuParams::from_driver(text))
            .unwrap_or_default();
        let names = self.attrs.into_iter().flat_map(BTreeMap::into_keys);
        MdevctlDefinition {
            parent,
            uuid,
            type_id: self.mdev_type,
            auto: self.start == "auto",
            aside,
            params,
            other_attrs: names.filter(|name| name != PARAMS_ATTR).collect(),
        }
    }
}

fn read(path: &Path) -> io::Result<MdevctlDefinitionJson> {
    Ok(serde_json::from_slice(&files::read(path, MAX_FILE_BYTES)?)?)
}

pub struct MdevctlListing {
    pub defined: Vec<MdevctlDefinition>,
    /// Each file that cannot be read has a warning here. One bad file hides no other.
    pub problems: Vec<Problem>,
    /// These are the warnings' messages for the files that root cannot read either.
    pub corrupt: Vec<String>,
    /// The parents that were skipped for having too many definitions.
    pub overfull: Vec<PciAddress>,
}

pub fn read_all(root: &HostRoot) -> MdevctlListing {
    read_in(root, files::list)
}

/// Reads one GPU's definitions. No other GPU's directory is listed, so the cost does not grow with
/// the host.
pub fn read_for_gpu(root: &HostRoot, gpu: &ObservedGpu) -> Vec<MdevctlDefinition> {
    let functions = gpu.functions();
    read_in(root, |base_dir| {
        Ok(functions
            .iter()
            .map(|parent| base_dir.join(parent.to_string()))
            .collect())
    })
    .defined
}

/// `parents_in` gives the directories to read, of those in `/etc/mdevctl.d` or its like.
fn read_in(
    root: &HostRoot,
    parents_in: impl Fn(&Path) -> io::Result<Vec<PathBuf>>,
) -> MdevctlListing {
    let mut defined = Vec::new();
    let mut problems = Vec::new();
    let mut corrupt = Vec::new();
    let mut overfull = Vec::new();
    let mut warn = |path: &Path, error: io::Error| {
        let remedy = match error.kind() {
            io::ErrorKind::PermissionDenied => "run as root to take it into account",
            io::ErrorKind::QuotaExceeded => "delete those of mdevs that are gone",
            _ if path.starts_with(root.path(paths::MDEVCTL_ASIDE)) => {
                "the next `apply`, or the daemon, moves it away"
            }
            _ => {
                "fix or delete it: one such file makes `mdevctl list --defined` fail for the whole host"
            }
        };
        let message = format!("cannot read {}: {error}", path.display());
        if error.kind() != io::ErrorKind::PermissionDenied {
            corrupt.push(message.clone());
        }
        problems.push(Problem::warning(
            ProblemCode::MdevctlUnreadable,
            message,
            remedy,
        ));
    };
    let mut dirs = Vec::new();
    let mut remaining = MAX_DEFINITIONS;
    for (base_dir, aside) in [
        (root.path(DIR), false),
        (root.path(paths::MDEVCTL_ASIDE), true),
    ] {
        match parents_in(&base_dir) {
            Ok(parents) => dirs.extend(parents.into_iter().map(|dir| (dir, aside))),
            Err(error) => warn(&base_dir, error),
        }
    }
    for (dir, aside) in dirs {
        let Some(parent) =
            files::name_as::<PciAddress>(&dir).filter(|parent| dir.ends_with(parent.to_string()))
        else {
            continue;
        };
        let paths = files::list(&dir)
            .map_err(|error| warn(&dir, error))
            .unwrap_or_default();
        if paths.len() > MAX_PER_PARENT.min(remaining) {
            let cause = format!(
                "there are more than {MAX_PER_PARENT} files here, or {MAX_DEFINITIONS} in all"
            );
            warn(&dir, io::Error::new(io::ErrorKind::QuotaExceeded, cause));
            overfull.push(parent);
            continue;
        }
        remaining -= paths.len();
        for path in paths {
            let Some(uuid) = files::name_as(&path) else {
                continue;
            };
            match read(&path) {
                Ok(file) => defined.push(file.into_definition(parent, uuid, aside)),
                Err(error) => warn(&path, error),
            }
        }
    }
    MdevctlListing {
        defined,
        problems,
        corrupt,
        overfull,
    }
}

fn path(root: &HostRoot, base_dir: &str, parent: PciAddress, uuid: Uuid) -> PathBuf {
    file_in(&root.path(base_dir).join(parent.to_string()), uuid)
}

/// Gives the file that has this UUID in any spelling, or else the one to make.
pub fn file_in(dir: &Path, uuid: Uuid) -> PathBuf {
    let mut paths = files::list_or_empty(dir).into_iter();
    let existing = paths.find(|path| files::name_as(path) == Some(uuid));
    existing.unwrap_or_else(|| dir.join(uuid.to_string()))
}

/// Gives a definition as it is on disk, whether or not it is set aside.
pub fn read_text(root: &HostRoot, parent: PciAddress, uuid: Uuid) -> Option<String> {
    let bytes = [DIR, paths::MDEVCTL_ASIDE]
        .into_iter()
        .find_map(|base_dir| files::read(&path(root, base_dir, parent, uuid), MAX_FILE_BYTES).ok());
    String::from_utf8(bytes?).ok()
}

/// Writes a definition, and keeps the attributes that it has. The definition pins a slot exactly if
/// the mdev's `live` parameters, where known, do.
pub fn write(
    root: &HostRoot,
    parent: PciAddress,
    uuid: Uuid,
    type_id: &VgpuTypeId,
    live: Option<&VgpuParams>,
) -> Result<(), Problem> {
    let old = read_text(root, parent, uuid)
        .and_then(|text| serde_json::from_str::<MdevctlDefinitionJson>(&text).ok());
    let mut attrs = old.map(|old| old.attrs).unwrap_or_default();
    if let Some(live) = live {
        follow_pin(&mut attrs, live);
    }
    // udev would start an `auto` mdev before its MIG instance exists.
    let content = MdevctlDefinitionJson {
        mdev_type: type_id.clone(),
        start: "manual".into(),
        attrs,
    };
    write_text(
        root,
        parent,
        uuid,
        &serde_json::to_vec_pretty(&content).unwrap_or_default(),
    )
}

/// One write sets all of a vGPU's parameters, so the others go with the pin.
fn follow_pin(attrs: &mut Vec<BTreeMap<String, String>>, live: &VgpuParams) {
    let is_replaced =
        |text: &String| live.has_pinned_slot() || VgpuParams::from_driver(text).has_pinned_slot();
    attrs.retain(|attr| !attr.get(PARAMS_ATTR).is_some_and(is_replaced));
    if live.has_pinned_slot() {
        // mdevctl writes the value as it is, and the driver drops the last character.
        attrs.push(BTreeMap::from([(
            PARAMS_ATTR.to_owned(),
            format!("{live}\n"),
        )]));
    }
}

pub fn write_text(
    root: &HostRoot,
    parent: PciAddress,
    uuid: Uuid,
    text: &[u8],
) -> Result<(), Problem> {
    let [path, aside] =
        [DIR, paths::MDEVCTL_ASIDE].map(|base_dir| path(root, base_dir, parent, uuid));
    // mdevctl passes over plain files at the top, and SELinux gives them the right label there.
    files::replace_from(&root.path(DIR), &path, text).map_err(files::write_problem(&path))?;
    remove(&aside)
}

pub fn delete(root: &HostRoot, parent: PciAddress, uuid: Uuid) -> Result<(), Problem> {
    remove(&path(root, DIR, parent, uuid))?;
    remove(&path(root, paths::MDEVCTL_ASIDE, parent, uuid))
}

/// Moves away each definition that is damaged while it is set aside. It is written anew from the
/// record when its mdev returns.
pub fn drop_damaged_aside(root: &HostRoot) -> Vec<Problem> {
    let dirs = files::list_or_empty(&root.path(paths::MDEVCTL_ASIDE));
    let paths = dirs.iter().flat_map(|dir| files::list_or_empty(dir));
    let is_damaged = |path: &PathBuf| {
        files::name_as::<Uuid>(path).is_some()
            && read(path).is_err_and(|error| {
                matches!(
                    error.kind(),
                    io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof
                )
            })
    };
    let move_away = |path: PathBuf| match files::move_aside(&path, "corrupt") {
        Ok(_) => super::stored_file::repaired_warning(&format!("{} is damaged", path.display())),
        Err(problem) => problem,
    };
    paths.filter(is_damaged).map(move_away).collect()
}

/// Moves a definition out of `/etc/mdevctl.d`. The result is false if there is no such definition.
pub fn set_aside(root: &HostRoot, parent: PciAddress, uuid: Uuid) -> Result<bool, Problem> {
    let [path, aside] =
        [DIR, paths::MDEVCTL_ASIDE].map(|base_dir| path(root, base_dir, parent, uuid));
    let Ok(bytes) = files::read(&path, MAX_FILE_BYTES) else {
        return Ok(false);
    };
    files::replace(&aside, &bytes).map_err(files::write_problem(&aside))?;
    remove(&path).map(|()| true)
}

fn remove(path: &Path) -> Result<(), Problem> {
    files::remove(path).map_err(files::write_problem(path))
}
