//! Squares a book that may be incomplete, or older than the host, with what the host shows. Pure.
//!
//! The host has the last word. A device that the book lacks goes into a partition of root's, so that it is neither
//! removed nor handed out, until an administrator has dealt with it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::{
    DeviceRef, EndReason, Gpu, Guest, Layout, Name, PciAddress, PoolLayout, Problem, ProblemCode,
    Time, TypeId, derived_uuid, listed,
};

use super::{
    DeviceForm, DeviceStage, GpuAvailability, HoldEnding, Owner, Partition, PartitionOperation,
    PoolContext, PoolDevice, PoolState,
};
use crate::reconcile::GpuReport;

/// Ids go on this much further, and by one more for each second since the book was written, so that none of those
/// that were given meanwhile is given again.
const SKIPPED_IDS: u64 = 100_000;

/// While a book has this, nothing is cut from a GPU or removed from it until it has been checked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RecoveryProgress {
    checked: BTreeSet<PciAddress>,
}

/// How far a hold's guests can be told from another tenant's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuestUncertainty {
    #[default]
    None,
    /// Nothing has watched them across a reboot. A look that shows no stranger ends the doubt.
    SinceBoot,
    /// The book may be older than the host, so only the guests that it has are the hold's, for as long as that lasts.
    Lasting,
}

fn shares_a_place(one: &PoolDevice, other: &PoolDevice) -> bool {
    let has_same_vf = one.vf.is_some() && one.vf == other.vf;
    let has_same_start = one.start.is_some() && one.start == other.start;
    one.uuid == other.uuid || one.gpu == other.gpu && (has_same_vf || has_same_start)
}

impl PoolState {
    pub(super) fn note_for_administrators(&mut self, change: String) {
        self.notes.push(super::state::note(
            &Owner::local(0, "root"),
            None,
            "pool",
            change,
        ));
    }

    /// Adds what an older copy has and this one lacks, unless its place has been given to something else.
    pub(super) fn fill_in_from(&mut self, older: &Self) {
        for (name, partition) in &older.partitions {
            let is_displaced =
                |device: &PoolDevice| self.devices().any(|(_, own)| shares_a_place(own, device));
            let own_request = partition.request.and_then(|id| self.requests.get(&id));
            let is_over = own_request
                .is_some_and(|own| !own.has_devices() || own.owner.id != partition.owner.id);
            if !self.partitions.contains_key(name)
                && !is_over
                && !partition.devices.iter().any(is_displaced)
            {
                self.partitions.insert(name.clone(), partition.clone());
            }
        }
        for request in older.requests.values() {
            if self.requests.get(&request.id).is_none() {
                self.requests.insert(request.clone());
            }
        }
        for (uuid, entry) in &older.quarantine {
            self.quarantine
                .entry(*uuid)
                .or_insert_with(|| entry.clone());
        }
        for receipt in older.receipts.table.values() {
            if !self.receipts.table.contains_key(&receipt.key) {
                self.receipts.insert(receipt.clone());
            }
        }
        self.fill_in_names_from(older);
        self.counters.commits = self.counters.commits.max(older.counters.commits);
        self.counters.requests = self.counters.requests.max(older.counters.requests);
        self.counters.devices = self.counters.devices.max(older.counters.devices);
        self.counters.time = self.counters.time.max(older.counters.time);
    }

    /// Adds the templates and the names of shares that an older copy has and this one lacks.
    pub(super) fn fill_in_names_from(&mut self, older: &Self) {
        for (name, template) in older.templates.iter() {
            if !self.templates.contains_key(name) {
                self.templates.insert(name.clone(), template.clone());
            }
        }
        for (name, owner) in older.share_names.iter() {
            if !self.share_names.contains_key(name) {
                self.share_names.insert(name.clone(), owner.clone());
            }
        }
    }

    pub(super) fn begin_recovery(&mut self, cause: &str, now: Time) {
        // With no time on record, the seconds since 1970 are more than any count of requests.
        let skipped = SKIPPED_IDS.saturating_add(now.since(self.counters.time).as_secs());
        let last_id = self
            .requests
            .values()
            .map(|request| request.id)
            .max()
            .unwrap_or(0);
        let last_serial = self
            .partitions
            .values()
            .map(|partition| partition.serial)
            .max()
            .unwrap_or(0);
        self.counters.requests = self.counters.requests.max(last_id).saturating_add(skipped);
        self.counters.devices = self
            .counters
            .devices
            .max(last_serial)
            .saturating_add(skipped);
        if self.counters.commits == 0 {
            self.counters.began = now;
        }
        self.recovery = Some(RecoveryProgress::default());
        for partition in self.partitions.values_mut() {
            partition.guest_doubt = GuestUncertainty::Lasting;
            let request = partition.request.map(|id| self.requests.get(&id));
            if request.is_some_and(|request| request.is_none_or(|request| !request.has_devices())) {
                partition.request = None;
                partition.mark_as_recovered("its request has been lost, so it has no end");
            }
        }
        self.note_for_administrators(format!(
            "the pools' state is checked against the host, since {cause}"
        ));
    }

