//! Whether a share is let in, and on which GPU and by which means. Pure.

use std::time::Duration;

use vgpuctl_core::capacity::{self, DeviceDemand, DevicePlacement};
use vgpuctl_core::config::{LONGEST_HOLD, PoolConfig};
use vgpuctl_core::model::{
    Gpu, MigProfile, Name, PciAddress, Problem, ProblemCode, ShareIsolation, SharePolicy,
    SharePriority, Time, TypeId, in_days, listed, plural,
};

use super::rounding::{self, WAIVE};
use super::{Lease, Share, member, needs_mark, on_gpu, policy, reserve_names};
use crate::pool::admission::{
    bad_value, check_running, check_weight, in_order, longest_time, over_quota, pools_for_new,
};
use crate::pool::inventory::DeviceAllocator;
use crate::pool::{
    DeviceForm, GpuAvailability, Owner, Partition, PoolContext, PoolDevice, PoolInventory,
    PoolState, User,
};

/// MPS limits a client's threads and memory from Volta on.
const VOLTA: u32 = 7;
const MPS_PROCESS: &str = "nvidia-cuda-mps";

#[derive(Clone, Copy, Debug)]
pub enum GpuChoice {
    Address(PciAddress),
    /// As nvidia-smi numbers them.
    Index(u32),
}

#[derive(Clone, Debug)]
pub struct ShareSpec {
    pub name: Name,
    pub pool: Option<Name>,
    pub gpu: Option<GpuChoice>,
    pub percent: Option<u32>,
    pub memory_mib: u64,
    pub priority: SharePriority,
    pub policy: Option<SharePolicy>,
    pub lease: Option<Duration>,
    pub isolation: ShareIsolation,
}

impl ShareSpec {
    fn check(&self) -> Result<(), Problem> {
        match self.percent {
            Some(percent @ (0 | 101..)) => Err(bad_value(
                format!("{percent} is no percentage of a GPU"),
                "ask for 1 to 100",
            )),
            _ if self.memory_mib == 0 => {
                Err(bad_value("a share needs memory", "ask for 1 MiB or more"))
            }
            _ if self
                .lease
                .is_some_and(|lease| lease < Duration::from_secs(1) || lease > LONGEST_HOLD) =>
            {
                Err(bad_value(
                    "the lease is too short or too long",
                    "ask for 1 s to 366 days",
                ))
            }
            _ => self
                .policy
                .and_then(SharePolicy::refusal)
                .map_or(Ok(()), Err),
        }
    }

    fn address(&self, sight: &PoolContext) -> Result<Option<PciAddress>, Problem> {
        let address = |choice| match choice {
            GpuChoice::Address(address) => Ok(address),
            GpuChoice::Index(index) => sight
                .gpus_by_index()
                .nth(index as usize)
                .map(|gpu| gpu.address)
                .ok_or_else(|| {
                    let all = listed(
                        sight
                            .gpus_by_index()
                            .zip(0..)
                            .map(|(gpu, index)| format!("{index} ({})", gpu.address)),
                    );
                    bad_value(
                        format!("there is no GPU {index}"),
                        format!("this host has [{all}]"),
                    )
                }),
        };
        self.gpu.map(address).transpose()
    }
}

