//! Accounts for who has held which device, and for how long.
//!
//! Each device that somebody has is an open [`UsageInterval`] in the pools' state. An interval of a pool's device opens
//! and ends in the same transaction as the change that causes it, so no restart loses or repeats a second. The
//! [`UsageRecorder`] does the same for guests outside the pools, from each observation. It also adds up the load, and
//! moves the ended intervals to a database of their own, which is never trimmed.

mod guests;
mod intervals;
mod load;
mod period;
mod recorder;
mod report;
pub(crate) mod store;

pub use intervals::UsageInterval;
pub use load::HourlyLoad;
pub use recorder::{LiveUsage, UsageRecorder};
pub use report::{UsageAmounts, UsageSums, UsageVisibility, host_usage};
