//! The envelope around each of EGS's replies, errors included.

use axum::Json;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use serde::Serialize;
use utoipa::ToSchema;
use vgpuctl_api::client::{Method, PLAIN_ERRORS, TEMPLATES_ROUTE};

use crate::daemon::http::error::HttpError;

const REFUSED: &str = "UPSTREAM_REQUEST_ERROR";

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = TemplateReply)]
pub struct EgsEnvelope<T> {
    status_code: u16,
    status: &'static str,
    message: &'static str,
    data: T,
}

pub fn success<T>(data: T) -> Json<EgsEnvelope<T>> {
    Json(EgsEnvelope {
        status_code: 200,
        status: "OK",
        message: "Success",
        data,
    })
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = TemplateRefusal)]
pub struct EgsErrorReply {
    status_code: u16,
    status: &'static str,
    message: &'static str,
    /// Always null.
    data: Option<String>,
    #[schema(inline)]
    error: TemplateErrorDetail,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Cause)]
struct TemplateErrorDetail {
    error_key: &'static str,
    message: &'static str,
    /// The cause and the remedy, and then a `Reason`.
    data: String,
}

/// Puts the errors of EGS's routes in its envelope. This layer is outside the access check, whose
/// refusals get the envelope too.
pub async fn envelop_errors(request: Request, next: Next) -> Response {
    let wants_envelope = request.uri().path().starts_with(TEMPLATES_ROUTE)
        && !request.headers().contains_key(PLAIN_ERRORS);
    let message = match *request.method() {
        Method::POST => "Error while creating a GPR Template",
        Method::PUT => "Error while updating GPR template",
        Method::DELETE => "Error while deleting GPR template",
        _ => "Error while getting GPR template",
    };
    let mut response = next.run(request).await;
    if !wants_envelope {
        return response;
    }
    let Some(HttpError(status, problems)) = response.extensions_mut().remove() else {
        return response;
    };
    let reason = match status {
        StatusCode::CONFLICT => "AlreadyExists".to_owned(),
        StatusCode::UNPROCESSABLE_ENTITY => "Invalid".to_owned(),
        other => other
            .canonical_reason()
            .unwrap_or_default()
            .replace(' ', ""),
    };
    let cause = problems
        .first()
        .map(|problem| format!("{problem} ({})", problem.remedy))
        .unwrap_or_default();
    let error = TemplateErrorDetail {
        error_key: REFUSED,
        message,
        data: format!("Error: {cause}; Reason: {reason}"),
    };
    let refusal = EgsErrorReply {
        status_code: status.as_u16(),
        status: REFUSED,
        message,
        data: None,
        error,
    };
    response.headers_mut().remove(header::CONTENT_LENGTH);
    response.map(|_| serde_json::to_vec(&refusal).unwrap_or_default().into())
}