pub fn create(
    book: &mut PoolState,
    sight: &PoolContext,
    now: Time,
    user: &User,
    order: &ShareSpec,
) -> Result<(), Vec<Problem>> {
    let check = || {
        order.check()?;
        check_running(sight)?;
        let pools = pools_for_new(book, sight, now, user, order.pool.as_ref(), &order.name)?;
        Ok((pools, order.address(sight)?))
    };
    let (pools, address) = check().map_err(|problem| vec![problem])?;
    let mut refusals = Vec::new();
    for pool in &pools {
        let longest = longest_time(pool, user);
        if let Some(longest) =
            longest.filter(|longest| order.lease.is_some_and(|lease| lease > *longest))
        {
            refusals.push(over_quota(
                pool,
                format!("a share for up to {}", in_days(longest)),
            ));
            continue;
        }
        let stock = PoolInventory::for_shares(pool, book, sight);
        let mut maker = stock.maker(now);
        let placer = SharePlacer {
            book,
            sight,
            stock: &stock,
            order,
        };
        let Some((device, policy, max_inst)) = placer.place(&mut maker, address, &mut refusals)
        else {
            continue;
        };
        if let Err(problem) = placer.check_quota(&user.owner, &device) {
            refusals.push(problem);
            continue;
        }
        let is_free = |number: &u32| book.shares().all(|(_, other, _)| other.number != *number);
        let ShareSpec {
            percent,
            memory_mib,
            priority,
            lease,
            ..
        } = *order;
        let lease = lease.map(|duration| Lease {
            duration,
            renewed: now,
        });
        let mig_refusal = on_gpu(book, device.gpu).find_map(|(other, _)| other.mig_refusal.clone());
        let share = Share {
            number: (1..).find(is_free).unwrap_or(0),
            percent,
            memory_mib,
            priority,
            policy,
            max_inst,
            lease,
            mig_refusal,
            isolation: order.isolation,
            deadline: longest.map(|longest| now + longest),
            has_marked_device: needs_mark(book, &user.owner, &order.name),
        };
        book.counters = maker.counters;
        let change = format!("create in {} with {device}", pool.name);
        let new = Partition::new(
            order.name.clone(),
            &pool.name,
            &user.owner,
            vec![device],
            now,
            book.counters.devices,
        );
        let new = Partition {
            share: Some(share),
            ..new
        };
        book.notes.push(new.note(Some(&user.owner), change));
        book.partitions.insert(order.name.clone(), new);
        reserve_names(book);
        return Ok(());
    }
    if refusals.is_empty() {
        let which = address.map_or("a GPU".to_owned(), |address| format!("the GPU {address}"));
        let message = format!(
            "{which} is not in the pool {}",
            listed(pools.iter().map(|pool| &pool.name))
        );
        refusals.push(Problem::invalid(
            ProblemCode::NeverFits,
            message,
            "`vgpuctl pool devices` lists the GPUs",
        ));
    }
    Err(in_order(refusals))
}

pub(super) struct SharePlacer<'a> {
    pub book: &'a PoolState,
    pub sight: &'a PoolContext,
    pub stock: &'a PoolInventory<'a>,
    pub order: &'a ShareSpec,
}

/// A GPU whose totals allow the share.
#[derive(Clone)]
struct CandidateGpu<'a> {
    gpu: &'a Gpu,
    policy: SharePolicy,
    max_inst: u32,
    /// That of its other shares.
    form: Option<DeviceForm>,
    /// This is what it has left for shares under MPS.
    free_mib: u64,
    /// This says why the share gets no MIG instance here, though the GPU could have one.
    oversize: Option<Problem>,
    /// The smallest that has as much as is asked, if the share can be a MIG instance here.
    profile: Option<&'a MigProfile>,
    /// The share may be a MIG instance here, but the driver lists the profiles only once MIG mode is on.
    awaits_profiles: bool,
}

fn no_room(gpu: PciAddress, cause: impl std::fmt::Display) -> Problem {
    let remedy = "ask for less, or remove a share; `vgpuctl share list` shows yours";
    Problem::failed(
        ProblemCode::NoRoom,
        format!("{gpu} has no room for that: {cause}"),
        remedy,
    )
}

impl<'a> SharePlacer<'a> {
    /// The quota counts what the device has, which under MIG is more than was asked.
    pub fn check_quota(&self, owner: &Owner, device: &PoolDevice) -> Result<(), Problem> {
        let pool = self.stock.pool;
        let check = |mib: u64| check_weight(pool, (1, mib), self.book.held_by(owner, &pool.name));
        check(device.memory_mib).map_err(|mut refusal| {
            if check(self.order.memory_mib).is_ok() {
                refusal.message += &format!(
                    "; MIG rounds the {} MiB up to a {}",
                    self.order.memory_mib, device.type_name
                );
                refusal.remedy += &format!("; {WAIVE}");
            }
            refusal
        })
    }

