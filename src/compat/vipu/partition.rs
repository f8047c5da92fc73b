//! A partition, with the states and the fields of Graphcore's V-IPU.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_agent::pool::{Partition, PartitionOperation, PartitionState, PoolContext, PoolDevice};
use vgpuctl_agent::view::device_resource;
use vgpuctl_api::pool::DeviceResource;
use vgpuctl_core::model::{Name, Problem};
use vgpuctl_host::hostdev_xml;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum ReadyState {
    #[serde(rename = "PS_PENDING")]
    Pending,
    #[serde(rename = "PS_ACTIVE")]
    Active,
    #[serde(rename = "PS_REMOVED")]
    Removed,
    #[serde(rename = "PS_ERROR")]
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum OperationState {
    #[serde(rename = "POS_IDLE")]
    Idle,
    #[serde(rename = "POS_CREATING")]
    Creating,
    #[serde(rename = "POS_REMOVING")]
    Removing,
    #[serde(rename = "POS_RESETTING")]
    Resetting,
    #[serde(rename = "POS_FAILED")]
    Failed,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PartitionStatus {
    pub partition_id: Name,
    pub ready_state: ReadyState,
    pub operation_state: OperationState,
    /// The message of each of `problems`.
    pub errors: Vec<String>,
    /// 0 if automatic resets are disabled.
    pub max_auto_reset_retries: u32,
    pub auto_reset_retry_count: u32,
    #[schema(format = DateTime)]
    pub last_auto_reset_time: Option<String>,
    /// Those of the last operation, and then those of its devices.
    pub problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct StatusReply {
    pub status: PartitionStatus,
}

impl PartitionStatus {
    pub fn of(partition: &Partition, sight: &PoolContext) -> Self {
        let problems = partition.problems(sight);
        Self {
            partition_id: partition.name.clone(),
            ready_state: match partition.state(sight) {
                PartitionState::Pending => ReadyState::Pending,
                PartitionState::Active => ReadyState::Active,
                PartitionState::Removed => ReadyState::Removed,
                PartitionState::Error => ReadyState::Error,
            },
            operation_state: match partition.operation {
                PartitionOperation::Idle => OperationState::Idle,
                PartitionOperation::Creating | PartitionOperation::Abandoning => {
                    OperationState::Creating
                }
                PartitionOperation::Resetting | PartitionOperation::Healing => {
                    OperationState::Resetting
                }
                PartitionOperation::Removing | PartitionOperation::Forcing => {
                    OperationState::Removing
                }
                PartitionOperation::Failed => OperationState::Failed,
            },
            errors: problems.iter().map(ToString::to_string).collect(),
            max_auto_reset_retries: if partition.auto_reset {
                sight.pool(&partition.pool).max_auto_resets
            } else {
                0
            },
            auto_reset_retry_count: partition.auto_resets,
            last_auto_reset_time: partition.last_auto_reset.map(|time| time.to_string()),
            problems,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PartitionList {
    pub partitions: Vec<PartitionResource>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Partition)]
pub struct PartitionResource {
    pub pool: Name,
    pub owner: String,
    /// The request that holds it.
    pub request: Option<u64>,
    #[schema(format = DateTime)]
    pub created: String,
    pub groups: u32,
    pub disable_auto_reset: bool,
    pub relocatable: bool,
    /// Group by group.
    pub devices: Vec<DeviceResource>,
    #[serde(flatten)]
    pub status: PartitionStatus,
}

impl PartitionResource {
    pub fn of(partition: &Partition, sight: &PoolContext) -> Self {
        Self {
            pool: partition.pool.clone(),
            owner: partition.owner.name.clone(),
            request: partition.request,
            created: partition.created.to_string(),
            groups: partition.groups,
            disable_auto_reset: !partition.auto_reset,
            relocatable: partition.relocatable,
            devices: partition
                .devices
                .iter()
                .map(|device| device_resource(device, sight))
                .collect(),
            status: PartitionStatus::of(partition, sight),
        }
    }

    /// What is left to say of one that is gone.
    pub fn removed(mut self) -> Self {
        let status = &mut self.status;
        (
            status.ready_state,
            status.operation_state,
            status.errors,
            status.problems,
        ) = (
            ReadyState::Removed,
            OperationState::Idle,
            Vec::new(),
            Vec::new(),
        );
        Self {
            devices: Vec::new(),
            ..self
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PartitionConfig {
    pub partition_id: Name,
    pub groups: Vec<GroupConfig>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct GroupConfig {
    /// From 0.
    pub id: u32,
    pub devices: Vec<DeviceResource>,
    /// A libvirt `<hostdev>` for each.
    pub xml: String,
}

impl PartitionConfig {
    pub fn of(partition: &Partition, sight: &PoolContext) -> Self {
        let group = |(devices, id): (&[PoolDevice], u32)| GroupConfig {
            id,
            devices: devices
                .iter()
                .map(|device| device_resource(device, sight))
                .collect(),
            xml: devices
                .iter()
                .map(|device| hostdev_xml(device.device_ref()))
                .collect(),
        };
        let size = (partition.devices.len() / partition.groups.max(1) as usize).max(1);
        Self {
            partition_id: partition.name.clone(),
            groups: partition.devices.chunks(size).zip(0..).map(group).collect(),
        }
    }
}
