//! Writes a vgpuctl config from another tool's settings or from the host itself, and takes a host
//! over from the tools that set it up.
//!
//! [`from_ansible`], [`from_nvidia_tool`] and [`from_host`] each return a draft of a config, with
//! the problems of whatever it leaves out. [`import_yaml`] reads the file for the first two.
//! [`adopt`] installs the draft of a host and disables its earlier owners, and can undo that.
//! [`starter_config`] writes the commented config that `init` prints.

pub mod adopt;
mod ansible;
mod draft;
mod host;
mod init;
mod nvidia;
mod yaml;

pub use ansible::from_ansible;
pub use draft::ConfigDraft;
pub use host::from_host;
pub use init::starter_config;
pub use nvidia::{NvidiaImportFormat, from_nvidia_tool};
pub use yaml::{YamlText, import_yaml};
