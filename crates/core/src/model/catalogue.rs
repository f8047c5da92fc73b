//! The vGPU types and MIG profiles that a GPU's driver offers.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{MigProfileName, SliceRange, VgpuSchedulerPolicy, VgpuTypeId, VgpuTypeRef};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypeCatalogue {
    pub memory_mib: Option<u64>,
    /// The driver is one that makes vGPUs, even if it has not loaded its types yet.
    pub vgpu_host: bool,
    /// vGPUs sit on VFs, one each, and not on the GPU itself.
    pub sriov: bool,
    pub mig_capable: bool,
    /// Types of one size but different series may share the GPU.
    pub mixes_series: bool,
    /// The GPU has a mixed-size mode.
    pub mixes_sizes: bool,
    /// The driver itself divides the memory among plain VFs, so a type comes only in its maximum number.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_only_equal_vfs: bool,
    pub scheduler: Option<VgpuSchedulerLimits>,
    pub types: Vec<VgpuType>,
    /// The list is empty on a MIG-capable GPU whose driver lists profiles only while MIG mode is on.
    pub profiles: Vec<MigProfile>,
}

impl TypeCatalogue {
    /// Gives the MIG profiles that have no suffix such as `+me`.
    pub fn plain_profiles(&self) -> impl Iterator<Item = &MigProfile> {
        self.profiles
            .iter()
            .filter(|profile| profile.name.suffix.is_empty())
    }

    pub fn vgpu_type(&self, id: &VgpuTypeId) -> Option<&VgpuType> {
        self.types.iter().find(|vgpu_type| vgpu_type.id == *id)
    }

    /// Returns the type that an operator means. As in NVIDIA's vgpu-device-manager, a MIG-backed type's name
    /// may end in its profile's attribute: `DC-1-24QGFX` is the `DC-1-24Q` that sits on a `1g.24gb+gfx`.
    pub fn type_named(&self, wanted: &VgpuTypeRef) -> Option<&VgpuType> {
        let has_attribute = |vgpu_type: &&VgpuType| {
            let attribute = match self
                .backing_profile(&vgpu_type.id)
                .map(|profile| profile.name.suffix)
            {
                Some("+gfx") => "GFX",
                Some("+me") => "ME",
                Some("+me.all") => "MEALL",
                Some("-me") => "NOME",
                _ => return false,
            };
            wanted.matches(&vgpu_type.id, &format!("{}{attribute}", vgpu_type.name))
        };
        let exact = self
            .types
            .iter()
            .find(|vgpu_type| wanted.matches(&vgpu_type.id, &vgpu_type.name));
        exact.or_else(|| self.types.iter().find(has_attribute))
    }

    pub fn profile(&self, name: &MigProfileName) -> Option<&MigProfile> {
        self.profiles.iter().find(|profile| profile.name == *name)
    }

    /// Gives the profile of the MIG instance that a vGPU of this type sits on.
    pub fn backing_profile(&self, id: &VgpuTypeId) -> Option<&MigProfile> {
        let backing = self.vgpu_type(id)?.backing?;
        self.profiles
            .iter()
            .find(|profile| Some(profile.id) == backing.profile_id)
    }

    /// Gives the type's name for people, or else its id.
    pub fn type_name(&self, id: &VgpuTypeId) -> String {
        self.vgpu_type(id)
            .map_or_else(|| id.to_string(), |vgpu_type| vgpu_type.name.clone())
    }

    /// Says whether a driver could have given this catalogue. The planner's sums and searches rely on these bounds.
    pub fn is_plausible(&self) -> bool {
        let are_within = |spans: &[SliceRange], end: u32| {
            spans.len() <= end as usize
                && spans.iter().all(|span| span.size > 0 && span.end() <= end)
        };
        let is_valid_size = |mib: Option<u64>| mib.is_none_or(|mib| mib <= u32::MAX.into());
        let is_valid_type = |vgpu_type: &VgpuType| {
            is_valid_size(vgpu_type.framebuffer_mib)
                && are_within(&vgpu_type.slots, 1024)
                && vgpu_type.max_instances.is_none_or(|max| max <= 1024)
                && vgpu_type
                    .backing
                    .is_none_or(|backing| (1..=1024).contains(&backing.per_instance))
        };
        let is_valid_profile = |profile: &MigProfile| {
            profile.max_instances <= 64
                && is_valid_size(Some(profile.memory_mib))
                && are_within(&profile.placements, 64)
        };
        is_valid_size(self.memory_mib)
            && self.types.len() <= 1024
            && self.profiles.len() <= 64
            && self.types.iter().all(is_valid_type)
            && self.profiles.iter().all(is_valid_profile)
    }

