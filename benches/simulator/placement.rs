//! Searches for the change of layout that takes the planner longest.

use std::time::Instant;

use crate::in_memory::{PaperGpu, Wanted};
use fastrand::Rng;

use crate::host::{Host, config};

const CLIMBS: u64 = 8;
const STEPS: usize = 800;

/// From one count of each type to another. In some climbs the second need not fit, since finding that out
/// is work too.
pub struct Case {
    gpu: PaperGpu,
    wanted: Wanted,
    pub description: String,
}

impl Case {
    /// The best of three, in seconds, so that the search does not climb towards noise.
    pub fn time(&self) -> f64 {
        let once = |_| {
            let began = Instant::now();
            std::hint::black_box(self.gpu.steps_to(&self.wanted).unwrap());
            began.elapsed().as_secs_f64()
        };
        (0..3).map(once).fold(f64::MAX, f64::min)
    }
}

/// What a climb varies: a key of a definition, and the names that it counts.
struct Table {
    key: &'static str,
    names: Vec<String>,
}

/// Climbs from empty layouts, adding and dropping devices and guests for as long as that makes the plan slower.
pub fn hardest(models: &[&str], mig: bool) -> Case {
    let climbs = models.iter().flat_map(|model| {
        let host = Host::new(model, 1, "virtual_functions = []");
        let (empty, offer) = (PaperGpu::of_simulated(host.0.path()).unwrap(), host.offer());
        let listed = |key| offer[key].as_array().unwrap().iter();
        let types = listed("types").filter(|kind| kind["mig_backed"] == mig);
        let names = types
            .map(|kind| kind["type_name"].as_str().unwrap().to_owned())
            .collect();
        let mut tables = vec![Table {
            key: "vgpus",
            names,
        }];
        if mig {
            let whole =
                || listed("mig_profiles").map(|profile| profile["profile"].as_str().unwrap());
            let parts = whole()
                .filter(|name| !name.starts_with("1g"))
                .map(|name| format!("1c.{name}"));
            tables.push(Table {
                key: "mig_devices",
                names: whole().map(str::to_owned).chain(parts).collect(),
            });
        }
        let of_table = |table| (0..CLIMBS).map(move |seed| (table, seed));
        let all = tables.iter().flat_map(of_table);
        all.map(|(table, seed)| climb(&empty, table, seed % 4 > 0, &mut Rng::with_seed(seed)))
            .collect::<Vec<_>>()
    });
    let timed = climbs.map(|case| (case.time(), case));
    timed.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
}

fn climb(empty: &PaperGpu, Table { key, names }: &Table, must_fit: bool, rng: &mut Rng) -> Case {
    let case = |(counts, guests): &([Vec<u32>; 2], u64)| {
        let [old, new] = counts.each_ref().map(|counts| {
            let present = names.iter().zip(counts).filter(|(_, count)| **count > 0);
            let entries: Vec<String> = present
                .map(|(name, count)| format!("'{name}' = {count}"))
                .collect();
            format!("{key} = {{ {} }}", entries.join(", "))
        });
        let gpu = empty.after(&Wanted::new(&config(&old)))?;
        let wanted =
            Some(Wanted::new(&config(&new))).filter(|new| !must_fit || gpu.after(new).is_some())?;
        let description = format!("from {old} to {new}, with guests on the vGPUs {guests:#b}");
        Some(Case {
            gpu: gpu.with_guests(*guests),
            wanted,
            description,
        })
    };
    let mut best = ([vec![0; names.len()], vec![0; names.len()]], 0);
    let mut longest = 0.0;
    for _ in 0..STEPS {
        let (mut counts, mut guests) = best.clone();
        for _ in 0..rng.u32(1..=3) {
            let (kind, change) = (rng.usize(..names.len()), rng.choice([1, 1, -1]).unwrap());
            let sides = rng.choice([0..1, 1..2, 0..2, 0..0]).unwrap();
            if sides.is_empty() {
                guests ^= 1 << rng.u32(..counts[0].iter().sum::<u32>().max(1));
            }
            for side in sides {
                counts[side][kind] = u32::saturating_add_signed(counts[side][kind], change);
            }
        }
        let next = (counts, guests);
        if let Some(time) = case(&next)
            .map(|case| case.time())
            .filter(|time| *time > longest)
        {
            (best, longest) = (next, time);
        }
    }
    case(&best).unwrap()
}
