//! Partitions as Graphcore's V-IPU has them.

pub mod partition;
pub mod routes;
