//! The scheduler's laws, on seeded situations, and its idea of room against the simulated driver's.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use vgpuctl_core::capacity::{self, DeviceDemand, DevicePlacement, GpuCapacity, PlaceableTypes};
use vgpuctl_core::config::{PoolConfig, UserQuota};
use vgpuctl_core::model::{PciAddress, WallTime};
use vgpuctl_core::schedule::{
    self, PartitionHold, PlacementRefusal, QueuedRequest, SchedulerInput, place_beside_queue,
};

use crate::properties::for_seeds;
use crate::{Rig, asking};

const GRACE: Duration = Duration::from_secs(30);

fn at(seconds: u64) -> WallTime {
    WallTime::default() + Duration::from_secs(seconds)
}

fn card(model: &str) -> Arc<PlaceableTypes> {
    let report = Rig::of(model).converge(&asking("vgpus = {}"));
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
        |kind| pool.offers(kind),
        pool.mixed_sizes,
        |_| 0,
    ))
}

fn empty(card: &Arc<PlaceableTypes>, gpus: u8) -> SchedulerInput {
    let space = |bus: u8| {
        GpuCapacity::new(
            PciAddress::new(0, bus.into(), 0, 0).unwrap(),
            card.clone(),
            32,
        )
    };
    let spaces = (0..gpus).map(space).collect();
    SchedulerInput {
        now: at(0),
        grace: GRACE,
        quota: UserQuota::default(),
        gpus: spaces,
        holds: Vec::new(),
        queue: Vec::new(),
    }
}

/// These build and question a situation.
trait SituationBuilder {
    fn want(&self, size: u32, name: &str) -> DeviceDemand;
    fn hold(&mut self, want: &DeviceDemand, priority: u32, ends: u64) -> Option<()>;
    fn ask(&mut self, want: DeviceDemand, priority: u32, seconds: u64, may_evict: bool) -> u64;
    fn any_want(&self, rng: &mut Rng) -> DeviceDemand;
    fn crowded(card: &Arc<PlaceableTypes>, rng: &mut Rng) -> Self;
    fn fits_without(&self, gone: impl Fn(usize) -> bool, want: &DeviceDemand) -> bool;
}

impl SituationBuilder for SchedulerInput {
    fn want(&self, size: u32, name: &str) -> DeviceDemand {
        let kind = self.gpus[0]
            .placeable
            .types
            .iter()
            .find(|kind| kind.name.ends_with(name))
            .unwrap();
        DeviceDemand::Any {
            size,
            types: [kind.id.clone()].into(),
        }
    }

    /// Its id is its place among the holds.
    fn hold(&mut self, want: &DeviceDemand, priority: u32, ends: u64) -> Option<()> {
        let (spots, id) = (
            capacity::place(&self.gpus, want, &|_| true)?,
            self.holds.len(),
        );
        capacity::occupy(&mut self.gpus, Some(id), &spots);
        self.holds.push(PartitionHold {
            owner: "a".into(),
            quota_amount: (0, 0),
            frees_at: Some(at(ends)),
            evictable_request: Some((id as u64, priority)),
        });
        Some(())
    }

    fn ask(&mut self, want: DeviceDemand, priority: u32, seconds: u64, may_evict: bool) -> u64 {
        let (id, duration) = (100 + self.queue.len() as u64, Duration::from_secs(seconds));
        self.queue.push(QueuedRequest {
            id,
            owner: "a".into(),
            priority,
            demand: want,
            quota_amount: (0, 0),
            duration,
            may_evict,
            not_before: at(0),
            is_owner_overdue: false,
        });
        id
    }

    fn any_want(&self, rng: &mut Rng) -> DeviceDemand {
        let name = rng
            .choice([
                "-1-10C", "-1-10C", "-1-20C", "-2-20C", "-3-40C", "-4-40C", "-7-80C", "D-20C",
            ])
            .unwrap();
        self.want(rng.choice([1, 1, 1, 2]).unwrap(), name)
    }

    fn crowded(card: &Arc<PlaceableTypes>, rng: &mut Rng) -> Self {
        let mut situation = empty(card, 2);
        for _ in 0..rng.u32(2..12) {
            situation.hold(
                &situation.any_want(rng),
                rng.u32(1..5),
                rng.u64(1..10) * 100,
            );
        }
        situation
    }

    fn fits_without(&self, gone: impl Fn(usize) -> bool, want: &DeviceDemand) -> bool {
        let mut spaces = self.gpus.clone();
        spaces.iter_mut().for_each(|space| space.release(&gone));
        capacity::fits(&spaces, want)
    }
}

