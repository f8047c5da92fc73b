//! The state of the pools: who has what, and who waits for what. All of it is stored, under the
//! database's schema version.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_core::model::{
    DeviceRef, EndReason, GuestName, KubernetesName, ObjectName, PciAddress, Problem, ProblemCode,
    ProblemKind, RequestState, VfIndex, VgpuInterface, VgpuTypeId, WallTime,
};

use super::ResourceOwner;
use super::access::OwnerRights;
use super::bookings::BookedDevice;
use super::claims::PreparedClaim;
use super::clock::PoolClockAnchor;
use super::cluster_orders::ClusterPart;
use super::hold_start::HoldProgress;
use super::idempotency::IdempotencyRecords;
use super::recovery::{GuestIdentityUncertainty, StateRecoveryProgress};
use super::request_table::RequestTable;
use super::shares::{GpuShareSettings, Share};
use super::templates::RequestTemplate;
use super::tracking_map::ChangeTrackingMap;
use crate::history::OwnerHistoryEntry;
use crate::usage::UsageInterval;

/// A holder that no observation shows, and that only an attempt to remove its device has found, is
/// assumed to stay this long.
pub(super) const UNSEEN_HOLDER_TIMEOUT: Duration = Duration::from_secs(300);

/// Everything that the pools store. The cost of a clone grows with the partitions, and not with the
/// queue.
#[derive(Clone, Debug, Default)]
pub struct PoolState {
    pub partitions: BTreeMap<ObjectName, Partition>,
    pub requests: RequestTable,
    pub templates: ChangeTrackingMap<ObjectName, RequestTemplate>,
    pub quarantine: BTreeMap<Uuid, QuarantineEntry>,
    pub(super) share_settings: BTreeMap<PciAddress, GpuShareSettings>,
    pub(super) idempotency_records: IdempotencyRecords,
    /// This map has the first owner of each name that a share has had.
    pub(super) share_names: ChangeTrackingMap<ObjectName, String>,
    /// These intervals are open, or have ended and are not in the usage database yet.
    pub(crate) usage: ChangeTrackingMap<Uuid, UsageInterval>,
    pub(super) recovery: Option<StateRecoveryProgress>,
    pub(super) clock: PoolClockAnchor,
    pub(super) counters: PoolIdCounters,
    /// These entries go to the history in the same transaction as the change.
    pub(super) history: Vec<OwnerHistoryEntry>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct PoolIdCounters {
    pub commits: u64,
    pub requests: u64,
    pub devices: u64,
    /// This is the time of the last change.
    #[serde(default)]
    pub time: WallTime,
    /// This is when the state was begun. If two states have the same value, one has grown from the
    /// other.
    #[serde(default)]
    pub began: WallTime,
    /// The usage database has had this many intervals, so it has lost some if it has fewer.
    #[serde(default)]
    pub stored_intervals: u64,
}

/// A named set of devices from a pool. A request's hold and a share are partitions too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub name: ObjectName,
    pub pool: ObjectName,
    pub owner: ResourceOwner,
    /// This is the id of the request that holds the partition.
    pub request: Option<u64>,
    /// A partition that is a share has one device on each of its GPUs, and none of them is a vGPU.
    pub share: Option<Share>,
    pub created: WallTime,
    /// The serial number grows with each partition that is placed.
    pub serial: u64,
    /// Each group is a consecutive run of these devices.
    pub devices: Vec<PoolDevice>,
    pub groups: u32,
    pub auto_reset: bool,
    pub relocatable: bool,
    pub operation: PartitionOperation,
    /// These are the errors of the last operation.
    pub errors: Vec<Problem>,
    pub auto_resets: u32,
    pub last_auto_reset: Option<WallTime>,
    /// These are the guests that were last seen on a hold's VFs, each by its UUID or else its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guests: Option<BTreeSet<String>>,
    #[serde(default, rename = "guest_doubt")]
    pub guest_uncertainty: GuestIdentityUncertainty,
    /// The partition has its room, and is not created until its cluster's leader has approved it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_proposal: bool,
    /// These claims in Kubernetes have the partition's devices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<PreparedClaim>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartitionOperation {
    Idle,
    Creating,
    /// The partition could not be created whole, and what was created is being removed.
    Abandoning,
    Resetting,
    /// An automatic reset is under way.
    Healing,
    Removing,
    /// The partition is being removed, and the removal ends whatever the driver does.
    Forcing,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolDevice {
    pub form: PoolDeviceKind,
    pub gpu: PciAddress,
    pub vf: Option<VfIndex>,
    pub parent: PciAddress,
    /// The UUID is new with each partition, so that no guest of an earlier one can start on the
    /// device.
    pub uuid: Uuid,
    pub interface: VgpuInterface,
    #[serde(rename = "type")]
    pub type_id: VgpuTypeId,
    pub type_name: String,
    pub memory_mib: u64,
    /// This is the first slice of the device's MIG instance, or its slot in mixed-size mode.
    pub start: Option<u32>,
    pub stage: DeviceLifecycleStage,
    pub fault: Option<DeviceFault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolDeviceKind {
    Vgpu,
    MigInstance,
    /// The device is a place among the clients of its GPU's MPS.
    Mps,
    /// The device is a part of its GPU's memory and time, which vgpuctl's own library keeps it to.
    Library,
    /// The device is a whole GPU on a VFIO driver.
    WholeGpu,
}

impl PoolDeviceKind {
    /// Says whether the device is a VM's, and not a container's.
    pub fn is_for_guests(self) -> bool {
        matches!(self, Self::Vgpu | Self::WholeGpu)
    }

    /// Says whether the device is a share's, on a GPU that is not in MIG mode.
    pub fn is_outside_mig(self) -> bool {
        matches!(self, Self::Mps | Self::Library)
    }

    /// Gives the id and the name of the type of a device outside MIG.
    pub(super) fn type_outside_mig(self) -> (VgpuTypeId, String) {
        if self == Self::Mps {
            (VgpuTypeId::mps(), "MPS".to_owned())
        } else {
            (VgpuTypeId::library(), "share".to_owned())
        }
    }
}

/// The stage of a device's life cycle. Its capacity belongs to the partition at every stage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceLifecycleStage {
    ToMake,
    Made,
    ToClear,
    /// The device is gone, and waits for a reset.
    Out,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceFault {
    pub problem: Problem,
    /// The fault is the whole GPU's, so no other place on that GPU would be better.
    pub is_of_gpu: bool,
}

/// A failed device whose capacity is given to nobody until an administrator says so.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuarantineEntry {
    pub pool: ObjectName,
    pub device: PoolDevice,
    pub since: WallTime,
}

/// The number and kind of devices that a user asks for. The pool chooses whatever is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceRequirements {
    pub size: u32,
    #[serde(rename = "type")]
    pub type_name: Option<String>,
    /// The model is some words of the card's name, or else a type.
    pub model: Option<String>,
    /// Each device has at least this much memory. If there is no type either, each is the largest
    /// on offer.
    pub memory_gb: Option<u32>,
}

