//! Typos, half-done repairs and hosts that are set up wrong: none may cost a guest its device.

use std::time::Duration;

use vgpuctl_core::model::DeviceRef;
use vgpuctl_host::Kernel;
use vgpuctl_sim::{DriverBranch, DriverInterface, DriverOperation, FaultEffect, InjectedFault};

use crate::{GpuState, REFERENCE, Rig, asking, asking_of, codes, first, problem, second, states};

const EVERY_A100: &str = "[[vgpu_definitions]]\nmatch.model = '*A100*'\nequal_vgpus = 2\n";

fn bind(rig: &Rig, driver: Option<&str>) {
    rig.edit(|state| state.gpus.get_mut(&first()).unwrap().driver = driver.map(str::to_owned));
}

#[test]
fn a_variant_of_vfio_pci_is_passthrough_too() {
    let rig = Rig::of("h100-80gb");
    bind(&rig, Some("nvgrace_gpu_vfio_pci"));
    rig.start_guest("whole", DeviceRef::Pci(first()));
    assert_eq!(
        rig.changes(|| rig.converge(&asking("passthrough = true")))
            .1,
        [""; 0]
    );
    let (report, changes) = rig.changes(|| rig.apply(&asking("equal_vgpus = 2")));
    assert_eq!((codes(&report), changes), (vec!["device-held"], Vec::new()));
}

#[test]
fn the_name_in_the_hardware_database_is_shown_and_never_matched() {
    let rig = Rig::of("a30");
    rig.put(
        "/run/udev/data/+pci:0000:17:00.0",
        "E:ID_MODEL_FROM_DATABASE=GA100GL [A30 PCIe]\n",
    );
    for (driver, state) in [
        (Some("vfio-pci"), GpuState::Unmanaged),
        (None, GpuState::Failed),
    ] {
        bind(&rig, driver);
        let (report, changes) = rig.changes(|| rig.apply(EVERY_A100));
        assert_eq!((states(&report), changes), (vec![state], Vec::new()));
        assert_eq!(report.gpus[0].model.as_deref(), Some("GA100GL [A30 PCIe]"));
        problem(&report, "model-unknown");
    }
}

#[test]
fn a_domain_dir_that_is_mistyped_or_dropped_is_reported() {
    let rig = Rig::of("a40");
    let with_dir = |body, dir| format!("{}[host]\ndomain_dirs = ['{dir}']", asking(body));
    rig.converge(&with_dir("equal_vgpus = 2", "/srv/domains"));
    let hostdev = format!(
        "<hostdev type='mdev'><source><address uuid='{}'/></source></hostdev>",
        rig.devices(first())[0]
    );
    rig.put(
        "/srv/domains/a.xml",
        &format!("<domain><name>a</name><devices>{hostdev}</devices></domain>"),
    );

    let report = rig.apply(&with_dir("equal_vgpus = 4", "/srv/domain"));
    assert_eq!(codes(&report), ["device-claimed"; 2]);
    assert!(
        problem(&report, "domain-dir-missing")
            .message
            .starts_with("/srv/domain is")
    );
    assert!(
        problem(&report, "domain-dir-dropped")
            .message
            .starts_with("/srv/domains has")
    );
}

#[test]
fn a_bad_definition_takes_on_no_gpu_that_is_new() {
    let unreadable = "[[vgpu_definitions]]\npci_address = '17:00.o'\nunmanaged = true\n";
    for exclusion in [
        &asking("unmanaged = true\nhostnme = '*'"),
        &asking("unmanaged = 'sure'"),
        unreadable,
    ] {
        let rig = Rig::of("t4");
        rig.create_by_hand("0000:17:00.0", "nvidia-233", 7);
        let every = "[[vgpu_definitions]]\nmatch.model = '*'\nequal_vgpus = 4\n";
        let report = rig.apply(&format!("{every}{exclusion}"));
        assert_eq!(
            (states(&report), rig.defined().len()),
            (vec![GpuState::Invalid], 0),
            "{exclusion}"
        );
        assert_eq!(states(&rig.plan("")), [GpuState::Unmanaged], "{exclusion}");
    }
}

#[test]
fn an_exclusion_that_names_no_gpu_is_reported() {
    let report = Rig::of("a100-80gb").plan(&(asking_of(second(), "unmanaged = true") + EVERY_A100));
    assert_eq!(
        (
            problem(&report, "gpu-missing").places[0].line,
            codes(&report).len()
        ),
        (1, 0)
    );
}

