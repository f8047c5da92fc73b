//! Whether a GPU is well, and what would cure it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The code of the problem that a failed GPU has.
pub const GPU_FAILED: &str = "gpu-failed";

#[derive(Clone, Debug, Default, PartialEq, Serialize, ToSchema)]
#[schema(as = GpuHealth)]
pub struct Health {
    pub state: HealthState,
    pub faults: Vec<GpuFault>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = GpuHealthState)]
pub enum HealthState {
    #[default]
    Ok,
    /// The GPU works, and is still offered, but an operator should look at it.
    Degraded,
    /// The GPU is offered to nobody. Its guests keep their devices.
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct GpuFault {
    /// When it began, or was first seen.
    #[schema(format = DateTime)]
    pub time: String,
    /// `xid-N`, `recovery-action`, `off-the-bus`, `gpu-hung`, `gpu-missing` or `state-corrupt`.
    pub code: String,
    pub message: String,
    pub remedy: String,
}

/// What a fault calls for. A greater cure includes the lesser ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cure {
    /// The GPU is only degraded.
    Inspection,
    Reset,
    Reboot,
}

impl Health {
    pub fn is_failed(&self) -> bool {
        self.state == HealthState::Failed
    }
}

impl HealthState {
    pub const ALL: [Self; 3] = [Self::Ok, Self::Degraded, Self::Failed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Degraded => "degraded",
            Self::Failed => "failed",
        }
    }
}
