//! Says who stands in the way of an arrangement.

use super::Situation;
use super::arrange::{Arrangement, Obstacle};
use super::present::{Occupant, Present};
use crate::model::{DeviceRef, Problem, Use, listed};

/// Empty if the arrangement disturbs nothing that is busy.
pub fn explain(arrangement: &Arrangement, situation: &Situation<'_>, present: &Present<'_>) -> Vec<Problem> {
    let (gpu, layout) = (situation.gpu, &arrangement.layout);
    let on_vgpu = |at: usize, change: &str| {
        let occupant: &Occupant<'_> = &present.occupants[at];
        let name = situation.name(&occupant.vgpu);
        in_use(situation, &name.to_string(), Some(name.device_ref()), change, &occupant.usage)
    };
    let mut problems: Vec<Problem> = (arrangement.obstacles.iter())
        .map(|obstacle| match *obstacle {
            Obstacle::Dropped(at) => {
                let old = &present.occupants[at].vgpu;
                let retyped = layout.vgpus.iter().any(|new| new.shares_vf(old) && new.type_id != old.type_id);
                on_vgpu(at, if retyped { "change type" } else { "be removed" })
            }
            Obstacle::Recreated(at) => on_vgpu(
                at,
                &format!("be made anew, because {}", why_recreated(at, arrangement, situation, present)),
            ),
            Obstacle::Params(at) => on_vgpu(at, "take new parameters"),
            Obstacle::Recut(at) => on_vgpu(at, "get new compute instances"),
            Obstacle::Instance(at)
                if present.standing[at].live.is_none_or(|live| live.processes.is_empty()) =>
            {
                let instance = &present.standing[at].instance;
                let message = format!(
                    "{instance} of {} would have to change, and has not been idle for long",
                    gpu.address
                );
                Problem::blocked(
                    "device-settling",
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
                    "device-held",
                    message,
                    "end those processes, or keep that instance in the definition",
                )
            }
        })
        .collect();
    for vf in gpu
        .vfs
        .iter()
        .filter(|vf| arrangement.drops_vfs && !gpu.vgpus.iter().any(|live| live.parent == vf.address))
    {
        let usage = situation.usage.of_function(&[DeviceRef::Pci(vf.address)], &vf.nodes);
        // A claim on the VF of an absent vGPU is that vGPU's, and is met when it returns.
        let is_reserved = present.occupants.iter().any(|occupant| occupant.vgpu.parent == vf.address);
        if usage.kind == crate::model::UseKind::Held
            || usage.is_busy(situation.ignore_stopped) && !is_reserved
        {
            problems.push(in_use(situation, &format!("VF {}", vf.address), None, "be disabled", &usage));
        }
    }
    if !layout.passthrough {
        problems.extend(on_whole_gpu(situation, present, arrangement.wipes || !layout.vgpus.is_empty()));
    }
    if arrangement.wipes && problems.is_empty() && !gpu.processes.is_empty() {
        let message =
            format!("{} would have to be reset, and is in use by {}", gpu.address, listed(&gpu.processes));
        problems.push(Problem::blocked("device-held", message, "end those processes"));
    }
    problems
}

/// A guest that has, or is waiting for, the whole GPU. For a layout other than passthrough.
pub fn on_whole_gpu(situation: &Situation<'_>, present: &Present<'_>, cuts: bool) -> Option<Problem> {
    let (gpu, baseline) = (situation.gpu, &present.baseline);
    let refs = [DeviceRef::Pci(gpu.address)];
    let usage = if gpu.is_passed_through() || baseline.passthrough {
        situation.usage.of_whole(gpu)
    } else if cuts && !baseline.vfs && baseline.vgpus.is_empty() && baseline.mig_instances.is_empty() {
        // With managed='yes', libvirt takes a whole GPU from its driver when the guest starts.
        situation.usage.of_function(&refs, &gpu.nodes)
    } else {
        return None;
    };
    usage
        .is_busy(situation.ignore_stopped)
        .then(|| in_use(situation, &format!("GPU {}", gpu.address), None, "leave passthrough", &usage))
}

fn why_recreated(
    at: usize,
    arrangement: &Arrangement,
    situation: &Situation<'_>,
    present: &Present<'_>,
) -> &'static str {
    let occupant = &present.occupants[at];
    let (gpu, layout) = (situation.gpu, &arrangement.layout);
    let was_mixed = if occupant.live.is_some() { gpu.mixed_size } else { present.baseline.mixed_size };
    match occupant.seats.len() {
        _ if arrangement.wipes && occupant.live.is_some() => "the GPU has to be torn down",
        2.. => "the driver does not say which MIG instance it sits on, and one that it may sit on has to go",
        1 => "its MIG instance is in the way",
        0 if was_mixed != layout.mixed_size => "mixed-size mode can change only on an empty GPU",
        0 if layout.scheduler.is_some() && layout.scheduler != present.baseline.scheduler => {
            "the scheduler can change only on an empty GPU"
        }
        0 if layout.mixed_size => "its part of the framebuffer is in the way",
        0 => "the scheduler can change only on an empty GPU",
    }
}

fn in_use(
    situation: &Situation<'_>,
    device: &str,
    vgpu: Option<DeviceRef>,
    change: &str,
    usage: &Use,
) -> Problem {
    let guests = listed(usage.guests.iter().map(|guest| &guest.name));
    let who = match (&usage.doubt, usage.holders.as_slice()) {
        _ if usage.guests.iter().any(|guest| guest.running) => format!("guest {guests} is running on it"),
        _ if !guests.is_empty() && !usage.is_running() => {
            format!("guest {guests}, which is shut off, claims it")
        }
        (Some(doubt), _) => doubt.clone(),
        (None, []) => "the driver says that a guest is running on it".to_owned(),
        (None, holders) => format!("it is held by {}", listed(holders)),
    };
    let message = format!("{device} would have to {change}, and {who}");
    let waive = format!("or pass `--gpu {} --ignore-stopped-guests`", situation.gpu.address);
    let (code, remedy) = match (usage.is_running(), guests.is_empty()) {
        (true, _) if usage.guests.iter().any(|guest| guest.running) => {
            ("device-held", format!("migrate or delete {guests}, or leave the GPU as it is"))
        }
        (true, _) => ("device-held", "end its holder, or leave the GPU as it is".to_owned()),
        (false, false) => ("device-claimed", format!("delete {guests} or detach the device, {waive}")),
        (false, true) if usage.settling => {
            ("device-settling", format!("wait for `[daemon] settle` to pass, {waive}"))
        }
        (false, true) => ("device-claimed", format!("run as root or mend that path, {waive}")),
    };
    Problem::blocked(code, message, remedy).about(vgpu, usage.guests.iter().map(|guest| guest.name.clone()))
}
