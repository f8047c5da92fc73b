//! The resource providers that Nova reports once it has our nova.conf.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Offer, resource_class};
use crate::config::NovaRelease;
use crate::model::Interface;

#[derive(Serialize)]
pub struct Provider {
    pub traits: Vec<&'static str>,
    pub inventories: BTreeMap<String, Inventory>,
}

#[derive(Serialize)]
pub struct Inventory {
    pub total: u32,
    reserved: u32,
    min_unit: u32,
    max_unit: u32,
    step_size: u32,
    allocation_ratio: f64,
}

/// By provider name.
pub fn inventory(offers: &[Offer], node: &str, release: Option<NovaRelease>) -> BTreeMap<String, Provider> {
    let provider = |offer: &Offer| {
        let address = offer.address.to_string();
        let (name, mut traits) = match offer.interface {
            Interface::Mdev => (format!("{node}_pci_{}", address.replace([':', '.'], "_")), Vec::new()),
            Interface::Vfio => {
                (format!("{node}_{}", address.to_uppercase()), vec!["COMPUTE_MANAGED_PCI_DEVICE"])
            }
        };
        traits.extend((release >= Some(NovaRelease(34))).then_some("OWNER_NOVA"));
        let total = offer.total;
        let inventory = Inventory {
            total,
            reserved: 0,
            min_unit: 1,
            max_unit: total,
            step_size: 1,
            allocation_ratio: 1.0,
        };
        (
            name,
            Provider { traits, inventories: BTreeMap::from([(resource_class(&offer.type_id), inventory)]) },
        )
    };
    offers.iter().map(provider).collect()
}
