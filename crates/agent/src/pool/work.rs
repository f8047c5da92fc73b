//! From the book to the layout of each GPU, and from the result of a run back to the book. Pure.
//!
//! One partition is worked on at a time, so that a rollback undoes nobody else's change.

use vgpuctl_core::model::{
    Catalogue, Code, Cut, DeviceRef, Gpu, Layout, LiveInstance, MigInstance, Name, Params, Part, PciAddress,
    Problem, Time, Vgpu,
};

use super::sight::{is_instance, not_in_pool};
use super::{Book, Device, Form, Operation, Partition, Sight, Stage, Standing, heal, shares};
use crate::pool::unplaced;
use crate::reconcile::Spent;

/// A partition, and the stage whose devices the next run is for.
#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub name: Name,
    pub stage: Stage,
}

impl Task {
    fn of(partition: &Partition, sight: &Sight) -> Option<Self> {
        let has = |stage| partition.devices.iter().any(|device| device.stage == stage);
        let is_going =
            matches!(partition.operation, Operation::Abandoning | Operation::Removing | Operation::Forcing);
        let is_unseen = |device: &Device| {
            device.stage != Stage::Made && matches!(sight.standing(device.gpu), Standing::Unseen(_))
        };
        let stage = match () {
            () if is_going => Stage::ToClear,
            () if partition.devices.iter().any(is_unseen) => return None,
            () if has(Stage::ToClear) => Stage::ToClear,
            () if has(Stage::ToMake) => Stage::ToMake,
            () => return None,
        };
        Some(Self { name: partition.name.clone(), stage })
    }

    /// The driver gives a vGPU the first free slot. So devices are made in the order in which they were placed, and
    /// before any is removed that was there at the time.
    pub fn next(book: &Book, sight: &Sight) -> Option<Self> {
        let tasks =
            book.partitions.values().filter_map(|partition| Some((Self::of(partition, sight)?, partition)));
        tasks
            .min_by_key(|(task, partition)| (task.stage == Stage::ToClear, partition.serial))
            .map(|(task, _)| task)
    }

    /// The look shows a guest on one of its devices. A run would spare that one, and remove the others.
    pub fn is_refused(&self, book: &Book, sight: &Sight) -> bool {
        let is_whole =
            book.partitions.get(&self.name).is_some_and(|own| own.operation != Operation::Abandoning);
        let existing = self.devices(book).into_iter().filter(|device| sight.exists(device));
        self.stage == Stage::ToClear && is_whole && !sight.blockers(existing).is_empty()
    }

    pub fn devices<'a>(&self, book: &'a Book) -> Vec<&'a Device> {
        book.partitions
            .get(&self.name)
            .iter()
            .flat_map(|own| &own.devices)
            .filter(|device| device.stage == self.stage)
            .collect()
    }
}

/// A device that waits to be cleared stays until its own turn, and one that waits to be made does not come before it.
fn is_wanted(partition: &Partition, device: &Device, task: Option<&Task>, sight: &Sight) -> bool {
    let has_its_turn = task.is_some_and(|task| task.name == partition.name && task.stage == device.stage);
    match device.stage {
        Stage::Made => true,
        Stage::ToMake if has_its_turn => true,
        Stage::ToClear if has_its_turn => false,
        Stage::ToMake | Stage::ToClear | Stage::Out => sight.exists(device),
    }
}

pub fn cut(book: &Book, sight: &Sight, task: Option<&Task>, gpu: &Gpu) -> Cut {
    let (Cut { mut layout, mut mps }, Some(catalogue)) = (Cut::default(), &gpu.catalogue) else {
        return Cut::default();
    };
    for (partition, device) in book.devices().filter(|(_, device)| device.gpu == gpu.address) {
        if !partition.is_some_and(|partition| is_wanted(partition, device, task, sight)) {
            continue;
        }
        let Device { form, vf, parent, uuid, start, .. } = *device;
        let instance = instance_under(device, catalogue);
        mps |= form == Form::Mps;
        layout.mig_mode |= device.awaits_profile();
        if form == Form::Vgpu {
            layout.vgpus.push(Vgpu {
                vf,
                parent,
                type_id: device.type_id.clone(),
                uuid,
                params: Params::default(),
                start,
            });
            layout.mixed_size |= start.is_some() && catalogue.profile_under(&device.type_id).is_none();
        }
        layout.mig_instances.extend(instance);
    }
    Cut { layout, mps }
}

