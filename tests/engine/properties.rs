//! Laws that hold for random hosts, layouts, guests and faults. A failure prints its seed.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;
use vgpuctl_core::model::DeviceRef;
use vgpuctl_sim::{FaultEffect, InjectedFault, SimState};

use crate::wishes::{Wish, any_host};
use crate::{Rig, codes, first};

/// `VGPUCTL_TEST_SEEDS=5..6` repeats one case, and a wide range searches further.
pub fn seeds(count: u64) -> Range<u64> {
    let asked = std::env::var("VGPUCTL_TEST_SEEDS").ok().map(|range| {
        let (from, to) = range.split_once("..").unwrap();
        from.parse().unwrap()..to.parse().unwrap()
    });
    asked.unwrap_or(0..count)
}

pub fn for_seeds(count: u64, law: impl Fn(&mut Rng)) {
    for seed in seeds(count) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| law(&mut Rng::with_seed(seed)))) {
            eprintln!("repeat with VGPUCTL_TEST_SEEDS={seed}..{}", seed + 1);
            resume_unwind(panic);
        }
    }
}

/// A host at one layout, and another to go to. The same generator gives the same three.
fn change(rng: &Rng) -> (Rig, Wish, Wish) {
    let rng = &mut rng.clone();
    let rig = any_host(rng);
    let (old, new) = (Wish::any(rng, &rig), Wish::any(rng, &rig));
    old.converge_on(&rig);
    (rig, old, new)
}

/// Applies, and dies at the first call across a seam at which `dies` says so. False if it never did.
fn apply_killed(
    rig: &Rig,
    config: &str,
    dies: impl FnMut(&mut SimState) -> bool + Send + 'static,
) -> bool {
    rig.sim.set_call_hook(Some(Box::new(dies)));
    let ended = catch_unwind(AssertUnwindSafe(|| rig.apply(config)));
    rig.sim.set_call_hook(None);
    ended
        .map_err(|panic| {
            if panic.downcast_ref() != Some(&"killed") {
                resume_unwind(panic)
            }
        })
        .is_err()
}

#[test]
fn any_layout_that_fits_converges_from_any_other_and_returns_after_a_reboot() {
    for_seeds(300, |rng| {
        let rig = any_host(rng);
        for _ in 0..5 {
            let wish = Wish::any(rng, &rig);
            wish.converge_on(&rig);
            let (report, changes) = rig.changes(|| rig.apply(&wish.config));
            assert!(!report.changed && changes.is_empty(), "{changes:?}");
            if rng.u32(0..3) == 0 {
                let before = (rig.identities(), rig.instances(first()));
                rig.reboot();
                // The last applied layout returns with its definition, without it, and past a typo.
                rig.apply(rng.choice([&*wish.config, "", "[[oops"]).unwrap());
                assert!(
                    wish.is_met_on(&rig),
                    "{}\n{}",
                    wish.config,
                    rig.log().join("\n")
                );
                assert_eq!(
                    (rig.identities(), rig.instances(first())),
                    before,
                    "{}",
                    wish.config
                );
            }
        }
    });
}

#[test]
fn a_kill_after_any_change_is_repaired_by_the_next_run() {
    for_seeds(60, |rng| {
        let (rig, _, new) = change(rng);
        new.converge_on(&rig);
        let undisturbed = rig.identities();
        for changes in 0.. {
            let (rig, _, new) = change(rng);
            rig.edit(|state| state.log.clear());
            if !apply_killed(&rig, &new.config, move |state| state.log.len() >= changes) {
                break;
            }
            if changes % 3 == 2 {
                rig.reboot();
            }
            new.converge_on(&rig);
            assert_eq!(rig.identities().len(), undisturbed.len());
        }
    });
}

