//! The documents of vgpuctl's own API, and the [`client`] that the command line uses.
//!
//! The doc comments on these types are the text of the OpenAPI document. Other products' shapes are in the program's
//! `compat` module.

pub mod client;
pub mod error;
pub mod history;
pub mod plan;
pub mod pool;
pub mod request;
pub mod share;
pub mod status;
