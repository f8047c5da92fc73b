//! What a run did, and apart from that what it observed.

use vgpuctl_core::model::{
    DeviceUse, Gpu, GpuHealth, GpuLoad, GpuState, HostUsers, Layout, LiveVgpu, Name, PciAddress,
    Problem, ProblemCode, ProblemKind, Step, listed, plural,
};

use crate::reconcile::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, Default)]
pub struct RunReport {
    pub observed: HostObservation,
    /// Steps ran, or would.
    pub changed: bool,
    pub gpus: Vec<GpuReport>,
    /// These are Nova's files that were rewritten, or would be.
    pub files: Vec<String>,
    /// These problems concern no one GPU.
    pub problems: Vec<Problem>,
    /// The daemon made the run by itself.
    pub unasked: bool,
}

/// What a run saw of the host as a whole.
#[derive(Clone, Debug, Default)]
pub struct HostObservation {
    pub usage: HostUsers,
    pub paused: bool,
    /// These GPUs and VFs are kept from Nova.
    pub cordoned: BTreeSet<PciAddress>,
}

impl RunReport {
    pub fn of_problem(problem: Problem) -> Self {
        Self {
            problems: vec![problem],
            ..Self::default()
        }
    }

    /// `2 GPUs: 1 converged, 1 blocked`.
    pub fn summary(&self) -> String {
        let mut counts: BTreeMap<GpuState, usize> = BTreeMap::new();
        self.gpus
            .iter()
            .for_each(|gpu| *counts.entry(gpu.state).or_default() += 1);
        match self.gpus.len() {
            _ if self.observed.paused => "paused".to_owned(),
            0 if self
                .problems
                .iter()
                .any(|problem| problem.kind == ProblemKind::Failed) =>
            {
                "cannot look at the GPUs".to_owned()
            }
            0 => "no GPU on this host".to_owned(),
            all => format!(
                "{}: {}",
                plural(all, "GPU"),
                listed(
                    counts
                        .iter()
                        .map(|(state, count)| format!("{count} {state}"))
                )
            ),
        }
    }

    /// By its PCI address, or NVML's UUID of the card.
    pub fn named(&self, name: &str) -> Option<&GpuReport> {
        let has_serial = |found: &GpuReport| {
            found
                .observed
                .gpu
                .as_ref()
                .is_some_and(|gpu| gpu.serial.as_deref() == Some(name))
        };
        self.gpus
            .iter()
            .find(|found| name.parse() == Ok(found.pci_address) || has_serial(found))
    }

    /// The use of a GPU that is passed through.
    pub fn whole_use(&self, gpu: &Gpu) -> Option<DeviceUse> {
        gpu.is_passed_through()
            .then(|| self.observed.usage.of_whole(gpu))
    }

    /// Gives the functions that Nova is not offered: those that are cordoned, and the free ones of failed GPUs.
    pub fn kept_from_nova(&self) -> BTreeSet<PciAddress> {
        self.observed
            .cordoned
            .iter()
            .chain(self.gpus.iter().flat_map(|found| &found.observed.withdrawn))
            .copied()
            .collect()
    }

    pub fn all_problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems
            .iter()
            .chain(self.gpus.iter().flat_map(|gpu| &gpu.problems))
    }
}

/// What a run did to one GPU, or would do.
#[derive(Clone, Debug)]
pub struct GpuReport {
    pub pci_address: PciAddress,
    pub model: Option<String>,
    pub observed: GpuObservation,
    pub state: GpuState,
    /// This is the place of the definition that the GPU follows.
    pub definition: Option<String>,
    /// These are the places of the definitions that that one overrules.
    pub shadows: Vec<String>,
    pub pool: Option<Name>,
    /// These steps ran, a rollback's too, or would run.
    pub steps: Vec<Step>,
    /// These steps wait for a guest to leave.
    pub blocked_steps: Vec<Step>,
    pub problems: Vec<Problem>,
    /// The GPU would have this layout if no guest were in the way. Only a run that looks knows it.
    pub planned: Option<Layout>,
    /// The GPU keeps failing, and the daemon did not try it this time.
    pub rested: bool,
}

/// One GPU as a run last saw it, with what is on record about it.
#[derive(Clone, Debug, Default)]
pub struct GpuObservation {
    /// This is `None` for a GPU that is missing.
    pub gpu: Option<Gpu>,
    /// There is one entry for each of the GPU's vGPUs.
    pub uses: Vec<DeviceUse>,
    /// This is the last applied layout.
    pub layout: Option<Layout>,
    /// The last applied layout is a pool's.
    pub is_pooled: bool,
    /// This is the last applied layout, or else what is live on the GPU and in its mdevctl definitions.
    pub baseline: Layout,
    /// These say why the last `apply` left the GPU short of its layout, if it still is.
    pub last_failure: Vec<Problem>,
    pub load: Option<GpuLoad>,
    pub health: GpuHealth,
    /// These are the functions of a failed GPU that no guest has, and that are kept from Nova.
    pub withdrawn: BTreeSet<PciAddress>,
}

impl GpuReport {
    pub fn new(pci_address: PciAddress, state: GpuState) -> Self {
        Self {
            pci_address,
            model: None,
            observed: GpuObservation::default(),
            state,
            definition: None,
            shadows: Vec::new(),
            pool: None,
            steps: Vec::new(),
            blocked_steps: Vec::new(),
            problems: Vec::new(),
            planned: None,
            rested: false,
        }
    }

    /// Each live vGPU, with its users.
    pub fn vgpus(&self) -> impl Iterator<Item = (&LiveVgpu, &DeviceUse)> {
        self.observed
            .gpu
            .iter()
            .flat_map(|gpu| &gpu.vgpus)
            .zip(&self.observed.uses)
    }

    /// As `status` has it: steps that are still to do because they failed make a GPU failed, and not pending.
    pub fn standing(&self) -> (GpuState, impl Iterator<Item = &Problem>) {
        let state = if self.observed.last_failure.is_empty() {
            self.state
        } else {
            GpuState::Failed
        };
        (
            state,
            self.problems.iter().chain(&self.observed.last_failure),
        )
    }

    /// Gives the problem of a GPU that answers, and has a fault that needs a reset or a reboot.
    pub fn failure(&self) -> Option<&Problem> {
        self.problems
            .iter()
            .find(|problem| problem.code == ProblemCode::GpuFailed)
    }

    /// Whether this look shows that the next run resets the GPU.
    pub fn is_due_for_reset(&self) -> bool {
        self.steps.contains(&Step::ResetGpu)
    }

    pub fn hangs(&self) -> bool {
        self.problems
            .iter()
            .any(|problem| problem.code == ProblemCode::GpuHung)
    }
}
