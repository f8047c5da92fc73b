//! From the book to the layout of each GPU, and from the result of a run back to the book. Pure.
//!
//! One partition is worked on at a time, so that a rollback undoes nobody else's change.

use vgpuctl_core::model::{
    DeviceRef, Gpu, GpuPart, Layout, LiveMigInstance, MigInstance, Name, PciAddress, PoolLayout,
    Problem, ProblemCode, Time, TypeCatalogue, Vgpu, VgpuParams,
};

use super::context::{is_instance, not_in_pool};
use super::{
    DeviceForm, DeviceStage, GpuAvailability, Partition, PartitionOperation, PoolContext,
    PoolDevice, PoolState, heal, shares,
};
use crate::pool::unplaced;
use crate::reconcile::ReleasedParts;

/// A partition, and the stage whose devices the next run is for.
#[derive(Clone, Debug, PartialEq)]
pub struct PartitionTask {
    pub name: Name,
    pub stage: DeviceStage,
}

impl PartitionTask {
    fn of(partition: &Partition, sight: &PoolContext) -> Option<Self> {
        let has = |stage| partition.devices.iter().any(|device| device.stage == stage);
        let is_going = matches!(
            partition.operation,
            PartitionOperation::Abandoning
                | PartitionOperation::Removing
                | PartitionOperation::Forcing
        );
        let is_unseen = |device: &PoolDevice| {
            device.stage != DeviceStage::Made
                && matches!(sight.standing(device.gpu), GpuAvailability::Unseen(_))
        };
        let stage = match () {
            () if is_going => DeviceStage::ToClear,
            () if partition.devices.iter().any(is_unseen) => return None,
            () if has(DeviceStage::ToClear) => DeviceStage::ToClear,
            () if has(DeviceStage::ToMake) => DeviceStage::ToMake,
            () => return None,
        };
        Some(Self {
            name: partition.name.clone(),
            stage,
        })
    }

    /// The driver gives a vGPU the first free slot. So devices are made in the order in which they were placed, and
    /// before any is removed that was there at the time.
    pub fn next(book: &PoolState, sight: &PoolContext) -> Option<Self> {
        let tasks = book
            .partitions
            .values()
            .filter_map(|partition| Some((Self::of(partition, sight)?, partition)));
        tasks
            .min_by_key(|(task, partition)| (task.stage == DeviceStage::ToClear, partition.serial))
            .map(|(task, _)| task)
    }

    /// The look shows a guest on one of its devices. A run would spare that one, and remove the others.
    pub fn is_refused(&self, book: &PoolState, sight: &PoolContext) -> bool {
        let is_whole = book
            .partitions
            .get(&self.name)
            .is_some_and(|own| own.operation != PartitionOperation::Abandoning);
        let existing = self
            .devices(book)
            .into_iter()
            .filter(|device| sight.exists(device));
        self.stage == DeviceStage::ToClear && is_whole && !sight.blockers(existing).is_empty()
    }

    pub fn devices<'a>(&self, book: &'a PoolState) -> Vec<&'a PoolDevice> {
        book.partitions
            .get(&self.name)
            .iter()
            .flat_map(|own| &own.devices)
            .filter(|device| device.stage == self.stage)
            .collect()
    }
}

/// A device that waits to be cleared stays until its own turn, and one that waits to be made does not come before it.
fn is_wanted(
    partition: &Partition,
    device: &PoolDevice,
    task: Option<&PartitionTask>,
    sight: &PoolContext,
) -> bool {
    let has_its_turn =
        task.is_some_and(|task| task.name == partition.name && task.stage == device.stage);
    match device.stage {
        DeviceStage::Made => true,
        DeviceStage::ToMake if has_its_turn => true,
        DeviceStage::ToClear if has_its_turn => false,
        DeviceStage::ToMake | DeviceStage::ToClear | DeviceStage::Out => sight.exists(device),
    }
}

pub fn cut(
    book: &PoolState,
    sight: &PoolContext,
    task: Option<&PartitionTask>,
    gpu: &Gpu,
) -> PoolLayout {
    let (
        PoolLayout {
            mut layout,
            mut mps,
        },
        Some(catalogue),
    ) = (PoolLayout::default(), &gpu.catalogue)
    else {
        return PoolLayout::default();
    };
    for (partition, device) in book
        .devices()
        .filter(|(_, device)| device.gpu == gpu.address)
    {
        if !partition.is_some_and(|partition| is_wanted(partition, device, task, sight)) {
            continue;
        }
        let PoolDevice {
            form,
            vf,
            parent,
            uuid,
            start,
            ..
        } = *device;
        let instance = instance_under(device, catalogue);
        mps |= form == DeviceForm::Mps;
        layout.mig_mode |= device.awaits_profile();
        if form == DeviceForm::Vgpu {
            layout.vgpus.push(Vgpu {
                vf,
                parent,
                type_id: device.type_id.clone(),
                uuid,
                params: VgpuParams::default(),
                start,
            });
            layout.mixed_size |=
                start.is_some() && catalogue.profile_under(&device.type_id).is_none();
        }
        layout.mig_instances.extend(instance);
    }
    PoolLayout { layout, mps }
}

