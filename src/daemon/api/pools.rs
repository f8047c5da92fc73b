//! The routes of pools, and what those of partitions, requests, templates and shares have in common.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::failure::{Name as InPath, Query};
use super::{Api, Failure, TEMPLATES_ROUTE, off_thread};
use crate::model::{DeviceRef, Kind, Name, Problem};
use crate::pool::{Book, IdempotencyKey, Sight, Snapshot, Time, User, partitions};
use crate::view::pool::{DeviceAttributes, PoolList, PoolResource, troubles};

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

/// The book is read just after the daemon's first run.
const START_PATIENCE: Duration = Duration::from_secs(3);
/// Most changes are made by then, which spares the client from polling.
pub const CHANGE_PATIENCE: Duration = Duration::from_secs(3);

pub fn refusal(problems: Vec<Problem>) -> Failure {
    let status = match problems.first().map(|first| (first.kind, &*first.code)) {
        Some((_, "not-found")) => StatusCode::NOT_FOUND,
        Some((_, "forbidden")) => StatusCode::FORBIDDEN,
        Some((_, "too-many")) => StatusCode::TOO_MANY_REQUESTS,
        Some(
            (Kind::Blocked, _) | (_, "name-taken" | "no-room" | "wrong-state" | "paused" | "config-invalid"),
        ) => StatusCode::CONFLICT,
        Some((Kind::Invalid, _)) => StatusCode::UNPROCESSABLE_ENTITY,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    Failure(status, problems)
}

pub fn refuse(problem: Problem) -> Failure {
    refusal(vec![problem])
}

pub fn bad_value(message: impl Into<String>, remedy: &str) -> Failure {
    refuse(Problem::invalid("bad-value", message, remedy))
}

pub fn name(text: &str) -> Result<Name, Failure> {
    text.parse().map_err(|cause: String| bad_value(cause, "write one such as lab-1"))
}

pub fn optional_name(text: Option<&str>) -> Result<Option<Name>, Failure> {
    text.map(name).transpose()
}

/// `2h`, `0d0h1m` or `75h3m0s`. Nothing is zero.
pub fn duration(key: &str, text: &str) -> Result<Duration, Failure> {
    let parsed =
        if text.trim().is_empty() { Ok(Duration::ZERO) } else { humantime::parse_duration(text.trim()) };
    let shown: String = text.chars().take(64).collect();
    parsed.map_err(|_| {
        bad_value(format!("`{key}` is {shown:?}, which is not a time"), "write one such as 90m or 1d12h0m")
    })
}

/// A number, as that or as text; or `low`, `medium` or `high`, for 1, 101 and 201.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "`priority` is neither a number nor text")]
pub enum Priority {
    Number(super::failure::Whole),
    Text(String),
}

impl Priority {
    pub fn number(&self) -> Result<u32, Failure> {
        let text = match self {
            Self::Number(number) => return Ok(number.0),
            Self::Text(text) => text.trim().to_ascii_lowercase(),
        };
        let band = [("low", 1), ("medium", 101), ("high", 201)].into_iter().find(|(name, _)| *name == text);
        band.map(|(_, number)| number)
            .or(text.parse().ok())
            .ok_or_else(|| bad_value("`priority` is not a number", "write 1 to 300, or low, medium or high"))
    }
}

impl Api {
    pub(super) async fn pools(&self) -> Result<Snapshot, Failure> {
        let is_known = |current: &Result<Snapshot, Problem>| {
            !current.as_ref().is_err_and(|problem| problem.code == "starting")
        };
        _ = tokio::time::timeout(START_PATIENCE, self.desk.subscribe().wait_for(is_known)).await;
        Ok(self.desk.snapshot()?)
    }

    /// Commits a change, and gives the book just afterwards.
    pub(super) async fn commit(
        &self,
        edit: impl FnOnce(&mut Book, &Sight, Time) -> Result<(), Vec<Problem>> + Send + 'static,
    ) -> Result<Snapshot, Failure> {
        let (_, snapshot) = self.create(None, |book, sight, now| edit(book, sight, now).map(|()| 0)).await?;
        Ok(snapshot)
    }

    /// The same, but once for each key. It also gives the number that `create` gave.
    pub(super) async fn create(
        &self,
        key: Option<IdempotencyKey>,
        create: impl FnOnce(&mut Book, &Sight, Time) -> Result<u64, Vec<Problem>> + Send + 'static,
    ) -> Result<(u64, Snapshot), Failure> {
        self.pools().await?;
        let edit = move |book: &mut Book, sight: &Sight, now: Time| {
            book.create_once(key, |book| create(book, sight, now))
        };
        self.committer.commit(Box::new(edit)).await
    }

    /// Gives up at `until`, or if the pools stand still.
    pub(super) async fn pools_once(
        &self,
        until: tokio::time::Instant,
        is_so: impl Fn(&Snapshot) -> bool,
    ) -> Result<Snapshot, Failure> {
        let is_over = |current: &Result<Snapshot, Problem>| {
            current.iter().all(|now| now.sight.halt.is_some() || is_so(now))
        };
        _ = tokio::time::timeout_at(until, self.desk.subscribe().wait_for(is_over)).await;
        Ok(self.desk.snapshot()?)
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct OfPool {
    /// Only those of this pool.
    #[serde(alias = "allocation_id")]
    pub pool: Option<String>,
}

impl OfPool {
    pub fn has(&self, pool: &Name) -> bool {
        self.pool.as_ref().is_none_or(|named| named == pool.as_str())
    }
}

/// List the pools
#[utoipa::path(get, path = "/v1/pools", operation_id = "listPools", responses((status = OK, description = "The pools", body = PoolList)))]
pub async fn list(State(api): State<Arc<Api>>) -> Result<Json<PoolList>, Failure> {
    let snapshot = api.pools().await?;
    // The scene has what the last pass met, and the book may have changed since.
    let mut problems = [snapshot.store_problems.clone(), troubles(&snapshot)].concat();
    problems.extend(api.board.scene().pool_stall.clone().filter(|stall| !problems.contains(stall)));
    off_thread(move || Ok(Json(PoolList { pools: PoolResource::all(&snapshot), problems }))).await
}

/// List the GPUs of the caller's pools, with what is free on each, and the caller's devices
#[utoipa::path(get, path = "/v1/devices", operation_id = "listDeviceAttributes", params(OfPool), responses((status = OK, description = "The GPUs", body = DeviceAttributes)))]
pub async fn devices(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Query(query): Query<OfPool>,
) -> Result<Json<DeviceAttributes>, Failure> {
    let (snapshot, named) = (api.pools().await?, optional_name(query.pool.as_deref())?);
    off_thread(move || {
        let pools = user.pools_for(&snapshot.sight.pools, named.as_ref());
        let pools = if named.is_some() { pools.map_err(refuse)? } else { pools.unwrap_or_default() };
        Ok(Json(DeviceAttributes::of(pools.into_iter(), &snapshot, &user)))
    })
    .await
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
    let unquarantine = move |book: &mut Book, _: &Sight, _: Time| {
        partitions::unquarantine(book, &user, which)
            .map(|count| count as u64)
            .map_err(|problem| vec![problem])
    };
    let (devices, _) = api.create(None, unquarantine).await?;
    Ok(Json(Unquarantined { devices: devices as usize }))
}
