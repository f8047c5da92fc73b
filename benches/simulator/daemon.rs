//! Measures what the daemon costs a host with 256 vGPUs.

use std::process::Child;
use std::time::{Duration, Instant};

use crate::host::BenchmarkHost;
use crate::table::{self, MeasurementUnit, ResultTable};

/// The idle period covers three of the daemon's polls.
const IDLE_PERIOD: Duration = Duration::from_secs(181);
const WARM_UP_RELOADS: usize = 100;
const RELOADS: usize = 10_000;
/// The allocator's own use varies by this much. A leak of 60 bytes at each reload exceeds it.
const GROWTH_LIMIT_MIB: f64 = 0.5;
const ANONYMOUS_LIMIT_MIB: f64 = 6.0;

pub struct DaemonProcess(Child);

impl Drop for DaemonProcess {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl DaemonProcess {
    /// Starts the daemon, and returns after its first run.
    pub fn start(host: &BenchmarkHost) -> Self {
        let socket = host.dir.path().join("run/vgpuctl/api.sock");
        _ = std::fs::remove_file(&socket);
        let daemon = Self(host.command(&["daemon"]).spawn().unwrap());
        while !socket.exists() {
            std::thread::sleep(Duration::from_millis(10));
        }
        host.time(&["apply"]);
        daemon
    }

    /// Reads a field of `/proc/PID/status`, in MiB.
    pub fn memory_mib(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(field))
            .unwrap();
        value.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
    }

    /// Sums the CPU time of the daemon's threads. On the simulator the daemon has no workers, and
    /// none of its threads ends.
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

pub fn measure(host: &BenchmarkHost, table: &mut ResultTable) {
    let daemon = DaemonProcess::start(host);
    let reload = |times| {
        for _ in 0..times {
            host.time(&["apply"]);
        }
    };
    reload(WARM_UP_RELOADS);
    let began = Instant::now();
    let cpu_before = daemon.cpu_seconds();
    std::thread::sleep(IDLE_PERIOD);
    let share = (daemon.cpu_seconds() - cpu_before) / began.elapsed().as_secs_f64();
    table.limit(
        "The idle daemon at 256 vGPUs: share of a core",
        MeasurementUnit::Percent,
        share * 100.0,
        0.1,
    );
    // The kernel may drop the pages of the program while it idles, and their return is no growth.
    let before = daemon.memory_mib("RssAnon:");
    reload(RELOADS);
    let growth = daemon.memory_mib("RssAnon:") - before;
    table.limit(
        "The same: growth over 10,000 reloads",
        MeasurementUnit::Mebibytes,
        growth,
        GROWTH_LIMIT_MIB,
    );
    table.limit(
        "The same: anonymous memory after them",
        MeasurementUnit::Mebibytes,
        daemon.memory_mib("RssAnon:"),
        ANONYMOUS_LIMIT_MIB,
    );
    // The rest is pages of the program's file, and the kernel decides how many of those stay mapped.
    table::report(
        "The same: resident memory after them",
        MeasurementUnit::Mebibytes,
        daemon.memory_mib("VmRSS:"),
    );
}
