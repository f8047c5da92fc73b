//! Chooses the GPU for a share, and whether it gets a MIG instance there. This module is pure.
//! `fallback` chooses again once MIG mode was tried.

use std::collections::BTreeSet;

use vgpuctl_core::capacity::{self, DeviceDemand, DevicePlacement};
use vgpuctl_core::model::{
    MigProfile, ObservedGpu, PciAddress, Problem, ProblemCode, ShareIsolation, SharePolicy,
    VgpuTypeId, not_under_mps, plural,
};
use vgpuctl_host::clients::is_mps;
use vgpuctl_host::share_libraries;

use super::rounding::{self, WAIVE_ISOLATION_HINT};
use super::{Share, ShareSpec, active_weight, policy, settings, shares_on_gpu};
use crate::pool::admission::bad_value;
use crate::pool::allocator::DeviceAllocator;
use crate::pool::{
    PoolDevice, PoolDeviceKind, PoolGpuAvailability, PoolHostContext, PoolInventory, PoolState,
};

/// MPS limits a client's threads and memory from Volta on.
const VOLTA_GENERATION: u32 = 7;

/// Chooses the GPU for one new share, and whether it gets a MIG instance there.
pub(super) struct SharePlacer<'a> {
    pub state: &'a PoolState,
    pub context: &'a PoolHostContext,
    pub inventory: &'a PoolInventory<'a>,
    pub spec: &'a ShareSpec,
    /// These GPUs are kept for shares that wait in the queue.
    pub kept: &'a BTreeSet<PciAddress>,
}

/// A GPU whose totals allow the share.
#[derive(Clone)]
struct ShareCandidateGpu<'a> {
    gpu: &'a ObservedGpu,
    policy: SharePolicy,
    max_inst: u32,
    /// This is the form of the GPU's other shares.
    form: Option<PoolDeviceKind>,
    /// The GPU has this much memory left for shares outside MIG.
    free_mib: u64,
    /// This problem says why the share gets no MIG instance here, though the GPU could have one.
    oversize: Option<Problem>,
    /// This is the smallest profile that has as much as is asked, if the share can be a MIG
    /// instance here.
    profile: Option<&'a MigProfile>,
    /// The share may be a MIG instance here, but the driver lists the profiles only once MIG mode
    /// is on.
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

/// Gives the form of a share outside MIG, on a GPU of this pool that has no other.
pub fn form_of_pool(pool: &vgpuctl_core::config::PoolConfig) -> PoolDeviceKind {
    if pool.mps || !share_libraries::ARE_BUILT {
        PoolDeviceKind::Mps
    } else {
        PoolDeviceKind::Library
    }
}

impl<'a> SharePlacer<'a> {
    /// All of a GPU's shares outside MIG have one form, since MPS's clients take no turns.
    fn form_outside_mig(&self, of_others: Option<PoolDeviceKind>) -> PoolDeviceKind {
        of_others
            .filter(|form| form.is_outside_mig())
            .unwrap_or(form_of_pool(self.inventory.pool))
    }

    /// Chooses a GPU and a device, and gives the device with that GPU's policy and `max_inst`. A
    /// MIG instance anywhere comes first, unless the spec waives isolation.
    pub fn place(
        &self,
        allocator: &mut DeviceAllocator<'_>,
        only: Option<PciAddress>,
        refusals: &mut Vec<Problem>,
    ) -> Option<(PoolDevice, SharePolicy, u32)> {
        let mut candidates = Vec::new();
        for gpu_report in self.context.gpus_of(&self.inventory.pool.name) {
            if only.is_none_or(|only| only == gpu_report.pci_address) {
                match self.check_gpu(gpu_report.pci_address) {
                    Ok(candidate) => candidates.push(candidate),
                    Err(problem) => refusals.push(problem),
                }
            }
        }

        let (candidate, device) = match self.spec.isolation {
            ShareIsolation::Required => {
                let placed = self.place_on_mig(allocator, &mut candidates);
                if placed.is_none() {
                    refusals.extend(
                        candidates
                            .iter()
                            .map(|candidate| self.why_no_instance(candidate)),
                    );
                }
                placed
            }
            ShareIsolation::Preferred => self
                .place_on_mig(allocator, &mut candidates)
                .or_else(|| self.place_outside_mig(allocator, &mut candidates, refusals)),
            ShareIsolation::Waived => self
                .place_outside_mig(allocator, &mut candidates, refusals)
                .or_else(|| self.place_on_mig(allocator, &mut candidates)),
        }?;
        Some((device, candidate.policy, candidate.max_inst))
    }

