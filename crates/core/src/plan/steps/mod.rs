//! Spells out the way to an arrangement, in the order the driver needs: MIG mode, VFs, MIG
//! instances, mixed-size mode and scheduler, vGPUs, parameters. What goes, goes first, in reverse.

mod pending_mode;
pub mod pins;

use super::PlannerInput;
use super::arrange::Arrangement;
use super::present::{Present, defined_vgpu, same_device};
use crate::model::{Gpu, Layout, Step, VFIO_DRIVER, Vgpu, VgpuIdentity, VgpuInterface};

pub fn bind_own_driver(gpu: &Gpu) -> Step {
    Step::BindDriver {
        driver: gpu
            .capabilities
            .required_driver
            .as_deref()
            .unwrap_or(Step::OWN_DRIVER)
            .to_owned(),
    }
}

/// The steps, and the VFIO groups of the devices that they disturb. With `tidy`, mdevctl definitions
/// of vGPUs that are not in the layout are deleted, whoever wrote them.
pub fn towards(
    to: &Arrangement,
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
    tidy: bool,
) -> (Vec<Step>, Vec<String>) {
    let (gpu, layout) = (situation.gpu, &to.layout);
    let mut steps = Vec::new();
    let mut disturbed = Vec::new();
    if situation.is_off_driver() && (!layout.passthrough || to.drops_vfs) {
        steps.push(bind_own_driver(gpu));
        disturbed.push(&gpu.nodes);
    }
    for (occupant, stays) in present.occupants.iter().zip(&to.stays) {
        let Some(live) = occupant.live else { continue };
        let new_params = layout.vgpus.iter().any(|new| {
            same_device(new, &occupant.vgpu)
                && pins::params_to_set(new, Some(occupant), layout, situation).is_some()
        });
        if !stays {
            steps.push(Step::RemoveVgpu(situation.name(&occupant.vgpu)));
        }
        if !stays || new_params || occupant.seats.iter().any(|seat| to.recut.contains(seat)) {
            disturbed.push(&live.nodes);
        }
    }
    let doomed = present
        .standing
        .iter()
        .zip(&to.kept)
        .filter(|(standing, kept)| standing.live.is_some() && !**kept);
    steps.extend(doomed.map(|(standing, _)| Step::DestroyMigInstance(standing.instance.clone())));
    if to.drops_vfs {
        steps.push(Step::DisableVfs);
        disturbed.extend(gpu.vfs.iter().map(|vf| &vf.nodes));
    }
    if gpu.mig_mode != layout.mig_mode {
        steps.push(Step::SetMigMode {
            enabled: layout.mig_mode,
        });
    }
    if layout.vfs && (to.drops_vfs || !situation.has_vfs()) {
        steps.push(Step::EnableVfs {
            count: gpu.total_vfs,
        });
    }
    for instance in &layout.mig_instances {
        match (0..to.kept.len())
            .find(|at| to.kept[*at] && present.standing[*at].instance.same_place(instance))
        {
            None => steps.push(Step::CreateMigInstance(instance.clone())),
            Some(at) if to.recut.contains(&at) => {
                steps.push(Step::SetComputeInstances(instance.clone()))
            }
            Some(_) => {}
        }
    }
    set_modes(&mut steps, gpu, layout);
    create_vgpus(&mut steps, to, situation, present);
    if layout.passthrough && !gpu.is_passed_through() {
        steps.push(Step::BindDriver {
            driver: VFIO_DRIVER.to_owned(),
        });
    }
    // mdevctl definitions follow the devices, so they are planned once those are right.
    if steps.is_empty() {
        steps = definitions(layout, situation, tidy);
    }
    let mut guards: Vec<String> = disturbed
        .into_iter()
        .filter_map(|nodes| nodes.group.clone())
        .collect();
    guards.sort();
    guards.dedup();
    (steps, guards)
}

/// Puts a reset between the teardown and the rebuilding. The reset destroys the MIG instances, which a GPU that needs
/// one may refuse to do.
pub fn add_gpu_reset(steps: &mut Vec<Step>) {
    steps.retain(|step| !matches!(step, Step::DestroyMigInstance(_)));
    let teardown = steps
        .iter()
        .rposition(|step| matches!(step, Step::RemoveVgpu(_) | Step::DisableVfs));
    steps.insert(teardown.map_or(0, |last| last + 1), Step::ResetGpu);
}

