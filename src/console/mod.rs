//! Serves the web console. Its source is in `console/`, and its built files are part of the program.
//!
//! The page calls only the public API. The TLS listener has that beside the page, and [`LoopbackConsole`] passes the
//! calls on to the daemon's socket.

mod loopback;
mod peer;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use vgpuctl_core::model::ProblemCode;

use crate::daemon::http::error::HttpError;

pub use loopback::LoopbackConsole;

/// Each file has its route, its type and its text.
const FILES: [(&str, &str, &str); 3] = [
    (
        "/",
        "text/html; charset=utf-8",
        include_str!("../../console/dist/index.html"),
    ),
    (
        "/console.js",
        "text/javascript; charset=utf-8",
        include_str!("../../console/dist/console.js"),
    ),
    (
        "/console.css",
        "text/css; charset=utf-8",
        include_str!("../../console/dist/console.css"),
    ),
];

const RESPONSE_HEADERS: [(HeaderName, &str); 6] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
    (
        HeaderName::from_static("cross-origin-opener-policy"),
        "same-origin",
    ),
    (
        HeaderName::from_static("cross-origin-resource-policy"),
        "same-origin",
    ),
];

/// Gives the host and the port that the caller has named. HTTP/2 has them in the URI.
fn authority(request: &Request) -> &str {
    let in_header = request
        .headers()
        .get(header::HOST)
        .and_then(|value| value.to_str().ok());
    in_header
        .or(request
            .uri()
            .authority()
            .map(|authority| authority.as_str()))
        .unwrap_or_default()
}

/// Says whether a browser has sent the request for a page of another origin. Other programs send neither header.
fn is_from_other_origin(request: &Request) -> bool {
    let headers = request.headers();
    if let Some(site) = headers.get("sec-fetch-site") {
        return site != "same-origin" && site != "none";
    }
    headers.get(header::ORIGIN).is_some_and(|origin| {
        let named = origin
            .to_str()
            .ok()
            .and_then(|origin| origin.split_once("://"));
        named.is_none_or(|(_, named)| !named.eq_ignore_ascii_case(authority(request)))
    })
}

/// A browser sends a client certificate with any page's calls, so those of other origins are refused.
async fn refuse_other_origins(request: Request, next: Next) -> Response {
    if is_from_other_origin(&request) {
        let message = "a page of another origin has sent this call";
        return HttpError::invalid(
            StatusCode::FORBIDDEN,
            ProblemCode::Forbidden,
            message,
            "use vgpuctl's own console",
        )
        .into_response();
    }
    next.run(request).await
}

async fn add_headers(request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    for (name, value) in RESPONSE_HEADERS {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Puts the console's files in front of an API. Anyone gets them, since they hold nothing of the host.
pub fn with_page(api: Router) -> Router {
    let mut router = Router::new();
    for (route, content_type, text) in FILES {
        router = router.route(
            route,
            get(async move || ([(header::CONTENT_TYPE, content_type)], text)),
        );
    }
    router
        .fallback_service(api.layer(from_fn(refuse_other_origins)))
        .layer(from_fn(add_headers))
}
