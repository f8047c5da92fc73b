//! The way in.

use std::io::ErrorKind;
use std::path::PathBuf;

use uuid::Uuid;
use vgpuctl_agent::reconcile::{self, GpuReport, RunReport, save_document};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{GpuState, Layout, Problem, ProblemCode};
use vgpuctl_core::paths;
use vgpuctl_host::owners::{self, UnitSymlink};
use vgpuctl_host::{Host, definitions, files};

use super::{Adoption, CONFIG_DIR, Former, NovaOptions, Saved, on_demand, reload_systemd};
use crate::{Draft, from_host};

const SERVICE: &str = "vgpuctl.service";

pub struct Takeover {
    /// For the GPUs that no definition selects.
    pub draft: Draft,
    pub links: Vec<UnitSymlink>,
    pub enables_service: bool,
    /// Mdevs that udev starts, and that vgpuctl is to start instead.
    pub automatic: Vec<Uuid>,
    /// Why it cannot be done, and what to know if it can.
    pub problems: Vec<Problem>,
    name: &'static str,
    path: PathBuf,
    gpus: Vec<Former>,
}

/// The unit, if one is for this GPU by its name.
fn unit_for<'a>(found: &GpuReport, links: &'a [UnitSymlink]) -> Option<&'a str> {
    let needs_vfs = found
        .observed
        .gpu
        .as_ref()
        .and_then(|gpu| gpu.catalogue.as_ref())
        .is_some_and(|catalogue| catalogue.sriov);
    let mut names: Vec<String> = found
        .observed
        .baseline
        .vgpus
        .iter()
        .map(|vgpu| vgpu.uuid.to_string())
        .collect();
    names.extend(
        [found.pci_address.to_string()]
            .into_iter()
            .chain(needs_vfs.then(|| "@ALL.".to_owned())),
    );
    links
        .iter()
        .map(|link| link.unit.as_str())
        .find(|unit| names.iter().any(|name| unit.contains(name)))
}

impl Takeover {
    /// `report` is of a look at every GPU under `config`, which is that in `/etc/vgpuctl`.
    pub fn plan(host: &Host, config: &Config, report: &RunReport, nova: &NovaOptions) -> Self {
        let links = owners::known(&host.root);
        // A config of the operator's may leave GPUs out on purpose, unless these are about to lose their owner.
        let covers_all = config.definitions.is_empty() || !links.is_empty();
        let is_drafted = |found: &&GpuReport| covers_all && found.definition.is_none();
        let draft = from_host(host, report.gpus.iter().filter(is_drafted));
        let is_kept = |found: &&GpuReport| {
            found.state != GpuState::Unmanaged
                || is_drafted(found) && found.observed.baseline != Layout::default()
        };
        let (kept, left): (Vec<&GpuReport>, Vec<&GpuReport>) =
            report.gpus.iter().partition(is_kept);

        let recorded: Vec<_> = reconcile::records(host)
            .unwrap_or_default()
            .into_iter()
            .flatten()
            .map(|record| record.pci_address)
            .collect();
        let (mut gpus, mut automatic) = (Vec::new(), Vec::new());
        for found in kept.iter().filter(|found| {
            !recorded.contains(&found.pci_address) || unit_for(found, &links).is_some()
        }) {
            let defined: Vec<_> = found
                .observed
                .gpu
                .iter()
                .flat_map(|gpu| definitions::read_of(&host.root, gpu))
                .collect();
            automatic.extend(defined.iter().filter(|own| own.auto).map(|own| own.uuid));
            let saved = defined.iter().filter_map(|own| {
                Some(Saved {
                    parent: own.parent,
                    uuid: own.uuid,
                    text: definitions::text(&host.root, own.parent, own.uuid)?,
                })
            });
            gpus.push(Former {
                pci_address: found.pci_address,
                layout: found.observed.baseline.clone(),
                mdevctl: saved.collect(),
            });
        }
        let name = if config.is_absent() {
            "config.toml"
        } else {
            "config.d/adopted.toml"
        };
        let mut problems = on_demand::check(host, &kept, nova);
        if !links.is_empty() {
            problems.extend(objections(report, &kept, &left, &links));
        }
        Self {
            enables_service: !owners::is_enabled(&host.root, SERVICE)
                && (!draft.is_empty() || !links.is_empty()),
            problems,
            path: host.root.path(CONFIG_DIR).join(name),
            name,
            automatic,
            draft,
            links,
            gpus,
        }
    }

    pub fn file(&self) -> Option<&PathBuf> {
        Some(&self.path).filter(|_| !self.draft.is_empty())
    }

