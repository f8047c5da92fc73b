//! The verbs and options of the command line. Their doc comments are the help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use vgpuctl_core::config::{NovaRelease, NovaSettings};
use vgpuctl_core::model::{DeviceRef, HostName, PciAddress, WallTime};

use super::claims::ClaimsVerb;
use super::cluster::ClusterVerb;
use super::job::JobVerb;
use super::pool::{PartitionVerb, PoolVerb, RequestVerb, ShareVerb, TemplateVerb};
use super::proxmox::ProxmoxVerb;
use super::sim::SimVerb;
use super::slurm::SlurmVerb;
use super::state::StateBackupVerb;
use super::times::parse_past;
use super::usage::UsageOptions;
use super::wait::TimeoutOption;

const EXIT_STATUS: &str = "Exit status: 0 done, 1 something failed, 2 bad usage or config, 3 blocked by a guest, \
                           4 differences found (--check, nova check, proxmox check). With several, the lowest that is not 0.";

/// Keeps a host's GPUs partitioned into vGPUs and MIG instances as a TOML file says
#[derive(Parser)]
#[command(name = "vgpuctl", version, after_help = EXIT_STATUS)]
pub struct Cli {
    /// Read this file or directory instead of /etc/vgpuctl; `-` is standard input
    #[arg(long, global = true, value_name = "PATH")]
    pub config: Option<PathBuf>,
    /// Print one JSON document, on failure too
    #[arg(long, global = true)]
    pub json: bool,
    /// Run against the simulated host kept in DIR
    #[arg(long, global = true, value_name = "DIR")]
    pub sim: Option<PathBuf>,
    /// Put DIR in front of every host path, NVML's and sriov-manage's too
    #[arg(long, global = true, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Have this host of the cluster answer
    #[arg(long, global = true, value_name = "NAME")]
    pub host: Option<HostName>,
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Print a commented config for this host
    Init,
    /// Show each GPU: its state, its slices or framebuffer, its vGPUs and their guests
    Status {
        /// Exit with a status other than 0 unless every GPU is as it should be
        #[arg(long)]
        check: bool,
        /// Only this GPU; may be repeated
        #[arg(long = "gpu", value_name = "ADDRESS")]
        gpus: Vec<PciAddress>,
    },
    /// Watch the GPUs, their guests and their load
    Top {
        /// The time between two updates
        #[arg(long, default_value = "2s", value_name = "TIME", value_parser = parse_interval)]
        interval: Duration,
    },
    /// List what each GPU offers, and how many still fit
    Types {
        /// Only this GPU
        address: Option<PciAddress>,
    },
    /// Check the config against the host
    Validate {
        /// Check only what needs no host
        #[arg(long)]
        offline: bool,
    },
    /// Show the steps that `apply` would take, and what blocks them
    Plan {
        /// Exit with 4 if there are any
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        scope: GpuSelectionOptions,
    },
    /// Bring the GPUs to what the config says
    Apply {
        #[command(flatten)]
        scope: GpuSelectionOptions,
    },
    /// Tear an idle GPU down, VFs too, reset it if it has failed, and build the same layout again
    Reset {
        address: PciAddress,
        /// Go ahead though guests that are shut off name its devices
        #[arg(long)]
        ignore_stopped_guests: bool,
        /// You have reset the GPU yourself: only restore its layout, and end its faults
        #[arg(long, conflicts_with = "ignore_stopped_guests")]
        done: bool,
    },
    /// Try what the simulator assumes on an idle GPU, put the GPU back, and write a bundle of the results
    Selftest {
        address: PciAddress,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
        /// A new directory for the bundle; by default selftest-ADDRESS
        #[arg(long, value_name = "DIR")]
        bundle: Option<PathBuf>,
    },
    /// Forget a GPU, so that it is no longer kept at any layout
    Unmanage {
        address: PciAddress,
        /// First remove its vGPUs, MIG instances and VFs
        #[arg(long)]
        remove_devices: bool,
        /// Remove them though guests that are shut off name them
        #[arg(long, requires = "remove_devices")]
        ignore_stopped_guests: bool,
    },
    /// Have the daemon partition GPUs that the config does not select, as its API does
    Job {
        #[command(subcommand)]
        verb: JobVerb,
    },
    /// Show the pools, whose devices are created on demand
    Pool {
        #[command(subcommand)]
        verb: PoolVerb,
    },
    /// Take devices from a pool, until you give them back
    Partition {
        #[command(subcommand)]
        verb: PartitionVerb,
    },
    /// Queue for devices from a pool, to hold them for a time
    Request {
        #[command(subcommand)]
        verb: RequestVerb,
    },
    /// Save requests under a name
    Template {
        #[command(subcommand)]
        verb: TemplateVerb,
    },
    /// Give containers a part of a GPU
    Share {
        #[command(subcommand)]
        verb: ShareVerb,
    },
    /// Show each container's use of its GPU beside its allocation
    XgpuSmi,
    /// Show all hosts of the cluster, partition their GPUs, or print what its store needs
    Cluster {
        #[command(subcommand)]
        verb: ClusterVerb,
    },
    /// List who changed what, when and why, the newest first
    History {
        /// Only this GPU
        #[arg(long, value_name = "ADDRESS")]
        gpu: Option<PciAddress>,
        /// Only from this time on, such as 2h (ago) or 2027-01-01
        #[arg(long, value_name = "TIME", value_parser = parse_past, allow_hyphen_values = true)]
        since: Option<WallTime>,
        /// At most so many [default: 20, or with --since all]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(vgpuctl_agent::history::MAX_KEPT_ENTRIES)))]
        limit: Option<u32>,
    },
    /// Show who has held how many devices, for how long and at what load
    Usage(UsageOptions),
    /// Serve the web console on loopback with your own rights, and print a link that works once
    Console {
        /// Listen on this port, as for a tunnel through SSH [default: any free one]
        #[arg(long, default_value_t = 0, hide_default_value = true)]
        port: u16,
    },
    /// List the resource providers that Nova will report
    Inventory {
        #[command(flatten)]
        planned: PlannedFlag,
        #[command(flatten)]
        nova: NovaOptions,
    },
    /// Generate and check Nova's side of the set-up
    Nova {
        #[command(subcommand)]
        verb: NovaVerb,
        #[command(flatten)]
        nova: NovaOptions,
    },
    /// Generate and check Proxmox VE's side of the set-up
    Proxmox {
        #[command(subcommand)]
        verb: ProxmoxVerb,
    },
    /// Generate Slurm's side of the set-up
    Slurm {
        #[command(subcommand)]
        verb: SlurmVerb,
    },
    /// Print the libvirt XML that gives a vGPU to a guest
    Hostdev {
        /// The mdev, its VF, or a GPU that is passed through
        #[arg(value_name = "UUID|ADDRESS")]
        device: DeviceRef,
    },
    /// Show which guests name which devices, and where
    Claims {
        #[command(subcommand)]
        verb: ClaimsVerb,
    },
    /// Back up what vgpuctl stores, or restore it
    State {
        #[command(subcommand)]
        verb: StateBackupVerb,
    },
    /// Withdraw a VF or a GPU from Nova, the pools and Kubernetes; its guests stay
    Cordon {
        address: PciAddress,
    },
    /// Cordon a GPU, and name all that must leave it, each with the command that moves it
    #[command(mut_arg("timeout", |timeout| timeout.requires("wait")))]
    Drain {
        address: PciAddress,
        /// Return only once all have left
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        timeout: TimeoutOption,
    },
    /// Offer a cordoned VF or GPU again
    Uncordon {
        address: PciAddress,
    },
    /// Check the firmware, the driver and the programs around them
    Doctor,
    /// Print a config for another tool's settings, or for the host as it is
    Import {
        #[command(subcommand)]
        from: ImportVerb,
    },
    /// Show how vgpuctl would take this host over from the tools that set its GPUs up
    Adopt(AdoptOptions),
    /// Converge now and on SIGHUP, and repair drift in between
    Daemon,
    /// Change no GPU until `resume` or a reboot, as a driver upgrade needs
    Pause,
    /// End a pause, and have the daemon restore the GPUs
    Resume,
    Mdevctl(vgpuctl_mdevctl::MdevctlArgs),
    /// Capture this host as a simulated one
    Snapshot {
        /// A new directory, for use with --sim
        dir: PathBuf,
    },
    /// Make and disturb the simulated host named by --sim
    Sim {
        #[command(subcommand)]
        verb: SimVerb,
    },
    /// Write man pages and shell completions under DIR, laid out as in /usr/share
    #[command(name = "__generate", hide = true)]
    Generate {
        dir: PathBuf,
        /// Those of `mdevctl` and `lsmdev` instead
        #[arg(long)]
        mdevctl: bool,
    },
    /// List what will not return at the next boot, for a package that is being removed
    #[command(name = "__farewell", hide = true)]
    Farewell,
    /// Set up only the GPUs that are to be passed through, before Fabric Manager starts
    #[command(name = "__pass-through", hide = true)]
    PassThrough,
    /// Cap a container's GPU memory, as the hook in a share's CDI file
    #[command(name = vgpuctl_agent::pool::shares::CAP_MEMORY_HOOK_VERB, hide = true)]
    CapMemory {
        gpu: PciAddress,
        mib: u32,
    },
    /// End the watchdog's freezes, or one of them after its time
    #[command(name = crate::daemon::enforcement::THAW_VERB, hide = true)]
    Thaw {
        #[arg(requires = "milliseconds")]
        id: Option<uuid::Uuid>,
        milliseconds: Option<u32>,
    },
    /// Mount the xGPU tree, and serve it
    #[command(name = crate::daemon::xgpu_mount::MOUNT_VERB, hide = true)]
    MountXgpu {
        #[arg(long)]
        until_input_ends: bool,
    },
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let seconds = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let interval = seconds.or_else(|| humantime::parse_duration(text).ok());
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    interval
        .filter(|interval| allowed.contains(interval))
        .ok_or_else(|| "write a time from 100ms to 1h".to_owned())
}

