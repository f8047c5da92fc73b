//! The routes of requests.

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::pool::admission::{MAX_OPEN_IN_CLUSTER, bad_value};
use vgpuctl_agent::pool::requests::RequestSpec;
use vgpuctl_api::request::{RequestList, RequestResource};

use super::extract::{JsonBody, PathParameter, QueryParameters, WholeNumber, limit};
use super::idempotency::{BodyWithIdempotencyKey, IdempotencyKeyHeader};
use super::values::{PoolFilter, RequestPriority, duration, optional_name, optional_time};
use super::{HttpError, HttpJsonResult, HttpStateExtractor, created};
use vgpuctl_agent::service::ServiceError;

/// What is given overrides the template. No field takes a command.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRequest {
    template: Option<String>,
    /// By default the first of the caller's that has room now, or else the first that could have.
    pool: Option<String>,
    /// How many devices, by default 1.
    size: Option<WholeNumber>,
    /// With neither this nor `memory_gb`, each device is the largest vGPU.
    #[serde(rename = "type")]
    #[schema(example = "A100D-1-10C")]
    type_name: Option<String>,
    /// At least so much for each device.
    memory_gb: Option<WholeNumber>,
    /// Words of the card's name.
    model: Option<String>,
    /// So many hosts each give `size` devices, by default 1. More takes a pool of the cluster.
    nodes: Option<WholeNumber>,
    /// From 1 to 300, by default 101.
    priority: Option<RequestPriority>,
    /// Required, unless the template has it.
    #[schema(example = "2h")]
    duration: Option<String>,
    idle_timeout: Option<String>,
    /// It may end holds of a lower priority, if its owner is an administrator or among the pool's `evictors`.
    may_evict: Option<bool>,
    /// After a failure or an eviction.
    requeue_on_failure: Option<bool>,
    /// The pods of this namespace in Kubernetes may claim the devices, and are deleted when the hold ends.
    namespace: Option<String>,
    /// The pool's `start` gives the devices to this guest, which the pool must assign to the caller.
    guest: Option<String>,
    /// Book the devices from this time on.
    #[schema(format = DateTime)]
    start_at: Option<String>,
}

impl NewRequest {
    fn into_spec(self) -> Result<RequestSpec, HttpError> {
        let time = |key, text: Option<String>| text.map(|text| duration(key, &text)).transpose();
        Ok(RequestSpec {
            template: optional_name(self.template.as_deref())?,
            pool: optional_name(self.pool.as_deref())?,
            nodes: self.nodes.map(|number| number.0),
            size: self.size.map(|number| number.0),
            type_name: self.type_name,
            model: self.model,
            memory_gb: self.memory_gb.map(|number| number.0),
            priority: self
                .priority
                .map(|priority| priority.number())
                .transpose()?,
            duration: time("duration", self.duration)?,
            idle_timeout: time("idle_timeout", self.idle_timeout)?,
            guest: self
                .guest
                .map(|name| name.parse())
                .transpose()
                .map_err(|cause: String| {
                    ServiceError::refusal(bad_value(
                        cause,
                        "/v1/caller lists those that are assigned to you",
                    ))
                })?,
            start_at: optional_time("start_at", self.start_at.as_deref())?,
            may_evict: self.may_evict,
            requeue_on_failure: self.requeue_on_failure,
            namespace: self
                .namespace
                .map(|name| name.parse())
                .transpose()
                .map_err(|cause: String| {
                    ServiceError::refusal(bad_value(cause, "write the namespace as kubectl does"))
                })?,
        })
    }
}

