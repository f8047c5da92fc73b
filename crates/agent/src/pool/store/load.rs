//! Chooses the book among its copies, or puts it together from what is left of them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_core::paths::Root;

use super::replica::{self, ReplicaContents};
use crate::database::Database;
use crate::pool::PoolState;
use crate::reconcile::pool_layouts;

pub struct LoadedPoolState {
    pub book: PoolState,
    /// This says what is wrong with each copy that is damaged or missing.
    pub damage: Vec<String>,
    /// This says why the book may lack something that the host has.
    pub doubt: Option<&'static str>,
}

impl LoadedPoolState {
    /// Gives each damaged copy, and the doubt.
    pub fn findings(&self) -> Vec<String> {
        let doubt = self
            .doubt
            .map(|doubt| format!("the pools' state is in doubt: {doubt}"));
        self.damage.iter().cloned().chain(doubt).collect()
    }
}

/// The copies are in the order in which they are written.
pub fn databases(root: &Root) -> [Database; 3] {
    [
        Database::of_history(root),
        Database::of_pools(root),
        Database::of_pools_in_this_boot(root),
    ]
}

/// It fails if a copy cannot be used for now, or is a later release's, and no other is whole.
pub fn load(root: &Root) -> Result<LoadedPoolState, Problem> {
    let mut copies: Vec<(Database, ReplicaContents)> = Vec::new();
    let mut absent = Vec::new();
    let mut unusable = None;
    for database in databases(root) {
        match replica::read(&database) {
            Ok(Some(contents)) => copies.push((database, contents)),
            Ok(None) => absent.push(database),
            Err(failure) => unusable = unusable.or(Some(database.problem(&failure))),
        }
    }
    let mut damage = Vec::new();
    if let Some(problem) = unusable {
        if !copies
            .iter()
            .any(|(_, own)| own.seal.is_some() && own.damage.is_none())
        {
            return Err(problem);
        }
        damage.push(problem.message);
    }
    for (database, contents) in &copies {
        damage.extend(
            contents
                .damage
                .iter()
                .map(|cause| format!("{} is damaged: {cause}", database.path().display())),
        );
    }
    // A first change that is killed leaves only the first copy, and the first release wrote no other.
    if copies
        .iter()
        .any(|(_, own)| own.seal.is_some_and(|seal| seal.commits > 1))
    {
        let missing = absent.iter().filter(|database| database.is_lasting);
        damage.extend(missing.map(|database| {
            format!(
                "{} is missing, or has been emptied",
                database.path().display()
            )
        }));
    }

    // A copy that has lost even its counters comes last.
    copies.sort_by_key(|(_, own)| (Reverse(own.book.counters.commits), own.damage.is_some()));
    let newest = copies
        .first()
        .map_or(0, |(_, own)| own.book.counters.commits);
    let mut witnesses = copies
        .iter()
        .filter(|(_, own)| own.damage.is_none() && own.book.counters.commits == newest);
    let is_confirmed = witnesses.clone().count() > 1;
    // The history is written to its file at any time, so only the book's own file tells who has touched it.
    let own_file = Database::of_pools(root);
    let is_put_back = witnesses.clone().all(|(database, _)| database.is_lasting)
        && witnesses.any(|(database, own)| database.path() == own_file.path() && own.is_put_back);
    let mut copies = copies.into_iter().map(|(_, contents)| contents);
    let ReplicaContents {
        mut book,
        damage: is_damaged,
        ..
    } = copies.next().unwrap_or_default();
    let doubt = if is_damaged.is_some() {
        copies.for_each(|older| book.fill_in_from(&older.book));
        Some("no copy of it is whole and up to date")
    } else if newest > 0 && is_put_back {
        Some("its files have been put back, and may be older than the host")
    } else if !is_confirmed
        && (newest == 0 || !damage.is_empty())
        && has_unknown_devices(root, &book)
    {
        Some("the GPUs have devices that it lacks")
    } else {
        None
    };
    Ok(LoadedPoolState {
        book,
        damage,
        doubt,
    })
}

/// The pools' layouts are derived from the book, so one with more shows that the book has been lost or is old.
fn has_unknown_devices(root: &Root, book: &PoolState) -> bool {
    let uuids: BTreeSet<_> = book.devices().map(|(_, device)| device.uuid).collect();
    pool_layouts::all(root).into_iter().any(|(gpu, cut)| {
        let Ok(cut) = cut else { return true };
        let on_gpu = || {
            book.devices()
                .map(|(_, device)| device)
                .filter(|device| device.gpu == gpu)
        };
        cut.layout
            .vgpus
            .iter()
            .any(|vgpu| !uuids.contains(&vgpu.uuid))
            || cut.layout.mig_instances.len() > on_gpu().count()
            || cut.mps && on_gpu().next().is_none()
    })
}

/// Reads every copy, and reports what the daemon has not mended. Only root can.
pub fn examine(root: &Root) -> Vec<Problem> {
    let damage = || load(root).map(|loaded| loaded.findings());
    // The second reading rules out a change that was under way during the first.
    match damage().and_then(|first| {
        if first.is_empty() {
            Ok(first)
        } else {
            damage()
        }
    }) {
        Ok(damage) => {
            let remedy = "start vgpuctl.service, which mends what it can; if no copy is whole, `vgpuctl state restore` first";
            damage
                .into_iter()
                .map(|message| Problem::failed(ProblemCode::StateDamaged, message, remedy))
                .collect()
        }
        Err(problem) if problem.code == ProblemCode::NeedsRoot => Vec::new(),
        Err(problem) => vec![problem],
    }
}
