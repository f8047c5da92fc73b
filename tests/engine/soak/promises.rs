//! The promises of `docs/architecture.md`, judged by what the simulator holds and not by what the daemon says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use vgpuctl_agent::reconcile::{self, GpuReport, RunReport};
use vgpuctl_core::model::{
    DeviceRef, GpuRecord, GpuState, PciAddress, Problem, ProblemCode, ProblemKind,
};
use vgpuctl_host::{Kernel, definitions};
use vgpuctl_sim::{FaultEffect, SimState};

use super::files::SETTLE_SECONDS;
use super::story::{Blow, MANAGED, Surprise};
use super::world::World;
use crate::wishes::Wish;

pub struct Broken {
    pub promise: &'static str,
    pub detail: String,
}

pub type Verdict = Result<(), Broken>;

pub fn broken(promise: &'static str, detail: String) -> Verdict {
    Err(Broken { promise, detail })
}

pub fn require(holds: bool, promise: &'static str, detail: impl FnOnce() -> String) -> Verdict {
    if holds {
        Ok(())
    } else {
        broken(promise, detail())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Boot,
    Restart,
    /// For one GPU, or all.
    Apply(Option<usize>),
    Reset(usize),
    Unasked,
}

/// A GPU as its guests would know it.
#[derive(Clone, Debug, PartialEq)]
struct Picture {
    devices: BTreeMap<DeviceRef, (Option<String>, Option<String>)>,
    profiles: Vec<u32>,
}

impl Picture {
    fn of(state: &SimState, gpu: PciAddress) -> Self {
        let describe = |device| {
            (
                device,
                (
                    state.describe_device(device),
                    state.find_vgpu(device).map(|(_, vgpu)| vgpu.params.clone()),
                ),
            )
        };
        let mut profiles: Vec<u32> = state.gpus[&gpu]
            .instances
            .iter()
            .map(|own| own.profile)
            .collect();
        profiles.sort_unstable();
        Self {
            devices: state
                .assignable_devices(gpu)
                .into_iter()
                .map(describe)
                .collect(),
            profiles,
        }
    }
}

/// What is known of one GPU's past.
#[derive(Default)]
pub struct Ledger {
    /// When it last converged. `None` once a guest has taken a device from outside that layout.
    converged: Option<Picture>,
    /// What the daemon has been asked for since. It may have finished any of these unseen.
    asked: Vec<Wish>,
    /// What it is still to finish by itself.
    owed: Option<Wish>,
    /// The mdev on each VF of the last applied layout.
    uuids: BTreeMap<PciAddress, DeviceRef>,
    /// When the daemon last found a guest on each function.
    last_busy: BTreeMap<PciAddress, Duration>,
    /// An Xid has broken it, and the daemon has not called it well since.
    pub is_failed: bool,
    /// The daemon has reset it since the last boot or `reset`.
    was_reset_unasked: bool,
}

impl Ledger {
    pub fn note_boot(&mut self) {
        self.last_busy.clear();
        self.is_failed = false;
        self.was_reset_unasked = false;
    }
}

pub struct Before {
    cause: Cause,
    /// Nothing but a guest can keep the run from succeeding on each GPU.
    is_clear: [bool; MANAGED],
    other_hangs: [bool; MANAGED],
    /// It is at the layout at which it converged, and one call at most is to fail.
    must_roll_back: [bool; MANAGED],
}

fn hangs(state: &SimState, gpu: PciAddress) -> bool {
    state.gpus[&gpu].hung.is_some()
        || state
            .faults
            .iter()
            .any(|fault| fault.effect == FaultEffect::Hang && fault.gpu == Some(gpu))
}

/// A monitor has every GPU open.
fn has_fault(state: &SimState, gpu: PciAddress) -> bool {
    state.nvml_broken
        || state.manager_down
        || state.sriov_off
        || state.is_unmounted
        || !state.iommu
        || state.stranding_runs > 0
        || !(state.driver_in.is_zero() && state.types_in.is_zero())
        || state.gpus[&gpu].driver.as_deref() == Some("nouveau")
        || hangs(state, gpu)
        || state.processes.iter().any(|process| {
            process
                .client_of
                .is_some_and(|own| own == gpu || !process.cuda)
        })
}

impl Before {
    pub fn of(world: &mut World, cause: Cause) -> Self {
        world.note_taken();
        let is_well = !world.is_paused && world.outside.lock().disk.full.is_empty();
        let before = world.rig.sim.view(|state| {
            let is_well = |gpu: usize| {
                is_well && !has_fault(state, world.gpus[gpu]) && !world.ledgers[gpu].is_failed
            };
            let faults = |gpu: usize| -> u32 {
                let own = state
                    .faults
                    .iter()
                    .filter(|fault| fault.gpu == Some(world.gpus[gpu]));
                own.map(|fault| fault.times.unwrap_or(2)).sum()
            };
            let is_whole = |gpu: usize| {
                let has_vfs_left = state.gpus[&world.gpus[gpu]]
                    .vfs
                    .iter()
                    .all(|vfs| vfs.wedged.is_empty());
                let ledger = &world.ledgers[gpu];
                has_vfs_left && ledger.converged == Some(Picture::of(state, world.gpus[gpu]))
            };
            Self {
                cause,
                is_clear: std::array::from_fn(|gpu| is_well(gpu) && faults(gpu) == 0),
                other_hangs: std::array::from_fn(|gpu| hangs(state, world.gpus[1 - gpu])),
                must_roll_back: std::array::from_fn(|gpu| {
                    is_well(gpu) && faults(gpu) <= 1 && is_whole(gpu)
                }),
            }
        });
        if matches!(cause, Cause::Boot | Cause::Restart | Cause::Apply(_)) {
            // An `apply` is refused in a pause, but a daemon that starts in one has the config for later.
            let is_read = !matches!(cause, Cause::Apply(_)) || !world.is_paused;
            for (gpu, ledger) in world.ledgers.iter_mut().enumerate().filter(|_| is_read) {
                let wish = world.files.wish(gpu).cloned();
                ledger.asked.extend(wish.clone());
                ledger.asked.dedup_by(|a, b| a.config == b.config);
                let is_meant = !matches!(cause, Cause::Apply(Some(other)) if other != gpu);
                ledger.owed = wish.filter(|_| is_meant && world.setting.finish_blocked);
            }
        }
        before
    }
}

impl World {
    fn picture(&self, gpu: usize) -> Picture {
        self.rig
            .sim
            .view(|state| Picture::of(state, self.gpus[gpu]))
    }

    fn record(&self, gpu: usize) -> Option<GpuRecord> {
        let records = reconcile::load_records(&self.rig.host)
            .unwrap()
            .into_iter()
            .flatten();
        records
            .into_iter()
            .find(|record| record.pci_address == self.gpus[gpu])
    }

    fn has_users(&self, gpu: usize) -> bool {
        let holders = format!("holder-{gpu}");
        self.outside.lock().guests.values().any(|own| *own == gpu)
            || self
                .rig
                .sim
                .view(|state| state.processes.iter().any(|p| p.name.starts_with(&holders)))
    }

    fn note_taken(&mut self) {
        for (gpu, device) in std::mem::take(&mut self.outside.lock().taken) {
            let now = self.rig.sim.view(|state| state.describe_device(device));
            let is_its = |picture: &Picture| {
                picture
                    .devices
                    .get(&device)
                    .is_some_and(|(was, _)| *was == now)
            };
            self.ledgers[gpu]
                .converged
                .take_if(|picture| !is_its(picture));
        }
    }

    pub fn check_always(&mut self) -> Verdict {
        let outside = self.outside.lock();
        self.rig.sim.view(|state| {
            require(state.harm.is_empty(), "no busy device is disturbed", || {
                state.harm.join("; ")
            })?;
            outside.promised.iter().try_for_each(|name| {
                let (device, was) = &state.guests[name].devices[0];
                require(
                    state.describe_device(*device).is_none_or(|is| is == *was),
                    "a guest's device stays what it was",
                    || {
                        format!(
                            "{device} of {name} was {was}, and is {:?}",
                            state.describe_device(*device)
                        )
                    },
                )
            })
        })
    }

    pub fn check_torn(&mut self, torn: &[PathBuf]) -> Verdict {
        self.count("power cuts");
        let is_temporary = |path: &&PathBuf| {
            path.file_name()
                .unwrap()
                .as_encoded_bytes()
                .starts_with(b".")
        };
        let lasting = torn.iter().find(|path| !is_temporary(path));
        let name = || {
            lasting
                .unwrap()
                .strip_prefix(self.rig.host.root.dir())
                .unwrap()
                .display()
        };
        require(lasting.is_none(), "files are replaced whole", || {
            format!("/{} is cut short", name())
        })
    }

    /// There is no report from a run that was killed, or from one that only restores a removed mdev.
    pub fn check_run(&mut self, before: &Before, report: Option<&RunReport>) -> Verdict {
        self.note_taken();
        let mut changes = self.drain_log();
        changes.retain(|line| !line.starts_with('*'));
        let surprises = self.outside.lock().surprises.clone();
        self.count("runs");
        for surprise in &surprises {
            self.count(match surprise {
                Surprise::Blow(Blow::Kill | Blow::PowerLoss(_)) => "runs cut short",
                Surprise::Outsider(_) => "other ambushes",
            });
        }
        changes.iter().for_each(|_| self.count("changes to GPUs"));
        if before.cause == Cause::Unasked
            && report.is_none()
            && surprises.is_empty()
            && !changes.is_empty()
        {
            self.count("short repairs");
        }
        self.check_always()?;
        for (gpu, address) in self.gpus.iter().enumerate() {
            let is_left_out = matches!(before.cause, Cause::Apply(Some(only)) | Cause::Reset(only) if only != gpu);
            let own = changes
                .iter()
                .find(|line| line.starts_with(&address.to_string()));
            let is_off_limits = gpu == MANAGED || is_left_out || self.is_paused;
            require(
                own.is_none() || !is_off_limits,
                "only selected GPUs are written to",
                || format!("{own:?}"),
            )?;
        }
        if let Some(report) = report {
            let said = report.all_problems().filter(|problem| problem.is_error());
            self.log.extend(
                said.map(|problem| {
                    format!("    said {}: {}", problem.code.name(), problem.message)
                }),
            );
            let unreadable = ["state-corrupt", "mdevctl-unreadable"];
            let lost = report
                .all_problems()
                .find(|problem| unreadable.contains(&problem.code.name()));
            require(lost.is_none(), "what was stored can be read", || {
                format!("{lost:?}")
            })?;
        }
        for gpu in 0..MANAGED {
            let record = self.record(gpu);
            self.check_settled(gpu, before.cause, &changes)?;
            self.check_health(gpu, before.cause, &changes, report)?;
            self.check_uuids(gpu, record.as_ref())?;
            let found = report.and_then(|all| {
                all.gpus
                    .iter()
                    .find(|own| own.pci_address == self.gpus[gpu])
            });
            if let Some(found) = found.filter(|_| surprises.is_empty()) {
                self.check_outcome(gpu, before, found)?;
            }
        }
        let is_undisturbed =
            surprises.is_empty() && !self.is_paused && self.outside.lock().disk.full.is_empty();
        if report.is_some() && is_undisturbed {
            self.check_definitions()
        } else {
            Ok(())
        }
    }

    fn check_settled(&self, gpu: usize, cause: Cause, changes: &[String]) -> Verdict {
        let now = self.rig.sim.now();
        let is_recent = |(_, then): &(&PciAddress, &Duration)| {
            now < **then + Duration::from_secs(SETTLE_SECONDS)
        };
        let mut recent = self.ledgers[gpu]
            .last_busy
            .iter()
            .filter(is_recent)
            .filter(|(on, _)| **on != self.gpus[gpu]);
        let removal = |(on, _)| {
            let on_it = format!(" {on}");
            changes
                .iter()
                .find(|line| line.ends_with(&on_it))
                .filter(|line| line.contains(": remove "))
        };
        let hasty = if cause == Cause::Unasked {
            recent.find_map(removal)
        } else {
            None
        };
        require(
            hasty.is_none(),
            "unasked, only what has long been idle is removed",
            || format!("{hasty:?}"),
        )
    }

    fn check_health(
        &mut self,
        gpu: usize,
        cause: Cause,
        changes: &[String],
        report: Option<&RunReport>,
    ) -> Verdict {
        let address = self.gpus[gpu];
        if changes.contains(&format!("{address}: nvidia-smi -r")) {
            self.count("resets of a GPU");
            let ledger = &mut self.ledgers[gpu];
            let is_asked = cause == Cause::Reset(gpu);
            let may_be_reset = ledger.is_failed && (is_asked || !ledger.was_reset_unasked);
            require(
                may_be_reset,
                "only a failed GPU is reset, and unasked only once",
                || address.to_string(),
            )?;
            ledger.was_reset_unasked = !is_asked;
        }
        let Some(found) = report.and_then(|report| report.find_gpu(&address.to_string())) else {
            return Ok(());
        };
        let is_broken = self
            .rig
            .sim
            .view(|state| state.gpus[&address].breakage.is_some());
        let is_withdrawn =
            found.observed.health.is_failed() && !found.observed.withdrawn.is_empty();
        require(
            !is_broken || is_withdrawn,
            "a broken GPU is offered to nobody",
            || format!("{:?}", found.observed.health),
        )?;
        self.ledgers[gpu].is_failed &= found.observed.health.is_failed();
        Ok(())
    }

    /// Unless the config, Nova or a guest names another UUID, a VF that stays in the layout keeps its own.
    fn check_uuids(&mut self, gpu: usize, record: Option<&GpuRecord>) -> Verdict {
        let made_by_nova = self.outside.lock().made_by_nova.clone();
        let live: Vec<(PciAddress, DeviceRef)> = self.rig.sim.view(|state| {
            let mdevs = state
                .assignable_devices(self.gpus[gpu])
                .into_iter()
                .filter(|d| matches!(d, DeviceRef::Mdev(_)));
            mdevs
                .map(|device| (state.vgpu_parent(device).unwrap(), device))
                .collect()
        });
        let ledger = &mut self.ledgers[gpu];
        require(
            record.is_some() || ledger.converged.is_none(),
            "a record lasts",
            || self.gpus[gpu].to_string(),
        )?;
        let applied = || record.into_iter().flat_map(|record| &record.applied.vgpus);
        ledger
            .uuids
            .retain(|vf, _| applied().any(|vgpu| vgpu.parent == *vf));
        for (vf, device) in live
            .into_iter()
            .filter(|(parent, _)| *parent != self.gpus[gpu])
        {
            let is_claimed = self
                .rig
                .sim
                .view(|state| state.guests.values().any(|g| g.devices[0].0 == device));
            let is_chosen = is_claimed
                || made_by_nova.contains(&device)
                || device.to_string().starts_with("ffffffff");
            let old = ledger
                .uuids
                .get(&vf)
                .filter(|old| **old != device && !is_chosen);
            require(old.is_none(), "UUIDs last", || {
                format!("{vf} had {}, and has {device}", old.unwrap())
            })?;
            if applied().any(|vgpu| DeviceRef::Mdev(vgpu.uuid) == device) {
                ledger.uuids.insert(vf, device);
            }
        }
        Ok(())
    }

    /// Of a run that nothing came into the middle of.
    fn check_outcome(&mut self, gpu: usize, before: &Before, found: &GpuReport) -> Verdict {
        let (picture, state) = (self.picture(gpu), found.state);
        let is_unsupported = found.problems.iter().any(|p| {
            matches!(
                p.code,
                ProblemCode::NovaMixedTypes
                    | ProblemCode::NovaUnsupported
                    | ProblemCode::NovaFileForeign
            ) && p.kind == ProblemKind::Invalid
        });
        let is_asked = matches!(before.cause, Cause::Boot | Cause::Apply(_));
        let wish = self.files.wish(gpu).filter(|_| is_asked && !is_unsupported);
        // A GPU that hangs in a rebind keeps the kernel from rebinding any other.
        let is_behind =
            |p: &Problem| p.code == ProblemCode::BehindHungGpu || p.code == ProblemCode::GpuHung;
        let is_held_up = before.other_hangs[gpu] && found.problems.iter().any(is_behind);
        let is_clear = before.is_clear[gpu] && !is_held_up;
        let is_met = self.ledgers[gpu]
            .asked
            .last()
            .is_some_and(|last| last.is_met_on(&self.rig));
        let shown = || format!("{} is {state}: {picture:?}", self.gpus[gpu]);
        require(
            state != GpuState::Converged || is_met,
            "success is read back",
            shown,
        )?;
        if wish.is_some() && is_clear {
            let may_wait = self.has_users(gpu)
                || found
                    .problems
                    .iter()
                    .any(|p| p.code == ProblemCode::DeviceSettling);
            // Another vendor's driver does not say what fits beside a guest's mdev, and can only refuse.
            let is_refused = self.setting.models[gpu] == "gvt-g"
                && found
                    .problems
                    .iter()
                    .any(|p| p.kind == ProblemKind::Blocked);
            let is_right = state == GpuState::Converged
                || (state == GpuState::Blocked || is_refused) && may_wait;
            require(
                is_right,
                "a GPU that nothing is wrong with converges",
                shown,
            )?;
        }
        if before.must_roll_back[gpu] && !is_held_up {
            let is_whole =
                self.ledgers[gpu].converged.as_ref() == Some(&picture) || self.has_moved_on(gpu);
            require(is_whole, "a GPU changes as a whole or not at all", shown)?;
        }
        // What is in the way of the last applied layout is removed only once it has settled.
        let is_old = |old: &Picture| {
            let count = |of: &Picture, profile: &u32| {
                of.profiles.iter().filter(|own| *own == profile).count()
            };
            picture
                .devices
                .iter()
                .all(|(id, is)| old.devices.get(id).is_some_and(|was| was.0 == is.0))
                && picture
                    .profiles
                    .iter()
                    .all(|profile| count(&picture, profile) <= count(old, profile))
        };
        let must_wait = found
            .problems
            .iter()
            .any(|p| p.code == ProblemCode::DeviceSettling)
            || !is_asked && !self.ledgers[gpu].converged.as_ref().is_some_and(is_old);
        if is_clear && !found.is_backing_off && !must_wait {
            self.check_restored(gpu, false)?;
        }
        match state {
            GpuState::Converged if !found.steps.is_empty() => self.count("changes that converged"),
            GpuState::Blocked => self.count("runs blocked by a guest"),
            GpuState::Failed if !found.is_backing_off => self.count("runs that failed"),
            _ => {}
        }
        let ledger = &mut self.ledgers[gpu];
        ledger.owed.take_if(|_| is_unsupported);
        if state == GpuState::Converged {
            ledger.converged = Some(picture);
            ledger.asked.drain(..ledger.asked.len().saturating_sub(1));
        }
        if is_clear
            && !matches!(state, GpuState::Failed | GpuState::Unmanaged)
            && found.observed.layout.is_some()
        {
            self.note_seen(gpu);
        }
        Ok(())
    }

    /// The daemon has looked at this GPU's guests, and could write down what it saw.
    fn note_seen(&mut self, gpu: usize) {
        let (mut outside, now) = (self.outside.lock(), self.rig.sim.now());
        let names: Vec<String> = outside
            .guests
            .iter()
            .filter(|(_, own)| **own == gpu)
            .map(|(n, _)| n.clone())
            .collect();
        self.rig.sim.view(|state| {
            let devices = || names.iter().map(|name| &state.guests[name].devices[0]);
            let parents = devices().filter_map(|(device, _)| state.vgpu_parent(*device));
            self.ledgers[gpu]
                .last_busy
                .extend(parents.map(|parent| (parent, now)));
            // Otherwise there may be two guests with room for one.
            if devices().all(|(device, was)| state.describe_device(*device).as_ref() == Some(was)) {
                outside.promised.extend(names.iter().cloned());
            }
        });
    }

    /// nova-compute does not start beside the mdevctl definition of an mdev that cannot be made.
    fn check_definitions(&self) -> Verdict {
        let mut defined = definitions::read_all(&self.rig.host.root).defined;
        defined.retain(|found| !found.aside && !self.rig.host.has_mdev(found.parent, found.uuid));
        require(
            defined.is_empty(),
            "only mdevs that exist are defined",
            || format!("{defined:?}"),
        )
    }

    fn has_stranger(&self, gpu: usize) -> bool {
        self.picture(gpu)
            .devices
            .keys()
            .any(|id| self.outside.lock().made_by_nova.contains(id))
    }

    /// It has what was asked for, and a reason to differ from how it last converged.
    fn has_moved_on(&self, gpu: usize) -> bool {
        let asked = &self.ledgers[gpu].asked;
        (asked.len() > 1 || self.has_stranger(gpu))
            && asked.iter().any(|wish| wish.is_met_on(&self.rig))
    }

    /// A guest can start on a new vGPU before its parameters are set, and they then wait until it has settled.
    fn check_restored(&self, gpu: usize, with_params: bool) -> Verdict {
        let (ledger, picture) = (&self.ledgers[gpu], self.picture(gpu));
        let has_all = |old: &Picture| {
            old.devices.iter().all(|(id, was)| {
                picture
                    .devices
                    .get(id)
                    .is_some_and(|is| is.0 == was.0 && (is.1 == was.1 || !with_params))
            })
        };
        // Beside an mdev of Nova's, there is no telling whether a change was finished unseen.
        let is_whole = ledger.converged.as_ref().is_none_or(has_all)
            || self.has_stranger(gpu) && ledger.asked.len() > 1
            || self.has_moved_on(gpu);
        let shown = || {
            format!(
                "{}: {picture:?}\nand not {:?}",
                self.gpus[gpu], ledger.converged
            )
        };
        require(is_whole, "the last applied layout returns", shown)
    }

    /// The faults have stopped, and the daemon has had its time.
    pub fn check_recovered(&mut self) -> Verdict {
        self.count("recoveries");
        let promised: BTreeSet<String> = self.outside.lock().promised.clone();
        self.rig.sim.view(|state| {
            promised.iter().try_for_each(|name| {
                let (device, was) = &state.guests[name].devices[0];
                let is_back = state.describe_device(*device).is_some();
                require(is_back, "a guest gets its device back", || {
                    format!("{name} lacks {device}, {was}")
                })
            })
        })?;
        for (gpu, ledger) in self.ledgers.iter().enumerate() {
            self.check_restored(gpu, !self.has_users(gpu))?;
            let shown = || format!("{}: {:?}", self.gpus[gpu], self.picture(gpu));
            let owed = ledger.owed.as_ref().filter(|_| !self.has_users(gpu));
            require(
                owed.is_none_or(|wish| wish.is_met_on(&self.rig)),
                "a change is finished unasked",
                shown,
            )?;
        }
        Ok(())
    }
}
