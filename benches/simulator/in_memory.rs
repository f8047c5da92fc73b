//! Lets the benchmark time the planner, the scheduler and a whole run by themselves.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use vgpuctl_agent::pool::{
    DeviceSpec, Owner, PoolContext, PoolInventory, PoolState, User, requests,
};
use vgpuctl_agent::reconcile::{self, RunMode, RunRequest};
use vgpuctl_core::capacity;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    Claim, ClaimOrigin, Gpu, GpuRecord, Guest, HostClaims, HostUsers, LiveMigInstance, LiveVgpu,
    PciAddress, VfioNodes, WallTime,
};
use vgpuctl_core::plan::{self, PlanGoal, PlannerInput};
use vgpuctl_core::schedule::schedule;
use vgpuctl_sim::{DriverBranch, DriverInterface, SimHost, SimState};

/// A GPU that exists only as a value.
#[derive(Clone)]
pub struct PaperGpu {
    gpu: Gpu,
    record: GpuRecord,
    usage: HostUsers,
}

pub struct Wanted(Config);

impl Wanted {
    pub fn new(config: &str) -> Self {
        Self(Config::from_text(config))
    }
}

impl PaperGpu {
    /// The first GPU of a simulated host, which must have been applied.
    pub fn of_simulated(dir: &Path) -> Option<Self> {
        let host = SimHost::open(dir).ok()?.host();
        let report = reconcile::run(&host, &Config::default(), &RunRequest::default(), &|_| {});
        let record = reconcile::load_records(&host)
            .ok()?
            .into_iter()
            .next()?
            .ok()?;
        Some(Self {
            gpu: report.gpus.into_iter().next()?.observed.gpu?,
            record,
            usage: HostUsers::default(),
        })
    }

    /// A guest claims each vGPU whose bit is set.
    pub fn with_guests(mut self, bits: u64) -> Self {
        let taken = self
            .gpu
            .vgpus
            .iter()
            .zip(0..u64::BITS)
            .filter(|(_, bit)| bits >> bit & 1 == 1);
        let claim = |(live, bit): (&LiveVgpu, u32)| {
            let guest = Guest {
                name: format!("guest-{bit}"),
                uuid: None,
                running: false,
            };
            Claim::new(guest, ClaimOrigin::Definition, vec![live.device_ref()])
        };
        self.usage.claims = HostClaims::new(taken.map(claim).collect()).into();
        self
    }

    fn plan(&self, wanted: &Wanted) -> Option<plan::GpuPlan> {
        let wish = wanted.0.definitions.first()?.spec.as_ref().ok()?.as_ref()?;
        let (gpu, record, usage, owners) =
            (&self.gpu, Some(&self.record), &self.usage, &BTreeSet::new());
        let situation = PlannerInput {
            gpu,
            record,
            mdevctl_definitions: &[],
            usage,
            ignore_stopped: false,
            uuid_owners: owners,
            nova: None,
        };
        Some(plan::plan(PlanGoal::Spec(wish), &situation))
    }

    /// Plans the way there, and says how many steps it has.
    pub fn steps_to(&self, wanted: &Wanted) -> Option<usize> {
        self.plan(wanted).map(|plan| plan.steps.len())
    }

    /// The GPU once it is as wanted. `None` if that does not fit.
    pub fn after(&self, wanted: &Wanted) -> Option<Self> {
        let layout = self
            .plan(wanted)
            .filter(|plan| plan.problems.iter().all(|p| !p.is_error()))?
            .result;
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
        let gpu = Gpu {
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
                applied: layout,
                ..self.record.clone()
            },
            usage: HostUsers::default(),
        })
    }
}

/// A simulated host that is not kept in a file. A stored one is written whole at each change, which would hide the
/// cost of the run itself.
pub struct HostInMemory {
    sim: SimHost,
    config: Config,
}

impl HostInMemory {
    pub fn new(dir: &Path, model: &str, gpus: u32, config: &str) -> Option<Self> {
        let mut state = SimState::new(DriverInterface::Mdev, DriverBranch::R580);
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
        let request = RunRequest {
            mode: RunMode::Apply,
            ..RunRequest::default()
        };
        let report = reconcile::run(&self.sim.host(), &self.config, &request, &|_| {});
        let vgpus = report.gpus.iter().flat_map(|found| found.vgpus());
        let hostdevs = vgpus
            .map(|(live, _)| vgpuctl_host::hostdev_xml(live.device_ref()))
            .collect();
        report
            .gpus
            .iter()
            .all(|found| found.state == vgpuctl_core::model::GpuState::Converged)
            .then_some(hostdevs)
    }

    pub fn reboot(&self) -> Option<()> {
        self.sim.reboot().ok()
    }
}

/// A pool with every GPU of a simulated host.
pub struct PaperPool {
    sight: PoolContext,
    book: PoolState,
}

impl PaperPool {
    pub fn of_simulated(dir: &Path) -> Option<Self> {
        let (host, config) = (
            SimHost::open(dir).ok()?.host(),
            Config::from_text("[[pools]]\nname = 'a'\nmatch.model = '*'"),
        );
        let report = reconcile::run(
            &host,
            &config,
            &RunRequest {
                mode: RunMode::Apply,
                ..RunRequest::default()
            },
            &|_| {},
        );
        Some(Self {
            sight: PoolContext::new(&host, &config, report, &[]),
            book: PoolState::default(),
        })
    }

    pub fn enqueue(
        &mut self,
        type_name: &str,
        size: u32,
        priority: u32,
        duration: Duration,
    ) -> Option<u64> {
        let owner = Owner::local(priority, "a user");
        let (type_name, size, priority) = (Some(type_name.to_owned()), Some(size), Some(priority));
        let order = requests::RequestSpec {
            type_name,
            size,
            priority,
            duration: Some(duration),
            may_evict: Some(true),
            ..Default::default()
        };
        let user = User {
            owner,
            is_administrator: true,
            accounts: Vec::new(),
        };
        requests::submit(
            &mut self.book,
            &self.sight,
            WallTime::default(),
            &user,
            &order,
        )
        .ok()
    }

    fn stock(&self) -> PoolInventory<'_> {
        PoolInventory::of(&self.sight.pools[0], &self.book, &self.sight)
    }

    /// One scheduling pass. Says how many start or get an estimate.
    pub fn pass(&self) -> usize {
        let (decision, queue) = schedule(self.stock().scheduler_input(WallTime::default()));
        decision.starts.len()
            + queue
                .forecast()
                .1
                .iter()
                .filter(|(_, own)| own.start.is_some())
                .count()
    }

    /// How many are placed, if one arrives in each step, stays so many steps, and is turned away when there is no room.
    pub fn admitted(&self, trace: &[(&str, usize)]) -> usize {
        let stock = self.stock();
        let mut spaces = stock.capacities.clone();
        let admit = |(now, (type_name, _)): (usize, &(&str, usize))| {
            spaces
                .iter_mut()
                .for_each(|space| space.release(|holder| holder + trace[holder].1 <= now));
            let (want, _) = stock.demand(&DeviceSpec {
                size: 1,
                type_name: Some((*type_name).to_owned()),
                ..DeviceSpec::default()
            });
            capacity::place(&spaces, &want, &|_| true)
                .map(|spots| capacity::occupy(&mut spaces, Some(now), &spots))
        };
        trace.iter().enumerate().filter_map(admit).count()
    }
}
