//! Says who stands in the way of an arrangement.

use super::arrange::{Arrangement, Obstacle};
use super::present::{Occupant, Present};
use super::{PlanGoal, PlannerInput, on_demand};
use crate::model::{DeviceRef, DeviceUse, Layout, PciAddress, Problem, ProblemCode, listed};

/// Empty if the arrangement disturbs nothing that is busy.
pub fn explain(
    arrangement: &Arrangement,
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
) -> Vec<Problem> {
    let (gpu, layout) = (situation.gpu, &arrangement.layout);
    let on_vgpu = |at: usize, change: &str| {
        let occupant: &Occupant<'_> = &present.occupants[at];
        let name = situation.name(&occupant.vgpu);
        in_use(
            &name.to_string(),
            Some(name.device_ref()),
            change,
            &occupant.usage,
        )
    };
    let mut problems: Vec<Problem> = (arrangement.obstacles.iter())
        .map(|obstacle| match *obstacle {
            Obstacle::Dropped(at) => {
                let old = &present.occupants[at].vgpu;
                let retyped = layout
                    .vgpus
                    .iter()
                    .any(|new| new.shares_vf(old) && new.type_id != old.type_id);
                on_vgpu(at, if retyped { "change type" } else { "be removed" })
            }
            Obstacle::Recreated(at) => on_vgpu(
                at,
                &format!(
                    "be made anew, because {}",
                    why_recreated(at, arrangement, situation, present)
                ),
            ),
            Obstacle::Params(at) => on_vgpu(at, "take new parameters"),
            Obstacle::Recut(at) => on_vgpu(at, "get new compute instances"),
            Obstacle::Instance(at)
                if present.standing[at]
                    .live
                    .is_some_and(|live| live.processes.is_empty())
                    && let Some(cause) = situation.unseen_containers() =>
            {
                unseen_containers(
                    &format!("{} of {}", present.standing[at].instance, gpu.address),
                    cause,
                )
            }
            Obstacle::Instance(at)
                if present.standing[at]
                    .live
                    .is_none_or(|live| live.processes.is_empty()) =>
            {
                let instance = &present.standing[at].instance;
                let message = format!(
                    "{instance} of {} would have to change, and has not been idle for long",
                    gpu.address
                );
                Problem::blocked(
                    ProblemCode::DeviceSettling,
                    message,
                    "wait for `[daemon] settle` to pass, or run `vgpuctl apply`",
                )
            }
            Obstacle::Instance(at) => {
                let standing = &present.standing[at];
                let users = listed(standing.live.iter().flat_map(|live| &live.processes));
                let message = format!(
                    "{} of {} would have to change, and is in use by {users}",
                    standing.instance, gpu.address
                );
                Problem::blocked(
                    ProblemCode::DeviceHeld,
                    message,
                    "end those processes, or keep that instance in the definition",
                )
            }
        })
        .collect();
    for vf in gpu.vfs.iter().filter(|vf| {
        arrangement.drops_vfs && !gpu.vgpus.iter().any(|live| live.parent == vf.address)
    }) {
        let usage = situation
            .usage
            .of_function(&[DeviceRef::Pci(vf.address)], &vf.nodes);
        // A claim on the VF of an absent vGPU is that vGPU's, and is met when it returns.
        let is_reserved = present
            .occupants
            .iter()
            .any(|occupant| occupant.vgpu.parent == vf.address);
        if usage.kind == crate::model::UseKind::Held
            || usage.is_busy(situation.ignore_stopped) && !is_reserved
        {
            problems.push(in_use(
                &format!("VF {}", vf.address),
                None,
                "be disabled",
                &usage,
            ));
        }
    }
    if !layout.passthrough {
        problems.extend(on_whole_gpu(
            situation,
            present,
            arrangement.wipes || !layout.vgpus.is_empty(),
        ));
    }
    if arrangement.wipes && problems.is_empty() && !gpu.processes.is_empty() {
        let message = format!(
            "{} would have to be reset, and is in use by {}",
            gpu.address,
            listed(&gpu.processes)
        );
        problems.push(Problem::blocked(
            ProblemCode::DeviceHeld,
            message,
            "end those processes",
        ));
    }
    if arrangement.wipes
        && problems.is_empty()
        && let Some(cause) = situation.unseen_containers()
    {
        problems.push(unseen_containers(&format!("GPU {}", gpu.address), cause));
    }
    problems
}

fn unseen_containers(what: &str, cause: &str) -> Problem {
    let message = format!("{what} would have to change, and a container may have it, as {cause}");
    Problem::blocked(
        ProblemCode::DeviceHeld,
        message,
        "run as root, or end the process that cannot be read",
    )
}

