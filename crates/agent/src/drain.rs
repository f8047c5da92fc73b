//! Lists what has to leave a GPU, each with the command that moves it.

use vgpuctl_api::gpu::{DrainStatus, GpuUser};
use vgpuctl_core::config::{Config, NovaSettings};
use vgpuctl_core::model::{
    DeviceRef, DeviceUse, DeviceUseState, GpuState, Guest, HostProcess, PciAddress, Problem,
    ProblemCode, RequestState, comma_separated,
};
use vgpuctl_core::plan::observation_problem;
use vgpuctl_host::Host;
use vgpuctl_host::guest_moves::GuestOnGpu;

use crate::pool::{Partition, PoolState};
use crate::reconcile::{self, GpuReconcileReport, ReconcileReport};

fn guest_user(on_gpu: &GuestOnGpu<'_>, nova: &NovaSettings, gpu: PciAddress) -> GpuUser {
    let guest = on_gpu.guest;
    GpuUser {
        kind: "guest".into(),
        name: guest.to_string(),
        detail: if guest.running { "running" } else { "shut off" }.into(),
        command: on_gpu.move_command(nova, gpu),
    }
}

/// The process's unit is only named, since stopping one such as slurmd would end other GPUs' work too.
fn process_user(host: &Host, process: &HostProcess) -> GpuUser {
    let unit = vgpuctl_host::unit_of(host, process).map(|unit| format!(", in {unit}"));
    GpuUser {
        kind: "process".into(),
        name: process.name.clone(),
        detail: format!("pid {}{}", process.pid, unit.unwrap_or_default()),
        command: Some(format!("kill {}", process.pid)),
    }
}

/// Takes the guests out of the list that releasing a partition's request stops, and gives them.
fn take_stopped_guests<'a>(
    guests: &mut Vec<GuestOnGpu<'a>>,
    partition: &Partition,
    state: &PoolState,
    config: &Config,
) -> Vec<&'a Guest> {
    let request = partition.request.and_then(|id| state.requests.get(&id));
    let has_stop = config
        .pools
        .iter()
        .any(|pool| pool.name == partition.pool && !pool.stop.is_empty());
    if !has_stop || request.is_none_or(|request| request.phase == RequestState::Overdue) {
        return Vec::new();
    }
    let is_held = |device: &DeviceRef| {
        partition
            .devices
            .iter()
            .any(|held| held.device_ref() == *device)
    };
    let stopped = guests.extract_if(.., |on_gpu| on_gpu.devices.iter().all(is_held));
    stopped.map(|on_gpu| on_gpu.guest).collect()
}

fn partition_users(
    partition: &Partition,
    guests: &[&Guest],
    state: &PoolState,
    gpu: PciAddress,
) -> Vec<GpuUser> {
    let owner = &partition.owner.name;
    let mut users = Vec::new();
    let is_on_gpu = |index: usize| {
        partition
            .devices
            .get(index)
            .is_some_and(|device| device.gpu == gpu)
    };
    for claim in partition
        .claims
        .iter()
        .filter(|claim| is_on_gpu(claim.device_index))
    {
        let kubectl = format!("kubectl --namespace {}", claim.identity.namespace);
        let name = &claim.identity.name;
        let pods = format!(
            "{kubectl} get resourceclaim {name} -o jsonpath='{{.status.reservedFor[*].name}}'"
        );
        users.push(GpuUser {
            kind: "claim".into(),
            name: claim.identity.to_string(),
            detail: "of a pod".into(),
            command: Some(format!("{kubectl} delete pod $({pods})")),
        });
    }
    if let Some(request) = partition.request.and_then(|id| state.requests.get(&id)) {
        let end = request
            .expires()
            .map(|end| format!(", expires {end}"))
            .unwrap_or_default();
        let guests = if guests.is_empty() {
            String::new()
        } else {
            format!(", with the guest {}", comma_separated(guests))
        };
        users.push(GpuUser {
            kind: "request".into(),
            name: request.id.to_string(),
            detail: format!("of {owner}, {}{guests}{end}", request.phase),
            command: Some(format!("vgpuctl request release {}", request.id)),
        });
    } else if users.is_empty() {
        users.push(GpuUser {
            kind: partition.noun().into(),
            name: partition.name.to_string(),
            detail: format!("of {owner}"),
            command: Some(format!(
                "vgpuctl {} remove {}",
                partition.noun(),
                partition.name
            )),
        });
    }
    users
}

/// Gives the use of each of a GPU's devices, and of each that its layout has and the GPU lacks.
fn device_uses(
    gpu_report: &GpuReconcileReport,
    report: &ReconcileReport,
) -> Vec<(DeviceRef, DeviceUse)> {
    let users = &report.observed.usage;
    let mut uses: Vec<_> = gpu_report
        .vgpus()
        .map(|(live, usage)| (live.device_ref(), usage.clone()))
        .collect();
    let gpu = gpu_report.observed.gpu.as_ref();
    let whole = DeviceRef::Pci(gpu_report.pci_address);
    let nodes = gpu.map(|gpu| gpu.nodes.clone()).unwrap_or_default();
    uses.push((whole, users.of_function(&[whole], &nodes)));
    let absent = gpu_report
        .observed
        .baseline
        .vgpus
        .iter()
        .flat_map(|vgpu| vgpu.refs());
    let of_vfs = gpu
        .iter()
        .flat_map(|gpu| &gpu.vfs)
        .map(|vf| DeviceRef::Pci(vf.address));
    for device in absent.chain(of_vfs) {
        if users.is_named(device) && uses.iter().all(|(known, _)| *known != device) {
            uses.push((device, users.of_function(&[device], &Default::default())));
        }
    }
    uses
}

