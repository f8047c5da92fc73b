//! The routes of pools.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;
use vgpuctl_agent::pool::User;
use vgpuctl_api::client::TEMPLATES_ROUTE;
use vgpuctl_api::pool::{DeviceAttributes, PoolList};
use vgpuctl_core::model::DeviceRef;

use super::error::{PathParameter as InPath, Query};
use super::{HttpApi, HttpError};
use crate::daemon::http::values::{PoolFilter, optional_name};

/// How each route begins that a pool's users may call, whatever their role.
pub const ROUTES: [&str; 7] = [
    "/v1/pools",
    "/v1/devices",
    "/v1/quarantine",
    "/v1/partitions",
    "/v1/requests",
    "/v1/shares",
    TEMPLATES_ROUTE,
];

/// List the pools
#[utoipa::path(get, path = "/v1/pools", operation_id = "listPools", responses((status = OK, description = "The pools", body = PoolList)))]
pub async fn list(State(api): State<Arc<HttpApi>>) -> Result<Json<PoolList>, HttpError> {
    Ok(Json(api.service.pools().await?))
}

/// List the GPUs of the caller's pools, with what is free on each, and the caller's devices
#[utoipa::path(get, path = "/v1/devices", operation_id = "listDeviceAttributes", params(PoolFilter), responses((status = OK, description = "The GPUs", body = DeviceAttributes)))]
pub async fn devices(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    Query(query): Query<PoolFilter>,
) -> Result<Json<DeviceAttributes>, HttpError> {
    Ok(Json(
        api.service
            .devices(user, optional_name(query.pool.as_deref())?)
            .await?,
    ))
}

#[derive(Serialize, ToSchema)]
pub struct Unquarantined {
    devices: usize,
}

/// End a quarantine, as an administrator
#[utoipa::path(
    delete, path = "/v1/quarantine/{device}", operation_id = "unquarantine",
    params(("device" = String, Path, description = "A device's UUID or VF, or a GPU for all on it")),
    responses((status = OK, description = "How many devices have left it", body = Unquarantined)),
)]
pub async fn unquarantine(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    InPath(text): InPath,
) -> Result<Json<Unquarantined>, HttpError> {
    let which: DeviceRef = text.parse().map_err(|_| {
        HttpError::not_found("such device", "/v1/devices shows what is in quarantine")
    })?;
    Ok(Json(Unquarantined {
        devices: api.service.unquarantine(user, which).await?,
    }))
}
