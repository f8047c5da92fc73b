//! Chooses where a pool's devices go, so that they take the least room.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::capacity::GpuCapacity;
use crate::model::{PciAddress, TypeId};

/// Where one device goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DevicePlacement {
    pub space: usize,
    pub kind: usize,
    pub start: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceDemand {
    /// So many of the first of these types that fits.
    Any { size: u32, types: Arc<[TypeId]> },
    /// One on each of these GPUs.
    Exact(Vec<(PciAddress, TypeId)>),
}

/// Whether one more spot is allowed.
pub type PlacementFilter<'a> = &'a dyn Fn(&DevicePlacement) -> bool;

/// Adds one device where it costs the least room, and gives that cost.
fn place_one(
    spaces: &mut [GpuCapacity],
    id: &TypeId,
    is_allowed: PlacementFilter<'_>,
) -> Option<((bool, u64), DevicePlacement)> {
    let mut best: Option<((bool, u64), DevicePlacement)> = None;
    for (at, space) in spaces.iter().enumerate() {
        let Some(kind) = space
            .card
            .kind(id)
            .filter(|kind| space.card.kinds[*kind].is_offered)
        else {
            continue;
        };
        let spots = space
            .choices(kind)
            .into_iter()
            .map(|start| DevicePlacement {
                space: at,
                kind,
                start,
            });
        let mut before = None;
        for spot in spots.filter(is_allowed) {
            let mut trial = space.clone();
            trial.take(None, kind, spot.start);
            let lost = before
                .get_or_insert_with(|| space.room())
                .saturating_sub(trial.room());
            // It only breaks a tie. Any client of the GPU can make a change of mode fail.
            let changes_mode =
                space.is_empty() && space.mig_mode != space.card.kinds[kind].profile.is_some();
            let cost = (space.is_suspect, 2 * lost + u64::from(changes_mode));
            best = best
                .filter(|(least, _)| *least <= cost)
                .or(Some((cost, spot)));
        }
    }
    best.inspect(|(_, spot)| spaces[spot.space].take(None, spot.kind, spot.start))
}

fn place_all(
    spaces: &[GpuCapacity],
    id: &TypeId,
    size: u32,
    is_allowed: PlacementFilter<'_>,
) -> Option<((bool, u64), Vec<DevicePlacement>)> {
    let (mut trial, mut total, mut spots) = (spaces.to_vec(), (false, 0), Vec::new());
    for _ in 0..size {
        let ((is_suspect, cost), spot) = place_one(&mut trial, id, is_allowed)?;
        total = (total.0 || is_suspect, total.1 + cost);
        spots.push(spot);
    }
    Some((total, spots))
}

pub fn fits(spaces: &[GpuCapacity], want: &DeviceDemand) -> bool {
    match want {
        DeviceDemand::Any { size, types } => types.iter().any(|id| {
            spaces
                .iter()
                .map(|space| space.capacity_for(id))
                .sum::<u32>()
                >= *size
        }),
        DeviceDemand::Exact(_) => place(spaces, want, &|_| true).is_some(),
    }
}

/// All of it or nothing, and on one NUMA node if there is one with room.
pub fn place(
    spaces: &[GpuCapacity],
    want: &DeviceDemand,
    is_allowed: PlacementFilter<'_>,
) -> Option<Vec<DevicePlacement>> {
    let (size, types) = match want {
        DeviceDemand::Any { size, types } => (*size, types),
        DeviceDemand::Exact(devices) => return place_exactly(spaces, devices, is_allowed),
    };
    types.iter().find_map(|id| {
        let capacities: Vec<u32> = spaces.iter().map(|space| space.capacity_for(id)).collect();
        Some(()).filter(|()| capacities.iter().sum::<u32>() >= size)?;
        let mut nodes: Vec<u32> = spaces
            .iter()
            .filter_map(|space| space.numa_node)
            .filter(|_| size > 1)
            .collect();
        nodes.sort_unstable();
        nodes.dedup();
        let on_node = |node| {
            place_all(spaces, id, size, &|spot| {
                spaces[spot.space].numa_node == Some(node) && is_allowed(spot)
            })
        };
        let near = nodes
            .into_iter()
            .filter_map(on_node)
            .min_by_key(|(cost, _)| *cost);
        let (_, mut spots) = near.or_else(|| place_all(spaces, id, size, is_allowed))?;
        spots.sort_by_key(|spot| (spaces[spot.space].numa_node, spot.space));
        Some(spots)
    })
}

/// The largest are placed first, and the spots are in the order asked for.
fn place_exactly(
    spaces: &[GpuCapacity],
    devices: &[(PciAddress, TypeId)],
    is_allowed: PlacementFilter<'_>,
) -> Option<Vec<DevicePlacement>> {
    let mib = |id: &TypeId| {
        spaces
            .iter()
            .find_map(|space| Some(space.card.kinds[space.card.kind(id)?].mib))
    };
    let (mut trial, mut order, mut spots) = (
        spaces.to_vec(),
        Vec::from_iter(0..devices.len()),
        vec![None; devices.len()],
    );
    order.sort_by_key(|at| Reverse(mib(&devices[*at].1)));
    for at in order {
        let (gpu, id) = &devices[at];
        spots[at] = Some(
            place_one(&mut trial, id, &|spot| {
                spaces[spot.space].gpu == *gpu && is_allowed(spot)
            })?
            .1,
        );
    }
    spots.into_iter().collect()
}

pub fn occupy(spaces: &mut [GpuCapacity], holder: Option<usize>, spots: &[DevicePlacement]) {
    spots
        .iter()
        .for_each(|spot| spaces[spot.space].take(holder, spot.kind, spot.start));
}

/// Whether the two could not both be had.
pub fn clash(spaces: &[GpuCapacity], a: &DevicePlacement, b: &DevicePlacement) -> bool {
    let mask = |spot: &DevicePlacement| {
        let kind = &spaces[spot.space].card.kinds[spot.kind];
        kind.profile
            .and(
                kind.places
                    .iter()
                    .find(|(start, _)| Some(*start) == spot.start),
            )
            .map(|(_, mask)| *mask)
    };
    a.space == b.space && mask(a).zip(mask(b)).is_none_or(|(a, b)| a.overlaps(b))
}