    /// A MIG instance anywhere comes before MPS, unless the order waives it.
    pub fn place(
        &self,
        maker: &mut DeviceAllocator<'_>,
        only: Option<PciAddress>,
        refusals: &mut Vec<Problem>,
    ) -> Option<(PoolDevice, SharePolicy, u32)> {
        let gpus = self
            .sight
            .gpus_of(&self.stock.pool.name)
            .map(|found| found.pci_address);
        let vetted = gpus
            .filter(|gpu| only.is_none_or(|only| only == *gpu))
            .map(|gpu| self.vet(gpu));
        let mut candidates: Vec<CandidateGpu<'_>> = vetted
            .filter_map(|own| own.map_err(|problem| refusals.push(problem)).ok())
            .collect();

        let (own, device) = match self.order.isolation {
            ShareIsolation::Required => {
                let placed = self.place_on_mig(maker, &mut candidates);
                if placed.is_none() {
                    refusals.extend(candidates.iter().map(|own| self.why_no_instance(own)));
                }
                placed
            }
            ShareIsolation::Preferred => self
                .place_on_mig(maker, &mut candidates)
                .or_else(|| self.place_under_mps(maker, &mut candidates, refusals)),
            ShareIsolation::Waived => self
                .place_under_mps(maker, &mut candidates, refusals)
                .or_else(|| self.place_on_mig(maker, &mut candidates)),
        }?;
        Some((device, own.policy, own.max_inst))
    }

