//! The one shape of every error that the API answers with.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use vgpuctl_agent::service::{ServiceError, ServiceErrorKind};
use vgpuctl_api::error::{ErrorDetails, ErrorResponse};
use vgpuctl_core::model::{Problem, ProblemCode};

pub(super) const SEE_OPENAPI: &str = "/v1/openapi.json describes every request";

/// An error response: its status, and at least one problem.
#[derive(Clone)]
pub struct HttpError(pub StatusCode, pub Vec<Problem>);

impl HttpError {
    pub fn invalid(
        status: StatusCode,
        code: ProblemCode,
        message: impl Into<String>,
        remedy: &str,
    ) -> Self {
        Self(status, vec![Problem::invalid(code, message, remedy)])
    }

    pub fn bad_request(cause: impl std::fmt::Display) -> Self {
        let cause: String = cause.to_string().chars().take(512).collect();
        Self::invalid(
            StatusCode::BAD_REQUEST,
            ProblemCode::BadRequest,
            cause,
            SEE_OPENAPI,
        )
    }

    pub fn not_found(what: &str, remedy: &str) -> Self {
        Self::invalid(
            StatusCode::NOT_FOUND,
            ProblemCode::NotFound,
            format!("there is no {what}"),
            remedy,
        )
    }

    pub fn no_route() -> Self {
        Self::not_found("such route on this listener", SEE_OPENAPI)
    }

    pub fn wrong_method() -> Self {
        Self::invalid(
            StatusCode::METHOD_NOT_ALLOWED,
            ProblemCode::BadMethod,
            "this route has no such method",
            SEE_OPENAPI,
        )
    }
}

impl From<ServiceError> for HttpError {
    fn from(error: ServiceError) -> Self {
        let status = match error.kind {
            ServiceErrorKind::NotFound => StatusCode::NOT_FOUND,
            ServiceErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ServiceErrorKind::TooMany => StatusCode::TOO_MANY_REQUESTS,
            ServiceErrorKind::Conflict => StatusCode::CONFLICT,
            ServiceErrorKind::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
            ServiceErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.problems)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let body = ErrorDetails::of(self.1.clone()).map(|error| ErrorResponse { error });
        let mut response = (self.0, Json(body)).into_response();
        let is_busy = self
            .1
            .iter()
            .any(|problem| problem.code == ProblemCode::Busy);
        let headers = match self.0 {
            StatusCode::UNAUTHORIZED => {
                vec![
                    (header::WWW_AUTHENTICATE, "Bearer"),
                    (header::CONNECTION, "close"),
                ]
            }
            // A new connection has its caller looked up anew.
            _ if is_busy => {
                vec![(header::RETRY_AFTER, "2"), (header::CONNECTION, "close")]
            }
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                vec![(header::RETRY_AFTER, "2")]
            }
            _ => Vec::new(),
        };
        for (name, value) in headers {
            response
                .headers_mut()
                .insert(name, HeaderValue::from_static(value));
        }
        response.extensions_mut().insert(self);
        response
    }
}
