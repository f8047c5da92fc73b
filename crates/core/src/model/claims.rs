//! Which guests name which devices, whatever platform defines them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{DeviceRef, Guest, PciAddress, VgpuTypeId};

/// The devices that a guest names in one place. A running libvirt guest usually has two such claims.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub guest: Guest,
    pub origin: ClaimOrigin,
    pub devices: Vec<DeviceRef>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub on_demand: Vec<OnDemandVgpu>,
}

/// The place in which a guest names its devices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimOrigin {
    /// The guest's domain XML or VM config names them.
    Definition,
    /// The image that the guest will be restored from names them.
    SaveImage,
    /// The guest's platform creates or reserves them at each start, so they are claimed only while they exist.
    CreatedAtStart,
    /// The snapshot of this name has them. A snapshot blocks no change.
    Snapshot(String),
    /// The guest is a template, which never starts. A template blocks no change.
    Template,
}

/// A vGPU that the guest's platform creates at each start, on any one of `parents`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OnDemandVgpu {
    #[serde(rename = "type")]
    pub type_id: VgpuTypeId,
    /// The platform gives the vGPU this UUID if it is an mdev.
    pub uuid: Uuid,
    pub parents: Vec<PciAddress>,
}

impl Claim {
    pub fn new(guest: Guest, origin: ClaimOrigin, devices: Vec<DeviceRef>) -> Self {
        Self {
            guest,
            origin,
            devices,
            on_demand: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.devices.is_empty() && self.on_demand.is_empty()
    }

    /// Says whether the guest needs these devices for its next start.
    pub fn is_needed_to_start(&self) -> bool {
        matches!(
            self.origin,
            ClaimOrigin::Definition | ClaimOrigin::SaveImage
        )
    }

    /// Says whether the devices are needed only after a revert to a snapshot, or by a clone of a template.
    pub fn is_advisory(&self) -> bool {
        matches!(
            self.origin,
            ClaimOrigin::Snapshot(_) | ClaimOrigin::Template
        )
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let guest = &self.guest;
        match &self.origin {
            ClaimOrigin::Definition | ClaimOrigin::CreatedAtStart => write!(f, "guest {guest}"),
            ClaimOrigin::SaveImage => write!(f, "the save image of guest {guest}"),
            ClaimOrigin::Snapshot(name) => write!(f, "the snapshot {name} of guest {guest}"),
            ClaimOrigin::Template => write!(f, "the template {guest}"),
        }
    }
}

/// The reason why some claims are not known. Every device counts as claimed meanwhile.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum UnknownClaimsReason {
    /// A file or directory cannot be read. The text has its path and the cause.
    #[display("domains cannot be read: {_0}")]
    Unreadable(String),
    /// A directory that should exist is absent, or is not the one that was read before.
    #[display("{directory}, where guests are defined, is gone or not mounted")]
    Missing {
        directory: String,
        /// The remedy is `None` if only the record says that the directory should exist.
        remedy: Option<&'static str>,
    },
}

impl UnknownClaimsReason {
    pub fn remedy(&self) -> String {
        match self {
            Self::Unreadable(_) => "run as root, or fix that path".to_owned(),
            Self::Missing {
                remedy: Some(remedy),
                ..
            } => (*remedy).to_owned(),
            Self::Missing {
                directory,
                remedy: None,
            } => {
                let directory = shlex::try_quote(directory).unwrap_or_default();
                format!(
                    "mount it, or if it is gone for good run `vgpuctl claims forget {directory}`"
                )
            }
        }
    }
}

/// Every claim on one host, indexed by device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostClaims {
    all: Vec<Claim>,
    /// These are the positions in `all` of the claims that name each device.
    by_device: BTreeMap<DeviceRef, Vec<usize>>,
    /// These are the positions in `all` of the claims that may have a vGPU created on each parent.
    by_parent: BTreeMap<PciAddress, Vec<usize>>,
    pub unknown: Vec<UnknownClaimsReason>,
    /// These snapshots cannot be read. Each text has the cause too.
    pub unreadable_snapshots: Vec<String>,
}

impl HostClaims {
    pub fn new(all: Vec<Claim>) -> Self {
        let mut claims = Self::default();
        for (position, claim) in all.iter().enumerate() {
            for device in &claim.devices {
                claims.by_device.entry(*device).or_default().push(position);
            }
            for parent in claim.on_demand.iter().flat_map(|vgpu| &vgpu.parents) {
                claims.by_parent.entry(*parent).or_default().push(position);
            }
        }
        Self { all, ..claims }
    }

    pub fn all(&self) -> &[Claim] {
        &self.all
    }

    /// Gives the claims that name any of these devices, in the order in which they were read.
    pub fn naming(&self, devices: &[DeviceRef]) -> Vec<&Claim> {
        self.look_up(&self.by_device, devices)
    }

    /// Gives the claims whose platform may create a vGPU on any of these parents.
    pub fn creating_on(&self, parents: &[PciAddress]) -> Vec<&Claim> {
        self.look_up(&self.by_parent, parents)
    }

    fn look_up<K: Ord>(&self, index: &BTreeMap<K, Vec<usize>>, keys: &[K]) -> Vec<&Claim> {
        let positions: BTreeSet<&usize> = keys
            .iter()
            .filter_map(|key| index.get(key))
            .flatten()
            .collect();
        positions
            .into_iter()
            .filter_map(|position| self.all.get(*position))
            .collect()
    }

    /// Gives the snapshots and templates that name any of these devices.
    pub fn snapshots_naming(&self, devices: &[DeviceRef]) -> Vec<&Claim> {
        self.naming(devices)
            .into_iter()
            .filter(|claim| claim.is_advisory())
            .collect()
    }

    /// Says whether some guest needs this VF, or may have its platform create a vGPU on it.
    pub fn is_vf_reserved(&self, vf: PciAddress) -> bool {
        let named = self.naming(&[DeviceRef::Pci(vf)]);
        named
            .into_iter()
            .chain(self.creating_on(&[vf]))
            .any(|claim| !claim.is_advisory())
    }
}
