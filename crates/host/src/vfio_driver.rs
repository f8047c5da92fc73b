//! Chooses and loads the driver for a GPU that is passed through.
//!
//! Some cards, such as Grace Hopper, work in a guest only on a variant of `vfio-pci`. Each variant
//! lists its devices in `modules.alias` under the prefix `vfio_pci:`, and `vfio-pci` itself lists
//! every device there.

use vgpuctl_core::model::{PciAddress, Problem, ProblemCode, VFIO_DRIVER};

use crate::step::StepExecutionContext;
use crate::{Host, files, pci};

/// A distribution's file has under 2 MiB.
const MAX_ALIASES_BYTES: u64 = 32 << 20;

/// Loads the VFIO driver for the GPU, and gives the driver's name as sysfs has it.
pub fn load_for(context: &StepExecutionContext<'_>) -> Result<String, Problem> {
    let host = context.host;
    let module = variant_module(host, context.gpu).unwrap_or_else(|| VFIO_DRIVER.to_owned());
    if let Some(driver) = loaded_driver(host, &module) {
        return Ok(driver);
    }
    let modprobe = ["/usr/sbin/modprobe", "/sbin/modprobe"]
        .into_iter()
        .find(|path| host.programs.is_installed(path));
    let modprobe_output = match modprobe.map(|path| host.run(path, &[&module])) {
        Some(Ok(output)) => output.text,
        Some(Err(error)) => error.to_string(),
        None => "there is no modprobe".to_owned(),
    };
    loaded_driver(host, &module).ok_or_else(|| {
        let cause = format!("the module is not loaded: {}", modprobe_output.trim());
        context.fail(
            ProblemCode::NoVfioPci,
            cause,
            format!("run `modprobe {module}`"),
        )
    })
}

/// A module's driver need not have the module's name.
fn loaded_driver(host: &Host, module: &str) -> Option<String> {
    if pci::is_loaded(host, module) {
        return Some(module.to_owned());
    }
    let drivers = host
        .kernel
        .list(&format!("/sys/module/{module}/drivers"))
        .ok()?;
    drivers
        .iter()
        .find_map(|name| name.strip_prefix("pci:"))
        .map(str::to_owned)
}

fn variant_module(host: &Host, gpu: PciAddress) -> Option<String> {
    let modalias = host.read_trimmed(&pci::path(gpu, "modalias"))?;
    let device = modalias.strip_prefix("pci:")?;
    let release = host.read_trimmed("/proc/sys/kernel/osrelease")?;
    let path = host
        .root
        .path(&format!("/lib/modules/{release}/modules.alias"));
    let aliases = files::read(&path, MAX_ALIASES_BYTES).ok()?;
    let aliases = String::from_utf8_lossy(&aliases);
    let (_, module) = aliases
        .lines()
        .filter_map(|line| line.strip_prefix("alias vfio_pci:")?.split_once(' '))
        .filter(|(pattern, _)| {
            glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(device))
        })
        .min_by_key(|(pattern, _)| pattern.matches('*').count())?;
    if module == "vfio_pci" {
        None
    } else {
        Some(module.to_owned())
    }
}
