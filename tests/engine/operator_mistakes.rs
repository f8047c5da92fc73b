//! Tests that typos, half-done repairs and hosts that are set up wrong cost no guest its device.

use std::time::Duration;

use vgpuctl_core::model::DeviceRef;
use vgpuctl_host::KernelAccess;
use vgpuctl_sim::{
    DriverBranch, FaultEffect, InjectedFault, SimDriverInterface, SimDriverOperation,
};

use crate::{
    GpuState, REFERENCE, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config,
    gpu_config_for, gpu_states, second_gpu,
};

const EVERY_A100: &str = "[[vgpu_definitions]]\nmatch.model = '*A100*'\nequal_vgpus = 2\n";

fn bind_driver(rig: &SimTestRig, driver: Option<&str>) {
    rig.edit_sim(|state| {
        state.gpus.get_mut(&first_gpu()).unwrap().driver = driver.map(str::to_owned)
    });
}

#[test]
fn a_variant_of_vfio_pci_is_passthrough_too() {
    let rig = SimTestRig::with_gpu("h100-80gb");
    bind_driver(&rig, Some("nvgrace_gpu_vfio_pci"));
    rig.start_guest("whole", DeviceRef::Pci(first_gpu()));
    assert_eq!(
        rig.changes_during(|| rig.converge(&gpu_config("passthrough = true")))
            .1,
        [""; 0]
    );
    let (report, changes) = rig.changes_during(|| rig.apply(&gpu_config("equal_vgpus = 2")));
    assert_eq!(
        (error_codes(&report), changes),
        (vec!["device-held"], Vec::new())
    );
}

#[test]
fn the_name_in_the_hardware_database_is_shown_and_never_matched() {
    let rig = SimTestRig::with_gpu("a30");
    rig.write_file(
        "/run/udev/data/+pci:0000:17:00.0",
        "E:ID_MODEL_FROM_DATABASE=GA100GL [A30 PCIe]\n",
    );
    for (driver, state) in [
        (Some("vfio-pci"), GpuState::Unmanaged),
        (None, GpuState::Failed),
    ] {
        bind_driver(&rig, driver);
        let (report, changes) = rig.changes_during(|| rig.apply(EVERY_A100));
        assert_eq!((gpu_states(&report), changes), (vec![state], Vec::new()));
        assert_eq!(report.gpus[0].model.as_deref(), Some("GA100GL [A30 PCIe]"));
        expect_problem(&report, "model-unknown");
    }
}

#[test]
fn a_domain_dir_that_is_mistyped_or_dropped_is_reported() {
    let rig = SimTestRig::with_gpu("a40");
    let with_dir = |body, dir| format!("{}[host]\ndomain_dirs = ['{dir}']", gpu_config(body));
    rig.converge(&with_dir("equal_vgpus = 2", "/srv/domains"));
    let hostdev = format!(
        "<hostdev type='mdev'><source><address uuid='{}'/></source></hostdev>",
        rig.devices(first_gpu())[0]
    );
    rig.write_file(
        "/srv/domains/a.xml",
        &format!("<domain><name>a</name><devices>{hostdev}</devices></domain>"),
    );

    let report = rig.apply(&with_dir("equal_vgpus = 4", "/srv/domain"));
    assert_eq!(error_codes(&report), ["device-claimed"; 2]);
    assert!(
        expect_problem(&report, "domain-dir-missing")
            .message
            .starts_with("/srv/domain is")
    );
    assert!(
        expect_problem(&report, "domain-dir-dropped")
            .message
            .starts_with("/srv/domains has")
    );
}

#[test]
fn a_bad_definition_takes_on_no_gpu_that_is_new() {
    let unreadable = "[[vgpu_definitions]]\npci_address = '17:00.o'\nunmanaged = true\n";
    for exclusion in [
        &gpu_config("unmanaged = true\nhostnme = '*'"),
        &gpu_config("unmanaged = 'sure'"),
        unreadable,
    ] {
        let rig = SimTestRig::with_gpu("t4");
        rig.create_by_hand("0000:17:00.0", "nvidia-233", 7);
        let every = "[[vgpu_definitions]]\nmatch.model = '*'\nequal_vgpus = 4\n";
        let report = rig.apply(&format!("{every}{exclusion}"));
        assert_eq!(
            (gpu_states(&report), rig.defined_mdevs().len()),
            (vec![GpuState::Invalid], 0),
            "{exclusion}"
        );
        assert_eq!(
            gpu_states(&rig.plan("")),
            [GpuState::Unmanaged],
            "{exclusion}"
        );
    }
}

