//! What the simulator assumes of a driver, and the trial of each assumption.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::Serialize;
use strum::{EnumMessage, VariantArray};
use vgpuctl_core::model::{
    ObservedGpu, Step, TypeCatalogue, VgpuIdentity, VgpuInterface, VgpuSchedulerPolicy, VgpuType,
    derived_uuid,
};

/// The assumptions are in the order of their trials, which changes MIG mode as seldom as it can.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display, EnumMessage, VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Assumption {
    /// The VFs appear where SR-IOV's offset and stride say, each in an IOMMU group of its own
    VfAddresses,
    /// As many vGPUs of a type fit as the driver's maximum says
    MaximumFits,
    /// The driver refuses one more than that
    MaximumHolds,
    /// Outside mixed-size mode, the driver refuses a second size
    OneSizeAtATime,
    /// A vGPU's parameters read back as they were written
    Parameters,
    /// The scheduler reads back as it was set
    Scheduler,
    /// Two sizes fit side by side, and a driver that reports their slots does so at once
    MixedSizes,
    /// MIG instances go where the driver's placements say, up to its maximum
    MigPlacements,
    /// A MIG instance can be cut into compute instances
    ComputeInstances,
    /// A MIG-backed vGPU takes an instance, and from the 570 branch on says which
    MigBackedVgpu,
    /// Removing a vGPU or a VF that a guest has open hangs
    RemovalUnderAGuest,
    /// Destroying a MIG instance under an idle vGPU succeeds, and leaves the vGPU without one
    InstanceUnderAVgpu,
    /// A program that has any GPU open keeps sriov-manage from all of them
    ClientsBlockSriov,
    /// Fabric Manager has partitions only for the GPUs that had VFs when it started
    FabricPartitions,
    /// A reload of the driver loses the layout, and changes the numbers of the device nodes
    DriverReload,
    /// A reboot loses the layout, and only Ampere cards keep MIG mode
    Reboot,
    /// A reset ends a fatal Xid, and loses the MIG instances
    Reset,
    /// The GPU moves to vfio-pci and back
    Passthrough,
    /// The driver stays busy for seconds with a vGPU whose guest has stopped
    BusyAfterAGuest,
    /// The driver does not look for guests before it disables plain VFs and frees their memory
    NoCheckForGuests,
}

/// A layout to reach, and what must be so once the GPU has it. The executor has by then read the layout back.
pub struct Trial {
    /// These are the keys of a definition.
    pub keys: String,
    /// The driver must refuse one more vGPU of this type.
    pub refused_type: Option<VgpuType>,
    pub check: fn(&ObservedGpu) -> Result<(), &'static str>,
}

impl Trial {
    fn of(keys: String) -> Self {
        Self {
            keys,
            refused_type: None,
            check: |_| Ok(()),
        }
    }

    fn refusing(self, vgpu_type: &VgpuType) -> Self {
        Self {
            refused_type: Some(vgpu_type.clone()),
            ..self
        }
    }
}

/// Gives the step that makes one more vGPU, if there is a parent for it and the GPU is not in mixed-size mode.
pub fn creation_of(vgpu_type: &VgpuType, gpu: &ObservedGpu) -> Option<Step> {
    if gpu.mixed_size {
        return None;
    }
    let mut vfs = gpu.vfs.iter().map(|vf| vf.address);
    let parent = if gpu.needs_vfs() {
        vfs.find(|vf| gpu.vgpus.iter().all(|live| live.parent != *vf))?
    } else {
        gpu.address
    };
    Some(Step::CreateVgpu(VgpuIdentity {
        uuid: (gpu.interface == VgpuInterface::Mdev)
            .then(|| derived_uuid(&format!("self-test {parent}"))),
        parent,
        type_id: vgpu_type.id.clone(),
        type_name: vgpu_type.name.clone(),
    }))
}

fn require(is_met: bool, otherwise: &'static str) -> Result<(), &'static str> {
    if is_met { Ok(()) } else { Err(otherwise) }
}

fn check_vfs(gpu: &ObservedGpu) -> Result<(), &'static str> {
    let without_vfs = ObservedGpu {
        vfs: Vec::new(),
        ..gpu.clone()
    };
    let are_as_predicted = gpu
        .vfs
        .iter()
        .all(|vf| without_vfs.vf_address(vf.index) == Some(vf.address));
    require(are_as_predicted, "a VF has another address")?;
    let groups: BTreeSet<&String> = gpu.vfs.iter().flat_map(|vf| &vf.nodes.group).collect();
    require(
        groups.len() == gpu.vfs.len(),
        "a VF has no IOMMU group of its own",
    )
}

fn check_places_are_known(gpu: &ObservedGpu) -> Result<(), &'static str> {
    let must_say = !gpu.assigns_slots_late && (gpu.mig_mode || gpu.mixed_size);
    require(
        !must_say || gpu.vgpus.iter().all(|live| live.start.is_some()),
        "the driver does not say where an idle vGPU is",
    )
}

