//! Captures a host as a simulated one.

use std::path::Path;
use std::time::Duration;

use strum::VariantArray;
use vgpuctl_core::model::{
    DeviceRef, HostDeviceUsers, MigProfile, ObservedGpu, Problem, ProblemCode, TypeCatalogue,
    VgpuInterface, VgpuSchedulerPolicy,
};
use vgpuctl_core::paths::{self, HostRoot};
use vgpuctl_host::{Host, files};

use crate::cards::{SimCardModel, SimMigProfile, SimVgpuType};
use crate::state::{
    DriverBranch, SimComputeInstance, SimDriverInterface, SimGuest, SimMigInstance, SimProcess,
    SimSriovState, SimState, SimVgpu,
};
use crate::{GuestDeviceNaming, SimHost, nvml};

const COPIED_DIRS: [&str; 3] = ["/etc/vgpuctl", "/etc/mdevctl.d", paths::STATE_DIR];
const MAX_COPIED_BYTES: u64 = 4 << 20;

/// Gives a simulated host with the same kind of driver, and no GPU yet.
fn with_same_driver(host: &Host, gpus: &[ObservedGpu]) -> SimState {
    let version = host
        .kernel
        .read("/proc/driver/nvidia/version")
        .unwrap_or_default();
    let major = version
        .split_whitespace()
        .find_map(|word| word.split_once('.')?.0.parse::<u32>().ok());
    let is_vgpu_host = |gpu: &&ObservedGpu| gpu.id.is_nvidia() && gpu.has_vgpu_driver();
    let vgpu_hosts = || gpus.iter().filter(is_vgpu_host);
    let flavour = if vgpu_hosts().any(|gpu| gpu.interface == VgpuInterface::Vfio) {
        SimDriverInterface::Vfio
    } else if vgpu_hosts().next().is_some() {
        SimDriverInterface::Mdev
    } else {
        SimDriverInterface::Compute
    };
    let branch = match major {
        Some(..550) => DriverBranch::R535,
        Some(550..570) => DriverBranch::R550,
        Some(570..580) => DriverBranch::R570,
        Some(580..) | None => DriverBranch::R580,
    };
    SimState::new(flavour, branch)
}

/// Captures one card in `dir`, with nothing that tells whose it is: no host name, serial number, UUID, user or file.
pub fn capture_card_alone(host: &Host, gpu: &ObservedGpu, dir: &Path) -> Result<(), Problem> {
    let mut state = with_same_driver(host, std::slice::from_ref(gpu));
    let unnamed = ObservedGpu {
        serial: None,
        vgpus: Vec::new(),
        vfs: Vec::new(),
        ..gpu.clone()
    };
    capture_gpu(&mut state, &unnamed)?;
    SimHost::create(dir, state).map(drop)
}

/// Captures a host in `dir`, and returns a warning for each file that could not be copied. Only the
/// name and the devices of each domain are taken, since the rest can hold passwords.
pub fn snapshot(
    host: &Host,
    gpus: &[ObservedGpu],
    usage: &HostDeviceUsers,
    dir: &Path,
) -> Result<Vec<Problem>, Problem> {
    let mut state = with_same_driver(host, gpus);
    state.hostname = host.hostname();
    for gpu in gpus {
        capture_gpu(&mut state, gpu)?;
    }
    capture_users(&mut state, gpus, usage);
    state.release_slots();
    let root = HostRoot::new(dir);
    let mut warnings = Vec::new();
    let sim = SimHost::create(dir, state)?;
    sim.view(|state| {
        state
            .guests
            .keys()
            .try_for_each(|name| state.write_guest_files(&root, name))
    })?;
    for dir in COPIED_DIRS {
        copy_config_files(&host.root.path(dir), &root.path(dir), 2, &mut warnings);
    }
    Ok(warnings)
}

