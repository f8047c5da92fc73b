//! The `sim` and `snapshot` verbs.

mod fault;
mod setup;

use std::path::Path;
use std::time::Duration;

use clap::{Args, Subcommand};
use serde_json::json;
use vgpuctl_core::model::{
    DeviceRef, PciAddress, Problem, ProblemCode, ProblemKind, comma_separated, plural,
};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::KernelAccess;
use vgpuctl_sim::{
    CARD_MODELS, DriverBranch, GuestDeviceNaming, PLAIN_VF_MODEL, SimDriverInterface, SimHost,
    SimProcess, SimState, SimWorkload,
};

use super::VerbContext;
use super::output::{VerbOutput, escape_controls, print_note};

const REFERENCE_HOST: [&str; 2] = ["a100-80gb@0000:17:00.0", "a100-80gb@0000:65:00.0"];

#[derive(Subcommand)]
pub enum SimVerb {
    /// Make a simulated host
    Init {
        #[arg(long = "gpu", value_name = "MODEL@ADDRESS", value_parser = parse_gpu, default_values = REFERENCE_HOST,
              help = format!("A GPU; may be repeated. The models are {}, {PLAIN_VF_MODEL}", comma_separated(CARD_MODELS)))]
        gpus: Vec<(String, PciAddress)>,
        /// How the driver offers vGPUs
        #[arg(long, default_value = "mdev")]
        interface: SimDriverInterface,
        /// The driver's branch
        #[arg(long, default_value = "580")]
        driver: DriverBranch,
        /// The name that `hostname` in a definition is matched against
        #[arg(long, default_value = "gpu01")]
        hostname: String,
        /// The kernel and the driver can cap a cgroup's GPU memory
        #[arg(long)]
        dmem: bool,
    },
    /// Change how the host around the GPUs is set up
    Set {
        #[command(subcommand)]
        setting: setup::SimSetVerb,
    },
    /// Start Fabric Manager, on a host with NVSwitches
    StartFabricManager,
    /// Activate the fabric partition of a GPU for one of its VFs, as a platform does for a guest
    ActivatePartition { vf: PciAddress },
    /// Define a guest and start it, or start one again
    StartGuest {
        name: String,
        /// Its device: an mdev, a VF, or a GPU that is passed through; may be repeated
        #[arg(long = "vgpu", value_name = "UUID|ADDRESS")]
        devices: Vec<DeviceRef>,
        /// Where it names them [default: hostdev]
        #[arg(long, value_name = "PLACE")]
        named_in: Option<GuestDeviceNaming>,
        /// Make it an instance of Nova's, in this project
        #[arg(long, value_name = "NAME")]
        project: Option<String>,
        /// Its name in Nova [default: the domain's]
        #[arg(long, value_name = "NAME", requires = "project")]
        instance: Option<String>,
    },
    /// Take a libvirt snapshot of a guest, which stays when the guest is deleted
    SnapshotGuest { name: String },
    /// Have a running guest load its driver, and work on each of its vGPUs
    LoadGuest {
        name: String,
        #[arg(long, default_value_t = 0, value_name = "N", value_parser = clap::value_parser!(u8).range(..=100))]
        percent: u8,
        #[arg(long, default_value_t = 0, value_name = "N")]
        framebuffer_mib: u32,
        /// It has found no licence server
        #[arg(long)]
        unlicensed: bool,
    },
    /// Shut a guest off; it still claims its device
    StopGuest { name: String },
    /// Shut a guest off and drop its claim
    DeleteGuest { name: String },
    /// Start a process that libvirt knows nothing of
    StartProcess(SimProcessOptions),
    /// Start a container with a CDI device, as a runtime would
    StartContainer {
        name: String,
        /// Such as vgpuctl.io/share=NAME
        #[arg(long)]
        device: String,
        /// It runs CUDA with so much memory
        #[arg(long, value_name = "N")]
        memory_mib: Option<u32>,
        #[arg(long, default_value_t = 0, value_name = "N", requires = "memory_mib", value_parser = clap::value_parser!(u8).range(..=100))]
        percent: u8,
        /// It goes round vgpuctl's library, or MPS
        #[arg(long, visible_alias = "bypass-mps", requires = "memory_mib")]
        bypass: bool,
    },
    /// End such a process or container
    #[command(visible_alias = "stop-container")]
    StopProcess { name: String },
    /// Lose what a reboot loses; guests stay defined, and shut off
    Reboot,
    /// Step the time of day forward, as NTP or `date --set` does
    StepClock {
        #[arg(value_parser = humantime::parse_duration)]
        time: Duration,
        /// Step it back instead
        #[arg(long)]
        back: bool,
    },
    /// Lose what reloading the nvidia module loses
    ReloadDriver,
    /// Shut down, and change, move or take out the card at an address
    Refit {
        address: PciAddress,
        /// Put in a card of this model
        #[arg(long, conflicts_with = "move_to")]
        model: Option<String>,
        /// Put the same card in at this address
        #[arg(long, value_name = "ADDRESS")]
        move_to: Option<PciAddress>,
    },
    /// Make something go wrong
    Fault {
        #[command(subcommand)]
        fault: fault::SimFaultVerb,
    },
    /// Print a simulated file, link or directory of /sys or /proc
    Read { path: String },
    /// Write to a simulated file of /sys or /proc, as `echo` does
    Write { path: String, value: String },
    /// List the latest changes, and any harm done to a guest
    Log,
}

