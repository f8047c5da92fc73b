//! Tells OpenStack Nova about a host's vGPUs, and checks what Nova makes of them.
//!
//! Start at [`offers`], which turns layouts into one [`NovaProviderVgpus`] for each resource provider.
//! From those come nova.conf (`render_conf`), provider.yaml (`inventory`) and flavors (`flavors`),
//! and [`file_sync`] keeps the two files up to date. `check` compares the host with Nova's own
//! config, which `nova_conf` reads, and with Placement, which `cloud` queries.

mod check;
mod classes;
mod cloud;
mod cordon;
pub mod file_sync;
mod flavors;
mod inventory;
mod nova_conf;
mod offer;
mod render_conf;

pub use check::{compare_conf, compare_placement, is_live_migratable};
pub use classes::classes_in_use;
pub use cloud::{CloudCredentials, PlacementClient, prepare_logins};
pub use cordon::{check_nova_follows, steps_after_cordon};
pub use flavors::{flavors, flavors_as_ansible, flavors_as_commands};
pub use inventory::{NovaInventory, ResourceProvider, inventory, node_name, provider_config};
pub use nova_conf::{NovaConfSources, is_kolla};
pub use offer::{
    NovaLayoutChoice, NovaProviderVgpus, offers, offers_with_all_problems, unknown_type_warnings,
};
pub use render_conf::{compute_conf, controller_conf};
