//! Requests for timed holds.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_core::model::{EndReason, ObjectName, Problem, RequestState};

use crate::pool::DeviceResource;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RequestList {
    /// The holds, then the queue in order, and then those that have ended, the last first.
    pub requests: Vec<RequestResource>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Request)]
pub struct RequestResource {
    pub id: u64,
    pub pool: ObjectName,
    pub owner: String,
    pub template: Option<ObjectName>,
    pub state: RequestState,
    /// Why it ends, or has.
    pub reason: Option<EndReason>,
    pub evicted_by: Option<u64>,
    /// Each of so many hosts gives `size` devices.
    pub nodes: u32,
    pub size: u32,
    #[serde(rename = "type")]
    pub type_name: Option<String>,
    pub model: Option<String>,
    pub memory_gb: Option<u32>,
    pub priority: u32,
    pub duration_seconds: u64,
    /// Its own or its pool's, whichever is shorter.
    pub idle_timeout_seconds: Option<u64>,
    pub may_evict: bool,
    pub requeue_on_failure: bool,
    pub requeues: u32,
    /// The pods of this namespace in Kubernetes may claim its devices.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The pool's `start` gives its devices to this guest.
    #[serde(default)]
    pub guest: Option<String>,
    /// It is booked for this time.
    #[serde(default)]
    #[schema(format = DateTime)]
    pub start_at: Option<String>,
    /// Its `estimated_start` is promised, as it is a booking or the head of its queue.
    #[serde(default)]
    pub promised: bool,
    /// It holds its devices, and the pool's `start` has not ended yet.
    #[serde(default)]
    pub awaits_start: bool,
    /// In its pool's queue, from 1. A booking has none.
    pub position: Option<usize>,
    /// Null in the queue while it needs room that no hold is known to free.
    #[schema(format = DateTime)]
    pub estimated_start: Option<String>,
    #[schema(format = DateTime)]
    pub submitted: String,
    #[schema(format = DateTime)]
    pub started: Option<String>,
    #[schema(format = DateTime)]
    pub expires: Option<String>,
    /// The end of its grace period.
    #[schema(format = DateTime)]
    pub stop_at: Option<String>,
    #[schema(format = DateTime)]
    pub ended: Option<String>,
    pub partition: Option<ObjectName>,
    pub devices: Vec<DeviceResource>,
    pub problems: Vec<Problem>,
}
