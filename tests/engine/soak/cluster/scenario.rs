//! The events of a scenario about a cluster, their generator, and how the harness applies them. A `pick` is taken
//! modulo the number of things to pick from, and a `fate` decides which of an event's messages are lost or late.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use uuid::Uuid;
use vgpuctl_agent::pool::partitions::{self, PartitionSpec, RequestedDevices};
use vgpuctl_agent::pool::requests::CompleteRequest;
use vgpuctl_agent::pool::{DeviceRequirements, PartitionOperation, RequestSchedulingOptions};
use vgpuctl_cluster::leader::LeaderQuestion;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{EndReason, ObjectName, RequestState};
use vgpuctl_sim::{DriverBranch, FaultEffect, SimDriverInterface, SimDriverOperation};

use super::host::ClusterHost;
use super::invariants::QUOTA_INVARIANT;
use super::{ClusterHarness, MAX_LEADERS};
use crate::soak::pools::scenario::choose;
use crate::soak::pools::user;
use crate::soak::runner::{EVENTS_PER_SCENARIO, ScenarioHarness, ScenarioTrace, run_scenario};
use crate::soak::violation::CheckResult;
use crate::{SimTestRig, first_gpu};

const HOSTS: usize = 3;
const ADMINISTRATOR: u32 = 3;

#[derive(Debug)]
pub struct ClusterSetup {
    model: &'static str,
    interface: SimDriverInterface,
    pool_keys: String,
    /// Each host's clock is so many seconds ahead.
    skews: [u64; HOSTS],
    hides_epochs: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum ClusterEvent {
    Submit {
        leader: usize,
        by: u32,
        nodes: u32,
        size: u32,
        memory_gb: u32,
        priority: u32,
        seconds: u64,
        evicts: bool,
        requeues: bool,
        booked_in: Option<u64>,
        fate: u64,
    },
    Extend {
        leader: usize,
        pick: usize,
        seconds: u64,
        fate: u64,
    },
    Release {
        leader: usize,
        pick: usize,
        fate: u64,
    },
    SetPriority {
        leader: usize,
        pick: usize,
        priority: u32,
        fate: u64,
    },
    CreatePartition {
        host: usize,
        by: u32,
        memory_gb: u32,
        pick: usize,
    },
    RemovePartition {
        host: usize,
        pick: usize,
    },
    StartGuest {
        host: usize,
        pick: usize,
        obeys: bool,
    },
    DeleteGuest {
        host: usize,
        pick: usize,
    },
    StepLeader {
        leader: usize,
        fate: u64,
    },
    StepHost {
        host: usize,
        fate: u64,
    },
    Round,
    Wait {
        seconds: u64,
    },
    LandLateWrite {
        pick: usize,
    },
    Elect {
        host: usize,
    },
    Split {
        host: usize,
    },
    Stop {
        host: usize,
    },
    Restart {
        host: usize,
        reboots: bool,
    },
    StepClock {
        host: usize,
        seconds: u64,
        is_back: bool,
    },
    FailToCreate {
        host: usize,
    },
    StoreDown,
    Backup,
    Restore,
    /// Every split, stop and outage ends.
    Heal,
    /// The cluster heals and comes to rest, and then everybody gives everything back.
    Finish,
}

fn random_event(rng: &mut Rng) -> ClusterEvent {
    let host = rng.usize(..HOSTS);
    // The newest leader is 0.
    let leader = rng.usize(..MAX_LEADERS).min(rng.usize(..MAX_LEADERS));
    let pick = rng.usize(..1000);
    let fate = rng.u64(..);
    let by = rng.choice([0, 0, 0, 1, 2]).unwrap();
    let memory_gb = rng.choice([4, 8, 8, 16]).unwrap();
    let priority = rng.choice([1, 101, 101, 201]).unwrap();
    match rng.u32(0..200) {
        0..28 => ClusterEvent::Submit {
            leader,
            by,
            nodes: rng.choice([1, 1, 2, 2, 3]).unwrap(),
            size: rng.choice([1, 1, 1, 2]).unwrap(),
            memory_gb,
            priority,
            seconds: rng.choice([20, 200, 3000, 30_000]).unwrap(),
            evicts: rng.bool(),
            requeues: rng.bool(),
            booked_in: (rng.u32(0..4) == 0).then(|| rng.choice([0, 40, 700]).unwrap()),
            fate,
        },
        28..34 => ClusterEvent::Release { leader, pick, fate },
        34..36 => ClusterEvent::SetPriority {
            leader,
            pick,
            priority,
            fate,
        },
        36..42 => ClusterEvent::CreatePartition {
            host,
            by,
            memory_gb,
            pick,
        },
        42..46 => ClusterEvent::RemovePartition { host, pick },
        46..56 => ClusterEvent::StartGuest {
            host,
            pick,
            obeys: rng.u32(0..4) > 0,
        },
        56..58 => ClusterEvent::DeleteGuest { host, pick },
        58..64 => ClusterEvent::Extend {
            leader,
            pick,
            seconds: rng.choice([10, 200, 3000]).unwrap(),
            fate,
        },
        64..94 => ClusterEvent::StepLeader { leader, fate },
        94..118 => ClusterEvent::StepHost { host, fate },
        118..148 => ClusterEvent::Round,
        148..162 => ClusterEvent::Wait {
            seconds: rng.choice([1, 1, 10, 40, 130, 700]).unwrap(),
        },
        162..170 => ClusterEvent::LandLateWrite { pick },
        170..177 => ClusterEvent::Elect { host },
        177..180 => ClusterEvent::Split { host },
        180..182 => ClusterEvent::Stop { host },
        182..184 => ClusterEvent::Restart {
            host,
            reboots: rng.bool(),
        },
        184..186 => ClusterEvent::StepClock {
            host,
            seconds: rng.choice([2, 100, 10_000]).unwrap(),
            is_back: rng.bool(),
        },
        186..188 => ClusterEvent::FailToCreate { host },
        188 => ClusterEvent::StoreDown,
        189 => ClusterEvent::Backup,
        190 => ClusterEvent::Restore,
        _ => ClusterEvent::Heal,
    }
}

impl ScenarioHarness for ClusterHarness {
    type Setup = ClusterSetup;
    type Event = ClusterEvent;

