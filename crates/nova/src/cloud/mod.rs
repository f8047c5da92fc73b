//! A read-only client of Keystone and Placement.
//!
//! No secret may reach a message. So no type that holds one has `Debug`, and neither a credentials file nor a
//! reply is ever quoted.

mod credentials;
mod http;
mod keystone;
mod placement;

pub use credentials::CloudCredentials;
pub use placement::{PlacementClient, PlacementProvider};

/// Prepares the login to each cloud in a `clouds.yaml`, and sends nothing.
pub fn prepare_logins(path: &std::path::Path) -> Result<(), vgpuctl_core::model::Problem> {
    for (name, cloud) in credentials::load(Some(path))? {
        keystone::request(&CloudCredentials {
            origin: format!("the cloud {name:?}"),
            values: cloud.values().collect(),
        })?;
    }
    Ok(())
}
