//! The promises of `docs/reference/pools.md`. Where the simulator can be the judge, it is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use vgpuctl_agent::pool::{
    self, DeviceLifecycleStage, Partition, PartitionOperation, PoolDevice, PoolRequest, PoolState,
};
use vgpuctl_core::model::{EndReason, ObjectName, RequestState, WallTime};
use vgpuctl_host::{Kernel, stored_file};
use vgpuctl_sim::SimState;

use super::{IDLE_PERCENT, Lab};
use crate::soak::promises::{Verdict, require};

#[derive(Default)]
pub struct Ledger {
    pub acknowledged: Vec<u64>,
    /// For each hold, the first of an unbroken run of looks at which a reading could have shown it idle.
    idle_since: BTreeMap<u64, Duration>,
    /// For each hold, this is the simulator's steady time before the run in which it began.
    began: BTreeMap<u64, Duration>,
    notified: BTreeSet<u64>,
}

impl Ledger {
    /// Nothing is known of the time in which the daemon was not running.
    pub fn forget_readings(&mut self) {
        self.idle_since.clear();
    }
}

/// What was so before a run.
pub struct Witness {
    book: Arc<PoolState>,
    time: WallTime,
    steady_time: Duration,
    idle: BTreeSet<u64>,
}

/// The driver has no reading for a guest on MIG, or for one that has not loaded its own driver.
fn reads_idle(state: &SimState, device: &PoolDevice) -> bool {
    let Some((_, vgpu)) = state.find_vgpu(device.device_ref()) else {
        return false;
    };
    state.holder(device.device_ref()).is_none_or(|holder| {
        !state.nvml_broken
            && vgpu.instance.is_none()
            && holder.work.is_some_and(|work| work.percent <= IDLE_PERCENT)
    })
}

impl Lab {
    /// For a story in which a hold is taken to have expired for a while, by a clock that is wrong at boot.
    pub(super) fn forget_beginnings(&mut self) {
        self.ledger.began.clear();
    }

    pub(super) fn witness(&self) -> Witness {
        let book = self.snapshot().state;
        let is_idle = |own: &&Partition| {
            self.rig
                .sim
                .view(|state| own.devices.iter().all(|device| reads_idle(state, device)))
        };
        let idle = book
            .partitions
            .values()
            .filter(is_idle)
            .filter_map(|own| own.request)
            .collect();
        Witness {
            book,
            time: self.desk.now(),
            steady_time: self.rig.sim.now(),
            idle,
        }
    }

    pub(super) fn check_run(&mut self, before: &Witness, log: &[String]) -> Verdict {
        let (after, harm) = (
            self.witness(),
            self.rig.sim.view(|state| state.harm.clone()),
        );
        require(harm.is_empty(), "a guest never loses its device", || {
            harm.join("\n")
        })?;
        // An ambush may have changed it on either side of the look.
        let idle: BTreeSet<u64> = before.idle.union(&after.idle).copied().collect();
        let was_ambushed = !self.outside.lock().surprises.is_empty();
        self.ledger
            .idle_since
            .retain(|id, _| idle.contains(id) || was_ambushed);
        idle.iter().for_each(|id| {
            _ = self
                .ledger
                .idle_since
                .entry(*id)
                .or_insert(before.steady_time)
        });
        for request in after
            .book
            .requests
            .with_devices()
            .filter(|own| own.started.is_some())
        {
            if before
                .book
                .requests
                .get(&request.id)
                .is_some_and(|earlier| earlier.started.is_none())
            {
                self.ledger.began.insert(request.id, before.steady_time);
            }
        }
        self.check_devices(&after.book)?;
        self.check_shares(&after.book)?;
        self.check_new_partitions(&before.book, &after.book)?;
        for (request, earlier) in after
            .book
            .requests
            .values()
            .filter_map(|own| Some((own, before.book.requests.get(&own.id)?)))
        {
            self.check_request(earlier, request, &after)?;
        }
        for (name, earlier) in &before.book.partitions {
            self.check_partition(earlier, after.book.partitions.get(name), &after)?;
        }
        log.iter()
            .filter(|line| line.starts_with("run "))
            .try_for_each(|line| self.check_command(line, &after))
    }

