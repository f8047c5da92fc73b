//! Keeps room for the guests whose platform creates their vGPU at each start, as Proxmox does.

use super::demand::{Demand, Shape, Wanted};
use super::{Situation, fit};
use crate::model::{Claim, Interface, Layout, OnDemandVgpu, PciAddress, Vgpu};

/// Gives each claim whose vGPU could be created on this GPU under `before`, and cannot be under `after`.
pub fn displaced<'a>(
    situation: &Situation<'a>,
    before: &Layout,
    after: &Layout,
) -> Vec<(&'a Claim, &'a OnDemandVgpu)> {
    if before == after {
        return Vec::new();
    }
    let claims = situation.usage.claims.creating_on(&situation.gpu.functions());
    let wanted = claims.into_iter().flat_map(|claim| claim.on_demand.iter().map(move |vgpu| (claim, vgpu)));
    wanted
        .filter(|(_, vgpu)| has_room(situation, before, vgpu) && !has_room(situation, after, vgpu))
        .collect()
}

fn has_room(situation: &Situation<'_>, layout: &Layout, vgpu: &OnDemandVgpu) -> bool {
    let mut parents = vgpu.parents.iter().filter(|parent| situation.gpu.has_function(**parent));
    !layout.passthrough && parents.any(|parent| has_room_on(situation, layout, vgpu, *parent))
}

fn has_room_on(situation: &Situation<'_>, layout: &Layout, vgpu: &OnDemandVgpu, parent: PciAddress) -> bool {
    let gpu = situation.gpu;
    let vf = gpu.vf_at(parent);
    if vf.is_some() && !layout.vfs {
        return false;
    }
    // The platform takes an mdev that has its own UUID, and under vendor VFIO any VF of the right type.
    let is_reused = |existing: &Vgpu| {
        let is_its_own = existing.uuid == vgpu.uuid || vf.is_some() && gpu.interface == Interface::Vfio;
        existing.parent == parent && existing.type_id == vgpu.type_id && is_its_own
    };
    if layout.vgpus.iter().any(is_reused) {
        return true;
    }
    let existing = layout.vgpus.iter().map(|own| Wanted { vf: own.vf, ..Wanted::any(&own.type_id) });
    let demand = Demand {
        mig_mode: layout.mig_mode,
        vfs: layout.vfs,
        shapes: layout.mig_instances.iter().map(Shape::of).collect(),
        vgpus: existing.chain([Wanted { vf, ..Wanted::any(&vgpu.type_id) }]).collect(),
        ..Demand::default()
    };
    let catalogue = situation.catalogue();
    fit::fits(&demand, gpu, catalogue) && (layout.mixed_size || fit::fits_equal(&demand, gpu, catalogue))
}
