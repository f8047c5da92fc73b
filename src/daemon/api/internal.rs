//! The routes for the command line alone. They are on the socket only, and no part of the public interface.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Api;
use super::access::Caller;
use super::failure::Body;
use crate::daemon::engine::{Action, Client};
use crate::history::Cause;
use crate::model::PciAddress;
use crate::reconcile::{Event, Report};

pub const APPLY_ROUTE: &str = "/internal/v1/apply";
pub const RECHECK_ROUTE: &str = "/internal/v1/recheck";

#[derive(Default, Serialize, Deserialize)]
pub struct ApplyRequest {
    pub gpus: Vec<PciAddress>,
    pub ignore_stopped_guests: bool,
    /// What the caller's `--config` comes to, if it gave one.
    pub config_files: Option<uuid::Uuid>,
}

/// One line of the reply: any number of events, and then the report.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Event(Event),
    Report(Report),
}

pub async fn apply(
    State(api): State<Arc<Api>>,
    Extension(Caller(who)): Extension<Caller>,
    Body(request): Body<ApplyRequest>,
) -> axum::body::Body {
    relay(&api, |client| Action::Apply(request, Cause::of(&who, "apply"), Some(client)))
}

pub async fn recheck(State(api): State<Arc<Api>>) -> axum::body::Body {
    relay(&api, Action::Recheck)
}

fn relay(api: &Api, action: impl FnOnce(Client) -> Action) -> axum::body::Body {
    let (client, messages) = tokio::sync::mpsc::unbounded_channel();
    _ = api.actions.send(action(client));
    let line =
        |message: Message| Ok::<_, Infallible>(serde_json::to_string(&message).unwrap_or_default() + "\n");
    axum::body::Body::from_stream(UnboundedReceiverStream::new(messages).map(line))
}
