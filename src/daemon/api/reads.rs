//! The routes that describe the host.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::failure::{Name, Query, limit};
use super::{Api, ErrorResponse, Failure, off_thread};
use crate::daemon::board::{Document, Scene};
use crate::daemon::engine::Action;
use crate::history::{self as past, Entry};
use crate::model::Problem;
use crate::pool::User;
use crate::reconcile::Report;
use crate::view::gpu::{GpuList, GpuResource};
use crate::view::inventory::Inventory;
use crate::view::status::Status;

/// A first run that has nothing to do is over by then, which spares a client that came early a refusal.
const START_PATIENCE: Duration = Duration::from_secs(1);

impl Api {
    /// The engine keeps it fresh for as long as somebody reads.
    fn note_read(&self) {
        if self.board.note_read() {
            _ = self.actions.send(Action::Look);
        }
    }

    pub(super) async fn scene(&self) -> Result<Arc<Scene>, Failure> {
        let scene = self.board.first_scene(START_PATIENCE).await;
        let unseen = || match scene.report.paused {
            true => crate::reconcile::pause_refusal(),
            false => Problem::failed("starting", "the daemon's first run is not over", "try again"),
        };
        scene.observed.ok_or_else(unseen)?;
        Ok(scene)
    }

    async fn document(&self, which: Document) -> Result<Response, Failure> {
        self.note_read();
        let scene = self.scene().await?;
        Ok(dated(&scene, ([(header::CONTENT_TYPE, "application/json")], scene.document(which))))
    }
}

fn dated(scene: &Scene, response: impl IntoResponse) -> Response {
    let age = scene.observed.and_then(|time| time.elapsed().ok()).unwrap_or_default();
    ([(header::AGE, age.as_secs())], response).into_response()
}

/// List the GPUs
#[utoipa::path(get, path = "/v1/gpus", operation_id = "listGpus", responses((status = OK, description = "The GPUs", body = GpuList)))]
pub async fn gpus(State(api): State<Arc<Api>>) -> Result<Response, Failure> {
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
pub async fn gpu(State(api): State<Arc<Api>>, Name(name): Name) -> Result<Response, Failure> {
    api.note_read();
    let scene = api.scene().await?;
    let found = scene
        .report
        .named(&name)
        .ok_or_else(|| Failure::not_found("GPU of that name", "/v1/gpus lists them"))?;
    Ok(dated(&scene, Json(GpuResource::of(found, &scene.report, scene.driver_version.as_deref()))))
}

/// Get what `vgpuctl status --json` prints
#[utoipa::path(get, path = "/v1/status", operation_id = "getStatus", responses((status = OK, description = "The status", body = Status)))]
pub async fn status(State(api): State<Arc<Api>>) -> Result<Response, Failure> {
    api.document(Document::Status).await
}

/// Get what `vgpuctl plan --json` prints, for the config that the daemon has loaded
#[utoipa::path(get, path = "/v1/plan", operation_id = "getPlan", responses((status = OK, description = "The plan", body = Report)))]
pub async fn plan(State(api): State<Arc<Api>>) -> Result<Response, Failure> {
    api.document(Document::Plan).await
}

/// Get what `vgpuctl inventory --json` prints
#[utoipa::path(get, path = "/v1/inventory", operation_id = "getInventory", responses((status = OK, description = "Nova's providers", body = Inventory)))]
pub async fn inventory(State(api): State<Arc<Api>>) -> Result<Response, Failure> {
    api.document(Document::Inventory).await
}

/// Get the metrics, for Prometheus
#[utoipa::path(
    get,
    path = "/metrics",
    operation_id = "getMetrics",
    responses((status = OK, description = "The metrics", body = String, content_type = "application/openmetrics-text")),
)]
pub async fn metrics(State(api): State<Arc<Api>>) -> Response {
    api.note_read();
    let scene = api.board.scene();
    dated(
        &scene,
        ([(header::CONTENT_TYPE, crate::view::metrics::CONTENT_TYPE)], scene.document(Document::Metrics)),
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

#[derive(Serialize, Deserialize, ToSchema)]
pub struct History {
    /// The newest first.
    pub value: Vec<Entry>,
}

/// List who changed what, when and why
#[utoipa::path(
    get,
    path = "/v1/history",
    operation_id = "listHistory",
    params(HistoryQuery),
    responses(
        (status = OK, description = "The entries", body = History),
        (status = UNPROCESSABLE_ENTITY, description = "`gpu` is no PCI address", body = ErrorResponse),
    ),
)]
pub async fn history(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Query(query): Query<HistoryQuery>,
) -> Result<Json<History>, Failure> {
    let (limit, before) = (limit(query.limit, past::KEPT)?, query.before.map(i64::from));
    let unnamed = |cause| {
        Failure::invalid(StatusCode::UNPROCESSABLE_ENTITY, "gpu-missing", cause, "/v1/gpus lists them")
    };
    let gpu = query.gpu.map(|text| text.parse().map_err(unnamed)).transpose()?;
    let reader = (!user.is_administrator).then_some(user.owner.id);
    off_thread(move || {
        Ok(Json(History { value: past::list(&api.root, gpu, before, reader.as_deref(), limit)? }))
    })
    .await
}
