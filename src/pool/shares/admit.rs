//! Whether a share is let in, and on which GPU and by which means. Pure.

use std::time::Duration;

use super::{Lease, Priority, Share, member, on_gpu, policy};
use crate::config::{LONGEST_HOLD, Pool};
use crate::model::{
    Catalogue, Gpu, MigProfile, Name, PciAddress, Problem, SharePolicy, TypeId, listed, plural,
};
use crate::pool::partitions::{bad_value, check_name, check_weight};
use crate::pool::room::{self, Spot, Want};
use crate::pool::stock::Maker;
use crate::pool::{Book, Device, Form, Partition, Sight, Standing, Stock, Time, User};

/// MPS limits a client's threads and memory from Volta on.
const VOLTA: u32 = 7;

#[derive(Clone, Copy, Debug)]
pub enum GpuChoice {
    Address(PciAddress),
    /// As nvidia-smi numbers them.
    Index(u32),
}

#[derive(Clone, Debug)]
pub struct Order {
    pub name: Name,
    pub pool: Option<Name>,
    pub gpu: Option<GpuChoice>,
    pub percent: Option<u32>,
    pub memory_mib: u64,
    pub priority: Priority,
    pub policy: Option<SharePolicy>,
    pub lease: Option<Duration>,
}

impl Order {
    fn check(&self) -> Result<(), Problem> {
        match self.percent {
            Some(percent @ (0 | 101..)) => {
                Err(bad_value(format!("{percent} is no percentage of a GPU"), "ask for 1 to 100"))
            }
            _ if self.memory_mib == 0 => Err(bad_value("a share needs memory", "ask for 1 MiB or more")),
            _ if self.lease.is_some_and(|lease| lease < Duration::from_secs(1) || lease > LONGEST_HOLD) => {
                Err(bad_value("the lease is too short or too long", "ask for 1 s to 366 days"))
            }
            _ => self.policy.and_then(SharePolicy::refusal).map_or(Ok(()), Err),
        }
    }

    fn address(&self, sight: &Sight) -> Result<Option<PciAddress>, Problem> {
        let address = |choice| match choice {
            GpuChoice::Address(address) => Ok(address),
            GpuChoice::Index(index) => {
                sight.nvidia_gpus().nth(index as usize).map(|gpu| gpu.address).ok_or_else(|| {
                    let all = listed(
                        sight.nvidia_gpus().zip(0..).map(|(gpu, index)| format!("{index} ({})", gpu.address)),
                    );
                    bad_value(format!("there is no GPU {index}"), format!("this host has [{all}]"))
                })
            }
        };
        self.gpu.map(address).transpose()
    }
}

pub fn create(
    book: &mut Book,
    sight: &Sight,
    now: Time,
    user: &User,
    order: &Order,
) -> Result<(), Vec<Problem>> {
    let check = || {
        order.check()?;
        sight.halt.clone().map_or(Ok(()), Err)?;
        let pools = user.pools_for(&sight.pools, order.pool.as_ref())?;
        check_name(book, user, &order.name)?;
        Ok((pools, order.address(sight)?))
    };
    let (pools, address) = check().map_err(|problem| vec![problem])?;
    let mut refusals = Vec::new();
    for pool in &pools {
        let stock = Stock::for_shares(pool, book, sight);
        let mut maker = stock.maker(now);
        let admission = Admission { book, sight, stock: &stock, order };
        let Some((device, policy, max_inst)) = admission.place(&mut maker, address, &mut refusals) else {
            continue;
        };
        if let Err(problem) =
            check_weight(pool, (1, device.memory_mib), book.held_by(&user.owner, &pool.name))
        {
            refusals.push(problem);
            continue;
        }
        let is_free = |number: &u32| book.shares().all(|(_, other, _)| other.number != *number);
        let Order { percent, memory_mib, priority, lease, .. } = *order;
        let lease = lease.map(|duration| Lease { duration, renewed: now });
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
        let new = Partition { share: Some(share), ..new };
        book.notes.push(new.note(Some(&user.owner), change));
        book.partitions.insert(order.name.clone(), new);
        return Ok(());
    }
    if refusals.is_empty() {
        let which = address.map_or("a GPU".to_owned(), |address| format!("the GPU {address}"));
        let message = format!("{which} is not in the pool {}", listed(pools.iter().map(|pool| &pool.name)));
        refusals.push(Problem::invalid("never-fits", message, "`vgpuctl pool devices` lists the GPUs"));
    }
    // That it may fit later matters more than that it never fits elsewhere.
    refusals.sort_by_key(|problem| problem.kind);
    refusals.dedup();
    Err(refusals)
}

pub(super) struct Admission<'a> {
    pub book: &'a Book,
    pub sight: &'a Sight,
    pub stock: &'a Stock<'a>,
    pub order: &'a Order,
}

/// A GPU whose totals allow the share.
struct Candidate<'a> {
    gpu: &'a Gpu,
    policy: SharePolicy,
    max_inst: u32,
    /// That of its other shares.
    form: Option<Form>,
    free_mib: u64,
    /// The smallest that has as much as is asked, if the share can be a MIG instance here.
    profile: Option<&'a MigProfile>,
    /// The share may be a MIG instance here, but the driver lists the profiles only once MIG mode is on.
    awaits_profiles: bool,
}

