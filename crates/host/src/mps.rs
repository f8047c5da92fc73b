//! Starts and stops NVIDIA's Multi-Process Service, one for each GPU. systemd runs the service, so
//! it outlives the daemon.

use vgpuctl_core::model::{ObjectName, PciAddress, Problem, ProblemCode};
use vgpuctl_core::paths;

use crate::stored_file::StoredFile;
use crate::{Host, last_line, systemctl};

pub const CONTROL_PROGRAM: &str = "/usr/bin/nvidia-cuda-mps-control";

fn started_file(host: &Host, gpu: PciAddress) -> StoredFile<'_> {
    StoredFile::of_this_boot(&host.root, &paths::STARTED_MPS.name(gpu))
}

/// Gives the directory in which the unit makes `pipe` and `shm`.
pub fn dir(card: &ObjectName) -> String {
    format!("{}/{card}", paths::MPS_DIR)
}

fn unit(card: &ObjectName) -> String {
    format!("vgpuctl-mps@{card}.service")
}

pub fn is_up(host: &Host, card: &ObjectName) -> bool {
    systemctl(host, &["is-active", "--quiet", "--", &unit(card)]).is_ok()
}

/// Starts MPS for a GPU. The unit is active only once MPS has answered.
pub fn start(host: &Host, gpu: PciAddress, card: &ObjectName) -> Result<(), Problem> {
    started_file(host, gpu).write(card.as_str())?;
    let output = systemctl(host, &["start", "--", &unit(card)]).unwrap_or_else(|output| output);
    if is_up(host, card) {
        return Ok(());
    }
    let message = format!(
        "MPS does not run on {gpu}, and systemctl said: {}",
        output.lines().next().unwrap_or("nothing")
    );
    Err(Problem::failed(
        ProblemCode::MpsDown,
        message,
        format!("see `journalctl -u {}`; it is tried again", unit(card)),
    ))
}

pub fn started_gpus(host: &Host) -> Vec<PciAddress> {
    let names = StoredFile::names_of_this_boot(&host.root, paths::STARTED_MPS.dir());
    let gpus = paths::STARTED_MPS.gpus(names);
    gpus.filter(|gpu| started_file(host, *gpu).exists())
        .collect()
}

pub fn stop(host: &Host, gpu: PciAddress) -> Result<(), Problem> {
    let card = started_file(host, gpu)
        .read()
        .ok()
        .flatten()
        .and_then(|text| text.parse().ok());
    if let Some(card) = card
        && let Err(output) = systemctl(host, &["stop", "--", &unit(&card)])
    {
        let message = format!("MPS on {gpu} did not stop: {}", last_line(&output));
        return Err(Problem::warning(
            ProblemCode::UnitFailed,
            message,
            "stop it by hand",
        ));
    }
    started_file(host, gpu).remove()
}
