//! Keeps the files that `[nova]` names up to date with the last applied layouts.

mod guard;
mod on_change;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};
use vgpuctl_agent::reconcile::{
    self, GpuReconcileReport, ProgressCallback, ReconcileReport, load_checked, save_document,
};
use vgpuctl_core::config::{Config, NovaSettings, is_absolute};
use vgpuctl_core::model::{
    GpuRecord, GpuState, ObservedGpu, PciAddress, Problem, ProblemCode, ProblemKind, ResourceClass,
    Step, VgpuInterface, VgpuTypeId,
};
use vgpuctl_core::paths;
use vgpuctl_host::{Host, files};

use crate::nova_conf::{NovaConf, NovaConfSources};
use crate::offer::{NovaLayoutChoice, NovaProviderVgpus, offers, recorded_offers};
use crate::{compute_conf, node_name, provider_config};

pub use on_change::{due_on_change, run_on_change};

/// The first line of each file that vgpuctl writes. A file without it is somebody else's.
const HEADER: &str =
    "# Written by vgpuctl, which replaces this file whenever the layout changes.\n";
const MAX_FILE_BYTES: u64 = 4 << 20;

/// The stored record of what our files have told Nova so far.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct NovaFilesRecord {
    files: Vec<String>,
    /// The providers, including those that have left the files, since their allocations stay.
    providers: BTreeMap<PciAddress, RecordedNovaProvider>,
    /// nova-compute does not start once `report_in_placement` has been turned off again.
    in_placement: bool,
}

impl NovaFilesRecord {
    /// Loads the record. The files that it names get deleted, so they must be ones that a config
    /// could have named.
    fn load(host: &Host) -> Result<Option<Self>, Problem> {
        load_checked(&host.root, paths::NOVA, |files_record: &Self| {
            if !files_record.files.iter().all(|path| is_absolute(path)) {
                return Err("it names a file that no config could have");
            }
            Ok(())
        })
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct RecordedNovaProvider {
    #[serde(rename = "type")]
    type_id: VgpuTypeId,
    class: ResourceClass,
}

/// Returns `[nova]`, unless the config has problems and so says nothing reliable about classes or
/// files.
fn trusted_settings(config: &Config) -> Option<&NovaSettings> {
    if !config.problems.is_empty() {
        return None;
    }
    config.settings.nova.as_ref()
}

fn keeps_files(settings: &NovaSettings) -> bool {
    settings.config_file.is_some() || settings.provider_config_file.is_some()
}

/// Returns whether nova.conf must keep `report_in_placement`, though no vGPU needs it.
pub fn is_in_placement(host: &Host, settings: &NovaSettings) -> bool {
    match settings.config_file {
        Some(_) => NovaFilesRecord::load(host)
            .is_ok_and(|stored| stored.is_some_and(|record| record.in_placement)),
        None => NovaConf::load(&NovaConfSources::of_host(host), settings.release)
            .is_ok_and(|nova_conf| nova_conf.pci.in_placement),
    }
}

/// The writes and deletions that bring Nova's files up to date.
struct NovaFileChanges<'a> {
    /// The path of each outdated file, with the text that it should hold.
    outdated: Vec<(&'a str, String)>,
    /// Our files whose content is now kept under another name. Nova would read both.
    former: Vec<String>,
    files_record: NovaFilesRecord,
    warnings: Vec<Problem>,
}

fn read_or_empty(host: &Host, path: &str) -> Result<Vec<u8>, Problem> {
    match files::read(&host.root.path(path), MAX_FILE_BYTES) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        other => other.map_err(files::write_problem(&host.root.path(path))),
    }
}

impl<'a> NovaFileChanges<'a> {
    fn plan(
        host: &Host,
        config: &Config,
        settings: &'a NovaSettings,
        offers: &[NovaProviderVgpus],
        was_asked: bool,
    ) -> Result<Self, Problem> {
        let before = NovaFilesRecord::load(host)?.unwrap_or_default();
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
            files_record: before.clone(),
            warnings: Vec::new(),
        };
        for (path, text) in conf.iter().chain(&yaml) {
            let old = read_or_empty(host, path)?;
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
            if old != text.as_bytes() {
                change.outdated.push((path, text));
            }
            let has_same_extension =
                |other: &String| Path::new(other).extension() == Path::new(path).extension();
            for other in &before.files {
                if has_same_extension(other)
                    && Path::new(other) != Path::new(path)
                    && read_or_empty(host, other)
                        .is_ok_and(|old| old.starts_with(HEADER.as_bytes()))
                {
                    change.former.push(other.clone());
                }
            }
            change
                .files_record
                .files
                .retain(|other| !has_same_extension(other));
            change.files_record.files.push((*path).to_owned());
        }
        if let Some((path, text)) = &conf {
            if change.paths().next().is_some() {
                let new = (host.root.path(path), text.as_str());
                let guard = guard::NovaConfSafetyCheck {
                    host,
                    config,
                    settings,
                    offers,
                    files_record: &before,
                    was_asked,
                };
                change.warnings = guard.check(&new, &change.former)?;
            }
            for offer in offers {
                let provider = RecordedNovaProvider {
                    type_id: offer.type_id.clone(),
                    class: offer.class.clone(),
                };
                change
                    .files_record
                    .providers
                    .insert(offer.address, provider);
                change.files_record.in_placement |= offer.interface.names_vfs();
            }
        }
        Ok(change)
    }

