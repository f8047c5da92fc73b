//! NVIDIA's driver and its services.

use std::time::Duration;

use vgpuctl_core::model::{Gpu, NVIDIA_DRIVER, ProblemCode, listed};
use vgpuctl_host::{cuda, driver_version, find_process, mps, systemctl};

use crate::Verdict::{Failed, Warning};
use crate::{Finding, Patient};

const MANAGER: &str = "nvidia-vgpu-mgr";
/// The most that NVIDIA gives for initialising one GPU.
const GPU_START_TIME: Duration = Duration::from_secs(3);

fn is_on_nouveau(gpu: &Gpu) -> bool {
    gpu.driver
        .as_deref()
        .is_some_and(|name| name == "nouveau" || name.to_lowercase().starts_with("nova"))
}

pub fn nouveau(patient: &Patient<'_>) -> Finding {
    let taken = patient.nvidia().filter(|gpu| is_on_nouveau(gpu));
    let evidence = taken.map(|gpu| {
        format!(
            "{} is bound to {}",
            gpu.address,
            gpu.driver.as_deref().unwrap_or_default()
        )
    });
    let next_step = "put `blacklist nouveau` and `blacklist nova_core` in /etc/modprobe.d, rebuild the initramfs, and reboot";
    Finding::of(Failed, evidence, next_step).unwrap_or_else(|| Finding::ok("no GPU is bound to it"))
}

/// Why `nvidia-vgpud` has not given the driver its types, if that is known.
fn vgpud_fault(patient: &Patient<'_>) -> Option<String> {
    let asked = [
        "show",
        "--property=Result,ExecMainExitTimestampMonotonic",
        "--",
        "nvidia-vgpud.service",
    ];
    let said = systemctl(patient.host, &asked).ok()?;
    let value = |key: &str| {
        said.lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
    };
    match (value("Result")?, value("ExecMainExitTimestampMonotonic")?) {
        ("success", "0") => Some("nvidia-vgpud has not run to its end in this boot".into()),
        ("success", _) => None,
        (result, _) => Some(format!("nvidia-vgpud failed, with {result}")),
    }
}

fn service_faults(patient: &Patient<'_>) -> Vec<String> {
    let is_down = find_process(patient.host, MANAGER)
        .is_none()
        .then(|| format!("{MANAGER} is not running"));
    is_down
        .into_iter()
        .chain(
            patient
                .nvidia()
                .find(|gpu| gpu.lacks_types())
                .and_then(|_| vgpud_fault(patient)),
        )
        .collect()
}

