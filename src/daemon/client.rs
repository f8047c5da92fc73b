//! The command line's side of the daemon's socket.

use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde::Serialize;

pub use super::api::ApplyRequest;
use super::api::{APPLY_ROUTE, Message, RECHECK_ROUTE, socket_path};
use crate::host::Root;
use crate::model::Problem;
use crate::reconcile::{Progress, Report};

/// Has the daemon reload and apply. `None` if no daemon is running.
pub fn apply(root: &Root, request: &ApplyRequest, progress: Progress<'_>) -> Option<Report> {
    call(root, APPLY_ROUTE, request, progress)
}

/// Has the daemon repair what it may, without reading the config. `None` if no daemon is running.
pub fn recheck(root: &Root, progress: Progress<'_>) -> Option<Report> {
    call(root, RECHECK_ROUTE, &(), progress)
}

fn call(root: &Root, route: &str, request: &impl Serialize, progress: Progress<'_>) -> Option<Report> {
    let reached = socket_path(root).and_then(|(dir, path)| UnixStream::connect(&path).map(|_| (dir, path)));
    let problem = match reached.and_then(|(_dir, path)| ask(&path, route, request, progress)) {
        Ok(report) => return Some(report),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            return None;
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Problem::failed("needs-root", format!("cannot reach the daemon: {error}"), "run this as root")
        }
        Err(error) => Problem::failed(
            "daemon-failed",
            format!("the daemon gave no result: {error}"),
            "see `journalctl -u vgpuctl`, and apply again",
        ),
    };
    Some(Report::of_problem(problem))
}

fn ask(socket: &Path, route: &str, request: &impl Serialize, progress: Progress<'_>) -> io::Result<Report> {
    // No time-out: each step has its deadline, and their number has none. No authorities to load either.
    let client = reqwest::blocking::Client::builder()
        .tls_certs_only([])
        .unix_socket(socket)
        .no_proxy()
        .timeout(None)
        .build();
    let sent = client.and_then(|client| {
        client.post(format!("http://localhost{route}")).json(request).send()?.error_for_status()
    });
    for line in BufReader::new(sent.map_err(io::Error::other)?).lines() {
        match serde_json::from_str(&line?)? {
            Message::Event(event) => progress(event),
            Message::Report(report) => return Ok(report),
        }
    }
    Err(io::Error::other("it stopped first"))
}