    fn generate(seed: u64, length: usize) -> (ClusterSetup, Vec<ClusterEvent>) {
        let rng = &mut Rng::with_seed(seed);
        let quota = rng
            .choice(["", "devices = 2", "devices = 3", "memory_gb = 24"])
            .unwrap();
        let (model, interface) = rng
            .choice([
                ("t4", SimDriverInterface::Mdev),
                ("t4", SimDriverInterface::Mdev),
                ("a30", SimDriverInterface::Mdev),
                ("a2", SimDriverInterface::Vfio),
            ])
            .unwrap();
        let setup = ClusterSetup {
            model,
            interface,
            pool_keys: format!(
                "quota = {{ {quota} }}\ngrace = {}",
                rng.choice([0, 30]).unwrap()
            ),
            skews: [(); HOSTS].map(|()| rng.choice([0, 3, 900, 100_000]).unwrap()),
            hides_epochs: false,
        };
        let events = std::iter::repeat_with(|| random_event(rng)).take(length - 1);
        (setup, events.chain([ClusterEvent::Finish]).collect())
    }

    fn new(setup: &ClusterSetup) -> Self {
        let host = |(name, skew): (&str, u64)| {
            let rig = SimTestRig::new(&[setup.model], setup.interface, DriverBranch::R580);
            ClusterHost::new(name, rig, &setup.pool_keys, Duration::from_secs(skew))
        };
        let hosts: Vec<ClusterHost> = ["a", "b", "c"]
            .into_iter()
            .zip(setup.skews)
            .map(host)
            .collect();
        Self {
            quota: hosts[0].snapshot().context.pools[0].quota,
            hosts,
            leaders: Vec::new(),
            store: Default::default(),
            backup: None,
            is_store_down: false,
            late_writes: Vec::new(),
            elapsed: Duration::ZERO,
            has_been_restored: false,
            hides_epochs: setup.hides_epochs,
            ready_parts: BTreeSet::new(),
            shown_parts: BTreeSet::new(),
            confirmed_parts: BTreeSet::new(),
            trace: ScenarioTrace::default(),
        }
    }

    fn run_events(&mut self, events: &[ClusterEvent]) -> CheckResult {
        self.round()?;
        self.elect(0);
        for event in events {
            self.trace.log.push(format!("{event:?}"));
            self.count("events");
            self.apply_event(*event)?;
            self.check_invariants()?;
        }
        Ok(())
    }

