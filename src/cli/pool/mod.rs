//! The `pool` verb, and the pools' part of `status` and `top`. These verbs and their siblings are clients of the daemon.

mod partition;
mod request;
mod share;
mod size;
mod template;

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use vgpuctl_agent::database::Database;
use vgpuctl_api::client::{self, Method, require_daemon};
use vgpuctl_api::pool::{DeviceResource, PoolGpu, PoolGpuList, PoolList, PoolSummary};
use vgpuctl_api::request::RequestList;
use vgpuctl_api::share::{ShareList, ShareResource};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    DeviceRef, ObjectName, Problem, ProblemCode, ProblemKind, comma_separated, plural, short_name,
};
use vgpuctl_core::paths::HostRoot;

use super::output::{BOLD, DIM, RED, VerbOutput, format_problem, gpu_heading, paint, table};
use vgpuctl_core::model::format_memory;

pub use partition::PartitionVerb;
pub use request::RequestVerb;
pub use share::{ShareVerb, cap_memory, xgpu_smi};
pub use template::TemplateVerb;

type VerbResult = Result<VerbOutput, Vec<Problem>>;

/// `status` shows so many requests. `request list` has the rest.
const REQUESTS_IN_STATUS: usize = 10;

#[derive(Subcommand)]
pub enum PoolVerb {
    /// List the pools, with how full each is and its queue
    List,
    /// List the GPUs of your pools, with what is free on each, your devices, and those in quarantine
    Devices {
        /// Only this pool
        #[arg(long)]
        pool: Option<ObjectName>,
    },
    /// Hand out again what has been put in quarantine
    Unquarantine {
        /// A device, or a GPU for all on it
        #[arg(value_name = "UUID|ADDRESS")]
        device: DeviceRef,
    },
}

/// Which devices are wanted.
#[derive(Args)]
pub struct PoolDeviceOptions {
    /// [default: the first of yours that has room]
    #[arg(long)]
    pool: Option<ObjectName>,
    /// How many devices [default: 1]
    #[arg(long, value_name = "N")]
    size: Option<u32>,
    /// Their vGPU type [default: the smallest with --memory, or else the largest]
    #[arg(long = "type", value_name = "TYPE")]
    type_name: Option<String>,
    /// At least so much for each, such as 20GB; a bare number is GB
    #[arg(long, value_name = "SIZE", value_parser = size::parse_gigabytes)]
    memory: Option<u32>,
    /// Words of the card's name, such as A100
    #[arg(long)]
    model: Option<String>,
}

impl PoolDeviceOptions {
    fn add_to(&self, mut fields: Value) -> Value {
        fields["pool"] = json!(self.pool);
        fields["size"] = json!(self.size);
        fields["type"] = json!(self.type_name);
        fields["memory_gb"] = json!(self.memory);
        fields["model"] = json!(self.model);
        fields
    }
}

fn pool_query(pool: Option<ObjectName>) -> String {
    pool.map(|name| format!("pool={name}")).unwrap_or_default()
}

fn table_or(if_empty: &str, header: &[&str], rows: &[Vec<String>]) -> String {
    if rows.is_empty() {
        format!("{if_empty}\n")
    } else {
        table("", header, rows)
    }
}

fn device_table(devices: &[DeviceResource]) -> String {
    let row = |device: &DeviceResource| {
        let state = if device.exists {
            device.kind.name()
        } else {
            "absent"
        };
        let guests = comma_separated(&device.guests);
        let host = device.host.as_ref().map(ToString::to_string);
        let cells = [
            device.gpu.to_string(),
            device.type_name.clone(),
            device.id(),
            state.to_owned(),
            guests,
        ];
        host.into_iter().chain(cells).collect()
    };
    let header = ["HOST", "GPU", "TYPE", "DEVICE", "USE", "GUEST"];
    let has_hosts = devices.iter().any(|device| device.host.is_some());
    table(
        "  ",
        if has_hosts { &header } else { &header[1..] },
        &devices.iter().map(row).collect::<Vec<_>>(),
    )
}

impl PoolVerb {
    pub fn run(self, root: &HostRoot) -> VerbResult {
        Ok(match self {
            Self::List => {
                let list: PoolList = require_daemon(client::get(root, "/v1/pools"))?;
                let problems = list
                    .problems
                    .iter()
                    .map(|problem| format_problem(problem, ""));
                let lines: String = list.pools.iter().map(summary).chain(problems).collect();
                VerbOutput::success(
                    json!(list),
                    if lines.is_empty() {
                        "There is no pool on this host.\n".into()
                    } else {
                        lines
                    },
                )
            }
            Self::Devices { pool } => {
                let attributes: PoolGpuList = require_daemon(client::get(
                    root,
                    &format!("/v1/devices?{}", pool_query(pool)),
                ))?;
                let text = attributes
                    .entries
                    .iter()
                    .map(gpu_text)
                    .collect::<Vec<_>>()
                    .join("\n");
                VerbOutput::success(
                    json!(attributes),
                    if text.is_empty() {
                        "No pool of yours has a GPU.\n".into()
                    } else {
                        text
                    },
                )
            }
            Self::Unquarantine { device } => {
                let reply = require_daemon(client::send(
                    root,
                    Method::DELETE,
                    &format!("/v1/quarantine/{device}"),
                    &(),
                ))?;
                VerbOutput::success(reply, format!("{device} is out of quarantine.\n"))
            }
        })
    }
}

