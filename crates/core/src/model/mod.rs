//! The plain values that every other layer shares. Nothing here does I/O.

mod address;
mod catalogue;
mod claims;
mod cluster;
mod code;
mod definition;
mod failed_readings;
mod gpu;
mod health;
mod layout;
mod load;
mod names;
mod pool;
mod problem;
mod progress;
mod record;
mod resource_class;
mod share;
mod slice_range;
mod step;
mod text;
mod time;
mod usage;
mod wording;

pub use address::{PciAddress, PciDeviceId, VfIndex};
pub use catalogue::{
    MigBacking, MigProfile, TypeCatalogue, VgpuSchedulerLimits, VgpuSeries, VgpuType,
};
pub use claims::{Claim, ClaimOrigin, HostClaims, OnDemandVgpu, UnknownClaimsReason};
pub use cluster::{ClusterName, HostName, KubernetesName};
pub use code::ProblemCode;
pub use definition::{
    Glob, GpuDefinition, GpuMatcher, GpuSelector, GpuVgpusSpec, LayoutSpec, VfSpec,
    WithConfigLocation,
};
pub use failed_readings::FailedNvmlReadings;
pub use gpu::{
    BackendCapabilities, GpuCudaDetails, LiveMigInstance, LiveVgpu, NO_SRIOV_REMEDY, NVIDIA_DRIVER,
    NvmlUnavailableReason, ObservedGpu, VFIO_DRIVER, Vf, VfioNodes, VgpuInterface, is_vfio_driver,
};
pub use health::{GpuFault, GpuFaultCode, GpuHealth, HealthState, RequiredGpuRecovery};
pub use layout::{
    Layout, MigInstance, PoolLayout, Vgpu, VgpuParams, VgpuSchedulerPolicy, VgpuSchedulerSettings,
    derived_uuid,
};
pub use load::{GpuEngineUtilization, GpuLoad, LicenseState, ProcessLoad, VgpuLoad};
pub use names::{
    GuestName, MigDeviceName, MigProfileName, ObjectName, VgpuTypeId, VgpuTypeRef, short_name,
    without_brand,
};
pub use pool::{EndReason, RequestState, ShareIsolation, ShareMechanism, SharePriority};
pub use problem::{ConfigLocation, Problem, ProblemKind};
pub use progress::{GpuState, ProgressEvent};
pub use record::{GpuRecord, MdevctlDefinition};
pub use resource_class::{ResourceClass, custom_name};
pub use share::{ShareContainer, ShareMount, SharePolicy, not_under_mps};
pub use slice_range::{SliceRange, packings};
pub use step::{Step, StepEffect, VgpuIdentity};
pub use text::{
    as_typed, escape_json, escape_line, escape_lines, is_control_character, is_invisible,
    pasted_identifier,
};
pub use time::{NamedTimeZone, WallTime};
pub use usage::{
    DeviceRef, DeviceUse, DeviceUseState, GpuDeviceOrInstance, Guest, GuestPlatform,
    HostDeviceUsers, HostProcess,
};
pub use wording::{closest_match, comma_separated, format_duration, format_memory, plural};

/// Serialises a type as the text of its `Display`, and reads it back through `FromStr`. A second argument is the type's
/// name in the OpenAPI document.
macro_rules! serde_as_text {
    ($name:ty $(, $schema_name:literal)?) => {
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

        impl utoipa::ToSchema for $name {
            $(fn name() -> std::borrow::Cow<'static, str> {
                $schema_name.into()
            })?
        }
    };
}
use serde_as_text;

/// Gives a wrapper of a `String` an `as_str`, and displays it as that text.
macro_rules! string_wrapper {
    ($name:ty) => {
        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}
use string_wrapper;
