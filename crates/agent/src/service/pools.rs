//! Reading the pools, and the ways in which partitions, requests, shares and templates are changed.

use std::time::Duration;

use vgpuctl_api::pool::{DeviceAttributes, PoolList};
use vgpuctl_core::model::{DeviceRef, Name, Problem, ProblemCode, Time};

use crate::pool::{
    IdempotencyKey, PoolContext, PoolSnapshot, PoolState, User, partitions, pool_problems,
};
use crate::service::queue::off_thread;
use crate::service::{Service, ServiceError};
use crate::view::{device_attributes, pool_resources};

/// The book is read just after the daemon's first run.
const START_PATIENCE: Duration = Duration::from_secs(3);
/// Most changes are made by then, which spares the client from polling.
pub const CHANGE_PATIENCE: Duration = Duration::from_secs(3);

impl Service {
    pub(super) async fn pool_snapshot(&self) -> Result<PoolSnapshot, ServiceError> {
        let is_known = |current: &Result<PoolSnapshot, Problem>| {
            !current
                .as_ref()
                .is_err_and(|problem| problem.code == ProblemCode::Starting)
        };
        _ = tokio::time::timeout(START_PATIENCE, self.desk.subscribe().wait_for(is_known)).await;
        Ok(self.desk.snapshot()?)
    }

    /// Commits a change, and gives the book just afterwards.
    pub(super) async fn commit(
        &self,
        edit: impl FnOnce(&mut PoolState, &PoolContext, Time) -> Result<(), Vec<Problem>>
        + Send
        + 'static,
    ) -> Result<PoolSnapshot, ServiceError> {
        let (_, snapshot) = self
            .create(None, |book, sight, now| edit(book, sight, now).map(|()| 0))
            .await?;
        Ok(snapshot)
    }

    /// The same, but once for each key. It also gives the number that `create` gave.
    pub(super) async fn create(
        &self,
        key: Option<IdempotencyKey>,
        create: impl FnOnce(&mut PoolState, &PoolContext, Time) -> Result<u64, Vec<Problem>>
        + Send
        + 'static,
    ) -> Result<(u64, PoolSnapshot), ServiceError> {
        self.pool_snapshot().await?;
        let edit = move |book: &mut PoolState, sight: &PoolContext, now: Time| {
            book.create_once(key, |book| create(book, sight, now))
        };
        self.committer.commit(Box::new(edit)).await
    }

    /// Gives up at `until`, or if the pools stand still.
    pub(super) async fn pools_once(
        &self,
        until: tokio::time::Instant,
        is_so: impl Fn(&PoolSnapshot) -> bool,
    ) -> Result<PoolSnapshot, ServiceError> {
        let is_over = |current: &Result<PoolSnapshot, Problem>| {
            current
                .iter()
                .all(|now| now.sight.halt.is_some() || is_so(now))
        };
        _ = tokio::time::timeout_at(until, self.desk.subscribe().wait_for(is_over)).await;
        Ok(self.desk.snapshot()?)
    }

    pub async fn pools(&self) -> Result<PoolList, ServiceError> {
        let snapshot = self.pool_snapshot().await?;
        let mut problems = [snapshot.store_problems.clone(), pool_problems(&snapshot)].concat();
        problems.extend(
            self.board
                .scene()
                .pool_stall
                .clone()
                .filter(|stall| !problems.contains(stall)),
        );
        off_thread(move || {
            Ok(PoolList {
                pools: pool_resources(&snapshot),
                problems,
            })
        })
        .await
    }

    /// Lists the GPUs of the pool that is `named`, or else of all the user's pools.
    pub async fn devices(
        &self,
        user: User,
        named: Option<Name>,
    ) -> Result<DeviceAttributes, ServiceError> {
        let snapshot = self.pool_snapshot().await?;
        off_thread(move || {
            let pools = user.pools_for(&snapshot.sight.pools, named.as_ref());
            let pools = if named.is_some() {
                pools.map_err(ServiceError::refusal)?
            } else {
                pools.unwrap_or_default()
            };
            Ok(device_attributes(pools.into_iter(), &snapshot, &user))
        })
        .await
    }

    /// Gives how many devices have left the quarantine.
    pub async fn unquarantine(&self, user: User, which: DeviceRef) -> Result<usize, ServiceError> {
        let edit = move |book: &mut PoolState, _: &PoolContext, _: Time| {
            partitions::unquarantine(book, &user, which)
                .map(|count| count as u64)
                .map_err(|problem| vec![problem])
        };
        Ok(self.create(None, edit).await?.0 as usize)
    }
}

/// A listing's filter lets every pool pass unless it names one.
pub(super) fn is_in(filter: Option<&str>, pool: &Name) -> bool {
    filter.is_none_or(|named| named == pool.as_str())
}
