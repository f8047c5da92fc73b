//! The routes of requests.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::failure::{Body, Name as InPath, Query, Whole, limit};
use super::idempotency::{KeyHeader, Keyed};
use super::pools::{CHANGE_PATIENCE, OfPool, Priority, duration, optional_name, refuse};
use super::{Api, Failure, off_thread};
use crate::pool::requests::{self, MAX_OPEN, Order};
use crate::pool::{Phase, Request, Snapshot, User};
use crate::view::request::{RequestList, RequestResource};

/// What is given overrides the template. No field takes a command.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRequest {
    template: Option<String>,
    /// By default the first of the caller's that has room now, or else the first that could have.
    pool: Option<String>,
    /// How many devices, by default 1.
    size: Option<Whole>,
    /// With neither this nor `memory_gb`, each device is the largest vGPU.
    #[serde(rename = "type")]
    #[schema(example = "A100D-1-10C")]
    type_name: Option<String>,
    /// At least so much for each device.
    memory_gb: Option<Whole>,
    /// Words of the card's name.
    model: Option<String>,
    /// More than 1 is refused.
    nodes: Option<Whole>,
    /// From 1 to 300, by default 101.
    priority: Option<Priority>,
    /// Required, unless the template has it.
    #[schema(example = "2h")]
    duration: Option<String>,
    idle_timeout: Option<String>,
    /// It may end holds of a lower priority, if its owner is an administrator or among the pool's `evictors`.
    may_evict: Option<bool>,
    /// After a failure or an eviction.
    requeue_on_failure: Option<bool>,
}

impl NewRequest {
    fn order(self) -> Result<Order, Failure> {
        let time = |key, text: Option<String>| text.map(|text| duration(key, &text)).transpose();
        Ok(Order {
            template: optional_name(self.template.as_deref())?,
            pool: optional_name(self.pool.as_deref())?,
            nodes: self.nodes.map(|own| own.0),
            size: self.size.map(|own| own.0),
            type_name: self.type_name,
            model: self.model,
            memory_gb: self.memory_gb.map(|own| own.0),
            priority: self.priority.map(|own| own.number()).transpose()?,
            duration: time("duration", self.duration)?,
            idle_timeout: time("idle_timeout", self.idle_timeout)?,
            may_evict: self.may_evict,
            requeue_on_failure: self.requeue_on_failure,
        })
    }
}

fn in_path(text: &str) -> Result<u64, Failure> {
    text.parse().map_err(|_| Failure::not_found("such request", "/v1/requests lists yours"))
}

fn show(snapshot: &Snapshot, user: &User, id: u64) -> Result<Json<RequestResource>, Failure> {
    Ok(Json(RequestResource::of(requests::find(&snapshot.book, user, id).map_err(refuse)?, snapshot)))
}

impl Api {
    /// Waits a little, for the scheduler to have seen the change and for what follows at once.
    async fn request_after(
        &self,
        committed: &Snapshot,
        user: &User,
        id: u64,
    ) -> Result<Json<RequestResource>, Failure> {
        let is_moving = |request: &Request| match (request.phase, &request.ending) {
            (Phase::Ending, Some(ending)) => ending.stop_at <= self.desk.now(),
            (phase, _) => phase == Phase::Starting,
        };
        let is_settled =
            |now: &Snapshot| now.has_passed(committed) && !now.book.requests.get(&id).is_some_and(is_moving);
        show(&self.pools_once(Instant::now() + CHANGE_PATIENCE, is_settled).await?, user, id)
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    /// Also those that have ended.
    all: Option<bool>,
    #[param(minimum = 1, maximum = 10000, default = 100)]
    limit: Option<u32>,
}

/// List the caller's requests, or for an administrator all
#[utoipa::path(get, path = "/v1/requests", operation_id = "listRequests", params(OfPool, ListQuery), responses((status = OK, description = "The requests", body = RequestList)))]
pub async fn list(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Query(pool): Query<OfPool>,
    Query(query): Query<ListQuery>,
) -> Result<Json<RequestList>, Failure> {
    let (limit, snapshot) = (limit(query.limit, MAX_OPEN as u32)?, api.pools().await?);
    off_thread(move || {
        let is_listed = |request: &&Request| {
            user.may_see(&request.owner)
                && pool.has(&request.pool)
                && (query.all == Some(true) || request.ended.is_none())
        };
        let mut own: Vec<&Request> = snapshot.book.requests.values().filter(is_listed).collect();
        own.sort_by_key(|request| {
            (request.ended.map(Reverse), !request.has_devices(), Reverse(request.terms.priority), request.id)
        });
        Ok(Json(RequestList {
            requests: own
                .into_iter()
                .take(limit as usize)
                .map(|request| RequestResource::of(request, &snapshot))
                .collect(),
        }))
    })
    .await
}

/// Queue for devices, to hold them for a time
#[utoipa::path(post, path = "/v1/requests", operation_id = "createRequest", params(KeyHeader), request_body = NewRequest, responses((status = CREATED, description = "It is stored", body = RequestResource)))]
pub async fn create(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Keyed(body, key): Keyed,
) -> Result<Response, Failure> {
    let order = body.parse::<NewRequest>()?.order()?;
    let caller = user.clone();
    let (id, committed) =
        api.create(key, move |book, sight, now| requests::submit(book, sight, now, &caller, &order)).await?;
    let has_its_place = committed.outlook.get(id).is_some();
    let request = if has_its_place {
        show(&committed, &user, id)?
    } else {
        api.request_after(&committed, &user, id).await?
    };
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("/v1/requests/{id}"))], request).into_response())
}

/// Get a request
#[utoipa::path(get, path = "/v1/requests/{id}", operation_id = "getRequest", params(("id" = u64, Path)), responses((status = OK, description = "The request", body = RequestResource)))]
pub async fn fetch(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
) -> Result<Json<RequestResource>, Failure> {
    show(&api.pools().await?, &user, in_path(&id)?)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestChange {
    priority: Priority,
}

/// Change the priority of a request in the queue
#[utoipa::path(patch, path = "/v1/requests/{id}", operation_id = "changeRequest", params(("id" = u64, Path)), request_body = RequestChange, responses((status = OK, description = "The request", body = RequestResource)))]
pub async fn change(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
    Body(asked): Body<RequestChange>,
) -> Result<Json<RequestResource>, Failure> {
    let (id, priority, caller) = (in_path(&id)?, asked.priority.number()?, user.clone());
    let committed =
        api.commit(move |book, sight, _| requests::set_priority(book, sight, &caller, id, priority)).await?;
    api.request_after(&committed, &user, id).await
}

/// Take a request out of the queue, or end its hold
#[utoipa::path(post, path = "/v1/requests/{id}/release", operation_id = "releaseRequest", params(("id" = u64, Path)), responses((status = OK, description = "The request, which may still be ending", body = RequestResource)))]
pub async fn release(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
) -> Result<Json<RequestResource>, Failure> {
    let (id, caller) = (in_path(&id)?, user.clone());
    let committed =
        api.commit(move |book, sight, now| requests::release(book, sight, now, &caller, id)).await?;
    api.request_after(&committed, &user, id).await
}
