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
use vgpuctl_agent::service::{ErrorKind, ServiceError};
use vgpuctl_api::error::{Error, ErrorResponse};
use vgpuctl_core::model::{Code, Problem};

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_PATIENCE: Duration = Duration::from_secs(10);
const SEE_OPENAPI: &str = "/v1/openapi.json describes every request";

/// It has at least one problem.
#[derive(Clone)]
pub struct Failure(pub StatusCode, pub Vec<Problem>);

impl Failure {
    pub fn invalid(status: StatusCode, code: Code, message: impl Into<String>, remedy: &str) -> Self {
        Self(status, vec![Problem::invalid(code, message, remedy)])
    }

    pub fn bad_request(cause: impl std::fmt::Display) -> Self {
        let cause: String = cause.to_string().chars().take(512).collect();
        Self::invalid(StatusCode::BAD_REQUEST, Code::BadRequest, cause, SEE_OPENAPI)
    }

    pub fn not_found(what: &str, remedy: &str) -> Self {
        Self::invalid(StatusCode::NOT_FOUND, Code::NotFound, format!("there is no {what}"), remedy)
    }

    pub fn no_route() -> Self {
        Self::not_found("such route on this listener", SEE_OPENAPI)
    }

    pub fn wrong_method() -> Self {
        Self::invalid(
            StatusCode::METHOD_NOT_ALLOWED,
            Code::BadMethod,
            "this route has no such method",
            SEE_OPENAPI,
        )
    }
}

impl From<ServiceError> for Failure {
    fn from(error: ServiceError) -> Self {
        let status = match error.kind {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::TooMany => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.problems)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response =
            (self.0, Json(Error::of(self.1.clone()).map(|error| ErrorResponse { error }))).into_response();
        let headers = match self.0 {
            StatusCode::UNAUTHORIZED => {
                vec![(header::WWW_AUTHENTICATE, "Bearer"), (header::CONNECTION, "close")]
            }
            // A new connection has its caller looked up anew.
            _ if self.1.iter().any(|problem| problem.code == Code::Busy) => {
                vec![(header::RETRY_AFTER, "2"), (header::CONNECTION, "close")]
            }
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                vec![(header::RETRY_AFTER, "2")]
            }
            _ => Vec::new(),
        };
        response
            .headers_mut()
            .extend(headers.into_iter().map(|(name, value)| (name, HeaderValue::from_static(value))));
        response.extensions_mut().insert(self);
        response
    }
}

/// A JSON object, whatever the request calls its content.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Result<Self, Failure> {
        Raw::from_request(request, state).await?.parse().map(Self)
    }
}

/// A body that has been read, and no more.
pub struct Raw(pub Vec<u8>);

impl<S: Sync> FromRequest<S> for Raw {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let (mut chunks, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
        let read = async {
            while let Some(chunk) = chunks.next().await {
                bytes.extend(chunk.map_err(Failure::bad_request)?);
                if bytes.len() > MAX_BODY_BYTES {
                    let message = format!("the body is larger than {MAX_BODY_BYTES} bytes");
                    return Err(Failure::invalid(
                        StatusCode::PAYLOAD_TOO_LARGE,
                        Code::Limit,
                        message,
                        SEE_OPENAPI,
                    ));
                }
            }
            Ok(())
        };
        let late = |_| {
            Failure::invalid(
                StatusCode::REQUEST_TIMEOUT,
                Code::Limit,
                "the body came too slowly",
                "send it again",
            )
        };
        tokio::time::timeout(BODY_PATIENCE, read).await.map_err(late)?.map(|()| Self(bytes))
    }
}

impl Raw {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        let unreadable = |error| Failure::bad_request(format!("the body cannot be read: {error}"));
        let value: Value = serde_json::from_slice(&self.0).map_err(unreadable)?;
        // serde would take a list for a struct, field by field.
        if !value.is_object() || ["properties", "requirements"].iter().any(|key| value[key].is_array()) {
            return Err(Failure::bad_request("the body has a list or a plain value where an object belongs"));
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
        ObjectBuilder::new().schema_type(Type::Integer).minimum(Some(0)).maximum(Some(u32::MAX)).into()
    }
}

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = f64::deserialize(deserializer)?;
        let whole = Some(number as u32).filter(|whole| f64::from(*whole) == number);
        whole.map(Self).ok_or_else(|| serde::de::Error::custom(format!("{number} is not a count")))
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        axum::extract::Query::try_from_uri(&parts.uri)
            .map(|query| Self(query.0))
            .map_err(Failure::bad_request)
    }
}

/// The one parameter of a path.
pub struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|_| Failure::no_route())
    }
}

/// A query's `limit`.
pub fn limit(given: Option<u32>, most: u32) -> Result<u32, Failure> {
    let within = Some(given.unwrap_or(100)).filter(|limit| (1..=most).contains(limit));
    within.ok_or_else(|| Failure::bad_request(format!("`limit` is from 1 to {most}")))
}
