//! What can happen to shares, and the promises of `docs/reference/containers.md`.

use std::time::Duration;

use fastrand::Rng;
use strum::VariantArray;
use vgpuctl_agent::pool::shares::{self, ShareSpec};
use vgpuctl_agent::pool::{PartitionOperation, PoolDeviceKind, PoolState, partitions};
use vgpuctl_agent::view::share_resources;
use vgpuctl_api::share::{EnforcedLimit, LimitEnforcement, ShareState};
use vgpuctl_core::model::{ShareIsolation, SharePolicy, SharePriority};
use vgpuctl_host::files;
use vgpuctl_sim::{CARD_MODELS, DriverBranch, DriverInterface, SimState};

use super::story::{self as pool, SECONDS_TO_RECOVER};
use super::{Lab, user};
use crate::Rig;
use crate::soak::promises::{Verdict, require};
use crate::soak::story::{self, Deed, MANAGED, Surprise};
use crate::soak::teller::{Chronicle, Stage};

pub struct Site(Lab);

#[derive(Debug)]
pub struct Setting {
    models: [&'static str; MANAGED],
    branch: DriverBranch,
    dmem: bool,
    rules: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Share {
        by: u32,
        percent: Option<u32>,
        mib: u64,
        policy: Option<SharePolicy>,
        lease: Option<u64>,
        isolation: ShareIsolation,
    },
    Pool(pool::Event),
    /// Every fault and container ends. Each share must work again, and then go without a trace.
    Close,
}

fn deed(rng: &mut Rng) -> Deed {
    let (gpu, pick) = (rng.usize(..MANAGED), rng.usize(..1000));
    match rng.u32(0..24) {
        0..12 => Deed::NewContainer {
            pick,
            works: rng.bool(),
            bypasses: rng.u32(0..4) == 0,
        },
        12..20 => Deed::EndContainer(pick),
        20..22 => Deed::DestroyInstance { gpu, pick },
        22 => Deed::BreakMps,
        _ => Deed::ReloadDriver,
    }
}

fn scene(rng: &mut Rng) -> Vec<Event> {
    use pool::Event::*;
    let (gpu, pick) = (rng.usize(..MANAGED), rng.usize(..1000));
    let work = match rng.u32(0..108) {
        100.. => return vec![Event::Pool(pool::mishap(rng))],
        0..30 => Event::Share {
            by: rng.u32(0..4),
            percent: rng
                .choice([Some(5), Some(14), Some(30), Some(50), Some(100), None])
                .unwrap(),
            mib: rng.choice([1024, 1024, 5120, 12_000, 30_000]).unwrap(),
            policy: rng
                .choice(SharePolicy::VARIANTS)
                .copied()
                .filter(|_| rng.u32(0..4) == 0),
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
        30..50 => Event::Pool(Remove {
            pick,
            force: rng.bool(),
        }),
        50..52 => Event::Pool(Xid {
            gpu,
            pick,
            code: story::xid(rng),
        }),
        52..55 => Event::Pool(Reboot(
            (rng.u32(0..3) == 0).then(|| story::boot_trouble(rng)),
        )),
        55..58 => Event::Pool(Blow(story::blow(rng))),
        58..84 => Event::Pool(Outsider(deed(rng))),
        84..87 => return vec![Event::Pool(Pause(rng.u32(0..4) == 0))],
        87..94 => {
            return vec![Event::Pool(Wait {
                seconds: rng.choice([1, 10, 40, 130]).unwrap(),
            })];
        }
        _ => return vec![Event::Pool(Calm)],
    };
    let mut events = Vec::from_iter((rng.u32(0..12) == 0).then(|| Fault(story::trouble(rng, gpu))));
    while rng.u32(0..4) == 0 {
        let surprise = if rng.u32(0..4) == 0 {
            Surprise::Blow(story::blow(rng))
        } else {
            Surprise::Outsider(deed(rng))
        };
        events.push(Ambush(story::moment(rng), surprise));
    }
    let notice = (rng.u32(0..5) > 0).then_some(Event::Pool(Notice));
    events
        .into_iter()
        .map(Event::Pool)
        .chain([work])
        .chain(notice)
        .collect()
}

impl Stage for Site {
    type Setting = Setting;
    type Event = Event;

    fn invent(seed: u64, length: usize) -> (Setting, Vec<Event>) {
        let rng = &mut Rng::with_seed(seed);
        let models = [
            rng.choice(["a100-80gb", "a30", "h100-80gb", "t4"]).unwrap(),
            rng.choice(CARD_MODELS).unwrap(),
        ];
        let (mig, max_inst) = (rng.u32(0..4) > 0, rng.choice([2, 4, 25]).unwrap());
        let rules = format!(
            "mig = {mig}\nmax_inst = {max_inst}\npolicy = {}",
            rng.choice([1, 1, 1, 2, 4, 5]).unwrap()
        );
        let setting = Setting {
            models,
            branch: rng
                .choice([DriverBranch::R535, DriverBranch::R580])
                .unwrap(),
            dmem: rng.bool(),
            rules,
        };
        let events = std::iter::repeat_with(|| scene(rng))
            .flatten()
            .take(length - 1);
        (setting, events.chain([Event::Close]).collect())
    }

    fn new(setting: &Setting) -> Self {
        let rig = Rig::new(&setting.models, DriverInterface::Compute, setting.branch);
        rig.edit(|state| state.dmem = setting.dmem);
        // The daemon looks for containers so often, and the stories wait for hours.
        Self(Lab::on(
            rig,
            &format!("{}\n[api]\nrefresh = 120", setting.rules),
        ))
    }

    fn live_through(&mut self, events: &[Event]) -> Verdict {
        self.0.start()?;
        events.iter().try_for_each(|event| {
            self.0.chronicle.log.push(format!("{event:?}"));
            self.0.count("events");
            self.0.befall(*event)
        })
    }

    fn chronicle(&mut self) -> Chronicle {
        self.0.chronicle()
    }
}

/// Where a container's MIG instance starts.
fn start_of(
    state: &SimState,
    gpu: vgpuctl_core::model::PciAddress,
    instance: Option<u32>,
) -> Option<u32> {
    state.gpus[&gpu]
        .instances
        .iter()
        .find(|own| Some(own.id) == instance)
        .map(|own| own.start)
}

impl Lab {
    fn befall(&mut self, event: Event) -> Verdict {
        match event {
            Event::Share {
                by,
                percent,
                mib,
                policy,
                lease,
                isolation,
            } => {
                let order = ShareSpec {
                    isolation,
                    name: format!("s{}", self.chronicle.tally["events"])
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
                let made = self.at_desk(|book, sight, now, _| {
                    shares::create(book, sight, now, &user(by), &order)
                });
                self.count(if made.is_ok() {
                    "shares"
                } else {
                    "shares that were refused"
                });
                Ok(())
            }
            Event::Pool(pool::Event::Notice) => {
                let was_quiet = self.outside.lock().ambushes.is_empty();
                self.notice()?;
                if was_quiet {
                    self.check_claims()
                } else {
                    Ok(())
                }
            }
            Event::Pool(event) => self.happen(event),
            Event::Close => self.close_shares(),
        }
    }

    /// After every run.
    pub(super) fn check_shares(&self, book: &PoolState) -> Verdict {
        // It has not been read since the daemon's start.
        if self.desk.snapshot().is_err() {
            return Ok(());
        }
        for gpu in &self.gpus {
            let own: Vec<_> = book
                .shares()
                .filter(|(_, _, device)| device.gpu == *gpu)
                .collect();
            let percent: u32 = own.iter().filter_map(|(_, share, _)| share.percent).sum();
            let mib: u64 = own.iter().map(|(_, share, _)| share.memory_mib).sum();
            let fits = percent <= 100
                && mib <= self.rig.sim.view(|state| state.card_at(*gpu).memory_mib)
                && own.iter().all(|(_, share, device)| {
                    own.len() <= share.max_inst as usize && device.form == own[0].2.form
                });
            require(fits, "no GPU is given out twice over", || {
                format!("{own:?}")
            })?;
            let is_weaker = own.iter().any(|(_, share, device)| {
                share.isolation == ShareIsolation::Required && device.form == PoolDeviceKind::Mps
            });
            require(
                !is_weaker,
                "a share that requires MIG never gets less",
                || format!("{own:?}"),
            )?;
        }
        self.rig.sim.view(|state| {
            state.containers().try_for_each(|(gpu, process, _)| {
                let share = book
                    .shares()
                    .find(|(own, ..)| process.name.starts_with(&format!("{}.", own.name)));
                let place = share.map(|(_, _, device)| (device.gpu, device.start));
                let is_its = place == Some((gpu, start_of(state, gpu, process.instance)));
                require(is_its, "a container has its share and no other", || {
                    format!("{process:?}\n{share:?}")
                })
            })
        })
    }

    /// The daemon has just looked.
    fn check_claims(&mut self) -> Verdict {
        let snapshot = self.snapshot();
        let claims = share_resources(&snapshot)
            .into_iter()
            .flat_map(|share| share.containers);
        // During a pause it does not look, and may know of a container that has ended.
        for claim in claims.filter(|_| !snapshot.context.report.observed.paused) {
            let (percent, memory) = (claim.enforced.percent, claim.enforced.memory_mib);
            let truth = self.rig.sim.view(|state| {
                let (gpu, process, own) = state
                    .containers()
                    .find(|(_, process, _)| process.pid == claim.pid)?;
                Some((state.has_mps(gpu), process.clone(), own.clone()))
            });
            let holds = truth.as_ref().is_some_and(|(has_mps, process, own)| {
                // One that runs no CUDA has not gone past MPS yet.
                let obeys = *has_mps && (own.uses_mps || !process.cuda);
                let holds = |EnforcedLimit { limit, by }, told: Option<u64>, cap| match by {
                    LimitEnforcement::None => true,
                    LimitEnforcement::Cooperative => obeys && limit == told,
                    LimitEnforcement::Driver => limit == cap,
                    LimitEnforcement::Hardware => process.instance.is_some(),
                };
                holds(percent, own.percent.map(u64::from), None)
                    && holds(memory, own.memory_mib, own.cap_mib)
            });
            require(holds, "no limit is claimed that is not in force", || {
                format!("{claim:?}\n{truth:?}")
            })?;
            self.count(match memory.by {
                LimitEnforcement::None => "looks at a container with no limit",
                LimitEnforcement::Cooperative => "looks at a container under MPS",
                LimitEnforcement::Driver => "looks at a container under a cgroup's cap",
                LimitEnforcement::Hardware => "looks at a container on MIG",
            });
        }
        Ok(())
    }

    fn end_containers(&mut self) {
        self.rig
            .edit(|state| state.stop_processes(|process| process.container.is_some()));
    }

    fn close_shares(&mut self) -> Verdict {
        self.end_containers();
        self.calm()?;
        self.wait(SECONDS_TO_RECOVER)?;
        let snapshot = self.snapshot();
        for (own, share) in snapshot
            .state
            .partitions
            .values()
            .zip(share_resources(&snapshot))
        {
            let (root, name) = (&self.rig.host.root, format!("{}.last", own.name));
            let started = self
                .rig
                .edit(|state| state.start_container(root, &name, &share.cdi_device, None, false));
            let is_well = own.operation == PartitionOperation::Failed
                || share.state == ShareState::Active
                    && started.is_ok()
                    && share.lease_end.is_none();
            require(is_well, "shares recover", || {
                format!("{share:?}\n{own:?}\n{started:?}")
            })?;
            let has_mps =
                |device: &vgpuctl_agent::pool::PoolDevice| device.form == PoolDeviceKind::Mps;
            self.count(if own.devices.iter().any(has_mps) {
                "shares under MPS at the end"
            } else {
                "other shares at the end"
            });
        }
        self.check_shares(&snapshot.state)?;
        self.end_containers();
        for name in snapshot.state.partitions.keys() {
            self.at_desk(|book, sight, _, usage| {
                partitions::remove(book, sight, usage, &user(3), name, false)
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
