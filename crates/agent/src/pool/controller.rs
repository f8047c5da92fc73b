//! Moves the pools on, one pass at a time: looks, advances the book, and has one partition's change applied.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{PciAddress, PoolLayout, Problem, Step, Time};
use vgpuctl_core::paths;
use vgpuctl_host::Host;
use vgpuctl_host::stored_file::StoredFile;
use vgpuctl_host::xid::{self, Xid};

use super::estimates::QueueForecasts;
use super::holds::{self, IdlePeriods, RequestPass};
use super::hooks::HookRunner;
use super::shares::{self, CdiPublisher};
use super::store::Durability;
use super::tasks::{self, PartitionTask};
use super::{
    DeviceForm, DeviceStage, GpuAvailability, PoolContext, PoolDevice, PoolSnapshot, PoolState,
    SharedPoolState, heal, recovery,
};
use crate::reconcile::{GpuReport, ReleasedParts, RunReport, pool_layouts};

/// How long a GPU or VF on which a device could not be made is used only if there is no other.
const SUSPICION: Duration = Duration::from_secs(600);
/// A copy of the book that cannot be written is tried again after this.
const STORE_RETRY: Duration = Duration::from_secs(5);

/// What the keeper needs of the daemon.
pub trait PoolRunner {
    fn config(&self) -> &Config;
    /// Observes every GPU and its load, holding the writer's lock. It fails if that lock cannot be taken.
    fn look(&mut self) -> Result<RunReport, Problem>;
    /// Gives the report of the GPUs in `spent`.
    fn apply(&mut self, spent: ReleasedParts) -> RunReport;
}

pub struct PoolController {
    desk: Arc<SharedPoolState>,
    commands: HookRunner,
    seen: BTreeSet<Uuid>,
    restored: BTreeSet<Uuid>,
    idleness: IdlePeriods,
    courier: CdiPublisher,
    /// This has the uptime at which each failed.
    suspects: BTreeMap<PciAddress, Duration>,
}

impl PoolController {
    /// `wake` asks for a pass, from any thread.
    pub fn new(desk: Arc<SharedPoolState>, wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        let (seen, restored, idleness, courier, suspects) = Default::default();
        Self {
            desk,
            commands: HookRunner::new(wake),
            seen,
            restored,
            idleness,
            courier,
            suspects,
        }
    }

    /// Any run puts back what a pool's layout has, and a device may have vanished since the last pass.
    pub fn note_run(&mut self, report: &RunReport) {
        let Ok(PoolSnapshot { book, .. }) = self.desk.snapshot() else {
            return;
        };
        let makes = |step: &Step, device: &PoolDevice| match step {
            Step::CreateVgpu(vgpu) => vgpu.device_ref() == device.device_ref(),
            Step::CreateMigInstance(own) => {
                device.form == DeviceForm::MigInstance && Some(own.span.start) == device.start
            }
            _ => false,
        };
        for (_, device) in book
            .devices()
            .filter(|(_, device)| self.seen.contains(&device.uuid))
        {
            let mut steps = report
                .gpus
                .iter()
                // What a reset of the GPU rebuilds had not vanished.
                .filter(|found| {
                    found.pci_address == device.gpu && !found.steps.contains(&Step::ResetGpu)
                })
                .flat_map(|found| &found.steps);
            self.restored
                .extend(steps.any(|step| makes(step, device)).then_some(device.uuid));
        }
    }

