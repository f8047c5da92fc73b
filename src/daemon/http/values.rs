//! Reads the values that several routes take.

use std::time::Duration;

use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use vgpuctl_agent::service::ServiceError;
use vgpuctl_core::model::{ObjectName, Problem, ProblemCode, WallTime};

use super::HttpError;

pub fn bad_value(message: impl Into<String>, remedy: &str) -> HttpError {
    refuse(Problem::invalid(ProblemCode::BadValue, message, remedy))
}

pub fn name(text: &str) -> Result<ObjectName, HttpError> {
    text.parse()
        .map_err(|cause: String| bad_value(cause, "write one such as lab-1"))
}

pub fn optional_name(text: Option<&str>) -> Result<Option<ObjectName>, HttpError> {
    text.map(name).transpose()
}

/// Parses a time such as `2h`, `0d0h1m` or `75h3m0s`. An empty text is zero.
pub fn duration(key: &str, text: &str) -> Result<Duration, HttpError> {
    let parsed = if text.trim().is_empty() {
        Ok(Duration::ZERO)
    } else {
        humantime::parse_duration(text.trim())
    };
    let shown: String = text.chars().take(64).collect();
    parsed.map_err(|_| {
        bad_value(
            format!("`{key}` is {shown:?}, which is not a time"),
            "write one such as 90m or 1d12h0m",
        )
    })
}

pub fn optional_time(key: &str, text: Option<&str>) -> Result<Option<WallTime>, HttpError> {
    let parse = |text: &str| {
        let shown: String = text.chars().take(64).collect();
        text.parse().map_err(|_| {
            bad_value(
                format!("`{key}` is {shown:?}, which is not a time with its offset from UTC"),
                "write one such as 2027-01-31T09:00:00Z; in a query, + is %2B",
            )
        })
    };
    text.map(parse).transpose()
}

/// A number, as that or as text; or `low`, `medium` or `high`, for 1, 101 and 201.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "`priority` is neither a number nor text")]
#[schema(as = Priority)]
pub enum RequestPriority {
    Number(super::extract::WholeNumber),
    Text(String),
}

impl RequestPriority {
    pub fn number(&self) -> Result<u32, HttpError> {
        let text = match self {
            Self::Number(number) => return Ok(number.0),
            Self::Text(text) => text.trim().to_ascii_lowercase(),
        };
        match &*text {
            "low" => Ok(1),
            "medium" => Ok(101),
            "high" => Ok(201),
            _ => text.parse().map_err(|_| {
                bad_value(
                    "`priority` is not a number",
                    "write 1 to 300, or low, medium or high",
                )
            }),
        }
    }
}

pub fn refuse(problem: Problem) -> HttpError {
    ServiceError::refusal(problem).into()
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PoolFilter {
    /// Only those of this pool.
    #[serde(alias = "allocation_id")]
    pub pool: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct RemovalQuery {
    /// Forget it even if the driver fails, and put what is left in quarantine. A guest or a container still keeps it from going.
    pub force: Option<bool>,
}
