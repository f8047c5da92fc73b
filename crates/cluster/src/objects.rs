//! The objects that a cluster stores. Each is the `spec` of a custom resource of `vgpuctl.io/v1`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_agent::pool::PoolRequest;
use vgpuctl_agent::pool::cluster_orders::{AttemptId, OrderedDevice, PartEnding, PoolOrders};
use vgpuctl_agent::pool::cluster_report::PoolsReport;
use vgpuctl_agent::pool::templates::RequestTemplate;
use vgpuctl_core::model::{HostName, ObjectName, Problem, WallTime};

use crate::job::{HostJobOrder, HostJobProgress};

pub const GROUP: &str = "vgpuctl.io";
/// etcd takes 1.5 MiB. Nothing larger than this is sent to it.
pub const MAX_OBJECT_BYTES: usize = 1 << 20;
pub const LEDGER_NAME: &str = "ledger";

/// An object's `resourceVersion`, which grows with each write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectVersion(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Versioned<T> {
    pub version: ObjectVersion,
    pub value: T,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::VariantArray,
)]
pub enum ObjectKind {
    GpuHost,
    GpuAssignment,
    GpuLedger,
    GpuRequest,
    GpuTemplate,
    GpuJob,
    GpuCall,
    /// This kind is Kubernetes' own.
    Lease,
}

impl ObjectKind {
    pub fn plural(self) -> String {
        format!("{self}s").to_lowercase()
    }

    pub fn group(self) -> &'static str {
        if self == Self::Lease {
            "coordination.k8s.io"
        } else {
            GROUP
        }
    }
}

/// A `GpuHost`, which has the host's name. Only that host writes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostReport {
    /// This is the host's clock when it wrote the report.
    pub time: WallTime,
    /// The boot's id tells two hosts apart that have the same name.
    pub boot_id: String,
    pub heartbeat: Duration,
    pub is_paused: bool,
    /// The host's `[api]` has `readers`, or cannot be read, so its status is not for everyone.
    pub has_readers: bool,
    /// These are as in `status --json`.
    pub gpus: Vec<serde_json::Value>,
    pub problems: Vec<Problem>,
    pub pools: PoolsReport,
    pub job: Option<(Uuid, HostJobProgress)>,
}

/// Says whether a host whose last report has this age has missed three heartbeats.
pub fn is_silent_at(heartbeat: Duration, age: Duration) -> bool {
    age > heartbeat.saturating_mul(7) / 2
}

impl HostReport {
    pub fn is_silent_at(&self, age: Duration) -> bool {
        is_silent_at(self.heartbeat, age)
    }
}

/// A `GpuAssignment`, which has the host's name. The leader writes it, and that host follows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostAssignment {
    pub epoch: Epoch,
    pub pools: PoolOrders,
    pub job: Option<HostJobOrder>,
}

/// The number of one leader's time in office. Each new leader has a higher one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// The one `GpuLedger`. It has each decision that gives or takes devices, from before any host hears of it until the
/// hosts' reports or the request show it. So it stays small, however many holds there are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub epoch: Epoch,
    pub last_attempt: AttemptId,
    /// Leaders have reserved the requests' ids below this one.
    pub next_unreserved_id: u64,
    pub starts: Vec<StartDecision>,
    pub endings: Vec<EndDecision>,
    pub approvals: Vec<ProposalApproval>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StartDecision {
    pub id: u64,
    pub attempt: AttemptId,
    pub parts: Vec<(HostName, Vec<OrderedDevice>)>,
    /// Each part counts for so many devices and MiB against the quota.
    pub part_amount: (u32, u64),
    /// A booking is held for this time, which is less than it has asked for if it is late.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duration: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EndDecision {
    pub id: u64,
    pub attempt: AttemptId,
    pub ending: PartEnding,
    pub cause: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProposalApproval {
    pub host: HostName,
    pub pool: ObjectName,
    pub serial: u64,
}

/// A `GpuRequest`. Its name is its `record`, and the leader writes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterRequest {
    /// This is the digest of the caller's idempotency key, or else random.
    pub record: Uuid,
    /// This is the digest of the call that came with that key.
    pub call: Option<Uuid>,
    /// Its phase is never `Starting` or `Overdue`. The ledger and the hosts show those.
    pub request: PoolRequest,
    pub nodes: u32,
    pub origin: HostName,
    /// This is the last attempt whose outcome is known.
    pub attempt: AttemptId,
    /// These hosts have the parts of that attempt, if it was confirmed.
    pub hosts: Vec<HostName>,
    /// A part of one of these attempts may have a guest.
    pub confirmed_attempts: Vec<AttemptId>,
    /// The hosts of the last attempt are told to end it so.
    pub ending: Option<PartEnding>,
    /// These are the digests of the idempotency key and of the call, for each of the latest extensions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<(Uuid, Uuid)>,
}

/// A `GpuTemplate`, whose name is the digest of the template's. Any host writes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterTemplate {
    pub template: RequestTemplate,
    /// These are the digests of the idempotency key and of the call that have created it.
    pub key: Option<(Uuid, Uuid)>,
}
