//! Places a demand on several hosts of a cluster, with the same number of devices of one type on each.

use std::sync::Arc;

use super::placement::{PlacementFilter, place};
use super::{DeviceDemand, DevicePlacement, GpuCapacity, PlaceableTypes};
use crate::model::VgpuTypeId;

/// Gives each host's GPUs, with the index of its first. A host's GPUs are next to one another in the list.
pub fn by_host(gpus: &[GpuCapacity]) -> impl Iterator<Item = (usize, &[GpuCapacity])> {
    let hosts = gpus.chunk_by(|one, next| one.host_index == next.host_index);
    hosts.scan(0, |next, host| {
        Some((std::mem::replace(next, *next + host.len()), host))
    })
}

/// Gives the hosts that have room for `size` devices of a type, each with how many would fit.
fn hosts_with_room<'a>(
    gpus: &'a [GpuCapacity],
    id: &'a VgpuTypeId,
    size: u32,
) -> impl Iterator<Item = (u32, usize, &'a [GpuCapacity])> {
    // Most of a cluster's cards are alike, so the type is looked up only when the card changes.
    let mut last_card: Option<(&Arc<PlaceableTypes>, Option<usize>)> = None;
    let mut room_on = move |gpu: &'a GpuCapacity| {
        last_card.take_if(|(card, _)| !Arc::ptr_eq(card, &gpu.placeable));
        let (_, type_index) =
            last_card.get_or_insert_with(|| (&gpu.placeable, gpu.offered_index(id)));
        type_index.map_or(0, |type_index| gpu.capacity(type_index))
    };
    by_host(gpus)
        .map(move |(first, host)| (host.iter().map(&mut room_on).sum(), first, host))
        .filter(move |(room, ..)| *room >= size)
}

pub(super) fn fits(gpus: &[GpuCapacity], id: &VgpuTypeId, hosts: u32, size: u32) -> bool {
    hosts_with_room(gpus, id, size).take(hosts as usize).count() == hosts as usize
}

/// Takes the hosts that have the least room to spare, which keeps the emptiest for large demands. A host with a
/// suspect GPU comes last.
pub(super) fn place_on_hosts(
    gpus: &[GpuCapacity],
    id: &VgpuTypeId,
    hosts: u32,
    size: u32,
    is_allowed: PlacementFilter<'_>,
) -> Option<Vec<DevicePlacement>> {
    let mut candidates: Vec<_> = hosts_with_room(gpus, id, size).collect();
    if candidates.len() < hosts as usize {
        return None;
    }
    candidates.sort_by_cached_key(|(room, _, host)| (host.iter().any(|gpu| gpu.is_suspect), *room));
    let part = DeviceDemand::Any {
        size,
        types: Arc::new([id.clone()]),
    };
    let parts: Vec<_> = candidates
        .into_iter()
        .filter_map(|(_, first, host)| place_on_host(first, host, &part, is_allowed))
        .take(hosts as usize)
        .collect();
    (parts.len() == hosts as usize).then(|| parts.concat())
}

/// Places a demand on one host, whose first GPU has the index `first` in its cluster.
pub(super) fn place_on_host(
    first: usize,
    host: &[GpuCapacity],
    demand: &DeviceDemand,
    is_allowed: PlacementFilter<'_>,
) -> Option<Vec<DevicePlacement>> {
    let in_cluster = |placement: &DevicePlacement| DevicePlacement {
        gpu_index: first + placement.gpu_index,
        ..*placement
    };
    let placements = place(host, demand, &|placement| {
        is_allowed(&in_cluster(placement))
    })?;
    Some(placements.iter().map(in_cluster).collect())
}