    pub(super) fn doubt_guests_after_boot(&mut self) {
        for partition in self.partitions.values_mut() {
            if partition.guests.is_some() && partition.guest_doubt == GuestUncertainty::None {
                partition.guest_doubt = GuestUncertainty::SinceBoot;
            }
        }
    }

    /// Says whether the GPU may still have devices that the book lacks.
    pub(super) fn awaits_check(&self, gpu: PciAddress) -> bool {
        self.recovery
            .as_ref()
            .is_some_and(|recovery| !recovery.checked.contains(&gpu))
    }

    /// Puts devices that may be anybody's into a partition of root's.
    pub(super) fn keep_for_administrator(
        &mut self,
        pool: &Name,
        devices: Vec<PoolDevice>,
        cause: &str,
        now: Time,
    ) {
        self.counters.devices += 1;
        let serial = self.counters.devices;
        let name = Name::of_recovered(serial);
        let mut partition = Partition::new(
            name.clone(),
            pool,
            &Owner::local(0, "root"),
            devices,
            now,
            serial,
        );
        partition.mark_as_recovered(cause);
        self.notes.push(partition.note(
            None,
            format!("keeps {}: {cause}", listed(&partition.devices)),
        ));
        self.partitions.insert(name, partition);
    }
}

impl Partition {
    fn mark_as_recovered(&mut self, cause: &str) {
        let remedy = format!(
            "once no guest needs it, run `vgpuctl partition remove {}`",
            self.name
        );
        self.operation = PartitionOperation::Failed;
        self.errors = vec![Problem::failed(
            ProblemCode::StateRecovered,
            format!("partition {}: {cause}", self.name),
            remedy,
        )];
    }

    pub fn is_recovered(&self) -> bool {
        self.errors
            .iter()
            .any(|problem| problem.code == ProblemCode::StateRecovered)
    }

    /// Under vendor VFIO a guest names only a VF, which may have gone to another tenant since the book was written.
    fn guests_on_vfs(&self, sight: &PoolContext) -> BTreeSet<String> {
        let on_vfs = self
            .devices
            .iter()
            .filter(|device| matches!(device.device_ref(), DeviceRef::Pci(_)));
        let identity = |guest: Guest| guest.uuid.map_or(guest.name, String::from);
        on_vfs
            .flat_map(|device| sight.use_of(device).guests)
            .map(identity)
            .collect()
    }

    /// Says whether a guest has one of its devices that was never seen on it while the book was known to be current.
    pub(super) fn has_a_stranger(&self, sight: &PoolContext) -> bool {
        let is_known = |guest: &String| {
            self.guests
                .as_ref()
                .is_some_and(|known| known.contains(guest))
        };
        self.guest_doubt != GuestUncertainty::None
            && !self.guests_on_vfs(sight).iter().all(is_known)
    }
}

/// Notes which guests each hold has.
pub fn follow_guests(book: &mut PoolState, sight: &PoolContext) {
    for partition in book
        .partitions
        .values_mut()
        .filter(|partition| partition.request.is_some())
    {
        let is_seen =
            |device: &PoolDevice| matches!(sight.standing(device.gpu), GpuAvailability::Served);
        let sees_all = sight.report.observed.usage.claims.unknown.is_empty()
            && partition.devices.iter().all(is_seen);
        if sees_all
            && partition.guest_doubt != GuestUncertainty::Lasting
            && !partition.has_a_stranger(sight)
        {
            partition.guests = Some(partition.guests_on_vfs(sight));
            partition.guest_doubt = GuestUncertainty::None;
        }
    }
}

/// Checks each GPU that can be seen by now. `layout_of` gives a GPU's stored layout, if one is on record.
pub fn check_gpus(
    book: &mut PoolState,
    sight: &PoolContext,
    now: Time,
    layout_of: impl Fn(PciAddress) -> Option<PoolLayout>,
) {
    let pooled = || {
        sight
            .report
            .gpus
            .iter()
            .filter(|found| found.pool.is_some())
    };
    for found in pooled() {
        if book.awaits_check(found.pci_address)
            && matches!(sight.standing(found.pci_address), GpuAvailability::Served)
        {
            check_gpu(book, found, layout_of(found.pci_address).as_ref(), now);
            book.recovery
                .get_or_insert_default()
                .checked
                .insert(found.pci_address);
        }
    }
    let mut ours = sight
        .report
        .gpus
        .iter()
        .filter(|found| found.pool.is_some() || found.observed.is_pooled);
    if ours.all(|found| !book.awaits_check(found.pci_address)) {
        book.recovery = None;
    }
}

