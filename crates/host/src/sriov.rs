//! Enables and disables VFs. NVIDIA's driver refuses `sriov_numvfs`, so this goes through its script.

use std::time::Duration;

use vgpuctl_core::model::{NVIDIA_DRIVER, Problem, ProblemCode};

use crate::step::StepContext;
use crate::{binding, holders, last_line, pci, units, vgpu};

const SCRIPT: &str = "/usr/lib/nvidia/sriov-manage";
const MANAGER: &str = "nvidia-vgpu-mgr";
const LOCK_REFUSED: &str = "Cannot obtain unbindLock";
const ATTEMPTS: u32 = 5;
/// NVIDIA's driver takes no VF that is in no IOMMU group, so there is little point in waiting.
const PATIENCE_WITHOUT_IOMMU: Duration = Duration::from_secs(5);

/// VFs that are enabled before the manager runs never offer a type.
pub fn await_manager(job: &StepContext<'_>) -> Result<(), Problem> {
    let host = job.host;
    let has_manager = host.programs.is_installed(&format!("/usr/bin/{MANAGER}"));
    if !has_manager || host.wait_until(job.until, || holders::is_running(host, MANAGER)) {
        return Ok(());
    }
    Err(job.fail(
        ProblemCode::DriverNotReady,
        format!("{MANAGER} is not running"),
        format!("systemctl start {MANAGER}"),
    ))
}

/// VFs bind to the driver, and offer their types, some time after the script has returned.
pub fn await_vfs(job: &StepContext<'_>) -> Result<(), Problem> {
    let host = job.host;
    let mut waiting = pci::vfs(host, job.gpu).map_err(|error| job.refused(error))?;
    let has_iommu = waiting
        .iter()
        .any(|(_, vf)| pci::group_node(host, &pci::path(*vf, "")).is_some());
    let until = if has_iommu {
        job.until
    } else {
        job.until.min(host.kernel.now() + PATIENCE_WITHOUT_IOMMU)
    };
    host.wait_until(until, || {
        waiting.retain(|(index, vf)| {
            !vgpu::survey_parent(host, *vf, Some(*index))
                .is_ok_and(|found| found.interface.is_some())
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
    Err(job.fail(
        ProblemCode::VfsNotReady,
        format!("{} of them {state}, {first} first", waiting.len()),
        remedy,
    ))
}

/// Runs the script until the GPU has `count` VFs and is back with its driver. Its exit status
/// proves nothing either way, and a run that dies halfway leaves the GPU without a driver.
pub fn set_count(job: &StepContext<'_>, count: u16) -> Result<(), Problem> {
    let host = job.host;
    let vf_count = || pci::vfs(host, job.gpu).map_or(0, |vfs| vfs.len());
    let run = |flag: &str| {
        job.require_no_vgpus()?;
        // Killing the script would strand the GPU. This runs in a worker, which is abandoned at its deadline.
        let output = host
            .programs
            .run(SCRIPT, &[flag, &job.gpu.to_string()], Duration::MAX);
        let remedy =
            "install NVIDIA's vGPU host driver, which brings it, and pciutils, which it needs";
        let output = output.map_err(|error| {
            job.fail(
                ProblemCode::SriovManageMissing,
                format!("{SCRIPT}: {error}"),
                remedy,
            )
        })?;
        let finished =
            output.success && pci::driver(host, job.gpu).as_deref() == Some(NVIDIA_DRIVER);
        binding::return_to_nvidia(job)?;
        Ok::<_, Problem>((finished, output.text))
    };
    let mut said = String::new();
    for attempt in 0..ATTEMPTS {
        if attempt > 0 && !job.back_off(attempt) {
            break;
        }
        if said.contains(LOCK_REFUSED) {
            units::stop_listed(job)?;
        }
        // `-e` does nothing while there are VFs, even those that a dead run left without a driver.
        if count > 0 && vf_count() > 0 {
            (_, said) = run("-d")?;
            if vf_count() > 0 {
                continue;
            }
        }
        let finished;
        (finished, said) = run(if count > 0 { "-e" } else { "-d" })?;
        let is_right = || vf_count() == usize::from(count);
        let is_done = match (count, finished) {
            (0, true) => job.confirm(is_right).is_ok(),
            (0, false) => is_right(),
            _ => finished && is_right(),
        };
        if is_done {
            return Ok(());
        }
    }
    if said.contains(LOCK_REFUSED) {
        return Err(binding::gpu_in_use(job));
    }
    let last_words = last_line(&said);
    let cause = format!(
        "sriov-manage left it with {} VFs, and said: {last_words}",
        vf_count()
    );
    Err(job.fail(
        ProblemCode::SriovFailed,
        cause,
        "turn SR-IOV and above-4G decoding on in the firmware, install pciutils, and look in `dmesg`",
    ))
}
