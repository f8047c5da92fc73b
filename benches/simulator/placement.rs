//! Searches for the change of layout that takes the planner longest.

use std::time::Instant;

use crate::in_memory::{GpuInMemory, TargetConfig};
use fastrand::Rng;

use crate::host::{BenchmarkHost, config};

const CLIMBS: u64 = 8;
const STEPS_PER_CLIMB: usize = 800;

/// A change from one count of each type to another. In some searches the second layout need not
/// fit, since the planner has to work to find that out too.
pub struct PlacementCase {
    gpu: GpuInMemory,
    target: TargetConfig,
    pub description: String,
}

impl PlacementCase {
    /// Gives the least of three planning times, in seconds, so that the search does not follow
    /// noise.
    pub fn time(&self) -> f64 {
        let once = |_| {
            let began = Instant::now();
            std::hint::black_box(self.gpu.steps_to(&self.target).unwrap());
            began.elapsed().as_secs_f64()
        };
        (0..3).map(once).fold(f64::MAX, f64::min)
    }
}

/// A key of a definition, such as `vgpus`, and the names of the types or profiles that it counts.
struct DefinitionKey {
    key: &'static str,
    names: Vec<String>,
}

/// Searches by hill climbing. Each climb starts from empty layouts, and adds and drops devices and
/// guests for as long as that makes the plan slower.
pub fn hardest(models: &[&str], mig: bool) -> PlacementCase {
    let climbs = models.iter().flat_map(|model| {
        let host = BenchmarkHost::new(model, 1, "virtual_functions = []");
        let empty = GpuInMemory::of_simulated(host.dir.path()).unwrap();
        let offered = host.offered_types();
        let listed = |key| offered[key].as_array().unwrap().iter();
        let types = listed("types").filter(|vgpu_type| vgpu_type["mig_backed"] == mig);
        let names = types
            .map(|vgpu_type| vgpu_type["type_name"].as_str().unwrap().to_owned())
            .collect();
        let mut keys = vec![DefinitionKey {
            key: "vgpus",
            names,
        }];
        if mig {
            let whole =
                || listed("mig_profiles").map(|profile| profile["profile"].as_str().unwrap());
            let parts = whole()
                .filter(|name| !name.starts_with("1g"))
                .map(|name| format!("1c.{name}"));
            keys.push(DefinitionKey {
                key: "mig_devices",
                names: whole().map(str::to_owned).chain(parts).collect(),
            });
        }
        let mut cases = Vec::new();
        for key in &keys {
            for seed in 0..CLIMBS {
                let must_fit = seed % 4 > 0;
                cases.push(climb(&empty, key, must_fit, &mut Rng::with_seed(seed)));
            }
        }
        cases
    });
    let timed = climbs.map(|case| (case.time(), case));
    timed.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
}

fn climb(
    empty: &GpuInMemory,
    DefinitionKey { key, names }: &DefinitionKey,
    must_fit: bool,
    rng: &mut Rng,
) -> PlacementCase {
    let case = |(counts, guests): &([Vec<u32>; 2], u64)| {
        let [old, new] = counts.each_ref().map(|counts| {
            let present = names.iter().zip(counts).filter(|(_, count)| **count > 0);
            let entries: Vec<String> = present
                .map(|(name, count)| format!("'{name}' = {count}"))
                .collect();
            format!("{key} = {{ {} }}", entries.join(", "))
        });
        let gpu = empty.after(&TargetConfig::new(&config(&old)))?;
        let target = TargetConfig::new(&config(&new));
        if must_fit && gpu.after(&target).is_none() {
            return None;
        }
        let description = format!("from {old} to {new}, with guests on the vGPUs {guests:#b}");
        Some(PlacementCase {
            gpu: gpu.with_guests(*guests),
            target,
            description,
        })
    };
    let mut best = ([vec![0; names.len()], vec![0; names.len()]], 0);
    let mut longest = 0.0;
    for _ in 0..STEPS_PER_CLIMB {
        let (mut counts, mut guests) = best.clone();
        for _ in 0..rng.u32(1..=3) {
            let index = rng.usize(..names.len());
            let change = rng.choice([1, 1, -1]).unwrap();
            // The change applies to the old layout, the new one, both, or else to the guests.
            let sides = rng.choice([0..1, 1..2, 0..2, 0..0]).unwrap();
            if sides.is_empty() {
                guests ^= 1 << rng.u32(..counts[0].iter().sum::<u32>().max(1));
            }
            for side in sides {
                counts[side][index] = u32::saturating_add_signed(counts[side][index], change);
            }
        }
        let next = (counts, guests);
        let Some(next_case) = case(&next) else {
            continue;
        };
        let time = next_case.time();
        if time > longest {
            best = next;
            longest = time;
        }
    }
    case(&best).unwrap()
}
