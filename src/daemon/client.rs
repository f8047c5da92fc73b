//! The command line's side of the daemon's socket.

use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

pub use reqwest::Method;
use reqwest::blocking::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::api::{APPLY_ROUTE, ErrorResponse, Message, PLAIN_ERRORS, RECHECK_ROUTE, socket_path};
pub use super::api::{ApplyRequest, History, TEMPLATES_ROUTE};
use crate::host::Root;
use crate::model::Problem;
use crate::reconcile::{Progress, Report};

/// A read waits for no GPU, so a daemon that takes longer is stopped or stuck.
const READ_PATIENCE: Duration = Duration::from_secs(20);
const RESTART_PATIENCE: Duration = Duration::from_secs(30);

/// `None` if no daemon is running.
pub type Answered<T> = Option<Result<T, Vec<Problem>>>;

/// Has the daemon reload and apply. `None` if no daemon is running.
pub fn apply(root: &Root, request: &ApplyRequest, progress: Progress<'_>) -> Option<Report> {
    have_run(root, APPLY_ROUTE, request, progress)
}

/// Has the daemon repair what it may, without reading the config. `None` if no daemon is running.
pub fn recheck(root: &Root, progress: Progress<'_>) -> Option<Report> {
    have_run(root, RECHECK_ROUTE, &(), progress)
}

pub fn get<T: DeserializeOwned>(root: &Root, route: &str) -> Answered<T> {
    call(root, Method::GET, route, None::<&()>, |response| response.json().map_err(io::Error::other))
}

pub fn send<T: DeserializeOwned>(
    root: &Root,
    method: Method,
    route: &str,
    body: &impl Serialize,
) -> Answered<T> {
    call(root, method, route, Some(body), |response| response.json().map_err(io::Error::other))
}

/// For what only the daemon can do.
pub fn served<T>(answered: Answered<T>) -> Result<T, Vec<Problem>> {
    let absent = Problem::failed(
        "daemon-absent",
        "this is the daemon's work, and none is running",
        "start vgpuctl.service",
    );
    answered.unwrap_or(Err(vec![absent]))
}

fn have_run(root: &Root, route: &str, request: &impl Serialize, progress: Progress<'_>) -> Option<Report> {
    let answered = call(root, Method::POST, route, Some(request), |response| {
        for line in BufReader::new(response).lines() {
            match serde_json::from_str(&line?)? {
                Message::Event(event) => progress(event),
                Message::Report(report) => return Ok(report),
            }
        }
        Err(io::Error::other("it stopped first"))
    });
    Some(answered?.unwrap_or_else(|problems| Report { problems, ..Report::default() }))
}

fn call<T>(
    root: &Root,
    method: Method,
    route: &str,
    body: Option<&impl Serialize>,
    read: impl FnOnce(Response) -> io::Result<T>,
) -> Answered<T> {
    let ask = || {
        let (_dir, path) = socket_path(root)?;
        UnixStream::connect(&path)?;
        // No time-out: each step has its deadline, and their number has none. No authorities to load either.
        let client = reqwest::blocking::Client::builder()
            .tls_certs_only([])
            .unix_socket(path)
            .no_proxy()
            .timeout(None);
        let is_read = method == Method::GET;
        let request = client
            .build()
            .map_err(io::Error::other)?
            .request(method, format!("http://localhost{route}"))
            .header(PLAIN_ERRORS, "1");
        let request = if is_read { request.timeout(READ_PATIENCE) } else { request };
        let response = body.into_iter().fold(request, |request, body| request.json(body)).send();
        let response = response.map_err(io::Error::other)?;
        match response.status().is_success() {
            true => read(response).map(Ok),
            false => Ok(Err(response.json::<ErrorResponse>().map_err(io::Error::other)?.error.details)),
        }
    };
    let problem = match ask() {
        Ok(answer) => return Some(answer),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            return None;
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Problem::failed("needs-root", format!("cannot reach the daemon: {error}"), "run this as root")
        }
        Err(error) => Problem::failed(
            "daemon-failed",
            format!("the daemon gave no result: {error}"),
            "see `journalctl -u vgpuctl`, and try again",
        ),
    };
    Some(Err(vec![problem]))
}

/// Reads the route again and again, until it shows that something is over. A daemon that is restarted goes on with it.
pub fn poll<T: DeserializeOwned>(
    root: &Root,
    route: &str,
    mut last: T,
    is_over: impl Fn(&T) -> bool,
) -> Result<T, Vec<Problem>> {
    let (began, mut answered) = (Instant::now(), Instant::now());
    while !is_over(&last) {
        std::thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(100), Duration::from_secs(2)));
        match served(get(root, route)) {
            Ok(now) => (last, answered) = (now, Instant::now()),
            Err(problems)
                if answered.elapsed() > RESTART_PATIENCE
                    || problems.iter().any(|own| own.code == "not-found") =>
            {
                return Err(problems);
            }
            Err(_) => {}
        }
    }
    Ok(last)
}
