//! Who has what, and who waits for what. All of it is stored, under the database's schema version.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_core::model::{
    DeviceRef, EndReason, Name, PciAddress, Problem, ProblemCode, ProblemKind, RequestState, Time,
    TypeId, VfIndex, VgpuInterface,
};

use super::Owner;
use super::access::OwnerRights;
use super::clock::PoolClock;
use super::idempotency::IdempotencyRecords;
use super::recovery::{GuestUncertainty, RecoveryProgress};
use super::request_table::RequestTable;
use super::shares::Share;
use super::templates::Template;
use super::tracking_map::ChangeTrackingMap;
use crate::history::OwnerHistoryEntry;

/// How long a holder is taken to stay that no look shows, and that only an attempt to remove its device has found.
pub(super) const UNSEEN_HOLDER: Duration = Duration::from_secs(300);

/// A copy costs as much as the partitions, whatever the length of the queue.
#[derive(Clone, Debug, Default)]
pub struct PoolState {
    pub partitions: BTreeMap<Name, Partition>,
    pub requests: RequestTable,
    pub templates: ChangeTrackingMap<Name, Template>,
    pub quarantine: BTreeMap<Uuid, QuarantineEntry>,
    pub(super) receipts: IdempotencyRecords,
    /// This has the first owner of each name that a share has had.
    pub(super) share_names: ChangeTrackingMap<Name, String>,
    pub(super) recovery: Option<RecoveryProgress>,
    pub(super) clock: PoolClock,
    pub(super) counters: PoolCounters,
    /// For the history, in the same transaction as the change.
    pub(super) notes: Vec<OwnerHistoryEntry>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct PoolCounters {
    pub commits: u64,
    pub requests: u64,
    pub devices: u64,
    /// This is the time of the last change.
    #[serde(default)]
    pub time: Time,
    /// This is when the book was begun. Of two books with the same, one has grown from the other.
    #[serde(default)]
    pub began: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub name: Name,
    pub pool: Name,
    pub owner: Owner,
    /// The request that holds it.
    pub request: Option<u64>,
    /// It then has one device, which is no vGPU.
    pub share: Option<Share>,
    pub created: Time,
    /// Grows with each that is placed.
    pub serial: u64,
    /// Each group is a run of these.
    pub devices: Vec<PoolDevice>,
    pub groups: u32,
    pub auto_reset: bool,
    pub relocatable: bool,
    pub operation: PartitionOperation,
    /// Of the last operation.
    pub errors: Vec<Problem>,
    pub auto_resets: u32,
    pub last_auto_reset: Option<Time>,
    /// These are the guests that were last seen on a hold's VFs, each by its UUID or else its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guests: Option<BTreeSet<String>>,
    #[serde(default)]
    pub guest_doubt: GuestUncertainty,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartitionOperation {
    Idle,
    Creating,
    /// It could not be made whole, and what was made is being removed.
    Abandoning,
    Resetting,
    /// A reset that nobody asked for.
    Healing,
    Removing,
    /// The same, but it ends whatever the driver does.
    Forcing,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolDevice {
    pub form: DeviceForm,
    pub gpu: PciAddress,
    pub vf: Option<VfIndex>,
    pub parent: PciAddress,
    /// New with each partition, so that no guest of an earlier one can start on it.
    pub uuid: Uuid,
    pub interface: VgpuInterface,
    #[serde(rename = "type")]
    pub type_id: TypeId,
    pub type_name: String,
    pub memory_mib: u64,
    /// Of its MIG instance, or of its slot in mixed-size mode.
    pub start: Option<u32>,
    pub stage: DeviceStage,
    pub fault: Option<DeviceFault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceForm {
    Vgpu,
    MigInstance,
    /// A place among the clients of its GPU's MPS.
    Mps,
}

/// Its room is the partition's at every stage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceStage {
    ToMake,
    Made,
    ToClear,
    /// It is gone, and waits for a reset.
    Out,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceFault {
    pub problem: Problem,
    /// No other place on the GPU would be better.
    pub is_of_gpu: bool,
}

/// Its room is given to nobody until an administrator says so.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuarantineEntry {
    pub pool: Name,
    pub device: PoolDevice,
    pub since: Time,
}

/// What is left out is the pool's to choose.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceSpec {
    pub size: u32,
    #[serde(rename = "type")]
    pub type_name: Option<String>,
    /// Words of the card's name, or else a type.
    pub model: Option<String>,
    /// At least so much for each device. With neither this nor a type, each is the largest on offer.
    pub memory_gb: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestTerms {
    pub priority: u32,
    pub duration: Duration,
    pub idle_timeout: Option<Duration>,
    pub may_evict: bool,
    pub requeue_on_failure: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolRequest {
    pub id: u64,
    pub pool: Name,
    pub owner: Owner,
    pub access: OwnerRights,
    pub template: Option<Name>,
    pub ask: DeviceSpec,
    pub terms: RequestTerms,
    pub phase: RequestState,
    pub submitted: Time,
    /// After a failure it waits a little before it is tried again.
    pub not_before: Time,
    pub started: Option<Time>,
    pub ending: Option<HoldEnding>,
    pub ended: Option<Time>,
    pub requeues: u32,
    pub errors: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HoldEnding {
    pub reason: EndReason,
    /// The request that evicts it.
    pub evicted_by: Option<u64>,
    pub is_notified: bool,
    /// The end of the grace period.
    pub stop_at: Time,
    /// When the stop action last ended, or the devices were last to be taken back.
    pub stopped: Option<Time>,
}

impl PoolDevice {
    /// The name by which a domain refers to it.
    pub fn device_ref(&self) -> DeviceRef {
        match self.interface {
            VgpuInterface::Vfio if self.vf.is_some() => DeviceRef::Pci(self.parent),
            _ => DeviceRef::Mdev(self.uuid),
        }
    }

    /// It is a share's MIG instance, whose profile can be chosen only once MIG mode is on.
    pub fn awaits_profile(&self) -> bool {
        self.form == DeviceForm::MigInstance && self.start.is_none()
    }

    pub(super) fn fail(&mut self, problem: Problem, is_of_gpu: bool) {
        let is_of_gpu = is_of_gpu || self.fault.as_ref().is_some_and(|earlier| earlier.is_of_gpu);
        self.fault = Some(DeviceFault { problem, is_of_gpu });
    }
}

impl std::fmt::Display for PoolDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.form, self.start) {
            (DeviceForm::Vgpu, _) => write!(
                f,
                "{} {} on {}",
                self.type_name,
                self.device_ref(),
                self.gpu
            ),
            (_, Some(start)) => write!(f, "{} at slice {start} of {}", self.type_name, self.gpu),
            (DeviceForm::MigInstance, None) => {
                write!(
                    f,
                    "a MIG instance for {} MiB on {}",
                    self.memory_mib, self.gpu
                )
            }
            (DeviceForm::Mps, None) => {
                write!(f, "{} MiB under MPS on {}", self.memory_mib, self.gpu)
            }
        }
    }
}

impl std::fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.type_name, self.memory_gb) {
            (Some(name), _) => write!(f, "{} × {name}", self.size)?,
            (None, Some(gigabytes)) => write!(f, "{} × {gigabytes} GB", self.size)?,
            (None, None) => write!(f, "{} × the largest vGPU", self.size)?,
        }
        self.model
            .iter()
            .try_for_each(|model| write!(f, " of {model}"))
    }
}

