//! Pools, through the command line and the API of a daemon on a simulated host.

mod bookings;
mod driver;
mod loader_cache;
mod other_devices;
mod partitions;
mod recovery;
mod replies;
mod requests;
mod share_changes;
mod share_queue;
mod share_sizes;
mod share_watchdog;
mod shares;
mod stored_formats;
mod templates;
mod users;

use reqwest::Method;
use serde_json::Value;

use crate::harness::TestHost;
use crate::http::{HttpReply, TestApiClient};
use crate::running::DaemonProcess;

/// The config of a pool named `lab` that has every GPU.
pub const LAB_POOL_CONFIG: &str = "[[pools]]\nname = 'lab'\nmatch.model = '*'\n";

/// Starts a daemon, waits for its first run, and connects to its socket.
pub fn start_daemon(host: &TestHost) -> (DaemonProcess, TestApiClient) {
    let daemon = DaemonProcess::start(host, "", "simulated host");
    daemon.wait_for_log(" GPU");
    (daemon, TestApiClient::on_socket(host))
}

/// Starts a daemon on a new host whose GPUs are all in the pool `lab`. `extra_config` follows the
/// keys of that pool.
pub fn start_lab_pool(
    init_arguments: &str,
    extra_config: &str,
) -> (TestHost, DaemonProcess, TestApiClient) {
    let host = TestHost::simulated(init_arguments);
    host.configure(&format!("{LAB_POOL_CONFIG}{extra_config}"));
    let (daemon, api) = start_daemon(&host);
    (host, daemon, api)
}

impl TestApiClient {
    pub fn post(&self, route: &str, body: Value) -> HttpReply {
        self.send(Method::POST, route, &body.to_string())
    }
}
