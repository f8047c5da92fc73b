//! This benchmark measures a cluster against a real etcd and kube-apiserver. Two release daemons can lead, and the
//! hosts with the GPUs are stand-ins. All of that shares one machine.

#![allow(clippy::expect_used, clippy::unwrap_used)]

mod console;
mod stand_in;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/cluster/store.rs"]
mod store;
#[allow(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../table.rs"]
mod table;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use stand_in::now;
use store::{TestStore, stdout_of};
use table::MeasurementUnit::{Mebibytes, Seconds};
use table::{RatioTarget, ResultTable, SortedSamples, report};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use uuid::Uuid;
use vgpuctl_agent::pool::requests::CompleteRequest;
use vgpuctl_agent::pool::{
    AuthenticatedUser, DeviceRequirements, RequestSchedulingOptions, ResourceOwner,
};
use vgpuctl_api::client::{self, Method};
use vgpuctl_cluster::objects::{ClusterRequest, HostReport, ObjectKind};
use vgpuctl_cluster::store::{ClusterStore, ObjectFilter, StoredObject};
use vgpuctl_core::paths::HostRoot;

/// `VGPUCTL_BENCH_BINARY` names another program than the release build, by its absolute path.
const BINARY: &str = match option_env!("VGPUCTL_BENCH_BINARY") {
    Some(path) => path,
    None => concat!(env!("CARGO_TARGET_TMPDIR"), "/../release/vgpuctl"),
};
const QUEUED_PER_HOST: usize = 20;
const PROBES: usize = 200;
const CONFIG: &str = "[cluster]\nname = 'lab'\nkubeconfig = '/etc/vgpuctl/kubeconfig'\n\
                      [[pools]]\nname = 'lab'\nallocator = 'cluster'\nmatch.model = '*'\ngrace = 0\n";

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

async fn connect(kubeconfig: PathBuf) -> ClusterStore {
    ClusterStore::open(&kubeconfig, &"lab".parse().unwrap())
        .await
        .unwrap()
}

fn wait_until(is_done: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_done() {
        assert!(
            began.elapsed() < Duration::from_secs(600),
            "the cluster does not get there"
        );
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn sim_command(dir: &Path) -> Command {
    let mut command = Command::new(BINARY);
    command.arg("--sim").arg(dir);
    command
}

struct RealDaemon {
    child: Child,
    root: HostRoot,
}

impl RealDaemon {
    fn start(store: &TestStore, name: &str, model: &str, gpus: usize) -> Self {
        Self::start_with(store, name, model, gpus, CONFIG)
    }

    fn start_with(store: &TestStore, name: &str, model: &str, gpus: usize, config: &str) -> Self {
        let dir = store.path(name);
        std::fs::create_dir_all(dir.join("etc/vgpuctl")).unwrap();
        std::fs::write(
            dir.join("etc/vgpuctl/kubeconfig"),
            store.script("kubeconfig", &["lab", name]),
        )
        .unwrap();
        Self::start_in(&dir, name, model, gpus, config)
    }

    fn start_in(dir: &Path, name: &str, model: &str, gpus: usize, config: &str) -> Self {
        let command = || sim_command(dir);
        let gpus =
            (0..gpus).map(|index| format!("--gpu={model}@0000:{:02x}:00.0", 0x10 + index * 8));
        stdout_of(
            command()
                .args(["sim", "init", "--hostname", name])
                .args(gpus)
                .output()
                .unwrap(),
        );
        std::fs::write(dir.join("etc/vgpuctl/config.toml"), config).unwrap();
        Self {
            child: command()
                .arg("daemon")
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
            root: HostRoot::new(dir),
        }
    }

    fn get(&self, route: &str) -> Value {
        client::get(&self.root, route)
            .and_then(Result::ok)
            .unwrap_or_default()
    }

    /// Gives the time until a small request of the lowest priority holds its device, and then releases it.
    fn probe(&self) -> f64 {
        let began = Instant::now();
        let body = json!({"type": "A100D-1-10C", "duration": "10m", "priority": 1});
        let mut request: Value =
            client::create(&self.root, Method::POST, "/v1/requests", &body, None)
                .unwrap()
                .unwrap();
        let route = format!("/v1/requests/{}", request["id"]);
        while request["state"] != "holding" {
            request = self.get(&route);
        }
        let seconds = began.elapsed().as_secs_f64();
        client::send::<Value>(&self.root, Method::POST, &format!("{route}/release"), &())
            .unwrap()
            .unwrap();
        seconds
    }

    fn proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).unwrap()
    }

    fn cpu_seconds(&self) -> f64 {
        let stat = self.proc_file("stat");
        let ticks = stat
            .split(' ')
            .skip(13)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap());
        ticks.sum::<f64>() / 100.0
    }

    fn peak_mebibytes(&self) -> f64 {
        let status = self.proc_file("status");
        let line = status
            .lines()
            .find(|line| line.starts_with("VmHWM"))
            .unwrap();
        line.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<f64>()
            .unwrap()
            / 1024.0
    }
}

