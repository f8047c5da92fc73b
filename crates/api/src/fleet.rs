//! A summary of every host, and who the caller is.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_core::model::{GpuState, HealthState, HostName, ObjectName, PciAddress, Problem};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Fleet {
    /// The cluster's. Without `[cluster]`, the host's own.
    pub name: String,
    pub hosts: Vec<FleetHost>,
    /// Those that concern no one host.
    pub problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FleetHost {
    pub name: HostName,
    /// Of its last report.
    pub age_seconds: u64,
    /// It has missed three reports, and the rest is as it last said.
    pub silent: bool,
    pub paused: bool,
    pub gpus: Vec<FleetGpu>,
    /// Those that concern no one GPU, its silence and its pause among them.
    pub problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FleetGpu {
    pub pci_address: PciAddress,
    pub model: Option<String>,
    pub state: GpuState,
    pub health: HealthState,
    pub pool: Option<ObjectName>,
    pub cordoned: bool,
    pub mig_instances: usize,
    /// Its vGPUs, or 1 if it is passed through.
    pub devices: usize,
    /// So many of them are held or claimed by a guest.
    pub devices_in_use: usize,
    /// Its faults too.
    pub problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Caller {
    pub name: String,
    /// It may read the host's status.
    pub reader: bool,
    pub administrator: bool,
    /// The host that has answered.
    pub host: String,
    /// Null without `[cluster]`.
    pub cluster: Option<String>,
    /// Those in which it may make requests.
    pub pools: Vec<CallerPool>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct CallerPool {
    pub name: ObjectName,
    /// It is a cluster's, so a request may have several `nodes`.
    pub of_cluster: bool,
    /// Those on this host that the caller's requests may start.
    pub guests: Vec<String>,
}
