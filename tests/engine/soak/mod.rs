//! The soak runs the daemon's engine on a simulated host, through seeded scenarios of all that can go wrong.
//! `make soak` runs a thousand scenarios about definitions, and as many about pools, shares, clusters and Proxmox.
//!
//! `runner` runs and shrinks scenarios. `definitions`, `pools` and `cluster` each have a harness, a generator of
//! scenarios and the invariants, which are the promises of the manual.

mod cluster;
mod damage;
mod definitions;
mod disk;
mod environment;
mod events;
mod pools;
mod proxmox;
mod runner;
mod violation;

use definitions::DefinitionHarness;
use definitions::scenario::{self, DefinitionSetup};
use runner::{EVENTS_PER_SCENARIO, ScenarioHarness, describe_failure, run_scenario, soak};

#[test]
fn the_promises_hold_whatever_happens() {
    soak::<DefinitionHarness>(30);
}

#[test]
fn the_promises_hold_in_pools() {
    let counters = soak::<pools::PoolHarness>(24);
    // `make soak` may ask for a single seed.
    if counters["events"] >= 2000 {
        for counter in ["bookings that started", "extensions", "checks of the usage"] {
            assert!(counters[counter] > 10, "{counter}");
        }
    }
}

#[test]
fn the_promises_hold_in_shares() {
    soak::<pools::shares::ShareHarness>(24);
}

#[test]
fn the_promises_hold_in_clusters() {
    soak::<cluster::ClusterHarness>(60);
}

#[test]
fn the_promises_hold_beside_proxmox() {
    soak::<proxmox::ProxmoxHarness>(24);
}

#[test]
fn a_seed_always_gives_the_same_scenario() {
    fn log<H: ScenarioHarness>() -> Vec<String> {
        let (setup, events) = H::generate(1, EVENTS_PER_SCENARIO);
        let (trace, _) = run_scenario::<H>(&setup, &events);
        trace.log
    }
    assert_eq!(log::<DefinitionHarness>(), log::<DefinitionHarness>());
    assert_eq!(log::<pools::PoolHarness>(), log::<pools::PoolHarness>());
}

#[test]
fn a_disk_that_does_not_sync_is_detected_and_the_scenario_shrinks() {
    let failure_message = |seed| {
        let (setup, events) = scenario::generate(seed, 20);
        let setup = DefinitionSetup {
            disk_ignores_sync: true,
            ..setup
        };
        let (_, violation) = run_scenario::<DefinitionHarness>(&setup, &events);
        violation.map(|violation| {
            describe_failure::<DefinitionHarness>(seed, &setup, events, &violation)
        })
    };
    let message = (0..50).find_map(failure_message).unwrap();
    let is_short = |count| {
        message.contains(&format!(
            "broken after {count} events: files are replaced whole"
        ))
    };
    assert!(
        (1..=3).any(is_short) && message.contains("make soak SEEDS="),
        "{message}"
    );
}
