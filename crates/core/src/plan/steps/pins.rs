//! Pins each vGPU of a mixed-size layout to its slot, where the driver reserves none.
//!
//! The 550 branch gives a vGPU the first free slot when its guest starts, so a small one that
//! starts early can leave no room for a large one. It honours a parameter that names the slot. That
//! parameter is set on the host, but is no part of a layout: a later driver chooses the slot
//! itself, and a recorded one could contradict it. The mdevctl definition has it for as long as the
//! mdev does, since libvirt and Nova start an mdev from its definition.

use uuid::Uuid;

use crate::model::{Layout, LiveVgpu, MdevctlDefinition, PciAddress, Vgpu, VgpuParams};
use crate::plan::PlannerInput;
use crate::plan::devices::KnownVgpu;

/// Says whether the config has asked for the vGPU's pin, which is then on record.
fn is_asked_for(parent: PciAddress, uuid: Option<Uuid>, input: &PlannerInput<'_>) -> bool {
    let mut on_record = input.pending_vgpus().iter().chain(input.recorded_vgpus());
    on_record.any(|vgpu| {
        let is_it = vgpu.parent == parent && uuid.is_none_or(|uuid| uuid == vgpu.uuid);
        is_it && vgpu.params.has_pinned_slot()
    })
}

/// Returns the parameters of a live vGPU without the pin. A pin that the config has asked for
/// stays.
pub fn without_pin(params: VgpuParams, live: &LiveVgpu, input: &PlannerInput<'_>) -> VgpuParams {
    let is_ours = input.gpu.assigns_slots_late && !is_asked_for(live.parent, live.uuid, input);
    if is_ours {
        params.without_pinned_slot()
    } else {
        params
    }
}

/// Returns the parameters of an mdevctl definition without the pin, unless the config has asked for
/// it. The pin may be left from an earlier driver.
pub fn defined_without_pin(defined: &MdevctlDefinition, input: &PlannerInput<'_>) -> VgpuParams {
    let params = defined.params.clone();
    if is_asked_for(defined.parent, Some(defined.uuid), input) {
        params
    } else {
        params.without_pinned_slot()
    }
}

/// Says whether an mdev that was started from this definition would be pinned as the live one is.
pub fn is_definition_current(defined: &MdevctlDefinition, input: &PlannerInput<'_>) -> bool {
    let live = input
        .gpu
        .vgpus
        .iter()
        .find(|live| live.uuid == Some(defined.uuid));
    match live.and_then(|live| live.params.as_ref()) {
        Some(params) if params.has_pinned_slot() => *params == defined.params,
        Some(_) => !defined.params.has_pinned_slot(),
        None => true,
    }
}

/// Returns the slot that parameters from the config name, on a driver where that decides the slot.
pub fn asked_slot(params: Option<&VgpuParams>, input: &PlannerInput<'_>) -> Option<u32> {
    if !input.gpu.assigns_slots_late {
        return None;
    }
    params?.0.get(LiveVgpu::SLOT_PARAM)?.parse().ok()
}

/// Says whether a new pin can give a vGPU another slot. The vGPU holds none until its guest starts,
/// and only a slot that the config has named must stay.
pub fn is_movable(known: &KnownVgpu<'_>, input: &PlannerInput<'_>) -> bool {
    let has_named_slot = known.vgpu.start.is_some() && known.vgpu.params.has_pinned_slot();
    input.gpu.assigns_slots_late && !known.usage.is_running() && !has_named_slot
}

/// Returns the parameters to set on a vGPU of the layout, if it lacks any. `staying` is the vGPU as
/// it is, unless it is new.
pub fn params_to_set(
    vgpu: &Vgpu,
    staying: Option<&KnownVgpu<'_>>,
    layout: &Layout,
    input: &PlannerInput<'_>,
) -> Option<VgpuParams> {
    let mut params = vgpu.params.clone();
    if input.gpu.assigns_slots_late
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
        Some(known) => match known.live_params() {
            // A running guest has its slot already, and is pinned once it has stopped.
            Some(live) if !known.usage.is_running() => *live == params,
            _ => known.vgpu.params == vgpu.params,
        },
    };
    if is_right { None } else { Some(params) }
}

/// Says whether the layout could refuse a guest: the slots to pin its vGPUs to are not known, or
/// the config pins one where it does not fit.
pub fn may_refuse_a_guest(layout: &Layout, input: &PlannerInput<'_>) -> bool {
    let is_safe = |vgpu: &Vgpu| {
        let vgpu_type = input.vgpu_type(&vgpu.type_id);
        let asked = asked_slot(Some(&vgpu.params), input);
        vgpu_type.is_some_and(|vgpu_type| !vgpu_type.slots.is_empty())
            && asked.is_none_or(|slot| vgpu.start == Some(slot))
    };
    input.gpu.assigns_slots_late && layout.mixed_size && !layout.vgpus.iter().all(is_safe)
}
