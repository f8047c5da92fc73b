//! Tests of how many more vGPUs and MIG instances `vgpuctl types` says would fit.

use vgpuctl_core::capacity::{room_for_profile, room_for_type};
use vgpuctl_core::model::ObservedGpu;
use vgpuctl_sim::DriverBranch::{self, R535, R580};
use vgpuctl_sim::SimDriverInterface;

use crate::{SimTestRig, gpu_config};

fn converged_gpu(model: &str, branch: DriverBranch, body: &str) -> ObservedGpu {
    SimTestRig::new(&[model], SimDriverInterface::Mdev, branch)
        .converge(&gpu_config(body))
        .gpus
        .remove(0)
        .observed
        .gpu
        .unwrap()
}

#[test]
fn the_room_for_a_type_is_what_fits_with_nothing_removed() {
    let with_empty_instances = "vgpus = { A100D-2-20C = 1, A100D-1-10C = 2 }\nmig_devices = { '2g.20gb' = 2, '1g.10gb' = 3 }";
    for (model, branch, body, expected) in [
        (
            "a100-80gb",
            R580,
            "vgpus = {}",
            &[("A100D-20C", 4), ("A100D-2-20C", 3)][..],
        ),
        (
            "a100-80gb",
            R580,
            "mig_devices = {}",
            &[("A100D-20C", 4), ("A100D-1-10C", 7)],
        ),
        (
            "a100-80gb",
            R580,
            "vgpus = { A100D-20C = 1 }",
            &[("A100D-20C", 3), ("A100D-40C", 0), ("A100D-2-20C", 0)],
        ),
        (
            "a100-80gb",
            R535,
            "vgpus = { A100D-20C = 1 }",
            &[("A100D-20C", 3), ("A100D-2-20C", 0)],
        ),
        (
            "a100-80gb",
            R580,
            "mig_devices = { '2g.20gb' = 1 }",
            &[("A100D-2-20C", 3), ("A100D-20C", 0)],
        ),
        (
            "a100-80gb",
            R580,
            with_empty_instances,
            &[("A100D-2-20C", 1), ("A100D-1-10C", 1), ("A100D-3-40C", 0)],
        ),
        (
            "a40",
            R580,
            "vgpus = { A40-12Q = 1 }",
            &[("A40-12Q", 3), ("A40-12A", 3), ("A40-6Q", 0)],
        ),
        (
            "a40",
            R535,
            "vgpus = { A40-12Q = 1 }",
            &[("A40-12Q", 3), ("A40-12A", 0)],
        ),
        (
            "a40",
            R580,
            "vgpus = { A40-24Q = 1, A40-12Q = 1 }",
            &[("A40-24Q", 0), ("A40-12Q", 1), ("A40-6Q", 2)],
        ),
        (
            "gvt-g",
            R580,
            "vgpus = { GVTg_V5_4 = 1 }",
            &[("GVTg_V5_4", 3), ("GVTg_V5_8", 6)],
        ),
    ] {
        let gpu = converged_gpu(model, branch, body);
        let catalogue = gpu.catalogue.as_ref().unwrap();
        for (name, room) in expected {
            let vgpu_type = catalogue
                .types
                .iter()
                .find(|vgpu_type| vgpu_type.short_name() == *name)
                .unwrap();
            assert_eq!(
                room_for_type(&gpu, catalogue, vgpu_type),
                *room,
                "{name} beside {body} on {branch:?}"
            );
        }
    }
}

#[test]
fn the_room_for_a_profile_counts_slices_and_the_one_set_of_media_engines() {
    let profiles = ["1g.6gb", "2g.12gb", "4g.24gb", "1g.6gb+me", "2g.12gb+me"];
    for (body, expected) in [
        ("vgpus = {}", [4, 2, 1, 1, 1]),
        ("equal_vgpus = 1", [0; 5]),
        ("vgpus = { A30-1-6C = 1 }", [3, 1, 0, 1, 1]),
        ("mig_devices = { '1g.6gb+me' = 1 }", [3, 1, 0, 0, 0]),
    ] {
        let gpu = converged_gpu("a30", R580, body);
        let offered = &gpu.catalogue.as_ref().unwrap().profiles;
        let room = |name| {
            room_for_profile(
                &gpu,
                gpu.catalogue.as_ref().unwrap(),
                offered
                    .iter()
                    .find(|profile| profile.name.to_string() == name)
                    .unwrap(),
            )
        };
        assert_eq!(profiles.map(room), expected, "{body}");
    }
}
