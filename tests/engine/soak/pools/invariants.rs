//! The invariants of pools, which are the promises of `docs/reference/pools.md`. They are checked against the
//! simulator's state wherever that is possible.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use vgpuctl_agent::pool::{
    self, DeviceLifecycleStage, Partition, PartitionOperation, PoolDevice, PoolDeviceKind,
    PoolRequest, PoolState,
};
use vgpuctl_core::model::{EndReason, ObjectName, RequestState, WallTime};
use vgpuctl_host::{KernelAccess, stored_file};
use vgpuctl_sim::SimState;

use super::{IDLE_PERCENT, PoolHarness, hook_variable};
use crate::soak::violation::{CheckResult, require};

/// The facts that the invariants remember of each request, by its id.
#[derive(Default)]
pub struct RequestExpectations {
    pub acknowledged: Vec<u64>,
    /// For each hold, this is the first of an unbroken run of observations at which a reading could have shown it idle.
    idle_since: BTreeMap<u64, Duration>,
    /// For each hold, this is the simulator's steady time before the run in which it began.
    began: BTreeMap<u64, Duration>,
    notified: BTreeSet<u64>,
}

impl RequestExpectations {
    /// Forgets the idle periods, since nothing is known of the time in which the daemon was not running.
    pub fn forget_idle_periods(&mut self) {
        self.idle_since.clear();
    }
}

/// The pools' state, the clocks and the idle holds, as the harness observes them before or after a run.
pub struct PoolObservation {
    state: Arc<PoolState>,
    time: WallTime,
    steady_time: Duration,
    idle: BTreeSet<u64>,
}

/// Says whether a reading could show the device idle. The driver has no reading for a guest on MIG, or for one
/// that has not loaded its own driver.
fn reads_idle(state: &SimState, device: &PoolDevice) -> bool {
    let Some((_, vgpu)) = state.find_vgpu(device.device_ref()) else {
        return device.form == PoolDeviceKind::WholeGpu
            && state.holder(device.device_ref()).is_none();
    };
    state.holder(device.device_ref()).is_none_or(|holder| {
        !state.nvml_broken
            && vgpu.instance.is_none()
            && holder.work.is_some_and(|work| work.percent <= IDLE_PERCENT)
    })
}

impl PoolHarness {
    /// Forgets when the holds began, for a test in which a clock that is wrong at boot makes a hold seem
    /// expired for a while.
    pub(super) fn forget_hold_starts(&mut self) {
        self.expectations.began.clear();
    }

    pub(super) fn observe(&self) -> PoolObservation {
        let state = self.snapshot().state;
        let is_idle = |partition: &&Partition| {
            self.rig.sim.view(|sim_state| {
                partition
                    .devices
                    .iter()
                    .all(|device| reads_idle(sim_state, device))
            })
        };
        let idle = state
            .partitions
            .values()
            .filter(is_idle)
            .filter_map(|partition| partition.request)
            .collect();
        PoolObservation {
            state,
            time: self.shared_state.now(),
            steady_time: self.rig.sim.now(),
            idle,
        }
    }

    pub(super) fn check_run(&mut self, before: &PoolObservation, log: &[String]) -> CheckResult {
        let after = self.observe();
        let harm = self.rig.sim.view(|state| state.harm.clone());
        require(harm.is_empty(), "a guest never loses its device", || {
            harm.join("\n")
        })?;
        // An interruption may have changed a guest's load before or after the daemon observed it.
        let idle: BTreeSet<u64> = before.idle.union(&after.idle).copied().collect();
        let was_interrupted = !self.environment.lock().fired_interruptions.is_empty();
        self.expectations
            .idle_since
            .retain(|id, _| idle.contains(id) || was_interrupted);
        for id in &idle {
            self.expectations
                .idle_since
                .entry(*id)
                .or_insert(before.steady_time);
        }
        for request in after.state.requests.with_devices() {
            let earlier = before.state.requests.get(&request.id);
            if request.started.is_some() && earlier.is_some_and(|earlier| earlier.started.is_none())
            {
                self.expectations
                    .began
                    .insert(request.id, before.steady_time);
            }
        }
        self.check_devices(&after.state)?;
        self.check_shares(&after.state)?;
        self.check_new_partitions(&before.state, &after.state)?;
        for request in after.state.requests.values() {
            if let Some(earlier) = before.state.requests.get(&request.id) {
                self.check_request(earlier, request, &after)?;
                self.check_booking(earlier, request, after.time)?;
            }
        }
        for (name, earlier) in &before.state.partitions {
            self.check_partition(earlier, after.state.partitions.get(name), &after)?;
        }
        for line in log {
            if line.starts_with("run ") {
                self.check_hook(line, &after)?;
            }
        }
        Ok(())
    }