fn no_room(gpu: PciAddress, cause: impl std::fmt::Display) -> Problem {
    let remedy = "ask for less, or remove a share; `vgpuctl share list` shows yours";
    Problem::failed("no-room", format!("{gpu} has no room for that: {cause}"), remedy)
}

impl<'a> Admission<'a> {
    /// A MIG instance anywhere comes before MPS.
    pub fn place(
        &self,
        maker: &mut Maker<'_>,
        only: Option<PciAddress>,
        refusals: &mut Vec<Problem>,
    ) -> Option<(Device, SharePolicy, u32)> {
        let gpus = self.sight.gpus_of(&self.stock.pool.name).map(|found| found.pci_address);
        let vetted = gpus.filter(|gpu| only.is_none_or(|only| only == *gpu)).map(|gpu| self.vet(gpu));
        let mut candidates: Vec<Candidate<'_>> =
            vetted.filter_map(|own| own.map_err(|problem| refusals.push(problem)).ok()).collect();

        candidates.sort_by_key(|own| own.profile.map(|profile| profile.memory_mib));
        let types: Vec<TypeId> = candidates.iter().filter_map(|own| Some(own.profile?.type_id())).collect();
        let candidate_at = |spot: &Spot| {
            let space = &self.stock.spaces[spot.space];
            let is_meant = |profile: &MigProfile| profile.type_id() == space.card.kinds[spot.kind].id;
            candidates.iter().find(|own| own.gpu.address == space.gpu && own.profile.is_some_and(is_meant))
        };
        let spots = room::place(&self.stock.spaces, &Want::Any { size: 1, types: types.into() }, &|spot| {
            candidate_at(spot).is_some()
        });
        if let Some((spot, own)) = spots.iter().flatten().find_map(|spot| Some((spot, candidate_at(spot)?))) {
            return Some((maker.device(spot, None)?, own.policy, own.max_inst));
        }

        if let Some(own) = candidates.iter().find(|own| own.awaits_profiles) {
            let device = Device {
                form: Form::MigInstance,
                type_id: "mig".parse().ok()?,
                type_name: "MIG".to_owned(),
                ..maker.under_mps(own.gpu, self.order.memory_mib)
            };
            return Some((device, own.policy, own.max_inst));
        }

        // The fullest first, so that whole GPUs stay free.
        candidates.sort_by_key(|own| {
            (self.sight.suspects.contains(&own.gpu.address), own.form.is_none(), own.free_mib)
        });
        let chosen = candidates
            .iter()
            .find(|own| self.vet_for_mps(own).map_err(|problem| refusals.push(problem)).is_ok())?;
        Some((maker.under_mps(chosen.gpu, self.order.memory_mib), chosen.policy, chosen.max_inst))
    }

    /// A GPU that runs CUDA, and from which more may be cut.
    fn usable(&self, address: PciAddress) -> Result<&'a Gpu, Problem> {
        let no_cuda = |cause: &str, remedy: &str| {
            Problem::invalid("no-cuda", format!("{address} cannot run CUDA: {cause}"), remedy)
        };
        let gpu = match (self.sight.standing(address), self.sight.gpu(address)) {
            (Standing::Unseen(problem) | Standing::Lost(problem), _) => return Err(problem),
            (Standing::Served, Some(gpu)) => gpu,
            _ => return Err(no_room(address, "the pool has not taken it on yet")),
        };
        match (gpu.cuda, &self.sight.userland) {
            _ if !gpu.id.is_nvidia() => return Err(no_cuda("it is not NVIDIA's", "use another GPU")),
            _ if gpu.catalogue.as_ref().is_some_and(|own| own.vgpu_host) => {
                let remedy =
                    "containers need NVIDIA's compute driver; on this host, use a partition and a VM";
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
        let is_closed = self.stock.spaces.iter().all(|space| space.gpu != address || space.is_closed);
        if is_closed { Err(no_room(address, "it is cordoned, or has failed")) } else { Ok(gpu) }
    }

    fn vet(&self, address: PciAddress) -> Result<Candidate<'a>, Problem> {
        let (gpu, &Order { percent, memory_mib, .. }, pool) =
            (self.usable(address)?, self.order, self.stock.pool);
        let others: Vec<(&Share, &Device)> = on_gpu(self.book, address).collect();
        let (policy, max_inst) = self.terms(address, pool, others.first().map(|(share, _)| *share))?;
        let total_mib = gpu.catalogue.as_ref().and_then(|own| own.memory_mib).unwrap_or(0);
        if memory_mib > total_mib {
            let message = format!("{memory_mib} MiB can never fit on {address}, which has {total_mib}");
            return Err(Problem::invalid("never-fits", message, "ask for less"));
        }
        if others.len() >= max_inst as usize {
            return Err(no_room(
                address,
                format!("it has {}, which is its `max_inst`", plural(others.len(), "share")),
            ));
        }
        let taken: u32 = others.iter().filter_map(|(share, _)| share.percent).sum();
        let members: Vec<_> =
            [percent].into_iter().chain(others.iter().map(|(share, _)| share.percent)).map(member).collect();
        let limits = policy::limits(policy, max_inst, &members);
        if taken + percent.unwrap_or(0) > 100 {
            return Err(no_room(
                address,
                format!("its shares have {taken}%, and {}% more would pass 100%", percent.unwrap_or(0)),
            ));
        }
        if limits.contains(&Some(0)) {
            return Err(no_room(address, "nothing would be left for the shares that have no percentage"));
        }
        let held = self
            .book
            .devices()
            .filter(|(_, device)| device.gpu == address)
            .map(|(_, device)| device.memory_mib);
        let free_mib = total_mib.saturating_sub(held.sum());
        if memory_mib > free_mib {
            return Err(no_room(address, format!("{free_mib} of its {total_mib} MiB are free")));
        }
        let form = others.first().map(|(_, device)| device.form);
        let mut candidate =
            Candidate { gpu, policy, max_inst, form, free_mib, profile: None, awaits_profiles: false };
        if let Some(limit) = limits[0]
            && let Some(catalogue) = &gpu.catalogue
            && form != Some(Form::Mps)
            && self.may_use_mig(gpu, policy)
        {
            candidate.profile = self.profile(catalogue, limit);
            candidate.awaits_profiles =
                catalogue.mig_capable && catalogue.profiles.is_empty() && !gpu.mig_mode;
        }
        Ok(candidate)
    }

