//! Scenarios about shares, and their invariants, which are the promises of `docs/reference/containers.md`.

use std::time::Duration;

use fastrand::Rng;
use strum::VariantArray;
use vgpuctl_agent::pool::shares::{self, ShareSpec};
use vgpuctl_agent::pool::{PartitionOperation, PoolDeviceKind, PoolState, partitions};
use vgpuctl_agent::view::share_resources;
use vgpuctl_api::share::{EnforcedLimit, LimitEnforcement, ShareState};
use vgpuctl_core::model::{ShareIsolation, SharePolicy, SharePriority};
use vgpuctl_host::files;
use vgpuctl_sim::{CARD_MODELS, DriverBranch, SimDriverInterface, SimState};

use super::scenario::{PoolEvent, SECONDS_TO_RECOVER, random_damage_or_clock_jump};
use super::{PoolHarness, user};
use crate::SimTestRig;
use crate::soak::events::{self, ExternalAction, Interruption, MANAGED_GPUS};
use crate::soak::runner::{ScenarioHarness, ScenarioTrace};
use crate::soak::violation::{CheckResult, require};

/// A `PoolHarness` whose GPUs have the compute driver, and which runs scenarios about shares.
pub struct ShareHarness(PoolHarness);

/// The cards, the driver and the pool's settings for one scenario about shares.
#[derive(Debug)]
pub struct ShareSetup {
    models: [&'static str; MANAGED_GPUS],
    branch: DriverBranch,
    dmem: bool,
    pool_keys: String,
}

/// One step of a scenario about shares.
#[derive(Clone, Copy, Debug)]
pub enum ShareEvent {
    Share {
        by: u32,
        percent: Option<u32>,
        mib: u64,
        policy: Option<SharePolicy>,
        lease: Option<u64>,
        isolation: ShareIsolation,
    },
    Pool(PoolEvent),
    /// Every fault and container ends. Each share must work again, and then go without a trace.
    ReleaseAll,
}

fn random_container_action(rng: &mut Rng) -> ExternalAction {
    let gpu = rng.usize(..MANAGED_GPUS);
    let pick = rng.usize(..1000);
    match rng.u32(0..24) {
        0..12 => ExternalAction::NewContainer {
            pick,
            works: rng.bool(),
            bypasses: rng.u32(0..4) == 0,
        },
        12..20 => ExternalAction::EndContainer(pick),
        20..22 => ExternalAction::DestroyInstance { gpu, pick },
        22 => ExternalAction::BreakMps,
        _ => ExternalAction::ReloadDriver,
    }
}

fn random_policy(rng: &mut Rng) -> Option<SharePolicy> {
    // The policy is drawn even if it is not used, so that each seed keeps its scenario.
    let drawn = rng.choice(SharePolicy::VARIANTS).copied();
    if rng.u32(0..4) == 0 { drawn } else { None }
}

fn random_event_group(rng: &mut Rng) -> Vec<ShareEvent> {
    let gpu = rng.usize(..MANAGED_GPUS);
    let pick = rng.usize(..1000);
    let work = match rng.u32(0..108) {
        100.. => return vec![ShareEvent::Pool(random_damage_or_clock_jump(rng))],
        0..30 => ShareEvent::Share {
            by: rng.u32(0..4),
            percent: rng
                .choice([Some(5), Some(14), Some(30), Some(50), Some(100), None])
                .unwrap(),
            mib: rng.choice([1024, 1024, 5120, 12_000, 30_000]).unwrap(),
            policy: random_policy(rng),
            lease: (rng.u32(0..4) == 0).then_some(30),
            isolation: rng
                .choice([
                    ShareIsolation::Preferred,
                    ShareIsolation::Preferred,
                    ShareIsolation::Required,
                    ShareIsolation::Waived,
                ])
                .unwrap(),
        },
        30..50 => ShareEvent::Pool(PoolEvent::Remove {
            pick,
            force: rng.bool(),
        }),
        50..52 => ShareEvent::Pool(PoolEvent::Xid {
            gpu,
            pick,
            code: events::random_xid(rng),
        }),
        52..55 => ShareEvent::Pool(PoolEvent::Reboot(
            (rng.u32(0..3) == 0).then(|| events::random_boot_fault(rng)),
        )),
        55..58 => ShareEvent::Pool(PoolEvent::Crash(events::random_crash(rng))),
        58..84 => ShareEvent::Pool(PoolEvent::External(random_container_action(rng))),
        84..87 => return vec![ShareEvent::Pool(PoolEvent::Pause(rng.u32(0..4) == 0))],
        87..94 => {
            return vec![ShareEvent::Pool(PoolEvent::Wait {
                seconds: rng.choice([1, 10, 40, 130]).unwrap(),
            })];
        }
        _ => return vec![ShareEvent::Pool(PoolEvent::ClearFaults)],
    };
    let mut events = Vec::new();
    if rng.u32(0..12) == 0 {
        events.push(ShareEvent::Pool(PoolEvent::Fault(
            events::random_host_fault(rng, gpu),
        )));
    }
    while rng.u32(0..4) == 0 {
        let interruption = if rng.u32(0..4) == 0 {
            Interruption::Crash(events::random_crash(rng))
        } else {
            Interruption::External(random_container_action(rng))
        };
        events.push(ShareEvent::Pool(PoolEvent::ScheduleInterruption(
            events::random_interruption_point(rng),
            interruption,
        )));
    }
    events.push(work);
    if rng.u32(0..5) > 0 {
        events.push(ShareEvent::Pool(PoolEvent::NotifyDaemon));
    }
    events
}

impl ScenarioHarness for ShareHarness {
    type Setup = ShareSetup;
    type Event = ShareEvent;

