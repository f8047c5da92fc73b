//! Names of vGPU types, MIG profiles, pools, partitions and templates.

use std::fmt;
use std::str::FromStr;

/// A vGPU type as sysfs names it: `nvidia-700`, `i915-GVTg_V5_4`. It is safe as one part of a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VgpuTypeId(String);

impl VgpuTypeId {
    pub fn nvidia(number: u32) -> Self {
        Self(format!("nvidia-{number}"))
    }

    /// Gives the id of a share's MIG instance, which is no vGPU.
    pub fn of_profile(profile: &MigProfileName) -> Self {
        Self(format!("mig-{profile}"))
    }

    /// Gives the id under which pools and Nova offer a card whole.
    pub fn of_whole_gpu(id: super::PciDeviceId) -> Self {
        Self(format!("pci-{:04x}-{:04x}", id.vendor, id.device))
    }

    /// Gives the id of a share outside MIG, which is no vGPU either.
    pub fn library() -> Self {
        Self("library".to_owned())
    }

    pub fn mps() -> Self {
        Self("mps".to_owned())
    }

    /// Gives the id of a MIG profile, or of a share, on one model of card alone.
    pub fn on_card(&self, card: super::PciDeviceId) -> Self {
        Self(format!("{}_{:04x}", self.0, card.device))
    }

    /// Undoes [`Self::on_card`].
    pub fn on_any_card(&self) -> Self {
        Self(self.0.split('_').next().unwrap_or_default().to_owned())
    }

    /// Gives the id that NVML and `current_vgpu_type` use.
    pub fn nvidia_number(&self) -> Option<u32> {
        self.0.strip_prefix("nvidia-")?.parse().ok()
    }
}

super::string_wrapper!(VgpuTypeId);

impl FromStr for VgpuTypeId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_.+".contains(&b));
        if is_plain && !text.is_empty() && !text.starts_with('.') {
            Ok(Self(text.to_owned()))
        } else {
            Err(format!("{text:?} is not an mdev type such as nvidia-700"))
        }
    }
}
super::serde_as_text!(VgpuTypeId, "TypeId");

/// The name of a pool, a partition or a template. It is safe as one part of a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName(String);

impl ObjectName {
    const MAX_BYTES: usize = 128;

    /// Names the partition that a request holds.
    pub fn of_request(id: u64) -> Self {
        Self(format!("request-{id}"))
    }

    /// Names the partition of one of the devices of a claim in Kubernetes.
    pub fn of_claim(uid: uuid::Uuid, index: usize) -> Self {
        Self(format!("claim-{uid}-{index}"))
    }

    /// Names a share that `share run` makes.
    pub fn of_run(random: uuid::Uuid) -> Self {
        Self(format!("run-{:08x}", random.as_fields().0))
    }

    /// Names a partition that keeps devices whose owner is not known.
    pub fn of_recovered(serial: u64) -> Self {
        Self(format!("recovered-{serial}"))
    }

    pub fn is_of_a_run(&self) -> bool {
        self.0
            .strip_prefix("run-")
            .is_some_and(|id| id.len() == 8 && id.bytes().all(|b| b.is_ascii_hexdigit()))
    }

    pub fn is_of_a_request(&self) -> bool {
        self.0
            .strip_prefix("request-")
            .is_some_and(|id| id.bytes().all(|b| b.is_ascii_digit()))
    }
}

super::string_wrapper!(ObjectName);

impl FromStr for ObjectName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
        if is_plain
            && text.len() <= Self::MAX_BYTES
            && text.starts_with(is_alphanumeric)
            && text.ends_with(is_alphanumeric)
        {
            return Ok(Self(text.to_owned()));
        }
        let shown: String = text.chars().take(64).collect();
        let max_bytes = Self::MAX_BYTES;
        Err(format!(
            "{shown:?} is not a name of 1 to {max_bytes} letters and digits, with - _ . between them"
        ))
    }
}

super::serde_as_text!(ObjectName, "Name");

