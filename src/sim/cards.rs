//! The cards that can be simulated. These are the only tables of cards in vgpuctl.
//!
//! Type ids, maxima, MIG placements and mixed-size slots are from NVIDIA's open kernel modules, user
//! guides and `nvidia-smi` listings. Assumed: the VF counts of the A100, A30 and H100, the H100's
//! VF offset and its time-sliced type ids, and the mixed-size slots of the A40 and T4.

use serde::{Deserialize, Serialize};

use super::Branch;
use crate::model::DeviceId;

/// The last is an Intel GPU with GVT-g: a plain mdev parent, with no NVML.
pub const MODELS: [&str; 8] = ["a100-80gb", "a100-40gb", "a30", "h100-80gb", "l40s", "a40", "t4", "gvt-g"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub name: String,
    pub id: DeviceId,
    #[serde(default)]
    pub subsystem_id: Option<DeviceId>,
    pub memory_mib: u64,
    pub total_vfs: u16,
    pub vf_offset: u32,
    pub vf_stride: u32,
    /// Its vGPUs sit on VFs. The T4 has VFs, and does not use them.
    pub sriov: bool,
    pub mixes_series: bool,
    pub mixes_sizes: bool,
    /// Ampere: a MIG mode change needs a reset, and is kept in the InfoROM.
    pub keeps_mig_mode: bool,
    pub profiles: Vec<Profile>,
    pub types: Vec<Type>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub index: u32,
    pub id: u32,
    pub slices: u32,
    pub max: u32,
    pub size: u32,
    pub starts: Vec<u32>,
    pub memory_mib: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Type {
    /// The directory in `mdev_supported_types`.
    pub dir: String,
    pub number: u32,
    pub name: String,
    pub framebuffer_mib: u64,
    pub max: u32,
    pub profile: Option<u32>,
    pub per_instance: u32,
    pub slot_size: u32,
    pub slots: Vec<u32>,
}

impl Card {
    pub fn type_by_dir(&self, dir: &str) -> Option<&Type> {
        self.types.iter().find(|kind| kind.dir == dir)
    }

    pub fn type_by_number(&self, number: u32) -> Option<&Type> {
        self.types.iter().find(|kind| kind.number == number)
    }

    pub fn profile(&self, id: u32) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.id == id)
    }

    fn add(&mut self, number: u32, name: String, gigabytes: u32, max: u32, profile: Option<u32>) {
        let total = u32::try_from(self.memory_mib / 1024).unwrap_or(0);
        let slots = if profile.is_none() { slots(total, gigabytes) } else { Vec::new() };
        let (dir, framebuffer_mib) = (format!("nvidia-{number}"), u64::from(gigabytes) * 1024);
        self.types.push(Type {
            dir,
            number,
            name,
            framebuffer_mib,
            max,
            profile,
            per_instance: 1,
            slot_size: gigabytes,
            slots,
        });
    }

    /// Time-sliced types of one series, numbered upwards from `first`.
    fn sliced(mut self, prefix: &str, series: &str, first: u32, sizes: &[u32]) -> Self {
        for (number, size) in (first..).zip(sizes) {
            let max = (u32::try_from(self.memory_mib / 1024).unwrap_or(0) / size).min(32);
            self.add(number, format!("{prefix}-{size}{series}"), *size, max, None);
        }
        self
    }

    /// One MIG-backed type for each profile, in the order of `profiles`.
    fn backed(mut self, prefix: &str, numbers: &[u32]) -> Self {
        let all = self.profiles.iter().map(|profile| profile.size).max().unwrap_or(1);
        for (profile, number) in self.profiles.clone().iter().zip(numbers) {
            let gigabytes = u32::try_from(self.memory_mib / 1024).unwrap_or(0) * profile.size / all;
            let media = if matches!(profile.index, 7 | 8) { "ME" } else { "" };
            self.add(
                *number,
                format!("{prefix}-{}-{gigabytes}C{media}", profile.slices),
                gigabytes,
                profile.max,
                Some(profile.id),
            );
        }
        self
    }
}

/// Where a vGPU of `size` GB may start in mixed-size mode, on a card of `total` GB.
fn slots(total: u32, size: u32) -> Vec<u32> {
    let twice =
        |half: &[u32]| half.iter().copied().chain(half.iter().map(|start| start + total / 2)).collect();
    match (total, size) {
        (80, 16) => vec![0, 24, 40, 64],
        (80, 8) => twice(&[0, 12, 20, 32]),
        (80, 4) => twice(&[0, 6, 10, 16, 20, 26, 30, 36]),
        (48, 16) => vec![0, 32],
        (48, 8) => vec![0, 16, 24, 40],
        (48, 4) => twice(&[0, 8, 12, 20]),
        (48, 2) => twice(&[0, 4, 6, 10, 12, 16, 18, 22]),
        (48, 1) => twice(&[0, 5, 6, 11, 12, 17, 18, 23]),
        (40, 8) => vec![0, 12, 20, 32],
        (40, 4) => twice(&[0, 6, 10, 16]),
        (24, 8) => vec![0, 16],
        (24, 4) => vec![0, 8, 12, 20],
        _ => (0..total / size).map(|n| n * size).collect(),
    }
}

