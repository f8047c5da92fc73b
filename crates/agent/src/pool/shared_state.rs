//! Where the book is read and changed, by users and by the keeper. No one at the desk waits for a GPU.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;
use vgpuctl_core::model::{Problem, ProblemCode, Time, escape_line};
use vgpuctl_host::Host;

use super::clock::ClockReading;
use super::estimates::{QueueForecasts, StartEstimates};
use super::store::{self, Durability, PoolStore};
use super::{PoolContext, PoolState, User};
use crate::pool::store::SqliteStore;

/// One of several changes that are stored together.
pub type PoolEdit<'a, T> =
    Box<dyn FnOnce(&mut PoolState, &PoolContext, Time) -> Result<T, Vec<Problem>> + Send + 'a>;

#[derive(Clone, Default)]
pub struct PoolSnapshot {
    pub book: Arc<PoolState>,
    pub sight: Arc<PoolContext>,
    pub outlook: Arc<StartEstimates>,
    /// These say which copies of the book cannot be written.
    pub store_problems: Vec<Problem>,
    /// How many commits the book had when the keeper last finished a pass over it.
    passed: u64,
}

impl PoolSnapshot {
    /// One who has lost the use of a pool may still give back what they have.
    pub fn admit(&self, user: &User) -> Result<(), Problem> {
        let PoolState {
            partitions,
            requests,
            ..
        } = &*self.book;
        let open = requests
            .values()
            .filter(|request| request.ended.is_none())
            .map(|request| &request.owner);
        let mut owners = partitions
            .values()
            .map(|partition| &partition.owner)
            .chain(open);
        if self.sight.pools.iter().any(|pool| user.may_use(pool))
            || owners.any(|owner| user.may_see(owner))
        {
            Ok(())
        } else {
            Err(user.owner.refusal("any pool"))
        }
    }

    /// Whether the keeper has seen the book as it was in `earlier`.
    pub fn has_passed(&self, earlier: &Self) -> bool {
        self.passed >= earlier.book.counters.commits
    }
}

struct PoolWriter {
    store: Box<dyn PoolStore>,
    forecasts: Option<QueueForecasts>,
    /// This is the last commit that did more than add requests to the queue.
    last_rearrangement: u64,
}

pub struct SharedPoolState {
    pub host: Host,
    /// An error until the book has been read.
    current: watch::Sender<Result<PoolSnapshot, Problem>>,
    /// Held through a commit, which readers do not wait for.
    writer: Mutex<PoolWriter>,
}

fn only_adds_requests(old: &PoolState, book: &PoolState) -> bool {
    book.partitions == old.partitions
        && book.quarantine == old.quarantine
        && book.clock == old.clock
        && book
            .requests
            .table
            .changes()
            .all(|(id, _)| *id > old.counters.requests)
}

impl SharedPoolState {
    pub fn new(host: Host) -> Self {
        let store = Box::new(SqliteStore::new(&host.root));
        let starting = Problem::failed(
            ProblemCode::Starting,
            "the daemon's first run is not over",
            "try again",
        );
        let writer = PoolWriter {
            store,
            forecasts: None,
            last_rearrangement: 0,
        };
        Self {
            host,
            current: watch::Sender::new(Err(starting)),
            writer: Mutex::new(writer),
        }
    }

    pub fn now(&self) -> Time {
        Time::of(self.host.kernel.date())
    }

