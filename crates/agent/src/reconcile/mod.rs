//! Reconciles the host's GPUs: a run observes, plans, applies and reads back each GPU by itself.

mod absent_mdevs;
mod boot_state;
mod claims;
mod cordon;
mod drift;
mod execute;
mod gpu;
mod gpu_run;
mod health;
mod interface;
pub mod job_definitions;
mod missing;
mod passthrough;
mod pause;
pub mod pool_layouts;
mod recovery;
mod repair_cause;
mod report;
mod selftest;
mod store;
mod unmanage;
pub mod watch;
mod withdrawal;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use claims::ClaimReader;
use uuid::Uuid;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    GpuDefinition, GpuRecord, GpuState, HostDeviceUsers, MdevctlDefinition, ObservedGpu,
    PciAddress, Problem, ProblemCode, ProgressEvent,
};
use vgpuctl_core::paths;
use vgpuctl_host::definitions::{self, MdevctlListing};
use vgpuctl_host::xid::{self, Xid};
use vgpuctl_host::{DriverAccessMode, DriverSession, Host, files, platforms, stored_file};

pub use absent_mdevs::set_absent_aside;
pub use boot_state::cluster_settings;
pub use claims::{
    ClaimSourceReport, ClaimSourceState, claim_sources, claim_warnings, forget_claim_source,
};
pub use cordon::{change_cordon, cordoned, set_cordoned};
pub use drift::{DriftController, ReleasedPartsByGpu};
pub use health::kept_from_nova_on_whole_host;
pub use passthrough::gpus_to_pass_through;
pub use pause::{is_paused, refusal as pause_refusal, set_paused};
pub use report::{GpuObservation, GpuReconcileReport, HostObservation, ReconcileReport};
pub use selftest::{Assumption, AssumptionResult, TrialResult};
pub use store::{GpuRecordStore, load_checked, load_document, save_document};
pub use unmanage::unmanage;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ReconcileMode {
    /// The run says what `Apply` would do, and writes nothing.
    #[default]
    Observe,
    Apply,
    Reset,
    /// The run keeps the last applied layout, whatever the config asks for.
    Restore,
    /// The operator has reset the GPU, so its faults end once it is found well and has its layout.
    ConfirmReset,
    /// The run removes everything from a GPU that is about to be unmanaged.
    Empty,
    /// The run tries the simulator's assumptions on one idle GPU, and puts that back as it was.
    SelfTest,
    /// The run puts back the GPU of a self-test that did not end.
    UndoSelfTest,
}

#[derive(Clone, Debug, Default)]
pub struct ReconcileRequest {
    pub mode: ReconcileMode,
    /// The run covers these GPUs, or every GPU if the list is empty.
    pub gpus: Vec<PciAddress>,
    /// The run waives the claims of guests that are shut off, on the GPUs named.
    pub ignore_stopped: bool,
    /// A policy is present if the daemon is acting by itself.
    pub repair_policy: Option<drift::RepairPolicy>,
}

pub type ProgressCallback<'a> = &'a (dyn Fn(ProgressEvent) + Sync);

/// The facts that one run has about the host before it turns to each GPU.
struct HostReconcileContext<'a> {
    host: &'a Host,
    config: &'a Config,
    request: &'a ReconcileRequest,
    progress: ProgressCallback<'a>,
    session: DriverSession<'a>,
    store: GpuRecordStore<'a>,
    hostname: String,
    /// These GPUs were read from sysfs without their VFs and vGPUs.
    gpus: Vec<ObservedGpu>,
    records: BTreeMap<PciAddress, Result<GpuRecord, Problem>>,
    job_definitions: BTreeMap<PciAddress, GpuDefinition>,
    pool_definitions: BTreeMap<PciAddress, GpuDefinition>,
    /// The mdevctl definitions are sorted by parent.
    defined: Vec<MdevctlDefinition>,
    /// These parents have too many mdevctl definitions to read.
    overfull: Vec<PciAddress>,
    owners: BTreeSet<(Uuid, PciAddress)>,
    /// These are the users as they were when the run began.
    usage: HostDeviceUsers,
    claims: &'a ClaimReader<'a>,
    xids: Vec<Xid>,
}