fn summary(pool: &PoolSummary) -> String {
    let mut text = format!(
        "{}, {} of {} taken",
        plural(pool.gpus.len(), "GPU"),
        format_memory(pool.allocated_mib),
        format_memory(pool.memory_mib)
    );
    for (title, by_state) in [
        ("partitions", &pool.partitions),
        ("requests", &pool.requests),
    ] {
        let counts = comma_separated(
            by_state
                .iter()
                .filter(|(_, count)| **count > 0)
                .map(|(state, count)| format!("{count} {state}")),
        );
        if !counts.is_empty() {
            text += &format!("; {title}: {counts}");
        }
    }
    if pool.quarantined > 0 {
        text += &format!(
            "; {}",
            paint(RED, &format!("{} in quarantine", pool.quarantined))
        );
    }
    format!("{}  {text}\n", paint(BOLD, &format!("pool {}", pool.name)))
}

fn gpu_text(gpu: &PoolGpu) -> String {
    let node = gpu
        .numa_node
        .map(|node| format!(", NUMA node {node}"))
        .unwrap_or_default();
    let mut text = format!(
        "{}  {}\n",
        gpu_heading(gpu.pci_address, gpu.model.as_deref(), Some(gpu.state)),
        paint(DIM, &format!("(pool {}{node})", gpu.pool))
    );
    let rows = gpu.types.iter().map(|vgpu_type| {
        vec![
            short_name(&vgpu_type.type_name).to_owned(),
            format_memory(vgpu_type.memory_mib),
            vgpu_type.available.to_string(),
        ]
    });
    text += &table("  ", &["TYPE", "MEMORY", "FREE"], &rows.collect::<Vec<_>>());
    let partition_rows = gpu.devices.iter().flat_map(|(name, all)| {
        all.iter()
            .map(move |device| vec![name.clone(), device.type_name.clone(), device.id()])
    });
    text += &table(
        "  ",
        &["PARTITION", "TYPE", "DEVICE"],
        &partition_rows.collect::<Vec<_>>(),
    );
    for entry in &gpu.quarantined {
        let extent = if entry.closes_gpu {
            ", and with it the GPU,"
        } else {
            ""
        };
        let mut line = format!(
            "{}{extent} is in quarantine since {}",
            entry.uuid, entry.since
        );
        if let Some(cause) = &entry.cause {
            line += &format!(": {cause}");
        }
        text += &format!("  {}\n", paint(RED, &line));
    }
    text
}

/// The pools, with the shares and the first of the requests that the user may see.
#[derive(Clone, Default)]
pub struct PoolOverview {
    pub pools: Vec<PoolSummary>,
    pub shares: Vec<ShareResource>,
    pub text: String,
    /// These are what the daemon says of its pools, or why it says nothing.
    pub problems: Vec<Problem>,
}

impl PoolOverview {
    pub fn fetch(root: &HostRoot, config: &Config) -> Self {
        if config.pools.is_empty() {
            Self::default()
        } else {
            Self::from_daemon(root)
        }
    }

    pub fn from_daemon(root: &HostRoot) -> Self {
        let fetch = || {
            let PoolList { pools, problems } = require_daemon(client::get(root, "/v1/pools"))?;
            let RequestList { requests } = require_daemon(client::get(
                root,
                &format!("/v1/requests?limit={REQUESTS_IN_STATUS}"),
            ))?;
            let ShareList { shares } = require_daemon(client::get(root, "/v1/shares"))?;
            let with_requests = |pool: &PoolSummary| {
                let rows: Vec<_> = requests
                    .iter()
                    .filter(|request| request.pool == pool.name)
                    .map(request::row)
                    .collect();
                format!(
                    "\n{}{}{}",
                    summary(pool),
                    share::list(shares.iter().filter(|share| share.pool == pool.name), "  "),
                    table("  ", &request::HEADER, &rows)
                )
            };
            let text = pools
                .iter()
                .map(with_requests)
                .chain(problems.iter().map(|problem| format_problem(problem, "")))
                .collect();
            Ok(Self {
                text,
                pools,
                shares,
                problems,
            })
        };
        let from_failure = |problems: Vec<Problem>| {
            let explain = |problem: Problem| {
                // None of these codes says that anything is wrong with the pools.
                let is_harmless = matches!(
                    problem.code,
                    ProblemCode::DaemonAbsent
                        | ProblemCode::Starting
                        | ProblemCode::ClusterUnavailable
                        | ProblemCode::Forbidden
                        | ProblemCode::NeedsRoot
                );
                let kind = if is_harmless {
                    ProblemKind::Warning
                } else {
                    ProblemKind::Failed
                };
                Problem {
                    message: format!("the pools cannot be shown: {problem}"),
                    kind,
                    ..problem
                }
            };
            let problems: Vec<Problem> = problems.into_iter().take(1).map(explain).collect();
            let text = problems
                .iter()
                .map(|problem| format!("\n{}", format_problem(problem, "")))
                .collect();
            Self {
                text,
                problems,
                ..Self::default()
            }
        };
        fetch().unwrap_or_else(from_failure)
    }
}

/// Reads the databases whole, which only root can, and reports their damage.
pub fn database_damage(root: &HostRoot, config: &Config) -> Vec<Problem> {
    if !config.pools.is_empty() {
        return vgpuctl_agent::pool::check_stored_state(root);
    }
    let history = Database::of_history(root);
    match history.check() {
        Err(error) if error.is_damage() => vec![history.problem(&error)],
        _ => Vec::new(),
    }
}
