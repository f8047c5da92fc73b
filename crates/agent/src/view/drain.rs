//! Lists what has to leave a GPU, each with the command that moves it.

use vgpuctl_api::gpu::{DrainStatus, GpuUser};
use vgpuctl_core::config::{NovaRelease, NovaSettings};
use vgpuctl_core::model::{
    DeviceRef, DeviceUse, DeviceUseState, Guest, GuestPlatform, HostProcess, PciAddress, Problem,
    ProblemCode,
};

use crate::pool::{Partition, PoolState};
use crate::reconcile::{GpuReconcileReport, ReconcileReport};

/// Nova has migrated running guests with mdevs since this release.
const FIRST_MDEV_LIVE_MIGRATION: NovaRelease = NovaRelease(29);

fn quoted(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into_owned()
}

fn nova_command(guest: &Guest, devices: &[DeviceRef], nova: &NovaSettings) -> Option<String> {
    let uuid = guest.uuid?;
    let moves_live = |device: &DeviceRef| match device {
        DeviceRef::Mdev(_) => nova
            .release
            .is_some_and(|release| release >= FIRST_MDEV_LIVE_MIGRATION),
        DeviceRef::Pci(_) => nova.live_migratable,
    };
    Some(if guest.running && devices.iter().all(moves_live) {
        format!("openstack server migrate --live-migration --wait {uuid}")
    } else {
        format!(
            "openstack server migrate --wait {uuid} && openstack server migration confirm {uuid}"
        )
    })
}

/// A guest that is shut off still claims its devices, so they are taken out of its definition too.
fn libvirt_command(guest: &Guest, devices: &[DeviceRef]) -> String {
    let domain = guest.uuid.map_or_else(|| quoted(&guest.name), String::from);
    let mut commands = Vec::from_iter(guest.running.then(|| format!("virsh shutdown {domain}")));
    for device in devices {
        commands.push(format!(
            "vgpuctl hostdev {device} | virsh detach-device --config {domain} /dev/stdin"
        ));
    }
    commands.join(" && ")
}

fn guest_user(
    guest: &Guest,
    devices: &[DeviceRef],
    nova: &NovaSettings,
    is_whole_gpu: bool,
) -> GpuUser {
    let command = match &guest.platform {
        Some(GuestPlatform::Nova { .. }) if is_whole_gpu => nova_command(
            &Guest {
                running: false,
                ..guest.clone()
            },
            devices,
            nova,
        ),
        Some(GuestPlatform::Nova { .. }) => nova_command(guest, devices, nova),
        Some(GuestPlatform::Libvirt) => Some(libvirt_command(guest, devices)),
        Some(GuestPlatform::Proxmox { vmid }) if guest.running => Some(format!(
            "qm shutdown {vmid} && qm migrate {vmid} OTHER-NODE"
        )),
        Some(GuestPlatform::Proxmox { vmid }) => Some(format!("qm migrate {vmid} OTHER-NODE")),
        None => None,
    };
    GpuUser {
        kind: "guest".into(),
        name: guest.to_string(),
        detail: if guest.running { "running" } else { "shut off" }.into(),
        command,
    }
}

fn process_user(process: &HostProcess) -> GpuUser {
    GpuUser {
        kind: "process".into(),
        name: process.name.clone(),
        detail: format!("pid {}", process.pid),
        command: Some(format!("kill {}", process.pid)),
    }
}

fn partition_users(partition: &Partition, state: &PoolState, gpu: PciAddress) -> Vec<GpuUser> {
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
        users.push(GpuUser {
            kind: "request".into(),
            name: request.id.to_string(),
            detail: format!("of {owner}, {}{end}", request.phase),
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
    if report.observed.paused || gpu_report.hangs() {
        doubts.push(doubt(
            &"it cannot be observed",
            "see `vgpuctl status`".into(),
        ));
    } else if uses.iter().any(|(_, usage)| is_unnamed(usage)) {
        doubts.push(doubt(
            &"a process that cannot be seen may hold a device",
            "run this as root, outside any container".into(),
        ));
    }
    doubts
}

pub fn drain_status(
    gpu_report: &GpuReconcileReport,
    report: &ReconcileReport,
    state: &PoolState,
    nova: &NovaSettings,
) -> DrainStatus {
    let address = gpu_report.pci_address;
    let uses = device_uses(gpu_report, report);
    let mut guests: Vec<(&Guest, Vec<DeviceRef>)> = Vec::new();
    let mut processes: Vec<&HostProcess> = Vec::new();
    for (device, usage) in &uses {
        for guest in &usage.guests {
            match guests
                .iter_mut()
                .find(|(known, _)| known.name == guest.name)
            {
                Some((_, devices)) => devices.push(*device),
                None => guests.push((guest, vec![*device])),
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
            users.extend(partition_users(partition, state, address));
        }
    }
    for (guest, devices) in guests {
        users.push(guest_user(
            guest,
            &devices,
            nova,
            devices.contains(&DeviceRef::Pci(address)),
        ));
    }
    users.extend(processes.into_iter().map(process_user));
    let problems = doubts(gpu_report, report, &uses);
    let cordoned = report.observed.cordoned.contains(&address);
    DrainStatus {
        pci_address: address,
        cordoned,
        drained: cordoned && users.is_empty() && problems.is_empty(),
        users,
        problems,
    }
}
