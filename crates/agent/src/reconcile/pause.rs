//! Keeps vgpuctl off the GPUs while their driver is being replaced. The mark is in `/run`, so a
//! pause outlasts a restart of the daemon and ends at a reboot.

use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_core::paths;
use vgpuctl_host::Host;
use vgpuctl_host::stored_file::StoredFile;

use super::{ProgressCallback, boot_state, take_writer_lock};

fn pause_file(host: &Host) -> StoredFile<'_> {
    StoredFile::of_this_boot(&host.root, paths::PAUSED)
}

pub fn is_paused(host: &Host) -> bool {
    pause_file(host).exists()
}

pub fn refusal() -> Problem {
    Problem::failed(
        ProblemCode::Paused,
        "vgpuctl is paused, and changes no GPU",
        "run `vgpuctl resume`",
    )
}

/// Waits for a run in progress, sets or ends the pause, and returns whether anything changed.
pub fn set_paused(
    host: &Host,
    paused: bool,
    progress: ProgressCallback<'_>,
) -> Result<bool, Problem> {
    let _lock = take_writer_lock(host, progress)?;
    boot_state::forget_proven_interfaces(&host.root);
    let changed = is_paused(host) != paused;
    if paused {
        pause_file(host).write("")?;
    } else {
        pause_file(host).remove()?;
    }
    Ok(changed)
}
