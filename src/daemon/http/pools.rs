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

use super::failure::{Name as InPath, Query};
use super::{Api, Failure};
use crate::daemon::http::values::{OfPool, optional_name};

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
pub async fn list(State(api): State<Arc<Api>>) -> Result<Json<PoolList>, Failure> {
    Ok(Json(api.service.pools().await?))
}

/// List the GPUs of the caller's pools, with what is free on each, and the caller's devices
#[utoipa::path(get, path = "/v1/devices", operation_id = "listDeviceAttributes", params(OfPool), responses((status = OK, description = "The GPUs", body = DeviceAttributes)))]
pub async fn devices(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Query(query): Query<OfPool>,
) -> Result<Json<DeviceAttributes>, Failure> {
    Ok(Json(api.service.devices(user, optional_name(query.pool.as_deref())?).await?))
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
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(text): InPath,
) -> Result<Json<Unquarantined>, Failure> {
    let which: DeviceRef = text
        .parse()
        .map_err(|_| Failure::not_found("such device", "/v1/devices shows what is in quarantine"))?;
    Ok(Json(Unquarantined { devices: api.service.unquarantine(user, which).await? }))
}
