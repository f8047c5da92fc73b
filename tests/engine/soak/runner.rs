//! Runs many seeded scenarios, and shrinks the first that violates an invariant.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use super::violation::{self, CheckResult, InvariantViolation};
use crate::properties::seeds;

pub const EVENTS_PER_SCENARIO: usize = 100;

/// The log and the statistics of one scenario.
#[derive(Default)]
pub struct ScenarioTrace {
    /// The log has each event, and what the simulator logged of it.
    pub log: Vec<String>,
    /// The counters say how often each notable thing happened.
    pub counters: BTreeMap<&'static str, u64>,
}

/// A simulated host with the daemon on it, which runs one kind of scenario and checks its invariants.
pub trait ScenarioHarness {
    type Setup: Debug + Send;
    type Event: Copy + Send;

    /// Generates the scenario of a seed, with `length` events.
    fn generate(seed: u64, length: usize) -> (Self::Setup, Vec<Self::Event>);
    fn new(setup: &Self::Setup) -> Self;
    fn run_events(&mut self, events: &[Self::Event]) -> CheckResult;
    fn finish_trace(&mut self) -> ScenarioTrace;
}

/// Runs one scenario on a new host. A panic counts as a violation.
pub fn run_scenario<H: ScenarioHarness>(
    setup: &H::Setup,
    events: &[H::Event],
) -> (ScenarioTrace, Option<InvariantViolation>) {
    let mut harness = H::new(setup);
    let outcome = catch_unwind(AssertUnwindSafe(|| harness.run_events(events)));
    let result =
        outcome.unwrap_or_else(|_| violation::violated("nothing panics", "see above".into()));
    (harness.finish_trace(), result.err())
}

/// Leaves out runs of events, ever shorter ones, for as long as the same invariant is violated.
fn shrink<H: ScenarioHarness>(
    setup: &H::Setup,
    mut events: Vec<H::Event>,
    invariant: &str,
) -> Vec<H::Event> {
    let mut length = events.len().div_ceil(2);
    while length > 0 {
        let length_before = events.len();
        let mut end = events.len();
        while end > 0 {
            let start = end.saturating_sub(length);
            let shorter = [&events[..start], &events[end..]].concat();
            let (_, violation) = run_scenario::<H>(setup, &shorter);
            if violation.is_some_and(|violation| violation.invariant == invariant) {
                events = shorter;
            }
            end = start;
        }
        if length > 1 || events.len() == length_before {
            length /= 2;
        }
    }
    events
}

/// Shrinks a scenario that has failed, and formats its log with the command that repeats it.
pub fn describe_failure<H: ScenarioHarness>(
    seed: u64,
    setup: &H::Setup,
    events: Vec<H::Event>,
    violation: &InvariantViolation,
) -> String {
    let events = shrink::<H>(setup, events, violation.invariant);
    let (mut trace, after_shrinking) = run_scenario::<H>(setup, &events);
    trace.log.dedup();
    let InvariantViolation { invariant, detail } = after_shrinking.as_ref().unwrap_or(violation);
    format!(
        "{setup:?}\n{}\nbroken after {} events: {invariant}\n{detail}\nrepeat with `make soak SEEDS={seed}..{}`",
        trace.log.join("\n"),
        events.len(),
        seed + 1
    )
}

/// Runs `count` scenarios, unless `VGPUCTL_TEST_SEEDS` asks for others. Returns the sums of their counters.
pub fn soak<H: ScenarioHarness>(count: u64) -> BTreeMap<&'static str, u64> {
    let seeds = Mutex::new(seeds(count));
    let counters = Mutex::new(BTreeMap::new());
    let failure = Mutex::new(None);
    let run_next_seeds = || loop {
        let Some(seed) = seeds.lock().unwrap().next() else {
            break;
        };
        if failure.lock().unwrap().is_some() {
            break;
        }
        let (setup, mut events) = H::generate(seed, EVENTS_PER_SCENARIO);
        let (trace, violation) = run_scenario::<H>(&setup, &events);
        for (counter, count) in &trace.counters {
            *counters.lock().unwrap().entry(*counter).or_insert(0) += count;
        }
        if let Some(violation) = violation {
            let events_run = trace.counters.get("events").copied().unwrap_or(0);
            events.truncate(events_run as usize);
            failure
                .lock()
                .unwrap()
                .get_or_insert((seed, setup, events, violation));
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for _ in 0..cores {
            scope.spawn(run_next_seeds);
        }
    });
    if let Some((seed, setup, events, violation)) = failure.into_inner().unwrap() {
        panic!(
            "{}",
            describe_failure::<H>(seed, &setup, events, &violation)
        );
    }
    let counters = counters.into_inner().unwrap();
    let table: String = counters
        .iter()
        .map(|(counter, count)| format!("{count:>9} {counter}\n"))
        .collect();
    println!("{table}");
    counters
}