struct Decision {
    starts: Vec<(u64, Vec<DevicePlacement>)>,
    eviction: Option<(u64, Vec<u64>)>,
    waiting: Vec<(u64, Option<WallTime>)>,
}

fn schedule(situation: SchedulerInput) -> Decision {
    let (decision, queue) = schedule::schedule(situation);
    let waiting = queue
        .forecast()
        .1
        .into_iter()
        .map(|(id, prospect)| (id, prospect.start))
        .collect();
    Decision {
        starts: decision.starts,
        eviction: decision.eviction,
        waiting,
    }
}

fn started(decision: &Decision) -> Vec<u64> {
    decision.starts.iter().map(|(id, _)| *id).collect()
}

#[test]
fn requests_go_by_priority_and_then_by_arrival_and_each_is_told_its_start() {
    let mut situation = empty(&card("t4"), 1);
    let [early, late, urgent] =
        [5, 5, 6].map(|priority| situation.ask(situation.want(1, "16Q"), priority, 100, false));
    let decision = schedule(situation);
    assert_eq!(started(&decision), [urgent]);
    assert_eq!(
        decision.waiting,
        [(early, Some(at(130))), (late, Some(at(260)))]
    );
}

#[test]
fn backfill_takes_what_ends_in_time_and_a_partition_with_no_end_has_to_wait() {
    let mut situation = empty(&card("t4"), 1);
    situation.hold(&situation.want(1, "8Q"), 1, 1000);
    let head = situation.ask(situation.want(1, "16Q"), 200, 100, false);
    assert_eq!(
        place_beside_queue(situation.clone(), "a", &situation.want(1, "4Q")),
        Err(PlacementRefusal::ReservedForHead)
    );
    assert_eq!(
        place_beside_queue(situation.clone(), "a", &situation.want(3, "4Q")),
        Err(PlacementRefusal::NoRoom)
    );
    let [_, short] =
        [971, 970].map(|seconds| situation.ask(situation.want(1, "4Q"), 100, seconds, false));
    let decision = schedule(situation);
    assert_eq!(
        (started(&decision), decision.waiting[0]),
        (vec![short], (head, Some(at(1000))))
    );
}

#[test]
fn no_backfill_delays_the_head() {
    let (card, backfills) = (card("a100-80gb"), std::cell::Cell::new(0));
    for_seeds(400, |rng| {
        let mut situation = SchedulerInput::crowded(&card, rng);
        let want = situation.any_want(rng);
        let head = situation.ask(want.clone(), 300, 100, false);
        let Some(&(_, Some(promised))) = schedule(situation.clone()).waiting.first() else {
            return;
        };
        (0..8).for_each(|_| {
            _ = situation.ask(
                situation.any_want(rng),
                rng.u32(1..300),
                rng.u64(1..1500),
                false,
            )
        });
        let decision = schedule(situation.clone());
        assert_eq!(decision.waiting[0], (head, Some(promised)));
        for (id, spots) in &decision.starts {
            backfills.set(backfills.get() + 1);
            let lasts = situation
                .queue
                .iter()
                .find(|waiting| waiting.id == *id)
                .unwrap()
                .duration;
            if at(0) + lasts + GRACE > promised {
                capacity::occupy(&mut situation.gpus, None, spots);
            }
        }
        assert!(situation.fits_without(
            |hold| situation.holds[hold].frees_at <= Some(promised),
            &want
        ));
    });
    assert!(backfills.get() > 50);
}

#[test]
fn the_victims_are_lower_make_room_and_are_as_few_as_any_that_would() {
    let (card, evictions) = (card("a100-80gb"), std::cell::Cell::new(0));
    for_seeds(400, |rng| {
        let mut situation = SchedulerInput::crowded(&card, rng);
        let (want, priority) = (situation.any_want(rng), rng.u32(2..6));
        situation.ask(want.clone(), priority, 100, true);
        let is_lower = |hold: usize| situation.holds[hold].evictable_request.unwrap().1 < priority;
        let works = |set: &u32| {
            (0..situation.holds.len()).all(|hold| set >> hold & 1 == 0 || is_lower(hold))
                && situation.fits_without(|hold| set >> hold & 1 == 1, &want)
        };
        let fewest = (0..1 << situation.holds.len())
            .filter(works)
            .map(u32::count_ones)
            .min();
        let victims = schedule(situation.clone())
            .eviction
            .map(|(_, ids)| ids.iter().map(|id| 1 << id).sum::<u32>());
        assert_eq!(
            victims.filter(works).map(u32::count_ones),
            fewest.filter(|count| *count > 0)
        );
        evictions.set(evictions.get() + u32::from(victims.is_some()));
        assert_eq!(victims.is_some(), fewest > Some(0));
    });
    assert!(evictions.get() > 50);
}

