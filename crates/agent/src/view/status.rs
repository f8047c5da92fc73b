//! Makes the JSON of `status`.

use vgpuctl_api::pool::PoolSummary;
use vgpuctl_api::status::{GpuStatus, HostStatus, PassthroughUsers, VgpuStatus};
use vgpuctl_core::model::{DeviceUse, Problem};

use crate::reconcile::{GpuReconcileReport, ReconcileReport};

pub fn host_status(
    report: &ReconcileReport,
    pools: &[PoolSummary],
    more_problems: &[Problem],
) -> HostStatus {
    let gpus = report
        .gpus
        .iter()
        .map(|gpu_report| gpu_status(gpu_report, report))
        .collect();
    HostStatus {
        paused: report.observed.paused,
        gpus,
        pools: pools.to_vec(),
        problems: [&report.problems, more_problems].concat(),
    }
}

pub fn gpu_status(gpu_report: &GpuReconcileReport, report: &ReconcileReport) -> GpuStatus {
    let gpu = gpu_report.observed.gpu.as_ref();
    let cordoned = report.observed.cordoned.contains(&gpu_report.pci_address);
    let vgpus = gpu.into_iter().flat_map(|gpu| {
        gpu_report.vgpus().map(move |(live, usage)| VgpuStatus {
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
    let whole = gpu.and_then(|gpu| report.passthrough_use(gpu));
    let (state, problems) = gpu_report.state_and_problems();
    GpuStatus {
        pci_address: gpu_report.pci_address,
        model: gpu_report.model.clone(),
        state,
        health: gpu_report.observed.health.clone(),
        pool: gpu_report.pool.clone(),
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
