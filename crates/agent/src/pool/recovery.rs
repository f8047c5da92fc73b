//! Reconciles a state that may be incomplete, or older than the host, with what the host shows.
//! This module is pure.
//!
//! The host is taken to be right. A device that the state lacks goes into a partition of root's, so
//! that it is neither removed nor handed out, until an administrator has dealt with it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use vgpuctl_core::capacity::WHOLE_GPU;
use vgpuctl_core::model::{
    DeviceRef, EndReason, Guest, HostDeviceUsers, Layout, ObjectName, ObservedGpu, PciAddress,
    PoolLayout, Problem, ProblemCode, VgpuTypeId, WallTime, comma_separated, derived_uuid,
};

use super::{
    DeviceLifecycleStage, HoldEndProgress, Partition, PartitionOperation, PoolDevice,
    PoolDeviceKind, PoolHostContext, PoolState, ResourceOwner,
};
use crate::reconcile::GpuReconcileReport;

/// Ids go on this much further, and by one more for each second since the state was written, so
/// that none of those that were given meanwhile is given again.
const IDS_SKIPPED_BY_RECOVERY: u64 = 100_000;

/// The GPUs that a recovery of the state has checked. During a recovery nothing is created on a GPU
/// or removed from it until it has been checked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StateRecoveryProgress {
    checked: BTreeSet<PciAddress>,
}

/// How far a hold's guests can be told from another tenant's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuestIdentityUncertainty {
    #[default]
    None,
    /// Nothing has watched the guests across a reboot. An observation that shows no stranger ends
    /// the uncertainty.
    SinceBoot,
    /// The state may be older than the host, so only the guests that it has are the hold's, for as
    /// long as that lasts.
    Lasting,
}

fn shares_a_place(one: &PoolDevice, other: &PoolDevice) -> bool {
    let has_same_vf = one.vf.is_some() && one.vf == other.vf;
    let has_same_start = one.start.is_some() && one.start == other.start;
    one.uuid == other.uuid || one.gpu == other.gpu && (has_same_vf || has_same_start)
}

impl PoolState {
    pub(super) fn add_admin_history(&mut self, change: String) {
        self.history.push(super::state::history_entry(
            &ResourceOwner::local(0, "root"),
            None,
            "pool",
            change,
        ));
    }

