//! Keeps vgpuctl off the GPUs while their driver is being replaced. The mark is in `/run`, so a
//! pause outlasts a restart of the daemon and ends at a reboot.

use std::path::PathBuf;

use super::{Progress, memory, take_lock};
use crate::host::{Host, files};
use crate::model::Problem;

fn mark(host: &Host) -> PathBuf {
    host.root.run_path("paused")
}

pub fn is_paused(host: &Host) -> bool {
    mark(host).exists()
}

pub fn refusal() -> Problem {
    Problem::failed("paused", "vgpuctl is paused, and changes no GPU", "run `vgpuctl resume`")
}

/// Waits for a run in progress, and says whether anything changed.
pub fn set_paused(host: &Host, paused: bool, progress: Progress<'_>) -> Result<bool, Problem> {
    let (_lock, path) = (take_lock(host, progress)?, mark(host));
    memory::forget_proven_interfaces(&host.root);
    let changed = is_paused(host) != paused;
    let written = if paused { files::replace(&path, b"") } else { files::remove(&path) };
    written.map(|()| changed).map_err(|error| files::cannot_write(&path, &error))
}
