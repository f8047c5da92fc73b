//! Makes the API's documents of a cluster's requests, from what the leader knows of their parts.

use vgpuctl_agent::pool::cluster_orders::AttemptId;
use vgpuctl_agent::view::{bare_request_resource, not_estimated_warning, queue_warnings};
use vgpuctl_api::pool::DeviceResource;
use vgpuctl_api::request::RequestResource;
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{HostName, ObjectName, Problem, ProblemCode, RequestState, WallTime};
use vgpuctl_core::schedule::WaitReason;

use super::holds::on_host;
use super::view::{ClusterPool, HostPresence, PartIndex};
use super::{Leader, RequestPage};
use crate::objects::{ClusterRequest, MAX_OBJECT_BYTES};

const MAX_PROBLEMS_OF_HOSTS: usize = 32;

impl Leader {
    /// Describes the first of these requests, as many as fit in an answer.
    pub fn page(&mut self, ids: &[u64]) -> RequestPage {
        let view = &self.view;
        let parts = PartIndex::of(view);
        let pools = view.pools();
        let mut page = RequestPage {
            requests: Vec::new(),
            has_more: false,
        };
        let mut bytes = 0;
        for stored in ids.iter().filter_map(|id| view.request(*id)) {
            let request = &stored.request;
            let start = view.open_starts().find(|(start, _)| start.id == request.id);
            let outlook = self.outlooks.get_mut(&request.pool);
            let (estimate, estimated_count) = match outlook {
                Some(outlook) if request.phase == RequestState::Queued && start.is_none() => {
                    (outlook.estimate(request.id), outlook.estimated_count())
                }
                _ => (None, 0),
            };
            let config = pools
                .get(&request.pool)
                .and_then(|pool| pool.config_of(&stored.origin));
            let no_pool = PoolConfig::with_defaults(request.pool.clone());
            let mut resource = RequestResource {
                nodes: stored.nodes,
                problems: request.errors.clone(),
                ..bare_request_resource(
                    request,
                    estimate.as_ref(),
                    config.as_ref().unwrap_or(&no_pool),
                )
            };
            match config {
                Some(config) => {
                    resource
                        .problems
                        .extend(queue_warnings(request, estimate.as_ref(), &config))
                }
                None if request.phase != RequestState::Queued
                    || pools.contains_key(&request.pool) => {}
                None => resource.problems.push(Problem::warning(
                    ProblemCode::NoPool,
                    format!("no host has the pool {} any more", request.pool),
                    "release the request, or wait for the pool's return",
                )),
            }
            resource
                .problems
                .extend(not_estimated_warning(estimate.as_ref(), estimated_count));
            resource
                .problems
                .extend(self.leftover_parts(stored, &parts));
            if estimate.is_some_and(|estimate| estimate.wait_reason == WaitReason::Quota)
                && let Some(pool) = pools.get(&request.pool)
            {
                resource
                    .problems
                    .extend(self.holds_on_lost_hosts(pool, &request.owner.id));
            }
            if start.is_some() || self.awaits_hosts(stored) {
                resource.state = RequestState::Starting;
                resource.started = None;
                resource.expires = None;
            } else if request.has_devices() {
                self.add_parts(&mut resource, stored, &parts);
            }
            bytes += serde_json::to_vec(&resource).map_or(0, |json| json.len());
            if bytes > MAX_OBJECT_BYTES / 2 && !page.requests.is_empty() {
                page.has_more = true;
                break;
            }
            page.requests.push(resource);
        }
        page
    }

    /// Warns of each part that a host still has of a hold that has ended.
    pub(super) fn leftover_parts(
        &self,
        stored: &ClusterRequest,
        parts: &PartIndex<'_>,
    ) -> Vec<Problem> {
        let is_current =
            |attempt: &AttemptId| *attempt == stored.attempt && stored.request.has_devices();
        let attempts = stored
            .confirmed_attempts
            .iter()
            .filter(|attempt| !is_current(attempt));
        attempts
            .flat_map(|attempt| parts.of_attempt(*attempt))
            .filter(|(host, _)| self.view.presence(host) == HostPresence::Reporting)
            .map(|(host, part)| {
                let message = format!(
                    "{host} still has its part of a hold that has ended, which is {} there",
                    part.request.phase
                );
                Problem::warning(
                    ProblemCode::OwnerOverdue,
                    message,
                    format!("detach its guest on {host}"),
                )
            })
            .take(MAX_PROBLEMS_OF_HOSTS)
            .collect()
    }

