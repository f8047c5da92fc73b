//! Tests of vGPUs of several sizes on one GPU, and of the slots that they take.

use fastrand::Rng;
use vgpuctl_core::model::DeviceRef;
use vgpuctl_sim::SimVgpuType;

use crate::properties::for_seeds;
use crate::random_layouts::toml_counts;
use crate::{GpuState, SimTestRig, error_codes, first_gpu, gpu_config, gpu_states};

const MIXED: &str = "vgpus = { A40-24Q = 1, A40-12Q = 2 }";

/// The vGPUs on one GPU, each as its type and its first slot.
type VgpusInSlots<'a> = Vec<(&'a SimVgpuType, u32)>;

fn are_slots_free(placed: &VgpusInSlots<'_>, vgpu_type: &SimVgpuType, start: u32) -> bool {
    placed.iter().all(|(other, other_start)| {
        start >= other_start + other.slot_size || *other_start >= start + vgpu_type.slot_size
    })
}

/// Returns random types of at least two sizes that fit together.
fn random_mix<'a>(rng: &mut Rng, offered: &[&'a SimVgpuType]) -> Vec<&'a SimVgpuType> {
    let mut placed = VgpusInSlots::new();
    for _ in 0..12 {
        let vgpu_type = *rng.choice(offered).unwrap();
        let start = *rng.choice(&vgpu_type.slots).unwrap();
        if placed.len() < 5 && are_slots_free(&placed, vgpu_type, start) {
            placed.push((vgpu_type, start));
        }
    }
    let is_one_size = placed
        .iter()
        .all(|(vgpu_type, _)| vgpu_type.slot_size == placed[0].0.slot_size);
    if is_one_size {
        return random_mix(rng, offered);
    }
    placed.into_iter().map(|(vgpu_type, _)| vgpu_type).collect()
}

fn all_placements<'a>(types: &[&'a SimVgpuType]) -> Vec<VgpusInSlots<'a>> {
    let mut placements = vec![VgpusInSlots::new()];
    for vgpu_type in types {
        let mut extended = Vec::new();
        for placed in &placements {
            for start in &vgpu_type.slots {
                if are_slots_free(placed, vgpu_type, *start) {
                    extended.push([&placed[..], &[(*vgpu_type, *start)]].concat());
                }
            }
        }
        placements = extended;
    }
    placements
}

fn config_of(types: &[&SimVgpuType]) -> String {
    gpu_config(&format!(
        "vgpus = {}",
        toml_counts(types.iter().map(|vgpu_type| vgpu_type.name.clone()))
    ))
}

#[test]
fn a_change_of_sizes_removes_the_fewest_vgpus_and_none_that_is_busy() {
    let card = SimTestRig::with_gpu("a40")
        .sim
        .view(|state| state.card_at(first_gpu()).clone());
    let names = ["-24Q", "-12Q", "-12A", "-8Q", "-6Q", "-6A", "-4Q"];
    let offered: Vec<&SimVgpuType> = card
        .types
        .iter()
        .filter(|vgpu_type| names.iter().any(|name| vgpu_type.name.ends_with(name)))
        .collect();
    for_seeds(40, |rng| {
        let rig = SimTestRig::with_gpu("a40");
        let from = random_mix(rng, &offered);
        let wanted = random_mix(rng, &offered);
        rig.converge(&config_of(&from));
        let type_and_slot = |device| {
            let vgpu = rig
                .sim
                .view(|state| state.find_vgpu(device).unwrap().1.clone());
            (card.type_by_dir(&vgpu.kind).unwrap(), vgpu.slot.unwrap())
        };
        let live: VgpusInSlots<'_> = rig
            .devices(first_gpu())
            .into_iter()
            .map(type_and_slot)
            .collect();
        let busy = rng
            .choice(rig.devices(first_gpu()))
            .filter(|device| wanted.contains(&type_and_slot(*device).0));
        if let Some(device) = busy {
            rig.start_guest("desk-1", device);
        }
        let busy_vgpu = busy.map(type_and_slot);

        let allowed_placements = all_placements(&wanted)
            .into_iter()
            .filter(|to| busy_vgpu.is_none_or(|vgpu| to.contains(&vgpu)));
        let config = config_of(&wanted);
        let fewest_removals = allowed_placements
            .map(|to| live.iter().filter(|vgpu| !to.contains(vgpu)).count())
            .min();
        match fewest_removals {
            Some(fewest) => assert_eq!(
                rig.count_removals(&config),
                fewest,
                "{}{config}",
                config_of(&from)
            ),
            None => {
                rig.assert_refused(&config, &["device-held"]);
            }
        }
        let before = rig.vgpu_identities();
        rig.reboot();
        rig.apply("");
        assert_eq!(rig.vgpu_identities(), before);
    });
}

#[test]
fn more_idle_vgpus_make_way_rather_than_one_that_is_busy() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("vgpus = { A40-12Q = 2, A40-6Q = 4 }"));
    // The two large ones fill one half of the card, and the four small ones the other.
    rig.start_guest("desk-1", rig.devices(first_gpu())[0]);
    assert_eq!(
        rig.count_removals(&gpu_config(
            "vgpus = { A40-24Q = 1, A40-12Q = 1, A40-6Q = 2 }"
        )),
        5
    );
}

