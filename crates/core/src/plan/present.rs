//! What the planner must reckon with on a GPU: every live device, and every device of the last
//! applied layout that is absent, as they all are after a reboot.

use super::PlannerInput;
use super::steps::pins;
use crate::model::{
    DeviceRef, DeviceUse, GpuPart, Layout, LiveMigInstance, LiveVgpu, MdevctlDefinition,
    MigInstance, TypeCatalogue, VfioNodes, Vgpu, VgpuInterface, derived_uuid,
};

pub struct Present<'a> {
    /// The last applied layout, with the busy devices that have joined it.
    pub baseline: Layout,
    /// The live vGPUs in the GPU's order, then the absent ones.
    pub occupants: Vec<Occupant<'a>>,
    /// The live MIG instances, then the absent ones whose place is free.
    pub standing: Vec<Standing<'a>>,
}

pub struct Occupant<'a> {
    pub vgpu: Vgpu,
    pub live: Option<&'a LiveVgpu>,
    pub usage: DeviceUse,
    pub busy: bool,
    /// The MIG instances that it sits on or may sit on, as indexes into `standing`.
    pub seats: Vec<usize>,
}

/// What it takes to free a device, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hindrance {
    None,
    /// It has to settle, or claims that are unknown have to be read.
    Doubt,
    StoppedGuest,
    RunningGuest,
}

impl Occupant<'_> {
    pub fn hindrance(&self) -> Hindrance {
        if !self.busy {
            Hindrance::None
        } else if self.usage.is_running() {
            Hindrance::RunningGuest
        } else if self.usage.guests.is_empty() {
            Hindrance::Doubt
        } else {
            Hindrance::StoppedGuest
        }
    }

    /// Whether a vGPU that someone else made has a user for whom it must return after a reboot.
    fn joins_the_layout(&self) -> bool {
        self.busy && !self.usage.settling && !self.usage.is_created_at_start
    }
}

pub struct Standing<'a> {
    pub instance: MigInstance,
    pub live: Option<&'a LiveMigInstance>,
    /// A CUDA process is in it, or may have been lately.
    pub busy: bool,
}

pub fn same_device(a: &Vgpu, b: &Vgpu) -> bool {
    a.uuid == b.uuid && a.vf == b.vf && a.type_id == b.type_id
}

impl<'a> Present<'a> {
    pub fn of(situation: &PlannerInput<'a>) -> Self {
        let gpu = situation.gpu;
        let occupant = |vgpu: Vgpu, live: Option<&'a LiveVgpu>| {
            let nodes = live.map_or_else(VfioNodes::default, |live| live.nodes.clone());
            let usage = situation.usage.of_device(
                &vgpu.refs(),
                &nodes,
                live.is_some_and(|live| live.active),
            );
            Occupant {
                busy: usage.is_busy(situation.ignore_stopped),
                usage,
                vgpu,
                live,
                seats: Vec::new(),
            }
        };
        let mut standing: Vec<Standing<'a>> = gpu
            .mig_instances
            .iter()
            .map(|live| Standing {
                instance: live.instance.clone(),
                live: Some(live),
                busy: !live.processes.is_empty()
                    || situation.unseen_containers().is_some()
                    || situation
                        .usage
                        .unsettled
                        .contains(&GpuPart::Instance(live.instance.span)),
            })
            .collect();
        let mut occupants: Vec<Occupant<'a>> = gpu
            .vgpus
            .iter()
            .map(|live| occupant(as_vgpu(live, situation), Some(live)))
            .collect();
        seat(&mut occupants, &standing, situation.catalogue());

        let mut baseline = match situation.record {
            Some(record) => join_busy(record.applied.clone(), situation, &occupants, &standing),
            None => live_layout(situation, &occupants),
        };
        join_absent(&mut baseline, situation, &occupants);
        // Parameters that someone else set are part of what a rollback or a reboot must bring back.
        let is_settled = situation
            .record
            .is_none_or(|record| record.pending.is_none());
        for known in baseline
            .vgpus
            .iter_mut()
            .filter(|known| is_settled && known.params.is_empty())
        {
            let live = occupants.iter().find(|live| same_device(&live.vgpu, known));
            known.params = live
                .map(|live| live.vgpu.params.clone())
                .unwrap_or_default();
        }

