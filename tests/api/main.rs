//! The API under other people's tools. `make test-api` installs them.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod config_schema;
#[allow(dead_code, reason = "the command-line tests use the rest")]
#[path = "../cli/harness.rs"]
mod harness;
#[allow(dead_code, reason = "the command-line tests use the rest")]
#[path = "../cli/http.rs"]
mod http;
mod prometheus;
#[allow(dead_code, reason = "the command-line tests use the rest")]
#[path = "../cli/running.rs"]
mod running;
mod schemathesis;

/// One of the programs that `make test-api` has installed.
fn tool(host: &harness::Host, path: &str) -> std::process::Command {
    let dir = std::env::var("VGPUCTL_TEST_API").expect("run these tests with `make test-api`");
    let mut command = host.program(&format!("{dir}/{path}"));
    // No proxy, and no authority but the test's.
    command.env_clear().env("LC_ALL", "C.UTF-8");
    command
}
