//! Takes a host over from whatever set its GPUs up, and hands it back.
//!
//! No unit is stopped, for some disable the VFs when they stop. They are only kept from starting at the next
//! boot, and only once vgpuctl is able to take their place there.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Draft, from_host};
use crate::config::{Config, Source};
use crate::host::owners::{self, Link};
use crate::host::{self, Host, definitions, files};
use crate::model::{PciAddress, Problem, TypeId, listed};
use crate::reconcile::{self, Progress, Report, Request, State, load_document, save_document};

const FILE: &str = "adoption.json";
const SERVICE: &str = "vgpuctl.service";

/// How the host was, as far as adopting it changed that.
#[derive(Default, Serialize, Deserialize)]
struct Adoption {
    links: Vec<Link>,
    vgpus: Vec<Former>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Former {
    parent: PciAddress,
    uuid: Uuid,
    #[serde(rename = "type")]
    type_id: TypeId,
    /// Its mdevctl definition had udev start it.
    auto: bool,
}

pub struct Takeover {
    /// For the GPUs that no definition selects.
    pub draft: Draft,
    pub links: Vec<Link>,
    pub enables_service: bool,
    /// Mdevs that udev starts, and that vgpuctl is to start instead.
    pub automatic: Vec<Uuid>,
    path: PathBuf,
    vgpus: Vec<Former>,
}

impl Takeover {
    /// `report` is of a look at every GPU under `config`, which is that in `/etc/vgpuctl`.
    pub fn plan(host: &Host, config: &Config, report: &Report) -> Self {
        let links = owners::known(&host.root);
        // A config of the operator's may leave GPUs out on purpose, unless these are about to lose their owner.
        let covers_all = config.definitions.is_empty() || !links.is_empty();
        let mut draft =
            from_host(host, report.gpus.iter().filter(|found| covers_all && found.definition.is_none()));
        let defined = definitions::read_all(&host.root).0;
        let is_kept = |found: &&reconcile::GpuReport| {
            found.definition.is_none() && covers_all || found.state != State::Unmanaged
        };
        let former = report.gpus.iter().filter(is_kept).flat_map(|found| &found.baseline.vgpus).map(|vgpu| {
            let auto =
                defined.iter().any(|own| own.auto && (own.parent, own.uuid) == (vgpu.parent, vgpu.uuid));
            Former { parent: vgpu.parent, uuid: vgpu.uuid, type_id: vgpu.type_id.clone(), auto }
        });
        let vgpus: Vec<Former> = former.collect();
        for found in report
            .gpus
            .iter()
            .filter(|found| !links.is_empty() && !is_kept(found) && found.baseline != Default::default())
        {
            let what = found.pci_address.to_string();
            draft.lose(
                &what,
                "it has `unmanaged = true`, and would lose the units that set it up at boot",
                "give it a layout, or take its devices down",
            );
        }
        let name = if config.is_absent() { "config.toml" } else { "config.d/adopted.toml" };
        Self {
            enables_service: !owners::is_enabled(&host.root, SERVICE)
                && (!draft.is_empty() || !links.is_empty()),
            automatic: vgpus.iter().filter(|vgpu| vgpu.auto).map(|vgpu| vgpu.uuid).collect(),
            path: host.root.path("/etc/vgpuctl").join(name),
            draft,
            links,
            vgpus,
        }
    }

    pub fn file(&self) -> Option<&PathBuf> {
        Some(&self.path).filter(|_| !self.draft.is_empty())
    }

    pub fn changes_anything(&self) -> bool {
        self.file().is_some() || !self.links.is_empty() || !self.automatic.is_empty()
    }

