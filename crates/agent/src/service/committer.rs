//! The thread that stores users' changes to the pools. Changes that wait at the same time share one
//! transaction.

use std::io;
use std::sync::{Arc, mpsc};

use super::ServiceError;
use super::queue::{QueuedCallResponder, queued_call};
use crate::pool::{PoolSnapshot, PoolStateEdit, SharedPoolState};
use crate::service::EngineAction;

/// The limit is above that on connections, as a caller that has gone leaves its change behind.
const MAX_WAITING_EDITS: usize = 2048;
const MAX_IN_A_TRANSACTION: usize = 256;

/// The number of what was created, if anything was, and the pools' state just afterwards.
type PoolCommitResult = Result<(u64, PoolSnapshot), ServiceError>;
type QueuedPoolEdit = (
    PoolStateEdit<'static, u64>,
    QueuedCallResponder<PoolCommitResult>,
);

pub struct PoolCommitter(mpsc::SyncSender<QueuedPoolEdit>);

impl PoolCommitter {
    pub fn start(
        shared_state: Arc<SharedPoolState>,
        actions: mpsc::Sender<EngineAction>,
    ) -> io::Result<Self> {
        let (sender, changes) = mpsc::sync_channel(MAX_WAITING_EDITS);
        let serve = move || {
            while let Ok(first) = changes.recv() {
                let waiting = std::iter::once(first).chain(changes.try_iter());
                commit(&shared_state, waiting.take(MAX_IN_A_TRANSACTION));
                if shared_state.needs_pass() {
                    _ = actions.send(EngineAction::Pools);
                }
            }
        };
        std::thread::Builder::new()
            .name("committer".into())
            .spawn(serve)?;
        Ok(Self(sender))
    }

    /// Stores a change. A change that is answered with a failure has not been made, and will not
    /// be.
    pub async fn commit(&self, edit: PoolStateEdit<'static, u64>) -> PoolCommitResult {
        let (call, pending) = queued_call();
        self.0
            .try_send((edit, call))
            .map_err(|_| ServiceError::busy("too many changes are waiting"))?;
        pending.wait().await?
    }
}

fn commit(shared_state: &SharedPoolState, changes: impl Iterator<Item = QueuedPoolEdit>) {
    let (edits, callers): (Vec<_>, Vec<_>) = changes
        .filter_map(|(edit, call)| Some((edit, call.begin()?)))
        .unzip();
    match shared_state
        .change_all(edits)
        .and_then(|results| Ok((results, shared_state.snapshot()?)))
    {
        Ok((results, snapshot)) => {
            for (caller, result) in callers.into_iter().zip(results) {
                _ = caller.send(
                    result
                        .map(|created| (created, snapshot.clone()))
                        .map_err(ServiceError::refusals),
                );
            }
        }
        Err(problem) => {
            for caller in callers {
                _ = caller.send(Err(problem.clone().into()));
            }
        }
    }
}