    fn generate(seed: u64, length: usize) -> (ShareSetup, Vec<ShareEvent>) {
        let rng = &mut Rng::with_seed(seed);
        let models = [
            rng.choice(["a100-80gb", "a30", "h100-80gb", "t4"]).unwrap(),
            rng.choice(CARD_MODELS).unwrap(),
        ];
        let mig = rng.u32(0..4) > 0;
        let max_inst = rng.choice([2, 4, 25]).unwrap();
        let pool_keys = format!(
            "mig = {mig}\nmax_inst = {max_inst}\npolicy = {}",
            rng.choice([1, 1, 1, 2, 4, 5]).unwrap()
        );
        let setup = ShareSetup {
            models,
            branch: rng
                .choice([DriverBranch::R535, DriverBranch::R580])
                .unwrap(),
            dmem: rng.bool(),
            pool_keys,
        };
        let events = std::iter::repeat_with(|| random_event_group(rng))
            .flatten()
            .take(length - 1);
        (setup, events.chain([ShareEvent::ReleaseAll]).collect())
    }

    fn new(setup: &ShareSetup) -> Self {
        let rig = SimTestRig::new(&setup.models, SimDriverInterface::Compute, setup.branch);
        rig.edit_sim(|state| state.dmem = setup.dmem);
        // The daemon scans for containers only every two minutes, since the scenarios wait for hours.
        Self(PoolHarness::with_pool(
            rig,
            &format!("{}\n[api]\nrefresh = 120", setup.pool_keys),
        ))
    }

    fn run_events(&mut self, events: &[ShareEvent]) -> CheckResult {
        self.0.start()?;
        for event in events {
            self.0.trace.log.push(format!("{event:?}"));
            self.0.count("events");
            self.0.apply_share_event(*event)?;
        }
        Ok(())
    }

