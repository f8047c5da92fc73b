//! Plans the adoption of a host, and carries it out.

use std::io::ErrorKind;
use std::path::PathBuf;

use serde_json::json;
use uuid::Uuid;
use vgpuctl_agent::reconcile::{self, GpuReconcileReport, ReconcileReport, save_document};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{GpuState, Layout, Problem, ProblemCode};
use vgpuctl_core::paths;
use vgpuctl_host::owners::{self, SystemdUnitSymlink};
use vgpuctl_host::{Host, definitions, files};
use vgpuctl_nova::classes_in_use;

use super::{
    AdoptNovaOptions, AdoptionRecord, CONFIG_DIR, GpuBeforeAdoption, SavedMdevctlDefinition,
    on_demand, reload_systemd,
};
use crate::{ConfigDraft, from_host};

const SERVICE: &str = "vgpuctl.service";

/// The changes that `vgpuctl adopt` is to make on a host.
pub struct AdoptionPlan {
    /// The config for the GPUs that no definition selects.
    pub draft: ConfigDraft,
    pub unit_links: Vec<SystemdUnitSymlink>,
    pub enables_service: bool,
    /// Mdevs that udev starts, and that vgpuctl is to start instead.
    pub auto_mdevs: Vec<Uuid>,
    /// The reasons why the host cannot be adopted, and warnings for when it can.
    pub problems: Vec<Problem>,
    name: &'static str,
    path: PathBuf,
    gpus: Vec<GpuBeforeAdoption>,
}

/// Returns the unit that is for this GPU, as far as its name tells.
fn unit_for<'a>(
    gpu_report: &GpuReconcileReport,
    links: &'a [SystemdUnitSymlink],
) -> Option<&'a str> {
    let needs_vfs = gpu_report
        .observed
        .gpu
        .as_ref()
        .and_then(|gpu| gpu.catalogue.as_ref())
        .is_some_and(|catalogue| catalogue.sriov);
    let mut names: Vec<String> = gpu_report
        .observed
        .baseline
        .vgpus
        .iter()
        .map(|vgpu| vgpu.uuid.to_string())
        .collect();
    names.push(gpu_report.pci_address.to_string());
    if needs_vfs {
        names.push("@ALL.".to_owned());
    }
    links
        .iter()
        .map(|link| link.unit.as_str())
        .find(|unit| names.iter().any(|name| unit.contains(name)))
}

impl AdoptionPlan {
    /// Plans the adoption, and drafts a `[nova]` that keeps the classes in Nova's files. A release in `given` overrides
    /// the config's.
    pub fn with_nova(
        host: &Host,
        config: &Config,
        report: &ReconcileReport,
        given: AdoptNovaOptions,
    ) -> Result<Self, Problem> {
        let settings = config.settings.nova.clone().unwrap_or_default();
        let nova = AdoptNovaOptions {
            files: given.files,
            release: given.release.or(settings.release),
        };
        let mut plan = Self::plan(host, config, report, &nova);
        if nova.files.is_empty() {
            return Ok(plan);
        }
        let (mut classes, problems) = classes_in_use(nova.files, nova.release, report)?;
        plan.draft.problems.extend(problems);
        classes.retain(|id, class| {
            !settings
                .classes
                .iter()
                .any(|(name, configured)| name.value.as_str() == id.as_str() && configured == class)
        });
        let mut table = json!({"classes": classes});
        if let Some(release) = given.release {
            table["release"] = json!(release.0);
        }
        if !classes.is_empty() || config.settings.nova.is_none() {
            plan.draft.add_nova(&table);
        }
        Ok(plan)
    }

    /// Gives all that the operator should know. The host can be adopted only if none of it is an error.
    pub fn all_problems(&self, host: &Host, report: &ReconcileReport) -> Vec<Problem> {
        let mut problems = [&self.problems[..], &self.draft.problems, &report.problems].concat();
        for gpu_report in &report.gpus {
            if gpu_report.definition.is_some() {
                problems.extend(gpu_report.problems.clone());
            }
        }
        for path in owners::suspected_setup_files(&host.root) {
            problems.push(Problem::warning(
                ProblemCode::RivalOwner,
                format!(
                    "{} seems to set GPUs up at boot, and is left as it is",
                    path.display()
                ),
                "take that out of it after the adoption",
            ));
        }
        problems
    }

