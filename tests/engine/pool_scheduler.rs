//! Tests of the pool scheduler on seeded inputs, and of its model of capacity against the simulated
//! driver.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use vgpuctl_core::capacity::{self, DeviceDemand, DevicePlacement, GpuCapacity, PlaceableTypes};
use vgpuctl_core::config::{PoolConfig, UserQuota};
use vgpuctl_core::model::{PciAddress, WallTime};
use vgpuctl_core::schedule::{
    self, AllocatedPartition, PlacementRefusal, QueuedRequest, SchedulerInput, place_beside_queue,
};

use crate::properties::for_seeds;
use crate::{SimTestRig, gpu_config};

const GRACE: Duration = Duration::from_secs(30);

fn time_at(seconds: u64) -> WallTime {
    WallTime::default() + Duration::from_secs(seconds)
}

fn placeable_types(model: &str) -> Arc<PlaceableTypes> {
    let report = SimTestRig::with_gpu(model).converge(&gpu_config("vgpus = {}"));
    let catalogue = report.gpus[0]
        .observed
        .gpu
        .as_ref()
        .unwrap()
        .catalogue
        .as_ref()
        .unwrap();
    let pool = PoolConfig::with_defaults("lab".parse().unwrap());
    Arc::new(PlaceableTypes::new(
        model,
        catalogue,
        |vgpu_type| pool.offers(vgpu_type),
        pool.mixed_sizes,
        |_| 0,
    ))
}

fn empty_input(placeable: &Arc<PlaceableTypes>, gpus: u8) -> SchedulerInput {
    let gpu_capacity = |bus: u8| {
        GpuCapacity::new(
            PciAddress::new(0, bus.into(), 0, 0).unwrap(),
            placeable.clone(),
            32,
        )
    };
    SchedulerInput {
        handover: Duration::ZERO,
        now: time_at(0),
        grace: GRACE,
        quota: UserQuota::default(),
        gpus: (0..gpus).map(gpu_capacity).collect(),
        holds: Vec::new(),
        queue: Vec::new(),
    }
}

/// Methods with which a test builds and queries the scheduler's input.
trait SchedulerInputBuilder {
    fn demand(&self, size: u32, name: &str) -> DeviceDemand;
    fn add_hold(&mut self, demand: &DeviceDemand, priority: u32, ends: u64) -> Option<()>;
    fn enqueue(
        &mut self,
        demand: DeviceDemand,
        priority: u32,
        seconds: u64,
        may_evict: bool,
    ) -> u64;
    fn random_demand(&self, rng: &mut Rng) -> DeviceDemand;
    fn with_random_holds(placeable: &Arc<PlaceableTypes>, rng: &mut Rng) -> Self;
    fn fits_without(&self, is_released: impl Fn(usize) -> bool, demand: &DeviceDemand) -> bool;
}

impl SchedulerInputBuilder for SchedulerInput {
    fn demand(&self, size: u32, name: &str) -> DeviceDemand {
        let vgpu_type = self.gpus[0]
            .placeable
            .types
            .iter()
            .find(|vgpu_type| vgpu_type.name.ends_with(name))
            .unwrap();
        DeviceDemand::Any {
            size,
            types: [vgpu_type.id.clone()].into(),
        }
    }

    /// Places `demand` as a new hold, whose id is its index among the holds.
    ///
    /// The result is `None` if there is no room.
    fn add_hold(&mut self, demand: &DeviceDemand, priority: u32, ends: u64) -> Option<()> {
        let placements = capacity::place(&self.gpus, demand, &|_| true)?;
        let id = self.holds.len();
        capacity::occupy(&mut self.gpus, Some(id), &placements);
        self.holds.push(AllocatedPartition {
            owner: "a".into(),
            quota_amount: (0, 0),
            frees_at: Some(time_at(ends)),
            evictable_request: Some((id as u64, priority)),
        });
        Some(())
    }

    fn enqueue(
        &mut self,
        demand: DeviceDemand,
        priority: u32,
        seconds: u64,
        may_evict: bool,
    ) -> u64 {
        let id = 100 + self.queue.len() as u64;
        let duration = Duration::from_secs(seconds);
        self.queue.push(QueuedRequest {
            booking: None,
            id,
            owner: "a".into(),
            priority,
            demand,
            quota_amount: (0, 0),
            duration,
            may_evict,
            not_before: time_at(0),
            is_owner_overdue: false,
        });
        id
    }

    fn random_demand(&self, rng: &mut Rng) -> DeviceDemand {
        let name = rng
            .choice([
                "-1-10C", "-1-10C", "-1-20C", "-2-20C", "-3-40C", "-4-40C", "-7-80C", "D-20C",
            ])
            .unwrap();
        self.demand(rng.choice([1, 1, 1, 2]).unwrap(), name)
    }

