//! The checks of `vgpuctl doctor`. Each has a name, and gives its evidence and the next step. No
//! check changes the host.
//!
//! Start at `CHECKS`, which lists them all, and at `run_checks`, which runs them. One fault should
//! trip one check, so each passes over the GPUs whose trouble another explains.

mod driver;
mod fabric;
mod firmware;
mod health;
mod other_programs;
mod validation;

use serde::Serialize;
use vgpuctl_agent::reconcile::{GpuReconcileReport, ReconcileReport};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{ObservedGpu, Problem, ProblemCode};
use vgpuctl_host::Host;
use vgpuctl_host::accounts::unknown_accounts;

pub use validation::config_problems;

type DoctorCheckFn = fn(&DoctorCheckContext<'_>) -> DoctorCheckResult;

/// The checks from the firmware upwards, which is the order to repair things in. The names are for
/// programs to match on.
const CHECKS: [(&str, DoctorCheckFn); 21] = [
    ("iommu", firmware::iommu),
    ("sriov-firmware", firmware::sriov),
    ("nouveau", driver::nouveau),
    ("driver", driver::driver),
    ("nvidia-services", driver::services),
    ("stranded-gpu", driver::stranded),
    ("hung-gpu", driver::hung),
    ("gpu-health", health::health),
    ("persistence-mode", driver::persistence),
    ("fabric-manager", fabric::manager),
    ("vgpu-types", driver::types),
    ("shares", driver::shares),
    ("sriov-blockers", other_programs::sriov_blockers),
    ("rival-units", other_programs::rival_units),
    ("kubernetes", other_programs::kubernetes_rivals),
    ("libvirt-mdevctl", other_programs::libvirt),
    ("libvirt-version", other_programs::versions),
    ("guest-devices", other_programs::guests),
    ("stored-state", health::stored_state),
    ("pools", health::pools),
    ("config", config),
];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DoctorCheckStatus {
    Ok,
    Warning,
    Failed,
    /// The check does not apply, or its result cannot be told.
    Skipped,
}

/// The result of one check.
#[derive(Serialize)]
pub struct DoctorCheckResult {
    pub name: &'static str,
    pub result: DoctorCheckStatus,
    pub evidence: Vec<String>,
    pub next_step: Option<String>,
}

impl DoctorCheckResult {
    fn ok(evidence: impl Into<String>) -> Self {
        Self {
            name: "",
            result: DoctorCheckStatus::Ok,
            evidence: vec![evidence.into()],
            next_step: None,
        }
    }

    fn skipped(why: &str) -> Self {
        Self {
            result: DoctorCheckStatus::Skipped,
            ..Self::ok(why)
        }
    }

    /// Returns a result with this evidence, or `None` if there is no evidence.
    fn if_any(
        result: DoctorCheckStatus,
        evidence: impl IntoIterator<Item = String>,
        next_step: &str,
    ) -> Option<Self> {
        let evidence: Vec<String> = evidence.into_iter().collect();
        (!evidence.is_empty()).then(|| Self::new(result, evidence, next_step))
    }

    fn new(result: DoctorCheckStatus, evidence: Vec<String>, next_step: &str) -> Self {
        Self {
            name: "",
            result,
            evidence,
            next_step: Some(next_step.to_owned()),
        }
    }
}

/// Everything that a check may read.
struct DoctorCheckContext<'a> {
    host: &'a Host,
    config: &'a Config,
    report: &'a ReconcileReport,
    /// The problems that the daemon reports of its pools.
    pool_problems: &'a [Problem],
}

impl DoctorCheckContext<'_> {
    fn gpus(&self) -> impl Iterator<Item = (&GpuReconcileReport, &ObservedGpu)> {
        self.report
            .gpus
            .iter()
            .filter_map(|gpu_report| Some((gpu_report, gpu_report.observed.gpu.as_ref()?)))
    }

    /// Returns NVIDIA's GPUs, less those that are passed through and so need no driver of the
    /// host's.
    fn nvidia_gpus(&self) -> impl Iterator<Item = &ObservedGpu> {
        self.gpus()
            .map(|(_, gpu)| gpu)
            .filter(|gpu| gpu.id.is_nvidia() && !gpu.is_passed_through())
    }

    fn is_pooled(&self, gpu: &ObservedGpu) -> bool {
        self.gpus().any(|(gpu_report, _)| {
            gpu_report.pci_address == gpu.address && gpu_report.pool.is_some()
        })
    }

    /// Returns the NVIDIA GPUs whose vGPUs sit on VFs.
    fn sriov_gpus(&self) -> impl Iterator<Item = &ObservedGpu> {
        self.nvidia_gpus().filter(|gpu| gpu.needs_vfs())
    }

    fn problems<'a>(&'a self, codes: &'a [ProblemCode]) -> impl Iterator<Item = &'a Problem> {
        self.report
            .all_problems()
            .filter(|problem| codes.contains(&problem.code))
    }
}

/// Checks the config. What needs the driver to be judged is left to `validate`, so that a driver's
/// fault trips no second check.
fn config(context: &DoctorCheckContext<'_>) -> DoctorCheckResult {
    let next_step = "`vgpuctl validate` shows each mistake with its remedy";
    let mistakes = context
        .config
        .all_problems()
        .take(10)
        .map(Problem::message_with_location);
    if let Some(finding) = DoctorCheckResult::if_any(DoctorCheckStatus::Failed, mistakes, next_step)
    {
        return finding;
    }
    if context.config.is_absent() {
        return DoctorCheckResult::skipped("there is none");
    }
    let unknown = unknown_accounts(context.config);
    DoctorCheckResult::if_any(
        DoctorCheckStatus::Warning,
        unknown.iter().take(10).map(Problem::message_with_location),
        next_step,
    )
    .unwrap_or_else(|| DoctorCheckResult::ok("it can be read"))
}

/// Runs every check. `report` is an observation of every GPU.
pub fn run_checks(
    host: &Host,
    config: &Config,
    report: &ReconcileReport,
    pool_problems: &[Problem],
) -> Vec<DoctorCheckResult> {
    let context = DoctorCheckContext {
        host,
        config,
        report,
        pool_problems,
    };
    CHECKS
        .iter()
        .map(|(name, check)| DoctorCheckResult {
            name,
            ..check(&context)
        })
        .collect()
}
