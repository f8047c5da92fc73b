//! HTTP, on the daemon's unix socket and on the TCP listeners that `[api]` asks for.

mod access;
mod committer;
mod connection;
mod failure;
mod idempotency;
mod internal;
mod jobs;
mod listeners;
mod names;
mod openapi;
mod partitions;
mod pools;
mod reads;
mod requests;
mod shares;
mod socket;
mod templates;
mod tls;
mod turn;

use std::sync::{Arc, mpsc};

use axum::Router;
use axum::routing::{get, post};
use tokio::sync::watch;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use failure::{BUSY, ErrorResponse};
pub use idempotency::IDEMPOTENCY_KEY;
pub use internal::{APPLY_ROUTE, ApplyRequest, Message, RECHECK_ROUTE};
pub use listeners::Listeners;
pub use reads::History;
pub use socket::{SOCKET, bind, serve, socket_path};
pub use templates::{PLAIN_ERRORS, TEMPLATES_ROUTE};

use super::board::Board;
use super::engine::Action;
use crate::config::Source;
use crate::host::Root;
use crate::pool::Desk;
use access::Policy;
use committer::Committer;
use failure::Failure;
use turn::off_thread;

/// What every request is answered from.
pub struct Api {
    root: Root,
    desk: Arc<Desk>,
    committer: Committer,
    source: Source,
    board: Arc<Board>,
    actions: mpsc::Sender<Action>,
    policy: watch::Sender<Arc<Policy>>,
}

impl Api {
    pub fn new(
        desk: Arc<Desk>,
        source: Source,
        board: Arc<Board>,
        actions: mpsc::Sender<Action>,
    ) -> std::io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            committer: Committer::start(desk.clone(), actions.clone())?,
            root: desk.host.root.clone(),
            desk,
            source,
            board,
            actions,
            policy: watch::Sender::default(),
        }))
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
            .layer(axum::middleware::from_fn(templates::envelop_errors))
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
        .routes(routes!(pools::list))
        .routes(routes!(pools::devices))
        .routes(routes!(pools::unquarantine))
        .routes(routes!(partitions::list, partitions::create))
        .routes(routes!(partitions::fetch, partitions::remove))
        .routes(routes!(partitions::reset))
        .routes(routes!(partitions::config))
        .routes(routes!(partitions::status))
        .routes(routes!(requests::list, requests::create))
        .routes(routes!(requests::fetch, requests::change))
        .routes(routes!(requests::release))
        .routes(routes!(templates::fetch, templates::create, templates::update, templates::delete))
        .routes(routes!(templates::list))
        .routes(routes!(shares::list, shares::create))
        .routes(routes!(shares::fetch, shares::remove))
        .routes(routes!(shares::renew))
        .routes(routes!(openapi::serve))
}
