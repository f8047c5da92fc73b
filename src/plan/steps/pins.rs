//! Pins each vGPU of a mixed-size layout to its slot, where the driver reserves none.
//!
//! The 550 branch gives a vGPU the first free slot when its guest starts, so a small one that starts early can leave
//! no room for a large one. It honours a parameter that names the slot. That parameter is set on the host, but is
//! no part of a layout: a later driver chooses the slot itself, and a recorded one could contradict it.

use crate::model::{Layout, LiveVgpu, Params, Vgpu};
use crate::plan::Situation;
use crate::plan::present::Occupant;

/// The parameters of a live vGPU without the pin. One that the config has asked for is on record, and stays.
pub fn without_pin(mut params: Params, live: &LiveVgpu, situation: &Situation<'_>) -> Params {
    let layouts = situation.record.iter().flat_map(|record| record.pending.iter().chain([&record.applied]));
    let is_asked_for = layouts.flat_map(|layout| &layout.vgpus).any(|vgpu| {
        let is_it = vgpu.parent == live.parent && live.uuid.is_none_or(|uuid| uuid == vgpu.uuid);
        is_it && vgpu.params.0.contains_key(LiveVgpu::SLOT_PARAM)
    });
    if situation.gpu.assigns_slots_late && !is_asked_for {
        params.0.remove(LiveVgpu::SLOT_PARAM);
    }
    params
}

/// The slot that parameters from the config name, where that decides the slot.
pub fn asked_slot(params: Option<&Params>, situation: &Situation<'_>) -> Option<u32> {
    if !situation.gpu.assigns_slots_late {
        return None;
    }
    params?.0.get(LiveVgpu::SLOT_PARAM)?.parse().ok()
}

/// Whether a live vGPU has no slot so far, and can be given any.
pub fn is_unplaced(occupant: &Occupant<'_>, situation: &Situation<'_>) -> bool {
    situation.gpu.assigns_slots_late && occupant.vgpu.start.is_none() && !occupant.usage.is_running()
}

/// The parameters to set on a vGPU of the layout, if it lacks any. `staying` is the vGPU as it is, unless it is new.
pub fn params_to_set(
    vgpu: &Vgpu,
    staying: Option<&Occupant<'_>>,
    layout: &Layout,
    situation: &Situation<'_>,
) -> Option<Params> {
    let mut params = vgpu.params.clone();
    if situation.gpu.assigns_slots_late
        && layout.mixed_size
        && let Some(start) = vgpu.start
    {
        params.0.entry(LiveVgpu::SLOT_PARAM.to_owned()).or_insert_with(|| start.to_string());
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
pub fn may_refuse_a_guest(layout: &Layout, situation: &Situation<'_>) -> bool {
    let is_safe = |vgpu: &Vgpu| {
        let kind = situation.catalogue().vgpu_type(&vgpu.type_id);
        let asked = asked_slot(Some(&vgpu.params), situation);
        kind.is_some_and(|kind| !kind.slots.is_empty()) && asked.is_none_or(|slot| vgpu.start == Some(slot))
    };
    situation.gpu.assigns_slots_late && layout.mixed_size && !layout.vgpus.iter().all(is_safe)
}
