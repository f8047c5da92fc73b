//! The routes that map, cordon and drain one GPU.

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use utoipa::{IntoParams, IntoResponses};
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::service::off_thread;
use vgpuctl_agent::view::gpu_map;
use vgpuctl_api::error::ErrorResponse;
use vgpuctl_api::gpu::{CordonResult, DrainStatus, GpuMap};
use vgpuctl_nova::{check_nova_follows, steps_after_cordon};

use super::extract::PathParameter;
use super::reads::with_age_header;
use super::{HttpError, HttpJsonResult, HttpServerState, HttpStateExtractor};

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only describes the parameter")]
struct GpuName {
    /// Its PCI address, or its `gpuId`.
    #[param(example = "0000:17:00.0")]
    name: String,
}

#[derive(IntoResponses)]
#[expect(dead_code, reason = "it only describes the responses")]
enum CordonResponses {
    /// It is stored, and Nova's files have been rewritten
    #[response(status = OK)]
    Done(CordonResult),
    /// There is none of that name
    #[response(status = NOT_FOUND)]
    Absent(ErrorResponse),
    /// Another writer has the GPUs
    #[response(status = CONFLICT)]
    Conflict(ErrorResponse),
    /// It is neither a managed GPU nor a VF of one
    #[response(status = UNPROCESSABLE_ENTITY)]
    NotManaged(ErrorResponse),
}

/// Get a GPU's slices or framebuffer, with their users and their load
#[utoipa::path(get, path = "/v1/gpus/{name}/map", operation_id = "getGpuMap", params(GpuName), responses(
    (status = OK, description = "The map", body = GpuMap),
    (status = NOT_FOUND, description = "There is none of that name", body = ErrorResponse),
))]
pub async fn map(
    State(api): HttpStateExtractor,
    PathParameter(name): PathParameter,
) -> Result<Response, HttpError> {
    api.service.note_read();
    let snapshot = api.service.host_snapshot().await?;
    let map = gpu_map(snapshot.gpu(&name)?, &snapshot.report);
    Ok(with_age_header(&snapshot, Json(map)))
}

async fn set_cordon(
    api: &HttpServerState,
    user: &AuthenticatedUser,
    name: &str,
    wanted: bool,
) -> HttpJsonResult<CordonResult> {
    let address = match name.parse() {
        Ok(address) => address,
        Err(_) => api.service.host_snapshot().await?.gpu(name)?.pci_address,
    };
    let (mut result, before) = api.service.set_cordon(user, address, wanted).await?;
    let host = api.service.shared_state.host.clone();
    let problems = result.problems.clone();
    let steps = off_thread(move || {
        Ok(steps_after_cordon(
            &host,
            &before.config,
            &before.report,
            address,
            wanted,
            &problems,
        ))
    });
    // The cordon has been stored, so the caller is not told that it has failed.
    match steps.await {
        Ok(steps) => result.to_do = steps,
        Err(error) => result.problems.extend(error.problems),
    }
    Ok(Json(result))
}

/// Withdraw a GPU or a VF from Nova, the pools and Kubernetes; its guests stay
#[utoipa::path(
    post,
    path = "/v1/gpus/{name}/cordon",
    operation_id = "cordon",
    params(GpuName),
    responses(CordonResponses)
)]
pub async fn cordon(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(name): PathParameter,
) -> HttpJsonResult<CordonResult> {
    set_cordon(&api, &user, &name, true).await
}

/// Offer a cordoned GPU or VF again
#[utoipa::path(
    post,
    path = "/v1/gpus/{name}/uncordon",
    operation_id = "uncordon",
    params(GpuName),
    responses(CordonResponses)
)]
pub async fn uncordon(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(name): PathParameter,
) -> HttpJsonResult<CordonResult> {
    set_cordon(&api, &user, &name, false).await
}

/// List what must leave a GPU, each with the command that moves it
///
/// It takes an administrator. To drain a GPU, cordon it, and read this until `drained` is true.
#[utoipa::path(get, path = "/v1/gpus/{name}/drain", operation_id = "getDrain", params(GpuName), responses(
    (status = OK, description = "Its users", body = DrainStatus),
    (status = NOT_FOUND, description = "There is none of that name", body = ErrorResponse),
))]
pub async fn drain(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(name): PathParameter,
) -> HttpJsonResult<DrainStatus> {
    let mut status = api.service.drain_status(&user, &name).await?;
    let snapshot = api.service.host_snapshot().await?;
    let host = api.service.shared_state.host.clone();
    let checked = off_thread(move || {
        check_nova_follows(&host, &snapshot.config, &snapshot.report, &mut status);
        Ok(status)
    });
    Ok(Json(checked.await?))
}
