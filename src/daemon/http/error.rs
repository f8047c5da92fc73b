//! The one shape of every error, and the extractors that refuse in it.

use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_stream::StreamExt;
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};
use vgpuctl_agent::service::{ServiceError, ServiceErrorKind};
use vgpuctl_api::error::{ErrorBody, ErrorResponse};
use vgpuctl_core::model::{Problem, ProblemCode};

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_PATIENCE: Duration = Duration::from_secs(10);
const SEE_OPENAPI: &str = "/v1/openapi.json describes every request";

/// It has at least one problem.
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
        let mut response = (
            self.0,
            Json(ErrorBody::of(self.1.clone()).map(|error| ErrorResponse { error })),
        )
            .into_response();
        let headers = match self.0 {
            StatusCode::UNAUTHORIZED => {
                vec![
                    (header::WWW_AUTHENTICATE, "Bearer"),
                    (header::CONNECTION, "close"),
                ]
            }
            // A new connection has its caller looked up anew.
            _ if self
                .1
                .iter()
                .any(|problem| problem.code == ProblemCode::Busy) =>
            {
                vec![(header::RETRY_AFTER, "2"), (header::CONNECTION, "close")]
            }
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                vec![(header::RETRY_AFTER, "2")]
            }
            _ => Vec::new(),
        };
        response.headers_mut().extend(
            headers
                .into_iter()
                .map(|(name, value)| (name, HeaderValue::from_static(value))),
        );
        response.extensions_mut().insert(self);
        response
    }
}

/// A JSON object, whatever the request calls its content.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = HttpError;

    async fn from_request(request: Request, state: &S) -> Result<Self, HttpError> {
        RawBody::from_request(request, state)
            .await?
            .parse()
            .map(Self)
    }
}

/// A body that has been read, and no more.
pub struct RawBody(pub Vec<u8>);

impl<S: Sync> FromRequest<S> for RawBody {
    type Rejection = HttpError;

    async fn from_request(request: Request, _: &S) -> Result<Self, HttpError> {
        let (mut chunks, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
        let read = async {
            while let Some(chunk) = chunks.next().await {
                bytes.extend(chunk.map_err(HttpError::bad_request)?);
                if bytes.len() > MAX_BODY_BYTES {
                    let message = format!("the body is larger than {MAX_BODY_BYTES} bytes");
                    return Err(HttpError::invalid(
                        StatusCode::PAYLOAD_TOO_LARGE,
                        ProblemCode::Limit,
                        message,
                        SEE_OPENAPI,
                    ));
                }
            }
            Ok(())
        };
        let late = |_| {
            HttpError::invalid(
                StatusCode::REQUEST_TIMEOUT,
                ProblemCode::Limit,
                "the body came too slowly",
                "send it again",
            )
        };
        tokio::time::timeout(BODY_PATIENCE, read)
            .await
            .map_err(late)?
            .map(|()| Self(bytes))
    }
}

impl RawBody {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, HttpError> {
        let unreadable =
            |error| HttpError::bad_request(format!("the body cannot be read: {error}"));
        let value: Value = serde_json::from_slice(&self.0).map_err(unreadable)?;
        // serde would take a list for a struct, field by field.
        if !value.is_object()
            || ["properties", "requirements"]
                .iter()
                .any(|key| value[key].is_array())
        {
            return Err(HttpError::bad_request(
                "the body has a list or a plain value where an object belongs",
            ));
        }
        // From the text again, in which a key that is given twice still shows.
        serde_json::from_slice(&self.0).map_err(unreadable)
    }
}

/// To JSON, 4.0 is an integer.
#[derive(Clone, Copy)]
pub struct Whole(pub u32);

impl ToSchema for Whole {}

impl PartialSchema for Whole {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new()
            .schema_type(Type::Integer)
            .minimum(Some(0))
            .maximum(Some(u32::MAX))
            .into()
    }
}

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = f64::deserialize(deserializer)?;
        let whole = Some(number as u32).filter(|whole| f64::from(*whole) == number);
        whole
            .map(Self)
            .ok_or_else(|| serde::de::Error::custom(format!("{number} is not a count")))
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, HttpError> {
        axum::extract::Query::try_from_uri(&parts.uri)
            .map(|query| Self(query.0))
            .map_err(HttpError::bad_request)
    }
}

/// The one parameter of a path.
pub struct PathParameter(pub String);

impl<S: Send + Sync> FromRequestParts<S> for PathParameter {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, HttpError> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0))
            .map_err(|_| HttpError::no_route())
    }
}

/// A query's `limit`.
pub fn limit(given: Option<u32>, most: u32) -> Result<u32, HttpError> {
    let within = Some(given.unwrap_or(100)).filter(|limit| (1..=most).contains(limit));
    within.ok_or_else(|| HttpError::bad_request(format!("`limit` is from 1 to {most}")))
}
