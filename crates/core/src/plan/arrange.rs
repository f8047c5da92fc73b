//! Places a demand on a GPU so as to disturb least. A GPU has so few slices that every arrangement
//! can be tried, on paper, and the cheapest taken.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::demand::{Demand, Shape, Wanted};
use super::identity::Identities;
use super::present::{Hindrance, Occupant, Present, same_device};
use super::slots::{self, Incumbent};
use super::steps::pins;
use super::{PlannerInput, fit};
use crate::model::{
    DeviceRef, Layout, MigInstance, SchedulerPolicy, SliceRange, TypeId, VfIndex, Vgpu, VgpuParams,
};

#[derive(Clone, Copy, Default)]
pub struct Rules {
    /// Nothing may stay, not even the VFs.
    pub rebuild: bool,
    /// The demand is the last applied layout, so an absent vGPU cannot stand in its way.
    pub holding: bool,
}

pub struct Arrangement {
    pub layout: Layout,
    /// The driver lets go of the GPU on the way, which wipes it.
    pub wipes: bool,
    /// The VFs there are must be disabled on the way.
    pub drops_vfs: bool,
    /// For each occupant: it is live, and no step removes it.
    pub stays: Vec<bool>,
    /// For each standing MIG instance: it is live, and no step destroys it.
    pub kept: Vec<bool>,
    /// Kept instances whose compute instances are made anew, as indexes into `standing`.
    pub recut: Vec<usize>,
    pub obstacles: Vec<Obstacle>,
}

/// Something busy that the arrangement would disturb. The numbers index `occupants` and `standing`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// It is not in the layout.
    Dropped(usize),
    /// It is in the layout, but would have to be removed and made again.
    Recreated(usize),
    /// Its parameters would change while its guest runs.
    Params(usize),
    /// The compute instances under it would change.
    Recut(usize),
    /// A CUDA process is in this MIG instance.
    Instance(usize),
}

/// Compared in the order of the fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    /// These obstacles are running guests and processes, which nothing overrides.
    held: usize,
    /// These obstacles are guests that are shut off.
    claimed: usize,
    obstacles: usize,
    destroyed_instances: usize,
    removed_vgpus: usize,
    /// Of the MIG instances there are or were, those that do not come back in the same place.
    moved_instances: usize,
    recut_instances: usize,
    /// Of the vGPUs there are or were, those that do not come back as they were.
    lost_vgpus: usize,
    mixed_size: bool,
    /// Leaves the most room for later instances, the large ones above all.
    room: Reverse<u32>,
}

