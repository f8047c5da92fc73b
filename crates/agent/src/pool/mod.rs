//! Pools: GPUs that are divided on demand, into partitions for users who may queue for them, and
//! shares for containers.
//!
//! The [`PoolState`] says who has what. Users change it through the [`SharedPoolState`], and the
//! [`PoolController`] advances it as time passes and devices come and go. Neither writes to a GPU:
//! the controller stores the layout that the state implies, and has the usual run apply it.

mod access;
pub mod admission;
mod allocator;
pub mod backup;
pub mod bookings;
pub mod claims;
mod clock;
pub mod cluster_orders;
pub mod cluster_report;
mod context;
mod controller;
pub mod demand;
mod estimates;
pub mod extension;
mod faults;
mod fixed_mig_modes;
pub mod guests;
mod heal;
mod hold_start;
mod holds;
mod hooks;
mod idempotency;
mod inventory;
mod layouts;
pub mod partitions;
mod queue_pass;
mod recovery;
mod request_table;
pub mod requests;
mod shared_state;
pub mod shares;
mod state;
mod status;
mod store;
mod tasks;
pub mod templates;
mod tracking_map;
mod unplaced;

pub use access::{AuthenticatedUser, OwnerRights, ResourceOwner, not_found};
pub use context::{PoolGpuAvailability, PoolHostContext, not_in_pool};
pub use controller::{DaemonAccessForPools, PoolController};
pub use idempotency::{IdempotencyKey, key_reused};
pub use inventory::PoolInventory;
pub use shared_state::{PoolSnapshot, PoolStateEdit, SharedPoolState};
pub use state::{
    DeviceLifecycleStage, DeviceRequirements, HoldEndProgress, Partition, PartitionOperation,
    PoolDevice, PoolDeviceKind, PoolRequest, PoolState, QuarantineEntry, RequestSchedulingOptions,
};
pub use status::{PartitionState, pool_problems};
pub use store::{check_stored_state, load as stored};
