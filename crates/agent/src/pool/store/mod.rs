//! The interface between the pools and the place in which their state is kept.

mod load;
mod replica;
mod rows;
mod sqlite;

use std::time::Duration;

use vgpuctl_core::model::Problem;

use crate::pool::PoolState;

pub use load::{LoadedPoolState, check_stored_state, load};
pub use sqlite::{SqlitePoolStore, export, import};

/// Whether a change has to outlast a reboot.
#[derive(Clone, Copy, PartialEq)]
pub enum WriteDurability {
    /// The change is not made unless it outlasts a reboot.
    Lasting,
    /// The change follows from the host or the time, so it can be made again if a reboot loses it.
    IfPossible,
}

/// A place that keeps the pools' state. [`SqlitePoolStore`] keeps it on the local host.
pub trait PoolStore: Send {
    fn load(&self) -> Result<LoadedPoolState, Problem>;

    /// Stores `new`, which is an edited copy of `old`. After an error the store has not changed.
    ///
    /// A store with other writers must refuse if it no longer has `old`, which `old.counters.commits` identifies.
    /// The local store has one writer, which holds the daemon's lock.
    fn save(
        &mut self,
        old: &PoolState,
        new: &PoolState,
        durability: WriteDurability,
    ) -> Result<(), Problem>;

    /// Writes anew whatever is damaged or behind `current`.
    fn repair(&mut self, current: &PoolState, uptime: Duration);

    /// Gives the reason why the last change could not be made to outlast a reboot, if it could not.
    fn refusal(&self) -> Option<Problem>;

    /// Gives a problem for each copy that cannot be written.
    fn problems(&self) -> Vec<Problem>;
}
