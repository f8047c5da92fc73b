//! Chooses the holds that the head of the queue evicts: as few as make room, and of those the lowest priorities.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::bookings::LiftedBooking;
use super::timeline::PoolCapacityTimeline;
use super::{QueuedRequest, SchedulerInput, SchedulerPass, release_holds};
use crate::capacity::{self, DeviceDemand, GpuCapacity};
use crate::model::{VgpuTypeId, WallTime};

/// This many trials cover every set among 14 holds, or every pair among 180. Beyond the limit the set may not be the
/// smallest, but none of its victims could be spared.
const MAX_TRIALS: u32 = 1 << 14;
const MAX_TARGET_GPUS: usize = 32;

/// A search for the smallest set of holds whose eviction makes room for a demand.
struct EvictionSearch<'a> {
    /// These are the GPUs without the holds that end anyway.
    gpus: Vec<GpuCapacity>,
    demand: &'a DeviceDemand,
    /// The candidates are in the order of eviction: the lowest priority first, and then the newest.
    candidates: Vec<usize>,
    trials: u32,
}

impl SchedulerPass {
    /// Ends the holds, and displaces the bookings, that keep the head from starting. Gives the ids of those holds.
    pub(super) fn evict_for(&mut self, head: &QueuedRequest) -> Vec<u64> {
        let soonest = self.input.now + self.input.grace;
        let Some(cheapest) = victims(&self.input, head, soonest, &[]) else {
            return Vec::new();
        };
        let (victims, displaced) = if self.would_start_after(&cheapest, head, soonest) {
            (cheapest, Vec::new())
        } else if let Some(found) = self.make_way_among_bookings(cheapest, head, soonest) {
            found
        } else {
            return Vec::new();
        };
        let mut evicted = Vec::new();
        for victim in victims {
            let hold = &mut self.input.holds[victim];
            evicted.extend(hold.evictable_request.take().map(|(id, _)| id));
            hold.frees_at = Some(soonest);
        }
        if !displaced.is_empty() {
            self.rebook_around(head, displaced);
        }
        evicted
    }

    /// Gives the victims, and the bookings that the head displaces. Those are left out of the calendar.
    fn make_way_among_bookings(
        &mut self,
        cheapest: Vec<usize>,
        head: &QueuedRequest,
        soonest: WallTime,
    ) -> Option<(Vec<usize>, Vec<LiftedBooking>)> {
        let whole_calendar = self.calendar.clone();
        let lifted = self.lift_bookings_below(head);
        let mut found = Some(cheapest);
        let makes_way = |victims: &Vec<usize>| self.would_start_after(victims, head, soonest);
        if !found.as_ref().is_some_and(makes_way) {
            let until = self.free_time(head, soonest) + self.input.handover;
            let booked_gpus = self.calendar.booked_gpus(self.period_until(Some(until)));
            found = victims(&self.input, head, soonest, &booked_gpus).filter(makes_way);
        }
        let Some(victims) = found else {
            self.calendar = whole_calendar;
            return None;
        };
        let displaced = self.restore_bookings(&lifted, &|pass| {
            pass.would_start_after(&victims, head, soonest)
        });
        Some((victims, displaced))
    }

    /// Says whether an eviction would start the head. It would not if a booking has the room that it makes.
    fn would_start_after(
        &self,
        victims: &[usize],
        head: &QueuedRequest,
        soonest: WallTime,
    ) -> bool {
        if self.calendar.is_empty() {
            return true;
        }
        let mut timeline = PoolCapacityTimeline::of(&self.input);
        release_holds(&mut timeline.gpus, |hold_index| {
            victims.contains(&hold_index)
        });
        timeline.advance_to(soonest);
        timeline.wait_for(self, head).is_some() && timeline.now <= soonest + self.input.grace
    }
}

/// Gives the indexes of the holds to evict, or `None` if no eviction would make room by `soonest` outside the
/// `avoided_gpus`.
fn victims(
    input: &SchedulerInput,
    head: &QueuedRequest,
    soonest: WallTime,
    avoided_gpus: &[usize],
) -> Option<Vec<usize>> {
    let holds = &input.holds;
    // A hold's room is free a grace period after its end, so these are the holds that end within a victim's grace.
    let ends_anyway = |hold_index: usize| {
        holds[hold_index]
            .frees_at
            .is_some_and(|time| time <= soonest + input.grace)
    };
    let mut gpus = input.gpus.clone();
    for gpu_index in avoided_gpus {
        gpus[*gpu_index].is_closed = true;
    }
    if let DeviceDemand::OnHost { host_index, .. } = &head.demand {
        gpus.retain(|gpu| gpu.host_index == *host_index);
    }
    release_holds(&mut gpus, ends_anyway);
    let has_lower_priority = |hold_index: &usize| {
        holds[*hold_index]
            .evictable_request
            .is_some_and(|(_, priority)| priority < head.priority)
    };
    let on_gpus: BTreeSet<usize> = gpus.iter().flat_map(GpuCapacity::hold_indexes).collect();
    let mut candidates: Vec<usize> = on_gpus.into_iter().filter(has_lower_priority).collect();
    candidates.sort_by_key(|hold_index| {
        holds[*hold_index]
            .evictable_request
            .map(|(id, priority)| (priority, Reverse(id)))
    });

    let mut search = EvictionSearch {
        gpus,
        demand: &head.demand,
        candidates,
        trials: 0,
    };
    if !search.makes_room(&search.candidates) {
        return None;
    }
    if let DeviceDemand::OnHosts { hosts, size, types } = &head.demand {
        let on_hosts = types
            .iter()
            .filter_map(|id| search.narrowed_to_cheapest_hosts(id, *hosts, *size));
        search = on_hosts.min_by_key(|(count, _)| *count)?.1;
    }
    let greedy = search.best_greedy_victims()?;
    let candidate_count = search.candidates.len();
    let smallest = (0..=greedy.len())
        .find_map(|size| search.first_sufficient_set(&mut Vec::new(), size, candidate_count));
    Some(smallest.unwrap_or(greedy))
}

