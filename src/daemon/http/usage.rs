//! The route of the usage.

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::service::{ServiceError, ServiceErrorKind};
use vgpuctl_api::usage::{UsageGrouping, UsageQuery, UsageReport};
use vgpuctl_core::config::ApiRole;
use vgpuctl_core::model::{NamedTimeZone, Problem};

use super::extract::QueryParameters;
use super::values::{bad_value, duration, optional_time};
use super::{HttpError, HttpStateExtractor};
use crate::daemon::metrics;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum UsageFormat {
    #[default]
    Json,
    Csv,
    Metrics,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct UsageParameters {
    /// By default the beginning.
    #[param(format = DateTime)]
    since: Option<String>,
    /// This time itself is left out. By default now.
    #[param(format = DateTime)]
    until: Option<String>,
    /// Any of `user`, `project`, `pool`, `host` and `gpu`, with commas. By default `user`.
    #[param(example = "user,pool")]
    by: Option<String>,
    /// Cut the period into at most 1,000 steps of this length, from `since` on.
    #[param(example = "1d")]
    step: Option<String>,
    /// A step of whole days follows the calendar of this IANA zone. By default UTC.
    #[param(example = "Europe/Berlin")]
    time_zone: Option<String>,
    /// Add up all hosts of the cluster.
    cluster: Option<bool>,
    /// CSV and metrics have no place for problems, so they are refused if a host is missing.
    #[param(inline)]
    format: Option<UsageFormat>,
}

fn time_zone(name: &str) -> Result<NamedTimeZone, HttpError> {
    name.parse().map_err(|_| {
        bad_value(
            "`time_zone` is no zone of the IANA database",
            "write a name such as Europe/Berlin or UTC",
        )
    })
}

impl UsageParameters {
    fn query(&self) -> Result<UsageQuery, HttpError> {
        let mut by: Vec<UsageGrouping> = Vec::new();
        for word in self
            .by
            .as_deref()
            .unwrap_or("user")
            .split(',')
            .filter(|word| !word.is_empty())
        {
            let grouping = word.trim().parse().map_err(|_| {
                bad_value(
                    "`by` has a word that is no grouping",
                    "write any of user, project, pool, host and gpu",
                )
            })?;
            if !by.contains(&grouping) {
                by.push(grouping);
            }
        }
        Ok(UsageQuery {
            since: optional_time("since", self.since.as_deref())?,
            until: optional_time("until", self.until.as_deref())?,
            by,
            step: self
                .step
                .as_deref()
                .map(|text| duration("step", text))
                .transpose()?,
            time_zone: self.time_zone.as_deref().map(time_zone).transpose()?,
        })
    }
}

/// Get who has held how many devices, for how long and at what load
///
/// A reader gets the pools' other users as one, and a pool's user who is no reader only their own.
#[utoipa::path(get, path = "/v1/usage", operation_id = "getUsage", params(UsageParameters), responses(
    (status = OK, description = "The usage", content((UsageReport = "application/json"), (String = "text/csv"), (String = "application/openmetrics-text"))),
))]
pub async fn usage(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    Extension(role): Extension<Option<ApiRole>>,
    QueryParameters(parameters): QueryParameters<UsageParameters>,
) -> Result<Response, HttpError> {
    let query = parameters.query()?;
    let report = if parameters.cluster == Some(true) {
        api.cluster.usage_of_all_hosts(&user, role, query).await?
    } else {
        api.cluster.usage(&user, role, query).await?
    };
    match parameters.format.unwrap_or_default() {
        UsageFormat::Json => Ok(Json(report).into_response()),
        _ if report.problems.iter().any(Problem::is_error) => Err(ServiceError {
            kind: ServiceErrorKind::Unavailable,
            problems: report.problems,
        }
        .into()),
        UsageFormat::Csv => {
            let csv = report.to_csv().map_err(HttpError::bad_request)?;
            Ok(([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], csv).into_response())
        }
        UsageFormat::Metrics => Ok((
            [(header::CONTENT_TYPE, metrics::CONTENT_TYPE)],
            metrics::render_usage(&report),
        )
            .into_response()),
    }
}
