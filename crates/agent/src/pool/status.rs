//! Whether a partition is ready for its user, and what an operator has to see to in a pool.

use std::collections::BTreeMap;

use vgpuctl_core::model::{Code, Kind, Name, Phase, Problem, plural};

use crate::pool::{Device, Form, Operation, Partition, Sight, Snapshot, Stage, Standing, not_in_pool};

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum PartitionState {
    Pending,
    Active,
    Removed,
    Error,
}

impl Partition {
    pub fn state(&self, sight: &Sight) -> PartitionState {
        let is_faulty = |device: &Device| device.fault.is_some() || absence(device, sight).is_some();
        match self.operation {
            Operation::Removing | Operation::Forcing => PartitionState::Removed,
            Operation::Failed | Operation::Abandoning => PartitionState::Error,
            Operation::Creating | Operation::Resetting => PartitionState::Pending,
            _ if self.devices.iter().any(is_faulty) => PartitionState::Error,
            _ if self.devices.iter().any(|device| device.stage != Stage::Made) => PartitionState::Pending,
            Operation::Idle | Operation::Healing => PartitionState::Active,
        }
    }

    /// Gives the problems of the last operation, and then those of the devices.
    pub fn problems(&self, sight: &Sight) -> Vec<Problem> {
        let mut problems = self.errors.clone();
        for problem in
            self.faults().cloned().chain(self.devices.iter().filter_map(|device| absence(device, sight)))
        {
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
        problems
    }
}

/// Why a device is absent, where no fault of its own says.
fn absence(device: &Device, sight: &Sight) -> Option<Problem> {
    // A guest can start on a vGPU that is left over, but a share is handed out only from a pool.
    let is_usable =
        sight.exists(device) && (device.form == Form::Vgpu || sight.deliveries.contains_key(&device.uuid));
    match sight.standing(device.gpu) {
        _ if device.fault.is_some() || is_usable || sight.halt.is_some() => None,
        Standing::Unseen(problem) | Standing::Lost(problem) => Some(problem),
        Standing::Elsewhere => Some(not_in_pool(device.gpu)),
        Standing::Served => None,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    Recovered,
    FailedPartition,
    FailedShare,
    OverdueHold,
    OverdueShare,
}

impl Trouble {
    fn of(partition: &Partition, sight: &Sight) -> Option<Self> {
        let mut deliveries = partition.devices.iter().filter_map(|device| sight.deliveries.get(&device.uuid));
        match deliveries.find_map(|delivery| delivery.as_ref().err()) {
            _ if partition.is_recovered() => Some(Self::Recovered),
            Some(problem) if !problem.is_error() => Some(Self::OverdueShare),
            None if partition.is_refused() || partition.state(sight) != PartitionState::Error => None,
            _ if partition.share.is_some() => Some(Self::FailedShare),
            _ => Some(Self::FailedPartition),
        }
    }

    fn problem(self, pool: &Name, count: usize) -> Problem {
        let (kind, code, noun, state) = match self {
            Self::Recovered => {
                (Kind::Failed, Code::StateRecovered, "partition", "whose owner or end is not known")
            }
            Self::FailedPartition => (Kind::Failed, Code::PartitionFailed, "partition", "in error"),
            Self::FailedShare => (Kind::Failed, Code::ShareFailed, "share", "in error"),
            Self::OverdueHold => (Kind::Warning, Code::HoldOverdue, "request", "overdue"),
            Self::OverdueShare => (Kind::Warning, Code::ShareOverdue, "share", "overdue"),
        };
        let message = format!("the pool {pool} has {} {state}", plural(count, noun));
        let remedy = format!("`vgpuctl {noun} list`, as an administrator, shows which");
        Problem::failed(code, message, remedy).with_kind(kind)
    }
}

/// Gives a problem for each pool that has partitions or shares in error, or something overdue.
pub fn pool_problems(Snapshot { book, sight, .. }: &Snapshot) -> Vec<Problem> {
    let of_partitions =
        book.partitions.values().filter_map(|own| Some((&own.pool, Trouble::of(own, sight)?)));
    let overdue = book.requests.with_devices().filter(|request| request.phase == Phase::Overdue);
    let mut counts: BTreeMap<(&Name, Trouble), usize> = BTreeMap::new();
    for trouble in of_partitions.chain(overdue.map(|request| (&request.pool, Trouble::OverdueHold))) {
        *counts.entry(trouble).or_default() += 1;
    }
    counts.into_iter().map(|((pool, trouble), count)| trouble.problem(pool, count)).collect()
}