#[derive(Subcommand)]
pub enum ImportVerb {
    /// The variables of the stackhpc.linux.vgpu role
    Ansible {
        /// A group_vars or host_vars file; `-` is standard input
        file: PathBuf,
    },
    /// A config file of nvidia-mig-parted, bare or in a ConfigMap or Helm values
    MigParted(ImportNamedConfigArgs),
    /// A config file of NVIDIA's vgpu-device-manager, bare or in a ConfigMap or Helm values
    VgpuDeviceManager(ImportNamedConfigArgs),
    /// The devices that exist, and the mdevctl definitions
    Host,
}

#[derive(Args)]
pub struct ImportNamedConfigArgs {
    /// `-` is standard input
    pub file: PathBuf,
    /// Which of its configs [default: the only one, or the one that nvidia-mig-manager applies]
    #[arg(long)]
    pub name: Option<String>,
}

#[derive(Args)]
pub struct AdoptOptions {
    /// Do it
    #[arg(long)]
    pub yes: bool,
    /// Hand the host back to its earlier owners, at once
    #[arg(long)]
    pub undo: bool,
    /// Keep the resource classes that this file gives the vGPUs; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "undo")]
    pub nova_conf: Vec<PathBuf>,
    /// Nova's release, such as 28 or 2024.1
    #[arg(long, value_name = "RELEASE", conflicts_with = "undo")]
    pub nova_release: Option<NovaRelease>,
}

