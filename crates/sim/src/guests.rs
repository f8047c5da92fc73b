//! What happens on the simulated host besides vgpuctl: guests, other processes, reboots.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, PciAddress, Problem};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::files;

use crate::setup::VARIANT_DRIVER;
use crate::state::{
    SimGuest, SimProcess, SimState, SimWorkload, default_driver, invalid, not_found, refused,
};
use crate::{GuestDeviceNaming, SimHost};

/// The driver stays busy with a vGPU for this long after its guest has stopped.
const BUSY_AFTER_STOP: Duration = Duration::from_secs(2);

impl SimProcess {
    fn is_guest(&self, name: &str) -> bool {
        self.guest.as_deref() == Some(name)
    }
}

impl SimState {
    /// Describes what a guest would see of a device: its parent and type. The result is `None` if a
    /// guest could not start on it.
    pub fn describe_device(&self, device: DeviceRef) -> Option<String> {
        let Some((address, vgpu)) = self.find_vgpu(device) else {
            return self.group_of(device).map(|_| "the whole GPU".to_owned());
        };
        let has_instance = vgpu.instance.is_none_or(|id| {
            self.gpus[&address]
                .instances
                .iter()
                .any(|instance| instance.id == id)
        });
        has_instance.then(|| format!("{} on {}", vgpu.kind, self.parent_of(address, vgpu)))
    }

    /// Checks that a process could open a device, and returns its name and description. A VF's
    /// address also stands for the mdev on it.
    fn require_usable(&mut self, device: DeviceRef) -> Result<(DeviceRef, String), Problem> {
        let device = self
            .find_vgpu(device)
            .map_or(device, |(address, vgpu)| self.device_ref(address, vgpu));
        let description = self.describe_device(device).ok_or_else(|| {
            refused(
                format!("there is no vGPU {device}"),
                "`vgpuctl status` lists them",
            )
        })?;
        if self
            .find_vgpu(device)
            .is_some_and(|(address, _)| self.gpus[&address].breakage.is_some())
        {
            return Err(refused(
                format!("the GPU of {device} has failed"),
                "`vgpuctl status` has the remedy",
            ));
        }
        if self
            .group_of(device)
            .is_some_and(|group| self.is_group_busy(group))
        {
            return Err(refused(
                format!("{device} is busy: something else has it open"),
                "use another vGPU, or stop its holder",
            ));
        }
        if let DeviceRef::Pci(address) = device
            && self.setup.needs_variant.contains(&address)
            && self
                .gpus
                .get(&address)
                .is_some_and(|gpu| gpu.driver.as_deref() != Some(VARIANT_DRIVER))
        {
            return Err(refused(
                format!("the guest finds no memory on {device}"),
                "bind it to its variant driver",
            ));
        }
        Ok((device, description))
    }

    pub fn start_process(&mut self, mut process: SimProcess) -> Result<(), Problem> {
        if process.guest.is_none()
            && self
                .processes
                .iter()
                .any(|other| other.name == process.name)
        {
            return Err(invalid(
                format!("there is already a process {:?}", process.name),
                "choose another name",
            ));
        }
        for device in &mut process.holds {
            *device = self.require_usable(*device)?.0;
        }
        if let Some(address) = process.client_of
            && !self.gpus.contains_key(&address)
        {
            return Err(not_found("GPU", address));
        }
        if let Some(address) = process.renders_on
            && self.drm_nodes(address).is_empty()
        {
            return Err(invalid(
                format!("{address} has no node in /dev/dri"),
                "run `sim set nvidia-drm loaded`",
            ));
        }
        if let Some(device) = process
            .holds
            .iter()
            .find(|device| !self.take_slot(**device))
        {
            self.release_slots();
            let message = format!("the driver finds no free framebuffer slot for {device}");
            return Err(refused(message, "stop the guest that is in its way"));
        }
        self.spawn(process);
        Ok(())
    }

    pub(super) fn spawn(&mut self, process: SimProcess) {
        // The pid is above the kernel's highest, so that it is never taken for a real one.
        let pid = self
            .processes
            .iter()
            .map(|other| other.pid)
            .max()
            .unwrap_or(5_000_000)
            + 1;
        self.processes.push(SimProcess { pid, ..process });
    }

