//! GPUs and jobs as Azure Local's GPU-P API has them.

pub mod gpu;
pub mod job;
pub mod routes;
