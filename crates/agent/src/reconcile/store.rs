//! Stores what outlasts a reboot, in `/var/lib/vgpuctl`: a record for each GPU, and the last good
//! `[host]`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vgpuctl_core::config::{Config, HostSettings};
use vgpuctl_core::model::{GpuRecord, Layout, PciAddress, Problem, ProblemCode, TypeCatalogue};
use vgpuctl_core::paths::{self, HostRoot, STATE_DIR};
use vgpuctl_host::files;
use vgpuctl_host::stored_file::StoredFile;

/// Every later release reads this version, as it is or through a migration.
const VERSION: u32 = 1;
const MAX_RECORDS: usize = 1024;

#[derive(Serialize)]
struct VersionedDocument<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

fn load<T: DeserializeOwned>(file: &StoredFile<'_>) -> io::Result<T> {
    #[derive(Deserialize)]
    struct VersionHeader {
        version: u32,
    }
    let text = file.read()?.ok_or(io::ErrorKind::NotFound)?;
    match serde_json::from_str::<VersionHeader>(&text)?.version {
        VERSION => Ok(serde_json::from_str(&text)?),
        other => Err(io::Error::other(format!(
            "it has format version {other}, and this vgpuctl reads version {VERSION}"
        ))),
    }
}

fn save(file: &StoredFile<'_>, content: &impl Serialize) -> Result<(), Problem> {
    write_json(
        file,
        &VersionedDocument {
            version: VERSION,
            content,
        },
    )
}

pub(super) fn write_json(file: &StoredFile<'_>, content: &impl Serialize) -> Result<(), Problem> {
    let text = serde_json::to_string_pretty(content)
        .map_err(|error| files::cannot_write(file.path(), &error.into()))?;
    file.write(&(text + "\n"))
}

/// Loads a versioned file from the state directory. The result is `None` if there is no such file.
pub fn load_document<T: DeserializeOwned>(
    root: &HostRoot,
    name: &str,
) -> Result<Option<T>, Problem> {
    load_checked(root, name, |_| Ok(()))
}

/// Loads a document as [`load_document`] does, and refuses one in which `check` finds a fault.
pub fn load_checked<T: DeserializeOwned>(
    root: &HostRoot,
    name: &str,
    check: impl FnOnce(&T) -> Result<(), &'static str>,
) -> Result<Option<T>, Problem> {
    let file = StoredFile::persistent(root, name);
    as_document(
        file.path(),
        load(&file).and_then(|content| check(&content).map(|()| content).map_err(io::Error::other)),
    )
}

/// Loads a document that names guests. Only root may read it, and for anyone else the problem is a warning.
pub fn load_private<T: DeserializeOwned>(
    root: &HostRoot,
    name: &str,
) -> Result<Option<T>, Problem> {
    let file = StoredFile::persistent(root, name);
    match load(&file) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(Problem::warning(
            ProblemCode::NeedsRoot,
            format!("{}: {error}", file.path().display()),
            "run as root",
        )),
        loaded => as_document(file.path(), loaded),
    }
}

fn as_document<T>(path: &Path, loaded: io::Result<T>) -> Result<Option<T>, Problem> {
    match loaded {
        Ok(content) => Ok(Some(content)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Problem::failed(
            ProblemCode::StateCorrupt,
            format!("cannot read {}: {error}", path.display()),
            "run `vgpuctl state restore` with a backup, or move the file away",
        )),
    }
}

/// Saves a document, or deletes it if `content` is `None`.
pub fn save_document(
    root: &HostRoot,
    name: &str,
    content: Option<&impl Serialize>,
) -> Result<(), Problem> {
    let file = StoredFile::persistent(root, name);
    content.map_or_else(|| file.remove(), |content| save(&file, content))
}

pub(super) fn is_sound(layout: &Layout) -> bool {
    let uuids: BTreeSet<_> = layout.vgpus.iter().map(|vgpu| vgpu.uuid).collect();
    let compute_fits = layout.mig_instances.iter().all(|instance| {
        instance.compute.len() <= 8 && instance.compute.iter().all(|slices| *slices <= 8)
    });
    uuids.len() == layout.vgpus.len()
        && layout.vgpus.len() <= 1024
        && layout.mig_instances.len() <= 16
        && compute_fits
}

pub struct GpuRecordStore<'a> {
    root: &'a HostRoot,
}

impl<'a> GpuRecordStore<'a> {
    pub fn new(root: &'a HostRoot) -> Self {
        Self { root }
    }

