//! `partition`.

use clap::Subcommand;
use serde_json::json;
use vgpuctl_api::client::{self, Method, served};
use vgpuctl_core::model::{Name, Problem, ProblemCode, listed, short_name};
use vgpuctl_core::paths::Root;

use super::{Outcome, Wanted, device_table, of_pool, table_or};
use crate::cli::output::{BOLD, GREEN, RED, VerbOutput, YELLOW, brief, paint, plain, say};
use crate::compat::vipu::partition::{
    OperationState, PartitionConfig, PartitionList, PartitionResource, ReadyState,
};

#[derive(Subcommand)]
pub enum PartitionVerb {
    /// List your partitions
    List {
        /// Only those of this pool
        #[arg(long)]
        pool: Option<Name>,
    },
    /// Cut devices from a pool, all or none
    Create {
        name: Name,
        #[command(flatten)]
        wanted: Wanted,
        /// A device on this GPU or VF, of TYPE or else of --type; may be repeated
        #[arg(long = "device", value_name = "ADDRESS[=TYPE]", conflicts_with_all = ["memory", "model"])]
        devices: Vec<String>,
        /// Divide the devices into so many equal groups, each with its own config
        #[arg(long, value_name = "N", default_value_t = 1)]
        groups: u32,
        /// Leave a device that fails as it is, until you reset it
        #[arg(long)]
        disable_auto_reset: bool,
        /// Replace elsewhere a device that cannot be reset, once no guest names it
        #[arg(long)]
        relocatable: bool,
    },
    /// Show a partition's states, devices and errors
    #[command(alias = "show")]
    Status { name: Name },
    /// Print the libvirt XML that gives its devices to a guest
    Config {
        name: Name,
        /// Only this group, counted from 0
        #[arg(long, value_name = "N")]
        group: Option<u8>,
    },
    /// Make its devices anew, under the same UUIDs; no guest may have them
    Reset {
        name: Name,
        /// Make it relocatable from now on
        #[arg(long)]
        relocatable: bool,
    },
    /// Give its devices back; no guest may have them
    Remove {
        name: Name,
        /// Forget it even if the driver fails, and put what is left in quarantine
        #[arg(long)]
        force: bool,
    },
}

fn route(name: &Name) -> String {
    format!("/v1/partitions/{name}")
}

impl PartitionVerb {
    pub fn run(self, root: &Root) -> Outcome {
        match self {
            Self::List { pool } => served(client::get(
                root,
                &format!("/v1/partitions?{}", of_pool(pool)),
            ))
            .map(list),
            Self::Create {
                name,
                wanted,
                devices,
                groups,
                disable_auto_reset,
                relocatable,
            } => {
                let requirements =
                    wanted.with(json!({"id": name, "devices": devices, "groups": groups}));
                let body = json!({"requirements": requirements, "disable_auto_reset": disable_auto_reset, "relocatable": relocatable});
                finished(
                    root,
                    served(client::create(
                        root,
                        Method::POST,
                        "/v1/partitions",
                        &body,
                        None,
                    ))?,
                )
                .map(|own| show(&own))
            }
            Self::Status { name } => served(client::get(root, &route(&name))).map(|own| show(&own)),
            Self::Config { name, group } => {
                let query = group.map(|id| format!("?group={id}")).unwrap_or_default();
                let config: PartitionConfig = served(client::get(
                    root,
                    &format!("{}/config{query}", route(&name)),
                ))?;
                let title = |id: u32| {
                    if config.groups.len() > 1 {
                        format!("<!-- group {id} -->\n")
                    } else {
                        String::new()
                    }
                };
                let text = config
                    .groups
                    .iter()
                    .map(|own| title(own.id) + &own.xml)
                    .collect();
                Ok(VerbOutput::new(json!(config), text, Vec::new()))
            }
            Self::Reset { name, relocatable } => {
                let begun = client::send(
                    root,
                    Method::POST,
                    &(route(&name) + "/reset"),
                    &json!({"relocatable": relocatable}),
                );
                finished(root, served(begun)?).map(|own| show(&own))
            }
            Self::Remove { name, force } => {
                finished(
                    root,
                    served(client::send(
                        root,
                        Method::DELETE,
                        &format!("{}?force={force}", route(&name)),
                        &(),
                    ))?,
                )
                .map(drop)
                .or_else(unless_gone)?;
                Ok(VerbOutput::new(
                    json!({"partition_id": name}),
                    format!("Partition {name} is removed.\n"),
                    Vec::new(),
                ))
            }
        }
    }
}

pub(super) fn unless_gone(problems: Vec<Problem>) -> Result<(), Vec<Problem>> {
    if problems
        .iter()
        .all(|problem| problem.code == ProblemCode::NotFound)
    {
        Ok(())
    } else {
        Err(problems)
    }
}

/// Waits for the operation in progress, and fails if that does.
pub(super) fn finished(
    root: &Root,
    begun: PartitionResource,
) -> Result<PartitionResource, Vec<Problem>> {
    let is_over = |own: &PartitionResource| {
        matches!(
            own.status.operation_state,
            OperationState::Idle | OperationState::Failed
        )
    };
    if !is_over(&begun) {
        say("waiting for the GPU; it goes on if this command ends");
    }
    let mut ended = client::poll(root, &route(&begun.status.partition_id), begun, is_over)?;
    if ended.status.problems.is_empty() {
        Ok(ended)
    } else {
        Err(std::mem::take(&mut ended.status.problems))
    }
}

fn state(own: &PartitionResource) -> String {
    let doing = Some(own.status.operation_state).filter(|state| *state != OperationState::Idle);
    own.status.ready_state.to_string()
        + &doing.map(|state| format!(", {state}")).unwrap_or_default()
}

fn show(own: &PartitionResource) -> VerbOutput {
    let status = &own.status;
    let style = match status.ready_state {
        ReadyState::Active => GREEN,
        ReadyState::Error => RED,
        ReadyState::Pending | ReadyState::Removed => YELLOW,
    };
    let title = paint(BOLD, status.partition_id.as_str());
    let mut text = format!(
        "{title}  {}  (pool {}, of {})\n",
        paint(style, &state(own)),
        own.pool,
        plain(&own.owner)
    );
    text += &device_table(&own.devices);
    if let Some(time) = &status.last_auto_reset_time {
        text += &format!(
            "  automatic resets: {} of {}, the last at {time}\n",
            status.auto_reset_retry_count, status.max_auto_reset_retries
        );
    }
    text.extend(status.problems.iter().map(|problem| brief(problem, "  ")));
    VerbOutput::new(json!(own), text, Vec::new())
}

fn list(all: PartitionList) -> VerbOutput {
    let row = |own: &PartitionResource| {
        let runs = own.devices.chunk_by(|a, b| a.type_id == b.type_id);
        let devices =
            listed(runs.map(|run| format!("{} × {}", run.len(), short_name(&run[0].type_name))));
        let guests: std::collections::BTreeSet<_> = own
            .devices
            .iter()
            .flat_map(|device| &device.guests)
            .map(|guest| &guest.name)
            .collect();
        vec![
            own.status.partition_id.to_string(),
            own.pool.to_string(),
            own.owner.clone(),
            state(own),
            devices,
            listed(guests),
        ]
    };
    let rows: Vec<_> = all.partitions.iter().map(row).collect();
    VerbOutput::new(
        json!(all),
        table_or(
            "You have no partition.",
            &["PARTITION", "POOL", "OWNER", "STATE", "DEVICES", "GUESTS"],
            &rows,
        ),
        Vec::new(),
    )
}
