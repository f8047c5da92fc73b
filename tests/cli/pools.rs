//! Pools, through the command line and the API of a daemon on a simulated host.

mod answers;
mod driver;
mod loader;
mod partitions;
mod recovery;
mod requests;
mod share_sizes;
mod shares;
mod stored;
mod templates;
mod users;

use reqwest::Method;
use serde_json::Value;

use crate::harness::Host;
use crate::http::{Api, Reply};
use crate::running::Daemon;

pub const LAB: &str = "[[pools]]\nname = 'lab'\nmatch.model = '*'\n";

/// After its first run.
pub fn serve(host: &Host) -> (Daemon, Api) {
    let daemon = Daemon::start(host, "", "simulated host");
    daemon.logs(" GPU");
    (daemon, Api::on_socket(host))
}

pub fn lab(init_arguments: &str, rules: &str) -> (Host, Daemon, Api) {
    let host = Host::simulated(init_arguments);
    host.configure(&format!("{LAB}{rules}"));
    let (daemon, api) = serve(&host);
    (host, daemon, api)
}

impl Api {
    pub fn post(&self, route: &str, body: Value) -> Reply {
        self.send(Method::POST, route, &body.to_string())
    }
}
