//! Tests that a change destroys as little as possible, checked by a search of every arrangement.

use std::collections::BTreeSet;

use vgpuctl_host::Nvml;
use vgpuctl_sim::{DriverBranch, SimCardModel, SimDriverInterface, SimProcess};

use crate::properties::for_seeds;
use crate::random_layouts::{MigArrangement, all_arrangements, profile_name, toml_counts};
use crate::{
    GpuState, REFERENCE, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config,
    gpu_config_for, gpu_states, second_gpu,
};

fn card_model(model: &str) -> SimCardModel {
    SimTestRig::with_gpu(model)
        .sim
        .view(|state| state.card_at(first_gpu()).clone())
}

fn profile_ids(arrangement: &MigArrangement<'_>) -> Vec<u32> {
    let mut ids: Vec<u32> = arrangement.iter().map(|(profile, _)| profile.id).collect();
    ids.sort();
    ids
}

fn profiles_and_starts(arrangement: &MigArrangement<'_>) -> BTreeSet<(u32, u32)> {
    arrangement
        .iter()
        .map(|(profile, start)| (profile.id, *start))
        .collect()
}

/// Builds `from` by hand, with a CUDA process in each instance that starts at one of
/// `busy_starts`, and applies `wanted`.
fn assert_least_disruption(
    model: &str,
    arrangements: &[MigArrangement<'_>],
    from: &MigArrangement<'_>,
    busy_starts: &[u32],
    wanted: &MigArrangement<'_>,
) {
    let rig = SimTestRig::new(&[model], SimDriverInterface::Compute, DriverBranch::R580);
    let nvml = rig.sim.open(first_gpu()).unwrap();
    nvml.set_mig_mode(true).unwrap().unwrap();
    for (profile, start) in from {
        let id = rig.create_instance_by_hand(profile.id, *start);
        if busy_starts.contains(start) {
            let process = SimProcess {
                name: format!("job-{start}"),
                client_of: Some(first_gpu()),
                cuda: true,
                instance: Some(id),
                ..SimProcess::default()
            };
            rig.edit_sim(|state| state.start_process(process)).unwrap();
        }
    }
    drop(nvml);

    let destroyed = |to: &MigArrangement<'_>| &profiles_and_starts(from) - &profiles_and_starts(to);
    let losses = arrangements
        .iter()
        .filter(|to| profile_ids(to) == profile_ids(wanted))
        .map(destroyed);
    let fewest_destroyed = losses
        .filter(|destroyed| {
            !destroyed
                .iter()
                .any(|(_, start)| busy_starts.contains(start))
        })
        .map(|destroyed| destroyed.len())
        .min();
    let card = rig.sim.view(|state| state.card_at(first_gpu()).clone());
    let names = wanted
        .iter()
        .map(|(profile, _)| profile_name(&card, profile));
    let config = gpu_config(&format!("mig_devices = {}", toml_counts(names)));
    let (report, changes) = rig.changes_during(|| rig.apply(&config));
    let case = format!(
        "from {:?} with {busy_starts:?} pinned to {config}",
        profiles_and_starts(from)
    );
    let Some(fewest_destroyed) = fewest_destroyed else {
        assert_eq!(
            (gpu_states(&report), changes),
            (vec![GpuState::Blocked], Vec::new()),
            "{case}"
        );
        return;
    };
    let count = |call: &str| changes.iter().filter(|line| line.contains(call)).count();
    assert_eq!(count("nvmlGpuInstanceDestroy"), fewest_destroyed, "{case}");
    assert_eq!(
        count("CreateGpuInstance"),
        wanted.len() + fewest_destroyed - from.len(),
        "{case}"
    );
    let made: Vec<u32> = rig
        .mig_instances(first_gpu())
        .into_iter()
        .map(|(profile, _)| profile)
        .collect();
    assert_eq!(
        (made, error_codes(&report)),
        (profile_ids(wanted), Vec::new()),
        "{case}"
    );
}

#[test]
fn every_change_on_an_a30_destroys_the_fewest_instances() {
    let card = card_model("a30");
    let arrangements = all_arrangements(&card);
    let mut targets = arrangements.clone();
    targets.sort_by_key(profile_ids);
    targets.dedup_by_key(|arrangement| profile_ids(arrangement));
    // Each half is one of 5 without the media engines or one of 5 with them, and at most one has
    // them.
    assert_eq!(
        (arrangements.len(), targets.len()),
        (5 * 5 + 2 * 5 * 5 + 1, 20)
    );
    for from in &arrangements {
        for wanted in &targets {
            assert_least_disruption("a30", &arrangements, from, &[], wanted);
        }
    }
}

#[test]
fn changes_on_an_a100_destroy_the_fewest_instances_and_none_that_is_busy() {
    let card = card_model("a100-80gb");
    let arrangements = all_arrangements(&card);
    for_seeds(1000, |rng| {
        let from = rng.choice(&arrangements).unwrap();
        let wanted = rng.choice(&arrangements).unwrap();
        let mut busy_starts = Vec::new();
        for (_, start) in from {
            if rng.u32(0..8) == 0 {
                busy_starts.push(*start);
            }
        }
        assert_least_disruption("a100-80gb", &arrangements, from, &busy_starts, wanted);
    });
}

#[test]
fn one_instance_changes_beside_a_running_guest() {
    for (interface, branch) in [
        (SimDriverInterface::Mdev, DriverBranch::R580),
        (SimDriverInterface::Mdev, DriverBranch::R535),
        (SimDriverInterface::Vfio, DriverBranch::R580),
    ] {
        let rig = SimTestRig::new(&["a100-80gb"], interface, branch);
        rig.converge(&gpu_config("vgpus = { A100D-2-20C = 3, A100D-1-10C = 1 }"));
        rig.start_guest("render-1", rig.devices(first_gpu())[0]);
        let (_, changes) = rig.changes_during(|| {
            rig.converge(&gpu_config(
                "vgpus = { A100D-2-20C = 3, A100D-1-10CME = 1 }",
            ))
        });
        let changes: Vec<&str> = changes
            .iter()
            .map(|line| &line["0000:17:00.0: ".len()..])
            .collect();
        let expected = [
            "remove nvidia-699 from 0000:17:00.7",
            "nvmlComputeInstanceDestroy",
            "nvmlGpuInstanceDestroy",
            "nvmlDeviceCreateGpuInstanceWithPlacement",
            "nvmlGpuInstanceCreateComputeInstance",
            "create nvidia-707 on 0000:17:00.7",
        ];
        assert_eq!(changes, expected);
    }
}

#[test]
fn of_equal_instances_the_guest_s_is_the_one_that_stays() {
    for vf in 0..3 {
        let rig = SimTestRig::with_gpu("a100-80gb");
        rig.converge(&gpu_config("vgpus = { A100D-2-20C = 3 }"));
        let device = rig.devices(first_gpu())[vf];
        rig.start_guest("render-1", device);
        rig.converge(&gpu_config("vgpus = { A100D-2-20C = 1, A100D-1-10C = 5 }"));
        assert!(rig.devices(first_gpu()).contains(&device));
    }
}

#[test]
fn a_change_that_needs_a_guest_s_device_is_refused_by_name_and_the_other_gpu_converges() {
    let rig = SimTestRig::at_reference_layout();
    rig.start_guest("render-1", rig.devices(first_gpu())[1]);
    let config = gpu_config("vgpus = { A100D-7-80C = 1 }")
        + &gpu_config_for(second_gpu(), "equal_vgpus = 4");
    let (report, changes) = rig.changes_during(|| rig.apply(&config));
    assert_eq!(
        gpu_states(&report),
        [GpuState::Blocked, GpuState::Converged]
    );
    assert!(
        expect_problem(&report, "device-held")
            .message
            .contains("guest render-1 is running")
    );
    assert!(
        changes.iter().all(|line| line.starts_with("0000:65:00.0")),
        "{changes:?}"
    );
    assert_eq!(rig.vgpu_types(second_gpu()), ["nvidia-696"; 4]);
    assert_eq!(
        gpu_states(&rig.plan(REFERENCE)),
        [GpuState::Converged, GpuState::Pending]
    );
}

#[test]
fn mixed_sizes_keep_the_vgpus_that_need_not_move() {
    let rig = SimTestRig::with_gpu("l40s");
    rig.converge(&gpu_config("vgpus = { L40S-24Q = 1, L40S-12Q = 2 }"));
    let (_, changes) = rig.changes_during(|| {
        rig.converge(&gpu_config(
            "vgpus = { L40S-24Q = 1, L40S-12Q = 1, L40S-6Q = 2 }",
        ))
    });
    assert_eq!(
        changes
            .iter()
            .filter(|line| line.contains("remove"))
            .count(),
        1,
        "{changes:?}"
    );
    assert_eq!(changes.len(), 3, "{changes:?}");
}
