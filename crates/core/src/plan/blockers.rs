//! Words the reasons why a change is blocked: which device is busy, who has it, and what to do.

use super::arrange::{BlockingDevice, DeviceArrangement};
use super::devices::{KnownDevices, KnownMigInstance};
use super::{PlanGoal, PlannerInput, on_demand, prepared};
use crate::model::{
    DeviceRef, DeviceUse, DeviceUseState, Layout, PciAddress, Problem, ProblemCode, comma_separated,
};

/// Returns a problem for each busy device that the arrangement would disturb.
pub fn explain(
    arrangement: &DeviceArrangement,
    input: &PlannerInput<'_>,
    devices: &KnownDevices<'_>,
) -> Vec<Problem> {
    let gpu = input.gpu;
    let layout = &arrangement.layout;
    let on_vgpu = |index: usize, change: &str| {
        let known = &devices.vgpus[index];
        let name = input.identity_of(&known.vgpu);
        in_use(
            &name.to_string(),
            Some(name.device_ref()),
            change,
            &known.usage,
        )
    };
    let mut problems = prepared::disturbed_vgpus(arrangement, input, devices);
    for blocker in &arrangement.blockers {
        if let BlockingDevice::VgpuRemoved(index) = *blocker
            && layout.prepare_only
            && let Some(problem) = prepared::needed_vgpu(&devices.vgpus[index], input)
        {
            problems.push(problem);
            continue;
        }
        problems.push(match *blocker {
            BlockingDevice::InstanceChanged(index)
                if devices.platform_vgpus_on(index).next().is_some() =>
            {
                continue;
            }
            BlockingDevice::VgpuRemoved(index) => {
                let old = &devices.vgpus[index].vgpu;
                let retyped = layout
                    .vgpus
                    .iter()
                    .any(|new| new.shares_vf(old) && new.type_id != old.type_id);
                on_vgpu(index, if retyped { "change type" } else { "be removed" })
            }
            BlockingDevice::VgpuRecreated(index) => {
                let reason = why_recreated(index, arrangement, input, devices);
                on_vgpu(index, &format!("be made anew, because {reason}"))
            }
            BlockingDevice::ParamsChanged(index) => on_vgpu(index, "take new parameters"),
            BlockingDevice::ComputeChanged(index) => on_vgpu(index, "get new compute instances"),
            BlockingDevice::InstanceChanged(index) => {
                instance_in_use(&devices.instances[index], input)
            }
        });
    }
    for vf in &gpu.vfs {
        if !arrangement.disables_vfs || gpu.vgpus.iter().any(|live| live.parent == vf.address) {
            continue;
        }
        let usage = input
            .usage
            .of_function(&[DeviceRef::Pci(vf.address)], &vf.nodes);
        // A claim on the VF of an absent vGPU is that vGPU's, and is met when it returns.
        let is_reserved = devices
            .vgpus
            .iter()
            .any(|known| known.vgpu.parent == vf.address);
        if usage.kind == DeviceUseState::Held || usage.is_busy(input.ignore_stopped) && !is_reserved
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
        problems.extend(passthrough_guest(
            input,
            devices,
            arrangement.wipes_gpu || !layout.vgpus.is_empty(),
        ));
    }
    if arrangement.wipes_gpu && problems.is_empty() && !gpu.processes.is_empty() {
        let message = format!(
            "{} would have to be reset, and is in use by {}",
            gpu.address,
            comma_separated(&gpu.processes)
        );
        problems.push(Problem::blocked(
            ProblemCode::DeviceHeld,
            message,
            "end those processes",
        ));
    }
    if arrangement.wipes_gpu
        && problems.is_empty()
        && let Some(cause) = input.unseen_containers()
    {
        problems.push(unseen_containers(&format!("GPU {}", gpu.address), cause));
    }
    problems
}

fn instance_in_use(known: &KnownMigInstance<'_>, input: &PlannerInput<'_>) -> Problem {
    let name = format!("{} of {}", known.instance, input.gpu.address);
    if let Some(live) = known.live {
        if !live.processes.is_empty() {
            let users = comma_separated(&live.processes);
            return Problem::blocked(
                ProblemCode::DeviceHeld,
                format!("{name} would have to change, and is in use by {users}"),
                "end those processes, or keep that instance in the definition",
            );
        }
        if let Some(cause) = input.unseen_containers() {
            return unseen_containers(&name, cause);
        }
    }
    Problem::blocked(
        ProblemCode::DeviceSettling,
        format!("{name} would have to change, and has not been idle for long"),
        "wait for `[daemon] settle` to pass, or run `vgpuctl apply`",
    )
}

