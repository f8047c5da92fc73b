//! Sends each call about requests to the host's own queue, or to the cluster's leader.

use std::cmp::Reverse;
use std::time::Duration;

use uuid::Uuid;
use vgpuctl_agent::pool::cluster_orders::FIRST_CLUSTER_REQUEST_ID;
use vgpuctl_agent::pool::requests::RequestSpec;
use vgpuctl_agent::pool::{AuthenticatedUser, IdempotencyKey, not_found};
use vgpuctl_agent::service::{ServiceError, ServiceErrorKind};
use vgpuctl_api::request::{RequestList, RequestResource};
use vgpuctl_core::model::{ProblemCode, ProblemKind, RequestState};

use super::ClusterService;
use crate::calls;
use crate::joining::shares_templates;
use crate::leader::{LeaderCall, LeaderQuestion, RequestPage};
use crate::member::ClusterMember;

/// Whether a new request is to be stored, under this idempotency key.
#[derive(Clone, Copy)]
enum Submission {
    Store(Option<IdempotencyKey>),
    Preview,
}

impl ClusterMember {
    async fn ask(
        &self,
        user: &AuthenticatedUser,
        question: LeaderQuestion,
    ) -> Result<RequestPage, ServiceError> {
        let call = LeaderCall {
            user: AuthenticatedUser {
                owner: user.owner.in_cluster(),
                ..user.clone()
            },
            origin: self.name.clone(),
            question,
        };
        calls::call(self, user, calls::LEADER, call.question.is_read(), &call).await
    }

    pub(crate) async fn ask_about_one(
        &self,
        user: &AuthenticatedUser,
        question: LeaderQuestion,
    ) -> Result<RequestResource, ServiceError> {
        let found = self.ask(user, question).await?.requests.pop();
        found.ok_or_else(|| ServiceError::refusal(not_found("request", "like that")))
    }
}

impl ClusterService {
    /// Asks the leader, if the request is the cluster's.
    async fn ask_if_of_cluster(
        &self,
        user: &AuthenticatedUser,
        id: u64,
        question: LeaderQuestion,
    ) -> Result<Option<RequestResource>, ServiceError> {
        if id < FIRST_CLUSTER_REQUEST_ID {
            return Ok(None);
        }
        match self.member().await? {
            Some(member) => member.ask_about_one(user, question).await.map(Some),
            None => Ok(None),
        }
    }

    /// With the cluster out of reach, a request shows this host's part alone.
    pub async fn request(
        &self,
        user: &AuthenticatedUser,
        id: u64,
    ) -> Result<RequestResource, ServiceError> {
        match self
            .ask_if_of_cluster(user, id, LeaderQuestion::Show { id })
            .await
        {
            Ok(Some(resource)) => Ok(resource),
            Ok(None) => self.service.request(user, id).await,
            Err(error)
                if error
                    .problems
                    .iter()
                    .all(|problem| problem.code == ProblemCode::ClusterUnavailable) =>
            {
                let Ok(mut part) = self.service.request(user, id).await else {
                    return Err(error);
                };
                part.problems
                    .extend(error.problems.into_iter().map(|mut problem| {
                        problem.message =
                            format!("only this host's part is shown, as {}", problem.message);
                        problem.with_kind(ProblemKind::Warning)
                    }));
                Ok(part)
            }
            Err(error) => Err(error),
        }
    }

    pub async fn set_priority(
        &self,
        user: &AuthenticatedUser,
        id: u64,
        priority: u32,
    ) -> Result<RequestResource, ServiceError> {
        match self
            .ask_if_of_cluster(user, id, LeaderQuestion::SetPriority { id, priority })
            .await?
        {
            Some(resource) => Ok(resource),
            None => self.service.set_priority(user, id, priority).await,
        }
    }

    pub async fn extend_request(
        &self,
        user: &AuthenticatedUser,
        key: Option<IdempotencyKey>,
        id: u64,
        more: Duration,
    ) -> Result<RequestResource, ServiceError> {
        match self
            .ask_if_of_cluster(user, id, LeaderQuestion::Extend { id, more, key })
            .await?
        {
            Some(resource) => Ok(resource),
            None => self.service.extend_request(user, key, id, more).await,
        }
    }

    pub async fn release_request(
        &self,
        user: &AuthenticatedUser,
        id: u64,
    ) -> Result<RequestResource, ServiceError> {
        match self
            .ask_if_of_cluster(user, id, LeaderQuestion::Release { id })
            .await?
        {
            Some(resource) => Ok(resource),
            None => self.service.release_request(user, id).await,
        }
    }