        let is_free = |instance: &&MigInstance| {
            !gpu.mig_instances
                .iter()
                .any(|live| live.instance.span.overlaps(instance.span))
        };
        standing.extend(
            baseline
                .mig_instances
                .iter()
                .filter(is_free)
                .map(|i| Standing {
                    instance: i.clone(),
                    live: None,
                    busy: false,
                }),
        );
        let absent = baseline
            .vgpus
            .iter()
            .filter(|vgpu| !occupants.iter().any(|live| same_device(&live.vgpu, vgpu)));
        let mut absent: Vec<Occupant<'a>> =
            absent.map(|vgpu| occupant(vgpu.clone(), None)).collect();
        seat(&mut absent, &standing, situation.catalogue());
        occupants.append(&mut absent);
        Self {
            baseline,
            occupants,
            standing,
        }
    }

    pub fn in_baseline(&self, vgpu: &Vgpu) -> bool {
        self.baseline
            .vgpus
            .iter()
            .any(|known| same_device(known, vgpu))
    }
}

/// A vGPU under vendor VFIO has no UUID, and takes the one on record for its VF.
fn as_vgpu(live: &LiveVgpu, situation: &PlannerInput<'_>) -> Vgpu {
    let recorded = || {
        situation
            .record
            .into_iter()
            .flat_map(|record| &record.applied.vgpus)
            .find(|vgpu| vgpu.vf == live.vf)
    };
    // Or a rollback would take what the failed change has made for somebody else's.
    let pending = situation
        .record
        .into_iter()
        .flat_map(|record| &record.pending)
        .flat_map(|to| &to.vgpus);
    let uuid = live
        .uuid
        .or_else(|| {
            recorded()
                .or_else(|| pending.into_iter().find(|vgpu| vgpu.vf == live.vf))
                .map(|vgpu| vgpu.uuid)
        })
        .unwrap_or_else(|| derived_uuid(&live.parent.to_string()));
    let params = live
        .params
        .clone()
        .map(|params| pins::without_pin(params, live, situation));
    let params = params.or_else(|| {
        recorded()
            .filter(|v| v.uuid == uuid)
            .map(|vgpu| vgpu.params.clone())
    });
    let mut start = live.start;
    if situation.gpu.assigns_slots_late && situation.gpu.mixed_size && situation.gpu.blind.is_some()
    {
        start = start.or_else(|| live.pinned_slot());
    }
    Vgpu {
        vf: live.vf,
        parent: live.parent,
        type_id: live.type_id.clone(),
        uuid,
        params: params.unwrap_or_default(),
        start,
    }
}

fn seat(occupants: &mut [Occupant<'_>], standing: &[Standing<'_>], catalogue: &TypeCatalogue) {
    let known: Vec<u32> = occupants
        .iter()
        .filter_map(|occupant| occupant.vgpu.start)
        .collect();
    for occupant in occupants {
        let profile = catalogue
            .profile_under(&occupant.vgpu.type_id)
            .map(|profile| &profile.name);
        let backing = catalogue
            .vgpu_type(&occupant.vgpu.type_id)
            .and_then(|kind| kind.backing);
        let may_sit_on = |instance: &MigInstance| {
            // A live vGPU of a type that the catalogue cannot explain may sit anywhere.
            let right_profile =
                profile.map_or(occupant.live.is_some(), |name| *name == instance.profile);
            let seated = known
                .iter()
                .filter(|start| **start == instance.span.start)
                .count();
            let has_room = seated < backing.map_or(1, |backing| backing.per_instance as usize);
            right_profile
                && occupant
                    .vgpu
                    .start
                    .map_or(has_room, |start| start == instance.span.start)
        };
        occupant.seats = (0..standing.len())
            .filter(|at| may_sit_on(&standing[*at].instance))
            .collect();
    }
}

/// A GPU's first last applied layout is whatever it has.
fn live_layout(situation: &PlannerInput<'_>, occupants: &[Occupant<'_>]) -> Layout {
    let gpu = situation.gpu;
    let lasting = occupants
        .iter()
        .filter(|occupant| !occupant.usage.is_created_at_start);
    Layout {
        passthrough: gpu.is_passed_through(),
        mig_mode: gpu.mig_mode,
        vfs: situation.has_vfs(),
        mixed_size: gpu.mixed_size,
        scheduler: None,
        mig_instances: gpu
            .mig_instances
            .iter()
            .map(|live| live.instance.clone())
            .collect(),
        vgpus: lasting.map(|occupant| occupant.vgpu.clone()).collect(),
    }
}

