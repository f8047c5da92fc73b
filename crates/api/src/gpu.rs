//! The map of one GPU, and what keeps it from being drained.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_core::model::{DeviceRef, DeviceUseState, PciAddress, Problem};

/// A GPU's MIG slices or its framebuffer, and its load.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct GpuMap {
    /// In the cells' unit: slices, MiB, or 1 for a GPU that is not cut. It is 0 if not enough is known.
    pub total: u64,
    /// From the first slice to the last, with no gap.
    pub cells: Vec<GpuMapCell>,
    /// Null where the driver gives no reading, as in MIG mode.
    pub load_percent: Option<u32>,
    /// Those vGPUs that have a reading.
    pub vgpu_loads: Vec<VgpuLoadReading>,
    /// vgpuctl is paused, so the GPU shows as it was before that.
    pub paused: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct GpuMapCell {
    pub start: u64,
    pub size: u64,
    /// A profile, the end of a type's name, `free`, `unusable`, `not cut` or `passed through`.
    pub label: String,
    /// Its users, or else a word on its use. It is `?` if the driver does not say which vGPU sits here.
    pub users: String,
    /// Null for room that has no device.
    #[serde(rename = "use")]
    pub kind: Option<DeviceUseState>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct VgpuLoadReading {
    /// The vGPU's UUID, or under vendor VFIO its VF.
    #[schema(value_type = String)]
    pub device: DeviceRef,
    pub percent: Option<u32>,
    pub framebuffer_used_bytes: Option<u64>,
}

/// What a cordon or its end has done.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct CordonResult {
    pub changed: bool,
    /// Nova's files that were rewritten.
    pub files: Vec<String>,
    /// What the operator has to do before Nova follows.
    pub to_do: Vec<String>,
    pub problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Drain)]
pub struct DrainStatus {
    pub pci_address: PciAddress,
    pub cordoned: bool,
    /// It is cordoned, Nova's files say so, and nothing is known or suspected to have any of it.
    pub drained: bool,
    pub users: Vec<GpuUser>,
    /// What the operator has to do before Nova follows. vgpuctl cannot tell whether it has been done.
    pub to_do: Vec<String>,
    /// Why `users` may lack some or more may come, and warnings.
    pub problems: Vec<Problem>,
}

/// Something that has to leave a GPU.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuUser {
    /// `guest`, `request`, `partition`, `share`, `claim` or `process`.
    pub kind: String,
    pub name: String,
    /// Whose it is, and whether it runs or when it ends.
    pub detail: String,
    /// The command for a shell that moves or ends it. It is null for a guest of an unknown platform.
    pub command: Option<String>,
}

impl GpuMapCell {
    pub const UNPLACED: &str = "?";
}
