//! Keeps a Linux host's GPUs partitioned as a TOML file says.
//!
//! The interface is the `vgpuctl` command. This library is only its body; `docs/architecture.md`
//! describes the parts.

mod backup;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod bench;
mod cli;
mod config;
mod daemon;
mod database;
mod doctor;
#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod fuzz;
mod history;
mod host;
mod import;
mod jobs;
mod mdevctl;
mod model;
mod nova;
mod plan;
mod pool;
mod reconcile;
mod sim;
mod view;

#[doc(hidden)]
pub use cli::main;