    /// Plans the files for the last applied layouts.
    fn for_records(
        host: &Host,
        config: &Config,
        settings: &'a NovaSettings,
        report: &ReconcileReport,
    ) -> Result<Self, Problem> {
        let withheld = reconcile::kept_from_nova_on_whole_host(host, report)?;
        let offers = offers_or_error(recorded_offers(&records(host)?, &withheld, settings))?;
        Self::plan(host, config, settings, &offers, !report.is_repair)
    }

    fn paths(&self) -> impl Iterator<Item = String> {
        self.outdated
            .iter()
            .map(|(path, _)| (*path).to_owned())
            .chain(self.former.iter().cloned())
    }

    fn write(&self, host: &Host, settings: &NovaSettings) -> Result<(), Problem> {
        if self.paths().next().is_some() {
            on_change::make_due(host, settings)?;
        }
        for (path, text) in &self.outdated {
            let path = host.root.path(path);
            files::replace(&path, text.as_bytes()).map_err(files::write_problem(&path))?;
        }
        for path in self.former.iter().map(|path| host.root.path(path)) {
            files::remove(&path).map_err(files::write_problem(&path))?;
        }
        match NovaFilesRecord::load(host)? {
            Some(stored) if stored == self.files_record => Ok(()),
            _ => save_document(&host.root, paths::NOVA, Some(&self.files_record)),
        }
    }
}

/// Returns the offers, or else the first error. A GPU that Nova cannot be told of must not simply
/// drop out of the files.
fn offers_or_error(
    (offers, objections): (Vec<NovaProviderVgpus>, Vec<Problem>),
) -> Result<Vec<NovaProviderVgpus>, Problem> {
    objections
        .into_iter()
        .find(Problem::is_error)
        .map_or(Ok(offers), Err)
}

/// Loads every record, or fails. A GPU whose record is unreadable must not drop out of the files.
fn records(host: &Host) -> Result<Vec<GpuRecord>, Problem> {
    reconcile::load_records(host)?.into_iter().collect()
}

fn add_problem_once(report: &mut ReconcileReport, problem: Problem) {
    if !report
        .all_problems()
        .any(|other| other.message == problem.message)
    {
        report.problems.push(problem);
    }
}

/// Nova leaves the provider of an mdev parent in Placement when that parent leaves its config.
fn stale_providers(report: &ReconcileReport) -> Vec<Problem> {
    let mut problems = Vec::new();
    for GpuReconcileReport {
        pci_address,
        observed,
        ..
    } in &report.gpus
    {
        let has_vgpus = observed
            .layout
            .as_ref()
            .is_some_and(|layout| !layout.vgpus.is_empty());
        let had_mdevs = match &observed.gpu {
            Some(gpu) => has_vgpus && gpu.interface == VgpuInterface::Mdev,
            None => !observed.withdrawn.is_empty(),
        };
        if observed.health.is_failed() && !observed.is_pooled && had_mdevs {
            let message = format!(
                "the free vGPUs of the failed {pci_address} have left Nova's config, and Placement keeps the providers of mdevs"
            );
            problems.push(Problem::warning(ProblemCode::NovaProvidersLeft, message, "delete those that `vgpuctl nova check` lists; of one that has allocations, reserve the whole inventory"));
        }
    }
    problems
}

