//! Keeps a GPU at its last applied layout, or brings it back there.
//!
//! This runs when something is already wrong, so it does what it can: a part of the layout that no
//! longer fits costs only that part, and an idle device that someone else made goes only if it is
//! in the way.

use std::cmp::Reverse;

use super::arrange::{Arrangement, Rules, arrange};
use super::demand::{Demand, Shape, Wanted};
use super::present::{Occupant, Present, same_device};
use super::resolve::no_sriov;
use super::{Plan, PlannerInput, blockers, fit, reach_driver, steps};
use crate::model::{Layout, MigInstance, Problem, ProblemCode, Step, listed};

const RULES: Rules = Rules {
    rebuild: false,
    holding: true,
};

pub fn plan(situation: &PlannerInput<'_>, present: &Present<'_>) -> Plan {
    let baseline = &present.baseline;
    let standstill = |problems| Plan {
        baseline: baseline.clone(),
        result: baseline.clone(),
        problems,
        ..Plan::default()
    };
    // A GPU with no record and nothing on it has nothing to go back to.
    if situation.record.is_none() && baseline.vgpus.is_empty() {
        return standstill(Vec::new());
    }
    if !baseline.passthrough {
        match reach_driver(situation, present) {
            Ok(Some(plan)) => return plan,
            Ok(None) => {}
            Err(refusal) => return standstill(refusal.problems),
        }
    }
    if baseline.vfs && situation.gpu.lacks_sriov() {
        return standstill(vec![no_sriov(situation.gpu)]);
    }
    let holder = Holder::new(situation, present);
    let (arrangement, left_out) = match holder.most_that_fits() {
        Ok(found) => found,
        Err(problems) => return standstill(problems),
    };
    let (mut steps, guards) = steps::towards(&arrangement, situation, present, false);
    let result = if left_out.is_empty() {
        holder.without_strangers(arrangement.layout)
    } else {
        baseline.clone()
    };
    // A stranger does not return after a reboot, and a definition without its mdev stops nova-compute.
    let is_recorded = |uuid| result.vgpus.iter().any(|vgpu| Some(vgpu.uuid) == uuid);
    steps.retain(|step| !matches!(step, Step::DefineVgpu(vgpu) if !is_recorded(vgpu.uuid)));
    Plan {
        steps,
        guards,
        baseline: baseline.clone(),
        result,
        settles: true,
        problems: left_out,
        ..Plan::default()
    }
}

/// The last applied layout, no more and no less.
pub fn whole_demand(situation: &PlannerInput<'_>, present: &Present<'_>) -> Demand {
    let holder = Holder::new(situation, present);
    let vgpus: Vec<&Occupant<'_>> = holder
        .vgpus
        .iter()
        .copied()
        .filter(|o| present.in_baseline(&o.vgpu))
        .collect();
    holder.demand(
        &vgpus,
        &present
            .baseline
            .mig_instances
            .iter()
            .map(Shape::of)
            .collect::<Vec<_>>(),
    )
}

struct Holder<'a> {
    situation: &'a PlannerInput<'a>,
    present: &'a Present<'a>,
    /// What there is to keep, the most important first.
    vgpus: Vec<&'a Occupant<'a>>,
    /// Live MIG instances beyond those of the layout, which no unfinished run of ours made.
    strange_instances: Vec<&'a MigInstance>,
}

