//! What must exist on a GPU, without saying where.

use std::collections::BTreeMap;

use uuid::Uuid;

use crate::model::{
    MigInstance, ProfileName, TypeCatalogue, TypeId, VfIndex, VgpuParams, VgpuScheduler,
};

#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub passthrough: bool,
    pub mig_mode: bool,
    pub vfs: bool,
    pub scheduler: Option<VgpuScheduler>,
    pub shapes: Vec<Shape>,
    pub vgpus: Vec<Wanted>,
    /// `Some` for a pool, which has chosen the places itself.
    pub pins: Option<Pins>,
}

#[derive(Clone, Debug)]
pub struct Pins {
    /// Each is among the shapes.
    pub instances: Vec<MigInstance>,
    pub mixed_size: Option<bool>,
}

/// A MIG instance that has no place yet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub profile: ProfileName,
    pub compute: Vec<u32>,
}

impl Shape {
    pub fn whole(profile: &ProfileName) -> Self {
        Self {
            profile: profile.clone(),
            compute: vec![profile.slices],
        }
    }

    pub fn of(instance: &MigInstance) -> Self {
        Self {
            profile: instance.profile.clone(),
            compute: instance.compute.clone(),
        }
    }
}

/// A vGPU. What is `None` is the planner's to choose, or is left as it is.
#[derive(Clone, Debug)]
pub struct Wanted {
    pub type_id: TypeId,
    pub vf: Option<VfIndex>,
    pub uuid: Option<Uuid>,
    pub params: Option<VgpuParams>,
}

impl Wanted {
    pub fn any(type_id: &TypeId) -> Self {
        Self {
            type_id: type_id.clone(),
            vf: None,
            uuid: None,
            params: None,
        }
    }
}

impl Demand {
    /// How many MIG instances of each profile the vGPUs need. Only vGPUs of one size share one.
    pub fn instances_needed(&self, catalogue: &TypeCatalogue) -> BTreeMap<ProfileName, usize> {
        let mut by_size: BTreeMap<_, usize> = BTreeMap::new();
        for kind in self
            .vgpus
            .iter()
            .filter_map(|wanted| catalogue.vgpu_type(&wanted.type_id))
        {
            if let (Some(profile), Some(backing)) =
                (catalogue.profile_under(&kind.id), kind.backing)
            {
                *by_size
                    .entry((
                        &profile.name,
                        kind.framebuffer_mib,
                        backing.per_instance.max(1),
                    ))
                    .or_default() += 1;
            }
        }
        let mut needed = BTreeMap::new();
        for ((profile, _, per_instance), count) in by_size {
            *needed.entry(profile.clone()).or_default() += count.div_ceil(per_instance as usize);
        }
        needed
    }

    pub fn count_of(&self, profile: &ProfileName) -> usize {
        self.shapes
            .iter()
            .filter(|shape| shape.profile == *profile)
            .count()
    }

    /// Adds the MIG instances that the vGPUs lack, taking them from `spares` where it has the profile.
    pub fn add_needed_instances(&mut self, catalogue: &TypeCatalogue, spares: &mut Vec<Shape>) {
        for (profile, needed) in self.instances_needed(catalogue) {
            for _ in self.count_of(&profile)..needed {
                let spare = spares.iter().position(|shape| shape.profile == profile);
                self.shapes
                    .push(spare.map_or_else(|| Shape::whole(&profile), |at| spares.remove(at)));
            }
        }
    }
}
