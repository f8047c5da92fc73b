//! The daemon: converges at start, on SIGHUP, and when `apply` asks it to.

mod api;
pub mod client;
mod engine;

use std::fs::File;

use tokio::signal::unix::{SignalKind, signal};

use crate::config::Source;
use crate::host::{Host, files};
use crate::model::Problem;
use engine::{Action, Engine};

/// Returns on SIGTERM or SIGINT, having changed nothing on the way out.
pub fn run(host: &Host, source: &Source) -> Result<(), Problem> {
    if *source == Source::Stdin {
        return Err(Problem::invalid(
            "usage",
            "the daemon cannot read standard input again on a reload",
            "give --config a file",
        ));
    }
    let _only_daemon = claim_host(host)?;
    let broken = |error| {
        Problem::failed(
            "daemon-failed",
            format!("the daemon cannot run: {error}"),
            "check its limits on files and threads",
        )
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(broken)?;
    runtime.block_on(async {
        let listen = |kind| signal(kind).map_err(broken);
        let (mut hangup, mut terminate, mut interrupt) = (
            listen(SignalKind::hangup())?,
            listen(SignalKind::terminate())?,
            listen(SignalKind::interrupt())?,
        );
        let listener = api::bind(&host.root)?;
        let actions = Engine::start(host.clone(), source.clone()).map_err(broken)?;
        _ = actions.send(Action::Reload);
        tokio::spawn(api::serve(listener, actions.clone()));
        loop {
            tokio::select! {
                _ = hangup.recv() => drop(actions.send(Action::Reload)),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
        }
        _ = std::fs::remove_file(host.root.run_path(api::SOCKET));
        Ok(())
    })
}

fn claim_host(host: &Host) -> Result<File, Problem> {
    let path = host.root.run_path("daemon.lock");
    let file = files::open_lock(&path, 0o600).map_err(|error| files::cannot_write(&path, &error))?;
    let taken = |_| {
        Problem::failed(
            "daemon-running",
            "a vgpuctl daemon is already running on this host",
            "stop it first, or send it SIGHUP",
        )
    };
    file.try_lock().map(|()| file).map_err(taken)
}
