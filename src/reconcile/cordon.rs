//! The GPUs and VFs that the operator has withdrawn from Nova. Their vGPUs are kept like any other.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Progress, load_document, save_document, take_lock};
use crate::host::Host;
use crate::model::{PciAddress, Problem};

const FILE: &str = "cordons.json";

#[derive(Default, Serialize, Deserialize)]
struct Cordons {
    addresses: BTreeSet<PciAddress>,
}

pub fn cordoned(host: &Host) -> Result<BTreeSet<PciAddress>, Problem> {
    Ok(load_document::<Cordons>(&host.root, FILE)?.unwrap_or_default().addresses)
}

/// Says whether anything changed.
pub fn set_cordoned(
    host: &Host,
    address: PciAddress,
    wanted: bool,
    progress: Progress<'_>,
) -> Result<bool, Problem> {
    let _lock = take_lock(host, progress)?;
    let mut addresses = cordoned(host)?;
    let changed = if wanted { addresses.insert(address) } else { addresses.remove(&address) };
    if changed {
        save_document(&host.root, FILE, Some(&Cordons { addresses }))?;
    }
    Ok(changed)
}