impl Partition {
    pub(super) fn new(
        name: Name,
        pool: &Name,
        owner: &Owner,
        devices: Vec<PoolDevice>,
        now: Time,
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
            guest_doubt: GuestUncertainty::None,
        }
    }

    /// The keeper has nothing to do on a GPU for it, or nothing that it could.
    pub fn is_at_rest(&self) -> bool {
        matches!(
            self.operation,
            PartitionOperation::Idle | PartitionOperation::Failed
        )
    }

    pub(super) fn begin(&mut self, operation: PartitionOperation) {
        (self.operation, self.errors) = (operation, Vec::new());
        self.devices
            .iter_mut()
            .for_each(|device| device.stage = DeviceStage::ToClear);
    }

    /// It is a share that was let in before its GPU's MIG profiles were known, and has been refused since.
    pub fn is_refused(&self) -> bool {
        let is_refusal = |problem: &Problem| {
            problem.kind == ProblemKind::Invalid || problem.code == ProblemCode::NoRoom
        };
        self.share.is_some()
            && self.devices.is_empty()
            && self.errors.first().is_some_and(is_refusal)
    }

    pub fn memory_mib(&self) -> u64 {
        self.devices.iter().map(|device| device.memory_mib).sum()
    }

    /// The guests that stood in the way of the last operation.
    pub fn refusals(&self) -> impl Iterator<Item = &Problem> {
        self.errors
            .iter()
            .filter(|problem| problem.kind == ProblemKind::Blocked)
    }

    pub fn faults(&self) -> impl Iterator<Item = &Problem> {
        self.devices
            .iter()
            .filter_map(|device| Some(&device.fault.as_ref()?.problem))
    }

    /// What the history calls an entry about it.
    pub(super) fn note(
        &self,
        who: Option<&Owner>,
        change: impl std::fmt::Display,
    ) -> OwnerHistoryEntry {
        note(
            &self.owner,
            who,
            self.noun(),
            format!("{} {}: {change}", self.noun(), self.name),
        )
    }

    pub fn noun(&self) -> &'static str {
        if self.share.is_some() {
            "share"
        } else {
            "partition"
        }
    }
}