    /// Adds what an older copy has and this one lacks, unless its place has been given to something
    /// else.
    pub(super) fn fill_in_from(&mut self, older: &Self) {
        for (name, partition) in &older.partitions {
            let is_displaced = |device: &PoolDevice| {
                self.devices()
                    .any(|(_, current)| shares_a_place(current, device))
            };
            let request = partition.request.and_then(|id| self.requests.get(&id));
            let is_over = request.is_some_and(|request| {
                !request.has_devices() || request.owner.id != partition.owner.id
            });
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
        for record in older.idempotency_records.table.values() {
            if !self.idempotency_records.table.contains_key(&record.key) {
                self.idempotency_records.insert(record.clone());
            }
        }
        self.fill_in_names_from(older);
        self.fill_in_usage_from(older);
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

    pub(super) fn begin_recovery(&mut self, cause: &str, now: WallTime) {
        // If no time is on record, the seconds since 1970 are more than any count of requests.
        let skipped =
            IDS_SKIPPED_BY_RECOVERY.saturating_add(now.since(self.counters.time).as_secs());
        let last_id = self
            .requests
            .values()
            .map(|request| request.id)
            .filter(|id| *id < super::cluster_orders::FIRST_CLUSTER_REQUEST_ID)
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
        self.recovery = Some(StateRecoveryProgress::default());
        for partition in self.partitions.values_mut() {
            partition.guest_uncertainty = GuestIdentityUncertainty::Lasting;
            let request = partition.request.map(|id| self.requests.get(&id));
            if request.is_some_and(|request| request.is_none_or(|request| !request.has_devices())) {
                partition.request = None;
                partition.mark_as_recovered("its request has been lost, so it has no end");
            }
        }
        self.add_admin_history(format!(
            "the pools' state is checked against the host, since {cause}"
        ));
    }

    pub(super) fn mark_guests_uncertain_after_boot(&mut self) {
        for partition in self.partitions.values_mut() {
            if partition.guests.is_some()
                && partition.guest_uncertainty == GuestIdentityUncertainty::None
            {
                partition.guest_uncertainty = GuestIdentityUncertainty::SinceBoot;
            }
        }
    }

    /// Says whether the GPU may still have devices that the state lacks.
    pub(super) fn awaits_recovery_check(&self, gpu: PciAddress) -> bool {
        self.recovery
            .as_ref()
            .is_some_and(|recovery| !recovery.checked.contains(&gpu))
    }

    /// Puts devices that may be anybody's into a partition of root's.
    pub(super) fn assign_to_root(
        &mut self,
        pool: &ObjectName,
        devices: Vec<PoolDevice>,
        cause: &str,
        now: WallTime,
    ) {
        self.counters.devices += 1;
        let serial = self.counters.devices;
        let name = ObjectName::of_recovered(serial);
        let mut partition = Partition::new(
            name.clone(),
            pool,
            &ResourceOwner::local(0, "root"),
            devices,
            now,
            serial,
        );
        partition.mark_as_recovered(cause);
        self.history.push(partition.history_entry(
            None,
            format!("keeps {}: {cause}", comma_separated(&partition.devices)),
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

    /// Gives the guests on the partition's VFs. Under vendor VFIO a guest names only a VF, which
    /// may have gone to another tenant since the state was written.
    fn guests_on_vfs(&self, context: &PoolHostContext) -> BTreeSet<String> {
        let on_vfs = self
            .devices
            .iter()
            .filter(|device| matches!(device.device_ref(), DeviceRef::Pci(_)));
        let identity = |guest: Guest| guest.uuid.map_or(guest.name, String::from);
        on_vfs
            .flat_map(|device| context.use_of(device).guests)
            .map(identity)
            .collect()
    }

    /// Says whether a guest has one of its devices that was never seen on it while the state was
    /// known to be current.
    pub(super) fn has_unknown_guest(&self, context: &PoolHostContext) -> bool {
        let is_known = |guest: &String| {
            self.guests
                .as_ref()
                .is_some_and(|known| known.contains(guest))
        };
        self.guest_uncertainty != GuestIdentityUncertainty::None
            && !self.guests_on_vfs(context).iter().all(is_known)
    }
}

/// Notes which guests each hold has.
pub fn record_guests(state: &mut PoolState, context: &PoolHostContext) {
    for partition in state
        .partitions
        .values_mut()
        .filter(|partition| partition.request.is_some())
    {
        let is_seen = |device: &PoolDevice| context.is_served(device.gpu);
        let sees_all =
            context.host_users().claims.unknown.is_empty() && partition.devices.iter().all(is_seen);
        if sees_all
            && partition.guest_uncertainty != GuestIdentityUncertainty::Lasting
            && !partition.has_unknown_guest(context)
        {
            partition.guests = Some(partition.guests_on_vfs(context));
            partition.guest_uncertainty = GuestIdentityUncertainty::None;
        }
    }
}

/// Checks each GPU that can be seen by now. `layout_of` gives a GPU's stored layout, if one is on
/// record.
pub fn check_gpus(
    state: &mut PoolState,
    context: &PoolHostContext,
    now: WallTime,
    layout_of: impl Fn(PciAddress) -> Option<PoolLayout>,
) {
    for gpu_report in &context.report.gpus {
        if gpu_report.pool.is_some()
            && state.awaits_recovery_check(gpu_report.pci_address)
            && context.is_served(gpu_report.pci_address)
        {
            check_gpu(
                state,
                gpu_report,
                context.host_users(),
                layout_of(gpu_report.pci_address).as_ref(),
                now,
            );
            state
                .recovery
                .get_or_insert_default()
                .checked
                .insert(gpu_report.pci_address);
        }
    }
    let mut ours = context
        .report
        .gpus
        .iter()
        .filter(|gpu_report| gpu_report.pool.is_some() || gpu_report.observed.is_pooled);
    if ours.all(|gpu_report| !state.awaits_recovery_check(gpu_report.pci_address)) {
        state.recovery = None;
    }
}

fn check_gpu(
    state: &mut PoolState,
    gpu_report: &GpuReconcileReport,
    users: &HostDeviceUsers,
    stored: Option<&PoolLayout>,
    now: WallTime,
) {
    let (Some(gpu), Some(pool)) = (&gpu_report.observed.gpu, &gpu_report.pool) else {
        return;
    };
    let in_layout = stored
        .map(|stored| devices_in(&stored.layout, gpu, now))
        .unwrap_or_default();
    let mut on_host = devices_in(&gpu_report.observed.baseline, gpu, now);
    on_host.retain(|device| {
        !gpu_report.is_spare(device.parent, users)
            || in_layout
                .iter()
                .any(|stored| stored.parent == device.parent)
    });
    // Under vendor VFIO a vGPU has no UUID of its own, and a record that was begun anew has made
    // one up.
    for device in on_host
        .iter_mut()
        .filter(|device| matches!(device.device_ref(), DeviceRef::Pci(_)))
    {
        let stored = in_layout
            .iter()
            .find(|known| known.vf == device.vf && known.type_id == device.type_id);
        device.uuid = stored.map_or(device.uuid, |known| known.uuid);
    }
    let is_same = |known: &PoolDevice, other: &PoolDevice| match known.form {
        PoolDeviceKind::Vgpu => known.uuid == other.uuid,
        PoolDeviceKind::MigInstance
        | PoolDeviceKind::Mps
        | PoolDeviceKind::Library
        | PoolDeviceKind::WholeGpu => {
            known.gpu == other.gpu && known.start == other.start && known.type_id == other.type_id
        }
    };
    let is_unknown = |state: &PoolState, device: &PoolDevice| {
        state.devices().all(|(_, known)| !is_same(known, device))
    };
    let has_unknown = on_host.iter().any(|device| is_unknown(state, device));
    // What the state has and the host lacks has been given back since, and its room may be somebody
    // else's.
    let is_given_back = |known: &PoolDevice| {
        let is_there = on_host
            .iter()
            .chain(&in_layout)
            .any(|other| is_same(known, other))
            || known.form.is_outside_mig()
                && stored.is_some_and(|stored| stored.has_shares_outside_mig);
        known.gpu == gpu.address
            && !is_there
            && (has_unknown || stored.is_some() && known.stage == DeviceLifecycleStage::Made)
    };
    let outdated: Vec<Partition> = state
        .partitions
        .values()
        .filter(|partition| partition.devices.iter().any(is_given_back))
        .cloned()
        .collect();
    for partition in outdated {
        state.partitions.remove(&partition.name);
        state.history.push(
            partition.history_entry(None, "removed: the host shows that it had been given back"),
        );
        if let Some(id) = partition.request {
            let released = HoldEndProgress::immediate(EndReason::Released, now);
            state
                .requests
                .update(id, |request| request.ending = Some(released));
        }
        let mut elsewhere = partition.devices;
        elsewhere.retain(|device| {
            device.gpu != gpu.address && device.stage == DeviceLifecycleStage::Made
        });
        if !elsewhere.is_empty() {
            state.assign_to_root(
                pool,
                elsewhere,
                "the rest of its partition had been given back",
                now,
            );
        }
    }
    for device in on_host {
        if is_unknown(state, &device) {
            state.assign_to_root(
                pool,
                vec![device],
                "the pools' state had no record of its device",
                now,
            );
        }
    }
}

/// Gives the whole GPU or the vGPUs of a layout, or on a GPU that runs CUDA its MIG instances.
fn devices_in(layout: &Layout, gpu: &ObservedGpu, now: WallTime) -> Vec<PoolDevice> {
    let device = |form: PoolDeviceKind, type_id: VgpuTypeId, start: Option<u32>| PoolDevice {
        form,
        gpu: gpu.address,
        vf: None,
        parent: gpu.address,
        uuid: derived_uuid(&format!("{}/{now}/{start:?}", gpu.address)),
        interface: gpu.interface,
        type_name: gpu.type_name(&type_id),
        memory_mib: gpu.framebuffer_mib(&type_id).unwrap_or(0),
        type_id,
        start,
        stage: DeviceLifecycleStage::Made,
        fault: None,
    };
    if layout.passthrough {
        return vec![PoolDevice {
            type_name: WHOLE_GPU.to_owned(),
            ..device(
                PoolDeviceKind::WholeGpu,
                VgpuTypeId::of_whole_gpu(gpu.id),
                None,
            )
        }];
    }
    let Some(catalogue) = &gpu.catalogue else {
        return Vec::new();
    };
    if gpu.cuda.is_some() {
        let instances = layout.mig_instances.iter().map(|instance| PoolDevice {
            type_name: format!("MIG {}", instance.profile),
            memory_mib: catalogue
                .profile(&instance.profile)
                .map_or(0, |profile| profile.memory_mib),
            ..device(
                PoolDeviceKind::MigInstance,
                VgpuTypeId::of_profile(&instance.profile),
                Some(instance.span.start),
            )
        });
        return instances.collect();
    }
    let vgpus = layout.vgpus.iter().map(|vgpu| PoolDevice {
        vf: vgpu.vf,
        parent: vgpu.parent,
        uuid: vgpu.uuid,
        ..device(PoolDeviceKind::Vgpu, vgpu.type_id.clone(), vgpu.start)
    });
    vgpus.collect()
}
