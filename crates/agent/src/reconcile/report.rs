//! The report of a run: what the run did, and apart from that what it observed.

use std::collections::{BTreeMap, BTreeSet};

use vgpuctl_core::model::{
    DeviceUse, GpuHealth, GpuLoad, GpuState, HostDeviceUsers, Layout, LiveVgpu, ObjectName,
    ObservedGpu, PciAddress, Problem, ProblemCode, ProblemKind, Step, comma_separated, plural,
};

#[derive(Clone, Debug, Default)]
pub struct ReconcileReport {
    pub observed: HostObservation,
    /// The run took steps, or would take them.
    pub changed: bool,
    pub gpus: Vec<GpuReconcileReport>,
    /// These are Nova's files that were rewritten, or would be.
    pub files: Vec<String>,
    /// These problems concern no one GPU.
    pub problems: Vec<Problem>,
    /// The daemon made the run by itself.
    pub is_repair: bool,
}

/// The host as a whole, as a run saw it.
#[derive(Clone, Debug, Default)]
pub struct HostObservation {
    pub usage: HostDeviceUsers,
    pub paused: bool,
    /// These GPUs and VFs are kept from Nova.
    pub cordoned: BTreeSet<PciAddress>,
}

impl ReconcileReport {
    /// Lists the GPUs that could be observed.
    pub fn observed_gpus(&self) -> impl Iterator<Item = &ObservedGpu> {
        self.gpus
            .iter()
            .filter_map(|gpu_report| gpu_report.observed.gpu.as_ref())
    }

    pub fn of_problem(problem: Problem) -> Self {
        Self {
            problems: vec![problem],
            ..Self::default()
        }
    }

    /// Adds the steps and the errors of a run that came just before this one.
    pub(super) fn add_earlier_run(&mut self, earlier: Self) {
        self.changed |= earlier.changed;
        for before in earlier.gpus {
            let is_new = |problem: &Problem| {
                problem.is_error() && self.all_problems().all(|other| other != problem)
            };
            let errors: Vec<Problem> = before.problems.into_iter().filter(is_new).collect();
            self.problems.extend(errors);
            if let Some(later) = self
                .gpus
                .iter_mut()
                .find(|later| later.pci_address == before.pci_address)
            {
                later.steps.splice(..0, before.steps);
            }
        }
    }

    /// Returns a line such as `2 GPUs: 1 converged, 1 blocked`.
    pub fn summary(&self) -> String {
        let mut counts: BTreeMap<GpuState, usize> = BTreeMap::new();
        for gpu in &self.gpus {
            *counts.entry(gpu.state).or_default() += 1;
        }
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
                comma_separated(
                    counts
                        .iter()
                        .map(|(state, count)| format!("{count} {state}"))
                )
            ),
        }
    }

    /// Finds a GPU by its PCI address, or by NVML's UUID of the card.
    pub fn find_gpu(&self, name: &str) -> Option<&GpuReconcileReport> {
        let has_serial = |gpu_report: &GpuReconcileReport| {
            gpu_report
                .observed
                .gpu
                .as_ref()
                .is_some_and(|gpu| gpu.serial.as_deref() == Some(name))
        };
        self.gpus
            .iter()
            .find(|gpu_report| name.parse() == Ok(gpu_report.pci_address) || has_serial(gpu_report))
    }

    /// Returns who uses the whole GPU, if it is passed through.
    pub fn passthrough_use(&self, gpu: &ObservedGpu) -> Option<DeviceUse> {
        gpu.is_passed_through()
            .then(|| self.observed.usage.of_passthrough_gpu(gpu))
    }

    /// Returns the functions that Nova is not offered: those that are cordoned, and the free ones of failed GPUs.
    pub fn kept_from_nova(&self) -> BTreeSet<PciAddress> {
        self.observed
            .cordoned
            .iter()
            .chain(
                self.gpus
                    .iter()
                    .flat_map(|gpu_report| &gpu_report.observed.withdrawn),
            )
            .copied()
            .collect()
    }

    pub fn all_problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems
            .iter()
            .chain(self.gpus.iter().flat_map(|gpu| &gpu.problems))
    }
}