fn instance_under(device: &Device, catalogue: &Catalogue) -> Option<MigInstance> {
    let bare = || catalogue.profiles.iter().find(|profile| profile.type_id() == device.type_id);
    let profile = catalogue.profile_under(&device.type_id).or_else(bare)?;
    let span = *profile.placements.iter().find(|span| Some(span.start) == device.start)?;
    Some(MigInstance { span, profile: profile.name.clone(), compute: vec![profile.name.slices] })
}

/// What a run may remove at once from a GPU that is to have this layout.
pub fn spend(spent: &mut Spent, book: &Book, gpu: &Gpu, layout: &Layout) {
    let own = || book.devices().map(|(_, device)| device).filter(|device| device.gpu == gpu.address);
    let dropped = own().filter(|device| layout.vgpus.iter().all(|vgpu| vgpu.uuid != device.uuid));
    let refs = dropped
        .flat_map(|device| [DeviceRef::Mdev(device.uuid), DeviceRef::Pci(device.parent)])
        .map(Part::Device);
    // With the vGPU host driver nothing but a vGPU can use an instance, and each of those protects its own.
    let is_ours = |live: &&LiveInstance| {
        gpu.catalogue.as_ref().is_some_and(|own| own.vgpu_host)
            || own().any(|device| is_instance(live, device))
    };
    let instances = gpu.mig_instances.iter().filter(is_ours).map(|live| Part::Instance(live.instance.span));
    spent.entry(gpu.address).or_default().extend(refs.chain(instances));
}

fn causes(sight: &Sight, gpu: PciAddress) -> Vec<Problem> {
    match sight.standing(gpu) {
        Standing::Unseen(problem) | Standing::Lost(problem) => vec![problem],
        Standing::Elsewhere => vec![not_in_pool(gpu)],
        Standing::Served => {
            let said = sight
                .found(gpu)
                .into_iter()
                .flat_map(|found| &found.problems)
                .filter(|problem| problem.is_error());
            // What stands in the way may be another user's guest, whose name is not this one's business.
            let own = |problem: &Problem| match problem.kind {
                vgpuctl_core::model::Kind::Blocked => Problem::failed(
                    Code::NoRoom,
                    format!("another device on {gpu} is in the way"),
                    "try again",
                ),
                _ => Problem::failed(problem.code, &problem.message, &problem.remedy),
            };
            let mut all: Vec<Problem> = said.map(own).collect();
            all.dedup();
            all.extend(all.is_empty().then(|| {
                Problem::failed(Code::NoEffect, format!("the change did not show on {gpu}"), "try again")
            }));
            all
        }
    }
}

