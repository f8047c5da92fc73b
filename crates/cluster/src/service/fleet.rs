//! The summary of every host that consoles poll, and who is calling.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio::sync::Mutex;
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::reconcile::pause_refusal;
use vgpuctl_agent::service::ServiceError;
use vgpuctl_api::cluster::ClusterHostStatus;
use vgpuctl_api::fleet::{Caller, CallerPool, Fleet, FleetGpu, FleetHost};
use vgpuctl_api::status::GpuStatus;
use vgpuctl_core::config::{ApiRole, PoolConfig};
use vgpuctl_core::model::{DeviceUseState, Problem, ProblemCode, ProblemKind};

use super::ClusterService;

/// A summary is used again for this long, however many ask for it.
const MAX_AGE: Duration = Duration::from_secs(2);

/// The JSON of a summary, or the reason why there is none.
type FleetDocument = Result<Arc<[u8]>, ServiceError>;

/// The last summary for readers and the last for administrators, each with the time at which it was finished.
#[derive(Default)]
pub struct FleetCache([Mutex<Option<(Instant, FleetDocument)>>; 2]);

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
        devices: if uses.is_empty() {
            gpu.mig_instances.len()
        } else {
            uses.len()
        },
        devices_in_use: uses.into_iter().filter(is_in_use).count(),
        problems,
    }
}

fn fleet_host(host: ClusterHostStatus) -> FleetHost {
    let mut problems = host.problems;
    if host.silent {
        let message = format!(
            "the host {} has stopped reporting, so none of its room is used",
            host.name
        );
        problems.insert(
            0,
            Problem::failed(
                ProblemCode::HostSilent,
                message,
                "check its daemon, and its way to the store",
            ),
        );
    }
    if host.paused
        && problems
            .iter()
            .all(|problem| problem.code != ProblemCode::Paused)
    {
        problems.push(pause_refusal().with_kind(ProblemKind::Warning));
    }
    let gpus: Vec<FleetGpu> = host
        .gpus
        .iter()
        .filter_map(|gpu| GpuStatus::deserialize(gpu).ok())
        .map(fleet_gpu)
        .collect();
    if gpus.len() < host.gpus.len() {
        let message = format!("some GPUs of {} cannot be read from its report", host.name);
        problems.push(Problem::warning(
            ProblemCode::HostSilent,
            message,
            "run the same version of vgpuctl on every host",
        ));
    }
    FleetHost {
        name: host.name,
        age_seconds: host.age_seconds,
        silent: host.silent,
        paused: host.paused,
        gpus,
        problems,
    }
}

impl ClusterService {
    /// Gives the JSON of a [`Fleet`].
    pub async fn fleet(&self, user: &AuthenticatedUser) -> FleetDocument {
        self.service.note_read();
        let mut cached = self.fleet_cache.0[usize::from(user.is_administrator)]
            .lock()
            .await;
        if let Some((_, document)) = cached.as_ref().filter(|(made, _)| made.elapsed() < MAX_AGE) {
            return document.clone();
        }
        let document = self.status(user).await.map(|status| {
            let fleet = Fleet {
                name: status.name,
                hosts: status.hosts.into_iter().map(fleet_host).collect(),
                problems: status.problems,
            };
            serde_json::to_vec(&fleet).unwrap_or_default().into()
        });
        *cached = Some((Instant::now(), document.clone()));
        document
    }

    pub async fn caller(
        &self,
        user: &AuthenticatedUser,
        role: Option<ApiRole>,
    ) -> Result<Caller, ServiceError> {
        let snapshot = self.service.host_snapshot().await?;
        // The pools' state may be out of reach while the rest can still be shown.
        let pools = self.service.pool_snapshot().await.unwrap_or_default();
        let rights = user.rights();
        let describe = |pool: &PoolConfig| CallerPool {
            name: pool.name.clone(),
            of_cluster: pool.is_of_cluster,
            guests: rights
                .guests(pool, &user.owner)
                .iter()
                .map(ToString::to_string)
                .collect(),
        };
        let usable = user
            .pools_to_create_in(&pools.context.pools, None)
            .unwrap_or_default();
        Ok(Caller {
            name: user.owner.name.clone(),
            reader: role.is_some(),
            administrator: user.is_administrator,
            host: self.shown_name(),
            cluster: snapshot
                .config
                .settings
                .cluster
                .as_ref()
                .map(|settings| settings.name.to_string()),
            pools: usable.into_iter().map(describe).collect(),
        })
    }
}
