//! The one shape of every error.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_core::model::{Problem, ProblemCode};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ErrorResponse {
    pub error: ErrorDetails,
}

/// Why a request or a job has failed.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Error)]
pub struct ErrorDetails {
    /// These three are those of the first of `details`.
    #[schema(value_type = String)]
    pub code: ProblemCode,
    pub message: String,
    pub remedy: String,
    pub details: Vec<Problem>,
}

impl ErrorDetails {
    /// Makes the body from a list of problems, or gives `None` if the list is empty.
    pub fn of(details: Vec<Problem>) -> Option<Self> {
        let Problem {
            code,
            message,
            remedy,
            ..
        } = details.first()?.clone();
        Some(Self {
            code,
            message,
            remedy,
            details,
        })
    }
}
