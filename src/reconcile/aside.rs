//! From release 30, nova-compute starts every mdev that is defined and inactive, and dies if it cannot.

use super::records;
use crate::host::{Host, definitions};
use crate::model::{Defined, Problem, Record};

/// Takes the definitions of our GPUs' absent mdevs out of mdevctl's sight, until the mdevs are back. It enters
/// no driver, so it can be done beside a run that hangs.
pub fn set_absent_aside(host: &Host) -> Vec<Problem> {
    let (mut problems, mut absent) = (Vec::new(), definitions::read_all(&host.root).0);
    absent.retain(|found| !found.aside && !host.has_mdev(found.parent, found.uuid));
    if absent.is_empty() {
        return problems;
    }
    let records: Vec<Record> = records(host).unwrap_or_default().into_iter().flatten().collect();
    for found in absent {
        let Some(record) = records.iter().find(|record| belongs(host, &found, record)) else { continue };
        match definitions::set_aside(&host.root, found.parent, found.uuid) {
            Ok(false) => {}
            Ok(true) => {
                let message = format!(
                    "the mdev {} does not exist, so its mdevctl definition is set aside: it would stop nova-compute",
                    found.uuid
                );
                let remedy = format!("it returns with the mdev; see to {}", record.pci_address);
                problems.push(Problem::warning("definition-set-aside", message, remedy));
            }
            Err(problem) => problems.push(problem),
        }
    }
    problems
}

/// It need not be on record: a guest's mdev may have taken its place there.
fn belongs(host: &Host, found: &Defined, record: &Record) -> bool {
    let mut vgpus = record.pending.iter().chain([&record.applied]).flat_map(|layout| &layout.vgpus);
    let gpu = host.gpu_of_vf(found.parent).unwrap_or(found.parent);
    vgpus.any(|vgpu| (vgpu.parent, vgpu.uuid) == (found.parent, found.uuid))
        || gpu == record.pci_address && host.device_at(gpu) == Some(record.device_id)
}
