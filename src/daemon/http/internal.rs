//! The routes for the command line alone. They are on the socket only, and no part of the public interface.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use vgpuctl_agent::pool::User;
use vgpuctl_agent::service::RunMessage;
use vgpuctl_api::plan::{ApplyRequest, RunOutputLine};

use super::HttpApi;
use super::error::JsonBody;

pub async fn apply(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    JsonBody(request): JsonBody<ApplyRequest>,
) -> axum::body::Body {
    relay(api.service.apply(&user, request))
}

pub async fn recheck(State(api): State<Arc<HttpApi>>) -> axum::body::Body {
    relay(api.service.recheck())
}

fn relay(messages: tokio::sync::mpsc::UnboundedReceiver<RunMessage>) -> axum::body::Body {
    let line = |message: RunMessage| {
        let line = match message {
            RunMessage::Event(event) => RunOutputLine::Event(event),
            RunMessage::Report(report) => RunOutputLine::Report((&report).into()),
        };
        Ok::<_, Infallible>(serde_json::to_string(&line).unwrap_or_default() + "\n")
    };
    axum::body::Body::from_stream(UnboundedReceiverStream::new(messages).map(line))
}
