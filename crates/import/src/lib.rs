//! From another tool's settings, or from the host itself, to a config; and the takeover of a host.

pub mod adopt;
mod ansible;
mod draft;
mod live;
mod nvidia;
mod yaml;

pub use ansible::from_ansible;
pub use draft::Draft;
pub use live::from_host;
pub use nvidia::{Tool, from_nvidia_tool};
pub use yaml::{YamlText, import_yaml};
