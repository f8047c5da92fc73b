//! How hard a GPU and its vGPUs are working. What the driver does not say is `None`, and never zero.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{DeviceUse, LiveVgpu};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuLoad {
    pub percent: Option<u32>,
    /// The list has only the vGPUs whose guest has started.
    pub vgpus: Vec<VgpuLoad>,
    /// These processes run CUDA. The value is `None` if the driver does not list them.
    pub processes: Option<Vec<ProcessLoad>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessLoad {
    pub pid: u32,
    pub is_mps_client: bool,
    pub memory_bytes: Option<u64>,
    pub percent: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VgpuLoad {
    pub mdev: Option<Uuid>,
    pub guest: Option<Uuid>,
    pub percent: Option<GpuEngineUtilization>,
    pub framebuffer_used_bytes: Option<u64>,
    pub license: Option<LicenseState>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuEngineUtilization {
    /// The streaming multiprocessors do both graphics and compute.
    pub sm: u32,
    pub memory: u32,
    pub encoder: u32,
    pub decoder: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum LicenseState {
    Unknown,
    Uninitialized,
    /// The vGPU is unlicensed, and still runs at full speed.
    Unrestricted,
    /// The vGPU is unlicensed, and is slowed down.
    Restricted,
    Unlicensed,
    Licensed,
}

impl LicenseState {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl GpuLoad {
    /// Gives one vGPU's load. Under vendor VFIO the driver does not say which VF a reading is of, only which guest. So a guest
    /// with several vGPUs on one GPU has none.
    pub fn of_vgpu(&self, live: &LiveVgpu, usage: &DeviceUse) -> Option<&VgpuLoad> {
        let is_running_guest = |uuid| {
            usage
                .guests
                .iter()
                .any(|guest| guest.running && guest.uuid == Some(uuid))
        };
        let mut loads = self.vgpus.iter().filter(|load| match live.uuid {
            Some(uuid) => load.mdev == Some(uuid),
            None => load.guest.is_some_and(is_running_guest),
        });
        let first = loads.next()?;
        loads.next().is_none().then_some(first)
    }
}
