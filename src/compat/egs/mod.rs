//! Templates as EGS has its GPR templates.

pub mod envelope;
pub mod routes;
pub mod template;
