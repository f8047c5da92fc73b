//! The `Idempotency-Key` header, which every route that creates something takes.

use axum::extract::{FromRequest, Request};
use serde_json::Value;
use utoipa::IntoParams;
use vgpuctl_agent::pool::{AuthenticatedUser, IdempotencyKey};
use vgpuctl_api::client::IDEMPOTENCY_KEY;
use vgpuctl_core::model::derived_uuid;

use super::HttpError;
use super::extract::RawBody;

const MAX_KEY_BYTES: usize = 255;

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes the header")]
pub struct IdempotencyKeyHeader {
    /// A call that is repeated under the same key creates nothing more, and gets the first one's result.
    #[param(
        rename = "Idempotency-Key",
        nullable = false,
        pattern = "^[!-~]{1,255}$"
    )]
    key: Option<String>,
}

/// A request's body, and its idempotency key if it has one.
pub struct BodyWithIdempotencyKey(pub RawBody, pub Option<IdempotencyKey>);

impl<S: Sync> FromRequest<S> for BodyWithIdempotencyKey {
    type Rejection = HttpError;

    async fn from_request(request: Request, state: &S) -> Result<Self, HttpError> {
        let mut values = request.headers().get_all(IDEMPOTENCY_KEY).iter();
        let value = values.next().map(|value| value.as_bytes().to_vec());
        let is_repeated = values.next().is_some();
        let owner = request
            .extensions()
            .get::<AuthenticatedUser>()
            .map(|user| user.owner.id.clone())
            .unwrap_or_default();
        let route = request.uri().path().to_owned();
        let body = RawBody::from_request(request, state).await?;
        let Some(value) = value else {
            return Ok(Self(body, None));
        };
        if is_repeated
            || !(1..=MAX_KEY_BYTES).contains(&value.len())
            || !value.iter().all(u8::is_ascii_graphic)
        {
            let cause = format!(
                "`Idempotency-Key` is not one word of 1 to {MAX_KEY_BYTES} ASCII characters"
            );
            return Err(HttpError::bad_request(cause));
        }
        // Two bodies that differ only in spacing or in the order of their keys are the same call.
        let mut fields: Value = body.parse()?;
        fields.sort_all_objects();
        let key = IdempotencyKey {
            id: derived_uuid(&format!("{} {owner}", String::from_utf8_lossy(&value))),
            call: derived_uuid(&format!("{route} {fields}")),
        };
        Ok(Self(body, Some(key)))
    }
}
