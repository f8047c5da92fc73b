//! What happens on the simulated host besides vgpuctl: guests, other processes, reboots.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, PciAddress, Problem, ProblemCode};
use vgpuctl_core::paths::Root;
use vgpuctl_host::files;

use crate::setup::VARIANT_DRIVER;
use crate::state::{SimGuest, SimProcess, SimState, Work, bad, own_driver};
use crate::{NamedIn, Sim};

/// How long the driver stays busy with a vGPU after its guest has stopped.
const COOLING: Duration = Duration::from_secs(2);

fn refused(message: String, remedy: &str) -> Problem {
    Problem::failed(ProblemCode::Sim, message, remedy)
}

impl SimState {
    /// What a guest would see of a device: its parent and type. `None` if it could not start on it.
    pub fn describe(&self, device: DeviceRef) -> Option<String> {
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

    /// A VF's address also stands for the mdev on it.
    fn usable(&mut self, device: DeviceRef) -> Result<(DeviceRef, String), Problem> {
        let device = self
            .find_vgpu(device)
            .map_or(device, |(address, vgpu)| self.ref_of(address, vgpu));
        let seen = self.describe(device).ok_or_else(|| {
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
        Ok((device, seen))
    }

    pub fn start_process(&mut self, mut process: SimProcess) -> Result<(), Problem> {
        if process.guest.is_none()
            && self
                .processes
                .iter()
                .any(|other| other.name == process.name)
        {
            return Err(bad(
                format!("there is already a process {:?}", process.name),
                "choose another name",
            ));
        }
        process.holds = process
            .holds
            .iter()
            .map(|device| Ok(self.usable(*device)?.0))
            .collect::<Result<_, Problem>>()?;
        if let Some(address) = process
            .client_of
            .filter(|address| !self.gpus.contains_key(address))
        {
            return Err(bad(
                format!("there is no GPU {address}"),
                "`vgpuctl status` lists them",
            ));
        }
        if let Some(address) = process
            .renders_on
            .filter(|address| self.drm_nodes(*address).is_empty())
        {
            return Err(bad(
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
        // Above the kernel's highest pid, so that it is never taken for a real one.
        let pid = self
            .processes
            .iter()
            .map(|other| other.pid)
            .max()
            .unwrap_or(5_000_000)
            + 1;
        self.processes.push(SimProcess { pid, ..process });
    }

    pub fn stop_processes(&mut self, doomed: impl Fn(&SimProcess) -> bool) -> bool {
        let held = self
            .processes
            .iter()
            .filter(|process| doomed(process))
            .flat_map(|process| &process.holds);
        let groups: Vec<u32> = held.filter_map(|device| self.group_of(*device)).collect();
        let vgpus = self.gpus.values_mut().flat_map(|gpu| &mut gpu.vgpus);
        vgpus
            .filter(|vgpu| groups.contains(&vgpu.group))
            .for_each(|vgpu| vgpu.cooling = COOLING);
        let before = self.processes.len();
        self.processes.retain(|process| !doomed(process));
        self.release_slots();
        self.processes.len() < before
    }

    pub fn is_guest_running(&self, name: &str) -> bool {
        self.processes
            .iter()
            .any(|process| process.guest.as_deref() == Some(name))
    }

    pub fn start_guest(
        &mut self,
        root: &Root,
        name: &str,
        devices: &[DeviceRef],
    ) -> Result<(), Problem> {
        self.start_guest_named_in(root, name, devices, None)
    }

    /// With no devices or no `named_in`, a guest that exists keeps what it had.
    pub fn start_guest_named_in(
        &mut self,
        root: &Root,
        name: &str,
        devices: &[DeviceRef],
        named_in: Option<NamedIn>,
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
            return Err(bad(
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
                return Err(bad(
                    format!("there is no guest {name}"),
                    "give a new guest its device with --vgpu",
                ));
            }
            ([], Some(guest)) => guest.devices.iter().map(|(device, _)| *device).collect(),
            _ => devices.to_vec(),
        };
        let devices = wanted
            .into_iter()
            .map(|device| self.usable(device))
            .collect::<Result<Vec<_>, _>>()?;
        let holds = devices.iter().map(|(device, _)| *device).collect();
        self.start_process(SimProcess {
            name: "qemu-system-x86".into(),
            guest: Some(name.to_owned()),
            holds,
            ..SimProcess::default()
        })?;
        self.guests.insert(
            name.to_owned(),
            SimGuest {
                uuid: Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()),
                devices,
                named_in,
            },
        );
        self.write_domain(root, name)
    }

    pub fn load_guest(&mut self, name: &str, work: Work) -> Result<(), Problem> {
        let own = self
            .processes
            .iter()
            .filter(|process| process.guest.as_deref() == Some(name));
        own.flat_map(|process| &process.holds)
            .try_for_each(|device| self.check_partition(*device))?;
        let process = self
            .processes
            .iter_mut()
            .find(|process| process.guest.as_deref() == Some(name));
        let process =
            process.ok_or_else(|| bad(format!("no guest {name} is running"), "start it first"))?;
        process.work = Some(work);
        Ok(())
    }

    pub fn stop_guest(&mut self, root: &Root, name: &str) -> Result<(), Problem> {
        self.require_mounted()?;
        if !self.guests.contains_key(name) {
            return Err(bad(
                format!("there is no guest {name}"),
                "`vgpuctl status` lists them",
            ));
        }
        self.stop_processes(|process| process.guest.as_deref() == Some(name));
        self.write_domain(root, name)
    }

    pub fn delete_guest(&mut self, root: &Root, name: &str) -> Result<(), Problem> {
        self.stop_guest(root, name)?;
        self.guests.remove(name);
        self.write_domain(root, name)
    }

    pub fn reload_driver(&mut self) -> Result<(), Problem> {
        let on_nvidia = self
            .gpus
            .iter()
            .filter(|(_, gpu)| self.card(gpu).id.is_nvidia());
        if let Some((address, _)) = on_nvidia
            .into_iter()
            .find(|(address, gpu)| self.is_open(**address) || gpu.hung.is_some())
        {
            return Err(refused(
                format!("the nvidia module is in use on {address}"),
                "stop its guests and processes first, or reboot",
            ));
        }
        self.lose_driver_state();
        self.note("reload the driver".into());
        Ok(())
    }

    fn power_cycle(&mut self) {
        self.processes
            .retain(|process| process.unit.is_some() && !process.is_mps());
        self.nodes.clear();
        self.node_reloads.clear();
        self.variant_loaded = false;
        self.processes
            .iter_mut()
            .for_each(|process| process.stopped = false);
        self.open_groups.clear();
        self.kernel_log.clear();
        (self.vfio_pci_loaded, self.driver_in, self.types_in) =
            (false, Duration::ZERO, Duration::ZERO);
        for gpu in self.gpus.values_mut() {
            (gpu.driver, gpu.driver_override, gpu.hung) =
                (Some(own_driver(&self.cards[&gpu.card]).into()), None, None);
            gpu.vgpus.clear();
            gpu.breakage = None;
            gpu.recovery_action = 0;
        }
        if self.wrong_driver {
            self.types_in = Duration::MAX;
        }
        self.lose_driver_state();
        self.reloads = 0;
        self.note("reboot".into());
    }
}

impl Sim {
    /// Guests stay defined, and are not started again.
    pub fn reboot(&self) -> Result<(), Problem> {
        let run = self.0.root.path("/run");
        self.change(|state| state.mount_guests(&self.0.root))??;
        let steady_time = self.steady_time();
        let reboot = |state: &mut SimState| {
            clear(&run)?;
            state.power_cycle();
            state.clock.note_boot(steady_time);
            Ok(())
        };
        self.change(reboot)?
            .map_err(|error| files::cannot_write(&run, &error))
    }

    /// Takes the card at `from` out, and puts it in at `to`, or another model in its place. The host reboots.
    pub fn refit(
        &self,
        from: PciAddress,
        model: Option<&str>,
        to: Option<PciAddress>,
    ) -> Result<(), Problem> {
        self.change(|state| {
            let mut trial = state.clone();
            trial.note(format!("{from}: refit"));
            match (trial.gpus.remove(&from), model, to) {
                (_, Some(model), _) => trial.add_gpu(model, from)?,
                (None, ..) => {
                    return Err(bad(
                        format!("there is no GPU {from}"),
                        "`vgpuctl status` lists them",
                    ));
                }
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

/// Spares sockets and locks, since a daemon on the simulated host lives on.
fn clear(dir: &Path) -> io::Result<()> {
    for path in files::list(dir)? {
        if path.is_dir() && !path.is_symlink() {
            clear(&path)?;
        } else if path
            .extension()
            .is_none_or(|extension| extension != "sock" && extension != "lock")
        {
            fs::remove_file(&path)?;
        }
    }
    Ok(())
}
