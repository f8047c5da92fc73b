//! The server of `vgpuctl console`. It runs as the user, so the daemon gives each call that user's rights.
//!
//! Any local user can reach the port, so connections of other users are refused. An SSH tunnel is open to the users
//! of its other end too. So the link also carries a code that is good for one exchange, and the page gets a token for
//! it. The token goes in a header, since a browser would send a cookie to every port of the host.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::extract::{FromRequest, Request, State};
use axum::http::{HeaderName, StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;
use uuid::Uuid;
use vgpuctl_agent::service::ServiceError;
use vgpuctl_api::client::{IDEMPOTENCY_KEY, TEMPLATES_ROUTE, socket_path};
use vgpuctl_api::cluster::HOST_HEADER;
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_core::paths::HostRoot;

use super::peer::TrustedUsers;
use super::{authority, with_page};
use crate::daemon::http::ANSWER_HEADERS;
use crate::daemon::http::connection::{RefusalResponder, back_off_on_error, serve_stranger};
use crate::daemon::http::error::HttpError;
use crate::daemon::http::extract::RawBody;

const SESSION_ROUTE: &str = "/console/session";
const MAX_CONNECTIONS: usize = 512;
const CALL_HEADERS: [HeaderName; 3] = [
    header::CONTENT_TYPE,
    HeaderName::from_static(IDEMPOTENCY_KEY),
    HeaderName::from_static(HOST_HEADER),
];

struct ConsoleSession {
    code: String,
    is_code_used: AtomicBool,
    token: String,
    daemon: reqwest::Client,
    /// The path of the daemon's socket may lead through this directory.
    _socket_dir: File,
}

pub struct LoopbackConsole {
    listener: TcpListener,
    address: SocketAddr,
    session: Arc<ConsoleSession>,
}

/// The result has 244 bits from the kernel's generator.
fn new_secret() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

fn cannot_serve(error: impl std::fmt::Display) -> Problem {
    let message = format!("the console cannot be served: {error}");
    Problem::failed(
        ProblemCode::ApiFailed,
        message,
        "choose another --port, or leave it out",
    )
}

impl LoopbackConsole {
    pub fn bind(root: &HostRoot, port: u16) -> Result<Self, Problem> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(cannot_serve)?;
        listener.set_nonblocking(true).map_err(cannot_serve)?;
        let (socket_dir, socket) = socket_path(root).map_err(cannot_serve)?;
        // The daemon looks a user's groups up once for each connection, and closes idle ones. So none is kept.
        let daemon = reqwest::Client::builder()
            .tls_certs_only([])
            .unix_socket(socket)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .pool_max_idle_per_host(0);
        let session = ConsoleSession {
            code: new_secret(),
            is_code_used: AtomicBool::new(false),
            token: new_secret(),
            daemon: daemon.build().map_err(cannot_serve)?,
            _socket_dir: socket_dir,
        };
        Ok(Self {
            address: listener.local_addr().map_err(cannot_serve)?,
            listener,
            session: Arc::new(session),
        })
    }

    /// A browser sends no fragment, so the code reaches no log.
    pub fn link(&self) -> String {
        format!("http://{}/#code={}", self.address, self.session.code)
    }

    /// Serves until the process is ended.
    pub fn serve(self) -> Result<(), Problem> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(cannot_serve)?;
        let api = Router::new()
            .route(SESSION_ROUTE, post(exchange_code))
            .fallback(pass_on)
            .with_state(self.session);
        let router = with_page(api).layer(from_fn(refuse_other_names));
        let trusted = TrustedUsers::of_this_process();
        let refusals = RefusalResponder::new();
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        runtime.block_on(async {
            let listener =
                tokio::net::TcpListener::from_std(self.listener).map_err(cannot_serve)?;
            loop {
                let permit = connections
                    .clone()
                    .acquire_owned()
                    .await
                    .map_err(cannot_serve)?;
                let Some((stream, peer)) = back_off_on_error(listener.accept().await).await else {
                    continue;
                };
                if trusted.include_peer(peer, self.address) {
                    let router = router.clone();
                    tokio::spawn(async move {
                        serve_stranger(stream, router).await;
                        drop(permit);
                    });
                } else {
                    refusals.refuse_with(std::future::ready(Ok(stream)), other_user());
                }
            }
        })
    }
}

