//! The daemon's API, on a simulated host.

mod access;
mod jobs;
mod limits;
mod metrics;
mod reads;
mod recovery;

use std::fmt::Display;

use serde_json::{Value, json};

use crate::harness::{TestHost, array_items};
use crate::http::{TestApiClient, eventually};
use crate::running::DaemonProcess;

const CREATE_PARTITION: &str = "GpuCreatePartition";
const SWITCH_MODE: &str = "GpuSwitchMode";

/// Starts a daemon, waits for its first run, and connects to its socket.
fn start_daemon(host: &TestHost) -> (DaemonProcess, TestApiClient) {
    (
        DaemonProcess::start(host, "", " GPUs: "),
        TestApiClient::on_socket(host),
    )
}

/// Builds the properties of a job that creates this many partitions.
fn partition_count(partitions: u32) -> Value {
    json!({"partitionCount": partitions})
}

fn deployment_steps(job: &Value) -> &Value {
    &job["reportedProperties"]["deploymentStatus"]["steps"]
}

/// Counts the vGPUs of each GPU, as the command line reports them.
fn vgpu_counts(host: &TestHost) -> Vec<usize> {
    array_items(&host.run_json("status", 0)["gpus"])
        .iter()
        .map(|gpu| array_items(&gpu["vgpus"]).len())
        .collect()
}

/// Fetches a value until it meets the condition, and shows the last value at the deadline.
#[track_caller]
pub fn poll_until<T: Display>(fetch: impl Fn() -> T, condition: impl Fn(&T) -> bool) -> T {
    eventually(|| {
        let value = fetch();
        if condition(&value) {
            Ok(value)
        } else {
            Err(value)
        }
    })
}
