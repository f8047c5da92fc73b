//! These tests feed what vgpuctl generates to real Nova, and check it against a real Placement and
//! Keystone. `make test-nova` installs those and runs the tests.

#![allow(clippy::expect_used, clippy::unwrap_used)]

mod agreement;
mod cloud;
#[allow(dead_code)]
#[path = "../cli/harness.rs"]
mod harness;
mod python;
mod reading;
