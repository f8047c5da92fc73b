//! What Nova and operators do to a GPU behind vgpuctl's back, at any moment that a test chooses.

use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, PciAddress};

use crate::state::{DriverInterface, SimState};

impl SimState {
    /// Makes an mdev wherever `available_instances` says that one fits. `pick` chooses among the places.
    pub fn create_as_nova(
        &mut self,
        address: PciAddress,
        pick: usize,
        uuid: Uuid,
    ) -> Option<DeviceRef> {
        let gpu = self.gpus.get(&address).filter(|gpu| gpu.hung.is_none())?;
        let card = self.card(gpu);
        let parents = (0..card.total_vfs.min(8)).map(Some).chain([None]);
        let parents = parents.filter(|vf| self.offers(gpu, *vf) == Some(DriverInterface::Mdev));
        let places: Vec<_> = parents
            .flat_map(|vf| card.types.iter().map(move |kind| (vf, kind)))
            .filter(|(vf, kind)| self.available(gpu, *vf, kind) > 0)
            .collect();
        let (vf, kind) = places.get(pick.checked_rem(places.len())?)?;
        let parent = vf.map_or(Some(address), |vf| self.vf_address(address, vf))?;
        self.create_vgpu(parent, &kind.dir.clone(), Some(uuid))
            .ok()
            .map(|()| DeviceRef::Mdev(uuid))
    }

    /// The harm to a guest that claims it is the operator's, and is not noted.
    pub fn remove_as_operator(&mut self, device: DeviceRef) -> bool {
        let earlier = self.harm.len();
        let removed = self.holder(device).is_none() && self.remove_vgpu(device).is_ok();
        self.harm.truncate(earlier);
        removed
    }

    /// One that no container has.
    pub fn destroy_as_operator(&mut self, address: PciAddress, pick: usize) -> Option<()> {
        let instances = &self
            .gpus
            .get(&address)
            .filter(|gpu| gpu.hung.is_none())?
            .instances;
        let id = instances[pick.checked_rem(instances.len())?].id;
        self.containers()
            .all(|(gpu, process, _)| (gpu, process.instance) != (address, Some(id)))
            .then_some(())?;
        self.gpus
            .get_mut(&address)?
            .instances
            .retain(|own| own.id != id);
        self.note(format!("* instance {id} of {address} is destroyed"));
        Some(())
    }

    /// Whatever a guest could be given: the vGPUs, or the whole GPU if it is passed through.
    pub fn offered_by(&self, address: PciAddress) -> Vec<DeviceRef> {
        let whole = Some(DeviceRef::Pci(address)).filter(|whole| self.group_of(*whole).is_some());
        self.devices_of(address).into_iter().chain(whole).collect()
    }

    /// The function that a vGPU is on.
    pub fn parent(&self, device: DeviceRef) -> Option<PciAddress> {
        self.find_vgpu(device)
            .map(|(address, vgpu)| self.parent_of(address, vgpu))
    }
}