/// Gives the guests that have no vGPU while they are shut off, and could no longer be given one under `after`.
pub fn on_room(
    after: &Layout,
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
) -> Vec<Problem> {
    let gpu = situation.gpu;
    let before = &present.baseline;
    let mut problems = Vec::new();
    if situation.ignore_stopped {
        return problems;
    }
    for (claim, vgpu) in on_demand::displaced(situation, before, after) {
        let guest = &claim.guest.name;
        let type_name = gpu.type_name(&vgpu.type_id);
        let message = format!(
            "{} would have no room for the {type_name} that guest {guest} gets at each start",
            gpu.address
        );
        let remedy =
            format!("leave a free VF and room for that type, or give {guest} another device");
        let problem = Problem::blocked(ProblemCode::DeviceClaimed, message, remedy)
            .about(None, [guest.clone()]);
        if claim.is_binding() && !problems.contains(&problem) {
            problems.push(problem);
        }
    }
    // The vGPUs of the layout answer for themselves, so only a GPU without any has to be checked here.
    if before.vfs
        && !after.vfs
        && present.occupants.is_empty()
        && let Some(unknown) = situation.usage.claims.unknown.first()
    {
        let message = format!(
            "the VFs of {} would have to be disabled, and any guest may name one, as {unknown}",
            gpu.address
        );
        problems.push(Problem::blocked(
            ProblemCode::DeviceClaimed,
            message,
            unknown.remedy(),
        ));
    }
    problems
}

/// Adds to the remedy of each claim how to waive it, with the options of the verb that has this goal.
pub fn add_waivers(problems: &mut [Problem], goal: PlanGoal<'_>, gpu: PciAddress) {
    let options = match goal {
        PlanGoal::Reset | PlanGoal::Recover | PlanGoal::Empty => {
            "--ignore-stopped-guests".to_owned()
        }
        PlanGoal::Wish(_) | PlanGoal::Hold | PlanGoal::Salvage(_) => {
            format!("--gpu {gpu} --ignore-stopped-guests")
        }
    };
    for problem in problems {
        // A problem about no device in particular is a MIG instance's, which no option waives.
        if problem.code == ProblemCode::DeviceClaimed
            || problem.code == ProblemCode::DeviceSettling && problem.about.is_some()
        {
            problem.remedy += &format!(", or pass `{options}`");
        }
    }
}

/// A guest that has, or is waiting for, the whole GPU. For a layout other than passthrough.
pub fn on_whole_gpu(
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
    cuts: bool,
) -> Option<Problem> {
    let (gpu, baseline) = (situation.gpu, &present.baseline);
    let refs = [DeviceRef::Pci(gpu.address)];
    let usage = if gpu.is_passed_through() || baseline.passthrough {
        situation.usage.of_whole(gpu)
    } else if cuts
        && !baseline.vfs
        && baseline.vgpus.is_empty()
        && baseline.mig_instances.is_empty()
    {
        // With managed='yes', libvirt takes a whole GPU from its driver when the guest starts.
        situation.usage.of_function(&refs, &gpu.nodes)
    } else {
        return None;
    };
    usage.is_busy(situation.ignore_stopped).then(|| {
        in_use(
            &format!("GPU {}", gpu.address),
            None,
            "leave passthrough",
            &usage,
        )
    })
}

fn why_recreated(
    at: usize,
    arrangement: &Arrangement,
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
) -> &'static str {
    let occupant = &present.occupants[at];
    let (gpu, layout) = (situation.gpu, &arrangement.layout);
    let was_mixed = if occupant.live.is_some() {
        gpu.mixed_size
    } else {
        present.baseline.mixed_size
    };
    match occupant.seats.len() {
        _ if arrangement.wipes && occupant.live.is_some() => "the GPU has to be torn down",
        2.. => {
            "the driver does not say which MIG instance it sits on, and one that it may sit on has to go"
        }
        1 => "its MIG instance is in the way",
        0 if was_mixed != layout.mixed_size => "mixed-size mode can change only on an empty GPU",
        0 if layout.scheduler.is_some() && layout.scheduler != present.baseline.scheduler => {
            "the scheduler can change only on an empty GPU"
        }
        0 if layout.mixed_size => "its part of the framebuffer is in the way",
        0 => "the scheduler can change only on an empty GPU",
    }
}

fn in_use(device: &str, vgpu: Option<DeviceRef>, change: &str, usage: &DeviceUse) -> Problem {
    let running = listed(
        usage
            .guests
            .iter()
            .filter(|guest| guest.running)
            .map(|guest| &guest.name),
    );
    let doubt = usage.doubt.clone();
    let (code, who, remedy) = if !running.is_empty() {
        let remedy = format!("migrate or delete {running}, or leave the GPU as it is");
        (
            ProblemCode::DeviceHeld,
            format!("guest {running} is running on it"),
            remedy,
        )
    } else if usage.is_running() {
        let who = doubt.unwrap_or_else(|| match usage.holders.as_slice() {
            [] => "the driver says that a guest is running on it".to_owned(),
            holders => format!("it is held by {}", listed(holders)),
        });
        (
            ProblemCode::DeviceHeld,
            who,
            "end its holder, or leave the GPU as it is".to_owned(),
        )
    } else if !usage.guests.is_empty() {
        let (who, remedy) = usage.stopped_claim();
        (ProblemCode::DeviceClaimed, who, remedy)
    } else if let Some(unknown) = &usage.unknown_claims {
        (
            ProblemCode::DeviceClaimed,
            doubt.unwrap_or_default(),
            unknown.remedy(),
        )
    } else {
        (
            ProblemCode::DeviceSettling,
            doubt.unwrap_or_default(),
            "wait for `[daemon] settle` to pass".to_owned(),
        )
    };
    Problem::blocked(
        code,
        format!("{device} would have to {change}, and {who}"),
        remedy,
    )
    .about(vgpu, usage.guests.iter().map(|guest| guest.name.clone()))
}
