//! Tells many seeded stories, and shrinks the first that breaks a promise.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use super::promises::{self, Broken, Verdict};
use crate::properties::seeds;

pub const EVENTS_IN_A_STORY: usize = 100;

#[derive(Default)]
pub struct Chronicle {
    /// Each event, and what the simulator logged of it.
    pub log: Vec<String>,
    /// How often each thing of note came about.
    pub tally: BTreeMap<&'static str, u64>,
}

pub trait Stage {
    type Setting: Debug + Send;
    type Event: Copy + Send;

    fn invent(seed: u64, length: usize) -> (Self::Setting, Vec<Self::Event>);
    fn new(setting: &Self::Setting) -> Self;
    fn live_through(&mut self, events: &[Self::Event]) -> Verdict;
    fn chronicle(&mut self) -> Chronicle;
}

pub fn tell<S: Stage>(setting: &S::Setting, events: &[S::Event]) -> (Chronicle, Option<Broken>) {
    let mut stage = S::new(setting);
    let ended = catch_unwind(AssertUnwindSafe(|| stage.live_through(events)));
    let verdict = ended.unwrap_or_else(|_| promises::broken("nothing panics", "see above".into()));
    (stage.chronicle(), verdict.err())
}

/// Leaves out runs of events, ever shorter ones, for as long as the same promise breaks.
fn shrink<S: Stage>(
    setting: &S::Setting,
    mut events: Vec<S::Event>,
    promise: &str,
) -> Vec<S::Event> {
    let mut length = events.len().div_ceil(2);
    while length > 0 {
        let (had, mut end) = (events.len(), events.len());
        while end > 0 {
            let start = end.saturating_sub(length);
            let shorter = [&events[..start], &events[end..]].concat();
            if tell::<S>(setting, &shorter)
                .1
                .is_some_and(|broken| broken.promise == promise)
            {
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

pub fn explain<S: Stage>(
    seed: u64,
    setting: &S::Setting,
    events: Vec<S::Event>,
    broken: &Broken,
) -> String {
    let events = shrink::<S>(setting, events, broken.promise);
    let (mut chronicle, again) = tell::<S>(setting, &events);
    chronicle.log.dedup();
    let Broken { promise, detail } = again.as_ref().unwrap_or(broken);
    format!(
        "{setting:?}\n{}\nbroken after {} events: {promise}\n{detail}\nrepeat with `make soak SEEDS={seed}..{}`",
        chronicle.log.join("\n"),
        events.len(),
        seed + 1
    )
}

/// Tells so many, unless `VGPUCTL_TEST_SEEDS` asks for others. Gives their tally.
pub fn soak<S: Stage>(stories: u64) -> BTreeMap<&'static str, u64> {
    let (seeds, tally, failure) = (
        Mutex::new(seeds(stories)),
        Mutex::new(BTreeMap::new()),
        Mutex::new(None),
    );
    let work = || {
        while let Some(seed) =
            { seeds.lock().unwrap().next() }.filter(|_| failure.lock().unwrap().is_none())
        {
            let (setting, mut events) = S::invent(seed, EVENTS_IN_A_STORY);
            let (chronicle, broken) = tell::<S>(&setting, &events);
            chronicle.tally.iter().for_each(|(what, count)| {
                *tally.lock().unwrap().entry(*what).or_insert(0) += count
            });
            if let Some(broken) = broken {
                events.truncate(
                    chronicle
                        .tally
                        .get("events")
                        .map_or(0, |count| *count as usize),
                );
                failure
                    .lock()
                    .unwrap()
                    .get_or_insert((seed, setting, events, broken));
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    if let Some((seed, setting, events, broken)) = failure.into_inner().unwrap() {
        panic!("{}", explain::<S>(seed, &setting, events, &broken));
    }
    let tally = tally.into_inner().unwrap();
    println!(
        "{}",
        tally
            .iter()
            .map(|(what, count)| format!("{count:>9} {what}\n"))
            .collect::<String>()
    );
    tally
}
