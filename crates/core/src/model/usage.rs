//! Who holds or claims which device.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    Claim, ClaimOrigin, HostClaims, Layout, ObservedGpu, PciAddress, ShareContainer, SliceRange,
    UnknownClaimsReason, VfioNodes, comma_separated,
};

/// A device as a domain names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(untagged)]
pub enum DeviceRef {
    Mdev(Uuid),
    Pci(PciAddress),
}

impl std::str::FromStr for DeviceRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let neither = |_| "it is neither a UUID nor a PCI address".to_owned();
        text.parse()
            .map(Self::Mdev)
            .or_else(|_| text.parse().map(Self::Pci))
            .map_err(neither)
    }
}

/// Something on one GPU that a guest or a process can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuDeviceOrInstance {
    Device(DeviceRef),
    Instance(SliceRange),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Guest {
    pub name: String,
    pub uuid: Option<Uuid>,
    pub running: bool,
    /// Absent for a guest that is known only as a process, or from a claims file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<GuestPlatform>,
}

/// What manages a guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum GuestPlatform {
    Libvirt,
    /// The names are those that Nova last wrote into the domain.
    Nova {
        instance: String,
        project: String,
        project_id: String,
    },
    Proxmox {
        vmid: u32,
    },
}

/// A guest is shown by the name that its owner knows, which for Nova's is not the domain's.
impl fmt::Display for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.platform {
            Some(GuestPlatform::Nova {
                instance, project, ..
            }) => write!(f, "{instance} (project {project})"),
            _ => f.write_str(&self.name),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostProcess {
    pub pid: u32,
    pub name: String,
    /// A QEMU process was given this as `-name`.
    pub guest: Option<String>,
}

impl fmt::Display for HostProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {}", self.name, self.pid)?;
        if let Some(guest) = &self.guest {
            write!(f, ", guest {guest}")?;
        }
        f.write_str(")")
    }
}

/// Everything known about the users of devices on one host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostDeviceUsers {
    /// The holders are listed by their file in `/dev/vfio`.
    pub holders: BTreeMap<String, Vec<HostProcess>>,
    /// These processes have some VFIO device open that `/proc` cannot put a name to.
    pub hidden_holders: Vec<HostProcess>,
    /// Some process's open files could not be read.
    pub scan_incomplete: bool,
    /// These groups answered EBUSY, which is the one sure sign of a holder.
    pub refused_groups: BTreeSet<String>,
    pub claims: Arc<HostClaims>,
    pub containers: Vec<ShareContainer>,
    /// This says why `containers` may lack some. Every share counts as held meanwhile.
    pub container_scan_error: Option<String>,
    /// These parts have not been idle for long enough, so a guest may be rebooting or migrating to them.
    pub recently_busy: BTreeSet<GpuDeviceOrInstance>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[schema(as = UseKind)]
pub enum DeviceUseState {
    Held,
    Claimed,
    Unknown,
    #[default]
    Idle,
}

impl DeviceUseState {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The users of one device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceUse {
    pub kind: DeviceUseState,
    pub guests: Vec<Guest>,
    pub holders: Vec<HostProcess>,
    /// This says why the device counts as busy when no guest or holder can be named.
    pub busy_reason: Option<String>,
    /// The device counts as claimed only until it has been idle for long enough.
    pub settling: bool,
    /// The device counts as claimed only because of these claims, which are not known.
    pub unknown_claims: Option<UnknownClaimsReason>,
    /// Only save images name the device, so detaching it from a guest's definition does not free it.
    pub is_only_in_save_images: bool,
    /// A guest's platform has created the device and will remove it, so it never joins the last applied layout.
    pub is_created_at_start: bool,
}

impl DeviceUse {
    /// Says whether the device is held, or is about to be because libvirt has its guest running.
    pub fn is_running(&self) -> bool {
        self.kind == DeviceUseState::Held || self.guests.iter().any(|guest| guest.running)
    }

    pub fn is_busy(&self, ignore_stopped: bool) -> bool {
        self.is_running() || self.kind == DeviceUseState::Claimed && !ignore_stopped
    }

    /// Says who claims a device that nothing is running on, and how that claim can be ended.
    pub fn stopped_claim(&self) -> (String, String) {
        let guests = comma_separated(&self.guests);
        if self.is_only_in_save_images {
            let remedy =
                format!("start {guests} and detach the device, or run `virsh managedsave-remove`");
            (
                format!("the save image of guest {guests} claims it"),
                remedy,
            )
        } else {
            (
                format!("guest {guests}, which is shut off, claims it"),
                format!("delete {guests} or detach the device"),
            )
        }
    }
}

impl HostDeviceUsers {
    pub fn is_named(&self, device: DeviceRef) -> bool {
        self.claims
            .naming(&[device])
            .into_iter()
            .any(Claim::is_needed_to_start)
    }

