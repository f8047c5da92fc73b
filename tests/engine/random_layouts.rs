//! Random layouts that fit according to the simulator's tables, generated without the planner.

use std::collections::BTreeMap;

use fastrand::Rng;
use vgpuctl_core::model::{DeviceRef, PciAddress};
use vgpuctl_host::definitions;
use vgpuctl_sim::{
    CARD_MODELS, DriverBranch, SimCardModel, SimDriverInterface, SimMigProfile, SimVgpuType,
};

use crate::{SimTestRig, first_gpu, gpu_config_for};

/// A definition, and what the simulator must hold once it has been applied.
#[derive(Clone, Debug)]
pub struct RandomLayout {
    gpu: PciAddress,
    pub config: String,
    types: Vec<String>,
    profiles: Vec<u32>,
    params: Option<&'static str>,
    /// The scheduler policy is given by the number that NVML uses for it.
    policy: Option<u32>,
    passthrough: bool,
}

pub fn profile_name(card: &SimCardModel, profile: &SimMigProfile) -> String {
    let total_slices = card.profiles.iter().map(|other| other.size).max().unwrap();
    let gigabytes = (card.memory_mib / 1024 * u64::from(profile.size)
        + u64::from(total_slices / 2))
        / u64::from(total_slices);
    let suffix = match profile.index {
        7 | 8 => "+me",
        10..=12 => "+gfx",
        13 | 14 => "-me",
        15 | 16 => "+me.all",
        _ => "",
    };
    format!("{}g.{gigabytes}gb{suffix}", profile.slices)
}

fn has_media_engines(profile: &SimMigProfile) -> bool {
    matches!(profile.index, 7 | 8 | 15 | 16)
}

/// A set of MIG instances on one GPU, each as its profile and its first slice.
pub type MigArrangement<'a> = Vec<(&'a SimMigProfile, u32)>;

/// Returns every legal arrangement of MIG instances, by a search slice by slice.
pub fn all_arrangements(card: &SimCardModel) -> Vec<MigArrangement<'_>> {
    fn extend_from<'a>(
        card: &'a SimCardModel,
        slice: u32,
        partial: &mut MigArrangement<'a>,
        arrangements: &mut Vec<MigArrangement<'a>>,
    ) {
        if card.profiles.iter().all(|profile| slice >= profile.size) {
            arrangements.push(partial.clone());
            return;
        }
        extend_from(card, slice + 1, partial, arrangements);
        for profile in card
            .profiles
            .iter()
            .filter(|profile| profile.starts.contains(&slice))
        {
            let siblings = partial
                .iter()
                .filter(|(other, _)| other.id == profile.id)
                .count();
            let media_taken = has_media_engines(profile)
                && partial.iter().any(|(other, _)| has_media_engines(other));
            if siblings < profile.max as usize && !media_taken {
                partial.push((profile, slice));
                extend_from(card, slice + profile.size, partial, arrangements);
                partial.pop();
            }
        }
    }
    let mut arrangements = Vec::new();
    extend_from(card, 0, &mut Vec::new(), &mut arrangements);
    arrangements
}

/// Formats a TOML table of how often each name occurs.
pub fn toml_counts(names: impl IntoIterator<Item = String>) -> String {
    let mut counts: BTreeMap<String, u32> = BTreeMap::new();
    for name in names {
        *counts.entry(name).or_default() += 1;
    }
    let entries: Vec<String> = counts
        .iter()
        .map(|(name, count)| format!("{name:?} = {count}"))
        .collect();
    format!("{{ {} }}", entries.join(", "))
}

/// Removes the pinned slot from `params`. No random layout asks for one, and no guest can see it.
pub fn without_pinned_slot(params: &str) -> String {
    params
        .split(',')
        .filter(|pair| !pair.starts_with("vgpu-placement-id="))
        .collect::<Vec<_>>()
        .join(",")
}

pub const DRIVER_VARIANTS: [(SimDriverInterface, DriverBranch); 5] = [
    (SimDriverInterface::Mdev, DriverBranch::R580),
    (SimDriverInterface::Mdev, DriverBranch::R535),
    (SimDriverInterface::Vfio, DriverBranch::R580),
    (SimDriverInterface::Mdev, DriverBranch::R550),
    (SimDriverInterface::Vfio, DriverBranch::R550),
];

