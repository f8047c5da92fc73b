//! The short way back for a removed mdev: plans from the GPU as the last run left it, without looking again.
//!
//! That is safe because all it ever does is create. If it was wrong about the GPU the driver refuses, and
//! the whole run that follows finds out why, and reports it.

use std::collections::BTreeSet;

use uuid::Uuid;

use super::store::Store;
use super::{Progress, execute, pause, take_lock};
use crate::config::Config;
use crate::host::{Access, Host, Session};
use crate::model::{Gpu, Record, Step, Usage, VgpuName};
use crate::plan::{self, Goal, Situation};

pub fn mend(host: &Host, config: &Config, mut gpu: Gpu, removed: &[Uuid], progress: Progress<'_>) {
    gpu.vgpus.retain(|live| live.uuid.is_none_or(|uuid| !removed.contains(&uuid)));
    let Ok(_lock) = take_lock(host, progress) else { return };
    // The modes change without any event, but not while a vGPU is left.
    let kept_its_modes =
        gpu.vgpus.iter().any(|live| live.uuid.is_some_and(|uuid| host.has_mdev(live.parent, uuid)));
    if !kept_its_modes || pause::is_paused(host) {
        return;
    }
    let record = Store::new(&host.root).load(gpu.address).ok().filter(|record| record.pending.is_none());
    let Some(mut vgpus) = record.and_then(|record| to_create(&gpu, &record)) else { return };
    // `reset` removes mdevs too, and has made them again by the time it lets go of the lock.
    vgpus.retain(|vgpu| vgpu.uuid.is_some_and(|uuid| !host.has_mdev(vgpu.parent, uuid)));
    let session = Session::new(host, &config.settings.host, Access::Write);
    execute::restore(&mut session.link(gpu.address), gpu.address, vgpus, progress);
}

/// `None` if it takes more than creating them. Parameters, for one, must be written ahead in case of a kill.
fn to_create(gpu: &Gpu, record: &Record) -> Option<Vec<VgpuName>> {
    let (usage, owners) = (&Usage::default(), &BTreeSet::new());
    let situation = Situation {
        gpu,
        record: Some(record),
        defined: &[],
        usage,
        ignore_stopped: false,
        owners,
        nova: None,
    };
    let created = |step| if let Step::CreateVgpu(vgpu) = step { Some(vgpu) } else { None };
    plan::plan(Goal::Hold, &situation).steps.into_iter().map(created).collect()
}