/// Copies config, definitions and layouts, but no script, key or database that lies beside them.
fn copy_config_files(from: &Path, to: &Path, depth: u32, warnings: &mut Vec<Problem>) {
    let wanted = from
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("toml") || extension == "json")
        || files::name_as::<uuid::Uuid>(from).is_some();
    // The record of claim sources is about directories of the real host.
    let wanted = wanted && !from.ends_with("vgpuctl/claims.json");
    // The first run makes the copies anew.
    if from.ends_with("vgpuctl/copies.v1") {
        return;
    }
    let copied = match (from.is_dir(), depth.checked_sub(1)) {
        (true, Some(depth)) => files::list(from).map(|paths| {
            for path in paths {
                if let Some(name) = path.file_name() {
                    copy_config_files(&path, &to.join(name), depth, warnings);
                }
            }
        }),
        (false, _) if wanted => {
            files::read(from, MAX_COPIED_BYTES).and_then(|bytes| files::replace(to, &bytes))
        }
        _ => Ok(()),
    };
    if let Err(error) = copied {
        warnings.push(Problem::warning(
            ProblemCode::SnapshotIncomplete,
            format!("cannot copy {}: {error}", from.display()),
            "run as root",
        ));
    }
}

fn capture_card(gpu: &ObservedGpu, catalogue: &TypeCatalogue) -> SimCardModel {
    let memory_mib = catalogue.memory_mib.unwrap_or(1024);
    let mut profiles: Vec<SimMigProfile> = Vec::new();
    for profile in &catalogue.profiles {
        let Some(index) = profile_indexes(profile)
            .into_iter()
            .find(|index| profiles.iter().all(|other| other.index != *index))
        else {
            continue;
        };
        profiles.push(SimMigProfile {
            index,
            id: profile.id,
            slices: profile.name.slices,
            max: profile.max_instances,
            size: profile.placements.first().map_or(1, |span| span.size),
            starts: profile.placements.iter().map(|span| span.start).collect(),
            memory_mib: profile.memory_mib,
        });
    }
    let types = (1..)
        .zip(&catalogue.types)
        .map(|(position, vgpu_type)| SimVgpuType {
            dir: vgpu_type.id.to_string(),
            number: vgpu_type.id.nvidia_number().unwrap_or(position),
            name: vgpu_type.name.clone(),
            framebuffer_mib: vgpu_type.framebuffer_mib.unwrap_or(0),
            max: vgpu_type
                .max_instances
                .unwrap_or(
                    u32::try_from(gpu.vgpus.len()).unwrap_or(1)
                        + gpu.available.get(&vgpu_type.id).unwrap_or(&0),
                )
                .max(1),
            profile: vgpu_type.backing.and_then(|backing| backing.profile_id),
            per_instance: vgpu_type.backing.map_or(1, |backing| backing.per_instance),
            slot_size: vgpu_type.slots.first().map_or(0, |slot| slot.size),
            slots: vgpu_type.slots.iter().map(|slot| slot.start).collect(),
        });
    SimCardModel {
        name: gpu.model.clone().unwrap_or_else(|| gpu.id.to_string()),
        id: gpu.id,
        subsystem_id: gpu.subsystem_id,
        memory_mib,
        total_vfs: gpu.total_vfs,
        vf_offset: gpu.vf_routing.0,
        vf_stride: gpu.vf_routing.1,
        sriov: catalogue.sriov,
        mixes_series: catalogue.mixes_series,
        mixes_sizes: catalogue.mixes_sizes,
        // Ampere's MIG cards are the GA100s.
        keeps_mig_mode: (0x2080..0x2100).contains(&gpu.id.device),
        profiles,
        types: types.collect(),
    }
}

/// Returns the NVML profile indexes that give a profile of this name.
fn profile_indexes(profile: &MigProfile) -> Vec<u32> {
    let by_slices: &[(u32, u32)] = match profile.name.suffix {
        "+me" => &[(1, 7), (2, 8)],
        "+gfx" => &[(1, 10), (2, 11), (4, 12), (3, 17)],
        "-me" => &[(1, 13), (2, 14)],
        "+me.all" => &[(1, 15), (2, 16)],
        _ => &[
            (1, 0),
            (1, 9),
            (2, 1),
            (3, 2),
            (4, 3),
            (7, 4),
            (8, 5),
            (6, 6),
        ],
    };
    by_slices
        .iter()
        .filter(|(slices, _)| *slices == profile.name.slices)
        .map(|(_, index)| *index)
        .collect()
}

