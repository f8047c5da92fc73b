//! The resource providers that Nova reports once it has our nova.conf, and the traits that we add to them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;
use vgpuctl_agent::reconcile::RunReport;
use vgpuctl_core::config::{Config, NovaRelease, NovaSettings};
use vgpuctl_core::model::{Problem, ResourceClass, VgpuInterface};
use vgpuctl_host::{Host, files};

use crate::{LayoutSource, OfferedVgpus};

#[derive(Serialize, ToSchema)]
pub struct Provider {
    pub traits: BTreeSet<String>,
    pub inventories: BTreeMap<ResourceClass, ProviderInventory>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Inventory)]
pub struct ProviderInventory {
    pub total: u32,
    reserved: u32,
    min_unit: u32,
    max_unit: u32,
    step_size: u32,
    allocation_ratio: f64,
}

/// By provider name. Our own traits count if `[nova]` keeps a provider.yaml.
pub fn inventory(
    offers: &[OfferedVgpus],
    node: &str,
    settings: &NovaSettings,
) -> BTreeMap<String, Provider> {
    let provider = |offer: &OfferedVgpus| {
        let is_pci = offer.interface == VgpuInterface::Vfio;
        let is_marked = settings.release >= Some(NovaRelease::MARKS_ITS_PROVIDERS);
        let novas = [
            is_pci.then_some("COMPUTE_MANAGED_PCI_DEVICE"),
            is_marked.then_some("OWNER_NOVA"),
            (is_pci && is_marked && settings.live_migratable).then_some("HW_PCI_LIVE_MIGRATABLE"),
        ];
        let ours = offer
            .traits
            .iter()
            .filter(|_| settings.provider_config_file.is_some())
            .cloned();
        let traits = novas
            .into_iter()
            .flatten()
            .map(str::to_owned)
            .chain(ours)
            .collect();
        let total = offer.total;
        let inventory = ProviderInventory {
            total,
            reserved: 0,
            min_unit: 1,
            max_unit: total,
            step_size: 1,
            allocation_ratio: 1.0,
        };
        let inventories = BTreeMap::from([(offer.class.clone(), inventory)]);
        (
            offer.provider_name(node),
            Provider {
                traits,
                inventories,
            },
        )
    };
    offers.iter().map(provider).collect()
}

/// Nova's provider.yaml.
pub fn provider_config(offers: &[OfferedVgpus], node: &str) -> String {
    let entry = |offer: &OfferedVgpus| {
        let (name, traits) = (json!(offer.provider_name(node)), offer.traits.join(", "));
        format!(
            "  - identification:\n      name: {name}\n    traits:\n      additional: [{traits}]\n"
        )
    };
    let list = if offers.is_empty() {
        " []\n".to_owned()
    } else {
        "\n".to_owned() + &offers.iter().map(entry).collect::<String>()
    };
    format!("meta:\n  schema_version: \"1.0\"\nproviders:{list}")
}

/// Nova goes by libvirt, which has the resolver complete a short host name. DNS may be down at boot, and
/// the files must not change for that, so only `/etc/hosts` is asked.
pub fn node_name(host: &Host, settings: &NovaSettings) -> String {
    if let Some(node) = &settings.node {
        return node.clone();
    }
    let (short, hosts) = (
        host.hostname(),
        files::read(&host.root.path("/etc/hosts"), 16 << 20).unwrap_or_default(),
    );
    let hosts = String::from_utf8_lossy(&hosts);
    let canonical = hosts.lines().find_map(|line| {
        let mut names = line
            .split('#')
            .next()?
            .split_whitespace()
            .skip(1)
            .peekable();
        let first = *names.peek()?;
        names
            .any(|name| name.eq_ignore_ascii_case(&short))
            .then_some(first)
    });
    canonical
        .filter(|name| !short.contains('.') && !name.starts_with("localhost"))
        .map_or(short.clone(), str::to_owned)
}

#[derive(Serialize, ToSchema)]
pub struct NovaInventory {
    pub providers: BTreeMap<String, Provider>,
    pub problems: Vec<Problem>,
}

impl NovaInventory {
    pub fn of(report: &RunReport, config: &Config, node: &str) -> Self {
        let settings = config.settings.nova.clone().unwrap_or_default();
        let (offers, problems) =
            crate::survey(report, LayoutSource::Live, &settings, &config.problems);
        Self {
            providers: inventory(&offers, node, &settings),
            problems,
        }
    }
}
