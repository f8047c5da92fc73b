//! The summary of every host that consoles poll, and who is calling.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::service::ServiceError;
use vgpuctl_api::fleet::{Caller, CallerPool, Fleet};
use vgpuctl_core::config::{ApiRole, PoolConfig};

use super::ClusterService;
use super::status::{differing_pools, unreadable_report};
use crate::summary::HostSummary;

/// A summary is used again for this long, however many ask for it.
const MAX_AGE: Duration = Duration::from_secs(2);

/// The JSON of a summary, or the reason why there is none.
type FleetDocument = Result<Arc<[u8]>, ServiceError>;

/// The last summary for readers and the last for administrators, each with the time at which it was finished.
#[derive(Default)]
pub struct FleetCache([Mutex<Option<(Instant, FleetDocument)>>; 2]);

impl ClusterService {
    async fn read_fleet(&self, user: &AuthenticatedUser) -> Result<Fleet, ServiceError> {
        let Some(member) = self.member().await? else {
            let summary = HostSummary::of(&self.own_report().await?);
            return Ok(Fleet {
                name: self.cluster_name()?,
                hosts: vec![summary.into_fleet_host(self.own_name()?, Duration::ZERO)],
                problems: Vec::new(),
            });
        };
        let listing = member.store.list_summaries().await?;
        let mut summaries = Vec::new();
        let mut problems = Vec::new();
        for object in listing.objects {
            let age = object.age_at(listing.now);
            let (Ok(name), Some(mut summary)) = (object.name.parse(), object.value) else {
                problems.push(unreadable_report(&object.name));
                continue;
            };
            if summary.has_readers && !user.is_administrator && name != member.name {
                summary.drop_problems();
            }
            summaries.push((name, age, summary));
        }
        let pools = summaries
            .iter()
            .flat_map(|(name, _, summary)| summary.pools.iter().map(move |pool| (name, pool)));
        problems.extend(differing_pools(pools));
        Ok(Fleet {
            name: member.settings.name.to_string(),
            hosts: summaries
                .into_iter()
                .map(|(name, age, summary)| summary.into_fleet_host(name, age))
                .collect(),
            problems,
        })
    }

    /// Gives the JSON of a [`Fleet`].
    pub async fn fleet(&self, user: &AuthenticatedUser) -> FleetDocument {
        self.service.note_read();
        let mut cached = self.fleet_cache.0[usize::from(user.is_administrator)]
            .lock()
            .await;
        if let Some((_, document)) = cached.as_ref().filter(|(made, _)| made.elapsed() < MAX_AGE) {
            return document.clone();
        }
        let document = self
            .read_fleet(user)
            .await
            .map(|fleet| serde_json::to_vec(&fleet).unwrap_or_default().into());
        *cached = Some((Instant::now(), document.clone()));
        document
    }

    pub async fn caller(
        &self,
        user: &AuthenticatedUser,
        role: Option<ApiRole>,
    ) -> Result<Caller, ServiceError> {
        let snapshot = self.service.host_snapshot().await?;
        // The pools' state may be out of reach while the rest can still be shown.
        let pools = self.service.pool_snapshot().await.unwrap_or_default();
        let rights = user.rights();
        let describe = |pool: &PoolConfig| CallerPool {
            name: pool.name.clone(),
            of_cluster: pool.is_of_cluster,
            guests: rights
                .guests(pool, &user.owner)
                .iter()
                .map(ToString::to_string)
                .collect(),
        };
        let usable = user
            .pools_to_create_in(&pools.context.pools, None)
            .unwrap_or_default();
        Ok(Caller {
            name: user.owner.name.clone(),
            reader: role.is_some(),
            administrator: user.is_administrator,
            host: self.shown_name(),
            cluster: snapshot
                .config
                .settings
                .cluster
                .as_ref()
                .map(|settings| settings.name.to_string()),
            pools: usable.into_iter().map(describe).collect(),
        })
    }
}