    fn finish_trace(&mut self) -> ScenarioTrace {
        let mut counters = Vec::new();
        for stored in self.store.requests() {
            if !stored.confirmed_attempts.is_empty() {
                counters.push(if stored.nodes > 1 {
                    "holds on several hosts"
                } else {
                    "holds on one host"
                });
            }
            counters.extend(
                match stored.request.ending.as_ref().map(|ending| ending.reason) {
                    Some(EndReason::Evicted) => Some("evicted requests"),
                    Some(EndReason::Failed) => Some("failed requests"),
                    Some(EndReason::Expired) => Some("expired requests"),
                    _ => None,
                },
            );
        }
        for counter in counters {
            self.count(counter);
        }
        for host in &self.hosts {
            host.rig.take_harm();
        }
        std::mem::take(&mut self.trace)
    }
}

impl ClusterHarness {
    fn leader_index(&self, age: usize) -> usize {
        self.leaders.len().saturating_sub(1 + age)
    }

    fn open_requests(&self) -> Vec<u64> {
        let open = self
            .store
            .requests()
            .filter(|stored| stored.request.ended.is_none());
        open.map(|stored| stored.request.id).collect()
    }

    fn heal(&mut self) {
        self.is_store_down = false;
        for host in &mut self.hosts {
            host.is_split = false;
            host.is_stopped = false;
        }
    }

    fn remove_partition(&mut self, host_index: usize, name: &ObjectName) {
        let host = &mut self.hosts[host_index];
        let mut users = vgpuctl_agent::reconcile::claims(&host.rig.host, &Config::default());
        vgpuctl_host::scan_holders(&host.rig.host, &mut users);
        host.edit(|state, context, _| {
            partitions::remove(state, context, &users, &user(ADMINISTRATOR), name, false)
        });
    }

    fn own_partitions(&self, host_index: usize) -> Vec<ObjectName> {
        let state = self.hosts[host_index].snapshot().state;
        let own = state
            .partitions
            .values()
            .filter(|partition| partition.request.is_none());
        own.map(|partition| partition.name.clone()).collect()
    }

    fn start_guest(&mut self, host_index: usize, pick: usize, obeys: bool) {
        let host = &mut self.hosts[host_index];
        let state = host.snapshot().state;
        let usable = state.partitions.values().filter(|partition| {
            let is_held = |id: u64| state.requests.get(&id).unwrap().phase == RequestState::Holding;
            partition.operation == PartitionOperation::Idle && partition.request.is_none_or(is_held)
        });
        let Some(device) = choose(usable.flat_map(|partition| &partition.devices), pick) else {
            return;
        };
        let name = format!(
            "{}-{}",
            if obeys { "obedient" } else { "stubborn" },
            self.trace.counters["events"]
        );
        if host
            .rig
            .edit_sim(|sim| sim.start_guest(&host.rig.host.root, &name, &[device.device_ref()]))
            .is_ok()
        {
            host.guests.push(name);
            self.count("guests");
        }
    }

