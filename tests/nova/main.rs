//! Feeds what vgpuctl generates to real Nova, and checks it against a real Placement and Keystone.
//! `make test-nova` installs them and runs this.

#![allow(clippy::expect_used, clippy::unwrap_used)]

mod agreement;
mod cloud;
#[allow(dead_code)]
#[path = "../cli/harness.rs"]
mod harness;
mod python;
mod reading;
