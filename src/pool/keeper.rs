//! Moves the pools on, one pass at a time: looks, advances the book, and has one partition's change applied.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::commands::Commands;
use super::holds::{self, Advance, Idleness};
use super::shares::{self, Courier};
use super::work::{self, Task};
use super::{Book, Desk, Device, Form, Sight, Snapshot, Standing, Time, heal};
use crate::config::Config;
use crate::host::xid::{self, Xid};
use crate::host::{Host, files};
use crate::model::{PciAddress, Problem, Step};
use crate::reconcile::{Report, Spent, pool_layouts};

/// How long a GPU or VF on which a device could not be made is used only if there is no other.
const SUSPICION: Duration = Duration::from_secs(600);

/// What the keeper needs of the daemon.
pub trait Runner {
    fn config(&self) -> &Config;
    /// Observes every GPU and its load, holding the writer's lock. It fails if that lock cannot be taken.
    fn look(&mut self) -> Result<Report, Problem>;
    /// Gives the report of the GPUs in `spent`.
    fn apply(&mut self, spent: Spent) -> Report;
}

pub struct Keeper {
    desk: Arc<Desk>,
    commands: Commands,
    seen: BTreeSet<Uuid>,
    restored: BTreeSet<Uuid>,
    idleness: Idleness,
    courier: Courier,
    suspects: BTreeMap<PciAddress, Time>,
}

impl Keeper {
    /// `wake` asks for a pass, from any thread.
    pub fn new(desk: Arc<Desk>, wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        let (seen, restored, idleness, courier, suspects) = Default::default();
        Self { desk, commands: Commands::new(wake), seen, restored, idleness, courier, suspects }
    }

    /// Any run puts back what a pool's layout has, and a device may have vanished since the last pass.
    pub fn note_run(&mut self, report: &Report) {
        let Ok(Snapshot { book, .. }) = self.desk.snapshot() else { return };
        let makes = |step: &Step, device: &Device| match step {
            Step::CreateVgpu(vgpu) => vgpu.device_ref() == device.device_ref(),
            Step::CreateMigInstance(own) => {
                device.form == Form::MigInstance && Some(own.span.start) == device.start
            }
            _ => false,
        };
        for (_, device) in book.devices().filter(|(_, device)| self.seen.contains(&device.uuid)) {
            let mut steps = report
                .gpus
                .iter()
                // What a reset of the GPU rebuilds had not vanished.
                .filter(|found| found.pci_address == device.gpu && !found.steps.contains(&Step::ResetGpu))
                .flat_map(|found| &found.steps);
            self.restored.extend(steps.any(|step| makes(step, device)).then_some(device.uuid));
        }
    }

