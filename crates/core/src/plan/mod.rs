//! The planner: from a goal and an observed GPU to steps. Pure; it reads no file, clock or driver.
//!
//! A goal becomes a [`Demand`], which says what must exist but not where. `arrange` places it among
//! what is [`Present`], and `steps` spells out the way there.

mod arrange;
mod blockers;
mod demand;
mod equal;
mod fit;
mod hold;
mod identity;
mod near_miss;
mod nova;
mod on_demand;
mod pooled;
mod present;
mod resolve;
mod select;
pub(crate) mod slots;
mod snapshots;
mod steps;

use std::collections::BTreeSet;

use demand::Demand;
use present::Present;
use uuid::Uuid;

use crate::config::NovaSettings;
use crate::model::{
    DeviceUse, Gpu, GpuRecord, HostUsers, Layout, LayoutSpec, LiveMigInstance, LiveVgpu,
    MdevctlDefinition, NvmlUnavailable, PciAddress, Problem, ProblemCode, Step, TypeCatalogue,
    Vgpu, VgpuIdentity, VgpuInterface,
};

pub use arrange::Rules;
pub use equal::{equal_counts, series_on_offer};
pub use near_miss::near_misses;
pub use nova::nova_objection;
pub use select::{DefinitionChoice, StoredDefinitions, absent_addresses, certain_ties, select};

#[derive(Clone, Copy, Debug)]
pub enum PlanGoal<'a> {
    Wish(&'a LayoutSpec),
    /// The last applied layout.
    Hold,
    /// The last applied layout, built anew from the VFs up.
    Reset,
    /// The same, with a reset of the hardware once the GPU is empty.
    Recover,
    Empty,
    /// With the stored layout lost: what the wish and the mdevctl definitions agree on.
    Salvage(&'a LayoutSpec),
}

#[derive(Clone, Copy)]
pub struct PlannerInput<'a> {
    /// Has been through [`fill_in`].
    pub gpu: &'a Gpu,
    pub record: Option<&'a GpuRecord>,
    /// The mdevctl definitions on the GPU and its VFs.
    pub defined: &'a [MdevctlDefinition],
    pub usage: &'a HostUsers,
    /// Claims of guests that are shut off do not count.
    pub ignore_stopped: bool,
    /// Every UUID of the host, with each GPU on which it is live or on record.
    pub owners: &'a BTreeSet<(Uuid, PciAddress)>,
    pub nova: Option<&'a NovaSettings>,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// What to do now. If the goal is out of reach, these restore the last applied layout.
    pub steps: Vec<Step>,
    /// What the goal would take, if guests stand in its way.
    pub blocked_steps: Vec<Step>,
    /// The VFIO groups to open, and so prove unheld, before the first step.
    pub guards: Vec<String>,
    /// The last applied layout, with the busy devices that have joined it.
    pub baseline: Layout,
    /// The last applied layout once the steps are done.
    pub result: Layout,
    /// Where the blocked steps would lead.
    pub blocked_result: Option<Layout>,
    /// The steps end at a whole layout, which leaves no earlier change unfinished.
    pub settles: bool,
    pub problems: Vec<Problem>,
}

impl Plan {
    fn drop_steps(&mut self) {
        self.steps.clear();
        self.guards.clear();
        self.result = self.baseline.clone();
        self.settles = false;
    }
}

static NO_CATALOGUE: TypeCatalogue = TypeCatalogue {
    memory_mib: None,
    vgpu_host: false,
    sriov: false,
    mig_capable: false,
    mixes_series: false,
    mixes_sizes: false,
    scheduler: None,
    types: Vec::new(),
    profiles: Vec::new(),
};