#[test]
fn after_a_kill_anywhere_the_last_applied_layout_can_still_be_restored() {
    for_seeds(300, |rng| {
        let (rig, old, new) = change(rng);
        let before = rig.identities();
        let (changes, mut calls) = (rng.usize(0..12), rng.u32(0..40));
        rig.edit(|state| state.log.clear());
        let is_killed = apply_killed(&rig, &new.config, move |state| {
            calls -= u32::from(state.log.len() >= changes && calls > 0);
            state.log.len() >= changes && calls == 0
        });
        if rng.bool() {
            rig.reboot();
        }
        rig.apply("[[oops");
        let is_old = old.is_met_on(&rig) && rig.identities() == before;
        let story = format!("{}\n{}\n{}", old.config, new.config, rig.log().join("\n"));
        assert!(is_old && is_killed || new.is_met_on(&rig), "{story}");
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
            let (rig, old, new) = change(rng);
            let before = rig.identities();
            let fault = InjectedFault {
                effect,
                operation: None,
                gpu: None,
                after,
                times: Some(1),
            };
            rig.edit(|state| state.faults.push(fault));
            let report = rig.apply(&new.config);
            if rig.sim.view(|state| !state.faults.is_empty()) {
                break;
            }
            let story = format!(
                "{}\n{}\n{:?}\n{}",
                old.config,
                new.config,
                codes(&report),
                rig.log().join("\n")
            );
            match codes(&report).is_empty() {
                true => assert!(new.is_met_on(&rig), "success was claimed\n{story}"),
                false => assert!(
                    old.is_met_on(&rig) && rig.identities() == before,
                    "no rollback\n{story}"
                ),
            }
            new.converge_on(&rig);
        }
    });
}

fn any_device(rng: &mut Rng, state: &SimState) -> DeviceRef {
    let vgpus = &state.gpus[&first()].vgpus;
    rng.choice(vgpus).map_or(DeviceRef::Pci(first()), |vgpu| {
        state.device_ref(first(), vgpu)
    })
}

/// The guests whose device is absent, or is not what it was when they were defined.
fn let_down(state: &SimState) -> Vec<&String> {
    let is_intact =
        |(device, was): &(DeviceRef, String)| state.describe_device(*device).as_ref() == Some(was);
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
        let rig = any_host(rng);
        let mut wish = Wish::any(rng, &rig);
        let mut story = String::new();
        for round in 0..8 {
            if rng.bool() {
                wish = Wish::any(rng, &rig);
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
                let (effect, after) = (
                    rng.choice([FaultEffect::Fail, FaultEffect::Ignore])
                        .unwrap(),
                    rng.u32(0..12),
                );
                let fault = InjectedFault {
                    effect,
                    operation: None,
                    gpu: None,
                    after,
                    times: Some(rng.u32(1..3)),
                };
                rig.edit(|state| state.faults.push(fault));
            }
            // A guest tries to start between any two calls, and now and then the run is killed.
            let (mut dice, root) = (rng.fork(), rig.host.root.clone());
            let killed = apply_killed(&rig, &wish.config, move |state| {
                if dice.u32(0..600) == 0 {
                    let (name, device) = (
                        format!("guest-{}", dice.u32(..)),
                        any_device(&mut dice, state),
                    );
                    if state.start_guest(&root, &name, &[device]).is_ok() {
                        state.log.push(format!("{name} starts on {device}"));
                    }
                }
                dice.u32(0..8000) == 0
            });
            rig.edit(SimState::clear_faults);
            let report = rig.apply(&wish.config);
            story += &format!(
                "{round}: {}killed {killed} {:?}\n",
                wish.config,
                codes(&report)
            );
            rig.sim.view(|state| {
                let log = || state.log.join("\n");
                assert!(state.harm.is_empty(), "{:?}\n{story}{}", state.harm, log());
                assert!(
                    let_down(state).is_empty(),
                    "{:?}\n{story}{}",
                    let_down(state),
                    log()
                );
                assert!(
                    !state.guests.is_empty() || codes(&report).is_empty(),
                    "{story}{}",
                    log()
                );
            });
            assert!(
                !codes(&report).is_empty() || wish.is_met_on(&rig),
                "{story}{}",
                rig.log().join("\n")
            );
        }
    });
}
