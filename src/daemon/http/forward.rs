//! Has another host of the cluster answer a call, and answers such calls.
//!
//! The caller needs the right on both hosts. The second one goes by the name that the first one gives it.

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequest, Request, State};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use nix::unistd::User;
use vgpuctl_agent::pool::{AuthenticatedUser, ResourceOwner};
use vgpuctl_agent::service::ServiceError;
use vgpuctl_api::client::{IDEMPOTENCY_KEY, PLAIN_ERRORS};
use vgpuctl_api::cluster::HOST_HEADER;
use vgpuctl_cluster::calls::{HostCall, HostCallAnswer};
use vgpuctl_cluster::member::HostCallHandler;
use vgpuctl_cluster::objects::MAX_OBJECT_BYTES;
use vgpuctl_core::config::ApiRole;
use vgpuctl_core::model::{HostName, ProblemCode};

use super::access::ConnectionPeer;
use super::extract::RawBody;
use super::lookups::LOOKUP_TIMEOUT;
use super::{HttpError, HttpServerState, ListenerKind};
use crate::compat::vipu;

/// No other header leaves the host, and so no token does.
const CALL_HEADERS: [HeaderName; 2] = [
    HeaderName::from_static(IDEMPOTENCY_KEY),
    HeaderName::from_static(PLAIN_ERRORS),
];
/// These headers of an answer are passed on with it.
pub const ANSWER_HEADERS: [HeaderName; 4] = [
    header::CONTENT_TYPE,
    header::LOCATION,
    header::AGE,
    header::RETRY_AFTER,
];

fn copy_headers(headers: &HeaderMap, names: &[HeaderName]) -> Vec<(String, String)> {
    headers
        .iter()
        .filter(|(name, _)| names.contains(name))
        .map(|(name, value)| {
            (
                name.to_string(),
                String::from_utf8_lossy(value.as_bytes()).into(),
            )
        })
        .collect()
}

impl HttpServerState {
    /// Reads a route of another host.
    pub async fn read_from(
        &self,
        host: &HostName,
        user: &AuthenticatedUser,
        route: &str,
    ) -> Result<HostCallAnswer, HttpError> {
        let call = HostCall::read(user, self.cluster.own_name()?, route.to_owned());
        Ok(self.cluster.call_host(user, host, &call).await?)
    }
}

/// Sends a call on to the host that its header names.
pub async fn forward(
    State(api): State<Arc<HttpServerState>>,
    Extension(user): Extension<AuthenticatedUser>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let Some(value) = request.headers().get(HOST_HEADER) else {
        return Ok(next.run(request).await);
    };
    let host: HostName = String::from_utf8_lossy(value.as_bytes())
        .parse()
        .map_err(|cause| {
            HttpError::bad_request(format!("`{HOST_HEADER}` names no host: {cause}"))
        })?;
    api.service.host_snapshot().await?;
    let from = api.cluster.own_name()?;
    if host == from {
        return Ok(next.run(request).await);
    }
    if vipu::grpc::required_access(request.uri().path()).is_some() {
        return Err(HttpError::invalid(
            StatusCode::BAD_REQUEST,
            ProblemCode::Unsupported,
            "a gRPC call does not go on to another host",
            "call that host itself",
        ));
    }
    let method = request.method().to_string();
    let path_and_query = request
        .uri()
        .path_and_query()
        .map(ToString::to_string)
        .unwrap_or_default();
    let headers = copy_headers(request.headers(), &CALL_HEADERS);
    let body = if request.method() == Method::GET {
        Vec::new()
    } else {
        RawBody::from_request(request, &()).await?.0
    };
    let call = HostCall {
        caller: user.owner.in_cluster(),
        from,
        method,
        path_and_query,
        headers,
        body: String::from_utf8(body).map_err(HttpError::bad_request)?,
    };
    let answer = api.cluster.call_host(&user, &host, &call).await?;
    let mut response = Response::builder().status(answer.status);
    for (name, value) in answer.headers {
        response = response.header(name, value);
    }
    response
        .body(answer.body.into())
        .map_err(HttpError::bad_request)
}

/// Gives a caller the rights of this host's user or client of that name. One that has no such account is any local user.
async fn peer_for(
    api: &HttpServerState,
    caller: ResourceOwner,
) -> Result<ConnectionPeer, HttpError> {
    let policy = api.policy();
    let without_account = |owner: ResourceOwner, role: Option<ApiRole>| {
        let user = AuthenticatedUser {
            owner,
            accounts: Vec::new(),
            is_administrator: role == Some(ApiRole::Administrator),
        };
        ConnectionPeer::Forwarded(user, role)
    };
    if let Some(name) = caller.id.strip_prefix("client:") {
        let client = policy
            .settings
            .clients
            .iter()
            .find(|client| client.name == name);
        let client = client.ok_or_else(|| {
            ServiceError::forbidden(format!(
                "{name} is no client in `[api]` of the host that was named"
            ))
        })?;
        return Ok(without_account(caller.clone(), Some(client.role)));
    }
    let Some(name) = caller.id.strip_prefix("user:").map(str::to_owned) else {
        return Err(ServiceError::forbidden(format!(
            "{} has no name, and a number means another user on another host",
            caller.name
        ))
        .into());
    };
    let look_up = move || {
        User::from_name(&name)
            .map(|user| user.map(|user| ConnectionPeer::by_name(user.uid, user.gid, None)))
    };
    match tokio::time::timeout(LOOKUP_TIMEOUT, tokio::task::spawn_blocking(look_up)).await {
        Ok(Ok(Ok(Some(peer)))) => {
            let (mut user, role) = policy.identify_caller(&peer, &HeaderMap::new())?;
            user.owner.name = caller.name;
            Ok(ConnectionPeer::Forwarded(user, role))
        }
        Ok(Ok(Ok(None))) => Ok(without_account(
            caller,
            policy.settings.readers.is_none().then_some(ApiRole::Reader),
        )),
        _ => Err(ServiceError::busy("the user database has not said who is calling").into()),
    }
}

async fn respond(
    api: &HttpServerState,
    router: Router,
    call: HostCall,
) -> Result<Response, HttpError> {
    let mut request = Request::builder()
        .method(call.method.as_str())
        .uri(call.path_and_query)
        .extension(Arc::new(peer_for(api, call.caller).await?));
    for (name, value) in call.headers {
        if CALL_HEADERS.iter().any(|known| known.as_str() == name) {
            request = request.header(name, value);
        }
    }
    let request = request
        .body(Body::from(call.body))
        .map_err(HttpError::bad_request)?;
    let Ok(response) = TowerToHyperService::new(router).call(request).await;
    Ok(response)
}

async fn into_answer(response: Response) -> Option<HostCallAnswer> {
    let (head, body) = response.into_parts();
    Some(HostCallAnswer {
        status: head.status.as_u16(),
        headers: copy_headers(&head.headers, &ANSWER_HEADERS),
        body: String::from_utf8_lossy(&to_bytes(body, MAX_OBJECT_BYTES).await.ok()?).into(),
    })
}

/// Answers other hosts' calls from the routes that a TCP listener has.
pub fn host_call_handler(api: &Arc<HttpServerState>) -> HostCallHandler {
    let router = api.router(ListenerKind::Tcp);
    let api = api.clone();
    Arc::new(move |call| {
        let api = api.clone();
        let router = router.clone();
        Box::pin(
            async move { into_answer(respond(&api, router, call).await.into_response()).await },
        )
    })
}