#[test]
fn mixed_size_mode_outlasts_the_second_size_while_a_vgpu_depends_on_it() {
    for reboots in [false, true] {
        let rig = SimTestRig::with_gpu("a40");
        rig.converge(&gpu_config(MIXED));
        let quarters = rig.devices(first_gpu())[1..].to_vec();
        rig.define_guest("desk-1", quarters[0]);
        if reboots {
            rig.reboot();
        }
        assert_eq!(
            rig.count_removals(&gpu_config("vgpus = { A40-12Q = 2 }")),
            usize::from(!reboots)
        );
        assert_eq!(rig.devices(first_gpu()), quarters);
    }
}

#[test]
fn mixed_size_mode_ends_when_nothing_needs_it() {
    for body in [
        "equal_vgpus = 8",
        "virtual_functions = []",
        "equal_vgpus = 4\nscheduler.policy = 'fixed-share'",
    ] {
        let rig = SimTestRig::with_gpu("a40");
        rig.converge(&gpu_config(MIXED));
        rig.converge(&gpu_config(body));
        assert!(
            !rig.sim.view(|state| state.gpus[&first_gpu()].mixed_size),
            "{body}"
        );
    }
}

#[test]
fn where_the_driver_lists_no_slots_only_the_total_is_checked() {
    let rig = SimTestRig::with_gpu("a40");
    rig.alter_card(|card| {
        for vgpu_type in &mut card.types {
            vgpu_type.slots.clear();
        }
    });
    assert_eq!(
        gpu_states(&rig.plan(&gpu_config(MIXED))),
        [GpuState::Pending]
    );
    assert_eq!(
        error_codes(&rig.plan(&gpu_config("vgpus = { A40-24Q = 2, A40-1Q = 1 }"))),
        ["does-not-fit"]
    );
}

#[test]
fn a_small_vgpu_on_an_earlier_vf_does_not_take_the_slot_of_a_large_one() {
    let entries = ["4Q", "4Q", "16Q", "16Q"].into_iter().enumerate();
    let entries: Vec<_> = entries
        .map(|(vf, size)| format!("{{ mdev_type = 'A40-{size}', index = {vf} }}"))
        .collect();
    let rig = SimTestRig::with_gpu("a40");
    let config = gpu_config(&format!("virtual_functions = [{}]", entries.join(", ")));
    for _boot in 0..2 {
        // A creation that failed and was tried again would leave a warning.
        assert_eq!(rig.converge(&config).gpus[0].problems, []);
        rig.reboot();
    }
}

#[test]
fn a_new_small_vgpu_does_not_take_the_slot_of_a_large_one_that_is_made_anew() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("vgpus = { A40-16Q = 2 }"));
    assert_eq!(
        rig.count_removals(&gpu_config("vgpus = { A40-16Q = 2, A40-4Q = 2 }")),
        2
    );
}

/// Returns an A40 that someone has filled from the first slot up,
/// with 6Q (561) and 12Q (563), on one VF after another.
fn filled_by_hand() -> (SimTestRig, Vec<DeviceRef>) {
    let rig = SimTestRig::with_gpu("a40");
    rig.enable_vfs_by_hand();
    rig.edit_sim(|state| state.gpus.get_mut(&first_gpu()).unwrap().mixed_size = true);
    for (vf, type_number) in (0..).zip([561, 561, 563, 563, 561, 561]) {
        let parent = first_gpu().offset(4 + u32::from(vf)).unwrap();
        rig.create_by_hand(
            &parent.to_string(),
            &format!("nvidia-{type_number}"),
            vf + 1,
        );
    }
    let devices = rig.devices(first_gpu());
    (rig, devices)
}

#[test]
fn each_gap_between_the_vgpus_that_stay_gets_the_size_that_fills_it() {
    let config = gpu_config("vgpus = { A40-12Q = 2, A40-6Q = 4 }");
    for (gaps, is_recorded) in [
        ([2, 5], false),
        ([2, 5], true),
        ([0, 3], false),
        ([2, 4], true),
    ] {
        let (rig, devices) = filled_by_hand();
        if is_recorded {
            rig.assert_unchanged(&config);
        }
        for index in gaps {
            rig.remove_by_hand(devices[index]);
        }
        let (report, changes) = rig.changes_during(|| rig.converge(&config));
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
        assert_eq!(rig.count_removals(&gpu_config(&body)), 5, "{body}");
    }
}

#[test]
fn a_vgpu_whose_recorded_slot_a_sibling_has_taken_gets_the_sibling_s() {
    let (rig, devices) = filled_by_hand();
    let config = gpu_config("vgpus = { A40-12Q = 2, A40-6Q = 4 }");
    rig.converge(&config);
    let before = rig.vgpu_identities();
    for index in [1, 2, 5] {
        rig.remove_by_hand(devices[index]);
    }
    rig.create_by_hand("0000:17:01.1", "nvidia-561", 6);
    assert_eq!(
        (rig.count_removals(&config), rig.vgpu_identities()),
        (0, before)
    );
}