impl EvictionSearch<'_> {
    fn makes_room(&self, victims: &[usize]) -> bool {
        let mut victims = victims.to_vec();
        victims.sort_unstable();
        let mut gpus = self.gpus.clone();
        release_holds(&mut gpus, |hold_index| {
            victims.binary_search(&hold_index).is_ok()
        });
        capacity::fits(&gpus, self.demand)
    }

    fn best_greedy_victims(&self) -> Option<Vec<usize>> {
        let target_gpus = (0..self.gpus.len()).take(MAX_TARGET_GPUS);
        target_gpus
            .map(|target_gpu| self.greedy_victims(target_gpu))
            .min_by_key(Vec::len)
    }

    /// Keeps only the hosts on which the fewest and the lowest victims make room for a type, and gives their number too.
    /// A search of a whole cluster would take too long.
    fn narrowed_to_cheapest_hosts(
        &self,
        id: &VgpuTypeId,
        hosts: u32,
        size: u32,
    ) -> Option<(usize, Self)> {
        let part = DeviceDemand::Any {
            size,
            types: Arc::new([id.clone()]),
        };
        let ranks: BTreeMap<usize, usize> = self.candidates.iter().copied().zip(0..).collect();
        let in_order = |mut holds: Vec<usize>| {
            holds.retain(|hold_index| ranks.contains_key(hold_index));
            holds.sort_by_key(|hold_index| ranks[hold_index]);
            holds.dedup();
            holds
        };
        let victims_on = |gpus: &[GpuCapacity]| {
            let on_host = EvictionSearch {
                gpus: gpus.to_vec(),
                demand: &part,
                candidates: in_order(gpus.iter().flat_map(GpuCapacity::hold_indexes).collect()),
                trials: 0,
            };
            on_host
                .makes_room(&on_host.candidates)
                .then(|| on_host.best_greedy_victims())?
        };
        let all_hosts = capacity::by_host(&self.gpus);
        let mut chosen: Vec<_> = all_hosts
            .filter_map(|(_, gpus)| Some((victims_on(gpus)?, gpus)))
            .collect();
        chosen.sort_by_key(|(victims, _)| (victims.len(), victims.last().map(|last| ranks[last])));
        let chosen = chosen.get(..hosts as usize)?;
        let victims = in_order(
            chosen
                .iter()
                .flat_map(|(victims, _)| victims.clone())
                .collect(),
        );
        let narrowed = Self {
            gpus: chosen.iter().flat_map(|(_, gpus)| gpus.to_vec()).collect(),
            demand: self.demand,
            candidates: victims,
            // Each trial costs more with each host.
            trials: MAX_TRIALS - MAX_TRIALS / hosts.max(1),
        };
        Some((narrowed.candidates.len(), narrowed))
    }

    /// Begins with all candidates as victims and spares each that it can, trying those on the `target_gpu` last.
    fn greedy_victims(&self, target_gpu: usize) -> Vec<usize> {
        let mut victims = self.candidates.clone();
        let mut order = victims.clone();
        order.reverse();
        order.sort_by_key(|hold_index| {
            self.gpus[target_gpu]
                .hold_indexes()
                .any(|other| other == *hold_index)
        });
        for spared in order {
            let mut rest = victims.clone();
            rest.retain(|victim| *victim != spared);
            if self.makes_room(&rest) {
                victims = rest;
            }
        }
        victims
    }

    /// Finds the first set that makes room, by adding `size` of the first `among` candidates to `chosen`. Sets are
    /// tried in the order of their last member.
    fn first_sufficient_set(
        &mut self,
        chosen: &mut Vec<usize>,
        size: usize,
        among: usize,
    ) -> Option<Vec<usize>> {
        let Some(rest) = size.checked_sub(1) else {
            self.trials += 1;
            return self.makes_room(chosen).then(|| chosen.clone());
        };
        for last in rest..among {
            if self.trials >= MAX_TRIALS {
                break;
            }
            chosen.push(self.candidates[last]);
            let victims = self.first_sufficient_set(chosen, rest, last);
            chosen.pop();
            if victims.is_some() {
                return victims;
            }
        }
        None
    }
}
