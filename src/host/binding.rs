//! Moves a GPU between drivers.

use super::job::Job;
use super::{Host, holders, pci, units};
use crate::model::{NVIDIA_DRIVER, PciAddress, Problem, Step, VFIO_DRIVER, is_vfio_driver, listed};

const LOCK_ATTEMPTS: u32 = 5;

/// Only a vGPU host driver has it.
pub fn unbind_lock(gpu: PciAddress) -> String {
    format!("/proc/driver/nvidia/gpus/{gpu}/unbindLock")
}

/// A line of the driver's `information` file.
pub fn information(host: &Host, gpu: PciAddress, key: &str) -> Option<String> {
    let text = host.kernel.read(&format!("/proc/driver/nvidia/gpus/{gpu}/information")).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?.trim();
    (!value.is_empty() && value != "Unknown").then(|| value.to_owned())
}

fn is_locked(job: &Job<'_>) -> bool {
    job.host.kernel.read(&unbind_lock(job.gpu)).is_ok_and(|text| text.trim() == "1")
}

pub fn bind(job: &Job<'_>, driver: &str) -> Result<(), Problem> {
    match driver {
        NVIDIA_DRIVER => return_to_nvidia(job),
        VFIO_DRIVER => pass_through(job),
        _ => move_to(job, Step::OWN_DRIVER),
    }
}

/// Also the cure for a `sriov-manage` that died. It does nothing to a GPU that is well.
pub fn return_to_nvidia(job: &Job<'_>) -> Result<(), Problem> {
    if pci::driver(job.host, job.gpu).as_deref() != Some(NVIDIA_DRIVER) {
        return move_to(job, NVIDIA_DRIVER);
    }
    if is_locked(job) {
        job.write(&unbind_lock(job.gpu), "0\n")?;
    }
    job.confirm(|| !is_locked(job))
}

fn pass_through(job: &Job<'_>) -> Result<(), Problem> {
    let host = job.host;
    let gpu = job.require_no_vgpus()?;
    // libvirt may have bound it since the plan was made, for a guest that is starting.
    if gpu.is_passed_through() {
        return Ok(());
    }
    if !gpu.vfs.is_empty() {
        return Err(job.fail(
            "has-vfs",
            "it has VFs, which would be destroyed",
            "write 0 to its sriov_numvfs",
        ));
    }
    if gpu.nodes.group.is_none() {
        return Err(job.fail(
            "no-iommu",
            "it is in no IOMMU group",
            "turn the IOMMU on in the firmware and on the kernel command line",
        ));
    }
    if !pci::is_loaded(host, VFIO_DRIVER) {
        let modprobe = ["/usr/sbin/modprobe", "/sbin/modprobe"]
            .into_iter()
            .find(|path| host.programs.is_installed(path));
        let said =
            modprobe.map(|path| host.run(path, &[VFIO_DRIVER]).map_or_else(|e| e.to_string(), |o| o.text));
        if !pci::is_loaded(host, VFIO_DRIVER) {
            let cause = format!(
                "the module is not loaded: {}",
                said.as_deref().unwrap_or("there is no modprobe").trim()
            );
            return Err(job.fail("no-vfio-pci", cause, "run `modprobe vfio-pci`"));
        }
    }
    if gpu.driver.as_deref() == Some(NVIDIA_DRIVER) {
        shut_clients_out(job)?;
    }
    move_to(job, VFIO_DRIVER)
}

/// Unbinding a GPU that is open does not fail: it sleeps until the last user has left.
fn shut_clients_out(job: &Job<'_>) -> Result<(), Problem> {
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
            holders::gpu_clients(host, information(host, job.gpu, "Device Minor").as_deref()).is_empty()
        };
        if is_free {
            return Ok(());
        }
        units::stop_listed(job)?;
    }
    Err(gpu_in_use(job))
}

pub fn gpu_in_use(job: &Job<'_>) -> Problem {
    let cause = match holders::gpu_clients(job.host, None).as_slice() {
        [] => "another program has the GPU open".to_owned(),
        clients => format!("the GPU is kept open by {}", listed(clients)),
    };
    job.fail("gpu-in-use", cause, "stop it, or list its unit under `stop_units` in `[host]`")
}

/// The override is set after the unbind, so a run that dies leaves a GPU that shows as stranded.
fn move_to(job: &Job<'_>, driver: &str) -> Result<(), Problem> {
    let (host, address) = (job.host, job.gpu.to_string());
    if let Some(current) = pci::driver(host, job.gpu).filter(|current| current != driver) {
        job.write(&pci::driver_path(&current, "unbind"), &address)?;
    }
    job.write(
        &pci::path(job.gpu, "driver_override"),
        if driver == VFIO_DRIVER { VFIO_DRIVER } else { "\n" },
    )?;
    if driver == Step::OWN_DRIVER {
        job.write("/sys/bus/pci/drivers_probe", &address)?;
        return job.confirm(|| pci::driver(host, job.gpu).is_some_and(|found| !is_vfio_driver(&found)));
    }
    // A driver that is just loading may get there first.
    let is_bound = || pci::driver(host, job.gpu).as_deref() == Some(driver);
    job.write(&pci::driver_path(driver, "bind"), &address)
        .or_else(|error| is_bound().then_some(()).ok_or(error))?;
    job.confirm(is_bound)
}