    /// Wherever this is cut short, the next boot has at least one owner for every GPU, and it can be run again.
    pub fn carry_out(&self, host: &Host, apply: impl FnOnce() -> Report) -> Result<Report, Problem> {
        if self.enables_service {
            host::systemctl(host, &["enable", "--", SERVICE]).map_err(|said| {
                Problem::failed(
                    "unit-failed",
                    format!("{SERVICE} cannot be enabled, so nothing would restore the GPUs at boot: {said}"),
                    "install vgpuctl's package",
                )
            })?;
        }
        let mut adoption: Adoption = load_document(&host.root, FILE)?.unwrap_or_default();
        adoption.links.retain(|link| !self.links.contains(link));
        adoption.links.extend(self.links.iter().cloned());
        let is_new = |vgpu: &&Former| {
            !adoption.vgpus.iter().any(|known| known.parent == vgpu.parent && known.uuid == vgpu.uuid)
        };
        let new: Vec<Former> = self
            .vgpus
            .iter()
            .filter(is_new)
            .map(|vgpu| Former { type_id: vgpu.type_id.clone(), ..*vgpu })
            .collect();
        adoption.vgpus.extend(new);
        save_document(&host.root, FILE, Some(&adoption))?;
        if let Some(path) = self.file() {
            let write = || {
                let earlier = match files::read(path, 1 << 20) {
                    Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                    other => [other?, b"\n".to_vec()].concat(),
                };
                files::replace(path, &[earlier, self.draft.text().into_bytes()].concat())
            };
            write().map_err(|error| files::cannot_write(path, &error))?;
        }

        let mut report = apply();
        if report.all_problems().any(Problem::is_error) {
            let message = "the other owners are still enabled, since vgpuctl could not take their place";
            report.problems.push(Problem::warning(
                "adoption-unfinished",
                message,
                "mend that and run `vgpuctl adopt --yes` again, or `vgpuctl adopt --undo`",
            ));
            return Ok(report);
        }
        for path in self.links.iter().map(|link| link.path(&host.root)) {
            files::remove(&path).map_err(|error| files::cannot_write(&path, &error))?;
        }
        report.problems.extend(reload_systemd(host, &self.links));
        Ok(report)
    }
}

/// The next boot reads the links anew in any case.
fn reload_systemd(host: &Host, links: &[Link]) -> Option<Problem> {
    let said = links.first().and_then(|_| host::systemctl(host, &["daemon-reload"]).err())?;
    Some(Problem::warning(
        "unit-failed",
        format!("systemd did not reload: {said}"),
        "run `systemctl daemon-reload`",
    ))
}

pub struct Handback {
    pub owners: Vec<String>,
    /// The config files, under their new names.
    pub files: Vec<PathBuf>,
    pub gpus: Vec<PciAddress>,
    pub problems: Vec<Problem>,
}

/// Changes no device. The old owners come back first, so that this too can be cut short and run again.
pub fn hand_back(host: &Host, source: &Source, progress: Progress<'_>) -> Result<Handback, Problem> {
    let never = || {
        Problem::invalid(
            "not-adopted",
            "this host was not adopted",
            "to let one GPU go, run `vgpuctl unmanage`",
        )
    };
    let adoption: Adoption = load_document(&host.root, FILE)?.ok_or_else(never)?;
    let config = Config::load(source);
    let report = reconcile::run(host, &config, &Request::default(), progress);
    let records = reconcile::records(host)?.into_iter().collect::<Result<Vec<_>, _>>()?;
    let mut problems = Vec::new();
    for vgpu in records.iter().flat_map(|record| &record.applied.vgpus) {
        if adoption
            .vgpus
            .iter()
            .any(|old| (old.parent, old.uuid, &old.type_id) == (vgpu.parent, vgpu.uuid, &vgpu.type_id))
        {
            continue;
        }
        let message = format!(
            "the {} on {} is newer than the adoption, so the old owners will not restore it",
            vgpu.type_id, vgpu.parent
        );
        let guests = report.usage.of_function(&vgpu.refs(), &Default::default()).guests;
        if !guests.is_empty() {
            let message =
                format!("{message}, and guest {} claims it", listed(guests.iter().map(|guest| &guest.name)));
            return Err(Problem::blocked("device-claimed", message, "move that guest first"));
        }
        problems.push(Problem::warning(
            "layout-changed",
            message,
            "apply the old layout again, or teach the old tool the new one",
        ));
    }

    for link in adoption.links.iter().rev() {
        let path = link.path(&host.root);
        let dir = path.parent().unwrap_or(&path);
        let make =
            || match files::make_dir(dir).and_then(|()| std::os::unix::fs::symlink(&link.target, &path)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
                _ => files::sync_dir(dir),
            };
        make().map_err(|error| files::cannot_write(&path, &error))?;
    }
    problems.extend(reload_systemd(host, &adoption.links));
    let files = source.paths()?.iter().map(|path| set_aside(path)).collect::<Result<_, _>>()?;
    for record in &records {
        let forgotten =
            reconcile::unmanage(host, &Config::default(), record.pci_address, false, false, progress);
        forgotten
            .all_problems()
            .find(|problem| problem.is_error())
            .map_or(Ok(()), |problem| Err(problem.clone()))?;
    }
    let defined = definitions::read_all(&host.root).0;
    for Former { parent, uuid, type_id, auto } in &adoption.vgpus {
        // One that has been removed or retyped since stays so.
        if defined.iter().any(|own| {
            (own.parent, own.uuid, &own.type_id) == (*parent, *uuid, type_id) && (*auto || own.aside)
        }) {
            definitions::write_as(
                &host.root,
                *parent,
                *uuid,
                type_id,
                if *auto { "auto" } else { "manual" },
            )?;
        }
    }
    save_document(&host.root, FILE, None::<&Adoption>)?;
    let gpus = records.iter().map(|record| record.pci_address).collect();
    Ok(Handback { owners: owners::unit_names(&adoption.links), files, gpus, problems })
}

fn set_aside(path: &std::path::Path) -> Result<PathBuf, Problem> {
    let mut names = (1..).map(|number: u32| path.with_extension(format!("toml.handed-back-{number}")));
    let aside = names.find(|aside| !aside.exists()).unwrap_or_default();
    let moved = fs::rename(path, &aside).and_then(|()| files::sync_dir(path.parent().unwrap_or(path)));
    moved.map(|()| aside).map_err(|error| files::cannot_write(path, &error))
}