    fn finish_trace(&mut self) -> ScenarioTrace {
        self.0.finish_trace()
    }
}

/// Returns the slice at which a container's MIG instance starts.
fn instance_start(
    state: &SimState,
    gpu: vgpuctl_core::model::PciAddress,
    instance: Option<u32>,
) -> Option<u32> {
    state.gpus[&gpu]
        .instances
        .iter()
        .find(|candidate| Some(candidate.id) == instance)
        .map(|candidate| candidate.start)
}

impl PoolHarness {
    fn apply_share_event(&mut self, event: ShareEvent) -> CheckResult {
        match event {
            ShareEvent::Share {
                by,
                percent,
                mib,
                policy,
                lease,
                isolation,
            } => {
                let spec = ShareSpec {
                    isolation,
                    name: format!("s{}", self.trace.counters["events"])
                        .parse()
                        .unwrap(),
                    pool: None,
                    gpu: None,
                    percent,
                    memory_mib: mib,
                    priority: SharePriority::Low,
                    policy,
                    lease: lease.map(Duration::from_secs),
                };
                let made = self.edit_state(|state, context, now, _| {
                    shares::create(state, context, now, &user(by), &spec)
                });
                self.count(if made.is_ok() {
                    "shares"
                } else {
                    "shares that were refused"
                });
                Ok(())
            }
            ShareEvent::Pool(PoolEvent::NotifyDaemon) => {
                let was_quiet = self.environment.lock().scheduled_interruptions.is_empty();
                self.notify_daemon()?;
                if was_quiet {
                    self.check_enforced_limits()
                } else {
                    Ok(())
                }
            }
            ShareEvent::Pool(event) => self.apply_event(event),
            ShareEvent::ReleaseAll => self.release_all_shares(),
        }
    }

    /// Checks the invariants of shares that hold after every run.
    pub(super) fn check_shares(&self, state: &PoolState) -> CheckResult {
        // The pools' state has not been read since the daemon's start.
        if self.shared_state.snapshot().is_err() {
            return Ok(());
        }
        for gpu in &self.gpus {
            let on_gpu: Vec<_> = state
                .shares()
                .filter(|(_, _, device)| device.gpu == *gpu)
                .collect();
            let percent: u32 = on_gpu
                .iter()
                .filter_map(|(_, share, _)| share.percent)
                .sum();
            let mib: u64 = on_gpu.iter().map(|(_, share, _)| share.memory_mib).sum();
            let fits = percent <= 100
                && mib
                    <= self
                        .rig
                        .sim
                        .view(|sim_state| sim_state.card_at(*gpu).memory_mib)
                && on_gpu.iter().all(|(_, share, device)| {
                    on_gpu.len() <= share.max_inst as usize && device.form == on_gpu[0].2.form
                });
            require(fits, "no GPU is given out twice over", || {
                format!("{on_gpu:?}")
            })?;
            let is_weaker = on_gpu.iter().any(|(_, share, device)| {
                share.isolation == ShareIsolation::Required && device.form == PoolDeviceKind::Mps
            });
            require(
                !is_weaker,
                "a share that requires MIG never gets less",
                || format!("{on_gpu:?}"),
            )?;
        }
        self.rig.sim.view(|sim_state| {
            for (gpu, process, _) in sim_state.containers() {
                let share = state.shares().find(|(partition, ..)| {
                    process.name.starts_with(&format!("{}.", partition.name))
                });
                let place = share.map(|(_, _, device)| (device.gpu, device.start));
                let is_on_its_share =
                    place == Some((gpu, instance_start(sim_state, gpu, process.instance)));
                require(
                    is_on_its_share,
                    "a container has its share and no other",
                    || format!("{process:?}\n{share:?}"),
                )?;
            }
            Ok(())
        })
    }

