//! The routes that describe the host.

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::service::HostSnapshot;
use vgpuctl_api::error::ErrorResponse;
use vgpuctl_api::history::HistoryList;
use vgpuctl_api::plan::HostPlan;
use vgpuctl_api::status::HostStatus;
use vgpuctl_core::model::ProblemCode;
use vgpuctl_nova::NovaInventory;

use super::extract::{PathParameter, QueryParameters, limit};
use super::values::optional_time;
use super::{HttpError, HttpJsonResult, HttpServerState, HttpStateExtractor};
use crate::compat::azure::gpu::{GpuList, GpuResource};
use crate::daemon::documents::ApiDocumentKind;
use vgpuctl_agent::history::HistoryFilter;

impl HttpServerState {
    pub async fn gpus_document(&self) -> Result<Bytes, HttpError> {
        self.service.note_read();
        self.service.host_snapshot().await?;
        Ok(self.documents.latest().get(ApiDocumentKind::Gpus))
    }

    async fn document(&self, kind: ApiDocumentKind) -> Result<Response, HttpError> {
        self.service.note_read();
        self.service.host_snapshot().await?;
        let documents = self.documents.latest();
        Ok(with_age_header(
            &documents.snapshot,
            (
                [(header::CONTENT_TYPE, "application/json")],
                documents.get(kind),
            ),
        ))
    }
}

pub(super) fn with_age_header(snapshot: &HostSnapshot, response: impl IntoResponse) -> Response {
    let age = snapshot
        .observed_at
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default();
    ([(header::AGE, age.as_secs())], response).into_response()
}

/// List the GPUs
#[utoipa::path(get, path = "/v1/gpus", operation_id = "listGpus", responses((status = OK, description = "The GPUs", body = GpuList)))]
pub async fn gpus(State(api): HttpStateExtractor) -> Result<Response, HttpError> {
    api.document(ApiDocumentKind::Gpus).await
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
    State(api): HttpStateExtractor,
    PathParameter(name): PathParameter,
) -> Result<Response, HttpError> {
    api.service.note_read();
    let snapshot = api.service.host_snapshot().await?;
    let gpu_report = snapshot.gpu(&name)?;
    Ok(with_age_header(
        &snapshot,
        Json(GpuResource::of(
            gpu_report,
            &snapshot.report,
            snapshot.driver_version.as_deref(),
        )),
    ))
}

/// Get what `vgpuctl status --json` prints
#[utoipa::path(get, path = "/v1/status", operation_id = "getStatus", responses((status = OK, description = "The status", body = HostStatus)))]
pub async fn status(State(api): HttpStateExtractor) -> Result<Response, HttpError> {
    api.document(ApiDocumentKind::Status).await
}

/// Get what `vgpuctl plan --json` prints, for the config that the daemon has loaded
#[utoipa::path(get, path = "/v1/plan", operation_id = "getPlan", responses((status = OK, description = "The plan", body = HostPlan)))]
pub async fn plan(State(api): HttpStateExtractor) -> Result<Response, HttpError> {
    api.document(ApiDocumentKind::Plan).await
}

/// Get what `vgpuctl inventory --json` prints
#[utoipa::path(get, path = "/v1/inventory", operation_id = "getInventory", responses((status = OK, description = "Nova's providers", body = NovaInventory)))]
pub async fn inventory(State(api): HttpStateExtractor) -> Result<Response, HttpError> {
    api.document(ApiDocumentKind::Inventory).await
}

/// Get the metrics, for Prometheus
#[utoipa::path(
    get,
    path = "/metrics",
    operation_id = "getMetrics",
    responses((status = OK, description = "The metrics", body = String, content_type = "application/openmetrics-text")),
)]
pub async fn metrics(State(api): HttpStateExtractor) -> Response {
    api.service.note_read();
    let documents = api.documents.latest();
    with_age_header(
        &documents.snapshot,
        (
            [(header::CONTENT_TYPE, crate::daemon::metrics::CONTENT_TYPE)],
            documents.get(ApiDocumentKind::Metrics),
        ),
    )
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// Only those of the GPU at this PCI address.
    #[param(example = "0000:17:00.0")]
    gpu: Option<String>,
    /// Only those from this time on.
    #[param(format = DateTime)]
    since: Option<String>,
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
        (status = UNPROCESSABLE_ENTITY, description = "`gpu` is no PCI address, or `since` no time", body = ErrorResponse),
    ),
)]
pub async fn history(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    QueryParameters(query): QueryParameters<HistoryQuery>,
) -> HttpJsonResult<HistoryList> {
    let limit = limit(query.limit, vgpuctl_agent::history::MAX_KEPT_ENTRIES)?;
    let before = query.before.map(i64::from);
    let since = optional_time("since", query.since.as_deref())?;
    let not_an_address = |cause| {
        HttpError::invalid(
            StatusCode::UNPROCESSABLE_ENTITY,
            ProblemCode::GpuMissing,
            cause,
            "/v1/gpus lists them",
        )
    };
    let gpu = query
        .gpu
        .map(|text| text.parse().map_err(not_an_address))
        .transpose()?;
    Ok(Json(HistoryList {
        value: api
            .service
            .history(
                &user,
                HistoryFilter {
                    gpu,
                    before,
                    since,
                    limit,
                },
            )
            .await?,
    }))
}
