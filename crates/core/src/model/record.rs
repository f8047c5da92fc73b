//! What is remembered about a GPU from one boot to the next.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{DeviceId, Layout, PciAddress, TypeCatalogue, TypeId, VgpuInterface, VgpuParams};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuRecord {
    pub pci_address: PciAddress,
    pub device_id: DeviceId,
    pub model: Option<String>,
    pub serial: Option<String>,
    pub interface: VgpuInterface,
    /// The last applied layout.
    pub applied: Layout,
    /// The layout that a run was on its way to. It puts a UUID on disk before its mdev exists.
    pub pending: Option<Layout>,
    /// For when the driver cannot be asked: a GPU on `vfio-pci`, or a reader without root.
    pub catalogue: Option<TypeCatalogue>,
    /// The last applied layout is a pool's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pooled: bool,
}

/// An mdevctl definition: one file in `/etc/mdevctl.d`.
#[derive(Clone, Debug, PartialEq)]
pub struct MdevctlDefinition {
    pub parent: PciAddress,
    pub uuid: Uuid,
    pub type_id: TypeId,
    pub auto: bool,
    /// It has been taken out of there while its mdev is absent.
    pub aside: bool,
    pub params: VgpuParams,
    /// The names of its other attributes.
    pub other_attrs: Vec<String>,
}