pub fn run(
    host: &Host,
    config: &Config,
    request: &ReconcileRequest,
    progress: ProgressCallback<'_>,
) -> ReconcileReport {
    let run_after_any_self_test = || {
        if request.mode == ReconcileMode::Observe {
            return run_locked(host, config, request, progress);
        }
        let _lock = take_writer_lock(host, progress)?;
        let undone = selftest::finish_earlier(host, config, progress)?;
        let mut report = run_locked(host, config, request, progress)?;
        if let Some(undone) = undone {
            report.add_earlier_run(undone);
        }
        Ok(report)
    };
    run_after_any_self_test().unwrap_or_else(ReconcileReport::of_problem)
}

/// Takes the writer's lock, which one process has at a time. No worker inherits the lock, so a hung
/// one does not keep it.
pub fn take_writer_lock(host: &Host, progress: ProgressCallback<'_>) -> Result<File, Problem> {
    let path = host.root.run_path(paths::WRITER_LOCK);
    let take = || {
        let file = files::open_lock(&path, 0o600)?;
        if file.try_lock().is_err() {
            progress(ProgressEvent::Waiting {
                gpu: None,
                on: "another vgpuctl to finish".into(),
            });
            file.lock()?;
        }
        Ok(file)
    };
    take().map_err(files::write_problem(&path))
}

/// Reads who claims which device, and which devices have been busy lately, without asking a driver.
pub fn claims(host: &Host, config: &Config) -> HostDeviceUsers {
    HostDeviceUsers {
        claims: claim_sources(host, config).1,
        recently_busy: boot_state::busy_within(host, config.settings.settle()),
        ..HostDeviceUsers::default()
    }
}

/// Loads every GPU's record, or the reason why it cannot be read.
pub fn load_records(host: &Host) -> Result<Vec<Result<GpuRecord, Problem>>, Problem> {
    Ok(GpuRecordStore::new(&host.root)
        .load_all()?
        .into_values()
        .collect())
}

fn run_locked(
    host: &Host,
    config: &Config,
    request: &ReconcileRequest,
    progress: ProgressCallback<'_>,
) -> Result<ReconcileReport, Problem> {
    let writes = request.mode != ReconcileMode::Observe;
    let file_problems = if writes {
        [
            stored_file::repair_all(&host.root),
            definitions::drop_damaged_aside(&host.root),
        ]
        .concat()
    } else {
        stored_file::find_damage(&host.root)
    };
    let paused = is_paused(host);
    if paused && writes {
        let mut report = ReconcileReport::of_problem(pause::refusal());
        report.problems.extend(file_problems);
        report.observed.paused = true;
        return Ok(report);
    }
    let store = GpuRecordStore::new(&host.root);
    let mut problems = [config.problems.clone(), file_problems].concat();
    let mut usage = HostDeviceUsers::default();
    let settings = store.host_settings(config, writes, &mut problems);
    let MdevctlListing {
        mut defined,
        problems: unreadable_definitions,
        overfull,
        ..
    } = definitions::read_all(&host.root);
    defined.sort_by_key(|defined| defined.parent);
    problems.extend(unreadable_definitions);
    let gpus = vgpuctl_host::find_gpus(host)?;
    let records = store.load_all()?;
    let owners = owners(host, &gpus, &records);
    let has_gpus = !gpus.is_empty() || !records.is_empty();
    if has_gpus {
        vgpuctl_host::scan_holders(host, &mut usage);
    }
    let claims = ClaimReader::read(host, &settings);
    if has_gpus {
        usage.claims = claims.latest();
        problems.extend(claims.record_problem());
    }
    if config.settings.nova.is_some() {
        usage.recently_busy = boot_state::busy_within(host, config.settings.settle());
    }
    let xids = read_xids(host, &gpus, &mut problems);
    let access = if writes {
        DriverAccessMode::Write
    } else {
        DriverAccessMode::Read
    };
    let session = DriverSession::new(host, &settings, access);
    let run = HostReconcileContext {
        host,
        config,
        request,
        progress,
        session,
        store,
        hostname: host.hostname(),
        job_definitions: job_definitions::load(&host.root, gpus.iter().map(|gpu| gpu.address)),
        pool_definitions: if config.pools.is_empty() {
            BTreeMap::new()
        } else {
            pool_layouts::load(&host.root, gpus.iter().map(|gpu| gpu.address))
        },
        gpus,
        records,
        defined,
        overfull,
        owners,
        usage,
        claims: &claims,
        xids,
    };

    let mut gpus = run.reconcile_gpus();
    gpus.extend(run.missing(&gpus));
    gpus.sort_by_key(|gpu| gpu.pci_address);
    run.trace_moved_cards(&mut gpus);
    problems.extend(run.host_problems(&gpus));
    if writes && has_gpus {
        problems.extend(claims.save_sources());
    }
    if writes {
        problems.extend(vgpuctl_host::restart_stopped_units(host));
        if run.may_have_absent_mdevs(&gpus) {
            problems.extend(set_absent_aside(host));
        }
        boot_state::note_busy(host, &run.usage, &gpus);
    }
    let cordoned = cordoned(host)
        .map_err(|problem| problems.push(problem))
        .unwrap_or_default();
    let mut usage = run.usage;
    for gpu in &gpus {
        usage
            .refused_groups
            .extend(gpu.observed.refused_groups.iter().cloned());
    }
    let changed = gpus.iter().any(|gpu| !gpu.steps.is_empty());
    Ok(ReconcileReport {
        changed,
        gpus,
        problems,
        observed: HostObservation {
            usage,
            paused,
            cordoned,
        },
        files: Vec::new(),
        is_repair: request.repair_policy.is_some(),
    })
}

