//! Where the book is read and changed, by users and by the keeper. No one at the desk waits for a GPU.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::watch;

use super::{Book, Sight, Time, User, store};
use crate::host::Host;
use crate::model::Problem;

/// For each request that waited at the last pass.
pub type Outlook = BTreeMap<u64, Prospect>;

#[derive(Clone, Copy)]
pub struct Prospect {
    /// In its pool's queue, from 1.
    pub place: usize,
    pub start: Option<Time>,
    pub is_at_quota: bool,
}

#[derive(Clone, Default)]
pub struct Snapshot {
    pub book: Arc<Book>,
    pub sight: Arc<Sight>,
    pub outlook: Arc<Outlook>,
    /// How many commits the book had when the keeper last finished a pass over it.
    passed: u64,
}

impl Snapshot {
    /// One who has lost the use of a pool may still give back what they have.
    pub fn admit(&self, user: &User) -> Result<(), Problem> {
        let Book { partitions, requests, .. } = &*self.book;
        let open = requests.values().filter(|request| request.ended.is_none()).map(|request| &request.owner);
        let has_some = partitions
            .values()
            .map(|partition| &partition.owner)
            .chain(open)
            .any(|owner| user.may_see(owner));
        if has_some || self.sight.pools.iter().any(|pool| user.may_use(pool)) {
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

pub struct Desk {
    pub host: Host,
    /// An error until the book has been read.
    current: watch::Sender<Result<Snapshot, Problem>>,
    /// Held through a commit, which readers do not wait for.
    writer: Mutex<()>,
}

impl Desk {
    pub fn new(host: Host) -> Self {
        let starting = Problem::failed("starting", "the daemon's first run is not over", "try again");
        Self { host, current: watch::Sender::new(Err(starting)), writer: Mutex::default() }
    }

    pub fn now(&self) -> Time {
        Time::of(self.host.kernel.date())
    }

    pub fn snapshot(&self) -> Result<Snapshot, Problem> {
        self.current.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Result<Snapshot, Problem>> {
        self.current.subscribe()
    }

    /// The change is on disk when this returns, or else has not been made.
    pub fn change<T>(
        &self,
        edit: impl FnOnce(&mut Book, &Sight, Time) -> Result<T, Vec<Problem>>,
    ) -> Result<T, Vec<Problem>> {
        let _writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        let Snapshot { book: old, sight, .. } = self.snapshot().map_err(|problem| vec![problem])?;
        let mut book = Book::clone(&old);
        let result = edit(&mut book, &sight, self.now())?;
        if book != *old {
            book.counters.commits += 1;
            store::save(&self.host.root, &old, &book).map_err(|problem| vec![problem])?;
            for note in std::mem::take(&mut book.notes) {
                tracing::info!("{}", crate::model::escape_line(&note.change));
            }
            self.publish(|snapshot| snapshot.book = Arc::new(book));
        }
        Ok(result)
    }

    fn publish(&self, edit: impl FnOnce(&mut Snapshot)) {
        self.current.send_modify(|current| current.iter_mut().next().map_or((), edit));
    }

    /// Reads the book, if that is still to be done.
    pub(super) fn open(&self, sight: impl FnOnce() -> Sight) -> Result<Snapshot, Problem> {
        if self.snapshot().is_err() {
            let open =
                |book| Snapshot { book: Arc::new(book), sight: Arc::new(sight()), ..Snapshot::default() };
            _ = self.current.send_replace(store::load(&self.host.root).map(open));
        }
        self.snapshot()
    }

    pub(super) fn show(&self, sight: Sight) {
        self.publish(|snapshot| snapshot.sight = Arc::new(sight));
    }

    pub(super) fn note_pass(&self, outlook: Option<Outlook>, commits: u64) {
        self.publish(|snapshot| {
            snapshot.outlook = outlook.map_or(snapshot.outlook.clone(), Arc::new);
            snapshot.passed = commits;
        });
    }
}
