//! All that acts on the host besides the daemon, between its runs and in the middle of them.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use clap::ValueEnum;
use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, PciAddress};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::disk::{DiskCall, WATCHER};
use vgpuctl_host::files;
use vgpuctl_sim::{GuestDeviceNaming, InjectedFault, SimHost, SimProcess, SimState, SimWorkload};

use super::disk::Disk;
use super::story::{Blow, BootTrouble, Deed, Moment, Surprise, Trouble};

pub struct Outside {
    root: HostRoot,
    gpus: Vec<PciAddress>,
    pub disk: Disk,
    pub ambushes: Vec<(Moment, Surprise)>,
    /// How long the simulator's log was at the last call.
    logged: usize,
    /// What has struck in this run.
    pub surprises: Vec<Surprise>,
    /// For names and UUIDs.
    count: u32,
    pub made_by_nova: BTreeSet<DeviceRef>,
    /// Nova's newest mdev, until the daemon's next step. A guest takes longer than that to start on it.
    too_new: Option<DeviceRef>,
    /// The GPU of each guest.
    pub guests: BTreeMap<String, usize>,
    /// The guests whose device vgpuctl has had the chance to learn of, and must therefore keep for them.
    pub promised: BTreeSet<String>,
    /// The devices that a guest or a holder has taken since the promises were last checked, with their GPUs.
    pub taken: Vec<(usize, DeviceRef)>,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Outside>>);

