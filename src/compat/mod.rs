//! Other products' shapes. Each is a thin mapping onto the agent's service, and holds no rule.

pub mod azure;
pub mod egs;
pub mod vipu;
pub mod xgpu;
