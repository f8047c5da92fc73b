//! Turns MIG mode on and off. An A100 or A30 is reset for that, and keeps the change pending if it
//! cannot be.

use vgpuctl_core::model::{Problem, ProblemCode};

use crate::nvml::{NvmlCode, NvmlError, NvmlGpu};
use crate::step::StepExecutionContext;
use crate::{binding, clients, drm, nvidia_proc, units};

const ATTEMPTS: u32 = 3;

pub fn set(context: &StepExecutionContext<'_>, enabled: bool) -> Result<(), Problem> {
    context.require_no_vgpus()?;
    // One session serves every attempt, because opening NVML can take a good part of the deadline.
    let nvml = context.nvml()?;
    let Some(refusal) = activate(context, &*nvml, enabled)? else {
        drop(nvml);
        // The call may have reset the GPU, so the mode is read through a new handle.
        return context.confirm(|| {
            context
                .nvml()
                .is_ok_and(|nvml| nvml.mig_mode().is_ok_and(|mode| mode.current == enabled))
        });
    };
    let is_pending = nvml.mig_mode().is_ok_and(|mode| mode.pending == enabled);
    if is_pending && let Some(problem) = needs_reboot(context, &refusal) {
        return Err(problem);
    }
    // A mode that is left pending would change at the next reset, with nobody expecting it.
    drop(nvml.set_mig_mode(!enabled));
    Err(if refusal.is(NvmlCode::IN_USE) {
        binding::gpu_in_use_problem(context)
    } else {
        context.refused(refusal)
    })
}

/// Asks for the mode, and gives the driver's reason if it did not take effect.
fn activate(
    context: &StepExecutionContext<'_>,
    nvml: &dyn NvmlGpu,
    enabled: bool,
) -> Result<Option<NvmlError>, Problem> {
    let mut attempt = 0;
    loop {
        let refusal = match nvml.set_mig_mode(enabled) {
            Ok(Ok(())) => return Ok(None),
            Ok(Err(error)) => error,
            Err(error) if error.is(NvmlCode::IN_USE) => error,
            Err(error) => return Err(context.refused(error)),
        };
        attempt += 1;
        if !refusal.is(NvmlCode::IN_USE) || attempt == ATTEMPTS {
            return Ok(Some(refusal));
        }
        units::stop_listed(context)?;
        if !context.back_off(attempt) {
            return Ok(Some(refusal));
        }
    }
}

/// Gives the problem to report if no process is to blame, so that the change has to stay pending.
fn needs_reboot(context: &StepExecutionContext<'_>, refusal: &NvmlError) -> Option<Problem> {
    let host = context.host;
    let pending = |cause: &str, remedy: &str| {
        Some(context.fail(
            ProblemCode::ResetRequired,
            format!("the change is pending, since {cause}"),
            remedy,
        ))
    };
    let reboot = "reboot the host, which applies it";
    if refusal.is(NvmlCode::RESET_REQUIRED) || refusal.is(NvmlCode::NOT_SUPPORTED) {
        return pending("the driver cannot reset the GPU here, as in a VM", reboot);
    }
    if !refusal.is(NvmlCode::IN_USE) {
        return None;
    }
    let minor = nvidia_proc::device_minor(host, context.gpu);
    if drm::is_nvidia_drm_loaded(host) && clients::stoppable(host, minor.as_deref()).is_empty() {
        let remedy =
            "run `modprobe -r nvidia_drm` and try again, or reboot the host, which applies it";
        return pending(
            "the nvidia_drm module keeps the GPU from being reset",
            remedy,
        );
    }
    if clients::stoppable(host, None).is_empty() {
        return pending(
            "the driver finds the GPU in use, though by no process that may be stopped",
            reboot,
        );
    }
    None
}

/// Cancels a pending change by asking for the mode that the GPU has, which resets nothing.
pub fn cancel_change(context: &StepExecutionContext<'_>) -> Result<(), Problem> {
    let nvml = context.nvml()?;
    let current = nvml
        .mig_mode()
        .map_err(|error| context.refused(error))?
        .current;
    // The activation's status is of no account, as the pending mode is read back.
    drop(
        nvml.set_mig_mode(current)
            .map_err(|error| context.refused(error))?,
    );
    context.confirm(|| nvml.mig_mode().is_ok_and(|mode| mode.pending == current))
}
