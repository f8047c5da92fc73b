//! Queueing for devices, and giving them back.

use std::cmp::Reverse;

use tokio::time::Instant;
use vgpuctl_api::request::{RequestList, RequestResource};
use vgpuctl_core::model::RequestState;

use crate::pool::requests::{self, RequestSpec};
use crate::pool::{IdempotencyKey, PoolRequest, PoolSnapshot, User};
use crate::service::pools::{CHANGE_PATIENCE, is_in};
use crate::service::queue::off_thread;
use crate::service::{Service, ServiceError};
use crate::view::request_resource;

fn show(snapshot: &PoolSnapshot, user: &User, id: u64) -> Result<RequestResource, ServiceError> {
    Ok(request_resource(
        requests::find(&snapshot.book, user, id).map_err(ServiceError::refusal)?,
        snapshot,
    ))
}

impl Service {
    /// Lists the holds, then the queue in order, and then, `with_ended`, the requests that have ended.
    pub async fn requests(
        &self,
        user: User,
        pool: Option<String>,
        with_ended: bool,
        limit: u32,
    ) -> Result<RequestList, ServiceError> {
        let snapshot = self.pool_snapshot().await?;
        off_thread(move || {
            let is_listed = |request: &&PoolRequest| {
                user.may_see(&request.owner)
                    && is_in(pool.as_deref(), &request.pool)
                    && (with_ended || request.ended.is_none())
            };
            let mut listed: Vec<&PoolRequest> =
                snapshot.book.requests.values().filter(is_listed).collect();
            listed.sort_by_key(|request| {
                (
                    request.ended.map(Reverse),
                    !request.has_devices(),
                    Reverse(request.terms.priority),
                    request.id,
                )
            });
            listed.truncate(limit as usize);
            Ok(RequestList {
                requests: listed
                    .into_iter()
                    .map(|request| request_resource(request, &snapshot))
                    .collect(),
            })
        })
        .await
    }

    pub async fn request(&self, user: &User, id: u64) -> Result<RequestResource, ServiceError> {
        show(&self.pool_snapshot().await?, user, id)
    }

    pub async fn create_request(
        &self,
        user: &User,
        key: Option<IdempotencyKey>,
        order: RequestSpec,
    ) -> Result<RequestResource, ServiceError> {
        let caller = user.clone();
        let (id, committed) = self
            .create(key, move |book, sight, now| {
                requests::submit(book, sight, now, &caller, &order)
            })
            .await?;
        if committed.outlook.get(id).is_some() {
            show(&committed, user, id)
        } else {
            self.request_after(&committed, user, id).await
        }
    }

    pub async fn set_priority(
        &self,
        user: &User,
        id: u64,
        priority: u32,
    ) -> Result<RequestResource, ServiceError> {
        let caller = user.clone();
        let committed = self
            .commit(move |book, sight, _| {
                requests::set_priority(book, sight, &caller, id, priority)
            })
            .await?;
        self.request_after(&committed, user, id).await
    }

    pub async fn release_request(
        &self,
        user: &User,
        id: u64,
    ) -> Result<RequestResource, ServiceError> {
        let caller = user.clone();
        let committed = self
            .commit(move |book, sight, now| requests::release(book, sight, now, &caller, id))
            .await?;
        self.request_after(&committed, user, id).await
    }

    /// Waits a little, for the scheduler to have seen the change and for what follows at once.
    async fn request_after(
        &self,
        committed: &PoolSnapshot,
        user: &User,
        id: u64,
    ) -> Result<RequestResource, ServiceError> {
        let is_moving = |request: &PoolRequest| match (request.phase, &request.ending) {
            (RequestState::Ending, Some(ending)) => ending.stop_at <= self.desk.now(),
            (phase, _) => phase == RequestState::Starting,
        };
        let is_settled = |now: &PoolSnapshot| {
            now.has_passed(committed) && !now.book.requests.get(&id).is_some_and(is_moving)
        };
        show(
            &self
                .pools_once(Instant::now() + CHANGE_PATIENCE, is_settled)
                .await?,
            user,
            id,
        )
    }
}