/// Gives the largest time-sliced type of which at least so many fit.
fn largest_with(catalogue: &TypeCatalogue, count: u32) -> Option<&VgpuType> {
    let time_sliced = catalogue
        .types
        .iter()
        .filter(|vgpu_type| vgpu_type.backing.is_none());
    time_sliced
        .filter(|vgpu_type| vgpu_type.max_instances >= Some(count))
        .min_by_key(|vgpu_type| (vgpu_type.max_instances, Reverse(vgpu_type.framebuffer_mib)))
}

impl Assumption {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied()
    }

    pub fn statement(self) -> &'static str {
        self.get_documentation().unwrap_or_default()
    }

    /// Says whether the assumption is made of this GPU's driver, but is not safe to try.
    pub(super) fn is_only_listed_for(self, gpu: &ObservedGpu) -> bool {
        match self {
            Self::RemovalUnderAGuest | Self::Reboot | Self::Passthrough => true,
            Self::InstanceUnderAVgpu
            | Self::ClientsBlockSriov
            | Self::FabricPartitions
            | Self::DriverReload
            | Self::Reset
            | Self::BusyAfterAGuest => gpu.capabilities.has_nvml,
            Self::NoCheckForGuests => gpu.has_plain_vfs(),
            _ => false,
        }
    }

    /// The result is `None` if the assumption does not apply to the GPU, or is not safe to try.
    pub(super) fn trial(self, gpu: &ObservedGpu) -> Option<Trial> {
        let catalogue = gpu.catalogue.as_ref()?;
        let half = largest_with(catalogue, 2);
        let quarter = largest_with(catalogue, 4).filter(|quarter| {
            half.is_some_and(|half| half.framebuffer_mib != quarter.framebuffer_mib)
        });
        let full_of = |vgpu_type: &VgpuType| {
            Some(format!(
                "vgpus = {{ '{}' = {} }}",
                vgpu_type.id, vgpu_type.max_instances?
            ))
        };
        let has_plain_vfs = gpu.has_plain_vfs();
        match self {
            Self::VfAddresses if catalogue.sriov => {
                let keys = half
                    .and_then(full_of)
                    .unwrap_or("virtual_functions = []".into());
                Some(Trial {
                    check: check_vfs,
                    ..Trial::of(keys)
                })
            }
            Self::MaximumFits => Some(Trial::of(full_of(quarter.or(half)?)?)),
            Self::MaximumHolds if !has_plain_vfs => {
                Some(Trial::of(full_of(half?)?).refusing(half?))
            }
            Self::OneSizeAtATime if gpu.capabilities.has_size_rules => {
                Some(Trial::of(format!("vgpus = {{ '{}' = 1 }}", half?.id)).refusing(quarter?))
            }
            Self::Parameters if gpu.capabilities.has_params => Some(Trial::of(format!(
                "{}\nparams.frame_rate_limiter = 0",
                full_of(half?)?
            ))),
            Self::Scheduler => {
                let limits = catalogue.scheduler.as_ref()?;
                let other = [
                    VgpuSchedulerPolicy::EqualShare,
                    VgpuSchedulerPolicy::BestEffort,
                ]
                .into_iter()
                .find(|policy| {
                    limits.policies.contains(policy)
                        && gpu
                            .scheduler
                            .is_none_or(|current| current.policy != *policy)
                })?;
                Some(Trial::of(format!(
                    "{}\nscheduler.policy = '{}'",
                    full_of(half?)?,
                    other.name()
                )))
            }
            Self::MixedSizes
                if catalogue.mixes_sizes || has_plain_vfs && !catalogue.has_only_equal_vfs =>
            {
                let keys = format!("vgpus = {{ '{}' = 1, '{}' = 1 }}", half?.id, quarter?.id);
                Some(Trial {
                    check: check_places_are_known,
                    ..Trial::of(keys)
                })
            }
            Self::MigPlacements if catalogue.mig_capable => {
                // An old driver lists its profiles only once MIG mode is on.
                let smallest = catalogue
                    .plain_profiles()
                    .max_by_key(|profile| profile.max_instances);
                let counts = smallest
                    .map(|profile| format!("'{}' = {}", profile.name, profile.max_instances));
                Some(Trial::of(format!(
                    "mig_devices = {{ {} }}",
                    counts.unwrap_or_default()
                )))
            }
            Self::ComputeInstances => {
                let profile = catalogue
                    .plain_profiles()
                    .find(|profile| profile.name.slices == 2)?;
                Some(Trial::of(format!(
                    "mig_devices = {{ '1c.{}' = 2 }}",
                    profile.name
                )))
            }
            Self::MigBackedVgpu => {
                let backed = catalogue
                    .types
                    .iter()
                    .find(|vgpu_type| catalogue.backing_profile(&vgpu_type.id).is_some())?;
                Some(Trial {
                    check: check_places_are_known,
                    ..Trial::of(format!("vgpus = {{ '{}' = 1 }}", backed.id))
                })
            }
            _ => None,
        }
    }
}
