//! Pins each vGPU of a mixed-size layout to its slot, where the driver reserves none.
//!
//! The 550 branch gives a vGPU the first free slot when its guest starts, so a small one that starts early can leave
//! no room for a large one. It honours a parameter that names the slot. That parameter is set on the host, but is
//! no part of a layout: a later driver chooses the slot itself, and a recorded one could contradict it. The mdevctl
//! definition has it for as long as the mdev does, since libvirt and Nova start an mdev from its definition.

use uuid::Uuid;

use crate::model::{Layout, LiveVgpu, MdevctlDefinition, PciAddress, Vgpu, VgpuParams};
use crate::plan::PlannerInput;
use crate::plan::present::Occupant;

/// Whether the config has asked for the vGPU's pin, which is then on record.
fn is_asked_for(parent: PciAddress, uuid: Option<Uuid>, situation: &PlannerInput<'_>) -> bool {
    let layouts = situation
        .record
        .iter()
        .flat_map(|record| record.pending.iter().chain([&record.applied]));
    layouts.flat_map(|layout| &layout.vgpus).any(|vgpu| {
        let is_it = vgpu.parent == parent && uuid.is_none_or(|uuid| uuid == vgpu.uuid);
        is_it && vgpu.params.has_pin()
    })
}

/// Gives the parameters of a live vGPU without the pin. One that the config has asked for stays.
pub fn without_pin(
    params: VgpuParams,
    live: &LiveVgpu,
    situation: &PlannerInput<'_>,
) -> VgpuParams {
    let is_ours =
        situation.gpu.assigns_slots_late && !is_asked_for(live.parent, live.uuid, situation);
    if is_ours {
        params.without_pin()
    } else {
        params
    }
}

/// Gives the parameters of a definition likewise. Its pin may be left from an earlier driver.
pub fn defined_without_pin(
    defined: &MdevctlDefinition,
    situation: &PlannerInput<'_>,
) -> VgpuParams {
    let params = defined.params.clone();
    if is_asked_for(defined.parent, Some(defined.uuid), situation) {
        params
    } else {
        params.without_pin()
    }
}

/// Whether an mdev that was started from this definition would be pinned as the live one is.
pub fn is_definition_current(defined: &MdevctlDefinition, situation: &PlannerInput<'_>) -> bool {
    let live = situation
        .gpu
        .vgpus
        .iter()
        .find(|live| live.uuid == Some(defined.uuid));
    match live.and_then(|live| live.params.as_ref()) {
        Some(params) if params.has_pin() => *params == defined.params,
        Some(_) => !defined.params.has_pin(),
        None => true,
    }
}

/// The slot that parameters from the config name, where that decides the slot.
pub fn asked_slot(params: Option<&VgpuParams>, situation: &PlannerInput<'_>) -> Option<u32> {
    if !situation.gpu.assigns_slots_late {
        return None;
    }
    params?.0.get(LiveVgpu::SLOT_PARAM)?.parse().ok()
}

/// Whether a new pin can give a vGPU another slot. It holds none until its guest starts, and only a slot that the
/// config has named must stay.
pub fn is_movable(occupant: &Occupant<'_>, situation: &PlannerInput<'_>) -> bool {
    let has_named_slot = occupant.vgpu.start.is_some() && occupant.vgpu.params.has_pin();
    situation.gpu.assigns_slots_late && !occupant.usage.is_running() && !has_named_slot
}

/// The parameters to set on a vGPU of the layout, if it lacks any. `staying` is the vGPU as it is, unless it is new.
pub fn params_to_set(
    vgpu: &Vgpu,
    staying: Option<&Occupant<'_>>,
    layout: &Layout,
    situation: &PlannerInput<'_>,
) -> Option<VgpuParams> {
    let mut params = vgpu.params.clone();
    if situation.gpu.assigns_slots_late
        && layout.mixed_size
        && let Some(start) = vgpu.start
    {
        params
            .0
            .entry(LiveVgpu::SLOT_PARAM.to_owned())
            .or_insert_with(|| start.to_string());
    }
    let is_right = match staying {
        None => params.is_empty(),
        Some(occupant) => match occupant.live.and_then(|live| live.params.as_ref()) {
            // A running guest has its slot already, and is pinned once it has stopped.
            Some(live) if !occupant.usage.is_running() => *live == params,
            _ => occupant.vgpu.params == vgpu.params,
        },
    };
    if is_right { None } else { Some(params) }
}

/// Whether the layout could refuse a guest: the slots to pin its vGPUs to are not known, or the config pins one
/// where it does not fit.
pub fn may_refuse_a_guest(layout: &Layout, situation: &PlannerInput<'_>) -> bool {
    let is_safe = |vgpu: &Vgpu| {
        let kind = situation.catalogue().vgpu_type(&vgpu.type_id);
        let asked = asked_slot(Some(&vgpu.params), situation);
        kind.is_some_and(|kind| !kind.slots.is_empty())
            && asked.is_none_or(|slot| vgpu.start == Some(slot))
    };
    situation.gpu.assigns_slots_late && layout.mixed_size && !layout.vgpus.iter().all(is_safe)
}
