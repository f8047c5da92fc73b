//! End-to-end tests of the real binary. Each runs under `--sim` or `--root`, so none can reach a real GPU.

// A helper that fails has no better course than to fail its test.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod adopt;
mod api;
mod cards;
mod changes;
mod config;
mod control_characters;
mod cordon;
mod daemon;
mod doctor;
mod fake_root;
mod first_steps;
mod harness;
mod health;
mod history;
mod http;
mod import;
mod import_nvidia;
mod limits;
mod manual;
mod maps;
mod mdevctl;
mod nova;
mod nova_check;
mod nova_files;
mod nova_guard;
mod pools;
mod reference;
mod running;
mod service;
mod simulator;
mod snapshots;
mod stored;
mod top;
mod usage;