#[test]
fn an_exclusion_that_names_no_gpu_is_reported() {
    let report = SimTestRig::with_gpu("a100-80gb")
        .plan(&(gpu_config_for(second_gpu(), "unmanaged = true") + EVERY_A100));
    assert_eq!(
        (
            expect_problem(&report, "gpu-missing").places[0].line,
            error_codes(&report).len()
        ),
        (1, 0)
    );
}

#[test]
fn cards_that_fail_for_one_reason_share_one_deadline() {
    type BreakHost = fn(&mut vgpuctl_sim::SimState);
    let cases: [(&str, BreakHost); 2] = [
        ("vfs-not-ready", |state| state.iommu = false),
        ("driver-not-ready", |state| state.manager_down = true),
    ];
    for (code, break_host) in cases {
        let rig = SimTestRig::new(
            &["a100-80gb"; 8],
            SimDriverInterface::Mdev,
            DriverBranch::R580,
        );
        rig.edit_sim(break_host);
        assert_eq!(error_codes(&rig.apply(EVERY_A100)), [code; 8]);
        assert!(
            rig.sim.now() <= Duration::from_secs(90),
            "{code}: {:?}",
            rig.sim.now()
        );
    }
}

#[test]
fn a_vf_that_a_guest_names_is_the_first_to_get_a_vgpu() {
    for interface in [SimDriverInterface::Mdev, SimDriverInterface::Vfio] {
        let rig = SimTestRig::new(&["l40s"], interface, DriverBranch::R580);
        rig.converge(&gpu_config(
            "virtual_functions = [{ mdev_type = 1155, index = 5 }]",
        ));
        let device = rig.devices(first_gpu())[0];
        rig.start_guest("desk-1", device);
        rig.reboot();
        rig.unmanage("", false);
        std::fs::remove_dir_all(rig.host.root.path("/etc/mdevctl.d")).ok();

        let report = rig.plan(&gpu_config("virtual_functions = []"));
        assert!(
            expect_problem(&report, "guest-device-missing")
                .message
                .contains(&device.to_string())
        );
        rig.converge(&gpu_config("vgpus = { 1155 = 1 }"));
        assert_eq!(rig.devices(first_gpu()), [device]);
    }
}

#[test]
fn what_survives_a_failed_rollback_has_its_mdevctl_definition() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 4"));
    let kept = rig.devices(first_gpu());
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::CreateVgpu,
        first_gpu(),
        Some(1),
    );

    rig.edit_sim(|state| {
        state.faults.push(InjectedFault {
            effect: FaultEffect::Fail,
            operation: Some(SimDriverOperation::CreateVgpu),
            gpu: Some(first_gpu()),
            after: 4,
            times: None,
        })
    });
    assert_eq!(
        gpu_states(&rig.apply(&gpu_config("equal_vgpus = 1"))),
        [GpuState::Failed]
    );
    assert_eq!(rig.devices(first_gpu()), kept[..3]);
    assert_eq!(rig.defined_mdevs(), kept[..3].iter().copied().collect());
}

#[test]
fn a_card_that_is_gone_loses_its_mdevctl_definitions_once_no_guest_claims_them() {
    let rig = SimTestRig::at_reference_layout();
    rig.start_guest("render-1", rig.devices(first_gpu())[0]);
    rig.sim.replace_card(first_gpu(), None, None).unwrap();
    let report = rig.apply(REFERENCE);
    assert!(
        expect_problem(&report, "guest-device-missing")
            .remedy
            .starts_with("it belongs on 0000:17:00.0")
    );

    let definition_count = || {
        vgpuctl_host::definitions::read_all(&rig.host.root)
            .defined
            .len()
    };
    assert_eq!(
        (error_codes(&rig.unmanage("", true)), definition_count()),
        (vec!["device-claimed"], 6)
    );
    rig.delete_guest("render-1");
    assert_eq!(
        (error_codes(&rig.unmanage("", true)), definition_count()),
        (vec![], 2)
    );
}

#[test]
fn a_layout_that_suits_only_a_wrong_guess_at_the_interface_is_undone_once() {
    // The T4 brings the mdev bus.
    let rig = SimTestRig::new(
        &["a100-80gb", "t4"],
        SimDriverInterface::Vfio,
        DriverBranch::R580,
    );
    let config = gpu_config("vgpus = { A100D-2-20C = 1, A100D-1-10C = 1 }\n[nova]");
    for runs_of_the_script in [2, 0] {
        let (report, changes) = rig.changes_during(|| rig.apply(&config));
        assert_eq!(error_codes(&report), ["nova-mixed-types"]);
        assert_eq!(
            changes
                .iter()
                .filter(|line| line.contains("sriov-manage"))
                .count(),
            runs_of_the_script
        );
    }
}
