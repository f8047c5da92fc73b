//! Tests that the files which a release wrote open in every later release.
//!
//! Never edit a fixture: add another.

use std::path::Path;

use vgpuctl_sim::{DriverBranch, SimDriverInterface, SimHost};

use crate::{GpuState, SimTestRig, expect_problem, first_gpu, gpu_states};

const FIXTURE_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/engine/version-1");

/// Copies a fixture file into `dir` on the host.
///
/// The fixture's names have `_` for `:`, which not every checkout can hold.
fn install_fixture(root: &vgpuctl_core::paths::HostRoot, name: &str, dir: &str) {
    let bytes = std::fs::read(Path::new(FIXTURE_DIR).join(name)).unwrap();
    vgpuctl_host::files::replace(&root.path(dir).join(name.replace('_', ":")), &bytes).unwrap();
}

#[test]
fn version_1_layouts_are_restored_whole_with_no_config() {
    let rig = SimTestRig::new(
        &["a100-80gb", "l40s", "t4"],
        SimDriverInterface::Mdev,
        DriverBranch::R580,
    );
    for name in [
        "0000_17_00.0.json",
        "0000_65_00.0.json",
        "0000_81_00.0.json",
    ] {
        install_fixture(&rig.host.root, name, "/var/lib/vgpuctl/gpus");
    }
    install_fixture(&rig.host.root, "host.json", "/var/lib/vgpuctl");
    rig.write_file("/srv/domains/torn.xml", "");
    let report = rig.apply("");
    assert_eq!(gpu_states(&report), [GpuState::Orphaned; 3]);
    assert!(
        expect_problem(&report, "domains-unreadable")
            .message
            .contains("/srv/domains/torn.xml")
    );

    let identities: Vec<String> = rig.vgpu_identities().into_iter().collect();
    assert_eq!(
        identities,
        [
            r#"11111111-1111-4111-8111-111111111111 Some("nvidia-700 on 0000:17:00.6") enable_uvm=1"#,
            r#"22222222-2222-4222-8222-222222222222 Some("nvidia-1155 on 0000:65:00.4") "#,
            r#"33333333-3333-4333-8333-333333333333 Some("nvidia-1153 on 0000:65:00.5") "#,
        ]
    );
    rig.sim.view(|state| {
        let [mig, mixed, passed_through] = state.gpus.values().collect::<Vec<_>>()[..] else {
            panic!()
        };
        let mut profiles_and_compute_counts: Vec<_> = mig
            .instances
            .iter()
            .map(|instance| (instance.profile, instance.compute.len()))
            .collect();
        profiles_and_compute_counts.sort();
        assert_eq!(profiles_and_compute_counts, [(9, 3), (14, 1)]);
        assert_eq!(
            (mixed.mixed_size, mixed.scheduler),
            (true, (2, Some(4_000_000)))
        );
        assert_eq!(passed_through.driver.as_deref(), Some("vfio-pci"));
    });
}

#[test]
fn a_version_1_simulated_host_opens() {
    let dir = tempfile::tempdir().unwrap();
    let root = vgpuctl_core::paths::HostRoot::new(dir.path());
    let bytes = std::fs::read(Path::new(FIXTURE_DIR).join("sim-host.json")).unwrap();
    vgpuctl_host::files::replace(&root.path("/sim/host.json"), &bytes).unwrap();
    SimHost::open(dir.path()).unwrap().view(|state| {
        let device = state.device_ref(first_gpu(), &state.gpus[&first_gpu()].vgpus[0]);
        assert_eq!(
            state.describe_device(device).as_deref(),
            Some("nvidia-700 on 0000:17:00.6")
        );
        assert_eq!(
            state.holder(device).unwrap().guest.as_deref(),
            Some("render-1")
        );
        assert_eq!((state.gpus.len(), state.faults.len()), (3, 1));
    });
}
