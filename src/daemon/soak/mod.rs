//! The soak: the daemon's engine on a simulated host, through seeded stories of all that can go wrong.
//! `make soak` tells a thousand of them.

mod disk;
mod files;
mod findings;
mod outside;
mod promises;
mod story;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use promises::Broken;
use story::{Event, Setting};
use world::World;

use crate::reconcile::tests::properties::seeds;

const EVENTS_IN_A_STORY: usize = 100;

fn tell(setting: &Setting, events: &[Event]) -> (World, Option<Broken>) {
    let mut world = World::new(setting);
    let ended = catch_unwind(AssertUnwindSafe(|| world.live_through(events)));
    let verdict = ended.unwrap_or_else(|_| promises::broken("nothing panics", "see above".into()));
    world.drain_log();
    (world, verdict.err())
}

/// Leaves out runs of events, ever shorter ones, for as long as the same promise breaks.
fn shrink(setting: &Setting, mut events: Vec<Event>, promise: &str) -> Vec<Event> {
    let mut length = events.len().div_ceil(2);
    while length > 0 {
        let (had, mut end) = (events.len(), events.len());
        while end > 0 {
            let start = end.saturating_sub(length);
            let shorter = [&events[..start], &events[end..]].concat();
            if tell(setting, &shorter).1.is_some_and(|broken| broken.promise == promise) {
                events = shorter;
            }
            end = start;
        }
        if length > 1 || events.len() == had {
            length /= 2;
        }
    }
    events
}

fn explain(seed: u64, setting: &Setting, events: Vec<Event>, broken: &Broken) -> String {
    let events = shrink(setting, events, broken.promise);
    let (mut world, again) = tell(setting, &events);
    world.log.dedup();
    let Broken { promise, detail } = again.as_ref().unwrap_or(broken);
    format!(
        "{setting:?}\n{}\nbroken after {} events: {promise}\n{detail}\nrepeat with `make soak SEEDS={seed}..{}`",
        world.log.join("\n"),
        events.len(),
        seed + 1
    )
}

#[test]
fn the_promises_hold_whatever_happens() {
    let (seeds, tally, failure) = (Mutex::new(seeds(30)), Mutex::new(BTreeMap::new()), Mutex::new(None));
    let work = || {
        while let Some(seed) = { seeds.lock().unwrap().next() }.filter(|_| failure.lock().unwrap().is_none())
        {
            let (setting, mut events) = story::invent(seed, EVENTS_IN_A_STORY);
            let (world, broken) = tell(&setting, &events);
            world
                .tally
                .iter()
                .for_each(|(what, count)| *tally.lock().unwrap().entry(*what).or_insert(0) += count);
            if let Some(broken) = broken {
                events.truncate(world.tally.get("events").map_or(0, |count| *count as usize));
                failure.lock().unwrap().get_or_insert((seed, setting, events, broken));
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    if let Some((seed, setting, events, broken)) = failure.into_inner().unwrap() {
        panic!("{}", explain(seed, &setting, events, &broken));
    }
    tally.into_inner().unwrap().iter().for_each(|(what, count)| println!("{count:>9} {what}"));
}

#[test]
fn a_seed_always_tells_the_same_story() {
    let log = || {
        let (setting, events) = story::invent(1, EVENTS_IN_A_STORY);
        let (world, _) = tell(&setting, &events);
        world.log.join("\n").replace(world.rig.host.root.dir().to_str().unwrap(), "")
    };
    assert_eq!(log(), log());
}

#[test]
fn a_disk_that_does_not_sync_is_found_out_and_the_story_shrinks() {
    let failing = |seed| {
        let (setting, events) = story::invent(seed, 20);
        let setting = Setting { lying_disk: true, ..setting };
        tell(&setting, &events).1.map(|broken| explain(seed, &setting, events, &broken))
    };
    let told = (0..50).find_map(failing).unwrap();
    let is_short = |count| told.contains(&format!("broken after {count} events: files are replaced whole"));
    assert!((1..=3).any(is_short) && told.contains("make soak SEEDS="), "{told}");
}