fn unseen_containers(what: &str, cause: &str) -> Problem {
    let message = format!("{what} would have to change, and a container may have it, as {cause}");
    Problem::blocked(
        ProblemCode::DeviceHeld,
        message,
        "run as root, or end the process that cannot be read",
    )
}

/// Returns a problem for each guest that has no vGPU while it is shut off, and could no longer be
/// given one under `after`.
pub fn on_demand_guests(
    after: &Layout,
    input: &PlannerInput<'_>,
    devices: &KnownDevices<'_>,
) -> Vec<Problem> {
    let gpu = input.gpu;
    let before = &devices.baseline;
    let mut problems = Vec::new();
    if input.ignore_stopped {
        return problems;
    }
    for (claim, vgpu) in on_demand::displaced(input, before, after) {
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
        if claim.is_needed_to_start() && !problems.contains(&problem) {
            problems.push(problem);
        }
    }
    // The vGPUs of the layout answer for themselves, so only a GPU without any has to be checked
    // here.
    if before.vfs
        && !after.vfs
        && devices.vgpus.is_empty()
        && let Some(unknown) = input.usage.claims.unknown.first()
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

/// Adds to the remedy of each claim how to waive it, with the options of the verb that has this
/// goal.
pub fn add_waivers(problems: &mut [Problem], goal: PlanGoal<'_>, gpu: PciAddress) {
    let options = match goal {
        PlanGoal::Reset | PlanGoal::Recover | PlanGoal::Empty => {
            "--ignore-stopped-guests".to_owned()
        }
        PlanGoal::Spec(_) | PlanGoal::LastApplied | PlanGoal::Revert | PlanGoal::Salvage(_) => {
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

/// Returns a problem if a guest has the whole GPU, or is waiting for it. The caller is planning a
/// layout other than passthrough.
pub fn passthrough_guest(
    input: &PlannerInput<'_>,
    devices: &KnownDevices<'_>,
    partitions_gpu: bool,
) -> Option<Problem> {
    let gpu = input.gpu;
    let baseline = &devices.baseline;
    let refs = [DeviceRef::Pci(gpu.address)];
    let usage = if gpu.is_passed_through() || baseline.passthrough {
        input.usage.of_passthrough_gpu(gpu)
    } else if partitions_gpu
        && !baseline.vfs
        && baseline.vgpus.is_empty()
        && baseline.mig_instances.is_empty()
    {
        // With managed='yes', libvirt takes a whole GPU from its driver when the guest starts.
        input.usage.of_function(&refs, &gpu.nodes)
    } else {
        return None;
    };
    usage.is_busy(input.ignore_stopped).then(|| {
        in_use(
            &format!("GPU {}", gpu.address),
            None,
            "leave passthrough",
            &usage,
        )
    })
}

fn why_recreated(
    index: usize,
    arrangement: &DeviceArrangement,
    input: &PlannerInput<'_>,
    devices: &KnownDevices<'_>,
) -> &'static str {
    let known = &devices.vgpus[index];
    let gpu = input.gpu;
    let layout = &arrangement.layout;
    let was_mixed = if known.is_live() {
        gpu.mixed_size
    } else {
        devices.baseline.mixed_size
    };
    match known.instance_indexes.len() {
        _ if arrangement.wipes_gpu && known.is_live() => "the GPU has to be torn down",
        2.. => {
            "the driver does not say which MIG instance it sits on, and one that it may sit on has to go"
        }
        1 => "its MIG instance is in the way",
        0 if was_mixed != layout.mixed_size => "mixed-size mode can change only on an empty GPU",
        0 if layout.scheduler.is_some() && layout.scheduler != devices.baseline.scheduler => {
            "the scheduler can change only on an empty GPU"
        }
        0 if layout.mixed_size => "its part of the framebuffer is in the way",
        0 => "the scheduler can change only on an empty GPU",
    }
}

fn in_use(device: &str, vgpu: Option<DeviceRef>, change: &str, usage: &DeviceUse) -> Problem {
    let running = comma_separated(usage.guests.iter().filter(|guest| guest.running));
    let uncertainty = usage.busy_reason.clone();
    let (code, who, remedy) = if !running.is_empty() {
        let remedy = format!("migrate or delete {running}, or leave the GPU as it is");
        (
            ProblemCode::DeviceHeld,
            format!("guest {running} is running on it"),
            remedy,
        )
    } else if usage.is_running() {
        let who = uncertainty.unwrap_or_else(|| match usage.holders.as_slice() {
            [] => "the driver says that a guest is running on it".to_owned(),
            holders => format!("it is held by {}", comma_separated(holders)),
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
            uncertainty.unwrap_or_default(),
            unknown.remedy(),
        )
    } else {
        (
            ProblemCode::DeviceSettling,
            uncertainty.unwrap_or_default(),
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
