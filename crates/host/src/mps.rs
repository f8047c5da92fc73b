//! NVIDIA's Multi-Process Service, one for each GPU. systemd runs it, so it outlives the daemon.

use vgpuctl_core::model::{Name, PciAddress, Problem, ProblemCode};
use vgpuctl_core::paths;

use crate::stored_file::StoredFile;
use crate::{Host, last_line, systemctl};

pub const CONTROL: &str = "/usr/bin/nvidia-cuda-mps-control";

fn note(host: &Host, gpu: PciAddress) -> StoredFile<'_> {
    StoredFile::of_this_boot(&host.root, &paths::STARTED_MPS.name(gpu))
}

/// The unit makes `pipe` and `shm` there.
pub fn dir(card: &Name) -> String {
    format!("{}/{card}", paths::MPS_DIR)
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
        Problem::failed(
            ProblemCode::MpsDown,
            message,
            format!("see `journalctl -u {}`; it is tried again", unit(card)),
        )
    })
}

pub fn started(host: &Host) -> Vec<PciAddress> {
    let names = StoredFile::names_of_this_boot(&host.root, paths::STARTED_MPS.dir());
    let gpus = paths::STARTED_MPS.gpus(names);
    gpus.filter(|gpu| note(host, *gpu).exists()).collect()
}

pub fn stop(host: &Host, gpu: PciAddress) -> Result<(), Problem> {
    let card = note(host, gpu)
        .read()
        .ok()
        .flatten()
        .and_then(|text| text.parse().ok());
    if let Some(Err(said)) = card.map(|card| systemctl(host, &["stop", "--", &unit(&card)])) {
        let message = format!("MPS on {gpu} did not stop: {}", last_line(&said));
        return Err(Problem::warning(
            ProblemCode::UnitFailed,
            message,
            "stop it by hand",
        ));
    }
    note(host, gpu).remove()
}
