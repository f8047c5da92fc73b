//! The routes for the command line alone. They are on the socket only, and no part of the public interface.

use std::convert::Infallible;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use vgpuctl_agent::pool::User;
use vgpuctl_agent::service::RunMessage;
use vgpuctl_api::plan::{ApplyRequest, RunOutputLine};

use super::ApiState;
use super::extract::JsonBody;

pub async fn apply(
    State(api): ApiState,
    Extension(user): Extension<User>,
    JsonBody(request): JsonBody<ApplyRequest>,
) -> Body {
    stream_messages(api.service.apply(&user, request))
}

pub async fn recheck(State(api): ApiState) -> Body {
    stream_messages(api.service.recheck())
}

fn stream_messages(messages: tokio::sync::mpsc::UnboundedReceiver<RunMessage>) -> Body {
    let line = |message: RunMessage| {
        let line = match message {
            RunMessage::Event(event) => RunOutputLine::Event(event),
            RunMessage::Report(report) => RunOutputLine::Report((&report).into()),
        };
        Ok::<_, Infallible>(serde_json::to_string(&line).unwrap_or_default() + "\n")
    };
    Body::from_stream(UnboundedReceiverStream::new(messages).map(line))
}