    /// Checks the limits that the daemon reports as enforced, just after it has observed the containers.
    fn check_enforced_limits(&mut self) -> CheckResult {
        let snapshot = self.snapshot();
        // During a pause the daemon does not observe, and may know of a container that has ended.
        if snapshot.context.report.observed.paused {
            return Ok(());
        }
        let containers = share_resources(&snapshot)
            .into_iter()
            .flat_map(|share| share.containers);
        for reported in containers {
            let percent = reported.enforced.percent;
            let memory = reported.enforced.memory_mib;
            let actual = self.rig.sim.view(|state| {
                let (gpu, process, container) = state
                    .containers()
                    .find(|(_, process, _)| process.pid == reported.pid)?;
                Some((state.has_mps(gpu), process.clone(), container.clone()))
            });
            let holds = actual
                .as_ref()
                .is_some_and(|(has_mps, process, container)| {
                    // A container that runs no CUDA has not bypassed MPS yet.
                    let obeys = *has_mps && (container.uses_mps || !process.cuda);
                    let is_in_force =
                        |EnforcedLimit { limit, by }, configured: Option<u64>, cap| match by {
                            LimitEnforcement::None => true,
                            LimitEnforcement::Cooperative => obeys && limit == configured,
                            LimitEnforcement::Driver => limit == cap,
                            LimitEnforcement::Hardware => process.instance.is_some(),
                        };
                    is_in_force(percent, container.percent.map(u64::from), None)
                        && is_in_force(memory, container.memory_mib, container.cap_mib)
                });
            require(holds, "no limit is claimed that is not in force", || {
                format!("{reported:?}\n{actual:?}")
            })?;
            self.count(match memory.by {
                LimitEnforcement::None => "observations of a container with no limit",
                LimitEnforcement::Cooperative => "observations of a container under MPS",
                LimitEnforcement::Driver => "observations of a container under a cgroup's cap",
                LimitEnforcement::Hardware => "observations of a container on MIG",
            });
        }
        Ok(())
    }

    fn end_containers(&mut self) {
        self.rig
            .edit_sim(|state| state.stop_processes(|process| process.container.is_some()));
    }

    fn release_all_shares(&mut self) -> CheckResult {
        self.end_containers();
        self.clear_faults()?;
        self.wait(SECONDS_TO_RECOVER)?;
        let snapshot = self.snapshot();
        for (partition, share) in snapshot
            .state
            .partitions
            .values()
            .zip(share_resources(&snapshot))
        {
            let root = &self.rig.host.root;
            let name = format!("{}.last", partition.name);
            let started = self.rig.edit_sim(|state| {
                state.start_container(root, &name, &share.cdi_device, None, false)
            });
            let is_well = partition.operation == PartitionOperation::Failed
                || share.state == ShareState::Active
                    && started.is_ok()
                    && share.lease_end.is_none();
            require(is_well, "shares recover", || {
                format!("{share:?}\n{partition:?}\n{started:?}")
            })?;
            let has_mps =
                |device: &vgpuctl_agent::pool::PoolDevice| device.form == PoolDeviceKind::Mps;
            self.count(if partition.devices.iter().any(has_mps) {
                "shares under MPS at the end"
            } else {
                "other shares at the end"
            });
        }
        self.check_shares(&snapshot.state)?;
        self.end_containers();
        for name in snapshot.state.partitions.keys() {
            self.edit_state(|state, context, _, users| {
                partitions::remove(state, context, users, &user(3), name, false)
            })
            .unwrap();
        }
        self.wait(SECONDS_TO_RECOVER)?;
        self.check_empty()?;
        let files = files::list(&self.rig.host.root.path("/run/cdi")).unwrap();
        let files: Vec<_> = files
            .iter()
            .filter(|path| path.extension() == Some("json".as_ref()))
            .collect();
        let left = self.rig.sim.view(|state| {
            Vec::from_iter(
                self.gpus
                    .iter()
                    .filter(|gpu| state.has_mps(**gpu) || !state.gpus[gpu].instances.is_empty()),
            )
        });
        require(
            files.is_empty() && left.is_empty(),
            "all that is given back goes",
            || format!("{files:?} {left:?}"),
        )
    }
}
