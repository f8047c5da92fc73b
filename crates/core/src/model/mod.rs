//! Plain values shared by every other layer. No I/O.

mod address;
mod catalogue;
mod claims;
mod code;
mod definition;
mod gpu;
mod health;
mod layout;
mod load;
mod names;
mod placement;
mod pool;
mod problem;
mod progress;
mod record;
mod share;
mod span;
mod step;
mod text;
mod time;
mod unread;
mod usage;

pub use address::{DeviceId, PciAddress, VfIndex};
pub use catalogue::{MigBacking, MigProfile, SchedulerLimits, Series, TypeCatalogue, VgpuType};
pub use claims::{Claim, ClaimOrigin, Claims, OnDemandVgpu, UnknownClaims};
pub use code::ProblemCode;
pub use definition::{
    Definition, Glob, GpuMatcher, GpuSelector, LayoutSpec, Located, VfSpec, VgpuSpec,
};
pub use gpu::{
    BackendCapabilities, CudaInfo, Gpu, LiveMigInstance, LiveVgpu, NO_SRIOV_REMEDY, NVIDIA_DRIVER,
    NvmlUnavailable, VFIO_DRIVER, Vf, VfioNodes, VgpuInterface, is_vfio_driver,
};
pub use health::{Cure, FaultCode, GpuFault, GpuHealth, HealthState};
pub use layout::{
    Layout, MigInstance, PoolLayout, SchedulerPolicy, Vgpu, VgpuParams, VgpuScheduler, derived_uuid,
};
pub use load::{EngineUtilization, GpuLoad, LicenseState, ProcessLoad, VgpuLoad};
pub use names::{
    MigDeviceName, Name, ProfileName, TypeId, TypeRef, in_days, listed, nearest, plural,
    short_name, without_brand,
};
pub use placement::{ResourceClass, custom_name};
pub use pool::{EndReason, RequestState, ShareIsolation, ShareMechanism, SharePriority};
pub use problem::{ConfigLocation, Problem, ProblemKind};
pub use progress::{GpuState, ProgressEvent};
pub use record::{GpuRecord, MdevctlDefinition};
pub use share::{Container, ShareMount, SharePolicy, undeliverable};
pub use span::{SliceRange, packings};
pub use step::{Step, StepEffect, VgpuIdentity};
pub use text::{
    as_typed, escape_json, escape_line, escape_lines, is_control_character, is_invisible,
    pasted_identifier,
};
pub use time::Time;
pub use unread::FailedReadings;
pub use usage::{DeviceRef, DeviceUse, GpuPart, Guest, HostUsers, Process, UseKind};

/// Serialises a type as the text of its `Display`, and reads it back through `FromStr`.
macro_rules! serde_as_text {
    ($name:ty) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }

        impl utoipa::PartialSchema for $name {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                <String as utoipa::PartialSchema>::schema()
            }
        }

        impl utoipa::ToSchema for $name {}
    };
}
use serde_as_text;