pub fn random_host(rng: &mut Rng) -> SimTestRig {
    let (interface, branch) = *rng.choice(&DRIVER_VARIANTS).unwrap();
    SimTestRig::new(&[rng.choice(CARD_MODELS).unwrap()], interface, branch)
}

fn random_mixed_sizes<'a>(rng: &mut Rng, time_sliced: &[&'a SimVgpuType]) -> Vec<&'a SimVgpuType> {
    let mut placed: Vec<(&SimVgpuType, u32)> = Vec::new();
    for _ in 0..rng.usize(2..9) {
        let vgpu_type = *rng.choice(time_sliced).unwrap();
        let start = *rng.choice(&vgpu_type.slots).unwrap();
        if placed.iter().all(|(other, other_start)| {
            start >= other_start + other.slot_size || *other_start >= start + vgpu_type.slot_size
        }) {
            placed.push((vgpu_type, start));
        }
    }
    placed.into_iter().map(|(vgpu_type, _)| vgpu_type).collect()
}

/// Writes `types` as either the `vgpus` or the `virtual_functions` key of a definition.
fn random_vgpus_key(rng: &mut Rng, card: &SimCardModel, types: &[&SimVgpuType]) -> String {
    if !card.sriov || types.is_empty() || rng.bool() {
        return format!(
            "vgpus = {}\n",
            toml_counts(types.iter().map(|vgpu_type| vgpu_type.name.clone()))
        );
    }
    // There are so few VFs to choose from that two layouts often use the same one.
    let mut vfs: Vec<usize> = (0..usize::from(card.total_vfs).min(types.len() + 2)).collect();
    rng.shuffle(&mut vfs);
    let entry = |(vgpu_type, vf): (&&SimVgpuType, usize)| {
        format!("{{ mdev_type = {:?}, index = {vf} }}", vgpu_type.dir)
    };
    format!(
        "virtual_functions = [{}]\n",
        types
            .iter()
            .zip(vfs)
            .map(entry)
            .collect::<Vec<_>>()
            .join(", ")
    )
}

impl RandomLayout {
    pub fn generate(rng: &mut Rng, rig: &SimTestRig) -> Self {
        Self::generate_for(first_gpu(), rng, rig)
    }

    pub fn generate_for(gpu: PciAddress, rng: &mut Rng, rig: &SimTestRig) -> Self {
        let card = &rig.sim.view(|state| state.card_at(gpu).clone());
        let time_sliced: Vec<&SimVgpuType> = card
            .types
            .iter()
            .filter(|vgpu_type| vgpu_type.profile.is_none())
            .collect();
        let mut body = String::new();
        let mut layout = Self {
            gpu,
            config: String::new(),
            types: Vec::new(),
            profiles: Vec::new(),
            params: None,
            policy: None,
            passthrough: false,
        };
        let types: Vec<&SimVgpuType> = match rng.u32(0..20) {
            0 => {
                return Self {
                    config: gpu_config_for(gpu, "passthrough = true"),
                    passthrough: true,
                    ..layout
                };
            }
            1 => Vec::new(),
            2..=13 if !card.profiles.is_empty() => {
                let instances = rng.choice(all_arrangements(card)).unwrap();
                let type_backed_by = |id| {
                    card.types.iter().find(|vgpu_type| {
                        vgpu_type.profile == Some(id) && vgpu_type.per_instance == 1
                    })
                };
                let mut types: Vec<&SimVgpuType> = instances
                    .iter()
                    .filter_map(|(profile, _)| type_backed_by(profile.id))
                    .collect();
                layout.profiles = instances.iter().map(|(profile, _)| profile.id).collect();
                // An instance that backs no type has to be asked for by name.
                if rng.bool() || types.len() < instances.len() {
                    let names = instances
                        .iter()
                        .map(|(profile, _)| profile_name(card, profile));
                    body += &format!("mig_devices = {}\n", toml_counts(names));
                    types.retain(|_| rng.u32(0..4) > 0);
                }
                types
            }
            8..=16 if card.mixes_sizes => {
                layout.policy = Some(1);
                random_mixed_sizes(rng, &time_sliced)
            }
            _ => {
                let policy = rng.u32(1..=3);
                if card.id.is_nvidia() && rng.bool() {
                    layout.policy = Some(policy);
                }
                let vgpu_type = *rng.choice(&time_sliced).unwrap();
                vec![vgpu_type; rng.usize(1..=vgpu_type.max.min(8) as usize)]
            }
        };
        body += &random_vgpus_key(rng, card, &types);
        if let Some(policy) = layout.policy {
            let name = ["best-effort", "equal-share", "fixed-share"][policy as usize - 1];
            body += &format!("scheduler = {{ policy = {name:?} }}\n");
        }
        if card.id.is_nvidia() && rng.u32(0..4) == 0 {
            layout.params = rng.choice(["frame_rate_limiter=0", "enable_uvm=1", ""]);
            body += &format!("params = {{ {} }}\n", layout.params.unwrap());
        }
        layout.types = types
            .iter()
            .map(|vgpu_type| vgpu_type.dir.clone())
            .collect();
        Self {
            config: gpu_config_for(gpu, &body),
            ..layout
        }
    }

