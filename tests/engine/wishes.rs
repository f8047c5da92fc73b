//! Random layouts that fit by the simulator's tables, found without the planner.

use std::collections::BTreeMap;

use fastrand::Rng;
use vgpuctl_core::model::{DeviceRef, PciAddress};
use vgpuctl_host::definitions;
use vgpuctl_sim::{
    CARD_MODELS, CardModel, DriverBranch, DriverInterface, SimMigProfile, SimVgpuType,
};

use crate::{Rig, asking_of, first};

/// A definition, and what the simulator must hold once it has been applied.
#[derive(Clone, Debug)]
pub struct Wish {
    gpu: PciAddress,
    pub config: String,
    types: Vec<String>,
    profiles: Vec<u32>,
    params: Option<&'static str>,
    policy: Option<u32>,
    passthrough: bool,
}

pub fn profile_name(card: &CardModel, profile: &SimMigProfile) -> String {
    let all = card.profiles.iter().map(|other| other.size).max().unwrap();
    let gigabytes =
        (card.memory_mib / 1024 * u64::from(profile.size) + u64::from(all / 2)) / u64::from(all);
    let suffix = match profile.index {
        7 | 8 => "+me",
        10..=12 => "+gfx",
        13 | 14 => "-me",
        15 | 16 => "+me.all",
        _ => "",
    };
    format!("{}g.{gigabytes}gb{suffix}", profile.slices)
}

fn has_media(profile: &SimMigProfile) -> bool {
    matches!(profile.index, 7 | 8 | 15 | 16)
}

pub type Arrangement<'a> = Vec<(&'a SimMigProfile, u32)>;

/// Every legal arrangement of MIG instances, found slice by slice.
pub fn all_arrangements(card: &CardModel) -> Vec<Arrangement<'_>> {
    fn grow<'a>(
        card: &'a CardModel,
        at: u32,
        so_far: &mut Arrangement<'a>,
        all: &mut Vec<Arrangement<'a>>,
    ) {
        if card.profiles.iter().all(|profile| at >= profile.size) {
            return all.push(so_far.clone());
        }
        grow(card, at + 1, so_far, all);
        for profile in card
            .profiles
            .iter()
            .filter(|profile| profile.starts.contains(&at))
        {
            let siblings = so_far
                .iter()
                .filter(|(other, _)| other.id == profile.id)
                .count();
            let media_taken =
                has_media(profile) && so_far.iter().any(|(other, _)| has_media(other));
            if siblings < profile.max as usize && !media_taken {
                so_far.push((profile, at));
                grow(card, at + profile.size, so_far, all);
                so_far.pop();
            }
        }
    }
    let mut all = Vec::new();
    grow(card, 0, &mut Vec::new(), &mut all);
    all
}

/// A TOML table of how often each name occurs.
pub fn counts(names: impl IntoIterator<Item = String>) -> String {
    let mut counts: BTreeMap<String, u32> = BTreeMap::new();
    names
        .into_iter()
        .for_each(|name| *counts.entry(name).or_default() += 1);
    let entries: Vec<String> = counts
        .iter()
        .map(|(name, count)| format!("{name:?} = {count}"))
        .collect();
    format!("{{ {} }}", entries.join(", "))
}

/// Parameters without the pin to a slot, which no wish asks for and no guest can see.
pub fn unpinned(params: &str) -> String {
    params
        .split(',')
        .filter(|pair| !pair.starts_with("vgpu-placement-id="))
        .collect::<Vec<_>>()
        .join(",")
}

pub const DRIVERS: [(DriverInterface, DriverBranch); 5] = [
    (DriverInterface::Mdev, DriverBranch::R580),
    (DriverInterface::Mdev, DriverBranch::R535),
    (DriverInterface::Vfio, DriverBranch::R580),
    (DriverInterface::Mdev, DriverBranch::R550),
    (DriverInterface::Vfio, DriverBranch::R550),
];