    fn place_on_mig(
        &self,
        maker: &mut DeviceAllocator<'_>,
        candidates: &mut [CandidateGpu<'a>],
    ) -> Option<(CandidateGpu<'a>, PoolDevice)> {
        candidates.sort_by_key(|own| own.profile.map(|profile| profile.memory_mib));
        let types: Vec<TypeId> = candidates
            .iter()
            .filter_map(|own| Some(own.profile?.type_id()))
            .collect();
        let candidate_at = |spot: &DevicePlacement| {
            let space = &self.stock.spaces[spot.space];
            let is_meant =
                |profile: &MigProfile| profile.type_id() == space.card.kinds[spot.kind].id;
            candidates
                .iter()
                .find(|own| own.gpu.address == space.gpu && own.profile.is_some_and(is_meant))
        };
        let spots = capacity::place(
            &self.stock.spaces,
            &DeviceDemand::Any {
                size: 1,
                types: types.into(),
            },
            &|spot| candidate_at(spot).is_some(),
        );
        if let Some((spot, own)) = spots
            .iter()
            .flatten()
            .find_map(|spot| Some((spot, candidate_at(spot)?)))
        {
            return Some((own.clone(), maker.device(spot, None)?));
        }

        let own = candidates.iter().find(|own| own.awaits_profiles)?;
        let device = PoolDevice {
            form: DeviceForm::MigInstance,
            type_id: "mig".parse().ok()?,
            type_name: "MIG".to_owned(),
            ..maker.under_mps(own.gpu, self.order.memory_mib)
        };
        Some((own.clone(), device))
    }

    fn place_under_mps(
        &self,
        maker: &mut DeviceAllocator<'_>,
        candidates: &mut [CandidateGpu<'a>],
        refusals: &mut Vec<Problem>,
    ) -> Option<(CandidateGpu<'a>, PoolDevice)> {
        // The fullest first, so that whole GPUs stay free.
        candidates.sort_by_key(|own| {
            (
                self.sight.suspects.contains(&own.gpu.address),
                own.form.is_none(),
                own.free_mib,
            )
        });
        let chosen = candidates.iter().find(|own| {
            self.vet_for_mps(own)
                .map_err(|problem| refusals.push(problem))
                .is_ok()
        })?;
        Some((
            chosen.clone(),
            maker.under_mps(chosen.gpu, self.order.memory_mib),
        ))
    }

    /// A GPU that runs CUDA, and from which more may be cut.
    fn usable(&self, address: PciAddress) -> Result<&'a Gpu, Problem> {
        let no_cuda = |cause: &str, remedy: &str| {
            Problem::invalid(
                ProblemCode::NoCuda,
                format!("{address} cannot run CUDA: {cause}"),
                remedy,
            )
        };
        let gpu = match (self.sight.standing(address), self.sight.gpu(address)) {
            (GpuAvailability::Unseen(problem) | GpuAvailability::Lost(problem), _) => {
                return Err(problem);
            }
            (GpuAvailability::Served, Some(gpu)) => gpu,
            _ => return Err(no_room(address, "the pool has not taken it on yet")),
        };
        match (gpu.cuda, &self.sight.userland) {
            _ if !gpu.requires_a_driver() => {
                return Err(no_cuda("it is not NVIDIA's", "use another GPU"));
            }
            _ if gpu.catalogue.as_ref().is_some_and(|own| own.vgpu_host) => {
                let remedy = "containers need NVIDIA's compute driver; on this host, use a partition and a VM";
                return Err(no_cuda("it has the vGPU host driver", remedy));
            }
            (None, _) | (_, None) => {
                return Err(no_cuda(
                    "its driver gives it no compute capability",
                    "check that `nvidia-smi` works",
                ));
            }
            (_, Some(Err(problem))) => return Err(problem.clone()),
            (Some(_), Some(Ok(_))) => {}
        }
        let is_closed = self
            .stock
            .spaces
            .iter()
            .all(|space| space.gpu != address || space.is_closed);
        if is_closed {
            Err(no_room(address, "it is cordoned, or has failed"))
        } else {
            Ok(gpu)
        }
    }

    fn vet(&self, address: PciAddress) -> Result<CandidateGpu<'a>, Problem> {
        let (
            gpu,
            &ShareSpec {
                percent,
                memory_mib,
                ..
            },
            pool,
        ) = (self.usable(address)?, self.order, self.stock.pool);
        let others: Vec<(&Share, &PoolDevice)> = on_gpu(self.book, address).collect();
        let (policy, max_inst) =
            self.terms(address, pool, others.first().map(|(share, _)| *share))?;
        if others.len() >= max_inst as usize {
            return Err(no_room(
                address,
                format!(
                    "it has {}, which is its `max_inst`",
                    plural(others.len(), "share")
                ),
            ));
        }
        let taken: u32 = others.iter().filter_map(|(share, _)| share.percent).sum();
        let members: Vec<_> = [percent]
            .into_iter()
            .chain(others.iter().map(|(share, _)| share.percent))
            .map(member)
            .collect();
        let limits = policy::limits(policy, max_inst, &members);
        if taken + percent.unwrap_or(0) > 100 {
            return Err(no_room(
                address,
                format!(
                    "its shares have {taken}%, and {}% more would pass 100%",
                    percent.unwrap_or(0)
                ),
            ));
        }
        if limits.contains(&Some(0)) {
            return Err(no_room(
                address,
                "nothing would be left for the shares that have no percentage",
            ));
        }
        let total_mib = gpu
            .catalogue
            .as_ref()
            .and_then(|own| own.memory_mib)
            .unwrap_or(0);
        let usable_mib = rounding::usable_under_mps(total_mib, gpu.cuda);
        let on_it = self
            .book
            .devices()
            .filter(|(_, device)| device.gpu == address);
        let held_mib: u64 = on_it.map(|(_, device)| device.memory_mib).sum();
        let free_mib = usable_mib
            .saturating_sub(held_mib)
            .saturating_sub(self.used_outside_shares(address));
        let form = others.first().map(|(_, device)| device.form);
        let mut candidate = CandidateGpu {
            gpu,
            policy,
            max_inst,
            form,
            free_mib,
            oversize: None,
            profile: None,
            awaits_profiles: false,
        };
        if let Some(limit) = limits[0]
            && let Some(catalogue) = &gpu.catalogue
            && form != Some(DeviceForm::Mps)
            && self.may_use_mig(gpu, policy)
        {
            if let Some(profile) = rounding::smallest_profile(catalogue, limit, memory_mib) {
                candidate.oversize =
                    rounding::check_whole(address, catalogue, profile, limit, memory_mib).err();
                candidate.profile = if candidate.oversize.is_none() {
                    Some(profile)
                } else {
                    None
                };
            }
            candidate.awaits_profiles =
                catalogue.mig_capable && catalogue.profiles.is_empty() && !gpu.mig_mode;
        }
        let most_mib = if candidate.awaits_profiles {
            total_mib
        } else {
            usable_mib
        };
        if memory_mib > most_mib && candidate.profile.is_none() {
            let message = format!(
                "{memory_mib} MiB can never fit on {address}: the driver leaves {usable_mib} of its {total_mib} MiB"
            );
            return Err(Problem::invalid(
                ProblemCode::NeverFits,
                message,
                "ask for less",
            ));
        }
        Ok(candidate)
    }

