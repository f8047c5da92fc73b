//! Finds a `match` that selects nothing although it was probably meant for a card of this host.

use super::select::{definitions_on, selects};
use crate::config::Config;
use crate::model::{ConfigLocation, GpuMatcher, GpuSelector, ObservedGpu, Problem, ProblemCode};

/// Returns a warning for each definition and pool whose `model` selects no GPU while one has all
/// its words.
///
/// Any other `match` that finds nothing is silent, so that one file can serve hosts with different
/// cards.
pub fn near_misses(config: &Config, hostname: &str, gpus: &[&ObservedGpu]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for definition in definitions_on(config, hostname) {
        problems.extend(near_miss(&definition.selector, &definition.location, gpus));
    }
    for pool in &config.pools {
        for selector in &pool.selectors {
            problems.extend(near_miss(selector, &pool.location, gpus));
        }
    }
    problems
}

fn near_miss(
    selector: &GpuSelector,
    place: &ConfigLocation,
    gpus: &[&ObservedGpu],
) -> Option<Problem> {
    let GpuSelector::Match(matcher) = selector else {
        return None;
    };
    let glob = matcher.model.as_ref()?;
    if gpus.iter().any(|gpu| selects(selector, gpu)) {
        return None;
    }
    let any_model = GpuSelector::Match(GpuMatcher {
        model: None,
        ..matcher.clone()
    });
    let (address, model) = gpus
        .iter()
        .filter(|gpu| selects(&any_model, gpu))
        .filter_map(|gpu| Some((gpu.address, gpu.model.as_deref()?)))
        .find(|(_, model)| glob.has_its_words_in(model))?;
    let message =
        format!("`model = \"{glob}\"` selects no GPU, although {address} is called \"{model}\"");
    let remedy = format!(
        "a glob must cover the whole name: write \"{model}\", or put `*` for what may differ"
    );
    Some(Problem::warning(ProblemCode::MatchSelectsNothing, message, remedy).at(place))
}
