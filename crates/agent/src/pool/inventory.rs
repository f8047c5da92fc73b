//! One pool as the scheduler sees it, made from the book and a look; and the way back from spots to devices.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use vgpuctl_core::capacity::{
    self, DeviceDemand, DevicePlacement, GpuCapacity, PlaceableType, PlaceableTypes,
};
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{
    DeviceRef, Gpu, PciAddress, Problem, ProblemCode, RequestState, SchedulerPolicy, Time, TypeId,
    TypeRef, Vf, VgpuInterface, derived_uuid, listed, nearest, short_name,
};
use vgpuctl_core::schedule::{Hold, QueuedRequest, SchedulerInput};

use super::context::{is, is_instance};
use super::state::PoolCounters;
use super::{
    DeviceForm, DeviceSpec, DeviceStage, GpuAvailability, Partition, PartitionOperation,
    PoolContext, PoolDevice, PoolRequest, PoolState,
};
use crate::pool::unplaced;

pub struct PoolInventory<'a> {
    pub pool: &'a PoolConfig,
    book: &'a PoolState,
    sight: &'a PoolContext,
    /// The holders in them are places among the book's partitions.
    pub spaces: Vec<GpuCapacity>,
}

/// What each ask comes to on a pool's GPUs, with its weight. A long queue has few different ones.
#[derive(Default)]
pub(super) struct DemandCache(BTreeMap<DeviceSpec, (DeviceDemand, (u32, u64))>);

impl DemandCache {
    pub fn get(
        &mut self,
        ask: &DeviceSpec,
        work_out: impl FnOnce() -> (DeviceDemand, (u32, u64)),
    ) -> (DeviceDemand, (u32, u64)) {
        match self.0.get(ask) {
            Some(known) => known.clone(),
            None => self.0.entry(ask.clone()).or_insert(work_out()).clone(),
        }
    }
}

impl PoolRequest {
    pub(super) fn as_waiting(
        &self,
        pool: &PoolConfig,
        (want, weight): (DeviceDemand, (u32, u64)),
        overdue_owners: &BTreeSet<&str>,
    ) -> QueuedRequest {
        QueuedRequest {
            id: self.id,
            owner: self.owner.id.as_str().into(),
            priority: self.terms.priority,
            want,
            weight,
            duration: self.terms.duration,
            may_evict: self.may_evict_in(pool),
            not_before: self.not_before,
            is_owner_overdue: overdue_owners.contains(self.owner.id.as_str()),
        }
    }

    /// It has asked to evict, and its owner has the right.
    pub fn may_evict_in(&self, pool: &PoolConfig) -> bool {
        self.terms.may_evict && self.access.may_evict(pool, &self.owner)
    }
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_ascii_lowercase)
}

fn names(text: &str, kind: &PlaceableType) -> bool {
    TypeRef::new(text).names(&kind.id, &kind.name)
}

impl<'a> PoolInventory<'a> {
    pub fn of(pool: &'a PoolConfig, book: &'a PoolState, sight: &'a PoolContext) -> Self {
        Self::new(pool, book, sight, false)
    }

    /// With the MIG profiles of the GPUs that run CUDA on offer too.
    pub(super) fn for_shares(
        pool: &'a PoolConfig,
        book: &'a PoolState,
        sight: &'a PoolContext,
    ) -> Self {
        Self::new(pool, book, sight, pool.mig)
    }

    fn new(
        pool: &'a PoolConfig,
        book: &'a PoolState,
        sight: &'a PoolContext,
        offers_instances: bool,
    ) -> Self {
        let mut stock = Self {
            pool,
            book,
            sight,
            spaces: Vec::new(),
        };
        let gpus = sight
            .gpus_of(&pool.name)
            .filter_map(|found| found.observed.gpu.as_ref());
        stock.spaces = gpus
            .filter_map(|gpu| stock.space(gpu, offers_instances))
            .collect();
        stock
    }

