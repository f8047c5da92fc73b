//! Measures how the scheduler's time grows with its queue, and how much its placement admits.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::in_memory::PoolInMemory;
use fastrand::Rng;

use crate::host::BenchmarkHost;

/// Each of an A100's MIG-backed types takes some of its 8 memory slices, and may start only at the
/// slices listed.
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

fn empty_pool(gpus: usize) -> PoolInMemory {
    PoolInMemory::of_simulated(
        BenchmarkHost::new("a100-80gb", gpus, "virtual_functions = []")
            .dir
            .path(),
    )
    .unwrap()
}

/// Picks an index into `TYPES`. Small types are more common.
fn random_type(rng: &mut Rng) -> usize {
    rng.choice([0, 0, 0, 1, 2, 2, 3, 3, 4, 5]).unwrap()
}

/// Builds a pool of 8 GPUs with this many requests in its queue.
pub fn pool_with_queue(requests: usize) -> PoolInMemory {
    let mut pool = empty_pool(8);
    let rng = &mut Rng::with_seed(1);
    for _ in 0..requests {
        let duration = Duration::from_secs(rng.u64(600..86_400));
        pool.enqueue(
            TYPES[random_type(rng)].0,
            rng.u32(1..=2),
            rng.u32(1..=300),
            duration,
        )
        .unwrap();
    }
    assert_eq!(pool.pass(), requests);
    pool
}

pub fn time_pass(pool: &PoolInMemory) -> f64 {
    let began = Instant::now();
    std::hint::black_box(pool.pass());
    began.elapsed().as_secs_f64()
}

/// The number of steps for which each memory slice of each GPU is still taken.
type SliceOccupancy = [[u8; 8]; GPUS];

/// Lists each way to add the request, the lowest GPU and slice first.
fn placements(
    slices: SliceOccupancy,
    (type_index, steps): (usize, u8),
) -> impl Iterator<Item = SliceOccupancy> {
    let (_, size, starts) = TYPES[type_index];
    let places =
        (0..GPUS).flat_map(move |gpu| starts.iter().map(move |start| (gpu, *start..start + size)));
    places
        .filter(move |(gpu, range)| slices[*gpu][range.clone()].iter().all(|left| *left == 0))
        .map(move |(gpu, range)| {
            let mut taken = slices;
            taken[gpu][range].fill(steps);
            taken
        })
}

fn after_one_step(slices: SliceOccupancy) -> SliceOccupancy {
    slices.map(|gpu| gpu.map(|left| left.saturating_sub(1)))
}

fn first_fit(trace: &[(usize, u8)]) -> usize {
    let mut slices = SliceOccupancy::default();
    let mut admitted = 0;
    for request in trace {
        if let Some(placed) = placements(slices, *request).next() {
            slices = placed;
            admitted += 1;
        }
        slices = after_one_step(slices);
    }
    admitted
}

/// Gives the most requests that any placement admits. The search is exact: it knows the future, and
/// may turn away a request that fits.
fn optimum(trace: &[(usize, u8)]) -> usize {
    let mut best = HashMap::from([(SliceOccupancy::default(), 0)]);
    for request in trace {
        for (slices, count) in std::mem::take(&mut best) {
            for (placed, count) in placements(slices, *request)
                .map(|placed| (placed, count + 1))
                .chain([(slices, count)])
            {
                let mut next = after_one_step(placed);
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
        .map(|_| (random_type(rng), rng.u8(1..=9)))
        .collect();
    let named: Vec<(&str, usize)> = trace
        .iter()
        .map(|(type_index, steps)| (TYPES[*type_index].0, usize::from(*steps)))
        .collect();
    let ours = empty_pool(GPUS).admitted(&named);
    let first = first_fit(&trace);
    let most = optimum(&trace);
    assert!(ours <= most, "the two disagree about what fits");
    format!(
        "Of {ARRIVALS} requests on {GPUS} A100s, our placement admits {ours}, first fit {first}, and the offline optimum {most}."
    )
}