/// After the run for `task`, which was for `tried`. Gives the devices that could not be made.
pub fn conclude(book: &mut Book, sight: &Sight, task: &Task, tried: &[Device], now: Time) -> Vec<Device> {
    // Its user may have asked for something else meanwhile.
    let Some(mut partition) =
        book.partitions.get(&task.name).cloned().filter(|_| task.devices(book).into_iter().eq(tried))
    else {
        return Vec::new();
    };
    let is_asked = matches!(partition.operation, Operation::Creating | Operation::Resetting);
    let is_done = |device: &Device| match (sight.standing(device.gpu), task.stage) {
        (_, Stage::ToClear) if device.form == Form::Mps => !sight.exists(device),
        // The GPU has failed since the device was placed, or the reset of a partition has not cured it.
        (Standing::Served, Stage::ToMake) if is_asked && sight.failure(device.gpu).is_some() => false,
        (Standing::Served, stage) => sight.exists(device) == (stage == Stage::ToMake),
        // Whoever has the GPU now decides what becomes of the device.
        (Standing::Elsewhere, stage) => stage == Stage::ToClear,
        (Standing::Unseen(_) | Standing::Lost(_), _) => false,
    };
    let left: Vec<Device> = tried.iter().filter(|device| !is_done(device)).cloned().collect();
    let mut errors: Vec<Problem> = left.iter().flat_map(|device| causes(sight, device.gpu)).collect();
    errors.dedup();
    if task.stage == Stage::ToMake && !left.is_empty() {
        match shares::choose_means_again(book, sight, &task.name, &errors, now) {
            Ok(true) => return Vec::new(),
            Ok(false) => {}
            Err(refusal) => errors = vec![refusal],
        }
    }
    let stays = match task.stage {
        Stage::ToClear => after_clearing(book, sight, &mut partition, &left, errors, now),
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
    if task.stage == Stage::ToMake { left } else { Vec::new() }
}

/// Says whether the partition stays in the book.
fn after_clearing(
    book: &mut Book,
    sight: &Sight,
    partition: &mut Partition,
    left: &[Device],
    errors: Vec<Problem>,
    now: Time,
) -> bool {
    let (blockers, operation) = (sight.blockers(left), partition.operation);
    let is_removal = matches!(operation, Operation::Removing | Operation::Forcing);
    if operation == Operation::Abandoning
        || is_removal && (left.is_empty() || operation == Operation::Forcing && blockers.is_empty())
    {
        for mut device in left.iter().filter(|device| sight.blockers([*device]).is_empty()).cloned() {
            errors.first().cloned().into_iter().for_each(|cause| device.fail(cause, false));
            book.quarantine(&partition.pool, &device, now);
        }
        book.notes.extend(is_removal.then(|| partition.note(None, "removed")));
        (partition.operation, partition.devices) = (Operation::Failed, Vec::new());
        return !is_removal;
    }
    let is_refused = !blockers.is_empty();
    for device in partition.devices.iter_mut().filter(|device| device.stage == Stage::ToClear) {
        let is_left = left.iter().any(|other| other.uuid == device.uuid);
        device.stage = match () {
            () if is_left && (sight.exists(device) || is_refused) => Stage::Made,
            () if is_left => Stage::Out,
            () => Stage::ToMake,
        };
        if let Some(cause) = errors.first().filter(|_| is_left && !is_refused && !is_removal) {
            device.fail(cause.clone(), matches!(sight.standing(device.gpu), Standing::Lost(_)));
        }
    }
    if is_refused {
        // A guest has come since it was asked for. What has gone is made again.
        partition.auto_resets =
            partition.auto_resets.saturating_sub(u32::from(operation == Operation::Healing));
        partition.operation = Operation::Idle;
        book.notes.push(partition.note(None, format!("left as it was: {}", blockers[0])));
        partition.errors = blockers;
    } else if !left.is_empty() {
        give_up(book, partition, errors, now);
    }
    true
}

fn after_making(
    book: &mut Book,
    sight: &Sight,
    partition: &mut Partition,
    left: &[Device],
    errors: Vec<Problem>,
    now: Time,
) {
    if partition.operation == Operation::Creating && !left.is_empty() {
        partition.begin(Operation::Abandoning);
        book.notes.push(partition.note(None, format!("cannot be created: {}", errors[0])));
        partition.errors = errors;
        return;
    }
    let is_reset = matches!(partition.operation, Operation::Resetting | Operation::Healing);
    for device in partition.devices.iter_mut().filter(|device| device.stage == Stage::ToMake) {
        if left.iter().any(|other| other.uuid == device.uuid) {
            device.stage = Stage::Out;
            device.fail(errors[0].clone(), matches!(sight.standing(device.gpu), Standing::Lost(_)));
            continue;
        }
        (device.stage, device.fault) = (Stage::Made, None);
        // One reset does not vouch for a whole GPU.
        book.quarantine.retain(|uuid, entry| {
            *uuid != device.uuid || entry.device.fault.as_ref().is_some_and(|fault| fault.is_of_gpu)
        });
    }
    if !left.is_empty() {
        give_up(book, partition, errors, now);
    } else if is_reset || partition.operation == Operation::Creating {
        partition.operation = Operation::Idle;
        book.notes.push(partition.note(None, "active"));
    }
}

/// A reset that nobody asked for is tried again. Anything else is the user's to try again.
fn give_up(book: &mut Book, partition: &mut Partition, errors: Vec<Problem>, now: Time) {
    book.notes.push(partition.note(None, format!("failed: {}", errors[0])));
    if partition.operation == Operation::Resetting && partition.relocatable {
        partition
            .devices
            .iter()
            .filter(|device| device.fault.is_some() && device.stage != Stage::ToMake)
            .for_each(|device| book.quarantine(&partition.pool, device, now));
    }
    if matches!(partition.operation, Operation::Healing | Operation::Idle) {
        partition.operation = Operation::Idle;
    } else {
        (partition.operation, partition.errors) = (Operation::Failed, errors);
    }
}