/// The priority, time limits and other scheduling options of a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestSchedulingOptions {
    pub priority: u32,
    pub duration: Duration,
    pub idle_timeout: Option<Duration>,
    pub may_evict: bool,
    pub requeue_on_failure: bool,
    /// The pods of this namespace may claim the devices.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<KubernetesName>,
    /// The pool's `start` gives the devices to this guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest: Option<GuestName>,
    /// The request is a booking for this time of day, which no jump of the clock moves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_at: Option<WallTime>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolRequest {
    pub id: u64,
    pub pool: ObjectName,
    pub owner: ResourceOwner,
    #[serde(rename = "access")]
    pub owner_rights: OwnerRights,
    pub template: Option<ObjectName>,
    #[serde(rename = "ask")]
    pub requirements: DeviceRequirements,
    #[serde(rename = "terms")]
    pub scheduling: RequestSchedulingOptions,
    pub phase: RequestState,
    pub submitted: WallTime,
    /// After a failure the request waits until this time before it is tried again.
    pub not_before: WallTime,
    pub started: Option<WallTime>,
    pub ending: Option<HoldEndProgress>,
    pub ended: Option<WallTime>,
    pub requeues: u32,
    pub errors: Vec<Problem>,
    /// The request is this host's part of one of its cluster's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<Box<ClusterPart>>,
    /// A booking has this room reserved until it starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub booked: Vec<BookedDevice>,
    #[serde(default)]
    pub progress: HoldProgress,
}

