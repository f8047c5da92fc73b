//! One pool as the scheduler sees it, made from the pools' state and an observation.

use std::collections::BTreeSet;
use std::sync::Arc;

use vgpuctl_core::capacity::{GpuCapacity, PlaceableType, PlaceableTypes};
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{
    DeviceRef, ObservedGpu, PciAddress, RequestState, Vf, VfIndex, VfioNodes, VgpuInterface,
    VgpuSchedulerPolicy, VgpuType, VgpuTypeId, WallTime,
};
use vgpuctl_core::schedule::{AllocatedPartition, Booking, QueuedRequest, SchedulerInput};

use super::context::{is_same_instance, is_same_vgpu};
use super::demand::{DemandWithQuotaAmount, DeviceDemandCache};
use super::{Partition, PoolDevice, PoolHostContext, PoolRequest, PoolState, shares, unplaced};

/// What an inventory offers on the GPUs that run CUDA.
#[derive(Clone, Copy, PartialEq)]
enum CudaOffer {
    Nothing,
    MigInstances,
    /// It offers MIG instances and whole GPUs, for requests to hold.
    Holds,
}

/// The capacity of each GPU of one pool, and what takes it up.
pub struct PoolInventory<'a> {
    pub pool: &'a PoolConfig,
    pub(super) state: &'a PoolState,
    pub(super) context: &'a PoolHostContext,
    /// A holder in these capacities is an index into the state's partitions.
    pub capacities: Vec<GpuCapacity>,
}

impl PoolRequest {
    /// The caller adds a booking's placements, since it numbers the GPUs.
    pub fn to_queued(
        &self,
        pool: &PoolConfig,
        (demand, weight): DemandWithQuotaAmount,
        overdue_owners: &BTreeSet<&str>,
    ) -> QueuedRequest {
        QueuedRequest {
            id: self.id,
            owner: self.owner.id.as_str().into(),
            priority: self.scheduling.priority,
            demand,
            quota_amount: weight,
            duration: self.scheduling.duration,
            may_evict: self.may_evict_in(pool),
            not_before: self.not_before,
            is_owner_overdue: overdue_owners.contains(self.owner.id.as_str()),
            booking: self.scheduling.start_at.map(|start| Booking {
                start,
                placements: Vec::new(),
            }),
        }
    }

    /// Says whether the request has asked to evict, and its owner has the right.
    pub fn may_evict_in(&self, pool: &PoolConfig) -> bool {
        self.scheduling.may_evict && self.owner_rights.may_evict(pool, &self.owner)
    }
}

/// Says how many vGPUs of a type fit on a GPU that has no other, where only sysfs tells. sysfs counts what fits beside
/// the live ones, and once those have gone there is room for at least one.
fn count_on_empty_gpu(gpu: &ObservedGpu, id: &VgpuTypeId) -> u32 {
    let live = gpu.vgpus.iter().filter(|live| live.type_id == *id).count() as u32;
    let reported = gpu
        .available
        .get(id)
        .copied()
        .unwrap_or(0)
        .saturating_add(live);
    reported.max(u32::from(!gpu.vgpus.is_empty()))
}

impl<'a> PoolInventory<'a> {
    /// Makes the inventory for the pool's queue.
    pub fn of(pool: &'a PoolConfig, state: &'a PoolState, context: &'a PoolHostContext) -> Self {
        let cuda_offer = if pool.holds_for_pods {
            CudaOffer::Holds
        } else {
            CudaOffer::Nothing
        };
        Self::new(pool, state, context, cuda_offer)
    }

    pub(super) fn for_partitions(
        pool: &'a PoolConfig,
        state: &'a PoolState,
        context: &'a PoolHostContext,
    ) -> Self {
        Self::new(pool, state, context, CudaOffer::Nothing)
    }

    pub(super) fn for_shares(
        pool: &'a PoolConfig,
        state: &'a PoolState,
        context: &'a PoolHostContext,
    ) -> Self {
        let cuda_offer = if pool.mig {
            CudaOffer::MigInstances
        } else {
            CudaOffer::Nothing
        };
        Self::new(pool, state, context, cuda_offer)
    }

    fn new(
        pool: &'a PoolConfig,
        state: &'a PoolState,
        context: &'a PoolHostContext,
        cuda_offer: CudaOffer,
    ) -> Self {
        let mut inventory = Self {
            pool,
            state,
            context,
            capacities: Vec::new(),
        };
        let gpus = context.observed_gpus_of(&pool.name);
        inventory.capacities = gpus
            .filter_map(|gpu| inventory.gpu_capacity(gpu, cuda_offer))
            .collect();
        inventory
    }