    fn space(&self, gpu: &Gpu, offers_instances: bool) -> Option<GpuCapacity> {
        let catalogue = gpu.catalogue.as_ref()?;
        let may_mix = gpu
            .scheduler
            .is_none_or(|scheduler| scheduler.policy != SchedulerPolicy::FixedShare);
        let live = |id: &TypeId| gpu.vgpus.iter().filter(|live| live.type_id == *id).count() as u32;
        let most = |id: &TypeId| {
            gpu.available
                .get(id)
                .copied()
                .unwrap_or(0)
                .saturating_add(live(id))
        };
        let model = gpu.shown_model().unwrap_or_default();
        let card = Arc::new(match gpu.cuda {
            Some(_) => PlaceableTypes::of_profiles(model, catalogue, offers_instances),
            None => PlaceableTypes::new(
                model,
                catalogue,
                |kind| self.pool.offers(kind),
                may_mix && self.pool.mixed_sizes,
                most,
            ),
        });
        let mut space = GpuCapacity::new(gpu.address, card.clone(), u32::MAX);
        space.numa_node = self.sight.numa_nodes.get(&gpu.address).copied();
        space.is_suspect = self.sight.suspects.contains(&gpu.address);
        space.mig_mode = gpu.mig_mode;
        let quarantined = self.book.quarantine.values().map(|entry| &entry.device);
        let mut known = self
            .book
            .partitions
            .values()
            .flat_map(|own| &own.devices)
            .chain(quarantined);
        space.is_closed = !matches!(self.sight.standing(gpu.address), GpuAvailability::Served)
            || self.sight.failure(gpu.address).is_some()
            || self.sight.report.observed.cordoned.contains(&gpu.address)
            || known.any(|device| {
                device.gpu == gpu.address
                    && device.fault.as_ref().is_some_and(|fault| fault.is_of_gpu)
            });

        space.is_closed |= self.has_guests_on_demand(gpu) || self.book.awaits_check(gpu.address);

        // The keeper is about to give these their places.
        let mut held = self.book.partitions.values().flat_map(|own| &own.devices);
        space.is_closed |= held.any(|device| unplaced::profile_to_place(device, gpu).is_some());

        let takes_room = |device: &PoolDevice| {
            let has_place = device.form != DeviceForm::Mps && !device.awaits_profile();
            device.gpu == gpu.address && (has_place || gpu.cuda.is_none())
        };
        let own: Vec<_> = self
            .book
            .devices()
            .filter(|(_, device)| takes_room(device))
            .collect();
        let holder = |partition: &Partition| {
            self.book
                .partitions
                .keys()
                .position(|name| *name == partition.name)
        };
        let strangers = gpu
            .vgpus
            .iter()
            .filter(|live| !own.iter().any(|(_, device)| is(live, device)));
        let taken = own
            .iter()
            .map(|(partition, device)| (partition.and_then(holder), &device.type_id, device.start));
        let mut vgpus = 0;
        for (holder, id, start) in
            taken.chain(strangers.map(|live| (None, &live.type_id, live.start)))
        {
            match card
                .kind(id)
                .filter(|_| start.is_some() || !gpu.mixed_size || holder.is_some())
            {
                Some(kind) => space.take(holder, kind, start),
                // There is no telling what fits beside it.
                None => space.is_closed = true,
            }
            vgpus += 1;
        }
        for live in &gpu.mig_instances {
            let profile = catalogue.profile(&live.instance.profile);
            match (
                profile,
                profile.and_then(|profile| card.kind(&profile.type_id())),
            ) {
                (Some(_), Some(_)) if own.iter().any(|(_, device)| is_instance(live, device)) => {}
                // Any process may be using a bare one.
                (Some(_), Some(kind)) => space.take(None, kind, Some(live.instance.span.start)),
                (Some(profile), None) => space.stand(profile, live.instance.span),
                (None, _) => space.is_closed = true,
            }
        }
        if catalogue.sriov && gpu.cuda.is_none() {
            let free = self.free_vfs(gpu);
            space.parents = vgpus + free.len() as u32;
            space.is_suspect |= free.first().is_some_and(|vf| self.is_in_a_snapshot(vf));
        }
        Some(space)
    }

    /// Whether a guest's platform will create a vGPU on this GPU, outside the pool's partitions. Where the driver
    /// will put that one is not known, so any new partition could be in its way.
    fn has_guests_on_demand(&self, gpu: &Gpu) -> bool {
        let mut parents = gpu.functions();
        parents.retain(|parent| {
            self.book
                .devices()
                .all(|(_, own)| own.vf.is_none() || own.parent != *parent)
        });
        self.sight
            .report
            .observed
            .usage
            .claims
            .creating_on(&parents)
            .iter()
            .any(|claim| claim.is_binding())
    }