#[derive(Args)]
pub struct SimProcessOptions {
    name: String,
    /// It holds this device
    #[arg(long = "vgpu", value_name = "UUID|ADDRESS")]
    device: Option<DeviceRef>,
    /// It has closed the device's VFIO group, so /proc does not show which device it holds
    #[arg(long, requires = "device")]
    closed_group: bool,
    /// It has this GPU open, as a monitor does
    #[arg(long, value_name = "ADDRESS")]
    gpu: Option<PciAddress>,
    /// It has the render node of this GPU open, as a compositor does
    #[arg(long, value_name = "ADDRESS")]
    renders_on: Option<PciAddress>,
    /// It runs CUDA there
    #[arg(long, requires = "gpu")]
    cuda: bool,
    /// In the MIG instance that starts at this slice
    #[arg(long, requires = "cuda")]
    slice: Option<u32>,
    /// It belongs to this systemd unit, and comes back after a reboot
    #[arg(long, requires = "gpu")]
    unit: Option<String>,
}

fn parse_gpu(text: &str) -> Result<(String, PciAddress), String> {
    let (model, address) = text
        .split_once('@')
        .ok_or("write it as a100-80gb@0000:17:00.0")?;
    Ok((model.to_owned(), address.parse()?))
}

pub fn run(dir: &Path, verb: &SimVerb) -> Result<VerbOutput, Problem> {
    let root = HostRoot::new(dir);
    let change =
        |edit: &dyn Fn(&mut SimState) -> Result<(), Problem>| SimHost::open(dir)?.change(edit)?;
    let refused = |path: &str, error: std::io::Error| {
        Problem::failed(
            ProblemCode::Sim,
            format!("{path}: {error}"),
            "this is the simulated kernel's answer",
        )
    };
    match verb {
        SimVerb::Init {
            gpus,
            interface,
            driver,
            hostname,
            dmem,
        } => {
            let mut state = SimState::new(*interface, *driver);
            state.hostname = hostname.clone();
            state.dmem = *dmem;
            for (model, address) in gpus {
                state.add_gpu(model, *address)?;
            }
            SimHost::create(dir, state)?;
            if (*interface, *driver) == (SimDriverInterface::Vfio, DriverBranch::R535) {
                print_note("no real 535 driver has vendor VFIO, which came with 550");
            }
            let text = format!(
                "Made a host with {}. Its config goes in {}.\n",
                plural(gpus.len(), "GPU"),
                dir.join("etc/vgpuctl/config.toml").display()
            );
            return Ok(VerbOutput::success(json!({}), text));
        }
        SimVerb::Set { setting } => change(&|state| setup::apply(state, &root, setting))?,
        SimVerb::StartFabricManager => change(&SimState::start_fabric_manager)?,
        SimVerb::ActivatePartition { vf } => change(&|state| state.activate_partition(*vf))?,
        SimVerb::StartGuest {
            name,
            devices,
            named_in,
            project,
            instance,
        } => change(&|state| {
            state.start_guest_named_in(&root, name, devices, *named_in)?;
            match project {
                Some(project) => state.give_guest_to_nova(
                    &root,
                    name,
                    instance.as_ref().unwrap_or(name),
                    project,
                ),
                None => Ok(()),
            }
        })?,
        SimVerb::SnapshotGuest { name } => change(&|state| state.snapshot_guest(&root, name))?,
        &SimVerb::LoadGuest {
            ref name,
            percent,
            framebuffer_mib,
            unlicensed,
        } => change(&|state| {
            state.set_guest_workload(
                name,
                SimWorkload {
                    percent,
                    framebuffer_mib,
                    licensed: !unlicensed,
                },
            )
        })?,
        SimVerb::StopGuest { name } => change(&|state| state.stop_guest(&root, name))?,
        SimVerb::DeleteGuest { name } => change(&|state| state.delete_guest(&root, name))?,
        SimVerb::StartProcess(options) => change(&|state| start_process(state, options))?,
        &SimVerb::StartContainer {
            ref name,
            ref device,
            memory_mib,
            percent,
            bypass,
        } => {
            let work = memory_mib.map(|framebuffer_mib| SimWorkload {
                percent,
                framebuffer_mib,
                licensed: true,
            });
            change(&|state| state.start_container(&root, name, device, work, bypass))?
        }
        SimVerb::StopProcess { name } => change(&|state| {
            if state.stop_processes(|process| process.name == *name && process.guest.is_none()) {
                return Ok(());
            }
            Err(Problem::invalid(
                ProblemCode::Sim,
                format!("there is no process {name}"),
                "use the name given to start-process or start-container",
            ))
        })?,
        SimVerb::Reboot => SimHost::open(dir)?.reboot()?,
        SimVerb::StepClock { time, back } => {
            SimHost::open(dir)?.change(|state| state.step_clock(*time, *back))?
        }
        SimVerb::ReloadDriver => change(&SimState::reload_driver)?,
        SimVerb::Refit {
            address,
            model,
            move_to,
        } => SimHost::open(dir)?.replace_card(*address, model.as_deref(), *move_to)?,
        SimVerb::Fault { fault } => change(&|state| fault::inject(state, &root, fault))?,
        SimVerb::Read { path } => {
            let sim = SimHost::open(dir)?;
            let listing = || {
                sim.list(path)
                    .map(|names| names.into_iter().map(|name| name + "\n").collect())
            };
            let text = sim
                .read_link(path)
                .map(|target| target + "\n")
                .or_else(|_| listing())
                .or_else(|_| sim.read(path));
            let text = text.map_err(|error| refused(path, error))?;
            return Ok(VerbOutput::success(json!({"text": text}), text));
        }
        SimVerb::Write { path, value } => SimHost::open(dir)?
            .write(path, &format!("{value}\n"))
            .map_err(|error| refused(path, error))?,
        SimVerb::Log => {
            let (log, harm) =
                SimHost::open(dir)?.view(|state| (state.log.clone(), state.harm.clone()));
            let lines = log
                .iter()
                .cloned()
                .chain(harm.iter().map(|line| format!("HARM: {line}")));
            return Ok(VerbOutput::success(
                json!({"changes": log, "harm": harm}),
                lines.map(|line| escape_controls(&line) + "\n").collect(),
            ));
        }
    }
    Ok(VerbOutput::done())
}