impl<'a> Holder<'a> {
    fn new(situation: &'a PlannerInput<'a>, present: &'a Present<'a>) -> Self {
        let baseline = &present.baseline;
        let pending = situation.record.and_then(|record| record.pending.as_ref());
        let is_half_done = |o: &Occupant<'_>| {
            pending.is_some_and(|p| p.vgpus.iter().any(|v| same_device(v, &o.vgpu)))
        };
        let is_kept = |o: &&Occupant<'_>| {
            !baseline.passthrough && (present.in_baseline(&o.vgpu) || !is_half_done(o))
        };
        let mut vgpus: Vec<&Occupant<'_>> = present.occupants.iter().filter(is_kept).collect();
        vgpus.sort_by_key(|o| {
            Reverse((
                o.busy && o.live.is_some(),
                o.busy,
                present.in_baseline(&o.vgpu),
                o.live.is_some(),
            ))
        });

        let is_live = |old: &&MigInstance| {
            situation
                .gpu
                .mig_instances
                .iter()
                .any(|live| live.instance.same_place(old))
        };
        let mut absent: Vec<&MigInstance> = baseline
            .mig_instances
            .iter()
            .filter(|old| !is_live(old))
            .collect();
        let mut strange_instances = Vec::new();
        for live in &situation.gpu.mig_instances {
            let is_in = |layout: &Layout| {
                layout
                    .mig_instances
                    .iter()
                    .any(|other| other.same_place(&live.instance))
            };
            if is_in(baseline) {
                continue;
            }
            match absent
                .iter()
                .position(|old| old.profile == live.instance.profile)
            {
                Some(at) => drop(absent.remove(at)),
                None if pending.is_some_and(is_in) && live.processes.is_empty() => {}
                None => strange_instances.push(&live.instance),
            }
        }
        Self {
            situation,
            present,
            vgpus,
            strange_instances,
        }
    }

    /// A demand for these vGPUs and bare instances, and for the instances that the vGPUs need besides.
    fn demand(&self, vgpus: &[&Occupant<'_>], shapes: &[Shape]) -> Demand {
        let (baseline, catalogue) = (&self.present.baseline, self.situation.catalogue());
        let unfinished = self
            .situation
            .record
            .is_some_and(|record| record.pending.is_some());
        let wanted = |occupant: &&Occupant<'_>| {
            let vgpu = &occupant.vgpu;
            let recorded = baseline
                .vgpus
                .iter()
                .find(|known| same_device(known, vgpu))
                .map(|known| known.params.clone());
            let params = recorded.filter(|params| {
                (unfinished || !params.is_empty()) && !occupant.usage.is_running()
            });
            Wanted {
                type_id: vgpu.type_id.clone(),
                vf: vgpu.vf,
                uuid: Some(vgpu.uuid),
                params,
            }
        };
        let is_pinned = vgpus
            .iter()
            .any(|occupant| occupant.busy && occupant.live.is_some());
        let is_set = |wanted: &_| {
            self.situation
                .gpu
                .scheduler
                .is_some_and(|found| crate::model::VgpuScheduler::is_met_by(*wanted, found))
        };
        // The guests' vGPUs decide the mode, should the layout have come to hold both kinds.
        let first = vgpus
            .first()
            .filter(|o| self.present.in_baseline(&o.vgpu))
            .and_then(|o| catalogue.vgpu_type(&o.vgpu.type_id));
        let mig_mode = first.map_or(baseline.mig_mode, |kind| kind.backing.is_some());
        let mut demand = Demand {
            passthrough: baseline.passthrough,
            mig_mode,
            vfs: baseline.vfs && catalogue.sriov,
            scheduler: baseline
                .scheduler
                .filter(|wanted| !mig_mode && (!is_pinned || is_set(wanted))),
            shapes: if mig_mode {
                shapes.to_vec()
            } else {
                Vec::new()
            },
            vgpus: vgpus.iter().map(wanted).collect(),
            pins: None,
        };
        demand.add_needed_instances(catalogue, &mut self.spare_shapes(shapes));
        demand
    }

    /// The shapes of the layout's instances and then the strange ones, less those in `chosen`.
    fn spare_shapes(&self, chosen: &[Shape]) -> Vec<Shape> {
        let all = self
            .present
            .baseline
            .mig_instances
            .iter()
            .chain(self.strange_instances.iter().copied());
        let mut spares: Vec<Shape> = all.map(Shape::of).collect();
        for shape in chosen {
            if let Some(at) = spares.iter().position(|spare| spare == shape) {
                spares.remove(at);
            }
        }
        spares
    }

    fn attempt(
        &self,
        vgpus: &[&Occupant<'_>],
        shapes: &[Shape],
    ) -> Result<Arrangement, Vec<Problem>> {
        let arrangement = arrange(
            &self.demand(vgpus, shapes),
            self.situation,
            self.present,
            RULES,
        );
        let arrangement = arrangement.ok_or_else(|| vec![fit::unfit(self.situation)])?;
        let problems = blockers::explain(&arrangement, self.situation, self.present);
        if problems.is_empty() {
            Ok(arrangement)
        } else {
            Err(problems)
        }
    }

    /// The arrangement, and a problem for each part of the layout that is not in it.
    fn most_that_fits(&self) -> Result<(Arrangement, Vec<Problem>), Vec<Problem>> {
        if let Ok(arrangement) = self.attempt(&self.vgpus, &self.spare_shapes(&[])) {
            return Ok((arrangement, Vec::new()));
        }
        let (mut vgpus, rest): (Vec<&Occupant<'_>>, Vec<_>) =
            self.vgpus.iter().partition(|o| o.busy && o.live.is_some());
        let is_busy = |at: &usize| {
            vgpus.iter().any(|o| o.seats.contains(at)) || self.present.standing[*at].busy
        };
        let as_recorded = |at: usize| {
            let instance = &self.present.standing[at].instance;
            let recorded = self
                .present
                .baseline
                .mig_instances
                .iter()
                .find(|old| old.same_place(instance));
            let is_in_use = self.present.standing[at].busy && !instance.compute.is_empty();
            Shape::of(recorded.filter(|_| !is_in_use).unwrap_or(instance))
        };
        let mut shapes: Vec<Shape> = (0..self.present.standing.len())
            .filter(is_busy)
            .map(as_recorded)
            .collect();
        let mut best = self.attempt(&vgpus, &shapes)?;
        let mut left_out = Vec::new();
        let (own, strange): (Vec<&Occupant<'_>>, Vec<_>) = rest
            .into_iter()
            .partition(|o| self.present.in_baseline(&o.vgpu));
        // The layout's own devices come first; the strangers get what room is left.
        for (occupants, is_own) in [(own, true), (strange, false)] {
            for occupant in occupants {
                vgpus.push(occupant);
                match self.attempt(&vgpus, &shapes) {
                    Ok(arrangement) => best = arrangement,
                    Err(_) => {
                        vgpus.pop();
                        left_out.extend(is_own.then(|| {
                            self.cannot_restore(
                                &self.situation.name(&occupant.vgpu),
                                Some(occupant),
                            )
                        }));
                    }
                }
            }
            shapes = self.demand(&vgpus, &shapes).shapes;
            let is_recorded = |shape: &Shape, chosen: &[Shape]| {
                let recorded = self
                    .present
                    .baseline
                    .mig_instances
                    .iter()
                    .filter(|old| old.profile == shape.profile)
                    .count();
                chosen
                    .iter()
                    .filter(|other| other.profile == shape.profile)
                    .count()
                    < recorded
            };
            for shape in self.spare_shapes(&shapes) {
                if is_recorded(&shape, &shapes) != is_own {
                    continue;
                }
                shapes.push(shape.clone());
                match self.attempt(&vgpus, &shapes) {
                    Ok(arrangement) => best = arrangement,
                    Err(_) => {
                        shapes.pop();
                        left_out.extend(is_own.then(|| {
                            self.cannot_restore(&format!("a MIG instance {}", shape.profile), None)
                        }));
                    }
                }
            }
        }
        Ok((best, left_out))
    }

    fn cannot_restore(
        &self,
        device: &dyn std::fmt::Display,
        occupant: Option<&Occupant<'_>>,
    ) -> Problem {
        let (gpu, catalogue) = (self.situation.gpu, self.situation.catalogue());
        let names: Vec<String> = occupant
            .iter()
            .flat_map(|o| &o.usage.guests)
            .map(|guest| guest.name.clone())
            .collect();
        let guests = listed(&names);
        let whose = if guests.is_empty() {
            String::new()
        } else {
            format!(", which guest {guests} claims,")
        };
        let message = |cause: &str| {
            format!(
                "{device}{whose} cannot be restored on {}: {cause}",
                gpu.address
            )
        };
        let problem = if occupant
            .is_some_and(|occupant| catalogue.vgpu_type(&occupant.vgpu.type_id).is_none())
        {
            Problem::failed(
                ProblemCode::NotRestored,
                message("the driver no longer offers its type"),
                "go back to the driver that did",
            )
        } else {
            let remedy = "`vgpuctl status` shows what is on the GPU, and whose it is";
            Problem::blocked(
                ProblemCode::NotRestored,
                message("there is no room beside the devices in use"),
                remedy,
            )
        };
        problem.about(
            occupant.map(|o| self.situation.name(&o.vgpu).device_ref()),
            names,
        )
    }

    /// What was only tolerated does not become part of the last applied layout.
    fn without_strangers(&self, mut layout: Layout) -> Layout {
        layout.vgpus.retain(|vgpu| self.present.in_baseline(vgpu));
        for strange in &self.strange_instances {
            let needed = Demand {
                vgpus: layout
                    .vgpus
                    .iter()
                    .map(|vgpu| Wanted::any(&vgpu.type_id))
                    .collect(),
                ..Demand::default()
            };
            let needed = needed
                .instances_needed(self.situation.catalogue())
                .get(&strange.profile)
                .copied()
                .unwrap_or(0);
            if layout
                .mig_instances
                .iter()
                .filter(|instance| instance.profile == strange.profile)
                .count()
                > needed
            {
                layout
                    .mig_instances
                    .retain(|instance| !instance.same_place(strange));
            }
        }
        // What a running guest or a lesser driver kept from being set is still wanted next time.
        let baseline = &self.present.baseline;
        for vgpu in &mut layout.vgpus {
            let recorded = baseline
                .vgpus
                .iter()
                .find(|known| same_device(known, vgpu) && !known.params.is_empty());
            vgpu.params =
                recorded.map_or_else(|| vgpu.params.clone(), |known| known.params.clone());
        }
        Layout {
            scheduler: baseline.scheduler.filter(|_| !layout.mig_mode),
            vfs: baseline.vfs,
            ..layout
        }
    }
}
