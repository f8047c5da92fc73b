//! Lets the benchmark time the planner, the scheduler and a whole run by themselves.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use vgpuctl_agent::pool::{
    AuthenticatedUser, DeviceRequirements, PoolHostContext, PoolInventory, PoolState,
    ResourceOwner, requests,
};
use vgpuctl_agent::reconcile::{self, ReconcileMode, ReconcileRequest};
use vgpuctl_core::capacity;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    Claim, ClaimOrigin, GpuRecord, GpuState, Guest, HostClaims, HostDeviceUsers, LiveMigInstance,
    LiveVgpu, ObservedGpu, PciAddress, VfioNodes, WallTime,
};
use vgpuctl_core::plan::{self, PlanGoal, PlannerInput};
use vgpuctl_core::schedule::schedule;
use vgpuctl_sim::{DriverBranch, SimDriverInterface, SimHost, SimState};

/// A GPU that exists only as a value, with all that the planner needs to know of it.
#[derive(Clone)]
pub struct GpuInMemory {
    gpu: ObservedGpu,
    record: GpuRecord,
    usage: HostDeviceUsers,
}

pub struct TargetConfig(Config);

impl TargetConfig {
    pub fn new(config: &str) -> Self {
        Self(Config::from_text(config))
    }
}

impl GpuInMemory {
    /// Reads the first GPU of a simulated host, whose config must have been applied.
    pub fn of_simulated(dir: &Path) -> Option<Self> {
        let host = SimHost::open(dir).ok()?.host();
        let report = reconcile::run(
            &host,
            &Config::default(),
            &ReconcileRequest::default(),
            &|_| {},
        );
        let record = reconcile::load_records(&host)
            .ok()?
            .into_iter()
            .next()?
            .ok()?;
        Some(Self {
            gpu: report.gpus.into_iter().next()?.observed.gpu?,
            record,
            usage: HostDeviceUsers::default(),
        })
    }

    /// Adds a guest's claim on each vGPU whose bit is set.
    pub fn with_guests(mut self, bits: u64) -> Self {
        let claimed = self
            .gpu
            .vgpus
            .iter()
            .zip(0..u64::BITS)
            .filter(|(_, bit)| bits >> bit & 1 == 1);
        let claim = |(live, bit): (&LiveVgpu, u32)| {
            let guest = Guest {
                platform: None,
                name: format!("guest-{bit}"),
                uuid: None,
                running: false,
            };
            Claim::new(guest, ClaimOrigin::Definition, vec![live.device_ref()])
        };
        self.usage.claims = HostClaims::new(claimed.map(claim).collect()).into();
        self
    }

    fn plan(&self, target: &TargetConfig) -> Option<plan::GpuPlan> {
        let spec = target.0.definitions.first()?.spec.as_ref().ok()?.as_ref()?;
        let input = PlannerInput {
            gpu: &self.gpu,
            record: Some(&self.record),
            mdevctl_definitions: &[],
            usage: &self.usage,
            ignore_stopped: false,
            uuid_owners: &BTreeSet::new(),
            is_trial: false,
            nova: None,
        };
        Some(plan::plan(PlanGoal::Spec(spec), &input))
    }

    /// Plans the change to the target, and gives the number of its steps.
    pub fn steps_to(&self, target: &TargetConfig) -> Option<usize> {
        self.plan(target).map(|plan| plan.steps.len())
    }

    /// Gives the GPU as it is after the change to the target, or `None` if the target does not fit.
    pub fn after(&self, target: &TargetConfig) -> Option<Self> {
        let plan = self.plan(target)?;
        if plan.problems.iter().any(|problem| problem.is_error()) {
            return None;
        }
        let layout = plan.result;
        let instances = layout.mig_instances.iter().cloned().zip(0..);
        let vgpus = layout.vgpus.iter().map(|vgpu| LiveVgpu {
            vf: vgpu.vf,
            parent: vgpu.parent,
            type_id: vgpu.type_id.clone(),
            uuid: Some(vgpu.uuid),
            params: None,
            start: vgpu.start,
            nodes: VfioNodes::default(),
            active: false,
        });
        let gpu = ObservedGpu {
            mig_mode: layout.mig_mode,
            mixed_size: layout.mixed_size,
            mig_instances: instances
                .map(|(instance, id)| LiveMigInstance {
                    instance,
                    id,
                    compute_ids: Vec::new(),
                    processes: Vec::new(),
                })
                .collect(),
            vgpus: vgpus.collect(),
            ..self.gpu.clone()
        };
        Some(Self {
            gpu,
            record: GpuRecord {
                is_passed_through_pf: false,
                applied: layout,
                ..self.record.clone()
            },
            usage: HostDeviceUsers::default(),
        })
    }
}

