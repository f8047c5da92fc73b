//! Creating, reading, renewing and removing shares.

use tokio::time::Instant;
use vgpuctl_api::share::{ShareList, ShareResource, ShareState};
use vgpuctl_core::model::{Container, HostUsers, Name, Time};
use vgpuctl_host::containers;

use crate::pool::shares::{self, ShareSpec};
use crate::pool::{
    IdempotencyKey, Partition, PoolContext, PoolSnapshot, PoolState, User, partitions,
};
use crate::service::pools::{CHANGE_PATIENCE, is_in};
use crate::service::queue::off_thread;
use crate::service::{Completion, EngineAction, Service, ServiceError};
use crate::view::share_resource;

fn show(
    snapshot: &PoolSnapshot,
    running: &[Container],
    user: &User,
    name: &Name,
) -> Result<ShareResource, ServiceError> {
    let partition = snapshot
        .book
        .partitions
        .get(name)
        .filter(|partition| user.may_see(&partition.owner));
    partition
        .and_then(|partition| share_resource(partition, snapshot, running))
        .ok_or_else(|| ServiceError::refusal(crate::pool::not_found("share", name)))
}

impl Service {
    pub async fn shares(&self, user: &User, pool: Option<&str>) -> Result<ShareList, ServiceError> {
        let (snapshot, running) = self.with_containers().await?;
        let listed = snapshot
            .book
            .partitions
            .values()
            .filter(|partition| user.may_see(&partition.owner) && is_in(pool, &partition.pool));
        Ok(ShareList {
            shares: listed
                .filter_map(|partition| share_resource(partition, &snapshot, &running))
                .collect(),
        })
    }

    pub async fn share(&self, user: &User, name: &Name) -> Result<ShareResource, ServiceError> {
        let (snapshot, running) = self.with_containers().await?;
        show(&snapshot, &running, user, name)
    }

    pub async fn create_share(
        &self,
        user: &User,
        key: Option<IdempotencyKey>,
        order: ShareSpec,
    ) -> Result<ShareResource, ServiceError> {
        let until = Instant::now() + CHANGE_PATIENCE;
        let name = order.name.clone();
        let caller = user.clone();
        let create = move |book: &mut PoolState, sight: &PoolContext, now: Time| {
            shares::create(book, sight, now, &caller, &order)
        };
        let committed = self.create_named(key, &name, create).await?;
        if let Err(error) = self.outcome(&name, &committed).await {
            let forget = move |book: &mut PoolState, _: &PoolContext, _: Time| {
                if book
                    .partitions
                    .get(&name)
                    .is_some_and(Partition::is_refused)
                {
                    book.partitions.remove(&name);
                }
                Ok(())
            };
            _ = self.commit(forget).await;
            return Err(error);
        }
        let is_pending = |now: &PoolSnapshot| {
            show(now, &[], user, &name).is_ok_and(|share| share.state == ShareState::Pending)
        };
        show(
            &self.pools_once(until, |now| !is_pending(now)).await?,
            &[],
            user,
            &name,
        )
    }

    pub async fn renew_share(
        &self,
        user: &User,
        name: &Name,
    ) -> Result<ShareResource, ServiceError> {
        let caller = user.clone();
        let renewed = name.clone();
        let committed = self
            .commit(move |book, _, now| {
                shares::renew(book, &caller, &renewed, now).map_err(|problem| vec![problem])
            })
            .await?;
        show(
            &committed,
            &committed.sight.report.observed.usage.containers,
            user,
            name,
        )
    }

    /// Gives the share as removed, or as still being removed.
    pub async fn remove_share(
        &self,
        user: User,
        name: Name,
        force: bool,
    ) -> Result<ShareResource, ServiceError> {
        let mut share = show(&self.pool_snapshot().await?, &[], &user, &name)?.removed();
        let edit =
            move |book: &mut PoolState, sight: &PoolContext, usage: &HostUsers, name: &Name| {
                shares::find(book, &user, name).map_err(|problem| vec![problem])?;
                partitions::remove(book, sight, usage, &user, name, force)
            };
        if self.disturb(name, edit).await?.completion == Completion::InProgress {
            share.state = ShareState::Removing;
        }
        Ok(share)
    }

    /// The containers are looked for anew, which asks no driver. If they have changed, the keeper reads their use.
    async fn with_containers(&self) -> Result<(PoolSnapshot, Vec<Container>), ServiceError> {
        let (snapshot, host) = (self.pool_snapshot().await?, self.desk.host.clone());
        let running = off_thread(move || Ok(containers::scan(&host).containers)).await?;
        let ids = |all: &[Container]| Vec::from_iter(all.iter().map(|own| own.id.clone()));
        if ids(&running) != ids(&snapshot.sight.report.observed.usage.containers) {
            self.tell_engine(EngineAction::Pools);
        }
        Ok((snapshot, running))
    }
}
