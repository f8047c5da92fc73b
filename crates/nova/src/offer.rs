//! From layouts to what Nova is to see of them.

use std::collections::BTreeSet;

use vgpuctl_agent::reconcile::{GpuReport, RunReport};
use vgpuctl_core::config::NovaSettings;
use vgpuctl_core::model::{
    DeviceId, GpuRecord, PciAddress, Problem, ProblemCode, ProblemKind, ProfileName, ResourceClass,
    TypeCatalogue, TypeId, TypeRef, Vgpu, VgpuInterface, VgpuType, custom_name, nearest,
};
use vgpuctl_core::plan::nova_objection;

/// vGPUs that Nova sees as one resource provider.
pub struct OfferedVgpus {
    pub gpu: PciAddress,
    pub device_id: DeviceId,
    /// The mdev parent, or under vendor VFIO the GPU.
    pub address: PciAddress,
    pub interface: VgpuInterface,
    pub vgpus: Vec<Vgpu>,
    pub type_id: TypeId,
    pub type_name: String,
    pub class: ResourceClass,
    /// For provider.yaml: those of the type, the model and the MIG profile.
    pub traits: Vec<String>,
    /// Other types have the same class, so only the trait tells this one from them.
    pub shares_class: bool,
    /// On a GPU that is itself the parent, Nova also counts the mdevs that it could still make.
    pub total: u32,
}

impl OfferedVgpus {
    pub fn provider_name(&self, node: &str) -> String {
        let address = self.address.to_string();
        match self.interface {
            VgpuInterface::Mdev => format!("{node}_pci_{}", address.replace([':', '.'], "_")),
            VgpuInterface::Vfio => format!("{node}_{}", address.to_uppercase()),
        }
    }

    pub fn is_of(&self, type_ref: &TypeRef) -> bool {
        type_ref.names(&self.type_id, &self.type_name)
    }
}

pub fn type_trait(id: &TypeId) -> String {
    custom_name(id.as_str())
}

pub fn profile_trait(profile: &ProfileName) -> String {
    // `+me` and `-me` are different profiles.
    custom_name(&format!(
        "MIG {}",
        profile.to_string().replace("-me", " no me")
    ))
}

#[derive(Clone, Copy, PartialEq)]
pub enum LayoutSource {
    /// The last applied layouts.
    Applied,
    /// Those of their vGPUs that exist now.
    Live,
    /// The layouts that the config asks for.
    Planned,
}

/// What the managed GPUs offer. One that Nova cannot be told of is left out, with a problem.
pub fn offers(
    report: &RunReport,
    view: LayoutSource,
    settings: &NovaSettings,
) -> (Vec<OfferedVgpus>, Vec<Problem>) {
    let mut problems = Vec::new();
    let cards = report
        .gpus
        .iter()
        .filter_map(|found| Card::seen(found, view, &mut problems))
        .collect();
    let (offers, objections) = of_cards(cards, &report.kept_from_nova(), settings);
    (offers, [problems, objections].concat())
}

/// The same, with whatever else makes them doubtful. `of_config` are the problems outside any definition.
pub fn survey(
    report: &RunReport,
    view: LayoutSource,
    settings: &NovaSettings,
    of_config: &[Problem],
) -> (Vec<OfferedVgpus>, Vec<Problem>) {
    let (offers, mut problems) = offers(report, view, settings);
    // A change that is invalid does not alter what exists, and one that is blocked can still be described.
    let matters = |problem: &&Problem| match problem.kind {
        // A failed GPU's devices are known to be withdrawn.
        ProblemKind::Failed => problem.code != ProblemCode::GpuFailed,
        _ => {
            view == LayoutSource::Planned
                && (problem.kind == ProblemKind::Invalid
                    || problem.code == ProblemCode::PlanIncomplete)
        }
    };
    problems.extend(
        report
            .all_problems()
            .filter(matters)
            .chain(of_config)
            .cloned(),
    );
    problems.extend(
        report
            .gpus
            .iter()
            .filter_map(|found| Some(found.failure()?.clone().with_kind(ProblemKind::Warning))),
    );
    problems.extend(unknown_types(report, settings));
    (offers, problems)
}

