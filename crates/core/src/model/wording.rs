//! Helpers for the wording of messages: suggestions, lists, plurals and durations.

use std::fmt;
use std::time::Duration;

const MAX_COMPARED_BYTES: usize = 128;

/// Gives the candidate that `typed` is most likely a typo for.
pub fn closest_match<S: AsRef<str>>(
    typed: &str,
    candidates: impl IntoIterator<Item = S>,
) -> Option<S> {
    let typed = typed.to_lowercase();
    let similarity =
        |name: &S| strsim::normalized_damerau_levenshtein(&typed, &name.as_ref().to_lowercase());
    // Comparing takes memory for the product of the lengths.
    let is_short = |name: &S| name.as_ref().len().max(typed.len()) <= MAX_COMPARED_BYTES;
    let scored = candidates
        .into_iter()
        .filter(is_short)
        .map(|name| (similarity(&name), name));
    scored
        .filter(|(score, _)| *score >= 0.5)
        .min_by(|a, b| b.0.total_cmp(&a.0))
        .map(|(_, name)| name)
}

/// Joins items with commas, as in `a, b, c`.
pub fn comma_separated<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// Writes a count with its noun, as in `1 step` and `2 steps`.
pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes a duration as in `300d 2h`, since humantime's months and years are no whole number of days.
pub fn format_duration(time: Duration) -> String {
    let days = time.as_secs() / 86_400;
    let rest = time - Duration::from_secs(days * 86_400);
    match (days, humantime::format_duration(rest)) {
        (0, text) => text.to_string(),
        _ if rest.is_zero() => format!("{days}d"),
        (_, text) => format!("{days}d {text}"),
    }
}

pub fn format_memory(mib: u64) -> String {
    if mib.is_multiple_of(1024) {
        format!("{} GiB", mib / 1024)
    } else {
        format!("{mib} MiB")
    }
}
