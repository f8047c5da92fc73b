//! Measures what a burst of requests costs the daemon, on 8 A100s and a real disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::daemon::DaemonProcess;
use crate::host::BenchmarkHost;
use crate::table::{MeasurementUnit, RatioTarget, ResultTable, SortedSamples};

const CLIENTS: usize = 64;
/// The host's limit is 10,000 open requests, and these last ones come one at a time.
const SINGLE_REQUESTS: usize = 15;
const PARALLEL_COMMANDS: usize = 96;

fn start_daemon_with_pool() -> (BenchmarkHost, DaemonProcess) {
    let host = BenchmarkHost {
        dir: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
    };
    let cards = (1..=8).map(|bus| format!("--gpu=a100-80gb@0000:{bus:02x}:00.0"));
    assert!(
        host.command(&["sim", "init"])
            .args(cards)
            .status()
            .unwrap()
            .success()
    );
    let pool = "[[pools]]\nname = 'lab'\nmatch.model = '*'\nquota.requests = 10000\n";
    std::fs::write(host.dir.path().join("etc/vgpuctl/config.toml"), pool).unwrap();
    let daemon = DaemonProcess::start(&host);
    (host, daemon)
}

/// Each client sends its next request, under a key of its own, as soon as it has its answer.
async fn submit(socket: PathBuf, next: Arc<AtomicUsize>, end: usize, has_priorities: bool) {
    let mut stream = BufReader::new(UnixStream::connect(socket).await.unwrap());
    loop {
        let number = next.fetch_add(1, Ordering::Relaxed);
        if number >= end {
            return;
        }
        let priority = if has_priorities {
            1 + number * 7919 % 300
        } else {
            101
        };
        let body = format!(r#"{{"memory_gb": 20, "duration": "2h", "priority": {priority}}}"#);
        let head = format!(
            "Host: localhost\r\nIdempotency-Key: {number}\r\nContent-Length: {}",
            body.len()
        );
        stream
            .write_all(format!("POST /v1/requests HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes())
            .await
            .unwrap();
        let mut reply = String::new();
        while !reply.ends_with("\r\n\r\n") {
            assert!(stream.read_line(&mut reply).await.unwrap() > 0);
        }
        assert!(reply.starts_with("HTTP/1.1 201"), "{reply}");
        let length = reply
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "))
            .unwrap();
        stream
            .read_exact(&mut vec![0; length.parse().unwrap()])
            .await
            .unwrap();
    }
}

/// Submits one request for each number, and gives the seconds until the last answer.
fn burst(dir: &Path, numbers: std::ops::Range<usize>, clients: usize, has_priorities: bool) -> f64 {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let next = Arc::new(AtomicUsize::new(numbers.start));
    let client = |_| {
        submit(
            dir.join("run/vgpuctl/api.sock"),
            next.clone(),
            numbers.end,
            has_priorities,
        )
    };
    let began = Instant::now();
    runtime.block_on(async {
        tokio::task::JoinSet::from_iter((0..clients).map(client))
            .join_all()
            .await
    });
    began.elapsed().as_secs_f64()
}

pub fn measure(table: &mut ResultTable) {
    let name = "A burst of 10,000 requests from 64 clients, against 1,000";
    table.compare(
        name,
        3,
        MeasurementUnit::Seconds,
        RatioTarget::AtMost(Some(12.0)),
        |ours| {
            let (host, _daemon) = start_daemon_with_pool();
            burst(
                host.dir.path(),
                0..if ours { 10_000 } else { 1000 },
                CLIENTS,
                false,
            )
        },
    );
    for (has_priorities, priorities) in [(false, "one priority"), (true, "300 priorities")] {
        let (host, daemon) = start_daemon_with_pool();
        let burst_size = 10_000 - SINGLE_REQUESTS;
        let seconds = burst(host.dir.path(), 0..burst_size, CLIENTS, has_priorities);
        let singles = SortedSamples::of(
            (burst_size..10_000)
                .map(|number| burst(host.dir.path(), number..number + 1, 1, has_priorities)),
        );
        table.limit(
            &format!("A burst of 10,000 requests of {priorities}"),
            MeasurementUnit::Seconds,
            seconds,
            20.0,
        );
        table.limit(
            "The same: one more",
            MeasurementUnit::Seconds,
            singles.median(),
            0.02,
        );
        table.limit(
            "The same: the daemon's peak memory",
            MeasurementUnit::Mebibytes,
            daemon.memory_mib("VmHWM:"),
            150.0,
        );
    }
    let (host, _daemon) = start_daemon_with_pool();
    let create = || {
        host.command(&["request", "create", "--memory", "20GB", "--duration", "1h"])
            .status()
            .unwrap()
    };
    let failures: usize = std::thread::scope(|scope| {
        let count_failures_of_ten = || (0..10).filter(|_| !create().success()).count();
        let users: Vec<_> = (0..PARALLEL_COMMANDS)
            .map(|_| scope.spawn(count_failures_of_ten))
            .collect();
        users.into_iter().map(|user| user.join().unwrap()).sum()
    });
    let percent = failures as f64 * 10.0 / PARALLEL_COMMANDS as f64;
    table.limit(
        "A burst of 960 commands, 96 at a time: unanswered",
        MeasurementUnit::Percent,
        percent,
        0.1,
    );
}
