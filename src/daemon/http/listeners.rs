//! Keeps the TCP listeners, and who may use them, as `[api]` says.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nix::errno::Errno;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use vgpuctl_core::config::{ApiSettings, Config};
use vgpuctl_core::model::{Problem, ProblemCode};

use super::access::{AccessPolicy, ConnectionPeer, exposed_secret_warning};
use super::connection::{
    ConnectionQuota, IO_TIMEOUT, RefusalResponder, back_off_on_error, serve_connection,
};
use super::{HttpServerState, ListenerKind, tls};

/// At boot the daemon starts before the network has its addresses.
const RETRY: Duration = Duration::from_secs(2);

struct ListenerTask {
    address: SocketAddr,
    /// The listener has this problem until its address is bound.
    problem: Arc<Mutex<Option<Problem>>>,
    task: JoinHandle<()>,
}

impl ListenerTask {
    fn problem(&self) -> Option<Problem> {
        self.problem
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }
}

pub struct TcpListeners {
    api: Arc<HttpServerState>,
    runtime: Handle,
    tasks: BTreeMap<ListenerKind, ListenerTask>,
    config_problems: Vec<Problem>,
}

impl TcpListeners {
    pub fn new(api: Arc<HttpServerState>, runtime: Handle) -> Self {
        Self {
            api,
            runtime,
            tasks: BTreeMap::new(),
            config_problems: Vec::new(),
        }
    }

    /// Applies `[api]`, and must not be called on the runtime's own thread. A config with a mistake
    /// may lack the very lines that shut someone out, so then the last good `[api]` stays. So does
    /// the last good certificate.
    pub fn configure(&mut self, config: &Config) -> Vec<Problem> {
        let root = &self.api.service.root;
        let earlier = self.api.policy();
        let mut problems = Vec::new();
        let settings = if config.problems.is_empty() {
            &config.settings.api
        } else {
            &earlier.settings
        };
        if !config.problems.is_empty()
            && *settings != AccessPolicy::default().settings
            && *settings != ApiSettings::default()
        {
            let message =
                "the config has a mistake, so whoever the last good `[api]` lets in still is";
            problems.push(Problem::warning(
                ProblemCode::ApiUnchanged,
                message,
                "fix it, and reload",
            ));
        }
        if let Some(path) = &settings.key_file {
            problems.extend(exposed_secret_warning(root, path));
        }
        let tls = tls::acceptor(root, settings).unwrap_or_else(|problem| {
            problems.push(problem);
            earlier.tls.clone()
        });
        let mut wanted = BTreeMap::new();
        if tls.is_some() {
            wanted.extend(settings.listen.map(|address| (ListenerKind::Tcp, address)));
            wanted.extend(
                settings
                    .metrics_listen
                    .map(|address| (ListenerKind::Metrics, address)),
            );
        }
        let policy = AccessPolicy::new(root, settings.clone(), tls, &mut problems);
        self.api.policy.send_replace(Arc::new(policy));
        for listener_kind in [ListenerKind::Tcp, ListenerKind::Metrics] {
            if let Some(task) = self.tasks.get(&listener_kind)
                && (wanted.get(&listener_kind) != Some(&task.address) || task.problem().is_some())
            {
                self.close(listener_kind);
            }
        }
        for (listener_kind, address) in wanted {
            if !self.tasks.contains_key(&listener_kind) {
                self.listen(listener_kind, address);
            }
        }
        self.config_problems = problems;
        self.problems()
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.config_problems
            .iter()
            .cloned()
            .chain(self.tasks.values().filter_map(ListenerTask::problem))
            .collect()
    }

    /// Returns once the port is free.
    fn close(&mut self, listener_kind: ListenerKind) {
        if let Some(ListenerTask { task, .. }) = self.tasks.remove(&listener_kind) {
            task.abort();
            _ = self.runtime.block_on(task);
        }
    }

    fn listen(&mut self, listener_kind: ListenerKind, address: SocketAddr) {
        let _runtime_context = self.runtime.enter();
        let api = self.api.clone();
        let mut bound = bind(listener_kind, address);
        let problem = Arc::new(Mutex::new(
            bound
                .as_ref()
                .err()
                .map(|error| cannot_listen(address, error)),
        ));
        let shared = problem.clone();
        let task = tokio::spawn(async move {
            let listener = loop {
                match bound {
                    Ok(listener) => break listener,
                    Err(_) => tokio::time::sleep(RETRY).await,
                }
                bound = bind(listener_kind, address);
            };
            shared.lock().unwrap_or_else(PoisonError::into_inner).take();
            serve(api, listener_kind, listener).await;
        });
        self.tasks.insert(
            listener_kind,
            ListenerTask {
                address,
                problem,
                task,
            },
        );
    }
}

fn bind(listener_kind: ListenerKind, address: SocketAddr) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let what = if listener_kind == ListenerKind::Metrics {
        "metrics"
    } else {
        "the API"
    };
    tracing::info!("serving {what} on https://{}", listener.local_addr()?);
    TcpListener::from_std(listener)
}

fn cannot_listen(address: SocketAddr, error: &io::Error) -> Problem {
    let remedy = match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EAFNOSUPPORT) => {
            "the unit has no network until you run: install -Dm 644 -t /etc/systemd/system/vgpuctl.service.d \
             /usr/share/vgpuctl/network.conf && systemctl daemon-reload && systemctl restart vgpuctl"
        }
        Some(Errno::EACCES) => "use a port from 1024 up",
        _ => "check the address in `[api]`; the daemon keeps trying it",
    };
    Problem::failed(
        ProblemCode::ApiFailed,
        format!("cannot listen on {address}: {error}"),
        remedy,
    )
}

async fn serve(api: Arc<HttpServerState>, listener_kind: ListenerKind, listener: TcpListener) {
    // Dropping this set ends the listener's connections with it.
    let mut connections = tokio::task::JoinSet::new();
    let router = api.router(listener_kind);
    let quota = ConnectionQuota::new();
    let busy_responder = RefusalResponder::new();
    loop {
        let Some((stream, remote_address)) = back_off_on_error(listener.accept().await).await
        else {
            continue;
        };
        while connections.try_join_next().is_some() {}
        let Some(acceptor) = api.policy().tls.clone() else {
            continue;
        };
        let Some(permit) = quota.acquire(remote_address.ip()) else {
            busy_responder.refuse(acceptor.accept(stream));
            continue;
        };
        _ = stream.set_nodelay(true);
        let router = router.clone();
        connections.spawn(async move {
            if let Ok(Ok(stream)) = tokio::time::timeout(IO_TIMEOUT, acceptor.accept(stream)).await
            {
                let certificate = stream
                    .get_ref()
                    .1
                    .peer_certificates()
                    .and_then(<[_]>::first);
                let peer =
                    ConnectionPeer::Remote(certificate.map(tls::names_in).unwrap_or_default());
                serve_connection(stream, router, peer, false).await;
            }
            drop(permit);
        });
    }
}