    /// Plans the adoption. `report` is an observation of every GPU under `config`, which is the
    /// config in `/etc/vgpuctl`.
    pub fn plan(
        host: &Host,
        config: &Config,
        report: &ReconcileReport,
        nova: &AdoptNovaOptions,
    ) -> Self {
        let links = owners::known_unit_links(&host.root);
        // A config of the operator's may leave GPUs out on purpose, unless these are about to lose their owner.
        let covers_all = config.definitions.is_empty() || !links.is_empty();
        let is_drafted =
            |gpu_report: &&GpuReconcileReport| covers_all && gpu_report.definition.is_none();
        let draft = from_host(host, report.gpus.iter().filter(is_drafted), nova);
        let is_adopted = |gpu_report: &&GpuReconcileReport| {
            gpu_report.state != GpuState::Unmanaged
                || is_drafted(gpu_report) && gpu_report.observed.baseline != Layout::default()
        };
        let (adopted, not_adopted): (Vec<&GpuReconcileReport>, Vec<&GpuReconcileReport>) =
            report.gpus.iter().partition(is_adopted);

        let recorded: Vec<_> = reconcile::load_records(host)
            .unwrap_or_default()
            .into_iter()
            .flatten()
            .map(|record| record.pci_address)
            .collect();
        let is_prepare_only = |gpu_report: &GpuReconcileReport| match &gpu_report.planned {
            Some(planned) => planned.prepare_only,
            None => on_demand::is_made_on_demand(host, gpu_report, nova),
        };
        let mut gpus = Vec::new();
        let mut automatic = Vec::new();
        for gpu_report in &adopted {
            if recorded.contains(&gpu_report.pci_address) && unit_for(gpu_report, &links).is_none()
            {
                continue;
            }
            let mut defined: Vec<_> = gpu_report
                .observed
                .gpu
                .iter()
                .flat_map(|gpu| definitions::read_for_gpu(&host.root, gpu))
                .collect();
            let mut layout = gpu_report.observed.baseline.clone();
            if is_prepare_only(gpu_report) {
                defined.clear();
                layout.vgpus.clear();
            }
            automatic.extend(
                defined
                    .iter()
                    .filter(|definition| definition.auto)
                    .map(|definition| definition.uuid),
            );
            let saved = defined.iter().filter_map(|definition| {
                Some(SavedMdevctlDefinition {
                    parent: definition.parent,
                    uuid: definition.uuid,
                    text: definitions::read_text(&host.root, definition.parent, definition.uuid)?,
                })
            });
            gpus.push(GpuBeforeAdoption {
                pci_address: gpu_report.pci_address,
                layout,
                mdevctl: saved.collect(),
            });
        }
        let name = if config.is_absent() {
            "config.toml"
        } else {
            "config.d/adopted.toml"
        };
        let mut problems = on_demand::check(host, &adopted, nova);
        if !links.is_empty() {
            problems.extend(problems_of_disabling_units(
                report,
                &adopted,
                &not_adopted,
                &links,
            ));
            let with_own_vgpus = adopted
                .iter()
                .filter(|gpu_report| !is_prepare_only(gpu_report));
            problems.extend(
                with_own_vgpus.filter_map(|gpu_report| partial_layout_warning(gpu_report, &links)),
            );
        }
        Self {
            enables_service: !owners::is_enabled(&host.root, SERVICE)
                && (!draft.is_empty() || !links.is_empty()),
            problems,
            path: host.root.path(CONFIG_DIR).join(name),
            name,
            auto_mdevs: automatic,
            draft,
            unit_links: links,
            gpus,
        }
    }

    /// Returns the config file that the adoption writes, if it writes one.
    pub fn config_file(&self) -> Option<&PathBuf> {
        (!self.draft.is_empty()).then_some(&self.path)
    }

    pub fn changes_anything(&self) -> bool {
        self.config_file().is_some() || !self.unit_links.is_empty() || !self.auto_mdevs.is_empty()
    }