    pub fn snapshot(&self) -> Result<PoolSnapshot, Problem> {
        self.current.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Result<PoolSnapshot, Problem>> {
        self.current.subscribe()
    }

    fn writer(&self) -> MutexGuard<'_, PoolWriter> {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The change is on disk when this returns, or else has not been made.
    pub fn change<T>(
        &self,
        edit: impl FnOnce(&mut PoolState, &PoolContext, Time) -> Result<T, Vec<Problem>>,
    ) -> Result<T, Vec<Problem>> {
        let edit = |book: &mut PoolState, sight: &PoolContext, now: Time| {
            all_or_nothing(book, |book| edit(book, sight, now))
        };
        self.commit(Durability::Lasting, edit)
            .map_err(|problem| vec![problem])?
    }

    /// Makes the changes in order. They are on disk when this returns, or else have not been made. One that is refused costs the others nothing.
    pub fn change_all<T>(
        &self,
        edits: Vec<PoolEdit<'_, T>>,
    ) -> Result<Vec<Result<T, Vec<Problem>>>, Problem> {
        self.commit(Durability::Lasting, |book, sight, now| {
            edits
                .into_iter()
                .map(|edit| all_or_nothing(book, |book| edit(book, sight, now)))
                .collect()
        })
    }

    pub(super) fn commit<T>(
        &self,
        durability: Durability,
        edit: impl FnOnce(&mut PoolState, &PoolContext, Time) -> T,
    ) -> Result<T, Problem> {
        self.commit_counted(durability, edit)
            .map(|(result, _)| result)
    }

    /// Also gives how many commits the book has afterwards.
    pub(super) fn commit_counted<T>(
        &self,
        durability: Durability,
        edit: impl FnOnce(&mut PoolState, &PoolContext, Time) -> T,
    ) -> Result<(T, u64), Problem> {
        let mut writer = self.writer();
        let PoolSnapshot {
            book: old,
            sight,
            outlook,
            ..
        } = self.snapshot()?;
        let clock = ClockReading::take(&*self.host.kernel);
        let mut book = PoolState::clone(&old);
        book.follow_clock(&clock);
        let result = edit(&mut book, &sight, clock.now);
        // A book that has never had an entry is not stored for its clock alone.
        let rows_of_clock = usize::from(old.counters.commits == 0);
        if book.notes.is_empty() && book.rows(Some(&old)).len() <= rows_of_clock {
            return Ok((result, old.counters.commits));
        }
        if old.counters.commits == 0 {
            book.counters.began = clock.now;
        }
        book.counters.commits += 1;
        book.counters.time = clock.now;
        let saved = writer.store.save(&old, &book, durability);
        if let Err(problem) = saved {
            self.publish(|snapshot| snapshot.store_problems = writer.store.problems());
            return Err(problem);
        }
        for note in std::mem::take(&mut book.notes) {
            tracing::info!("{}", escape_line(&note.change));
        }
        if !only_adds_requests(&old, &book) {
            writer.last_rearrangement = book.counters.commits;
            writer.forecasts = None;
        }
        book.forget_changes();
        let outlook = writer.extend(StartEstimates::clone(&outlook), &book, &sight, clock.now);
        self.publish(|snapshot| {
            snapshot.book = Arc::new(book);
            snapshot.outlook = Arc::new(outlook);
            snapshot.store_problems = writer.store.problems();
        });
        Ok((result, old.counters.commits + 1))
    }

    fn publish(&self, edit: impl FnOnce(&mut PoolSnapshot)) {
        self.current
            .send_modify(|current| current.iter_mut().next().map_or((), edit));
    }

    /// Reads the book, if that is still to be done.
    pub(super) fn open(
        &self,
        sight: impl FnOnce() -> PoolContext,
    ) -> Result<PoolSnapshot, Problem> {
        if self.snapshot().is_err() {
            let opened = self.load().map(|book| PoolSnapshot {
                book: Arc::new(book),
                sight: Arc::new(sight()),
                ..PoolSnapshot::default()
            });
            _ = self.current.send_replace(opened);
        }
        self.snapshot()
    }

    fn load(&self) -> Result<PoolState, Problem> {
        let store::LoadedPoolState {
            mut book,
            damage,
            doubt,
        } = self.writer().store.load()?;
        let Some(doubt) = doubt else {
            for damage in &damage {
                tracing::warn!(
                    "{}. Another copy of the pools' state is whole",
                    escape_line(damage)
                );
            }
            return Ok(book);
        };
        let causes = [vec![doubt.to_owned()], damage].concat().join("; ");
        let causes = escape_line(&causes);
        tracing::error!(
            code = ProblemCode::StateRecovered.name(),
            "the pools' state is checked against the host: {causes}"
        );
        let old = book.clone();
        book.begin_recovery(doubt, self.now());
        book.counters.commits += 1;
        self.writer()
            .store
            .save(&old, &book, Durability::IfPossible)?;
        book.notes.clear();
        book.forget_changes();
        Ok(book)
    }

    /// Writes each copy of the book anew that is damaged or behind. Says whether a change can be stored.
    pub fn mend(&self) -> bool {
        let mut writer = self.writer();
        let Ok(snapshot) = self.snapshot() else {
            return false;
        };
        writer.store.mend(&snapshot.book, self.host.kernel.uptime());
        if writer.store.problems() != snapshot.store_problems {
            self.publish(|snapshot| snapshot.store_problems = writer.store.problems());
        }
        snapshot.book.counters.commits == 0 || writer.store.refusal().is_none()
    }

    /// Says whether the keeper has something to see to. It has not if all that is new is at the end of a queue.
    pub fn needs_pass(&self) -> bool {
        self.writer().forecasts.is_none()
            || self
                .snapshot()
                .is_ok_and(|now| now.outlook.needs_pass || !now.store_problems.is_empty())
    }

    pub(super) fn show(&self, sight: PoolContext) {
        if sight.halt.is_some() {
            self.writer().forecasts = None;
        }
        self.publish(|snapshot| snapshot.sight = Arc::new(sight));
    }

    /// Publishes a pass over the book as it was at `commits`. Says whether a newcomer needs another.
    pub(super) fn note_pass(
        &self,
        result: Option<(QueueForecasts, StartEstimates)>,
        commits: u64,
    ) -> bool {
        let mut writer = self.writer();
        let Ok(PoolSnapshot {
            book,
            sight,
            mut outlook,
            ..
        }) = self.snapshot()
        else {
            return false;
        };
        let mut needs_pass = false;
        if let Some((forecasts, new)) = result {
            writer.forecasts = if writer.last_rearrangement <= commits {
                Some(forecasts)
            } else {
                None
            };
            outlook = Arc::new(writer.extend(new, &book, &sight, self.now()));
            needs_pass = outlook.needs_pass || writer.forecasts.is_none();
        }
        self.publish(|snapshot| {
            snapshot.outlook = outlook;
            snapshot.passed = commits;
        });
        needs_pass
    }
}

impl PoolWriter {
    fn extend(
        &mut self,
        mut outlook: StartEstimates,
        book: &PoolState,
        sight: &PoolContext,
        now: Time,
    ) -> StartEstimates {
        if self
            .forecasts
            .as_mut()
            .and_then(|own| own.add_newcomers(&mut outlook, book, sight, now))
            .is_none()
        {
            self.forecasts = None;
        }
        outlook
    }
}

fn all_or_nothing<T, E>(
    book: &mut PoolState,
    edit: impl FnOnce(&mut PoolState) -> Result<T, E>,
) -> Result<T, E> {
    let mut trial = book.clone();
    let result = edit(&mut trial)?;
    *book = trial;
    Ok(result)
}
