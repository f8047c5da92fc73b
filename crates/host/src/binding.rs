//! Moves a GPU between drivers.

use vgpuctl_core::model::{
    NVIDIA_DRIVER, Problem, ProblemCode, Step, VFIO_DRIVER, comma_separated, is_vfio_driver,
};

use crate::nvidia_proc::{device_minor, unbind_lock};
use crate::step::StepExecutionContext;
use crate::{clients, drm, fabric, holders, pci, units, vfio_driver};

const LOCK_ATTEMPTS: u32 = 5;
pub const STOP_USER_REMEDY: &str = "stop it, or list its unit under `stop_units` in `[host]`";

fn is_locked(context: &StepExecutionContext<'_>) -> bool {
    context.host.file_says(&unbind_lock(context.gpu), "1")
}

pub fn bind(context: &StepExecutionContext<'_>, driver: &str) -> Result<(), Problem> {
    match driver {
        NVIDIA_DRIVER => return_to_nvidia(context),
        VFIO_DRIVER => pass_through(context),
        _ => rebind(context, Step::OWN_DRIVER),
    }
}

/// Binds the GPU to NVIDIA's driver and releases its `unbindLock`, which also repairs what a dead
/// `sriov-manage` left. A healthy GPU is not changed.
pub fn return_to_nvidia(context: &StepExecutionContext<'_>) -> Result<(), Problem> {
    if pci::driver(context.host, context.gpu).as_deref() != Some(NVIDIA_DRIVER) {
        return rebind(context, NVIDIA_DRIVER);
    }
    if is_locked(context) {
        context.write(&unbind_lock(context.gpu), "0\n")?;
    }
    context.confirm(|| !is_locked(context))
}

fn pass_through(context: &StepExecutionContext<'_>) -> Result<(), Problem> {
    let gpu = context.require_no_vgpus()?;
    // libvirt may have bound it since the plan was made, for a guest that is starting.
    if gpu.is_passed_through() {
        return Ok(());
    }
    if !gpu.vfs.is_empty() {
        return Err(context.fail(
            ProblemCode::HasVfs,
            "it has VFs, which would be destroyed",
            "write 0 to its sriov_numvfs",
        ));
    }
    if gpu.nodes.group.is_none() {
        return Err(context.fail(
            ProblemCode::NoIommu,
            "it is in no IOMMU group",
            "turn the IOMMU on in the firmware and on the kernel command line",
        ));
    }
    let driver = vfio_driver::load_for(context)?;
    drm::require_unused(context, &gpu)?;
    if gpu.driver.as_deref() == Some(NVIDIA_DRIVER) {
        shut_clients_out(context)?;
    }
    rebind(context, &driver)
}

/// Makes sure that no client has the GPU open. Unbinding a GPU that is open does not fail: it
/// sleeps until the last user has left.
fn shut_clients_out(context: &StepExecutionContext<'_>) -> Result<(), Problem> {
    let host = context.host;
    for attempt in 0..LOCK_ATTEMPTS {
        if attempt > 0 && !context.back_off(attempt) {
            break;
        }
        let is_free = if host.kernel.exists(&unbind_lock(context.gpu)) {
            // The write succeeds even if the driver refuses the lock.
            context.write(&unbind_lock(context.gpu), "1\n")?;
            is_locked(context)
        } else {
            let clients = holders::gpu_clients(host, device_minor(host, context.gpu).as_deref());
            if !clients.is_complete {
                return Err(unknown_users_problem(context, "the GPU"));
            }
            clients.processes.is_empty()
        };
        if is_free {
            return Ok(());
        }
        units::stop_listed(context)?;
    }
    Err(gpu_in_use_problem(context))
}

pub fn unknown_users_problem(context: &StepExecutionContext<'_>, file: &str) -> Problem {
    context.fail(
        ProblemCode::GuardFailed,
        format!(
            "there is no telling who has {file} open, as some processes in /proc cannot be read"
        ),
        "run vgpuctl as root, with CAP_SYS_PTRACE",
    )
}

/// Says who keeps the driver from letting go of the GPU.
pub fn gpu_in_use_problem(context: &StepExecutionContext<'_>) -> Problem {
    let clients = clients::stoppable(context.host, None);
    if !clients.is_empty() {
        return context.fail(
            ProblemCode::GpuInUse,
            format!("the GPU is kept open by {}", comma_separated(clients)),
            STOP_USER_REMEDY,
        );
    }
    if drm::is_held_by_modeset(context.host, context.gpu) {
        return drm::modeset_problem(context);
    }
    if fabric::is_running(context.host) {
        let remedy = match context.step {
            Step::BindDriver { .. } => {
                "leave it running, and reboot: the GPU is then passed through before it starts"
                    .to_owned()
            }
            _ => format!(
                "leave it running, and reboot: with FABRIC_MODE={} in {}, the GPUs are set up before it starts",
                fabric::VGPU_MODE,
                fabric::CONFIG_PATH
            ),
        };
        return context.fail(
            ProblemCode::GpuInUse,
            "Fabric Manager has the GPU open",
            remedy,
        );
    }
    context.fail(
        ProblemCode::GpuInUse,
        "another program has the GPU open",
        STOP_USER_REMEDY,
    )
}

/// The override is set after the unbind, so a run that dies leaves a GPU that shows as stranded.
fn rebind(context: &StepExecutionContext<'_>, driver: &str) -> Result<(), Problem> {
    let host = context.host;
    let address = context.gpu.to_string();
    if let Some(current) = pci::driver(host, context.gpu).filter(|current| current != driver) {
        context.write(&pci::driver_path(&current, "unbind"), &address)?;
    }
    context.write(
        &pci::path(context.gpu, "driver_override"),
        if is_vfio_driver(driver) { driver } else { "\n" },
    )?;
    if driver == Step::OWN_DRIVER {
        context.write("/sys/bus/pci/drivers_probe", &address)?;
        return context.confirm(|| {
            pci::driver(host, context.gpu).is_some_and(|bound| !is_vfio_driver(&bound))
        });
    }
    // A driver that is just loading may get there first.
    let is_bound = || pci::driver(host, context.gpu).as_deref() == Some(driver);
    if let Err(problem) = context.write(&pci::driver_path(driver, "bind"), &address)
        && !is_bound()
    {
        return Err(problem);
    }
    context.confirm(is_bound)
}
