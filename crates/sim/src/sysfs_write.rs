//! What a write to the simulated `/sys` or `/proc` does.

use nix::errno::Errno;
use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, PciAddress};

use crate::driver::{Outcome, refuse};
use crate::faults::Stop;
use crate::state::{SimState, own_driver};
use crate::sysfs::parts;
use crate::{DriverOperation, Sim};

/// As the kernel reads a number of any base: `0x10` and `020` are 16.
fn any_base(text: &str) -> Result<u64, Errno> {
    let text = text.strip_suffix('\n').unwrap_or(text).to_ascii_lowercase();
    let text = text.strip_prefix('+').unwrap_or(&text);
    let (digits, base) = match text.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None => (text, if text.starts_with('0') { 8 } else { 10 }),
    };
    u64::from_str_radix(digits, base)
        .ok()
        .filter(|_| !digits.starts_with('+'))
        .ok_or(Errno::EINVAL)
}

impl Sim {
    /// The file is known to exist, and its path has no link in it.
    pub(super) fn write_node(&self, path: &str, text: &str) -> Result<(), Errno> {
        let function = |name: &str| {
            let function: PciAddress = name
                .trim_end_matches('\n')
                .parse()
                .map_err(|_| Errno::ENODEV)?;
            self.view(|state| state.locate(function).map(|(gpu, ..)| (gpu, function)))
                .ok_or(Errno::ENODEV)
        };
        let mdev = |name: &str| name.parse().map(DeviceRef::Mdev).map_err(|_| Errno::ENOENT);
        let number = || {
            text.strip_suffix('\n')
                .unwrap_or(text)
                .parse::<u32>()
                .map_err(|_| Errno::EINVAL)
        };
        let outcome = match parts(path)[..] {
            ["sys", "bus", "pci", "devices", name, ref rest @ ..] => {
                let (gpu, parent) = function(name)?;
                match *rest {
                    ["mdev_supported_types", dir, "create"] => {
                        // The kernel reads 36 bytes, and does not look at a 37th.
                        let uuid = text
                            .get(..36)
                            .filter(|_| text.len() <= 37)
                            .and_then(|uuid| Uuid::try_parse(uuid).ok())
                            .ok_or(Errno::EINVAL)?;
                        self.act(gpu, DriverOperation::CreateVgpu, |state| {
                            state.create_vgpu(parent, dir, Some(uuid))
                        })
                    }
                    [_, "remove"] if any_base(text)? == 0 => Ok(()),
                    [uuid, "remove"] => mdev(uuid).map(|device| {
                        self.act(gpu, DriverOperation::RemoveVgpu, |state| {
                            state.remove_vgpu(device)
                        })
                    })?,
                    ["nvidia", "current_vgpu_type"] => match number()? {
                        0 => self.act(gpu, DriverOperation::RemoveVgpu, |state| {
                            state.clear_type(parent)
                        }),
                        id => self.act(gpu, DriverOperation::CreateVgpu, |state| {
                            state.set_type(parent, id)
                        }),
                    },
                    ["nvidia", "vgpu_params"] => {
                        self.act(gpu, DriverOperation::SetParams, |state| {
                            state.set_params(DeviceRef::Pci(parent), text)
                        })
                    }
                    [uuid, "nvidia", "vgpu_params"] => mdev(uuid).map(|device| {
                        self.act(gpu, DriverOperation::SetParams, |state| {
                            state.set_params(device, text)
                        })
                    })?,
                    ["driver_override"] if gpu == parent => {
                        self.act(gpu, DriverOperation::Bind, |state| {
                            let name = Some(text.trim_end_matches('\n').to_owned())
                                .filter(|name| !name.is_empty());
                            state
                                .gpus
                                .get_mut(&gpu)
                                .into_iter()
                                .for_each(|gpu| gpu.driver_override.clone_from(&name));
                            Ok(())
                        })
                    }
                    ["sriov_numvfs"] => {
                        let count = u16::try_from(any_base(text)?).map_err(|_| Errno::EINVAL)?;
                        self.view(|state| state.write_numvfs(gpu, count))
                    }
                    _ => refuse(Errno::EACCES),
                }
            }
            ["sys", "bus", "pci", "drivers", driver, "bind"] => {
                let (gpu, function) = function(text)?;
                self.act(gpu, DriverOperation::Bind, |state| {
                    state.bind(function, Some(driver))
                })
            }
            ["sys", "bus", "pci", "drivers_probe"] => function(text).map(|(gpu, function)| {
                self.act(gpu, DriverOperation::Bind, |state| {
                    state.bind(function, None)
                })
            })?,
            ["sys", "bus", "pci", "drivers", driver, "unbind"] => {
                let (gpu, function) = function(text)?;
                let clients = self.lock().nvml_clients;
                self.act(gpu, DriverOperation::Unbind, |state| {
                    match state.locate(function) {
                        Some((_, found, vf)) if found.driver_of(vf) != Some(driver) => {
                            refuse(Errno::ENODEV)
                        }
                        Some((_, _, None)) if clients > 0 && driver == "nvidia" => Err(Stop::Hung),
                        Some((_, _, None)) => state.unbind(gpu),
                        _ => state.wedge(function),
                    }
                })
            }
            ["proc", "driver", "nvidia", "gpus", name, "unbindLock"] => {
                let ((gpu, _), wanted, clients) =
                    (function(name)?, number()? != 0, self.lock().nvml_clients);
                // A refusal gives no error.
                self.act(gpu, DriverOperation::Unbind, |state| {
                    let granted = wanted
                        && clients == 0
                        && !state.is_open(gpu)
                        && !state.is_fabric_manager_running();
                    state
                        .gpus
                        .get_mut(&gpu)
                        .into_iter()
                        .for_each(|gpu| gpu.unbind_locked = granted);
                    Ok(())
                })
            }
            _ => refuse(Errno::EACCES),
        };
        match outcome {
            Ok(()) | Err(Stop::Ignored) => Ok(()),
            Err(Stop::Refused(errno)) => Err(errno),
            Err(Stop::Failed) => Err(Errno::EIO),
            Err(Stop::Hung) => Err(Errno::ETIMEDOUT),
        }
    }
}

