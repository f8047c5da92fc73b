//! Reads resource providers.

use std::collections::{BTreeMap, BTreeSet};

use reqwest::Url;
use reqwest::header::HeaderValue;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;
use vgpuctl_core::model::Problem;

use super::http::{CloudHttpClient, OpenStackEndpoint};
use super::{CloudCredentials, keystone};

/// The first microversion with provider trees. Every release that we support has it.
const MICROVERSION: &str = "placement 1.14";

/// A client of Placement that has logged in.
pub struct PlacementClient {
    http: CloudHttpClient,
    service: OpenStackEndpoint,
    token: HeaderValue,
}

#[derive(Deserialize)]
pub struct PlacementProviderSummary {
    uuid: Uuid,
    pub name: String,
    parent_provider_uuid: Option<Uuid>,
}

pub struct PlacementProvider {
    pub uuid: Uuid,
    pub name: String,
    /// The total of each resource class.
    pub totals: BTreeMap<String, u64>,
    pub traits: BTreeSet<String>,
    /// The amount that each consumer has. A consumer is a server or a migration.
    pub allocations: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
struct ProviderListReply {
    resource_providers: Vec<PlacementProviderSummary>,
}

#[derive(Deserialize)]
struct InventoriesReply {
    inventories: BTreeMap<String, PlacementInventory>,
}

#[derive(Deserialize)]
struct PlacementInventory {
    total: u64,
}

#[derive(Deserialize)]
struct TraitsReply {
    traits: BTreeSet<String>,
}

#[derive(Deserialize)]
struct AllocationsReply {
    allocations: BTreeMap<String, PlacementAllocation>,
}

#[derive(Deserialize)]
struct PlacementAllocation {
    resources: BTreeMap<String, u64>,
}

impl PlacementClient {
    pub fn connect(credentials: &CloudCredentials) -> Result<Self, Problem> {
        let http = CloudHttpClient::new(credentials)?;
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
            .header("OpenStack-API-Version", MICROVERSION);
        Ok(self
            .http
            .call(&self.service, request)?
            .map(|(value, _)| value))
    }

    fn list(&self, filter: Option<(&str, &str)>) -> Result<Vec<PlacementProviderSummary>, Problem> {
        let mut url = self.service.path(&["resource_providers"]);
        if let Some((key, value)) = filter {
            url.query_pairs_mut().append_pair(key, value);
        }
        let listing: ProviderListReply = self
            .get(url)?
            .ok_or_else(|| self.service.bad_reply("answers 404 Not Found"))?;
        Ok(listing.resource_providers)
    }

    /// Returns a provider's children in the order of their names, or `None` if there is no such
    /// provider.
    pub fn children_of(
        &self,
        name: &str,
    ) -> Result<Option<Vec<PlacementProviderSummary>>, Problem> {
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

    /// Reads a provider's details. The result is `None` if it has been deleted since it was listed.
    pub fn provider(
        &self,
        listed: &PlacementProviderSummary,
    ) -> Result<Option<PlacementProvider>, Problem> {
        let url = |part| {
            self.service
                .path(&["resource_providers", &listed.uuid.to_string(), part])
        };
        let inventories: Option<InventoriesReply> = self.get(url("inventories"))?;
        let traits: Option<TraitsReply> = self.get(url("traits"))?;
        let allocations: Option<AllocationsReply> = self.get(url("allocations"))?;
        let Some(InventoriesReply { inventories }) = inventories else {
            return Ok(None);
        };
        let Some(TraitsReply { traits }) = traits else {
            return Ok(None);
        };
        let Some(AllocationsReply { allocations }) = allocations else {
            return Ok(None);
        };
        let largest_amount =
            |allocation: PlacementAllocation| allocation.resources.into_values().max().unwrap_or(0);
        Ok(Some(PlacementProvider {
            uuid: listed.uuid,
            name: listed.name.clone(),
            totals: inventories
                .into_iter()
                .map(|(class, inventory)| (class, inventory.total))
                .collect(),
            traits,
            allocations: allocations
                .into_iter()
                .map(|(consumer, allocation)| (consumer, largest_amount(allocation)))
                .collect(),
        }))
    }
}