    fn place_on_mig(
        &self,
        allocator: &mut DeviceAllocator<'_>,
        candidates: &mut [ShareCandidateGpu<'a>],
    ) -> Option<(ShareCandidateGpu<'a>, PoolDevice)> {
        candidates.sort_by_key(|candidate| candidate.profile.map(|profile| profile.memory_mib));
        let types: Vec<VgpuTypeId> = candidates
            .iter()
            .filter_map(|candidate| Some(candidate.profile?.type_id()))
            .collect();
        let candidate_at = |placement: &DevicePlacement| {
            let capacity = &self.inventory.capacities[placement.gpu_index];
            let is_meant = |profile: &MigProfile| {
                profile.type_id() == capacity.placeable.types[placement.type_index].id
            };
            candidates.iter().find(|candidate| {
                candidate.gpu.address == capacity.address && candidate.profile.is_some_and(is_meant)
            })
        };
        let placements = capacity::place(
            &self.inventory.capacities,
            &DeviceDemand::Any {
                size: 1,
                types: types.into(),
            },
            &|placement| candidate_at(placement).is_some(),
        );
        if let Some((placement, candidate)) = placements
            .iter()
            .flatten()
            .find_map(|placement| Some((placement, candidate_at(placement)?)))
        {
            return Some((candidate.clone(), allocator.device(placement, None)?));
        }

        let candidate = candidates
            .iter()
            .find(|candidate| candidate.awaits_profiles)?;
        let device = PoolDevice {
            form: PoolDeviceKind::MigInstance,
            type_id: "mig".parse().ok()?,
            type_name: "MIG".to_owned(),
            ..allocator.outside_mig(candidate.gpu, PoolDeviceKind::Library, self.spec.memory_mib)
        };
        Some((candidate.clone(), device))
    }

    fn place_outside_mig(
        &self,
        allocator: &mut DeviceAllocator<'_>,
        candidates: &mut [ShareCandidateGpu<'a>],
        refusals: &mut Vec<Problem>,
    ) -> Option<(ShareCandidateGpu<'a>, PoolDevice)> {
        // The fullest GPU comes first, so that whole GPUs stay free.
        candidates.sort_by_key(|candidate| {
            (
                self.context
                    .suspect_addresses
                    .contains(&candidate.gpu.address),
                self.form_outside_mig(candidate.form) != form_of_pool(self.inventory.pool),
                candidate.form.is_none(),
                candidate.free_mib,
            )
        });
        for candidate in candidates {
            match self.check_outside_mig(candidate) {
                Ok(()) => {
                    let form = self.form_outside_mig(candidate.form);
                    let device = allocator.outside_mig(candidate.gpu, form, self.spec.memory_mib);
                    return Some((candidate.clone(), device));
                }
                Err(problem) => refusals.push(problem),
            }
        }
        None
    }

    /// Gives the GPU if it runs CUDA and is open to new devices.
    fn usable_gpu(&self, address: PciAddress) -> Result<&'a ObservedGpu, Problem> {
        let no_cuda = |cause: &str, remedy: &str| {
            Problem::invalid(
                ProblemCode::NoCuda,
                format!("{address} cannot run CUDA: {cause}"),
                remedy,
            )
        };
        let gpu = match (
            self.context.availability(address),
            self.context.gpu(address),
        ) {
            (
                PoolGpuAvailability::DriverNotReady(problem) | PoolGpuAvailability::Lost(problem),
                _,
            ) => {
                return Err(problem);
            }
            (PoolGpuAvailability::Served, Some(gpu)) => gpu,
            _ => return Err(no_room(address, "the pool has not taken it on yet")),
        };
        match (gpu.cuda, &self.context.cuda_driver_files) {
            _ if !gpu.capabilities.has_nvml => {
                return Err(no_cuda("it is not NVIDIA's", "use another GPU"));
            }
            _ if gpu.has_vgpu_driver() => {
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
            .inventory
            .capacities
            .iter()
            .all(|capacity| capacity.address != address || capacity.is_closed);
        if is_closed {
            Err(no_room(address, "it is cordoned, or has failed"))
        } else if self.inventory.is_booked(address) {
            Err(no_room(address, "a request has booked it"))
        } else {
            Ok(gpu)
        }
    }

    fn check_gpu(&self, address: PciAddress) -> Result<ShareCandidateGpu<'a>, Problem> {
        let gpu = self.usable_gpu(address)?;
        let percent = self.spec.percent;
        let memory_mib = self.spec.memory_mib;
        let others: Vec<(&Share, &PoolDevice)> = shares_on_gpu(self.state, address).collect();
        let (policy, max_inst) =
            self.policy_and_max_inst(address, others.first().map(|(share, _)| *share))?;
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
            .map(active_weight)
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
        let total_mib = rounding::total_mib(gpu);
        let form = others.first().map(|(_, device)| device.form);
        let usable_mib =
            rounding::usable_outside_mig(total_mib, gpu.cuda, self.form_outside_mig(form));
        let held_mib: u64 = self
            .state
            .devices_on(address)
            .map(|device| device.memory_mib)
            .sum();
        let free_mib = usable_mib
            .saturating_sub(held_mib)
            .saturating_sub(self.used_outside_shares(address));
        let mut candidate = ShareCandidateGpu {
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
            && !form.is_some_and(PoolDeviceKind::is_outside_mig)
            && self.may_use_mig(gpu, policy)
        {
            if let Some(profile) = rounding::smallest_profile(catalogue, limit, memory_mib) {
                candidate.oversize =
                    rounding::check_whole(address, catalogue, profile, limit, memory_mib).err();
                if candidate.oversize.is_none() {
                    candidate.profile = Some(profile);
                }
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
        if self.kept.contains(&address) {
            return Err(Problem {
                remedy: "join the queue with `share create --wait`, or try again later".into(),
                ..no_room(address, "it is kept for a share that waits in the queue")
            });
        }
        Ok(candidate)
    }

    /// Gives the memory of the processes that belong to no share and are not MPS itself.
    fn used_outside_shares(&self, gpu: PciAddress) -> u64 {
        let Some(gpu_report) = self.context.gpu_report(gpu) else {
            return 0;
        };
        let containers = &self.context.host_users().containers;
        let is_of_mps = |pid: u32| {
            let mut known = gpu_report
                .observed
                .gpu
                .iter()
                .flat_map(|gpu| &gpu.processes);
            known.any(|process| process.pid == pid && is_mps(process))
        };
        let loads = gpu_report
            .observed
            .load
            .iter()
            .flat_map(|load| load.processes.iter().flatten());
        let outside = loads.filter(|process| {
            !is_of_mps(process.pid)
                && !containers
                    .iter()
                    .any(|container| container.pids.contains(&process.pid))
        });
        outside
            .filter_map(|process| process.memory_bytes)
            .sum::<u64>()
            .div_ceil(1 << 20)
    }

    /// Gives the policy and the `max_inst` for the new share. A GPU's first share settles both.
    fn policy_and_max_inst(
        &self,
        gpu: PciAddress,
        first: Option<&Share>,
    ) -> Result<(SharePolicy, u32), Problem> {
        let asked = self.spec.policy;
        let defaults = settings::for_first_share(self.state, self.inventory.pool, gpu);
        let policy = first.map_or(asked.unwrap_or(defaults.policy), |share| share.policy);
        let max_inst = first.map_or(defaults.max_inst, |share| share.max_inst);
        if let Some(asked) = asked.filter(|asked| *asked != policy) {
            let message =
                format!("{gpu} is under policy {policy} while it has shares, and not {asked}");
            return Err(Problem::failed(
                ProblemCode::NoRoom,
                message,
                "ask for that policy, or for another GPU",
            ));
        }
        if self.spec.percent.is_none() && policy.needs_percent() {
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

    fn may_use_mig(&self, gpu: &ObservedGpu, policy: SharePolicy) -> bool {
        // MIG mode cannot be turned on under a process. MPS itself goes with the last share.
        let is_in_use = !gpu.mig_mode && gpu.processes.iter().any(|process| !is_mps(process));
        self.inventory.pool.mig
            && policy.is_static()
            && !is_in_use
            && self.spec.need_for_library().is_none()
    }

    /// Explains a candidate on which no MIG instance could be placed.
    fn why_no_instance(&self, candidate: &ShareCandidateGpu<'_>) -> Problem {
        let address = candidate.gpu.address;
        if let Some(oversize) = &candidate.oversize {
            return oversize.clone();
        }
        let is_capable = candidate
            .gpu
            .catalogue
            .as_ref()
            .is_some_and(|catalogue| catalogue.mig_capable);
        let no_mig = |cause: &str| {
            let message = format!("{address} can give no MIG instance for this share: {cause}");
            Problem::invalid(
                ProblemCode::NoMig,
                message,
                "use another GPU or pool, or leave out `--isolation required`",
            )
        };
        match candidate.profile {
            Some(profile) => self.no_room_for_profile(address, profile),
            None if !is_capable => no_mig("it has no MIG"),
            None if !self.inventory.pool.mig => no_mig("its pool has `mig = false`"),
            None if !candidate.policy.is_static() => {
                no_mig(&format!("policy {} has no fixed parts", candidate.policy))
            }
            None => no_room(
                address,
                "it is in use outside MIG, or has no instance that is large enough",
            ),
        }
    }

    /// Refuses a share whose profile does not fit, and adds a hint if the shares' own numbers would
    /// leave room.
    fn no_room_for_profile(&self, gpu: PciAddress, profile: &MigProfile) -> Problem {
        let mut refusal = no_room(
            gpu,
            format!(
                "it is cut into MIG instances, and a {} does not fit beside them",
                profile.name
            ),
        );
        let asked_mib: u64 = shares_on_gpu(self.state, gpu)
            .map(|(share, _)| share.memory_mib)
            .sum();
        let total_mib = self.context.gpu(gpu).map_or(0, rounding::total_mib);
        if asked_mib > 0 && asked_mib + self.spec.memory_mib <= total_mib {
            refusal.message += ". The shares' own numbers would fit, but MIG rounds each one up";
            refusal.remedy += &format!("; on a GPU with no instance, {WAIVE_ISOLATION_HINT}");
        }
        refusal
    }

    fn check_outside_mig(&self, candidate: &ShareCandidateGpu<'_>) -> Result<(), Problem> {
        let gpu = candidate.gpu;
        let address = gpu.address;
        let has_instances =
            candidate.form == Some(PoolDeviceKind::MigInstance) || !gpu.mig_instances.is_empty();
        // A user who would have had MIG here is not moved out of it without a word.
        if candidate.oversize.is_some()
            && (has_instances || self.spec.isolation != ShareIsolation::Waived)
        {
            return Err(self.why_no_instance(candidate));
        }
        if has_instances {
            return Err(match (candidate.profile, self.spec.need_for_library()) {
                (Some(profile), _) => self.no_room_for_profile(address, profile),
                (None, Some(need)) => Problem {
                    remedy: "use another GPU, or wait until this one has no MIG instance".into(),
                    ..no_room(
                        address,
                        format!("it is cut into MIG instances, and {need} needs vgpuctl's library"),
                    )
                },
                (None, None) => no_room(
                    address,
                    "it is cut into MIG instances, and one for this share does not fit beside them",
                ),
            });
        }
        if self.spec.memory_mib > candidate.free_mib {
            let cause = format!(
                "its shares, the driver and other processes leave {} MiB free",
                candidate.free_mib
            );
            return Err(no_room(address, cause));
        }
        let is_known =
            |uuid| shares_on_gpu(self.state, address).any(|(_, device)| device.uuid == uuid);
        let mut containers = self.context.host_users().containers.iter();
        if containers
            .any(|container| container.mount.gpu == address && !is_known(container.mount.uuid))
        {
            return Err(no_room(
                address,
                "a container runs on it whose share is not known any more",
            ));
        }
        if self.form_outside_mig(candidate.form) == PoolDeviceKind::Mps {
            self.check_mps(candidate)?;
        }
        Ok(())
    }

    fn check_mps(&self, candidate: &ShareCandidateGpu<'_>) -> Result<(), Problem> {
        let address = candidate.gpu.address;
        if let Some(need) = self.spec.need_for_library() {
            return Err(not_under_mps(need));
        }
        if candidate.policy.lends_time() {
            return Err(not_under_mps(format!("policy {}", candidate.policy)));
        }
        if candidate
            .gpu
            .cuda
            .is_none_or(|cuda| cuda.generation < VOLTA_GENERATION)
        {
            let message = format!("{address} is older than Volta, so MPS limits nothing on it");
            return Err(Problem::invalid(
                ProblemCode::NoMps,
                message,
                "use another GPU",
            ));
        }
        if !self.context.has_mps() {
            let message = format!(
                "a share of {address} needs MPS, and there is no {}",
                vgpuctl_host::mps::CONTROL_PROGRAM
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
