//! The demand of a pool: the devices that it has handed out, in the places that it chose, and beside them
//! whatever else is busy. So no guest blocks a pool's change, and none is disturbed by it.

use super::PlannerInput;
use super::demand::{Demand, Pins, Shape, Wanted};
use super::present::{Occupant, Present};
use crate::model::{Layout, MigInstance, PoolLayout, Problem, ProblemCode, Vgpu, plural};

fn wanted(vgpu: &Vgpu) -> Wanted {
    Wanted {
        type_id: vgpu.type_id.clone(),
        vf: vgpu.vf,
        uuid: Some(vgpu.uuid),
        params: None,
    }
}

pub fn demand(
    PoolLayout { layout: cut, mps }: &PoolLayout,
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
) -> Demand {
    let (gpu, catalogue) = (situation.gpu, situation.catalogue());
    let is_offered = |vgpu: &Vgpu| catalogue.vgpu_type(&vgpu.type_id).is_some();
    let is_own = |other: &Vgpu| {
        // Under vendor VFIO its UUID is only what the record has for the VF.
        let is_nameless = situation.name(other).uuid.is_none();
        cut.vgpus.iter().any(|own| {
            (own.uuid == other.uuid || is_nameless)
                && own.vf == other.vf
                && own.type_id == other.type_id
        })
    };
    let mut vgpus: Vec<&Vgpu> = cut.vgpus.iter().filter(|vgpu| is_offered(vgpu)).collect();
    let mixed_size = (!vgpus.is_empty()).then_some(cut.mixed_size);
    vgpus.extend(
        present
            .occupants
            .iter()
            .filter(|o| o.busy && !is_own(&o.vgpu))
            .map(|o| &o.vgpu),
    );

    let mut instances = cut.mig_instances.clone();
    instances.retain(|instance| catalogue.profile(&instance.profile).is_some());
    let keeps = |o: &Occupant<'_>, at: usize| {
        o.seats.contains(&at)
            && (o.busy || o.seats.len() == 1 && o.live.is_some() && is_own(&o.vgpu))
    };
    for (at, standing) in present.standing.iter().enumerate() {
        let is_kept = standing.busy || present.occupants.iter().any(|occupant| keeps(occupant, at));
        if is_kept
            && !instances
                .iter()
                .any(|pin: &MigInstance| pin.same_place(&standing.instance))
        {
            instances.push(standing.instance.clone());
        }
    }

    let first = vgpus
        .first()
        .and_then(|vgpu| catalogue.vgpu_type(&vgpu.type_id));
    // An empty GPU stays in its mode, which the next device is likely to want, and which is slow to change.
    let mig_mode = first.map_or(
        cut.mig_mode || gpu.mig_mode && !mps || !instances.is_empty(),
        |kind| kind.backing.is_some(),
    );
    instances.retain(|_| mig_mode);
    let mut demand = Demand {
        mig_mode,
        vfs: catalogue.sriov && catalogue.vgpu_host,
        shapes: instances.iter().map(Shape::of).collect(),
        vgpus: vgpus.into_iter().map(wanted).collect(),
        pins: Some(Pins {
            instances,
            mixed_size,
        }),
        ..Demand::default()
    };
    demand.add_needed_instances(catalogue, &mut Vec::new());
    demand
}

pub fn strangers(cut: &Layout, demand: &Demand, situation: &PlannerInput<'_>) -> Option<Problem> {
    let count = demand
        .vgpus
        .len()
        .checked_sub(cut.vgpus.len())
        .filter(|count| *count > 0)?;
    let message = format!(
        "{} keeps {} that no partition has",
        situation.gpu.address,
        plural(count, "vGPU")
    );
    let remedy =
        "each is removed, and its room freed, once no guest has used it for `[daemon] settle`";
    Some(Problem::warning(ProblemCode::PoolStranger, message, remedy))
}
