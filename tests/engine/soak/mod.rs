//! The soak: the daemon's engine on a simulated host, through seeded stories of all that can go wrong.
//! `make soak` tells a thousand of them about definitions, and as many about pools and about shares.

mod damage;
mod disk;
mod files;
mod findings;
mod outside;
mod pools;
mod promises;
mod story;
mod teller;
mod world;

use story::Setting;
use teller::{EVENTS_IN_A_STORY, Stage, explain, soak, tell};
use world::World;

#[test]
fn the_promises_hold_whatever_happens() {
    soak::<World>(30);
}

#[test]
fn the_promises_hold_in_pools() {
    soak::<pools::Lab>(24);
}

#[test]
fn the_promises_hold_in_shares() {
    soak::<pools::shares::Site>(24);
}

#[test]
fn a_seed_always_tells_the_same_story() {
    fn log<S: Stage>() -> Vec<String> {
        let (setting, events) = S::invent(1, EVENTS_IN_A_STORY);
        tell::<S>(&setting, &events).0.log
    }
    assert_eq!(log::<World>(), log::<World>());
    assert_eq!(log::<pools::Lab>(), log::<pools::Lab>());
}

#[test]
fn a_disk_that_does_not_sync_is_found_out_and_the_story_shrinks() {
    let failing = |seed| {
        let (setting, events) = story::invent(seed, 20);
        let setting = Setting {
            lying_disk: true,
            ..setting
        };
        tell::<World>(&setting, &events)
            .1
            .map(|broken| explain::<World>(seed, &setting, events, &broken))
    };
    let told = (0..50).find_map(failing).unwrap();
    let is_short = |count| {
        told.contains(&format!(
            "broken after {count} events: files are replaced whole"
        ))
    };
    assert!(
        (1..=3).any(is_short) && told.contains("make soak SEEDS="),
        "{told}"
    );
}