#[test]
fn cards_that_fail_for_one_reason_share_one_deadline() {
    type Spoiler = fn(&mut vgpuctl_sim::SimState);
    let spoilers: [(&str, Spoiler); 2] = [
        ("vfs-not-ready", |state| state.iommu = false),
        ("driver-not-ready", |state| state.manager_down = true),
    ];
    for (code, spoil) in spoilers {
        let rig = Rig::new(&["a100-80gb"; 8], DriverInterface::Mdev, DriverBranch::R580);
        rig.edit(spoil);
        assert_eq!(codes(&rig.apply(EVERY_A100)), [code; 8]);
        assert!(
            rig.sim.now() <= Duration::from_secs(90),
            "{code}: {:?}",
            rig.sim.now()
        );
    }
}

#[test]
fn a_vf_that_a_guest_names_is_the_first_to_get_a_vgpu() {
    for flavour in [DriverInterface::Mdev, DriverInterface::Vfio] {
        let rig = Rig::new(&["l40s"], flavour, DriverBranch::R580);
        rig.converge(&asking(
            "virtual_functions = [{ mdev_type = 1155, index = 5 }]",
        ));
        let device = rig.devices(first())[0];
        rig.start_guest("desk-1", device);
        rig.reboot();
        rig.unmanage("", false);
        std::fs::remove_dir_all(rig.host.root.path("/etc/mdevctl.d")).ok();

        let report = rig.plan(&asking("virtual_functions = []"));
        assert!(
            problem(&report, "guest-device-missing")
                .message
                .contains(&device.to_string())
        );
        rig.converge(&asking("vgpus = { 1155 = 1 }"));
        assert_eq!(rig.devices(first()), [device]);
    }
}

#[test]
fn what_survives_a_failed_rollback_has_its_mdevctl_definition() {
    let rig = Rig::of("a40");
    rig.converge(&asking("equal_vgpus = 4"));
    let kept = rig.devices(first());
    rig.fault(
        FaultEffect::Fail,
        DriverOperation::CreateVgpu,
        first(),
        Some(1),
    );
    let (operation, gpu) = (Some(DriverOperation::CreateVgpu), Some(first()));
    rig.edit(|state| {
        state.faults.push(InjectedFault {
            effect: FaultEffect::Fail,
            operation,
            gpu,
            after: 4,
            times: None,
        })
    });
    assert_eq!(
        states(&rig.apply(&asking("equal_vgpus = 1"))),
        [GpuState::Failed]
    );
    assert_eq!(rig.devices(first()), kept[..3]);
    assert_eq!(rig.defined(), kept[..3].iter().copied().collect());
}

#[test]
fn a_card_that_is_gone_loses_its_mdevctl_definitions_once_no_guest_claims_them() {
    let rig = Rig::at_reference_layout();
    rig.start_guest("render-1", rig.devices(first())[0]);
    rig.sim.replace_card(first(), None, None).unwrap();
    let report = rig.apply(REFERENCE);
    assert!(
        problem(&report, "guest-device-missing")
            .remedy
            .starts_with("it belongs on 0000:17:00.0")
    );

    let kept = || {
        vgpuctl_host::definitions::read_all(&rig.host.root)
            .defined
            .len()
    };
    assert_eq!(
        (codes(&rig.unmanage("", true)), kept()),
        (vec!["device-claimed"], 6)
    );
    rig.delete_guest("render-1");
    assert_eq!((codes(&rig.unmanage("", true)), kept()), (vec![], 2));
}

#[test]
fn a_layout_that_suits_only_a_wrong_guess_at_the_interface_is_undone_once() {
    // The T4 brings the mdev bus.
    let rig = Rig::new(
        &["a100-80gb", "t4"],
        DriverInterface::Vfio,
        DriverBranch::R580,
    );
    let config = asking("vgpus = { A100D-2-20C = 1, A100D-1-10C = 1 }\n[nova]");
    for runs_of_the_script in [2, 0] {
        let (report, changes) = rig.changes(|| rig.apply(&config));
        assert_eq!(codes(&report), ["nova-mixed-types"]);
        assert_eq!(
            changes
                .iter()
                .filter(|line| line.contains("sriov-manage"))
                .count(),
            runs_of_the_script
        );
    }
}
