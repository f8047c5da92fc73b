//! vGPUs of several sizes on one GPU, and the slots that they take.

use fastrand::Rng;
use vgpuctl_core::model::DeviceRef;
use vgpuctl_sim::SimVgpuType;

use crate::properties::for_seeds;
use crate::wishes::counts;
use crate::{GpuState, Rig, asking, codes, first, states};

const MIXED: &str = "vgpus = { A40-24Q = 1, A40-12Q = 2 }";

type Placed<'a> = Vec<(&'a SimVgpuType, u32)>;

fn is_clear(placed: &Placed<'_>, kind: &SimVgpuType, start: u32) -> bool {
    placed
        .iter()
        .all(|(other, at)| start >= at + other.slot_size || *at >= start + kind.slot_size)
}

/// Types of at least two sizes that fit together.
fn any_mix<'a>(rng: &mut Rng, offered: &[&'a SimVgpuType]) -> Vec<&'a SimVgpuType> {
    let mut placed = Placed::new();
    for _ in 0..12 {
        let kind = *rng.choice(offered).unwrap();
        let start = *rng.choice(&kind.slots).unwrap();
        if placed.len() < 5 && is_clear(&placed, kind, start) {
            placed.push((kind, start));
        }
    }
    match placed
        .iter()
        .all(|(kind, _)| kind.slot_size == placed[0].0.slot_size)
    {
        true => any_mix(rng, offered),
        false => placed.into_iter().map(|(kind, _)| kind).collect(),
    }
}

fn all_placements<'a>(types: &[&'a SimVgpuType]) -> Vec<Placed<'a>> {
    types.iter().fold(vec![Placed::new()], |so_far, kind| {
        let trials = so_far
            .iter()
            .flat_map(|placed| kind.slots.iter().map(move |start| (placed, *start)));
        let fitting = trials.filter(|(placed, start)| is_clear(placed, kind, *start));
        fitting
            .map(|(placed, start)| [&placed[..], &[(*kind, start)]].concat())
            .collect()
    })
}

fn config_of(types: &[&SimVgpuType]) -> String {
    asking(&format!(
        "vgpus = {}",
        counts(types.iter().map(|kind| kind.name.clone()))
    ))
}

#[test]
fn a_change_of_sizes_removes_the_fewest_vgpus_and_none_that_is_busy() {
    let card = Rig::of("a40")
        .sim
        .view(|state| state.card_at(first()).clone());
    let names = ["-24Q", "-12Q", "-12A", "-8Q", "-6Q", "-6A", "-4Q"];
    let offered: Vec<&SimVgpuType> = card
        .types
        .iter()
        .filter(|t| names.iter().any(|n| t.name.ends_with(n)))
        .collect();
    for_seeds(40, |rng| {
        let rig = Rig::of("a40");
        let (from, wanted) = (any_mix(rng, &offered), any_mix(rng, &offered));
        rig.converge(&config_of(&from));
        let place = |device| {
            let vgpu = rig
                .sim
                .view(|state| state.find_vgpu(device).unwrap().1.clone());
            (card.type_by_dir(&vgpu.kind).unwrap(), vgpu.slot.unwrap())
        };
        let live: Placed<'_> = rig.devices(first()).into_iter().map(place).collect();
        let busy = rng
            .choice(rig.devices(first()))
            .filter(|device| wanted.contains(&place(*device).0));
        busy.into_iter()
            .for_each(|device| rig.start_guest("desk-1", device));
        let pinned = busy.map(place);

        let ways = all_placements(&wanted)
            .into_iter()
            .filter(|to| pinned.is_none_or(|own| to.contains(&own)));
        let config = config_of(&wanted);
        match ways
            .map(|to| live.iter().filter(|own| !to.contains(own)).count())
            .min()
        {
            Some(least) => assert_eq!(rig.removals(&config), least, "{}{config}", config_of(&from)),
            None => drop(rig.refuses(&config, &["device-held"])),
        }
        let before = rig.identities();
        rig.reboot();
        rig.apply("");
        assert_eq!(rig.identities(), before);
    });
}

#[test]
fn more_idle_vgpus_make_way_rather_than_one_that_is_busy() {
    let rig = Rig::of("a40");
    rig.converge(&asking("vgpus = { A40-12Q = 2, A40-6Q = 4 }"));
    // The two large ones fill one half of the card, and the four small ones the other.
    rig.start_guest("desk-1", rig.devices(first())[0]);
    assert_eq!(
        rig.removals(&asking("vgpus = { A40-24Q = 1, A40-12Q = 1, A40-6Q = 2 }")),
        5
    );
}

#[test]
fn mixed_size_mode_outlasts_the_second_size_while_a_vgpu_stands_on_it() {
    for reboots in [false, true] {
        let rig = Rig::of("a40");
        rig.converge(&asking(MIXED));
        let quarters = rig.devices(first())[1..].to_vec();
        rig.define_guest("desk-1", quarters[0]);
        if reboots {
            rig.reboot();
        }
        assert_eq!(
            rig.removals(&asking("vgpus = { A40-12Q = 2 }")),
            usize::from(!reboots)
        );
        assert_eq!(rig.devices(first()), quarters);
    }
}