pub fn driver(patient: &Patient<'_>) -> Finding {
    let gpus: Vec<&Gpu> = patient.nvidia().filter(|gpu| !is_on_nouveau(gpu)).collect();
    if gpus.is_empty() {
        return Finding::skipped("no GPU is waiting for NVIDIA's driver");
    }
    let version = driver_version(patient.host).unwrap_or("of an unknown version".into());
    let each = |is_so: &dyn Fn(&Gpu) -> bool, what: String| {
        Some(listed(
            gpus.iter().filter(|gpu| is_so(gpu)).map(|gpu| gpu.address),
        ))
        .filter(|list| !list.is_empty())
        .map(|list| format!("{list}: {what}"))
    };
    let absent = || {
        let next_step = "install NVIDIA's vGPU host driver; if it is there, `dmesg` and `dkms status` say why it did not load";
        Finding::of(
            Failed,
            each(
                &|gpu| !gpu.is_driver_loaded,
                "the nvidia module is not loaded".into(),
            ),
            next_step,
        )
    };
    let other = || {
        let is_on_other =
            |gpu: &Gpu| !gpu.is_stranded() && gpu.driver.as_deref() != Some(NVIDIA_DRIVER);
        Finding::of(
            Failed,
            each(&is_on_other, "another driver has it".into()),
            "`lspci -k` names that driver; blacklist it, and reboot",
        )
    };
    let no_nvml = || {
        // NVML does not answer for a GPU that has failed, and `gpu-health` has the cause.
        let well = patient
            .report
            .gpus
            .iter()
            .filter(|found| !found.observed.health.is_failed());
        let problems = well.flat_map(|found| &found.problems);
        let next_step = "check that `nvidia-smi` works; after a driver upgrade, reboot";
        Finding::of(
            Failed,
            problems
                .filter(|own| own.code == ProblemCode::NvmlUnavailable)
                .map(|own| own.message.clone()),
            next_step,
        )
    };
    let wrong_package = || {
        let evidence = each(
            &Gpu::lacks_types,
            format!("the driver {version} has no vGPU type for it"),
        );
        let next_step = "from vGPU 16 (driver 535) on, cards with only C-series types, such as the A30, A100 and H100, need the NVIDIA AI Enterprise driver";
        Finding::of(
            Failed,
            evidence.filter(|_| service_faults(patient).is_empty()),
            next_step,
        )
    };
    let compute = || {
        let is_compute = |gpu: &Gpu| {
            !patient.is_pooled(gpu)
                && gpu
                    .catalogue
                    .as_ref()
                    .is_some_and(|catalogue| !catalogue.vgpu_host)
        };
        let result = if patient
            .problems(&[ProblemCode::NoVgpuSupport])
            .next()
            .is_some()
        {
            Failed
        } else {
            Warning
        };
        let evidence = each(&is_compute, format!("the driver {version} makes no vGPUs"));
        Finding::of(
            result,
            evidence,
            "for vGPUs, install NVIDIA's vGPU host driver; this one is enough for bare MIG and for shares",
        )
    };
    let found = absent()
        .or_else(other)
        .or_else(no_nvml)
        .or_else(wrong_package)
        .or_else(compute);
    found.unwrap_or_else(|| Finding::ok(format!("NVIDIA's driver {version} is loaded")))
}

pub fn services(patient: &Patient<'_>) -> Finding {
    if !patient.nvidia().any(|gpu| {
        gpu.is_driver_loaded
            && gpu
                .catalogue
                .as_ref()
                .is_some_and(|catalogue| catalogue.vgpu_host)
    }) {
        return Finding::skipped("no GPU has the vGPU host driver");
    }
    let next_step = "run `systemctl enable --now nvidia-vgpud nvidia-vgpu-mgr`; their journals say why they stop";
    Finding::of(Failed, service_faults(patient), next_step)
        .unwrap_or_else(|| Finding::ok(format!("{MANAGER} is running")))
}

pub fn stranded(patient: &Patient<'_>) -> Finding {
    let evidence = patient
        .nvidia()
        .filter(|gpu| gpu.is_driver_loaded && gpu.is_stranded())
        .map(|gpu| match &gpu.driver {
            _ if gpu.unbind_locked => format!("{} has its unbindLock taken", gpu.address),
            Some(stub) => format!("{} is bound to {stub}", gpu.address),
            None => format!("{} has no driver", gpu.address),
        });
    let next_step = "a sriov-manage that dies leaves that; if none is running now, give the GPU a definition and run `vgpuctl apply`";
    Finding::of(Failed, evidence, next_step)
        .unwrap_or_else(|| Finding::ok("no GPU is left between drivers"))
}

pub fn hung(patient: &Patient<'_>) -> Finding {
    let evidence = patient
        .problems(&[
            ProblemCode::GpuHung,
            ProblemCode::WorkerFailed,
            ProblemCode::ReadFailed,
        ])
        .map(|problem| problem.message.clone());
    let next_step =
        "look in `dmesg`, and for processes in state D; if it stays so, reboot the host";
    Finding::of(Failed, evidence, next_step).unwrap_or_else(|| Finding::ok("every GPU answers"))
}

