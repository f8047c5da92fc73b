//! The routes of shares.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::pool::shares::{GpuAddressOrIndex, ShareSpec};
use vgpuctl_api::share::{ShareList, ShareResource, ShareState};
use vgpuctl_core::model::{ObjectName, Problem, ShareIsolation, SharePriority, xgpu_only_problem};

use super::extract::{PathParameter, QueryParameters, RawBody, WholeNumber};
use super::idempotency::{BodyWithIdempotencyKey, IdempotencyKeyHeader};
use super::values::{PoolFilter, RemovalQuery, bad_value, duration, name, optional_name};
use super::{HttpError, HttpJsonResult, HttpStateExtractor, created};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewShare {
    #[schema(example = "train")]
    name: String,
    /// By default, the first of the caller's that has room.
    pool: Option<String>,
    /// A PCI address, or nvidia-smi's index. By default the pool chooses.
    gpu: Option<String>,
    /// Of the GPU's compute, from 1 to 100. Policies 1 and 4 require it.
    #[schema(example = 50)]
    percent: Option<WholeNumber>,
    #[schema(example = 5120)]
    memory_mib: WholeNumber,
    priority: Option<SharePriority>,
    /// xGPU's, from 0 to 6. By default that of the GPU's other shares, or else the pool's.
    policy: Option<WholeNumber>,
    /// A time such as `30s`. If it passes with no renewal, the share is removed once no container has it.
    lease: Option<String>,
    /// Whether it is to be a MIG instance. By default `preferred`.
    isolation: Option<ShareIsolation>,
}

impl NewShare {
    /// Parses a body. xGPU's two other settings are refused by name, unless they are off.
    fn parse(body: &RawBody) -> Result<Self, HttpError> {
        let mut fields: serde_json::Map<String, Value> = body.parse()?;
        let count = fields.len();
        let is_off = |value: &Value| value.is_null() || *value == false || *value == 0;
        fields.retain(|key, value| xgpu_only_problem(key).is_none() || !is_off(value));
        let problems: Vec<Problem> = fields
            .keys()
            .filter_map(|key| xgpu_only_problem(key))
            .collect();
        if !problems.is_empty() {
            return Err(HttpError(StatusCode::BAD_REQUEST, problems));
        }
        if fields.len() == count {
            return body.parse();
        }
        RawBody(Value::Object(fields).to_string().into()).parse()
    }

    fn into_spec(self) -> Result<ShareSpec, HttpError> {
        let gpu = |text: &String| {
            let choice = text
                .parse()
                .map(GpuAddressOrIndex::Index)
                .or_else(|_| text.parse().map(GpuAddressOrIndex::Address));
            choice.map_err(|cause: String| {
                bad_value(cause, "write a PCI address, or an index such as 0")
            })
        };
        let policy = |WholeNumber(number)| {
            number
                .try_into()
                .map_err(|cause: String| bad_value(cause, "the default is 1"))
        };
        let lease = self
            .lease
            .map(|text| duration("lease", &text))
            .transpose()?;
        Ok(ShareSpec {
            name: name(&self.name)?,
            pool: optional_name(self.pool.as_deref())?,
            gpu: self.gpu.as_ref().map(gpu).transpose()?,
            percent: self.percent.map(|number| number.0),
            memory_mib: self.memory_mib.0.into(),
            priority: self.priority.unwrap_or_default(),
            policy: self.policy.map(policy).transpose()?,
            lease,
            isolation: self.isolation.unwrap_or_default(),
        })
    }
}

fn parse_name(text: &str) -> Result<ObjectName, HttpError> {
    text.parse()
        .map_err(|_| HttpError::not_found("such share", "/v1/shares lists yours"))
}

/// List the caller's shares, or for an administrator all
#[utoipa::path(get, path = "/v1/shares", operation_id = "listShares", params(PoolFilter), responses((status = OK, description = "The shares", body = ShareList)))]
pub async fn list(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    QueryParameters(query): QueryParameters<PoolFilter>,
) -> HttpJsonResult<ShareList> {
    Ok(Json(
        api.service.shares(&user, query.pool.as_deref()).await?,
    ))
}

/// Create a share
#[utoipa::path(
    post, path = "/v1/shares", operation_id = "createShare", params(IdempotencyKeyHeader), request_body = NewShare,
    responses((status = CREATED, description = "It is stored, and no longer pending unless that takes over 3 s", body = ShareResource)),
)]
pub async fn create(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    BodyWithIdempotencyKey(body, key): BodyWithIdempotencyKey,
) -> Result<Response, HttpError> {
    let share = api
        .service
        .create_share(&user, key, NewShare::parse(&body)?.into_spec()?)
        .await?;
    Ok(created(format!("/v1/shares/{}", share.name), Json(share)))
}

/// Get a share
#[utoipa::path(get, path = "/v1/shares/{name}", operation_id = "getShare", params(("name" = String, Path)), responses((status = OK, description = "The share", body = ShareResource)))]
pub async fn fetch(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(text): PathParameter,
) -> HttpJsonResult<ShareResource> {
    Ok(Json(api.service.share(&user, &parse_name(&text)?).await?))
}

/// Renew a share's lease
#[utoipa::path(post, path = "/v1/shares/{name}/renew", operation_id = "renewShare", params(("name" = String, Path)), responses((status = OK, description = "The share", body = ShareResource)))]
pub async fn renew(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(text): PathParameter,
) -> HttpJsonResult<ShareResource> {
    Ok(Json(
        api.service.renew_share(&user, &parse_name(&text)?).await?,
    ))
}

/// Remove a share that no container has
#[utoipa::path(
    delete, path = "/v1/shares/{name}", operation_id = "removeShare", params(("name" = String, Path), RemovalQuery),
    responses((status = OK, description = "It is gone", body = ShareResource), (status = ACCEPTED, description = "It is being removed", body = ShareResource)),
)]
pub async fn remove(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(text): PathParameter,
    QueryParameters(RemovalQuery { force }): QueryParameters<RemovalQuery>,
) -> Result<Response, HttpError> {
    let share = api
        .service
        .remove_share(user, parse_name(&text)?, force == Some(true))
        .await?;
    let status = if share.state == ShareState::Removed {
        StatusCode::OK
    } else {
        StatusCode::ACCEPTED
    };
    Ok((status, Json(share)).into_response())
}