/// `None` if the demand does not fit even on an empty GPU.
pub fn arrange(
    demand: &Demand,
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
    rules: Rules,
) -> Option<Arrangement> {
    let (gpu, catalogue) = (situation.gpu, situation.catalogue());
    if !fit::fits(demand, gpu, catalogue) {
        return None;
    }
    let is_ready = |index: VfIndex| gpu.vfs.iter().any(|vf| vf.index == index && vf.ready);
    let vfs_serve = gpu.vfs.iter().filter(|vf| vf.ready).count() >= demand.vgpus.len().max(1)
        && demand
            .vgpus
            .iter()
            .filter_map(|wanted| wanted.vf)
            .all(is_ready);
    let changes_mode = gpu.mig_mode != demand.mig_mode;
    let drops_vfs =
        situation.has_vfs() && (!demand.vfs || !vfs_serve || changes_mode || rules.rebuild);
    let wipes = drops_vfs
        || changes_mode
        || rules.rebuild
        || demand.passthrough
        || demand.vfs != situation.has_vfs();
    let identities = Identities::new(demand, situation, present);
    let mut usable: Vec<VfIndex> = gpu
        .vf_indexes()
        .filter(|vf| wipes || is_ready(*vf))
        .collect();
    // A guest may be waiting for a vGPU on a VF that has never had one of ours.
    usable.sort_by_cached_key(|vf| {
        let names = [
            gpu.vf_address(*vf).map(DeviceRef::Pci),
            identities.of_vf(*vf).map(DeviceRef::Mdev),
        ];
        !names
            .into_iter()
            .flatten()
            .any(|device| situation.usage.is_named(device))
    });
    let arranger = Arranger {
        demand,
        situation,
        present,
        rules,
        identities,
        usable,
        wipes,
        drops_vfs,
    };

    let mut shapes = if catalogue.profiles.is_empty() {
        Vec::new()
    } else {
        demand.shapes.clone()
    };
    shapes.sort();
    let fixed_share = demand
        .scheduler
        .or(gpu.scheduler)
        .is_some_and(|s| s.policy == SchedulerPolicy::FixedShare);
    let equal = fit::fits_equal(demand, gpu, catalogue);
    let was_mixed =
        (gpu.mixed_size || present.baseline.mixed_size) && !demand.vgpus.is_empty() && !fixed_share;
    let mixed = !equal || was_mixed && fit::fits_mixed(demand, catalogue);
    let (equal, mixed) = match demand.pins.as_ref().and_then(|pins| pins.mixed_size) {
        Some(true) if !fixed_share && fit::fits_mixed(demand, catalogue) => (false, true),
        Some(false) if equal => (true, false),
        _ => (equal, mixed),
    };
    let modes = [(equal, false), (mixed, true)]
        .into_iter()
        .filter_map(|(possible, mode)| possible.then_some(mode));
    let mut arrangements = fit::arrangements(&shapes, catalogue);
    for pin in demand
        .pins
        .iter()
        .flat_map(|pins| &pins.instances)
        .filter(|_| !shapes.is_empty())
    {
        let pinned = (&Shape::of(pin), &pin.span);
        arrangements.retain(|spans| shapes.iter().zip(spans).any(|placed| placed == pinned));
    }
    let trials = modes.flat_map(|mixed| arrangements.iter().map(move |spans| (mixed, spans)));
    let tried = trials.filter_map(|(mixed, spans)| arranger.try_one(&shapes, spans, mixed));
    tried
        .min_by(|a, b| a.0.cmp(&b.0))
        .map(|(_, arrangement)| arrangement)
}

struct Arranger<'a> {
    demand: &'a Demand,
    situation: &'a PlannerInput<'a>,
    present: &'a Present<'a>,
    rules: Rules,
    identities: Identities<'a>,
    /// The VFs on which a vGPU can be made, the best first.
    usable: Vec<VfIndex>,
    wipes: bool,
    drops_vfs: bool,
}