#[test]
fn mixed_size_mode_ends_when_nothing_needs_it() {
    for body in [
        "equal_vgpus = 8",
        "virtual_functions = []",
        "equal_vgpus = 4\nscheduler.policy = 'fixed-share'",
    ] {
        let rig = Rig::of("a40");
        rig.converge(&asking(MIXED));
        rig.converge(&asking(body));
        assert!(
            !rig.sim.view(|state| state.gpus[&first()].mixed_size),
            "{body}"
        );
    }
}

#[test]
fn where_the_driver_lists_no_slots_only_the_total_is_checked() {
    let rig = Rig::of("a40");
    rig.alter_card(|card| card.types.iter_mut().for_each(|kind| kind.slots.clear()));
    assert_eq!(states(&rig.plan(&asking(MIXED))), [GpuState::Pending]);
    assert_eq!(
        codes(&rig.plan(&asking("vgpus = { A40-24Q = 2, A40-1Q = 1 }"))),
        ["does-not-fit"]
    );
}

#[test]
fn a_small_vgpu_on_an_earlier_vf_does_not_take_the_slot_of_a_large_one() {
    let entries = ["4Q", "4Q", "16Q", "16Q"].into_iter().enumerate();
    let entries: Vec<_> = entries
        .map(|(vf, size)| format!("{{ mdev_type = 'A40-{size}', index = {vf} }}"))
        .collect();
    let (rig, config) = (
        Rig::of("a40"),
        asking(&format!("virtual_functions = [{}]", entries.join(", "))),
    );
    for _boot in 0..2 {
        // A creation that failed and was tried again would leave a warning.
        assert_eq!(rig.converge(&config).gpus[0].problems, []);
        rig.reboot();
    }
}

#[test]
fn a_new_small_vgpu_does_not_take_the_slot_of_a_large_one_that_is_made_anew() {
    let rig = Rig::of("a40");
    rig.converge(&asking("vgpus = { A40-16Q = 2 }"));
    assert_eq!(
        rig.removals(&asking("vgpus = { A40-16Q = 2, A40-4Q = 2 }")),
        2
    );
}

/// An A40 that someone has filled from the first slot up, with 6Q (561) and 12Q (563), on one VF after another.
fn filled_by_hand() -> (Rig, Vec<DeviceRef>) {
    let rig = Rig::of("a40");
    rig.enable_vfs_by_hand();
    rig.edit(|state| state.gpus.get_mut(&first()).unwrap().mixed_size = true);
    for (vf, kind) in (0..).zip([561, 561, 563, 563, 561, 561]) {
        let parent = first().offset(4 + u32::from(vf)).unwrap();
        rig.create_by_hand(&parent.to_string(), &format!("nvidia-{kind}"), vf + 1);
    }
    let devices = rig.devices(first());
    (rig, devices)
}

#[test]
fn each_gap_between_the_vgpus_that_stay_gets_the_size_that_fills_it() {
    let config = asking("vgpus = { A40-12Q = 2, A40-6Q = 4 }");
    for (gaps, is_recorded) in [
        ([2, 5], false),
        ([2, 5], true),
        ([0, 3], false),
        ([2, 4], true),
    ] {
        let (rig, devices) = filled_by_hand();
        if is_recorded {
            rig.leaves_alone(&config);
        }
        gaps.into_iter()
            .for_each(|at| rig.remove_by_hand(devices[at]));
        let (report, changes) = rig.changes(|| rig.converge(&config));
        assert_eq!(
            (changes.len(), &report.gpus[0].problems),
            (2, &Vec::new()),
            "{gaps:?} {changes:?}"
        );
    }
}

#[test]
fn a_vgpu_on_a_vf_that_is_no_longer_wanted_keeps_no_slot_from_one_that_is() {
    for vf in [2, 3] {
        let (rig, _) = filled_by_hand();
        let body = format!(
            "virtual_functions = [{{ mdev_type = 563, index = {vf} }}, {{ mdev_type = 565, index = 9 }}]"
        );
        assert_eq!(rig.removals(&asking(&body)), 5, "{body}");
    }
}

#[test]
fn a_vgpu_whose_recorded_slot_a_sibling_has_taken_gets_the_sibling_s() {
    let ((rig, devices), config) = (
        filled_by_hand(),
        asking("vgpus = { A40-12Q = 2, A40-6Q = 4 }"),
    );
    rig.converge(&config);
    let before = rig.identities();
    [1, 2, 5]
        .into_iter()
        .for_each(|at| rig.remove_by_hand(devices[at]));
    rig.create_by_hand("0000:17:01.1", "nvidia-561", 6);
    assert_eq!((rig.removals(&config), rig.identities()), (0, before));
}