    /// Returns the entries of the definition's `virtual_functions`.
    fn vf_entries(&self) -> Vec<toml::Value> {
        let config: toml::Table = self.config.parse().unwrap();
        let entries = config["vgpu_definitions"][0].get("virtual_functions");
        entries
            .map(|entries| entries.as_array().unwrap().clone())
            .unwrap_or_default()
    }

    pub fn is_met_on(&self, rig: &SimTestRig) -> bool {
        fn same_in_any_order<T: Ord>(mut a: Vec<T>, mut b: Vec<T>) -> bool {
            a.sort();
            b.sort();
            a == b
        }
        let mdevs = rig
            .devices(self.gpu)
            .into_iter()
            .filter(|device| matches!(device, DeviceRef::Mdev(_)));
        let mut defined = definitions::read_all(&rig.host.root).defined;
        defined.retain(|definition| {
            !definition.aside && definition.parent.parts().1 == self.gpu.parts().1
        });
        let is_defined = same_in_any_order(
            mdevs.collect(),
            defined
                .iter()
                .map(|definition| DeviceRef::Mdev(definition.uuid))
                .collect(),
        );
        rig.sim.view(|state| {
            let gpu = &state.gpus[&self.gpu];
            // The compute instances under a running guest are for that guest to change.
            let is_held_by_guest = |id| {
                let mut on_instance = gpu.vgpus.iter().filter(|vgpu| vgpu.instance == Some(id));
                on_instance.any(|vgpu| state.holder(state.device_ref(self.gpu, vgpu)).is_some())
            };
            let is_in_place = |entry: &toml::Value| {
                let matches_if_set = |key, actual: String| {
                    entry
                        .get(key)
                        .is_none_or(|expected| expected.as_str() == Some(&actual))
                };
                gpu.vgpus.iter().any(|vgpu| {
                    vgpu.vf.map(i64::from) == entry["index"].as_integer()
                        && matches_if_set("mdev_type", vgpu.kind.clone())
                        && vgpu
                            .uuid
                            .is_none_or(|uuid| matches_if_set("uuid", uuid.to_string()))
                })
            };
            let types = gpu.vgpus.iter().map(|vgpu| vgpu.kind.clone());
            let profiles = gpu.instances.iter().map(|instance| instance.profile);
            let has_whole_compute_instances = gpu
                .instances
                .iter()
                .all(|instance| instance.compute.len() == 1 || is_held_by_guest(instance.id));
            let are_vgpus_usable = gpu.vgpus.iter().all(|vgpu| {
                let device = state.device_ref(self.gpu, vgpu);
                state.describe_device(device).is_some()
            });
            let has_params = gpu.vgpus.iter().all(|vgpu| {
                self.params
                    .is_none_or(|params| without_pinned_slot(&vgpu.params) == params)
            });
            let is_passed_through = gpu.driver.as_deref() == Some("vfio-pci");
            is_defined
                && self.vf_entries().iter().all(is_in_place)
                && same_in_any_order(types.collect(), self.types.clone())
                && same_in_any_order(profiles.collect(), self.profiles.clone())
                && has_whole_compute_instances
                && are_vgpus_usable
                && has_params
                && self.policy.is_none_or(|policy| gpu.scheduler.0 == policy)
                && is_passed_through == self.passthrough
                && gpu.mig_mode == gpu.mig_pending
        })
    }

    #[track_caller]
    pub fn converge_on(&self, rig: &SimTestRig) {
        rig.converge(&self.config);
        let gpu = || rig.sim.view(|state| state.gpus[&self.gpu].clone());
        assert!(
            self.is_met_on(rig),
            "{}\n{:?}\n{}",
            self.config,
            gpu(),
            rig.driver_log().join("\n")
        );
    }
}