fn capture_gpu(state: &mut SimState, gpu: &ObservedGpu) -> Result<(), Problem> {
    let catalogue = gpu.catalogue.clone().unwrap_or_default();
    let mut card = capture_card(gpu, &catalogue);
    if card.is_xe() {
        card.types.clear();
    }
    state.add_card(&gpu.address.to_string(), card.clone(), gpu.address)?;
    if card.is_xe() && !gpu.is_passed_through() {
        state.capture_xe(gpu);
        return Ok(());
    }
    let mut instances = Vec::new();
    for live in &gpu.mig_instances {
        let span = live.instance.span;
        let profile = catalogue
            .profile(&live.instance.profile)
            .map_or(0, |profile| profile.id);
        let mut instance = SimMigInstance {
            id: nvml::instance_id(&card, span),
            profile,
            start: span.start,
            size: span.size,
            compute: Vec::new(),
        };
        for slices in &live.instance.compute {
            let start = instance.compute.iter().map(|compute| compute.slices).sum();
            let profile = (0..8)
                .rev()
                .filter_map(|index| nvml::compute_profile(&card, &instance, index).ok())
                .find(|(profile, _)| profile.slices == *slices);
            if let Some((profile, _)) = profile {
                instance.compute.push(SimComputeInstance {
                    id: start,
                    profile: profile.id,
                    start,
                    slices: *slices,
                });
            }
        }
        instances.push(instance);
    }
    let first_mdev_group = state.free_mdev_group();
    let gpu_group = state
        .gpus
        .get(&gpu.address)
        .map_or(0, |sim_gpu| sim_gpu.group);
    let mut vgpus: Vec<SimVgpu> = Vec::new();
    let mut typed_vgpus: Vec<_> = gpu
        .vgpus
        .iter()
        .filter_map(|live| Some((live, card.type_by_dir(live.type_id.as_str())?)))
        .collect();
    // Where the driver does not say which instance a vGPU has, it gets one that is left over.
    typed_vgpus.sort_by_key(|(live, _)| live.start.is_none());
    for (group, (live, vgpu_type)) in (first_mdev_group..).zip(typed_vgpus) {
        let has_room = |id: u32| {
            vgpus
                .iter()
                .filter(|other| other.instance == Some(id))
                .count()
                < vgpu_type.per_instance as usize
        };
        let is_its_instance = |instance: &&SimMigInstance| {
            Some(instance.profile) == vgpu_type.profile
                && live
                    .start
                    .map_or(has_room(instance.id), |start| start == instance.start)
        };
        vgpus.push(SimVgpu {
            vf: live.vf.map(|vf| vf.0),
            uuid: live.uuid,
            kind: vgpu_type.dir.clone(),
            group: if live.uuid.is_some() {
                group
            } else {
                gpu_group + 1 + live.vf.map_or(0, |vf| u32::from(vf.0))
            },
            instance: instances
                .iter()
                .find(is_its_instance)
                .map(|instance| instance.id),
            slot: if gpu.mixed_size { live.start } else { None },
            params: live.params.clone().unwrap_or_default().to_string(),
            cooling: Duration::ZERO,
        });
    }
    state.vfio_pci_loaded |= gpu.is_passed_through();
    let Some(sim_gpu) = state.gpus.get_mut(&gpu.address) else {
        return Ok(());
    };
    if let Some(serial) = &gpu.serial {
        sim_gpu.serial.clone_from(serial);
    }
    sim_gpu.recovery_action = gpu.recovery_action.unwrap_or(0);
    sim_gpu.nvlink = gpu.nvlink == Some(true);
    sim_gpu.persistence_mode = gpu.persistence_mode == Some(true);
    if gpu.is_passed_through() {
        sim_gpu.driver_override.clone_from(&gpu.driver);
    }
    if gpu.id.is_nvidia() || gpu.is_passed_through() {
        sim_gpu.driver.clone_from(&gpu.driver);
    }
    let wedged = gpu
        .vfs
        .iter()
        .filter(|vf| !vf.ready)
        .map(|vf| vf.index.0)
        .collect();
    sim_gpu.vfs = (!gpu.vfs.is_empty()).then_some(SimSriovState {
        bound_in: Some(Duration::ZERO),
        too_early: false,
        wedged,
    });
    sim_gpu.mig_mode = gpu.mig_mode;
    sim_gpu.mig_pending = gpu.mig_mode != gpu.mig_change_pending;
    sim_gpu.mixed_size = gpu.mixed_size;
    sim_gpu.instances = instances;
    sim_gpu.vgpus = vgpus;
    if let Some(scheduler) = gpu.scheduler {
        let number = (1..)
            .zip(VgpuSchedulerPolicy::VARIANTS.iter().copied())
            .find(|(_, policy)| *policy == scheduler.policy)
            .map_or(1, |(number, _)| number);
        sim_gpu.scheduler = (
            number,
            scheduler
                .time_slice_ms
                .map(|ms| ms.saturating_mul(1_000_000)),
        );
    }
    Ok(())
}