    /// The best first. One that a domain names is left alone, or that guest would get another user's device.
    fn free_vfs(&self, gpu: &'a Gpu) -> Vec<&'a Vf> {
        let taken: Vec<PciAddress> = self
            .book
            .devices()
            .map(|(_, device)| device.parent)
            .chain(gpu.vgpus.iter().map(|live| live.parent))
            .collect();
        let claims = &self.sight.report.observed.usage.claims;
        let is_free = |vf: &&Vf| {
            vf.ready
                && !taken.contains(&vf.address)
                && !self.sight.report.observed.cordoned.contains(&vf.address)
                && !claims.reserve(vf.address)
                // Under vendor VFIO a VF is all that a guest names, and an unknown claim may be on any of them.
                && (claims.unknown.is_empty() || gpu.interface != VgpuInterface::Vfio)
        };
        let mut free: Vec<&Vf> = gpu.vfs.iter().filter(is_free).collect();
        free.sort_by_cached_key(|vf| {
            (
                self.is_in_a_snapshot(vf),
                self.sight.suspects.contains(&vf.address),
            )
        });
        free
    }

    /// A revert to that snapshot would put its guest on the next tenant's device, so this VF is handed out last.
    fn is_in_a_snapshot(&self, vf: &Vf) -> bool {
        !self
            .sight
            .report
            .observed
            .usage
            .claims
            .snapshots_naming(&[DeviceRef::Pci(vf.address)])
            .is_empty()
    }

    pub fn kinds(&self) -> impl Iterator<Item = &PlaceableType> {
        self.spaces
            .iter()
            .flat_map(|space| &space.card.kinds)
            .filter(|kind| kind.is_offered)
    }

    /// The types that would meet it, the best first: on each kind of card, those with the least memory that is enough.
    fn types_for(&self, ask: &DeviceSpec) -> Vec<&PlaceableType> {
        let named = ask.type_name.as_ref().or(ask
            .model
            .as_ref()
            .filter(|model| self.kinds().any(|kind| names(model, kind))));
        let is_model = |card: &PlaceableTypes| {
            let of_card: Vec<String> = words(&card.model).collect();
            ask.model
                .as_ref()
                .filter(|model| Some(*model) != named)
                .is_none_or(|model| words(model).all(|word| of_card.contains(&word)))
        };
        let mut found: Vec<&PlaceableType> = Vec::new();
        for card in self
            .spaces
            .iter()
            .map(|space| &space.card)
            .filter(|card| is_model(card))
        {
            let meets = |kind: &&PlaceableType| {
                kind.is_offered
                    && named.is_none_or(|name| names(name, kind))
                    && kind.mib.div_ceil(1024) >= ask.memory_gb.unwrap_or(0).into()
            };
            let sizes = || card.kinds.iter().filter(meets).map(|kind| kind.mib);
            let size = if ask.memory_gb.is_some() {
                sizes().min()
            } else {
                sizes().max()
            };
            found.extend(
                card.kinds
                    .iter()
                    .filter(meets)
                    .filter(|kind| Some(kind.mib) == size),
            );
        }
        found.sort_by_key(|kind| (kind.mib, kind.rank, &kind.id));
        // A series is a licence, so no request gets another for want of room.
        found.dedup_by(|later, first| {
            later.id == first.id
                || (later.mib, later.rank.0) == (first.mib, false)
                    && later.rank.3 > first.rank.3
                    && !first.rank.0
        });
        found
    }

    /// With what it counts for against the quota.
    pub fn want(&self, ask: &DeviceSpec) -> (DeviceDemand, (u32, u64)) {
        let mut kinds = self.types_for(ask);
        let total = |kind: &PlaceableType| kind.mib * u64::from(ask.size);
        if kinds
            .iter()
            .any(|kind| self.pool.quota.allows(0, total(kind)))
        {
            kinds.retain(|kind| self.pool.quota.allows(0, total(kind)));
        }
        let weight = (
            ask.size,
            kinds.iter().map(|kind| total(kind)).max().unwrap_or(0),
        );
        (
            DeviceDemand::Any {
                size: ask.size,
                types: kinds.iter().map(|kind| kind.id.clone()).collect(),
            },
            weight,
        )
    }

    /// Why it would not fit even if the pool were empty.
    pub fn misfit(&self, ask: &DeviceSpec) -> Option<Problem> {
        let (name, kinds) = (&self.pool.name, self.types_for(ask));
        let empty: Vec<GpuCapacity> = self.spaces.iter().map(|space| self.as_new(space)).collect();
        if capacity::fits(&empty, &self.want(ask).0) {
            return None;
        }
        let is_unknown = |gpu: &&Gpu| gpu.catalogue.is_none() || gpu.lacks_types();
        if let Some(gpu) = self
            .sight
            .gpus_of(name)
            .filter_map(|found| found.observed.gpu.as_ref())
            .find(is_unknown)
        {
            let message = format!(
                "{ask} fits nowhere in the pool {name} so far, and the driver of {} is not ready",
                gpu.address
            );
            return Some(Problem::failed(
                ProblemCode::DriverNotReady,
                message,
                "wait for it; `vgpuctl status` says more",
            ));
        }
        let (cause, remedy) = match (&ask.type_name, kinds.is_empty()) {
            _ if self.kinds().next().is_none() && self.sight.userland.is_some() => (
                "its GPUs have the compute driver, which makes no vGPUs".to_owned(),
                "`vgpuctl share create` gives a part of one to a container".to_owned(),
            ),
            _ if self.kinds().next().is_none() => (
                "none of its GPUs offers a vGPU type".to_owned(),
                "`vgpuctl status` shows what is wrong with them".to_owned(),
            ),
            (_, false) => {
                let most = |kind: &&PlaceableType| {
                    empty
                        .iter()
                        .filter_map(|space| Some(space.capacity(space.card.kind(&kind.id)?)))
                        .sum::<u32>()
                };
                (
                    format!(
                        "it has room for {} at most",
                        kinds.iter().map(most).max().unwrap_or(0)
                    ),
                    "ask for fewer, or for smaller ones".to_owned(),
                )
            }
            (Some(typed), true) if !self.kinds().any(|kind| names(typed, kind)) => {
                let guess = nearest(typed, self.kinds().map(|kind| short_name(&kind.name)))
                    .map(|name| format!("did you mean `{name}`? "));
                (
                    "it offers no such type".to_owned(),
                    guess.unwrap_or_default() + "`vgpuctl pool devices` lists its types",
                )
            }
            (Some(typed), true) if ask.model.is_none() => {
                let mib = self
                    .kinds()
                    .filter(|kind| names(typed, kind))
                    .map(|kind| kind.mib)
                    .max();
                (
                    format!("that type has {} GB", mib.unwrap_or(0).div_ceil(1024)),
                    "ask for a type, or for memory".to_owned(),
                )
            }
            _ => {
                let largest = |card: &PlaceableTypes| {
                    card.kinds
                        .iter()
                        .filter(|kind| kind.is_offered)
                        .map(|kind| kind.mib.div_ceil(1024))
                        .max()
                };
                let cards = self.spaces.iter().filter_map(|space| {
                    Some(format!(
                        "{} with up to {} GB",
                        space.card.model,
                        largest(&space.card)?
                    ))
                });
                (
                    format!(
                        "it has {}",
                        listed(cards.collect::<std::collections::BTreeSet<_>>())
                    ),
                    "ask for one of those".to_owned(),
                )
            }
        };
        Some(Problem::invalid(
            ProblemCode::NeverFits,
            format!("{ask} can never fit in the pool {name}: {cause}"),
            remedy,
        ))
    }

    pub(super) fn as_new(&self, space: &GpuCapacity) -> GpuCapacity {
        let (mut empty, gpu) = (
            space.emptied(),
            self.sight
                .found(space.gpu)
                .and_then(|found| found.observed.gpu.as_ref()),
        );
        if space.parents != u32::MAX {
            empty.parents = gpu.map_or(0, |gpu| gpu.total_vfs.into());
        }
        empty
    }

    fn hold(&self, partition: &'a Partition, now: Time) -> Hold {
        let request = partition
            .request
            .and_then(|id| self.book.requests.get(&id))
            .filter(|request| request.pool == self.pool.name);
        let is_going = matches!(
            partition.operation,
            PartitionOperation::Abandoning
                | PartitionOperation::Removing
                | PartitionOperation::Forcing
        );
        let frees_at = match request.map(|request| (request, request.phase, &request.ending)) {
            _ if is_going => Some(now),
            None | Some((_, RequestState::Overdue, _)) => None,
            Some((_, _, Some(ending))) => Some(ending.stop_at.max(now)),
            Some((request, ..)) => Some(
                request
                    .expires()
                    .unwrap_or(now + request.terms.duration)
                    .max(now)
                    + self.pool.grace,
            ),
        };
        let is_own = partition.pool == self.pool.name;
        Hold {
            owner: partition.owner.id.as_str().into(),
            weight: if is_own {
                (partition.devices.len() as u32, partition.memory_mib())
            } else {
                (0, 0)
            },
            frees_at,
            evictable: request
                .filter(|request| request.ending.is_none() && !is_going)
                .map(|request| (request.id, request.terms.priority)),
        }
    }

    pub fn situation(&self, now: Time) -> SchedulerInput {
        let mut wants = DemandCache::default();
        let overdue_owners = self.book.overdue_owners(now);
        // Or one whose victims do not let go would work its way through every lower hold.
        let overdue = self
            .book
            .requests
            .with_devices()
            .filter(|request| request.phase == RequestState::Overdue);
        let have_evicted: Vec<u64> = overdue
            .filter_map(|request| request.ending.as_ref()?.evicted_by)
            .collect();
        let queued = self
            .book
            .requests
            .queued()
            .filter(|request| request.pool == self.pool.name);
        let queue = queued.map(|request| {
            let want = wants.get(&request.ask, || self.want(&request.ask));
            let mut waiting = request.as_waiting(self.pool, want, &overdue_owners);
            waiting.may_evict &= !have_evicted.contains(&request.id);
            waiting
        });
        SchedulerInput {
            now,
            grace: self.pool.grace,
            quota: self.pool.quota,
            spaces: self.spaces.clone(),
            holds: self
                .book
                .partitions
                .values()
                .map(|partition| self.hold(partition, now))
                .collect(),
            queue: queue.collect(),
        }
    }

    pub(super) fn maker(&self, now: Time) -> DeviceAllocator<'_> {
        DeviceAllocator {
            stock: self,
            counters: self.book.counters,
            used: Vec::new(),
            now,
        }
    }
}