/// Mixed-size mode and the fixed-share scheduler exclude one another, so the mode goes off first and on last.
fn set_modes(steps: &mut Vec<Step>, gpu: &Gpu, layout: &Layout) {
    let is_mixed = gpu.mixed_size && !steps.iter().any(Step::rebinds);
    let mut turns_off = is_mixed && !layout.mixed_size;
    let mut turns_on = !is_mixed && layout.mixed_size;
    if gpu.unread.mixed_size.is_some() && gpu.vgpus.is_empty() {
        // The mode may be either, so it is set before the first vGPU is made.
        let has_mode = gpu
            .catalogue
            .as_ref()
            .is_some_and(|catalogue| catalogue.mixes_sizes);
        let matters = has_mode && !layout.mig_mode && !layout.vgpus.is_empty();
        turns_off = matters && !layout.mixed_size;
        turns_on = matters && layout.mixed_size;
    }
    if turns_off {
        steps.push(Step::SetMixedSize { enabled: false });
    }
    let unmet = layout
        .scheduler
        .filter(|wanted| !gpu.scheduler.is_some_and(|found| wanted.is_met_by(found)));
    steps.extend(unmet.map(Step::SetScheduler));
    if turns_on {
        steps.push(Step::SetMixedSize { enabled: true });
    }
}

/// The driver gives a new vGPU the first free slot or MIG instance. Made from the lowest start
/// upwards, each lands where planned or lower, and so never in the way of a later one.
fn create_vgpus(
    steps: &mut Vec<Step>,
    to: &Arrangement,
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
) {
    let mut vgpus: Vec<&Vgpu> = to.layout.vgpus.iter().collect();
    vgpus.sort_by_key(|vgpu| (vgpu.start.is_none(), vgpu.start));
    for vgpu in vgpus {
        let staying = present
            .occupants
            .iter()
            .zip(&to.stays)
            .find(|(o, stays)| **stays && same_device(&o.vgpu, vgpu));
        if staying.is_none() {
            steps.push(Step::CreateVgpu(situation.name(vgpu)));
        }
        let staying = staying.map(|(occupant, _)| occupant);
        if let Some(params) = pins::params_to_set(vgpu, staying, &to.layout, situation) {
            steps.push(Step::SetParams {
                vgpu: situation.name(vgpu),
                params,
            });
        }
    }
}

fn definitions(layout: &Layout, situation: &PlannerInput<'_>, tidy: bool) -> Vec<Step> {
    // Under vendor VFIO they are all that is left of the mdevs, should the host go back to them.
    if situation.gpu.interface == VgpuInterface::Vfio && layout.vfs {
        return Vec::new();
    }
    let same_file = |a: &Vgpu, b: &Vgpu| a.uuid == b.uuid && a.parent == b.parent;
    let defined: Vec<(Vgpu, bool)> = situation
        .defined
        .iter()
        .filter_map(|d| {
            let is_in_order = !d.auto && !d.aside && pins::is_definition_current(d, situation);
            Some((defined_vgpu(d, situation)?, is_in_order))
        })
        .collect();
    let pending = situation.record.and_then(|record| record.pending.as_ref());
    let is_ours = |old: &Vgpu| {
        tidy || pending.is_some_and(|layout| layout.vgpus.iter().any(|vgpu| same_file(vgpu, old)))
    };
    let stale = defined
        .iter()
        .map(|(old, _)| old)
        .filter(|old| !layout.vgpus.iter().any(|new| same_file(new, old)) && is_ours(old));
    let is_right = |new: &&Vgpu| {
        defined.iter().any(|(old, is_in_order)| {
            same_file(old, new) && old.type_id == new.type_id && *is_in_order
        })
    };
    let lacking = layout.vgpus.iter().filter(|new| !is_right(new));
    stale
        .map(|old| {
            Step::UndefineVgpu(VgpuIdentity {
                uuid: Some(old.uuid),
                ..situation.name(old)
            })
        })
        .chain(lacking.map(|new| Step::DefineVgpu(situation.name(new))))
        .collect()
}