/// The reason for which a hold ends, and how far the notice, the grace period and the stop action
/// have come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HoldEndProgress {
    pub reason: EndReason,
    /// This is the id of the request that evicts the hold.
    pub evicted_by: Option<u64>,
    pub is_notified: bool,
    /// The grace period ends at this time.
    pub stop_at: WallTime,
    /// This is when the stop action last ended, or the devices were last to be taken back.
    pub stopped: Option<WallTime>,
}

impl HoldEndProgress {
    /// Makes an ending that needs no notice and has no grace period.
    pub fn immediate(reason: EndReason, now: WallTime) -> Self {
        Self {
            reason,
            evicted_by: None,
            is_notified: true,
            stop_at: now,
            stopped: None,
        }
    }
}

impl PoolDevice {
    /// Gives the name by which a domain refers to the device.
    pub fn device_ref(&self) -> DeviceRef {
        if self.form == PoolDeviceKind::WholeGpu || self.interface.names_vfs() && self.vf.is_some()
        {
            DeviceRef::Pci(self.parent)
        } else {
            DeviceRef::Mdev(self.uuid)
        }
    }

    pub fn is_plain_vf(&self) -> bool {
        self.interface == VgpuInterface::PlainVf && self.vf.is_some()
    }

    /// Says whether this is a share's MIG instance whose profile can be chosen only once MIG mode
    /// is on.
    pub fn awaits_profile(&self) -> bool {
        self.form == PoolDeviceKind::MigInstance && self.start.is_none()
    }

    pub(super) fn fail(&mut self, problem: Problem, is_of_gpu: bool) {
        let is_of_gpu = is_of_gpu || self.has_gpu_fault();
        self.fault = Some(DeviceFault { problem, is_of_gpu });
    }

    pub(super) fn has_gpu_fault(&self) -> bool {
        self.fault.as_ref().is_some_and(|fault| fault.is_of_gpu)
    }
}

impl std::fmt::Display for PoolDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.form, self.start) {
            (PoolDeviceKind::Vgpu, _) => write!(
                f,
                "{} {} on {}",
                self.type_name,
                self.device_ref(),
                self.gpu
            ),
            (PoolDeviceKind::WholeGpu, _) => write!(f, "GPU {}", self.gpu),
            (_, Some(start)) => write!(f, "{} at slice {start} of {}", self.type_name, self.gpu),
            (PoolDeviceKind::MigInstance, None) => {
                write!(
                    f,
                    "a MIG instance for {} MiB on {}",
                    self.memory_mib, self.gpu
                )
            }
            (PoolDeviceKind::Library, None) => write!(f, "{} MiB of {}", self.memory_mib, self.gpu),
            (PoolDeviceKind::Mps, None) => {
                write!(f, "{} MiB under MPS on {}", self.memory_mib, self.gpu)
            }
        }
    }
}

impl std::fmt::Display for DeviceRequirements {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.type_name, self.memory_gb) {
            (Some(name), _) => write!(f, "{} × {name}", self.size)?,
            (None, Some(gigabytes)) => write!(f, "{} × {gigabytes} GB", self.size)?,
            (None, None) => write!(f, "{} × the largest device", self.size)?,
        }
        if let Some(model) = &self.model {
            write!(f, " of {model}")?;
        }
        Ok(())
    }
}

