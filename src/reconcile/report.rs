//! What a run found and did. Serialised, this is the JSON of `plan` and `apply`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::{Gpu, Kind, Layout, PciAddress, Problem, Step, Usage, Use, listed, plural};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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

    pub fn all_problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems.iter().chain(self.gpus.iter().flat_map(|gpu| &gpu.problems))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuReport {
    pub pci_address: PciAddress,
    pub model: Option<String>,
    pub state: State,
    /// Where the definition that it follows is, and those that this one overrules.
    pub definition: Option<String>,
    pub shadows: Vec<String>,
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
    /// That, or for a GPU that has none what is live on it and in its mdevctl definitions.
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
}

impl GpuReport {
    pub fn new(pci_address: PciAddress, state: State) -> Self {
        Self {
            pci_address,
            model: None,
            state,
            definition: None,
            shadows: Vec::new(),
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
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Waiting { gpu: Option<PciAddress>, on: String },
    Starting { gpu: PciAddress, step: Step },
    RollingBack { gpu: PciAddress },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Waiting { gpu: Some(gpu), on } => write!(f, "{gpu}: waiting for {on}"),
            Self::Waiting { gpu: None, on } => write!(f, "waiting for {on}"),
            Self::Starting { gpu, step } => write!(f, "{gpu}: {step}"),
            Self::RollingBack { gpu } => {
                write!(f, "{gpu}: that failed; going back to the last applied layout")
            }
        }
    }
}
