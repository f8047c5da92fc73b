//! Property tests over random hosts, layouts, guests and faults. A failure prints its seed.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;
use vgpuctl_core::model::DeviceRef;
use vgpuctl_sim::{FaultEffect, InjectedFault, SimState};

use crate::random_layouts::{RandomLayout, random_host};
use crate::{SimTestRig, error_codes, first_gpu};

/// Returns the seeds to test, which are `0..count` by default.
///
/// `VGPUCTL_TEST_SEEDS=5..6` repeats one case, and a wide range searches further.
pub fn seeds(count: u64) -> Range<u64> {
    let from_env = std::env::var("VGPUCTL_TEST_SEEDS").ok().map(|range| {
        let (from, to) = range.split_once("..").unwrap();
        from.parse().unwrap()..to.parse().unwrap()
    });
    from_env.unwrap_or(0..count)
}

pub fn for_seeds(count: u64, property: impl Fn(&mut Rng)) {
    for seed in seeds(count) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| property(&mut Rng::with_seed(seed)))) {
            eprintln!("repeat with VGPUCTL_TEST_SEEDS={seed}..{}", seed + 1);
            resume_unwind(panic);
        }
    }
}

/// Returns a host, the layout that it has, and another layout to change to.
///
/// A generator in the same state gives the same result.
fn random_change(rng: &Rng) -> (SimTestRig, RandomLayout, RandomLayout) {
    let rng = &mut rng.clone();
    let rig = random_host(rng);
    let old = RandomLayout::generate(rng, &rig);
    let new = RandomLayout::generate(rng, &rig);
    old.converge_on(&rig);
    (rig, old, new)
}

/// Applies `config`, and kills the run at the first call to the simulator for which `should_kill`
/// returns true. The result says whether the run was killed.
fn apply_killed(
    rig: &SimTestRig,
    config: &str,
    should_kill: impl FnMut(&mut SimState) -> bool + Send + 'static,
) -> bool {
    rig.sim.set_call_hook(Some(Box::new(should_kill)));
    let result = catch_unwind(AssertUnwindSafe(|| rig.apply(config)));
    rig.sim.set_call_hook(None);
    let Err(panic) = result else {
        return false;
    };
    if panic.downcast_ref() != Some(&"killed") {
        resume_unwind(panic);
    }
    true
}

#[test]
fn any_layout_that_fits_converges_from_any_other_and_returns_after_a_reboot() {
    for_seeds(300, |rng| {
        let rig = random_host(rng);
        for _ in 0..5 {
            let layout = RandomLayout::generate(rng, &rig);
            layout.converge_on(&rig);
            let (report, changes) = rig.changes_during(|| rig.apply(&layout.config));
            assert!(!report.changed && changes.is_empty(), "{changes:?}");
            if rng.u32(0..3) == 0 {
                let before = (rig.vgpu_identities(), rig.mig_instances(first_gpu()));
                rig.reboot();
                // The last applied layout returns with its definition, without it, and past a typo.
                rig.apply(rng.choice([&*layout.config, "", "[[oops"]).unwrap());
                assert!(
                    layout.is_met_on(&rig),
                    "{}\n{}",
                    layout.config,
                    rig.driver_log().join("\n")
                );
                assert_eq!(
                    (rig.vgpu_identities(), rig.mig_instances(first_gpu())),
                    before,
                    "{}",
                    layout.config
                );
            }
        }
    });
}

#[test]
fn a_kill_after_any_change_is_repaired_by_the_next_run() {
    for_seeds(60, |rng| {
        let (rig, _, new) = random_change(rng);
        new.converge_on(&rig);
        let undisturbed = rig.vgpu_identities();
        for changes in 0.. {
            let (rig, _, new) = random_change(rng);
            rig.edit_sim(|state| state.log.clear());
            if !apply_killed(&rig, &new.config, move |state| state.log.len() >= changes) {
                break;
            }
            if changes % 3 == 2 {
                rig.reboot();
            }
            new.converge_on(&rig);
            assert_eq!(rig.vgpu_identities().len(), undisturbed.len());
        }
    });
}

#[test]
fn after_a_kill_anywhere_the_last_applied_layout_can_still_be_restored() {
    for_seeds(300, |rng| {
        let (rig, old, new) = random_change(rng);
        let before = rig.vgpu_identities();
        let changes = rng.usize(0..12);
        let mut calls_left = rng.u32(0..40);
        rig.edit_sim(|state| state.log.clear());
        let is_killed = apply_killed(&rig, &new.config, move |state| {
            if state.log.len() >= changes && calls_left > 0 {
                calls_left -= 1;
            }
            state.log.len() >= changes && calls_left == 0
        });
        if rng.bool() {
            rig.reboot();
        }
        rig.apply("[[oops");
        let is_old = old.is_met_on(&rig) && rig.vgpu_identities() == before;
        let history = format!(
            "{}\n{}\n{}",
            old.config,
            new.config,
            rig.driver_log().join("\n")
        );
        assert!(is_old && is_killed || new.is_met_on(&rig), "{history}");
    });
}

