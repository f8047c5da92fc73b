//! The command line's side of the daemon's socket.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use reqwest::blocking::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vgpuctl_core::model::{Problem, ProblemCode, ProgressEvent};
use vgpuctl_core::paths::{self, Root};

use crate::error::ErrorResponse;
use crate::plan::{ApplyRequest, HostPlan, RunOutputLine};

pub use reqwest::Method;

pub const APPLY_ROUTE: &str = "/internal/v1/apply";
pub const RECHECK_ROUTE: &str = "/internal/v1/recheck";
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
/// With this header the command line gets its errors in the usual shape. It is no part of the public interface.
pub const PLAIN_ERRORS: &str = "vgpuctl-plain-errors";
pub const TEMPLATES_ROUTE: &str = "/api/v1/gpr-template";
/// A read waits for no GPU, so a daemon that takes longer is stopped or stuck.
const READ_PATIENCE: Duration = Duration::from_secs(20);
const RESTART_PATIENCE: Duration = Duration::from_secs(30);

/// `None` if no daemon is running.
pub type DaemonAnswer<T> = Option<Result<T, Vec<Problem>>>;

/// Has the daemon reload and apply. `None` if no daemon is running.
pub fn apply(
    root: &Root,
    request: &ApplyRequest,
    progress: &dyn Fn(ProgressEvent),
) -> Option<HostPlan> {
    have_run(root, APPLY_ROUTE, request, progress)
}

/// Has the daemon repair what it may, without reading the config. `None` if no daemon is running.
pub fn recheck(root: &Root, progress: &dyn Fn(ProgressEvent)) -> Option<HostPlan> {
    have_run(root, RECHECK_ROUTE, &(), progress)
}

pub fn get<T: DeserializeOwned>(root: &Root, route: &str) -> DaemonAnswer<T> {
    DaemonCall {
        root,
        method: Method::GET,
        route,
        body: None::<&()>,
        key: None,
    }
    .make(read_json)
}

pub fn send<T: DeserializeOwned>(
    root: &Root,
    method: Method,
    route: &str,
    body: &impl Serialize,
) -> DaemonAnswer<T> {
    DaemonCall {
        root,
        method,
        route,
        body: Some(body),
        key: None,
    }
    .make(read_json)
}

/// Sends a call that creates something, and repeats it under the same idempotency key if its answer is lost.
pub fn create<T: DeserializeOwned>(
    root: &Root,
    method: Method,
    route: &str,
    body: &impl Serialize,
    key: Option<&str>,
) -> DaemonAnswer<T> {
    let random = uuid::Uuid::new_v4().to_string();
    DaemonCall {
        root,
        method,
        route,
        body: Some(body),
        key: Some(key.unwrap_or(&random)),
    }
    .make(read_json)
}

fn read_json<T: DeserializeOwned>(response: Response) -> io::Result<T> {
    response.json().map_err(io::Error::other)
}

/// For what only the daemon can do.
pub fn served<T>(answered: DaemonAnswer<T>) -> Result<T, Vec<Problem>> {
    let absent = Problem::failed(
        ProblemCode::DaemonAbsent,
        "this is the daemon's work, and none is running",
        "start vgpuctl.service",
    );
    answered.unwrap_or(Err(vec![absent]))
}

fn have_run(
    root: &Root,
    route: &str,
    request: &impl Serialize,
    progress: &dyn Fn(ProgressEvent),
) -> Option<HostPlan> {
    let answered = DaemonCall {
        root,
        method: Method::POST,
        route,
        body: Some(request),
        key: None,
    }
    .make(|response| {
        for line in BufReader::new(response).lines() {
            match serde_json::from_str(&line?)? {
                RunOutputLine::Event(event) => progress(event),
                RunOutputLine::Report(report) => return Ok(report),
            }
        }
        Err(io::Error::other("it stopped first"))
    });
    Some(answered?.unwrap_or_else(|problems| HostPlan {
        problems,
        ..HostPlan::default()
    }))
}

struct DaemonCall<'a, B> {
    root: &'a Root,
    method: Method,
    route: &'a str,
    body: Option<&'a B>,
    key: Option<&'a str>,
}

/// Gives the cause if no connection could be made, so that the call has not reached the daemon.
fn connect_failure(error: &reqwest::Error) -> Option<ErrorKind> {
    let mut causes =
        std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    let kind = causes
        .find_map(|cause| cause.downcast_ref::<io::Error>())
        .map(io::Error::kind);
    kind.filter(|_| error.is_connect())
}

/// An attempt that has brought no answer.
enum CallFailure {
    NotSent(io::Error),
    Unanswered(io::Error),
    TimedOut(io::Error),
}

