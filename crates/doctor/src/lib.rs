//! Named checks of a host, each with its evidence and the next step. They only look.
//!
//! One fault should trip one check, so each passes over the GPUs whose trouble another explains.

mod driver;
mod fabric;
mod firmware;
mod health;
mod neighbours;

use serde::Serialize;
use vgpuctl_agent::reconcile::{GpuReport, RunReport};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Gpu, Problem, ProblemCode};
use vgpuctl_host::Host;
use vgpuctl_host::accounts::unknown_accounts;

type Check = fn(&Patient<'_>) -> Finding;

/// From the firmware upwards, which is the order to mend things in. The names are for programs to match on.
const CHECKS: [(&str, Check); 20] = [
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
    ("sriov-blockers", neighbours::blockers),
    ("rival-units", neighbours::rivals),
    ("libvirt-mdevctl", neighbours::libvirt),
    ("libvirt-version", neighbours::versions),
    ("guest-devices", neighbours::guests),
    ("stored-state", health::stored_state),
    ("pools", health::pools),
    ("config", config),
];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
    /// It does not apply, or cannot be told.
    Skipped,
}

#[derive(Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub result: Verdict,
    pub evidence: Vec<String>,
    pub next_step: Option<String>,
}

impl Finding {
    fn ok(evidence: impl Into<String>) -> Self {
        Self {
            name: "",
            result: Verdict::Ok,
            evidence: vec![evidence.into()],
            next_step: None,
        }
    }

    fn skipped(why: &str) -> Self {
        Self {
            result: Verdict::Skipped,
            ..Self::ok(why)
        }
    }

    /// `None` if there is no evidence.
    fn of(
        result: Verdict,
        evidence: impl IntoIterator<Item = String>,
        next_step: &str,
    ) -> Option<Self> {
        let evidence: Vec<String> = evidence.into_iter().collect();
        (!evidence.is_empty()).then(|| Self::new(result, evidence, next_step))
    }

    fn new(result: Verdict, evidence: Vec<String>, next_step: &str) -> Self {
        Self {
            name: "",
            result,
            evidence,
            next_step: Some(next_step.to_owned()),
        }
    }
}

struct Patient<'a> {
    host: &'a Host,
    config: &'a Config,
    report: &'a RunReport,
    /// These are what the daemon says of its pools.
    of_pools: &'a [Problem],
}

impl Patient<'_> {
    fn gpus(&self) -> impl Iterator<Item = (&GpuReport, &Gpu)> {
        self.report
            .gpus
            .iter()
            .filter_map(|found| Some((found, found.observed.gpu.as_ref()?)))
    }

    /// NVIDIA's, less those that are passed through and so need no driver of the host's.
    fn nvidia(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus()
            .map(|(_, gpu)| gpu)
            .filter(|gpu| gpu.id.is_nvidia() && !gpu.is_passed_through())
    }

    fn is_pooled(&self, gpu: &Gpu) -> bool {
        self.gpus()
            .any(|(found, _)| found.pci_address == gpu.address && found.pool.is_some())
    }

    /// Those whose vGPUs sit on VFs.
    fn with_sriov(&self) -> impl Iterator<Item = &Gpu> {
        self.nvidia().filter(|gpu| {
            gpu.catalogue
                .as_ref()
                .is_some_and(|catalogue| catalogue.sriov)
        })
    }

    fn problems<'a>(&'a self, codes: &'a [ProblemCode]) -> impl Iterator<Item = &'a Problem> {
        self.report
            .all_problems()
            .filter(|problem| codes.contains(&problem.code))
    }
}

/// What needs the driver to be judged is left to `validate`, so that a driver's fault trips no second check.
fn config(patient: &Patient<'_>) -> Finding {
    let next_step = "`vgpuctl validate` shows each mistake with its remedy";
    let mistakes = patient
        .config
        .all_problems()
        .take(10)
        .map(Problem::placed_message);
    if let Some(finding) = Finding::of(Verdict::Failed, mistakes, next_step) {
        return finding;
    }
    if patient.config.is_absent() {
        return Finding::skipped("there is none");
    }
    let unknown = unknown_accounts(patient.config);
    Finding::of(
        Verdict::Warning,
        unknown.iter().take(10).map(Problem::placed_message),
        next_step,
    )
    .unwrap_or_else(|| Finding::ok("it can be read"))
}

/// `report` is of a look at every GPU.
pub fn examine(
    host: &Host,
    config: &Config,
    report: &RunReport,
    of_pools: &[Problem],
) -> Vec<Finding> {
    let patient = Patient {
        host,
        config,
        report,
        of_pools,
    };
    CHECKS
        .iter()
        .map(|(name, check)| Finding {
            name,
            ..check(&patient)
        })
        .collect()
}
