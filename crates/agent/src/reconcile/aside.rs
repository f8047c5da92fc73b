//! From release 30, nova-compute starts every mdev that is defined and inactive, and dies if it cannot.

use uuid::Uuid;
use vgpuctl_core::model::{GpuRecord, PciAddress, Problem, ProblemCode, Vgpu};
use vgpuctl_host::{Host, definitions};

use super::records;

/// Takes the definitions of our GPUs' absent mdevs out of mdevctl's sight. It enters no driver, so it can be
/// done beside a run that hangs.
pub fn set_absent_aside(host: &Host) -> Vec<Problem> {
    let (mut problems, listing) = (Vec::new(), definitions::read_all(&host.root));
    let in_sight = listing
        .defined
        .iter()
        .filter(|found| !found.aside)
        .map(|found| (found.parent, found.uuid));
    let is_absent = |(parent, uuid): &(PciAddress, Uuid)| !host.has_mdev(*parent, *uuid);
    let mut absent: Vec<_> = in_sight.filter(is_absent).collect();
    if absent.is_empty() && listing.overfull.is_empty() {
        return problems;
    }
    let records: Vec<GpuRecord> = records(host)
        .unwrap_or_default()
        .into_iter()
        .flatten()
        .collect();
    let unread = records
        .iter()
        .flat_map(vgpus)
        .filter(|vgpu| listing.overfull.contains(&vgpu.parent));
    absent.extend(
        unread
            .map(|vgpu| (vgpu.parent, vgpu.uuid))
            .filter(is_absent),
    );
    for (parent, uuid) in absent {
        let recorded = records
            .iter()
            .find(|record| vgpus(record).any(|v| (v.parent, v.uuid) == (parent, uuid)));
        // It need not be on record: a guest's mdev may have taken its place there.
        let gpu = host.gpu_of_vf(parent).unwrap_or(parent);
        let is_on = |record: &&GpuRecord| {
            gpu == record.pci_address && host.device_at(gpu) == Some(record.device_id)
        };
        let remedy = match (recorded, records.iter().find(is_on)) {
            (Some(record), _) => format!("it returns with the mdev; see to {}", record.pci_address),
            (None, Some(_)) => {
                format!(
                    "it is not in the layout of {gpu}; if a guest needs it, put it in the config"
                )
            }
            (None, None) => continue,
        };
        match definitions::set_aside(&host.root, parent, uuid) {
            Ok(false) => {}
            Ok(true) => {
                let message = format!(
                    "the mdev {uuid} does not exist, so its mdevctl definition is set aside: it would stop nova-compute"
                );
                problems.push(Problem::warning(
                    ProblemCode::DefinitionSetAside,
                    message,
                    remedy,
                ));
            }
            Err(problem) => problems.push(problem),
        }
    }
    problems
}

fn vgpus(record: &GpuRecord) -> impl Iterator<Item = &Vgpu> {
    record
        .pending
        .iter()
        .chain([&record.applied])
        .flat_map(|layout| &layout.vgpus)
}
