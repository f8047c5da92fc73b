//! Each thing that a caller may ask of the daemon.
//!
//! An edge, such as HTTP, finds out who is calling, has [`Service::authorize`] let that user in, and calls one method.
//! A method that creates something takes an idempotency key. No method waits for a GPU for more than a few seconds:
//! it stores the change, and the engine carries that out.

mod action;
mod committer;
mod error;
mod host;
mod jobs;
mod partitions;
mod pools;
mod queue;
mod requests;
mod shares;
mod snapshot;
mod templates;

use std::sync::{Arc, mpsc};

use vgpuctl_core::config::Role;
use vgpuctl_core::paths::Root;
use vgpuctl_host::ConfigSource;

use crate::pool::{SharedPoolState, User};
use crate::service::committer::Committer;

pub use action::{EngineAction, RunListener, RunMessage};
pub use error::{ServiceError, ServiceErrorKind};
pub use jobs::JobSpec;
pub use partitions::{Completion, PartitionOutcome};
pub use snapshot::{HostSnapshot, SnapshotCache};

pub struct Service {
    pub root: Root,
    desk: Arc<SharedPoolState>,
    committer: Committer,
    source: ConfigSource,
    board: Arc<SnapshotCache>,
    actions: mpsc::Sender<EngineAction>,
}

/// What a call reads or changes.
#[derive(Clone, Copy)]
pub struct NeededAccess {
    pub is_read: bool,
    /// The call is about pools, or about what is cut from them.
    pub is_of_pools: bool,
}

impl Service {
    pub fn new(
        desk: Arc<SharedPoolState>,
        source: ConfigSource,
        board: Arc<SnapshotCache>,
        actions: mpsc::Sender<EngineAction>,
    ) -> std::io::Result<Self> {
        Ok(Self {
            committer: Committer::start(desk.clone(), actions.clone())?,
            root: desk.host.root.clone(),
            desk,
            source,
            board,
            actions,
        })
    }

    /// A reader may read, and an administrator may do all. A pool's users get to the pools whatever their role, and
    /// each method then goes by what is theirs.
    pub async fn authorize(
        &self,
        user: &User,
        role: Option<Role>,
        needed: NeededAccess,
    ) -> Result<(), ServiceError> {
        if role == Some(Role::Administrator) || needed.is_read && role.is_some() {
            return Ok(());
        }
        if needed.is_of_pools {
            return self
                .pool_snapshot()
                .await?
                .admit(user)
                .map_err(ServiceError::refusal);
        }
        let lack = if role.is_some() {
            "is a reader, and may change nothing"
        } else {
            "is not among `readers` in `[api]`"
        };
        Err(ServiceError::forbidden(format!(
            "{} {lack}",
            user.owner.name
        )))
    }

    /// An engine that has stopped needs no telling.
    fn tell_engine(&self, action: EngineAction) {
        _ = self.actions.send(action);
    }
}
