//! HTTP, on the daemon's unix socket and on the TCP listeners that `[api]` asks for.

mod access;
mod connection;
mod failure;
mod internal;
mod jobs;
mod listeners;
mod openapi;
mod reads;
mod socket;
mod tls;

use std::sync::{Arc, mpsc};

use axum::Router;
use axum::routing::{get, post};
use tokio::sync::watch;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use failure::ErrorResponse;
pub use internal::{APPLY_ROUTE, ApplyRequest, Message, RECHECK_ROUTE};
pub use listeners::Listeners;
pub use reads::History;
pub use socket::{SOCKET, bind, serve, socket_path};

use super::board::Board;
use super::engine::Action;
use crate::config::Source;
use crate::host::Root;
use access::Policy;
use failure::Failure;

/// What every request is answered from.
pub struct Api {
    root: Root,
    source: Source,
    board: Arc<Board>,
    actions: mpsc::Sender<Action>,
    policy: watch::Sender<Arc<Policy>>,
}

impl Api {
    pub fn new(root: Root, source: Source, board: Arc<Board>, actions: mpsc::Sender<Action>) -> Arc<Self> {
        Arc::new(Self { root, source, board, actions, policy: watch::Sender::default() })
    }

    fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    fn router(self: &Arc<Self>, door: Door) -> Router {
        let routes = match door {
            Door::Metrics => Router::new().route("/metrics", get(reads::metrics)),
            Door::Tcp => public_routes().into(),
            Door::Socket => Router::from(public_routes())
                .route(APPLY_ROUTE, post(internal::apply))
                .route(RECHECK_ROUTE, post(internal::recheck)),
        };
        routes
            .fallback(async || Failure::no_route())
            .method_not_allowed_fallback(async || Failure::wrong_method())
            .layer(axum::middleware::from_fn_with_state(self.clone(), access::guard))
            .with_state(self.clone())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Door {
    Socket,
    Tcp,
    Metrics,
}

fn public_routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new()
        .routes(routes!(reads::gpus))
        .routes(routes!(reads::gpu))
        .routes(routes!(reads::status))
        .routes(routes!(reads::plan))
        .routes(routes!(reads::inventory))
        .routes(routes!(reads::history))
        .routes(routes!(reads::metrics))
        .routes(routes!(jobs::list))
        .routes(routes!(jobs::fetch))
        .routes(routes!(jobs::create_partition, jobs::last_create_partition))
        .routes(routes!(jobs::switch_mode, jobs::last_switch_mode))
        .routes(routes!(openapi::serve))
}

/// Files and the database are read beside the thread that answers, which must never wait.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(Failure::too_slow()))
}
