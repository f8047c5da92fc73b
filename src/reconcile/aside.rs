//! From release 30, nova-compute starts every mdev that is defined and inactive, and dies if it cannot.

use super::records;
use crate::host::{Host, definitions};
use crate::model::Problem;

/// Takes the definitions of our absent mdevs out of mdevctl's sight, until the mdevs are back. It enters no
/// driver, so it can be done beside a run that hangs.
pub fn set_absent_aside(host: &Host) -> Vec<Problem> {
    let mut problems = Vec::new();
    for record in records(host).unwrap_or_default().into_iter().flatten() {
        let vgpus = record.pending.iter().chain([&record.applied]).flat_map(|layout| &layout.vgpus);
        for vgpu in vgpus.filter(|vgpu| !host.has_mdev(vgpu.parent, vgpu.uuid)) {
            match definitions::set_aside(&host.root, vgpu.parent, vgpu.uuid) {
                Ok(false) => {}
                Ok(true) => {
                    let message = format!(
                        "the mdev {} does not exist, so its mdevctl definition is set aside: it would stop nova-compute",
                        vgpu.uuid
                    );
                    let remedy = format!("it returns with the mdev; see to {}", record.pci_address);
                    problems.push(Problem::warning("definition-set-aside", message, remedy));
                }
                Err(problem) => problems.push(problem),
            }
        }
    }
    problems
}
