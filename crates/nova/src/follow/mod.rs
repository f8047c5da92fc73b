//! Keeps the files that `[nova]` names up to date with the last applied layouts.

mod command;
mod guard;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};
use vgpuctl_agent::reconcile::{
    self, GpuReport, ProgressCallback, RunReport, load_checked, save_document,
};
use vgpuctl_core::config::{Config, NovaSettings, is_absolute};
use vgpuctl_core::model::{
    GpuRecord, GpuState, PciAddress, Problem, ProblemCode, ProblemKind, ResourceClass, Step,
    TypeId, VgpuInterface,
};
use vgpuctl_core::paths;
use vgpuctl_host::{Host, files};

use crate::offer::{LayoutSource, OfferedVgpus, offers, recorded_offers};
use crate::reading::{NovaConf, NovaConfSources};
use crate::{compute_conf, node_name, provider_config};

pub use command::{due, run_on_change};

/// A file without it is somebody else's.
const HEADER: &str =
    "# Written by vgpuctl, which replaces this file whenever the layout changes.\n";
const MAX_FILE_BYTES: u64 = 4 << 20;

/// What our files have told Nova so far.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Told {
    files: Vec<String>,
    /// Those that have left the files too, since their allocations stay.
    providers: BTreeMap<PciAddress, Provider>,
    /// nova-compute does not start once `report_in_placement` has been turned off again.
    in_placement: bool,
}

impl Told {
    /// Files that it names get deleted, so they must be ones that a config could have named.
    fn load(host: &Host) -> Result<Option<Self>, Problem> {
        load_checked(&host.root, paths::NOVA, |told: &Self| {
            match told.files.iter().all(|path| is_absolute(path)) {
                true => Ok(()),
                false => Err("it names a file that no config could have"),
            }
        })
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Provider {
    #[serde(rename = "type")]
    type_id: TypeId,
    class: ResourceClass,
}

/// A config that cannot be read says nothing reliable about classes or files.
fn settings(config: &Config) -> Option<&NovaSettings> {
    config
        .settings
        .nova
        .as_ref()
        .filter(|_| config.problems.is_empty())
}

fn keeps_files(settings: &NovaSettings) -> bool {
    settings.config_file.is_some() || settings.provider_config_file.is_some()
}

/// Whether nova.conf must keep `report_in_placement`, though no vGPU needs it.
pub fn is_in_placement(host: &Host, settings: &NovaSettings) -> bool {
    match settings.config_file {
        Some(_) => Told::load(host).is_ok_and(|told| told.is_some_and(|told| told.in_placement)),
        None => NovaConf::load(&NovaConfSources::of_host(host), settings.release)
            .is_ok_and(|reading| reading.pci.in_placement),
    }
}

/// What has to be done to the files.
struct Change<'a> {
    /// Each with what it should hold.
    outdated: Vec<(&'a str, String)>,
    /// Ours, and now kept under another name. Nova would read both.
    former: Vec<String>,
    told: Told,
    warnings: Vec<Problem>,
}

fn read(host: &Host, path: &str) -> Result<Vec<u8>, Problem> {
    match files::read(&host.root.path(path), MAX_FILE_BYTES) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        other => other.map_err(|error| files::cannot_write(&host.root.path(path), &error)),
    }
}

impl<'a> Change<'a> {
    fn plan(
        host: &Host,
        config: &Config,
        settings: &'a NovaSettings,
        offers: &[OfferedVgpus],
        was_asked: bool,
    ) -> Result<Self, Problem> {
        let before = Told::load(host)?.unwrap_or_default();
        let conf = settings
            .config_file
            .as_deref()
            .map(|path| (path, compute_conf(offers, settings, before.in_placement)));
        let yaml = settings
            .provider_config_file
            .as_deref()
            .map(|path| (path, provider_config(offers, &node_name(host, settings))));
        let mut change = Self {
            outdated: Vec::new(),
            former: Vec::new(),
            told: before.clone(),
            warnings: Vec::new(),
        };
        for (path, text) in conf.iter().chain(&yaml) {
            let old = read(host, path)?;
            if !old.is_empty() && !old.starts_with(HEADER.as_bytes()) && old != text.as_bytes() {
                let message = format!(
                    "{path} is named in [nova], but vgpuctl did not write it, and would lose what it holds"
                );
                return Err(Problem::invalid(
                    ProblemCode::NovaFileForeign,
                    message,
                    "name a file of its own, or move that one away",
                ));
            }
            let text = format!("{HEADER}{text}");
            change
                .outdated
                .extend((old != text.as_bytes()).then_some((*path, text)));
            let is_of_its_kind =
                |other: &String| Path::new(other).extension() == Path::new(path).extension();
            let is_former = |other: &&String| {
                Path::new(other) != Path::new(path)
                    && read(host, other).is_ok_and(|old| old.starts_with(HEADER.as_bytes()))
            };
            change.former.extend(
                before
                    .files
                    .iter()
                    .filter(|other| is_of_its_kind(other))
                    .filter(is_former)
                    .cloned(),
            );
            change.told.files.retain(|other| !is_of_its_kind(other));
            change.told.files.push((*path).to_owned());
        }
        if let Some((path, text)) = &conf {
            if change.paths().next().is_some() {
                let new = (host.root.path(path), text.as_str());
                let guard = guard::Guard {
                    host,
                    config,
                    settings,
                    offers,
                    told: &before,
                    was_asked,
                };
                change.warnings = guard.check(&new, &change.former)?;
            }
            let provider = |offer: &OfferedVgpus| {
                (
                    offer.address,
                    Provider {
                        type_id: offer.type_id.clone(),
                        class: offer.class.clone(),
                    },
                )
            };
            change.told.providers.extend(offers.iter().map(provider));
            change.told.in_placement |= offers
                .iter()
                .any(|offer| offer.interface == VgpuInterface::Vfio);
        }
        Ok(change)
    }

