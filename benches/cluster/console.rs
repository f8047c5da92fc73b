//! Measures the web console in Chromium: how soon a large fleet is usable, and what open consoles cost the GPUs.

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use vgpuctl_cluster::objects::HostReport;

use crate::store::{TestStore, stdout_of};
use crate::table::MeasurementUnit::{Count, Mebibytes, Seconds};
use crate::table::{RatioTarget, ResultTable, SortedSamples, report};
use crate::{BINARY, CONFIG, RealDaemon, sim_command, start_stand_ins, take_report, wait_until};

const BROWSER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/console/bench/browser.js");
const READS_ROW: &str = "Console open 100 times, against once: reads of a GPU in a minute";
const FLEET_ROW: &str = "Console on 500 hosts: the fleet page is usable, median of 5";
const HOSTS: usize = 500;
const ROUNDS: usize = 5;
/// The daemon keeps a summary of the fleet for 2 s, and each round must find none.
const CACHE_EXPIRY: Duration = Duration::from_secs(3);
/// This period has six of the daemon's observations, and one of its polls.
const COUNTED_PERIOD: Duration = Duration::from_secs(60);
const HALF_REFRESH: Duration = Duration::from_secs(5);

/// A process whose output is read line by line, and which ends with this value.
struct RunningProgram {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl RunningProgram {
    fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, lines }
    }

    fn next_line(&mut self) -> String {
        self.lines.next().expect("the program has ended").unwrap()
    }

    /// Closes the browser's input, and gives the figure that it prints before it exits.
    fn finish(mut self) -> f64 {
        drop(self.child.stdin.take());
        let figure = self.next_line().parse().unwrap();
        assert!(self.child.wait().unwrap().success());
        figure
    }
}

