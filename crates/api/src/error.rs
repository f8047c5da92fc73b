//! The one shape of every error.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_core::model::{Code, Problem};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ErrorResponse {
    pub error: Error,
}

/// Why a request or a job has failed.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Error {
    /// These three are those of the first of `details`.
    #[schema(value_type = String)]
    pub code: Code,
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
