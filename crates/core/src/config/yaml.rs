//! The limits on any YAML that is read.

use serde_saphyr::{Error, Options};

pub const BEYOND_LIMITS: &str = "it is nested more than 64 deep, or has more than 100,000 values or 4 MiB of text with its aliases filled in";

pub fn options() -> Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: 64,
            max_nodes: 100_000,
            max_total_scalar_bytes: 4 << 20,
            max_recorded_anchor_bytes: 16 << 20,
            // These would refuse an inventory in which many hosts share one layout, and the others suffice.
            enforce_alias_anchor_ratio: false,
            max_aliases: usize::MAX,
            max_anchors: usize::MAX,
            max_merge_keys: usize::MAX,
        },
        // The files may hold secrets.
        with_snippet: false,
    }
}

pub fn is_beyond_limits(error: &Error) -> bool {
    matches!(
        error.original_error(),
        Error::Budget { .. }
            | Error::AliasReplayLimitExceeded { .. }
            | Error::AliasReplayStackDepthExceeded { .. }
    )
}

/// Gives a suffix such as `:7` to go after a file's name, or nothing if the line is not known.
pub fn line_suffix(error: &Error) -> String {
    error
        .location()
        .map(|location| format!(":{}", location.line()))
        .unwrap_or_default()
}
