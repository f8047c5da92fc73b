//! Finds the GPUs that have to go to a VFIO driver at boot, before Fabric Manager opens every GPU.

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{GpuDefinition, GpuVgpusSpec, PciAddress, Step, is_vfio_driver};
use vgpuctl_host::Host;

use super::{GpuReconcileReport, ReconcileRequest, load_records, run};

fn asks_for_passthrough(definition: &GpuDefinition) -> bool {
    matches!(&definition.spec, Ok(Some(spec)) if spec.vgpus.value == GpuVgpusSpec::Passthrough)
}

fn needs_vfio_binding(gpu_report: &GpuReconcileReport) -> bool {
    gpu_report
        .steps
        .iter()
        .any(|step| matches!(step, Step::BindDriver { driver } if is_vfio_driver(driver)))
}

pub fn gpus_to_pass_through(host: &Host, config: &Config) -> Vec<PciAddress> {
    let records = load_records(host).unwrap_or_default();
    let is_on_record = records
        .iter()
        .flatten()
        .any(|record| record.applied.passthrough);
    // Observing cold GPUs takes seconds for each, which a host without passthrough is spared.
    if !is_on_record
        && !config.pools.iter().any(|pool| pool.passthrough)
        && !config.definitions.iter().any(asks_for_passthrough)
    {
        return Vec::new();
    }
    let observation = run(host, config, &ReconcileRequest::default(), &|_| {});
    observation
        .gpus
        .iter()
        .filter(|gpu_report| needs_vfio_binding(gpu_report))
        .map(|gpu_report| gpu_report.pci_address)
        .collect()
}
