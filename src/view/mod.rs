//! The documents that programs read, made from a report. The command line and the API share them.

pub mod gpu;
pub mod inventory;
pub mod job;
pub mod metrics;
pub mod partition;
pub mod pool;
pub mod request;
pub mod share;
pub mod status;
pub mod xgpu;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::Problem;

/// Why a request or a job has failed.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Error {
    /// These three are those of the first of `details`.
    pub code: String,
    pub message: String,
    pub remedy: String,
    pub details: Vec<Problem>,
}

impl Error {
    /// `None` if there is no problem.
    pub fn of(details: Vec<Problem>) -> Option<Self> {
        let Problem { code, message, remedy, .. } = details.first()?.clone();
        Some(Self { code, message, remedy, details })
    }
}
