//! The thread that stores users' changes to the pools. Those that wait at the same time share one transaction.

use std::io;
use std::sync::{Arc, mpsc};

use super::ServiceError;
use super::queue::{QueuedCall, turn};
use crate::pool::{PoolEdit, PoolSnapshot, SharedPoolState};
use crate::service::EngineAction;

/// This is more than there can be connections, but a caller that has gone leaves its change behind.
const MAX_WAITING: usize = 2048;
const MAX_IN_A_TRANSACTION: usize = 256;

/// This has the number of what was created, if anything was, and the book just afterwards.
type CommitResult = Result<(u64, PoolSnapshot), ServiceError>;
type QueuedEdit = (PoolEdit<'static, u64>, QueuedCall<CommitResult>);

pub struct Committer(mpsc::SyncSender<QueuedEdit>);

impl Committer {
    pub fn start(
        desk: Arc<SharedPoolState>,
        actions: mpsc::Sender<EngineAction>,
    ) -> io::Result<Self> {
        let (sender, changes) = mpsc::sync_channel(MAX_WAITING);
        let serve = move || {
            while let Ok(first) = changes.recv() {
                commit(
                    &desk,
                    [first]
                        .into_iter()
                        .chain(changes.try_iter())
                        .take(MAX_IN_A_TRANSACTION),
                );
                if desk.needs_pass() {
                    _ = actions.send(EngineAction::Pools);
                }
            }
        };
        std::thread::Builder::new()
            .name("committer".into())
            .spawn(serve)?;
        Ok(Self(sender))
    }

    /// A change that is answered with a failure has not been made, and will not be.
    pub async fn commit(&self, edit: PoolEdit<'static, u64>) -> CommitResult {
        let (turn, waiter) = turn();
        self.0
            .try_send((edit, turn))
            .map_err(|_| ServiceError::busy("too many changes are waiting"))?;
        waiter.wait().await?
    }
}

fn commit(desk: &SharedPoolState, changes: impl Iterator<Item = QueuedEdit>) {
    let (edits, callers): (Vec<_>, Vec<_>) = changes
        .filter_map(|(edit, turn)| Some((edit, turn.begin()?)))
        .unzip();
    match desk
        .change_all(edits)
        .and_then(|results| Ok((results, desk.snapshot()?)))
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