fn other_user() -> HttpError {
    let message = "this console is another user's";
    let remedy = "run `vgpuctl console` as the user of the browser or of the SSH tunnel";
    HttpError::invalid(
        StatusCode::FORBIDDEN,
        ProblemCode::Forbidden,
        message,
        remedy,
    )
}

/// A page whose name has been pointed at loopback would otherwise be of the console's origin. A tunnel may change the
/// port.
async fn refuse_other_names(request: Request, next: Next) -> Response {
    let named = authority(&request).parse::<axum::http::uri::Authority>();
    if named.is_ok_and(|named| ["127.0.0.1", "localhost", "[::1]"].contains(&named.host())) {
        return next.run(request).await;
    }
    let message = "the console answers only under the names of loopback";
    HttpError::invalid(
        StatusCode::FORBIDDEN,
        ProblemCode::Forbidden,
        message,
        "use the link that it has printed",
    )
    .into_response()
}

fn has_secret(request: &Request, secret: &str) -> bool {
    let given = request.headers().get(header::AUTHORIZATION);
    let given = given.and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    given.is_some_and(|given| given.ct_eq(secret.as_bytes()).into())
}

fn unauthorized(message: &str) -> HttpError {
    let remedy = "run `vgpuctl console` again, and open its link";
    HttpError::invalid(
        StatusCode::UNAUTHORIZED,
        ProblemCode::Unauthorized,
        message,
        remedy,
    )
}

async fn exchange_code(
    State(session): State<Arc<ConsoleSession>>,
    request: Request,
) -> Result<Json<Value>, HttpError> {
    if !has_secret(&request, &session.code) {
        return Err(unauthorized("this link is not the console's"));
    }
    if session.is_code_used.swap(true, Ordering::SeqCst) {
        return Err(unauthorized("this link has been used"));
    }
    Ok(Json(json!({"token": session.token})))
}

/// Passes a call of the public API on to the daemon.
async fn pass_on(
    State(session): State<Arc<ConsoleSession>>,
    request: Request,
) -> Result<Response, HttpError> {
    if !has_secret(&request, &session.token) {
        return Err(unauthorized(
            "this browser has not opened the console's link",
        ));
    }
    let route = request
        .uri()
        .path_and_query()
        .map_or("/", |route| route.as_str());
    // The path is judged once its dot segments have been resolved.
    let url =
        reqwest::Url::parse(&format!("http://localhost{route}")).map_err(HttpError::bad_request)?;
    if !url.path().starts_with("/v1/") && !url.path().starts_with(TEMPLATES_ROUTE) {
        return Err(HttpError::no_route());
    }
    let mut call = session.daemon.request(request.method().clone(), url);
    for (name, value) in request
        .headers()
        .iter()
        .filter(|(name, _)| CALL_HEADERS.contains(name))
    {
        call = call.header(name, value);
    }
    let RawBody(body) = RawBody::from_request(request, &()).await?;
    let no_answer = |error: reqwest::Error| {
        let (code, message) = if error.is_connect() {
            (ProblemCode::DaemonAbsent, "the daemon is not running")
        } else {
            (ProblemCode::DaemonFailed, "the daemon gave no result")
        };
        HttpError::from(ServiceError::from(Problem::failed(
            code,
            message,
            "see `systemctl status vgpuctl`",
        )))
    };
    let answer = call.body(body).send().await.map_err(no_answer)?;
    let mut response = Response::builder().status(answer.status());
    for (name, value) in answer
        .headers()
        .iter()
        .filter(|(name, _)| ANSWER_HEADERS.contains(name))
    {
        response = response.header(name, value);
    }
    response
        .body(answer.bytes().await.map_err(no_answer)?.into())
        .map_err(HttpError::bad_request)
}
