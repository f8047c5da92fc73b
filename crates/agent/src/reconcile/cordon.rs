//! The GPUs and VFs that the operator has withdrawn from Nova, the pools and Kubernetes.
//! Their vGPUs are kept like any other.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode};
use vgpuctl_core::paths;
use vgpuctl_host::Host;

use super::{
    GpuReconcileReport, ProgressCallback, ReconcileReport, load_document, save_document,
    take_writer_lock,
};
use crate::history::{self, ChangeCause};
use vgpuctl_api::gpu::CordonResult;

#[derive(Default, Serialize, Deserialize)]
struct Cordons {
    addresses: BTreeSet<PciAddress>,
}

pub fn cordoned(host: &Host) -> Result<BTreeSet<PciAddress>, Problem> {
    Ok(load_document::<Cordons>(&host.root, paths::CORDONS)?
        .unwrap_or_default()
        .addresses)
}

/// Cordons or uncordons a managed GPU or one of its VFs, and records that in the history.
pub fn change_cordon(
    host: &Host,
    observation: &ReconcileReport,
    address: PciAddress,
    wanted: bool,
    who: Option<&str>,
    progress: ProgressCallback<'_>,
) -> Result<CordonResult, Problem> {
    let mut managed = observation
        .gpus
        .iter()
        .filter(|gpu_report| gpu_report.observed.layout.is_some());
    let has_function = |gpu_report: &&GpuReconcileReport| {
        gpu_report.pci_address == address
            || gpu_report
                .observed
                .gpu
                .as_ref()
                .is_some_and(|gpu| gpu.has_function(address))
    };
    let gpu = managed
        .find(has_function)
        .map(|gpu_report| gpu_report.pci_address);
    let cordoned = &observation.observed.cordoned;
    if gpu.is_none() && !cordoned.contains(&address) {
        let message = format!("{address} is neither a managed GPU nor a VF of one");
        return Err(Problem::invalid(
            ProblemCode::NotManaged,
            message,
            "`vgpuctl status` lists them",
        ));
    }
    let mut result = CordonResult {
        changed: set_cordoned(host, address, wanted, progress)?,
        ..CordonResult::default()
    };
    let why = if wanted { "cordon" } else { "uncordon" };
    let cause = ChangeCause {
        who: who.map(str::to_owned),
        ..ChangeCause::verb(why)
    };
    history::record_changes(
        &host.root,
        &cause,
        gpu,
        Vec::from_iter(result.changed.then(|| format!("{why} {address}"))),
    );
    if let Some(gpu) = gpu
        && !wanted
        && gpu != address
        && cordoned.contains(&gpu)
    {
        result.problems.push(Problem::warning(
            ProblemCode::StillCordoned,
            format!("{address} stays withdrawn, since all of {gpu} is cordoned"),
            format!("run `vgpuctl uncordon {gpu}`"),
        ));
    }
    Ok(result)
}

/// Stores a cordon or its end, and returns whether anything changed.
pub fn set_cordoned(
    host: &Host,
    address: PciAddress,
    wanted: bool,
    progress: ProgressCallback<'_>,
) -> Result<bool, Problem> {
    let _lock = take_writer_lock(host, progress)?;
    let mut addresses = cordoned(host)?;
    let changed = if wanted {
        addresses.insert(address)
    } else {
        addresses.remove(&address)
    };
    if changed {
        save_document(&host.root, paths::CORDONS, Some(&Cordons { addresses }))?;
    }
    Ok(changed)
}