/// Gives spots their VFs and UUIDs. Its counters go back in the book.
pub(super) struct DeviceAllocator<'a> {
    stock: &'a PoolInventory<'a>,
    pub counters: PoolCounters,
    /// The VFs that have been given out, or are spoken for.
    pub used: Vec<PciAddress>,
    now: Time,
}

impl DeviceAllocator<'_> {
    /// `None` if the VF that is `named` is not free.
    pub fn device(
        &mut self,
        spot: &DevicePlacement,
        named: Option<PciAddress>,
    ) -> Option<PoolDevice> {
        let space = &self.stock.spaces[spot.space];
        let (gpu, kind) = (
            self.stock.sight.found(space.gpu)?.observed.gpu.as_ref()?,
            &space.card.kinds[spot.kind],
        );
        let is_it = |vf: &&Vf| {
            named.map_or(!self.used.contains(&vf.address), |named| {
                named == vf.address
            })
        };
        let has_vfs = gpu.catalogue.as_ref()?.sriov && gpu.cuda.is_none();
        let vf = if has_vfs {
            Some(self.stock.free_vfs(gpu).into_iter().find(is_it)?)
        } else {
            None
        };
        self.used.extend(vf.map(|vf| vf.address));
        Some(PoolDevice {
            form: if gpu.cuda.is_some() {
                DeviceForm::MigInstance
            } else {
                DeviceForm::Vgpu
            },
            vf: vf.map(|vf| vf.index),
            parent: vf.map_or(gpu.address, |vf| vf.address),
            type_id: kind.id.clone(),
            type_name: kind.name.clone(),
            start: spot.start,
            ..self.under_mps(gpu, kind.mib)
        })
    }

    pub fn under_mps(&mut self, gpu: &Gpu, memory_mib: u64) -> PoolDevice {
        self.counters.devices += 1;
        let card = gpu
            .serial
            .clone()
            .unwrap_or_else(|| gpu.address.to_string());
        PoolDevice {
            form: DeviceForm::Mps,
            gpu: gpu.address,
            vf: None,
            parent: gpu.address,
            uuid: derived_uuid(&format!("{card}/{}/{}", self.now, self.counters.devices)),
            interface: gpu.interface,
            type_id: TypeId::mps(),
            type_name: "MPS".to_owned(),
            memory_mib,
            start: None,
            stage: DeviceStage::ToMake,
            fault: None,
        }
    }

    pub fn devices(&mut self, spots: &[DevicePlacement]) -> Option<Vec<PoolDevice>> {
        spots.iter().map(|spot| self.device(spot, None)).collect()
    }
}