/// The last applied layouts, with no look at the host. Totals count only the vGPUs of those.
pub fn recorded_offers(
    records: &[GpuRecord],
    cordoned: &BTreeSet<PciAddress>,
    settings: &NovaSettings,
) -> (Vec<OfferedVgpus>, Vec<Problem>) {
    of_cards(
        records
            .iter()
            .filter(|record| !record.pooled)
            .map(Card::recorded)
            .collect(),
        cordoned,
        settings,
    )
}

struct Card<'a> {
    gpu: PciAddress,
    device_id: DeviceId,
    model: Option<&'a str>,
    interface: VgpuInterface,
    catalogue: Option<&'a TypeCatalogue>,
    vgpus: Vec<Vgpu>,
    /// Of a GPU that is itself the parent, where the driver has said.
    capacity: Option<u32>,
}

impl<'a> Card<'a> {
    fn recorded(record: &'a GpuRecord) -> Self {
        Self {
            gpu: record.pci_address,
            device_id: record.device_id,
            model: record.model.as_deref(),
            interface: record.interface,
            catalogue: record.catalogue.as_ref(),
            vgpus: record.applied.vgpus.clone(),
            capacity: None,
        }
    }

    fn seen(found: &'a GpuReport, view: LayoutSource, problems: &mut Vec<Problem>) -> Option<Self> {
        let leaves_its_pool = view == LayoutSource::Planned && found.definition.is_some();
        let is_a_pool_s = found.pool.is_some() || found.observed.is_pooled && !leaves_its_pool;
        let gpu = found.observed.gpu.as_ref().filter(|_| !is_a_pool_s)?;
        let layout = found
            .planned
            .as_ref()
            .filter(|_| view == LayoutSource::Planned)
            .or(found.observed.layout.as_ref())?;
        let live_like = |vgpu: &Vgpu| {
            gpu.vgpus
                .iter()
                .filter(|live| live.parent == vgpu.parent && live.type_id == vgpu.type_id)
                .count()
        };
        let mut vgpus = layout.vgpus.clone();
        let absent = vgpus.iter().filter(|vgpu| live_like(vgpu) == 0).count();
        if view != LayoutSource::Planned && absent > 0 {
            let message = format!("{absent} of the vGPUs of {} do not exist now", gpu.address);
            problems.push(Problem::warning(
                ProblemCode::VgpusAbsent,
                message,
                "run `vgpuctl apply` first",
            ));
        }
        let is_new_to_vfs = gpu.vfs.is_empty()
            && layout.vfs
            && found.observed.layout.as_ref().is_none_or(|old| !old.vfs);
        if is_new_to_vfs && gpu.interface == VgpuInterface::Mdev {
            let message = format!(
                "{} is taken to have mdevs; only its VFs will show if it uses vendor VFIO",
                gpu.address
            );
            problems.push(Problem::warning(
                ProblemCode::InterfaceAssumed,
                message,
                "compare after the first `apply`",
            ));
        }
        vgpus.retain(|vgpu| view != LayoutSource::Live || live_like(vgpu) > 0);
        let capacity = vgpus.first().and_then(|first| {
            gpu.available
                .get(&first.type_id)?
                .checked_add(u32::try_from(live_like(first)).ok()?)
        });
        let (model, catalogue) = (gpu.model.as_deref(), gpu.catalogue.as_ref());
        Some(Self {
            gpu: gpu.address,
            device_id: gpu.id,
            model,
            interface: gpu.interface,
            catalogue,
            vgpus,
            capacity,
        })
    }