    /// Gives the capacity of a GPU with nothing on it yet, which is closed if the GPU is unfit for new devices.
    fn new_capacity(&self, gpu: &ObservedGpu, card: Arc<PlaceableTypes>) -> GpuCapacity {
        let mut capacity = GpuCapacity::new(gpu.address, card, u32::MAX);
        capacity.numa_node = self.context.numa_nodes.get(&gpu.address).copied();
        capacity.is_suspect = self.context.suspect_addresses.contains(&gpu.address);
        capacity.mig_mode = gpu.mig_mode;
        let quarantined = self.state.quarantine.values().map(|entry| &entry.device);
        let mut known = self.state.partition_devices().chain(quarantined);
        capacity.is_closed = !self.context.is_served(gpu.address)
            || self.context.gpu_failure(gpu.address).is_some()
            || self.context.report.observed.cordoned.contains(&gpu.address)
            || known.any(|device| device.gpu == gpu.address && device.has_gpu_fault());

        capacity.is_closed |=
            self.has_guests_on_demand(gpu) || self.state.awaits_recovery_check(gpu.address);
        capacity.is_closed |= gpu.is_passed_through() != self.pool.passthrough;
        capacity
    }

    fn holder_index(&self, partition: &Partition) -> Option<usize> {
        self.state
            .partitions
            .keys()
            .position(|name| *name == partition.name)
    }

    fn whole_gpu_capacity(&self, gpu: &ObservedGpu) -> GpuCapacity {
        let mut capacity = self.new_capacity(gpu, Arc::new(PlaceableTypes::of_whole_gpu(gpu)));
        capacity.is_closed |= self.has_strangers(gpu);
        for (partition, _) in self
            .state
            .devices()
            .filter(|(_, device)| device.gpu == gpu.address)
        {
            capacity.add_device(
                partition.and_then(|partition| self.holder_index(partition)),
                0,
                None,
            );
        }
        capacity
    }

    fn gpu_capacity(&self, gpu: &ObservedGpu, cuda_offer: CudaOffer) -> Option<GpuCapacity> {
        if self.pool.passthrough {
            return Some(self.whole_gpu_capacity(gpu));
        }
        let catalogue = gpu.catalogue.as_ref()?;
        let may_mix = gpu
            .scheduler
            .is_none_or(|scheduler| scheduler.policy != VgpuSchedulerPolicy::FixedShare);
        // Memory is asked for in whole GB, so other sizes of plain VFs are offered only if the pool names them.
        let offers = |device_type: &VgpuType| {
            let has_whole_size = device_type
                .framebuffer_mib
                .is_some_and(|mib| mib.is_multiple_of(1024));
            self.pool.offers(device_type)
                && (has_whole_size || !gpu.has_plain_vfs() || !self.pool.types.is_empty())
        };
        let model = gpu.shown_model().unwrap_or_default();
        let card = Arc::new(match gpu.cuda {
            Some(_) if cuda_offer == CudaOffer::Holds => PlaceableTypes::for_pods(
                gpu,
                catalogue,
                self.pool.mig,
                shares::room_on(self.state, self.pool, gpu).memory_mib,
                &|id, name| self.pool.offers_named(id, name),
            ),
            Some(_) => {
                PlaceableTypes::of_profiles(model, catalogue, cuda_offer == CudaOffer::MigInstances)
            }
            None => PlaceableTypes::new(
                model,
                catalogue,
                offers,
                may_mix && self.pool.mixed_sizes,
                |id| count_on_empty_gpu(gpu, id),
            ),
        });
        let mut capacity = self.new_capacity(gpu, card.clone());

        // The controller is about to place the vGPUs that have waited for this GPU's profiles.
        let mut held = self.state.partition_devices();
        capacity.is_closed |= held.any(|device| unplaced::profile_to_place(device, gpu).is_some());

        let takes_room = |device: &PoolDevice| {
            let has_place = !device.form.is_outside_mig() && !device.awaits_profile();
            device.gpu == gpu.address
                && (has_place || gpu.cuda.is_none() || cuda_offer == CudaOffer::Holds)
        };
        let index_of = |id: &VgpuTypeId| {
            card.index_of(id)
                .or_else(|| card.index_of(&id.on_card(gpu.id)))
        };
        // No hold fits beside a share outside MIG, so that counts as the whole GPU.
        let whole = VgpuTypeId::library();
        let pool_devices: Vec<_> = self
            .state
            .devices()
            .filter(|(_, device)| takes_room(device))
            .collect();
        let holder = |partition: &Partition| self.holder_index(partition);
        capacity.is_closed |= gpu.has_plain_vfs() && self.has_strangers(gpu);
        let foreign_vgpus = gpu.vgpus.iter().filter(|live| {
            !gpu.has_plain_vfs()
                && !pool_devices
                    .iter()
                    .any(|(_, device)| is_same_vgpu(live, device))
        });
        let taken = pool_devices.iter().map(|(partition, device)| {
            let id = if device.form.is_outside_mig() {
                &whole
            } else {
                &device.type_id
            };
            (partition.and_then(holder), id, device.start)
        });
        let mut vgpus = 0;
        let foreign_vgpus = foreign_vgpus.map(|live| (None, &live.type_id, live.start));
        for (holder, id, start) in taken.chain(foreign_vgpus) {
            let is_placeable = start.is_some() || !gpu.mixed_size || holder.is_some();
            match index_of(id) {
                Some(device_type) if is_placeable => {
                    capacity.add_device(holder, device_type, start)
                }
                // Nothing tells what fits beside this device.
                _ => capacity.is_closed = true,
            }
            vgpus += 1;
        }
        for live in &gpu.mig_instances {
            let profile = catalogue.profile(&live.instance.profile);
            let device_type = profile.and_then(|profile| index_of(&profile.type_id()));
            match (profile, device_type) {
                (Some(_), Some(_))
                    if pool_devices
                        .iter()
                        .any(|(_, device)| is_same_instance(live, device)) => {}
                // Any process may be using a bare MIG instance.
                (Some(_), Some(device_type)) => {
                    capacity.add_device(None, device_type, Some(live.instance.span.start))
                }
                (Some(profile), None) => capacity.add_mig_instance(profile, live.instance.span),
                (None, _) => capacity.is_closed = true,
            }
        }
        if catalogue.sriov && gpu.cuda.is_none() {
            let free = self.free_vfs(gpu);
            capacity.max_vgpus = vgpus + free.len() as u32;
            capacity.is_suspect |= free.first().is_some_and(|vf| self.is_in_a_snapshot(vf));
        }
        Some(capacity)
    }

