//! The short way back for a removed mdev: plans from the GPU as the last run left it, without looking again.
//!
//! That is safe because all it ever does is create. If it was wrong about the GPU the driver refuses, and
//! the whole run that follows finds out why, and reports it.

use std::collections::BTreeSet;

use uuid::Uuid;

use super::store::Store;
use super::{execute, pause, try_lock};
use crate::config::Config;
use crate::host::{Access, Host, Session};
use crate::model::{Gpu, Record, Step, Usage, VgpuName};
use crate::plan::{self, Goal, Situation};

/// Gives the steps that ran.
pub fn mend(host: &Host, config: &Config, mut gpu: Gpu, removed: &[Uuid]) -> Option<Vec<Step>> {
    gpu.vgpus.retain(|live| live.uuid.is_none_or(|uuid| !removed.contains(&uuid)));
    let _lock = try_lock(host)?;
    // The modes change without any event, but not while a vGPU is left.
    let kept_its_modes =
        gpu.vgpus.iter().any(|live| live.uuid.is_some_and(|uuid| host.has_mdev(live.parent, uuid)));
    if !kept_its_modes || pause::is_paused(host) {
        return None;
    }
    let record = Store::new(&host.root).load(gpu.address).ok().filter(|record| record.pending.is_none());
    let mut vgpus = to_create(&gpu, &record?)?;
    // `reset` removes mdevs too, and may have made them again.
    vgpus.retain(|vgpu| vgpu.uuid.is_some_and(|uuid| !host.has_mdev(vgpu.parent, uuid)));
    let session = Session::new(host, &config.settings.host, Access::Write);
    Some(execute::restore(&mut session.link(gpu.address), vgpus))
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