/// A simulated host that is not kept in a file. A stored one is written whole at each change, which
/// would hide the cost of the run itself.
pub struct HostInMemory {
    sim: SimHost,
    config: Config,
}

impl HostInMemory {
    pub fn new(dir: &Path, model: &str, gpus: u32, config: &str) -> Option<Self> {
        let mut state = SimState::new(SimDriverInterface::Mdev, DriverBranch::R580);
        for bus in 1..=gpus {
            state.add_gpu(model, PciAddress::new(0, bus, 0, 0)?).ok()?;
        }
        Some(Self {
            sim: SimHost::in_memory(dir, state),
            config: Config::from_text(config),
        })
    }

    /// Gives the hostdev XML of each vGPU, or `None` if any GPU has not converged.
    pub fn apply(&self) -> Option<Vec<String>> {
        let request = ReconcileRequest {
            mode: ReconcileMode::Apply,
            ..ReconcileRequest::default()
        };
        let report = reconcile::run(&self.sim.host(), &self.config, &request, &|_| {});
        let vgpus = report.gpus.iter().flat_map(|gpu_report| gpu_report.vgpus());
        let hostdevs = vgpus
            .map(|(live, _)| vgpuctl_host::hostdev_xml(live.device_ref(), false))
            .collect();
        let is_converged = report
            .gpus
            .iter()
            .all(|gpu_report| gpu_report.state == GpuState::Converged);
        is_converged.then_some(hostdevs)
    }

    pub fn reboot(&self) -> Option<()> {
        self.sim.reboot().ok()
    }
}

/// A pool with every GPU of a simulated host.
pub struct PoolInMemory {
    context: PoolHostContext,
    state: PoolState,
}

impl PoolInMemory {
    pub fn of_simulated(dir: &Path) -> Option<Self> {
        let host = SimHost::open(dir).ok()?.host();
        let config = Config::from_text("[[pools]]\nname = 'a'\nmatch.model = '*'");
        let report = reconcile::run(
            &host,
            &config,
            &ReconcileRequest {
                mode: ReconcileMode::Apply,
                ..ReconcileRequest::default()
            },
            &|_| {},
        );
        Some(Self {
            context: PoolHostContext::new(&host, &config, report, &[]),
            state: PoolState::default(),
        })
    }

    pub fn enqueue(
        &mut self,
        type_name: &str,
        size: u32,
        priority: u32,
        duration: Duration,
    ) -> Option<u64> {
        let owner = ResourceOwner::local(priority, "a user");
        let spec = requests::RequestSpec {
            type_name: Some(type_name.to_owned()),
            size: Some(size),
            priority: Some(priority),
            duration: Some(duration),
            may_evict: Some(true),
            ..Default::default()
        };
        let user = AuthenticatedUser {
            owner,
            is_administrator: true,
            accounts: Vec::new(),
        };
        requests::submit(
            &mut self.state,
            &self.context,
            WallTime::default(),
            &user,
            &spec,
        )
        .ok()
    }

    fn inventory(&self) -> PoolInventory<'_> {
        PoolInventory::of(&self.context.pools[0], &self.state, &self.context)
    }

    /// Runs one scheduling pass, and gives the number of requests that start or get an estimate.
    pub fn pass(&self) -> usize {
        let (decision, queue) = schedule(self.inventory().scheduler_input(WallTime::default()));
        let (_, estimates) = queue.forecast();
        let estimated = estimates
            .iter()
            .filter(|(_, estimate)| estimate.start.is_some());
        decision.starts.len() + estimated.count()
    }

    /// Counts the requests of a trace that are placed. Each is a type's name and the number of
    /// steps for which it stays. One arrives in each step, and is turned away if there is no room.
    pub fn admitted(&self, trace: &[(&str, usize)]) -> usize {
        let inventory = self.inventory();
        let mut capacities = inventory.capacities.clone();
        let mut admitted = 0;
        for (now, (type_name, _)) in trace.iter().enumerate() {
            for capacity in &mut capacities {
                capacity.release(|holder| holder + trace[holder].1 <= now);
            }
            let (demand, _) = inventory.demand(&DeviceRequirements {
                size: 1,
                type_name: Some((*type_name).to_owned()),
                ..DeviceRequirements::default()
            });
            if let Some(placements) = capacity::place(&capacities, &demand, &|_| true) {
                capacity::occupy(&mut capacities, Some(now), &placements);
                admitted += 1;
            }
        }
        admitted
    }
}