pub fn any_host(rng: &mut Rng) -> Rig {
    let (flavour, branch) = *rng.choice(&DRIVERS).unwrap();
    Rig::new(&[rng.choice(CARD_MODELS).unwrap()], flavour, branch)
}

fn mixed_sizes<'a>(rng: &mut Rng, sliced: &[&'a SimVgpuType]) -> Vec<&'a SimVgpuType> {
    let mut placed: Vec<(&SimVgpuType, u32)> = Vec::new();
    for _ in 0..rng.usize(2..9) {
        let kind = *rng.choice(sliced).unwrap();
        let start = *rng.choice(&kind.slots).unwrap();
        if placed
            .iter()
            .all(|(other, at)| start >= at + other.slot_size || *at >= start + kind.slot_size)
        {
            placed.push((kind, start));
        }
    }
    placed.into_iter().map(|(kind, _)| kind).collect()
}

fn spell_vgpus(rng: &mut Rng, card: &CardModel, types: &[&SimVgpuType]) -> String {
    if !card.sriov || types.is_empty() || rng.bool() {
        return format!(
            "vgpus = {}\n",
            counts(types.iter().map(|kind| kind.name.clone()))
        );
    }
    // Few enough VFs to choose from that two wishes often meet on one.
    let mut vfs: Vec<usize> = (0..usize::from(card.total_vfs).min(types.len() + 2)).collect();
    rng.shuffle(&mut vfs);
    let entry = |(kind, vf): (&&SimVgpuType, usize)| {
        format!("{{ mdev_type = {:?}, index = {vf} }}", kind.dir)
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

impl Wish {
    pub fn any(rng: &mut Rng, rig: &Rig) -> Self {
        Self::any_for(first(), rng, rig)
    }

    pub fn any_for(gpu: PciAddress, rng: &mut Rng, rig: &Rig) -> Self {
        let card = &rig.sim.view(|state| state.card_at(gpu).clone());
        let sliced: Vec<&SimVgpuType> = card
            .types
            .iter()
            .filter(|kind| kind.profile.is_none())
            .collect();
        let (config, types, profiles, mut body): (_, _, _, String) = Default::default();
        let mut wish = Self {
            gpu,
            config,
            types,
            profiles,
            params: None,
            policy: None,
            passthrough: false,
        };
        let types: Vec<&SimVgpuType> = match rng.u32(0..20) {
            0 => {
                return Self {
                    config: asking_of(gpu, "passthrough = true"),
                    passthrough: true,
                    ..wish
                };
            }
            1 => Vec::new(),
            2..=13 if !card.profiles.is_empty() => {
                let instances = rng.choice(all_arrangements(card)).unwrap();
                let backed = |id| {
                    card.types
                        .iter()
                        .find(|kind| kind.profile == Some(id) && kind.per_instance == 1)
                };
                let mut types: Vec<&SimVgpuType> = instances
                    .iter()
                    .filter_map(|(profile, _)| backed(profile.id))
                    .collect();
                wish.profiles = instances.iter().map(|(profile, _)| profile.id).collect();
                // An instance that backs no type has to be asked for by name.
                if rng.bool() || types.len() < instances.len() {
                    let names = instances
                        .iter()
                        .map(|(profile, _)| profile_name(card, profile));
                    body += &format!("mig_devices = {}\n", counts(names));
                    types.retain(|_| rng.u32(0..4) > 0);
                }
                types
            }
            8..=16 if card.mixes_sizes => {
                wish.policy = Some(1);
                mixed_sizes(rng, &sliced)
            }
            _ => {
                wish.policy = Some(rng.u32(1..=3)).filter(|_| card.id.is_nvidia() && rng.bool());
                let kind = *rng.choice(&sliced).unwrap();
                vec![kind; rng.usize(1..=kind.max.min(8) as usize)]
            }
        };
        body += &spell_vgpus(rng, card, &types);
        if let Some(policy) = wish.policy {
            let name = ["best-effort", "equal-share", "fixed-share"][policy as usize - 1];
            body += &format!("scheduler = {{ policy = {name:?} }}\n");
        }
        if card.id.is_nvidia() && rng.u32(0..4) == 0 {
            wish.params = rng.choice(["frame_rate_limiter=0", "enable_uvm=1", ""]);
            body += &format!("params = {{ {} }}\n", wish.params.unwrap());
        }
        wish.types = types.iter().map(|kind| kind.dir.clone()).collect();
        Self {
            config: asking_of(gpu, &body),
            ..wish
        }
    }

    /// Those of `virtual_functions`.
    fn entries(&self) -> Vec<toml::Value> {
        let config: toml::Table = self.config.parse().unwrap();
        let entries = config["vgpu_definitions"][0].get("virtual_functions");
        entries
            .map(|entries| entries.as_array().unwrap().clone())
            .unwrap_or_default()
    }

    pub fn is_met_on(&self, rig: &Rig) -> bool {
        fn same<T: Ord>(mut a: Vec<T>, mut b: Vec<T>) -> bool {
            a.sort();
            b.sort();
            a == b
        }
        let mdevs = rig
            .devices(self.gpu)
            .into_iter()
            .filter(|d| matches!(d, DeviceRef::Mdev(_)));
        let mut defined = definitions::read_all(&rig.host.root).defined;
        defined.retain(|found| !found.aside && found.parent.parts().1 == self.gpu.parts().1);
        let is_defined = same(
            mdevs.collect(),
            defined.iter().map(|d| DeviceRef::Mdev(d.uuid)).collect(),
        );
        rig.sim.view(|state| {
            let gpu = &state.gpus[&self.gpu];
            // The compute instances under a running guest are the guest's business.
            let is_a_guest_s = |id| {
                let mut seated = gpu.vgpus.iter().filter(|vgpu| vgpu.instance == Some(id));
                seated.any(|vgpu| state.holder(state.device_ref(self.gpu, vgpu)).is_some())
            };
            let is_in_place = |entry: &toml::Value| {
                let is_so = |key, own: String| {
                    entry
                        .get(key)
                        .is_none_or(|asked| asked.as_str() == Some(&own))
                };
                gpu.vgpus.iter().any(|vgpu| {
                    vgpu.vf.map(i64::from) == entry["index"].as_integer()
                        && is_so("mdev_type", vgpu.kind.clone())
                        && vgpu.uuid.is_none_or(|uuid| is_so("uuid", uuid.to_string()))
                })
            };
            is_defined
                && self.entries().iter().all(is_in_place)
                && same(
                    gpu.vgpus.iter().map(|vgpu| vgpu.kind.clone()).collect(),
                    self.types.clone(),
                )
                && same(
                    gpu.instances.iter().map(|i| i.profile).collect(),
                    self.profiles.clone(),
                )
                && gpu
                    .instances
                    .iter()
                    .all(|instance| instance.compute.len() == 1 || is_a_guest_s(instance.id))
                && gpu.vgpus.iter().all(|vgpu| {
                    state
                        .describe_device(state.device_ref(self.gpu, vgpu))
                        .is_some()
                })
                && gpu.vgpus.iter().all(|vgpu| {
                    self.params
                        .is_none_or(|params| unpinned(&vgpu.params) == params)
                })
                && self.policy.is_none_or(|policy| gpu.scheduler.0 == policy)
                && (gpu.driver.as_deref() == Some("vfio-pci")) == self.passthrough
                && gpu.mig_mode == gpu.mig_pending
        })
    }

    #[track_caller]
    pub fn converge_on(&self, rig: &Rig) {
        rig.converge(&self.config);
        let gpu = || rig.sim.view(|state| state.gpus[&self.gpu].clone());
        assert!(
            self.is_met_on(rig),
            "{}\n{:?}\n{}",
            self.config,
            gpu(),
            rig.log().join("\n")
        );
    }
}
