//! What a GPU's driver says the GPU can be cut into.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ProfileName, SchedulerPolicy, SliceRange, TypeId, TypeRef};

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
    pub scheduler: Option<SchedulerLimits>,
    pub types: Vec<VgpuType>,
    /// Empty on a MIG-capable GPU whose driver lists them only while MIG mode is on.
    pub profiles: Vec<MigProfile>,
}

impl TypeCatalogue {
    pub fn vgpu_type(&self, id: &TypeId) -> Option<&VgpuType> {
        self.types.iter().find(|kind| kind.id == *id)
    }

    /// Returns the type that an operator means. As in NVIDIA's vgpu-device-manager, a MIG-backed type's name
    /// may end in its profile's attribute: `DC-1-24QGFX` is the `DC-1-24Q` that sits on a `1g.24gb+gfx`.
    pub fn type_named(&self, wanted: &TypeRef) -> Option<&VgpuType> {
        let has_attribute = |kind: &&VgpuType| {
            let attribute = match self
                .profile_under(&kind.id)
                .map(|profile| profile.name.suffix)
            {
                Some("+gfx") => "GFX",
                Some("+me") => "ME",
                Some("+me.all") => "MEALL",
                Some("-me") => "NOME",
                _ => return false,
            };
            wanted.names(&kind.id, &format!("{}{attribute}", kind.name))
        };
        let exact = self
            .types
            .iter()
            .find(|kind| wanted.names(&kind.id, &kind.name));
        exact.or_else(|| self.types.iter().find(has_attribute))
    }

    pub fn profile(&self, name: &ProfileName) -> Option<&MigProfile> {
        self.profiles.iter().find(|profile| profile.name == *name)
    }

    /// The profile of the MIG instance that a vGPU of this type sits on.
    pub fn profile_under(&self, id: &TypeId) -> Option<&MigProfile> {
        let backing = self.vgpu_type(id)?.backing?;
        self.profiles
            .iter()
            .find(|profile| Some(profile.id) == backing.profile_id)
    }

    /// The name for people, or else the id.
    pub fn type_name(&self, id: &TypeId) -> String {
        self.vgpu_type(id)
            .map_or_else(|| id.to_string(), |kind| kind.name.clone())
    }

    /// Whether a driver could have said this. The planner's sums and searches rely on it.
    pub fn is_sound(&self) -> bool {
        let are_within = |spans: &[SliceRange], end: u32| {
            spans.len() <= end as usize
                && spans.iter().all(|span| span.size > 0 && span.end() <= end)
        };
        let is_size = |mib: Option<u64>| mib.is_none_or(|mib| mib <= u32::MAX.into());
        let is_type = |kind: &VgpuType| {
            is_size(kind.framebuffer_mib)
                && are_within(&kind.slots, 1024)
                && kind.max_instances.is_none_or(|max| max <= 1024)
                && kind
                    .backing
                    .is_none_or(|backing| (1..=1024).contains(&backing.per_instance))
        };
        let is_profile = |profile: &MigProfile| {
            profile.max_instances <= 64
                && is_size(Some(profile.memory_mib))
                && are_within(&profile.placements, 64)
        };
        is_size(self.memory_mib)
            && self.types.len() <= 1024
            && self.profiles.len() <= 64
            && self.types.iter().all(is_type)
            && self.profiles.iter().all(is_profile)
    }

    /// What vGPUs can have in all.
    pub fn framebuffer_mib(&self) -> Option<u64> {
        self.types
            .iter()
            .filter_map(|kind| kind.framebuffer_mib)
            .max()
            .or(self.memory_mib)
    }

    /// The part of the GPU's compute that an instance has, rounded down.
    pub fn percent_of(&self, profile: &ProfileName) -> u32 {
        let all = self
            .profiles
            .iter()
            .map(|own| own.name.slices)
            .max()
            .unwrap_or(0);
        profile.slices * 100 / all.max(profile.slices).max(1)
    }

    pub fn memory_slices(&self) -> u32 {
        self.profiles
            .iter()
            .flat_map(|p| &p.placements)
            .map(|span| span.end())
            .max()
            .unwrap_or(0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VgpuType {
    pub id: TypeId,
    pub name: String,
    pub framebuffer_mib: Option<u64>,
    /// How many fit on an empty GPU in equal-size mode, where the driver says.
    pub max_instances: Option<u32>,
    /// `None` for a time-sliced type.
    pub backing: Option<MigBacking>,
    /// Where it may sit in mixed-size mode.
    pub slots: Vec<SliceRange>,
}

impl VgpuType {
    pub fn short_name(&self) -> &str {
        super::names::short_name(&self.name)
    }

    /// The letter after the size: `Q` in `T4-4Q`, `B` in `T4-2B4`.
    pub fn series(&self) -> Option<char> {
        self.name
            .rsplit('-')
            .next()?
            .chars()
            .find(|c| !c.is_ascii_digit())
    }
}

/// What a type is licensed for: workstations, compute, desktops or applications.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub enum Series {
    Q,
    C,
    B,
    A,
}

impl Series {
    /// In the order of preference.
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

impl std::fmt::Display for Series {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.letter().fmt(f)
    }
}

impl std::str::FromStr for Series {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let letter = text
            .to_ascii_uppercase()
            .trim_end_matches("-SERIES")
            .parse()
            .ok();
        let found = Self::ALL
            .into_iter()
            .find(|series| Some(series.letter()) == letter);
        found.ok_or_else(|| format!("{text:?} is not a vGPU series"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigBacking {
    /// `None` where only sysfs could be asked.
    pub profile_id: Option<u32>,
    /// How many vGPUs of the type share one MIG instance.
    pub per_instance: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigProfile {
    pub name: ProfileName,
    /// NVML's profile id, which is not the index it is looked up by.
    pub id: u32,
    pub max_instances: u32,
    #[serde(default)]
    pub memory_mib: u64,
    /// In memory slices.
    pub placements: Vec<SliceRange>,
}

impl MigProfile {
    /// What a pool calls a bare instance of it.
    pub fn type_id(&self) -> TypeId {
        TypeId::of_profile(&self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchedulerLimits {
    pub policies: Vec<SchedulerPolicy>,
    pub min_time_slice_ms: u32,
    pub max_time_slice_ms: u32,
}