    pub fn stop_processes(&mut self, should_stop: impl Fn(&SimProcess) -> bool) -> bool {
        let held = self
            .processes
            .iter()
            .filter(|process| should_stop(process))
            .flat_map(|process| &process.holds);
        let groups: Vec<u32> = held.filter_map(|device| self.group_of(*device)).collect();
        for vgpu in self.gpus.values_mut().flat_map(|gpu| &mut gpu.vgpus) {
            if groups.contains(&vgpu.group) {
                vgpu.cooling = BUSY_AFTER_STOP;
            }
        }
        let before = self.processes.len();
        self.processes.retain(|process| !should_stop(process));
        self.release_slots();
        self.processes.len() < before
    }

    pub fn is_guest_running(&self, name: &str) -> bool {
        self.processes.iter().any(|process| process.is_guest(name))
    }

    pub fn start_guest(
        &mut self,
        root: &HostRoot,
        name: &str,
        devices: &[DeviceRef],
    ) -> Result<(), Problem> {
        self.start_guest_named_in(root, name, devices, None)
    }

    /// Starts a guest. An existing guest keeps its devices if `devices` is empty, and its way of
    /// naming them if `named_in` is `None`.
    pub fn start_guest_named_in(
        &mut self,
        root: &HostRoot,
        name: &str,
        devices: &[DeviceRef],
        named_in: Option<GuestDeviceNaming>,
    ) -> Result<(), Problem> {
        self.require_mounted()?;
        let named_in = named_in
            .or_else(|| Some(self.guests.get(name)?.named_in))
            .unwrap_or_default();
        if name.is_empty()
            || name.len() > 200
            || name.contains(['/', '\0'])
            || name.contains(|c: char| c.is_control() && c != '\n')
        {
            return Err(invalid(
                format!("{name:?} is not a name that libvirt takes"),
                "use 1 to 200 bytes of text with no slash",
            ));
        }
        if self.is_guest_running(name) {
            return Err(refused(
                format!("guest {name} is already running"),
                "stop it first",
            ));
        }
        let wanted: Vec<DeviceRef> = match (devices, self.guests.get(name)) {
            ([], None) => {
                return Err(invalid(
                    format!("there is no guest {name}"),
                    "give a new guest its device with --vgpu",
                ));
            }
            ([], Some(guest)) => guest.devices.iter().map(|(device, _)| *device).collect(),
            _ => devices.to_vec(),
        };
        let devices = wanted
            .into_iter()
            .map(|device| self.require_usable(device))
            .collect::<Result<Vec<_>, _>>()?;
        let holds = devices.iter().map(|(device, _)| *device).collect();
        self.start_process(SimProcess {
            name: "qemu-system-x86".into(),
            guest: Some(name.to_owned()),
            holds,
            ..SimProcess::default()
        })?;
        let in_nova = self
            .guests
            .get(name)
            .and_then(|guest| guest.in_nova.clone());
        self.guests.insert(
            name.to_owned(),
            SimGuest {
                in_nova,
                uuid: Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()),
                devices,
                named_in,
            },
        );
        self.write_guest_files(root, name)
    }

    /// Makes a guest an instance of Nova's, as its domain's metadata says.
    pub fn give_guest_to_nova(
        &mut self,
        root: &HostRoot,
        name: &str,
        instance: &str,
        project: &str,
    ) -> Result<(), Problem> {
        if [instance, project]
            .iter()
            .any(|text| text.len() > 255 || text.contains(char::is_control))
        {
            return Err(invalid(
                "that is not a name that Nova takes",
                "use one line of at most 255 bytes",
            ));
        }
        let guest = self
            .guests
            .get_mut(name)
            .ok_or_else(|| not_found("guest", name))?;
        guest.in_nova = Some((instance.to_owned(), project.to_owned()));
        self.write_guest_files(root, name)
    }

    pub fn set_guest_workload(&mut self, name: &str, work: SimWorkload) -> Result<(), Problem> {
        let processes = self
            .processes
            .iter()
            .filter(|process| process.is_guest(name));
        for device in processes.flat_map(|process| &process.holds) {
            self.check_partition(*device)?;
        }
        let process = self
            .processes
            .iter_mut()
            .find(|process| process.is_guest(name));
        let process = process
            .ok_or_else(|| invalid(format!("no guest {name} is running"), "start it first"))?;
        process.work = Some(work);
        Ok(())
    }

    pub fn stop_guest(&mut self, root: &HostRoot, name: &str) -> Result<(), Problem> {
        self.require_mounted()?;
        if !self.guests.contains_key(name) {
            return Err(not_found("guest", name));
        }
        self.stop_processes(|process| process.is_guest(name));
        self.write_guest_files(root, name)
    }

    pub fn delete_guest(&mut self, root: &HostRoot, name: &str) -> Result<(), Problem> {
        self.stop_guest(root, name)?;
        self.guests.remove(name);
        self.write_guest_files(root, name)
    }

    pub fn reload_driver(&mut self) -> Result<(), Problem> {
        let mut nvidia_gpus = self
            .gpus
            .iter()
            .filter(|(_, gpu)| self.card(gpu).id.is_nvidia());
        if let Some((address, _)) =
            nvidia_gpus.find(|(address, gpu)| self.is_open(**address) || gpu.hung.is_some())
        {
            return Err(refused(
                format!("the nvidia module is in use on {address}"),
                "stop its guests and processes first, or reboot",
            ));
        }
        self.lose_driver_state();
        self.log_change("reload the driver".into());
        Ok(())
    }

    fn power_cycle(&mut self) {
        self.processes
            .retain(|process| process.unit.is_some() && !process.is_mps());
        self.nodes.clear();
        self.node_reloads.clear();
        self.variant_loaded = false;
        for process in &mut self.processes {
            process.stopped = false;
        }
        self.open_groups.clear();
        self.kernel_log.clear();
        self.vfio_pci_loaded = false;
        self.driver_in = Duration::ZERO;
        self.types_in = Duration::ZERO;
        for gpu in self.gpus.values_mut() {
            gpu.driver = Some(default_driver(&self.cards[&gpu.card]).into());
            gpu.driver_override = None;
            gpu.hung = None;
            gpu.vgpus.clear();
            gpu.vfs = None;
            gpu.xe = Default::default();
            gpu.breakage = None;
            gpu.recovery_action = 0;
        }
        if self.wrong_driver {
            self.types_in = Duration::MAX;
        }
        self.lose_driver_state();
        self.reloads = 0;
        self.log_change("reboot".into());
    }
}

