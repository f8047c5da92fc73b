//! Chooses the book among its copies, or puts it together from what is left of them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::replica::{self, Contents};
use crate::database::{Database, Failure};
use crate::host::Root;
use crate::host::stored_file::STATE_DAMAGED;
use crate::model::Problem;
use crate::pool::Book;
use crate::reconcile::pool_layouts;

pub struct Loaded {
    pub book: Book,
    /// This says what is wrong with each copy that is damaged or missing.
    pub damage: Vec<String>,
    /// This says why the book may lack something that the host has.
    pub doubt: Option<&'static str>,
}

/// The copies are in the order in which they are written.
pub fn databases(root: &Root) -> [Database; 3] {
    [Database::of_history(root), Database::of_pools(root), Database::of_pools_in_this_boot(root)]
}

/// It fails if the newest copy may be one that cannot be used for now, or is a later release's.
pub fn load(root: &Root) -> Result<Loaded, Problem> {
    let mut copies: Vec<(Database, Contents)> = Vec::new();
    let mut absent = Vec::new();
    let mut unusable = None;
    for database in databases(root) {
        match replica::read(&database) {
            Ok(Some(contents)) => copies.push((database, contents)),
            Ok(None) => absent.push(database),
            Err(failure @ Failure::Newer { .. }) => return Err(database.problem(&failure)),
            Err(failure) => unusable = unusable.or(Some(database.problem(&failure))),
        }
    }
    // The copy in `/run` gets every change, so with it the others can be done without.
    let has_every_change = copies.iter().any(|(database, own)| !database.is_lasting && own.damage.is_none());
    if let Some(problem) = unusable.filter(|_| !has_every_change) {
        return Err(problem);
    }

    let mut damage = Vec::new();
    for (database, contents) in &copies {
        damage.extend(
            contents.damage.iter().map(|cause| format!("{} is damaged: {cause}", database.path().display())),
        );
    }
    // A first change that is killed leaves only the first copy, and the first release wrote no other.
    if copies.iter().any(|(_, own)| own.seal.is_some_and(|seal| seal.commits > 1)) {
        let missing = absent.iter().filter(|database| database.is_lasting);
        damage.extend(
            missing.map(|database| format!("{} is missing, or has been emptied", database.path().display())),
        );
    }

    // A copy that has lost even its counters comes last.
    copies.sort_by_key(|(_, own)| (Reverse(own.book.counters.commits), own.damage.is_some()));
    let newest = copies.first().map_or(0, |(_, own)| own.book.counters.commits);
    let mut witnesses =
        copies.iter().filter(|(_, own)| own.damage.is_none() && own.book.counters.commits == newest);
    let is_confirmed = witnesses.clone().count() > 1;
    let is_put_back = witnesses.all(|(database, own)| database.is_lasting && own.is_put_back);
    let mut copies = copies.into_iter().map(|(_, contents)| contents);
    let Contents { mut book, damage: is_damaged, .. } = copies.next().unwrap_or_default();
    let doubt = if is_damaged.is_some() {
        copies.for_each(|older| book.fill_in_from(&older.book));
        Some("no copy of it is whole and up to date")
    } else if newest > 0 && is_put_back {
        Some("its files have been put back, and may be older than the host")
    } else if !is_confirmed && (newest == 0 || !damage.is_empty()) && has_unknown_devices(root, &book) {
        Some("the GPUs have devices that it lacks")
    } else {
        None
    };
    Ok(Loaded { book, damage, doubt })
}

/// The pools' layouts are derived from the book, so one with more shows that the book has been lost or is old.
fn has_unknown_devices(root: &Root, book: &Book) -> bool {
    let uuids: BTreeSet<_> = book.devices().map(|(_, device)| device.uuid).collect();
    pool_layouts::all(root).into_iter().any(|(gpu, cut)| {
        let Ok(cut) = cut else { return true };
        let on_gpu = || book.devices().map(|(_, device)| device).filter(|device| device.gpu == gpu);
        cut.layout.vgpus.iter().any(|vgpu| !uuids.contains(&vgpu.uuid))
            || cut.layout.mig_instances.len() > on_gpu().count()
            || cut.mps && on_gpu().next().is_none()
    })
}

/// Reads every copy, and reports what the daemon has not mended. Only root can.
pub fn examine(root: &Root) -> Vec<Problem> {
    let damage = || load(root).map(|loaded| loaded.damage);
    // The second reading rules out a change that was under way during the first.
    match damage().and_then(|first| if first.is_empty() { Ok(first) } else { damage() }) {
        Ok(damage) => {
            let remedy = "the daemon mends it from another copy; start vgpuctl.service if it is not running";
            damage.into_iter().map(|message| Problem::failed(STATE_DAMAGED, message, remedy)).collect()
        }
        Err(problem) if problem.code == "needs-root" => Vec::new(),
        Err(problem) => vec![problem],
    }
}