fn instance_under(device: &PoolDevice, catalogue: &TypeCatalogue) -> Option<MigInstance> {
    let bare = || {
        catalogue
            .profiles
            .iter()
            .find(|profile| profile.type_id() == device.type_id)
    };
    let profile = catalogue.profile_under(&device.type_id).or_else(bare)?;
    let span = *profile
        .placements
        .iter()
        .find(|span| Some(span.start) == device.start)?;
    Some(MigInstance {
        span,
        profile: profile.name.clone(),
        compute: vec![profile.name.slices],
    })
}

/// What a run may remove at once from a GPU that is to have this layout.
pub fn spend(spent: &mut ReleasedParts, book: &PoolState, gpu: &Gpu, layout: &Layout) {
    let own = || {
        book.devices()
            .map(|(_, device)| device)
            .filter(|device| device.gpu == gpu.address)
    };
    let dropped = own().filter(|device| layout.vgpus.iter().all(|vgpu| vgpu.uuid != device.uuid));
    let refs = dropped
        .flat_map(|device| [DeviceRef::Mdev(device.uuid), DeviceRef::Pci(device.parent)])
        .map(GpuPart::Device);
    // With the vGPU host driver nothing but a vGPU can use an instance, and each of those protects its own.
    let is_ours = |live: &&LiveMigInstance| {
        gpu.catalogue.as_ref().is_some_and(|own| own.vgpu_host)
            || own().any(|device| is_instance(live, device))
    };
    let instances = gpu
        .mig_instances
        .iter()
        .filter(is_ours)
        .map(|live| GpuPart::Instance(live.instance.span));
    spent
        .entry(gpu.address)
        .or_default()
        .extend(refs.chain(instances));
}

fn causes(sight: &PoolContext, gpu: PciAddress) -> Vec<Problem> {
    match sight.standing(gpu) {
        GpuAvailability::Unseen(problem) | GpuAvailability::Lost(problem) => vec![problem],
        GpuAvailability::Elsewhere => vec![not_in_pool(gpu)],
        GpuAvailability::Served => {
            let said = sight
                .found(gpu)
                .into_iter()
                .flat_map(|found| &found.problems)
                .filter(|problem| problem.is_error());
            // What stands in the way may be another user's guest, whose name is not this one's business.
            let own = |problem: &Problem| match problem.kind {
                vgpuctl_core::model::ProblemKind::Blocked => Problem::failed(
                    ProblemCode::NoRoom,
                    format!("another device on {gpu} is in the way"),
                    "try again",
                ),
                _ => Problem::failed(problem.code, &problem.message, &problem.remedy),
            };
            let mut all: Vec<Problem> = said.map(own).collect();
            all.dedup();
            all.extend(all.is_empty().then(|| {
                Problem::failed(
                    ProblemCode::NoEffect,
                    format!("the change did not show on {gpu}"),
                    "try again",
                )
            }));
            all
        }
    }
}

/// After the run for `task`, which was for `tried`. Gives the devices that could not be made.
pub fn conclude(
    book: &mut PoolState,
    sight: &PoolContext,
    task: &PartitionTask,
    tried: &[PoolDevice],
    now: Time,
) -> Vec<PoolDevice> {
    // Its user may have asked for something else meanwhile.
    let Some(mut partition) = book
        .partitions
        .get(&task.name)
        .cloned()
        .filter(|_| task.devices(book).into_iter().eq(tried))
    else {
        return Vec::new();
    };
    let is_asked = matches!(
        partition.operation,
        PartitionOperation::Creating | PartitionOperation::Resetting
    );
    let is_done = |device: &PoolDevice| match (sight.standing(device.gpu), task.stage) {
        (_, DeviceStage::ToClear) if device.form == DeviceForm::Mps => !sight.exists(device),
        // The GPU has failed since the device was placed, or the reset of a partition has not cured it.
        (GpuAvailability::Served, DeviceStage::ToMake)
            if is_asked && sight.failure(device.gpu).is_some() =>
        {
            false
        }
        (GpuAvailability::Served, stage) => sight.exists(device) == (stage == DeviceStage::ToMake),
        // Whoever has the GPU now decides what becomes of the device.
        (GpuAvailability::Elsewhere, stage) => stage == DeviceStage::ToClear,
        (GpuAvailability::Unseen(_) | GpuAvailability::Lost(_), _) => false,
    };
    let left: Vec<PoolDevice> = tried
        .iter()
        .filter(|device| !is_done(device))
        .cloned()
        .collect();
    let mut errors: Vec<Problem> = left
        .iter()
        .flat_map(|device| causes(sight, device.gpu))
        .collect();
    errors.dedup();
    if task.stage == DeviceStage::ToMake && !left.is_empty() {
        match shares::choose_means_again(book, sight, &task.name, &errors, now) {
            Ok(true) => return Vec::new(),
            Ok(false) => {}
            Err(refusal) => errors = vec![refusal],
        }
    }
    let stays = match task.stage {
        DeviceStage::ToClear => after_clearing(book, sight, &mut partition, &left, errors, now),
        _ => {
            after_making(book, sight, &mut partition, &left, errors, now);
            true
        }
    };
    if stays {
        book.partitions.insert(task.name.clone(), partition);
    } else {
        book.partitions.remove(&task.name);
    }
    heal::follow_driver(book, sight);
    unplaced::place(book, sight);
    if task.stage == DeviceStage::ToMake {
        left
    } else {
        Vec::new()
    }
}

