//! The calls that read the host and its history, or ask for a run.

use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use vgpuctl_api::history::HistoryEntry;
use vgpuctl_api::plan::ApplyRequest;
use vgpuctl_core::model::{Problem, ProblemCode};

use crate::history::{self, ChangeCause, HistoryFilter};
use crate::pool::AuthenticatedUser;
use crate::reconcile::pause_refusal;
use crate::service::queue::off_thread;
use crate::service::{Arc, EngineAction, HostSnapshot, ReconcileMessage, Service, ServiceError};

/// A first run that has nothing to do is over within this time, which spares an early client a
/// refusal.
const START_TIMEOUT: Duration = Duration::from_secs(1);

impl Service {
    /// The engine keeps the snapshot fresh for as long as somebody reads it.
    pub fn note_read(&self) {
        if self.cache.note_read() {
            self.tell_engine(EngineAction::Observe);
        }
    }

    /// Returns the host as the engine last saw it. The call fails until the engine has observed the
    /// host.
    pub async fn host_snapshot(&self) -> Result<Arc<HostSnapshot>, ServiceError> {
        let snapshot = self.cache.first_snapshot(START_TIMEOUT).await;
        match snapshot.observed_at {
            Some(_) => Ok(snapshot),
            None if snapshot.report.observed.paused => Err(pause_refusal().into()),
            None => Err(Problem::failed(
                ProblemCode::Starting,
                "the daemon's first run is not over",
                "try again",
            )
            .into()),
        }
    }

    /// Lists the history. Only an administrator is shown the entries about other users' partitions,
    /// requests and shares.
    pub async fn history(
        &self,
        user: &AuthenticatedUser,
        filter: HistoryFilter,
    ) -> Result<Vec<HistoryEntry>, ServiceError> {
        let root = self.root.clone();
        let reader = if user.is_administrator {
            None
        } else {
            Some(user.owner.id.clone())
        };
        off_thread(move || Ok(history::list(&root, filter, reader.as_deref())?)).await
    }

    /// Has the engine read the config again and apply it.
    pub fn apply(
        &self,
        user: &AuthenticatedUser,
        request: ApplyRequest,
    ) -> UnboundedReceiver<ReconcileMessage> {
        let (listener, messages) = unbounded_channel();
        self.tell_engine(EngineAction::Apply(
            request,
            ChangeCause::of(&user.owner.name, "apply"),
            Some(listener),
        ));
        messages
    }

    /// Has the engine repair what it may, without reading the config.
    pub fn recheck(&self) -> UnboundedReceiver<ReconcileMessage> {
        let (listener, messages) = unbounded_channel();
        self.tell_engine(EngineAction::Recheck(listener));
        messages
    }
}
