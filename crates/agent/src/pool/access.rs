//! Who may use a pool, and see what is in it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use vgpuctl_core::config::{LocalAccount, PoolConfig};
use vgpuctl_core::model::{
    GuestName, KubernetesName, ObjectName, Problem, ProblemCode, comma_separated,
};

/// The local user or API client to whom a partition, a request or a template belongs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResourceOwner {
    /// The id is such as `uid:1000` or `client:ci`, or in a cluster `user:alice`.
    pub id: String,
    /// The name is for people to read. On one host it may change, and decides nothing.
    pub name: String,
}

/// The authenticated caller of an operation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuthenticatedUser {
    pub owner: ResourceOwner,
    pub is_administrator: bool,
    /// A client of `[api]` has no accounts.
    pub accounts: Vec<LocalAccount>,
}

/// The rights that a user had when they made a request. The request keeps them, since it may start
/// long after they have gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnerRights {
    is_administrator: bool,
    accounts: Vec<LocalAccount>,
}

impl OwnerRights {
    pub fn user(&self, owner: &ResourceOwner) -> AuthenticatedUser {
        AuthenticatedUser {
            owner: owner.clone(),
            is_administrator: self.is_administrator,
            accounts: self.accounts.clone(),
        }
    }

    pub fn may_use(&self, pool: &PoolConfig, owner: &ResourceOwner) -> bool {
        self.is_among(&pool.accounts, &pool.clients, owner)
    }

    pub fn may_evict(&self, pool: &PoolConfig, owner: &ResourceOwner) -> bool {
        self.is_among(&pool.evictors, &pool.evicting_clients, owner)
    }

    /// Gives the guests that the pool assigns to the owner. An administrator has no others either.
    pub fn guests<'a>(
        &self,
        pool: &'a PoolConfig,
        owner: &ResourceOwner,
    ) -> BTreeSet<&'a GuestName> {
        pool.guests
            .iter()
            .filter(|assignment| self.is_listed(&assignment.accounts, &assignment.clients, owner))
            .flat_map(|assignment| &assignment.guests)
            .collect()
    }

    /// Says whether the owner is an administrator, or one of these accounts or clients.
    fn is_among(
        &self,
        accounts: &[LocalAccount],
        clients: &[String],
        owner: &ResourceOwner,
    ) -> bool {
        self.is_administrator || self.is_listed(accounts, clients, owner)
    }

    fn is_listed(
        &self,
        accounts: &[LocalAccount],
        clients: &[String],
        owner: &ResourceOwner,
    ) -> bool {
        let client = owner.id.strip_prefix("client:");
        accounts
            .iter()
            .any(|account| self.accounts.contains(account))
            || clients.iter().any(|name| Some(name.as_str()) == client)
    }
}

impl ResourceOwner {
    pub fn refusal(&self, what: &str) -> Problem {
        let remedy = "ask the operator to be among a pool's `users`, `groups` or `clients`";
        Problem::failed(
            ProblemCode::Forbidden,
            format!("{} may not use {what}", self.name),
            remedy,
        )
    }

    pub fn local(uid: u32, name: &str) -> Self {
        Self {
            id: format!("uid:{uid}"),
            name: name.to_owned(),
        }
    }

    /// Gives the uid of a local user, and `None` for a client of `[api]`.
    pub fn uid(&self) -> Option<u32> {
        self.id.strip_prefix("uid:")?.parse().ok()
    }

    /// Gives the id that stands for the owner on every host of a cluster. A local user goes by name there, since
    /// the same uid may be another user's on another host.
    pub fn cluster_id(&self) -> String {
        let account = self.account_name();
        if self.uid().is_none() || account.starts_with("uid ") {
            self.id.clone()
        } else {
            format!("user:{account}")
        }
    }

    /// Gives the name without that of the user who has become this one through sudo.
    pub fn account_name(&self) -> &str {
        if self.uid().is_none() && !self.id.starts_with("user:") {
            return &self.name;
        }
        self.name.rsplit(" as ").next().unwrap_or_default()
    }

    pub fn in_cluster(&self) -> Self {
        Self {
            id: self.cluster_id(),
            name: self.name.clone(),
        }
    }

    /// Gives the owner of what is prepared for a namespace's claims.
    pub fn namespace(name: &KubernetesName) -> Self {
        Self {
            id: format!("kubernetes:{name}"),
            name: format!("namespace {name}"),
        }
    }

    pub fn client(name: &str) -> Self {
        Self {
            id: format!("client:{name}"),
            name: format!("client {name}"),
        }
    }
}

impl AuthenticatedUser {
    pub fn rights(&self) -> OwnerRights {
        OwnerRights {
            is_administrator: self.is_administrator,
            accounts: self.accounts.clone(),
        }
    }

    pub fn may_use(&self, pool: &PoolConfig) -> bool {
        self.rights().may_use(pool, &self.owner)
    }

    pub fn may_see(&self, owner: &ResourceOwner) -> bool {
        self.is_administrator
            || self.owner.id == owner.id
            || owner.id.starts_with("user:") && self.owner.cluster_id() == owner.id
    }

    /// Gives those of [`Self::pools_for`] in which a user can create something.
    pub fn pools_to_create_in<'a>(
        &self,
        pools: &'a [PoolConfig],
        named: Option<&ObjectName>,
    ) -> Result<Vec<&'a PoolConfig>, Problem> {
        let (of_kubernetes, others): (Vec<&PoolConfig>, Vec<_>) = self
            .pools_for(pools, named)?
            .into_iter()
            .partition(|pool| pool.is_of_kubernetes);
        match of_kubernetes.first() {
            Some(pool) if others.is_empty() => Err(Problem::invalid(
                ProblemCode::NoPool,
                format!("Kubernetes allocates the pool {}", pool.name),
                "give a pod a ResourceClaim, or use another pool",
            )),
            _ => Ok(others),
        }
    }

    /// Gives the pool that is named, or else all that the user may use.
    pub fn pools_for<'a>(
        &self,
        pools: &'a [PoolConfig],
        named: Option<&ObjectName>,
    ) -> Result<Vec<&'a PoolConfig>, Problem> {
        let usable: Vec<&PoolConfig> = pools.iter().filter(|pool| self.may_use(pool)).collect();
        match named.map(|name| (name, pools.iter().find(|pool| pool.name == *name))) {
            _ if pools.is_empty() => Err(Problem::invalid(
                ProblemCode::NoPool,
                "this host has no pool",
                "add `[[pools]]` to the config, and reload",
            )),
            None if usable.is_empty() => Err(self.owner.refusal("any pool")),
            None => Ok(usable),
            Some((_, Some(pool))) if self.may_use(pool) => Ok(vec![pool]),
            Some((name, Some(_))) => Err(self.owner.refusal(&format!("the pool {name}"))),
            Some((name, None)) => {
                let remedy = format!(
                    "those that you may use are [{}]",
                    comma_separated(usable.iter().map(|pool| &pool.name))
                );
                Err(Problem::invalid(
                    ProblemCode::NoPool,
                    format!("there is no pool {name}"),
                    remedy,
                ))
            }
        }
    }
}

/// Says that there is no such thing. Another user's gets the same answer, so that nothing tells the
/// two apart.
pub fn not_found(what: &str, name: impl std::fmt::Display) -> Problem {
    Problem::invalid(
        ProblemCode::NotFound,
        format!("there is no {what} {name}"),
        format!("`vgpuctl {what} list` shows yours"),
    )
}