    /// Gives the memory of the processes that belong to no share and are not MPS itself.
    fn used_outside_shares(&self, gpu: PciAddress) -> u64 {
        let Some(found) = self.sight.found(gpu) else {
            return 0;
        };
        let containers = &self.sight.report.observed.usage.containers;
        let is_of_mps = |pid: u32| {
            let mut known = found.observed.gpu.iter().flat_map(|own| &own.processes);
            known.any(|own| own.pid == pid && own.name.starts_with(MPS_PROCESS))
        };
        let loads = found
            .observed
            .load
            .iter()
            .flat_map(|load| load.processes.iter().flatten());
        let outside = loads.filter(|own| {
            !is_of_mps(own.pid) && !containers.iter().any(|c| c.pids.contains(&own.pid))
        });
        outside
            .filter_map(|own| own.memory_bytes)
            .sum::<u64>()
            .div_ceil(1 << 20)
    }

    /// A GPU's first share settles its policy and its `max_inst`.
    fn terms(
        &self,
        gpu: PciAddress,
        pool: &PoolConfig,
        first: Option<&Share>,
    ) -> Result<(SharePolicy, u32), Problem> {
        let asked = self.order.policy;
        let (policy, max_inst) = first
            .map_or((asked.unwrap_or(pool.policy), pool.max_inst), |own| {
                (own.policy, own.max_inst)
            });
        if let Some(asked) = asked.filter(|asked| *asked != policy) {
            let message =
                format!("{gpu} is under policy {policy} while it has shares, and not {asked}");
            return Err(Problem::failed(
                ProblemCode::NoRoom,
                message,
                "ask for that policy, or for another GPU",
            ));
        }
        if self.order.percent.is_none()
            && matches!(policy, SharePolicy::Fixed | SharePolicy::Weighted)
        {
            let remedy = format!(
                "give --percent, or GPU_CONTAINER_QUOTA_PERCENT; policy {} takes shares without",
                SharePolicy::Hybrid
            );
            return Err(bad_value(
                format!("policy {policy} needs a percentage"),
                remedy,
            ));
        }
        Ok((policy, max_inst))
    }

    fn may_use_mig(&self, gpu: &Gpu, policy: SharePolicy) -> bool {
        // MIG mode cannot be turned on under a process. MPS itself goes with the last share.
        let is_in_use = !gpu.mig_mode
            && gpu
                .processes
                .iter()
                .any(|own| !own.name.starts_with(MPS_PROCESS));
        let is_static = matches!(policy, SharePolicy::Fixed | SharePolicy::Average);
        self.stock.pool.mig && is_static && !is_in_use
    }

