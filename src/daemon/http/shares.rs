//! The routes of shares.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use vgpuctl_agent::pool::User;
use vgpuctl_agent::pool::shares::{GpuChoice, ShareSpec};
use vgpuctl_api::share::{ShareList, ShareResource, ShareState};
use vgpuctl_core::model::{Name, Problem, ShareIsolation, SharePriority, undeliverable};

use super::error::{PathParameter as InPath, Query, RawBody, Whole};
use super::idempotency::{KeyHeader, KeyedBody};
use super::{HttpApi, HttpError};
use crate::daemon::http::values::{
    PoolFilter, RemovalQuery, bad_value, duration, name, optional_name,
};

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
    percent: Option<Whole>,
    #[schema(example = 5120)]
    memory_mib: Whole,
    priority: Option<SharePriority>,
    /// xGPU's, from 0 to 6. By default that of the GPU's other shares, or else the pool's.
    policy: Option<Whole>,
    /// A time such as `30s`. If it passes with no renewal, the share is removed once no container has it.
    lease: Option<String>,
    /// Whether it is to be a MIG instance. By default `preferred`.
    isolation: Option<ShareIsolation>,
}

impl NewShare {
    /// xGPU's two other settings are refused by name, unless they are off.
    fn of(body: &RawBody) -> Result<Self, HttpError> {
        let mut fields: serde_json::Map<String, Value> = body.parse()?;
        let (count, is_off) = (fields.len(), |value: &Value| {
            value.is_null() || *value == false || *value == 0
        });
        fields.retain(|key, value| undeliverable(key).is_none() || !is_off(value));
        let problems: Vec<Problem> = fields.keys().filter_map(|key| undeliverable(key)).collect();
        match problems.is_empty() {
            false => Err(HttpError(StatusCode::BAD_REQUEST, problems)),
            true if fields.len() == count => body.parse(),
            true => RawBody(Value::Object(fields).to_string().into()).parse(),
        }
    }

    fn order(self) -> Result<ShareSpec, HttpError> {
        let gpu = |text: &String| {
            let choice = text
                .parse()
                .map(GpuChoice::Index)
                .or_else(|_| text.parse().map(GpuChoice::Address));
            choice.map_err(|cause: String| {
                bad_value(cause, "write a PCI address, or an index such as 0")
            })
        };
        let policy = |Whole(number)| {
            number
                .try_into()
                .map_err(|cause: String| bad_value(cause, "the default is 1"))
        };
        let lease: Option<Duration> = self
            .lease
            .map(|text| duration("lease", &text))
            .transpose()?;
        Ok(ShareSpec {
            name: name(&self.name)?,
            pool: optional_name(self.pool.as_deref())?,
            gpu: self.gpu.as_ref().map(gpu).transpose()?,
            percent: self.percent.map(|own| own.0),
            memory_mib: self.memory_mib.0.into(),
            priority: self.priority.unwrap_or_default(),
            policy: self.policy.map(policy).transpose()?,
            lease,
            isolation: self.isolation.unwrap_or_default(),
        })
    }
}

fn in_path(text: &str) -> Result<Name, HttpError> {
    text.parse()
        .map_err(|_| HttpError::not_found("such share", "/v1/shares lists yours"))
}

/// List the caller's shares, or for an administrator all
#[utoipa::path(get, path = "/v1/shares", operation_id = "listShares", params(PoolFilter), responses((status = OK, description = "The shares", body = ShareList)))]
pub async fn list(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    Query(query): Query<PoolFilter>,
) -> Result<Json<ShareList>, HttpError> {
    Ok(Json(
        api.service.shares(&user, query.pool.as_deref()).await?,
    ))
}

/// Create a share
#[utoipa::path(
    post, path = "/v1/shares", operation_id = "createShare", params(KeyHeader), request_body = NewShare,
    responses((status = CREATED, description = "It is stored, and no longer pending unless that takes over 3 s", body = ShareResource)),
)]
pub async fn create(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    KeyedBody(body, key): KeyedBody,
) -> Result<Response, HttpError> {
    let share = api
        .service
        .create_share(&user, key, NewShare::of(&body)?.order()?)
        .await?;
    let location = format!("/v1/shares/{}", share.name);
    Ok((
        StatusCode::CREATED,
        [(header::LOCATION, location)],
        Json(share),
    )
        .into_response())
}

/// Get a share
#[utoipa::path(get, path = "/v1/shares/{name}", operation_id = "getShare", params(("name" = String, Path)), responses((status = OK, description = "The share", body = ShareResource)))]
pub async fn fetch(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    InPath(text): InPath,
) -> Result<Json<ShareResource>, HttpError> {
    Ok(Json(api.service.share(&user, &in_path(&text)?).await?))
}

/// Renew a share's lease
#[utoipa::path(post, path = "/v1/shares/{name}/renew", operation_id = "renewShare", params(("name" = String, Path)), responses((status = OK, description = "The share", body = ShareResource)))]
pub async fn renew(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    InPath(text): InPath,
) -> Result<Json<ShareResource>, HttpError> {
    Ok(Json(
        api.service.renew_share(&user, &in_path(&text)?).await?,
    ))
}

/// Remove a share that no container has
#[utoipa::path(
    delete, path = "/v1/shares/{name}", operation_id = "removeShare", params(("name" = String, Path), RemovalQuery),
    responses((status = OK, description = "It is gone", body = ShareResource), (status = ACCEPTED, description = "It is being removed", body = ShareResource)),
)]
pub async fn remove(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    InPath(text): InPath,
    Query(RemovalQuery { force }): Query<RemovalQuery>,
) -> Result<Response, HttpError> {
    let share = api
        .service
        .remove_share(user, in_path(&text)?, force == Some(true))
        .await?;
    let status = if share.state == ShareState::Removed {
        StatusCode::OK
    } else {
        StatusCode::ACCEPTED
    };
    Ok((status, Json(share)).into_response())
}
