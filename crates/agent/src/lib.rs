//! The agent: it keeps each GPU at its layout, hands devices out of pools, runs jobs, and stores its state.
//!
//! [`reconcile::run`] is the one way to a GPU. [`service::Service`] has each thing that a caller may ask of the
//! daemon, and [`view`] turns the agent's state into the API's documents.

pub mod backup;
pub mod database;
pub mod history;
pub mod jobs;
pub mod pool;
pub mod reconcile;
pub mod service;
pub mod view;