    pub fn changes_anything(&self) -> bool {
        self.file().is_some() || !self.links.is_empty() || !self.automatic.is_empty()
    }

    /// Wherever this is cut short, the next boot has at least one owner for every GPU, and it can be run again.
    pub fn carry_out(
        &self,
        host: &Host,
        apply: impl FnOnce() -> RunReport,
    ) -> Result<RunReport, Problem> {
        if self.enables_service {
            vgpuctl_host::systemctl(host, &["enable", "--", SERVICE]).map_err(|said| {
                let message = format!(
                    "{SERVICE} cannot be enabled, so nothing would restore the GPUs at boot: {said}"
                );
                Problem::failed(
                    ProblemCode::UnitFailed,
                    message,
                    "install vgpuctl's package",
                )
            })?;
        }
        self.note(host)?;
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
            let message =
                "the other owners are still enabled, since vgpuctl could not take their place";
            let remedy = "mend that and run `vgpuctl adopt --yes` again, or `vgpuctl adopt --undo`";
            report.problems.push(Problem::warning(
                ProblemCode::AdoptionUnfinished,
                message,
                remedy,
            ));
            return Ok(report);
        }
        for path in self.links.iter().map(|link| link.path(&host.root)) {
            files::remove(&path).map_err(|error| files::cannot_write(&path, &error))?;
        }
        report.problems.extend(reload_systemd(host, &self.links));
        Ok(report)
    }

    /// What an earlier attempt has noted of a GPU is nearer to how it was.
    fn note(&self, host: &Host) -> Result<(), Problem> {
        let mut adoption = Adoption::load(host)?.unwrap_or_default();
        adoption.links.retain(|link| !self.links.contains(link));
        adoption.links.extend(self.links.iter().cloned());
        let is_new = |gpu: &&Former| {
            !adoption
                .gpus
                .iter()
                .any(|known| known.pci_address == gpu.pci_address)
        };
        adoption
            .gpus
            .extend(self.gpus.iter().filter(is_new).cloned().collect::<Vec<_>>());
        adoption
            .files
            .extend(self.file().map(|_| self.name.to_owned()));
        save_document(&host.root, paths::ADOPTION, Some(&adoption))
    }
}

/// The units may have failed in this boot, or not have finished, and then the host does not show what they are for.
fn objections(
    report: &RunReport,
    kept: &[&GpuReport],
    left: &[&GpuReport],
    links: &[UnitSymlink],
) -> Vec<Problem> {
    let unowned = |message: String| {
        Problem::invalid(
            ProblemCode::NoSuccessor,
            message,
            "let the units finish their work first, or write the definition yourself",
        )
    };
    let mut problems = Vec::new();
    for found in left.iter().filter(|found| {
        found.observed.baseline != Layout::default() || unit_for(found, links).is_some()
    }) {
        let unit = unit_for(found, links).unwrap_or("the units that set it up");
        problems.push(unowned(format!(
            "{} would lose {unit}, and get no layout from vgpuctl",
            found.pci_address
        )));
    }
    if kept.is_empty() && problems.is_empty() {
        problems.push(unowned(
            "units set GPUs up at boot, and no GPU has anything on it to go by".into(),
        ));
    }
    let is_restored = |device| {
        kept.iter()
            .flat_map(|found| found.planned.iter().chain([&found.observed.baseline]))
            .flat_map(|layout| &layout.vgpus)
            .any(|vgpu| vgpu.refs().contains(&device))
    };
    for missing in report
        .problems
        .iter()
        .filter(|problem| problem.code == ProblemCode::GuestDeviceMissing)
    {
        if !missing
            .about
            .as_ref()
            .and_then(|about| about.vgpu)
            .is_some_and(is_restored)
        {
            problems.push(unowned(format!(
                "{}, and vgpuctl would not make it",
                missing.message
            )));
        }
    }
    let has_room_for_nova = |found: &&&GpuReport| {
        let makes_only_vfs = unit_for(found, links)
            .is_some_and(|unit| unit.contains('@') && !unit.starts_with("nvidia-mdev@"));
        found.definition.is_none()
            && found.observed.baseline.vfs
            && (found.observed.baseline.vgpus.is_empty() || makes_only_vfs)
    };
    problems.extend(kept.iter().filter(has_room_for_nova).map(|found| {
        let message = format!("{} is adopted with only the vGPUs that it has now; any more that Nova makes there are not its own", found.pci_address);
        Problem::warning(ProblemCode::LayoutPartial, message, "afterwards, list in its definition every vGPU that it is to have")
    }));
    problems
}
