//! `pool`, and the pools' part of `status` and `top`. These verbs and their siblings are clients of the daemon.

mod partition;
mod request;
mod share;
mod size;
mod template;

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use vgpuctl_agent::database::{Database, DatabaseError};
use vgpuctl_api::client::{self, Method, served};
use vgpuctl_api::pool::{DeviceAttributes, DeviceResource, PoolGpu, PoolList, PoolResource};
use vgpuctl_api::request::{RequestList, RequestResource};
use vgpuctl_api::share::{ShareList, ShareResource};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    DeviceRef, Name, Problem, ProblemCode, ProblemKind, listed, plural, short_name,
};
use vgpuctl_core::paths::Root;

use super::output::{BOLD, DIM, RED, VerbOutput, brief, gibibytes, heading, paint, table};

pub use partition::PartitionVerb;
pub use request::RequestVerb;
pub use share::{ShareVerb, cap_memory};
pub use template::TemplateVerb;

type Outcome = Result<VerbOutput, Vec<Problem>>;

/// `request list` has the rest.
const REQUESTS_IN_STATUS: usize = 10;

#[derive(Subcommand)]
pub enum PoolVerb {
    /// List the pools, with how full each is and its queue
    List,
    /// List the GPUs of your pools, with what is free on each, your devices, and those in quarantine
    Devices {
        /// Only this pool
        #[arg(long)]
        pool: Option<Name>,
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
pub struct Wanted {
    /// [default: the first of yours that has room]
    #[arg(long)]
    pool: Option<Name>,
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

impl Wanted {
    fn with(&self, mut fields: Value) -> Value {
        let Self {
            pool,
            size,
            type_name,
            memory,
            model,
        } = self;
        for (key, value) in [
            ("pool", json!(pool)),
            ("size", json!(size)),
            ("type", json!(type_name)),
            ("memory_gb", json!(memory)),
            ("model", json!(model)),
        ] {
            fields[key] = value;
        }
        fields
    }
}

fn of_pool(pool: Option<Name>) -> String {
    pool.map(|name| format!("pool={name}")).unwrap_or_default()
}

fn table_or(none: &str, header: &[&str], rows: &[Vec<String>]) -> String {
    if rows.is_empty() {
        format!("{none}\n")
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
        let guests = listed(device.guests.iter().map(|guest| &guest.name));
        vec![
            device.gpu.to_string(),
            device.type_name.clone(),
            device.id(),
            state.to_owned(),
            guests,
        ]
    };
    table(
        "  ",
        &["GPU", "TYPE", "DEVICE", "USE", "GUEST"],
        &devices.iter().map(row).collect::<Vec<_>>(),
    )
}

impl PoolVerb {
    pub fn run(self, root: &Root) -> Outcome {
        Ok(match self {
            Self::List => {
                let list: PoolList = served(client::get(root, "/v1/pools"))?;
                let problems = list.problems.iter().map(|problem| brief(problem, ""));
                let lines: String = list.pools.iter().map(summary).chain(problems).collect();
                VerbOutput::new(
                    json!(list),
                    if lines.is_empty() {
                        "There is no pool on this host.\n".into()
                    } else {
                        lines
                    },
                    Vec::new(),
                )
            }
            Self::Devices { pool } => {
                let found: DeviceAttributes =
                    served(client::get(root, &format!("/v1/devices?{}", of_pool(pool))))?;
                let text = found
                    .entries
                    .iter()
                    .map(gpu_text)
                    .collect::<Vec<_>>()
                    .join("\n");
                VerbOutput::new(
                    json!(found),
                    if text.is_empty() {
                        "No pool of yours has a GPU.\n".into()
                    } else {
                        text
                    },
                    Vec::new(),
                )
            }
            Self::Unquarantine { device } => {
                let reply = served(client::send(
                    root,
                    Method::DELETE,
                    &format!("/v1/quarantine/{device}"),
                    &(),
                ))?;
                VerbOutput::new(
                    reply,
                    format!("{device} is out of quarantine.\n"),
                    Vec::new(),
                )
            }
        })
    }
}

fn summary(pool: &PoolResource) -> String {
    let counts = |of: &std::collections::BTreeMap<String, usize>| {
        listed(
            of.iter()
                .filter(|(_, count)| **count > 0)
                .map(|(state, count)| format!("{count} {state}")),
        )
    };
    let parts = [
        Some(format!(
            "{}, {} of {} taken",
            plural(pool.gpus.len(), "GPU"),
            gibibytes(pool.allocated_mib),
            gibibytes(pool.memory_mib)
        )),
        Some(counts(&pool.partitions))
            .filter(|text| !text.is_empty())
            .map(|text| format!("partitions: {text}")),
        Some(counts(&pool.requests))
            .filter(|text| !text.is_empty())
            .map(|text| format!("requests: {text}")),
        (pool.quarantined > 0).then(|| paint(RED, &format!("{} in quarantine", pool.quarantined))),
    ];
    format!(
        "{}  {}\n",
        paint(BOLD, &format!("pool {}", pool.name)),
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    )
}

fn gpu_text(gpu: &PoolGpu) -> String {
    let node = gpu
        .numa_node
        .map(|node| format!(", NUMA node {node}"))
        .unwrap_or_default();
    let mut text = format!(
        "{}  {}\n",
        heading(gpu.pci_address, gpu.model.as_deref(), Some(gpu.state)),
        paint(DIM, &format!("(pool {}{node})", gpu.pool))
    );
    let rows = gpu.types.iter().map(|kind| {
        vec![
            short_name(&kind.type_name).to_owned(),
            gibibytes(kind.memory_mib),
            kind.available.to_string(),
        ]
    });
    text += &table("  ", &["TYPE", "MEMORY", "FREE"], &rows.collect::<Vec<_>>());
    let own = gpu.devices.iter().flat_map(|(name, all)| {
        all.iter()
            .map(move |device| vec![name.clone(), device.type_name.clone(), device.id()])
    });
    text += &table(
        "  ",
        &["PARTITION", "TYPE", "DEVICE"],
        &own.collect::<Vec<_>>(),
    );
    for entry in &gpu.quarantined {
        let (extent, cause) = (
            if entry.closes_gpu {
                ", and with it the GPU,"
            } else {
                ""
            },
            entry.cause.as_ref().map(|cause| format!(": {cause}")),
        );
        text += &format!(
            "  {}\n",
            paint(
                RED,
                &format!(
                    "{}{extent} is in quarantine since {}{}",
                    entry.uuid,
                    entry.since,
                    cause.unwrap_or_default()
                )
            )
        );
    }
    text
}

/// The pools, with the shares and the first of the requests that the user may see.
#[derive(Clone, Default)]
pub struct Overview {
    pub pools: Vec<PoolResource>,
    pub shares: Vec<ShareResource>,
    pub text: String,
    /// These are what the daemon says of its pools, or why it says nothing.
    pub problems: Vec<Problem>,
}

impl Overview {
    pub fn fetch(root: &Root, config: &Config) -> Self {
        let fetch = || {
            let PoolList { pools, problems } = served(client::get(root, "/v1/pools"))?;
            let RequestList { requests } = served(client::get(
                root,
                &format!("/v1/requests?limit={REQUESTS_IN_STATUS}"),
            ))?;
            let ShareList { shares } = served(client::get(root, "/v1/shares"))?;
            let with_requests = |pool: &PoolResource| {
                let own: Vec<&RequestResource> = requests
                    .iter()
                    .filter(|request| request.pool == pool.name)
                    .collect();
                format!(
                    "\n{}{}{}",
                    summary(pool),
                    share::list(shares.iter().filter(|share| share.pool == pool.name), "  "),
                    table(
                        "  ",
                        &request::HEADER,
                        &own.into_iter().map(request::row).collect::<Vec<_>>()
                    )
                )
            };
            let text = pools
                .iter()
                .map(with_requests)
                .chain(problems.iter().map(|own| brief(own, "")))
                .collect();
            Ok(Self {
                text,
                pools,
                shares,
                problems,
            })
        };
        let unknown = |problems: Vec<Problem>| {
            let doubt = |problem: Problem| {
                // Neither says that anything is wrong with the pools.
                let is_harmless = matches!(
                    problem.code,
                    ProblemCode::DaemonAbsent
                        | ProblemCode::Starting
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
            let problems: Vec<Problem> = problems.into_iter().take(1).map(doubt).collect();
            let text = problems
                .iter()
                .map(|problem| format!("\n{}", brief(problem, "")))
                .collect();
            Self {
                text,
                problems,
                ..Self::default()
            }
        };
        if config.pools.is_empty() {
            Self::default()
        } else {
            fetch().unwrap_or_else(unknown)
        }
    }
}

/// Reads the databases whole, which only root can, and reports their damage.
pub fn database_damage(root: &Root, config: &Config) -> Vec<Problem> {
    if !config.pools.is_empty() {
        return vgpuctl_agent::pool::examine(root);
    }
    let history = Database::of_history(root);
    history
        .check()
        .err()
        .filter(DatabaseError::is_damage)
        .map(|failure| history.problem(&failure))
        .into_iter()
        .collect()
}
