//! The JSON of `status`.

use vgpuctl_api::pool::PoolResource;
use vgpuctl_api::status::{GpuStatus, HostStatus, PassthroughUsers, VgpuStatus};
use vgpuctl_core::model::{DeviceUse, Problem};

use crate::reconcile::{GpuReport, RunReport};

pub fn host_status(
    report: &RunReport,
    pools: &[PoolResource],
    more_problems: &[Problem],
) -> HostStatus {
    let gpus = report
        .gpus
        .iter()
        .map(|found| gpu_status(found, report))
        .collect();
    HostStatus {
        paused: report.observed.paused,
        gpus,
        pools: pools.to_vec(),
        problems: [&report.problems, more_problems].concat(),
    }
}

pub fn gpu_status(found: &GpuReport, report: &RunReport) -> GpuStatus {
    let (gpu, cordoned) = (
        found.observed.gpu.as_ref(),
        report.observed.cordoned.contains(&found.pci_address),
    );
    let vgpus = gpu.into_iter().flat_map(|gpu| {
        found.vgpus().map(move |(live, usage)| VgpuStatus {
            uuid: live.uuid,
            parent: live.parent,
            type_id: live.type_id.clone(),
            type_name: gpu.type_name(&live.type_id),
            params: live.params.clone().unwrap_or_default(),
            kind: usage.kind,
            guests: usage.guests.clone(),
            cordoned: cordoned || report.observed.cordoned.contains(&live.parent),
        })
    });
    let whole = gpu.and_then(|gpu| report.whole_use(gpu));
    let (state, problems) = found.standing();
    GpuStatus {
        pci_address: found.pci_address,
        model: found.model.clone(),
        state,
        health: found.observed.health.clone(),
        pool: found.pool.clone(),
        cordoned,
        driver: gpu.and_then(|gpu| gpu.driver.clone()),
        vfs: gpu.map_or(0, |gpu| gpu.vfs.len()),
        mig_mode: gpu.is_some_and(|gpu| gpu.mig_mode),
        mixed_size: gpu.is_some_and(|gpu| gpu.mixed_size),
        scheduler: gpu.and_then(|gpu| gpu.scheduler),
        passthrough: whole.map(|DeviceUse { kind, guests, .. }| PassthroughUsers { kind, guests }),
        mig_instances: gpu
            .iter()
            .flat_map(|gpu| &gpu.mig_instances)
            .map(|live| live.instance.clone())
            .collect(),
        vgpus: vgpus.collect(),
        problems: problems.cloned().collect(),
    }
}
