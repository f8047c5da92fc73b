//! Creating, reading, resetting and removing partitions.

use tokio::time::Instant;
use vgpuctl_core::model::{HostUsers, Name, Problem, ProblemCode, Time};

use crate::pool::partitions::{self, PartitionSpec};
use crate::pool::{
    IdempotencyKey, Partition, PartitionOperation, PoolContext, PoolSnapshot, PoolState, User,
};
use crate::service::pools::{CHANGE_PATIENCE, is_in};
use crate::service::queue::off_thread;
use crate::service::{Arc, Service, ServiceError};

/// A partition, with the look at the host that its state is judged by.
pub struct PartitionOutcome {
    pub partition: Partition,
    pub sight: Arc<PoolContext>,
    pub completion: Completion,
}

/// How far the operation that was asked for has come.
#[derive(Clone, Copy, PartialEq)]
pub enum Completion {
    InProgress,
    Done,
    /// The partition is gone, and is given as it last was.
    Removed,
}

impl Service {
    pub async fn partitions(
        &self,
        user: &User,
        pool: Option<&str>,
    ) -> Result<(Vec<Partition>, Arc<PoolContext>), ServiceError> {
        let PoolSnapshot { book, sight, .. } = self.pool_snapshot().await?;
        let listed = book
            .partitions
            .values()
            .filter(|partition| user.may_see(&partition.owner) && is_in(pool, &partition.pool));
        Ok((listed.cloned().collect(), sight))
    }

    pub async fn partition(
        &self,
        user: &User,
        name: &Name,
    ) -> Result<(Partition, Arc<PoolContext>), ServiceError> {
        let PoolSnapshot { book, sight, .. } = self.pool_snapshot().await?;
        Ok((
            partitions::find(&book, user, name)
                .map_err(ServiceError::refusal)?
                .clone(),
            sight,
        ))
    }

    pub async fn create_partition(
        &self,
        user: User,
        key: Option<IdempotencyKey>,
        order: PartitionSpec,
    ) -> Result<PartitionOutcome, ServiceError> {
        let name = order.name.clone();
        let create = move |book: &mut PoolState, sight: &PoolContext, now: Time| {
            partitions::create(book, sight, now, &user, &order)
        };
        self.outcome(&name, &self.create_named(key, &name, create).await?)
            .await
    }

    pub async fn remove_partition(
        &self,
        user: User,
        name: Name,
        force: bool,
    ) -> Result<PartitionOutcome, ServiceError> {
        self.disturb(name, move |book, sight, usage, name| {
            partitions::remove(book, sight, usage, &user, name, force)
        })
        .await
    }

    pub async fn reset_partition(
        &self,
        user: User,
        name: Name,
        relocatable: bool,
    ) -> Result<PartitionOutcome, ServiceError> {
        self.disturb(name, move |book, sight, usage, name| {
            partitions::reset(book, sight, usage, &user, name, relocatable)
        })
        .await
    }

    /// Creates a partition or a share, once for each key.
    pub(super) async fn create_named(
        &self,
        key: Option<IdempotencyKey>,
        name: &Name,
        create: impl FnOnce(&mut PoolState, &PoolContext, Time) -> Result<(), Vec<Problem>>
        + Send
        + 'static,
    ) -> Result<PoolSnapshot, ServiceError> {
        let own = name.clone();
        let create = move |book: &mut PoolState, sight: &PoolContext, now: Time| {
            create(book, sight, now)?;
            Ok(book
                .partitions
                .get(&own)
                .map_or(0, |partition| partition.serial))
        };
        let (serial, committed) = self.create(key, create).await?;
        if committed
            .book
            .partitions
            .get(name)
            .is_none_or(|partition| partition.serial != serial)
        {
            let message = format!(
                "{name} was created under this idempotency key, and has been removed since"
            );
            return Err(ServiceError::refusal(Problem::failed(
                ProblemCode::WrongState,
                message,
                "use a new key to create another",
            )));
        }
        Ok(committed)
    }

    /// Waits a little for the operation that `committed` has begun on a partition.
    pub(super) async fn outcome(
        &self,
        name: &Name,
        committed: &PoolSnapshot,
    ) -> Result<PartitionOutcome, ServiceError> {
        let until = Instant::now() + CHANGE_PATIENCE;
        let asked = committed
            .book
            .partitions
            .get(name)
            .ok_or_else(|| ServiceError::refusal(crate::pool::not_found("partition", name)))?;
        // Once the partition is gone, anybody may have taken its name.
        let current = |now: &PoolSnapshot| {
            now.book
                .partitions
                .get(name)
                .filter(|found| found.serial == asked.serial)
                .cloned()
        };
        let is_over =
            |now: &PoolSnapshot| current(now).is_none_or(|partition| partition.is_at_rest());
        let mut now = self.pools_once(until, is_over).await?;
        if current(&now).is_some_and(|partition| {
            partition.operation == PartitionOperation::Failed && partition.relocatable
        }) {
            now = self
                .pools_once(until, |later| later.has_passed(&now) && is_over(later))
                .await?;
        }
        let (partition, completion) = match current(&now) {
            None => (asked.clone(), Completion::Removed),
            Some(partition) if !partition.is_at_rest() => (partition, Completion::InProgress),
            Some(partition) if partition.errors.is_empty() => (partition, Completion::Done),
            Some(partition) => return Err(ServiceError::refusals(partition.errors)),
        };
        Ok(PartitionOutcome {
            partition,
            sight: now.sight,
            completion,
        })
    }

    /// Makes a change that a guest would suffer from. The guests are looked for anew, which asks no driver.
    pub(super) async fn disturb(
        &self,
        name: Name,
        edit: impl FnOnce(&mut PoolState, &PoolContext, &HostUsers, &Name) -> Result<(), Vec<Problem>>
        + Send
        + 'static,
    ) -> Result<PartitionOutcome, ServiceError> {
        let host = self.desk.host.clone();
        let scene = self.board.scene();
        let usage = off_thread(move || {
            let mut usage = crate::reconcile::claims(&host, &scene.config);
            vgpuctl_host::scan_holders(&host, &mut usage);
            Ok(usage)
        })
        .await?;
        let edited = name.clone();
        let committed = self
            .commit(move |book, sight, _| edit(book, sight, &usage, &edited))
            .await?;
        self.outcome(&name, &committed).await
    }
}
