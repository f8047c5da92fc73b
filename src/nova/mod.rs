//! Nova's side of a host: what it is told about our vGPUs, and what it then reports to Placement.

mod conf;
mod inventory;

pub use conf::nova_conf;
pub use inventory::inventory;

use crate::model::{Gpu, Interface, LiveVgpu, PciAddress, Problem, TypeId, listed};
use crate::reconcile::Report;

/// vGPUs that Nova sees as one resource provider.
pub struct Offer {
    /// The mdev parent, or under vendor VFIO the GPU.
    pub address: PciAddress,
    pub interface: Interface,
    pub type_id: TypeId,
    pub total: u32,
}

/// What the managed GPUs offer: only vGPUs that exist and will come back after a reboot.
pub fn offers(report: &Report) -> (Vec<Offer>, Vec<Problem>) {
    let (mut offers, mut problems) = (Vec::new(), Vec::new());
    for (gpu, layout) in report.gpus.iter().filter_map(|found| found.gpu.as_ref().zip(found.layout.as_ref()))
    {
        let is_ours = |live: &&LiveVgpu| {
            layout.vgpus.iter().any(|vgpu| vgpu.parent == live.parent && vgpu.type_id == live.type_id)
        };
        let vgpus: Vec<&LiveVgpu> = gpu.vgpus.iter().filter(is_ours).collect();
        for group in vgpus.chunk_by(|a, b| gpu.interface == Interface::Vfio || a.parent == b.parent) {
            match offer(gpu, group) {
                Ok(offer) => offers.push(offer),
                Err(problem) => problems.push(problem),
            }
        }
        if vgpus.len() < layout.vgpus.len() {
            let message = format!(
                "{} of the vGPUs of {} do not exist now, and are left out",
                layout.vgpus.len() - vgpus.len(),
                gpu.address
            );
            problems.push(Problem::warning("vgpus-absent", message, "run `vgpuctl apply` first"));
        }
    }
    (offers, problems)
}

fn offer(gpu: &Gpu, vgpus: &[&LiveVgpu]) -> Result<Offer, Problem> {
    let types: std::collections::BTreeSet<&TypeId> = vgpus.iter().map(|live| &live.type_id).collect();
    let ([first, ..], 1) = (vgpus, types.len()) else {
        let why = if gpu.interface == Interface::Vfio { "under vendor VFIO" } else { "without SR-IOV" };
        let message = format!(
            "{} has the types {}, and {why} Nova takes one type for each GPU",
            gpu.address,
            listed(types)
        );
        return Err(Problem::invalid("nova-mixed-types", message, "give it one type, or keep it from Nova"));
    };
    // On a GPU that is itself the parent, Nova also counts the mdevs that it could still make.
    let total = u32::try_from(vgpus.len())
        .unwrap_or(u32::MAX)
        .saturating_add(gpu.available.get(&first.type_id).copied().unwrap_or(0));
    let address = if gpu.interface == Interface::Vfio { gpu.address } else { first.parent };
    Ok(Offer { address, interface: gpu.interface, type_id: first.type_id.clone(), total })
}

/// As os-resource-classes normalises a name: `nvidia-700` is `CUSTOM_NVIDIA_700`.
fn resource_class(type_id: &TypeId) -> String {
    let mut name: Vec<char> = type_id
        .as_str()
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' })
        .collect();
    name.dedup_by(|a, b| *a == '_' && *b == '_');
    format!("CUSTOM_{}", name.into_iter().collect::<String>())
}
