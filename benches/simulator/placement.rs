//! Searches for the change of layout that takes the planner longest.

use std::time::Instant;

use fastrand::Rng;
use vgpuctl::bench::{PaperGpu, Wanted};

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

/// Climbs from empty layouts, adding and dropping vGPUs for as long as that makes the plan slower.
pub fn hardest(models: &[&str], mig: bool) -> Case {
    let climbs = models.iter().flat_map(|model| {
        let host = Host::new(model, 1, "virtual_functions = []");
        let empty = PaperGpu::of_simulated(host.0.path()).unwrap();
        let types = host.types().into_iter().filter(|kind| kind["mig_backed"] == mig);
        let names: Vec<String> = types.map(|kind| kind["type_name"].as_str().unwrap().to_owned()).collect();
        (0..CLIMBS).map(move |seed| climb(&empty, &names, seed % 4 > 0, &mut Rng::with_seed(seed)))
    });
    let timed = climbs.map(|case| (case.time(), case));
    timed.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
}

fn climb(empty: &PaperGpu, names: &[String], must_fit: bool, rng: &mut Rng) -> Case {
    let case = |counts: &[Vec<u32>; 2]| {
        let [old, new] = counts.each_ref().map(|counts| {
            let present = names.iter().zip(counts).filter(|(_, count)| **count > 0);
            let entries: Vec<String> = present.map(|(name, count)| format!("'{name}' = {count}")).collect();
            format!("vgpus = {{ {} }}", entries.join(", "))
        });
        let gpu = empty.after(&Wanted::new(&config(&old)))?;
        let wanted = Some(Wanted::new(&config(&new))).filter(|new| !must_fit || gpu.after(new).is_some())?;
        Some(Case { gpu, wanted, description: format!("from {old} to {new}") })
    };
    let mut counts = [vec![0; names.len()], vec![0; names.len()]];
    let mut longest = 0.0;
    for _ in 0..STEPS {
        let mut next = counts.clone();
        for _ in 0..rng.u32(1..=3) {
            let (kind, change) = (rng.usize(..names.len()), rng.choice([1, 1, -1]).unwrap());
            for side in rng.choice([0..1, 1..2, 0..2]).unwrap() {
                next[side][kind] = u32::saturating_add_signed(next[side][kind], change);
            }
        }
        if let Some(time) = case(&next).map(|case| case.time()).filter(|time| *time > longest) {
            (counts, longest) = (next, time);
        }
    }
    case(&counts).unwrap()
}
