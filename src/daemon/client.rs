//! The command line's side of the daemon's socket.

use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;

use reqwest::Method;
use reqwest::blocking::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::api::{APPLY_ROUTE, ErrorResponse, Message, RECHECK_ROUTE, socket_path};
pub use super::api::{ApplyRequest, History};
use crate::host::Root;
use crate::model::Problem;
use crate::reconcile::{Progress, Report};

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

pub fn put<T: DeserializeOwned>(root: &Root, route: &str, body: &impl Serialize) -> Answered<T> {
    call(root, Method::PUT, route, Some(body), |response| response.json().map_err(io::Error::other))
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
        let request =
            client.build().map_err(io::Error::other)?.request(method, format!("http://localhost{route}"));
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
