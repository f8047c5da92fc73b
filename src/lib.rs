//! Keeps a Linux host's GPUs partitioned as a TOML file says.
//!
//! The interface is the `vgpuctl` command. This library is only its body; `docs/architecture.md`
//! describes the parts.

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod bench;
mod cli;
mod config;
mod daemon;
mod doctor;
#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod fuzz;
mod host;
mod import;
mod mdevctl;
mod model;
mod nova;
mod plan;
mod reconcile;
mod sim;

#[doc(hidden)]
pub use cli::main;
