//! The planner against a brute-force search of every arrangement.

use std::collections::BTreeSet;

use vgpuctl_core::model::SliceRange;
use vgpuctl_host::Nvml;
use vgpuctl_sim::{CardModel, DriverBranch, DriverInterface, SimProcess};

use crate::properties::for_seeds;
use crate::wishes::{Arrangement, all_arrangements, counts, profile_name};
use crate::{GpuState, REFERENCE, Rig, asking, codes, first, problem, second, states};

fn card(model: &str) -> CardModel {
    Rig::of(model)
        .sim
        .view(|state| state.card_at(first()).clone())
}

fn profiles(arrangement: &Arrangement<'_>) -> Vec<u32> {
    let mut ids: Vec<u32> = arrangement.iter().map(|(profile, _)| profile.id).collect();
    ids.sort();
    ids
}

fn places(arrangement: &Arrangement<'_>) -> BTreeSet<(u32, u32)> {
    arrangement
        .iter()
        .map(|(profile, start)| (profile.id, *start))
        .collect()
}

/// Builds `from` by hand, with a CUDA process in each instance of `pinned`, and applies `wanted`.
fn check(
    model: &str,
    all: &[Arrangement<'_>],
    from: &Arrangement<'_>,
    pinned: &[u32],
    wanted: &Arrangement<'_>,
) {
    let rig = Rig::new(&[model], DriverInterface::Compute, DriverBranch::R580);
    let nvml = rig.sim.open(first()).unwrap();
    nvml.set_mig_mode(true).unwrap().unwrap();
    for (profile, start) in from {
        nvml.create_gpu_instance(
            profile.id,
            SliceRange {
                start: *start,
                size: profile.size,
            },
        )
        .unwrap();
        let id = rig
            .sim
            .view(|state| state.gpus[&first()].instances.last().unwrap().id);
        let mut offered = (0..8).filter_map(|index| nvml.compute_profile(id, index).ok());
        let whole = offered
            .find(|compute| compute.slices == profile.slices)
            .unwrap();
        nvml.create_compute_instance(id, whole.id, None).unwrap();
        if pinned.contains(start) {
            let (name, client_of, instance) = (format!("job-{start}"), Some(first()), Some(id));
            let job = SimProcess {
                name,
                client_of,
                cuda: true,
                instance,
                ..SimProcess::default()
            };
            rig.edit(|state| state.start_process(job)).unwrap();
        }
    }
    drop(nvml);

    let lost = |to: &Arrangement<'_>| &places(from) - &places(to);
    let ways = all
        .iter()
        .filter(|to| profiles(to) == profiles(wanted))
        .map(lost);
    let least = ways
        .filter(|lost| !lost.iter().any(|(_, start)| pinned.contains(start)))
        .map(|l| l.len())
        .min();
    let card = rig.sim.view(|state| state.card_at(first()).clone());
    let names = wanted
        .iter()
        .map(|(profile, _)| profile_name(&card, profile));
    let config = asking(&format!("mig_devices = {}", counts(names)));
    let (report, changes) = rig.changes(|| rig.apply(&config));
    let case = format!("from {:?} with {pinned:?} pinned to {config}", places(from));
    let Some(least) = least else {
        return assert_eq!(
            (states(&report), changes),
            (vec![GpuState::Blocked], Vec::new()),
            "{case}"
        );
    };
    let count = |call: &str| changes.iter().filter(|line| line.contains(call)).count();
    assert_eq!(count("nvmlGpuInstanceDestroy"), least, "{case}");
    assert_eq!(
        count("CreateGpuInstance"),
        wanted.len() + least - from.len(),
        "{case}"
    );
    let made: Vec<u32> = rig
        .instances(first())
        .into_iter()
        .map(|(profile, _)| profile)
        .collect();
    assert_eq!(
        (made, codes(&report)),
        (profiles(wanted), Vec::new()),
        "{case}"
    );
}

#[test]
fn every_change_on_an_a30_destroys_the_fewest_instances() {
    let card = card("a30");
    let all = all_arrangements(&card);
    let mut wishes = all.clone();
    wishes.sort_by_key(profiles);
    wishes.dedup_by_key(|arrangement| profiles(arrangement));
    // Each half is one of 5 without the media engines or one of 5 with them, and at most one has them.
    assert_eq!((all.len(), wishes.len()), (5 * 5 + 2 * 5 * 5 + 1, 20));
    for from in &all {
        wishes
            .iter()
            .for_each(|wanted| check("a30", &all, from, &[], wanted));
    }
}

#[test]
fn changes_on_an_a100_destroy_the_fewest_instances_and_none_that_is_busy() {
    let card = card("a100-80gb");
    let all = all_arrangements(&card);
    for_seeds(1000, |rng| {
        let (from, wanted) = (rng.choice(&all).unwrap(), rng.choice(&all).unwrap());
        let pinned: Vec<u32> = from
            .iter()
            .map(|(_, start)| *start)
            .filter(|_| rng.u32(0..8) == 0)
            .collect();
        check("a100-80gb", &all, from, &pinned, wanted);
    });
}

#[test]
fn one_instance_changes_beside_a_running_guest() {
    for (flavour, branch) in [
        (DriverInterface::Mdev, DriverBranch::R580),
        (DriverInterface::Mdev, DriverBranch::R535),
        (DriverInterface::Vfio, DriverBranch::R580),
    ] {
        let rig = Rig::new(&["a100-80gb"], flavour, branch);
        rig.converge(&asking("vgpus = { A100D-2-20C = 3, A100D-1-10C = 1 }"));
        rig.start_guest("render-1", rig.devices(first())[0]);
        let (_, changes) =
            rig.changes(|| rig.converge(&asking("vgpus = { A100D-2-20C = 3, A100D-1-10CME = 1 }")));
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
        let rig = Rig::of("a100-80gb");
        rig.converge(&asking("vgpus = { A100D-2-20C = 3 }"));
        let device = rig.devices(first())[vf];
        rig.start_guest("render-1", device);
        rig.converge(&asking("vgpus = { A100D-2-20C = 1, A100D-1-10C = 5 }"));
        assert!(rig.devices(first()).contains(&device));
    }
}

#[test]
fn a_change_that_needs_a_guest_s_device_is_refused_by_name_and_the_other_gpu_converges() {
    let rig = Rig::at_reference_layout();
    rig.start_guest("render-1", rig.devices(first())[1]);
    let config =
        asking("vgpus = { A100D-7-80C = 1 }") + &super::asking_of(second(), "equal_vgpus = 4");
    let (report, changes) = rig.changes(|| rig.apply(&config));
    assert_eq!(states(&report), [GpuState::Blocked, GpuState::Converged]);
    assert!(
        problem(&report, "device-held")
            .message
            .contains("guest render-1 is running")
    );
    assert!(
        changes.iter().all(|line| line.starts_with("0000:65:00.0")),
        "{changes:?}"
    );
    assert_eq!(rig.types(second()), ["nvidia-696"; 4]);
    assert_eq!(
        states(&rig.plan(REFERENCE)),
        [GpuState::Converged, GpuState::Pending]
    );
}

#[test]
fn mixed_sizes_keep_the_vgpus_that_need_not_move() {
    let rig = Rig::of("l40s");
    rig.converge(&asking("vgpus = { L40S-24Q = 1, L40S-12Q = 2 }"));
    let (_, changes) = rig.changes(|| {
        rig.converge(&asking(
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
