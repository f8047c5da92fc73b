//! Who may use a pool, and see what is in it.

use serde::{Deserialize, Serialize};
use vgpuctl_core::config::{Account, PoolConfig};
use vgpuctl_core::model::{Name, Problem, ProblemCode, listed};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    /// `uid:1000` or `client:ci`.
    pub id: String,
    /// For people. It may change, and decides nothing.
    pub name: String,
}

#[derive(Clone, Debug)]
pub struct User {
    pub owner: Owner,
    pub is_administrator: bool,
    /// Empty for a client of `[api]`.
    pub accounts: Vec<Account>,
}

/// What a user came in with. A request keeps it, since it may start long after they have gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnerRights {
    is_administrator: bool,
    accounts: Vec<Account>,
}

impl OwnerRights {
    pub fn opens(&self, pool: &PoolConfig, owner: &Owner) -> bool {
        let client = owner.id.strip_prefix("client:");
        self.is_administrator
            || pool
                .accounts
                .iter()
                .any(|account| self.accounts.contains(account))
            || pool
                .clients
                .iter()
                .any(|name| Some(name.as_str()) == client)
    }

    pub fn may_evict(&self, pool: &PoolConfig, owner: &Owner) -> bool {
        let client = owner.id.strip_prefix("client:");
        self.is_administrator
            || pool
                .evictors
                .iter()
                .any(|account| self.accounts.contains(account))
            || pool
                .evicting_clients
                .iter()
                .any(|name| Some(name.as_str()) == client)
    }
}

impl Owner {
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

    /// Gives `None` for a client of `[api]`.
    pub fn uid(&self) -> Option<u32> {
        self.id.strip_prefix("uid:")?.parse().ok()
    }

    pub fn client(name: &str) -> Self {
        Self {
            id: format!("client:{name}"),
            name: format!("client {name}"),
        }
    }
}

impl User {
    pub fn access(&self) -> OwnerRights {
        OwnerRights {
            is_administrator: self.is_administrator,
            accounts: self.accounts.clone(),
        }
    }

    pub fn may_use(&self, pool: &PoolConfig) -> bool {
        self.access().opens(pool, &self.owner)
    }

    pub fn may_see(&self, owner: &Owner) -> bool {
        self.is_administrator || self.owner.id == owner.id
    }

    /// The one that is named, or else all that the user may use.
    pub fn pools_for<'a>(
        &self,
        pools: &'a [PoolConfig],
        named: Option<&Name>,
    ) -> Result<Vec<&'a PoolConfig>, Problem> {
        let open: Vec<&PoolConfig> = pools.iter().filter(|pool| self.may_use(pool)).collect();
        match named.map(|name| (name, pools.iter().find(|pool| pool.name == *name))) {
            _ if pools.is_empty() => Err(Problem::invalid(
                ProblemCode::NoPool,
                "this host has no pool",
                "add `[[pools]]` to the config, and reload",
            )),
            None if open.is_empty() => Err(self.owner.refusal("any pool")),
            None => Ok(open),
            Some((_, Some(pool))) if self.may_use(pool) => Ok(vec![pool]),
            Some((name, Some(_))) => Err(self.owner.refusal(&format!("the pool {name}"))),
            Some((name, None)) => {
                let remedy = format!(
                    "those that you may use are [{}]",
                    listed(open.iter().map(|pool| &pool.name))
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

/// What is another's is told apart from what does not exist by nothing.
pub(crate) fn not_found(what: &str, name: impl std::fmt::Display) -> Problem {
    Problem::invalid(
        ProblemCode::NotFound,
        format!("there is no {what} {name}"),
        format!("`vgpuctl {what} list` shows yours"),
    )
}
