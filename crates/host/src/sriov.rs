//! Enables and disables VFs. NVIDIA's driver refuses `sriov_numvfs`, so this goes through its
//! script.

use std::time::Duration;

use vgpuctl_core::model::{NVIDIA_DRIVER, Problem, ProblemCode};

use crate::step::StepExecutionContext;
use crate::{ProgramOutput, binding, holders, last_line, pci, units, vgpu};

const SCRIPT: &str = "/usr/lib/nvidia/sriov-manage";
const MANAGER: &str = "nvidia-vgpu-mgr";
const LOCK_REFUSED: &str = "Cannot obtain unbindLock";
const ATTEMPTS: u32 = 5;
/// NVIDIA's driver takes no VF that is in no IOMMU group, so there is little point in waiting.
const TIMEOUT_WITHOUT_IOMMU: Duration = Duration::from_secs(5);

/// Waits for `nvidia-vgpu-mgr`. VFs that are enabled before it runs never offer a type.
pub fn await_manager(context: &StepExecutionContext<'_>) -> Result<(), Problem> {
    let host = context.host;
    let has_manager = host.programs.is_installed(&format!("/usr/bin/{MANAGER}"));
    if !has_manager || host.wait_until(context.until, || holders::is_running(host, MANAGER)) {
        return Ok(());
    }
    Err(context.fail(
        ProblemCode::DriverNotReady,
        format!("{MANAGER} is not running"),
        format!("systemctl start {MANAGER}"),
    ))
}

/// Waits for the VFs to bind to the driver and offer their types, which they do some time after the
/// script has returned.
pub fn await_vfs(context: &StepExecutionContext<'_>) -> Result<(), Problem> {
    let host = context.host;
    let mut waiting = pci::vfs(host, context.gpu).map_err(|error| context.refused(error))?;
    let has_iommu = waiting
        .iter()
        .any(|(_, vf)| pci::group_node(host, &pci::path(*vf, "")).is_some());
    let until = if has_iommu {
        context.until
    } else {
        context.until.min(host.kernel.now() + TIMEOUT_WITHOUT_IOMMU)
    };
    host.wait_until(until, || {
        waiting.retain(|(index, vf)| {
            !vgpu::read_parent(host, *vf, Some(*index))
                .is_ok_and(|parent| parent.interface.is_some())
        });
        waiting.is_empty()
    });
    let Some((_, first)) = waiting.first() else {
        return Ok(());
    };
    let (state, remedy) = match pci::driver(host, *first) {
        None => (
            "have no driver",
            "turn the IOMMU on in the firmware and on the kernel command line; `dmesg` has the driver's reason",
        ),
        Some(_) => (
            "offer no vGPU types",
            "check `systemctl status nvidia-vgpud nvidia-vgpu-mgr`; it may take a reboot",
        ),
    };
    Err(context.fail(
        ProblemCode::VfsNotReady,
        format!("{} of them {state}, {first} first", waiting.len()),
        remedy,
    ))
}

/// Runs the script until the GPU has `count` VFs and is back with its driver. The script's exit
/// status proves nothing either way, and a run that dies halfway leaves the GPU without a driver.
pub fn set_count(context: &StepExecutionContext<'_>, count: u16) -> Result<(), Problem> {
    let host = context.host;
    let vf_count = || pci::vfs(host, context.gpu).map_or(0, |vfs| vfs.len());
    let run = |flag: &str| {
        context.require_no_vgpus()?;
        // Killing the script would strand the GPU. It runs in a worker, which is abandoned at its
        // deadline.
        let output = host
            .programs
            .run(SCRIPT, &[flag, &context.gpu.to_string()], Duration::MAX);
        let remedy =
            "install NVIDIA's vGPU host driver, which brings it, and pciutils, which it needs";
        let output = output.map_err(|error| {
            context.fail(
                ProblemCode::SriovManageMissing,
                format!("{SCRIPT}: {error}"),
                remedy,
            )
        })?;
        let finished =
            output.success && pci::driver(host, context.gpu).as_deref() == Some(NVIDIA_DRIVER);
        binding::return_to_nvidia(context)?;
        Ok::<_, Problem>(ProgramOutput {
            success: finished,
            ..output
        })
    };
    let mut last_output = String::new();
    for attempt in 0..ATTEMPTS {
        if attempt > 0 && !context.back_off(attempt) {
            break;
        }
        if last_output.contains(LOCK_REFUSED) {
            units::stop_listed(context)?;
        }
        // `-e` does nothing while there are VFs, even those that a dead run left without a driver.
        if count > 0 && vf_count() > 0 {
            last_output = run("-d")?.text;
            if vf_count() > 0 {
                continue;
            }
        }
        let output = run(if count > 0 { "-e" } else { "-d" })?;
        last_output = output.text;
        let has_wanted_count = || vf_count() == usize::from(count);
        let is_done = match (count, output.success) {
            (0, true) => context.confirm(has_wanted_count).is_ok(),
            (0, false) => has_wanted_count(),
            _ => output.success && has_wanted_count(),
        };
        if is_done {
            return Ok(());
        }
    }
    if last_output.contains(LOCK_REFUSED) {
        return Err(binding::gpu_in_use_problem(context));
    }
    let reason = last_line(&last_output);
    let cause = format!(
        "sriov-manage left it with {} VFs, and said: {reason}",
        vf_count()
    );
    Err(context.fail(
        ProblemCode::SriovFailed,
        cause,
        "turn SR-IOV and above-4G decoding on in the firmware, install pciutils, and look in `dmesg`",
    ))
}
