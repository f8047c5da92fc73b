//! Pools: GPUs that are cut on demand, into partitions for users who may queue for them, and shares for containers.
//!
//! The [`Book`] says who has what. Users change it at the [`Desk`], and the [`Keeper`] moves it on as time passes and
//! devices come and go. Neither writes to a GPU: the keeper stores the layout that the book implies, and has the
//! usual run apply it.

mod access;
pub mod admission;
pub mod backup;
mod book;
mod clock;
mod commands;
mod desk;
mod heal;
mod holds;
mod keeper;
mod outlook;
pub mod partitions;
mod receipts;
mod recovery;
mod request_table;
pub mod requests;
pub mod shares;
mod sight;
mod status;
mod stock;
mod store;
mod table;
pub mod templates;
mod unplaced;
mod work;

pub(crate) use access::not_found;
pub use access::{Owner, User};
pub use book::{Ask, Book, Device, Ending, Form, Operation, Partition, Quarantined, Request, Stage, Terms};
pub use desk::{Desk, Edit, Snapshot};
pub use keeper::{Keeper, Runner};
pub use receipts::{IdempotencyKey, key_reused};
pub use sight::{Sight, Standing, not_in_pool};
pub use status::{PartitionState, pool_problems};
pub use stock::Stock;
pub use store::examine;
pub use store::load as stored;