/// The report of what a run did to one GPU, or would do.
#[derive(Clone, Debug)]
pub struct GpuReconcileReport {
    pub pci_address: PciAddress,
    pub model: Option<String>,
    pub observed: GpuObservation,
    pub state: GpuState,
    /// This is the place of the definition that the GPU follows.
    pub definition: Option<String>,
    /// These are the places of the definitions that the followed one overrules.
    pub shadows: Vec<String>,
    pub pool: Option<ObjectName>,
    /// These steps ran, a rollback's too, or would run.
    pub steps: Vec<Step>,
    /// These steps wait for a guest to leave.
    pub blocked_steps: Vec<Step>,
    pub problems: Vec<Problem>,
    /// The GPU would have this layout if no guest were in the way. Only a run that observes sets
    /// it.
    pub planned: Option<Layout>,
    /// The GPU keeps failing, and the daemon did not try it this time.
    pub is_backing_off: bool,
    /// This is what the daemon had found, if it has taken the steps by itself.
    pub repair_cause: Option<String>,
    /// The run has reset the GPU for these faults.
    pub reset_for: Vec<String>,
    /// These are the results of a self-test.
    pub assumptions: Vec<super::AssumptionResult>,
}

/// One GPU as a run last saw it, with what is on record about it.
#[derive(Clone, Debug, Default)]
pub struct GpuObservation {
    /// The field is `None` for a GPU that is missing.
    pub gpu: Option<ObservedGpu>,
    /// There is one entry for each of the GPU's vGPUs.
    pub uses: Vec<DeviceUse>,
    /// The run has found these VFIO groups busy when it opened them.
    pub refused_groups: BTreeSet<String>,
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

impl GpuReconcileReport {
    pub fn load_percent(&self) -> Option<u32> {
        self.observed.load.as_ref()?.percent
    }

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
            is_backing_off: false,
            repair_cause: None,
            reset_for: Vec::new(),
            assumptions: Vec::new(),
        }
    }

    /// Returns each live vGPU with its users.
    pub fn vgpus(&self) -> impl Iterator<Item = (&LiveVgpu, &DeviceUse)> {
        self.observed
            .gpu
            .iter()
            .flat_map(|gpu| &gpu.vgpus)
            .zip(&self.observed.uses)
    }

    /// Says whether this is a plain VF or a whole GPU that no guest has. In a pool those exist without a partition too.
    pub fn is_spare(&self, address: PciAddress, users: &HostDeviceUsers) -> bool {
        let is_idle = |usage: &DeviceUse| !usage.is_busy(false) || usage.settling;
        let Some(gpu) = &self.observed.gpu else {
            return false;
        };
        if self.observed.baseline.passthrough {
            return is_idle(&users.of_passthrough_gpu(gpu));
        }
        let mut on_it = self.vgpus().filter(|(live, _)| live.parent == address);
        gpu.has_plain_vfs() && on_it.all(|(_, usage)| is_idle(usage))
    }

    /// Returns the state and the problems that `status` shows. Steps that are still to do because
    /// they failed make a GPU failed, and not pending.
    pub fn state_and_problems(&self) -> (GpuState, impl Iterator<Item = &Problem>) {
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

    /// Returns the problem of a GPU that answers, and has a fault that needs a reset or a reboot.
    pub fn failure(&self) -> Option<&Problem> {
        self.problem(ProblemCode::GpuFailed)
    }

    pub(super) fn problem(&self, code: ProblemCode) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.code == code)
    }

    /// Returns whether this observation shows that the next run resets the GPU.
    pub fn is_due_for_reset(&self) -> bool {
        self.steps.contains(&Step::ResetGpu)
    }

    pub fn hangs(&self) -> bool {
        self.problem(ProblemCode::GpuHung).is_some()
    }
}
