//! The actions that can be asked of the daemon's engine, which is the one thread that enters the
//! GPUs.

use vgpuctl_api::plan::ApplyRequest;
use vgpuctl_core::model::ProgressEvent;

use crate::history::ChangeCause;
use crate::reconcile::ReconcileReport;

/// A caller that follows a run gets any number of events through this, and then the report.
pub type ReconcileMessageSender = tokio::sync::mpsc::UnboundedSender<ReconcileMessage>;

pub enum ReconcileMessage {
    Event(ProgressEvent),
    Report(ReconcileReport),
}

pub enum EngineAction {
    /// The engine reads the config again, and applies it.
    Apply(ApplyRequest, ChangeCause, Option<ReconcileMessageSender>),
    /// Something has happened to a GPU, or may have.
    Repair,
    /// A pause has begun or ended.
    Recheck(ReconcileMessageSender),
    /// A job has been stored.
    Jobs,
    /// The pools have work to reconcile.
    Pools,
    /// The snapshot that the API shows may be out of date.
    Observe,
    /// The engine drops the sender once no run is in progress, and begins none afterwards.
    Stop(tokio::sync::oneshot::Sender<()>),
}