    /// Lists the host's own requests and the cluster's as one.
    pub async fn requests(
        &self,
        user: AuthenticatedUser,
        pool: Option<String>,
        with_ended: bool,
        limit: u32,
    ) -> Result<RequestList, ServiceError> {
        let snapshot = self.service.pool_snapshot().await?;
        let mut pools = snapshot.context.pools.iter();
        let is_of_host =
            pools.any(|own| Some(own.name.as_str()) == pool.as_deref() && !own.is_of_cluster);
        let has_no_name = user.owner.in_cluster().uid().is_some();
        let member = if is_of_host || has_no_name || !shares_templates(&snapshot) {
            None
        } else {
            self.member().await?
        };
        let Some(member) = member else {
            return self.service.requests(user, pool, with_ended, limit).await;
        };
        let mut list = self
            .service
            .requests(user.clone(), pool.clone(), with_ended, u32::MAX)
            .await?;
        list.requests
            .retain(|request| request.id < FIRST_CLUSTER_REQUEST_ID);
        let own_count = list.requests.len();
        loop {
            let question = LeaderQuestion::List {
                pool: pool.clone(),
                with_ended,
                skip: list.requests.len() - own_count,
                limit: limit as usize,
            };
            let page = member.ask(&user, question).await?;
            list.requests.extend(page.requests);
            if !page.has_more {
                break;
            }
        }
        list.requests.sort_by_cached_key(|request| {
            (
                request.ended.clone().map(Reverse),
                request.state == RequestState::Queued,
                Reverse(request.priority),
                request.id,
            )
        });
        list.requests.dedup_by_key(|request| request.id);
        list.requests.truncate(limit as usize);
        Ok(list)
    }

    pub async fn create_request(
        &self,
        user: &AuthenticatedUser,
        key: Option<IdempotencyKey>,
        spec: RequestSpec,
    ) -> Result<RequestResource, ServiceError> {
        let snapshot = self.service.pool_snapshot().await?;
        if !shares_templates(&snapshot) {
            return self.service.create_request(user, key, spec).await;
        }
        self.submit(user, spec, Submission::Store(key)).await
    }

    /// Says what would become of a request, and stores nothing.
    pub async fn preview_request(
        &self,
        user: &AuthenticatedUser,
        spec: RequestSpec,
    ) -> Result<RequestResource, ServiceError> {
        self.submit(user, spec, Submission::Preview).await
    }

    /// If no pool is named, the kind of the user's first pool is tried first: the host's own pools, or the cluster's.
    async fn submit(
        &self,
        user: &AuthenticatedUser,
        spec: RequestSpec,
        submission: Submission,
    ) -> Result<RequestResource, ServiceError> {
        let snapshot = self.service.pool_snapshot().await?;
        let template = match &spec.template {
            Some(name) => Some(self.template(name).await?),
            None => None,
        };
        let request = spec
            .complete(template.as_ref(), &snapshot.context)
            .map_err(ServiceError::refusal)?;
        let pools = user
            .pools_to_create_in(&snapshot.context.pools, request.pool.as_ref())
            .map_err(ServiceError::refusal)?;
        let (of_cluster, of_host): (Vec<_>, Vec<_>) =
            pools.iter().copied().partition(|pool| pool.is_of_cluster);
        let in_host = async || match submission {
            Submission::Store(key) => {
                self.service
                    .create_complete_request(user, key, request.clone())
                    .await
            }
            Submission::Preview => self.service.preview_request(user, request.clone()).await,
        };
        let in_cluster = async || {
            // Only this host knows which of its guests are whose.
            let now = self.service.shared_state.now();
            let mut pools = Vec::new();
            let mut refusals = Vec::new();
            for pool in &of_cluster {
                match request
                    .queued(0, &pool.name, user, now)
                    .check_guest_is_assigned(pool)
                {
                    Ok(()) => pools.push(pool.name.clone()),
                    Err(refusal) => refusals.push(refusal),
                }
            }
            if pools.is_empty() {
                return Err(ServiceError::refusals(refusals));
            }
            let member = self
                .member()
                .await?
                .ok_or_else(|| ServiceError::busy("it is still joining its cluster"))?;
            let request = Box::new(request.clone());
            let question = match submission {
                Submission::Store(key) => LeaderQuestion::Submit {
                    request,
                    pools,
                    record: key.map_or_else(Uuid::new_v4, |key| key.id_in_cluster),
                    key,
                },
                Submission::Preview => LeaderQuestion::Preview { request, pools },
            };
            member.ask_about_one(user, question).await
        };
        let never_fits = |result: &Result<RequestResource, ServiceError>| {
            result.as_ref().is_err_and(|error| {
                error.kind == ServiceErrorKind::Invalid
                    && error
                        .problems
                        .iter()
                        .all(|problem| problem.code == ProblemCode::NeverFits)
            })
        };
        let is_cluster_first = pools.first().is_some_and(|pool| pool.is_of_cluster);
        let first = if is_cluster_first {
            in_cluster().await
        } else {
            in_host().await
        };
        if !never_fits(&first) || of_cluster.is_empty() || of_host.is_empty() {
            first
        } else if is_cluster_first {
            in_host().await.or(first)
        } else {
            in_cluster().await
        }
    }
}