    /// A GPU's first share settles its policy and its `max_inst`.
    fn terms(
        &self,
        gpu: PciAddress,
        pool: &Pool,
        first: Option<&Share>,
    ) -> Result<(SharePolicy, u32), Problem> {
        let asked = self.order.policy;
        let (policy, max_inst) =
            first.map_or((asked.unwrap_or(pool.policy), pool.max_inst), |own| (own.policy, own.max_inst));
        if let Some(asked) = asked.filter(|asked| *asked != policy) {
            let message = format!("{gpu} is under policy {policy} while it has shares, and not {asked}");
            return Err(Problem::failed("no-room", message, "ask for that policy, or for another GPU"));
        }
        if self.order.percent.is_none() && matches!(policy, SharePolicy::Fixed | SharePolicy::Weighted) {
            let remedy = format!(
                "give --percent, or GPU_CONTAINER_QUOTA_PERCENT; policy {} takes shares without",
                SharePolicy::Hybrid
            );
            return Err(bad_value(format!("policy {policy} needs a percentage"), remedy));
        }
        Ok((policy, max_inst))
    }

    fn may_use_mig(&self, gpu: &Gpu, policy: SharePolicy) -> bool {
        // MIG mode cannot be turned on under a process. MPS itself goes with the last share.
        let is_in_use =
            !gpu.mig_mode && gpu.processes.iter().any(|own| !own.name.starts_with("nvidia-cuda-mps"));
        let is_static = matches!(policy, SharePolicy::Fixed | SharePolicy::Average);
        self.stock.pool.mig && is_static && !is_in_use
    }

    fn profile(&self, catalogue: &'a Catalogue, percent: u32) -> Option<&'a MigProfile> {
        let is_enough = |own: &&MigProfile| {
            own.name.suffix.is_empty()
                && own.memory_mib >= self.order.memory_mib
                && catalogue.percent_of(&own.name) >= percent
        };
        catalogue.profiles.iter().filter(is_enough).min_by_key(|own| (own.name.gigabytes, own.name.slices))
    }

    fn vet_for_mps(&self, candidate: &Candidate<'_>) -> Result<(), Problem> {
        let (gpu, address) = (candidate.gpu, candidate.gpu.address);
        if candidate.form == Some(Form::MigInstance) || !gpu.mig_instances.is_empty() {
            let wanted =
                candidate.profile.map_or("one for this share".to_owned(), |own| format!("a {}", own.name));
            return Err(no_room(
                address,
                format!("it is cut into MIG instances, and {wanted} does not fit beside them"),
            ));
        }
        let is_known = |uuid| on_gpu(self.book, address).any(|(_, device)| device.uuid == uuid);
        if self
            .sight
            .report
            .usage
            .containers
            .iter()
            .any(|own| own.ticket.gpu == address && !is_known(own.ticket.uuid))
        {
            return Err(no_room(address, "a container runs on it whose share is not known any more"));
        }
        if gpu.cuda.is_none_or(|cuda| cuda.generation < VOLTA) {
            let message = format!("{address} is older than Volta, so MPS limits nothing on it");
            return Err(Problem::invalid("no-mps", message, "use another GPU"));
        }
        if !self.sight.userland.iter().flatten().any(|userland| userland.has_mps) {
            let message =
                format!("a share of {address} needs MPS, and there is no {}", crate::host::mps::CONTROL);
            return Err(Problem::invalid("no-mps", message, "install the driver's compute utilities"));
        }
        Ok(())
    }
}