    /// Of the CDI files and MPS, beyond what each share says of itself.
    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.courier.problems.iter()
    }

    /// After a reload or a pause, so that the desk goes by it at once.
    pub fn notice(&mut self, config: &Config, report: &Report) {
        if let Ok(before) = self.desk.snapshot() {
            self.show(config, report.clone(), &before.sight);
        }
    }

    /// Gives the time until the next pass, if time alone calls for one.
    pub fn pass(&mut self, runner: &mut impl Runner) -> Result<Option<Duration>, Problem> {
        let (desk, config) = (self.desk.clone(), runner.config());
        let host = &desk.host;
        // Before the look, so that it shows what they have done.
        let done = self.commands.collect();
        let has_pools = !config.pools.is_empty();
        let mut report = if has_pools { runner.look()? } else { Report::default() };
        let before = desk.open(|| Sight::new(host, runner.config(), report.clone(), &[]))?;
        let is_needed = has_pools || !before.book.is_dormant() || Courier::has_traces(host);
        if is_needed && !has_pools {
            report = runner.look()?;
        }
        let mut sight = self.show(runner.config(), report, &before.sight);
        // No event says that a container has started or ended, or that MPS has.
        let next_look = Courier::has_traces(host) || before.book.shares().next().is_some();
        let next_look = next_look.then(|| runner.config().settings.api.refresh());
        if sight.halt.is_some() || !is_needed {
            self.deliver(&mut sight)?;
            desk.note_pass(None, before.book.counters.commits);
            return Ok(next_look);
        }

        let (xids, mut seen) = (new_xids(host), self.seen.clone());
        let mut advance = Advance {
            sight: &sight,
            now: desk.now(),
            idleness: &mut self.idleness,
            running: &self.commands.running,
            chores: Vec::new(),
            due: None,
        };
        let advanced = desk.change(|book, _, now| {
            done.iter().for_each(|(id, errand, failure)| {
                holds::note_done(book, *id, *errand, failure.as_ref(), now)
            });
            holds::follow_pools(book, &sight);
            super::unplaced::place(book, &sight);
            heal::count_restored(book, &self.restored, now);
            shares::end_leases(book, &sight, now);
            heal::examine(book, &sight, &mut seen, xids.as_deref());
            heal::heal(book, &sight, now).into_iter().for_each(|due| advance.wake_at(due));
            advance.holds(book);
            Ok((advance.queues(book), book.counters.commits))
        });
        let (outlook, commits) = advanced.map_err(first)?;
        let Advance { chores, mut due, .. } = advance;
        (self.seen, self.restored) = (seen, BTreeSet::new());
        self.commands.forget_collected();
        match &xids {
            None => write_next_xid(host, xid::read(host).unwrap_or_default().last()),
            Some(new) if !new.is_empty() => write_next_xid(host, new.last()),
            Some(_) => {}
        }
        // Before the work, so that no container starts on what that removes.
        self.deliver(&mut sight)?;
        desk.note_pass(Some(outlook), commits);
        chores.into_iter().for_each(|chore| self.commands.start(host, chore));

        if self.work(runner, &sight)? || self.commands.has_results() {
            due = Some(Time::default());
        }
        Ok(due.map(|due| due.since(desk.now())).into_iter().chain(next_look).min())
    }

    fn deliver(&mut self, sight: &mut Sight) -> Result<(), Problem> {
        let deliveries = self.courier.deliver(&self.desk.host, &self.desk.snapshot()?.book, sight);
        if deliveries != sight.deliveries {
            sight.deliveries = deliveries;
            self.desk.show(sight.clone());
        }
        Ok(())
    }

    fn show(&mut self, config: &Config, report: Report, earlier: &Sight) -> Sight {
        let now = self.desk.now();
        self.suspects.retain(|_, since| now.since(*since) < SUSPICION);
        let sight = Sight {
            suspects: self.suspects.keys().copied().collect(),
            deliveries: earlier.deliveries.clone(),
            ..Sight::new(&self.desk.host, config, report, &earlier.pools)
        };
        if sight.halt.is_some() {
            // Nobody is watching, and the driver may be replaced. So nothing is known to stay idle, and nothing has vanished.
            (self.seen, self.idleness) = Default::default();
        }
        self.desk.show(sight.clone());
        sight
    }

    /// Says whether it did any.
    fn work(&mut self, runner: &mut impl Runner, sight: &Sight) -> Result<bool, Problem> {
        let book = self.desk.snapshot()?.book;
        let task = Task::next(&book, sight);
        let tried: Vec<Device> = task.iter().flat_map(|task| task.devices(&book)).cloned().collect();
        let is_refused = task.as_ref().is_some_and(|task| task.is_refused(&book, sight));
        let spent =
            if is_refused { Spent::new() } else { self.store_layouts(&book, sight, task.as_ref(), &tried)? };
        if spent.is_empty() && task.is_none() {
            return Ok(false);
        }
        let mut after = sight.report.clone();
        if !spent.is_empty() {
            let ran = runner.apply(spent);
            if ran.gpus.is_empty() {
                return ran.problems.into_iter().next().filter(|_| !ran.paused).map_or(Ok(false), Err);
            }
            for found in ran.gpus {
                after
                    .gpus
                    .iter_mut()
                    .filter(|old| old.pci_address == found.pci_address)
                    .for_each(|old| *old = found.clone());
            }
            after.usage = ran.usage;
        }
        let after = self.show(runner.config(), after, sight);
        let Some(task) = task else { return Ok(true) };
        let unmade = self
            .desk
            .change(|book, _, now| Ok(work::conclude(book, &after, &task, &tried, now)))
            .map_err(first)?;
        self.seen.extend(tried.iter().filter(|device| after.exists(device)).map(|device| device.uuid));
        self.suspects.extend(
            unmade
                .iter()
                .flat_map(|device| [device.gpu, device.parent])
                .map(|address| (address, self.desk.now())),
        );
        Ok(true)
    }

    /// Gives the GPUs that need a run.
    fn store_layouts(
        &self,
        book: &Book,
        sight: &Sight,
        task: Option<&Task>,
        tried: &[Device],
    ) -> Result<Spent, Problem> {
        let (root, mut spent) = (&self.desk.host.root, Spent::new());
        for found in sight.report.gpus.iter().filter(|found| found.is_pooled || found.pool.is_some()) {
            let (Some(gpu), address) =
                (found.gpu.as_ref().filter(|gpu| gpu.catalogue.is_some()), found.pci_address)
            else {
                continue;
            };
            let cut = work::cut(book, sight, task, gpu);
            let is_new = pool_layouts::read(root, address).as_ref() != Ok(&cut);
            if is_new {
                pool_layouts::write(root, address, &cut)?;
            }
            if matches!(sight.standing(address), Standing::Served)
                && (is_new || tried.iter().any(|device| device.gpu == address))
            {
                work::spend(&mut spent, book, gpu, &cut.layout);
            }
        }
        Ok(spent)
    }
}

/// Gives `None` at the first pass of a boot, as the Xids from before that concern no device of ours. Every run reports
/// a log that cannot be read.
fn new_xids(host: &Host) -> Option<Vec<Xid>> {
    let text = String::from_utf8(files::read(&host.root.run_path(NEXT_XID), 64).ok()?).ok()?;
    let next: u64 = text.trim().parse().ok()?;
    Some(xid::read(host).into_iter().flatten().filter(|xid| xid.sequence >= next).collect())
}

/// The number of the first record of the kernel's log that has not been acted on.
const NEXT_XID: &str = "next-xid.v1";

fn write_next_xid(host: &Host, last: Option<&Xid>) {
    let (path, next) = (host.root.run_path(NEXT_XID), last.map_or(0, |last| last.sequence.saturating_add(1)));
    if let Err(error) = files::replace(&path, format!("{next}\n").as_bytes()) {
        tracing::warn!("cannot write {}: {error}", path.display());
    }
}

fn first(problems: Vec<Problem>) -> Problem {
    problems
        .into_iter()
        .next()
        .unwrap_or_else(|| Problem::failed("daemon-failed", "the pools cannot be changed", "see the journal"))
}