    fn with_random_holds(placeable: &Arc<PlaceableTypes>, rng: &mut Rng) -> Self {
        let mut input = empty_input(placeable, 2);
        for _ in 0..rng.u32(2..12) {
            input.add_hold(
                &input.random_demand(rng),
                rng.u32(1..5),
                rng.u64(1..10) * 100,
            );
        }
        input
    }

    fn fits_without(&self, is_released: impl Fn(usize) -> bool, demand: &DeviceDemand) -> bool {
        let mut capacities = self.gpus.clone();
        for gpu_capacity in &mut capacities {
            gpu_capacity.release(&is_released);
        }
        capacity::fits(&capacities, demand)
    }
}

/// What one scheduler pass starts and evicts, with the estimated start of each request that waits.
struct SchedulerPassResult {
    starts: Vec<(u64, Vec<DevicePlacement>)>,
    eviction: Option<(u64, Vec<u64>)>,
    waiting: Vec<(u64, Option<WallTime>)>,
}

fn schedule(input: SchedulerInput) -> SchedulerPassResult {
    let (decision, queue) = schedule::schedule(input);
    let waiting = queue
        .forecast()
        .1
        .into_iter()
        .map(|(id, estimate)| (id, estimate.start))
        .collect();
    SchedulerPassResult {
        starts: decision.starts,
        eviction: decision.eviction,
        waiting,
    }
}

fn started_ids(decision: &SchedulerPassResult) -> Vec<u64> {
    decision.starts.iter().map(|(id, _)| *id).collect()
}

#[test]
fn requests_go_by_priority_and_then_by_arrival_and_each_is_told_its_start() {
    let mut input = empty_input(&placeable_types("t4"), 1);
    let [early, late, urgent] =
        [5, 5, 6].map(|priority| input.enqueue(input.demand(1, "16Q"), priority, 100, false));
    let decision = schedule(input);
    assert_eq!(started_ids(&decision), [urgent]);
    assert_eq!(
        decision.waiting,
        [(early, Some(time_at(130))), (late, Some(time_at(260)))]
    );
}

#[test]
fn backfill_takes_what_ends_in_time_and_a_partition_with_no_end_has_to_wait() {
    let mut input = empty_input(&placeable_types("t4"), 1);
    input.add_hold(&input.demand(1, "8Q"), 1, 1000);
    let head = input.enqueue(input.demand(1, "16Q"), 200, 100, false);
    assert_eq!(
        place_beside_queue(input.clone(), "a", &input.demand(1, "4Q")),
        Err(PlacementRefusal::ReservedForHead)
    );
    assert_eq!(
        place_beside_queue(input.clone(), "a", &input.demand(3, "4Q")),
        Err(PlacementRefusal::NoRoom)
    );
    let [_, short] =
        [971, 970].map(|seconds| input.enqueue(input.demand(1, "4Q"), 100, seconds, false));
    let decision = schedule(input);
    assert_eq!(
        (started_ids(&decision), decision.waiting[0]),
        (vec![short], (head, Some(time_at(1000))))
    );
}

#[test]
fn no_backfill_delays_the_head() {
    let placeable = placeable_types("a100-80gb");
    let backfills = std::cell::Cell::new(0);
    for_seeds(400, |rng| {
        let mut input = SchedulerInput::with_random_holds(&placeable, rng);
        let demand = input.random_demand(rng);
        let head = input.enqueue(demand.clone(), 300, 100, false);
        let Some(&(_, Some(reserved_start))) = schedule(input.clone()).waiting.first() else {
            return;
        };
        for _ in 0..8 {
            input.enqueue(
                input.random_demand(rng),
                rng.u32(1..300),
                rng.u64(1..1500),
                false,
            );
        }
        let decision = schedule(input.clone());
        assert_eq!(decision.waiting[0], (head, Some(reserved_start)));
        for (id, placements) in &decision.starts {
            backfills.set(backfills.get() + 1);
            let duration = input
                .queue
                .iter()
                .find(|waiting| waiting.id == *id)
                .unwrap()
                .duration;
            if time_at(0) + duration + GRACE > reserved_start {
                capacity::occupy(&mut input.gpus, None, placements);
            }
        }
        assert!(input.fits_without(
            |hold| input.holds[hold].frees_at <= Some(reserved_start),
            &demand
        ));
    });
    assert!(backfills.get() > 50);
}

#[test]
fn evicted_holds_have_lower_priority_make_room_and_are_as_few_as_any_that_would() {
    let placeable = placeable_types("a100-80gb");
    let evictions = std::cell::Cell::new(0);
    for_seeds(400, |rng| {
        let mut input = SchedulerInput::with_random_holds(&placeable, rng);
        let demand = input.random_demand(rng);
        let priority = rng.u32(2..6);
        input.enqueue(demand.clone(), priority, 100, true);
        let is_lower = |hold: usize| input.holds[hold].evictable_request.unwrap().1 < priority;
        let makes_room = |set: &u32| {
            (0..input.holds.len()).all(|hold| set >> hold & 1 == 0 || is_lower(hold))
                && input.fits_without(|hold| set >> hold & 1 == 1, &demand)
        };
        let fewest = (0..1 << input.holds.len())
            .filter(makes_room)
            .map(u32::count_ones)
            .min();
        let evicted = schedule(input.clone())
            .eviction
            .map(|(_, ids)| ids.iter().map(|id| 1 << id).sum::<u32>());
        assert_eq!(
            evicted.filter(makes_room).map(u32::count_ones),
            fewest.filter(|count| *count > 0)
        );
        if evicted.is_some() {
            evictions.set(evictions.get() + 1);
        }
        assert_eq!(evicted.is_some(), fewest > Some(0));
    });
    assert!(evictions.get() > 50);
}

