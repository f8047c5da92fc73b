//! Chooses where a pool's devices go, so that they take the least room.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::capacity::{GpuCapacity, hosts};
use crate::model::{PciAddress, VgpuTypeId};

/// The GPU, type and starting slice that are chosen for one device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DevicePlacement {
    pub gpu_index: usize,
    pub type_index: usize,
    pub start: Option<u32>,
}

/// The devices that a request or a partition asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceDemand {
    /// The demand is for `size` devices of the first of these types that fits.
    Any { size: u32, types: Arc<[VgpuTypeId]> },
    /// The demand is for one device of the given type on each of these GPUs.
    Exact(Vec<(PciAddress, VgpuTypeId)>),
    /// The demand is for `size` devices on each of so many hosts, all of the first of these types that fits.
    OnHosts {
        hosts: u32,
        size: u32,
        types: Arc<[VgpuTypeId]>,
    },
    /// The demand is for `size` devices on the one host of a cluster that has the request's guest.
    OnHost {
        host_index: usize,
        size: u32,
        types: Arc<[VgpuTypeId]>,
    },
}

impl DeviceDemand {
    /// Gives the number of devices on each host, and the types to choose from. An exact demand has no choice.
    pub fn size_and_types(&self) -> Option<(u32, &[VgpuTypeId])> {
        match self {
            Self::Any { size, types }
            | Self::OnHosts { size, types, .. }
            | Self::OnHost { size, types, .. } => Some((*size, types)),
            Self::Exact(_) => None,
        }
    }

    /// Gives the same demand with only one type to choose.
    pub fn of_type(&self, id: &VgpuTypeId) -> Self {
        let mut demand = self.clone();
        match &mut demand {
            Self::Any { types, .. } | Self::OnHosts { types, .. } | Self::OnHost { types, .. } => {
                *types = Arc::new([id.clone()])
            }
            Self::Exact(_) => {}
        }
        demand
    }
}

/// A test of whether a placement is allowed.
pub type PlacementFilter<'a> = &'a dyn Fn(&DevicePlacement) -> bool;

/// The price of a placement. Any placement on a suspect GPU is dearer than all others.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct PlacementCost {
    uses_suspect_gpu: bool,
    lost_room: u64,
}

/// Finds where one device costs the least room, and gives that cost.
fn cheapest_placement(
    gpus: &[GpuCapacity],
    id: &VgpuTypeId,
    is_allowed: PlacementFilter<'_>,
) -> Option<(PlacementCost, DevicePlacement)> {
    let mut best = None;
    for (gpu_index, gpu) in gpus.iter().enumerate() {
        let Some(type_index) = gpu.offered_index(id) else {
            continue;
        };
        let mut score_before = None;
        for start in gpu.possible_starts(type_index) {
            let placement = DevicePlacement {
                gpu_index,
                type_index,
                start,
            };
            if !is_allowed(&placement) {
                continue;
            }
            let mut trial = gpu.clone();
            trial.add_device(None, type_index, start);
            let lost = score_before
                .get_or_insert_with(|| gpu.free_room_score())
                .saturating_sub(trial.free_room_score());
            // A change of MIG mode only breaks a tie. Any client of the GPU can make such a change fail.
            let changes_mode =
                gpu.is_empty() && gpu.mig_mode != gpu.placeable.types[type_index].profile.is_some();
            let cost = PlacementCost {
                uses_suspect_gpu: gpu.is_suspect,
                lost_room: 2 * lost + u64::from(changes_mode),
            };
            if best.is_none_or(|(least, _)| cost < least) {
                best = Some((cost, placement));
            }
        }
    }
    best
}

fn place_all(
    gpus: &[GpuCapacity],
    id: &VgpuTypeId,
    size: u32,
    is_allowed: PlacementFilter<'_>,
) -> Option<(PlacementCost, Vec<DevicePlacement>)> {
    let mut trial = Cow::Borrowed(gpus);
    let mut total = PlacementCost::default();
    let mut placements = Vec::new();
    for _ in 0..size {
        if let Some(previous) = placements.last() {
            occupy(trial.to_mut(), None, &[*previous]);
        }
        let (cost, placement) = cheapest_placement(&trial, id, is_allowed)?;
        total.uses_suspect_gpu |= cost.uses_suspect_gpu;
        total.lost_room += cost.lost_room;
        placements.push(placement);
    }
    Some((total, placements))
}