/// Persistence mode is not advised outright, since `nvidia-persistenced` keeps VFs and MIG mode from changing.
pub fn persistence(patient: &Patient<'_>) -> Finding {
    if patient.nvidia().all(|gpu| gpu.persistence_mode.is_none()) {
        return Finding::skipped("no GPU's driver says");
    }
    let off: Vec<_> = patient
        .nvidia()
        .filter(|gpu| gpu.persistence_mode == Some(false))
        .collect();
    if off.is_empty() {
        return Finding::ok("it is on");
    }
    let start_time = GPU_START_TIME * u32::try_from(off.len()).unwrap_or(u32::MAX);
    let evidence = format!(
        "it is off on {}, so opening NVML can take {}",
        listed(off.iter().map(|gpu| gpu.address)),
        humantime::format_duration(start_time)
    );
    // A change of MIG mode opens NVML twice.
    if start_time * 2 < patient.config.settings.host.deadline() {
        return Finding::ok(evidence);
    }
    let next_step = "a GPU may be taken to hang; raise `deadline` in `[host]` above twice that, or run nvidia-persistenced and list it under `stop_units`";
    Finding::new(Warning, vec![evidence], next_step)
}

/// Why VFs that are there offer no vGPU.
pub fn types(patient: &Patient<'_>) -> Finding {
    let is_sound = |gpu: &&Gpu| {
        !gpu.vfs.is_empty()
            && gpu.nodes.group.is_some()
            && !gpu.is_stranded()
            && !gpu.lacks_types()
            && gpu.blind.is_none()
    };
    let gpus: Vec<&Gpu> = patient.with_sriov().filter(is_sound).collect();
    if gpus.is_empty() || !service_faults(patient).is_empty() {
        return Finding::skipped("no sound GPU has VFs");
    }
    let unready = gpus.iter().filter_map(|gpu| {
        let vfs = listed(gpu.vfs.iter().filter(|vf| !vf.ready).map(|vf| vf.address));
        (!vfs.is_empty()).then(|| format!("these VFs of {} offer no type: {vfs}", gpu.address))
    });
    let next_step = "they were enabled too early, or were unbound; `vgpuctl reset` cycles them once no guest uses the GPU, and `vgpuctl cordon` keeps one from Nova meanwhile";
    let bare = gpus
        .iter()
        .filter(|gpu| gpu.mig_mode && gpu.mig_instances.is_empty() && !patient.is_pooled(gpu));
    let bare = bare.map(|gpu| {
        format!(
            "{} is in MIG mode with no MIG instance, so no vGPU fits",
            gpu.address
        )
    });
    Finding::of(Failed, unready, next_step)
        .or_else(|| {
            Finding::of(
                Warning,
                bare,
                "ask for vGPUs by type, which makes their instances or turns MIG mode off",
            )
        })
        .unwrap_or_else(|| Finding::ok("every VF offers types"))
}

pub fn shares(patient: &Patient<'_>) -> Finding {
    let (host, mut gpus) = (
        patient.host,
        patient
            .nvidia()
            .filter(|gpu| gpu.cuda.is_some() && patient.is_pooled(gpu))
            .peekable(),
    );
    if gpus.peek().is_none() {
        return Finding::skipped("no GPU of a pool has the compute driver");
    }
    let absent = [cuda::MODPROBE, mps::CONTROL]
        .into_iter()
        .filter(|path| !host.programs.is_installed(path));
    let lacking = absent
        .map(|path| format!("there is no {path}"))
        .chain(cuda::userland(host).err().map(|own| own.message));
    let is_down = |gpu: &&Gpu| {
        let card = gpu.serial.as_ref().and_then(|own| own.parse().ok());
        mps::started(host).contains(&gpu.address)
            && card.is_some_and(|card| !mps::is_up(host, &card))
    };
    let down = gpus
        .filter(is_down)
        .map(|gpu| format!("MPS does not run on {}", gpu.address));
    Finding::of(
        Failed,
        lacking,
        "install the loaded driver's compute libraries and utilities",
    )
    .or_else(|| Finding::of(Failed, down, "see `journalctl -u 'vgpuctl-mps@*'`"))
    .unwrap_or_else(|| Finding::ok("CUDA's library, nvidia-modprobe and MPS are there"))
}
