//! Moves a GPU between drivers.

use vgpuctl_core::model::{
    NVIDIA_DRIVER, PciAddress, Problem, ProblemCode, Step, VFIO_DRIVER, is_vfio_driver, listed,
};

use crate::step::StepContext;
use crate::{Host, clients, drm, fabric, holders, pci, units, vfio_driver};

const LOCK_ATTEMPTS: u32 = 5;

/// Only a vGPU host driver has it.
pub fn unbind_lock(gpu: PciAddress) -> String {
    format!("/proc/driver/nvidia/gpus/{gpu}/unbindLock")
}

/// A line of the driver's `information` file.
pub fn information(host: &Host, gpu: PciAddress, key: &str) -> Option<String> {
    let text = host
        .kernel
        .read(&format!("/proc/driver/nvidia/gpus/{gpu}/information"))
        .ok()?;
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?
        .trim();
    (!value.is_empty() && value != "Unknown").then(|| value.to_owned())
}

fn is_locked(job: &StepContext<'_>) -> bool {
    job.host
        .kernel
        .read(&unbind_lock(job.gpu))
        .is_ok_and(|text| text.trim() == "1")
}

pub fn bind(job: &StepContext<'_>, driver: &str) -> Result<(), Problem> {
    match driver {
        NVIDIA_DRIVER => return_to_nvidia(job),
        VFIO_DRIVER => pass_through(job),
        _ => move_to(job, Step::OWN_DRIVER),
    }
}

/// Also the cure for a `sriov-manage` that died. It does nothing to a GPU that is well.
pub fn return_to_nvidia(job: &StepContext<'_>) -> Result<(), Problem> {
    if pci::driver(job.host, job.gpu).as_deref() != Some(NVIDIA_DRIVER) {
        return move_to(job, NVIDIA_DRIVER);
    }
    if is_locked(job) {
        job.write(&unbind_lock(job.gpu), "0\n")?;
    }
    job.confirm(|| !is_locked(job))
}

fn pass_through(job: &StepContext<'_>) -> Result<(), Problem> {
    let gpu = job.require_no_vgpus()?;
    // libvirt may have bound it since the plan was made, for a guest that is starting.
    if gpu.is_passed_through() {
        return Ok(());
    }
    if !gpu.vfs.is_empty() {
        return Err(job.fail(
            ProblemCode::HasVfs,
            "it has VFs, which would be destroyed",
            "write 0 to its sriov_numvfs",
        ));
    }
    if gpu.nodes.group.is_none() {
        return Err(job.fail(
            ProblemCode::NoIommu,
            "it is in no IOMMU group",
            "turn the IOMMU on in the firmware and on the kernel command line",
        ));
    }
    let driver = vfio_driver::load_for(job)?;
    drm::require_unused(job, &gpu)?;
    if gpu.driver.as_deref() == Some(NVIDIA_DRIVER) {
        shut_clients_out(job)?;
    }
    move_to(job, &driver)
}

/// Unbinding a GPU that is open does not fail: it sleeps until the last user has left.
fn shut_clients_out(job: &StepContext<'_>) -> Result<(), Problem> {
    let host = job.host;
    for attempt in 0..LOCK_ATTEMPTS {
        if attempt > 0 && !job.back_off(attempt) {
            break;
        }
        let is_free = if host.kernel.exists(&unbind_lock(job.gpu)) {
            // A refusal gives no error.
            job.write(&unbind_lock(job.gpu), "1\n")?;
            is_locked(job)
        } else {
            let clients =
                holders::gpu_clients(host, information(host, job.gpu, "Device Minor").as_deref());
            if !clients.is_complete {
                return Err(unknown_users(job, "the GPU"));
            }
            clients.found.is_empty()
        };
        if is_free {
            return Ok(());
        }
        units::stop_listed(job)?;
    }
    Err(gpu_in_use(job))
}

pub fn unknown_users(job: &StepContext<'_>, file: &str) -> Problem {
    job.fail(
        ProblemCode::GuardFailed,
        format!(
            "there is no telling who has {file} open, as some processes in /proc cannot be read"
        ),
        "run vgpuctl as root, with CAP_SYS_PTRACE",
    )
}

/// Says who keeps the driver from letting go of the GPU.
pub fn gpu_in_use(job: &StepContext<'_>) -> Problem {
    let stop_it = "stop it, or list its unit under `stop_units` in `[host]`";
    let clients = clients::stoppable(job.host, None);
    if !clients.is_empty() {
        return job.fail(
            ProblemCode::GpuInUse,
            format!("the GPU is kept open by {}", listed(clients)),
            stop_it,
        );
    }
    if drm::is_held_by_modeset(job.host, job.gpu) {
        return drm::held_by_modeset(job);
    }
    if fabric::is_running(job.host) {
        let remedy = match job.step {
            Step::BindDriver { .. } => {
                "leave it running, and reboot: the GPU is then passed through before it starts"
                    .to_owned()
            }
            _ => format!(
                "leave it running, and reboot: with FABRIC_MODE={} in {}, the GPUs are set up before it starts",
                fabric::VGPU_MODE,
                fabric::CONFIG
            ),
        };
        return job.fail(
            ProblemCode::GpuInUse,
            "Fabric Manager has the GPU open",
            remedy,
        );
    }
    job.fail(
        ProblemCode::GpuInUse,
        "another program has the GPU open",
        stop_it,
    )
}

/// The override is set after the unbind, so a run that dies leaves a GPU that shows as stranded.
fn move_to(job: &StepContext<'_>, driver: &str) -> Result<(), Problem> {
    let (host, address) = (job.host, job.gpu.to_string());
    if let Some(current) = pci::driver(host, job.gpu).filter(|current| current != driver) {
        job.write(&pci::driver_path(&current, "unbind"), &address)?;
    }
    job.write(
        &pci::path(job.gpu, "driver_override"),
        if is_vfio_driver(driver) { driver } else { "\n" },
    )?;
    if driver == Step::OWN_DRIVER {
        job.write("/sys/bus/pci/drivers_probe", &address)?;
        return job
            .confirm(|| pci::driver(host, job.gpu).is_some_and(|found| !is_vfio_driver(&found)));
    }
    // A driver that is just loading may get there first.
    let is_bound = || pci::driver(host, job.gpu).as_deref() == Some(driver);
    job.write(&pci::driver_path(driver, "bind"), &address)
        .or_else(|error| is_bound().then_some(()).ok_or(error))?;
    job.confirm(is_bound)
}
