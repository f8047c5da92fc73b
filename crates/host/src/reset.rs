//! Resets a GPU with `nvidia-smi`. NVML has no call for that, and the PCI `reset` file would bypass
//! the driver.

use std::io;

use vgpuctl_core::model::{HostProcess, PciAddress, Problem, ProblemCode};

use crate::clients::PERSISTENCE_DAEMON;
use crate::step::StepExecutionContext;
use crate::{Host, binding, clients, drm, holders, last_line, nvidia_proc, units};

const NVIDIA_SMI: &str = "/usr/bin/nvidia-smi";

pub fn reset(context: &StepExecutionContext<'_>) -> Result<(), Problem> {
    let host = context.host;
    context.require_no_vgpus()?;
    if !clients::stoppable(host, None).is_empty() {
        units::stop_listed(context)?;
    }
    let is_persistent = context
        .nvml()
        .is_ok_and(|nvml| nvml.persistence_mode().unwrap_or(false));
    if is_persistent {
        nvidia_smi(context, &["-pm", "0"])?;
    }
    let reset_result = nvidia_smi(context, &["-r"]);
    let restored = if is_persistent {
        nvidia_smi(context, &["-pm", "1"])
    } else {
        Ok(())
    };
    reset_result.and(restored)?;
    match context.nvml()?.recovery_action() {
        Ok(1..) => Err(failed(
            context,
            "the driver still asks for a recovery action",
        )),
        _ => Ok(()),
    }
}

fn nvidia_smi(context: &StepExecutionContext<'_>, arguments: &[&str]) -> Result<(), Problem> {
    let address = context.gpu.to_string();
    let arguments = [arguments, &["-i", &address]].concat();
    let limit = context.until.saturating_sub(context.host.kernel.now());
    let command = format!("`nvidia-smi {}`", arguments.join(" "));
    match context.host.programs.run(NVIDIA_SMI, &arguments, limit) {
        Ok(output) if output.success => Ok(()),
        Ok(output) if output.text.to_lowercase().contains("in use") => {
            Err(binding::gpu_in_use_problem(context))
        }
        Ok(output) => Err(failed(
            context,
            &format!("{command} said: {}", last_line(&output.text)),
        )),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(failed(
            context,
            &format!("{command} did not end in time, and was killed"),
        )),
        Err(error) => Err(failed(context, &format!("{NVIDIA_SMI}: {error}"))),
    }
}

fn failed(context: &StepExecutionContext<'_>, cause: &str) -> Problem {
    context.fail(
        ProblemCode::ResetFailed,
        cause,
        "move the host's guests away, and turn its power off and on",
    )
}

/// Names what has this GPU open, or any GPU if none is given, and would make the driver refuse a
/// reset. The units in `stop_units` do not count, nor does the persistence daemon. No driver is
/// asked.
pub fn find_reset_blocker(
    host: &Host,
    gpu: Option<PciAddress>,
    stop_units: &[String],
) -> Option<String> {
    if drm::is_nvidia_drm_loaded(host) {
        return Some("the module nvidia_drm, which `modprobe -r` unloads,".to_owned());
    }
    let blocks_reset = |process: &HostProcess| {
        process.name != PERSISTENCE_DAEMON && !units::may_stop(host, process, stop_units)
    };
    let minor = gpu.and_then(|gpu| nvidia_proc::device_minor(host, gpu));
    if !holders::gpu_clients(host, minor.as_deref()).is_complete {
        return Some("a process in /proc that cannot be read".to_owned());
    }
    clients::stoppable(host, minor.as_deref())
        .into_iter()
        .find(blocks_reset)
        .map(|process| process.to_string())
}

/// Names what has one GPU open through NVIDIA's driver, as `find_reset_blocker` does. Another vendor's GPU has none.
pub fn find_driver_client(host: &Host, gpu: PciAddress, stop_units: &[String]) -> Option<String> {
    nvidia_proc::device_minor(host, gpu)?;
    find_reset_blocker(host, Some(gpu), stop_units)
}
