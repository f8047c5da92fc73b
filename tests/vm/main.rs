//! Runs the packaged vgpuctl on a real kernel, under real systemd and udev, in QEMU.
//! `docs/testing.md` says what in there is a stand-in.

#![allow(clippy::expect_used, clippy::unwrap_used)]

mod adopt;
mod api;
mod boot;
mod claims;
mod cloud_init;
mod faults;
mod guests;
mod header;
mod host;
mod interfaces;
mod machine;
mod mdevctl;
mod nova;
mod nvml;
mod package;
mod pools;
mod repair;
mod shares;
mod sysfs;
