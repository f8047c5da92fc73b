//! Reads, writes and watches the cluster's objects in the Kubernetes API. Every write names the version that it replaces.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures_util::{AsyncBufReadExt, Stream, StreamExt};
use http::{Method, StatusCode, header};
use jiff::Timestamp;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use vgpuctl_agent::service::ServiceError;
use vgpuctl_core::model::{ClusterName, Problem, ProblemCode};
use vgpuctl_kubeconfig::open_client;

use crate::objects::HostReport;
use crate::objects::{MAX_OBJECT_BYTES, ObjectKind, ObjectVersion, Versioned};
use crate::summary::HostSummary;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// The server sends a watch a bookmark each minute, so a connection that is quiet for this long is broken.
const READ_TIMEOUT: Duration = Duration::from_secs(150);
const WATCH_SECONDS: u32 = 365 * 86_400;
/// A call has this label, whose value says who is to answer it.
const RECIPIENT_LABEL: &str = "vgpuctl.io/to";
const SUMMARY_ANNOTATION: &str = "vgpuctl.io/summary";
const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Clone, Debug, PartialEq)]
pub enum StoreError {
    /// The object is not at the version that was named, so nothing was written.
    Conflict,
    TooLarge,
    /// The store has answered, and has done nothing.
    Refused(String),
    /// A write may still take effect.
    Unanswered(String),
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        let (cause, remedy) = match error {
            StoreError::Conflict => {
                return Self::failed(
                    ProblemCode::Busy,
                    "another change came first, so this one was not made",
                    "try again",
                );
            }
            StoreError::TooLarge => (
                format!("takes no object of over {MAX_OBJECT_BYTES} bytes"),
                "ask for less at a time",
            ),
            StoreError::Refused(cause) => (
                format!("refuses this host: {cause}"),
                "apply what `vgpuctl cluster manifests` prints for this host, and check its kubeconfig",
            ),
            StoreError::Unanswered(cause) => (
                format!("does not answer: {cause}"),
                "check the API server, and that the unit has the drop-in network.conf",
            ),
        };
        Self::failed(
            ProblemCode::ClusterUnavailable,
            format!("the cluster's store {cause}"),
            remedy,
        )
    }
}

impl StoreError {
    /// Makes the error of a change that a user has asked for. It says if the change may have been made.
    pub fn of_change(self) -> ServiceError {
        let may_have_been_made = matches!(self, Self::Unanswered(_));
        let mut problem = Problem::from(self);
        if may_have_been_made {
            problem
                .message
                .push_str(", and the change may have been made");
            problem
                .remedy
                .push_str("; then look, or repeat the call under its idempotency key");
        }
        problem.into()
    }
}

impl From<StoreError> for ServiceError {
    fn from(error: StoreError) -> Self {
        Problem::from(error).into()
    }
}

fn unanswered(error: impl std::error::Error) -> StoreError {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    StoreError::Unanswered(causes.last().map_or(error.to_string(), ToString::to_string))
}