impl<'a> PlannerInput<'a> {
    fn catalogue(&self) -> &'a TypeCatalogue {
        self.gpu.catalogue.as_ref().unwrap_or(&NO_CATALOGUE)
    }

    fn name(&self, vgpu: &Vgpu) -> VgpuIdentity {
        VgpuIdentity {
            uuid: (self.gpu.interface == VgpuInterface::Mdev).then_some(vgpu.uuid),
            parent: vgpu.parent,
            type_id: vgpu.type_id.clone(),
            type_name: self.catalogue().type_name(&vgpu.type_id),
        }
    }

    /// The other GPU that a UUID belongs to.
    fn taken_by(&self, uuid: Uuid) -> Option<PciAddress> {
        let owners = self
            .owners
            .range((uuid, PciAddress::FIRST)..)
            .take_while(|(own, _)| *own == uuid);
        let other = owners
            .map(|(_, gpu)| *gpu)
            .find(|gpu| *gpu != self.gpu.address);
        other.filter(|_| !self.gpu.vgpus.iter().any(|live| live.uuid == Some(uuid)))
    }

    /// The GPU is not with the driver that can cut it.
    fn is_off_driver(&self) -> bool {
        self.gpu.is_passed_through() || self.gpu.is_stranded()
    }

    /// Says why the GPU may have containers that were not found. Only a GPU that runs CUDA can have any.
    fn unseen_containers(&self) -> Option<&'a str> {
        self.gpu
            .cuda
            .and(self.usage.container_scan_error.as_deref())
    }

    /// VFs that are ours to manage. Another vendor's are not.
    fn has_vfs(&self) -> bool {
        self.gpu.requires_a_driver() && !self.gpu.vfs.is_empty()
    }
}

/// Fills in what follows from the devices themselves.
fn infer_from_devices(gpu: &mut Gpu) {
    gpu.is_driver_loaded |= gpu.is_on_required_driver();
    // Only NVML says whether series may be mixed, but vGPUs of two types and one size show it.
    let differs_in_series = |pair: &[LiveVgpu]| {
        pair[0].type_id != pair[1].type_id
            && gpu.framebuffer_mib(&pair[0].type_id) == gpu.framebuffer_mib(&pair[1].type_id)
    };
    if gpu.capabilities.has_size_rules
        && gpu.blind.is_some()
        && gpu.vgpus.windows(2).any(differs_in_series)
        && let Some(catalogue) = &mut gpu.catalogue
    {
        catalogue.mixes_series = true;
    }
}

/// Fills in from the devices and the record what the driver could not be asked.
pub fn fill_in(mut gpu: Gpu, record: Option<&GpuRecord>) -> Gpu {
    infer_from_devices(&mut gpu);
    let record = record.filter(|record| record.device_id == gpu.id);
    if let Some(record) = record {
        gpu.fill_in_unread(record);
    }
    if gpu.unread.mixed_size.is_some() && !gpu.mixed_size && !gpu.mig_mode {
        // The slots were read in case the mode was on.
        gpu.vgpus.iter_mut().for_each(|live| live.start = None);
    }
    let Some(record) = record else { return gpu };
    if gpu.serial.is_none() {
        gpu.model = record.model.clone().or(gpu.model);
    }
    // The mdev bus may be there for another card, so it does not rule out vendor VFIO.
    let is_doubtful = gpu.blind.is_some() || gpu.interface == VgpuInterface::Mdev;
    if gpu.vfs.is_empty() && is_doubtful && record.applied.vfs {
        gpu.interface = record.interface;
    }
    match (&mut gpu.catalogue, &record.catalogue) {
        (Some(seen), Some(known))
            if gpu.blind.is_none() || gpu.blind == Some(NvmlUnavailable::NeedsRoot) =>
        {
            if seen.profiles.is_empty() {
                seen.profiles.clone_from(&known.profiles);
            }
        }
        (seen, Some(known)) => *seen = Some(known.clone()),
        (_, None) => {}
    }
    let Some(blind) = &gpu.blind else { return gpu };
    let applied = &record.applied;
    if *blind != NvmlUnavailable::NeedsRoot {
        (gpu.mig_mode, gpu.mixed_size, gpu.scheduler) =
            (applied.mig_mode, applied.mixed_size, applied.scheduler);
    }
    if gpu.mig_mode {
        let assumed = applied.mig_instances.iter().cloned();
        gpu.mig_instances = assumed
            .map(|instance| LiveMigInstance {
                instance,
                id: 0,
                compute_ids: Vec::new(),
                processes: Vec::new(),
            })
            .collect();
        for live in &mut gpu.vgpus {
            live.start = applied
                .vgpus
                .iter()
                .find(|vgpu| vgpu.parent == live.parent)
                .and_then(|vgpu| vgpu.start);
        }
    }
    gpu
}