    /// Runs rounds, a second apart, until several in a row have changed no request.
    fn come_to_rest(&mut self) -> CheckResult {
        let mut quiet_rounds = 0;
        for _ in 0..300 {
            let before = (
                Vec::from_iter(self.store.requests().cloned()),
                self.store.ledger(),
            );
            self.wait(1)?;
            let is_same = before
                == (
                    Vec::from_iter(self.store.requests().cloned()),
                    self.store.ledger(),
                );
            quiet_rounds = if is_same { quiet_rounds + 1 } else { 0 };
            if quiet_rounds == 3 {
                break;
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> CheckResult {
        self.heal();
        for host in &self.hosts {
            host.rig.edit_sim(|state| state.clear_faults());
        }
        self.elect(0);
        self.come_to_rest()?;
        self.check_settled()?;
        // A device that could not be created is in its GPU's back-off, and an ending has its grace period.
        for seconds in [0, 1000, 30_000, 1000] {
            for id in self.open_requests() {
                self.ask(
                    self.leader_index(0),
                    user(ADMINISTRATOR),
                    LeaderQuestion::Release { id },
                    &mut None,
                );
            }
            for index in 0..HOSTS {
                for guest in self.hosts[index].guests.clone() {
                    self.hosts[index].delete_guest(&guest);
                }
                for name in self.own_partitions(index) {
                    self.remove_partition(index, &name);
                }
            }
            self.round()?;
            self.wait(seconds)?;
            self.come_to_rest()?;
            if self.check_empty().is_ok() {
                break;
            }
        }
        self.check_empty()
    }

    fn apply_event(&mut self, event: ClusterEvent) -> CheckResult {
        let faults = |fate: u64| Some(Rng::with_seed(fate));
        let requirements = |size: u32, memory_gb: u32| DeviceRequirements {
            size,
            type_name: None,
            model: None,
            memory_gb: Some(memory_gb),
        };
        match event {
            ClusterEvent::Submit {
                leader,
                by,
                nodes,
                size,
                memory_gb,
                priority,
                seconds,
                evicts,
                requeues,
                booked_in,
                fate,
            } => {
                let request = CompleteRequest {
                    template: None,
                    pool: None,
                    nodes,
                    requirements: requirements(size, memory_gb),
                    scheduling: RequestSchedulingOptions {
                        namespace: None,
                        guest: None,
                        start_at: booked_in
                            .map(|seconds| self.hosts[0].now() + Duration::from_secs(seconds)),
                        priority,
                        duration: Duration::from_secs(seconds),
                        idle_timeout: None,
                        may_evict: evicts,
                        requeue_on_failure: requeues,
                    },
                };
                let question = LeaderQuestion::Submit {
                    request: Box::new(request),
                    pools: vec!["lab".parse().unwrap()],
                    record: Uuid::from_u64_pair(0, fate),
                    key: None,
                };
                self.ask(
                    self.leader_index(leader),
                    user(by),
                    question,
                    &mut faults(fate),
                );
            }
            ClusterEvent::Extend {
                leader,
                pick,
                seconds,
                fate,
            } => {
                let holding = self
                    .store
                    .requests()
                    .filter(|stored| stored.request.has_devices());
                let id = choose(holding.map(|stored| stored.request.id), pick).unwrap_or_default();
                let question = LeaderQuestion::Extend {
                    id,
                    more: Duration::from_secs(seconds),
                    key: None,
                };
                self.ask(
                    self.leader_index(leader),
                    user(ADMINISTRATOR),
                    question,
                    &mut faults(fate),
                );
            }
            ClusterEvent::Release { leader, pick, fate } => {
                let id = choose(self.open_requests(), pick).unwrap_or_default();
                let by = if pick % 2 == 0 { 0 } else { ADMINISTRATOR };
                self.ask(
                    self.leader_index(leader),
                    user(by),
                    LeaderQuestion::Release { id },
                    &mut faults(fate),
                );
            }
            ClusterEvent::SetPriority {
                leader,
                pick,
                priority,
                fate,
            } => {
                let id = choose(self.open_requests(), pick).unwrap_or_default();
                self.ask(
                    self.leader_index(leader),
                    user(ADMINISTRATOR),
                    LeaderQuestion::SetPriority { id, priority },
                    &mut faults(fate),
                );
            }
            ClusterEvent::CreatePartition {
                host,
                by,
                memory_gb,
                pick,
            } if !self.hosts[host].is_stopped => {
                let spec = PartitionSpec {
                    name: format!("p{pick}").parse().unwrap(),
                    pool: None,
                    devices: RequestedDevices::Matching(requirements(1, memory_gb)),
                    groups: 1,
                    auto_reset: true,
                    relocatable: false,
                };
                if self.hosts[host].edit(|state, context, now| {
                    partitions::create(state, context, now, &user(by), &spec)
                }) {
                    self.count("proposed partitions");
                }
            }
            ClusterEvent::RemovePartition { host, pick } if !self.hosts[host].is_stopped => {
                if let Some(name) = choose(self.own_partitions(host), pick) {
                    self.remove_partition(host, &name);
                }
            }
            ClusterEvent::CreatePartition { .. } | ClusterEvent::RemovePartition { .. } => {}
            ClusterEvent::StartGuest { host, pick, obeys } => self.start_guest(host, pick, obeys),
            ClusterEvent::DeleteGuest { host, pick } => {
                if let Some(name) = choose(self.hosts[host].guests.clone(), pick) {
                    self.hosts[host].delete_guest(&name);
                }
            }
            ClusterEvent::StepLeader { leader, fate } => {
                self.step_leader(self.leader_index(leader), &mut faults(fate))
            }
            ClusterEvent::StepHost { host, fate } => self.step_host(host, &mut faults(fate))?,
            ClusterEvent::Round => self.round()?,
            ClusterEvent::Wait { seconds } => self.wait(seconds)?,
            ClusterEvent::LandLateWrite { pick } => {
                if let Some(index) = pick.checked_rem(self.late_writes.len())
                    && !self.is_store_down
                {
                    let write = self.late_writes.swap_remove(index);
                    if self.write(&write).is_some() {
                        self.count("late writes that were made");
                    }
                }
            }
            ClusterEvent::Elect { host } => self.elect(host),
            ClusterEvent::Split { host } => {
                self.count("splits");
                self.hosts[host].is_split = true;
            }
            ClusterEvent::Stop { host } => {
                self.count("stopped daemons");
                self.hosts[host].is_stopped = true;
            }
            ClusterEvent::Restart { host, reboots } => self.hosts[host].restart(reboots),
            ClusterEvent::StepClock {
                host,
                seconds,
                is_back,
            } => {
                self.hosts[host]
                    .rig
                    .edit_sim(|state| state.step_clock(Duration::from_secs(seconds), is_back));
                // Any commit brings the stored times up to the clock, by which the invariants then read them.
                self.hosts[host].edit(|_, _, _| Ok(()));
            }
            ClusterEvent::FailToCreate { host } => self.hosts[host].rig.inject_fault(
                FaultEffect::Fail,
                SimDriverOperation::CreateVgpu,
                first_gpu(),
                Some(2),
            ),
            ClusterEvent::StoreDown => self.is_store_down = true,
            ClusterEvent::Backup => self.backup = Some(self.store.clone()),
            ClusterEvent::Restore => self.restore()?,
            ClusterEvent::Heal => self.heal(),
            ClusterEvent::Finish => self.finish()?,
        }
        Ok(())
    }

    /// A restore breaks every connection. The hosts that can reach the store report before a lease can be had.
    fn restore(&mut self) -> CheckResult {
        let Some(backup) = self.backup.clone() else {
            return Ok(());
        };
        self.count("restores");
        self.store = backup;
        self.has_been_restored = true;
        self.is_store_down = false;
        self.leaders.clear();
        self.late_writes.clear();
        for host in &mut self.hosts {
            host.log_position = 0;
        }
        self.hosts[0].is_split = false;
        self.hosts[0].is_stopped = false;
        self.wait(12)?;
        self.elect(0);
        Ok(())
    }
}

#[test]
fn without_the_epoch_check_a_quota_is_passed() {
    let passes_quota = |seed: u64, hides_epochs: bool| {
        let (setup, events) = ClusterHarness::generate(seed, EVENTS_PER_SCENARIO);
        let (_, violation) = run_scenario::<ClusterHarness>(
            &ClusterSetup {
                hides_epochs,
                ..setup
            },
            &events,
        );
        violation.is_some_and(|violation| violation.invariant == QUOTA_INVARIANT)
    };
    let seed = (0..1000).find(|seed| passes_quota(*seed, true));
    assert!(!passes_quota(
        seed.expect("no scenario needs the epoch check"),
        false
    ));
}

#[test]
fn no_attempt_is_used_again_after_a_restore_by_a_leader_whose_clock_is_behind() {
    let setup = ClusterSetup {
        model: "t4",
        interface: SimDriverInterface::Mdev,
        pool_keys: "grace = 30".into(),
        skews: [3, 100_000, 900],
        hides_epochs: false,
    };
    let submit = |by, nodes, fate| ClusterEvent::Submit {
        leader: 0,
        by,
        nodes,
        size: 1,
        memory_gb: 8,
        priority: 101,
        seconds: 3000,
        evicts: false,
        requeues: false,
        booked_in: None,
        fate,
    };
    let events = [
        ClusterEvent::Elect { host: 1 },
        submit(0, 1, 16_171_936_856_100_315_321),
        ClusterEvent::Backup,
        ClusterEvent::Round,
        ClusterEvent::Wait { seconds: 40 },
        ClusterEvent::Restore,
        submit(1, 2, 2_923_705_893_136_973_211),
        ClusterEvent::Finish,
    ];
    let (_, violation) = run_scenario::<ClusterHarness>(&setup, &events);
    assert_eq!(violation.map(|violation| violation.invariant), None);
}