/// A vGPU type as an operator wrote it. Only a GPU's catalogue can say which type that is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VgpuTypeRef(String);

impl VgpuTypeRef {
    pub fn new(text: &str) -> Self {
        let text = super::pasted_identifier(text);
        Self(Vec::from_iter(text.split_whitespace()).join(" "))
    }

    /// Says whether this names the type, exactly but for case. A listing's `nvidia-700 GRID A100D-2-20C` counts if both
    /// halves agree.
    pub fn matches(&self, id: &VgpuTypeId, name: &str) -> bool {
        let is_id = |text: &str| {
            let number = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
                Some(hex) => u32::from_str_radix(hex, 16).ok(),
                None => text.parse().ok(),
            };
            text.eq_ignore_ascii_case(id.as_str())
                || number.is_some() && number == id.nvidia_number()
        };
        let spellings = [name, without_brand(name), short_name(name)];
        let is_name = |text: &str| {
            spellings
                .iter()
                .any(|spelling| text.eq_ignore_ascii_case(spelling))
        };
        let is_both = |(first, rest): (&str, &str)| {
            is_id(first.trim_end_matches(':')) && is_name(rest.trim_matches([':', ' ', '(', ')']))
        };
        is_id(&self.0) || is_name(&self.0) || self.0.split_once(' ').is_some_and(is_both)
    }
}

super::string_wrapper!(VgpuTypeRef);

/// Returns the name that NVIDIA's tools know a type by, which is its last word: `DC-12Q` for
/// `NVIDIA RTX Pro 6000 Blackwell DC-12Q`. A last word without a hyphen is no name by itself.
pub fn short_name(name: &str) -> &str {
    match name.rsplit_once(' ') {
        Some((_, last)) if last.contains('-') => last,
        _ => without_brand(name),
    }
}

/// Returns a type's name without the `GRID` or `NVIDIA` in front.
pub fn without_brand(name: &str) -> &str {
    name.strip_prefix("GRID ")
        .or_else(|| name.strip_prefix("NVIDIA "))
        .unwrap_or(name)
}

/// A GPU instance profile: `2g.20gb`, `1g.10gb+me`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MigProfileName {
    pub slices: u32,
    pub gigabytes: u32,
    pub suffix: &'static str,
}

impl fmt::Display for MigProfileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!(
            "{}g.{}gb{}",
            self.slices, self.gigabytes, self.suffix
        ))
    }
}

impl FromStr for MigProfileName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (slices, rest) = text.split_once("g.")?;
            let (gigabytes, suffix) = rest.split_once("gb")?;
            // Kubernetes resource names cannot hold a plus, and have a dot for it.
            let suffix = suffix
                .strip_prefix('.')
                .map_or_else(|| suffix.to_owned(), |rest| format!("+{rest}"));
            let suffix = ["", "+me", "+me.all", "+gfx", "-me"]
                .into_iter()
                .find(|known| *known == suffix)?;
            Some(Self {
                slices: slice_count(slices)?,
                gigabytes: gigabytes.parse().ok()?,
                suffix,
            })
        };
        parse().ok_or_else(|| {
            format!("{text:?} is not a MIG profile such as 2g.20gb, 1g.10gb+me or 1c.2g.20gb")
        })
    }
}
super::serde_as_text!(MigProfileName, "ProfileName");

fn slice_count(text: &str) -> Option<u32> {
    text.parse().ok().filter(|count| (1..=8).contains(count))
}

/// A key of `mig_devices`: one compute instance, and the GPU instance around it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MigDeviceName {
    pub profile: MigProfileName,
    pub compute_slices: u32,
}

impl fmt::Display for MigDeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.compute_slices != self.profile.slices {
            write!(f, "{}c.", self.compute_slices)?;
        }
        self.profile.fmt(f)
    }
}