/// Says why the users of a GPU may be more than can be named.
fn doubts(
    gpu_report: &GpuReconcileReport,
    report: &ReconcileReport,
    uses: &[(DeviceRef, DeviceUse)],
) -> Vec<Problem> {
    let users = &report.observed.usage;
    let address = gpu_report.pci_address;
    let doubt = |cause: &dyn std::fmt::Display, remedy: String| {
        Problem::blocked(
            ProblemCode::NotDrained,
            format!("{address} may have more users: {cause}"),
            remedy,
        )
    };
    let mut doubts: Vec<Problem> = users
        .claims
        .unknown
        .iter()
        .map(|unknown| doubt(unknown, unknown.remedy()))
        .collect();
    let is_unnamed = |usage: &DeviceUse| {
        matches!(usage.kind, DeviceUseState::Held | DeviceUseState::Unknown)
            && usage.guests.is_empty()
            && usage.holders.is_empty()
    };
    let gpu = gpu_report.observed.gpu.as_ref();
    if report.observed.paused
        || gpu_report.hangs()
        || gpu.is_none() && gpu_report.state != GpuState::Missing
    {
        doubts.push(doubt(
            &"it cannot be observed",
            "see `vgpuctl status`".into(),
        ));
    } else if let Some(problem) = gpu.and_then(observation_problem) {
        doubts.push(doubt(&problem.message, problem.remedy.clone()));
    } else if uses.iter().any(|(_, usage)| is_unnamed(usage)) {
        doubts.push(doubt(
            &"a process that cannot be seen may hold a device",
            "run this as root, outside any container".into(),
        ));
    }
    doubts
}

/// Warns of each booking that still has room on the GPU.
fn booking_warnings(state: &PoolState, address: PciAddress) -> impl Iterator<Item = Problem> {
    let on_gpu = state
        .requests
        .bookings()
        .filter(move |request| request.booked.iter().any(|device| device.gpu == address));
    on_gpu.map(move |request| {
        let start = request.scheduling.start_at.unwrap_or_default();
        Problem::warning(
            ProblemCode::BookingAtRisk,
            format!("request {} of {} is booked on {address} from {start}", request.id, request.owner.name),
            "it moves if another GPU has room; otherwise uncordon this one by then, or tell its owner",
        )
    })
}

/// `report` may be older than the cordon, and the GPU is then not drained yet.
pub fn drain_status(
    host: &Host,
    config: &Config,
    gpu_report: &GpuReconcileReport,
    report: &ReconcileReport,
    state: &PoolState,
) -> Result<DrainStatus, Problem> {
    let address = gpu_report.pci_address;
    let uses = device_uses(gpu_report, report);
    let mut guests: Vec<GuestOnGpu<'_>> = Vec::new();
    let mut processes: Vec<&HostProcess> = Vec::new();
    for (device, usage) in &uses {
        for guest in &usage.guests {
            match guests
                .iter_mut()
                .find(|known| known.guest.name == guest.name)
            {
                Some(known) => {
                    known.devices.push(*device);
                    known.is_only_saved &= usage.is_only_in_save_images;
                }
                None => guests.push(GuestOnGpu {
                    guest,
                    devices: vec![*device],
                    is_only_saved: usage.is_only_in_save_images,
                }),
            }
        }
        if usage.guests.is_empty() {
            processes.extend(&usage.holders);
        }
    }
    if let Some(gpu) = gpu_report
        .observed
        .gpu
        .as_ref()
        .filter(|gpu| gpu.cuda.is_some())
    {
        processes.extend(
            gpu.processes
                .iter()
                .chain(gpu.mig_instances.iter().flat_map(|live| &live.processes)),
        );
    }
    processes.sort_by_key(|process| process.pid);
    processes.dedup_by_key(|process| process.pid);

    let mut users = Vec::new();
    for partition in state.partitions.values() {
        if partition.devices.iter().any(|device| device.gpu == address) {
            let stopped = take_stopped_guests(&mut guests, partition, state, config);
            users.extend(partition_users(partition, &stopped, state, address));
        }
    }
    let nova = config.settings.nova.clone().unwrap_or_default();
    users.extend(
        guests
            .iter()
            .map(|on_gpu| guest_user(on_gpu, &nova, address)),
    );
    users.extend(
        processes
            .into_iter()
            .map(|process| process_user(host, process)),
    );
    let mut problems = doubts(gpu_report, report, &uses);
    let cordoned = reconcile::cordoned(host)?.contains(&address);
    let is_empty = users.is_empty() && problems.is_empty();
    problems.extend(booking_warnings(state, address));
    if is_empty
        && let Some(client) =
            vgpuctl_host::find_driver_client(host, address, &config.settings.host.stop_units)
    {
        problems.push(Problem::warning(
            ProblemCode::NotDrained,
            format!("{client} has {address} open"),
            "stop it before you reset the GPU or change its driver",
        ));
    }
    Ok(DrainStatus {
        pci_address: address,
        cordoned,
        drained: is_empty && cordoned && report.observed.cordoned.contains(&address),
        users,
        to_do: Vec::new(),
        problems,
    })
}
