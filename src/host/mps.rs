//! NVIDIA's Multi-Process Service, one for each GPU. systemd runs it, so it outlives the daemon.

use super::stored_file::StoredFile;
use super::{Host, last_line, systemctl};
use crate::model::{Name, PciAddress, Problem};

pub const CONTROL: &str = "/usr/bin/nvidia-cuda-mps-control";
/// Has a file for each GPU whose unit may be running, with NVML's UUID of the card.
const NOTES: &str = "mps.v1/";

fn note(host: &Host, gpu: PciAddress) -> StoredFile<'_> {
    StoredFile::of_this_boot(&host.root, &format!("{NOTES}{gpu}"))
}

/// The unit makes `pipe` and `shm` there.
pub fn dir(card: &Name) -> String {
    format!("/run/vgpuctl-mps/{card}")
}

fn unit(card: &Name) -> String {
    format!("vgpuctl-mps@{card}.service")
}

pub fn is_up(host: &Host, card: &Name) -> bool {
    systemctl(host, &["is-active", "--quiet", "--", &unit(card)]).is_ok()
}

/// The unit is active only once MPS has answered.
pub fn start(host: &Host, gpu: PciAddress, card: &Name) -> Result<(), Problem> {
    note(host, gpu).write(card.as_str())?;
    let said = systemctl(host, &["start", "--", &unit(card)]).unwrap_or_else(|said| said);
    is_up(host, card).then_some(()).ok_or_else(|| {
        let message = format!(
            "MPS does not run on {gpu}, and systemctl said: {}",
            said.lines().next().unwrap_or("nothing")
        );
        Problem::failed("mps-down", message, format!("see `journalctl -u {}`; it is tried again", unit(card)))
    })
}

pub fn started(host: &Host) -> Vec<PciAddress> {
    let names = StoredFile::names_of_this_boot(&host.root, NOTES);
    let gpus = names.iter().filter_map(|name| name.strip_prefix(NOTES)?.parse().ok());
    gpus.filter(|gpu| note(host, *gpu).exists()).collect()
}

pub fn stop(host: &Host, gpu: PciAddress) -> Result<(), Problem> {
    let card = note(host, gpu).read().ok().flatten().and_then(|text| text.parse().ok());
    if let Some(Err(said)) = card.map(|card| systemctl(host, &["stop", "--", &unit(&card)])) {
        let message = format!("MPS on {gpu} did not stop: {}", last_line(&said));
        return Err(Problem::warning("unit-failed", message, "stop it by hand"));
    }
    note(host, gpu).remove()
}
