//! Keeps the TCP listeners, and who may use them, as `[api]` says.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use vgpuctl_core::config::{ApiSettings, Config};
use vgpuctl_core::model::{Problem, ProblemCode};

use super::access::{AccessPolicy, Peer, exposure};
use super::connection::{BusyResponder, ConnectionQuota, PATIENCE, accepted, converse};
use super::{HttpApi, ListenerKind, tls};

/// At boot the daemon starts before the network has its addresses.
const RETRY: Duration = Duration::from_secs(2);

struct Open {
    address: SocketAddr,
    /// Until the address is bound.
    problem: Arc<Mutex<Option<Problem>>>,
    task: JoinHandle<()>,
}

impl Open {
    fn problem(&self) -> Option<Problem> {
        self.problem
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }
}

pub struct Listeners {
    api: Arc<HttpApi>,
    runtime: Handle,
    open: BTreeMap<ListenerKind, Open>,
    of_files: Vec<Problem>,
}

impl Listeners {
    pub fn new(api: Arc<HttpApi>, runtime: Handle) -> Self {
        Self {
            api,
            runtime,
            open: BTreeMap::new(),
            of_files: Vec::new(),
        }
    }

    /// A config with a mistake may lack the very lines that shut someone out, so then the last good `[api]`
    /// stays. So does the last good certificate. Not to be called on the runtime's own thread.
    pub fn configure(&mut self, config: &Config) -> Vec<Problem> {
        let (root, earlier, mut problems) = (&self.api.service.root, self.api.policy(), Vec::new());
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
                "mend it, and reload",
            ));
        }
        problems.extend(
            settings
                .key_file
                .as_ref()
                .and_then(|path| exposure(root, path)),
        );
        let tls = tls::acceptor(root, settings).map_err(|problem| problems.push(problem));
        let policy = AccessPolicy::new(
            root,
            settings.clone(),
            tls.unwrap_or(earlier.tls.clone()),
            &mut problems,
        );
        let wanted = [
            (ListenerKind::Tcp, settings.listen),
            (ListenerKind::Metrics, settings.metrics_listen),
        ];
        let wanted = wanted.map(|(door, address)| (door, address.filter(|_| policy.tls.is_some())));
        self.api.policy.send_replace(Arc::new(policy));
        for (door, address) in wanted {
            if self
                .open
                .get(&door)
                .is_some_and(|open| Some(open.address) != address || open.problem().is_some())
            {
                self.close(door);
            }
        }
        for (door, address) in wanted {
            if let Some(address) = address.filter(|_| !self.open.contains_key(&door)) {
                self.listen(door, address);
            }
        }
        self.of_files = problems;
        self.problems()
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.of_files
            .iter()
            .cloned()
            .chain(self.open.values().filter_map(Open::problem))
            .collect()
    }

    /// Returns once the port is free.
    fn close(&mut self, door: ListenerKind) {
        if let Some(Open { task, .. }) = self.open.remove(&door) {
            task.abort();
            _ = self.runtime.block_on(task);
        }
    }

    fn listen(&mut self, door: ListenerKind, address: SocketAddr) {
        let (_within, api) = (self.runtime.enter(), self.api.clone());
        let mut bound = bind(door, address);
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
                bound = bind(door, address);
            };
            shared.lock().unwrap_or_else(PoisonError::into_inner).take();
            serve(api, door, listener).await;
        });
        self.open.insert(
            door,
            Open {
                address,
                problem,
                task,
            },
        );
    }
}

fn bind(door: ListenerKind, address: SocketAddr) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let what = if door == ListenerKind::Metrics {
        "metrics"
    } else {
        "the API"
    };
    tracing::info!("serving {what} on https://{}", listener.local_addr()?);
    TcpListener::from_std(listener)
}

fn cannot_listen(address: SocketAddr, error: &io::Error) -> Problem {
    let remedy = match error.raw_os_error().map(nix::errno::Errno::from_raw) {
        Some(nix::errno::Errno::EAFNOSUPPORT) => {
            "the unit has no network until you run: install -Dm 644 -t /etc/systemd/system/vgpuctl.service.d \
             /usr/share/vgpuctl/network.conf && systemctl daemon-reload && systemctl restart vgpuctl"
        }
        Some(nix::errno::Errno::EACCES) => "use a port from 1024 up",
        _ => "check the address in `[api]`; the daemon keeps trying it",
    };
    Problem::failed(
        ProblemCode::ApiFailed,
        format!("cannot listen on {address}: {error}"),
        remedy,
    )
}

async fn serve(api: Arc<HttpApi>, door: ListenerKind, listener: TcpListener) {
    // Its connections end with it.
    let (router, quota, mut connections) = (
        api.router(door),
        ConnectionQuota::new(),
        tokio::task::JoinSet::new(),
    );
    let refusals = BusyResponder::new();
    loop {
        let Some((stream, from)) = accepted(listener.accept().await).await else {
            continue;
        };
        while connections.try_join_next().is_some() {}
        let Some(acceptor) = api.policy().tls.clone() else {
            continue;
        };
        let Some(seat) = quota.seat(from.ip()) else {
            refusals.refuse(acceptor.accept(stream));
            continue;
        };
        _ = stream.set_nodelay(true);
        let router = router.clone();
        connections.spawn(async move {
            if let Ok(Ok(stream)) = tokio::time::timeout(PATIENCE, acceptor.accept(stream)).await {
                let own = stream
                    .get_ref()
                    .1
                    .peer_certificates()
                    .and_then(<[_]>::first);
                let peer = Peer::Remote(own.map(tls::names_in).unwrap_or_default());
                converse(stream, router, peer, false).await;
            }
            drop(seat);
        });
    }
}