impl Drop for RunningProgram {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Starts `vgpuctl console`, and a new browser on its link.
fn open_console(dir: &Path, mode: &str, arguments: &[&str]) -> (RunningProgram, RunningProgram) {
    let mut console = RunningProgram::start(sim_command(dir).arg("console").stderr(Stdio::null()));
    let link = console.next_line();
    let browser = RunningProgram::start(
        Command::new("node")
            .args([BROWSER, mode, &link])
            .args(arguments),
    );
    (console, browser)
}

fn simulate(dir: &Path, arguments: &[&str]) {
    stdout_of(
        sim_command(dir)
            .arg("sim")
            .args(arguments)
            .output()
            .unwrap(),
    );
}

/// Gives the report of a real daemon whose 49 vGPUs all have a guest of Nova's, and which has a degraded GPU.
fn full_report(store: &TestStore) -> HostReport {
    let dir = store.path("model");
    let daemon = RealDaemon::start_with(store, "model", "a100-80gb", 8, &full_config(CONFIG));
    let vgpus_of = |gpus: &Value| -> Vec<Value> {
        let gpus = gpus.as_array().into_iter().flatten();
        gpus.flat_map(|gpu| gpu["vgpus"].as_array().unwrap().clone())
            .collect()
    };
    let reported = || daemon.get("/v1/cluster")["hosts"][0]["gpus"].clone();
    let vgpus = || vgpus_of(&daemon.get("/v1/status")["gpus"]);
    wait_until(|| vgpus().len() == 49);
    for (index, vgpu) in vgpus().iter().enumerate() {
        let name = format!("instance-{index:08x}");
        let parent = vgpu["parent"].as_str().unwrap();
        simulate(
            &dir,
            &[
                "start-guest",
                &name,
                "--vgpu",
                parent,
                "--project",
                "research",
            ],
        );
    }
    simulate(&dir, &["fault", "xid", "54", "--gpu", "0000:18:00.0"]);
    wait_until(|| {
        let gpus = reported();
        gpus[1]["health"]["state"] == "degraded"
            && vgpus_of(&gpus).iter().all(|vgpu| vgpu["use"] == "held")
    });
    take_report(store, daemon)
}

/// The first GPU is in the pool, and the other seven have seven vGPUs each.
fn full_config(pool_config: &str) -> String {
    let mut config = pool_config.replace("match.model = '*'", "gpus = ['0000:10:00.0']");
    for bus in (0x18..=0x48).step_by(8) {
        config += &format!(
            "[[vgpu_definitions]]\npci_address = '0000:{bus:02x}:00.0'\nvgpus = {{ A100D-1-10C = 7 }}\n"
        );
    }
    config
}

/// Gives the number of further openings of NVML that the simulator lets pass before its pending fault.
fn openings_left(dir: &Path) -> u64 {
    let state: Value =
        serde_json::from_slice(&std::fs::read(dir.join("sim/host.json")).unwrap()).unwrap();
    state["host"]["faults"][0]["after"].as_u64().unwrap()
}

/// Gives how often the daemon opens a GPU in the counted period, and how many calls it answers meanwhile.
fn count_reads(dir: &Path, consoles: usize) -> (f64, f64) {
    let (_console, mut browser) =
        open_console(dir, "tabs", &[&consoles.to_string(), "first/0000:18:00.0"]);
    assert_eq!(browser.next_line(), "ready");
    // Each period begins and ends halfway between two observations.
    let earlier = openings_left(dir);
    wait_until(|| openings_left(dir) < earlier);
    sleep(HALF_REFRESH);
    let before = openings_left(dir);
    sleep(COUNTED_PERIOD);
    let reads = before - openings_left(dir);
    (reads as f64, browser.finish())
}

fn measure_reads(table: &mut ResultTable) {
    // The host is in no cluster, since a member also observes when its contact with the store changes.
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path();
    let config = full_config("[[pools]]\nname = 'lab'\nmatch.model = '*'\n");
    let daemon = RealDaemon::start_in(dir, "first", "a100-80gb", 8, &config);
    wait_until(|| host_count(&daemon) > 0);
    // This fault never comes due. The simulator counts down to it, once for each opening of a GPU in NVML.
    simulate(dir, &["fault", "fail", "query", "--after", "1000000"]);
    let (one_reads, one_calls) = count_reads(dir, 1);
    let (many_reads, many_calls) = count_reads(dir, 100);
    table.compare(
        READS_ROW,
        1,
        Count,
        RatioTarget::AtMost(Some(1.0)),
        |is_many| if is_many { many_reads } else { one_reads },
    );
    table.compare(
        "Console open 100 times, against once: calls answered",
        1,
        Count,
        RatioTarget::AtMost(None),
        |is_many| if is_many { many_calls } else { one_calls },
    );
}

/// Gives the time until the page is usable, and the part of it that is no wait for `/v1/fleet`.
fn time_fleet_page(dir: &Path) -> (f64, f64) {
    let (_console, mut browser) = open_console(dir, "fleet", &[&HOSTS.to_string()]);
    let whole = browser.next_line().parse().unwrap();
    (whole, browser.finish())
}

/// Gives the time in which the daemon alone makes a summary and sends it.
fn time_fleet_route(daemon: &RealDaemon) -> f64 {
    sleep(CACHE_EXPIRY);
    let began = Instant::now();
    assert!(host_count(daemon) > HOSTS);
    began.elapsed().as_secs_f64()
}

fn host_count(daemon: &RealDaemon) -> usize {
    daemon.get("/v1/fleet")["hosts"]
        .as_array()
        .map_or(0, Vec::len)
}

fn measure_fleet(table: &mut ResultTable) {
    let store = TestStore::start(BINARY, &["model", "first"]);
    let full = full_report(&store);
    let report_bytes = serde_json::to_vec(&full).unwrap().len();
    let daemon = RealDaemon::start_with(&store, "first", "a100-80gb", 8, &full_config(CONFIG));
    let _stand_ins = start_stand_ins(&store, HOSTS, full);
    wait_until(|| host_count(&daemon) > HOSTS);
    let (times, page_times): (Vec<f64>, Vec<f64>) = (0..ROUNDS)
        .map(|_| time_fleet_page(&store.path("first")))
        .unzip();
    let slowest = times.iter().copied().fold(0.0, f64::max);
    table.limit(FLEET_ROW, Seconds, SortedSamples::of(times).median(), 2.0);
    report("The same: the slowest", Seconds, slowest);
    report(
        "The same: without the wait for `/v1/fleet`",
        Seconds,
        SortedSamples::of(page_times).median(),
    );
    let route_times = SortedSamples::of((0..ROUNDS).map(|_| time_fleet_route(&daemon)));
    report("The same: `/v1/fleet` alone", Seconds, route_times.median());
    report(
        "The same: the hosts' reports",
        Mebibytes,
        (report_bytes * HOSTS) as f64 / f64::from(1 << 20),
    );
}

pub fn measure(table: &mut ResultTable) {
    if table.wants(READS_ROW) {
        measure_reads(table);
    }
    if table.wants(FLEET_ROW) {
        measure_fleet(table);
    }
}
