//! Measures how long 64 clients wait for the API, while the daemon is idle and while it applies.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::FULL_LAYOUT;
use crate::daemon::DaemonProcess;
use crate::host::BenchmarkHost;
use crate::table::{MeasurementUnit, RatioTarget, ResultTable};

const CLIENTS: usize = 64;
const ROUTES: [&str; 5] = [
    "/v1/gpus",
    "/v1/gpus/0000:01:00.0",
    "/v1/status",
    "/v1/inventory",
    "/metrics",
];
const IDLE_PERIOD: Duration = Duration::from_secs(3);
/// This layout changes the type of every vGPU of `FULL_LAYOUT`.
const RETYPED_LAYOUT: &str = "vgpus = { L40S-1B = 32 }";

pub fn measure(host: &BenchmarkHost, table: &mut ResultTable, name: &str) {
    let _daemon = DaemonProcess::start(host);
    let mut layouts = [RETYPED_LAYOUT, FULL_LAYOUT].into_iter().cycle();
    table.compare(
        name,
        6,
        MeasurementUnit::Seconds,
        RatioTarget::AtMost(Some(2.0)),
        |is_applying| {
            p99(&host.dir.path().join("run/vgpuctl/api.sock"), || {
                if is_applying {
                    host.configure(layouts.next().unwrap());
                    host.time(&["apply"]);
                } else {
                    std::thread::sleep(IDLE_PERIOD);
                }
            })
        },
    );
}

/// Gives the 99th percentile of the waits, in seconds. Each client asks again as soon as it has its
/// answer, for as long as `meanwhile` takes.
fn p99(socket: &Path, meanwhile: impl FnOnce()) -> f64 {
    let is_over = Arc::new(AtomicBool::new(false));
    let clients: Vec<_> = (0..CLIENTS)
        .map(|number| read_routes(socket.to_owned(), number, is_over.clone()))
        .collect();
    let waits = std::thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(async {
            tokio::task::JoinSet::from_iter(clients)
                .join_all()
                .await
                .concat()
        })
    });
    meanwhile();
    is_over.store(true, Ordering::Relaxed);
    let mut waits = waits.join().unwrap();
    waits.sort();
    waits[waits.len() * 99 / 100].as_secs_f64()
}

async fn read_routes(
    socket: std::path::PathBuf,
    number: usize,
    is_over: Arc<AtomicBool>,
) -> Vec<Duration> {
    let mut stream = BufReader::new(UnixStream::connect(socket).await.unwrap());
    let mut waits = Vec::new();
    let mut body = Vec::new();
    for route in ROUTES
        .iter()
        .cycle()
        .skip(number)
        .take_while(|_| !is_over.load(Ordering::Relaxed))
    {
        let began = Instant::now();
        let mut head = String::new();
        stream
            .write_all(format!("GET {route} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
            .await
            .unwrap();
        while !head.ends_with("\r\n\r\n") {
            assert!(stream.read_line(&mut head).await.unwrap() > 0);
        }
        assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "))
            .unwrap();
        body.resize(length.parse().unwrap(), 0);
        stream.read_exact(&mut body).await.unwrap();
        waits.push(began.elapsed());
    }
    waits
}
