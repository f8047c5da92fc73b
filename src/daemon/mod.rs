//! The daemon: converges at start and when asked, and repairs drift in between.

mod api;
mod board;
pub mod client;
mod engine;
mod events;
mod guests;
pub mod journal;
mod on_change;
mod service;
#[cfg(test)]
mod soak;
mod xgpu;
mod xids;

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

pub use events::Events;

use crate::config::{Config, Source};
use crate::history::{Cause, DAEMON};
use crate::host::{self, Host, files};
use crate::model::Problem;
use crate::pool::Desk;
use crate::reconcile::set_absent_aside;
use api::{Api, Listeners};
use board::Board;
use engine::{Action, Engine, Pools};
use service::Service;

/// How long a stop waits for a run in progress. After that its workers finish their steps alone, and
/// the next run takes it from there.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
/// These read the database and the guests.
const HELPER_THREADS: usize = 8;

/// Returns on SIGTERM or SIGINT, having changed nothing on the way out.
pub fn run(host: &Host, source: &Source, events: Events) -> Result<(), Problem> {
    if *source == Source::Stdin {
        let message = "the daemon cannot read standard input again on a reload";
        return Err(Problem::invalid("usage", message, "give --config a file"));
    }
    let _only_daemon = claim_host(host)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(HELPER_THREADS)
        .build()
        .map_err(cannot_run)?;
    let served = runtime.block_on(serve(host, source, events));
    // A helper may be stuck in a file system.
    runtime.shutdown_background();
    served
}

fn cannot_run(error: std::io::Error) -> Problem {
    let message = format!("the daemon cannot run: {error}");
    Problem::failed("daemon-failed", message, "check its limits on files and threads")
}

async fn serve(host: &Host, source: &Source, events: Events) -> Result<(), Problem> {
    let listen = |kind| signal(kind).map_err(cannot_run);
    let mut hangup = listen(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let listener = api::bind(&host.root)?;
    let (config, service) = (Config::load(source), Arc::new(Service::default()));
    let boot_deadline = config.settings.boot_deadline();
    let (actions, queue) = std::sync::mpsc::channel();
    if matches!(events, Events::Udev) {
        guests::follow(actions.clone()).map_err(cannot_run)?;
        xids::follow(host.root.clone(), actions.clone()).map_err(cannot_run)?;
    }
    events.forward(host.clone(), actions.clone()).map_err(cannot_run)?;
    let (board, (is_open, opened)) = (Arc::new(Board::default()), tokio::sync::oneshot::channel::<()>());
    let (desk, waker) = (Arc::new(Desk::new(host.clone())), actions.clone());
    let api = Api::new(desk.clone(), source.clone(), board.clone(), actions.clone()).map_err(cannot_run)?;
    let pools = Pools::new(desk, Arc::new(move || drop(waker.send(Action::Pools))));
    let listeners = Listeners::new(api.clone(), tokio::runtime::Handle::current());
    let engine = Engine::new(host.clone(), source.clone(), config, service.clone(), board, pools);
    engine.and_then(|engine| engine.start(listeners, queue, is_open)).map_err(cannot_run)?;

    tokio::spawn(async move {
        _ = opened.await;
        api::serve(listener, api).await;
    });
    let (watchdog, boot, late_host) = (service.clone(), service.clone(), host.clone());
    tokio::spawn(async move { watchdog.feed_watchdog().await });
    tokio::spawn(async move {
        tokio::time::sleep(boot_deadline).await;
        if !boot.is_ready() {
            set_absent_aside(&late_host).iter().for_each(|problem| journal::log(None, problem));
            boot.ready();
            tracing::warn!(
                "`[daemon] boot_deadline` has passed, so the boot goes on before the GPUs are ready"
            );
        }
    });
    let reload = || Action::Apply(api::ApplyRequest::default(), Cause::of(DAEMON, "reload"), None);
    loop {
        tokio::select! {
            _ = hangup.recv() => drop(actions.send(reload())),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }

    service.stopping();
    _ = std::fs::remove_file(host.root.run_path(api::SOCKET));
    let (sender, stopped) = tokio::sync::oneshot::channel();
    _ = actions.send(Action::Stop(sender));
    if tokio::time::timeout(STOP_PATIENCE, stopped).await.is_err() {
        tracing::warn!("stopping in the middle of a run; the next start or `apply` finishes it");
        host::restart_stopped_units(host).iter().for_each(|problem| tracing::error!("{problem}"));
    }
    Ok(())
}

/// No daemon starts while the result is kept.
pub fn claim_host(host: &Host) -> Result<File, Problem> {
    let path = host.root.run_path("daemon.lock");
    let file = files::open_lock(&path, 0o600).map_err(|error| files::cannot_write(&path, &error))?;
    let message = "a vgpuctl daemon is already running on this host";
    let taken = |_| Problem::failed("daemon-running", message, "stop it first, or send it SIGHUP");
    file.try_lock().map(|()| file).map_err(taken)
}
