//! HTTP on the daemon's unix socket.

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::mpsc;

use axum::body::Body;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::engine::{Action, Client};
use crate::host::{Root, files};
use crate::model::{PciAddress, Problem};
use crate::reconcile::{Event, Report};

pub const SOCKET: &str = "api.sock";
/// For the command line alone. These are no part of the public interface.
pub const APPLY_ROUTE: &str = "/internal/v1/apply";
pub const RECHECK_ROUTE: &str = "/internal/v1/recheck";

#[derive(Default, Serialize, Deserialize)]
pub struct ApplyRequest {
    pub gpus: Vec<PciAddress>,
    pub ignore_stopped_guests: bool,
    /// What the caller's `--config` comes to, if it gave one.
    pub config_files: Option<Vec<String>>,
}

/// One line of the reply: any number of events, and then the report.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Event(Event),
    Report(Report),
}

/// A socket's path may have 107 bytes, and one under `--sim` can be longer. This one is short
/// for as long as the directory is kept open.
pub fn socket_path(root: &Root) -> io::Result<(File, PathBuf)> {
    let (dir, path) = (File::open(root.run_path(""))?, root.run_path(SOCKET));
    let short = format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd());
    Ok((dir, if path.as_os_str().len() < 100 { path } else { short.into() }))
}

pub fn bind(root: &Root) -> Result<UnixListener, Problem> {
    let bind = || {
        let (_dir, path) = socket_path(root)?;
        files::remove(&root.run_path(SOCKET))?;
        // Nobody else may connect, not even between the bind and the chmod.
        let umask = nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o177));
        let listener = UnixListener::bind(&path);
        nix::sys::stat::umask(umask);
        listener
            .and_then(|listener| fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener))
    };
    bind().map_err(|error| files::cannot_write(&root.run_path(SOCKET), &error))
}

pub async fn serve(listener: UnixListener, actions: mpsc::Sender<Action>) -> io::Result<()> {
    let routes = Router::new().route(APPLY_ROUTE, post(apply)).route(RECHECK_ROUTE, post(recheck));
    axum::serve(listener, routes.with_state(actions)).await
}

async fn apply(State(actions): State<mpsc::Sender<Action>>, Json(request): Json<ApplyRequest>) -> Body {
    relay(&actions, |client| Action::Apply(request, Some(client)))
}

async fn recheck(State(actions): State<mpsc::Sender<Action>>) -> Body {
    relay(&actions, Action::Recheck)
}

fn relay(actions: &mpsc::Sender<Action>, action: impl FnOnce(Client) -> Action) -> Body {
    let (client, messages) = tokio::sync::mpsc::unbounded_channel();
    _ = actions.send(action(client));
    let line =
        |message: Message| Ok::<_, Infallible>(serde_json::to_string(&message).unwrap_or_default() + "\n");
    Body::from_stream(UnboundedReceiverStream::new(messages).map(line))
}
