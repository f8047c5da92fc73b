//! The GPUs and VFs that the operator has withdrawn from Nova. Their vGPUs are kept like any other.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::{PciAddress, Problem};
use vgpuctl_core::paths;
use vgpuctl_host::Host;

use super::{ProgressCallback, load_document, save_document, take_writer_lock};

#[derive(Default, Serialize, Deserialize)]
struct Cordons {
    addresses: BTreeSet<PciAddress>,
}

pub fn cordoned(host: &Host) -> Result<BTreeSet<PciAddress>, Problem> {
    Ok(load_document::<Cordons>(&host.root, paths::CORDONS)?
        .unwrap_or_default()
        .addresses)
}

/// Cordons or uncordons a GPU or VF, and returns whether anything changed.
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
