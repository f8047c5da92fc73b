//! The routes of shares.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;
use utoipa::ToSchema;

use super::failure::{Name as InPath, Query, Raw, Whole};
use super::idempotency::{KeyHeader, Keyed};
use super::partitions::Removal;
use super::pools::{CHANGE_PATIENCE, OfPool, bad_value, duration, name, optional_name, refuse};
use super::{Api, Failure, off_thread};
use crate::daemon::engine::Action;
use crate::host::containers;
use crate::model::{Container, Name, Problem, Usage, undeliverable};
use crate::pool::shares::{self, GpuChoice, Isolation, Order, Priority};
use crate::pool::{Book, Partition, Sight, Snapshot, User, partitions};
use crate::view::share::{ShareList, ShareResource, ShareState};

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
    priority: Option<Priority>,
    /// xGPU's, from 0 to 6. By default that of the GPU's other shares, or else the pool's.
    policy: Option<Whole>,
    /// A time such as `30s`. If it passes with no renewal, the share is removed once no container has it.
    lease: Option<String>,
    /// Whether it is to be a MIG instance. By default `preferred`.
    isolation: Option<Isolation>,
}

impl NewShare {
    /// xGPU's two other settings are refused by name, unless they are off.
    fn of(body: &Raw) -> Result<Self, Failure> {
        let mut fields: serde_json::Map<String, Value> = body.parse()?;
        let (count, is_off) =
            (fields.len(), |value: &Value| value.is_null() || *value == false || *value == 0);
        fields.retain(|key, value| undeliverable(key).is_none() || !is_off(value));
        let problems: Vec<Problem> = fields.keys().filter_map(|key| undeliverable(key)).collect();
        match problems.is_empty() {
            false => Err(Failure(StatusCode::BAD_REQUEST, problems)),
            true if fields.len() == count => body.parse(),
            true => Raw(Value::Object(fields).to_string().into()).parse(),
        }
    }

    fn order(self) -> Result<Order, Failure> {
        let gpu = |text: &String| {
            let choice = text.parse().map(GpuChoice::Index).or_else(|_| text.parse().map(GpuChoice::Address));
            choice.map_err(|cause: String| bad_value(cause, "write a PCI address, or an index such as 0"))
        };
        let policy =
            |Whole(number)| number.try_into().map_err(|cause: String| bad_value(cause, "the default is 1"));
        let lease: Option<Duration> = self.lease.map(|text| duration("lease", &text)).transpose()?;
        Ok(Order {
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

fn in_path(text: &str) -> Result<Name, Failure> {
    text.parse().map_err(|_| Failure::not_found("such share", "/v1/shares lists yours"))
}

fn resource(
    snapshot: &Snapshot,
    running: &[Container],
    user: &User,
    name: &Name,
) -> Result<ShareResource, Failure> {
    let (partition, _) = shares::find(&snapshot.book, user, name).map_err(refuse)?;
    ShareResource::of(partition, snapshot, running).ok_or_else(Failure::no_route)
}

impl Api {
    /// The containers are looked for anew, which asks no driver. If they have changed, the keeper reads their use.
    async fn with_containers(&self) -> Result<(Snapshot, Vec<Container>), Failure> {
        let (snapshot, host) = (self.pools().await?, self.desk.host.clone());
        let running = off_thread(move || Ok(containers::scan(&host).containers)).await?;
        let ids = |all: &[Container]| Vec::from_iter(all.iter().map(|own| own.id.clone()));
        if ids(&running) != ids(&snapshot.sight.report.usage.containers) {
            _ = self.actions.send(Action::Pools);
        }
        Ok((snapshot, running))
    }
}

/// List the caller's shares, or for an administrator all
#[utoipa::path(get, path = "/v1/shares", operation_id = "listShares", params(OfPool), responses((status = OK, description = "The shares", body = ShareList)))]
pub async fn list(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Query(query): Query<OfPool>,
) -> Result<Json<ShareList>, Failure> {
    let (snapshot, running) = api.with_containers().await?;
    let own =
        snapshot.book.partitions.values().filter(|own| user.may_see(&own.owner) && query.has(&own.pool));
    Ok(Json(ShareList {
        shares: own.filter_map(|own| ShareResource::of(own, &snapshot, &running)).collect(),
    }))
}

/// Create a share
#[utoipa::path(
    post, path = "/v1/shares", operation_id = "createShare", params(KeyHeader), request_body = NewShare,
    responses((status = CREATED, description = "It is stored, and no longer pending unless that takes over 3 s", body = ShareResource)),
)]
pub async fn create(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Keyed(body, key): Keyed,
) -> Result<Response, Failure> {
    let (order, until) = (NewShare::of(&body)?.order()?, Instant::now() + CHANGE_PATIENCE);
    let (name, owner) = (order.name.clone(), user.clone());
    let create = move |book: &mut Book, sight: &Sight, now| shares::create(book, sight, now, &owner, &order);
    let committed = api.create_named(key, &name, create).await?;
    if let Err(failure) = api.outcome(&name, &committed).await {
        let forget = move |book: &mut Book, _: &Sight, _| {
            if book.partitions.get(&name).is_some_and(Partition::is_refused) {
                book.partitions.remove(&name);
            }
            Ok(())
        };
        _ = api.commit(forget).await;
        return Err(failure);
    }
    let is_pending =
        |now: &Snapshot| resource(now, &[], &user, &name).is_ok_and(|own| own.state == ShareState::Pending);
    let share = resource(&api.pools_once(until, |now| !is_pending(now)).await?, &[], &user, &name)?;
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("/v1/shares/{name}"))], Json(share)).into_response())
}

