//! The `sim fault` verb, which makes something go wrong on a simulated host.

use std::time::Duration;

use clap::{Args, Subcommand};
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_sim::{FaultEffect, InjectedFault, SimDriverOperation, SimState};

use super::instance_at;

#[derive(Subcommand)]
pub enum SimFaultVerb {
    /// An operation fails
    Fail(SimFaultTriggerOptions),
    /// An operation reports success, and does nothing
    Ignore(SimFaultTriggerOptions),
    /// An operation never returns, and its GPU answers nothing until a reboot
    Hang(SimFaultTriggerOptions),
    /// The process that makes an operation gets SIGKILL
    Kill(SimFaultTriggerOptions),
    /// An operation takes real time
    Delay {
        #[arg(value_parser = humantime::parse_duration)]
        time: Duration,
        #[command(flatten)]
        trigger: SimFaultTriggerOptions,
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
pub struct SimFaultTriggerOptions {
    /// [default: any that changes something]
    operation: Option<SimDriverOperation>,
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

pub fn inject(state: &mut SimState, root: &HostRoot, fault: &SimFaultVerb) -> Result<(), Problem> {
    let mut add = |effect: FaultEffect, trigger: &SimFaultTriggerOptions| {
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
        SimFaultVerb::Fail(trigger) => add(FaultEffect::Fail, trigger)?,
        SimFaultVerb::Ignore(trigger) => add(FaultEffect::Ignore, trigger)?,
        SimFaultVerb::Hang(trigger) => add(FaultEffect::Hang, trigger)?,
        SimFaultVerb::Kill(trigger) => add(FaultEffect::Kill, trigger)?,
        SimFaultVerb::Delay { time, trigger } => add(FaultEffect::Delay(*time), trigger)?,
        SimFaultVerb::Strand { times } => state.stranding_runs = *times,
        SimFaultVerb::LateDriver { time } => {
            state.reload_driver()?;
            state.delay_driver(*time);
        }
        SimFaultVerb::LateTypes { time } => {
            state.reload_driver()?;
            state.types_in = *time;
        }
        SimFaultVerb::Xid { code, gpu, slice } => {
            require_gpu(state, *gpu)?;
            state.report_xid(*gpu, instance_at(state, Some(*gpu), *slice)?, *code);
        }
        SimFaultVerb::RecoveryAction { action, gpu } => {
            require_gpu(state, *gpu)?;
            state.set_recovery_action(*gpu, *action);
        }
        SimFaultVerb::OffTheBus { gpu } => {
            require_gpu(state, *gpu)?;
            state.break_gpu(*gpu, vgpuctl_sim::SimGpuFailure::OffTheBus);
        }
        SimFaultVerb::NoIommu => state.iommu = false,
        SimFaultVerb::NoManager => state.manager_down = true,
        SimFaultVerb::WrongDriver => {
            state.reload_driver()?;
            state.types_in = Duration::MAX;
            state.wrong_driver = true;
        }
        SimFaultVerb::Nouveau => {
            state.reload_driver()?;
            state.swap_driver("nvidia", "nouveau");
        }
        SimFaultVerb::NoSriov => state.sriov_off = true,
        SimFaultVerb::NoMdevctl => state.mdevctl_absent = true,
        SimFaultVerb::NoMps => state.break_mps(),
        SimFaultVerb::NvmlCall { name } => _ = state.failing_calls.insert(name.clone()),
        SimFaultVerb::NoNvml => state.nvml_broken = true,
        SimFaultVerb::HungProgram { name } => _ = state.hung_programs.insert(name.clone()),
        SimFaultVerb::UnreadableMounts => state.unreadable_mounts = true,
        SimFaultVerb::LateMount => state.unmount_guests(root)?,
        SimFaultVerb::Clear => {
            state.clear_faults();
            state.mount_guests(root)?;
        }
    }
    Ok(())
}