    fn record_file(&self, gpu: PciAddress) -> StoredFile<'a> {
        StoredFile::persistent(self.root, &paths::RECORDS.name(gpu))
    }

    pub fn load_all(&self) -> Result<BTreeMap<PciAddress, Result<GpuRecord, Problem>>, Problem> {
        let dir = self
            .root
            .state_path(paths::RECORDS.dir().trim_end_matches('/'));
        let unlisted = |error| {
            Problem::failed(
                ProblemCode::StateUnreadable,
                format!("cannot read {}: {error}", dir.display()),
                "fix that directory",
            )
        };
        let names =
            StoredFile::persistent_names(self.root, paths::RECORDS.dir()).map_err(unlisted)?;
        let gpus: Vec<PciAddress> = paths::RECORDS.gpus(names).collect();
        if gpus.len() > MAX_RECORDS {
            return Err(unlisted(io::Error::other(format!(
                "it has more than {MAX_RECORDS} records"
            ))));
        }
        Ok(gpus
            .into_iter()
            .filter_map(|gpu| Some((gpu, self.load(gpu)?)))
            .collect())
    }

    /// Returns `None` for a GPU that has no record.
    pub fn load(&self, gpu: PciAddress) -> Option<Result<GpuRecord, Problem>> {
        let file = self.record_file(gpu);
        let loaded = load(&file);
        if loaded
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        {
            return None;
        }
        let check = |record: GpuRecord| {
            let is_valid = record.pci_address == gpu
                && is_sound(&record.applied)
                && record.pending.iter().all(is_sound);
            if !is_valid {
                return Err(io::Error::other(
                    "it describes no layout that this GPU could have",
                ));
            }
            // The driver gives the catalogue anew, so a bad one must not cost the layout.
            Ok(GpuRecord {
                catalogue: record.catalogue.filter(TypeCatalogue::is_plausible),
                ..record
            })
        };
        Some(loaded.and_then(check).map_err(|error| {
            let message = format!(
                "the stored layout {} cannot be read, so nothing is removed from {gpu}: {error}",
                file.path().display()
            );
            let remedy = format!(
                "run `vgpuctl state restore` with a backup, or set the file aside with `vgpuctl unmanage {gpu}`"
            );
            Problem::failed(ProblemCode::StateCorrupt, message, remedy)
        }))
    }

    pub fn save(&self, record: &GpuRecord) -> Result<(), Problem> {
        save(&self.record_file(record.pci_address), record)
    }

    pub fn forget(&self, gpu: PciAddress) -> Result<(), Problem> {
        self.record_file(gpu).remove()
    }

    /// Keeps a file that cannot be read under another name, which it gives.
    pub fn set_aside(&self, gpu: PciAddress) -> Result<PathBuf, Problem> {
        self.record_file(gpu).set_aside()
    }

    /// Returns the `[host]` settings in force. A broken or emptied config must not hide the
    /// directories in which guests claim their devices, so the last good `[host]` stands in for it.
    pub fn host_settings(
        &self,
        config: &Config,
        writes: bool,
        problems: &mut Vec<Problem>,
    ) -> HostSettings {
        let file = StoredFile::persistent(self.root, paths::HOST_SETTINGS);
        let check = |settings: HostSettings| {
            if settings.is_valid() {
                Ok(settings)
            } else {
                Err(io::Error::other(
                    "it has settings that no config could have",
                ))
            }
        };
        let stored = match load(&file).and_then(check) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(HostSettings::default()),
            other => other,
        };
        let configured = &config.settings.host;
        if config.problems.is_empty()
            && (!config.definitions.is_empty()
                || !config.pools.is_empty()
                || *configured != HostSettings::default())
        {
            if writes && stored.as_ref().ok() != Some(configured) {
                problems.extend(save(&file, configured).err());
            }
            let mut settings = configured.clone();
            for dir in stored.unwrap_or_default().domain_dirs {
                if !configured.domain_dirs.contains(&dir) && self.root.path(&dir).exists() {
                    let message = format!(
                        "{dir} has left `domain_dirs`, so after this `apply` its domains claim nothing"
                    );
                    problems.push(Problem::warning(
                        ProblemCode::DomainDirDropped,
                        message,
                        "put it back if guests are still defined there",
                    ));
                    settings.domain_dirs.push(dir);
                }
            }
            return settings;
        }
        stored.unwrap_or_else(|error| {
            let message = format!("cannot read {}: {error}", file.path().display());
            problems.push(Problem::failed(
                ProblemCode::StateCorrupt,
                message,
                "the next `apply` of a good config writes it anew",
            ));
            // The stored `domain_dirs` are lost. Naming the file as one makes every device count as
            // claimed.
            HostSettings::with_domain_dir(format!("{STATE_DIR}/{}", paths::HOST_SETTINGS))
        })
    }
}
