//! The calls that queue a request for devices, and give the devices back.

use std::time::Duration;

use tokio::time::Instant;
use vgpuctl_api::request::{RequestList, RequestResource};
use vgpuctl_core::model::{RequestState, WallTime};

use crate::pool::requests::{self, CompleteRequest, RequestSpec};
use crate::pool::{
    AuthenticatedUser, IdempotencyKey, PoolHostContext, PoolInventory, PoolRequest, PoolSnapshot,
    PoolState, extension,
};
use crate::service::pools::{CHANGE_TIMEOUT, matches_pool_filter};
use crate::service::queue::off_thread;
use crate::service::{Service, ServiceError};
use crate::view::{preview_resource, request_resource};

fn find_request(
    snapshot: &PoolSnapshot,
    user: &AuthenticatedUser,
    id: u64,
) -> Result<RequestResource, ServiceError> {
    let request = requests::find(&snapshot.state, user, id).map_err(ServiceError::refusal)?;
    Ok(request_resource(request, snapshot))
}

impl Service {
    /// Lists the holds, then the queue in order, and then the ended requests if `with_ended` is
    /// set.
    pub async fn requests(
        &self,
        user: AuthenticatedUser,
        pool: Option<String>,
        with_ended: bool,
        limit: u32,
    ) -> Result<RequestList, ServiceError> {
        let snapshot = self.pool_snapshot().await?;
        off_thread(move || {
            let is_listed = |request: &&PoolRequest| {
                user.may_see(&request.owner)
                    && matches_pool_filter(pool.as_deref(), &request.pool)
                    && (with_ended || request.ended.is_none())
            };
            let mut listed: Vec<&PoolRequest> =
                snapshot.state.requests.values().filter(is_listed).collect();
            listed.sort_by_key(|request| request.list_order());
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

    pub async fn request(
        &self,
        user: &AuthenticatedUser,
        id: u64,
    ) -> Result<RequestResource, ServiceError> {
        find_request(&self.pool_snapshot().await?, user, id)
    }

    pub async fn create_request(
        &self,
        user: &AuthenticatedUser,
        key: Option<IdempotencyKey>,
        spec: RequestSpec,
    ) -> Result<RequestResource, ServiceError> {
        let caller = user.clone();
        let submit = move |state: &mut PoolState, context: &PoolHostContext, now: WallTime| {
            requests::submit(state, context, now, &caller, &spec)
        };
        let (id, committed) = self.create(key, submit).await?;
        self.new_request(user, id, committed).await
    }

    /// Queues a request whose template is its cluster's, and has been applied.
    pub async fn create_complete_request(
        &self,
        user: &AuthenticatedUser,
        key: Option<IdempotencyKey>,
        complete: CompleteRequest,
    ) -> Result<RequestResource, ServiceError> {
        let caller = user.clone();
        let submit = move |state: &mut PoolState, context: &PoolHostContext, now: WallTime| {
            requests::submit_complete(state, context, now, &caller, &complete)
        };
        let (id, committed) = self.create(key, submit).await?;
        self.new_request(user, id, committed).await
    }

    /// Says what would become of a request, and stores nothing.
    pub async fn preview_request(
        &self,
        user: &AuthenticatedUser,
        complete: CompleteRequest,
    ) -> Result<RequestResource, ServiceError> {
        let snapshot = self.pool_snapshot().await?;
        let user = user.clone();
        let now = self.shared_state.now();
        off_thread(move || {
            let context = &snapshot.context;
            let mut state = PoolState::clone(&snapshot.state);
            let id = requests::submit_complete(&mut state, context, now, &user, &complete)
                .map_err(ServiceError::refusals)?;
            let request = requests::find(&state, &user, id).map_err(ServiceError::refusal)?;
            let pool = context.pool(&request.pool);
            let input = PoolInventory::of(&pool, &state, context).scheduler_input(now);
            Ok(preview_resource(request, &pool, input, usize::MAX))
        })
        .await
    }

    pub async fn extend_request(
        &self,
        user: &AuthenticatedUser,
        key: Option<IdempotencyKey>,
        id: u64,
        more: Duration,
    ) -> Result<RequestResource, ServiceError> {
        let caller = user.clone();
        let extend = move |state: &mut PoolState, context: &PoolHostContext, now: WallTime| {
            extension::extend(state, context, now, &caller, id, more).map(|()| id)
        };
        let (_, committed) = self.create(key, extend).await?;
        self.request_after(&committed, user, id).await
    }

    async fn new_request(
        &self,
        user: &AuthenticatedUser,
        id: u64,
        committed: PoolSnapshot,
    ) -> Result<RequestResource, ServiceError> {
        if committed.estimates.get(id).is_some() {
            find_request(&committed, user, id)
        } else {
            self.request_after(&committed, user, id).await
        }
    }

    pub async fn set_priority(
        &self,
        user: &AuthenticatedUser,
        id: u64,
        priority: u32,
    ) -> Result<RequestResource, ServiceError> {
        let caller = user.clone();
        let committed = self
            .commit(move |state, context, _| {
                requests::set_priority(state, context, &caller, id, priority)
            })
            .await?;
        self.request_after(&committed, user, id).await
    }

    pub async fn release_request(
        &self,
        user: &AuthenticatedUser,
        id: u64,
    ) -> Result<RequestResource, ServiceError> {
        let caller = user.clone();
        let committed = self
            .commit(move |state, context, now| requests::release(state, context, now, &caller, id))
            .await?;
        self.request_after(&committed, user, id).await
    }

    /// Waits a little for the scheduler to have seen the change and for what follows at once, and
    /// returns the request.
    async fn request_after(
        &self,
        committed: &PoolSnapshot,
        user: &AuthenticatedUser,
        id: u64,
    ) -> Result<RequestResource, ServiceError> {
        let is_moving = |request: &PoolRequest| match (request.phase, &request.ending) {
            (RequestState::Ending, Some(ending)) => ending.stop_at <= self.shared_state.now(),
            (phase, _) => phase == RequestState::Starting,
        };
        let is_settled = |snapshot: &PoolSnapshot| {
            snapshot.has_reconciled(committed)
                && !snapshot.state.requests.get(&id).is_some_and(is_moving)
        };
        let snapshot = self
            .wait_for_pools(Instant::now() + CHANGE_TIMEOUT, is_settled)
            .await?;
        find_request(&snapshot, user, id)
    }
}