/// Says which objects of a kind are meant.
#[derive(Clone, Copy)]
pub enum ObjectFilter<'a> {
    All,
    Named(&'a str),
    For(&'a str),
}

impl ObjectFilter<'_> {
    /// A name is a DNS label or a UUID, and so needs no escaping.
    fn query(self) -> String {
        match self {
            Self::All => String::new(),
            Self::Named(name) => format!("fieldSelector=metadata.name%3D{name}"),
            Self::For(recipient) => format!("labelSelector={RECIPIENT_LABEL}%3D{recipient}"),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ObjectMetadata {
    name: String,
    resource_version: String,
    managed_fields: Vec<ManagedFieldsEntry>,
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct ManagedFieldsEntry {
    time: Option<Timestamp>,
}

impl ObjectMetadata {
    fn version(&self) -> ObjectVersion {
        ObjectVersion(self.resource_version.parse().unwrap_or(0))
    }
}

#[derive(Deserialize)]
struct RawObject {
    #[serde(default)]
    metadata: ObjectMetadata,
    spec: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct RawList {
    metadata: ObjectMetadata,
    items: Vec<RawObject>,
}

#[derive(Deserialize)]
struct RawEvent {
    #[serde(rename = "type")]
    kind: String,
    object: RawObject,
}

pub struct StoredObject<T> {
    pub name: String,
    pub version: ObjectVersion,
    /// The store's own clock gave this time to the last write.
    pub written: Option<Timestamp>,
    /// There is none if the object has been deleted, or cannot be read.
    pub value: Option<T>,
    pub is_deleted: bool,
}

impl<T> StoredObject<T> {
    /// `now` is the store's own clock.
    pub fn age_at(&self, now: Option<Timestamp>) -> Duration {
        let age = now
            .zip(self.written)
            .map(|(now, written)| now.duration_since(written));
        age.and_then(|age| age.try_into().ok()).unwrap_or_default()
    }
}

impl RawList {
    fn parse<T: DeserializeOwned>(
        self,
        kind: ObjectKind,
        now: Option<Timestamp>,
    ) -> ObjectListing<T> {
        ObjectListing {
            objects: self
                .items
                .into_iter()
                .map(|object| object.parse(kind))
                .collect(),
            version: self.metadata.version(),
            now,
        }
    }
}

impl RawObject {
    fn parse<T: DeserializeOwned>(self, kind: ObjectKind) -> StoredObject<T> {
        let name = &self.metadata.name;
        let parse = |spec: Box<RawValue>| {
            let parsed = serde_json::from_str(spec.get());
            parsed
                .inspect_err(|error| {
                    tracing::warn!("the cluster's {kind} {name:?} cannot be read: {error}")
                })
                .ok()
        };
        StoredObject {
            is_deleted: self.spec.is_none(),
            value: self.spec.and_then(parse),
            version: self.metadata.version(),
            written: self
                .metadata
                .managed_fields
                .iter()
                .filter_map(|entry| entry.time)
                .max(),
            name: self.metadata.name,
        }
    }
}

pub struct ObjectListing<T> {
    pub objects: Vec<StoredObject<T>>,
    pub version: ObjectVersion,
    /// This is the store's own clock.
    pub now: Option<Timestamp>,
}

struct StoreReply {
    status: StatusCode,
    date: Option<Timestamp>,
    body: Vec<u8>,
}

impl StoreReply {
    fn json<T: DeserializeOwned>(&self) -> Result<T, StoreError> {
        let message = || {
            let status: serde_json::Value = serde_json::from_slice(&self.body).unwrap_or_default();
            status["message"]
                .as_str()
                .map_or(self.status.to_string(), |text| {
                    text.chars().take(512).collect()
                })
        };
        match self.status {
            StatusCode::CONFLICT => Err(StoreError::Conflict),
            status if status.is_success() => serde_json::from_slice(&self.body).map_err(unanswered),
            status if status.is_client_error() => Err(StoreError::Refused(message())),
            _ => Err(StoreError::Unanswered(message())),
        }
    }
}

pub fn namespace_of(cluster: &ClusterName) -> String {
    format!("vgpuctl-{cluster}")
}

#[derive(Clone)]
pub struct ClusterStore {
    client: kube::Client,
    namespace: String,
}

impl ClusterStore {
    /// Reads the kubeconfig, and makes no connection yet.
    pub async fn open(kubeconfig: &Path, cluster: &ClusterName) -> Result<Self, Problem> {
        let opened = open_client(Some(kubeconfig), |config| {
            config.connect_timeout = Some(CALL_TIMEOUT);
            config.read_timeout = Some(READ_TIMEOUT);
            config.default_retry = false;
        });
        let client = opened.await.map_err(|cause| {
            let message = format!(
                "{} is no kubeconfig that can be used: {cause}",
                kubeconfig.display()
            );
            Problem::failed(
                ProblemCode::ClusterUnavailable,
                message,
                "put this host's kubeconfig there; the daemon keeps trying it",
            )
        })?;
        Ok(Self {
            client,
            namespace: namespace_of(cluster),
        })
    }

    fn request(
        &self,
        method: Method,
        kind: ObjectKind,
        rest: &str,
        body: Vec<u8>,
    ) -> Result<http::Request<Vec<u8>>, StoreError> {
        let uri = format!(
            "/apis/{}/v1/namespaces/{}/{}{rest}",
            kind.group(),
            self.namespace,
            kind.plural()
        );
        let builder = http::Request::builder().method(method).uri(uri);
        builder
            .header(header::CONTENT_TYPE, "application/json")
            .body(body)
            .map_err(|error| StoreError::Refused(error.to_string()))
    }

    async fn send(
        &self,
        request: http::Request<Vec<u8>>,
        timeout: Duration,
    ) -> Result<StoreReply, StoreError> {
        let exchange = async {
            let (head, body) = self
                .client
                .send(request.map(Into::into))
                .await?
                .into_parts();
            let date = head.headers.get(header::DATE);
            let parser = jiff::fmt::rfc2822::DateTimeParser::new();
            Ok::<_, kube::Error>(StoreReply {
                status: head.status,
                date: date.and_then(|date| parser.parse_timestamp(date.as_bytes()).ok()),
                body: body.collect_bytes().await?.into(),
            })
        };
        tokio::time::timeout(timeout, exchange)
            .await
            .map_err(unanswered)?
            .map_err(unanswered)
    }

    pub async fn list<T: DeserializeOwned>(
        &self,
        kind: ObjectKind,
        filter: ObjectFilter<'_>,
    ) -> Result<ObjectListing<T>, StoreError> {
        let request = self.request(
            Method::GET,
            kind,
            &format!("?{}", filter.query()),
            Vec::new(),
        )?;
        let timeout = if matches!(filter, ObjectFilter::All) {
            LIST_TIMEOUT
        } else {
            CALL_TIMEOUT
        };
        let reply = self.send(request, timeout).await?;
        let list: RawList = reply.json()?;
        Ok(list.parse(kind, reply.date))
    }

    /// An object that cannot be read is an error here, so that nobody takes it for an absent one.
    pub async fn get<T: DeserializeOwned>(
        &self,
        kind: ObjectKind,
        name: &str,
    ) -> Result<Option<Versioned<T>>, StoreError> {
        let Some(object) = self
            .list(kind, ObjectFilter::Named(name))
            .await?
            .objects
            .pop()
        else {
            return Ok(None);
        };
        let value = object.value.ok_or_else(|| {
            StoreError::Refused(format!(
                "its {kind} {name} is of another version of vgpuctl"
            ))
        })?;
        Ok(Some(Versioned {
            version: object.version,
            value,
        }))
    }

    pub(crate) async fn list_summaries(&self) -> Result<ObjectListing<HostSummary>, StoreError> {
        let kind = ObjectKind::GpuHost;
        let mut request = self.request(Method::GET, kind, "", Vec::new())?;
        request.headers_mut().insert(
            header::ACCEPT,
            header::HeaderValue::from_static(ONLY_METADATA),
        );
        let reply = self.send(request, LIST_TIMEOUT).await?;
        let mut list: RawList = reply.json()?;
        for object in &mut list.items {
            let summary = object.metadata.annotations.remove(SUMMARY_ANNOTATION);
            object.spec = summary.and_then(|json| RawValue::from_string(json).ok());
        }
        Ok(list.parse(kind, reply.date))
    }

    /// Writes a host's report with its summary, as `put` would.
    pub async fn put_report(
        &self,
        name: &str,
        base: Option<ObjectVersion>,
        report: &HostReport,
    ) -> Result<ObjectVersion, StoreError> {
        let summary = HostSummary::of(report)
            .into_json()
            .map_err(|error| StoreError::Refused(error.to_string()))?;
        let metadata = json!({"annotations": {SUMMARY_ANNOTATION: summary}});
        self.put_with_metadata(metadata, ObjectKind::GpuHost, name, base, report)
            .await
    }

    /// Replaces the object that is at the `base` version, or with none creates it.
    pub async fn put(
        &self,
        kind: ObjectKind,
        name: &str,
        base: Option<ObjectVersion>,
        spec: &impl Serialize,
    ) -> Result<ObjectVersion, StoreError> {
        self.put_for(None, kind, name, base, spec).await
    }

    pub async fn put_for(
        &self,
        recipient: Option<&str>,
        kind: ObjectKind,
        name: &str,
        base: Option<ObjectVersion>,
        spec: &impl Serialize,
    ) -> Result<ObjectVersion, StoreError> {
        let metadata =
            json!({"labels": recipient.map(|recipient| json!({RECIPIENT_LABEL: recipient}))});
        self.put_with_metadata(metadata, kind, name, base, spec)
            .await
    }

    async fn put_with_metadata(
        &self,
        mut metadata: serde_json::Value,
        kind: ObjectKind,
        name: &str,
        base: Option<ObjectVersion>,
        spec: &impl Serialize,
    ) -> Result<ObjectVersion, StoreError> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct NewObject<'a, T> {
            api_version: String,
            kind: String,
            metadata: serde_json::Value,
            spec: &'a T,
        }
        metadata["name"] = json!(name);
        metadata["resourceVersion"] = json!(base.map(|version| version.0.to_string()));
        let object = NewObject {
            api_version: format!("{}/v1", kind.group()),
            kind: kind.to_string(),
            metadata,
            spec,
        };
        let body =
            serde_json::to_vec(&object).map_err(|error| StoreError::Refused(error.to_string()))?;
        if body.len() > MAX_OBJECT_BYTES {
            return Err(StoreError::TooLarge);
        }
        let request = match base {
            Some(_) => self.request(Method::PUT, kind, &format!("/{name}"), body)?,
            None => self.request(Method::POST, kind, "", body)?,
        };
        let reply = self.send(request, CALL_TIMEOUT).await?;
        if base.is_some() && reply.status == StatusCode::NOT_FOUND {
            return Err(StoreError::Conflict);
        }
        Ok(reply.json::<RawObject>()?.metadata.version())
    }

    pub async fn delete(
        &self,
        kind: ObjectKind,
        name: &str,
        base: ObjectVersion,
    ) -> Result<(), StoreError> {
        let options = json!({"preconditions": {"resourceVersion": base.0.to_string()}});
        let request = self.request(
            Method::DELETE,
            kind,
            &format!("/{name}"),
            options.to_string().into(),
        )?;
        let reply = self.send(request, CALL_TIMEOUT).await?;
        if reply.status == StatusCode::NOT_FOUND {
            return Err(StoreError::Conflict);
        }
        reply.json::<IgnoredAny>().map(drop)
    }

    /// Gives each change after a version. The stream ends only with an error. It is never resumed, since the store may
    /// have been restored meanwhile, and its versions with it.
    pub async fn watch<T: DeserializeOwned>(
        &self,
        kind: ObjectKind,
        filter: ObjectFilter<'_>,
        after: ObjectVersion,
    ) -> Result<impl Stream<Item = Result<StoredObject<T>, StoreError>> + use<T>, StoreError> {
        let query = format!(
            "?watch=true&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={}&{}",
            after.0,
            filter.query()
        );
        let opening =
            self.client
                .request_stream(self.request(Method::GET, kind, &query, Vec::new())?);
        let lines = tokio::time::timeout(CALL_TIMEOUT, opening)
            .await
            .map_err(unanswered)?
            .map_err(unanswered)?
            .lines();
        let ended = || StoreError::Unanswered("it has ended a watch".into());
        let parse = move |line: std::io::Result<String>| {
            let mut event: RawEvent =
                serde_json::from_str(&line.map_err(unanswered)?).map_err(unanswered)?;
            match &*event.kind {
                "BOOKMARK" => return Ok(None),
                "DELETED" => event.object.spec = None,
                "ADDED" | "MODIFIED" => {}
                _ => return Err(ended()),
            }
            Ok(Some(event.object.parse(kind)))
        };
        let changes = lines.filter_map(move |line| std::future::ready(parse(line).transpose()));
        Ok(changes.chain(futures_util::stream::iter([Err(ended())])))
    }

    /// Hands `receive` each object that there is, and then each change, until the watch breaks.
    pub async fn follow<T: DeserializeOwned>(
        &self,
        kind: ObjectKind,
        filter: ObjectFilter<'_>,
        mut receive: impl FnMut(StoredObject<T>),
    ) -> StoreError {
        match self.list(kind, filter).await {
            Ok(listing) => {
                listing.objects.into_iter().for_each(&mut receive);
                self.follow_after(kind, filter, listing.version, receive)
                    .await
            }
            Err(error) => error,
        }
    }

    pub async fn follow_after<T: DeserializeOwned>(
        &self,
        kind: ObjectKind,
        filter: ObjectFilter<'_>,
        after: ObjectVersion,
        mut receive: impl FnMut(StoredObject<T>),
    ) -> StoreError {
        let mut changes = match self.watch(kind, filter, after).await {
            Ok(changes) => Box::pin(changes),
            Err(error) => return error,
        };
        loop {
            match changes.next().await.unwrap_or(Err(StoreError::Conflict)) {
                Ok(object) => receive(object),
                Err(error) => return error,
            }
        }
    }
}