impl SimState {
    fn set_type(&mut self, vf: PciAddress, number: u32) -> Outcome {
        if self.find_vgpu(DeviceRef::Pci(vf)).is_some() {
            return refuse(Errno::EPERM);
        }
        let dir = self
            .locate(vf)
            .and_then(|(_, gpu, _)| self.card(gpu).type_by_number(number))
            .map(|kind| kind.dir.clone());
        dir.map_or(refuse(Errno::EINVAL), |dir| {
            self.create_vgpu(vf, &dir, None)
        })
    }

    fn clear_type(&mut self, vf: PciAddress) -> Outcome {
        match self.find_vgpu(DeviceRef::Pci(vf)) {
            Some((_, vgpu)) if vgpu.cooling.is_zero() => self.remove_vgpu(DeviceRef::Pci(vf)),
            _ => Ok(()),
        }
    }

    fn set_params(&mut self, device: DeviceRef, text: &str) -> Outcome {
        let Some((address, vgpu)) = self.find_vgpu(device) else {
            return refuse(Errno::ENXIO);
        };
        if self.holder(device).is_some() {
            return refuse(Errno::EPERM);
        }
        let mut params = text.to_owned();
        params.pop();
        let (group, params) = (vgpu.group, params.trim().to_owned());
        self.note(format!(
            "{address}: set the parameters of {device} to {params:?}"
        ));
        let vgpus = self
            .gpus
            .get_mut(&address)
            .into_iter()
            .flat_map(|gpu| &mut gpu.vgpus);
        vgpus
            .filter(|vgpu| vgpu.group == group)
            .for_each(|vgpu| vgpu.params.clone_from(&params));
        Ok(())
    }

    /// NVIDIA's driver has no `sriov_configure`, so only a write that changes nothing succeeds.
    fn write_numvfs(&self, address: PciAddress, count: u16) -> Outcome {
        let Some(gpu) = self.gpus.get(&address) else {
            return refuse(Errno::ENODEV);
        };
        let total = self.card(gpu).total_vfs;
        match count {
            _ if count > total => refuse(Errno::ERANGE),
            _ if count == gpu.vfs.as_ref().map_or(0, |_| total) => Ok(()),
            _ => refuse(Errno::ENOENT),
        }
    }

    /// `None` lets the kernel choose.
    fn bind(&mut self, address: PciAddress, driver: Option<&str>) -> Outcome {
        let Some((_, gpu, vf)) = self.locate(address) else {
            return refuse(Errno::ENODEV);
        };
        if vf.is_some() {
            return match driver {
                None => Ok(()),
                Some(_) if driver == gpu.driver_of(vf) => refuse(Errno::EBUSY),
                Some(_) => refuse(Errno::ENODEV),
            };
        }
        let matching = gpu
            .driver_override
            .as_deref()
            .unwrap_or(own_driver(self.card(gpu)))
            .to_owned();
        match (&gpu.driver, driver) {
            (_, Some(driver)) if driver != matching => return refuse(Errno::ENODEV),
            (Some(_), Some(_)) => return refuse(Errno::EBUSY),
            (Some(_), None) => return Ok(()),
            (None, _) if !self.has_driver(&matching) => return Ok(()),
            (None, _) if matching.contains("vfio") && (gpu.vfs.is_some() || !self.iommu) => {
                return refuse(Errno::EINVAL);
            }
            (None, _) => {}
        }
        self.note(format!("{address}: bind to {matching}"));
        self.gpus
            .get_mut(&address)
            .into_iter()
            .for_each(|gpu| gpu.driver = Some(matching.clone()));
        Ok(())
    }

    /// A VF that has been unbound is of no use until the GPU's VFs are cycled.
    fn wedge(&mut self, function: PciAddress) -> Outcome {
        let Some((address, _, Some(vf))) = self.locate(function) else {
            return refuse(Errno::ENODEV);
        };
        if let Some((_, vgpu)) = self.find_vgpu(DeviceRef::Pci(function)) {
            self.remove_vgpu(self.ref_of(address, vgpu))?;
        }
        self.gpus
            .get_mut(&address)
            .into_iter()
            .flat_map(|gpu| &mut gpu.vfs)
            .for_each(|vfs| _ = vfs.wedged.insert(vf));
        Ok(())
    }
}