impl Partition {
    pub(super) fn new(
        name: ObjectName,
        pool: &ObjectName,
        owner: &ResourceOwner,
        devices: Vec<PoolDevice>,
        now: WallTime,
        serial: u64,
    ) -> Self {
        Self {
            name,
            pool: pool.clone(),
            owner: owner.clone(),
            request: None,
            share: None,
            created: now,
            serial,
            devices,
            groups: 1,
            auto_reset: true,
            relocatable: false,
            operation: PartitionOperation::Creating,
            errors: Vec::new(),
            auto_resets: 0,
            last_auto_reset: None,
            guests: None,
            guest_uncertainty: GuestIdentityUncertainty::None,
            is_proposal: false,
            claims: Vec::new(),
        }
    }

    /// Says whether the controller has nothing to do on a GPU for this partition, or nothing that
    /// it could do.
    pub fn is_at_rest(&self) -> bool {
        matches!(
            self.operation,
            PartitionOperation::Idle | PartitionOperation::Failed
        )
    }

    pub fn is_being_removed(&self) -> bool {
        matches!(
            self.operation,
            PartitionOperation::Abandoning
                | PartitionOperation::Removing
                | PartitionOperation::Forcing
        )
    }

    /// Begins an operation whose first step is to remove every device.
    pub(super) fn begin(&mut self, operation: PartitionOperation) {
        self.operation = operation;
        self.errors.clear();
        for device in &mut self.devices {
            device.stage = DeviceLifecycleStage::ToClear;
        }
    }

    /// Says whether this has been refused after it was admitted: a share once its GPU's MIG profiles were known,
    /// or a proposal by its cluster.
    pub fn is_refused(&self) -> bool {
        let is_refusal = |problem: &Problem| match problem.code {
            ProblemCode::OverQuota
            | ProblemCode::ReservedForQueue
            | ProblemCode::OwnerOverdue
            | ProblemCode::ClusterUnavailable => true,
            code => {
                self.share.is_some()
                    && (problem.kind == ProblemKind::Invalid || code == ProblemCode::NoRoom)
            }
        };
        self.devices.is_empty() && self.errors.first().is_some_and(is_refusal)
    }

    /// Says whether this is a share that waits in its pool's queue.
    pub fn is_waiting_share(&self) -> bool {
        self.operation == PartitionOperation::Idle
            && self
                .share
                .as_ref()
                .is_some_and(|share| share.wait.is_some())
    }

    pub fn memory_mib(&self) -> u64 {
        self.devices.iter().map(|device| device.memory_mib).sum()
    }

    /// Gives a problem for each guest that blocked the last operation.
    pub fn blocking_guests(&self) -> impl Iterator<Item = &Problem> {
        self.errors
            .iter()
            .filter(|problem| problem.kind == ProblemKind::Blocked)
    }

    pub fn faults(&self) -> impl Iterator<Item = &Problem> {
        self.devices
            .iter()
            .filter_map(|device| Some(&device.fault.as_ref()?.problem))
    }

    /// Makes a history entry about this partition.
    pub(super) fn history_entry(
        &self,
        who: Option<&ResourceOwner>,
        change: impl std::fmt::Display,
    ) -> OwnerHistoryEntry {
        history_entry(
            &self.owner,
            who,
            self.noun(),
            format!("{} {}: {change}", self.noun(), self.name),
        )
    }

    pub fn noun(&self) -> &'static str {
        if self.share.is_some() && self.request.is_none() {
            "share"
        } else {
            "partition"
        }
    }
}

impl PoolRequest {
    pub fn expires(&self) -> Option<WallTime> {
        self.started
            .map(|started| started + self.scheduling.duration)
    }

    pub fn has_devices(&self) -> bool {
        !matches!(self.phase, RequestState::Queued | RequestState::Ended)
    }

    pub(super) fn history_entry(
        &self,
        who: Option<&ResourceOwner>,
        change: impl std::fmt::Display,
    ) -> OwnerHistoryEntry {
        history_entry(
            &self.owner,
            who,
            "request",
            format!("request {}: {change}", self.id),
        )
    }
}