    /// Says whether a guest's platform will create a vGPU on this GPU, outside the pool's
    /// partitions. Where the driver will put that vGPU is not known, so any new partition could be
    /// in its way.
    fn has_guests_on_demand(&self, gpu: &ObservedGpu) -> bool {
        let mut parents = gpu.functions();
        parents.retain(|parent| {
            self.state
                .devices()
                .all(|(_, device)| device.vf.is_none() || device.parent != *parent)
        });
        self.context
            .host_users()
            .claims
            .creating_on(&parents)
            .iter()
            .any(|claim| claim.is_needed_to_start())
    }

    /// Says whether a function of the GPU that no partition has is cordoned, or has or may have a guest.
    fn has_strangers(&self, gpu: &ObservedGpu) -> bool {
        let users = self.context.host_users();
        let is_taken = |function: PciAddress| {
            let vf = gpu.vfs.iter().find(|vf| vf.address == function);
            let nodes = vf.map_or(&gpu.nodes, |vf| &vf.nodes);
            self.context.report.observed.cordoned.contains(&function)
                || users.claims.is_vf_reserved(function)
                || users
                    .of_function(&[DeviceRef::Pci(function)], nodes)
                    .is_running()
        };
        let is_foreign = |function: &PciAddress| {
            self.state
                .devices()
                .all(|(_, device)| device.parent != *function)
        };
        !users.claims.unknown.is_empty()
            || gpu.functions().into_iter().filter(is_foreign).any(is_taken)
    }

    /// Gives the plain VFs that no partition has, enabled or not. They are handed out in order, since only the first
    /// so many will exist.
    fn free_plain_vfs(&self, gpu: &ObservedGpu) -> Vec<Vf> {
        let predicted = |index: VfIndex| {
            Some(Vf {
                index,
                address: gpu.vf_address(index)?,
                ready: true,
                nodes: VfioNodes::default(),
            })
        };
        let is_free = |vf: &Vf| {
            self.state
                .devices()
                .all(|(_, device)| device.parent != vf.address)
        };
        gpu.vf_indexes()
            .filter_map(predicted)
            .filter(is_free)
            .collect()
    }

