//! Nova's side of a host: what it is told about our vGPUs, and what it then reports to Placement.

mod check;
mod classes;
mod cloud;
mod conf;
mod flavors;
pub mod follow;
mod inventory;
mod offer;
mod reading;

pub use check::{compare_conf, compare_placement, is_live_migratable};
pub use classes::classes_in_use;
pub use cloud::rehearse_logins;
pub use cloud::{Credentials, Placement};
pub use conf::{compute_conf, controller_conf};
pub use flavors::{as_ansible, as_commands, flavors};
pub use inventory::{NovaInventory, Provider, inventory, node_name, provider_config};
pub use offer::{LayoutSource, OfferedVgpus, offers, survey, unknown_types};
pub use reading::{NovaConfSources, is_kolla};