    fn check_new_partitions(&self, before: &PoolState, after: &PoolState) -> CheckResult {
        let was_awaited = |partition: &Partition| match before.partitions.get(&partition.name) {
            Some(earlier) => earlier.operation == PartitionOperation::Creating,
            None => partition
                .request
                .is_some_and(|id| before.requests.get(&id).is_some()),
        };
        let new = after.partitions.values().filter(|partition| {
            partition.operation == PartitionOperation::Idle && was_awaited(partition)
        });
        let is_broken = |device: &&PoolDevice| {
            self.rig
                .sim
                .view(|state| state.gpus[&device.gpu].breakage.is_some())
        };
        let on_broken_gpu = new.flat_map(|partition| &partition.devices).find(is_broken);
        require(
            on_broken_gpu.is_none(),
            "a broken GPU is offered to nobody",
            || format!("{on_broken_gpu:?}"),
        )
    }

    fn check_devices(&self, state: &PoolState) -> CheckResult {
        let mut names = BTreeSet::new();
        let mut used = BTreeMap::new();
        for (partition, device) in state.partitions.values().flat_map(|partition| {
            partition
                .devices
                .iter()
                .map(move |device| (partition, device))
        }) {
            let is_a_function = device.vf.is_some() || device.form == PoolDeviceKind::WholeGpu;
            let vf = is_a_function.then(|| device.parent.to_string());
            let shares_its_instance = self.rig.sim.view(|sim_state| {
                let vgpu_type = sim_state
                    .card_at(device.gpu)
                    .type_by_dir(device.type_id.as_str());
                vgpu_type.is_some_and(|vgpu_type| vgpu_type.per_instance > 1)
            });
            let place = match device.start {
                Some(start)
                    if device.stage == DeviceLifecycleStage::Made && !shares_its_instance =>
                {
                    Some(format!("{} at {start}", device.gpu))
                }
                _ => None,
            };
            for name in [Some(device.uuid.to_string()), vf, place]
                .into_iter()
                .flatten()
            {
                require(
                    names.insert(name.clone()),
                    "no device is in two partitions",
                    || format!("{name}: {state:?}"),
                )?;
            }
            // The operator has to see to a recovered device, whatever root has besides.
            if partition.is_recovered() {
                continue;
            }
            let (count, mib) = used.entry(&partition.owner.id).or_insert((0, 0));
            *count += 1;
            *mib += device.memory_mib;
        }
        let quota = self
            .snapshot()
            .context
            .pools
            .first()
            .map(|pool| pool.quota)
            .unwrap_or_default();
        require(
            used.values().all(|(count, mib)| quota.allows(*count, *mib)),
            "nobody is over the quota",
            || format!("{used:?}"),
        )
    }

    fn check_request(
        &mut self,
        earlier: &PoolRequest,
        request: &PoolRequest,
        after: &PoolObservation,
    ) -> CheckResult {
        if earlier.phase != request.phase {
            self.trace
                .log
                .push(format!("    request {} is {}", request.id, request.phase));
            match request.phase {
                RequestState::Holding => self.count("holds"),
                RequestState::Overdue => self.count("holds that were overdue"),
                RequestState::Queued => self.count("requeues"),
                _ => {}
            }
        }
        if earlier.ending.is_some() {
            return Ok(());
        }
        let Some(ending) = &request.ending else {
            return Ok(());
        };
        let detail = || format!("at {}: {request:?}", after.time);
        match ending.reason {
            EndReason::Evicted => {
                self.count("evictions");
                let evictor = &after
                    .state
                    .requests
                    .get(&ending.evicted_by.unwrap())
                    .unwrap()
                    .scheduling;
                require(
                    evictor.may_evict && evictor.priority > request.scheduling.priority,
                    "no eviction goes upwards or sideways",
                    detail,
                )
            }
            EndReason::Idle => {
                self.count("holds that were idle");
                let lasted = self
                    .expectations
                    .idle_since
                    .get(&request.id)
                    .map(|since| after.steady_time - *since);
                require(
                    lasted.is_some()
                        && lasted
                            >= self.snapshot().context.pools[0]
                                .idle_timeout_for(request.scheduling.idle_timeout),
                    "no missing reading counts as idle",
                    detail,
                )
            }
            EndReason::Expired => {
                self.count("holds that expired");
                let lasted = self
                    .expectations
                    .began
                    .get(&request.id)
                    .map(|began| after.steady_time - *began);
                require(
                    request.expires().is_some_and(|end| end <= after.time)
                        && lasted.is_none_or(|lasted| lasted >= request.scheduling.duration),
                    "a hold lasts its time",
                    detail,
                )
            }
            _ => Ok(()),
        }
    }

