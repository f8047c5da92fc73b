//! The agent: it keeps each GPU at its layout, hands devices out of pools, runs jobs, and stores its state.
//!
//! [`reconcile::run`] is the only way to change a GPU. [`service::Service`] has a method for each
//! thing that a caller may ask of the daemon, and [`view`] turns the agent's state into the API's
//! documents. [`pool`] allocates devices on demand, and [`jobs`] carries out changes of layout that
//! come through the API. [`enforce`] keeps shares to their limits, and [`usage`] accounts for who has held what.
//! [`database`], [`history`] and [`backup`] store and restore the state.

pub mod backup;
pub mod database;
pub mod drain;
pub mod enforce;
pub mod history;
pub mod jobs;
pub mod pool;
pub mod reconcile;
pub mod service;
pub mod usage;
pub mod view;