/// Adds the busy vGPUs that someone else made, with the MIG instances and modes that they stand on.
fn join_busy(
    mut layout: Layout,
    situation: &PlannerInput<'_>,
    live: &[Occupant<'_>],
    standing: &[Standing<'_>],
) -> Layout {
    let gpu = situation.gpu;
    for occupant in live.iter().filter(|occupant| occupant.joins_the_layout()) {
        let vgpu = &occupant.vgpu;
        if layout.vgpus.iter().any(|known| same_device(known, vgpu)) {
            continue;
        }
        // One that it displaces stays on record if a guest is waiting for it.
        let is_awaited = |other: &Vgpu| situation.usage.is_named(DeviceRef::Mdev(other.uuid));
        let modes_differ = layout.mig_mode != gpu.mig_mode;
        layout.vgpus.retain(|other| {
            other.uuid != vgpu.uuid
                && (is_awaited(other) || !(other.shares_vf(vgpu) || modes_differ))
        });
        layout.vgpus.push(vgpu.clone());
        if modes_differ {
            layout.mig_instances.clear();
        }
        for instance in occupant.seats.iter().map(|seat| &standing[*seat].instance) {
            if !layout
                .mig_instances
                .iter()
                .any(|known| known.same_place(instance))
            {
                layout
                    .mig_instances
                    .retain(|other| !other.span.overlaps(instance.span));
                layout.mig_instances.push(instance.clone());
            }
        }
        layout.scheduler = layout
            .scheduler
            .filter(|wanted| gpu.scheduler.is_some_and(|found| wanted.is_met_by(found)));
        (layout.passthrough, layout.mig_mode, layout.mixed_size) =
            (false, gpu.mig_mode, gpu.mixed_size);
        layout.vfs = situation.has_vfs();
    }
    layout
}

/// The vGPU that an mdevctl definition describes, if it is on this GPU.
pub fn defined_vgpu(defined: &MdevctlDefinition, situation: &PlannerInput<'_>) -> Option<Vgpu> {
    let gpu = situation.gpu;
    let vf = match defined.parent == gpu.address {
        true => None,
        false => Some(gpu.vf_at(defined.parent)?),
    };
    let type_id = defined.type_id.clone();
    let params = pins::defined_without_pin(defined, situation);
    Some(Vgpu {
        vf,
        parent: defined.parent,
        type_id,
        uuid: defined.uuid,
        params,
        start: None,
    })
}

/// Adds absent vGPUs that are written down elsewhere: the mdevctl definitions of a GPU that is new
/// to us, and afterwards whatever a guest names among those and the unfinished layout.
fn join_absent(layout: &mut Layout, situation: &PlannerInput<'_>, live: &[Occupant<'_>]) {
    let catalogue = situation.catalogue();
    let pending = situation
        .record
        .and_then(|record| record.pending.as_ref())
        .into_iter()
        .flat_map(|layout| layout.vgpus.clone());
    let defined = situation
        .defined
        .iter()
        .filter_map(|defined| defined_vgpu(defined, situation));
    let mut candidates: Vec<(bool, Vgpu)> = pending
        .chain(defined)
        .filter(|vgpu| catalogue.vgpu_type(&vgpu.type_id).is_some() || catalogue.types.is_empty())
        .filter(|vgpu| vgpu.vf.is_some() == catalogue.sriov || catalogue.types.is_empty())
        .filter(|vgpu| situation.taken_by(vgpu.uuid).is_none())
        .map(|vgpu| {
            (
                vgpu.refs()
                    .into_iter()
                    .any(|device| situation.usage.is_named(device)),
                vgpu,
            )
        })
        .collect();
    candidates.sort_by_key(|(named, _)| !named);
    for (named, vgpu) in candidates {
        let is_known = layout.vgpus.iter().any(|other| other.uuid == vgpu.uuid);
        let by_uuid = |vgpu: &Vgpu| situation.usage.is_named(DeviceRef::Mdev(vgpu.uuid));
        let vf_taken = layout.vgpus.iter().any(|other| other.shares_vf(&vgpu));
        let joins = if vf_taken {
            by_uuid(&vgpu)
        } else {
            named || situation.record.is_none()
        };
        if is_known || !joins || situation.gpu.interface == VgpuInterface::Vfio && vf_taken {
            continue;
        }
        let is_busy = |other: &Vgpu| {
            by_uuid(other) || live.iter().any(|o| o.busy && same_device(&o.vgpu, other))
        };
        layout
            .vgpus
            .retain(|other| !other.shares_vf(&vgpu) || is_busy(other));
        if layout.vgpus.is_empty() && !layout.passthrough {
            layout.mig_mode = catalogue
                .vgpu_type(&vgpu.type_id)
                .map_or(layout.mig_mode, |kind| kind.backing.is_some());
        }
        layout.vfs |= vgpu.vf.is_some() && !layout.passthrough;
        let size = |vgpu: &Vgpu| {
            catalogue
                .vgpu_type(&vgpu.type_id)
                .map(|kind| kind.framebuffer_mib)
        };
        let may_mix = catalogue.mixes_sizes && !layout.mig_mode && live.is_empty();
        layout.mixed_size |= may_mix && layout.vgpus.iter().any(|other| size(other) != size(&vgpu));
        layout.vgpus.push(vgpu);
    }
}
