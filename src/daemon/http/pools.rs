//! The routes of pools.

use axum::extract::State;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_api::client::TEMPLATES_ROUTE;
use vgpuctl_api::pool::{PoolGpuList, PoolList};
use vgpuctl_core::model::DeviceRef;

use super::extract::{PathParameter, QueryParameters};
use super::values::{PoolFilter, optional_name};
use super::{HttpError, HttpJsonResult, HttpStateExtractor};

/// A pool's users may call each route that begins with one of these, whatever their role.
pub const ROUTES: [&str; 10] = [
    "/v1/caller",
    "/v1/usage",
    "/v1/pools",
    "/v1/devices",
    "/v1/quarantine",
    "/v1/partitions",
    "/v1/requests",
    "/v1/shares",
    "/v1/share-settings",
    TEMPLATES_ROUTE,
];

/// List the pools
#[utoipa::path(get, path = "/v1/pools", operation_id = "listPools", responses((status = OK, description = "The pools", body = PoolList)))]
pub async fn list(State(api): HttpStateExtractor) -> HttpJsonResult<PoolList> {
    Ok(Json(api.service.pools().await?))
}

/// List the GPUs of the caller's pools, with what is free on each, and the caller's devices
#[utoipa::path(get, path = "/v1/devices", operation_id = "listDeviceAttributes", params(PoolFilter), responses((status = OK, description = "The GPUs", body = PoolGpuList)))]
pub async fn devices(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    QueryParameters(query): QueryParameters<PoolFilter>,
) -> HttpJsonResult<PoolGpuList> {
    Ok(Json(
        api.service
            .devices(user, optional_name(query.pool.as_deref())?)
            .await?,
    ))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Unquarantined)]
pub struct UnquarantineReply {
    devices: usize,
}

/// End a quarantine, as an administrator
#[utoipa::path(
    delete, path = "/v1/quarantine/{device}", operation_id = "unquarantine",
    params(("device" = String, Path, description = "A device's UUID or VF, or a GPU for all on it")),
    responses((status = OK, description = "How many devices have left it", body = UnquarantineReply)),
)]
pub async fn unquarantine(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(text): PathParameter,
) -> HttpJsonResult<UnquarantineReply> {
    let device: DeviceRef = text.parse().map_err(|_| {
        HttpError::not_found("such device", "/v1/devices shows what is in quarantine")
    })?;
    Ok(Json(UnquarantineReply {
        devices: api.service.unquarantine(user, device).await?,
    }))
}
