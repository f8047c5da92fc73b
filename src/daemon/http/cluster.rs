//! The routes that describe the cluster, and the caller.

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_api::cluster::ClusterStatus;
use vgpuctl_api::fleet::{Caller, Fleet};
use vgpuctl_core::config::ApiRole;

use super::{HttpError, HttpJsonResult, HttpStateExtractor};

/// Get what `vgpuctl cluster status --json` prints
#[utoipa::path(get, path = "/v1/cluster", operation_id = "getCluster", responses((status = OK, description = "Every host, as it last reported", body = ClusterStatus)))]
pub async fn status(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
) -> HttpJsonResult<ClusterStatus> {
    Ok(Json(api.cluster.status(&user).await?))
}

/// Get a summary of every host and GPU
///
/// It is up to 2 s old, since all callers share one reading of the cluster's store.
#[utoipa::path(get, path = "/v1/fleet", operation_id = "getFleet", responses((status = OK, description = "Every host, as it last reported", body = Fleet)))]
pub async fn fleet(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
) -> Result<Response, HttpError> {
    let document = axum::body::Bytes::from_owner(api.cluster.fleet(&user).await?);
    Ok(([(header::CONTENT_TYPE, "application/json")], document).into_response())
}

/// Get the caller's name and rights
#[utoipa::path(get, path = "/v1/caller", operation_id = "getCaller", responses((status = OK, description = "The caller", body = Caller)))]
pub async fn caller(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    Extension(role): Extension<Option<ApiRole>>,
) -> HttpJsonResult<Caller> {
    Ok(Json(api.cluster.caller(&user, role).await?))
}
