//! Connects to the API server, and words its failures.

use std::path::Path;
use std::time::Duration;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client};
use vgpuctl_core::model::{KubernetesName, Problem, ProblemCode};
use vgpuctl_kubeconfig::open_client;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A watch ends after this time, and the connection counts as broken if it is quiet for longer.
pub const WATCH_SECONDS: u32 = 120;

pub const SLICES: ObjectKind = ObjectKind("resource.k8s.io", "ResourceSlice");
pub const CLAIMS: ObjectKind = ObjectKind("resource.k8s.io", "ResourceClaim");
pub const NODES: ObjectKind = ObjectKind("", "Node");
pub const PODS: ObjectKind = ObjectKind("", "Pod");
pub const KUBEVIRTS: ObjectKind = ObjectKind("kubevirt.io", "KubeVirt");

/// An API group, and a kind in its version 1.
#[derive(Clone, Copy)]
pub struct ObjectKind(&'static str, &'static str);

#[derive(Clone)]
pub struct ApiServer(Client);

pub fn unavailable(message: String, remedy: &str) -> Problem {
    Problem::failed(ProblemCode::KubernetesUnavailable, message, remedy)
}

impl ApiServer {
    /// Reads the kubeconfig, or without one the pod's service account. It makes no connection yet.
    pub async fn open(kubeconfig: Option<&Path>) -> Result<Self, Problem> {
        let opened = open_client(kubeconfig, |config| {
            config.connect_timeout = Some(CALL_TIMEOUT);
            config.read_timeout = Some(Duration::from_secs(WATCH_SECONDS.into()) + CALL_TIMEOUT);
        });
        opened.await.map(Self).map_err(|cause| {
            let source = kubeconfig.map_or("a pod's service account".into(), Path::to_string_lossy);
            unavailable(
                format!("Kubernetes cannot be reached through {source}: {cause}"),
                "set `kubeconfig` in `[kubernetes]` to a kubeconfig of this node's; the daemon keeps trying",
            )
        })
    }

    fn resource(ObjectKind(group, kind): ObjectKind) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind))
    }

    pub fn all(&self, kind: ObjectKind) -> Api<DynamicObject> {
        Api::all_with(self.0.clone(), &Self::resource(kind))
    }

    pub fn namespaced(&self, kind: ObjectKind, namespace: &KubernetesName) -> Api<DynamicObject> {
        Api::namespaced_with(self.0.clone(), namespace.as_str(), &Self::resource(kind))
    }
}

/// Makes a call within a time limit. `action` completes "vgpuctl cannot". The result is `None` if the server answers
/// with one of the `expected` statuses.
pub async fn call_expecting<T>(
    action: &str,
    expected: &[u16],
    call: impl Future<Output = kube::Result<T>>,
) -> Result<Option<T>, Problem> {
    const NETWORK_REMEDY: &str =
        "check the API server, and that the unit has the drop-in network.conf";
    let (cause, remedy) = match tokio::time::timeout(CALL_TIMEOUT, call).await {
        Ok(Ok(answer)) => return Ok(Some(answer)),
        Ok(Err(kube::Error::Api(status))) if expected.contains(&status.code) => return Ok(None),
        Ok(Err(kube::Error::Api(status))) => (
            status.message.chars().take(512).collect(),
            "it needs Kubernetes 1.34 or later, the role of the Helm chart, and its node's name",
        ),
        Ok(Err(error)) => (error.to_string(), NETWORK_REMEDY),
        Err(_) => ("there is no answer".to_owned(), NETWORK_REMEDY),
    };
    Err(unavailable(
        format!("vgpuctl cannot {action}: {cause}"),
        remedy,
    ))
}

pub async fn call<T>(
    action: &str,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Problem> {
    let answer = call_expecting(action, &[], call).await?;
    answer.ok_or_else(|| {
        unavailable(
            format!("vgpuctl cannot {action}"),
            "see the API server's log",
        )
    })
}