fn read_xids(host: &Host, gpus: &[ObservedGpu], problems: &mut Vec<Problem>) -> Vec<Xid> {
    if !gpus.iter().any(|gpu| gpu.capabilities.has_nvml) {
        return Vec::new();
    }
    xid::read(host).unwrap_or_else(|error| {
        // A tree under `--root` need not have a kernel.
        if error.kind() != ErrorKind::NotFound || host.root.dir() == Path::new("/") {
            let message = format!("new Xids go unnoticed, as /dev/kmsg cannot be read: {error}");
            let remedy =
                "run as root; give a daemon /dev/kmsg as its standard input, as vgpuctl.service does";
            problems.push(Problem::warning(ProblemCode::XidsUnread, message, remedy));
        }
        Vec::new()
    })
}

/// Pairs each live or recorded vGPU's UUID with its GPU. A record counts only while its GPU is
/// there.
fn owners(
    host: &Host,
    gpus: &[ObservedGpu],
    records: &BTreeMap<PciAddress, Result<GpuRecord, Problem>>,
) -> BTreeSet<(Uuid, PciAddress)> {
    let mut owners = BTreeSet::new();
    for (uuid, parent) in vgpuctl_host::mdevs(host) {
        let candidates = &gpus[..gpus.partition_point(|gpu| gpu.address <= parent)];
        if let Some(gpu) = candidates.iter().rfind(|gpu| gpu.has_function(parent)) {
            owners.insert((uuid, gpu.address));
        }
    }
    for gpu in gpus {
        if let Some(Ok(record)) = records.get(&gpu.address) {
            for vgpu in &record.applied.vgpus {
                owners.insert((vgpu.uuid, record.pci_address));
            }
        }
    }
    owners
}