#[test]
fn a_failure_at_any_step_is_rolled_back_and_repaired_by_the_next_run() {
    for_seeds(60, |rng| {
        let effect = if rng.bool() {
            FaultEffect::Fail
        } else {
            FaultEffect::Ignore
        };
        for after in 0.. {
            let (rig, old, new) = random_change(rng);
            let before = rig.vgpu_identities();
            let fault = InjectedFault {
                effect,
                operation: None,
                gpu: None,
                after,
                times: Some(1),
            };
            rig.edit_sim(|state| state.faults.push(fault));
            let report = rig.apply(&new.config);
            if rig.sim.view(|state| !state.faults.is_empty()) {
                break;
            }
            let history = format!(
                "{}\n{}\n{:?}\n{}",
                old.config,
                new.config,
                error_codes(&report),
                rig.driver_log().join("\n")
            );
            if error_codes(&report).is_empty() {
                assert!(new.is_met_on(&rig), "success was claimed\n{history}");
            } else {
                assert!(
                    old.is_met_on(&rig) && rig.vgpu_identities() == before,
                    "no rollback\n{history}"
                );
            }
            new.converge_on(&rig);
        }
    });
}

fn random_device(rng: &mut Rng, state: &SimState) -> DeviceRef {
    let vgpus = &state.gpus[&first_gpu()].vgpus;
    rng.choice(vgpus)
        .map_or(DeviceRef::Pci(first_gpu()), |vgpu| {
            state.device_ref(first_gpu(), vgpu)
        })
}

/// Returns the guests whose device is absent, or is not what it was when they were defined.
fn guests_with_changed_devices(state: &SimState) -> Vec<&String> {
    let is_intact = |(device, description): &(DeviceRef, String)| {
        state.describe_device(*device).as_ref() == Some(description)
    };
    state
        .guests
        .iter()
        .filter(|(_, guest)| !guest.devices.iter().all(is_intact))
        .map(|(name, _)| name)
        .collect()
}

#[test]
fn no_busy_device_is_touched_whenever_guests_start_and_whatever_fails() {
    for_seeds(500, |rng| {
        let rig = random_host(rng);
        let mut layout = RandomLayout::generate(rng, &rig);
        let mut history = String::new();
        for round in 0..8 {
            if rng.bool() {
                layout = RandomLayout::generate(rng, &rig);
            }
            let guest = rig
                .sim
                .view(|state| rng.choice(state.guests.keys()).cloned());
            match (rng.u32(0..8), guest) {
                (0, _) => rig.reboot(),
                (1 | 2, Some(name)) => rig.stop_guest(&name),
                (3..=5, Some(name)) => rig.delete_guest(&name),
                _ => {}
            }
            if rng.u32(0..3) == 0 {
                let effect = rng
                    .choice([FaultEffect::Fail, FaultEffect::Ignore])
                    .unwrap();
                let after = rng.u32(0..12);
                let fault = InjectedFault {
                    effect,
                    operation: None,
                    gpu: None,
                    after,
                    times: Some(rng.u32(1..3)),
                };
                rig.edit_sim(|state| state.faults.push(fault));
            }
            // A guest tries to start between any two calls, and now and then the run is killed.
            let mut hook_rng = rng.fork();
            let root = rig.host.root.clone();
            let killed = apply_killed(&rig, &layout.config, move |state| {
                if hook_rng.u32(0..600) == 0 {
                    let name = format!("guest-{}", hook_rng.u32(..));
                    let device = random_device(&mut hook_rng, state);
                    if state.start_guest(&root, &name, &[device]).is_ok() {
                        state.log.push(format!("{name} starts on {device}"));
                    }
                }
                hook_rng.u32(0..8000) == 0
            });
            rig.edit_sim(SimState::clear_faults);
            let report = rig.apply(&layout.config);
            history += &format!(
                "{round}: {}killed {killed} {:?}\n",
                layout.config,
                error_codes(&report)
            );
            rig.sim.view(|state| {
                let log = || state.log.join("\n");
                assert!(
                    state.harm.is_empty(),
                    "{:?}\n{history}{}",
                    state.harm,
                    log()
                );
                assert!(
                    guests_with_changed_devices(state).is_empty(),
                    "{:?}\n{history}{}",
                    guests_with_changed_devices(state),
                    log()
                );
                assert!(
                    !state.guests.is_empty() || error_codes(&report).is_empty(),
                    "{history}{}",
                    log()
                );
            });
            assert!(
                !error_codes(&report).is_empty() || layout.is_met_on(&rig),
                "{history}{}",
                rig.driver_log().join("\n")
            );
        }
    });
}