/// The parser also takes nvidia-smi's `MIG 2g.20gb` and Kubernetes' `nvidia.com/mig-2g.20gb`.
impl FromStr for MigDeviceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let bare = lower
            .trim_start_matches("nvidia.com/")
            .trim_start_matches("mig")
            .trim_start_matches([' ', '-']);
        let Some((compute, profile)) = bare.split_once("c.") else {
            let profile: MigProfileName = bare.parse()?;
            return Ok(Self {
                compute_slices: profile.slices,
                profile,
            });
        };
        let profile: MigProfileName = profile.parse()?;
        match slice_count(compute) {
            Some(slices) if slices == profile.slices || 2 * slices <= profile.slices + 1 => {
                Ok(Self {
                    profile,
                    compute_slices: slices,
                })
            }
            _ => Err(format!(
                "{text:?} is not a MIG device: a compute instance in {profile} has all its slices or at most {}",
                profile.slices.div_ceil(2)
            )),
        }
    }
}

/// The name of a domain that a request may start.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuestName(String);

super::string_wrapper!(GuestName);

impl FromStr for GuestName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !(1..=200).contains(&text.len())
            || text.contains(|c| c == '/' || super::is_control_character(c))
        {
            return Err("a guest's name is one line of 1 to 200 bytes, with no slash".to_owned());
        }
        // virsh tries a name as an id and as a UUID first, and would find another domain.
        let digits: String = text
            .chars()
            .filter(|c| !matches!(c, '-' | '+' | ' '))
            .collect();
        if digits.bytes().all(|byte| byte.is_ascii_digit())
            || digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            return Err(format!(
                "{text:?} could be taken for another domain's id or UUID"
            ));
        }
        Ok(Self(text.to_owned()))
    }
}
super::serde_as_text!(GuestName, "GuestName");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_matched_exactly_in_every_spelling() {
        let names =
            |text| VgpuTypeRef::new(text).matches(&VgpuTypeId::nvidia(699), "GRID A100D-1-10C");
        for text in [
            "nvidia-699",
            "NVIDIA-699",
            "699",
            "0x2bb",
            "grid  a100d-1-10c",
            "A100D-1-10C",
        ] {
            assert!(names(text), "{text}");
        }
        assert!(names("nvidia-699 GRID A100D-1-10C") && names("699   : GRID A100D-1-10C"));
        for text in [
            "nvidia-69",
            "A100D-1-10",
            "A100D-1-10CME",
            "1-10C",
            "nvidia-700 GRID A100D-1-10C",
            "",
        ] {
            assert!(!names(text), "{text}");
        }
    }

    #[test]
    fn a_name_of_many_words_is_also_known_by_its_last() {
        let full = "NVIDIA RTX Pro 6000 Blackwell DC-1-8Q";
        let names = |text| VgpuTypeRef::new(text).matches(&VgpuTypeId::nvidia(1555), full);
        assert!(names(full) && names("RTX Pro 6000 Blackwell DC-1-8Q") && names("dc-1-8q"));
        assert!(!names("1-8Q") && !names("DC-8Q") && !names("Blackwell DC-1-8Q"));
        assert_eq!(short_name("NVIDIA GeForce RTX 3050"), "GeForce RTX 3050");
    }

    #[test]
    fn mig_device_names_are_read_to_one_spelling() {
        for (text, name) in [
            ("MIG 2g.20gb", "2g.20gb"),
            ("1G.10GB+ME", "1g.10gb+me"),
            ("nvidia.com/mig-1g.10gb.me", "1g.10gb+me"),
            ("2c.2g.20gb", "2g.20gb"),
            ("4c.7g.80gb", "4c.7g.80gb"),
        ] {
            assert_eq!(text.parse::<MigDeviceName>().unwrap().to_string(), name);
        }
        for text in [
            "2g",
            "0g.10gb",
            "3c.4g.40gb",
            "1g.10gb+you",
            "4294967295c.1g.5gb",
        ] {
            assert!(text.parse::<MigDeviceName>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_type_id_cannot_leave_its_directory() {
        for text in ["", "..", "a/b", "a\n", "a]b"] {
            assert!(text.parse::<VgpuTypeId>().is_err(), "{text}");
        }
    }
}