fn parse_id(text: &str) -> Result<u64, HttpError> {
    text.parse()
        .map_err(|_| HttpError::not_found("such request", "/v1/requests lists yours"))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct RequestListQuery {
    /// Also those that have ended.
    all: Option<bool>,
    #[param(minimum = 1, maximum = 20000, default = 100)]
    limit: Option<u32>,
}

/// List the caller's requests, or for an administrator all
#[utoipa::path(get, path = "/v1/requests", operation_id = "listRequests", params(PoolFilter, RequestListQuery), responses((status = OK, description = "The requests", body = RequestList)))]
pub async fn list(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    QueryParameters(pool): QueryParameters<PoolFilter>,
    QueryParameters(query): QueryParameters<RequestListQuery>,
) -> HttpJsonResult<RequestList> {
    let limit = limit(query.limit, MAX_OPEN_IN_CLUSTER as u32)?;
    Ok(Json(
        api.cluster
            .requests(user, pool.pool, query.all == Some(true), limit)
            .await?,
    ))
}

/// Queue for devices, to hold them for a time
#[utoipa::path(post, path = "/v1/requests", operation_id = "createRequest", params(IdempotencyKeyHeader), request_body = NewRequest, responses((status = CREATED, description = "It is stored", body = RequestResource)))]
pub async fn create(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    BodyWithIdempotencyKey(body, key): BodyWithIdempotencyKey,
) -> Result<Response, HttpError> {
    let request = api
        .cluster
        .create_request(&user, key, body.parse::<NewRequest>()?.into_spec()?)
        .await?;
    Ok(created(
        format!("/v1/requests/{}", request.id),
        Json(request),
    ))
}

/// Say when a request would start, and store nothing
///
/// The answer has the id 0. Its state is `starting` if it would start at once.
#[utoipa::path(post, path = "/v1/requests/preview", operation_id = "previewRequest", request_body = NewRequest, responses((status = OK, description = "The request as it would be", body = RequestResource)))]
pub async fn preview(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    JsonBody(request): JsonBody<NewRequest>,
) -> HttpJsonResult<RequestResource> {
    Ok(Json(
        api.cluster
            .preview_request(&user, request.into_spec()?)
            .await?,
    ))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestExtension {
    /// How much longer.
    #[schema(example = "90m")]
    duration: String,
}

/// Hold the devices for longer, within the quota and if that delays no promised start
#[utoipa::path(post, path = "/v1/requests/{id}/extend", operation_id = "extendRequest", params(("id" = u64, Path), IdempotencyKeyHeader), request_body = RequestExtension, responses((status = OK, description = "The request", body = RequestResource)))]
pub async fn extend(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(id): PathParameter,
    BodyWithIdempotencyKey(body, key): BodyWithIdempotencyKey,
) -> HttpJsonResult<RequestResource> {
    let more = duration("duration", &body.parse::<RequestExtension>()?.duration)?;
    Ok(Json(
        api.cluster
            .extend_request(&user, key, parse_id(&id)?, more)
            .await?,
    ))
}

/// Get a request
#[utoipa::path(get, path = "/v1/requests/{id}", operation_id = "getRequest", params(("id" = u64, Path)), responses((status = OK, description = "The request", body = RequestResource)))]
pub async fn fetch(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(id): PathParameter,
) -> HttpJsonResult<RequestResource> {
    Ok(Json(api.cluster.request(&user, parse_id(&id)?).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestChange {
    priority: RequestPriority,
}

/// Change the priority of a request in the queue
#[utoipa::path(patch, path = "/v1/requests/{id}", operation_id = "changeRequest", params(("id" = u64, Path)), request_body = RequestChange, responses((status = OK, description = "The request", body = RequestResource)))]
pub async fn change(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(id): PathParameter,
    JsonBody(change): JsonBody<RequestChange>,
) -> HttpJsonResult<RequestResource> {
    Ok(Json(
        api.cluster
            .set_priority(&user, parse_id(&id)?, change.priority.number()?)
            .await?,
    ))
}

/// Take a request out of the queue, or end its hold
#[utoipa::path(post, path = "/v1/requests/{id}/release", operation_id = "releaseRequest", params(("id" = u64, Path)), responses((status = OK, description = "The request, which may still be ending", body = RequestResource)))]
pub async fn release(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(id): PathParameter,
) -> HttpJsonResult<RequestResource> {
    Ok(Json(
        api.cluster.release_request(&user, parse_id(&id)?).await?,
    ))
}
