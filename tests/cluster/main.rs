//! These tests run real daemons on simulated hosts against a real etcd and kube-apiserver, and drive gRPC with other
//! people's clients. `make test-cluster` installs those and runs the tests.
//!
//! Start at `rig`, which has the store and the cluster.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod azure;
mod bookings;
mod faults;
mod grpc;
#[allow(dead_code, reason = "the command-line tests use the rest")]
#[path = "../cli/harness.rs"]
mod harness;
#[allow(dead_code, reason = "the command-line tests use the rest")]
#[path = "../cli/http.rs"]
mod http;
mod queue;
mod rig;
#[allow(dead_code, reason = "the command-line tests use the rest")]
#[path = "../cli/running.rs"]
mod running;
mod store;
mod view;