fn total_capacity(gpus: &[GpuCapacity], id: &VgpuTypeId) -> u32 {
    gpus.iter().map(|gpu| gpu.offered_capacity(id)).sum()
}

pub fn fits(gpus: &[GpuCapacity], demand: &DeviceDemand) -> bool {
    match demand {
        DeviceDemand::Any { size, types } => {
            types.iter().any(|id| total_capacity(gpus, id) >= *size)
        }
        DeviceDemand::OnHosts { hosts, size, types } => {
            types.iter().any(|id| hosts::fits(gpus, id, *hosts, *size))
        }
        DeviceDemand::Exact(_) | DeviceDemand::OnHost { .. } => {
            place(gpus, demand, &|_| true).is_some()
        }
    }
}

/// Places the whole demand or nothing, and on one NUMA node if there is one with room.
pub fn place(
    gpus: &[GpuCapacity],
    demand: &DeviceDemand,
    is_allowed: PlacementFilter<'_>,
) -> Option<Vec<DevicePlacement>> {
    let (size, types) = match demand {
        DeviceDemand::Any { size, types } => (*size, types),
        DeviceDemand::OnHosts { hosts, size, types } => {
            return types
                .iter()
                .find_map(|id| hosts::place_on_hosts(gpus, id, *hosts, *size, is_allowed));
        }
        DeviceDemand::OnHost {
            host_index,
            size,
            types,
        } => {
            let (first, host) =
                hosts::by_host(gpus).find(|(_, host)| host[0].host_index == *host_index)?;
            let part = DeviceDemand::Any {
                size: *size,
                types: types.clone(),
            };
            return hosts::place_on_host(first, host, &part, is_allowed);
        }
        DeviceDemand::Exact(devices) => return place_exactly(gpus, devices, is_allowed),
    };
    types.iter().find_map(|id| {
        if total_capacity(gpus, id) < size {
            return None;
        }
        let mut nodes = BTreeSet::new();
        if size > 1 {
            nodes.extend(gpus.iter().filter_map(|gpu| gpu.numa_node));
        }
        let on_node = |node| {
            place_all(gpus, id, size, &|placement| {
                gpus[placement.gpu_index].numa_node == Some(node) && is_allowed(placement)
            })
        };
        let on_one_node = nodes
            .into_iter()
            .filter_map(on_node)
            .min_by_key(|(cost, _)| *cost);
        let (_, mut placements) = on_one_node.or_else(|| place_all(gpus, id, size, is_allowed))?;
        placements
            .sort_by_key(|placement| (gpus[placement.gpu_index].numa_node, placement.gpu_index));
        Some(placements)
    })
}

/// Places the largest devices first, and gives the placements in the order asked for.
fn place_exactly(
    gpus: &[GpuCapacity],
    devices: &[(PciAddress, VgpuTypeId)],
    is_allowed: PlacementFilter<'_>,
) -> Option<Vec<DevicePlacement>> {
    let mib = |id: &VgpuTypeId| {
        gpus.iter()
            .find_map(|gpu| Some(gpu.placeable.types[gpu.placeable.index_of(id)?].memory_mib))
    };
    let mut order = Vec::from_iter(0..devices.len());
    order.sort_by_key(|index| Reverse(mib(&devices[*index].1)));
    let mut trial = gpus.to_vec();
    let mut placements = vec![None; devices.len()];
    for index in order {
        let (address, id) = &devices[index];
        let (_, placement) = cheapest_placement(&trial, id, &|placement| {
            gpus[placement.gpu_index].address == *address && is_allowed(placement)
        })?;
        occupy(&mut trial, None, &[placement]);
        placements[index] = Some(placement);
    }
    placements.into_iter().collect()
}

pub fn occupy(gpus: &mut [GpuCapacity], hold_index: Option<usize>, placements: &[DevicePlacement]) {
    for placement in placements {
        gpus[placement.gpu_index].add_device(hold_index, placement.type_index, placement.start);
    }
}

/// Says whether two placements exclude one another.
pub fn conflict(gpus: &[GpuCapacity], a: &DevicePlacement, b: &DevicePlacement) -> bool {
    let mask = |placement: &DevicePlacement| {
        let placeable = &gpus[placement.gpu_index].placeable.types[placement.type_index];
        placeable.profile.and(placeable.mask_at(placement.start))
    };
    a.gpu_index == b.gpu_index && mask(a).zip(mask(b)).is_none_or(|(a, b)| a.overlaps(b))
}