    /// Gives the framebuffer that all vGPUs together can have.
    pub fn framebuffer_mib(&self) -> Option<u64> {
        self.types
            .iter()
            .filter_map(|vgpu_type| vgpu_type.framebuffer_mib)
            .max()
            .or(self.memory_mib)
    }

    /// Gives the percentage of the GPU's compute that an instance has, rounded down.
    pub fn percent_of(&self, profile: &MigProfileName) -> u32 {
        let gpu_slices = self
            .profiles
            .iter()
            .map(|other| other.name.slices)
            .max()
            .unwrap_or(0);
        profile.slices * 100 / gpu_slices.max(profile.slices).max(1)
    }

    pub fn memory_slices(&self) -> u32 {
        self.profiles
            .iter()
            .flat_map(|profile| &profile.placements)
            .map(|span| span.end())
            .max()
            .unwrap_or(0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VgpuType {
    pub id: VgpuTypeId,
    pub name: String,
    pub framebuffer_mib: Option<u64>,
    /// This many fit on an empty GPU in equal-size mode, if the driver tells it.
    pub max_instances: Option<u32>,
    /// A time-sliced type has no backing.
    pub backing: Option<MigBacking>,
    /// A vGPU of the type may have any of these framebuffer slots in mixed-size mode.
    pub slots: Vec<SliceRange>,
}

impl VgpuType {
    pub fn short_name(&self) -> &str {
        super::names::short_name(&self.name)
    }

    /// Gives the letter after the size: `Q` in `T4-4Q`, `B` in `T4-2B4`.
    pub fn series(&self) -> Option<char> {
        self.name
            .rsplit('-')
            .next()?
            .chars()
            .find(|c| !c.is_ascii_digit())
    }
}

/// What a type is licensed for: workstations, compute, desktops or applications.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[schema(as = Series)]
pub enum VgpuSeries {
    Q,
    C,
    B,
    A,
}

impl VgpuSeries {
    /// The series are in the order of preference.
    pub const ALL: [Self; 4] = [Self::Q, Self::C, Self::B, Self::A];

    pub fn letter(self) -> char {
        match self {
            Self::Q => 'Q',
            Self::C => 'C',
            Self::B => 'B',
            Self::A => 'A',
        }
    }
}

impl std::str::FromStr for VgpuSeries {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let letter = text
            .to_ascii_uppercase()
            .trim_end_matches("-SERIES")
            .parse()
            .ok();
        Self::ALL
            .into_iter()
            .find(|series| Some(series.letter()) == letter)
            .ok_or_else(|| format!("{text:?} is not a vGPU series"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigBacking {
    /// The id is `None` where only sysfs could be asked.
    pub profile_id: Option<u32>,
    /// This many vGPUs of the type share one MIG instance.
    pub per_instance: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigProfile {
    pub name: MigProfileName,
    /// This is NVML's profile id, which is not the index that the profile is looked up by.
    pub id: u32,
    pub max_instances: u32,
    #[serde(default)]
    pub memory_mib: u64,
    /// The placements are in memory slices.
    pub placements: Vec<SliceRange>,
}

impl MigProfile {
    /// Gives the id by which a pool knows a bare instance of the profile.
    pub fn type_id(&self) -> VgpuTypeId {
        VgpuTypeId::of_profile(&self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VgpuSchedulerLimits {
    pub policies: Vec<VgpuSchedulerPolicy>,
    pub min_time_slice_ms: u32,
    pub max_time_slice_ms: u32,
}
