//! What earlier runs of this boot saw, in `/run/vgpuctl`. It only refines what is reported and how
//! careful a run is, so a file that cannot be read or written is passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::GpuReport;
use crate::host::{Root, files};
use crate::model::{DeviceRef, Interface, Part, PciAddress, Problem, Usage, UseKind};

/// The longest that `[daemon] settle` can be.
const REMEMBERED: Duration = Duration::from_secs(86_400);

fn read<T: DeserializeOwned + Default>(path: &Path) -> T {
    files::read(path, 4 << 20).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

fn write(path: &Path, content: &impl Serialize) {
    if let Err(error) =
        serde_json::to_vec(content).map_err(Into::into).and_then(|bytes| files::replace(path, &bytes))
    {
        tracing::warn!("cannot write {}: {error}", path.display());
    }
}

pub fn last_failure(root: &Root, gpu: PciAddress) -> Vec<Problem> {
    read(&root.run_path(&format!("failures.v1/{gpu}.json")))
}

pub fn note_failure(root: &Root, gpu: PciAddress, problems: &[Problem]) {
    let path = root.run_path(&format!("failures.v1/{gpu}.json"));
    if problems.is_empty() { drop(files::remove(&path)) } else { write(&path, &problems) }
}

pub fn note_interface_change(root: &Root, gpu: PciAddress) {
    write(&root.run_path(&format!("interface-changes.v1/{gpu}.json")), &true);
}

pub fn has_interface_changed(root: &Root, gpu: PciAddress) -> bool {
    read(&root.run_path(&format!("interface-changes.v1/{gpu}.json")))
}

pub fn note_proven_interface(root: &Root, gpu: PciAddress, interface: Interface) {
    write(&root.run_path(&format!("interfaces.v1/{gpu}.json")), &interface);
}

pub fn proven_interface(root: &Root, gpu: PciAddress) -> Option<Interface> {
    read(&root.run_path(&format!("interfaces.v1/{gpu}.json")))
}

/// They may not hold for the next driver.
pub fn forget_proven_interfaces(root: &Root) {
    _ = std::fs::remove_dir_all(root.run_path("interfaces.v1"));
}

/// The config that the daemon has applied to every GPU, and the GPUs whose change is still to be finished.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Asked {
    pub config: uuid::Uuid,
    pub unfinished: Vec<PciAddress>,
    /// Any of these that has no record now was let go by `unmanage`.
    pub managed: Vec<PciAddress>,
}

pub fn asked(root: &Root) -> Option<Asked> {
    read(&root.run_path("asked.v1.json"))
}

pub fn note_asked(root: &Root, now: Option<&Asked>) {
    if asked(root).as_ref() != now {
        write(&root.run_path("asked.v1.json"), &now);
    }
}

fn last_busy(root: &Root) -> BTreeMap<DeviceRef, SystemTime> {
    read(&root.run_path("last-busy.v1.json"))
}

fn is_within(then: SystemTime, span: Duration, now: SystemTime) -> bool {
    now.duration_since(then).unwrap_or_default() < span
}

pub fn busy_within(root: &Root, span: Duration, now: SystemTime) -> BTreeSet<Part> {
    last_busy(root)
        .into_iter()
        .filter(|(_, then)| is_within(*then, span, now))
        .map(|(device, _)| Part::Device(device))
        .collect()
}

pub fn note_busy(root: &Root, usage: &Usage, reports: &[GpuReport], now: SystemTime) {
    let claims = usage.claims.all().iter().filter(|claim| claim.is_binding());
    let mut busy: Vec<DeviceRef> = claims.flat_map(|claim| claim.devices.clone()).collect();
    for report in reports {
        let held = report
            .gpu
            .iter()
            .flat_map(|gpu| &gpu.vgpus)
            .zip(&report.uses)
            .filter(|(_, usage)| usage.kind == UseKind::Held);
        busy.extend(held.map(|(live, _)| live.device_ref()));
    }
    if !busy.is_empty() {
        let mut times = last_busy(root);
        times.retain(|_, then| is_within(*then, REMEMBERED, now));
        times.extend(busy.into_iter().map(|device| (device, now)));
        write(&root.run_path("last-busy.v1.json"), &times);
    }
}
