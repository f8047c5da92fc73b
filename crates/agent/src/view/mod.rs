//! Makes the API's documents from the agent's state. The command line and the daemon share them.

mod map;
mod plan;
mod pool;
mod request;
mod share;
mod status;

pub use map::{gpu_map, user_names};
pub use pool::{device_attributes, device_resource, offered_types, pool_resources};
pub use request::{
    bare_request_resource, not_estimated_warning, preview_resource, queue_warnings,
    request_resource,
};
pub use share::{share_resource, share_resources, share_settings_resource};
pub use status::{gpu_status, host_status};