/// Adds to the report of an observation what `update_files` would do after an `apply`.
pub fn plan_files(host: &Host, config: &Config, report: &mut ReconcileReport) {
    let Some(settings) = trusted_settings(config) else {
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
        let mut all = offers_or_error(offers(report, NovaLayoutChoice::Planned, settings))?;
        all.retain(|offer| {
            !unchanged
                .iter()
                .any(|record| record.pci_address == offer.gpu)
        });
        all.extend(offers_or_error(recorded_offers(
            &unchanged,
            &reconcile::kept_from_nova_on_whole_host(host, report)?,
            settings,
        ))?);
        all.sort_by_key(|offer| offer.gpu);
        NovaFileChanges::plan(host, config, settings, &all, true)
    };
    if keeps_files(settings) {
        match plan() {
            Ok(change) => {
                report.files.extend(change.paths());
                report.problems.extend(change.warnings);
            }
            Err(problem) if problem.code == ProblemCode::NeedsRoot => {
                add_problem_once(report, problem.with_kind(ProblemKind::Warning))
            }
            Err(problem) => add_problem_once(report, problem),
        }
    }
    report.changed |= !report.files.is_empty();
    if due_on_change(host, config).is_some() {
        let message = "Nova has a change to take in, and `on_change` has not succeeded since";
        report.problems.push(Problem::warning(
            ProblemCode::OnChangeDue,
            message,
            "`vgpuctl apply` runs it again",
        ));
    }
}

/// Says why Nova may not know of the last applied layouts and the cordons yet, as far as vgpuctl tells it of them.
pub(crate) fn why_nova_is_behind(
    host: &Host,
    config: &Config,
    report: &ReconcileReport,
) -> Option<String> {
    let settings = config
        .settings
        .nova
        .as_ref()
        .filter(|settings| keeps_files(settings))?;
    if trusted_settings(config).is_none() {
        return Some("the config has mistakes, so Nova's files are not rewritten".into());
    }
    match NovaFileChanges::for_records(host, config, settings, report)
        .map(|change| change.paths().next())
    {
        Err(problem) => Some(problem.message),
        Ok(Some(path)) => Some(format!("{path} has not been rewritten")),
        Ok(None) => due_on_change(host, config)
            .map(|_| "`on_change` has not succeeded since the files changed".into()),
    }
}

/// Rewrites the files that differ, and adds that to the report of a run that wrote.
pub fn update_files(
    host: &Host,
    config: &Config,
    report: &mut ReconcileReport,
    progress: ProgressCallback<'_>,
) {
    let Some(settings) = trusted_settings(config) else {
        return;
    };
    if report.observed.paused {
        return;
    }
    report.problems.extend(stale_providers(report));
    let mut write_files = || {
        let _lock = reconcile::take_writer_lock(host, progress)?;
        if keeps_files(settings) {
            let change = NovaFileChanges::for_records(host, config, settings, report)?;
            change.write(host, settings)?;
            report.files.extend(change.paths());
            report.changed |= !report.files.is_empty();
            report.problems.extend(change.warnings);
        }
        if !has_unseen_vfs(host, report) {
            return Ok(());
        }
        if settings.on_change.is_empty() {
            report.problems.push(Problem::warning(ProblemCode::NovaRestartNeeded, "VFs were enabled after nova-compute had started, and it lists PCI devices only then", "restart nova-compute"));
        }
        on_change::make_due(host, settings)
    };
    if let Err(problem) = write_files() {
        add_problem_once(report, problem);
    }
}

/// Returns whether the run has made vGPUs that are VFs, which the running nova-compute cannot know
/// of.
pub fn has_unseen_vfs(host: &Host, report: &ReconcileReport) -> bool {
    let has_new_vfs = |gpu_report: &GpuReconcileReport| {
        let enables_vfs = |step: &Step| matches!(step, Step::EnableVfs { .. });
        let has_vfio_vgpus = |gpu: &ObservedGpu| gpu.interface.names_vfs() && !gpu.vgpus.is_empty();
        gpu_report.state != GpuState::Failed
            && gpu_report.steps.iter().any(enables_vfs)
            && gpu_report.observed.gpu.as_ref().is_some_and(has_vfio_vgpus)
    };
    report.gpus.iter().any(has_new_vfs)
        && vgpuctl_host::find_process(host, "nova-compute").is_some()
}