    /// Of the CDI files and MPS, beyond what each share says of itself.
    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.courier.problems.iter()
    }

    /// After a reload or a pause, so that the desk goes by it at once.
    pub fn notice(&mut self, config: &Config, report: &RunReport) {
        if let Ok(before) = self.desk.snapshot() {
            self.show(config, report.clone(), &before.sight);
        }
    }

    /// Gives the time until the next pass, if time alone calls for one.
    pub fn pass(&mut self, runner: &mut impl PoolRunner) -> Result<Option<Duration>, Problem> {
        let (desk, config) = (self.desk.clone(), runner.config());
        let host = &desk.host;
        // Before the look, so that it shows what they have done.
        let done = self.commands.collect();
        let has_pools = !config.pools.is_empty();
        let mut report = if has_pools {
            runner.look()?
        } else {
            RunReport::default()
        };
        let before = desk.open(|| PoolContext::new(host, runner.config(), report.clone(), &[]))?;
        let can_store = desk.mend();
        let is_needed = has_pools || !before.book.is_dormant() || CdiPublisher::has_traces(host);
        if is_needed && !has_pools {
            report = runner.look()?;
        }
        let mut sight = self.show(runner.config(), report, &before.sight);
        // No event says that a container has started or ended, or that MPS has.
        let next_look = CdiPublisher::has_traces(host) || before.book.shares().next().is_some();
        let next_look = next_look.then(|| runner.config().settings.api.refresh());
        let is_store_failing = desk
            .snapshot()
            .is_ok_and(|now| !now.store_problems.is_empty());
        let next_look = next_look
            .into_iter()
            .chain(is_store_failing.then_some(STORE_RETRY))
            .min();
        if sight.halt.is_some() || !is_needed {
            desk.commit(Durability::IfPossible, |_, _, _| ())?;
            self.deliver(&mut sight)?;
            desk.note_pass(None, before.book.counters.commits);
            return Ok(next_look);
        }

        let xids = new_xids(host);
        let mut seen = self.seen.clone();
        let mut advance = RequestPass {
            sight: &sight,
            now: Time::default(),
            uptime: host.kernel.uptime(),
            idleness: &mut self.idleness,
            running: &self.commands.running,
            chores: Vec::new(),
            due: None,
        };
        desk.commit(Durability::IfPossible, |book, _, now| {
            advance.now = now;
            done.iter().for_each(|(id, errand, failure)| {
                holds::note_done(book, *id, *errand, failure.as_ref(), now)
            });
            holds::follow_pools(book, &sight);
            recovery::check_gpus(book, &sight, now, |gpu| {
                pool_layouts::on_record(&host.root, gpu)
            });
            recovery::follow_guests(book, &sight);
            super::unplaced::place(book, &sight);
            heal::count_restored(book, &self.restored, now);
            shares::forget_refused(book, now);
            shares::reserve_names(book);
            shares::end_leases(book, &sight, now);
            heal::examine(book, &sight, &mut seen, xids.as_deref());
            heal::heal(book, &sight, now, can_store)
                .into_iter()
                .for_each(|due| advance.wake_at(due));
            advance.holds(book);
        })?;
        // A hold starts only if it would outlast a reboot. All else goes on while the disk takes nothing.
        let scheduled = desk.commit_counted(Durability::Lasting, |book, _, now| {
            advance.now = now;
            (advance.queues(book), book.counters.requests)
        });
        let RequestPass {
            chores, mut due, ..
        } = advance;
        if scheduled.is_err() {
            due = due.into_iter().chain([desk.now() + STORE_RETRY]).min();
        }
        (self.seen, self.restored) = (seen, BTreeSet::new());
        self.commands.forget_collected();
        match &xids {
            None => write_next_xid(host, xid::read(host).unwrap_or_default().last()),
            Some(new) if !new.is_empty() => write_next_xid(host, new.last()),
            Some(_) => {}
        }
        // Before the work, so that no container starts on what that removes.
        self.deliver(&mut sight)?;
        let (result, commits) = match scheduled {
            Ok(((queues, last_id), commits)) => {
                (Some(QueueForecasts::of(queues, last_id)), commits)
            }
            Err(_) => (None, before.book.counters.commits),
        };
        let has_newcomers = desk.note_pass(result, commits);
        chores
            .into_iter()
            .for_each(|chore| self.commands.start(host, chore));

        if self.work(runner, &sight)? || self.commands.has_results() || has_newcomers {
            due = Some(Time::default());
        }
        Ok(due
            .map(|due| due.since(desk.now()))
            .into_iter()
            .chain(next_look)
            .min())
    }

    fn deliver(&mut self, sight: &mut PoolContext) -> Result<(), Problem> {
        let deliveries = self.courier.deliver(
            &self.desk.host,
            &self.desk.snapshot()?.book,
            sight,
            self.desk.now(),
        );
        if deliveries != sight.deliveries {
            sight.deliveries = deliveries;
            self.desk.show(sight.clone());
        }
        Ok(())
    }

    fn show(&mut self, config: &Config, report: RunReport, earlier: &PoolContext) -> PoolContext {
        let uptime = self.desk.host.kernel.uptime();
        self.suspects
            .retain(|_, since| uptime.abs_diff(*since) < SUSPICION);
        let sight = PoolContext {
            suspects: self.suspects.keys().copied().collect(),
            deliveries: earlier.deliveries.clone(),
            ..PoolContext::new(&self.desk.host, config, report, &earlier.pools)
        };
        if sight.halt.is_some() {
            // Nobody is watching, and the driver may be replaced. So nothing is known to stay idle, and nothing has vanished.
            (self.seen, self.idleness) = Default::default();
        }
        self.desk.show(sight.clone());
        sight
    }

    /// Says whether it did any.
    fn work(&mut self, runner: &mut impl PoolRunner, sight: &PoolContext) -> Result<bool, Problem> {
        let book = self.desk.snapshot()?.book;
        let task = PartitionTask::next(&book, sight);
        let tried: Vec<PoolDevice> = task
            .iter()
            .flat_map(|task| task.devices(&book))
            .cloned()
            .collect();
        let is_refused = task
            .as_ref()
            .is_some_and(|task| task.is_refused(&book, sight));
        let is_made = task
            .as_ref()
            .is_some_and(|task| task.stage == DeviceStage::ToMake)
            && tried.iter().all(|device| sight.exists(device));
        let stored = if is_refused {
            Ok(ReleasedParts::new())
        } else {
            self.store_layouts(&book, sight, task.as_ref(), &tried)
        };
        // On a disk that takes nothing, the runs still restore the devices from the layouts that it has.
        let spent = if is_made {
            stored.unwrap_or_default()
        } else {
            stored?
        };
        if spent.is_empty() && task.is_none() {
            return Ok(false);
        }
        let mut after = sight.report.clone();
        if !spent.is_empty() {
            let ran = runner.apply(spent);
            if ran.gpus.is_empty() {
                return ran
                    .problems
                    .into_iter()
                    .next()
                    .filter(|_| !ran.observed.paused)
                    .map_or(Ok(false), Err);
            }
            for found in ran.gpus {
                after
                    .gpus
                    .iter_mut()
                    .filter(|old| old.pci_address == found.pci_address)
                    .for_each(|old| *old = found.clone());
            }
            after.observed.usage = ran.observed.usage;
        }
        let after = self.show(runner.config(), after, sight);
        let Some(task) = task else { return Ok(true) };
        let conclude = |book: &mut PoolState, _: &PoolContext, now: Time| {
            tasks::conclude(book, &after, &task, &tried, now)
        };
        let unmade = self.desk.commit(Durability::IfPossible, conclude)?;
        self.seen.extend(
            tried
                .iter()
                .filter(|device| after.exists(device))
                .map(|device| device.uuid),
        );
        self.suspects.extend(
            unmade
                .iter()
                .flat_map(|device| [device.gpu, device.parent])
                .map(|address| (address, self.desk.host.kernel.uptime())),
        );
        Ok(true)
    }

    /// Gives the GPUs that need a run.
    fn store_layouts(
        &self,
        book: &PoolState,
        sight: &PoolContext,
        task: Option<&PartitionTask>,
        tried: &[PoolDevice],
    ) -> Result<ReleasedParts, Problem> {
        let (root, mut spent) = (&self.desk.host.root, ReleasedParts::new());
        let is_ours = |found: &&GpuReport| {
            found.observed.is_pooled
                || found.pool.is_some()
                || pool_layouts::read(root, found.pci_address).is_err()
        };
        for found in sight.report.gpus.iter().filter(is_ours) {
            let (Some(gpu), address) = (
                found
                    .observed
                    .gpu
                    .as_ref()
                    .filter(|gpu| gpu.catalogue.is_some()),
                found.pci_address,
            ) else {
                continue;
            };
            let stored = pool_layouts::read(root, address);
            let cut = match (book.awaits_check(address), &stored) {
                (false, _) => tasks::cut(book, sight, task, gpu),
                (true, Ok(_)) => continue,
                // With no layout the GPU would stay out of its pool, and never be checked.
                (true, Err(_)) => PoolLayout {
                    layout: found.observed.baseline.clone(),
                    mps: false,
                },
            };
            let is_new = stored.as_ref() != Ok(&cut);
            if is_new {
                pool_layouts::write(root, address, &cut)?;
            }
            if matches!(sight.standing(address), GpuAvailability::Served)
                && (is_new || tried.iter().any(|device| device.gpu == address))
            {
                tasks::spend(&mut spent, book, gpu, &cut.layout);
            }
        }
        Ok(spent)
    }
}

/// Gives `None` at the first pass of a boot, as the Xids from before that concern no device of ours. If the note
/// cannot be read, every Xid counts as new. Every run reports a log that cannot be read.
fn new_xids(host: &Host) -> Option<Vec<Xid>> {
    let text = next_xid_file(host).read().transpose()?.unwrap_or_default();
    let next: u64 = text.trim().parse().unwrap_or(0);
    Some(
        xid::read(host)
            .into_iter()
            .flatten()
            .filter(|xid| xid.sequence >= next)
            .collect(),
    )
}

/// It has the number of the first record of the kernel's log that has not been acted on.
fn next_xid_file(host: &Host) -> StoredFile<'_> {
    StoredFile::of_this_boot(&host.root, paths::NEXT_XID)
}

fn write_next_xid(host: &Host, last: Option<&Xid>) {
    let next = last.map_or(0, |last| last.sequence.saturating_add(1));
    if let Err(problem) = next_xid_file(host).write(&format!("{next}\n")) {
        tracing::warn!("{}", problem.message);
    }
}
