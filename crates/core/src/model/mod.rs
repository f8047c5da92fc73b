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
pub use catalogue::{Backing, Catalogue, MigProfile, SchedulerLimits, Series, VgpuType};
pub use claims::{Claim, Claims, OnDemandVgpu, Origin, UnknownClaims};
pub use code::Code;
pub use definition::{Definition, Glob, Located, Matcher, Selector, VfWish, VgpuWish, Wish};
pub use gpu::{
    Blind, Capabilities, Cuda, Gpu, Interface, LiveInstance, LiveVgpu, NO_SRIOV_REMEDY, NVIDIA_DRIVER,
    VFIO_DRIVER, Vf, VfioNodes, is_vfio_driver,
};
pub use health::{Cure, FaultCode, GpuFault, Health, HealthState};
pub use layout::{Cut, Layout, MigInstance, Params, Policy, Scheduler, Vgpu, derived_uuid};
pub use load::{Engines, License, Load, ProcessLoad, VgpuLoad};
pub use names::{
    MigDeviceName, Name, ProfileName, TypeId, TypeRef, in_days, listed, nearest, plural, short_name,
    without_brand,
};
pub use placement::{ResourceClass, custom_name};
pub use pool::{Isolation, Means, Phase, Priority, Reason};
pub use problem::{Kind, Place, Problem};
pub use progress::{Event, State};
pub use record::{Defined, Record};
pub use share::{Container, SharePolicy, Ticket, undeliverable};
pub use span::{Span, packings};
pub use step::{Effect, Step, VgpuName};
pub use text::{
    as_typed, escape_json, escape_line, escape_lines, is_control_character, is_invisible, pasted_identifier,
};
pub use time::Time;
pub use unread::Unread;
pub use usage::{DeviceRef, Guest, Part, Process, Usage, Use, UseKind};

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
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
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