    fn check_new_partitions(&self, before: &PoolState, after: &PoolState) -> Verdict {
        let was_awaited = |own: &Partition| match before.partitions.get(&own.name) {
            Some(earlier) => earlier.operation == PartitionOperation::Creating,
            None => own
                .request
                .is_some_and(|id| before.requests.get(&id).is_some()),
        };
        let new = after
            .partitions
            .values()
            .filter(|own| own.operation == PartitionOperation::Idle && was_awaited(own));
        let is_broken = |device: &&PoolDevice| {
            self.rig
                .sim
                .view(|state| state.gpus[&device.gpu].breakage.is_some())
        };
        let broken = new.flat_map(|own| &own.devices).find(is_broken);
        require(
            broken.is_none(),
            "a broken GPU is offered to nobody",
            || format!("{broken:?}"),
        )
    }

    fn check_devices(&self, book: &PoolState) -> Verdict {
        let (mut names, mut used) = (BTreeSet::new(), BTreeMap::new());
        for (partition, device) in book
            .partitions
            .values()
            .flat_map(|own| own.devices.iter().map(move |device| (own, device)))
        {
            let vf = device.vf.map(|_| device.parent.to_string());
            let place = device
                .start
                .filter(|_| device.stage == DeviceLifecycleStage::Made)
                .map(|start| format!("{} at {start}", device.gpu));
            for name in [Some(device.uuid.to_string()), vf, place]
                .into_iter()
                .flatten()
            {
                require(
                    names.insert(name.clone()),
                    "no device is in two partitions",
                    || format!("{name}: {book:?}"),
                )?;
            }
            let (count, mib) = used.entry(&partition.owner.id).or_insert((0, 0));
            (*count, *mib) = (*count + 1, *mib + device.memory_mib);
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
        after: &Witness,
    ) -> Verdict {
        if earlier.phase != request.phase {
            self.chronicle
                .log
                .push(format!("    request {} is {}", request.id, request.phase));
            match request.phase {
                RequestState::Holding => self.count("holds"),
                RequestState::Overdue => self.count("holds that were overdue"),
                RequestState::Queued => self.count("requeues"),
                _ => {}
            }
        }
        let Some(ending) = request.ending.as_ref().filter(|_| earlier.ending.is_none()) else {
            return Ok(());
        };
        let detail = || format!("at {}: {request:?}", after.time);
        match ending.reason {
            EndReason::Evicted => {
                self.count("evictions");
                let by = &after
                    .book
                    .requests
                    .get(&ending.evicted_by.unwrap())
                    .unwrap()
                    .terms;
                require(
                    by.may_evict && by.priority > request.terms.priority,
                    "no eviction goes upwards or sideways",
                    detail,
                )
            }
            EndReason::Idle => {
                self.count("holds that were idle");
                let lasted = self
                    .ledger
                    .idle_since
                    .get(&request.id)
                    .map(|since| after.steady_time - *since);
                require(
                    lasted.is_some() && lasted >= request.terms.idle_timeout,
                    "no missing reading counts as idle",
                    detail,
                )
            }
            EndReason::Expired => {
                self.count("holds that expired");
                let lasted = self
                    .ledger
                    .began
                    .get(&request.id)
                    .map(|began| after.steady_time - *began);
                require(
                    request.expires().is_some_and(|end| end <= after.time)
                        && lasted.is_none_or(|lasted| lasted >= request.terms.duration),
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
        after: &Witness,
    ) -> Verdict {
        let operation = partition.map(|own| own.operation);
        if operation == Some(earlier.operation) {
            return Ok(());
        }
        let errors: Vec<_> = partition
            .iter()
            .flat_map(|own| own.errors.iter().chain(own.faults()))
            .map(|own| &own.message)
            .collect();
        self.chronicle
            .log
            .push(format!("    {} is {operation:?} {errors:?}", earlier.name));
        if partition.is_some_and(|own| own.auto_resets > earlier.auto_resets) {
            self.count("automatic resets");
        }
        let uuids = |own: &Partition| Vec::from_iter(own.devices.iter().map(|device| device.uuid));
        if partition.is_some_and(|own| !own.devices.is_empty() && uuids(own) != uuids(earlier)) {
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
            .map(|id| after.book.requests.get(&id).unwrap())
            .filter(|_| is_taken_back && !earlier.devices.is_empty());
        let is_over = |own: &PoolRequest| {
            own.ending
                .as_ref()
                .is_some_and(|ending| ending.stop_at <= after.time)
        };
        require(
            request.is_none_or(is_over),
            "a hold keeps its devices through its grace",
            || format!("{request:?}"),
        )
    }

    fn check_command(&mut self, line: &str, after: &Witness) -> Verdict {
        let id = line
            .split("VGPUCTL_REQUEST=\"")
            .nth(1)
            .unwrap()
            .split('"')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        if line.ends_with("/notify") {
            self.ledger.notified.insert(id);
            return Ok(());
        }
        let ending = after
            .book
            .requests
            .get(&id)
            .unwrap()
            .ending
            .as_ref()
            .unwrap();
        let was_told = ending.reason == EndReason::Released || self.ledger.notified.contains(&id);
        require(
            was_told && ending.stop_at <= after.time,
            "notice and grace come before the stop action",
            || line.to_owned(),
        )
    }

    /// The daemon has died, and `known` is what it had last told anybody.
    pub(super) fn check_stored(&self, known: &PoolState) -> Verdict {
        let stored = pool::stored(&self.rig.host.root).unwrap().state;
        let has_all = self
            .ledger
            .acknowledged
            .iter()
            .all(|id| stored.requests.get(id).is_some());
        let as_json = |book: &PoolState| {
            serde_json::to_value((
                &book.partitions,
                Vec::from_iter(book.requests.values()),
                &book.quarantine,
            ))
            .unwrap()
        };
        require(
            has_all && as_json(&stored) == as_json(known),
            "nothing that was acknowledged is lost",
            || format!("{stored:?}\n{known:?}"),
        )
    }

    /// The daemon has had its turn since a file was damaged.
    pub(super) fn check_mended(&self) -> Verdict {
        let root = &self.rig.host.root;
        let damage = [
            stored_file::find_damage(root),
            pool::check_stored_state(root),
        ]
        .concat();
        require(damage.is_empty(), "one damaged file is mended", || {
            format!("{damage:?}")
        })?;
        self.check_stored(&self.snapshot().state)
    }

    /// With no fault and no guest left, each partition is whole, or says that it has failed.
    pub(super) fn check_at_rest(&self) -> Verdict {
        let book = self.snapshot().state;
        let exists = |device: &PoolDevice| {
            device.stage == DeviceLifecycleStage::Made
                && self
                    .rig
                    .sim
                    .view(|state| state.describe_device(device.device_ref()).is_some())
        };
        // A hold may be beginning or ending just now, but not for want of a pass.
        for own in book.partitions.values() {
            let is_well = own.operation == PartitionOperation::Failed
                || own.operation == PartitionOperation::Idle && own.devices.iter().all(exists);
            require(is_well, "partitions recover", || format!("{own:?}"))?;
        }
        let overdue = book
            .requests
            .values()
            .find(|own| own.phase == RequestState::Overdue);
        require(
            overdue.is_none(),
            "a hold ends once its guest has gone",
            || format!("{overdue:?}"),
        )
    }

    pub(super) fn check_empty(&self) -> Verdict {
        let book = self.snapshot().state;
        let left: Vec<String> = (self
            .gpus
            .iter()
            .flat_map(|gpu| self.rig.devices(*gpu))
            .map(|device| device.to_string()))
        .chain(book.partitions.keys().map(ObjectName::to_string))
        .chain(
            book.requests
                .values()
                .filter(|own| own.ended.is_none())
                .map(|own| format!("{own:?}")),
        )
        .collect();
        require(left.is_empty(), "all that is given back goes", || {
            format!("{left:?}\n{:?}", book.partitions)
        })
    }
}
