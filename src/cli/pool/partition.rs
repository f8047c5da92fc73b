//! The `partition` verb.

use clap::Subcommand;
use serde_json::json;
use vgpuctl_api::client::{self, Method, require_daemon};
use vgpuctl_core::model::{ObjectName, Problem, ProblemCode, comma_separated, short_name};
use vgpuctl_core::paths::HostRoot;

use super::{PoolDeviceOptions, VerbResult, device_table, pool_query, table_or};
use crate::cli::output::{
    BOLD, GREEN, RED, VerbOutput, YELLOW, escape_controls, format_problem, paint, print_note,
};
use crate::compat::vipu::partition::{
    PartitionConfig, PartitionList, PartitionOperationState, PartitionReadyState, PartitionResource,
};

#[derive(Subcommand)]
pub enum PartitionVerb {
    /// List your partitions
    List {
        /// Only those of this pool
        #[arg(long)]
        pool: Option<ObjectName>,
    },
    /// Cut devices from a pool, all or none
    Create {
        name: ObjectName,
        #[command(flatten)]
        wanted: PoolDeviceOptions,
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
    Status { name: ObjectName },
    /// Print the libvirt XML that gives its devices to a guest
    Config {
        name: ObjectName,
        /// Only this group, counted from 0
        #[arg(long, value_name = "N")]
        group: Option<u8>,
    },
    /// Make its devices anew, under the same UUIDs; no guest may have them
    Reset {
        name: ObjectName,
        /// Make it relocatable from now on
        #[arg(long)]
        relocatable: bool,
    },
    /// Give its devices back; no guest may have them
    Remove {
        name: ObjectName,
        /// Forget it even if the driver fails, and put what is left in quarantine
        #[arg(long)]
        force: bool,
    },
}

fn route(name: &ObjectName) -> String {
    format!("/v1/partitions/{name}")
}

impl PartitionVerb {
    pub fn run(self, root: &HostRoot) -> VerbResult {
        match self {
            Self::List { pool } => require_daemon(client::get(
                root,
                &format!("/v1/partitions?{}", pool_query(pool)),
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
                    wanted.add_to(json!({"id": name, "devices": devices, "groups": groups}));
                let body = json!({"requirements": requirements, "disable_auto_reset": disable_auto_reset, "relocatable": relocatable});
                wait_for_operation(
                    root,
                    require_daemon(client::create(
                        root,
                        Method::POST,
                        "/v1/partitions",
                        &body,
                        None,
                    ))?,
                )
                .map(|partition| show(&partition))
            }
            Self::Status { name } => {
                require_daemon(client::get(root, &route(&name))).map(|partition| show(&partition))
            }
            Self::Config { name, group } => {
                let query = group.map(|id| format!("?group={id}")).unwrap_or_default();
                let config: PartitionConfig = require_daemon(client::get(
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
                    .map(|group| title(group.id) + &group.xml)
                    .collect();
                Ok(VerbOutput::success(json!(config), text))
            }
            Self::Reset { name, relocatable } => {
                let begun = client::send(
                    root,
                    Method::POST,
                    &(route(&name) + "/reset"),
                    &json!({"relocatable": relocatable}),
                );
                wait_for_operation(root, require_daemon(begun)?).map(|partition| show(&partition))
            }
            Self::Remove { name, force } => {
                wait_for_operation(
                    root,
                    require_daemon(client::send(
                        root,
                        Method::DELETE,
                        &format!("{}?force={force}", route(&name)),
                        &(),
                    ))?,
                )
                .map(drop)
                .or_else(ignore_not_found)?;
                Ok(VerbOutput::success(
                    json!({"partition_id": name}),
                    format!("Partition {name} is removed.\n"),
                ))
            }
        }
    }
}

pub(super) fn ignore_not_found(problems: Vec<Problem>) -> Result<(), Vec<Problem>> {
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
pub(super) fn wait_for_operation(
    root: &HostRoot,
    begun: PartitionResource,
) -> Result<PartitionResource, Vec<Problem>> {
    let is_over = |partition: &PartitionResource| {
        matches!(
            partition.status.operation_state,
            PartitionOperationState::Idle | PartitionOperationState::Failed
        )
    };
    if !is_over(&begun) {
        print_note("waiting for the GPU; it goes on if this command ends");
    }
    let ended = client::poll(root, &route(&begun.status.partition_id), begun, is_over)?;
    if ended.status.problems.is_empty() {
        Ok(ended)
    } else {
        Err(ended.status.problems)
    }
}

fn state_text(partition: &PartitionResource) -> String {
    let ready_state = partition.status.ready_state;
    match partition.status.operation_state {
        PartitionOperationState::Idle => ready_state.to_string(),
        operation => format!("{ready_state}, {operation}"),
    }
}

fn show(partition: &PartitionResource) -> VerbOutput {
    let status = &partition.status;
    let style = match status.ready_state {
        PartitionReadyState::Active => GREEN,
        PartitionReadyState::Error => RED,
        PartitionReadyState::Pending | PartitionReadyState::Removed => YELLOW,
    };
    let title = paint(BOLD, status.partition_id.as_str());
    let mut text = format!(
        "{title}  {}  (pool {}, of {})\n",
        paint(style, &state_text(partition)),
        partition.pool,
        escape_controls(&partition.owner)
    );
    text += &device_table(&partition.devices);
    if let Some(time) = &status.last_auto_reset_time {
        text += &format!(
            "  automatic resets: {} of {}, the last at {time}\n",
            status.auto_reset_retry_count, status.max_auto_reset_retries
        );
    }
    text.extend(
        status
            .problems
            .iter()
            .map(|problem| format_problem(problem, "  ")),
    );
    VerbOutput::success(json!(partition), text)
}

fn list(all: PartitionList) -> VerbOutput {
    let row = |partition: &PartitionResource| {
        let runs = partition.devices.chunk_by(|a, b| a.type_id == b.type_id);
        let devices = comma_separated(
            runs.map(|run| format!("{} × {}", run.len(), short_name(&run[0].type_name))),
        );
        let guests: std::collections::BTreeSet<_> = partition
            .devices
            .iter()
            .flat_map(|device| &device.guests)
            .map(|guest| &guest.name)
            .collect();
        vec![
            partition.status.partition_id.to_string(),
            partition.pool.to_string(),
            partition.owner.clone(),
            state_text(partition),
            devices,
            comma_separated(guests),
        ]
    };
    let rows: Vec<_> = all.partitions.iter().map(row).collect();
    VerbOutput::success(
        json!(all),
        table_or(
            "You have no partition.",
            &["PARTITION", "POOL", "OWNER", "STATE", "DEVICES", "GUESTS"],
            &rows,
        ),
    )
}
