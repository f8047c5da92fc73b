//! HTTP, on the daemon's unix socket and on the TCP listeners that `[api]` asks for.

mod access;
mod cluster;
pub(crate) mod connection;
pub(crate) mod error;
pub(crate) mod extract;
mod forward;
mod gpus;
pub(crate) mod idempotency;
mod internal;
mod listeners;
mod lookups;
mod openapi;
mod pools;
mod reads;
mod requests;
mod share_settings;
mod shares;
mod socket;
mod tls;
mod usage;
pub(crate) mod values;

use std::sync::Arc;

use access::AccessPolicy;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state, map_request};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use error::HttpError;
use tokio::sync::watch;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use vgpuctl_agent::service::Service;
use vgpuctl_api::client::{APPLY_ROUTE, RECHECK_ROUTE, XGPU_TREE_ROUTE};
use vgpuctl_cluster::ClusterService;

use crate::compat::{azure, egs, vipu};
use crate::daemon::documents::ApiDocumentCache;

pub use forward::{ANSWER_HEADERS, host_call_handler};
pub use listeners::TcpListeners;
pub use socket::{bind, serve};

/// The state that every HTTP handler answers from.
pub struct HttpServerState {
    pub service: Arc<Service>,
    pub cluster: ClusterService,
    documents: Arc<ApiDocumentCache>,
    policy: watch::Sender<Arc<AccessPolicy>>,
}

/// The extractor through which a handler gets the `HttpServerState`.
pub type HttpStateExtractor = State<Arc<HttpServerState>>;
/// A handler's JSON answer, or its error.
pub type HttpJsonResult<T> = Result<Json<T>, HttpError>;

/// Answers with 201, and the route of what was created.
pub fn created(location: String, body: impl IntoResponse) -> Response {
    (StatusCode::CREATED, [(header::LOCATION, location)], body).into_response()
}

impl HttpServerState {
    pub fn new(service: Service, documents: Arc<ApiDocumentCache>) -> Arc<Self> {
        let service = Arc::new(service);
        Arc::new(Self {
            cluster: ClusterService::new(service.clone()),
            service,
            documents,
            policy: watch::Sender::default(),
        })
    }

    fn policy(&self) -> Arc<AccessPolicy> {
        self.policy.borrow().clone()
    }

    fn router(self: &Arc<Self>, listener_kind: ListenerKind) -> Router {
        let public = || Router::from(public_routes()).merge(vipu::grpc::routes(self));
        let mut routes = match listener_kind {
            ListenerKind::Metrics => Router::new().route("/metrics", get(reads::metrics)),
            ListenerKind::Tcp => public(),
            ListenerKind::Socket => public()
                .route(APPLY_ROUTE, post(internal::apply))
                .route(RECHECK_ROUTE, post(internal::recheck))
                .route(XGPU_TREE_ROUTE, get(internal::xgpu_tree)),
        };
        routes = routes
            .fallback(async || HttpError::no_route())
            .method_not_allowed_fallback(async || HttpError::wrong_method());
        if listener_kind != ListenerKind::Metrics {
            routes = routes.layer(from_fn_with_state(self.clone(), forward::forward));
        }
        let routes = routes.layer(from_fn_with_state(self.clone(), access::authorize));
        // A layer runs after the routing of its own router, so the one that rewrites paths needs a router around that.
        let api =
            with_foreign_errors(Router::new().fallback_service(routes.with_state(self.clone())))
                .layer(map_request(azure::arm::normalize_case));
        if listener_kind == ListenerKind::Tcp {
            crate::console::with_page(api)
        } else {
            api
        }
    }
}

/// Gives each error the shape that the caller of its route expects.
fn with_foreign_errors(router: Router) -> Router {
    router
        .layer(from_fn(egs::envelope::envelop_errors))
        .layer(from_fn(azure::arm::reshape_errors))
        .layer(from_fn(vipu::grpc::reshape_errors))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ListenerKind {
    Socket,
    Tcp,
    Metrics,
}

fn public_routes() -> OpenApiRouter<Arc<HttpServerState>> {
    OpenApiRouter::new()
        .routes(routes!(reads::gpus))
        .routes(routes!(reads::gpu))
        .routes(routes!(gpus::map))
        .routes(routes!(gpus::cordon))
        .routes(routes!(gpus::uncordon))
        .routes(routes!(gpus::drain))
        .routes(routes!(usage::usage))
        .routes(routes!(reads::status))
        .routes(routes!(reads::plan))
        .routes(routes!(reads::inventory))
        .routes(routes!(reads::history))
        .routes(routes!(reads::metrics))
        .routes(routes!(azure::routes::list))
        .routes(routes!(azure::routes::fetch))
        .routes(routes!(
            azure::routes::create_partition,
            azure::routes::last_create_partition
        ))
        .routes(routes!(
            azure::routes::switch_mode,
            azure::routes::last_switch_mode
        ))
        .routes(routes!(cluster::status))
        .routes(routes!(cluster::fleet))
        .routes(routes!(cluster::caller))
        .routes(routes!(azure::arm_routes::list_gpus))
        .routes(routes!(azure::arm_routes::fetch_gpu))
        .routes(routes!(
            azure::arm_routes::submit_job,
            azure::arm_routes::fetch_job
        ))
        .routes(routes!(azure::arm_routes::cancel_job))
        .routes(routes!(pools::list))
        .routes(routes!(pools::devices))
        .routes(routes!(pools::unquarantine))
        .routes(routes!(vipu::routes::list, vipu::routes::create))
        .routes(routes!(vipu::routes::fetch, vipu::routes::remove))
        .routes(routes!(vipu::routes::reset))
        .routes(routes!(vipu::routes::config))
        .routes(routes!(vipu::routes::status))
        .routes(routes!(requests::list, requests::create))
        .routes(routes!(requests::fetch, requests::change))
        .routes(routes!(requests::preview))
        .routes(routes!(requests::extend))
        .routes(routes!(requests::release))
        .routes(routes!(
            egs::routes::fetch,
            egs::routes::create,
            egs::routes::update,
            egs::routes::delete
        ))
        .routes(routes!(egs::routes::list))
        .routes(routes!(shares::list, shares::create))
        .routes(routes!(shares::fetch, shares::update, shares::remove))
        .routes(routes!(share_settings::fetch, share_settings::change))
        .routes(routes!(shares::renew))
        .routes(routes!(openapi::serve))
}