impl<B: Serialize> DaemonCall<'_, B> {
    fn attempt<T>(
        &self,
        read: &impl Fn(Response) -> io::Result<T>,
    ) -> Result<Result<T, Vec<Problem>>, CallFailure> {
        let (_dir, path) = socket_path(self.root).map_err(CallFailure::NotSent)?;
        path.metadata().map_err(CallFailure::NotSent)?;
        // No time-out: each step has its deadline, and their number has none. No authorities to load either.
        let client = reqwest::blocking::Client::builder()
            .tls_certs_only([])
            .unix_socket(path)
            .no_proxy()
            .timeout(None);
        let client = client
            .build()
            .map_err(|error| CallFailure::NotSent(io::Error::other(error)))?;
        let mut request = client
            .request(
                self.method.clone(),
                format!("http://localhost{}", self.route),
            )
            .header(PLAIN_ERRORS, "1");
        if self.method == Method::GET {
            request = request.timeout(READ_PATIENCE);
        }
        if let Some(key) = self.key {
            request = request.header(IDEMPOTENCY_KEY, key);
        }
        if let Some(body) = self.body {
            request = request.json(body);
        }
        let response = request
            .send()
            .map_err(|error| match connect_failure(&error) {
                Some(kind) => CallFailure::NotSent(kind.into()),
                None if error.is_timeout() => CallFailure::TimedOut(io::Error::other(error)),
                None => CallFailure::Unanswered(io::Error::other(error)),
            })?;
        let answer = if response.status().is_success() {
            read(response).map(Ok)
        } else {
            read_json(response).map(|refusal: ErrorResponse| Err(refusal.error.details))
        };
        answer.map_err(CallFailure::Unanswered)
    }

    /// Tries again while the daemon is busy, and after a lost answer if that cannot make a change twice.
    fn make<T>(&self, read: impl Fn(Response) -> io::Result<T>) -> DaemonAnswer<T> {
        let began = Instant::now();
        let can_be_repeated = self.method == Method::GET || self.key.is_some();
        let mut may_have_arrived = false;
        loop {
            let has_time = began.elapsed() < RESTART_PATIENCE;
            match self.attempt(&read) {
                Ok(Err(problems)) => {
                    let is_passing = |own: &Problem| {
                        own.code == ProblemCode::Busy
                            || may_have_arrived && own.code == ProblemCode::Starting
                    };
                    if !has_time || !problems.iter().any(is_passing) {
                        return Some(Err(problems));
                    }
                }
                Ok(answer) => return Some(answer),
                Err(CallFailure::NotSent(error)) => match error.kind() {
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused if !may_have_arrived => {
                        return None;
                    }
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::WouldBlock
                        if has_time => {}
                    ErrorKind::PermissionDenied => {
                        let message = format!("cannot reach the daemon: {error}");
                        return Some(Err(vec![Problem::failed(
                            ProblemCode::NeedsRoot,
                            message,
                            "run this as root",
                        )]));
                    }
                    _ => return Some(Err(vec![self.no_result(&error)])),
                },
                Err(CallFailure::Unanswered(_)) if can_be_repeated && has_time => {
                    may_have_arrived = self.key.is_some()
                }
                Err(CallFailure::Unanswered(error) | CallFailure::TimedOut(error)) => {
                    return Some(Err(vec![self.no_result(&error)]));
                }
            }
            std::thread::sleep(
                (began.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(2)),
            );
        }
    }

    fn no_result(&self, error: &io::Error) -> Problem {
        let remedy = match self.key {
            Some(key) => format!(
                "see `journalctl -u vgpuctl`. It may have been created, under the idempotency key {key}; look before \
                 you try again"
            ),
            None => "see `journalctl -u vgpuctl`, and try again".to_owned(),
        };
        Problem::failed(
            ProblemCode::DaemonFailed,
            format!("the daemon gave no result: {error}"),
            remedy,
        )
    }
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
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(100), Duration::from_secs(2)),
        );
        match served(get(root, route)) {
            Ok(now) => (last, answered) = (now, Instant::now()),
            Err(problems)
                if answered.elapsed() > RESTART_PATIENCE
                    || problems.iter().any(|own| own.code == ProblemCode::NotFound) =>
            {
                return Err(problems);
            }
            Err(_) => {}
        }
    }
    Ok(last)
}

/// A socket's path may have 107 bytes, and one under `--sim` can be longer. This one is short
/// for as long as the directory is kept open.
pub fn socket_path(root: &Root) -> io::Result<(File, PathBuf)> {
    let (dir, path) = (File::open(root.run_path(""))?, root.run_path(paths::SOCKET));
    let short = format!("/proc/self/fd/{}/{}", dir.as_raw_fd(), paths::SOCKET);
    Ok((
        dir,
        if path.as_os_str().len() < 100 {
            path
        } else {
            short.into()
        },
    ))
}
