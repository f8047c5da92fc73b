//! Keeps vgpuctl off the GPUs while their driver is being replaced. The mark is in `/run`, so a
//! pause outlasts a restart of the daemon and ends at a reboot.

use super::{Progress, memory, take_lock};
use crate::host::Host;
use crate::host::stored_file::StoredFile;
use crate::model::Problem;

fn mark(host: &Host) -> StoredFile<'_> {
    StoredFile::of_this_boot(&host.root, "paused")
}

pub fn is_paused(host: &Host) -> bool {
    mark(host).exists()
}

pub fn refusal() -> Problem {
    Problem::failed("paused", "vgpuctl is paused, and changes no GPU", "run `vgpuctl resume`")
}

/// Waits for a run in progress, and says whether anything changed.
pub fn set_paused(host: &Host, paused: bool, progress: Progress<'_>) -> Result<bool, Problem> {
    let _lock = take_lock(host, progress)?;
    memory::forget_proven_interfaces(&host.root);
    let changed = is_paused(host) != paused;
    let written = if paused { mark(host).write("") } else { mark(host).remove() };
    written.map(|()| changed)
}
