//! What each fuzz target does with an input. `docs/fuzzing.md` says how to run them.
//!
//! Each function says whether the parser took the input, and panics if something is wrong.

mod documents;
mod lab;
mod stored;
mod sysfs;
#[cfg(test)]
mod tests;

pub use documents::{config, domain_xml, imports, mdevctl_definitions, nova_conf};
pub use stored::stored_state;
pub use sysfs::sysfs_text;

/// An input chooses its format and its host by words that it has anyway, so any real file is a seed.
fn has(input: &[u8], word: &str) -> bool {
    input
        .windows(word.len())
        .any(|window| window == word.as_bytes())
}

/// For what must work whatever the input is.
#[track_caller]
fn must<T>(result: Result<T, impl std::fmt::Debug>) -> T {
    result.unwrap_or_else(|error| panic!("{error:?}"))
}