    /// Explains a candidate on which no MIG instance could be placed.
    fn why_no_instance(&self, candidate: &CandidateGpu<'_>) -> Problem {
        let address = candidate.gpu.address;
        if let Some(oversize) = &candidate.oversize {
            return oversize.clone();
        }
        let is_capable = candidate
            .gpu
            .catalogue
            .as_ref()
            .is_some_and(|own| own.mig_capable);
        let never = |cause: &str| {
            let message = format!("{address} can give no MIG instance for this share: {cause}");
            Problem::invalid(
                ProblemCode::NoMig,
                message,
                "use another GPU or pool, or leave out `--isolation required`",
            )
        };
        match candidate.profile {
            Some(profile) => self.rounded_out(address, profile),
            None if !is_capable => never("it has no MIG"),
            None if !self.stock.pool.mig => never("its pool has `mig = false`"),
            None if !matches!(candidate.policy, SharePolicy::Fixed | SharePolicy::Average) => {
                never(&format!("policy {} needs MPS", candidate.policy))
            }
            None => no_room(
                address,
                "it is in use outside MIG, or has no instance that is large enough",
            ),
        }
    }

    /// Says so if the shares' own numbers would leave room.
    fn rounded_out(&self, gpu: PciAddress, profile: &MigProfile) -> Problem {
        let mut refusal = no_room(
            gpu,
            format!(
                "it is cut into MIG instances, and a {} does not fit beside them",
                profile.name
            ),
        );
        let asked_mib: u64 = on_gpu(self.book, gpu)
            .map(|(share, _)| share.memory_mib)
            .sum();
        let total_mib = self
            .sight
            .gpu(gpu)
            .and_then(|own| own.catalogue.as_ref()?.memory_mib)
            .unwrap_or(0);
        if asked_mib > 0 && asked_mib + self.order.memory_mib <= total_mib {
            refusal.message += ". The shares' own numbers would fit, but MIG rounds each one up";
            refusal.remedy += &format!("; on a GPU with no instance, {WAIVE}");
        }
        refusal
    }

    fn vet_for_mps(&self, candidate: &CandidateGpu<'_>) -> Result<(), Problem> {
        let (gpu, address) = (candidate.gpu, candidate.gpu.address);
        let is_cut =
            candidate.form == Some(DeviceForm::MigInstance) || !gpu.mig_instances.is_empty();
        // A user who would have had MIG here is not moved under MPS without a word.
        if candidate.oversize.is_some()
            && (is_cut || self.order.isolation != ShareIsolation::Waived)
        {
            return Err(self.why_no_instance(candidate));
        }
        if is_cut {
            return Err(candidate.profile.map_or_else(
                || {
                    no_room(
                        address,
                        "it is cut into MIG instances, and one for this share does not fit beside them",
                    )
                },
                |profile| self.rounded_out(address, profile),
            ));
        }
        if self.order.memory_mib > candidate.free_mib {
            let cause = format!(
                "its shares, the driver and other processes leave {} MiB free",
                candidate.free_mib
            );
            return Err(no_room(address, cause));
        }
        let is_known = |uuid| on_gpu(self.book, address).any(|(_, device)| device.uuid == uuid);
        if self
            .sight
            .report
            .observed
            .usage
            .containers
            .iter()
            .any(|own| own.ticket.gpu == address && !is_known(own.ticket.uuid))
        {
            return Err(no_room(
                address,
                "a container runs on it whose share is not known any more",
            ));
        }
        if gpu.cuda.is_none_or(|cuda| cuda.generation < VOLTA) {
            let message = format!("{address} is older than Volta, so MPS limits nothing on it");
            return Err(Problem::invalid(
                ProblemCode::NoMps,
                message,
                "use another GPU",
            ));
        }
        if !self
            .sight
            .userland
            .iter()
            .flatten()
            .any(|userland| userland.has_mps)
        {
            let message = format!(
                "a share of {address} needs MPS, and there is no {}",
                vgpuctl_host::mps::CONTROL
            );
            return Err(Problem::invalid(
                ProblemCode::NoMps,
                message,
                "install the driver's compute utilities",
            ));
        }
        Ok(())
    }
}