/// Makes a history entry. `who` is `None` if the daemon made the change by itself.
pub(super) fn history_entry(
    owner: &ResourceOwner,
    who: Option<&ResourceOwner>,
    why: &'static str,
    change: String,
) -> OwnerHistoryEntry {
    OwnerHistoryEntry {
        owner: owner.id.clone(),
        who: who.map(|who| who.name.clone()),
        why,
        gpu: None,
        change,
    }
}

impl PoolState {
    pub fn commit_count(&self) -> u64 {
        self.counters.commits
    }

    pub(crate) fn stored_interval_count(&self) -> u64 {
        self.counters.stored_intervals
    }

    pub(crate) fn note_stored_intervals(&mut self, count: u64) {
        self.counters.stored_intervals = self.counters.stored_intervals.max(count);
    }

    /// Says whether the controller has nothing to reconcile.
    pub(super) fn has_no_work(&self) -> bool {
        self.partitions.is_empty() && self.requests.count_open() == 0 && self.recovery.is_none()
    }

    /// Refuses a user who keeps a device beyond its time.
    pub(super) fn check_not_overdue(
        &self,
        owner: &ResourceOwner,
        now: WallTime,
    ) -> Result<(), Problem> {
        if self.overdue_owners(now).contains(owner.id.as_str()) {
            return Err(super::admission::owner_overdue());
        }
        Ok(())
    }

    /// Gives the ids of the owners whose guest or container keeps a device beyond its time.
    pub(super) fn overdue_owners(&self, now: WallTime) -> BTreeSet<&str> {
        let holds = self.requests.overdue();
        let shares = self.shares().filter(|(partition, share, _)| {
            partition.is_at_rest() && share.is_past_its_deadline(now)
        });
        let owners = holds
            .map(|request| &request.owner)
            .chain(shares.map(|(partition, ..)| &partition.owner));
        owners.map(|owner| owner.id.as_str()).collect()
    }

    pub(super) fn held_by<'a>(
        &'a self,
        owner: &'a ResourceOwner,
        pool: &'a ObjectName,
    ) -> impl Iterator<Item = &'a PoolDevice> {
        self.partitions
            .values()
            .filter(move |partition| partition.pool == *pool && partition.owner.id == owner.id)
            .flat_map(|partition| &partition.devices)
    }

    /// Gives each device of each share.
    pub fn shares(&self) -> impl Iterator<Item = (&Partition, &Share, &PoolDevice)> {
        let shares = self
            .partitions
            .values()
            .filter_map(|partition| Some((partition, partition.share.as_ref()?)));
        shares.flat_map(|(partition, share)| {
            partition
                .devices
                .iter()
                .map(move |device| (partition, share, device))
        })
    }

    pub(super) fn partition_devices(&self) -> impl Iterator<Item = &PoolDevice> {
        self.partitions
            .values()
            .flat_map(|partition| &partition.devices)
    }

    pub(super) fn devices_on(&self, gpu: PciAddress) -> impl Iterator<Item = &PoolDevice> {
        self.devices()
            .map(|(_, device)| device)
            .filter(move |device| device.gpu == gpu)
    }

    pub(super) fn quarantine(&mut self, pool: &ObjectName, device: &PoolDevice, now: WallTime) {
        let entry = QuarantineEntry {
            pool: pool.clone(),
            device: device.clone(),
            since: now,
        };
        self.quarantine.entry(device.uuid).or_insert(entry);
    }

    /// Gives the devices of partitions, and then the quarantined devices that are in no partition.
    pub fn devices(&self) -> impl Iterator<Item = (Option<&Partition>, &PoolDevice)> {
        let held = || {
            self.partitions.values().flat_map(|partition| {
                partition
                    .devices
                    .iter()
                    .map(move |device| (Some(partition), device))
            })
        };
        let unowned = self
            .quarantine
            .values()
            .filter(move |entry| held().all(|(_, device)| device.uuid != entry.device.uuid));
        held().chain(unowned.map(|entry| (None, &entry.device)))
    }
}
