//! The JSON of `status`.

use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::pool::PoolResource;
use crate::model::{
    Guest, Health, MigInstance, Name, Params, PciAddress, Problem, Scheduler, TypeId, Use, UseKind,
};
use crate::reconcile::{GpuReport, Report, State};

#[derive(Serialize, ToSchema)]
pub struct Status {
    paused: bool,
    gpus: Vec<GpuStatus>,
    /// As the daemon has them, and so empty without one.
    pools: Vec<PoolResource>,
    /// Those that concern no one GPU.
    problems: Vec<Problem>,
}

#[derive(Serialize, ToSchema)]
pub struct GpuStatus {
    pci_address: PciAddress,
    model: Option<String>,
    state: State,
    health: Health,
    pool: Option<Name>,
    cordoned: bool,
    driver: Option<String>,
    vfs: usize,
    mig_mode: bool,
    mixed_size: bool,
    scheduler: Option<Scheduler>,
    passthrough: Option<Users>,
    mig_instances: Vec<MigInstance>,
    vgpus: Vec<VgpuStatus>,
    problems: Vec<Problem>,
}

#[derive(Serialize, ToSchema)]
struct Users {
    #[serde(rename = "use")]
    kind: UseKind,
    guests: Vec<Guest>,
}

#[derive(Serialize, ToSchema)]
struct VgpuStatus {
    /// Null under vendor VFIO.
    uuid: Option<Uuid>,
    parent: PciAddress,
    #[serde(rename = "type")]
    type_id: TypeId,
    type_name: String,
    params: Params,
    #[serde(rename = "use")]
    kind: UseKind,
    guests: Vec<Guest>,
    cordoned: bool,
}

impl Status {
    pub fn of(report: &Report, pools: &[PoolResource]) -> Self {
        let gpus = report.gpus.iter().map(|found| GpuStatus::of(found, report)).collect();
        Self { paused: report.paused, gpus, pools: pools.to_vec(), problems: report.problems.clone() }
    }

    pub fn with(mut self, problems: &[Problem]) -> Self {
        self.problems.extend_from_slice(problems);
        self
    }
}

impl GpuStatus {
    pub fn of(found: &GpuReport, report: &Report) -> Self {
        let (gpu, cordoned) = (found.gpu.as_ref(), report.cordoned.contains(&found.pci_address));
        let vgpus = gpu.into_iter().flat_map(|gpu| {
            found.vgpus().map(move |(live, usage)| VgpuStatus {
                uuid: live.uuid,
                parent: live.parent,
                type_id: live.type_id.clone(),
                type_name: gpu.type_name(&live.type_id),
                params: live.params.clone().unwrap_or_default(),
                kind: usage.kind,
                guests: usage.guests.clone(),
                cordoned: cordoned || report.cordoned.contains(&live.parent),
            })
        });
        let whole = gpu.and_then(|gpu| report.whole_use(gpu));
        let (state, problems) = found.standing();
        Self {
            pci_address: found.pci_address,
            model: found.model.clone(),
            state,
            health: found.health.clone(),
            pool: found.pool.clone(),
            cordoned,
            driver: gpu.and_then(|gpu| gpu.driver.clone()),
            vfs: gpu.map_or(0, |gpu| gpu.vfs.len()),
            mig_mode: gpu.is_some_and(|gpu| gpu.mig_mode),
            mixed_size: gpu.is_some_and(|gpu| gpu.mixed_size),
            scheduler: gpu.and_then(|gpu| gpu.scheduler),
            passthrough: whole.map(|Use { kind, guests, .. }| Users { kind, guests }),
            mig_instances: gpu
                .iter()
                .flat_map(|gpu| &gpu.mig_instances)
                .map(|live| live.instance.clone())
                .collect(),
            vgpus: vgpus.collect(),
            problems: problems.cloned().collect(),
        }
    }
}
