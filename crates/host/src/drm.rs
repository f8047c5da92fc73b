//! A GPU's users in the kernel's graphics subsystem, whom an unbind would wait for or cut off.

use vgpuctl_core::model::{Gpu, NVIDIA_DRIVER, PciAddress, Problem, ProblemCode, listed};

use crate::step::StepContext;
use crate::{Host, Version, binding, driver_version, holders, pci};

const MODULE: &str = "/sys/module/nvidia_drm";
/// From this release on, NVIDIA's driver takes a GPU from `nvidia_drm` before it unbinds it.
const DETACHES_DRM: Version = Version::new(580, 105, 8);

pub fn is_nvidia_drm_loaded(host: &Host) -> bool {
    host.kernel.exists(MODULE)
}

/// Whether `nvidia_drm` has the GPU open from inside the kernel, and would not let go for an unbind.
pub fn is_held_by_modeset(host: &Host, gpu: PciAddress) -> bool {
    let modeset = host.kernel.read(&format!("{MODULE}/parameters/modeset"));
    let version: Option<Version> = driver_version(host).and_then(|text| text.parse().ok());
    modeset.is_ok_and(|text| text.trim() == "Y")
        && version.is_none_or(|version| version < DETACHES_DRM)
        && !nodes(host, gpu).is_empty()
}

pub fn held_by_modeset(job: &StepContext<'_>) -> Problem {
    job.fail(
        ProblemCode::GpuInUse,
        "the nvidia_drm module holds the GPU, as it was loaded with modeset=1",
        "run `modprobe -r nvidia_drm`, and put `options nvidia_drm modeset=0` in /etc/modprobe.d",
    )
}

fn nodes(host: &Host, gpu: PciAddress) -> Vec<String> {
    let names = host.kernel.list(&pci::path(gpu, "drm")).unwrap_or_default();
    names
        .iter()
        .map(|name| format!("/dev/dri/{name}"))
        .collect()
}

/// NVIDIA's driver waits for these users without limit, and AMD's and Intel's unplug the GPU under them. A process
/// that computes on an AMD GPU has its render node open too, beside `/dev/kfd`, which names no GPU.
pub fn require_unused(job: &StepContext<'_>, gpu: &Gpu) -> Result<(), Problem> {
    let host = job.host;
    if gpu.driver.as_deref() == Some(NVIDIA_DRIVER) && is_held_by_modeset(host, job.gpu) {
        return Err(held_by_modeset(job));
    }
    let nodes = nodes(host, job.gpu);
    if nodes.is_empty() {
        return Ok(());
    }
    let find_users = || holders::users(host, |file| nodes.contains(file));
    let mut users = find_users();
    if !users.found.is_empty() {
        super::units::stop_listed(job)?;
        users = find_users();
    }
    if !users.found.is_empty() {
        return Err(job.fail(
            ProblemCode::GpuInUse,
            format!(
                "its nodes in /dev/dri are kept open by {}",
                listed(users.found)
            ),
            "stop it, or list its unit under `stop_units` in `[host]`",
        ));
    }
    if !users.is_complete {
        return Err(binding::unknown_users(job, "its nodes in /dev/dri"));
    }
    Ok(())
}