    fn paths(&self) -> impl Iterator<Item = String> {
        self.outdated
            .iter()
            .map(|(path, _)| (*path).to_owned())
            .chain(self.former.iter().cloned())
    }

    fn make(&self, host: &Host, settings: &NovaSettings) -> Result<(), Problem> {
        if self.paths().next().is_some() {
            command::make_due(host, settings)?;
        }
        for (path, text) in self
            .outdated
            .iter()
            .map(|(path, text)| (host.root.path(path), text))
        {
            files::replace(&path, text.as_bytes())
                .map_err(|error| files::cannot_write(&path, &error))?;
        }
        for path in self.former.iter().map(|path| host.root.path(path)) {
            files::remove(&path).map_err(|error| files::cannot_write(&path, &error))?;
        }
        match Told::load(host)? {
            Some(stored) if stored == self.told => Ok(()),
            _ => save_document(&host.root, paths::NOVA, Some(&self.told)),
        }
    }
}

/// A GPU that Nova cannot be told of must not simply drop out of the files.
fn whole(
    (offers, objections): (Vec<OfferedVgpus>, Vec<Problem>),
) -> Result<Vec<OfferedVgpus>, Problem> {
    objections
        .into_iter()
        .find(Problem::is_error)
        .map_or(Ok(offers), Err)
}

/// Nor must one whose record is unreadable.
fn records(host: &Host) -> Result<Vec<GpuRecord>, Problem> {
    reconcile::records(host)?.into_iter().collect()
}

fn add(report: &mut RunReport, problem: Problem) {
    if !report
        .all_problems()
        .any(|other| other.message == problem.message)
    {
        report.problems.push(problem);
    }
}

/// Nova leaves the provider of an mdev parent in Placement when that parent leaves its config.
fn stale_providers(report: &RunReport) -> Vec<Problem> {
    let has_mdevs = |found: &&GpuReport| {
        let is_offered = !found.observed.is_pooled
            && found
                .observed
                .layout
                .as_ref()
                .is_some_and(|layout| !layout.vgpus.is_empty());
        let is_gone = found.observed.gpu.is_none()
            && !found.observed.is_pooled
            && !found.observed.withdrawn.is_empty();
        is_gone
            || is_offered
                && found
                    .observed
                    .gpu
                    .as_ref()
                    .is_some_and(|gpu| gpu.interface == VgpuInterface::Mdev)
    };
    let failed = report
        .gpus
        .iter()
        .filter(|found| found.observed.health.is_failed())
        .filter(has_mdevs);
    let warning = |found: &GpuReport| {
        let message = format!(
            "the free vGPUs of the failed {} have left Nova's config, and Placement keeps the providers of mdevs",
            found.pci_address
        );
        Problem::warning(
            ProblemCode::NovaProvidersLeft,
            message,
            "delete those that `vgpuctl nova check` lists; of one that has allocations, reserve the whole inventory",
        )
    };
    failed.map(warning).collect()
}

/// Adds to the report of a look what `update` would do after an `apply`.
pub fn foresee(host: &Host, config: &Config, report: &mut RunReport) {
    let Some(settings) = settings(config) else {
        return;
    };
    report.problems.extend(stale_providers(report));
    let plan = || {
        let changes = |address| {
            report.gpus.iter().any(|gpu| {
                gpu.pci_address == address && gpu.planned.is_some() && gpu.blocked_steps.is_empty()
            })
        };
        let mut unchanged = records(host)?;
        unchanged.retain(|record| !changes(record.pci_address));
        let mut all = whole(offers(report, LayoutSource::Planned, settings))?;
        all.retain(|offer| {
            !unchanged
                .iter()
                .any(|record| record.pci_address == offer.gpu)
        });
        all.extend(whole(recorded_offers(
            &unchanged,
            &reconcile::kept_from_nova(host, report)?,
            settings,
        ))?);
        all.sort_by_key(|offer| offer.gpu);
        Change::plan(host, config, settings, &all, true)
    };
    match keeps_files(settings).then(plan) {
        Some(Ok(change)) => {
            report.files.extend(change.paths());
            report.problems.extend(change.warnings);
        }
        Some(Err(problem)) if problem.code == ProblemCode::NeedsRoot => {
            add(report, problem.with_kind(ProblemKind::Warning))
        }
        Some(Err(problem)) => add(report, problem),
        None => {}
    }
    report.changed |= !report.files.is_empty();
    if due(host, config).is_some() {
        let message = "Nova has a change to take in, and `on_change` has not succeeded since";
        report.problems.push(Problem::warning(
            ProblemCode::OnChangeDue,
            message,
            "`vgpuctl apply` runs it again",
        ));
    }
}

/// Rewrites the files that differ, and adds that to the report of a run that wrote.
pub fn update(
    host: &Host,
    config: &Config,
    report: &mut RunReport,
    progress: ProgressCallback<'_>,
) {
    let Some(settings) = settings(config).filter(|_| !report.observed.paused) else {
        return;
    };
    report.problems.extend(stale_providers(report));
    let mut update = || {
        let _lock = reconcile::take_lock(host, progress)?;
        if keeps_files(settings) {
            let offers = whole(recorded_offers(
                &records(host)?,
                &reconcile::kept_from_nova(host, report)?,
                settings,
            ))?;
            let change = Change::plan(host, config, settings, &offers, !report.unasked)?;
            change.make(host, settings)?;
            report.files.extend(change.paths());
            report.changed |= !report.files.is_empty();
            report.problems.extend(change.warnings);
        }
        if !has_unseen_vfs(host, report) {
            return Ok(());
        }
        let message =
            "VFs were enabled after nova-compute had started, and it lists PCI devices only then";
        let by_hand = Problem::warning(
            ProblemCode::NovaRestartNeeded,
            message,
            "restart nova-compute",
        );
        report
            .problems
            .extend(settings.on_change.is_empty().then_some(by_hand));
        command::make_due(host, settings)
    };
    if let Err(problem) = update() {
        add(report, problem);
    }
}

/// The run has made vendor VFIO devices that the running nova-compute cannot know of.
pub fn has_unseen_vfs(host: &Host, report: &RunReport) -> bool {
    let has_new_vfs =
        |found: &GpuReport| {
            found.state != GpuState::Failed
                && found
                    .steps
                    .iter()
                    .any(|step| matches!(step, Step::EnableVfs { .. }))
                && found.observed.gpu.as_ref().is_some_and(|gpu| {
                    gpu.interface == VgpuInterface::Vfio && !gpu.vgpus.is_empty()
                })
        };
    report.gpus.iter().any(has_new_vfs)
        && vgpuctl_host::find_process(host, "nova-compute").is_some()
}