#[derive(Subcommand)]
pub enum NovaVerb {
    /// Print the part of nova.conf for this host's vGPUs
    Config {
        #[command(flatten)]
        planned: PlannedFlag,
        /// Print what the API, scheduler and conductor hosts need instead
        #[arg(long)]
        controller: bool,
    },
    /// Print a provider.yaml with traits for each vGPU's type, model and MIG profile
    ProviderConfig {
        #[command(flatten)]
        planned: PlannedFlag,
    },
    /// Print a flavor for each type of vGPU
    Flavors {
        #[command(flatten)]
        planned: PlannedFlag,
        #[arg(long, value_enum, default_value_t)]
        format: FlavorFormat,
    },
    /// Compare the host with nova.conf and, given credentials, with Placement; exit with 4 if they differ
    Check(NovaCheckOptions),
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum FlavorFormat {
    /// Commands for a shell
    #[default]
    Openstack,
    /// Variables for the openstack.cloud.compute_flavor module
    Ansible,
}

#[derive(Args)]
pub struct NovaCheckOptions {
    /// Read this instead of the files that nova-compute reads; may be repeated
    #[arg(long, value_name = "FILE")]
    pub nova_conf: Vec<PathBuf>,
    /// Likewise for the *.conf in a directory, after those files; may be repeated
    #[arg(long, value_name = "DIR")]
    pub nova_conf_dir: Vec<PathBuf>,
    /// The entry of clouds.yaml [default: OS_CLOUD, the OS_* variables, or the only entry]
    #[arg(long, value_name = "NAME")]
    pub os_cloud: Option<String>,
}

#[derive(Args)]
pub struct PlannedFlag {
    /// For the layout that the config asks for, not for the vGPUs that exist
    #[arg(long)]
    pub planned: bool,
}

#[derive(Args, Default)]
pub struct GpuSelectionOptions {
    /// Only this GPU; may be repeated
    #[arg(long = "gpu", value_name = "ADDRESS")]
    pub gpus: Vec<PciAddress>,
    /// On the GPUs named by --gpu, take devices that only guests that are shut off name
    #[arg(long, requires = "gpus")]
    pub ignore_stopped_guests: bool,
}

#[derive(Args)]
pub struct NovaOptions {
    /// The hypervisor's name in Nova [default: `node` in [nova], or else the host name]
    #[arg(long, global = true, value_name = "NAME", value_parser = NovaSettings::parse_node)]
    pub node: Option<String>,
    /// Such as 28 or 2024.1 [default: `release` in [nova], or else any]
    #[arg(long, global = true, value_name = "RELEASE")]
    pub nova_release: Option<NovaRelease>,
}
