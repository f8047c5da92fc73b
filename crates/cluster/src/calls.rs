//! Carries a call to the leader or to another host, and its answer back, as a `GpuCall`. So the hosts need no
//! connection to one another.
//!
//! The recipient marks a change as taken before it makes it. So a caller that has deleted its call untaken knows that
//! nothing was changed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;
use vgpuctl_agent::pool::{AuthenticatedUser, ResourceOwner};
use vgpuctl_agent::service::ServiceError;
use vgpuctl_core::model::{HostName, Problem, ProblemCode};

use crate::member::ClusterMember;
use crate::objects::{ObjectKind, ObjectVersion};
use crate::store::{ClusterStore, ObjectFilter, StoreError, StoredObject};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// A call whose caller has died is deleted after one or two of these periods.
const SWEEP_PERIOD: Duration = Duration::from_secs(30);
/// No host's name has an underscore.
pub const LEADER: &str = "the_leader";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallState {
    Read(Value),
    Change(Value),
    /// A `spec` must be an object, which a variant without braces is not.
    Taken {},
    Answered(Result<Value, ServiceError>),
}

/// An HTTP request for another host's public routes.
#[derive(Serialize, Deserialize)]
pub struct HostCall {
    pub caller: ResourceOwner,
    pub from: HostName,
    pub method: String,
    pub path_and_query: String,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl HostCall {
    pub fn read(user: &AuthenticatedUser, from: HostName, path_and_query: String) -> Self {
        Self {
            caller: user.owner.in_cluster(),
            from,
            method: "GET".to_owned(),
            path_and_query,
            headers: Vec::new(),
            body: String::new(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct HostCallAnswer {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

fn unreadable(error: serde_json::Error) -> ServiceError {
    let message = format!("a call between two hosts cannot be read: {error}");
    Problem::failed(
        ProblemCode::ClusterUnavailable,
        message,
        "run the same version of vgpuctl on both",
    )
    .into()
}

fn not_taken(recipient: &str) -> ServiceError {
    if recipient == LEADER {
        return ServiceError::busy("its cluster has no leader just now");
    }
    let message = format!("the host {recipient} does not answer, and has changed nothing");
    Problem::failed(
        ProblemCode::ClusterUnavailable,
        message,
        "see `vgpuctl cluster status`",
    )
    .into()
}

fn outcome_unknown() -> ServiceError {
    let message = "the cluster has given no answer, and may have made the change";
    Problem::failed(
        ProblemCode::DaemonFailed,
        message,
        "look, or repeat the call under its idempotency key",
    )
    .into()
}

/// Makes a call for a user, within their budget. Administrators have no limit.
pub async fn call<Answer: DeserializeOwned>(
    member: &ClusterMember,
    user: &AuthenticatedUser,
    recipient: &str,
    is_read: bool,
    body: &impl Serialize,
) -> Result<Answer, ServiceError> {
    let user_id = user.owner.cluster_id();
    if user.owner.in_cluster().uid().is_some() {
        let message = format!(
            "{} has no name, and a number means another user on another host",
            user.owner.name
        );
        return Err(ServiceError::refusal(Problem::failed(
            ProblemCode::Forbidden,
            message,
            "ask as a user who has an account",
        )));
    }
    let charge = |value: &Value| {
        if user.is_administrator {
            return Ok(());
        }
        member
            .call_budgets
            .charge(&user_id, value.to_string().len(), Instant::now())
    };
    let body = serde_json::to_value(body).map_err(unreadable)?;
    charge(&body).map_err(ServiceError::refusal)?;
    let answer = exchange(&member.store, recipient, is_read, body).await?;
    // An answer that has come is given, and the next call is refused.
    _ = charge(&answer);
    serde_json::from_value(answer).map_err(unreadable)
}

async fn exchange(
    store: &ClusterStore,
    recipient: &str,
    is_read: bool,
    body: Value,
) -> Result<Value, ServiceError> {
    let state = if is_read {
        CallState::Read(body)
    } else {
        CallState::Change(body)
    };
    let name = Uuid::new_v4().to_string();
    let sent = store
        .put_for(Some(recipient), ObjectKind::GpuCall, &name, None, &state)
        .await
        .map_err(|error| {
            if is_read {
                error.into()
            } else {
                error.of_change()
            }
        })?;
    let await_answer = async {
        let changes = store
            .watch(ObjectKind::GpuCall, ObjectFilter::Named(&name), sent)
            .await;
        let mut changes = Box::pin(changes.ok()?);
        loop {
            let change: StoredObject<CallState> = changes.next().await?.ok()?;
            if let CallState::Answered(answer) = change.value? {
                return Some((change.version, answer));
            }
        }
    };
    let Ok(Some((version, answer))) = tokio::time::timeout(ANSWER_TIMEOUT, await_answer).await
    else {
        let is_withdrawn = store.delete(ObjectKind::GpuCall, &name, sent).await.is_ok();
        return Err(if is_read || is_withdrawn {
            not_taken(recipient)
        } else {
            outcome_unknown()
        });
    };
    let store = store.clone();
    tokio::spawn(async move { store.delete(ObjectKind::GpuCall, &name, version).await });
    answer
}

/// Answers one call, unless it has been taken or withdrawn.
async fn answer<Body: DeserializeOwned, Answer: Serialize>(
    store: &ClusterStore,
    recipient: &str,
    call: StoredObject<CallState>,
    respond: impl AsyncFnOnce(Body) -> Result<Answer, ServiceError>,
) -> Result<(), StoreError> {
    let put = async |base: ObjectVersion, state: CallState| {
        store
            .put_for(
                Some(recipient),
                ObjectKind::GpuCall,
                &call.name,
                Some(base),
                &state,
            )
            .await
    };
    let (body, version) = match call.value {
        Some(CallState::Read(body)) => (body, call.version),
        Some(CallState::Change(body)) => (body, put(call.version, CallState::Taken {}).await?),
        Some(CallState::Taken {} | CallState::Answered(_)) | None => return Ok(()),
    };
    let answer = match serde_json::from_value(body) {
        Ok(body) => respond(body)
            .await
            .and_then(|answer| serde_json::to_value(answer).map_err(unreadable)),
        Err(error) => Err(unreadable(error)),
    };
    match put(version, CallState::Answered(answer)).await {
        Err(error @ StoreError::TooLarge) => put(version, CallState::Answered(Err(error.into())))
            .await
            .map(drop),
        other => other.map(drop),
    }
}

/// Answers a recipient's calls side by side, until the watch breaks.
pub async fn serve<Body: DeserializeOwned, Answer: Serialize>(
    store: &ClusterStore,
    recipient: &str,
    respond: impl AsyncFn(Body) -> Result<Answer, ServiceError>,
) -> StoreError {
    const MAX_CALLS_AT_ONCE: usize = 64;
    let (sender, mut calls) = tokio::sync::mpsc::unbounded_channel();
    let receive = store.follow(ObjectKind::GpuCall, ObjectFilter::For(recipient), |call| {
        _ = sender.send(call)
    });
    let calls = futures_util::stream::poll_fn(|context| calls.poll_recv(context));
    let answer_all = calls.for_each_concurrent(MAX_CALLS_AT_ONCE, async |call| {
        _ = answer(store, recipient, call, &respond).await;
    });
    tokio::select! {
        error = receive => error,
        () = answer_all => StoreError::Conflict,
    }
}

/// Keeps deleting the calls that nobody has touched for a while.
pub async fn sweep(store: &ClusterStore) -> StoreError {
    let mut seen = BTreeSet::new();
    loop {
        tokio::time::sleep(SWEEP_PERIOD).await;
        let Ok(listing) = store
            .list::<IgnoredAny>(ObjectKind::GpuCall, ObjectFilter::All)
            .await
        else {
            continue;
        };
        let current: BTreeSet<_> = listing
            .objects
            .into_iter()
            .map(|call| (call.name, call.version))
            .collect();
        for (name, version) in current.intersection(&seen) {
            _ = store.delete(ObjectKind::GpuCall, name, *version).await;
        }
        seen = current;
    }
}
