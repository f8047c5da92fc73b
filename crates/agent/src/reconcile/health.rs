//! Keeps each GPU's faults until their cure, in `/run/vgpuctl/health.v1`. A reboot cures every
//! fault, and empties that directory.
//!
//! The kernel's log has the Xids, but it wraps, and only root may read it. So every run takes new Xids in, and a run
//! that writes stores them.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::{
    GpuFaultCode, HostProcess, ObservedGpu, PciAddress, Problem, RequiredGpuRecovery,
};
use vgpuctl_core::paths;
use vgpuctl_host::Host;
use vgpuctl_host::stored_file::StoredFile;
use vgpuctl_host::xid::{self, Xid};

use super::store::write_json;
use super::{ReconcileReport, cordoned};

/// An Xid that is older than this may have been followed by a reset by hand.
const FRESH_XID_AGE: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RecordedFault {
    pub time: SystemTime,
    pub code: GpuFaultCode,
    pub message: String,
    pub cure: RequiredGpuRecovery,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct HealthRecord {
    /// Each code stands once, with the time of its first report.
    faults: Vec<RecordedFault>,
    /// The Xids before this record of the kernel's log have been taken in.
    next_sequence: u64,
    /// The GPU has been reset since its last fault. The faults stay until its layout is back.
    is_reset: bool,
    /// vgpuctl has begun a reset that nobody asked for, and begins no second one.
    #[serde(rename = "has_reset_unasked")]
    has_reset_automatically: bool,
    /// The GPU has had an active NVLink in this boot. A fault can take the links down, and leave the peers affected.
    #[serde(default)]
    has_had_nvlink: bool,
    /// These processes were on the GPU when it failed. It cannot have been reset while one of them still is.
    #[serde(default)]
    users_at_fault: BTreeSet<u32>,
    /// These functions are kept from Nova.
    withdrawn: BTreeSet<PciAddress>,
}

fn file(host: &Host, gpu: PciAddress) -> StoredFile<'_> {
    StoredFile::of_this_boot(&host.root, &paths::HEALTH.name(gpu))
}

fn load(host: &Host, gpu: PciAddress) -> io::Result<HealthRecord> {
    match file(host, gpu).read()? {
        Some(text) => Ok(serde_json::from_str(&text)?),
        None => Ok(HealthRecord::default()),
    }
}

/// The health of one GPU in one run.
pub struct HealthTracker<'a> {
    host: &'a Host,
    gpu: PciAddress,
    /// The file holds this record. The field is `None` if the file cannot be read.
    stored: Option<HealthRecord>,
    record: HealthRecord,
    /// This run has found a fault so new that nobody can have reset the GPU since.
    has_just_failed: bool,
}

impl<'a> HealthTracker<'a> {
    pub fn new(host: &'a Host, gpu: PciAddress, xids: &[Xid]) -> Self {
        let loaded = load(host, gpu);
        let stored = loaded.as_ref().ok().cloned();
        let mut tracker = Self {
            host,
            gpu,
            record: stored.clone().unwrap_or_default(),
            stored,
            has_just_failed: false,
        };
        if let Err(error) = loaded {
            let message = format!(
                "its faults are not known, as {} cannot be read: {error}",
                file(host, gpu).path().display()
            );
            tracker.add(
                GpuFaultCode::StateCorrupt,
                RequiredGpuRecovery::Reset,
                message,
                host.kernel.date(),
            );
            tracker.record.has_reset_automatically = true;
        }
        tracker.record_xids(xids);
        tracker
    }

    pub fn record_xids(&mut self, xids: &[Xid]) {
        let kernel = &self.host.kernel;
        for xid in xids {
            if xid.gpu != self.gpu
                || xid.sequence < self.record.next_sequence
                || !xid.concerns_health()
            {
                continue;
            }
            self.record.next_sequence = xid.sequence.saturating_add(1);
            let age = kernel.now().saturating_sub(xid.since_boot);
            let time = kernel
                .date()
                .checked_sub(age)
                .unwrap_or(SystemTime::UNIX_EPOCH);
            if let Some((cure, meaning)) = xid.as_fault() {
                self.has_just_failed |= cure == RequiredGpuRecovery::Reset && age < FRESH_XID_AGE;
                self.record.has_had_nvlink |= xid.is_of_nvlink();
                let message = format!("the driver has reported Xid {}: {meaning}", xid.code);
                self.add(GpuFaultCode::Xid(xid.code), cure, message, time);
            } else if let Some(action) = xid.recovery_action() {
                self.set_recovery_action(action, time);
            }
        }
    }

    fn add(
        &mut self,
        code: GpuFaultCode,
        cure: RequiredGpuRecovery,
        message: String,
        time: SystemTime,
    ) {
        self.record.is_reset &= cure == RequiredGpuRecovery::Inspection;
        let fault = RecordedFault {
            time,
            code,
            message,
            cure,
        };
        match self
            .record
            .faults
            .iter_mut()
            .find(|known| known.code == code)
        {
            Some(known) if known.cure < cure => *known = fault,
            Some(_) => {}
            None => self.record.faults.push(fault),
        }
    }

    fn remove(&mut self, code: GpuFaultCode) {
        self.record.faults.retain(|known| known.code != code);
    }

