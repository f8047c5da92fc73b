//! The edges of the `vgpuctl` program, which hold no rule of their own.
//!
//! [`cli::main`] is the way in. [`daemon`] connects the agent to signals, udev, systemd and HTTP, and `compat` maps
//! other products' shapes onto the agent's service. The library is for the program and its tests, and no interface.

pub mod cli;
mod compat;
mod console;
pub mod daemon;