    /// Warns of each lost host whose holds may count against the owner's quota.
    fn holds_on_lost_hosts(&self, pool: &ClusterPool<'_>, owner: &str) -> Vec<Problem> {
        let warning = |host: &HostName| {
            let message = format!(
                "what its owner has on the lost host {host} counts against the quota until its deadline"
            );
            let remedy = "ask the operator to bring that host back, or to delete its `GpuHost`";
            Problem::warning(ProblemCode::HostSilent, message, remedy)
        };
        pool.members
            .iter()
            .filter(|member| self.view.presence(member.name) == HostPresence::Lost)
            .filter(|member| member.report.holds.iter().any(|hold| hold.owner == owner))
            .map(|member| warning(member.name))
            .take(MAX_PROBLEMS_OF_HOSTS)
            .collect()
    }

    fn add_parts(
        &self,
        resource: &mut RequestResource,
        stored: &ClusterRequest,
        parts: &PartIndex<'_>,
    ) {
        resource.partition = Some(ObjectName::of_request(resource.id));
        let mut problems = Vec::new();
        for (host, part) in parts.of_attempt(stored.attempt) {
            resource
                .devices
                .extend(part.devices.iter().map(|device| DeviceResource {
                    host: Some((*host).clone()),
                    ..device.clone()
                }));
            problems.extend(part.problems.iter().map(|problem| on_host(host, problem)));
            resource.awaits_start |= resource.state == RequestState::Holding
                && (part.request.phase == RequestState::Starting
                    || part.request.progress.awaits_start);
            if part.request.phase == RequestState::Overdue {
                resource.state = RequestState::Overdue;
            }
        }
        for host in stored
            .hosts
            .iter()
            .filter(|host| self.view.presence(host) == HostPresence::Silent)
        {
            problems.push(Problem::warning(
                ProblemCode::HostSilent,
                format!("the host {host} is silent"),
                "see `vgpuctl cluster status`",
            ));
        }
        if self.awaits_extension(stored) {
            problems.push(Problem::warning(
                ProblemCode::HostSilent,
                "a host has not confirmed the extension yet, and ends the hold at the earlier time unless it hears of it",
                "see `vgpuctl cluster status` if this lasts",
            ));
        }
        problems.retain(|problem| !resource.problems.contains(problem));
        resource
            .problems
            .extend(problems.into_iter().take(MAX_PROBLEMS_OF_HOSTS));
    }

    /// Says whether a host has yet to hear that the hold has begun. It would give its part up if it never did, so the
    /// owner is not told of the devices until then.
    fn awaits_hosts(&self, stored: &ClusterRequest) -> bool {
        let has_heard = |name: &HostName| {
            let mut parts = self
                .view
                .hosts
                .get(name)
                .into_iter()
                .flat_map(|host| &host.report.pools.parts);
            parts.any(|report| {
                report
                    .request
                    .part
                    .as_ref()
                    .is_some_and(|part| part.attempt == stored.attempt && part.is_confirmed)
            })
        };
        stored.request.phase == RequestState::Holding && !stored.hosts.iter().all(has_heard)
    }

    /// Says whether a host has yet to hear that the hold has been extended.
    fn awaits_extension(&self, stored: &ClusterRequest) -> bool {
        if stored.request.phase != RequestState::Holding || stored.extensions.is_empty() {
            return false;
        }
        let hosts = stored
            .hosts
            .iter()
            .filter_map(|name| self.view.hosts.get(name));
        hosts.flat_map(|host| &host.report.pools.parts).any(|part| {
            part.request.id == stored.request.id
                && part.request.scheduling.duration < stored.request.scheduling.duration
        })
    }

    /// Says whether a request is about to change by itself, so that an answer is worth holding back.
    pub fn is_moving(&self, id: u64, now: WallTime) -> bool {
        let Some(stored) = self.view.request(id) else {
            return false;
        };
        let is_starting = self.view.open_starts().any(|(start, _)| start.id == id);
        let is_stopping = stored.request.phase == RequestState::Ending
            && stored
                .request
                .ending
                .as_ref()
                .is_some_and(|ending| ending.stop_at <= now);
        is_starting || self.awaits_hosts(stored) || is_stopping || self.awaits_extension(stored)
    }
}