    fn check_partition(
        &mut self,
        earlier: &Partition,
        partition: Option<&Partition>,
        after: &PoolObservation,
    ) -> CheckResult {
        let operation = partition.map(|partition| partition.operation);
        if operation == Some(earlier.operation) {
            return Ok(());
        }
        let errors: Vec<_> = partition
            .iter()
            .flat_map(|partition| partition.errors.iter().chain(partition.faults()))
            .map(|problem| &problem.message)
            .collect();
        self.trace
            .log
            .push(format!("    {} is {operation:?} {errors:?}", earlier.name));
        if partition.is_some_and(|partition| partition.auto_resets > earlier.auto_resets) {
            self.count("automatic resets");
        }
        let uuids = |partition: &Partition| {
            Vec::from_iter(partition.devices.iter().map(|device| device.uuid))
        };
        if partition.is_some_and(|partition| {
            !partition.devices.is_empty()
                && !earlier.is_waiting_share()
                && uuids(partition) != uuids(earlier)
        }) {
            self.count("moves");
            require(
                earlier.relocatable,
                "only a relocatable partition moves",
                || format!("{earlier:?}"),
            )?;
        }
        let is_taken_back =
            earlier.is_at_rest() && matches!(operation, None | Some(PartitionOperation::Forcing));
        let request = earlier
            .request
            .map(|id| after.state.requests.get(&id).unwrap());
        // A guest that is first seen after a reboot may be a stranger's, so its device stays, as root's.
        let mut partitions = after.state.partitions.values();
        let is_kept_for_root =
            partitions.any(|other| other.is_recovered() && uuids(other) == uuids(earlier));
        if !is_taken_back || earlier.devices.is_empty() || is_kept_for_root {
            return Ok(());
        }
        let is_over = |request: &PoolRequest| {
            request
                .ending
                .as_ref()
                .is_some_and(|ending| ending.stop_at <= after.time)
        };
        require(
            request.is_none_or(is_over),
            "a hold keeps its devices through its grace",
            || format!("{request:?}"),
        )
    }

    fn check_hook(&mut self, line: &str, after: &PoolObservation) -> CheckResult {
        let id = hook_variable(line, "VGPUCTL_REQUEST").parse().unwrap();
        match hook_variable(line, "VGPUCTL_EVENT") {
            "stop" => {}
            "ending" => {
                self.expectations.notified.insert(id);
                return Ok(());
            }
            _ => return Ok(()),
        }
        let request = after.state.requests.get(&id).unwrap();
        let ending = request.ending.as_ref().unwrap();
        let was_told =
            ending.reason == EndReason::Released || self.expectations.notified.contains(&id);
        require(
            was_told && ending.stop_at <= after.time,
            "notice and grace come before the stop action",
            || line.to_owned(),
        )
    }

    /// Checks the stored state after the daemon has died. `known` is what it had last told anybody.
    pub(super) fn check_stored(&self, known: &PoolState) -> CheckResult {
        let stored = pool::stored(&self.rig.host.root).unwrap().state;
        let has_all = self
            .expectations
            .acknowledged
            .iter()
            .all(|id| stored.requests.get(id).is_some());
        let as_json = |state: &PoolState| {
            serde_json::to_value((
                &state.partitions,
                Vec::from_iter(state.requests.values()),
                &state.quarantine,
            ))
            .unwrap()
        };
        require(
            has_all && as_json(&stored) == as_json(known),
            "nothing that was acknowledged is lost",
            || format!("{stored:?}\n{known:?}"),
        )
    }

    /// Checks that a damaged file is repaired, once the daemon has run since the damage.
    pub(super) fn check_files_repaired(&self) -> CheckResult {
        let root = &self.rig.host.root;
        let damage = [
            stored_file::find_damage(root),
            pool::check_stored_state(root),
        ]
        .concat();
        require(damage.is_empty(), "one damaged file is repaired", || {
            format!("{damage:?}")
        })?;
        self.check_stored(&self.snapshot().state)
    }

    /// Checks that each partition is whole or says that it has failed, once no fault and no guest is left.
    pub(super) fn check_at_rest(&self) -> CheckResult {
        let state = self.snapshot().state;
        let exists = |device: &PoolDevice| {
            device.stage == DeviceLifecycleStage::Made
                && self
                    .rig
                    .sim
                    .view(|sim_state| sim_state.describe_device(device.device_ref()).is_some())
        };
        // A hold may be beginning or ending just now, but not for want of a pass.
        for partition in state.partitions.values() {
            let is_well = partition.operation == PartitionOperation::Failed
                || partition.operation == PartitionOperation::Idle
                    && partition.devices.iter().all(exists);
            require(is_well, "partitions recover", || format!("{partition:?}"))?;
        }
        let overdue = state
            .requests
            .values()
            .find(|request| request.phase == RequestState::Overdue);
        require(
            overdue.is_none(),
            "a hold ends once its guest has gone",
            || format!("{overdue:?}"),
        )
    }

    pub(super) fn check_empty(&self) -> CheckResult {
        let state = self.snapshot().state;
        let devices = self.gpus.iter().flat_map(|gpu| self.rig.devices(*gpu));
        let open_requests = state
            .requests
            .values()
            .filter(|request| request.ended.is_none());
        let mut left: Vec<String> = devices.map(|device| device.to_string()).collect();
        left.extend(state.partitions.keys().map(ObjectName::to_string));
        left.extend(open_requests.map(|request| format!("{request:?}")));
        require(left.is_empty(), "all that is given back goes", || {
            format!("{left:?}\n{:?}", state.partitions)
        })
    }
}