impl PoolRequest {
    pub fn expires(&self) -> Option<Time> {
        self.started.map(|started| started + self.terms.duration)
    }

    pub fn has_devices(&self) -> bool {
        !matches!(self.phase, RequestState::Queued | RequestState::Ended)
    }

    pub(super) fn note(
        &self,
        who: Option<&Owner>,
        change: impl std::fmt::Display,
    ) -> OwnerHistoryEntry {
        note(
            &self.owner,
            who,
            "request",
            format!("request {}: {change}", self.id),
        )
    }
}

/// With no `who`, the daemon did it by itself.
pub(super) fn note(
    owner: &Owner,
    who: Option<&Owner>,
    why: &'static str,
    change: String,
) -> OwnerHistoryEntry {
    OwnerHistoryEntry {
        owner: owner.id.clone(),
        who: who.map(|who| who.name.clone()),
        why,
        change,
    }
}

impl PoolState {
    /// There is nothing for the keeper to see to.
    pub(super) fn is_dormant(&self) -> bool {
        self.partitions.is_empty() && self.requests.count_open() == 0 && self.recovery.is_none()
    }

    /// Refuses a user who keeps a device beyond its time.
    pub(super) fn check_not_overdue(&self, owner: &Owner, now: Time) -> Result<(), Problem> {
        if self.overdue_owners(now).contains(owner.id.as_str()) {
            let message =
                "you keep a share or a hold beyond its time, and get nothing more until it is free";
            return Err(Problem::failed(
                ProblemCode::WrongState,
                message,
                "stop its container, or detach its guest",
            ));
        }
        Ok(())
    }

    /// Gives the ids of those whose guest or container keeps a device beyond its time.
    pub(super) fn overdue_owners(&self, now: Time) -> BTreeSet<&str> {
        let holds = self
            .requests
            .with_devices()
            .filter(|request| request.phase == RequestState::Overdue);
        let shares = self
            .shares()
            .filter(|(own, share, _)| own.is_at_rest() && share.is_past_its_deadline(now));
        let owners = holds
            .map(|request| &request.owner)
            .chain(shares.map(|(own, ..)| &own.owner));
        owners.map(|owner| owner.id.as_str()).collect()
    }

    pub(super) fn held_by<'a>(
        &'a self,
        owner: &'a Owner,
        pool: &'a Name,
    ) -> impl Iterator<Item = &'a PoolDevice> {
        self.partitions
            .values()
            .filter(move |own| own.pool == *pool && own.owner.id == owner.id)
            .flat_map(|own| &own.devices)
    }

    /// Those that have their device.
    pub fn shares(&self) -> impl Iterator<Item = (&Partition, &Share, &PoolDevice)> {
        self.partitions
            .values()
            .filter_map(|own| Some((own, own.share.as_ref()?, own.devices.first()?)))
    }

    pub(super) fn quarantine(&mut self, pool: &Name, device: &PoolDevice, now: Time) {
        let entry = QuarantineEntry {
            pool: pool.clone(),
            device: device.clone(),
            since: now,
        };
        self.quarantine.entry(device.uuid).or_insert(entry);
    }

    /// Those of partitions, and then those that are in quarantine and in none.
    pub fn devices(&self) -> impl Iterator<Item = (Option<&Partition>, &PoolDevice)> {
        let held = || {
            self.partitions
                .values()
                .flat_map(|own| own.devices.iter().map(move |device| (Some(own), device)))
        };
        let loose = self
            .quarantine
            .values()
            .filter(move |entry| held().all(|(_, device)| device.uuid != entry.device.uuid));
        held().chain(loose.map(|entry| (None, &entry.device)))
    }
}