    fn set_recovery_action(&mut self, action: u32, time: SystemTime) {
        match xid::recovery_fault(action) {
            Some((cure, action_name)) => self.add(
                GpuFaultCode::RecoveryAction,
                cure,
                format!("the driver asks for {action_name}"),
                time,
            ),
            // After a reset the fault stays with the others, until the layout is back.
            None if self.record.is_reset => {}
            None => self.remove(GpuFaultCode::RecoveryAction),
        }
    }

    /// Updates the faults of a GPU that has just answered a query.
    pub fn observe(&mut self, gpu: &ObservedGpu) {
        let now = self.host.kernel.date();
        self.remove(GpuFaultCode::GpuHung);
        self.remove(GpuFaultCode::GpuMissing);
        self.record.has_had_nvlink |= gpu.nvlink == Some(true);
        if gpu.is_off_the_bus {
            self.add(
                GpuFaultCode::OffTheBus,
                RequiredGpuRecovery::Reboot,
                "it does not answer on the PCI bus".to_owned(),
                now,
            );
        } else {
            self.remove(GpuFaultCode::OffTheBus);
        }
        if let Some(action) = gpu.recovery_action {
            self.set_recovery_action(action, now);
        }
    }

    /// Records the processes that are on the GPU now, and returns those that have been since it
    /// failed.
    pub fn note_users(&mut self, mut users: Vec<HostProcess>) -> Vec<HostProcess> {
        if !std::mem::take(&mut self.has_just_failed) {
            users.retain(|user| self.record.users_at_fault.contains(&user.pid));
        }
        self.record.users_at_fault = users.iter().map(|user| user.pid).collect();
        users
    }

    pub fn has_had_nvlink(&self) -> bool {
        self.record.has_had_nvlink
    }

    /// Records that the GPU hangs or is gone. The fault lasts until the GPU answers again.
    pub fn note_lost(&mut self, code: GpuFaultCode, problem: &Problem) {
        let was_reset = self.record.is_reset;
        self.add(
            code,
            RequiredGpuRecovery::Reboot,
            problem.message.clone(),
            self.host.kernel.date(),
        );
        self.record.is_reset = was_reset;
    }

    pub fn faults(&self) -> &[RecordedFault] {
        &self.record.faults
    }

    pub fn required_recovery(&self) -> Option<RequiredGpuRecovery> {
        self.record.faults.iter().map(|fault| fault.cure).max()
    }

    /// Returns whether the GPU still needs a reset, and not only its layout.
    pub fn needs_reset(&self) -> bool {
        self.required_recovery() == Some(RequiredGpuRecovery::Reset) && !self.record.is_reset
    }

    pub fn is_reset(&self) -> bool {
        self.record.is_reset
    }

    pub fn has_reset_automatically(&self) -> bool {
        self.record.has_reset_automatically
    }

    /// Stores that a reset begins, so that not even a killed run leads to a second one that nobody asked for.
    pub fn begin_reset(&mut self, is_asked: bool) -> Result<(), Problem> {
        self.record.has_reset_automatically |= !is_asked;
        self.save()
    }

    /// Records a reset. The Xids up to now are those of the GPU before the reset.
    pub fn note_reset(&mut self, is_asked: bool) {
        self.record_xids(&xid::read(self.host).unwrap_or_default());
        self.has_just_failed = false;
        self.record.users_at_fault.clear();
        self.record.is_reset = self
            .required_recovery()
            .is_some_and(|cure| cure <= RequiredGpuRecovery::Reset);
        self.record.has_reset_automatically &= !is_asked;
    }

    /// Ends the faults of a GPU that has been reset and has its layout again, unless the rebuilding has met new ones.
    pub fn end_faults(&mut self) {
        self.record_xids(&xid::read(self.host).unwrap_or_default());
        if std::mem::take(&mut self.record.is_reset) {
            self.record.faults.clear();
        }
    }

    pub fn set_withdrawn(&mut self, functions: BTreeSet<PciAddress>) {
        self.record.withdrawn = functions;
    }

    pub fn save(&mut self) -> Result<(), Problem> {
        if self.stored.as_ref() == Some(&self.record) {
            return Ok(());
        }
        write_json(&file(self.host, self.gpu), &self.record)?;
        self.stored = Some(self.record.clone());
        Ok(())
    }
}

/// Returns the functions that Nova must not be offered: those that are cordoned, and the free ones of failed GPUs. The
/// report may be of only some GPUs, and the others count as they were last stored.
pub fn kept_from_nova_on_whole_host(
    host: &Host,
    report: &ReconcileReport,
) -> Result<BTreeSet<PciAddress>, Problem> {
    let mut functions = cordoned(host)?;
    functions.extend(
        report
            .gpus
            .iter()
            .flat_map(|gpu_report| &gpu_report.observed.withdrawn),
    );
    let names = StoredFile::names_of_this_boot(&host.root, paths::HEALTH.dir());
    for gpu in paths::HEALTH.gpus(names) {
        if report
            .gpus
            .iter()
            .all(|gpu_report| gpu_report.pci_address != gpu)
        {
            functions
                .extend(load(host, gpu).map_or_else(|_| [gpu].into(), |record| record.withdrawn));
        }
    }
    Ok(functions)
}