/// Returns the id of the MIG instance that starts at the slice, if a slice is given.
fn instance_at(
    state: &SimState,
    gpu: Option<PciAddress>,
    slice: Option<u32>,
) -> Result<Option<u32>, Problem> {
    let Some(slice) = slice else {
        return Ok(None);
    };
    if let Some(gpu) = gpu.and_then(|gpu| state.gpus.get(&gpu))
        && let Some(instance) = gpu
            .instances
            .iter()
            .find(|instance| instance.start == slice)
    {
        return Ok(Some(instance.id));
    }
    Err(Problem::invalid(
        ProblemCode::Sim,
        format!("no MIG instance starts at slice {slice}"),
        "`vgpuctl status --json` lists them",
    ))
}

fn start_process(state: &mut SimState, options: &SimProcessOptions) -> Result<(), Problem> {
    let instance = instance_at(state, options.gpu, options.slice)?;
    state.start_process(SimProcess {
        name: options.name.clone(),
        holds: options.device.into_iter().collect(),
        closed_group: options.closed_group,
        client_of: options.gpu,
        renders_on: options.renders_on,
        cuda: options.cuda,
        instance,
        unit: options.unit.clone(),
        ..SimProcess::default()
    })
}

pub fn snapshot(context: &VerbContext, dir: &Path) -> Result<VerbOutput, Problem> {
    let (_, report) = context.observe();
    let gpus: Vec<_> = report
        .gpus
        .iter()
        .filter_map(|gpu_report| gpu_report.observed.gpu.clone())
        .collect();
    let mut problems = vgpuctl_sim::snapshot(&context.host, &gpus, &report.observed.usage, dir)?;
    let gaps = [
        ProblemCode::GpuHung,
        ProblemCode::NvmlUnavailable,
        ProblemCode::NeedsRoot,
        ProblemCode::DriverBusy,
        ProblemCode::DomainsUnreadable,
        ProblemCode::ClaimSourceMissing,
        ProblemCode::ReadFailed,
    ];
    problems.extend(
        report
            .all_problems()
            .filter(|problem| gaps.contains(&problem.code))
            .map(|problem| problem.clone().with_kind(ProblemKind::Warning)),
    );
    let text = format!(
        "Captured {}. Use the copy with `vgpuctl --sim {}`.\n",
        plural(gpus.len(), "GPU"),
        dir.display()
    );
    Ok(VerbOutput::new(
        json!({"gpus": gpus.iter().map(|gpu| gpu.address).collect::<Vec<_>>()}),
        text,
        problems,
    ))
}