fn check_gpu(book: &mut PoolState, found: &GpuReport, stored: Option<&PoolLayout>, now: Time) {
    let (Some(gpu), Some(pool)) = (&found.observed.gpu, &found.pool) else {
        return;
    };
    let in_layout = stored
        .map(|cut| devices_in(&cut.layout, gpu, now))
        .unwrap_or_default();
    let mut on_host = devices_in(&found.observed.baseline, gpu, now);
    // Under vendor VFIO a vGPU has no UUID of its own, and a record that was begun anew has made one up.
    for device in on_host
        .iter_mut()
        .filter(|device| matches!(device.device_ref(), DeviceRef::Pci(_)))
    {
        let stored = in_layout
            .iter()
            .find(|own| own.vf == device.vf && own.type_id == device.type_id);
        device.uuid = stored.map_or(device.uuid, |own| own.uuid);
    }
    let is_same = |own: &PoolDevice, other: &PoolDevice| match own.form {
        DeviceForm::Vgpu => own.uuid == other.uuid,
        DeviceForm::MigInstance | DeviceForm::Mps => {
            (own.gpu, own.start, &own.type_id) == (other.gpu, other.start, &other.type_id)
        }
    };
    let is_unknown = |book: &PoolState, device: &PoolDevice| {
        book.devices().all(|(_, own)| !is_same(own, device))
    };
    let has_unknown = on_host.iter().any(|device| is_unknown(book, device));
    // What the book has and the host lacks has been given back since, and its room may be somebody else's.
    let is_given_back = |own: &PoolDevice| {
        let is_there = on_host
            .iter()
            .chain(&in_layout)
            .any(|other| is_same(own, other))
            || own.form == DeviceForm::Mps && stored.is_some_and(|cut| cut.mps);
        own.gpu == gpu.address
            && !is_there
            && (has_unknown || stored.is_some() && own.stage == DeviceStage::Made)
    };
    let outdated: Vec<Partition> = book
        .partitions
        .values()
        .filter(|own| own.devices.iter().any(is_given_back))
        .cloned()
        .collect();
    for partition in outdated {
        book.partitions.remove(&partition.name);
        book.notes
            .push(partition.note(None, "removed: the host shows that it had been given back"));
        if let Some(id) = partition.request {
            let released = HoldEnding {
                reason: EndReason::Released,
                evicted_by: None,
                is_notified: true,
                stop_at: now,
                stopped: None,
            };
            book.requests
                .update(id, |request| request.ending = Some(released));
        }
        let mut elsewhere = partition.devices;
        elsewhere.retain(|device| device.gpu != gpu.address && device.stage == DeviceStage::Made);
        if !elsewhere.is_empty() {
            book.keep_for_administrator(
                pool,
                elsewhere,
                "the rest of its partition had been given back",
                now,
            );
        }
    }
    for device in on_host {
        if is_unknown(book, &device) {
            book.keep_for_administrator(
                pool,
                vec![device],
                "the pools' state had no record of its device",
                now,
            );
        }
    }
}

/// Gives the vGPUs of a layout, or on a GPU that runs CUDA its MIG instances.
fn devices_in(layout: &Layout, gpu: &Gpu, now: Time) -> Vec<PoolDevice> {
    let Some(catalogue) = &gpu.catalogue else {
        return Vec::new();
    };
    let device = |form: DeviceForm, type_id: TypeId, start: Option<u32>| PoolDevice {
        form,
        gpu: gpu.address,
        vf: None,
        parent: gpu.address,
        uuid: derived_uuid(&format!("{}/{now}/{start:?}", gpu.address)),
        interface: gpu.interface,
        type_name: gpu.type_name(&type_id),
        memory_mib: catalogue
            .vgpu_type(&type_id)
            .and_then(|kind| kind.framebuffer_mib)
            .unwrap_or(0),
        type_id,
        start,
        stage: DeviceStage::Made,
        fault: None,
    };
    if gpu.cuda.is_some() {
        let instances = layout.mig_instances.iter().map(|instance| PoolDevice {
            type_name: format!("MIG {}", instance.profile),
            memory_mib: catalogue
                .profile(&instance.profile)
                .map_or(0, |profile| profile.memory_mib),
            ..device(
                DeviceForm::MigInstance,
                TypeId::of_profile(&instance.profile),
                Some(instance.span.start),
            )
        });
        return instances.collect();
    }
    let vgpus = layout.vgpus.iter().map(|vgpu| PoolDevice {
        vf: vgpu.vf,
        parent: vgpu.parent,
        uuid: vgpu.uuid,
        ..device(DeviceForm::Vgpu, vgpu.type_id.clone(), vgpu.start)
    });
    vgpus.collect()
}