fn capture_users(state: &mut SimState, gpus: &[ObservedGpu], usage: &HostDeviceUsers) {
    for domain in usage
        .claims
        .all()
        .iter()
        .filter(|claim| claim.is_needed_to_start())
    {
        let devices: Vec<_> = domain
            .devices
            .iter()
            .map(|device| (*device, state.describe_device(*device).unwrap_or_default()))
            .collect();
        let name = domain.guest.name.replace('/', "_");
        let guest = state.guests.entry(name).or_insert(SimGuest {
            uuid: domain.guest.uuid.unwrap_or_default(),
            devices: Vec::new(),
            named_in: GuestDeviceNaming::Hostdev,
            in_nova: None,
        });
        let new: Vec<_> = devices
            .into_iter()
            .filter(|device| !guest.devices.contains(device))
            .collect();
        guest.devices.extend(new);
    }
    let mut processes: Vec<SimProcess> = Vec::new();
    for gpu in gpus {
        let vgpus = gpu
            .vgpus
            .iter()
            .map(|live| (live.device_ref(), &live.nodes, live.active));
        for (device, nodes, active) in
            vgpus.chain([(DeviceRef::Pci(gpu.address), &gpu.nodes, false)])
        {
            let device_use = usage.of_device(&[device], nodes, active);
            if device_use.is_running() {
                let guest = device_use
                    .guests
                    .iter()
                    .find(|guest| guest.running)
                    .map(|guest| guest.name.replace('/', "_"));
                let name = device_use
                    .holders
                    .first()
                    .map_or("qemu-system-x86", |holder| &holder.name)
                    .to_owned();
                processes.push(SimProcess {
                    name,
                    guest,
                    holds: vec![device],
                    ..SimProcess::default()
                });
            }
        }
        if !gpu.vgpus.is_empty() {
            continue;
        }
        for process in &gpu.processes {
            let start = gpu
                .mig_instances
                .iter()
                .find(|live| live.processes.contains(process))
                .map(|live| live.instance.span.start);
            let instance = state
                .gpus
                .get(&gpu.address)
                .and_then(|sim_gpu| {
                    sim_gpu
                        .instances
                        .iter()
                        .find(|instance| Some(instance.start) == start)
                })
                .map(|instance| instance.id);
            processes.push(SimProcess {
                name: process.name.clone(),
                client_of: Some(gpu.address),
                cuda: true,
                instance,
                ..SimProcess::default()
            });
        }
    }
    state.processes = (5_000_001..)
        .zip(processes)
        .map(|(pid, process)| SimProcess { pid, ..process })
        .collect();
}
