//! Scenarios about GPUs that the config's definitions manage.

mod config;
mod expectations;
mod harness;
mod invariants;
mod regressions;
pub mod scenario;

pub use harness::DefinitionHarness;
