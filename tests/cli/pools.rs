//! Pools, through the command line and the API of a daemon on a simulated host.

mod driver;
mod loader_cache;
mod partitions;
mod recovery;
mod replies;
mod requests;
mod share_sizes;
mod shares;
mod stored_formats;
mod templates;
mod users;

use reqwest::Method;
use serde_json::Value;

use crate::harness::Host;
use crate::http::{Api, Reply};
use crate::running::Daemon;

/// The config of a pool named `lab` that has every GPU.
pub const LAB: &str = "[[pools]]\nname = 'lab'\nmatch.model = '*'\n";

/// Starts a daemon, waits for its first run, and connects to its socket.
pub fn serve(host: &Host) -> (Daemon, Api) {
    let daemon = Daemon::start(host, "", "simulated host");
    daemon.logs(" GPU");
    (daemon, Api::on_socket(host))
}

/// Starts a daemon on a new host whose GPUs are all in the pool `lab`. `extra_config` follows the
/// keys of that pool.
pub fn lab(init_arguments: &str, extra_config: &str) -> (Host, Daemon, Api) {
    let host = Host::simulated(init_arguments);
    host.configure(&format!("{LAB}{extra_config}"));
    let (daemon, api) = serve(&host);
    (host, daemon, api)
}

impl Api {
    pub fn post(&self, route: &str, body: Value) -> Reply {
        self.send(Method::POST, route, &body.to_string())
    }
}
