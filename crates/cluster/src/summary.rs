//! The summary of a host's report. It is stored in the object's metadata, which a store lists much faster than the
//! whole objects.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_agent::pool::cluster_report::PoolReport;
use vgpuctl_agent::reconcile::pause_refusal;
use vgpuctl_api::fleet::{FleetGpu, FleetHost};
use vgpuctl_api::status::GpuStatus;
use vgpuctl_core::config::UserQuota;
use vgpuctl_core::model::{
    DeviceUseState, HostName, ObjectName, Problem, ProblemCode, ProblemKind,
};

use crate::objects::{HostReport, is_silent_at};

/// Kubernetes takes 256 KiB of annotations on an object.
const MAX_SUMMARY_BYTES: usize = 128 << 10;

/// The limits of a pool that should be the same on every host.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct PoolLimits {
    pub name: ObjectName,
    quota: UserQuota,
    grace: Duration,
    max_requeues: u32,
}

impl PoolLimits {
    pub fn of(pool: &PoolReport) -> Self {
        Self {
            name: pool.name.clone(),
            quota: pool.rules.quota,
            grace: pool.rules.grace,
            max_requeues: pool.rules.max_requeues,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct HostSummary {
    heartbeat: Duration,
    is_paused: bool,
    pub has_readers: bool,
    gpus: Vec<FleetGpu>,
    problems: Vec<Problem>,
    pub pools: Vec<PoolLimits>,
}

fn fleet_gpu(gpu: GpuStatus) -> FleetGpu {
    let is_in_use =
        |kind: &DeviceUseState| matches!(kind, DeviceUseState::Held | DeviceUseState::Claimed);
    let mut uses: Vec<DeviceUseState> = gpu.vgpus.iter().map(|vgpu| vgpu.kind).collect();
    uses.extend(gpu.passthrough.map(|whole| whole.kind));
    let mut problems = gpu.problems;
    for fault in gpu.health.faults {
        if problems
            .iter()
            .all(|problem| !problem.message.contains(&fault.message))
        {
            problems.push(Problem::warning(
                ProblemCode::GpuDegraded,
                fault.message,
                fault.remedy,
            ));
        }
    }
    FleetGpu {
        pci_address: gpu.pci_address,
        model: gpu.model,
        state: gpu.state,
        health: gpu.health.state,
        pool: gpu.pool,
        cordoned: gpu.cordoned,
        mig_instances: gpu.mig_instances.len(),
        devices: uses.len(),
        devices_in_use: uses.into_iter().filter(is_in_use).count(),
        problems,
    }
}

impl HostSummary {
    pub fn of(report: &HostReport) -> Self {
        // These are this program's own documents, so each can be read.
        let statuses = report
            .gpus
            .iter()
            .filter_map(|gpu| GpuStatus::deserialize(gpu).ok());
        Self {
            heartbeat: report.heartbeat,
            is_paused: report.is_paused,
            has_readers: report.has_readers,
            gpus: statuses.map(fleet_gpu).collect(),
            problems: report.problems.clone(),
            pools: report.pools.pools.iter().map(PoolLimits::of).collect(),
        }
    }

    /// Leaves out all that could name a guest, a container or a device.
    pub fn drop_problems(&mut self) {
        self.problems.clear();
        for gpu in &mut self.gpus {
            gpu.problems.clear();
        }
    }

    pub fn into_json(mut self) -> serde_json::Result<String> {
        let json = serde_json::to_string(&self)?;
        if json.len() <= MAX_SUMMARY_BYTES {
            return Ok(json);
        }
        self.drop_problems();
        self.problems.push(Problem::failed(
            ProblemCode::Limit,
            "it has more problems than the cluster's store takes",
            "run `vgpuctl status` on it",
        ));
        serde_json::to_string(&self)
    }

    pub fn into_fleet_host(self, name: HostName, age: Duration) -> FleetHost {
        let silent = is_silent_at(self.heartbeat, age);
        let mut problems = self.problems;
        if silent {
            let message =
                format!("the host {name} has stopped reporting, so none of its room is used");
            let remedy = "check its daemon, and its way to the store";
            problems.insert(0, Problem::failed(ProblemCode::HostSilent, message, remedy));
        }
        if self.is_paused
            && problems
                .iter()
                .all(|problem| problem.code != ProblemCode::Paused)
        {
            problems.push(pause_refusal().with_kind(ProblemKind::Warning));
        }
        FleetHost {
            name,
            age_seconds: age.as_secs(),
            silent,
            paused: self.is_paused,
            gpus: self.gpus,
            problems,
        }
    }
}