#[test]
fn among_equal_sets_the_lowest_and_then_the_newest_goes_and_none_for_a_hold_that_ends_anyway() {
    let mut situation = empty(&card("t4"), 1);
    [3, 2, 2, 4].into_iter().for_each(|priority| {
        situation
            .hold(&situation.want(1, "4Q"), priority, 1000)
            .unwrap()
    });
    let head = situation.ask(situation.want(1, "4Q"), 9, 100, true);
    assert_eq!(schedule(situation.clone()).eviction, Some((head, vec![2])));
    // Its room is free a grace period after its end.
    situation.holds[3].frees_at = Some(at(1) + 2 * GRACE);
    assert_eq!(schedule(situation.clone()).eviction, Some((head, vec![2])));
    situation.holds[3].frees_at = Some(at(0) + 2 * GRACE);
    assert_eq!(schedule(situation).eviction, None);
}

#[test]
fn a_newcomer_is_told_what_a_whole_pass_would_tell_it() {
    let card = card("a100-80gb");
    let added = std::cell::Cell::new(0);
    for_seeds(60, |rng| {
        let mut situation = SchedulerInput::crowded(&card, rng);
        situation.quota.devices = rng.bool().then_some(3);
        let ask = |situation: &mut SchedulerInput, rng: &mut Rng| {
            situation.ask(
                situation.any_want(rng),
                rng.u32(1..5),
                rng.u64(1..1500),
                false,
            );
            let newcomer = situation.queue.last_mut().unwrap();
            newcomer.owner = rng.choice(["a", "b", "c"]).unwrap().into();
            newcomer.quota_amount = (1, 0);
            newcomer.clone()
        };
        for _ in 0..10 {
            ask(&mut situation, rng);
        }
        for _ in 0..5 {
            let (before, queue) = schedule::schedule(situation.clone());
            let mut forecast = queue.forecast().0;
            let newcomer = ask(&mut situation, rng);
            // In a pool those that have started are holds by now, and a newcomer cannot get ahead of them.
            let is_behind_starts =
                |id: &u64| situation.queue[*id as usize - 100].priority >= newcomer.priority;
            if let Some(prospect) = forecast.add(&newcomer, at(0))
                && before.starts.iter().all(|(id, _)| is_behind_starts(id))
            {
                let (after, queue) = schedule::schedule(situation.clone());
                assert_eq!(after, before);
                assert!(
                    queue.forecast().1.contains(&(newcomer.id, prospect)),
                    "{prospect:?}"
                );
                added.set(added.get() + 1);
            }
        }
    });
    assert!(added.get() > 30, "{added:?}");
}

#[test]
fn small_devices_leave_room_for_large_ones() {
    let mut situation = empty(&card("a100-80gb"), 2);
    (0..3).for_each(|_| situation.hold(&situation.want(1, "-1-10C"), 1, 1).unwrap());
    for large in ["-7-80C", "-4-40C"] {
        assert!(
            situation.hold(&situation.want(1, large), 1, 1).is_some(),
            "{large}"
        );
    }
}

/// The config asks for whatever has been placed, and the simulator shares no rule with either.
#[test]
fn what_has_room_here_can_be_made_by_the_driver() {
    for model in ["a100-80gb", "a30", "l40s", "t4"] {
        let card = card(model);
        for_seeds(8, |rng| {
            let (mut situation, mut counts) = (empty(&card, 1), std::collections::BTreeMap::new());
            situation.gpus[0].max_vgpus = 8;
            for kind in std::iter::repeat_with(|| rng.choice(&card.types).unwrap()).take(30) {
                if situation
                    .hold(
                        &DeviceDemand::Any {
                            size: 1,
                            types: [kind.id.clone()].into(),
                        },
                        1,
                        1,
                    )
                    .is_some()
                {
                    *counts.entry(&kind.id).or_insert(0) += 1;
                }
            }
            let entries: Vec<String> = counts
                .iter()
                .map(|(id, count)| format!("{id} = {count}"))
                .collect();
            Rig::of(model).converge(&asking(&format!("vgpus = {{ {} }}", entries.join(", "))));
        });
    }
}
