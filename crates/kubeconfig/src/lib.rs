//! Makes a client of the Kubernetes API, for clusters and for the Kubernetes driver.

use std::path::Path;

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

const MAX_KUBECONFIG_BYTES: u64 = 1 << 20;

/// Reads the kubeconfig, or without one the pod's service account. It makes no connection yet.
///
/// The error is only the beginning of the cause, since a parser's message may quote the file, which has a key.
pub async fn open_client(
    kubeconfig: Option<&Path>,
    configure: impl FnOnce(&mut Config),
) -> Result<Client, String> {
    let open = async {
        let mut config = match kubeconfig {
            Some(path) => {
                vgpuctl_host::files::read(path, MAX_KUBECONFIG_BYTES)?;
                let file = Kubeconfig::read_from(path)?;
                Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
            }
            None => Config::incluster()?,
        };
        configure(&mut config);
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>(Client::try_from(config)?)
    };
    open.await.map_err(|error| {
        let cause = error.to_string();
        let beginning = cause.split([':', '\n']).next();
        beginning.unwrap_or_default().to_owned()
    })
}