impl Shared {
    pub fn new(root: &HostRoot, gpus: Vec<PciAddress>) -> Self {
        for dir in [
            "/etc/libvirt/qemu",
            "/run/libvirt/qemu",
            "/var/lib/libvirt/qemu/save",
            "/etc/pve/qemu-server",
        ] {
            std::fs::create_dir_all(root.path(dir)).unwrap();
        }
        Self(Arc::new(Mutex::new(Outside {
            root: root.clone(),
            gpus,
            disk: Disk::new(root.dir()),
            ambushes: Vec::new(),
            logged: 0,
            surprises: Vec::new(),
            count: 0,
            made_by_nova: BTreeSet::new(),
            too_new: None,
            guests: BTreeMap::new(),
            promised: BTreeSet::new(),
            taken: Vec::new(),
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Outside> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An ambush can come at any call that `work` makes to the host or its disk, and may end it there.
    pub fn ambush(&self, sim: &SimHost, work: impl FnOnce()) {
        self.lie_in_wait(sim);
        let ended = catch_unwind(AssertUnwindSafe(work));
        self.stand_down(sim);
        if let Err(panic) = ended
            && panic.downcast_ref() != Some(&"killed")
        {
            resume_unwind(panic);
        }
    }

    fn lie_in_wait(&self, sim: &SimHost) {
        let mut outside = self.lock();
        (outside.logged, outside.surprises) = (sim.view(|state| state.log.len()), Vec::new());
        let (at_seam, at_disk, own_sim) = (self.clone(), self.clone(), sim.clone());
        sim.set_call_hook(Some(Box::new(move |state| {
            at_seam.lock().is_fatal(state, false)
        })));
        WATCHER.set(Some(Box::new(move |call| at_disk.pass(&own_sim, call))));
    }

    fn pass(&self, sim: &SimHost, call: DiskCall<'_>) -> std::io::Result<()> {
        let (DiskCall::MakeDir(path)
        | DiskCall::Write(path, _)
        | DiskCall::Sync(path)
        | DiskCall::Rename(path, _)
        | DiskCall::Remove(path)) = call;
        // The platforms' files are written in the middle of an ambush, and are their own to keep safe.
        if path.iter().any(|name| name == "libvirt" || name == "pve") {
            return Ok(());
        }
        if sim
            .change(|state| self.lock().is_fatal(state, true))
            .unwrap()
        {
            resume_unwind(Box::new("killed"));
        }
        self.lock().disk.call(call)
    }

    fn stand_down(&self, sim: &SimHost) {
        sim.set_call_hook(None);
        WATCHER.set(None);
        self.lock().too_new = None;
    }
}

impl Outside {
    /// Springs the ambushes whose moment this is, and says whether the daemon dies here.
    fn is_fatal(&mut self, state: &mut SimState, on_disk: bool) -> bool {
        let changes = state.log.len() - self.logged;
        self.too_new = self.too_new.filter(|_| changes == 0);
        let mut sprung = Vec::new();
        self.ambushes.retain_mut(|(moment, surprise)| {
            moment.changes = moment.changes.saturating_sub(changes);
            if moment.changes > 0 || moment.on_disk != on_disk {
                return true;
            }
            let later = moment.calls.checked_sub(1).map(|left| moment.calls = left);
            sprung.extend(later.is_none().then_some(*surprise));
            later.is_some()
        });
        for surprise in &sprung {
            state.log.push(format!("* {surprise:?}"));
            if let Surprise::Outsider(deed) = surprise {
                self.too_new = self.perform(*deed, state).or(self.too_new);
            }
        }
        self.logged = state.log.len();
        self.surprises.extend(&sprung);
        sprung
            .iter()
            .any(|surprise| matches!(surprise, Surprise::Blow(_)))
    }

    /// Says whether nothing is about to strike, and every disk has room.
    pub fn is_quiet(&self) -> bool {
        self.ambushes.is_empty() && self.disk.full.is_empty()
    }

    pub fn blow(&self) -> Option<Blow> {
        self.surprises.iter().find_map(|surprise| match surprise {
            Surprise::Blow(blow) => Some(*blow),
            Surprise::Outsider(_) => None,
        })
    }

    fn device(&self, state: &SimState, gpu: usize, pick: usize) -> Option<DeviceRef> {
        let devices = state.assignable_devices(self.gpus[gpu]);
        let device = *devices.iter().rev().nth(pick.checked_rem(devices.len())?)?;
        (Some(device) != self.too_new && state.gpus[&self.gpus[gpu]].hung.is_none())
            .then_some(device)
    }

    pub fn guest(&self, pick: usize) -> Option<String> {
        self.guests
            .keys()
            .nth(pick.checked_rem(self.guests.len())?)
            .cloned()
    }

    /// Gives the mdev, if it made one.
    pub fn perform(&mut self, deed: Deed, state: &mut SimState) -> Option<DeviceRef> {
        self.count += 1;
        state.mount_guests(&self.root).unwrap();
        match deed {
            Deed::NewGuest { gpu, pick } => {
                let (device, name) = (
                    self.device(state, gpu, pick)?,
                    format!("guest-{}", self.count),
                );
                let is_claimed = state
                    .guests
                    .values()
                    .any(|guest| guest.devices[0].0 == device);
                if is_claimed {
                    return None;
                }
                let ways = GuestDeviceNaming::value_variants();
                let named_in = ways[self.count as usize % ways.len()];
                state
                    .start_guest_named_in(&self.root, &name, &[device], Some(named_in))
                    .ok()?;
                state.log.push(format!(
                    "* {name} starts on {device}, named in {named_in:?}"
                ));
                self.note_taken(state, gpu, device);
                self.promised
                    .extend((!self.made_by_nova.contains(&device)).then(|| name.clone()));
                self.guests.insert(name, gpu);
            }
            Deed::HiddenHolder { gpu, pick } => {
                let (device, name) = (
                    self.device(state, gpu, pick)?,
                    format!("holder-{gpu}-{}", self.count),
                );
                let holder = SimProcess {
                    name,
                    holds: vec![device],
                    closed_group: true,
                    ..SimProcess::default()
                };
                state.start_process(holder).ok()?;
                state.log.push(format!("* a process opens {device}"));
                self.note_taken(state, gpu, device);
            }
            Deed::StartGuest(pick) => {
                let name = self.guest(pick)?;
                let (device, was) = state.guests[&name].devices[0].clone();
                state.describe_device(device).filter(|is| *is == was)?;
                state.start_guest(&self.root, &name, &[]).ok()?;
            }
            Deed::StopGuest(pick) => state.stop_guest(&self.root, &self.guest(pick)?).unwrap(),
            Deed::SnapshotGuest(pick) => state
                .snapshot_guest(&self.root, &self.guest(pick)?)
                .unwrap(),
            Deed::DeleteGuest(pick) => self.delete_guest(state, &self.guest(pick)?),
            Deed::Evacuate { gpu } => {
                for (name, _) in self.guests.clone().iter().filter(|(_, own)| **own == gpu) {
                    self.delete_guest(state, name);
                }
                let (holders, address) = (format!("holder-{gpu}"), Some(self.gpus[gpu]));
                state.stop_processes(|p| {
                    p.name.starts_with(&holders) || p.cuda && p.client_of == address
                });
            }
            Deed::NovaCreates { gpu, pick } => {
                let device = state.create_mdev_as_nova(
                    self.gpus[gpu],
                    pick,
                    Uuid::from_u128(self.count.into()),
                )?;
                state
                    .log
                    .last_mut()?
                    .insert_str(0, &format!("* Nova makes {device}, "));
                self.made_by_nova.insert(device);

                return Some(device);
            }
            Deed::RemoveVgpu { gpu, pick } => {
                let device = self.device(state, gpu, pick)?;
                state
                    .remove_vgpu_as_operator(device)
                    .then(|| state.log.last_mut())??
                    .insert_str(0, "* ");
            }
            Deed::NewContainer {
                pick,
                works,
                bypasses,
            } => {
                let paths = files::list(&self.root.path("/run/cdi")).ok()?;
                let name_in = |path: &PathBuf| {
                    Some(
                        path.to_str()?
                            .split_once("/vgpuctl.io-share_")?
                            .1
                            .strip_suffix(".json")?
                            .to_owned(),
                    )
                };
                let mut shares: Vec<String> = paths.iter().filter_map(name_in).collect();
                shares.sort();
                let share = shares.get(pick.checked_rem(shares.len())?)?;
                let work = works.then_some(SimWorkload {
                    percent: 10,
                    framebuffer_mib: 1,
                    licensed: true,
                });
                let (name, device) = (
                    format!("{share}.{}", self.count),
                    format!("vgpuctl.io/share={share}"),
                );
                state
                    .start_container(&self.root, &name, &device, work, bypasses)
                    .ok()?;
                state.log.push(format!("* container {name} starts"));
            }
            Deed::EndContainer(pick) => {
                let at = pick.checked_rem(state.containers().count())?;
                let name = state.containers().nth(at)?.1.name.clone();
                state.stop_processes(|process| process.name == name);
                state.log.push(format!("* container {name} ends"));
            }
            Deed::DestroyInstance { gpu, pick } => {
                state.destroy_instance_as_operator(self.gpus[gpu], pick)?
            }
            Deed::BreakMps => state.break_mps(),
            Deed::ReloadDriver => {
                // An operator must stop the containers first, even those that would not keep the module loaded.
                state.containers().next().is_none().then_some(())?;
                state.reload_driver().ok()?;
            }
            Deed::FillDisk(volume) => self.disk.full.push(volume),
        }
        None
    }

    pub fn inject(&self, trouble: Trouble, state: &mut SimState) {
        match trouble {
            Trouble::Driver {
                effect,
                operation,
                gpu,
                after,
                times,
            } => {
                state.faults.push(InjectedFault {
                    effect,
                    operation,
                    gpu: Some(self.gpus[gpu]),
                    after,
                    times,
                });
            }
            Trouble::Strand(runs) => state.stranding_runs = runs,
            Trouble::WedgeVf { gpu, vf } => {
                let gpu_state = state.gpus.get_mut(&self.gpus[gpu]).unwrap();
                let is_awaited = self.guests.values().any(|own| *own == gpu);
                if !is_awaited && gpu_state.vgpus.iter().all(|vgpu| vgpu.vf != Some(vf)) {
                    gpu_state
                        .vfs
                        .iter_mut()
                        .for_each(|vfs| _ = vfs.wedged.insert(vf));
                }
            }
            Trouble::NvmlClient { gpu } => {
                let client_of = Some(self.gpus[gpu]);
                _ = state.start_process(SimProcess {
                    name: "monitor".into(),
                    client_of,
                    ..SimProcess::default()
                });
            }
            Trouble::NoNvml => state.nvml_broken = true,
            Trouble::NoManager => state.manager_down = true,
            Trouble::NoSriov => state.sriov_off = true,
        }
    }

    /// An mdev of Nova's may be standing where another guest's device was, and then only one of them can stay.
    fn note_taken(&mut self, state: &SimState, gpu: usize, device: DeviceRef) {
        self.taken.push((gpu, device));
        if self.made_by_nova.contains(&device) {
            let is_there = |name: &String| {
                state
                    .describe_device(state.guests[name].devices[0].0)
                    .is_some()
            };
            self.promised
                .retain(|name| self.guests[name] != gpu || is_there(name));
        }
    }

    pub fn delete_guest(&mut self, state: &mut SimState, name: &str) {
        state.mount_guests(&self.root).unwrap();
        state.delete_guest(&self.root, name).unwrap();
        state.log.push(format!("* {name} is deleted"));
        self.guests.remove(name);
        self.promised.remove(name);
    }
}

impl BootTrouble {
    pub fn inject(self, state: &mut SimState, root: &HostRoot) {
        match self {
            Self::LateMount => state.unmount_guests(root).unwrap(),
            Self::LateDriver { seconds } => state.delay_driver(Duration::from_secs(seconds)),
            Self::LateTypes { seconds } => state.types_in = Duration::from_secs(seconds),
            Self::WrongDriver => (state.types_in, state.wrong_driver) = (Duration::MAX, true),
            Self::Nouveau => state.swap_driver("nvidia", "nouveau"),
            Self::NoIommu => state.iommu = false,
        }
    }
}
