//! A partition, with the states and the fields of Graphcore's V-IPU.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::pool::DeviceResource;
use crate::host::hostdev_xml;
use crate::model::{Name, Problem};
use crate::pool::{Device, Form, Operation, Partition, Sight, Stage, Standing, not_in_pool};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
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

/// Why a device is absent, where no fault of its own says.
fn absence(device: &Device, sight: &Sight) -> Option<Problem> {
    // A guest can start on a vGPU that is left over, but a share is handed out only from a pool.
    let is_usable =
        sight.exists(device) && (device.form == Form::Vgpu || sight.deliveries.contains_key(&device.uuid));
    match sight.standing(device.gpu) {
        _ if device.fault.is_some() || is_usable || sight.halt.is_some() => None,
        Standing::Unseen(problem) | Standing::Lost(problem) => Some(problem),
        Standing::Elsewhere => Some(not_in_pool(device.gpu)),
        Standing::Served => None,
    }
}

impl ReadyState {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Active, Self::Removed, Self::Error];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Active => "active",
            Self::Removed => "removed",
            Self::Error => "error",
        }
    }

    pub fn of(partition: &Partition, sight: &Sight) -> Self {
        let any = |is_so: &dyn Fn(&Device) -> bool| partition.devices.iter().any(is_so);
        match partition.operation {
            Operation::Removing | Operation::Forcing => Self::Removed,
            Operation::Failed | Operation::Abandoning => Self::Error,
            Operation::Creating | Operation::Resetting => Self::Pending,
            _ if any(&|device| device.fault.is_some() || absence(device, sight).is_some()) => Self::Error,
            _ if any(&|device| device.stage != Stage::Made) => Self::Pending,
            Operation::Idle | Operation::Healing => Self::Active,
        }
    }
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
    pub fn of(partition: &Partition, sight: &Sight) -> Self {
        let mut problems = partition.errors.clone();
        for problem in partition
            .faults()
            .cloned()
            .chain(partition.devices.iter().filter_map(|device| absence(device, sight)))
        {
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
        Self {
            partition_id: partition.name.clone(),
            ready_state: ReadyState::of(partition, sight),
            operation_state: match partition.operation {
                Operation::Idle => OperationState::Idle,
                Operation::Creating | Operation::Abandoning => OperationState::Creating,
                Operation::Resetting | Operation::Healing => OperationState::Resetting,
                Operation::Removing | Operation::Forcing => OperationState::Removing,
                Operation::Failed => OperationState::Failed,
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
    pub fn of(partition: &Partition, sight: &Sight) -> Self {
        Self {
            pool: partition.pool.clone(),
            owner: partition.owner.name.clone(),
            request: partition.request,
            created: partition.created.to_string(),
            groups: partition.groups,
            disable_auto_reset: !partition.auto_reset,
            relocatable: partition.relocatable,
            devices: partition.devices.iter().map(|device| DeviceResource::of(device, sight)).collect(),
            status: PartitionStatus::of(partition, sight),
        }
    }

    /// What is left to say of one that is gone.
    pub fn removed(mut self) -> Self {
        let status = &mut self.status;
        (status.ready_state, status.operation_state, status.errors, status.problems) =
            (ReadyState::Removed, OperationState::Idle, Vec::new(), Vec::new());
        Self { devices: Vec::new(), ..self }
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
    pub fn of(partition: &Partition, sight: &Sight) -> Self {
        let group = |(devices, id): (&[Device], u32)| GroupConfig {
            id,
            devices: devices.iter().map(|device| DeviceResource::of(device, sight)).collect(),
            xml: devices.iter().map(|device| hostdev_xml(device.device_ref())).collect(),
        };
        let size = (partition.devices.len() / partition.groups.max(1) as usize).max(1);
        Self {
            partition_id: partition.name.clone(),
            groups: partition.devices.chunks(size).zip(0..).map(group).collect(),
        }
    }
}
