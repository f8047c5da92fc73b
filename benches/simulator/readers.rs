//! How long 64 clients wait for the API, with the daemon idle and with it applying.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::FULL;
use crate::daemon::Daemon;
use crate::host::Host;
use crate::table::{Table, Target, Unit};

const CLIENTS: usize = 64;
const ROUTES: [&str; 5] = [
    "/v1/gpus",
    "/v1/gpus/0000:01:00.0",
    "/v1/status",
    "/v1/inventory",
    "/metrics",
];
const IDLE: Duration = Duration::from_secs(3);
/// Every vGPU of `FULL` changes its type.
const RETYPED: &str = "vgpus = { L40S-1B = 32 }";

pub fn measure(host: &Host, table: &mut Table, name: &str) {
    let _daemon = Daemon::start(host);
    let mut layouts = [RETYPED, FULL].into_iter().cycle();
    table.compare(
        name,
        (6, Unit::Seconds, Target::AtMost(Some(2.0))),
        |is_applying| {
            p99(
                &host.0.path().join("run/vgpuctl/api.sock"),
                || match is_applying {
                    true => {
                        host.configure(layouts.next().unwrap());
                        host.time(&["apply"]);
                    }
                    false => std::thread::sleep(IDLE),
                },
            )
        },
    );
}

/// Each client asks again as soon as it has its answer, for as long as `meanwhile` takes.
fn p99(socket: &Path, meanwhile: impl FnOnce()) -> f64 {
    let is_over = Arc::new(AtomicBool::new(false));
    let clients: Vec<_> = (0..CLIENTS)
        .map(|number| read(socket.to_owned(), number, is_over.clone()))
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

async fn read(
    socket: std::path::PathBuf,
    number: usize,
    is_over: Arc<AtomicBool>,
) -> Vec<Duration> {
    let mut stream = BufReader::new(UnixStream::connect(socket).await.unwrap());
    let (mut waits, mut body) = (Vec::new(), Vec::new());
    for route in ROUTES
        .iter()
        .cycle()
        .skip(number)
        .take_while(|_| !is_over.load(Ordering::Relaxed))
    {
        let (began, mut head) = (Instant::now(), String::new());
        stream
            .write_all(format!("GET {route} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
            .await
            .unwrap();
        while !head.ends_with("\r\n\r\n") {
            assert!(stream.read_line(&mut head).await.unwrap() > 0);
        }
        assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        body.resize(
            head.lines()
                .find_map(|line| line.strip_prefix("content-length: "))
                .unwrap()
                .parse()
                .unwrap(),
            0,
        );
        stream.read_exact(&mut body).await.unwrap();
        waits.push(began.elapsed());
    }
    waits
}
