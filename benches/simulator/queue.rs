//! How the scheduler grows with its queue, and how much its placement admits.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::in_memory::PaperPool;
use fastrand::Rng;

use crate::host::Host;

/// An A100's MIG-backed types: how many of its 8 memory slices each takes, and where it may start.
const TYPES: [(&str, usize, &[usize]); 6] = [
    ("A100D-1-10C", 1, &[0, 1, 2, 3, 4, 5, 6]),
    ("A100D-1-20C", 2, &[0, 2, 4, 6]),
    ("A100D-2-20C", 2, &[0, 2, 4]),
    ("A100D-3-40C", 4, &[0, 4]),
    ("A100D-4-40C", 4, &[0]),
    ("A100D-7-80C", 8, &[0]),
];
const GPUS: usize = 2;
const ARRIVALS: usize = 2000;

fn pool(gpus: usize) -> PaperPool {
    PaperPool::of_simulated(
        Host::new("a100-80gb", gpus, "virtual_functions = []")
            .0
            .path(),
    )
    .unwrap()
}

/// Small ones are more common.
fn any_type(rng: &mut Rng) -> usize {
    rng.choice([0, 0, 0, 1, 2, 2, 3, 3, 4, 5]).unwrap()
}

/// On 8 GPUs.
pub fn queued(requests: usize) -> PaperPool {
    let (mut pool, rng) = (pool(8), &mut Rng::with_seed(1));
    for _ in 0..requests {
        let duration = Duration::from_secs(rng.u64(600..86_400));
        pool.enqueue(
            TYPES[any_type(rng)].0,
            rng.u32(1..=2),
            rng.u32(1..=300),
            duration,
        )
        .unwrap();
    }
    assert_eq!(pool.pass(), requests);
    pool
}

pub fn time_pass(pool: &PaperPool) -> f64 {
    let began = Instant::now();
    std::hint::black_box(pool.pass());
    began.elapsed().as_secs_f64()
}

/// For how many more steps each slice is taken.
type Slices = [[u8; 8]; GPUS];

/// Each way to add the request, the lowest GPU and slice first.
fn ways(slices: Slices, (kind, steps): (usize, u8)) -> impl Iterator<Item = Slices> {
    let (_, size, starts) = TYPES[kind];
    let places =
        (0..GPUS).flat_map(move |gpu| starts.iter().map(move |start| (gpu, *start..start + size)));
    places
        .filter(move |(gpu, span)| slices[*gpu][span.clone()].iter().all(|left| *left == 0))
        .map(move |(gpu, span)| {
            let mut taken = slices;
            taken[gpu][span].fill(steps);
            taken
        })
}

fn step(slices: Slices) -> Slices {
    slices.map(|gpu| gpu.map(|left| left.saturating_sub(1)))
}

fn first_fit(trace: &[(usize, u8)]) -> usize {
    let mut slices = Slices::default();
    let mut admit = |request: (usize, u8)| {
        let way = ways(slices, request).next();
        slices = step(way.unwrap_or(slices));
        way.is_some()
    };
    trace.iter().filter(|request| admit(**request)).count()
}

/// Exact. It knows the future, and may turn away a request that fits.
fn optimum(trace: &[(usize, u8)]) -> usize {
    let mut best = HashMap::from([(Slices::default(), 0)]);
    for request in trace {
        for (slices, count) in std::mem::take(&mut best) {
            for (way, count) in ways(slices, *request)
                .map(|way| (way, count + 1))
                .chain([(slices, count)])
            {
                let mut next = step(way);
                next.sort_unstable();
                best.entry(next)
                    .and_modify(|most| *most = count.max(*most))
                    .or_insert(count);
            }
        }
    }
    best.into_values().max().unwrap()
}

pub fn admissions() -> String {
    let rng = &mut Rng::with_seed(1);
    let trace: Vec<(usize, u8)> = (0..ARRIVALS)
        .map(|_| (any_type(rng), rng.u8(1..=9)))
        .collect();
    let named: Vec<(&str, usize)> = trace
        .iter()
        .map(|(kind, steps)| (TYPES[*kind].0, usize::from(*steps)))
        .collect();
    let (ours, first, most) = (
        pool(GPUS).admitted(&named),
        first_fit(&trace),
        optimum(&trace),
    );
    assert!(ours <= most, "the two disagree about what fits");
    format!(
        "Of {ARRIVALS} requests on {GPUS} A100s, our placement admits {ours}, first fit {first}, and the offline optimum {most}."
    )
}