/// Index, id, compute slices, maximum, memory slices, starts.
type Row = (u32, u32, u32, u32, u32, &'static [u32]);

const SEVEN_SLICES: [Row; 7] = [
    (0, 19, 1, 7, 1, &[0, 1, 2, 3, 4, 5, 6]),
    (1, 14, 2, 3, 2, &[0, 2, 4]),
    (2, 9, 3, 2, 4, &[0, 4]),
    (3, 5, 4, 1, 4, &[0]),
    (4, 0, 7, 1, 8, &[0]),
    (7, 20, 1, 1, 1, &[0, 1, 2, 3, 4, 5, 6]),
    (9, 15, 1, 4, 2, &[0, 2, 4, 6]),
];
const FOUR_SLICES: [Row; 5] = [
    (0, 14, 1, 4, 1, &[0, 1, 2, 3]),
    (1, 5, 2, 2, 2, &[0, 2]),
    (3, 0, 4, 1, 4, &[0]),
    (7, 21, 1, 1, 1, &[0, 1, 2, 3]),
    (8, 6, 2, 1, 2, &[0, 2]),
];

pub fn card(model: &str, branch: Branch) -> Option<Card> {
    let base = |name: &str, device: u16, gigabytes: u64, total_vfs: u16, rows: &[Row]| {
        let all = rows.iter().map(|row| u64::from(row.4)).max().unwrap_or(1);
        // An instance has a little less than its share of the memory.
        let profile = |&(index, id, slices, max, size, starts): &Row| {
            let memory_mib = gigabytes * 1024 * u64::from(size) / all - 256 - 64 * u64::from(size);
            Profile { index, id, slices, max, size, starts: starts.to_vec(), memory_mib }
        };
        Card {
            name: name.to_owned(),
            id: DeviceId { vendor: DeviceId::NVIDIA, device },
            subsystem_id: None,
            memory_mib: gigabytes * 1024,
            total_vfs,
            vf_offset: 4,
            vf_stride: 1,
            sriov: true,
            mixes_series: branch != Branch::R535,
            mixes_sizes: branch != Branch::R535,
            keeps_mig_mode: true,
            profiles: rows.iter().map(profile).collect(),
            types: Vec::new(),
        }
    };
    const SIZES_48: [u32; 10] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 48];
    const SIZES_16: [u32; 5] = [1, 2, 4, 8, 16];
    let mut card = match model {
        "a100-80gb" => base("NVIDIA A100 80GB PCIe", 0x20b5, 80, 20, &SEVEN_SLICES)
            .sliced("GRID A100D", "C", 692, &[4, 8, 10, 16, 20, 40, 80])
            .backed("GRID A100D", &[699, 700, 701, 702, 703, 707, 1054]),
        "a100-40gb" => base("NVIDIA A100-PCIE-40GB", 0x20f1, 40, 16, &SEVEN_SLICES)
            .sliced("GRID A100", "C", 468, &[4, 5, 8, 10, 20, 40])
            .backed("GRID A100", &[474, 475, 476, 477, 478, 706, 1053]),
        "a30" => base("NVIDIA A30", 0x20b7, 24, 8, &FOUR_SLICES)
            .sliced("NVIDIA A30", "C", 684, &[4, 6, 8, 12, 24])
            .backed("NVIDIA A30", &[689, 690, 691, 708, 1052]),
        "h100-80gb" => Card {
            vf_offset: 2,
            keeps_mig_mode: false,
            ..base("NVIDIA H100 PCIe", 0x2331, 80, 32, &SEVEN_SLICES)
        }
        .sliced("NVIDIA H100", "C", 9001, &[4, 5, 8, 10, 16, 20, 40, 80])
        .backed("NVIDIA H100", &[821, 822, 823, 824, 825, 993, 1059]),
        "l40s" => base("NVIDIA L40S", 0x26b9, 48, 32, &[])
            .sliced("NVIDIA L40S", "B", 1145, &[1, 2])
            .sliced("NVIDIA L40S", "Q", 1147, &SIZES_48)
            .sliced("NVIDIA L40S", "A", 1157, &SIZES_48)
            .sliced("NVIDIA L40S", "B", 2164, if branch == Branch::R580 { &[3] } else { &[] }),
        "a40" => base("NVIDIA A40", 0x2235, 48, 32, &[])
            .sliced("NVIDIA A40", "B", 555, &[1, 2])
            .sliced("NVIDIA A40", "Q", 557, &SIZES_48)
            .sliced("NVIDIA A40", "A", 567, &SIZES_48),
        "t4" => Card { sriov: false, ..base("Tesla T4", 0x1eb8, 16, 16, &[]) }
            .sliced("GRID T4", "B", 222, &[1, 2])
            .sliced("GRID T4", "B4", 224, &[2])
            .sliced("GRID T4", "B4", 252, &[1])
            .sliced("GRID T4", "A", 225, &SIZES_16)
            .sliced("GRID T4", "Q", 230, &SIZES_16)
            .sliced("GRID T4", "C", 319, &[4, 8, 16]),
        "gvt-g" => gvt_g(base("UHD Graphics 630", 0x3e92, 1, 0, &[])),
        _ => return None,
    };
    card.types.sort_by_key(|kind| kind.number);
    Some(card)
}

fn gvt_g(base: Card) -> Card {
    let kind = |max: u32| Type {
        dir: format!("i915-GVTg_V5_{max}"),
        number: max,
        name: format!("GVTg_V5_{max}"),
        framebuffer_mib: u64::from(1024 / max),
        max,
        profile: None,
        per_instance: 1,
        slot_size: 0,
        slots: Vec::new(),
    };
    let id = DeviceId { vendor: 0x8086, ..base.id };
    Card { id, sriov: false, mixes_series: false, mixes_sizes: false, types: vec![kind(4), kind(8)], ..base }
}