impl Drop for RealDaemon {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Has a real daemon with eight A100s report once.
fn real_report(store: &TestStore) -> HostReport {
    let daemon = RealDaemon::start(store, "model", "a100-80gb", 8);
    take_report(store, daemon)
}

/// Stops the daemon of the host `model`, and takes its report out of the store.
fn take_report(store: &TestStore, daemon: RealDaemon) -> HostReport {
    wait_until(|| daemon.get("/v1/cluster")["hosts"][0]["free"]["lab"].is_array());
    drop(daemon);
    let spec =
        stdout_of(store.kubectl("admin.kubeconfig", "get gpuhost model -o jsonpath={.spec}"));
    stdout_of(store.kubectl("admin.kubeconfig", "delete gpuhost model"));
    serde_json::from_str(&spec).unwrap()
}

/// The first requests take seven GPUs of each host. The rest want two, and so wait.
async fn fill_queue(store: &ClusterStore, hosts: usize) {
    let rng = &mut Rng::with_seed(1);
    let mut writes = tokio::task::JoinSet::new();
    for index in 0..hosts * (1 + QUEUED_PER_HOST) {
        let is_first = index < hosts;
        let user = AuthenticatedUser {
            owner: ResourceOwner::local(1000, &format!("user-{}", index % 100)).in_cluster(),
            is_administrator: true,
            accounts: Vec::new(),
        };
        let request = CompleteRequest {
            template: None,
            pool: None,
            nodes: if is_first {
                1
            } else {
                rng.choice([1, 1, 1, 2, 4]).unwrap()
            },
            requirements: DeviceRequirements {
                size: if is_first { 7 } else { rng.u32(2..=8) },
                type_name: Some("A100D-7-80C".into()),
                model: None,
                memory_gb: None,
            },
            scheduling: RequestSchedulingOptions {
                namespace: None,
                guest: None,
                start_at: None,
                priority: if is_first { 300 } else { rng.u32(2..300) },
                duration: Duration::from_secs(rng.u64(7200..86_400)),
                idle_timeout: None,
                may_evict: false,
                requeue_on_failure: false,
            },
        };
        let stored = ClusterRequest {
            record: Uuid::new_v4(),
            call: None,
            request: request.queued(
                1_000_000_000 + index as u64,
                &"lab".parse().unwrap(),
                &user,
                now(),
            ),
            nodes: request.nodes,
            origin: "first".parse().unwrap(),
            attempt: Default::default(),
            hosts: Vec::new(),
            confirmed_attempts: Vec::new(),
            ending: None,
            extensions: Default::default(),
        };
        if writes.len() == 8 {
            writes.join_next().await.unwrap().unwrap();
        }
        let store = store.clone();
        writes.spawn(async move {
            store
                .put(
                    ObjectKind::GpuRequest,
                    &stored.record.to_string(),
                    None,
                    &stored,
                )
                .await
                .unwrap()
        });
    }
    writes.join_all().await;
}

/// Runs the stand-ins until the result is dropped.
fn start_stand_ins(store: &TestStore, hosts: usize, report: HostReport) -> oneshot::Sender<()> {
    let (stop, stopped) = oneshot::channel();
    let kubeconfig = store.path("admin.kubeconfig");
    let run = async move || {
        let store = connect(kubeconfig).await;
        for index in 0..hosts {
            let delay = report.heartbeat.mul_f64(index as f64 / hosts as f64);
            tokio::task::spawn_local(stand_in::run(
                store.clone(),
                format!("host-{index}"),
                report.clone(),
                delay,
            ));
        }
        _ = stopped.await;
    };
    std::thread::spawn(move || tokio::task::LocalSet::new().block_on(&runtime(), run()));
    stop
}

/// Gives the shortest time between two reports of a host in 45 seconds, by that host's clock.
fn shortest_report_interval(store: &TestStore, host: &str) -> f64 {
    let mut times = Vec::new();
    runtime().block_on(async {
        let store = connect(store.path("admin.kubeconfig")).await;
        let note = |object: StoredObject<HostReport>| times.push(object.value.unwrap().time);
        _ = tokio::time::timeout(
            Duration::from_secs(45),
            store.follow(ObjectKind::GpuHost, ObjectFilter::Named(host), note),
        )
        .await;
    });
    assert!(times.len() > 3);
    times
        .windows(2)
        .map(|pair| pair[1].since(pair[0]).as_secs_f64())
        .fold(f64::MAX, f64::min)
}

/// Gives the median time to hold a device, and the leader's processor time for each request.
fn measure(table: &mut ResultTable, hosts: usize) -> (f64, f64) {
    let name = format!(
        "Cluster of {hosts} hosts and {} queued requests",
        hosts * QUEUED_PER_HOST
    );
    let store = TestStore::start(BINARY, &["model", "first", "second"]);
    let empty = real_report(&store);
    runtime().block_on(async {
        fill_queue(&connect(store.path("admin.kubeconfig")).await, hosts).await
    });
    let _stand_ins = start_stand_ins(&store, hosts, empty);
    let leader = RealDaemon::start(&store, "first", "t4", 1);
    let holding = format!("vgpuctl_cluster_requests{{pool=\"lab\",state=\"holding\"}} {hosts}");
    wait_until(|| {
        let mut curl = store::tool("curl");
        curl.args(["--silent", "http://localhost/metrics", "--unix-socket"]);
        String::from_utf8_lossy(
            &curl
                .arg(store.path("first/run/vgpuctl/api.sock"))
                .output()
                .unwrap()
                .stdout,
        )
        .contains(&holding)
    });
    let follower = RealDaemon::start(&store, "second", "t4", 1);
    wait_until(|| follower.get("/v1/pools")["pools"].is_array());
    follower.probe();

    let before = leader.cpu_seconds();
    let mut times: Vec<f64> = (0..PROBES).map(|_| follower.probe()).collect();
    let cost = (leader.cpu_seconds() - before) / PROBES as f64;
    times.sort_by(f64::total_cmp);
    table.limit(
        &format!("{name}: a request that fits holds its device, p99"),
        Seconds,
        times[PROBES * 99 / 100 - 1],
        1.0,
    );
    let began = Instant::now();
    let first = follower.get("/v1/requests/1000005000");
    if first["state"] == "queued" {
        report(
            "The same: show a queued request with its estimate",
            Seconds,
            began.elapsed().as_secs_f64(),
        );
    }
    report(
        "The same: the leader's peak memory",
        Mebibytes,
        leader.peak_mebibytes(),
    );
    table.limit(
        "The same: an idle host's writes come early by",
        Seconds,
        (10.0 - shortest_report_interval(&store, "second")).max(0.0),
        0.001,
    );
    drop(leader);
    table.limit(
        "The same: from the leader's death to a new hold",
        Seconds,
        follower.probe(),
        20.0,
    );
    (SortedSamples::of(times).median(), cost)
}

fn main() -> ExitCode {
    let mut table = ResultTable::begin();
    // Each stand-in has connections of its own.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    console::measure(&mut table);
    if table.wants("Cluster") {
        let (small_time, small_cost) = measure(&mut table, 50);
        let (large_time, large_cost) = measure(&mut table, 500);
        for (what, large, small) in [
            ("the median time to hold a device", large_time, small_time),
            (
                "the leader's processor time for a request",
                large_cost,
                small_cost,
            ),
        ] {
            let name = format!("Cluster ten times as large: {what}");
            table.compare(
                &name,
                1,
                Seconds,
                RatioTarget::AtMost(Some(12.0)),
                |is_large| if is_large { large } else { small },
            );
        }
    }
    table.finish()
}