/// Get a share
#[utoipa::path(get, path = "/v1/shares/{name}", operation_id = "getShare", params(("name" = String, Path)), responses((status = OK, description = "The share", body = ShareResource)))]
pub async fn fetch(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(text): InPath,
) -> Result<Json<ShareResource>, Failure> {
    let (snapshot, running) = api.with_containers().await?;
    resource(&snapshot, &running, &user, &in_path(&text)?).map(Json)
}

/// Renew a share's lease
#[utoipa::path(post, path = "/v1/shares/{name}/renew", operation_id = "renewShare", params(("name" = String, Path)), responses((status = OK, description = "The share", body = ShareResource)))]
pub async fn renew(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(text): InPath,
) -> Result<Json<ShareResource>, Failure> {
    let (name, owner) = (in_path(&text)?, user.clone());
    let own = name.clone();
    let renew = move |book: &mut Book, _: &Sight, now| {
        shares::renew(book, &owner, &own, now).map_err(|own| vec![own])
    };
    let committed = api.commit(renew).await?;
    resource(&committed, &committed.sight.report.usage.containers, &user, &name).map(Json)
}

/// Remove a share that no container has
#[utoipa::path(
    delete, path = "/v1/shares/{name}", operation_id = "removeShare", params(("name" = String, Path), Removal),
    responses((status = OK, description = "It is gone", body = ShareResource), (status = ACCEPTED, description = "It is being removed", body = ShareResource)),
)]
pub async fn remove(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(text): InPath,
    Query(Removal { force }): Query<Removal>,
) -> Result<Response, Failure> {
    let name = in_path(&text)?;
    let last = resource(&api.pools().await?, &[], &user, &name)?.removed();
    let edit = move |book: &mut Book, sight: &Sight, usage: &Usage, name: &Name| {
        shares::find(book, &user, name).map_err(|problem| vec![problem])?;
        partitions::remove(book, sight, usage, &user, name, force == Some(true))
    };
    let (status, _) = api.disturb(name, edit).await?;
    let state = if status == StatusCode::OK { ShareState::Removed } else { ShareState::Removing };
    Ok((status, Json(ShareResource { state, ..last })).into_response())
}
