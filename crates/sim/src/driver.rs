//! The rules by which the simulated driver makes and removes vGPUs, and the judge of what it removed.

use std::time::Duration;

use nix::errno::Errno;
use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, PciAddress};

use crate::cards::SimVgpuType;
use crate::faults::Stop;
use crate::state::{DriverBranch, DriverInterface, SimGpu, SimState, SimVgpu, own_driver};

pub(super) type Outcome = Result<(), Stop<Errno>>;

pub(super) fn refuse<T>(errno: Errno) -> Result<T, Stop<Errno>> {
    Err(Stop::Refused(errno))
}

impl SimState {
    /// How a function offers vGPUs at this moment, if it does.
    pub(super) fn offers(&self, gpu: &SimGpu, vf: Option<u16>) -> Option<DriverInterface> {
        let card = self.card(gpu);
        if !card.id.is_nvidia() {
            return (gpu.driver.as_deref() == Some(own_driver(card)) && !card.types.is_empty())
                .then_some(DriverInterface::Mdev);
        }
        match (vf, &gpu.vfs) {
            _ if self.flavour == DriverInterface::Compute || !self.types_in.is_zero() => None,
            (None, _) => (!card.sriov && gpu.driver.as_deref() == Some("nvidia"))
                .then_some(DriverInterface::Mdev),
            (Some(vf), Some(vfs))
                if vfs.bound_in == Some(Duration::ZERO)
                    && !vfs.too_early
                    && !vfs.wedged.contains(&vf) =>
            {
                Some(self.flavour)
            }
            _ => None,
        }
    }

    /// The MIG instance and the slot that a new vGPU would get, if it can be made.
    fn seat(&self, gpu: &SimGpu, kind: &SimVgpuType) -> Option<(Option<u32>, Option<u32>)> {
        let card = self.card(gpu);
        let present = || {
            gpu.vgpus
                .iter()
                .filter_map(|vgpu| Some((vgpu, card.type_by_dir(&vgpu.kind)?)))
        };
        if !card.id.is_nvidia() {
            let used: f64 = present().map(|(_, other)| 1.0 / f64::from(other.max)).sum();
            return (used + 1.0 / f64::from(kind.max) < 1.001).then_some((None, None));
        }
        if gpu.mig_mode != kind.profile.is_some() {
            return None;
        }
        if gpu.mig_mode {
            let has_room = |id: &u32| {
                let inside: Vec<_> = present()
                    .filter(|(vgpu, _)| vgpu.instance == Some(*id))
                    .collect();
                inside.len() < kind.per_instance as usize
                    && inside
                        .iter()
                        .all(|(_, other)| other.framebuffer_mib == kind.framebuffer_mib)
            };
            let ids = gpu
                .instances
                .iter()
                .filter(|instance| Some(instance.profile) == kind.profile)
                .map(|instance| instance.id);
            return ids.filter(has_room).min().map(|id| (Some(id), None));
        }
        if gpu.mixed_size {
            let start = self.free_slots(gpu, kind).next()?;
            return Some((
                None,
                if self.branch >= DriverBranch::R570 {
                    Some(start)
                } else {
                    None
                },
            ));
        }
        let joins = |other: &SimVgpuType| {
            other.dir == kind.dir
                || card.mixes_series && other.framebuffer_mib == kind.framebuffer_mib
        };
        (gpu.vgpus.len() < kind.max as usize && present().all(|(_, other)| joins(other)))
            .then_some((None, None))
    }