    /// Adopts the host. Wherever this is cut short, the next boot has at least one owner for every
    /// GPU, and it can be run again.
    pub fn carry_out(
        &self,
        host: &Host,
        apply: impl FnOnce() -> ReconcileReport,
    ) -> Result<ReconcileReport, Problem> {
        if self.enables_service {
            vgpuctl_host::systemctl(host, &["enable", "--", SERVICE]).map_err(|error| {
                let message = format!(
                    "{SERVICE} cannot be enabled, so nothing would restore the GPUs at boot: {error}"
                );
                Problem::failed(
                    ProblemCode::UnitFailed,
                    message,
                    "install vgpuctl's package",
                )
            })?;
        }
        self.save_record(host)?;
        if let Some(path) = self.config_file() {
            let write = || {
                let earlier = match files::read(path, 1 << 20) {
                    Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                    other => [other?, b"\n".to_vec()].concat(),
                };
                files::replace(path, &[earlier, self.draft.text().into_bytes()].concat())
            };
            write().map_err(files::write_problem(path))?;
        }

        let mut report = apply();
        if report.all_problems().any(Problem::is_error) {
            let message =
                "the other owners are still enabled, since vgpuctl could not take their place";
            let remedy = "fix that and run `vgpuctl adopt --yes` again, or `vgpuctl adopt --undo`";
            report.problems.push(Problem::warning(
                ProblemCode::AdoptionUnfinished,
                message,
                remedy,
            ));
            return Ok(report);
        }
        for path in self.unit_links.iter().map(|link| link.path(&host.root)) {
            files::remove(&path).map_err(files::write_problem(&path))?;
        }
        report
            .problems
            .extend(reload_systemd(host, &self.unit_links));
        Ok(report)
    }

    /// Stores how the host was. What an earlier attempt has stored of a GPU is kept, since it is
    /// nearer to that.
    fn save_record(&self, host: &Host) -> Result<(), Problem> {
        let mut adoption = AdoptionRecord::load(host)?.unwrap_or_default();
        adoption
            .links
            .retain(|link| !self.unit_links.contains(link));
        adoption.links.extend(self.unit_links.iter().cloned());
        for gpu in &self.gpus {
            if !adoption
                .gpus
                .iter()
                .any(|known| known.pci_address == gpu.pci_address)
            {
                adoption.gpus.push(gpu.clone());
            }
        }
        if self.config_file().is_some() {
            adoption.files.push(self.name.to_owned());
        }
        save_document(&host.root, paths::ADOPTION, Some(&adoption))
    }
}

/// Returns the problems of disabling the units. They may have failed in this boot, or not have
/// finished, and then the host does not show what they are for.
fn problems_of_disabling_units(
    report: &ReconcileReport,
    adopted: &[&GpuReconcileReport],
    not_adopted: &[&GpuReconcileReport],
    links: &[SystemdUnitSymlink],
) -> Vec<Problem> {
    let unowned = |message: String| {
        Problem::invalid(
            ProblemCode::NoSuccessor,
            message,
            "let the units finish their work first, or write the definition yourself",
        )
    };
    let mut problems = Vec::new();
    for gpu_report in not_adopted {
        let unit = unit_for(gpu_report, links);
        if unit.is_none() && gpu_report.observed.baseline == Layout::default() {
            continue;
        }
        let unit = unit.unwrap_or("the units that set it up");
        problems.push(unowned(format!(
            "{} would lose {unit}, and get no layout from vgpuctl",
            gpu_report.pci_address
        )));
    }
    if adopted.is_empty() && problems.is_empty() {
        problems.push(unowned(
            "units set GPUs up at boot, and no GPU has anything on it to go by".into(),
        ));
    }
    let is_restored = |device| {
        adopted
            .iter()
            .flat_map(|gpu_report| {
                gpu_report
                    .planned
                    .iter()
                    .chain([&gpu_report.observed.baseline])
            })
            .flat_map(|layout| &layout.vgpus)
            .any(|vgpu| vgpu.refs().contains(&device))
    };
    for missing in &report.problems {
        let device = missing.about.as_ref().and_then(|about| about.vgpu);
        if missing.code == ProblemCode::GuestDeviceMissing && !device.is_some_and(is_restored) {
            problems.push(unowned(format!(
                "{}, and vgpuctl would not make it",
                missing.message
            )));
        }
    }
    problems
}

fn partial_layout_warning(
    gpu_report: &GpuReconcileReport,
    links: &[SystemdUnitSymlink],
) -> Option<Problem> {
    let baseline = &gpu_report.observed.baseline;
    let makes_only_vfs = unit_for(gpu_report, links)
        .is_some_and(|unit| unit.contains('@') && !unit.starts_with("nvidia-mdev@"));
    let has_room_for_nova = baseline.vfs && (baseline.vgpus.is_empty() || makes_only_vfs);
    if gpu_report.definition.is_some() || !has_room_for_nova {
        return None;
    }
    let message = format!(
        "{} is adopted with only the vGPUs that it has now; any more that Nova makes there are not its own",
        gpu_report.pci_address
    );
    let remedy = "afterwards, list in its definition every vGPU that it is to have, or give it `prepare_only = true`";
    Some(Problem::warning(
        ProblemCode::LayoutPartial,
        message,
        remedy,
    ))
}