#[test]
fn among_equal_sets_the_lowest_and_then_the_newest_goes_and_none_for_a_hold_that_ends_anyway() {
    let mut input = empty_input(&placeable_types("t4"), 1);
    for priority in [3, 2, 2, 4] {
        input
            .add_hold(&input.demand(1, "4Q"), priority, 1000)
            .unwrap();
    }
    let head = input.enqueue(input.demand(1, "4Q"), 9, 100, true);
    assert_eq!(schedule(input.clone()).eviction, Some((head, vec![2])));
    // A hold's capacity is free one grace period after its end.
    input.holds[3].frees_at = Some(time_at(1) + 2 * GRACE);
    assert_eq!(schedule(input.clone()).eviction, Some((head, vec![2])));
    input.holds[3].frees_at = Some(time_at(0) + 2 * GRACE);
    assert_eq!(schedule(input).eviction, None);
}

#[test]
fn a_new_request_gets_the_estimate_that_a_whole_pass_would_give_it() {
    let placeable = placeable_types("a100-80gb");
    let added = std::cell::Cell::new(0);
    for_seeds(60, |rng| {
        let mut input = SchedulerInput::with_random_holds(&placeable, rng);
        input.quota.devices = rng.bool().then_some(3);
        let enqueue_random = |input: &mut SchedulerInput, rng: &mut Rng| {
            input.enqueue(
                input.random_demand(rng),
                rng.u32(1..5),
                rng.u64(1..1500),
                false,
            );
            let new_request = input.queue.last_mut().unwrap();
            new_request.owner = rng.choice(["a", "b", "c"]).unwrap().into();
            new_request.quota_amount = (1, 0);
            new_request.clone()
        };
        for _ in 0..10 {
            enqueue_random(&mut input, rng);
        }
        for _ in 0..5 {
            let (before, queue) = schedule::schedule(input.clone());
            let mut forecast = queue.forecast().0;
            let new_request = enqueue_random(&mut input, rng);
            // In a pool the requests that have started are holds by now, and a new request cannot
            // get ahead of them.
            let is_behind_starts =
                |id: &u64| input.queue[*id as usize - 100].priority >= new_request.priority;
            if let Some(estimate) = forecast.add(&new_request, time_at(0))
                && before.starts.iter().all(|(id, _)| is_behind_starts(id))
            {
                let (after, queue) = schedule::schedule(input.clone());
                assert_eq!(after, before);
                assert!(
                    queue.forecast().1.contains(&(new_request.id, estimate)),
                    "{estimate:?}"
                );
                added.set(added.get() + 1);
            }
        }
    });
    assert!(added.get() > 30, "{added:?}");
}

#[test]
fn small_devices_leave_room_for_large_ones() {
    let mut input = empty_input(&placeable_types("a100-80gb"), 2);
    for _ in 0..3 {
        input.add_hold(&input.demand(1, "-1-10C"), 1, 1).unwrap();
    }
    for large in ["-7-80C", "-4-40C"] {
        assert!(
            input.add_hold(&input.demand(1, large), 1, 1).is_some(),
            "{large}"
        );
    }
}

/// The config asks for whatever has been placed, and the simulator shares no rule with either.
#[test]
fn what_has_room_here_can_be_made_by_the_driver() {
    for model in ["a100-80gb", "a30", "l40s", "t4"] {
        let placeable = placeable_types(model);
        for_seeds(8, |rng| {
            let mut input = empty_input(&placeable, 1);
            let mut counts = std::collections::BTreeMap::new();
            input.gpus[0].max_vgpus = 8;
            for vgpu_type in
                std::iter::repeat_with(|| rng.choice(&placeable.types).unwrap()).take(30)
            {
                let demand = DeviceDemand::Any {
                    size: 1,
                    types: [vgpu_type.id.clone()].into(),
                };
                if input.add_hold(&demand, 1, 1).is_some() {
                    *counts.entry(&vgpu_type.id).or_insert(0) += 1;
                }
            }
            let entries: Vec<String> = counts
                .iter()
                .map(|(id, count)| format!("{id} = {count}"))
                .collect();
            SimTestRig::with_gpu(model).converge(&gpu_config(&format!(
                "vgpus = {{ {} }}",
                entries.join(", ")
            )));
        });
    }
}