/// Who uses each live vGPU, in the order of `gpu.vgpus`; and the last applied layout, or for a GPU that has
/// none what would become that.
pub fn survey(situation: &PlannerInput<'_>) -> (Vec<DeviceUse>, Layout) {
    let Present {
        occupants,
        baseline,
        ..
    } = Present::of(situation);
    (
        occupants
            .into_iter()
            .filter(|o| o.live.is_some())
            .map(|o| o.usage)
            .collect(),
        baseline,
    )
}

pub fn plan(goal: PlanGoal<'_>, situation: &PlannerInput<'_>) -> Plan {
    let present = Present::of(situation);
    let mut plan = match goal {
        PlanGoal::Hold => hold::plan(situation, &present),
        PlanGoal::Salvage(wish) => salvage(wish, situation, &present),
        _ => match pursue(goal, situation, &present) {
            Ok(plan) => plan,
            Err(refusal) => {
                let mut held = hold::plan(situation, &present);
                let mut problems = refusal.problems;
                held.problems.retain(|problem| {
                    !problems
                        .iter()
                        .any(|known| known.message == problem.message)
                });
                problems.append(&mut held.problems);
                Plan {
                    blocked_steps: refusal.steps,
                    blocked_result: refusal.result.map(|layout| *layout),
                    problems,
                    ..held
                }
            }
        },
    };
    // A GPU that needs a reset may not answer NVML, and the steps up to the reset do without it.
    if !plan.steps.contains(&Step::ResetGpu) {
        admit_blindness(situation.gpu, &mut plan);
        keep_unread_mode(situation.gpu, &mut plan);
        plan.cancel_unwanted_mode_change(goal, situation);
    }
    plan.problems.extend(situation.gpu.unread_warnings());
    blockers::add_waivers(&mut plan.problems, goal, situation.gpu.address);
    plan
}

/// Why a goal is out of reach.
struct Refusal {
    problems: Vec<Problem>,
    /// What it would take, if it is only guests that stand in the way.
    steps: Vec<Step>,
    result: Option<Box<Layout>>,
}

impl From<Vec<Problem>> for Refusal {
    fn from(problems: Vec<Problem>) -> Self {
        Self {
            problems,
            steps: Vec::new(),
            result: None,
        }
    }
}

fn pursue(
    goal: PlanGoal<'_>,
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
) -> Result<Plan, Refusal> {
    let passthrough = match goal {
        PlanGoal::Wish(wish) => wish.vgpus.value == crate::model::VgpuSpec::Passthrough,
        PlanGoal::Reset | PlanGoal::Recover => present.baseline.passthrough,
        _ => false,
    };
    if !passthrough && let Some(plan) = reach_driver(situation, present)? {
        return Ok(plan);
    }
    let demand = match goal {
        PlanGoal::Wish(wish) => resolve::resolve(wish, situation, present)?,
        PlanGoal::Reset | PlanGoal::Recover => hold::whole_demand(situation, present),
        _ => Demand::default(),
    };
    let rules = Rules {
        rebuild: matches!(goal, PlanGoal::Reset | PlanGoal::Recover),
        holding: false,
    };
    let arrangement = arrange::arrange(&demand, situation, present, rules)
        .ok_or_else(|| vec![fit::unfit(situation)])?;
    let (mut steps, guards) = steps::towards(&arrangement, situation, present, true);
    if matches!(goal, PlanGoal::Recover) {
        steps::add_gpu_reset(&mut steps);
    }
    let mut problems = blockers::explain(&arrangement, situation, present);
    problems.extend(blockers::on_room(&arrangement.layout, situation, present));
    if !problems.is_empty() {
        return Err(Refusal {
            problems,
            steps,
            result: Some(Box::new(arrangement.layout)),
        });
    }
    let mut problems = resolve::remarks(goal, &demand, situation);
    problems.extend(snapshots::warnings(situation, present, &arrangement.layout));
    let (baseline, result) = (present.baseline.clone(), arrangement.layout);
    Ok(Plan {
        steps,
        guards,
        baseline,
        result,
        settles: true,
        problems,
        ..Plan::default()
    })
}

