//! The short way back for a removed mdev: plans from the GPU as the last run left it, without looking again.
//!
//! That is safe because all it ever does is create. If it was wrong about the GPU the driver refuses, and
//! the whole run that follows finds out why, and reports it.

use std::collections::BTreeSet;
use std::time::SystemTime;

use uuid::Uuid;

use super::store::Store;
use super::{execute, pause, try_lock};
use crate::config::Config;
use crate::host::{Access, Host, Session};
use crate::model::{Gpu, Step, Usage, VgpuName};
use crate::plan::{self, Goal, Situation};

/// It can be made while the events die down, since it touches nothing.
pub struct Mending {
    pub removed: Vec<Uuid>,
    /// Without those.
    pub gpu: Gpu,
    to_create: Vec<VgpuName>,
    /// When the record that it goes by was written.
    recorded: SystemTime,
}

impl Mending {
    /// `None` if it takes more than creating them. Parameters, for one, must be written ahead in case of a kill.
    pub fn plan(host: &Host, mut gpu: Gpu, removed: &[Uuid]) -> Option<Self> {
        gpu.vgpus.retain(|live| live.uuid.is_none_or(|uuid| !removed.contains(&uuid)));
        let store = Store::new(&host.root);
        let recorded = store.written(gpu.address)?;
        let record = store.load(gpu.address)?.ok().filter(|record| record.pending.is_none())?;
        let (usage, owners) = (&Usage::default(), &BTreeSet::new());
        let situation = Situation {
            gpu: &gpu,
            record: Some(&record),
            defined: &[],
            usage,
            ignore_stopped: false,
            owners,
            nova: None,
        };
        let created = |step| if let Step::CreateVgpu(vgpu) = step { Some(vgpu) } else { None };
        let to_create =
            plan::plan(Goal::Hold, &situation).steps.into_iter().map(created).collect::<Option<_>>()?;
        Some(Self { removed: removed.to_vec(), gpu, to_create, recorded })
    }

    /// Gives the steps that ran.
    pub fn carry_out(mut self, host: &Host, config: &Config) -> Option<Vec<Step>> {
        let (_lock, address) = (try_lock(host)?, self.gpu.address);
        // The modes change without any event, but not while a vGPU is left.
        let kept_its_modes =
            self.gpu.vgpus.iter().any(|live| live.uuid.is_some_and(|uuid| host.has_mdev(live.parent, uuid)));
        if !kept_its_modes
            || pause::is_paused(host)
            || Store::new(&host.root).written(address)? != self.recorded
        {
            return None;
        }
        // `reset` removes mdevs too, and may have made them again.
        self.to_create.retain(|vgpu| vgpu.uuid.is_some_and(|uuid| !host.has_mdev(vgpu.parent, uuid)));
        let session = Session::new(host, &config.settings.host, Access::Write);
        Some(execute::restore(&mut session.link(address), self.to_create))
    }
}
