//! Whether a partition is ready for its user, and what an operator has to see to in a pool.

use std::collections::BTreeMap;

use vgpuctl_core::model::{Name, Problem, ProblemCode, ProblemKind, RequestState, plural};

use crate::pool::{
    DeviceForm, DeviceStage, GpuAvailability, Partition, PartitionOperation, PoolContext,
    PoolDevice, PoolSnapshot, not_in_pool,
};

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum PartitionState {
    Pending,
    Active,
    Removed,
    Error,
}

impl Partition {
    pub fn state(&self, sight: &PoolContext) -> PartitionState {
        let is_faulty =
            |device: &PoolDevice| device.fault.is_some() || absence(device, sight).is_some();
        match self.operation {
            PartitionOperation::Removing | PartitionOperation::Forcing => PartitionState::Removed,
            PartitionOperation::Failed | PartitionOperation::Abandoning => PartitionState::Error,
            PartitionOperation::Creating | PartitionOperation::Resetting => PartitionState::Pending,
            _ if self.devices.iter().any(is_faulty) => PartitionState::Error,
            _ if self
                .devices
                .iter()
                .any(|device| device.stage != DeviceStage::Made) =>
            {
                PartitionState::Pending
            }
            PartitionOperation::Idle | PartitionOperation::Healing => PartitionState::Active,
        }
    }

    /// Gives the problems of the last operation, and then those of the devices.
    pub fn problems(&self, sight: &PoolContext) -> Vec<Problem> {
        let mut problems = self.errors.clone();
        for problem in self.faults().cloned().chain(
            self.devices
                .iter()
                .filter_map(|device| absence(device, sight)),
        ) {
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
        problems
    }
}

/// Why a device is absent, where no fault of its own says.
fn absence(device: &PoolDevice, sight: &PoolContext) -> Option<Problem> {
    // A guest can start on a vGPU that is left over, but a share is handed out only from a pool.
    let is_usable = sight.exists(device)
        && (device.form == DeviceForm::Vgpu || sight.deliveries.contains_key(&device.uuid));
    match sight.standing(device.gpu) {
        _ if device.fault.is_some() || is_usable || sight.halt.is_some() => None,
        GpuAvailability::Unseen(problem) | GpuAvailability::Lost(problem) => Some(problem),
        GpuAvailability::Elsewhere => Some(not_in_pool(device.gpu)),
        GpuAvailability::Served => None,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PoolProblemKind {
    Recovered,
    FailedPartition,
    FailedShare,
    OverdueHold,
    OverdueShare,
}

impl PoolProblemKind {
    fn of(partition: &Partition, sight: &PoolContext) -> Option<Self> {
        let mut deliveries = partition
            .devices
            .iter()
            .filter_map(|device| sight.deliveries.get(&device.uuid));
        match deliveries.find_map(|delivery| delivery.as_ref().err()) {
            _ if partition.is_recovered() => Some(Self::Recovered),
            Some(problem) if !problem.is_error() => Some(Self::OverdueShare),
            None if partition.is_refused() || partition.state(sight) != PartitionState::Error => {
                None
            }
            _ if partition.share.is_some() => Some(Self::FailedShare),
            _ => Some(Self::FailedPartition),
        }
    }

    fn problem(self, pool: &Name, count: usize) -> Problem {
        let (kind, code, noun, state) = match self {
            Self::Recovered => (
                ProblemKind::Failed,
                ProblemCode::StateRecovered,
                "partition",
                "whose owner or end is not known",
            ),
            Self::FailedPartition => (
                ProblemKind::Failed,
                ProblemCode::PartitionFailed,
                "partition",
                "in error",
            ),
            Self::FailedShare => (
                ProblemKind::Failed,
                ProblemCode::ShareFailed,
                "share",
                "in error",
            ),
            Self::OverdueHold => (
                ProblemKind::Warning,
                ProblemCode::HoldOverdue,
                "request",
                "overdue",
            ),
            Self::OverdueShare => (
                ProblemKind::Warning,
                ProblemCode::ShareOverdue,
                "share",
                "overdue",
            ),
        };
        let message = format!("the pool {pool} has {} {state}", plural(count, noun));
        let remedy = format!("`vgpuctl {noun} list`, as an administrator, shows which");
        Problem::failed(code, message, remedy).with_kind(kind)
    }
}

/// Gives a problem for each pool that has partitions or shares in error, or something overdue.
pub fn pool_problems(PoolSnapshot { book, sight, .. }: &PoolSnapshot) -> Vec<Problem> {
    let of_partitions = book
        .partitions
        .values()
        .filter_map(|own| Some((&own.pool, PoolProblemKind::of(own, sight)?)));
    let overdue = book
        .requests
        .with_devices()
        .filter(|request| request.phase == RequestState::Overdue);
    let mut counts: BTreeMap<(&Name, PoolProblemKind), usize> = BTreeMap::new();
    for trouble in
        of_partitions.chain(overdue.map(|request| (&request.pool, PoolProblemKind::OverdueHold)))
    {
        *counts.entry(trouble).or_default() += 1;
    }
    counts
        .into_iter()
        .map(|((pool, trouble), count)| trouble.problem(pool, count))
        .collect()
}