    /// Gives the users of a GPU's devices, live or absent, so that a caller can ignore changes on the rest of the host.
    pub fn uses_of_gpu(&self, gpu: &ObservedGpu, layout: &Layout) -> Vec<DeviceUse> {
        let mut uses = Vec::new();
        let mut add =
            |refs: &[DeviceRef], nodes: &VfioNodes| uses.push(self.of_device(refs, nodes, false));
        for live in &gpu.vgpus {
            add(&[live.device_ref()], &live.nodes);
        }
        for vf in &gpu.vfs {
            add(&[DeviceRef::Pci(vf.address)], &vf.nodes);
        }
        add(&[DeviceRef::Pci(gpu.address)], &gpu.nodes);
        for vgpu in &layout.vgpus {
            add(&vgpu.refs(), &VfioNodes::default());
        }
        uses
    }

    /// Gives the use of a device that can be given to a guest as it is, or that could before a reboot.
    pub fn of_device(&self, refs: &[DeviceRef], nodes: &VfioNodes, active: bool) -> DeviceUse {
        let mut usage = self.of_function(refs, nodes);
        if active {
            usage.kind = DeviceUseState::Held;
            if usage.busy_reason.is_none() && usage.holders.is_empty() {
                usage.busy_reason = self.describe_hidden_holders();
            }
        }
        if matches!(usage.kind, DeviceUseState::Held | DeviceUseState::Claimed) {
            return usage;
        }
        if let Some(unknown) = self.claims.unknown.first() {
            usage.busy_reason = Some(format!("any guest may name it, as {unknown}"));
            usage.unknown_claims = Some(unknown.clone());
        } else if refs.iter().any(|device| {
            self.recently_busy
                .contains(&GpuDeviceOrInstance::Device(*device))
        }) {
            usage.busy_reason = Some(
                "it has not been idle for long, so a guest may be rebooting or migrating to it"
                    .into(),
            );
            usage.settling = true;
        }
        if usage.busy_reason.is_some() {
            usage.kind = DeviceUseState::Claimed;
        }
        usage
    }

    /// Gives the use of a GPU that is passed through.
    pub fn of_passthrough_gpu(&self, gpu: &ObservedGpu) -> DeviceUse {
        self.of_device(&[DeviceRef::Pci(gpu.address)], &gpu.nodes, false)
    }

    /// Gives the use of a PCI function that is not set up for a guest, for which only named users count.
    pub fn of_function(&self, refs: &[DeviceRef], nodes: &VfioNodes) -> DeviceUse {
        let paths = || nodes.group.iter().chain(&nodes.device);
        let mut holders: Vec<HostProcess> = paths()
            .filter_map(|path| self.holders.get(path))
            .flatten()
            .cloned()
            .collect();
        holders.dedup();
        let mut guests: Vec<Guest> = Vec::new();
        let exists = paths().next().is_some();
        let mut claims = self.claims.naming(refs);
        claims.retain(|claim| {
            claim.is_needed_to_start() || exists && claim.origin == ClaimOrigin::CreatedAtStart
        });
        for claim in &claims {
            match guests
                .iter_mut()
                .find(|guest| guest.name == claim.guest.name)
            {
                Some(guest) => guest.running |= claim.guest.running,
                None => guests.push(claim.guest.clone()),
            }
        }
        for name in holders.iter().filter_map(|process| process.guest.as_ref()) {
            match guests.iter_mut().find(|guest| guest.name == *name) {
                Some(guest) => guest.running = true,
                None => guests.push(Guest {
                    name: name.clone(),
                    uuid: None,
                    running: true,
                    platform: None,
                }),
            }
        }
        let refused = nodes
            .group
            .as_ref()
            .is_some_and(|group| self.refused_groups.contains(group));
        let holder_may_be_missed =
            exists && (self.scan_incomplete || !self.hidden_holders.is_empty());
        let may_have_hidden_holder =
            holder_may_be_missed && guests.iter().any(|guest| guest.running);
        let kind = if refused || !holders.is_empty() || may_have_hidden_holder {
            DeviceUseState::Held
        } else if !guests.is_empty() {
            DeviceUseState::Claimed
        } else if holder_may_be_missed {
            DeviceUseState::Unknown
        } else {
            DeviceUseState::Idle
        };
        let unseen =
            || "the kernel says that a process has it open, but /proc shows none".to_owned();
        let uncertainty = (refused && holders.is_empty())
            .then(|| self.describe_hidden_holders().unwrap_or_else(unseen));
        let are_all = |origin: ClaimOrigin| {
            !claims.is_empty() && claims.iter().all(|claim| claim.origin == origin)
        };
        DeviceUse {
            kind,
            guests,
            holders,
            busy_reason: uncertainty,
            is_only_in_save_images: are_all(ClaimOrigin::SaveImage),
            is_created_at_start: are_all(ClaimOrigin::CreatedAtStart),
            ..DeviceUse::default()
        }
    }

    /// Names the processes that may hold a device of which `/proc` shows no holder.
    fn describe_hidden_holders(&self) -> Option<String> {
        if self.hidden_holders.is_empty() {
            return None;
        }
        Some(format!(
            "a process has it open, likely one of: {}",
            comma_separated(&self.hidden_holders)
        ))
    }
}
