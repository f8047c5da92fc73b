//! End-to-end tests of the real binary. Each runs under `--sim` or `--root`, so none can reach a real GPU.

// A helper that fails has no better course than to fail its test.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod changes;
mod config;
mod daemon;
mod fake_root;
mod harness;
mod maps;
mod mdevctl;
mod nova;
mod nova_check;
mod nova_files;
mod reference;
mod service;
mod simulator;
mod usage;