/// Runs `work` for each GPU. A real host has a thread for each, so that a slow GPU holds up no
/// other. The simulator has one clock, and takes the GPUs in turn.
fn each_gpu<G: Send, T: Send>(
    host: &Host,
    gpus: impl Iterator<Item = G>,
    work: impl Fn(G) -> T + Sync,
) -> Vec<T> {
    if !host.uses_worker_processes {
        return gpus.map(work).collect();
    }
    std::thread::scope(|scope| {
        let threads: Vec<_> = gpus.map(|gpu| scope.spawn(|| work(gpu))).collect();
        let ended = threads.into_iter().map(std::thread::ScopedJoinHandle::join);
        ended
            .map(|ended| ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

impl HostReconcileContext<'_> {
    fn includes(&self, address: PciAddress) -> bool {
        self.request.gpus.is_empty() || self.request.gpus.contains(&address)
    }

    fn reconcile_gpus(&self) -> Vec<GpuReconcileReport> {
        let chosen = self.gpus.iter().filter(|gpu| self.includes(gpu.address));
        let reconcile = |gpu: &ObservedGpu| gpu::reconcile_gpu(self, gpu);
        let reports = if self.request.mode != ReconcileMode::Observe
            && platforms::needs_lasting_iommu_groups(self.host)
        {
            self.in_order_of_iommu_groups(chosen.collect())
                .map(reconcile)
                .collect()
        } else {
            each_gpu(self.host, chosen, reconcile)
        };
        let is_of_interest = |report: &GpuReconcileReport| {
            report.state != GpuState::Unmanaged
                || self.request.gpus.contains(&report.pci_address)
                || report
                    .observed
                    .gpu
                    .as_ref()
                    .is_some_and(ObservedGpu::can_be_partitioned)
        };
        reports.into_iter().filter(is_of_interest).collect()
    }

    /// The kernel gives each new VF or mdev the lowest free IOMMU group. So the GPUs go by address, and those on which
    /// vgpuctl makes vGPUs go last.
    fn in_order_of_iommu_groups<'a>(
        &self,
        mut gpus: Vec<&'a ObservedGpu>,
    ) -> impl Iterator<Item = &'a ObservedGpu> {
        gpus.sort_by_key(|gpu| match self.records.get(&gpu.address) {
            Some(Ok(record)) => record.pooled || !record.applied.vgpus.is_empty(),
            _ => false,
        });
        gpus.into_iter()
    }

    /// Returns false if nothing was changed and each mdev that is defined was seen.
    fn may_have_absent_mdevs(&self, reports: &[GpuReconcileReport]) -> bool {
        let live = reports
            .iter()
            .flat_map(|report| &report.observed.gpu)
            .flat_map(|gpu| &gpu.vgpus);
        let live: BTreeSet<_> = live
            .filter_map(|live| Some((live.parent, live.uuid?)))
            .collect();
        reports
            .iter()
            .any(|report| !report.steps.is_empty() || report.state == GpuState::Failed)
            || !self.overfull.is_empty()
            || self.defined.iter().any(|definition| {
                !definition.aside && !live.contains(&(definition.parent, definition.uuid))
            })
    }

    fn defined_on(&self, gpu: &ObservedGpu) -> Vec<MdevctlDefinition> {
        let from = self
            .defined
            .partition_point(|defined| defined.parent < gpu.address);
        let last = gpu.vf_indexes().last().and_then(|vf| gpu.vf_address(vf));
        let near = self.defined[from..]
            .iter()
            .take_while(|defined| last.is_none_or(|last| defined.parent <= last));
        near.filter(|defined| gpu.has_function(defined.parent))
            .cloned()
            .collect()
    }

    /// Warns of a definition that fills a GPU with vGPUs that no guest names. Proxmox makes its own, and finds no room.
    fn vgpus_that_proxmox_cannot_use(&self, report: &GpuReconcileReport) -> Option<Problem> {
        let layout = report
            .planned
            .as_ref()
            .or(report.observed.layout.as_ref())?;
        let mut vgpus = layout.vgpus.iter();
        if report.pool.is_some()
            || report
                .observed
                .gpu
                .as_ref()
                .is_some_and(ObservedGpu::has_plain_vfs)
            || vgpus.all(|vgpu| {
                vgpu.refs()
                    .into_iter()
                    .any(|device| self.usage.is_named(device))
            })
        {
            return None;
        }
        let message = format!(
            "Proxmox VE makes its own vGPUs, and those that vgpuctl keeps on {} take their room",
            report.pci_address
        );
        Some(Problem::warning(
            ProblemCode::MadeOnDemand,
            message,
            "give the GPU `prepare_only = true` in place of its vGPUs",
        ))
    }

    /// Collects the problems that concern no single GPU.
    fn host_problems(&self, reports: &[GpuReconcileReport]) -> Vec<Problem> {
        let is_reported = |problem: &&Problem| {
            reports
                .iter()
                .any(|report| report.problems.contains(problem))
        };
        let mut problems = Vec::new();
        if self.request.gpus.is_empty() {
            let in_definitions = self.config.all_problems().skip(self.config.problems.len());
            problems.extend(
                in_definitions
                    .filter(|problem| !is_reported(problem))
                    .cloned(),
            );
        }
        for &address in &self.request.gpus {
            if !reports.iter().any(|report| report.pci_address == address) {
                problems.push(self.no_such_gpu(address, reports));
            }
        }
        problems.extend(claim_warnings(&self.usage.claims));
        problems.extend(self.missing_from_config());
        problems.extend(self.near_misses(reports));
        if platforms::is_proxmox(self.host) {
            problems.extend(
                reports
                    .iter()
                    .filter_map(|report| self.vgpus_that_proxmox_cannot_use(report)),
            );
        }
        problems.extend(self.missing_from_guests(reports));
        problems
    }
}
