//! The daemon's API, on a simulated host.

mod access;
mod jobs;
mod limits;
mod metrics;
mod reads;
mod recovery;

use serde_json::{Value, json};

use crate::harness::{Host, items};
use crate::http::Api;
use crate::running::Daemon;

const CUT: &str = "GpuCreatePartition";
const SWITCH: &str = "GpuSwitchMode";

/// After its first run.
fn serve(host: &Host) -> (Daemon, Api) {
    (Daemon::start(host, "", " GPUs: "), Api::on_socket(host))
}

fn count(partitions: u32) -> Value {
    json!({"partitionCount": partitions})
}

fn steps(job: &Value) -> &Value {
    &job["reportedProperties"]["deploymentStatus"]["steps"]
}

/// How many vGPUs each GPU has, as the command line finds.
fn vgpu_counts(host: &Host) -> Vec<usize> {
    items(&host.json("status", 0)["gpus"])
        .iter()
        .map(|gpu| items(&gpu["vgpus"]).len())
        .collect()
}