impl Arranger<'_> {
    fn try_one(
        &self,
        shapes: &[Shape],
        spans: &[SliceRange],
        mixed_size: bool,
    ) -> Option<(Cost, Arrangement)> {
        let (demand, gpu, present) = (self.demand, self.situation.gpu, self.present);
        let place = |(shape, span): (&Shape, &SliceRange)| MigInstance {
            span: *span,
            profile: shape.profile.clone(),
            compute: shape.compute.clone(),
        };
        let mut mig_instances: Vec<MigInstance> = shapes.iter().zip(spans).map(place).collect();
        mig_instances.sort();
        let successor = |at: usize| {
            mig_instances
                .iter()
                .find(|new| new.same_place(&present.standing[at].instance))
        };
        let placed: Vec<bool> = (0..present.standing.len())
            .map(|at| successor(at).is_some())
            .collect();
        let kept: Vec<bool> = present
            .standing
            .iter()
            .zip(&placed)
            .map(|(s, placed)| *placed && s.live.is_some() && !self.wipes)
            .collect();

        // Neither mode can change while a vGPU exists.
        let scheduler_stays = |found: Option<_>| {
            demand
                .scheduler
                .zip(found)
                .is_none_or(|(wanted, found)| wanted.is_met_by(found))
        };
        let modes_stay =
            !self.wipes && gpu.mixed_size == mixed_size && scheduler_stays(gpu.scheduler);
        let modes_return = present.baseline.mixed_size == mixed_size
            && scheduler_stays(present.baseline.scheduler.or(gpu.scheduler));
        let mut unmoved: Vec<bool> = (present.occupants.iter())
            .map(|o| match o.live {
                Some(_) => modes_stay && o.seats.iter().all(|seat| kept[*seat]),
                None => modes_return && o.seats.iter().all(|seat| placed[*seat]),
            })
            .collect();
        self.evict_scattered(&mut unmoved);
        let slots = if mixed_size {
            self.find_slots(&mut unmoved)?
        } else {
            Vec::new()
        };
        let vgpus = self.place_vgpus(&unmoved, slots)?;
        let successor_of = |o: &Occupant<'_>| vgpus.iter().find(|new| same_device(new, &o.vgpu));
        let returns: Vec<bool> = present
            .occupants
            .iter()
            .zip(&unmoved)
            .map(|(o, unmoved)| *unmoved && successor_of(o).is_some())
            .collect();
        let stays: Vec<bool> = present
            .occupants
            .iter()
            .zip(&returns)
            .map(|(o, returns)| *returns && o.live.is_some())
            .collect();

        let recut: Vec<usize> = (0..kept.len())
            .filter(|at| kept[*at] && successor(*at).is_some_and(|new| self.must_recut(*at, new)))
            .collect();
        let mut obstacles = Vec::new();
        for (at, occupant) in present.occupants.iter().enumerate() {
            if !occupant.busy || occupant.live.is_none() && self.rules.holding {
                continue;
            }
            let is_recut = |seat: &usize| {
                recut.contains(seat) && !present.standing[*seat].instance.compute.is_empty()
            };
            obstacles.extend(
                match (
                    successor_of(occupant),
                    occupant.live.and_then(|live| live.params.as_ref()),
                ) {
                    (None, _) => Some(Obstacle::Dropped(at)),
                    _ if !returns[at] => Some(Obstacle::Recreated(at)),
                    (Some(new), Some(_))
                        if new.params != occupant.vgpu.params && occupant.usage.is_running() =>
                    {
                        Some(Obstacle::Params(at))
                    }
                    _ => (occupant.live.is_some() && occupant.seats.iter().any(is_recut))
                        .then_some(Obstacle::Recut(at)),
                },
            );
        }
        for (at, standing) in present.standing.iter().enumerate() {
            let in_use = standing.busy && !self.has_running_guest(at);
            // One with no compute instance is of no use to anyone until it has one.
            let is_recut = recut.contains(&at) && !standing.instance.compute.is_empty();
            if in_use && (!kept[at] || is_recut) {
                obstacles.push(Obstacle::Instance(at));
            }
        }

        let count = |flags: &[bool]| flags.iter().filter(|flag| **flag).count();
        let free = self
            .situation
            .catalogue()
            .profiles
            .iter()
            .flat_map(|profile| &profile.placements);
        let hindered = |by: Hindrance| {
            obstacles
                .iter()
                .filter(|own| self.hindrance(**own) == by)
                .count()
        };
        let cost = Cost {
            held: hindered(Hindrance::RunningGuest),
            claimed: hindered(Hindrance::StoppedGuest),
            obstacles: obstacles.len(),
            destroyed_instances: gpu.mig_instances.len() - count(&kept),
            removed_vgpus: gpu.vgpus.len() - count(&stays),
            recut_instances: (0..placed.len())
                .filter(|at| {
                    successor(*at)
                        .is_some_and(|new| new.compute != present.standing[*at].instance.compute)
                })
                .count(),
            moved_instances: placed.len() - count(&placed),
            lost_vgpus: returns.len() - count(&returns),
            mixed_size,
            room: Reverse(
                free.filter(|free| !spans.iter().any(|span| span.overlaps(**free)))
                    .map(|free| free.size * free.size)
                    .sum(),
            ),
        };
        let Demand {
            passthrough,
            mig_mode,
            vfs,
            scheduler,
            ..
        } = *demand;
        let layout = Layout {
            passthrough,
            mig_mode,
            vfs,
            mixed_size,
            scheduler,
            mig_instances,
            vgpus,
        };
        if !self.rules.holding && pins::may_refuse_a_guest(&layout, self.situation) {
            return None;
        }
        Some((
            cost,
            Arrangement {
                layout,
                wipes: self.wipes,
                drops_vfs: self.drops_vfs,
                stays,
                kept,
                recut,
                obstacles,
            },
        ))
    }

    fn hindrance(&self, obstacle: Obstacle) -> Hindrance {
        match obstacle {
            Obstacle::Dropped(at)
            | Obstacle::Recreated(at)
            | Obstacle::Params(at)
            | Obstacle::Recut(at) => self.present.occupants[at].hindrance(),
            Obstacle::Instance(at) => match self.present.standing[at].live {
                Some(live) if !live.processes.is_empty() => Hindrance::RunningGuest,
                _ => Hindrance::Doubt,
            },
        }
    }

    fn has_running_guest(&self, instance: usize) -> bool {
        self.present
            .occupants
            .iter()
            .any(|o| o.live.is_some() && o.usage.is_running() && o.seats.contains(&instance))
    }

    /// A running guest may have replaced the compute instances under it; the driver puts the host's
    /// back when it stops. Until then only the record can say what they are.
    fn must_recut(&self, at: usize, new: &MigInstance) -> bool {
        if !self.has_running_guest(at) {
            return self.present.standing[at].instance.compute != new.compute;
        }
        let recorded = self
            .situation
            .record
            .into_iter()
            .flat_map(|record| &record.applied.mig_instances);
        let believed = recorded
            .filter(|old| old.same_place(new))
            .map(|old| &old.compute)
            .next();
        !self.rules.holding
            && new.compute != [new.profile.slices]
            && *believed.unwrap_or(&self.present.standing[at].instance.compute) != new.compute
    }

    /// Where several vGPUs share a MIG instance, those that stay may be spread over so many
    /// instances that none is left for another size. Then they are all made anew.
    fn evict_scattered(&self, unmoved: &mut [bool]) {
        let catalogue = self.situation.catalogue();
        for profile in &catalogue.profiles {
            let shared = |id: &_| {
                catalogue
                    .vgpu_type(id)
                    .and_then(|kind| kind.backing)
                    .is_some_and(|b| b.per_instance > 1)
            };
            let mut needed = 0;
            let mut on_profile = Vec::new();
            for kind in catalogue.types.iter().filter(|kind| {
                shared(&kind.id) && catalogue.profile_under(&kind.id) == Some(profile)
            }) {
                let wanted = self
                    .demand
                    .vgpus
                    .iter()
                    .filter(|wanted| wanted.type_id == kind.id)
                    .count();
                let own = (0..unmoved.len())
                    .filter(|at| unmoved[*at] && self.present.occupants[*at].live.is_some());
                let own: Vec<usize> = own
                    .filter(|at| self.present.occupants[*at].vgpu.type_id == kind.id)
                    .collect();
                let seats: BTreeSet<_> = own
                    .iter()
                    .flat_map(|at| &self.present.occupants[*at].seats)
                    .collect();
                needed += seats
                    .len()
                    .min(wanted)
                    .max(wanted.div_ceil(kind.backing.map_or(1, |b| b.per_instance as usize)));
                on_profile.extend(own);
            }
            if needed > self.demand.count_of(&profile.name) {
                on_profile.into_iter().for_each(|at| unmoved[at] = false);
            }
        }
    }

    /// Whether the occupant, just as it is, would meet this part of the demand.
    fn meets(&self, occupant: &Occupant<'_>, wanted: &Wanted) -> bool {
        let vgpu = &occupant.vgpu;
        let right_identity = match vgpu.vf {
            Some(vf) => {
                wanted.vf.is_none_or(|wanted| wanted == vf)
                    && self.identities.of_vf(vf) == Some(vgpu.uuid)
                    && self.usable.contains(&vf)
            }
            None => wanted.uuid.is_none_or(|uuid| uuid == vgpu.uuid),
        };
        // A stranger that has only to settle must not take the place of a vGPU of the layout.
        let keeps_strangers = self.rules.holding || self.demand.pins.is_some();
        let is_eligible =
            keeps_strangers || !occupant.usage.settling || self.present.in_baseline(vgpu);
        vgpu.type_id == wanted.type_id
            && vgpu.vf.is_some() == self.demand.vfs
            && right_identity
            && is_eligible
    }

    /// Finds a framebuffer slot for each wanted vGPU, and marks the live ones that must leave theirs.
    fn find_slots(&self, unmoved: &mut [bool]) -> Option<Vec<(TypeId, Option<u32>)>> {
        let catalogue = self.situation.catalogue();
        let may_stay = |(o, unmoved): &(&Occupant<'_>, &bool)| {
            **unmoved && self.demand.vgpus.iter().any(|wanted| self.meets(o, wanted))
        };
        let mut incumbents: Vec<Incumbent<'_>> = (self
            .present
            .occupants
            .iter()
            .zip(&*unmoved)
            .filter(may_stay))
        .filter_map(|(o, _)| {
            // Each step outweighs any number of vGPUs on the step below.
            let worth = match (o.live, o.hindrance()) {
                // Moving this one takes only a new pin.
                (Some(_), _) if pins::is_movable(o, self.situation) => 1 << 6,
                (Some(_), Hindrance::RunningGuest) => 1 << 48,
                (Some(_), Hindrance::StoppedGuest) => 1 << 36,
                (Some(_), Hindrance::Doubt) => 1 << 24,
                (Some(_), Hindrance::None) => 1 << 12,
                (None, _) => 1,
            };
            Some(Incumbent {
                type_id: &o.vgpu.type_id,
                start: o.vgpu.start?,
                worth,
            })
        })
        .collect();
        for wanted in &self.demand.vgpus {
            if let Some(start) = pins::asked_slot(wanted.params.as_ref(), self.situation) {
                // It outweighs idle vGPUs, and no busy one.
                incumbents.push(Incumbent {
                    type_id: &wanted.type_id,
                    start,
                    worth: 1 << 20,
                });
            }
        }
        let types: Vec<_> = self
            .demand
            .vgpus
            .iter()
            .filter_map(|wanted| catalogue.vgpu_type(&wanted.type_id))
            .collect();
        let slots = slots::pack(&types, &incumbents, catalogue)?;
        for (occupant, unmoved) in self.present.occupants.iter().zip(unmoved) {
            let vgpu = &occupant.vgpu;
            let has_slot = slots.iter().any(|(id, start)| {
                **id == vgpu.type_id && (start.is_none() || *start == vgpu.start)
            });
            let holds_no_slot = occupant.live.is_none()
                || vgpu.start.is_none()
                || pins::is_movable(occupant, self.situation);
            *unmoved &= has_slot || holds_no_slot;
        }
        Some(
            slots
                .into_iter()
                .map(|(id, start)| (id.clone(), start))
                .collect(),
        )
    }

    /// Meets the demand with the occupants that matter most, and the rest of it with new vGPUs.
    fn place_vgpus(
        &self,
        unmoved: &[bool],
        mut slots: Vec<(TypeId, Option<u32>)>,
    ) -> Option<Vec<Vgpu>> {
        let gpu = self.situation.gpu;
        let mut order: Vec<usize> = (0..unmoved.len()).collect();
        order.sort_by_cached_key(|at| {
            let occupant = &self.present.occupants[*at];
            let stays = unmoved[*at] && occupant.live.is_some();
            // With its claim waived, a guest's vGPU is still the last to go.
            let is_named = !occupant.usage.guests.is_empty();
            let is_in_a_snapshot = !self
                .situation
                .usage
                .claims
                .snapshots_naming(&occupant.vgpu.refs())
                .is_empty();
            let is_recorded = self.present.in_baseline(&occupant.vgpu);
            // A busy vGPU that has to move is an obstacle anyway, so its place goes to one that can stay.
            let hindrance = if unmoved[*at] {
                occupant.hindrance()
            } else {
                Hindrance::None
            };
            Reverse((
                hindrance,
                occupant.busy,
                stays,
                is_named,
                is_in_a_snapshot,
                is_recorded,
                unmoved[*at],
            ))
        });
        let mut open: Vec<&Wanted> = self.demand.vgpus.iter().collect();
        let mut vgpus: Vec<Vgpu> = Vec::new();
        let mut fixed = Vec::new();
        for at in order {
            let occupant = &self.present.occupants[at];
            let clashes = vgpus.iter().any(|placed| {
                placed.shares_vf(&occupant.vgpu) || placed.uuid == occupant.vgpu.uuid
            });
            if let Some(position) = open
                .iter()
                .position(|wanted| self.meets(occupant, wanted))
                .filter(|_| !clashes)
            {
                let params = open
                    .remove(position)
                    .params
                    .clone()
                    .unwrap_or_else(|| self.inherited_params(occupant));
                let parent = occupant
                    .vgpu
                    .vf
                    .filter(|_| self.situation.has_vfs())
                    .and_then(|vf| gpu.vf_address(vf));
                let start = occupant
                    .vgpu
                    .start
                    .filter(|_| unmoved[at] || self.rules.rebuild);
                vgpus.push(Vgpu {
                    params,
                    start,
                    parent: parent.unwrap_or(occupant.vgpu.parent),
                    ..occupant.vgpu.clone()
                });
                fixed.push(
                    unmoved[at]
                        && occupant.live.is_some()
                        && !pins::is_movable(occupant, self.situation),
                );
            }
        }
        for wanted in open {
            let is_free = |vf: &VfIndex| !vgpus.iter().any(|placed| placed.vf == Some(*vf));
            let (vf, parent, uuid) = if self.demand.vfs {
                let vf = wanted
                    .vf
                    .or_else(|| self.usable.iter().copied().find(is_free))?;
                (Some(vf), gpu.vf_address(vf)?, self.identities.of_vf(vf)?)
            } else {
                (
                    None,
                    gpu.address,
                    wanted.uuid.or_else(|| {
                        self.identities
                            .next_on_gpu(&wanted.type_id, &vgpus, self.present)
                    })?,
                )
            };
            let params = wanted.params.clone().unwrap_or_default();
            vgpus.push(Vgpu {
                vf,
                parent,
                type_id: wanted.type_id.clone(),
                uuid,
                params,
                start: None,
            });
            fixed.push(false);
        }
        if !slots.is_empty() {
            for (vgpu, _) in vgpus
                .iter_mut()
                .zip(&fixed)
                .filter(|(_, is_fixed)| !**is_fixed)
            {
                vgpu.start = pins::asked_slot(Some(&vgpu.params), self.situation).or(vgpu.start);
            }
            share_out(&mut slots, &mut vgpus, &fixed);
        }
        vgpus.sort_by_key(|vgpu| (vgpu.vf, vgpu.uuid));
        Some(vgpus)
    }

    /// Parameters that the config leaves alone. A run may have died between creating a vGPU and setting them.
    fn inherited_params(&self, occupant: &Occupant<'_>) -> VgpuParams {
        let pending = self
            .situation
            .record
            .and_then(|record| record.pending.as_ref());
        let meant = pending.and_then(|layout| {
            layout
                .vgpus
                .iter()
                .find(|vgpu| same_device(vgpu, &occupant.vgpu))
        });
        let unfinished =
            meant.filter(|_| occupant.vgpu.params.is_empty() && !occupant.usage.is_running());
        unfinished.unwrap_or(&occupant.vgpu).params.clone()
    }
}

/// Gives each vGPU that is not fixed one of its type's slots: its old one, if that is among them.
fn share_out(slots: &mut Vec<(TypeId, Option<u32>)>, vgpus: &mut [Vgpu], fixed: &[bool]) {
    let mut order: Vec<usize> = (0..vgpus.len()).collect();
    order.sort_by_key(|at| (!fixed[*at], !vgpus[*at].params.has_pin()));
    order.retain(|at| {
        let own = slots
            .iter()
            .position(|(id, start)| *id == vgpus[*at].type_id && *start == vgpus[*at].start);
        own.map(|position| slots.remove(position)).is_none() && !fixed[*at]
    });
    for at in order {
        let position = slots.iter().position(|(id, _)| *id == vgpus[at].type_id);
        vgpus[at].start = position.and_then(|position| slots.remove(position).1);
    }
}