impl SimHost {
    /// Reboots the host. Guests stay defined, and are not started again.
    pub fn reboot(&self) -> Result<(), Problem> {
        let run = self.0.root.path("/run");
        self.change(|state| state.mount_guests(&self.0.root))??;
        let steady_time = self.steady_time();
        let reboot = |state: &mut SimState| {
            clear_run_dir(&run)?;
            state.power_cycle();
            state.clock.note_boot(steady_time);
            Ok(())
        };
        self.change(reboot)?.map_err(files::write_problem(&run))
    }

    /// Takes the card at `from` out, and puts it in at `to`, or another model in its place. The host reboots.
    pub fn replace_card(
        &self,
        from: PciAddress,
        model: Option<&str>,
        to: Option<PciAddress>,
    ) -> Result<(), Problem> {
        self.change(|state| {
            let mut trial = state.clone();
            trial.log_change(format!("{from}: refit"));
            match (trial.gpus.remove(&from), model, to) {
                (_, Some(model), _) => trial.add_gpu(model, from)?,
                (None, ..) => return Err(not_found("GPU", from)),
                (Some(gpu), None, Some(to)) => {
                    trial.add_card(&gpu.card, trial.card(&gpu).clone(), to)?;
                    trial.gpus.insert(to, gpu);
                }
                (Some(_), None, None) => {}
            }
            *state = trial;
            Ok(())
        })??;
        self.reboot()
    }
}

/// Deletes the files under `dir` but for sockets and locks, since a daemon on the simulated host
/// lives on.
fn clear_run_dir(dir: &Path) -> io::Result<()> {
    for path in files::list(dir)? {
        if path.is_dir() && !path.is_symlink() {
            clear_run_dir(&path)?;
        } else if path
            .extension()
            .is_none_or(|extension| extension != "sock" && extension != "lock")
        {
            fs::remove_file(&path)?;
        }
    }
    Ok(())
}