    fn offer(
        &self,
        vgpus: &[Vgpu],
        on_vfs: Option<VgpuInterface>,
        settings: &NovaSettings,
    ) -> Option<OfferedVgpus> {
        let Vgpu {
            parent, type_id, ..
        } = vgpus.first()?;
        let type_name = self.catalogue.map_or_else(
            || type_id.to_string(),
            |catalogue| catalogue.type_name(type_id),
        );
        let names_it = |type_ref: &TypeRef| type_ref.names(type_id, &type_name);
        let chosen = settings
            .classes
            .iter()
            .rfind(|(type_ref, _)| names_it(&type_ref.value));
        let class = chosen.map_or_else(
            || ResourceClass::like(&type_trait(type_id)),
            |(_, class)| class.clone(),
        );
        let profile = self
            .catalogue
            .and_then(|catalogue| catalogue.profile_under(type_id));
        let traits = [
            Some(type_trait(type_id)),
            self.model.map(custom_name),
            profile.map(|p| profile_trait(&p.name)),
        ];
        Some(OfferedVgpus {
            gpu: self.gpu,
            device_id: self.device_id,
            address: if on_vfs == Some(VgpuInterface::Vfio) {
                self.gpu
            } else {
                *parent
            },
            interface: on_vfs.unwrap_or(VgpuInterface::Mdev),
            vgpus: vgpus.to_vec(),
            type_id: type_id.clone(),
            traits: traits.into_iter().flatten().collect(),
            shares_class: settings
                .classes
                .iter()
                .any(|(other, theirs)| *theirs == class && !names_it(&other.value)),
            total: self
                .capacity
                .unwrap_or(u32::try_from(vgpus.len()).unwrap_or(u32::MAX)),
            class,
            type_name,
        })
    }
}

fn of_cards(
    cards: Vec<Card<'_>>,
    cordoned: &BTreeSet<PciAddress>,
    settings: &NovaSettings,
) -> (Vec<OfferedVgpus>, Vec<Problem>) {
    let (mut offers, mut problems) = (Vec::new(), Vec::new());
    for mut card in cards
        .into_iter()
        .filter(|card| !cordoned.contains(&card.gpu))
    {
        card.vgpus.retain(|vgpu| !cordoned.contains(&vgpu.parent));
        let on_vfs = card
            .vgpus
            .iter()
            .any(|vgpu| vgpu.vf.is_some())
            .then_some(card.interface);
        let types = card.vgpus.iter().map(|vgpu| &vgpu.type_id).collect();
        if let Some(problem) = nova_objection(card.gpu, on_vfs, &types, settings.release) {
            problems.push(problem);
            continue;
        }
        let groups = card
            .vgpus
            .chunk_by(|_, _| on_vfs != Some(VgpuInterface::Mdev));
        offers.extend(groups.filter_map(|vgpus| card.offer(vgpus, on_vfs, settings)));
    }
    // One may have been given the class that another has by default.
    for at in 0..offers.len() {
        let own = &offers[at];
        offers[at].shares_class |= offers
            .iter()
            .any(|other| other.class == own.class && other.type_id != own.type_id);
    }
    (offers, problems)
}

/// One config may serve hosts with different cards, so these are only warnings.
pub fn unknown_types(report: &RunReport, settings: &NovaSettings) -> Vec<Problem> {
    let catalogues = report
        .gpus
        .iter()
        .filter_map(|found| found.observed.gpu.as_ref()?.catalogue.as_ref());
    let types: Vec<&VgpuType> = catalogues.flat_map(|catalogue| &catalogue.types).collect();
    let named = settings
        .classes
        .iter()
        .map(|(name, _)| name)
        .chain(settings.flavors.iter().map(|(name, _)| name));
    let unknown = named.filter(|name| {
        !types.is_empty()
            && !types
                .iter()
                .any(|kind| name.value.names(&kind.id, &kind.name))
    });
    let problems = unknown.map(|name| {
        let spellings = types
            .iter()
            .flat_map(|kind| [kind.id.as_str(), &kind.name, kind.short_name()]);
        let guess = nearest(name.value.as_str(), spellings)
            .map(|guess| format!("did you mean `{guess}`? "));
        let remedy = guess.unwrap_or_default() + "if it is for other hosts, ignore this";
        Problem::warning(
            ProblemCode::UnknownType,
            format!("no GPU of this host has the type `{}`", name.value),
            remedy,
        )
        .at(&name.place)
    });
    problems.collect()
}
