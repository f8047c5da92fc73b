//! Decides, within one arrangement of the MIG instances, which vGPUs stay and where new ones go.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::ArrangementSearch;
use crate::capacity::layout_demand::WantedVgpu;
use crate::capacity::slots::{self, PreferredSlot};
use crate::model::{VfIndex, Vgpu, VgpuParams, VgpuTypeId};
use crate::plan::devices::{BusyReason, KnownVgpu, find_vgpu};
use crate::plan::steps::pins;

impl ArrangementSearch<'_> {
    /// Where several vGPUs share a MIG instance, those that stay may be spread over so many
    /// instances that none is left for another size. Then they are all made anew.
    pub(super) fn evict_scattered(&self, unmoved: &mut [bool]) {
        let catalogue = self.input.catalogue();
        for profile in &catalogue.profiles {
            let mut needed = 0;
            let mut on_profile = Vec::new();
            for vgpu_type in &catalogue.types {
                let per_instance = vgpu_type
                    .backing
                    .map_or(1, |backing| backing.per_instance as usize);
                if per_instance <= 1 || catalogue.backing_profile(&vgpu_type.id) != Some(profile) {
                    continue;
                }
                let wanted = self
                    .demand
                    .vgpus
                    .iter()
                    .filter(|wanted| wanted.type_id == vgpu_type.id)
                    .count();
                let mut occupied = BTreeSet::<&usize>::new();
                for (index, known) in self.devices.vgpus.iter().enumerate() {
                    if unmoved[index] && known.is_live() && known.vgpu.type_id == vgpu_type.id {
                        occupied.extend(&known.instance_indexes);
                        on_profile.push(index);
                    }
                }
                needed += occupied
                    .len()
                    .min(wanted)
                    .max(wanted.div_ceil(per_instance));
            }
            if needed > self.demand.count_of(&profile.name) {
                for index in on_profile {
                    unmoved[index] = false;
                }
            }
        }
    }

    /// Says whether the known vGPU, just as it is, would meet this part of the demand.
    fn meets(&self, known: &KnownVgpu<'_>, wanted: &WantedVgpu) -> bool {
        let vgpu = &known.vgpu;
        let right_identity = match vgpu.vf {
            Some(vf) => {
                wanted.vf.is_none_or(|wanted| wanted == vf)
                    && self.uuids.of_vf(vf) == Some(vgpu.uuid)
                    && self.usable_vfs.contains(&vf)
            }
            None => wanted.uuid.is_none_or(|uuid| uuid == vgpu.uuid),
        };
        // A foreign vGPU that has only to settle must not take the place of a vGPU of the layout.
        let keeps_foreign = self.options.restoring || self.demand.pool_placement.is_some();
        let is_eligible = keeps_foreign || !known.usage.settling || self.devices.in_baseline(vgpu);
        vgpu.type_id == wanted.type_id
            && vgpu.vf.is_some() == self.demand.vfs
            && right_identity
            && is_eligible
    }

    /// Finds a framebuffer slot for each wanted vGPU, and marks the live ones that must leave
    /// theirs.
    pub(super) fn find_slots(
        &self,
        unmoved: &mut [bool],
    ) -> Option<Vec<(VgpuTypeId, Option<u32>)>> {
        let catalogue = self.input.catalogue();
        let mut preferred_slots = Vec::new();
        for (known, unmoved) in self.devices.vgpus.iter().zip(&*unmoved) {
            let may_stay = *unmoved
                && self
                    .demand
                    .vgpus
                    .iter()
                    .any(|wanted| self.meets(known, wanted));
            if !may_stay {
                continue;
            }
            let Some(start) = known.vgpu.start else {
                continue;
            };
            // Each weight is greater than that of any number of vGPUs with the next lower one.
            let weight = match (known.live, known.busy_reason()) {
                // Moving this vGPU takes only a new pin.
                (Some(_), _) if pins::is_movable(known, self.input) => 1 << 6,
                (Some(_), BusyReason::RunningGuest) => 1 << 48,
                (Some(_), BusyReason::StoppedGuest) => 1 << 36,
                (Some(_), BusyReason::Uncertain) => 1 << 24,
                (Some(_), BusyReason::None) => 1 << 12,
                (None, _) => 1,
            };
            preferred_slots.push(PreferredSlot {
                type_id: &known.vgpu.type_id,
                start,
                weight,
            });
        }
        for wanted in &self.demand.vgpus {
            if let Some(start) = pins::asked_slot(wanted.params.as_ref(), self.input) {
                // A slot that the config names outweighs idle vGPUs, and no busy one.
                preferred_slots.push(PreferredSlot {
                    type_id: &wanted.type_id,
                    start,
                    weight: 1 << 20,
                });
            }
        }
        let types: Vec<_> = self.demand.vgpu_types(catalogue).collect();
        let slots = slots::pack(&types, &preferred_slots, catalogue)?;
        for (known, unmoved) in self.devices.vgpus.iter().zip(unmoved) {
            let vgpu = &known.vgpu;
            let has_slot = slots.iter().any(|(id, start)| {
                **id == vgpu.type_id && (start.is_none() || *start == vgpu.start)
            });
            let holds_no_slot =
                !known.is_live() || vgpu.start.is_none() || pins::is_movable(known, self.input);
            *unmoved &= has_slot || holds_no_slot;
        }
        Some(
            slots
                .into_iter()
                .map(|(id, start)| (id.clone(), start))
                .collect(),
        )
    }

    /// Meets the demand with the known vGPUs that matter most, and the rest of it with new vGPUs.
    pub(super) fn place_vgpus(
        &self,
        unmoved: &[bool],
        mut slots: Vec<(VgpuTypeId, Option<u32>)>,
    ) -> Option<Vec<Vgpu>> {
        let gpu = self.input.gpu;
        let mut order: Vec<usize> = (0..unmoved.len()).collect();
        order.sort_by_cached_key(|index| {
            let known = &self.devices.vgpus[*index];
            let stays = unmoved[*index] && known.is_live();
            // With its claim waived, a guest's vGPU is still the last to go.
            let is_named = !known.usage.guests.is_empty();
            let claims = &self.input.usage.claims;
            let is_in_a_snapshot = !claims.snapshots_naming(&known.vgpu.refs()).is_empty();
            let is_recorded = self.devices.in_baseline(&known.vgpu);
            // A busy vGPU that has to move blocks the change anyway, so its place goes to one that
            // can stay.
            let busy_reason = if unmoved[*index] {
                known.busy_reason()
            } else {
                BusyReason::None
            };
            Reverse((
                busy_reason,
                known.busy,
                stays,
                is_named,
                is_in_a_snapshot,
                is_recorded,
                unmoved[*index],
            ))
        });
        let mut unmet: Vec<&WantedVgpu> = self.demand.vgpus.iter().collect();
        let mut vgpus: Vec<Vgpu> = Vec::new();
        let mut fixed = Vec::new();
        for index in order {
            let known = &self.devices.vgpus[index];
            let clashes = vgpus
                .iter()
                .any(|placed| placed.shares_vf(&known.vgpu) || placed.uuid == known.vgpu.uuid);
            if clashes {
                continue;
            }
            let Some(position) = unmet.iter().position(|wanted| self.meets(known, wanted)) else {
                continue;
            };
            let asked_params = unmet.remove(position).params.clone();
            let mut vgpu = known.vgpu.clone();
            vgpu.params = asked_params.unwrap_or_else(|| self.inherited_params(known));
            if self.input.has_vfs()
                && let Some(vf) = vgpu.vf
                && let Some(address) = gpu.vf_address(vf)
            {
                vgpu.parent = address;
            }
            if !unmoved[index] && !self.options.rebuild {
                vgpu.start = None;
            }
            vgpus.push(vgpu);
            fixed.push(unmoved[index] && known.is_live() && !pins::is_movable(known, self.input));
        }
        for wanted in unmet {
            vgpus.push(self.new_vgpu(wanted, &vgpus)?);
            fixed.push(false);
        }
        if !slots.is_empty() {
            for (vgpu, is_fixed) in vgpus.iter_mut().zip(&fixed) {
                if !is_fixed {
                    vgpu.start = pins::asked_slot(Some(&vgpu.params), self.input).or(vgpu.start);
                }
            }
            assign_slots(&mut slots, &mut vgpus, &fixed);
        }
        vgpus.sort_by_key(|vgpu| (vgpu.vf, vgpu.uuid));
        Some(vgpus)
    }

    /// Chooses the parent and the UUID of a vGPU that is to be made beside those in `placed`.
    fn new_vgpu(&self, wanted: &WantedVgpu, placed: &[Vgpu]) -> Option<Vgpu> {
        let gpu = self.input.gpu;
        let (vf, parent, uuid) = if self.demand.vfs {
            let is_free = |vf: &VfIndex| placed.iter().all(|other| other.vf != Some(*vf));
            let vf = wanted
                .vf
                .or_else(|| self.usable_vfs.iter().copied().find(is_free))?;
            (Some(vf), gpu.vf_address(vf)?, self.uuids.of_vf(vf)?)
        } else {
            let next_uuid = || {
                self.uuids
                    .next_on_gpu(&wanted.type_id, placed, self.devices)
            };
            (None, gpu.address, wanted.uuid.or_else(next_uuid)?)
        };
        Some(Vgpu {
            vf,
            parent,
            type_id: wanted.type_id.clone(),
            uuid,
            params: wanted.params.clone().unwrap_or_default(),
            start: None,
        })
    }

    /// Returns the parameters of a vGPU for which the config sets none. A run may have died between
    /// creating the vGPU and setting them.
    fn inherited_params(&self, known: &KnownVgpu<'_>) -> VgpuParams {
        if known.vgpu.params.is_empty()
            && !known.usage.is_running()
            && let Some(pending) = find_vgpu(self.input.pending_vgpus(), &known.vgpu)
        {
            return pending.params.clone();
        }
        known.vgpu.params.clone()
    }
}

/// Gives each vGPU that is not fixed one of its type's slots: its old one, if that is among them.
fn assign_slots(slots: &mut Vec<(VgpuTypeId, Option<u32>)>, vgpus: &mut [Vgpu], fixed: &[bool]) {
    let mut order: Vec<usize> = (0..vgpus.len()).collect();
    order.sort_by_key(|index| (!fixed[*index], !vgpus[*index].params.has_pinned_slot()));
    let mut without_slot = Vec::new();
    for index in order {
        let vgpu = &vgpus[index];
        if let Some(position) = slots
            .iter()
            .position(|(id, start)| *id == vgpu.type_id && *start == vgpu.start)
        {
            slots.remove(position);
        } else if !fixed[index] {
            without_slot.push(index);
        }
    }
    for index in without_slot {
        let position = slots.iter().position(|(id, _)| *id == vgpus[index].type_id);
        vgpus[index].start = position.and_then(|position| slots.remove(position).1);
    }
}