/// Says whether the partition stays in the book.
fn after_clearing(
    book: &mut PoolState,
    sight: &PoolContext,
    partition: &mut Partition,
    left: &[PoolDevice],
    errors: Vec<Problem>,
    now: Time,
) -> bool {
    let (blockers, operation) = (sight.blockers(left), partition.operation);
    let is_removal = matches!(
        operation,
        PartitionOperation::Removing | PartitionOperation::Forcing
    );
    if operation == PartitionOperation::Abandoning
        || is_removal
            && (left.is_empty() || operation == PartitionOperation::Forcing && blockers.is_empty())
    {
        for mut device in left
            .iter()
            .filter(|device| sight.blockers([*device]).is_empty())
            .cloned()
        {
            errors
                .first()
                .cloned()
                .into_iter()
                .for_each(|cause| device.fail(cause, false));
            book.quarantine(&partition.pool, &device, now);
        }
        book.notes
            .extend(is_removal.then(|| partition.note(None, "removed")));
        (partition.operation, partition.devices) = (PartitionOperation::Failed, Vec::new());
        return !is_removal;
    }
    let is_refused = !blockers.is_empty();
    for device in partition
        .devices
        .iter_mut()
        .filter(|device| device.stage == DeviceStage::ToClear)
    {
        let is_left = left.iter().any(|other| other.uuid == device.uuid);
        device.stage = match () {
            () if is_left && (sight.exists(device) || is_refused) => DeviceStage::Made,
            () if is_left => DeviceStage::Out,
            () => DeviceStage::ToMake,
        };
        if let Some(cause) = errors
            .first()
            .filter(|_| is_left && !is_refused && !is_removal)
        {
            device.fail(
                cause.clone(),
                matches!(sight.standing(device.gpu), GpuAvailability::Lost(_)),
            );
        }
    }
    if is_refused {
        // A guest has come since it was asked for. What has gone is made again.
        partition.auto_resets = partition
            .auto_resets
            .saturating_sub(u32::from(operation == PartitionOperation::Healing));
        partition.operation = PartitionOperation::Idle;
        book.notes
            .push(partition.note(None, format!("left as it was: {}", blockers[0])));
        partition.errors = blockers;
    } else if !left.is_empty() {
        give_up(book, partition, errors, now);
    }
    true
}

fn after_making(
    book: &mut PoolState,
    sight: &PoolContext,
    partition: &mut Partition,
    left: &[PoolDevice],
    errors: Vec<Problem>,
    now: Time,
) {
    if partition.operation == PartitionOperation::Creating && !left.is_empty() {
        partition.begin(PartitionOperation::Abandoning);
        book.notes
            .push(partition.note(None, format!("cannot be created: {}", errors[0])));
        partition.errors = errors;
        return;
    }
    let is_reset = matches!(
        partition.operation,
        PartitionOperation::Resetting | PartitionOperation::Healing
    );
    for device in partition
        .devices
        .iter_mut()
        .filter(|device| device.stage == DeviceStage::ToMake)
    {
        if left.iter().any(|other| other.uuid == device.uuid) {
            device.stage = DeviceStage::Out;
            device.fail(
                errors[0].clone(),
                matches!(sight.standing(device.gpu), GpuAvailability::Lost(_)),
            );
            continue;
        }
        (device.stage, device.fault) = (DeviceStage::Made, None);
        // One reset does not vouch for a whole GPU.
        book.quarantine.retain(|uuid, entry| {
            *uuid != device.uuid
                || entry
                    .device
                    .fault
                    .as_ref()
                    .is_some_and(|fault| fault.is_of_gpu)
        });
    }
    if !left.is_empty() {
        give_up(book, partition, errors, now);
    } else if is_reset || partition.operation == PartitionOperation::Creating {
        partition.operation = PartitionOperation::Idle;
        book.notes.push(partition.note(None, "active"));
    }
}

/// A reset that nobody asked for is tried again. Anything else is the user's to try again.
fn give_up(book: &mut PoolState, partition: &mut Partition, errors: Vec<Problem>, now: Time) {
    book.notes
        .push(partition.note(None, format!("failed: {}", errors[0])));
    if partition.operation == PartitionOperation::Resetting && partition.relocatable {
        partition
            .devices
            .iter()
            .filter(|device| device.fault.is_some() && device.stage != DeviceStage::ToMake)
            .for_each(|device| book.quarantine(&partition.pool, device, now));
    }
    if matches!(
        partition.operation,
        PartitionOperation::Healing | PartitionOperation::Idle
    ) {
        partition.operation = PartitionOperation::Idle;
    } else {
        (partition.operation, partition.errors) = (PartitionOperation::Failed, errors);
    }
}