    /// The starts of the type's slots that no vGPU overlaps, in the driver's order.
    fn free_slots<'a>(
        &'a self,
        gpu: &'a SimGpu,
        kind: &'a SimVgpuType,
    ) -> impl Iterator<Item = u32> {
        let card = self.card(gpu);
        let overlaps = move |vgpu: &SimVgpu, start: u32| {
            let size = card
                .type_by_dir(&vgpu.kind)
                .map_or(0, |other| other.slot_size);
            vgpu.slot
                .is_some_and(|slot| slot < start + kind.slot_size && start < slot + size)
        };
        kind.slots
            .iter()
            .copied()
            .filter(move |start| !gpu.vgpus.iter().any(|vgpu| overlaps(vgpu, *start)))
    }

    /// Before the 570 branch a vGPU gets its slot when its guest starts: the one that its parameters name, or else
    /// the first that is free. False if it cannot have that.
    pub(super) fn take_slot(&mut self, device: DeviceRef) -> bool {
        let Some((address, vgpu)) = self.find_vgpu(device) else {
            return true;
        };
        let gpu = &self.gpus[&address];
        let Some(kind) = self.card(gpu).type_by_dir(&vgpu.kind) else {
            return true;
        };
        if !gpu.mixed_size || vgpu.slot.is_some() {
            return true;
        }
        let named = vgpu
            .params
            .split(',')
            .find_map(|pair| pair.trim().strip_prefix("vgpu-placement-id="));
        let slot = self
            .free_slots(gpu, kind)
            .find(|start| named.is_none_or(|text| text.parse() == Ok(*start)));
        let group = vgpu.group;
        let vgpus = self
            .gpus
            .get_mut(&address)
            .into_iter()
            .flat_map(|gpu| &mut gpu.vgpus);
        vgpus
            .filter(|vgpu| vgpu.group == group)
            .for_each(|vgpu| vgpu.slot = slot);
        slot.is_some()
    }

    /// Before the 570 branch a vGPU has its slot only while it is held.
    pub(super) fn release_slots(&mut self) {
        if self.branch >= DriverBranch::R570 {
            return;
        }
        let holds = self.running().flat_map(|process| &process.holds);
        let held: Vec<u32> = holds.filter_map(|device| self.group_of(*device)).collect();
        for vgpu in self.gpus.values_mut().flat_map(|gpu| &mut gpu.vgpus) {
            if !held.contains(&vgpu.group) {
                vgpu.slot = None;
            }
        }
    }

    /// `available_instances`. In mixed-size mode it is too low, as the real one is.
    pub(super) fn available(&self, gpu: &SimGpu, vf: Option<u16>, kind: &SimVgpuType) -> u32 {
        let card = self.card(gpu);
        let count = u32::try_from(gpu.vgpus.len()).unwrap_or(u32::MAX);
        match vf {
            _ if self.seat(gpu, kind).is_none() => 0,
            Some(_) => u32::from(
                gpu.vgpus.iter().all(|vgpu| vgpu.vf != vf) && (gpu.mig_mode || count < kind.max),
            ),
            None if card.id.is_nvidia() => kind.max.saturating_sub(count),
            None => {
                let used: f64 = gpu
                    .vgpus
                    .iter()
                    .filter_map(|vgpu| card.type_by_dir(&vgpu.kind))
                    .map(|other| 1.0 / f64::from(other.max))
                    .sum();
                ((1.001 - used) * f64::from(kind.max)) as u32
            }
        }
    }

    pub(super) fn create_vgpu(
        &mut self,
        parent: PciAddress,
        dir: &str,
        uuid: Option<Uuid>,
    ) -> Outcome {
        let Some((address, gpu, vf)) = self.locate(parent) else {
            return refuse(Errno::ENOENT);
        };
        if uuid.is_some_and(|uuid| self.find_vgpu(DeviceRef::Mdev(uuid)).is_some()) {
            return refuse(Errno::EEXIST);
        }
        let card = self.card(gpu);
        let refusal = match (card.id.is_nvidia(), uuid) {
            (false, _) => Errno::ENOSPC,
            (true, Some(_)) => Errno::EINVAL,
            (true, None) => Errno::EIO,
        };
        let is_taken = vf.is_some() && gpu.vgpus.iter().any(|vgpu| vgpu.vf == vf);
        let Some((instance, slot)) = card
            .type_by_dir(dir)
            .and_then(|kind| self.seat(gpu, kind))
            .filter(|_| !is_taken)
        else {
            return refuse(refusal);
        };
        let group = if uuid.is_some() {
            self.free_mdev_group()
        } else {
            gpu.group + 1 + u32::from(vf.unwrap_or(0))
        };
        let vgpu = SimVgpu {
            vf,
            uuid,
            kind: dir.to_owned(),
            group,
            instance,
            slot,
            params: String::new(),
            cooling: Duration::ZERO,
        };
        self.gpus
            .get_mut(&address)
            .into_iter()
            .for_each(|gpu| gpu.vgpus.push(vgpu.clone()));
        self.note(format!("{address}: create {dir} on {parent}"));
        Ok(())
    }

    /// Like the kernel, this does not refuse a device that is held: it never returns.
    pub(super) fn remove_vgpu(&mut self, device: DeviceRef) -> Outcome {
        let Some((address, vgpu)) = self.find_vgpu(device) else {
            return refuse(Errno::ENOENT);
        };
        let (group, line) = (
            vgpu.group,
            format!(
                "{address}: remove {} from {}",
                vgpu.kind,
                self.parent_of(address, vgpu)
            ),
        );
        let held = self.judge(device, "removed");
        self.gpus
            .get_mut(&address)
            .into_iter()
            .for_each(|gpu| gpu.vgpus.retain(|vgpu| vgpu.group != group));
        self.note(line);
        if held { Err(Stop::Hung) } else { Ok(()) }
    }

    /// Notes the harm if the device is a guest's, and says whether it is held.
    pub(super) fn judge(&mut self, device: DeviceRef, what: &str) -> bool {
        let holder = self.holder(device).map(|process| {
            format!(
                "held by {}",
                process.guest.as_ref().unwrap_or(&process.name)
            )
        });
        let claim = self
            .guests
            .iter()
            .find(|(_, guest)| guest.devices.iter().any(|(own, _)| *own == device));
        let held = holder.is_some();
        let user = holder.or_else(|| claim.map(|(name, _)| format!("claimed by {name}")));
        self.harm
            .extend(user.map(|user| format!("{device} was {what} while {user}")));
        held
    }

    pub(super) fn devices_of(&self, address: PciAddress) -> Vec<DeviceRef> {
        self.gpus
            .get(&address)
            .into_iter()
            .flat_map(|gpu| &gpu.vgpus)
            .map(|vgpu| self.ref_of(address, vgpu))
            .collect()
    }

    pub(super) fn is_open(&self, address: PciAddress) -> bool {
        self.running()
            .any(|process| process.client_of == Some(address))
            || self
                .devices_of(address)
                .into_iter()
                .any(|d| self.holder(d).is_some())
    }

    /// The GPU leaves its driver, and loses all but its VFs and its MIG mode. One that is open hangs.
    pub(super) fn unbind(&mut self, address: PciAddress) -> Outcome {
        let passed_through = self.group_of(DeviceRef::Pci(address)).is_some();
        if passed_through && self.judge(DeviceRef::Pci(address), "unbound") {
            return Err(Stop::Hung);
        }
        for device in self.devices_of(address) {
            self.remove_vgpu(device)?;
        }
        if self
            .running()
            .any(|process| process.client_of == Some(address))
        {
            return Err(Stop::Hung);
        }
        let Some(gpu) = self.gpus.get(&address) else {
            return refuse(Errno::ENODEV);
        };
        let is_on_nvidia = gpu.driver.as_deref() == Some("nvidia");
        let renderer = self
            .running()
            .find(|process| process.renders_on == Some(address));
        let is_held =
            renderer.is_some() || self.is_held_by_modeset(gpu) || self.is_fabric_manager_running();
        if is_on_nvidia && is_held {
            return Err(Stop::Hung);
        }
        // For other vendors an unbind is a hot-unplug.
        if let Some(process) = renderer {
            self.harm
                .push(format!("{address} was unplugged under {}", process.name));
        }
        self.judge_containers(address, None, "unbound");
        if let Some(gpu) = self.gpus.get_mut(&address) {
            gpu.instances.clear();
            (gpu.driver, gpu.unbind_locked, gpu.mixed_size, gpu.scheduler) =
                (None, false, false, (1, None));
        }
        self.note(format!("{address}: unbind"));
        Ok(())
    }

    /// What unloading the `nvidia` module costs. A GPU on `vfio-pci` does not notice.
    pub(super) fn lose_driver_state(&mut self) {
        self.reloads = self.reloads.wrapping_add(1);
        self.uvm_unloaded = true;
        if let Some(fabric) = &mut self.setup.fabric {
            fabric.lose_state();
        }
        let is_affected = |gpu: &SimGpu| self.cards[&gpu.card].id.is_nvidia() && !gpu.is_on_vfio();
        for gpu in self.gpus.values_mut().filter(|gpu| is_affected(gpu)) {
            gpu.mig_mode = gpu.mig_pending && self.cards[&gpu.card].keeps_mig_mode;
            (
                gpu.mig_pending,
                gpu.mixed_size,
                gpu.unbind_locked,
                gpu.scheduler,
            ) = (gpu.mig_mode, false, false, (1, None));
            (gpu.vfs, gpu.instances, gpu.vgpus, gpu.driver) =
                (None, Vec::new(), Vec::new(), Some("nvidia".into()));
        }
    }
}
