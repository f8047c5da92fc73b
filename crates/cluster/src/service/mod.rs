//! What a caller may ask of a cluster. Without `[cluster]`, each call is the host's own, and the host is a cluster of one.

mod fleet;
mod jobs;
mod requests;
mod status;
mod templates;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::service::{Service, ServiceError};
use vgpuctl_core::model::{HostName, Problem, ProblemCode};

pub use templates::template_object_name;

use crate::calls::{self, HostCall, HostCallAnswer};
use crate::member::{ClusterMember, HostCallHandler};
use crate::objects::{HostReport, ObjectKind};
use crate::store::ObjectFilter;
use crate::supervisor::{self, ClusterSupervisor, Membership};

/// A call waits this long for a daemon that has just read its `[cluster]`.
const START_TIMEOUT: Duration = Duration::from_secs(3);

pub struct ClusterService {
    service: Arc<Service>,
    membership: watch::Sender<Membership>,
    fleet_cache: fleet::FleetCache,
}

impl ClusterService {
    pub fn new(service: Arc<Service>) -> Self {
        Self {
            service,
            membership: watch::Sender::default(),
            fleet_cache: fleet::FleetCache::default(),
        }
    }

    /// Keeps the host in the cluster that its config names, for as long as the daemon runs.
    pub fn run(&self, answer_call: HostCallHandler) -> impl Future<Output = ()> + use<> {
        ClusterSupervisor {
            service: self.service.clone(),
            membership: self.membership.clone(),
            answer_call,
        }
        .run()
    }

    /// Gives the host as a member of its cluster, or `None` if it is in none.
    async fn member(&self) -> Result<Option<Arc<ClusterMember>>, ServiceError> {
        if self
            .service
            .host_snapshot()
            .await
            .is_ok_and(|snapshot| snapshot.config.settings.cluster.is_some())
        {
            let mut membership = self.membership.subscribe();
            let known = tokio::time::timeout(START_TIMEOUT, membership.wait_for(Option::is_some))
                .await
                .is_ok();
            if !known {
                return Err(ServiceError::busy("it is still joining its cluster"));
            }
        }
        let membership = self.membership.borrow().clone();
        Ok(membership.transpose()?)
    }

    pub fn own_name(&self) -> Result<HostName, ServiceError> {
        let snapshot = self.service.cache.snapshot();
        Ok(supervisor::own_name(
            &self.service,
            snapshot.config.settings.cluster.as_ref(),
        )?)
    }

    /// Gives the host's name, even if that is none that a cluster takes.
    fn shown_name(&self) -> String {
        self.own_name().map_or_else(
            |_| self.service.cache.snapshot().hostname.clone(),
            |name| name.to_string(),
        )
    }

    /// Without `[cluster]`, the cluster has the host's name.
    pub fn cluster_name(&self) -> Result<String, ServiceError> {
        match &self.service.cache.snapshot().config.settings.cluster {
            Some(settings) => Ok(settings.name.to_string()),
            None => Ok(self.own_name()?.to_string()),
        }
    }

    /// Has another host answer a call.
    pub async fn call_host(
        &self,
        user: &AuthenticatedUser,
        host: &HostName,
        call: &HostCall,
    ) -> Result<HostCallAnswer, ServiceError> {
        let no_such_host = || {
            ServiceError::refusal(Problem::invalid(
                ProblemCode::NotFound,
                format!("there is no host {host} in this cluster"),
                "`vgpuctl cluster status` lists them",
            ))
        };
        let member = self.member().await?.ok_or_else(no_such_host)?;
        let mut listing = member
            .store
            .list::<HostReport>(ObjectKind::GpuHost, ObjectFilter::Named(host.as_str()))
            .await?;
        let object = listing.objects.pop().ok_or_else(no_such_host)?;
        let age = object.age_at(listing.now);
        if object.value.is_some_and(|report| report.is_silent_at(age)) {
            let message = format!("the host {host} has been silent for {} s", age.as_secs());
            return Err(Problem::failed(
                ProblemCode::HostSilent,
                message,
                "check its daemon, and its way to the store",
            )
            .into());
        }
        calls::call(&member, user, host.as_str(), call.method == "GET", call).await
    }
}
