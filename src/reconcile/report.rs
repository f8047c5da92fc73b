//! What a run found and did. Serialised, this is the JSON of `plan` and `apply`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{
    GPU_FAILED, Gpu, Health, Kind, Layout, LiveVgpu, Load, Name, PciAddress, Problem, Step, Usage, Use,
    listed, plural,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Plan)]
pub struct Report {
    /// Steps ran, or would.
    pub changed: bool,
    pub gpus: Vec<GpuReport>,
    /// Nova's files that were rewritten, or would be.
    #[serde(default)]
    pub files: Vec<String>,
    /// Those that concern no one GPU.
    pub problems: Vec<Problem>,
    #[serde(skip)]
    pub usage: Usage,
    #[serde(skip)]
    pub paused: bool,
    /// The GPUs and VFs that are kept from Nova.
    #[serde(skip)]
    pub cordoned: BTreeSet<PciAddress>,
    /// The daemon made the run by itself.
    #[serde(skip)]
    pub unasked: bool,
}

impl Report {
    pub fn of_problem(problem: Problem) -> Self {
        Self { problems: vec![problem], ..Self::default() }
    }

    /// `2 GPUs: 1 converged, 1 blocked`.
    pub fn summary(&self) -> String {
        let mut counts: BTreeMap<State, usize> = BTreeMap::new();
        self.gpus.iter().for_each(|gpu| *counts.entry(gpu.state).or_default() += 1);
        match self.gpus.len() {
            _ if self.paused => "paused".to_owned(),
            0 if self.problems.iter().any(|problem| problem.kind == Kind::Failed) => {
                "cannot look at the GPUs".to_owned()
            }
            0 => "no GPU on this host".to_owned(),
            all => format!(
                "{}: {}",
                plural(all, "GPU"),
                listed(counts.iter().map(|(state, count)| format!("{count} {state}")))
            ),
        }
    }

    /// By its PCI address, or NVML's UUID of the card.
    pub fn named(&self, name: &str) -> Option<&GpuReport> {
        let has_serial =
            |found: &GpuReport| found.gpu.as_ref().is_some_and(|gpu| gpu.serial.as_deref() == Some(name));
        self.gpus.iter().find(|found| name.parse() == Ok(found.pci_address) || has_serial(found))
    }

    /// The use of a GPU that is passed through.
    pub fn whole_use(&self, gpu: &Gpu) -> Option<Use> {
        gpu.is_passed_through().then(|| self.usage.of_whole(gpu))
    }

    /// Gives the functions that Nova is not offered: those that are cordoned, and the free ones of failed GPUs.
    pub fn kept_from_nova(&self) -> BTreeSet<PciAddress> {
        self.cordoned.iter().chain(self.gpus.iter().flat_map(|found| &found.withdrawn)).copied().collect()
    }

    pub fn all_problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems.iter().chain(self.gpus.iter().flat_map(|gpu| &gpu.problems))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = GpuPlan)]
pub struct GpuReport {
    pub pci_address: PciAddress,
    pub model: Option<String>,
    pub state: State,
    /// Where the definition that it follows is, and those that this one overrules.
    pub definition: Option<String>,
    pub shadows: Vec<String>,
    /// The pool that it follows.
    pub pool: Option<Name>,
    /// Those that ran, a rollback's too, or those that would.
    pub steps: Vec<Step>,
    /// Those that wait for a guest to leave.
    pub blocked_steps: Vec<Step>,
    pub problems: Vec<Problem>,
    /// As last observed.
    #[serde(skip)]
    pub gpu: Option<Gpu>,
    /// For each of its vGPUs.
    #[serde(skip)]
    pub uses: Vec<Use>,
    /// The last applied layout, if it has one.
    #[serde(skip)]
    pub layout: Option<Layout>,
    /// That layout is a pool's.
    #[serde(skip)]
    pub is_pooled: bool,
    /// That layout, or for a GPU that has none what is live on it and in its mdevctl definitions.
    #[serde(skip)]
    pub baseline: Layout,
    /// The layout that it would have if no guest were in the way. Only a run that looks knows it.
    #[serde(skip)]
    pub planned: Option<Layout>,
    /// Why the last `apply` left it short of its layout, if it still is.
    #[serde(skip)]
    pub last_failure: Vec<Problem>,
    /// It keeps failing, and the daemon did not try this time.
    #[serde(skip)]
    pub rested: bool,
    #[serde(skip)]
    pub load: Option<Load>,
    #[serde(skip)]
    pub health: Health,
    /// These are the functions of a failed GPU that no guest has, and that are kept from Nova.
    #[serde(skip)]
    pub withdrawn: BTreeSet<PciAddress>,
}

impl GpuReport {
    pub fn new(pci_address: PciAddress, state: State) -> Self {
        Self {
            pci_address,
            model: None,
            state,
            definition: None,
            shadows: Vec::new(),
            pool: None,
            is_pooled: false,
            steps: Vec::new(),
            blocked_steps: Vec::new(),
            problems: Vec::new(),
            gpu: None,
            uses: Vec::new(),
            layout: None,
            baseline: Layout::default(),
            planned: None,
            last_failure: Vec::new(),
            rested: false,
            load: None,
            health: Health::default(),
            withdrawn: BTreeSet::new(),
        }
    }

    /// Each live vGPU, with its users.
    pub fn vgpus(&self) -> impl Iterator<Item = (&LiveVgpu, &Use)> {
        self.gpu.iter().flat_map(|gpu| &gpu.vgpus).zip(&self.uses)
    }

    /// As `status` has it: steps that are still to do because they failed make a GPU failed, and not pending.
    pub fn standing(&self) -> (State, impl Iterator<Item = &Problem>) {
        let state = if self.last_failure.is_empty() { self.state } else { State::Failed };
        (state, self.problems.iter().chain(&self.last_failure))
    }

    /// Gives the problem of a GPU that answers, and has a fault that needs a reset or a reboot.
    pub fn failure(&self) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.code == GPU_FAILED)
    }

    /// Whether this look shows that the next run resets the GPU.
    pub fn is_due_for_reset(&self) -> bool {
        self.steps.contains(&Step::ResetGpu)
    }

    pub fn hangs(&self) -> bool {
        self.problems.iter().any(|problem| problem.code == "gpu-hung")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Converged,
    Pending,
    Blocked,
    Invalid,
    Failed,
    Missing,
    /// It has left the config, and stays at its last applied layout.
    Orphaned,
    Unmanaged,
}

impl State {
    pub const ALL: [Self; 8] = [
        Self::Converged,
        Self::Pending,
        Self::Blocked,
        Self::Invalid,
        Self::Failed,
        Self::Missing,
        Self::Orphaned,
        Self::Unmanaged,
    ];
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Waiting {
        gpu: Option<PciAddress>,
        on: String,
    },
    Starting {
        gpu: PciAddress,
        step: Step,
    },
    RollingBack {
        gpu: PciAddress,
    },
    /// Only of a GPU on which a step has run.
    Finished {
        gpu: PciAddress,
        state: State,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Waiting { gpu: Some(gpu), on } => write!(f, "{gpu}: waiting for {on}"),
            Self::Waiting { gpu: None, on } => write!(f, "waiting for {on}"),
            Self::Starting { gpu, step } => write!(f, "{gpu}: {step}"),
            Self::Finished { gpu, state } => write!(f, "{gpu}: now {state}"),
            Self::RollingBack { gpu } => {
                write!(f, "{gpu}: that failed; going back to the last applied layout")
            }
        }
    }
}