/// Nothing can be planned without a catalogue. Gives the plan that gets one, if one is needed.
fn reach_driver(
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
) -> Result<Option<Plan>, Refusal> {
    let gpu = situation.gpu;
    let address = gpu.address;
    let refuse = |code, message: String, remedy: &str| {
        Err(vec![Problem::failed(code, message, remedy)].into())
    };
    if gpu.requires_a_driver() && !situation.is_off_driver() && !gpu.is_on_required_driver() {
        let message = format!(
            "{address} is bound to {}, not to NVIDIA's driver",
            gpu.driver.as_deref().unwrap_or("?")
        );
        return refuse(
            ProblemCode::WrongDriver,
            message,
            "blacklist that driver, install NVIDIA's and reboot",
        );
    }
    if gpu.requires_a_driver() && !gpu.is_driver_loaded {
        let message = format!("{address} has no driver: the nvidia module is not loaded");
        return refuse(
            ProblemCode::DriverNotLoaded,
            message,
            "install NVIDIA's driver, or look in `dmesg` for why it did not load",
        );
    }
    match (&gpu.catalogue, &gpu.blind) {
        _ if gpu.lacks_types() => refuse(
            ProblemCode::DriverNotReady,
            format!("the driver offers no vGPU types for {address}"),
            "check that nvidia-vgpud has run; from vGPU 16 on, C-series cards need the AI Enterprise driver",
        ),
        (Some(_), _) if !gpu.is_stranded() => Ok(None),
        _ if situation.is_off_driver() => {
            let steps = vec![steps::bind_own_driver(gpu)];
            if let Some(problem) = blockers::on_whole_gpu(situation, present, true) {
                return Err(Refusal {
                    problems: vec![problem],
                    steps,
                    result: None,
                });
            }
            let later = format!("what {address} offers is known only once it is with its driver");
            Ok(Some(Plan {
                steps,
                guards: gpu.nodes.group.iter().cloned().collect(),
                baseline: present.baseline.clone(),
                result: present.baseline.clone(),
                settles: true,
                problems: vec![Problem::warning(
                    ProblemCode::PlanIncomplete,
                    later,
                    "`apply` plans the rest after this step",
                )],
                ..Plan::default()
            }))
        }
        (_, blind) => Err(vec![nvml_problem(
            gpu,
            blind.as_ref().unwrap_or(&NvmlUnavailable::GaveWay),
        )]
        .into()),
    }
}

fn nvml_problem(gpu: &Gpu, blind: &NvmlUnavailable) -> Problem {
    let address = gpu.address;
    let assumed =
        format!("the MIG instances and modes of {address} are assumed to be as last applied");
    let unusable = |cause: &str| {
        let remedy = "check that `nvidia-smi` works; after a driver upgrade, reboot";
        Problem::failed(
            ProblemCode::NvmlUnavailable,
            format!("NVML cannot be used for {address}: {cause}"),
            remedy,
        )
    };
    match blind {
        NvmlUnavailable::NeedsRoot => Problem::warning(
            ProblemCode::NeedsRoot,
            assumed,
            "run as root to read them from the driver",
        ),
        NvmlUnavailable::GaveWay => Problem::warning(
            ProblemCode::DriverBusy,
            assumed,
            "look again when the running `apply` is done",
        ),
        NvmlUnavailable::Starting => unusable("it finds no driver"),
        NvmlUnavailable::Failed(cause) => unusable(cause),
    }
}

