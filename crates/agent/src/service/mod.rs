//! The service, which has a method for each thing that a caller may ask of the daemon.
//!
//! A front end, such as HTTP, finds out who is calling, has [`Service::authorize`] let that user
//! in, and calls one method. A method that creates something takes an idempotency key. No method
//! waits for a GPU for more than a few seconds: it stores the change, and the engine carries that
//! out.

mod action;
mod claims;
mod committer;
mod error;
mod gpus;
mod host;
mod jobs;
mod partitions;
mod pools;
mod queue;
mod requests;
mod shares;
mod snapshot;
mod templates;
mod usage;

use std::sync::{Arc, mpsc};

use vgpuctl_core::config::ApiRole;
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::ConfigSource;

use crate::pool::{AuthenticatedUser, SharedPoolState};
use crate::service::committer::PoolCommitter;

pub use action::{EngineAction, ReconcileMessage, ReconcileMessageSender};
pub use error::{ServiceError, ServiceErrorKind};
pub use jobs::JobSpec;
pub use partitions::{PartitionCallResult, PartitionOperationProgress};
pub use queue::off_thread;
pub use snapshot::{HostSnapshot, HostSnapshotCache};

pub struct Service {
    pub root: HostRoot,
    pub shared_state: Arc<SharedPoolState>,
    committer: PoolCommitter,
    source: ConfigSource,
    pub cache: Arc<HostSnapshotCache>,
    actions: mpsc::Sender<EngineAction>,
}

/// The access that a call needs.
#[derive(Clone, Copy)]
pub struct RequiredApiAccess {
    pub is_read: bool,
    /// The call is about pools, or about what is allocated from them.
    pub is_of_pools: bool,
}

impl Service {
    pub fn new(
        shared_state: Arc<SharedPoolState>,
        source: ConfigSource,
        cache: Arc<HostSnapshotCache>,
        actions: mpsc::Sender<EngineAction>,
    ) -> std::io::Result<Self> {
        Ok(Self {
            committer: PoolCommitter::start(shared_state.clone(), actions.clone())?,
            root: shared_state.host.root.clone(),
            shared_state,
            source,
            cache,
            actions,
        })
    }

    /// A reader may read, and an administrator may do all. A pool's users get to the pools whatever their role, and
    /// each method then goes by what is theirs.
    pub async fn authorize(
        &self,
        user: &AuthenticatedUser,
        role: Option<ApiRole>,
        needed: RequiredApiAccess,
    ) -> Result<(), ServiceError> {
        if role == Some(ApiRole::Administrator) || needed.is_read && role.is_some() {
            return Ok(());
        }
        if needed.is_of_pools {
            return self
                .pool_snapshot()
                .await?
                .check_access(user)
                .map_err(ServiceError::refusal);
        }
        let reason = if role.is_some() {
            "is a reader, and may change nothing"
        } else {
            "is not among `readers` in `[api]`"
        };
        Err(ServiceError::forbidden(format!(
            "{} {reason}",
            user.owner.name
        )))
    }

    /// Sends an action to the engine, unless the engine has stopped.
    pub fn tell_engine(&self, action: EngineAction) {
        _ = self.actions.send(action);
    }
}
