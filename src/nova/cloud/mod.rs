//! A read-only client of Keystone and Placement.
//!
//! No secret may reach a message. So no type that holds one has `Debug`, and neither a credentials file nor a
//! reply is ever quoted.

mod credentials;
mod http;
mod keystone;
mod placement;

pub use credentials::Credentials;
pub use placement::{Placement, Provider};