/// Why a part of the GPU could not be seen, if so.
pub fn sight_problem(gpu: &Gpu) -> Option<Problem> {
    gpu.blind.as_ref().map(|blind| nvml_problem(gpu, blind))
}

/// Without NVML only vGPUs can be changed, and a layout with modes cannot be vouched for.
fn admit_blindness(gpu: &Gpu, plan: &mut Plan) {
    let Some(mut problem) = sight_problem(gpu) else {
        return;
    };
    let needs_sight =
        |step: &Step| step.uses_nvml() || matches!(step, Step::EnableVfs { .. } | Step::DisableVfs);
    let layout = &plan.result;
    if problem.is_error() && plan.steps.iter().any(needs_sight) {
        plan.drop_steps();
    } else if !(layout.mig_mode || layout.mixed_size || layout.scheduler.is_some()) {
        problem.kind = crate::model::ProblemKind::Warning;
    }
    if !plan.problems.iter().any(|known| known.code == problem.code) {
        plan.problems.push(problem);
    }
}

/// No vGPU is removed to change a mixed-size mode that is only assumed. After a rebind the GPU is empty anyway.
fn keep_unread_mode(gpu: &Gpu, plan: &mut Plan) {
    let Some(cause) = &gpu.unread.mixed_size else {
        return;
    };
    let changes_mode = plan
        .steps
        .iter()
        .any(|step| matches!(step, Step::SetMixedSize { .. }));
    let replaces_vgpus = !gpu.vgpus.is_empty() && !plan.result.vgpus.is_empty();
    if changes_mode && replaces_vgpus && !plan.steps.iter().any(Step::rebinds) {
        plan.drop_steps();
        plan.problems
            .push(nvml_problem(gpu, &NvmlUnavailable::Failed(cause.clone())));
    }
}

fn salvage(wish: &LayoutSpec, situation: &PlannerInput<'_>, present: &Present<'_>) -> Plan {
    // What guests had is restored whether or not Nova could be told of it.
    let wanted = match resolve::resolve(
        wish,
        &PlannerInput {
            nova: None,
            ..*situation
        },
        present,
    ) {
        Ok(demand) => arrange::arrange(&demand, situation, present, Rules::default()),
        Err(problems) => {
            return Plan {
                problems,
                ..Plan::default()
            };
        }
    };
    let wanted = wanted
        .map(|arrangement| arrangement.layout.vgpus)
        .unwrap_or_default();
    let agreed = |defined: &MdevctlDefinition| {
        let same = |v: &&Vgpu| {
            (v.parent, v.uuid, &v.type_id) == (defined.parent, defined.uuid, &defined.type_id)
        };
        wanted.iter().find(same).map(|vgpu| MdevctlDefinition {
            params: vgpu.params.clone(),
            ..defined.clone()
        })
    };
    // Under vendor VFIO a guest names only its VF, and there is no mdevctl definition to agree with.
    let as_defined = |vgpu: &Vgpu| MdevctlDefinition {
        parent: vgpu.parent,
        uuid: vgpu.uuid,
        type_id: vgpu.type_id.clone(),
        auto: false,
        aside: false,
        params: vgpu.params.clone(),
        other_attrs: Vec::new(),
    };
    let defined: Vec<MdevctlDefinition> =
        if situation.gpu.interface == crate::model::VgpuInterface::Vfio {
            wanted.iter().map(as_defined).collect()
        } else {
            situation.defined.iter().filter_map(agreed).collect()
        };
    let situation = PlannerInput {
        defined: &defined,
        ..*situation
    };
    let mut plan = hold::plan(&situation, &Present::of(&situation));
    let wipes = !situation.gpu.mig_instances.is_empty() && plan.steps.iter().any(Step::rebinds);
    if wipes || plan.steps.iter().any(Step::removes) {
        plan.steps.clear();
    }
    plan.steps
        .retain(|step| !matches!(step, Step::DefineVgpu(_)));
    Plan {
        settles: false,
        ..plan
    }
}
