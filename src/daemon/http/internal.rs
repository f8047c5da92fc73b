//! The routes for the command line alone. They are on the socket only, and no part of the public interface.

use std::convert::Infallible;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::service::ReconcileMessage;
use vgpuctl_api::plan::{ApplyReplyLine, ApplyRequest};

use super::HttpStateExtractor;
use super::extract::JsonBody;

pub async fn apply(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    JsonBody(request): JsonBody<ApplyRequest>,
) -> Body {
    stream_messages(api.service.apply(&user, request))
}

pub async fn recheck(State(api): HttpStateExtractor) -> Body {
    stream_messages(api.service.recheck())
}

fn stream_messages(messages: tokio::sync::mpsc::UnboundedReceiver<ReconcileMessage>) -> Body {
    let line = |message: ReconcileMessage| {
        let line = match message {
            ReconcileMessage::Event(event) => ApplyReplyLine::Event(event),
            ReconcileMessage::Report(report) => ApplyReplyLine::Report((&report).into()),
        };
        Ok::<_, Infallible>(serde_json::to_string(&line).unwrap_or_default() + "\n")
    };
    Body::from_stream(UnboundedReceiverStream::new(messages).map(line))
}
