//! Pools, and the devices in them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;
use vgpuctl_core::model::{
    DeviceUseState, GpuState, Guest, HostName, ObjectName, PciAddress, Problem, VgpuTypeId,
};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PoolList {
    pub pools: Vec<PoolSummary>,
    /// What an operator has to see to: stored state, and whatever is in error or overdue. They name no user.
    pub problems: Vec<Problem>,
}

/// Counts alone, of all users together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Pool)]
pub struct PoolSummary {
    pub name: ObjectName,
    pub gpus: Vec<PciAddress>,
    pub memory_mib: u64,
    pub allocated_mib: u64,
    /// That partitions have.
    pub devices: usize,
    pub quarantined: usize,
    /// By ready state.
    pub partitions: BTreeMap<String, usize>,
    /// Those that have not ended, by state.
    pub requests: BTreeMap<String, usize>,
    /// When the first in the queue is expected to start.
    #[schema(format = DateTime)]
    pub next_start: Option<String>,
    pub quota: QuotaResource,
}

/// For each user. Null is no limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Quota)]
pub struct QuotaResource {
    pub devices: Option<u32>,
    pub memory_gb: Option<u32>,
    pub requests: Option<u32>,
    pub duration_seconds: Option<u64>,
    pub priority: Option<u32>,
    #[serde(default)]
    pub book_ahead_seconds: Option<u64>,
    #[serde(default)]
    pub bookings: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema, Clone, Debug, PartialEq)]
#[schema(as = Device)]
pub struct DeviceResource {
    /// Only in a cluster's request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostName>,
    /// Null under vendor VFIO, where the device is its `parent`, and for a share.
    pub uuid: Option<Uuid>,
    pub gpu: PciAddress,
    pub parent: PciAddress,
    #[serde(rename = "type")]
    pub type_id: VgpuTypeId,
    pub type_name: String,
    pub memory_mib: u64,
    pub numa_node: Option<u32>,
    pub exists: bool,
    #[serde(rename = "use")]
    pub kind: DeviceUseState,
    pub guests: Vec<Guest>,
    pub fault: Option<Problem>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = DeviceAttributes)]
pub struct PoolGpuList {
    pub entries: Vec<PoolGpu>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PoolGpu {
    pub pci_address: PciAddress,
    pub pool: ObjectName,
    pub model: Option<String>,
    pub state: GpuState,
    pub numa_node: Option<u32>,
    pub memory_mib: Option<u64>,
    pub types: Vec<OfferedVgpuType>,
    /// The caller's, by partition.
    pub devices: BTreeMap<String, Vec<DeviceResource>>,
    pub quarantined: Vec<QuarantinedDevice>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = TypeOnOffer)]
pub struct OfferedVgpuType {
    #[serde(rename = "type")]
    pub type_id: VgpuTypeId,
    pub type_name: String,
    pub memory_mib: u64,
    /// How many more would fit now, if no other type were added.
    pub available: u32,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct QuarantinedDevice {
    pub uuid: Uuid,
    pub parent: PciAddress,
    pub type_name: String,
    #[schema(format = DateTime)]
    pub since: String,
    /// Nothing more is cut from its GPU.
    pub closes_gpu: bool,
    pub cause: Option<Problem>,
}

impl DeviceResource {
    pub fn id(&self) -> String {
        self.uuid
            .map_or_else(|| self.parent.to_string(), String::from)
    }
}
