//! How far a GPU is from its layout, and what a run reports while it works.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{PciAddress, Step};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[schema(as = State)]
pub enum GpuState {
    Converged,
    Pending,
    Blocked,
    Invalid,
    Failed,
    Missing,
    /// It has left the config, and stays at its last applied layout.
    Orphaned,
    Unmanaged,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProgressEvent {
    Waiting {
        gpu: Option<PciAddress>,
        on: String,
    },
    Starting {
        gpu: PciAddress,
        step: Step,
    },
    RollingBack {
        gpu: PciAddress,
    },
    /// This event is sent only for a GPU on which a step has run.
    Finished {
        gpu: PciAddress,
        state: GpuState,
    },
}

impl fmt::Display for ProgressEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Waiting { gpu: Some(gpu), on } => write!(f, "{gpu}: waiting for {on}"),
            Self::Waiting { gpu: None, on } => write!(f, "waiting for {on}"),
            Self::Starting { gpu, step } => write!(f, "{gpu}: {step}"),
            Self::Finished { gpu, state } => write!(f, "{gpu}: now {state}"),
            Self::RollingBack { gpu } => {
                write!(
                    f,
                    "{gpu}: that failed; going back to the last applied layout"
                )
            }
        }
    }
}
