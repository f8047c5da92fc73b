//! The JSON documents of vgpuctl's own API, and the client that the command line uses.
//!
//! Each module but [`client`] holds the documents of one resource. [`client::get`], [`client::send`] and
//! [`client::create`] call the daemon over its socket.
//!
//! The doc comments on these types are the text of the OpenAPI document. Other products' shapes are in the program's
//! `compat` module.

pub mod client;
pub mod cluster;
pub mod error;
pub mod fleet;
pub mod gpu;
pub mod history;
pub mod plan;
pub mod pool;
pub mod request;
pub mod share;
pub mod status;
pub mod usage;
