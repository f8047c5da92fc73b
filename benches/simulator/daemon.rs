//! What the daemon costs a host with 256 vGPUs.

use std::process::Child;
use std::time::{Duration, Instant};

use crate::host::Host;
use crate::table::{Table, Unit};

/// Three of the daemon's polls.
const IDLE: Duration = Duration::from_secs(181);
const WARM_UP: usize = 100;
const RELOADS: usize = 10_000;
/// The allocator's own coming and going. A leak of 60 bytes at each reload is more.
const NO_GROWTH_MIB: f64 = 0.5;

pub struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Daemon {
    /// Returns after its first run.
    pub fn start(host: &Host) -> Self {
        let socket = host.0.path().join("run/vgpuctl/api.sock");
        _ = std::fs::remove_file(&socket);
        let daemon = Self(host.command(&["daemon"]).spawn().unwrap());
        while !socket.exists() {
            std::thread::sleep(Duration::from_millis(10));
        }
        host.time(&["apply"]);
        daemon
    }

    /// By its name in `/proc/PID/status`.
    pub fn mebibytes(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(field))
            .unwrap();
        value.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
    }

    /// On the simulator it has no workers, and none of its threads ends.
    fn cpu_seconds(&self) -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap();
        let stats = threads.map(|thread| {
            std::fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap()
        });
        stats
            .map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9)
            .sum()
    }
}

pub fn measure(host: &Host, table: &mut Table) {
    let daemon = Daemon::start(host);
    let reload = |times| (0..times).for_each(|_| _ = host.time(&["apply"]));
    reload(WARM_UP);
    let (began, used) = (Instant::now(), daemon.cpu_seconds());
    std::thread::sleep(IDLE);
    let share = (daemon.cpu_seconds() - used) / began.elapsed().as_secs_f64();
    table.limit(
        "The idle daemon at 256 vGPUs: share of a core",
        Unit::Percent,
        share * 100.0,
        0.1,
    );
    // The kernel may drop the pages of the program while it idles, and their return is no growth.
    let before = daemon.mebibytes("RssAnon:");
    reload(RELOADS);
    let growth = daemon.mebibytes("RssAnon:") - before;
    table.limit(
        "The same: growth over 10,000 reloads",
        Unit::Mebibytes,
        growth,
        NO_GROWTH_MIB,
    );
    table.limit(
        "The same: resident memory after them",
        Unit::Mebibytes,
        daemon.mebibytes("VmRSS:"),
        15.0,
    );
}
