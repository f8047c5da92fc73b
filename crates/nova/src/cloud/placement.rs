//! Reads resource providers.

use std::collections::{BTreeMap, BTreeSet};

use reqwest::Url;
use reqwest::header::HeaderValue;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;
use vgpuctl_core::model::Problem;

use super::http::{Http, Service};
use super::{Credentials, keystone};

/// The first with provider trees. Every release that we support has it.
const VERSION: &str = "placement 1.14";

pub struct Placement {
    http: Http,
    service: Service,
    token: HeaderValue,
}

#[derive(Deserialize)]
pub struct Listed {
    uuid: Uuid,
    pub name: String,
    parent_provider_uuid: Option<Uuid>,
}

pub struct Provider {
    pub uuid: Uuid,
    pub name: String,
    /// By class.
    pub totals: BTreeMap<String, u64>,
    pub traits: BTreeSet<String>,
    /// By consumer, which is a server or a migration.
    pub allocations: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
struct Listing {
    resource_providers: Vec<Listed>,
}

#[derive(Deserialize)]
struct Inventories {
    inventories: BTreeMap<String, Inventory>,
}

#[derive(Deserialize)]
struct Inventory {
    total: u64,
}

#[derive(Deserialize)]
struct Traits {
    traits: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Allocations {
    allocations: BTreeMap<String, Allocation>,
}

#[derive(Deserialize)]
struct Allocation {
    resources: BTreeMap<String, u64>,
}

impl Placement {
    pub fn connect(credentials: &Credentials) -> Result<Self, Problem> {
        let http = Http::new(credentials)?;
        let (token, service) = keystone::log_in(&http, credentials)?;
        Ok(Self {
            http,
            service,
            token,
        })
    }

    pub fn url(&self) -> &str {
        self.service.url.as_str()
    }

    fn get<T: DeserializeOwned>(&self, url: Url) -> Result<Option<T>, Problem> {
        let request = self
            .http
            .client
            .get(url)
            .header("X-Auth-Token", &self.token)
            .header("OpenStack-API-Version", VERSION);
        Ok(self
            .http
            .call(&self.service, request)?
            .map(|(value, _)| value))
    }

    fn list(&self, filter: Option<(&str, &str)>) -> Result<Vec<Listed>, Problem> {
        let mut url = self.service.path(&["resource_providers"]);
        filter
            .into_iter()
            .for_each(|(key, value)| _ = url.query_pairs_mut().append_pair(key, value));
        let listing: Listing = self
            .get(url)?
            .ok_or_else(|| self.service.bad_reply("answers 404 Not Found"))?;
        Ok(listing.resource_providers)
    }

    /// In the order of their names. `None` if there is no such provider.
    pub fn children_of(&self, name: &str) -> Result<Option<Vec<Listed>>, Problem> {
        let Some(root) = self.list(Some(("name", name)))?.pop() else {
            return Ok(None);
        };
        let mut tree = self.list(Some(("in_tree", &root.uuid.to_string())))?;
        tree.retain(|listed| listed.parent_provider_uuid == Some(root.uuid));
        tree.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Some(tree))
    }

    pub fn root_names(&self) -> Result<Vec<String>, Problem> {
        let roots = self
            .list(None)?
            .into_iter()
            .filter(|listed| listed.parent_provider_uuid.is_none());
        Ok(roots.map(|listed| listed.name).collect())
    }

    /// `None` if it has been deleted since it was listed.
    pub fn provider(&self, listed: &Listed) -> Result<Option<Provider>, Problem> {
        let url = |part| {
            self.service
                .path(&["resource_providers", &listed.uuid.to_string(), part])
        };
        let (
            Some(Inventories { inventories }),
            Some(Traits { traits }),
            Some(Allocations { allocations }),
        ) = (
            self.get(url("inventories"))?,
            self.get(url("traits"))?,
            self.get(url("allocations"))?,
        )
        else {
            return Ok(None);
        };
        let most = |allocation: Allocation| allocation.resources.into_values().max().unwrap_or(0);
        Ok(Some(Provider {
            uuid: listed.uuid,
            name: listed.name.clone(),
            totals: inventories
                .into_iter()
                .map(|(class, inventory)| (class, inventory.total))
                .collect(),
            traits,
            allocations: allocations
                .into_iter()
                .map(|(consumer, allocation)| (consumer, most(allocation)))
                .collect(),
        }))
    }
}
