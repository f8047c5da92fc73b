//! The JSON of `plan` and `apply`, and the messages with which the daemon makes a run for the command line.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_core::model::{GpuState, ObjectName, PciAddress, Problem, ProgressEvent, Step};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Plan)]
pub struct HostPlan {
    /// Steps ran, or would.
    pub changed: bool,
    pub gpus: Vec<GpuPlan>,
    /// Nova's files that were rewritten, or would be.
    #[serde(default)]
    pub files: Vec<String>,
    /// Those that concern no one GPU.
    pub problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct GpuPlan {
    pub pci_address: PciAddress,
    pub model: Option<String>,
    pub state: GpuState,
    /// Where the definition that it follows is, and those that this one overrules.
    pub definition: Option<String>,
    pub shadows: Vec<String>,
    /// The pool that it follows.
    pub pool: Option<ObjectName>,
    /// Those that ran, a rollback's too, or those that would.
    pub steps: Vec<Step>,
    /// Those that wait for a guest to leave.
    pub blocked_steps: Vec<Step>,
    pub problems: Vec<Problem>,
}

/// The options of an `apply` that the command line hands to the daemon.
#[derive(Default, Serialize, Deserialize)]
pub struct ApplyRequest {
    pub gpus: Vec<PciAddress>,
    pub ignore_stopped_guests: bool,
    /// This is the digest of the files that the caller's `--config` names, if it gave one.
    pub config_files: Option<uuid::Uuid>,
}

/// One line of the daemon's reply to a run. The reply is any number of events, and then the report.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApplyReplyLine {
    Event(ProgressEvent),
    Report(HostPlan),
}