    /// Gives the free VFs, the best first. A VF that a domain names is left alone, or that guest
    /// would get another user's device.
    pub(super) fn free_vfs(&self, gpu: &ObservedGpu) -> Vec<Vf> {
        if gpu.has_plain_vfs() {
            return self.free_plain_vfs(gpu);
        }
        let taken: Vec<PciAddress> = self
            .state
            .devices()
            .map(|(_, device)| device.parent)
            .chain(gpu.vgpus.iter().map(|live| live.parent))
            .collect();
        let claims = &self.context.host_users().claims;
        let is_free = |vf: &&Vf| {
            vf.ready
                && !taken.contains(&vf.address)
                && !self.context.report.observed.cordoned.contains(&vf.address)
                && !claims.is_vf_reserved(vf.address)
                // Under vendor VFIO a VF is all that a guest names, and an unknown claim may be on
                // any of them.
                && (claims.unknown.is_empty() || gpu.interface != VgpuInterface::Vfio)
        };
        let mut free: Vec<Vf> = gpu.vfs.iter().filter(is_free).cloned().collect();
        free.sort_by_cached_key(|vf| {
            (
                self.is_in_a_snapshot(vf),
                self.context.suspect_addresses.contains(&vf.address),
            )
        });
        free
    }

    /// Says whether a guest's snapshot names the VF. A revert would put that guest on the next
    /// tenant's device, so the VF is handed out last.
    fn is_in_a_snapshot(&self, vf: &Vf) -> bool {
        !self
            .context
            .host_users()
            .claims
            .snapshots_naming(&[DeviceRef::Pci(vf.address)])
            .is_empty()
    }

    /// Says whether a booking has room on the GPU. What is placed without the scheduler keeps off such a GPU.
    pub(super) fn is_booked(&self, gpu: PciAddress) -> bool {
        let mut booked = self
            .state
            .requests
            .bookings()
            .flat_map(|request| &request.booked);
        booked.any(|device| device.gpu == gpu)
    }

    pub fn offered_types(&self) -> impl Iterator<Item = &PlaceableType> {
        self.capacities
            .iter()
            .flat_map(|capacity| &capacity.placeable.types)
            .filter(|device_type| device_type.is_offered)
    }

    pub(super) fn hold(&self, partition: &Partition, now: WallTime) -> AllocatedPartition {
        let request = partition
            .request
            .and_then(|id| self.state.requests.get(&id))
            .filter(|request| request.pool == self.pool.name);
        let is_being_removed = partition.is_being_removed();
        let frees_at = match request.map(|request| (request, request.phase, &request.ending)) {
            _ if is_being_removed => Some(now),
            None | Some((_, RequestState::Overdue, _)) => None,
            Some((_, _, Some(ending))) => Some(ending.stop_at.max(now)),
            Some((request, ..)) => Some(
                request
                    .expires()
                    .unwrap_or(now + request.scheduling.duration)
                    .max(now)
                    + self.pool.grace,
            ),
        };
        let is_in_this_pool = partition.pool == self.pool.name;
        AllocatedPartition {
            owner: partition.owner.id.as_str().into(),
            quota_amount: if is_in_this_pool {
                (partition.devices.len() as u32, partition.memory_mib())
            } else {
                (0, 0)
            },
            frees_at,
            evictable_request: request
                .filter(|request| {
                    request.ending.is_none() && request.part.is_none() && !is_being_removed
                })
                .map(|request| (request.id, request.scheduling.priority)),
        }
    }

    pub fn scheduler_input(&self, now: WallTime) -> SchedulerInput {
        let mut demands = DeviceDemandCache::default();
        let overdue_owners = self.state.overdue_owners(now);
        // A request whose victims do not let go evicts no more, or it would work its way through
        // every lower hold.
        let overdue = self.state.requests.overdue();
        let have_evicted: Vec<u64> = overdue
            .filter_map(|request| request.ending.as_ref()?.evicted_by)
            .collect();
        let queued = self
            .state
            .requests
            .queued()
            .filter(|request| request.pool == self.pool.name && !self.pool.is_of_cluster);
        let queue = queued.map(|request| {
            let demand = demands.get(&request.requirements, || self.demand(&request.requirements));
            let mut waiting = request.to_queued(self.pool, demand, &overdue_owners);
            waiting.may_evict &= !have_evicted.contains(&request.id);
            if let Some(booking) = &mut waiting.booking {
                let booked = request.booked.iter();
                booking
                    .placements
                    .extend(booked.filter_map(|device| device.placement(&self.capacities, 0)));
            }
            waiting
        });
        SchedulerInput {
            now,
            grace: self.pool.grace,
            handover: self.pool.handover,
            quota: self.pool.quota,
            gpus: self.capacities.clone(),
            holds: self
                .state
                .partitions
                .values()
                .map(|partition| self.hold(partition, now))
                .collect(),
            queue: queue.collect(),
        }
    }
}
