//! The routes that describe the host.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;
use vgpuctl_agent::pool::User;
use vgpuctl_agent::service::HostSnapshot;
use vgpuctl_api::error::ErrorResponse;
use vgpuctl_api::history::HistoryList;
use vgpuctl_api::plan::HostPlan;
use vgpuctl_api::status::HostStatus;
use vgpuctl_core::model::ProblemCode;
use vgpuctl_nova::NovaInventory;

use super::error::{PathParameter, Query, limit};
use super::{HttpApi, HttpError};
use crate::daemon::documents::Document;
use crate::daemon::http::azure::gpu::{GpuList, GpuResource};

impl HttpApi {
    async fn document(&self, which: Document) -> Result<Response, HttpError> {
        self.service.note_read();
        self.service.scene().await?;
        let documents = self.documents.latest();
        Ok(dated(
            &documents.scene,
            (
                [(header::CONTENT_TYPE, "application/json")],
                documents.get(which),
            ),
        ))
    }
}

fn dated(scene: &HostSnapshot, response: impl IntoResponse) -> Response {
    let age = scene
        .observed
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default();
    ([(header::AGE, age.as_secs())], response).into_response()
}

/// List the GPUs
#[utoipa::path(get, path = "/v1/gpus", operation_id = "listGpus", responses((status = OK, description = "The GPUs", body = GpuList)))]
pub async fn gpus(State(api): State<Arc<HttpApi>>) -> Result<Response, HttpError> {
    api.document(Document::Gpus).await
}

/// Get one GPU
#[utoipa::path(
    get,
    path = "/v1/gpus/{name}",
    operation_id = "getGpu",
    params(("name" = String, Path, description = "Its PCI address, or its `gpuId`", example = "0000:17:00.0")),
    responses(
        (status = OK, description = "The GPU", body = GpuResource),
        (status = NOT_FOUND, description = "There is none of that name", body = ErrorResponse),
    ),
)]
pub async fn gpu(
    State(api): State<Arc<HttpApi>>,
    PathParameter(name): PathParameter,
) -> Result<Response, HttpError> {
    api.service.note_read();
    let scene = api.service.scene().await?;
    let found = scene
        .report
        .named(&name)
        .ok_or_else(|| HttpError::not_found("GPU of that name", "/v1/gpus lists them"))?;
    Ok(dated(
        &scene,
        Json(GpuResource::of(
            found,
            &scene.report,
            scene.driver_version.as_deref(),
        )),
    ))
}

/// Get what `vgpuctl status --json` prints
#[utoipa::path(get, path = "/v1/status", operation_id = "getStatus", responses((status = OK, description = "The status", body = HostStatus)))]
pub async fn status(State(api): State<Arc<HttpApi>>) -> Result<Response, HttpError> {
    api.document(Document::Status).await
}

/// Get what `vgpuctl plan --json` prints, for the config that the daemon has loaded
#[utoipa::path(get, path = "/v1/plan", operation_id = "getPlan", responses((status = OK, description = "The plan", body = HostPlan)))]
pub async fn plan(State(api): State<Arc<HttpApi>>) -> Result<Response, HttpError> {
    api.document(Document::Plan).await
}

/// Get what `vgpuctl inventory --json` prints
#[utoipa::path(get, path = "/v1/inventory", operation_id = "getInventory", responses((status = OK, description = "Nova's providers", body = NovaInventory)))]
pub async fn inventory(State(api): State<Arc<HttpApi>>) -> Result<Response, HttpError> {
    api.document(Document::Inventory).await
}

/// Get the metrics, for Prometheus
#[utoipa::path(
    get,
    path = "/metrics",
    operation_id = "getMetrics",
    responses((status = OK, description = "The metrics", body = String, content_type = "application/openmetrics-text")),
)]
pub async fn metrics(State(api): State<Arc<HttpApi>>) -> Response {
    api.service.note_read();
    let documents = api.documents.latest();
    dated(
        &documents.scene,
        (
            [(header::CONTENT_TYPE, crate::daemon::metrics::CONTENT_TYPE)],
            documents.get(Document::Metrics),
        ),
    )
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// Only those of the GPU at this PCI address.
    #[param(example = "0000:17:00.0")]
    gpu: Option<String>,
    /// Only those with a lower `id`.
    #[param(minimum = 0, maximum = 4294967295u32)]
    before: Option<u32>,
    #[param(minimum = 1, maximum = 10000, default = 100)]
    limit: Option<u32>,
}

/// List who changed what, when and why
#[utoipa::path(
    get,
    path = "/v1/history",
    operation_id = "listHistory",
    params(HistoryQuery),
    responses(
        (status = OK, description = "The entries", body = HistoryList),
        (status = UNPROCESSABLE_ENTITY, description = "`gpu` is no PCI address", body = ErrorResponse),
    ),
)]
pub async fn history(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    Query(query): Query<HistoryQuery>,
) -> Result<Json<HistoryList>, HttpError> {
    let (limit, before) = (
        limit(query.limit, vgpuctl_agent::history::KEPT)?,
        query.before.map(i64::from),
    );
    let unnamed = |cause| {
        HttpError::invalid(
            StatusCode::UNPROCESSABLE_ENTITY,
            ProblemCode::GpuMissing,
            cause,
            "/v1/gpus lists them",
        )
    };
    let gpu = query
        .gpu
        .map(|text| text.parse().map_err(unnamed))
        .transpose()?;
    Ok(Json(HistoryList {
        value: api.service.history(&user, gpu, before, limit).await?,
    }))
}
