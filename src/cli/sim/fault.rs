//! The `sim fault` verb, which makes something go wrong on a simulated host.

use std::time::Duration;

use clap::{Args, Subcommand};
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_sim::{DriverOperation, FaultEffect, InjectedFault, SimState};

use super::instance_at;

#[derive(Subcommand)]
pub enum FaultVerb {
    /// An operation fails
    Fail(FaultTrigger),
    /// An operation reports success, and does nothing
    Ignore(FaultTrigger),
    /// An operation never returns, and its GPU answers nothing until a reboot
    Hang(FaultTrigger),
    /// The process that makes an operation gets SIGKILL
    Kill(FaultTrigger),
    /// An operation takes real time
    Delay {
        #[arg(value_parser = humantime::parse_duration)]
        time: Duration,
        #[command(flatten)]
        trigger: FaultTrigger,
    },
    /// sriov-manage dies halfway, and leaves the GPU without its driver
    Strand {
        #[arg(long, default_value_t = 1)]
        times: u32,
    },
    /// The nvidia module is gone, and loads after this much simulated time
    LateDriver {
        #[arg(value_parser = humantime::parse_duration, default_value = "20s")]
        time: Duration,
    },
    /// The driver has no vGPU types for this much simulated time
    LateTypes {
        #[arg(value_parser = humantime::parse_duration, default_value = "20s")]
        time: Duration,
    },
    /// The driver logs an Xid
    Xid {
        code: u32,
        #[arg(long, value_name = "ADDRESS")]
        gpu: PciAddress,
        /// For the MIG instance that starts at this slice alone
        #[arg(long)]
        slice: Option<u32>,
    },
    /// The driver asks for a recovery action: 0 none, 1 a reset, 2 a reboot, 3 to drain peers, 4 to drain and reset
    RecoveryAction {
        #[arg(value_parser = clap::value_parser!(u32).range(..=4))]
        action: u32,
        #[arg(long, value_name = "ADDRESS")]
        gpu: PciAddress,
    },
    /// A GPU falls off the bus, and the driver logs nothing
    OffTheBus {
        #[arg(long, value_name = "ADDRESS")]
        gpu: PciAddress,
    },
    /// The IOMMU is off, so new VFs get no driver
    NoIommu,
    /// NVML and the kernel module differ in version
    NoNvml,
    /// One of NVML's queries answers UNKNOWN
    NvmlCall {
        /// Such as nvmlDeviceGetVgpuSchedulerState
        name: String,
    },
    /// nvidia-vgpu-mgr is not running
    NoManager,
    /// The driver reloads, and has no vGPU types for these cards
    WrongDriver,
    /// The driver reloads, and nouveau takes its GPUs
    Nouveau,
    /// SR-IOV is off in the firmware, so VFs cannot be enabled
    NoSriov,
    /// mdevctl is not installed
    NoMdevctl,
    /// MPS dies, and does not start again
    NoMps,
    /// A program that vgpuctl calls never ends
    HungProgram {
        #[arg(value_parser = ["systemctl", "modprobe", "nvidia-modprobe", "nvidia-smi"])]
        name: String,
    },
    /// The mount tables of containers cannot be read
    UnreadableMounts,
    /// The file systems with the guests' definitions are not mounted yet
    LateMount,
    /// End every fault, except those that need a reset of the GPU or a reboot
    Clear,
}

#[derive(Args)]
pub struct FaultTrigger {
    /// [default: any that changes something]
    operation: Option<DriverOperation>,
    /// Only on this GPU
    #[arg(long, value_name = "ADDRESS")]
    gpu: Option<PciAddress>,
    /// Let so many through first
    #[arg(long, default_value_t = 0, value_name = "N")]
    after: u32,
    /// Strike so often [default: once for `kill` and `hang`, and otherwise until cleared]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    times: Option<u32>,
}

fn require_gpu(state: &SimState, address: PciAddress) -> Result<(), Problem> {
    if state.gpus.contains_key(&address) {
        return Ok(());
    }
    Err(Problem::invalid(
        ProblemCode::Sim,
        format!("there is no GPU {address}"),
        "`vgpuctl status` lists them",
    ))
}

pub fn inject(state: &mut SimState, root: &HostRoot, fault: &FaultVerb) -> Result<(), Problem> {
    let mut add = |effect: FaultEffect, trigger: &FaultTrigger| {
        if let Some(gpu) = trigger.gpu {
            require_gpu(state, gpu)?;
        }
        let strikes_once = matches!(effect, FaultEffect::Kill | FaultEffect::Hang);
        state.faults.push(InjectedFault {
            effect,
            operation: trigger.operation,
            gpu: trigger.gpu,
            after: trigger.after,
            times: trigger.times.or(strikes_once.then_some(1)),
        });
        Ok::<_, Problem>(())
    };
    match fault {
        FaultVerb::Fail(trigger) => add(FaultEffect::Fail, trigger)?,
        FaultVerb::Ignore(trigger) => add(FaultEffect::Ignore, trigger)?,
        FaultVerb::Hang(trigger) => add(FaultEffect::Hang, trigger)?,
        FaultVerb::Kill(trigger) => add(FaultEffect::Kill, trigger)?,
        FaultVerb::Delay { time, trigger } => add(FaultEffect::Delay(*time), trigger)?,
        FaultVerb::Strand { times } => state.stranding_runs = *times,
        FaultVerb::LateDriver { time } => {
            state.reload_driver()?;
            state.delay_driver(*time);
        }
        FaultVerb::LateTypes { time } => {
            state.reload_driver()?;
            state.types_in = *time;
        }
        FaultVerb::Xid { code, gpu, slice } => {
            require_gpu(state, *gpu)?;
            state.report_xid(*gpu, instance_at(state, Some(*gpu), *slice)?, *code);
        }
        FaultVerb::RecoveryAction { action, gpu } => {
            require_gpu(state, *gpu)?;
            state.set_recovery_action(*gpu, *action);
        }
        FaultVerb::OffTheBus { gpu } => {
            require_gpu(state, *gpu)?;
            state.break_gpu(*gpu, vgpuctl_sim::GpuBreakage::OffTheBus);
        }
        FaultVerb::NoIommu => state.iommu = false,
        FaultVerb::NoManager => state.manager_down = true,
        FaultVerb::WrongDriver => {
            state.reload_driver()?;
            state.types_in = Duration::MAX;
            state.wrong_driver = true;
        }
        FaultVerb::Nouveau => {
            state.reload_driver()?;
            state.swap_driver("nvidia", "nouveau");
        }
        FaultVerb::NoSriov => state.sriov_off = true,
        FaultVerb::NoMdevctl => state.mdevctl_absent = true,
        FaultVerb::NoMps => state.break_mps(),
        FaultVerb::NvmlCall { name } => _ = state.failing_calls.insert(name.clone()),
        FaultVerb::NoNvml => state.nvml_broken = true,
        FaultVerb::HungProgram { name } => _ = state.hung_programs.insert(name.clone()),
        FaultVerb::UnreadableMounts => state.unreadable_mounts = true,
        FaultVerb::LateMount => state.unmount_guests(root)?,
        FaultVerb::Clear => {
            state.clear_faults();
            state.mount_guests(root)?;
        }
    }
    Ok(())
}
