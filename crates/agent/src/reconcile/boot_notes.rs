//! What earlier runs of this boot saw, in `/run/vgpuctl`. What only refines a report is passed over
//! if it cannot be read. What makes a run more careful has a copy.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vgpuctl_core::model::{
    DeviceRef, GpuPart, HostUsers, PciAddress, Problem, UseKind, VgpuInterface,
};
use vgpuctl_core::paths::{self, Root};
use vgpuctl_host::stored_file::StoredFile;
use vgpuctl_host::{Host, files};

use super::GpuReport;

/// The longest that `[daemon] settle` can be.
const REMEMBERED: Duration = Duration::from_secs(86_400);

fn read<T: DeserializeOwned + Default>(path: &Path) -> T {
    files::read(path, 4 << 20)
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_default()
}

fn write(path: &Path, content: &impl Serialize) {
    if let Err(error) = serde_json::to_vec(content)
        .map_err(Into::into)
        .and_then(|bytes| files::replace(path, &bytes))
    {
        tracing::warn!("cannot write {}: {error}", path.display());
    }
}

pub fn last_failure(root: &Root, gpu: PciAddress) -> Vec<Problem> {
    read(&root.run_path(&paths::FAILURES.name(gpu)))
}

pub fn note_failure(root: &Root, gpu: PciAddress, problems: &[Problem]) {
    let path = root.run_path(&paths::FAILURES.name(gpu));
    if problems.is_empty() {
        drop(files::remove(&path))
    } else {
        write(&path, &problems)
    }
}

pub fn note_interface_change(root: &Root, gpu: PciAddress) {
    write(&root.run_path(&paths::INTERFACE_CHANGES.name(gpu)), &true);
}

pub fn has_interface_changed(root: &Root, gpu: PciAddress) -> bool {
    read(&root.run_path(&paths::INTERFACE_CHANGES.name(gpu)))
}

pub fn note_proven_interface(root: &Root, gpu: PciAddress, interface: VgpuInterface) {
    write(&root.run_path(&paths::INTERFACES.name(gpu)), &interface);
}

pub fn proven_interface(root: &Root, gpu: PciAddress) -> Option<VgpuInterface> {
    read(&root.run_path(&paths::INTERFACES.name(gpu)))
}

/// They may not hold for the next driver.
pub fn forget_proven_interfaces(root: &Root) {
    _ = std::fs::remove_dir_all(root.run_path(paths::INTERFACES.dir()));
}

/// The config that the daemon has applied to every GPU, and the GPUs whose change is still to be finished.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct AppliedConfig {
    pub config: uuid::Uuid,
    pub unfinished: Vec<PciAddress>,
    /// Any of these that has no record now was let go by `unmanage`.
    pub managed: Vec<PciAddress>,
}

fn read_kept<T: DeserializeOwned>(root: &Root, name: &str) -> std::io::Result<Option<T>> {
    let text = StoredFile::of_this_boot(root, name).read()?;
    Ok(text.map(|text| serde_json::from_str(&text)).transpose()?)
}

fn write_kept(root: &Root, name: &str, content: Option<&impl Serialize>) {
    let file = StoredFile::of_this_boot(root, name);
    let text = content.and_then(|content| serde_json::to_string_pretty(content).ok());
    if let Err(problem) = text.map_or_else(|| file.remove(), |text| file.write(&(text + "\n"))) {
        tracing::warn!("{}", problem.message);
    }
}

/// Gives what the daemon has applied of this config in this boot. A note that cannot be read counts as one that asks
/// for nothing, since a start that asks removes idle devices at once.
pub fn asked(root: &Root, config: uuid::Uuid) -> Option<AppliedConfig> {
    match read_kept::<Option<AppliedConfig>>(root, paths::APPLIED_CONFIG) {
        Ok(asked) => asked.flatten().filter(|asked| asked.config == config),
        Err(_) => Some(AppliedConfig {
            config,
            unfinished: Vec::new(),
            managed: Vec::new(),
        }),
    }
}

pub fn note_asked(root: &Root, now: Option<&AppliedConfig>) {
    if !read_kept(root, paths::APPLIED_CONFIG)
        .is_ok_and(|stored: Option<AppliedConfig>| stored.as_ref() == now)
    {
        write_kept(root, paths::APPLIED_CONFIG, now);
    }
}

/// Gives how long ago each device was last seen busy.
fn time_since_busy(host: &Host) -> BTreeMap<DeviceRef, Duration> {
    if let Ok(Some(times)) =
        read_kept::<BTreeMap<DeviceRef, Duration>>(&host.root, paths::LAST_BUSY)
    {
        let now = host.kernel.uptime();
        return times
            .into_iter()
            .map(|(device, then)| (device, now.saturating_sub(then)))
            .collect();
    }
    let dates: BTreeMap<DeviceRef, SystemTime> =
        read(&host.root.run_path(paths::LAST_BUSY_VERSION_1));
    let now = host.kernel.date();
    dates
        .into_iter()
        .map(|(device, then)| (device, now.duration_since(then).unwrap_or_default()))
        .collect()
}

pub fn busy_within(host: &Host, span: Duration) -> BTreeSet<GpuPart> {
    let recent = time_since_busy(host)
        .into_iter()
        .filter(|(_, age)| *age < span);
    recent.map(|(device, _)| GpuPart::Device(device)).collect()
}

pub fn note_busy(host: &Host, usage: &HostUsers, reports: &[GpuReport]) {
    let claims = usage.claims.all().iter().filter(|claim| claim.is_binding());
    let mut busy: Vec<DeviceRef> = claims.flat_map(|claim| claim.devices.clone()).collect();
    for report in reports {
        let held = report
            .observed
            .gpu
            .iter()
            .flat_map(|gpu| &gpu.vgpus)
            .zip(&report.observed.uses)
            .filter(|(_, usage)| usage.kind == UseKind::Held);
        busy.extend(held.map(|(live, _)| live.device_ref()));
    }
    if !busy.is_empty() {
        let now = host.kernel.uptime();
        let mut ages = time_since_busy(host);
        ages.retain(|_, age| *age < REMEMBERED);
        ages.extend(busy.into_iter().map(|device| (device, Duration::ZERO)));
        let times: BTreeMap<DeviceRef, Duration> = ages
            .into_iter()
            .map(|(device, age)| (device, now.saturating_sub(age)))
            .collect();
        write_kept(&host.root, paths::LAST_BUSY, Some(&times));
    }
}
