//! Which UUID a vGPU has.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::PlannerInput;
use super::demand::Demand;
use super::present::{Present, defined_vgpu};
use crate::model::{DeviceRef, TypeId, VfIndex, Vgpu, VgpuInterface, derived_uuid};

pub struct Identities<'a> {
    situation: &'a PlannerInput<'a>,
    /// vGPUs that are written down but may never have existed: the unfinished layout's, then mdevctl's.
    noted: Vec<Vgpu>,
    /// Every VF has one UUID, whichever type of vGPU comes to sit on it.
    by_vf: BTreeMap<VfIndex, Uuid>,
}

impl<'a> Identities<'a> {
    pub fn new(demand: &Demand, situation: &'a PlannerInput<'a>, present: &Present<'_>) -> Self {
        let gpu = situation.gpu;
        let pending = situation.record.and_then(|record| record.pending.as_ref());
        let mut noted: Vec<Vgpu> = pending
            .map(|layout| layout.vgpus.clone())
            .unwrap_or_default();
        noted.extend(
            situation
                .defined
                .iter()
                .filter_map(|defined| defined_vgpu(defined, situation)),
        );
        let mut by_vf: BTreeMap<VfIndex, Uuid> = BTreeMap::new();
        // A configured UUID is no reason to remove a vGPU that has none.
        if gpu.interface == VgpuInterface::Vfio {
            by_vf.extend(
                present
                    .occupants
                    .iter()
                    .rev()
                    .filter_map(|o| Some((o.vgpu.vf?, o.vgpu.uuid))),
            );
        }
        for (vf, uuid) in demand
            .vgpus
            .iter()
            .filter_map(|wanted| wanted.vf.zip(wanted.uuid))
        {
            if !by_vf.values().any(|other| *other == uuid) {
                by_vf.entry(vf).or_insert(uuid);
            }
        }
        let mut used: BTreeSet<Uuid> = by_vf.values().copied().collect();
        // VFs with a vGPU choose first, so that no empty VF derives a UUID that one of them has.
        let occupied = present
            .occupants
            .iter()
            .filter_map(|occupant| occupant.vgpu.vf);
        for vf in occupied.chain(gpu.vf_indexes().filter(|_| demand.vfs)) {
            let (Some(address), false) = (gpu.vf_address(vf), by_vf.contains_key(&vf)) else {
                continue;
            };
            let here = || {
                present
                    .occupants
                    .iter()
                    .filter(|occupant| occupant.vgpu.vf == Some(vf))
            };
            let is_free = |uuid: &Uuid| !used.contains(uuid) && situation.taken_by(*uuid).is_none();
            let known = here()
                .map(|o| o.vgpu.uuid)
                .chain(noted.iter().filter(|v| v.vf == Some(vf)).map(|v| v.uuid));
            let candidates: Vec<Uuid> = known
                .chain([derived_uuid(&address.to_string())])
                .filter(is_free)
                .collect();
            let busy = here()
                .filter(|occupant| occupant.busy)
                .map(|occupant| occupant.vgpu.uuid)
                .find(is_free);
            let claimed = candidates
                .iter()
                .copied()
                .find(|uuid| situation.usage.is_named(DeviceRef::Mdev(*uuid)));
            let spare = || {
                (0..)
                    .map(|n: u32| derived_uuid(&format!("{address}/{n}")))
                    .find(is_free)
            };
            if let Some(uuid) = busy
                .or(claimed)
                .or(candidates.first().copied())
                .or_else(spare)
            {
                used.insert(uuid);
                by_vf.insert(vf, uuid);
            }
        }
        Self {
            situation,
            noted,
            by_vf,
        }
    }

    pub fn of_vf(&self, vf: VfIndex) -> Option<Uuid> {
        self.by_vf.get(&vf).copied()
    }

    /// For a new mdev on the GPU itself, beside those in `placed`.
    pub fn next_on_gpu(
        &self,
        type_id: &TypeId,
        placed: &[Vgpu],
        present: &Present<'_>,
    ) -> Option<Uuid> {
        let address = self.situation.gpu.address;
        let is_free = |uuid: &Uuid| {
            let is_busy = present
                .occupants
                .iter()
                .any(|occupant| occupant.busy && occupant.vgpu.uuid == *uuid);
            !is_busy
                && self.situation.taken_by(*uuid).is_none()
                && !placed.iter().any(|vgpu| vgpu.uuid == *uuid)
        };
        let noted = self
            .noted
            .iter()
            .filter(|vgpu| vgpu.vf.is_none() && vgpu.type_id == *type_id)
            .map(|vgpu| vgpu.uuid);
        let derived = (0..).map(|n: u32| derived_uuid(&format!("{address}/{n}")));
        let is_claimed = |uuid: &Uuid| self.situation.usage.is_named(DeviceRef::Mdev(*uuid));
        let most = self
            .situation
            .catalogue()
            .types
            .iter()
            .filter_map(|kind| kind.max_instances)
            .max()
            .unwrap_or(0);
        let claimed = noted
            .clone()
            .chain(derived.clone().take(most as usize))
            .filter(is_claimed);
        claimed.chain(noted).chain(derived).find(is_free)
    }
}
