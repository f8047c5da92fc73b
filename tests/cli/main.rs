//! End-to-end tests of the real binary. Each test runs under `--sim` or `--root`, so none can reach a
//! real GPU.
//!
//! Start at `harness`, which runs the binary on a host in a temporary directory. `running` starts
//! a daemon, and `http` calls its API. Each other module tests one command or topic.

// A test helper may panic, because its failure should fail the test.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod accounting;
mod adopt;
mod api;
mod card_models;
mod config;
mod control_characters;
mod cordon;
mod daemon;
mod doctor;
mod drain;
mod fake_root;
mod first_steps;
mod harness;
mod health;
mod history;
mod http;
mod import;
mod import_nvidia;
mod layout_changes;
mod limits;
mod manual;
mod mdevctl;
mod neighbours;
mod nova;
mod nova_check;
mod nova_files;
mod nova_guard;
mod pools;
mod reference;
mod running;
mod selftest;
mod service;
mod simulator;
mod snapshots;
mod status_maps;
mod stored_formats;
mod top;
mod usage;
