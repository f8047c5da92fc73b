//! What users may ask of the leader. The host on which they ask has found out who they are.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_agent::pool::cluster_orders::PartEnding;
use vgpuctl_agent::pool::requests::CompleteRequest;
use vgpuctl_agent::pool::{AuthenticatedUser, IdempotencyKey, key_reused, not_found};
use vgpuctl_agent::service::ServiceError;
use vgpuctl_api::request::RequestResource;
use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{EndReason, HostName, ObjectName, Problem, RequestState, WallTime};

use super::admission::wait_for_promises;
use super::holds::silence_of;
use super::pool_input::PoolInput;
use super::view::{HostPresence, PartIndex};

use super::{Leader, ObjectWrite};
use crate::objects::{ClusterRequest, Versioned};
use vgpuctl_agent::pool::admission::owner_overdue;

/// A request remembers the idempotency keys of so many extensions.
const MAX_REMEMBERED_EXTENSIONS: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaderCall {
    /// The owner has its id in the cluster.
    pub user: AuthenticatedUser,
    pub origin: HostName,
    pub question: LeaderQuestion,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeaderQuestion {
    /// The request joins the first of `pools` that has room for it now, or else the first that could ever have.
    Submit {
        request: Box<CompleteRequest>,
        pools: Vec<ObjectName>,
        record: Uuid,
        key: Option<IdempotencyKey>,
    },
    Preview {
        request: Box<CompleteRequest>,
        pools: Vec<ObjectName>,
    },
    Extend {
        id: u64,
        more: Duration,
        key: Option<IdempotencyKey>,
    },
    SetPriority {
        id: u64,
        priority: u32,
    },
    Release {
        id: u64,
    },
    Show {
        id: u64,
    },
    List {
        pool: Option<String>,
        with_ended: bool,
        skip: usize,
        limit: usize,
    },
}

impl LeaderQuestion {
    pub fn is_read(&self) -> bool {
        matches!(
            self,
            Self::Show { .. } | Self::List { .. } | Self::Preview { .. }
        )
    }
}

/// As many requests as fit in one answer.
#[derive(Serialize, Deserialize)]
pub struct RequestPage {
    pub requests: Vec<RequestResource>,
    pub has_more: bool,
}

pub enum LeaderAnswer {
    Page(RequestPage),
    /// The answer is this request, once the write, if there is one, has been made.
    Request(u64, Option<Box<ObjectWrite>>),
}

impl Leader {
    fn find(
        &self,
        user: &AuthenticatedUser,
        id: u64,
    ) -> Result<&Versioned<ClusterRequest>, ServiceError> {
        let stored = self
            .view
            .requests
            .get(&id)
            .filter(|stored| user.may_see(&stored.value.request.owner));
        stored.ok_or_else(|| ServiceError::refusal(not_found("request", id)))
    }

    fn pool_config(&self, stored: &ClusterRequest) -> PoolConfig {
        let name = &stored.request.pool;
        let pools = self.view.pools();
        let Some(pool) = pools.get(name) else {
            return PoolConfig::with_defaults(name.clone());
        };
        let of_origin = pool
            .config_of(&stored.origin)
            .unwrap_or_else(|| pool.config.clone());
        PoolConfig {
            quota: pool.config.quota,
            grace: pool.config.grace,
            handover: pool.config.handover,
            ..of_origin
        }
    }

    /// Gives a request with a longer hold. One that any host has begun to end stays as it is.
    fn extended(
        &self,
        stored: &ClusterRequest,
        more: Duration,
        now: WallTime,
    ) -> Result<ClusterRequest, Vec<Problem>> {
        let view = &self.view;
        let request = &stored.request;
        let parts = PartIndex::of(view);
        let pools = view.pools();
        let ledger = &view.ledger.value;
        let is_ending = ledger
            .endings
            .iter()
            .any(|decision| decision.attempt == stored.attempt)
            || parts
                .of_attempt(stored.attempt)
                .iter()
                .any(|(_, part)| part.request.ending.is_some());
        let pool = pools
            .get(&request.pool)
            .filter(|_| request.phase == RequestState::Holding && !is_ending);
        let pool = pool.ok_or_else(|| request.not_extensible())?;
        if view.overdue_owners().contains(request.owner.id.as_str()) {
            return Err(owner_overdue().into());
        }
        // A host that does not hear of the extension ends its part at the earlier time, and the hold with it.
        if let Some(host) = stored
            .hosts
            .iter()
            .find(|host| view.presence(host) != HostPresence::Reporting)
        {
            return Err(silence_of(host).into());
        }
        let input = PoolInput::of(view, &parts, pool, ledger, now);
        let hold_index = input
            .hold_index(stored.attempt)
            .ok_or_else(|| request.not_extensible())?;
        let config = self.pool_config(stored);
        let mut extended = stored.clone();
        extended
            .request
            .extend(&config, input.scheduler, hold_index, more)?;
        let on_host = view
            .requests
            .values()
            .map(|other| &other.value)
            .filter(|other| other.origin == stored.origin);
        extended
            .request
            .check_guest_is_free(&config, on_host.map(|other| &other.request))?;
        Ok(extended)
    }

    /// Answers a call. `unwritten` has the writes of the calls that were answered just before.
    pub fn answer(
        &mut self,
        call: &LeaderCall,
        unwritten: &[ObjectWrite],
        now: WallTime,
    ) -> Result<LeaderAnswer, ServiceError> {
        let user = &call.user;
        let changed = |stored: &Versioned<ClusterRequest>, value: ClusterRequest| {
            LeaderAnswer::Request(
                value.request.id,
                (value != stored.value)
                    .then(|| Box::new(ObjectWrite::of_request(Some(stored.version), value))),
            )
        };
        match &call.question {
            _ if self.is_deposed => Err(ServiceError::busy("its cluster has a new leader")),
            LeaderQuestion::Submit {
                request,
                pools,
                record,
                key,
            } => {
                let digest = key.map(|key| key.call);
                if let Some(earlier) = self
                    .view
                    .ids_by_record
                    .get(record)
                    .and_then(|id| self.view.request(*id))
                {
                    if earlier.call.is_some() && earlier.call != digest {
                        return Err(ServiceError::refusal(key_reused()));
                    }
                    return Ok(LeaderAnswer::Request(earlier.request.id, None));
                }
                let mut stored = self.admit_to_best_pool(call, request, pools, unwritten, now)?;
                let id = self.take_id().ok_or_else(|| {
                    ServiceError::busy("its cluster gets too many requests at once")
                })?;
                stored.request.id = id;
                stored.record = *record;
                stored.call = digest;
                Ok(LeaderAnswer::Request(
                    id,
                    Some(Box::new(ObjectWrite::of_request(None, stored))),
                ))
            }
            LeaderQuestion::Preview { request, pools } => {
                let stored = self.admit_to_best_pool(call, request, pools, &[], now)?;
                Ok(LeaderAnswer::Page(RequestPage {
                    requests: Vec::from_iter(self.preview(&stored, now)),
                    has_more: false,
                }))
            }
            LeaderQuestion::Extend { id, more, key } => {
                let stored = self.find(user, *id)?;
                let digests = key.map_or_else(
                    || (Uuid::new_v4(), Uuid::nil()),
                    |key| (key.id_in_cluster, key.call),
                );
                match stored
                    .value
                    .extensions
                    .iter()
                    .find(|(key, _)| *key == digests.0)
                {
                    Some(earlier) if *earlier == digests => {
                        return Ok(LeaderAnswer::Request(*id, None));
                    }
                    Some(_) => return Err(ServiceError::refusal(key_reused())),
                    None => wait_for_promises(unwritten)?,
                }
                let mut value = self
                    .extended(&stored.value, *more, now)
                    .map_err(ServiceError::refusals)?;
                value.extensions.insert(0, digests);
                value.extensions.truncate(MAX_REMEMBERED_EXTENSIONS);
                Ok(changed(stored, value))
            }
            LeaderQuestion::SetPriority { id, priority } => {
                let stored = self.find(user, *id)?;
                let mut value = stored.value.clone();
                // Its owner may ask on any host, and has the rights that they had on the first.
                let as_owner = value.request.owner_rights.user(&value.request.owner);
                let user = AuthenticatedUser {
                    is_administrator: user.is_administrator,
                    ..as_owner
                };
                value
                    .request
                    .set_priority(&[self.pool_config(&stored.value)], &user, *priority)
                    .map_err(ServiceError::refusals)?;
                Ok(changed(stored, value))
            }
            LeaderQuestion::Release { id } => {
                let stored = self.find(user, *id)?;
                let mut value = stored.value.clone();
                if value.request.phase == RequestState::Queued {
                    value.request.cancel(now);
                } else if value.request.has_devices() {
                    let is_immediate = value.request.owner.id == user.owner.id;
                    value
                        .request
                        .release_hold(&self.pool_config(&stored.value), now, is_immediate);
                    let releases = value
                        .ending
                        .map_or(1, |earlier| earlier.releases.wrapping_add(1));
                    value.ending = Some(PartEnding {
                        reason: EndReason::Released,
                        evicted_by: None,
                        is_immediate,
                        releases,
                    });
                }
                Ok(changed(stored, value))
            }
            LeaderQuestion::Show { id } => self
                .find(user, *id)
                .map(|_| LeaderAnswer::Request(*id, None)),
            LeaderQuestion::List {
                pool,
                with_ended,
                skip,
                limit,
            } => {
                let parts = PartIndex::of(&self.view);
                let is_open = |stored: &ClusterRequest| {
                    stored.request.ended.is_none()
                        || !self.leftover_parts(stored, &parts).is_empty()
                };
                let all = self.view.requests.values().map(|stored| &stored.value);
                let mut listed: Vec<_> = all
                    .filter(|stored| {
                        user.may_see(&stored.request.owner) && (*with_ended || is_open(stored))
                    })
                    .map(|stored| &stored.request)
                    .filter(|request| {
                        pool.as_ref()
                            .is_none_or(|pool| pool == request.pool.as_str())
                    })
                    .collect();
                listed.sort_by_key(|request| request.list_order());
                let ids: Vec<u64> = listed
                    .into_iter()
                    .map(|request| request.id)
                    .take(*limit)
                    .skip(*skip)
                    .collect();
                Ok(LeaderAnswer::Page(self.page(&ids)))
            }
        }
    }
}
